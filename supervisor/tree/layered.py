"""Read a copy of a workspace from the host as a sandbox sees it: its own files, and those shown from the original."""

import contextlib
import errno
import os
import stat
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple, TypeVar

from .disk import SafeDisk, stat_signature
from .index import parent_folders
from .workspace import Stamp, WorkspaceDisk

T = TypeVar("T")
Layers = tuple[Path, ...]  # The folders of an overlay, the lowest first, or one file.


class CopyTime(NamedTuple):
    """When a copy was made, by the clock of its file system. A file that is older on both sides needs no hashing."""

    original: Path
    began: int
    ended: int


def is_whiteout(status: os.stat_result) -> bool:
    """Whether this is the mark that an overlay leaves for a deleted path."""
    return stat.S_ISCHR(status.st_mode) and status.st_rdev == 0


class LayeredDisk(WorkspaceDisk):
    """A shown folder of the copy holds what was written to its overlay. The original is only ever read."""

    def __init__(
        self,
        root: Path,
        git_folder: Path | None,
        on_host: Path,
        git_on_host: Path | None,
        shown: Mapping[bytes, Layers],
        made: CopyTime | None = None,
    ) -> None:
        super().__init__(on_host, git_on_host)
        self.root, self.git_folder, self._shown = root, git_folder, shown
        self._made = made
        self._own, self._everything = WorkspaceDisk(on_host, git_on_host), SafeDisk(Path("/"))

    def close(self) -> None:
        super().close()
        self._own.close()
        self._everything.close()

    @property
    def origin(self) -> Path:
        return self._made.original if self._made else self.root

    def origin_signature(self, path: bytes, status: os.stat_result) -> bytes | None:
        with contextlib.suppress(OSError):
            original = os.lstat(b"%s/%s" % (bytes(self.origin), path))
            is_copied = self._made and original.st_ctime_ns < self._made.began <= status.st_ctime_ns <= self._made.ended
            if os.path.samestat(original, status) or (is_copied and Stamp.of(original) == Stamp.of(status)):
                return stat_signature(original)
        return None

    def host_path(self, path: bytes) -> Path:
        return self._original(path) or self._own.host_path(path)

    def layers(self, path: bytes) -> Layers:
        original, own = self._original(path), self._own.host_path(path)
        is_overlaid = (
            original
            and original.is_dir()
            and self._own.status_or_none(path)
            and not own.is_symlink()
            and os.listdir(own)
        )
        return (original, own) if original and is_overlaid else (original or own,)

    def is_shown(self, path: bytes) -> bool:
        original = self._original(path)
        return original is not None and os.path.lexists(original)

    def call(self, function: Callable[..., T], path: bytes, *arguments: int) -> T:
        only_reads = function in (os.lstat, os.readlink) or (
            function is os.open and not arguments[0] & (os.O_ACCMODE | os.O_CREAT)
        )
        if only_reads and self._shown:
            if original := self._original(path):
                with contextlib.suppress(FileNotFoundError):
                    return self._everything.call(function, os.fsencode(original)[1:], *arguments)
                if self._top(path) == path:
                    raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))
            elif self._top(path) is not None and (status := self._own.status_or_none(path)) and is_whiteout(status):
                raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))
        return super().call(function, path, *arguments)

    def _top(self, path: bytes) -> bytes | None:
        return next((top for top in (path, *parent_folders(path), b"") if top in self._shown), None)

    def _original(self, path: bytes) -> Path | None:
        """Return the place in the original that shows at this path, unless the copy has something that covers it."""
        if (top := self._top(path)) is None:
            return None
        for place in reversed([path, *parent_folders(path)]):
            if len(place) <= len(top):
                continue
            if (status := self._own.status_or_none(place)) is None:
                break
            if not stat.S_ISDIR(status.st_mode) or self._is_opaque(place):
                return None
        return self._shown[top][0] / os.fsdecode(path[len(top) :].lstrip(b"/"))

    def _is_opaque(self, folder: bytes) -> bool:
        """Whether a folder of an overlay was removed and made again, so that it hides the original's."""
        with contextlib.suppress(OSError):
            return os.getxattr(self._own.host_path(folder), "user.overlay.opaque", follow_symlinks=False) == b"y"
        return False

    def _list_folder(self, folder: bytes) -> dict[bytes, os.stat_result]:
        entries = super()._list_folder(folder)
        if self._original(folder):
            with contextlib.suppress(OSError):
                entries |= self._own.list_folder(folder)
        if self._top(folder) is not None:
            return {name: status for name, status in entries.items() if not is_whiteout(status)}
        prefix = folder + b"/" if folder else b""
        for name in [name for name in entries if prefix + name in self._shown]:
            if status := self.status_or_none(prefix + name):
                entries[name] = status
            else:
                del entries[name]
        return entries
