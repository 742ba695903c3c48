"""Give a workspace file an inode of its own before it is changed, if another of its names lies outside."""

import contextlib
import os
import stat
from collections.abc import Callable, Iterator

from ..tree.kept import clone_file
from ..tree.workspace import WorkspaceDisk


class HardLinks:
    def __init__(self, disk: WorkspaceDisk, check_cancelled: Callable[[], None]) -> None:
        self._disk, self._check_cancelled = disk, check_cancelled
        self._names: dict[int, set[bytes]] | None = None  # By inode. The walk waits until a linked file is changed.

    def add_name(self, path: bytes, status: os.stat_result) -> None:
        """Note that this file is about to get the name `path`."""
        if self._names is not None:
            self._names.setdefault(status.st_ino, set()).add(path)

    def names(self, inode: int) -> list[bytes]:
        """List the names that a file has in the workspace."""
        if self._names is None:
            self._names = {}
            for path, status in self._disk.below(b""):
                if status.st_nlink > 1 and stat.S_ISREG(status.st_mode):
                    self.add_name(path, status)
        candidates = sorted(self._names.get(inode, ()))
        return [path for path in candidates if (now := self._disk.status_or_none(path)) and now.st_ino == inode]

    @contextlib.contextmanager
    def _writable_folders(self, names: list[bytes]) -> Iterator[None]:
        """Unlock the folders of these files for a moment. A file in a read-only folder can still be changed."""
        with contextlib.ExitStack() as stack:
            for folder in {os.path.dirname(name) or b"." for name in names}:
                mode = stat.S_IMODE(self._disk.call(os.lstat, folder).st_mode)
                if not mode & stat.S_IWUSR:
                    self._disk.call(os.chmod, folder, mode | stat.S_IWUSR)
                    stack.callback(self._disk.call, os.chmod, folder, mode)
            yield

    def detach(self, names: list[bytes], status: os.stat_result) -> None:
        """Replace these names of one file with links to a copy of it. Raises OSError."""
        temporary = b".supervisor-" + os.urandom(6).hex().encode()
        first = os.path.join(os.path.dirname(names[0]), temporary)
        with (
            self._writable_folders(names),
            open(self._disk.open(names[0]), "rb", 0) as source,
            open(self._disk.call(os.open, first, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb", 0) as copy,
        ):

            def replace(name: bytes, dir_fd: int) -> None:
                os.link(b"/proc/self/fd/%d" % copy.fileno(), temporary + b"+", dst_dir_fd=dir_fd, follow_symlinks=True)
                os.rename(temporary + b"+", name, src_dir_fd=dir_fd, dst_dir_fd=dir_fd)

            try:
                clone_file(source.fileno(), copy.fileno(), 0, self._check_cancelled)
                if os.geteuid() == 0:
                    os.fchown(copy.fileno(), status.st_uid, status.st_gid)
                os.fchmod(copy.fileno(), stat.S_IMODE(status.st_mode))
                os.utime(copy.fileno(), ns=(status.st_atime_ns, status.st_mtime_ns))
                for path in names:
                    self._disk.call(replace, path)
                    self.add_name(path, os.fstat(copy.fileno()))
            finally:
                self._disk.call(os.unlink, first)
