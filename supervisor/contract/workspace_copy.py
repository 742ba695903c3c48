"""A copy of any tree that runs as if it were the workspace, for old tests, held-out tests, reruns and bisect.

With namespaces or a container, the copy is mounted at the workspace's own path. Without, it has another path, the
original cannot be read, and paths into the original are redirected.
"""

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
from ..backends.bubblewrap import Mount
from ..backends.git_paths import find_git_paths
from ..backends.launcher import Backend
from ..backends.scratch import Scratch, remove_tree
from ..fs import is_within
from ..store.reader import ContentMissing, Store
from ..tree.disk import SafeDisk, stat_signature
from ..tree.index import parent_folders
from ..tree.tree import Version, same

Files = Mapping[bytes, Version]

CODE = re.compile(rb"\.(?:py|[cm]?[jt]sx?|go|rs|sh|c|cc|cpp|h|java|rb)\Z")
# The caches that JavaScript tools write inside node_modules.
PACKAGE_CACHES = frozenset((".cache", ".vite", ".vite-temp", ".vitest", ".tmp"))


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
        self.is_mounted = original is not None and backend.confinement.container is not None
        self.path = original if original and self.is_mounted else self.root  # As a sandbox sees it.
        self.shown: list[bytes] = []  # Paths that are mounted or linked from the original, not copied.
        self._mounts: list[Mount] = []
        self._written: dict[bytes, tuple[object, bytes]] = {}  # What each file was made from, and its signature.
        self._has_overlays: bool | None = None
        hidden = backend.confinement.hidden
        self._hidden = [path for path in hidden if original and path != original and is_within(path, [original])]

    def close(self) -> None:
        self._scratch.close()

    @property
    def redirected_from(self) -> Path | None:
        return None if self.is_mounted else self._original

    @property
    def read_only(self) -> list[bytes]:
        return [] if self._has_overlays else self.shown

    def redirect(self, text: str, original: Path | None = None) -> str:
        """Return a command or a variable's value with the copy's path in place of the workspace's."""
        original = original or self._original
        if original is None or original == self.path or len(original.parts) < 2:
            return text
        whole_path = r"(?:(?<![\w./~])|(?<=-[A-Za-z]))" + re.escape(str(original)) + r"(?![\w.+-])"
        return re.sub(whole_path, lambda _: str(self.root), text)

    def environment(self, variables: Mapping[str, str]) -> dict[str, str]:
        # uv would install the copy into the environment, which is shared with the original.
        no_sync = {"UV_NO_SYNC": "1"} if b".venv" in self.shown else {}
        return {name: self.redirect(value) for name, value in variables.items()} | no_sync

    @property
    def backend(self) -> Backend:
        """A back end that works in the copy, and has no way to write to the original or its repository."""
        base, original = self._base.confinement, self._original
        writable, readable, hidden = list(base.writable[1:]), list(base.readable), list(base.hidden)
        if original is not None:
            git = find_git_paths(original, mounts=self.is_mounted).writable
            writable = [path for path in writable if not is_within(path, [original]) and path not in git]
            readable = [*(path for path in readable if not is_within(path, [original])), *git]
            if not self.is_mounted:
                writable = [path for path in writable if not is_within(original, [path])]
                readable += [original / os.fsdecode(path) for path in self.shown]
                hidden.append(original)
        confinement = replace(
            base,
            workspace=self.path,
            writable=(self.path, *writable),
            readable=tuple(readable),
            hidden=tuple(hidden),
            protected=(),
            git_state_folder=None,
            copy_mounts=(Mount("write", self.path, self.root), *self._mounts) if self.is_mounted else (),
        )
        return replace(self._base, confinement=confinement, changes=None)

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
        with contextlib.closing(SafeDisk(self._original or self.root)) as disk:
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
            os.symlink(self.redirect(os.fsdecode(disk.readlink(path))), self._host_path(path))
        elif status is not None and stat.S_ISREG(status.st_mode):
            with open(disk.open(path), "rb") as source, open(self._host_path(path), "xb") as target:
                shutil.copyfileobj(source, target)
                target.flush()
                os.fchmod(target.fileno(), status.st_mode & 0o777)
                os.utime(target.fileno(), ns=(status.st_atime_ns, status.st_mtime_ns))

    def _write_file(self, path: bytes, version: Version, content: bytes | None, store: Store) -> None:
        if content is None and version.kind == "link":
            target = os.fsdecode(store.read(version.sha256, limits.MAX_LINK_TARGET_BYTES)).replace("\0", "")
            os.symlink(self.redirect(target), self._host_path(path))
            return
        with open(self._host_path(path), "xb") as file:
            file.writelines(store.stream(version.sha256, version.size) if content is None else [content])
            os.fchmod(file.fileno(), version.mode & 0o777)

    def _share_all(self, disk: SafeDisk, data: list[bytes], ignored: list[bytes]) -> None:
        """Make large data and ignored paths available: mount or link them, or copy those that are small."""
        self.shown, self._mounts = [], []
        found = {path: status for path in (*data, *ignored) if (status := disk.status(path))}
        folders = [disk.root / os.fsdecode(path) for path, status in found.items() if stat.S_ISDIR(status.st_mode)]
        if self._has_overlays is None and folders:
            confinement = self._base.confinement
            bubblewrap = confinement.bubblewrap if confinement.container is confinement.bubblewrap else None
            overlays = [Mount("overlay", folder) for folder in folders]
            self._has_overlays = self.is_mounted and bubblewrap is not None and not bubblewrap.probe_error(overlays)
        for path, status in found.items():
            self._check_cancelled()
            source, target = disk.root / os.fsdecode(path), self._host_path(path)
            if not stat.S_ISDIR(status.st_mode) and not (
                stat.S_ISREG(status.st_mode) and _exceeds_copy_limit(status.st_size)
            ):
                self._copy_file(disk, path)
                continue
            self.shown.append(path)
            if not stat.S_ISDIR(status.st_mode) or self._has_overlays or path in data:
                self._share(source, target)
            elif source.name == "node_modules" and not any(is_within(hidden, [source]) for hidden in self._hidden):
                self._share_packages(source, target)
            elif source.name == ".git" or (source / "pyvenv.cfg").exists() or not self._copy_folder(source, target):
                self._share(source, target)

    def _share(self, source: Path, target: Path) -> None:
        """Mount a path of the original in the copy, or link to it if there are no mounts."""
        if not self.is_mounted:
            target.symlink_to(source)
            return
        inside, is_folder = self.path / target.relative_to(self.root), source.is_dir()
        target.mkdir() if is_folder else target.touch()
        mount_source = None if inside == source else source
        self._mounts.append(Mount("overlay" if is_folder and self._has_overlays else "read", inside, mount_source))

    def _share_packages(self, source: Path, target: Path) -> None:
        """Make a writable `node_modules` of links. Links to the workspace's own packages then point into the copy."""
        original = target / ".original/node_modules"
        original.parent.mkdir(parents=True)
        self._share(source, original)
        pending = [Path(name) for name in set(os.listdir(source)) - PACKAGE_CACHES - {".original"}]
        while pending:
            name = pending.pop()
            if (source / name).is_symlink():
                (target / name).symlink_to(self.redirect(os.readlink(source / name)))
            elif str(name).startswith("@") and len(name.parts) == 1 and (source / name).is_dir():
                (target / name).mkdir()
                pending += [name / package for package in os.listdir(source / name)]
            else:
                (target / name).symlink_to(os.path.relpath(original / name, (target / name).parent))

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
