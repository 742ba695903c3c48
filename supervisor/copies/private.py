"""A private copy of a workspace, with git of its own. It lasts until it is applied or discarded.

copies/ID/copy.json    what it is a copy of, and what it shows from there. A run holds a lock on `lock` beside it.
copies/ID/tree/NAME    the copy. For a subfolder of a repository, NAME is the repository's and the subfolder's path.
copies/ID/objects/N    links to the original's git objects, which the copy's git borrows
copies/ID/work/        the work folders of its overlays
"""

import contextlib
import os
import re
import shutil
import stat
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

import msgspec

from .. import limits, locking, text
from ..backends.access import Confinement
from ..backends.bubblewrap import Mount
from ..backends.copy_view import CopyView
from ..backends.git_paths import enclosing_repository, find_git_paths
from ..console import notice
from ..errors import UsageError
from ..fs import is_within, real_path, remove_tree, scan_folder, sync_disk, write_file
from ..gitignore import exact_pattern
from ..journal.values import Name, from_name, name_text, to_journal_value, to_name
from ..same_disk import storage_beside
from ..state_dir import StateDir, new_run_id
from ..tree.git_folder import INDEX, format_items, parse_items, skip_worktree
from ..tree.layered import CopyTime
from ..tree.workspace import WorkspaceDisk
from .files import CopyPlan, copy_tree

RECORD = "copy.json"
# The copy's files have other inodes and change times than the index remembers.
GIT_SETTINGS = b"\n[core]\n\tbare = false\n\tcheckStat = minimal\n\ttrustctime = false\n[gc]\n\tauto = 0\n"


class CopyRecord(msgspec.Struct):
    project: Name
    root: Name  # Below `tree`, as is `checkout`.
    checkout: Name  # The top of the repository.
    shown: list[tuple[Name, Name]]  # Each path in the copy, and its source.
    links: list[Name]  # Symlinks that need another target if the copy has another path.
    began: int = 0  # When it was made, in nanoseconds by the clock of its file system.
    ended: int = 0
    runs: list[str] = []  # Those that have worked in it, the first one first.


@dataclass
class PrivateCopy:
    folder: Path
    record: CopyRecord

    @property
    def project(self) -> Path:
        return Path(name_text(self.record.project))

    @property
    def root(self) -> Path:
        return self.folder / "tree" / name_text(self.record.root)

    @property
    def git_folder(self) -> Path:
        return self.folder / "tree" / name_text(self.record.checkout) / ".git"

    @classmethod
    def create(cls, confinement: Confinement, home: StateDir) -> "PrivateCopy":
        """Copy a workspace as it is now, to its own disk. Hidden paths are left out."""
        project = confinement.workspace
        home.create()
        storage = storage_beside(project, home.path) or home.path
        folder = storage / home.copies.name / new_run_id()
        try:
            storage.mkdir(mode=0o700, exist_ok=True)
            folder.mkdir(parents=True)
            if storage != home.path:
                home.copies.mkdir(exist_ok=True)
                (home.copies / folder.name).symlink_to(folder)
            return cls._fill(real_path(folder), confinement)
        except BaseException as error:
            cls(folder, CopyRecord("", "", "", [], [])).remove(home)
            if isinstance(error, OSError):
                raise UsageError(
                    f"cannot copy the workspace to {folder}: {error.strerror}", hint="Fix that, or leave out --copy"
                ) from None
            raise

    @classmethod
    def _fill(cls, folder: Path, confinement: Confinement) -> "PrivateCopy":
        project = confinement.workspace
        repository = enclosing_repository(project) if confinement.outer_git else None
        checkout = repository.root if repository else project
        names = to_journal_value([project, checkout.name / project.relative_to(checkout), checkout.name])
        copy = cls(folder, CopyRecord(names[0], names[1], names[2], [], []))
        copy.root.mkdir(parents=True)
        copy.record.began = folder.stat().st_ctime_ns
        hidden = {os.fsencode(path.relative_to(project)) for path in confinement.hidden if project in path.parents}
        plan = copy_tree(project, copy.root, hidden | ({b".git"} if repository else set()))
        copy._adopt(plan, project, copy.root)
        if repository:
            copy.git_folder.mkdir()
            is_worktree = repository.git_dir != repository.common
            own = {b"HEAD", b"index", b"logs/HEAD", b"config.worktree"} if is_worktree else set()
            left_out = {
                os.fsencode(entry.name)
                for entry in scan_folder(repository.common)
                if is_worktree and entry.name.isupper()
            }
            copy._adopt(
                copy_tree(repository.common, copy.git_folder, (own | left_out) - {b"HEAD"}, is_git=True),
                repository.common,
                copy.git_folder,
            )
            if is_worktree:
                copy._adopt(
                    copy_tree(repository.git_dir, copy.git_folder, {b"commondir", b"gitdir", b"locked"}, is_git=True),
                    repository.git_dir,
                    copy.git_folder,
                )
        copy._configure_git()
        if plan.unreadable:
            notice(
                "these were not copied, because you cannot read them: "
                f"{text.join_first([text.printable(p) for p in plan.unreadable])}"
            )
        (folder / "lock").touch()
        copy.record.ended = (folder / "lock").stat().st_ctime_ns
        sync_disk(folder)  # After a power cut, a queued job would otherwise find empty files.
        copy.save()
        return copy

    def _adopt(self, plan: CopyPlan, source: Path, target: Path) -> None:
        """Link what a plan has not copied, so that the copy can be read as it is."""
        for path in map(os.fsdecode, (*plan.shown_folders, *plan.large_files)):
            if is_within(target, [self.root]):
                (target / path).symlink_to(source / path)
                self.record.shown.append(
                    (to_journal_value((target / path).relative_to(self.root)), to_journal_value(source / path))
                )
        for path in map(os.fsdecode, plan.object_folders):
            (links := self.folder / "objects").mkdir(exist_ok=True)
            (link := links / str(len(os.listdir(links)))).symlink_to(source / path)
            for child in ("info", "pack"):
                (target / path / child).mkdir(parents=True)
            (target / path / "info/alternates").write_bytes(os.fsencode(link) + b"\n")
        for folder, (_, files) in plan.folders.items() if target == self.root else ():
            for name in (name for name, status in files.items() if stat.S_ISLNK(status.st_mode)):
                link = target / os.fsdecode(os.path.join(folder, name))
                if link.is_symlink() and not is_within(
                    Path(os.path.normpath(link.parent / os.readlink(link))), [target]
                ):
                    self.record.links.append(to_journal_value(link.relative_to(target)))

    def _configure_git(self) -> None:
        config = self.git_folder / "config"
        if self.git_folder.is_dir() and not self.git_folder.is_symlink() and config.is_file():
            settings = re.sub(rb"(?im)^\s*worktree\s*=.*$", b"", config.read_bytes()) + GIT_SETTINGS
            config.unlink()  # It may be a link to the original's.
            config.write_bytes(settings)

    @classmethod
    def open(cls, path: Path) -> "PrivateCopy":
        """Open the copy whose folder holds this path. Raises UsageError if it is gone."""
        for folder in (path, *path.parents):
            if folder.parent.name == "copies" and re.fullmatch(r"[0-9a-f-]+", folder.name):
                with contextlib.suppress(OSError, msgspec.DecodeError):
                    return cls(folder, msgspec.json.decode((folder / RECORD).read_bytes(), type=CopyRecord))
        raise UsageError(f"the private copy {path} is gone: it was applied or discarded, or its disk is not mounted")

    def save(self) -> None:
        write_file(self.folder / RECORD, msgspec.json.encode(self.record))

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other runs, `apply` and `discard` out of the copy. Raises UsageError if one is using it."""
        with open(self.folder / "lock", "ab") as lock:
            if not locking.try_lock(lock.fileno()):
                raise UsageError(
                    f"the private copy {self.root} is in use",
                    hint="Wait for its run to end. To find the run: supervisor ps",
                )
            yield
        if not (self.folder / RECORD).exists():
            remove_tree(self.folder)  # On NFS, `remove` could not delete the folder while the lock file was open.

    def remove(self, home: StateDir) -> None:
        (self.folder / RECORD).unlink(missing_ok=True)
        remove_tree(self.folder)
        with contextlib.suppress(OSError):
            (home.copies / self.folder.name).unlink()

    def view(self, *, is_mounted: bool = False, has_overlays: bool = False) -> CopyView:
        shown = {from_name(path): (Path(name_text(source)),) for path, source in self.record.shown}
        view = CopyView(self.project, self.root, is_mounted, has_overlays, dict(shown), self.folder / "work")
        view.git_folder = self.git_folder if self.record.checkout != self.record.root else None
        view.made = CopyTime(self.project, self.record.began, self.record.ended)
        view.on_change = lambda: self._save_shown(view)
        return view

    def open_disk(self) -> WorkspaceDisk:
        """Open the copy for reading from the host, with what it shows from the original."""
        return self.view().open_disk(self.view().git_folder)

    def _save_shown(self, view: CopyView) -> None:
        self.record.shown = [(to_name(path), to_journal_value(layers[0])) for path, layers in view.shown.items()]
        self.save()

    def confine(self, base: Confinement) -> Confinement:
        """Return the confinement of a run in the copy, on this host. `attach` must come before its first sandbox."""
        view = self.view(is_mounted=base.container is not None)
        view.has_overlays = base.can_overlay(
            [layers[0] for layers in view.shown.values() if layers[0].is_dir()][:1], self.folder / "work"
        )
        links = [Path(entry.path) for entry in scan_folder(self.folder / "objects")]
        view.outer_mounts = [Mount("read", link, real_path(link)) for link in links if link.exists()]
        if view.git_folder and view.is_mounted:
            dot_git = self.project.parents[len(self.root.parts) - len(self.git_folder.parts)] / ".git"
            if not dot_git.is_dir():  # A folder cannot be mounted on a file.
                (pointer := self.folder / "gitdir").write_bytes(b"gitdir: " + os.fsencode(self.git_folder) + b"\n")
                view.outer_mounts.append(Mount("read", dot_git, pointer))
            view.outer_mounts.append(Mount("write", dot_git if dot_git.is_dir() else self.git_folder, self.git_folder))
        view.python_path = None if view.is_mounted else self.folder / "python"
        confinement = view.confine(base)
        others = [] if is_within(self.folder, base.hidden) else [self.folder.parent.parent]
        hooks = [path for path in find_git_paths(self.root).protected if is_within(path, [self.folder])]
        git = confinement.outer_git or view.path / ".git"
        protected = [git / path.relative_to(self.git_folder) for path in hooks if is_within(path, [self.git_folder])]
        return replace(
            confinement,
            hidden=(*confinement.hidden, *others),
            protected=(
                *protected,
                *(
                    path
                    for path in base.protected
                    if is_within(path, confinement.writable[1:]) and not is_within(path, [git])
                ),
            ),
        )

    @contextlib.contextmanager
    def attach(self, view: CopyView, run: str) -> Iterator[None]:
        """Lock the copy, and prepare it for sandboxes that see it this way. Their work is synced at the end."""
        with self.locked():
            self.record = self.open(self.root).record  # Another run may have changed it since the request was built.
            self.record.runs.append(run)
            view.shown.clear()
            view.shown.update(self.view().shown)
            for path, (source,) in list(view.shown.items()):
                self._prepare_shown(view, path, source)
            view.on_change()
            if not view.is_mounted:
                self._prepare_other_path(view)
            if names := [
                os.fsdecode(path)
                for path in view.read_only
                if view.shown[path][0].is_dir() and not path.startswith(b".git/")
            ]:
                names = [name.removesuffix("/.original/node_modules") for name in names]
                notice(
                    "this host cannot mount overlays, so these folders are not copied. "
                    f"The run sees the originals, read-only: {text.join_first(names, 6)}"
                )
            try:
                yield
            finally:
                for path, (source,) in view.shown.items() if view.is_mounted else ():
                    self._link_if_unused(path, source)
                with contextlib.suppress(OSError):  # The run must be sealed anyway, and `apply` notices damage.
                    sync_disk(self.folder)

    def _prepare_shown(self, view: CopyView, path: bytes, source: Path) -> None:
        target = self.root / os.fsdecode(path)
        if real_path(target.parent) != target.parent:
            del view.shown[path]
            return
        self._link_if_unused(path, source)
        if not target.is_symlink():
            if target.exists() and not view.has_overlays:
                raise UsageError(
                    f"{target} has changes that are stored in an overlay, and this host cannot mount overlays",
                    hint="Run this command on the host that made the copy",
                )
            return
        target.unlink()
        del view.shown[path]
        is_build_cache = (source / "CACHEDIR.TAG").exists() and not (source / "pyvenv.cfg").exists()
        if not source.exists() or (is_build_cache and not view.has_overlays):
            return
        if target.name == "node_modules" and target.parent.name != ".original" and not view.has_overlays:
            view.show_packages(path, source)
            return
        view.show(path, (source,))
        if view.has_overlays and (source / ".modules.yaml").is_file():  # Each sandbox rewrites this note of pnpm's.
            shutil.copy2(source / ".modules.yaml", target / ".modules.yaml", follow_symlinks=False)

    def _link_if_unused(self, path: bytes, source: Path) -> None:
        """Turn an empty mount point into a link to the original, which an editor or TensorBoard can follow."""
        target = self.root / os.fsdecode(path)
        with contextlib.suppress(OSError):
            if real_path(target) == target and (target.is_dir() or not target.stat().st_size):
                target.rmdir() if target.is_dir() else target.unlink()
                target.symlink_to(source)

    def _prepare_other_path(self, view: CopyView) -> None:
        """Make links, `../` paths, editable installs and git work although the copy is not at the workspace's path."""
        if view.python_path is None or view.python_path.exists():
            return
        for link in (self.root / name_text(name) for name in self.record.links):
            if link.is_symlink() and real_path(link.parent) == link.parent:
                target = os.path.normpath(self.project / link.parent.relative_to(self.root) / os.readlink(link))
                link.unlink()
                link.symlink_to(view.redirect(target))
        for ours, theirs in zip(self.root.parents, self.project.parents, strict=False):
            for entry in islice(scan_folder(theirs), limits.MAX_MOUNTED_FILES) if ours != self.folder else ():
                with contextlib.suppress(FileExistsError):
                    (ours / entry.name).symlink_to(entry.path) if entry.name != ".git" else None
            if ours.parent == self.folder:
                break
        self._hide_links_from_git(view)
        view.python_path.mkdir()
        from ..contract import probe  # Slow to import, and seldom needed.

        probe.install(view.python_path, {"workspace": [view.path], "original": view.redirected_from})

    def _hide_links_from_git(self, view: CopyView) -> None:
        """Keep git from committing a link that stands for a shown path, or for a folder beside a subfolder."""
        checkout = self.git_folder.parent
        if not self.git_folder.is_dir() or self.git_folder.is_symlink():
            return
        links = [self.root / os.fsdecode(path) for path in view.shown]
        links += [
            Path(e.path)
            for top in self.root.parents
            if is_within(top, [checkout])
            for e in scan_folder(top)
            if e.is_symlink()
        ]
        names = {os.fsencode(link.relative_to(checkout)) for link in links}
        (self.git_folder / "info").mkdir(exist_ok=True)
        exclude, lines = (
            self.git_folder / "info/exclude",
            [os.fsencode(exact_pattern(os.fsdecode(n))) for n in sorted(names)],
        )
        write_file(exclude, b"\n".join([exclude.read_bytes() if exclude.is_file() else b"", *lines, b""]), mode=0o666)
        index = self.git_folder / "index"
        if index.is_file() and (
            content := format_items(INDEX, skip_worktree(parse_items(INDEX, index.read_bytes()), names))
        ):
            write_file(index, content, mode=0o666)
