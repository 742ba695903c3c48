"""Reaching into a workspace that an agent can write to: no link is followed, and no FIFO is waited on."""

import errno
import os
import stat
from collections.abc import Iterator
from pathlib import Path

from .. import maxima
from .ignoring import Ignoring

ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP)
_STEP = os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW

Found = tuple[bytes, os.stat_result | OSError]


def signature(status: os.stat_result) -> bytes:
    """With ctime, which no process can set."""
    return b"%x %x %x %x %x" % (
        status.st_ino,
        status.st_size,
        status.st_mtime_ns,
        status.st_ctime_ns,
        status.st_mode,
    )


def is_recorded_kind(status: os.stat_result) -> bool:
    return stat.S_IFMT(status.st_mode) in (stat.S_IFREG, stat.S_IFLNK)


class Disk:
    def __init__(self, root: Path) -> None:
        self.root = root
        self._root = os.open(root, _STEP)

    def close(self) -> None:
        os.close(self._root)

    def enter(self, path: bytes) -> tuple[int, bytes]:
        """The folder that a path lies in, and its last name. Pass the folder to `leave`."""
        if b"/" not in path:
            return self._root, path
        *folders, name = path.split(b"/")
        if len(folders) > maxima.FOLDER_DEPTH:
            raise OSError(errno.ENAMETOOLONG, f"it lies more than {maxima.FOLDER_DEPTH} folders deep")
        fd = self._root
        for folder in folders:
            try:
                below = os.open(folder, _STEP, dir_fd=fd)
            finally:
                self.leave(fd)
            fd = below
        return fd, name

    def leave(self, fd: int) -> None:
        if fd != self._root:
            os.close(fd)

    def status(self, path: bytes) -> os.stat_result | None:
        """None if nothing is there. Raises OSError if we cannot tell."""
        try:
            folder, name = self.enter(path)
            try:
                return os.lstat(name, dir_fd=folder)
            finally:
                self.leave(folder)
        except OSError as error:
            if error.errno in ABSENT:
                return None
            raise

    def open(self, path: bytes, flags: int = 0) -> int:
        folder, name = self.enter(path)
        try:
            return os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY, dir_fd=folder)
        finally:
            self.leave(folder)

    def readlink(self, path: bytes) -> bytes:
        folder, name = self.enter(path)
        try:
            return os.readlink(name, dir_fd=folder)
        finally:
            self.leave(folder)

    def walk(self, ignoring: Ignoring, top: bytes = b"", *, at_start: bool = False) -> Iterator[Found]:
        """Every folder, file and link that is not ignored, or the error that kept us from one.

        `at_start` lets virtual environments be ignored; one that the agent makes later is recorded.
        """
        folders = [top]
        while folders:
            folder = folders.pop()
            try:
                entries = self._list(folder)
            except OSError as error:
                if error.errno not in ABSENT:
                    yield folder, error
                continue
            if at_start and folder and b"pyvenv.cfg" in entries:
                ignoring.add_environment(folder)
            prefix = folder + b"/" if folder else b""
            plain = ignoring.no_file_in(folder)
            for name, status in entries.items():
                path = prefix + name
                if plain and stat.S_ISREG(status.st_mode) and name != b".git":
                    yield path, status
                elif stat.S_ISDIR(status.st_mode):
                    if not ignoring.folder(path):
                        folders.append(path)
                        yield path, status
                elif is_recorded_kind(status) and not ignoring.file(path):
                    yield path, status

    def _list(self, folder: bytes) -> dict[bytes, os.stat_result]:
        if folder.count(b"/") >= maxima.FOLDER_DEPTH:
            raise OSError(errno.ENAMETOOLONG, f"it lies more than {maxima.FOLDER_DEPTH} folders deep")
        fd = self.open(folder or b".", os.O_DIRECTORY)
        try:
            entries, names = {}, os.listdir(fd)
            if len(names) > maxima.FILES_IN_TREE:
                raise OSError(errno.EFBIG, f"it has more than {maxima.FILES_IN_TREE:,} entries")
            for name in os.fsencode("/".join(names)).split(b"/"):
                try:
                    entries[name] = os.lstat(name, dir_fd=fd)
                except FileNotFoundError:
                    continue
            return entries
        finally:
            os.close(fd)
