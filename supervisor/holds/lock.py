"""One lock file in the machine's folder. The kernel's lock is the truth; the file is never unlinked."""

import contextlib
import errno
import fcntl
import os
import stat
from pathlib import Path

from .. import maxima
from .label import Label

# Without O_CREAT: in a sticky folder the kernel refuses it on another user's file.
_EXISTING = os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY


def open_shared(path: Path, flags: int) -> int:
    fd = os.open(path, flags | _EXISTING)
    if not stat.S_ISREG(os.fstat(fd).st_mode):
        os.close(fd)
        raise OSError(errno.EINVAL, "it is not a regular file")
    return fd


def _create(path: Path) -> None:
    # Under another name first, so that nobody ever finds it with our umask's mode.
    draft = path.with_name(f".{os.urandom(8).hex()}")
    fd = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL)
    try:
        os.fchmod(fd, 0o666)
        with contextlib.suppress(FileExistsError):
            os.link(draft, path)
    finally:
        os.close(fd)
        draft.unlink()


class Lock:
    def __init__(self, path: Path) -> None:
        self.held = False
        try:
            self.fd = open_shared(path, os.O_RDWR)
        except FileNotFoundError:
            _create(path)
            self.fd = open_shared(path, os.O_RDWR)

    def try_take(self) -> bool:
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(self.fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self.held = True
        return self.held

    def label(self) -> Label | None:
        return Label.parse(os.pread(self.fd, maxima.LABEL_BYTES, 0))

    def write(self, label: Label) -> None:
        os.ftruncate(self.fd, 0)
        os.pwrite(self.fd, label.encode(), 0)

    def release(self) -> None:
        if self.held:
            self.held = False
            with contextlib.suppress(OSError):
                os.ftruncate(self.fd, 0)
            fcntl.flock(self.fd, fcntl.LOCK_UN)

    def close(self) -> None:
        self.release()
        os.close(self.fd)
