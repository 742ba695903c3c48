"""One lock file in the machine's folder. The kernel's lock is the truth; the file is never unlinked."""

import contextlib
import errno
import fcntl
import os
import stat
import time
from collections.abc import Iterator
from pathlib import Path

from .. import maxima
from .label import Label

# Someone who is only looking has the lock for microseconds, and must not make it seem busy.
GLANCE_ATTEMPTS, GLANCE_SECONDS = 50, 0.001


def open_shared(path: Path, flags: int, kind: int = stat.S_IFREG) -> int:
    """Open what any user may have put there."""
    # Without O_CREAT: in a sticky folder the kernel refuses it on another user's file.
    fd = os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY)
    if stat.S_IFMT(os.fstat(fd).st_mode) != kind:
        os.close(fd)
        raise OSError(errno.EINVAL, "it is not a regular file")
    return fd


@contextlib.contextmanager
def publishing(path: Path, mode: int) -> Iterator[int]:
    """A new file that appears only once it is ready, and never with our umask's mode. The caller closes it.

    Raises FileExistsError if someone else was first.
    """
    draft = path.with_name(f".{os.urandom(8).hex()}")
    fd = os.open(draft, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
    try:
        os.fchmod(fd, mode)
        yield fd
        os.link(draft, path)
    except BaseException:
        os.close(fd)
        raise
    finally:
        draft.unlink()


def is_locked(fd: int) -> bool:
    try:
        fcntl.flock(fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    fcntl.flock(fd, fcntl.LOCK_UN)
    return False


def try_lock(fd: int) -> bool:
    for _ in range(GLANCE_ATTEMPTS):
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        if is_locked(fd):
            break
        time.sleep(GLANCE_SECONDS)
    return False


def read_label(fd: int) -> bytes:
    return os.pread(fd, maxima.LABEL_BYTES, 0)


def write_label(fd: int, label: Label) -> None:
    data = label.encode()
    # Truncating last: ext4 flushes a file that was emptied and written again when it is closed.
    os.pwrite(fd, data, 0)
    os.ftruncate(fd, len(data))


class Lock:
    def __init__(self, path: Path) -> None:
        self.held = False
        try:
            self.fd = _open(path)
        except FileNotFoundError:
            with contextlib.suppress(FileExistsError):
                with publishing(path, 0o666) as fd:
                    pass
                os.close(fd)
            self.fd = _open(path)

    def try_take(self) -> bool:
        self.held = try_lock(self.fd)
        return self.held

    def write(self, label: Label) -> None:
        with contextlib.suppress(OSError):  # A read-only file or a full disk costs only the label.
            write_label(self.fd, label)

    def release(self) -> None:
        if self.held:
            self.held = False
            with contextlib.suppress(OSError):
                os.ftruncate(self.fd, 0)
            fcntl.flock(self.fd, fcntl.LOCK_UN)

    def close(self) -> None:
        self.release()
        os.close(self.fd)


def _open(path: Path) -> int:
    try:
        return open_shared(path, os.O_RDWR)
    except PermissionError:
        return open_shared(path, os.O_RDONLY)  # As flock(1) leaves it for other users.
