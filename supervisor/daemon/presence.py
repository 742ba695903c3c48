"""The one daemon of a state folder on a host: its lock, and its socket."""

import contextlib
import json
import os
import socket
import struct
import tempfile
from collections.abc import Iterator
from pathlib import Path

from ..durable import sync_folder
from ..errors import UsageError
from ..holds.lock import is_locked, try_lock
from ..home import Home
from ..journal.values import Json

LOCK = "daemon.lock"
SOCKET = "daemon.sock"
LOCAL = {"ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "bcachefs", "tmpfs", "overlay"}
ELSEWHERE = "supervisor-daemon-"
ABOUT_BYTES = 4096


class AlreadyRunning(UsageError):
    pass


def create_folder(home: Home) -> None:
    home.create()
    try:
        if not home.queue.is_dir():
            home.queue.parent.mkdir(mode=0o700, exist_ok=True)
            home.queue.mkdir(mode=0o700, exist_ok=True)
            sync_folder(home.queue.parent)
            sync_folder(home.path)
    except OSError as error:
        raise home.unusable(error) from None


def running(home: Home) -> Json | None:
    """What the daemon says of itself, if there is one. It is empty for a moment at its start."""
    with contextlib.suppress(OSError), open(home.queue / LOCK, "rb") as file:
        if is_locked(file.fileno()):
            return _about(file.fileno())
    return None


def _about(fd: int) -> Json:
    with contextlib.suppress(ValueError, TypeError):
        return dict(json.loads(os.pread(fd, ABOUT_BYTES, 0)))
    return {}


class Presence:
    def __init__(self, home: Home, about: Json) -> None:
        create_folder(home)
        self._home, self._about = home, about | {"pid": os.getpid()}
        self._fd = os.open(home.queue / LOCK, os.O_RDWR | os.O_CREAT, 0o600)
        if not try_lock(self._fd):
            pid = _about(self._fd).get("pid")
            os.close(self._fd)
            raise AlreadyRunning(
                f"a daemon{f' (pid {pid})' if pid else ''} is already running for {home.path}. "
                "To replace it, which stops no run, first use: supervisor daemon --stop"
            )
        self._socket = Path(str(_about(self._fd).get("socket", home.queue / SOCKET)))
        self.add({})

    def listen(self) -> socket.socket:
        self._remove_socket()
        self._socket = _socket_folder(self._home) / SOCKET
        listener = socket.socket(socket.AF_UNIX)
        with _shortened(self._socket) as path:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)
            listener.bind(path)
            os.chmod(path, 0o600)
        listener.listen(socket.SOMAXCONN)
        self.add({"socket": str(self._socket)})
        return listener

    def add(self, more: Json) -> None:
        self._about |= more
        # Over the old bytes, so that it needs no room on a full disk.
        os.pwrite(self._fd, json.dumps(self._about).encode().ljust(ABOUT_BYTES - 1) + b"\n", 0)

    @property
    def is_reachable(self) -> bool:
        """Old files in /tmp get cleared away."""
        return self._socket.exists()

    @property
    def is_wanted(self) -> bool:
        """Not once the state folder has been removed."""
        with contextlib.suppress(FileNotFoundError):
            return os.path.samestat(os.fstat(self._fd), os.stat(self._home.queue / LOCK))
        return False

    def _remove_socket(self) -> None:
        with contextlib.suppress(OSError):
            if self._socket.name == SOCKET:
                self._socket.unlink()
            if self._socket.parent.name.startswith(ELSEWHERE):
                self._socket.parent.rmdir()

    def close(self) -> None:
        if self.is_wanted or self._socket.parent != self._home.queue:
            self._remove_socket()
        os.close(self._fd)


def _socket_folder(home: Home) -> Path:
    """Sockets stay on local storage, and a home may be on NFS."""
    import psutil

    mounts = [mount for mount in psutil.disk_partitions(all=True) if home.queue.is_relative_to(mount.mountpoint)]
    if mounts and max(reversed(mounts), key=lambda mount: len(mount.mountpoint)).fstype in LOCAL:
        return home.queue
    return Path(tempfile.mkdtemp(prefix=ELSEWHERE, dir="/tmp" if os.access("/tmp", os.W_OK) else None))


@contextlib.contextmanager
def _shortened(path: Path) -> Iterator[str]:
    """A socket's path must fit in 108 bytes."""
    fd = os.open(path.parent, os.O_PATH | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{fd}/{path.name}"
    finally:
        os.close(fd)


def connect(connection: socket.socket, about: Json) -> None:
    with _shortened(Path(about.get("socket", "/nonexistent/socket"))) as path:
        connection.connect(path)
    if not is_our_user(connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)):
        raise PermissionError(0, "another user is listening there")


def is_our_user(credentials: bytes) -> bool:
    return bool(struct.unpack("iII", credentials)[1] == os.geteuid())
