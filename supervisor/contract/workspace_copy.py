"""A temporary copy of any tree, which runs as if it were the workspace: for old tests, reruns and bisect."""

import contextlib
import errno
import os
import re
import shutil
import stat
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from itertools import accumulate
from pathlib import Path

from .. import limits
from ..backends.copy_view import CODE, CopyView
from ..backends.launcher import Backend
from ..backends.scratch import Scratch
from ..fs import is_within, remove_tree
from ..store.reader import ContentMissing, Store
from ..tree.disk import SafeDisk, stat_signature
from ..tree.index import parent_folders
from ..tree.kept import copy_file
from ..tree.tree import Version, same
from ..tree.workspace import WorkspaceDisk

Files = Mapping[bytes, Version]


@dataclass(frozen=True)
class CopyContents:
    """The files and folders to put into a copy."""

    files: Files
    live: Files  # The files now in the original. They are copied from there, not from the store.
    ignored: Collection[bytes] = ()  # Paths of the original that are in no tree, such as `.venv`.
    folders: Collection[bytes] = ()  # Empty folders to create.
    replaced: Mapping[bytes, bytes] = field(default_factory=dict)  # Other content for some of `files`.


class WorkspaceCopy:
    def __init__(
        self, backend: Backend, original: Path | None, name: str, check_cancelled: Callable[[], None] = lambda: None
    ) -> None:
        """`original` is None for a tree whose workspace is not on this machine."""
        self._base, self._original, self._check_cancelled = backend, original, check_cancelled
        self._scratch = Scratch(backend.confinement.scratch_root)
        self.root = self._scratch.path / (name if re.fullmatch(r"\w[\w.+-]{0,99}", name) else "workspace")
        self.root.mkdir()
        confinement = backend.confinement
        self.view = CopyView(
            original, self.root, original is not None and confinement.container is not None, base=confinement.copy
        )
        outer = confinement.copy.outer_mounts if confinement.copy else []
        self.view.outer_mounts = [mount._replace(kind="read") for mount in outer]
        self._written: dict[bytes, tuple[object, bytes]] = {}  # What each file was made from, and its signature.
        self._tried_overlays = False
        hidden = backend.confinement.hidden
        self._hidden = [path for path in hidden if original and path != original and is_within(path, [original])]

    def close(self) -> None:
        self._scratch.close()

    @property
    def backend(self) -> Backend:
        """A back end that works in the copy, and has no way to write to the original or its repository."""
        return replace(self._base, confinement=self.view.confine(self._base.confinement), changes=None)

    def fill(self, contents: CopyContents, store: Store) -> dict[bytes, ContentMissing | None]:
        """Make the copy hold exactly this, rewriting only what differs. Raises OSError.

        Returns the files that it lacks, each with the store's error, or with None if it was never stored.
        """
        files = {path: version for path, version in contents.files.items() if not self._is_hidden(path)}
        needed_bytes = sum(v.size for p, v in files.items() if v.stored and p not in contents.live)
        if needed_bytes > shutil.disk_usage(self.root).free:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        live = {path for path in files if same(files[path], contents.live.get(path))} - contents.replaced.keys()
        large = _large_data_paths(files, live, contents.live)
        files = {path: version for path, version in files.items() if large.isdisjoint((path, *parent_folders(path)))}
        folders = {folder for path in (*files, *large) for folder in parent_folders(path)}
        folders |= {
            f for f in contents.folders if f and not any(p in files or p in large for p in (f, *parent_folders(f)))
        }
        # A mixture of two trees can have a link where the other has a folder. No write may go through that link.
        wanted = {path: contents.replaced.get(path, files[path]) for path in files.keys() - folders}
        self._remove_all_but(wanted, folders)
        for folder in sorted(folders):
            os.makedirs(self._host_path(folder), exist_ok=True)

        absent: dict[bytes, ContentMissing | None] = {}
        with contextlib.closing(self._base.confinement.open_disk()) as disk:
            for path in wanted.keys() - self._written.keys():
                self._check_cancelled()
                try:
                    if path in live:
                        self._copy_file(disk, path)
                    elif path in contents.replaced or files[path].stored:
                        self._write_file(path, files[path], contents.replaced.get(path), store)
                    else:
                        absent[path] = None
                        continue
                    self._written[path] = wanted[path], stat_signature(os.lstat(self._host_path(path)))
                except ContentMissing as error:
                    self._host_path(path).unlink(missing_ok=True)
                    absent[path] = error
            ignored = [p for p in contents.ignored if p not in wanted and folders.issuperset(parent_folders(p))]
            self._share_all(disk, sorted(large), [p for p in ignored if p not in folders and not self._is_hidden(p)])
        return absent

    def _host_path(self, path: bytes) -> Path:
        return self.root / os.fsdecode(path)

    def _is_hidden(self, path: bytes) -> bool:
        return bool(self._hidden) and is_within(self._base.confinement.workspace / os.fsdecode(path), self._hidden)

    def _remove_all_but(self, wanted: Mapping[bytes, object], folders: Collection[bytes]) -> None:
        """Remove what an earlier use left or changed. None of its processes is alive, and no link is followed."""
        kept, pending = {}, [b""]
        while pending:
            folder = pending.pop()
            self._host_path(folder).chmod(0o755)
            for entry in os.scandir(self._host_path(folder)):
                path, status = os.path.join(folder, os.fsencode(entry.name)), entry.stat(follow_symlinks=False)
                if not stat.S_ISDIR(status.st_mode):
                    if path in wanted and self._written.get(path) == (wanted[path], stat_signature(status)):
                        kept[path] = self._written[path]
                    else:
                        os.unlink(entry.path)
                elif path in folders:
                    pending.append(path)
                else:
                    remove_tree(Path(entry.path))
        self._written = kept

    def _copy_file(self, disk: SafeDisk, path: bytes) -> None:
        """Copy a file of the original with its modification time, which make and compilers rely on."""
        status = disk.status(path)
        if status is not None and stat.S_ISLNK(status.st_mode):
            os.symlink(self.view.redirect(os.fsdecode(disk.readlink(path))), self._host_path(path))
        elif status is not None and stat.S_ISREG(status.st_mode):
            with open(disk.open(path), "rb") as source, open(self._host_path(path), "xb") as target:
                copy_file(source.fileno(), target.fileno())

    def _write_file(self, path: bytes, version: Version, content: bytes | None, store: Store) -> None:
        if content is None and version.kind == "link":
            target = os.fsdecode(store.read(version.sha256, limits.MAX_LINK_TARGET_BYTES)).replace("\0", "")
            os.symlink(self.view.redirect(target), self._host_path(path))
            return
        with open(self._host_path(path), "xb") as file:
            file.writelines(store.stream(version.sha256, version.size) if content is None else [content])
            os.fchmod(file.fileno(), version.mode & 0o777)

    def _share_all(self, disk: WorkspaceDisk, data: list[bytes], ignored: list[bytes]) -> None:
        """Make large data and ignored paths available: mount or link them, or copy those that are small."""
        view = self.view
        view.shown = {}
        found = {path: status for path in (*data, *ignored) if (status := disk.status(path))}
        folders = [disk.host_path(path) for path, status in found.items() if stat.S_ISDIR(status.st_mode)]
        if folders and not self._tried_overlays:
            self._tried_overlays = True
            view.has_overlays = view.is_mounted and self._base.confinement.can_overlay(folders)
        for path, status in found.items():
            self._check_cancelled()
            source, is_folder = disk.host_path(path), stat.S_ISDIR(status.st_mode)
            inner = [top for top in (view.base.shown if view.base else ()) if top.startswith(path + b"/")]
            if not is_folder and not (stat.S_ISREG(status.st_mode) and _exceeds_copy_limit(status.st_size)):
                self._copy_file(disk, path)
            elif not is_folder or view.has_overlays or path in data or inner:
                view.show(path, disk.layers(path))
                view.shown |= {top: disk.layers(top) for top in inner}
            elif source.name == "node_modules" and not any(is_within(hidden, [source]) for hidden in self._hidden):
                view.show_packages(path, source)
            elif (
                source.name == ".git"
                or (source / "pyvenv.cfg").exists()
                or not self._copy_folder(source, self._host_path(path))
            ):
                view.show(path, disk.layers(path))

    def _copy_folder(self, source: Path, target: Path) -> bool:
        """Copy an ignored folder that tools write to, such as `.tox`. Returns False if it is too large for that."""
        sizes = (os.lstat(os.path.join(top, name)).st_size for top, _, names in os.walk(source) for name in names)
        if any(total > limits.MAX_COPIED_IGNORED_BYTES for total in accumulate(max(size, 4096) for size in sizes)):
            return False
        if any(is_within(path, [source]) for path in self._hidden):
            return False
        with contextlib.suppress(shutil.Error):  # Sockets and unreadable files are left out.
            shutil.copytree(source, target, symlinks=True)
        return True


def _exceeds_copy_limit(size: int) -> bool:
    return size > limits.MAX_COPIED_FILE_BYTES


def _large_data_paths(files: Files, live: Collection[bytes], original: Iterable[bytes]) -> set[bytes]:
    """Choose the unchanged data folders and large files to mount or link rather than copy."""
    differing = [path for path in files if path not in live or CODE.search(path)]
    differing += [path for path in original if path not in files]
    mixed = {folder for path in differing for folder in parent_folders(path)}
    counts, sizes = Counter[bytes](), Counter[bytes]()
    for path in live:
        top = next((folder for folder in reversed([*parent_folders(path)]) if folder not in mixed), None)
        if top is not None:
            counts[top] += 1
            sizes[top] += files[path].size
    folders = {f for f in counts if counts[f] > limits.MAX_COPIED_DATA_FILES or sizes[f] > limits.MAX_COPIED_DATA_BYTES}
    large = [
        path for path in live if _exceeds_copy_limit(files[path].size) and folders.isdisjoint(parent_folders(path))
    ]
    return folders | set(sorted(large, key=lambda path: -files[path].size)[: limits.MAX_MOUNTED_FILES])
