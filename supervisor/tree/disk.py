"""Read the recorded files of a workspace that an agent can write to. Never follow a link or block on a FIFO."""

import errno
import os
import stat
import time
from collections.abc import Callable, Container, Iterator
from hashlib import sha256
from itertools import islice
from pathlib import Path
from typing import NamedTuple, TypeVar

from .. import limits, text
from ..gitignore import IgnoreRules
from ..store.reader import CHUNK_BYTES
from ..store.writer import StoreWriter
from .tree import Version

NOT_FOUND_ERRNOS = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP)
_DIRECTORY_FLAGS = os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW
CLOCK_REALTIME_COARSE = 5
COARSEST_FILE_TIMES_NS = 2_000_000_000
HASH_BLOCK_BYTES = limits.MIB

T = TypeVar("T")
WalkEntry = tuple[bytes, os.stat_result | OSError]
OnProgress = Callable[[int], None] | None  # Called with the size of each block read. It may raise to cancel.


def stat_signature(status: os.stat_result) -> bytes:
    """Encode the stat fields that reveal a change to a file. They include ctime, which no process can set."""
    return b"%x %x %x %x %x" % (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_mode)


def is_file_or_link(status: os.stat_result) -> bool:
    return stat.S_IFMT(status.st_mode) in (stat.S_IFREG, stat.S_IFLNK)


class SafeDisk:
    """File access below a root folder that follows no symbolic link in any part of a path."""

    def __init__(self, root: Path) -> None:
        self.root = self.host_root = root  # Only in a copy is `root` not where the files are.
        self._root_fd = os.open(root, _DIRECTORY_FLAGS)

    def close(self) -> None:
        os.close(self._root_fd)

    @property
    def origin(self) -> Path:
        """The folder whose scans are cached: this one, or the one that it is a copy of."""
        return self.root

    def origin_signature(self, path: bytes, status: os.stat_result) -> bytes | None:
        """Return the stat signature that this content has in `origin`, or None if it may differ there."""
        return stat_signature(status)

    def call(self, function: Callable[..., T], path: bytes, *arguments: int) -> T:
        """Call an `os` function on a path's last name, with the path's parent folder as `dir_fd`."""
        *folders, name = path.split(b"/")
        if len(folders) > limits.MAX_FOLDER_DEPTH:
            raise OSError(errno.ENAMETOOLONG, f"it lies more than {limits.MAX_FOLDER_DEPTH} folders deep")
        fd = self._root_fd
        try:
            for folder in folders:
                parent, fd = fd, os.open(folder, _DIRECTORY_FLAGS, dir_fd=fd)
                self._close_folder(parent)
            return function(name, *arguments, dir_fd=fd)
        finally:
            self._close_folder(fd)

    def _close_folder(self, fd: int) -> None:
        if fd != self._root_fd:
            os.close(fd)

    def status(self, path: bytes) -> os.stat_result | None:
        """Return the path's lstat result, or None if it does not exist. Raises OSError if that cannot be known."""
        try:
            return self.call(os.lstat, path)
        except OSError as error:
            if error.errno in NOT_FOUND_ERRNOS:
                return None
            raise

    def open(self, path: bytes, flags: int = 0) -> int:
        return self.call(os.open, path, flags | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY)

    def readlink(self, path: bytes) -> bytes:
        target: bytes = self.call(os.readlink, path)
        return target

    def walk(self, ignoring: IgnoreRules, top: bytes = b"", *, at_start: bool = False) -> Iterator[WalkEntry]:
        """Yield each folder, file and link that is not ignored, with its status or the error from listing it.

        With `at_start`, virtual environments become ignored. One that the agent creates later is recorded.
        """
        folders = [top]
        while folders:
            folder = folders.pop()
            try:
                entries = self._list_folder(folder)
            except OSError as error:
                if error.errno not in NOT_FOUND_ERRNOS:
                    yield folder, error
                continue
            if at_start and folder and b"pyvenv.cfg" in entries:
                ignoring.add_virtualenv(folder)
            prefix = folder + b"/" if folder else b""
            record_all = ignoring.records_all_files_in(folder)
            for name, status in entries.items():
                path = prefix + name
                if record_all and stat.S_ISREG(status.st_mode) and name != b".git":
                    yield path, status
                elif stat.S_ISDIR(status.st_mode):
                    if not ignoring.ignores_folder(path):
                        folders.append(path)
                        yield path, status
                elif is_file_or_link(status) and not ignoring.ignores_file(path):
                    yield path, status

    def count(self, ignoring: IgnoreRules) -> Iterator[tuple[bytes, int]]:
        """Yield each folder with the number of its entries that are not ignored at the start. It needs no `lstat`."""
        folders = [b""]
        while folders:
            folder = folders.pop()
            try:
                fd = self.open(folder or b".", os.O_DIRECTORY)
                try:
                    with os.scandir(fd) as listing:
                        entries = list(islice(listing, limits.MAX_FILES_IN_TREE + 1))
                    names = [entry.name for entry in entries if entry.is_file(follow_symlinks=False)]
                    others = [] if len(names) == len(entries) else entries
                    subfolders = [entry.name for entry in others if entry.is_dir(follow_symlinks=False)]
                finally:
                    os.close(fd)
            except OSError:
                continue
            if len(entries) > limits.MAX_FILES_IN_TREE:
                continue  # The walk lists it as unreadable.
            if folder and "pyvenv.cfg" in names:
                ignoring.add_virtualenv(folder)
            prefix = folder + b"/" if folder else b""
            if not ignoring.records_all_files_in(folder):
                names = [name for name in names if not ignoring.ignores_file(prefix + os.fsencode(name))]
            below = [path for name in subfolders if not ignoring.ignores_folder(path := prefix + os.fsencode(name))]
            folders += below
            yield folder, len(names) + len(below)

    def _list_folder(self, folder: bytes) -> dict[bytes, os.stat_result]:
        if folder.count(b"/") >= limits.MAX_FOLDER_DEPTH:
            raise OSError(errno.ENAMETOOLONG, f"it lies more than {limits.MAX_FOLDER_DEPTH} folders deep")
        fd = self.open(folder or b".", os.O_DIRECTORY)
        try:
            entries, names = {}, os.listdir(fd)
            if len(names) > limits.MAX_FILES_IN_TREE:
                raise OSError(errno.EFBIG, f"it has more than {limits.MAX_FILES_IN_TREE:,} entries")
            for name in os.fsencode("/".join(names)).split(b"/"):
                try:
                    entries[name] = os.lstat(name, dir_fd=fd)
                except FileNotFoundError:
                    continue
            return entries
        finally:
            os.close(fd)


class ReadResult(NamedTuple):
    version: Version
    status: os.stat_result
    # Whether any later change must alter the status. False for a file that changed within the current clock tick.
    is_settled: bool


class FileReplaced(Exception):
    """The file at a path was replaced or removed after its status was taken."""


def read_version(
    disk: SafeDisk, path: bytes, expected: os.stat_result, store: StoreWriter | None, on_progress: OnProgress = None
) -> ReadResult:
    """Hash a file or link, and save it if `store` is given. `expected` is its status of a moment ago."""
    tick = time.clock_gettime_ns(CLOCK_REALTIME_COARSE)
    try:
        if stat.S_ISLNK(expected.st_mode):
            target = disk.readlink(path)
            digest, stored = store.put(target) if store else (sha256(target).hexdigest(), False)
            version = Version(digest, len(target), "link", 0o777, stored)
            return ReadResult(version, expected, is_settled(expected, tick))
        fd = disk.open(path)
    except OSError as error:
        if error.errno in (*NOT_FOUND_ERRNOS, errno.EINVAL, errno.ENXIO):
            raise FileReplaced from None
        raise
    try:
        status = os.fstat(fd)
        if not stat.S_ISREG(status.st_mode) or status.st_ino != expected.st_ino:
            raise FileReplaced
        # Read only up to the size that the caller saw and based its decision on, even if the file has grown.
        digest, size, stored = _hash_contents(fd, expected, store, on_progress)
    finally:
        os.close(fd)
    return _file_result(digest, size, stored, expected, tick)


def _file_result(digest: str, size: int, stored: bool, status: os.stat_result, tick: int) -> ReadResult:
    kind = "exec" if status.st_mode & stat.S_IXUSR else "file"
    return ReadResult(Version(digest, size, kind, status.st_mode & 0o7777, stored), status, is_settled(status, tick))


def is_settled(status: os.stat_result, tick: int) -> bool:
    """Whether the file last changed before this clock tick, so that any further change gives it a new ctime."""
    whole_seconds = status.st_ctime_ns % 1_000_000_000 == 0
    return status.st_ctime_ns + (COARSEST_FILE_TIMES_NS if whole_seconds else 0) < tick


def _hash_contents(
    fd: int, status: os.stat_result, store: StoreWriter | None, on_progress: OnProgress
) -> tuple[str, int, bool]:
    """Hash an open file, and save it if `store` is given. Return its digest, its size and whether it was stored."""
    if status.st_size <= CHUNK_BYTES:
        data = os.read(fd, status.st_size)
        digest, stored = store.put(data) if store else (sha256(data).hexdigest(), False)
        return digest, len(data), stored
    unallocated = status.st_size - status.st_blocks * 512
    if unallocated > limits.MAX_SPARSE_HOLE_BYTES and _count_hole_bytes(fd, status) > limits.MAX_SPARSE_HOLE_BYTES:
        raise OSError(errno.EFBIG, f"it is sparse, with more than {text.size(limits.MAX_SPARSE_HOLE_BYTES)} of holes")
    size = 0

    def read_blocks(length: int) -> Iterator[bytes]:
        nonlocal size
        while block := os.pread(fd, min(length, status.st_size - size), size):
            size += len(block)
            if on_progress:
                on_progress(len(block))
            yield block

    if store:
        digest, stored = store.put_chunks(read_blocks(CHUNK_BYTES))
        return digest, size, stored
    hasher = sha256()
    for block in read_blocks(HASH_BLOCK_BYTES):
        hasher.update(block)
    return hasher.hexdigest(), size, False


def _count_hole_bytes(fd: int, status: os.stat_result) -> int:
    """Measure a sparse file's holes by seeking. The block count is also low for a compressed or remote file."""
    data = offset = 0
    try:
        while offset < status.st_size:
            start = os.lseek(fd, offset, os.SEEK_DATA)
            offset = os.lseek(fd, start, os.SEEK_HOLE)
            data += offset - start
    except OSError as error:
        if error.errno != errno.ENXIO:
            return 0
    return status.st_size - data


def read_small_file(
    disk: SafeDisk, path: bytes, store: Callable[[bytes, int], StoreWriter | None], *, unless: Container[int]
) -> ReadResult | None:
    """Read a small regular file with one open, `unless` its inode is listed. Return None if it was not read."""
    tick = time.clock_gettime_ns(CLOCK_REALTIME_COARSE)
    try:
        fd = disk.open(path)
    except OSError:
        return None
    try:
        status = os.fstat(fd)
        if status.st_size > CHUNK_BYTES or status.st_ino in unless or not stat.S_ISREG(status.st_mode):
            return None
        data = os.read(fd, status.st_size)
    except OSError:
        return None
    finally:
        os.close(fd)
    writer = store(path, len(data))
    digest, stored = writer.put(data) if writer else (sha256(data).hexdigest(), False)
    return _file_result(digest, len(data), stored, status, tick)
