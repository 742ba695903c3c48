"""Shares of a GPU's memory, through which several holders use one card.

To everyone else a shared card is simply held: its lock file has an exclusive lock. That lock belongs to one open file,
whose descriptor each holder of a share passes to the next over a Unix socket. So the kernel keeps the lock until the
last of them has gone, in whatever order and however they end.

Each share also has a locked file of its own, whose name gives its size.
"""

import array
import contextlib
import os
import re
import socket
import stat
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from ..fs import create_atomically, pin_folder
from ..locking import is_locked, lock, try_lock_once, unlock
from ..procfs import user_name
from .lockfile import HolderLabel, ResourceLock, lock_path, open_shared, read_label, write_label

SHARE_NAME = re.compile(r"(.+)\.([0-9]{1,16})\.[0-9a-f]{16}\.share")
JOIN_SECONDS, LEAVE_SECONDS, RETRY_SECONDS = 1.5, 0.05, 0.002
CARD_LABEL = HolderLabel(holder="shared", purpose="jobs that gave --gpu-memory")


@dataclass(frozen=True)
class Share:
    """One holder's part of a GPU's memory, in bytes."""

    path: Path
    memory: int
    label: HolderLabel
    memory_used: int | None = None  # None if the driver names no process of this holder.


def read_shares(folder: Path, uuid: str) -> tuple[Share, ...]:
    """Return the live shares of a GPU, oldest first. The files of dead ones are deleted."""
    shares = []
    for name in os.listdir(folder):
        if name.startswith(uuid) and (match := SHARE_NAME.fullmatch(name)) and match[1] == uuid:
            # A file that cannot be read is not a holder's, since they all have mode 644.
            with contextlib.suppress(OSError), open(fd := open_shared(folder / name, os.O_RDONLY), "rb", 0):
                if is_locked(fd):
                    label = HolderLabel.parse(read_label(fd)) or HolderLabel()
                    user = user_name(os.fstat(fd).st_uid)
                    shares.append(Share(folder / name, int(match[2]), replace(label, user=user)))
                else:
                    _remove_share(folder / name)
    return tuple(sorted(shares, key=lambda share: share.label.since or ""))


def _remove_share(path: Path) -> None:
    for file in (path.with_suffix(".socket"), path):
        with contextlib.suppress(OSError):  # Another user's files stay until that user reads the shares.
            file.unlink()


class ShareLock:
    """A share of one GPU, which is not taken at first. `fits` says whether the card has room for it now."""

    def __init__(self, folder: Path, uuid: str, memory: int, fits: Callable[[], bool]) -> None:
        self._folder, self._uuid, self._memory, self._fits = folder, uuid, memory, fits
        self._card = ResourceLock(lock_path(folder, uuid))
        self._admission = ResourceLock(folder / f"{uuid}.admission")
        self._held = contextlib.ExitStack()
        self.fds: list[int] = []  # The share's file, then the card's.

    def try_acquire(self) -> bool:
        """Take the share, if it fits and the card is free or one of its holders answers."""
        with self._admitting(JOIN_SECONDS) as alone:
            if not alone or not self._fits() or (card := self._lock_card()) is None:
                return False
            self._held.callback(self._leave_card, card)
            path = self._folder / f"{self._uuid}.{self._memory}.{os.urandom(8).hex()}.share"
            with create_atomically(path, 0o644) as own:
                lock(own)
            self._held.callback(os.close, own)
            self._held.callback(_remove_share, path)
            self._held.enter_context(_serve_descriptor(path.with_suffix(".socket"), card))
            with contextlib.suppress(OSError):
                write_label(card, CARD_LABEL)
            self.fds = [own, card]
        return True

    def set_label(self, label: HolderLabel) -> None:
        with contextlib.suppress(OSError):
            write_label(self.fds[0], label)

    def release(self) -> None:
        self.fds = []
        self._held.close()

    def close(self) -> None:
        self.release()
        self._card.close()
        self._admission.close()

    @contextlib.contextmanager
    def _admitting(self, seconds: float) -> Iterator[bool]:
        """Keep others from joining the card during the block. Yield whether that could be done in time."""
        deadline = time.monotonic() + seconds
        while not (alone := self._admission.try_acquire()) and time.monotonic() < deadline:
            time.sleep(RETRY_SECONDS)
        try:
            yield alone
        finally:
            self._admission.release()

    def _lock_card(self) -> int | None:
        """Return a new descriptor that has the card's lock: from a holder of a share, or else by locking the file."""
        for share in read_shares(self._folder, self._uuid):
            if not share.label.stopped and (fd := _receive_descriptor(share.path.with_suffix(".socket"))) is not None:
                if os.path.sameopenfile(fd, self._card.fd) and try_lock_once(fd):
                    return fd
                os.close(fd)
        # Open the file anew. Others will keep this descriptor, so ours must not outlast the share.
        card = ResourceLock(lock_path(self._folder, self._uuid))
        if card.try_acquire():
            return card.fd
        card.close()
        return None

    def _leave_card(self, card: int) -> None:
        """Close the card's descriptor. The last holder unlocks it too, since a forked child may have a copy."""
        with contextlib.suppress(OSError), self._admitting(LEAVE_SECONDS) as alone:
            if alone and not read_shares(self._folder, self._uuid):
                with contextlib.suppress(OSError):
                    os.ftruncate(card, 0)
                unlock(card)
        os.close(card)


@contextlib.contextmanager
def _serve_descriptor(path: Path, fd: int) -> Iterator[None]:
    """During the block, send `fd` to whoever connects to a Unix socket at `path`."""

    def serve() -> None:
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [fd]))]
        while not stop.is_set():
            try:
                with server.accept()[0] as client:
                    client.sendmsg([b"!"], rights, socket.MSG_NOSIGNAL | socket.MSG_DONTWAIT)
            except OSError:
                stop.wait(0.05)

    stop, thread = threading.Event(), threading.Thread(target=serve, name="share", daemon=True)
    with socket.socket(socket.AF_UNIX) as server:
        with pin_folder(path.parent) as folder:  # A socket's path is limited to 107 bytes.
            server.bind(str(folder / path.name))
        path.chmod(0o666)
        server.listen()
        thread.start()
        try:
            yield
        finally:
            stop.set()
            server.shutdown(socket.SHUT_RDWR)
            thread.join()


def _receive_descriptor(path: Path) -> int | None:
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as client:
        # Connect through a descriptor, since another user could make `path` a link to some other socket.
        target = open_shared(path, os.O_PATH, stat.S_IFSOCK)
        try:
            client.settimeout(JOIN_SECONDS)
            client.connect(f"/proc/self/fd/{target}")
        finally:
            os.close(target)
        for fd in socket.recv_fds(client, 1, 1)[1]:
            os.set_inheritable(fd, False)
            return fd
    return None
