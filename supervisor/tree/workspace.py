"""All that a run can change and a restore puts back: the workspace, and a git folder that lies outside it."""

import contextlib
import os
import stat
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple, TypeVar

from ..gitignore import CACHE_FOLDERS
from .disk import SafeDisk
from .index import parent_folders

OUTER_GIT = b".git/@common"  # The name of the git folder of a worktree or a subfolder. sandbox/paths.py has it too.

T = TypeVar("T")


class Stamp(NamedTuple):
    """What shows that a path has changed. Unlike a stat signature, it survives a new hard link or a `cp -a`."""

    mode: int  # With the file's type.
    size: int
    mtime: int

    @classmethod
    def of(cls, status: os.stat_result | None) -> "Stamp | None":
        if status is None or stat.S_ISDIR(status.st_mode):
            return status and cls(status.st_mode, 0, 0)
        return cls(status.st_mode, status.st_size, status.st_mtime_ns)

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.mode)


class WorkspaceDisk(SafeDisk):
    """Safe access to a workspace, in which paths below OUTER_GIT lead to `git_folder`."""

    def __init__(self, root: Path, git_folder: Path | None = None) -> None:
        super().__init__(root)
        self.git_folder = git_folder
        self._git = SafeDisk(git_folder) if git_folder else None

    def close(self) -> None:
        super().close()
        if self._git:
            self._git.close()

    def call(self, function: Callable[..., T], path: bytes, *arguments: int) -> T:
        if self._git and is_outer_git(path):
            return self._git.call(function, path[len(OUTER_GIT) + 1 :] or b".", *arguments)
        return super().call(function, path, *arguments)

    def sandbox_path(self, path: bytes) -> Path:
        return self._join(path, self.root, self.git_folder)

    def host_path(self, path: bytes) -> Path:
        return self.sandbox_path(path)

    def layers(self, path: bytes) -> tuple[Path, ...]:
        """Return the places on the host that together make up a path. Only a copy has more than one."""
        return (self.host_path(path),)

    def is_shown(self, path: bytes) -> bool:
        """Whether this is a copy, and the path is the original's own."""
        return False

    @staticmethod
    def _join(path: bytes, root: Path, git_folder: Path | None) -> Path:
        if git_folder and is_outer_git(path):
            return git_folder / os.fsdecode(path[len(OUTER_GIT) + 1 :])
        return root / os.fsdecode(path)

    def list_folder(self, folder: bytes) -> dict[bytes, os.stat_result]:
        return self._list_folder(folder)

    def status_or_none(self, path: bytes) -> os.stat_result | None:
        """Return a path's lstat result, or None if it is missing or cannot be reached."""
        with contextlib.suppress(OSError):
            return self.status(path)
        return None

    def children(self, folder: bytes) -> list[bytes]:
        with contextlib.suppress(OSError):
            return [os.path.join(folder, name) for name in self._list_folder(folder)]
        return []

    def below(self, folder: bytes) -> Iterator[tuple[bytes, os.stat_result]]:
        """Yield all that can be listed in a folder at any depth, ignored or not. A folder comes before its contents."""
        folders = [folder]
        while folders:
            parent = folders.pop()
            try:
                entries = self._list_folder(parent)
            except OSError:
                continue
            for name, status in entries.items():
                yield (path := os.path.join(parent, name)), status
                if stat.S_ISDIR(status.st_mode):
                    folders.append(path)


class UnlockingDisk(WorkspaceDisk):
    """A workspace in which a file or folder that its owner has locked with chmod is opened up for each access."""

    def call(self, function: Callable[..., T], path: bytes, *arguments: int) -> T:
        try:
            return super().call(function, path, *arguments)
        except PermissionError:
            with self._unlock(path if function is os.open else os.path.dirname(path)):
                return super().call(function, path, *arguments)

    def _list_folder(self, folder: bytes) -> dict[bytes, os.stat_result]:
        with self._unlock(folder):
            return super()._list_folder(folder)

    def _unlock(self, path: bytes) -> contextlib.ExitStack:
        with contextlib.ExitStack() as stack:
            for place in reversed([path, *real_parents(path)] if path else []):
                mode = super().call(os.lstat, place).st_mode
                needed = stat.S_IRWXU if stat.S_ISDIR(mode) else stat.S_IRUSR * stat.S_ISREG(mode)
                if mode & needed != needed:
                    super().call(os.chmod, place, stat.S_IMODE(mode) | needed)
                    stack.callback(super().call, os.chmod, place, stat.S_IMODE(mode))
            return stack.pop_all()


def is_outer_git(path: bytes) -> bool:
    return (path + b"/").startswith(OUTER_GIT + b"/")


def real_parents(path: bytes) -> list[bytes]:
    """List the folders that contain a path, nearest first, without the workspace or the outer git folder itself."""
    parents = list(parent_folders(path))
    return parents[:-2] if is_outer_git(path) else parents


def is_cache(path: bytes) -> bool:
    return not CACHE_FOLDERS.isdisjoint(path.split(b"/"))
