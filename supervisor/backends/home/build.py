"""Fill a private home with the links and settings of a HomePlan.

A sandbox of another run may be changing the same home, so each folder is opened by descriptor, and no symlink that a
sandbox made is followed.
"""

import contextlib
import json
import os
import re
import shutil
import stat
from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path, PurePath

from ...fs import is_within, open_regular, pin_folder, read_file, real_path, remove_tree, scan_folder
from . import allowed, pnpm
from .plan import HomePlan

MAX_STRAY_ENTRIES = 20_000
# These bound the time that a start takes. In a tree, a larger folder is linked whole, and so are the oldest ones.
MAX_FOLDER_ENTRIES, MAX_LINKED_FILES = 2_000, 2_000
MAX_COPIED_BYTES = 256  # Tools rewrite or lock files this small, such as the refs of Hugging Face's cache.
COPIED_SUFFIXES, MAX_INDEX_BYTES = (".db", ".pth"), 1 << 20  # Indexes that tools rewrite. A larger .pth is a model.
LOCK_SUFFIXES = (".lock", ".locks")  # Left out: tools make their own.


class HomeBuilder:
    """Keeps one private home up to date. Without `keeps_changes`, each build removes all but the caches."""

    def __init__(self, plan: HomePlan, root: Path, *, keeps_changes: bool) -> None:
        self.plan, self.root, self._keeps_changes = plan, root, keeps_changes
        self._links = dict(self._expanded_links())
        self._is_alone, self._linked_files = False, 0
        # Never copied from: the first are hidden by name, and in the others a sandbox could swap in a symlink.
        self._skipped = {str(path) for path in (*plan.denied, *plan.writable)}

    def build(self, *, is_alone: bool = False) -> None:
        """Create or update the home. `is_alone` says that no other run is using it."""
        plan, root = self.plan, self.root
        self._is_alone = is_alone
        root.mkdir(parents=True, exist_ok=True)
        root.chmod(0o700)
        settings = {name: item.text for name, item in plan.settings.items() if not self._is_linked(name)}
        self._remove_stale({*self._links, *settings})
        if not self._keeps_changes:
            planned = (*self._links, *settings, *plan.folders, *plan.trees)
            self._remove_all_but(
                root, "", {*allowed.CACHES, *self._links, *settings}, _parents(planned, allowed.CACHES)
            )
        for name in (*allowed.SHARED_FOLDERS, *plan.folders, *plan.trees):
            if not self._is_linked(name):
                with contextlib.suppress(OSError), self._open_folder(name) as folder:
                    if source := plan.folders.get(name) or plan.trees.get(name):
                        self._linked_files = 0
                        self._link_entries(source, folder, is_deep=name in plan.trees)
        for name, target in self._links.items():
            with contextlib.suppress(OSError), self._open_folder(os.path.dirname(name)) as folder:
                self._place_link(target, folder / os.path.basename(name))
        for name, text in settings.items():
            with contextlib.suppress(OSError), self._open_folder(os.path.dirname(name)) as folder:
                _write_if_different(folder / os.path.basename(name), os.fsencode(self._relocate(text)))

    def stray_files(self, since_ns: int) -> Iterator[str]:
        """Yield the files changed since then outside the dot folders, which a user would look for in the real home."""
        known = {name.partition("/")[0] for name in (*allowed.TOOLCHAINS, *allowed.DOWNLOADS)}
        pending = [entry for entry in scan_folder(self.root) if entry.name[0] != "." and entry.name not in known]
        for _ in range(MAX_STRAY_ENTRIES):
            if not pending:
                return
            with contextlib.suppress(OSError):
                if (entry := pending.pop()).is_dir(follow_symlinks=False):
                    pending += scan_folder(Path(entry.path))
                elif not entry.is_symlink() and entry.stat().st_ctime_ns >= since_ns:
                    yield os.path.relpath(entry.path, self.root)

    def _relocate(self, text: str) -> str:
        """Point a setting that names a cache of the user's at the private home's."""
        for name in (".cache", ".npm"):
            text = text.replace(f"{self.plan.user.path}/{name}", f"{self.root}/{name}")
        return re.sub(r"(?m)^(store-dir *=).*", lambda found: f"{found[1]}{self.root / pnpm.STORE}", text)

    def _expanded_links(self) -> Iterator[tuple[str, Path]]:
        """Yield the links to make. A read-only folder that has to hold writable ones is replaced by its entries."""
        plan = self.plan
        private = {*allowed.CACHES, *allowed.SHARED_FOLDERS, pnpm.SETTINGS}
        containing = {".", *allowed.SHARED_FOLDERS, *_parents(private, plan.folders, plan.trees)}
        pending, links = list(plan.links.items()), dict[str, Path]()
        while pending:
            name, target = pending.pop()
            if name not in containing or (name != "." and is_within(target, plan.writable)):
                links.setdefault(name, target)  # An agent's own folder comes first, even if the whole home is granted.
            elif name != ".cache" or name in plan.links:  # A grant of the whole home leaves the caches private.
                entries = (
                    (os.path.normpath(f"{name}/{entry.name}"), Path(entry.path)) for entry in scan_folder(target)
                )
                pending += [
                    (child, path)
                    for child, path in entries
                    if not plan.is_hidden(real_path(path))
                    and (child in containing or child not in (*private, *plan.folders, *plan.trees))
                ]
        for name, target in links.items():
            if not any(str(parent) in links for parent in PurePath(name).parents):
                yield name, target

    def _is_linked(self, name: str) -> bool:
        return any(str(part) in self._links for part in (name, *PurePath(name).parents))

    @contextlib.contextmanager
    def _open_folder(self, name: str) -> Iterator[Path]:
        """Create a folder in the home, and yield a path to it that stays valid whatever a sandbox renames."""
        with contextlib.ExitStack() as stack:
            folder = self.root
            for part in PurePath(name).parts:
                if self._is_alone and os.path.islink(folder / part):
                    os.unlink(folder / part)
                folder = stack.enter_context(_create_and_pin(folder / part))
            yield folder

    def _remove_stale(self, planned: set[str]) -> None:
        """Remove the links and settings that earlier runs were given and this one is not, unless those still run."""
        manifest, earlier = self.root.with_suffix(".json"), set[str]()
        with contextlib.suppress(OSError, ValueError):
            earlier = set(json.loads(manifest.read_bytes()))
        if self._is_alone:
            for name in sorted(earlier - planned):
                with contextlib.suppress(OSError), self._open_folder(os.path.dirname(name)) as folder:
                    os.unlink(folder / os.path.basename(name))
        with contextlib.suppress(OSError):
            _write_if_different(manifest, json.dumps(sorted(planned if self._is_alone else planned | earlier)).encode())

    def _remove_all_but(self, folder: Path, prefix: str, kept: Collection[str], parents: Collection[str]) -> None:
        """Remove what a sandbox wrote outside the caches."""
        for entry in scan_folder(folder):
            name = prefix + entry.name
            if name in kept or (entry.is_symlink() and not self._is_alone):  # That may be another run's grant.
                continue
            with contextlib.suppress(OSError):
                if name in parents and entry.is_dir(follow_symlinks=False):
                    with _create_and_pin(Path(entry.path)) as child:
                        self._remove_all_but(child, f"{name}/", kept, parents)
                else:
                    _remove(Path(entry.path))

    def _place_link(self, target: Path, link: Path) -> None:
        """Make a symlink, in place of whatever has its name. What an agent saved there is renamed, not deleted."""
        if _is_index(target) and not is_within(target, (*self.plan.writable, *self.plan.denied)):
            _copy_if_newer(target, link)
            return
        if os.path.islink(link) and os.readlink(link) == str(target):
            return
        if self._keeps_changes and os.path.exists(link) and not os.path.islink(link):
            link.rename(link.with_name(f"{link.name}.private-{os.urandom(3).hex()}"))
        elif os.path.lexists(link):
            _remove(link)
        link.symlink_to(target)

    def _link_entries(self, source: Path, folder: Path, *, is_deep: bool, is_top: bool = True) -> None:
        """Give a private folder a link to each entry of `source` that it lacks, and remove links to deleted ones."""
        ours, entries = {entry.name: entry for entry in scan_folder(folder)}, scan_folder(source)
        if is_deep and is_top:
            entries.sort(key=_last_change, reverse=True)
        self._linked_files += len(entries) * (not is_top)
        for entry in entries:
            existing = ours.pop(entry.name, None)
            if entry.name.endswith(LOCK_SUFFIXES) or entry.path in self._skipped:
                continue
            with contextlib.suppress(OSError):
                if is_deep and entry.is_dir(follow_symlinks=False) and self._can_enter(entry.path, is_top):
                    if existing and existing.is_symlink() and self._is_alone:
                        os.unlink(existing.path)
                    with _create_and_pin(folder / entry.name) as child:
                        self._link_entries(Path(entry.path), child, is_deep=True, is_top=False)
                elif existing and existing.is_symlink() and (is_deep or self._keeps_changes):
                    continue
                elif entry.is_file(follow_symlinks=False) and _needs_copy(entry, is_deep):
                    _copy_if_newer(Path(entry.path), folder / entry.name)
                elif existing is None:
                    os.symlink(entry.path, f"{folder}/{entry.name}")
                elif not (is_deep or self._keeps_changes):
                    self._place_link(Path(entry.path), folder / entry.name)
        for name, entry in ours.items():
            with contextlib.suppress(OSError):
                if entry.is_symlink() and os.readlink(entry.path) == str(source / name):
                    os.unlink(entry.path)

    def _can_enter(self, folder: str, is_top: bool) -> bool:
        """Return whether the limits leave room to link each entry of a folder."""
        if self._linked_files >= MAX_LINKED_FILES * (1 if is_top else 2):
            return False
        with os.scandir(folder) as entries:
            return next(islice(entries, MAX_FOLDER_ENTRIES, None), None) is None


def _last_change(entry: os.DirEntry[str]) -> float:
    """Return when a folder, or a folder directly in it, last got or lost an entry."""
    with contextlib.suppress(OSError), os.scandir(entry.path) as children:
        return max(item.stat(follow_symlinks=False).st_mtime for item in (entry, *islice(children, 8)))
    return 0


def _is_index(path: Path) -> bool:
    return (
        path.name.endswith(COPIED_SUFFIXES)
        and not path.is_symlink()
        and 0 < path.stat().st_size <= MAX_INDEX_BYTES
        and path.is_file()
    )


def _needs_copy(entry: os.DirEntry[str], is_deep: bool) -> bool:
    return entry.stat().st_size <= (
        MAX_INDEX_BYTES if entry.name.endswith(COPIED_SUFFIXES) else MAX_COPIED_BYTES if is_deep else -1
    )


def _parents(*groups: Collection[str]) -> set[str]:
    return {str(parent) for names in groups for name in names for parent in PurePath(name).parents}


def _create_and_pin(path: Path) -> contextlib.AbstractContextManager[Path]:
    with contextlib.suppress(FileExistsError):
        os.mkdir(path)
    return pin_folder(path)


def _remove(path: Path) -> None:
    if stat.S_ISDIR(path.lstat().st_mode):
        remove_tree(path)
    else:
        path.unlink()


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[int]:
    """Yield the descriptor of a new file, which replaces `path` when the block ends."""
    draft = path.with_name(f".{os.urandom(8).hex()}")
    fd = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    try:
        yield fd
        os.replace(draft, path)
    finally:
        os.close(fd)
        draft.unlink(missing_ok=True)


def _write_if_different(path: Path, content: bytes) -> None:
    with contextlib.suppress(OSError):
        if read_file(path, len(content), follow=False) == content:
            return
    with _replacing(path) as fd, open(fd, "wb", closefd=False) as file:
        file.write(content)


def _copy_if_newer(source: Path, copy: Path) -> None:
    status = source.stat()
    if not os.path.lexists(copy) or copy.lstat().st_mtime_ns < status.st_mtime_ns:
        with (
            open(open_regular(source, follow=False), "rb") as original,
            _replacing(copy) as fd,
            open(fd, "wb", closefd=False) as file,
        ):
            shutil.copyfileobj(original, file)
