"""File system helpers that are safe against a crash, a FIFO or a huge file."""

import errno
import os
import shutil
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO


def real_path(path: str | Path) -> Path:
    return Path(os.path.realpath(path))


def is_within(path: Path, folders: Iterable[Path]) -> bool:
    """Return whether `path` is one of `folders` or below one. `is_relative_to` is too slow for thousands of calls."""
    return f"{path}/".startswith(tuple(str(folder).rstrip("/") + "/" for folder in folders))


def scan_folder(folder: Path) -> list[os.DirEntry[str]]:
    """List a folder, or return an empty list if it cannot be read."""
    try:
        return list(os.scandir(folder))
    except OSError:
        return []


@contextmanager
def pin_folder(path: Path) -> Iterator[Path]:
    """Yield a path to a folder through its descriptor, which no rename can redirect. A symlink raises OSError."""
    fd = os.open(path, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        yield Path(f"/proc/self/fd/{fd}")
    finally:
        os.close(fd)


def remove_tree(path: Path) -> None:
    """Remove as much of a tree as possible, read-only folders included. No sandbox may still be using it.

    Only folders are made writable, since a file may be a hard link to one of the user's.
    """
    with suppress(OSError, RecursionError):
        shutil.rmtree(path, ignore_errors=True)
        path.chmod(0o700)  # If it still exists, something in it is read-only, such as Go's module cache.
        for folder, names, _ in os.walk(path):
            for name in names:
                if not os.path.islink(child := os.path.join(folder, name)):
                    with suppress(OSError):
                        os.chmod(child, 0o700)
        shutil.rmtree(path, ignore_errors=True)


def write_all(fd: int, data: bytes | bytearray) -> None:
    with memoryview(data) as view:
        written = 0
        while written < len(view):
            written += os.write(fd, view[written:])


def sync_folder(folder: Path) -> None:
    fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)


def sync_disk(folder: Path) -> None:
    """Write out all that is pending on a folder's disk. Syncing each of many small files would take minutes."""
    import ctypes

    fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        if ctypes.CDLL(None, use_errno=True).syncfs(fd):
            raise OSError(code := ctypes.get_errno(), os.strerror(code))
    finally:
        os.close(fd)


def write_file(path: Path, data: bytes, *, replace: bool = True, mode: int = 0o600) -> None:
    """Write a file atomically and durably. Without `replace`, an existing file is silently kept."""
    temporary = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    fd = os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
    try:
        write_all(fd, data)
        os.fsync(fd)
        (os.replace if replace else os.link)(temporary, path)
    except FileExistsError:
        pass
    finally:
        os.close(fd)
        temporary.unlink(missing_ok=True)
    sync_folder(path.parent)


@contextmanager
def atomic_writer(path: Path, *, mode: int = 0o666) -> Iterator[BinaryIO]:
    """Yield a file that atomically replaces `path` when the block ends. A pipe or a device is written to directly."""
    if path.exists() and not path.is_file():
        with open(path, "wb") as file:
            yield file
        return
    path = Path(os.path.realpath(path))
    temporary = path.with_name(f".{os.urandom(8).hex()}.draft")
    try:
        with open(os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)
    sync_folder(path.parent)


@contextmanager
def create_atomically(path: Path, mode: int) -> Iterator[int]:
    """Yield the descriptor of a new file that appears at `path`, with exactly `mode`, only when the block ends.

    The block can lock the file before anyone sees it. The caller closes it. Raises FileExistsError if `path` exists.
    """
    temporary = path.with_name(f".{os.urandom(8).hex()}")
    fd = os.open(temporary, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
    try:
        os.fchmod(fd, mode)
        yield fd
        os.link(temporary, path)
    except BaseException:
        os.close(fd)
        raise
    finally:
        temporary.unlink()


def open_regular(path: Path, *, follow: bool = True) -> int:
    """Open a file for reading without blocking. Raises OSError if it is not a regular file."""
    fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY | (0 if follow else os.O_NOFOLLOW))
    if not stat.S_ISREG(os.fstat(fd).st_mode):
        os.close(fd)
        raise OSError(errno.EINVAL, "it is not a regular file", str(path))
    return fd


def is_still_at(fd: int, path: Path) -> bool:
    """Return whether an open file still has this name. Its link count cannot tell: NFS keeps it under another name."""
    try:
        return os.path.samestat(os.fstat(fd), path.stat())
    except FileNotFoundError:
        return False


def read_file(path: Path, max_bytes: int, *, follow: bool = True, pipe: bool = False) -> bytes:
    """Read a regular file, or raise OSError if it is too large. `pipe` also allows a user's `<(...)` or /dev/stdin."""
    with open(path if pipe else open_regular(path, follow=follow), "rb") as file:
        data = file.read(max_bytes + 1)
    if len(data) > max_bytes:
        raise OSError(errno.EFBIG, f"it is larger than {max_bytes:,} bytes", str(path))
    return data


def memory_file(data: bytes) -> BinaryIO:
    """Return an unnamed file in memory that holds `data`. Unlike a pipe, it takes any size without blocking."""
    # Conda's Python is built without memfd_create.
    create = getattr(os, "memfd_create", None)
    fd = create("supervisor") if create else os.open("/dev/shm", os.O_RDWR | os.O_TMPFILE, 0o600)
    write_all(fd, data)
    os.lseek(fd, 0, os.SEEK_SET)
    return open(fd, "rb", 0)
