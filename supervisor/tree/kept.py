"""Keep a file that is about to be removed or overwritten: a small one in the store, and a large one whole.

A large file costs a hard link if its name is about to go, and a reflink or a copy if its content is.
"""

import contextlib
import errno
import fcntl
import os
import shutil
import stat
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import msgspec

from .. import limits
from ..fs import write_all
from ..journal.entries import FileKeep
from ..journal.values import Name, from_name, to_name
from ..same_disk import create_beside
from ..state_dir import RunFolder
from ..store.writer import StoreWriter
from .disk import FileReplaced, read_version
from .workspace import Stamp, WorkspaceDisk

FICLONE = 0x40049409
COPY_BLOCK_BYTES = 64 * limits.MIB
SPARE_BYTES = limits.GIB  # Left free for the job. No disk is filled that fast between two looks at its free room.
MAX_STORED_BYTES = limits.MIB
MAX_HASHED_BYTES = 64 * limits.MIB  # Hashing more would stall the job. A larger file is known by its size and time.


def clone_file(source: int, target: int, reserve: int = 0, check_cancelled: Callable[[], None] = lambda: None) -> None:
    """Fill an empty file with a reflink or else a copy, which keeps holes. Raises ENOSPC to leave `reserve` free."""
    with contextlib.suppress(OSError):
        fcntl.ioctl(target, FICLONE, source)
        return
    status, disk = os.fstat(source), os.fstatvfs(target)
    if disk.f_blocks and min(status.st_size, status.st_blocks * 512) + reserve > disk.f_bavail * disk.f_frsize:
        raise OSError(errno.ENOSPC, "the disk has no room for a copy")
    offset = 0
    while offset < status.st_size:
        try:
            offset = os.lseek(source, offset, os.SEEK_DATA)
        except OSError as error:
            if error.errno != errno.ENXIO:
                raise
            break
        check_cancelled()
        length = min(os.lseek(source, offset, os.SEEK_HOLE) - offset, COPY_BLOCK_BYTES)
        os.lseek(target, offset, os.SEEK_SET)
        offset += os.sendfile(target, source, offset, length) or status.st_size
    os.ftruncate(target, status.st_size)


def copy_file(source: int, target: int) -> None:
    """Copy an open file's content, mode and times. Make and git rely on the times."""
    status = os.fstat(source)
    if status.st_size > limits.MIB:
        clone_file(source, target)
    elif status.st_size:
        write_all(target, os.read(source, status.st_size))
    copy_attributes(status, target)


def copy_attributes(status: os.stat_result, fd: int) -> None:
    os.fchmod(fd, status.st_mode & 0o1777)
    os.utime(fd, ns=(status.st_atime_ns, status.st_mtime_ns))


def describe(path: bytes, status: os.stat_result, *, recorded: bool) -> FileKeep:
    """Build the entry for a path's present state, without its content."""
    by_type = {stat.S_IFDIR: "folder", stat.S_IFLNK: "link"}.get(stat.S_IFMT(status.st_mode))
    kind = by_type or ("exec" if status.st_mode & stat.S_IXUSR else "file")
    size, mtime = (0, 0) if kind == "folder" else (status.st_size, status.st_mtime_ns)
    return FileKeep(to_name(path), kind, stat.S_IMODE(status.st_mode), size, str(mtime), recorded)


def stamp_of(kind: str, mode: int, size: int, mtime: int) -> Stamp:
    return Stamp({"folder": stat.S_IFDIR, "link": stat.S_IFLNK}.get(kind, stat.S_IFREG) | mode, size, mtime)


class KeptFiles:
    """The contents that one run, or one undo, has kept."""

    def __init__(
        self,
        disk: WorkspaceDisk,
        store: StoreWriter,
        folder: RunFolder,
        reserve: int = 0,
        check_cancelled: Callable[[], None] = lambda: None,
    ) -> None:
        """`reserve` is the room that a copy must leave on the disk."""
        self.files: dict[str, tuple[bytes, os.stat_result]] = {}  # The original of each file in the folder.
        self._check_cancelled = check_cancelled
        self.reserve = reserve
        self._disk, self._store, self._folder = disk, store, folder

    @property
    def path(self) -> Path:
        return self._folder.kept

    def add(self, entry: FileKeep, path: bytes, status: os.stat_result, *, in_place: bool) -> None:
        """Keep a file's content, and note in `entry` where. Give its `sha256` there if known. Raises OSError."""
        try:
            if status.st_size <= MAX_STORED_BYTES:
                with contextlib.suppress(PermissionError):  # A link needs no permission to read.
                    entry.sha256, entry.stored = self._store.put(self._read(path, status), always=True)
                    return
            elif entry.sha256 is None and status.st_size <= MAX_HASHED_BYTES:
                with contextlib.suppress(PermissionError):
                    entry.sha256 = read_version(self._disk, path, status, None).version.sha256
        except FileReplaced:
            raise OSError(errno.EAGAIN, "it was being replaced") from None
        if not os.path.lexists(self.path):
            create_beside(self._disk.root, self._folder.path.parent.parent, self.path)
        target = self.path / os.urandom(8).hex()
        try:
            if in_place or not self._link(path, target):
                self._copy(path, target, status)
        except BaseException:
            target.unlink(missing_ok=True)
            raise
        entry.file = target.name
        self.files[target.name] = path, self._disk.status(path) or status

    def _read(self, path: bytes, status: os.stat_result) -> bytes:
        if stat.S_ISLNK(status.st_mode):
            return self._disk.readlink(path)
        with open(self._disk.open(path), "rb", 0) as file:
            return file.read(status.st_size) or b""

    def _link(self, path: bytes, target: Path) -> bool:
        try:
            self._disk.call(lambda name, dir_fd: os.link(name, target, src_dir_fd=dir_fd, follow_symlinks=False), path)
        except OSError:
            return False
        return True

    def _copy(self, path: bytes, target: Path, status: os.stat_result) -> None:
        with open(self._disk.open(path), "rb", 0) as source, open(target, "xb", 0) as copy:
            clone_file(
                source.fileno(), copy.fileno(), self.reserve + min(status.st_size, SPARE_BYTES), self._check_cancelled
            )
            os.utime(copy.fileno(), ns=(status.st_atime_ns, status.st_mtime_ns))
            os.fdatasync(copy.fileno())

    def remove(self, name: str) -> None:
        del self.files[name]
        (self.path / name).unlink(missing_ok=True)

    def free_bytes(self) -> int:
        """Return the free room on the disk of the kept files."""
        return shutil.disk_usage(self.path if self.path.exists() else self._disk.root).free


class LeftPath(NamedTuple):
    """How a run left a folder or an ignored path."""

    step: int  # The first step at which it may have changed.
    existed: bool  # Before that step.
    stamp: Stamp | None
    is_mixed: bool  # Whether someone else changed it between two of the run's own changes.


def encode_left_paths(paths: Mapping[bytes, LeftPath]) -> bytes:
    """Build the object that an `ignored.changes` entry names."""
    return msgspec.json.encode([(to_name(path), *left) for path, left in sorted(paths.items())])


def decode_left_paths(data: bytes) -> dict[bytes, LeftPath]:
    rows = msgspec.json.decode(data, type=list[tuple[Name, int, bool, Stamp | None, bool]])
    return {from_name(name): LeftPath(step, existed, stamp, is_mixed) for name, step, existed, stamp, is_mixed in rows}
