"""Plan the three-way merge of a copy's files and folders into the workspace. Planning changes nothing."""

import contextlib
import os
import stat
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from .. import text
from ..errors import UsageError
from ..replay.checkout import Content
from ..replay.merge import Conflict, merge_files
from ..replay.transaction import Move, Transaction
from ..store.reader import ContentMissing
from ..tree.disk import FileReplaced, is_file_or_link, read_version
from ..tree.index import parent_folders
from ..tree.tree import Version, same
from ..tree.workspace import Stamp, UnlockingDisk, is_cache
from .apply_work import CopyWork, Unrecorded

EDITED = "edited in the copy, and not by the run. To apply it: supervisor apply RUN PATH"
BY_CHECK = "written by a check"
NOT_NAMED = "not among the paths that you named"


class ApplyPlan:
    """The moves of one apply, and what it does not bring."""

    def __init__(self, work: CopyWork, disk: UnlockingDisk, only: Sequence[bytes] = (), *, force: bool = False) -> None:
        self.work, self.disk, self.only, self._force = work, disk, only, force
        self.changes = Transaction(disk, work.store)
        self.conflicts: dict[bytes, str] = {}  # Any of these prevents the apply.
        self.clashes: list[bytes] = []  # Those that are edits of one file, which `force` can settle.
        self.left: dict[bytes, str] = {}  # What stays in the copy, which is kept for it.
        self.skipped: dict[bytes, str] = {}  # What is not applied, and is no reason to keep the copy.
        self.files: dict[bytes, Version | None] = {}  # The copy's version of each recorded file to apply.
        self.has_other_ignored = False  # Whether ignored paths will differ from those that the verdict was about.
        self._check_selection()

    @property
    def is_empty(self) -> bool:
        return not (self.changes.moves or self.changes.git_moves)

    @property
    def is_whole(self) -> bool:
        return not (self.left or self.conflicts)

    def is_selected(self, path: bytes) -> bool:
        return not self.only or not {path, *parent_folders(path), b""}.isdisjoint(self.only)

    def _check_selection(self) -> None:
        work = self.work
        changed = [*work.work, *work.edited, *work.by_checks, *work.unrecorded]
        known = {b"", *changed, *(folder for path in changed for folder in parent_folders(path))} if self.only else ()
        for name in (os.fsdecode(path) for path in self.only if path not in known):
            hint = text.did_you_mean(name, map(os.fsdecode, changed[:1000])) or ". Nothing was applied."
            raise UsageError(f'run {work.last.run} changed nothing at "{name}"{hint}')

    def select_files(self, applied: Mapping[bytes, Version | None]) -> None:
        """Choose the recorded files to apply. `applied` has the versions that an earlier apply has brought."""
        work = self.work
        for path in sorted({*work.work, *work.edited, *work.by_checks}):
            now = work.now.get(path)
            if path in applied and same(applied[path], now):
                continue
            if path in self.only and (path in work.edited or path not in work.work):
                self.files[path] = now
                continue
            if path in work.edited:
                self.left[path] = EDITED
            elif path in work.by_checks and (now is None or now.stored):
                self.skipped[path] = "changed again by a check" if path in work.work else BY_CHECK
            elif path in work.by_checks:
                self.left[path] = f"{BY_CHECK}. To apply it: supervisor apply RUN PATH"
            if path in work.work and self.is_selected(path):
                self.files[path] = work.work[path]
            elif path in work.work and not (path in applied and same(applied[path], work.work[path])):
                self.left[path] = NOT_NAMED
        self.left |= {path: f"it cannot be read: {why}" for path, why in work.unreadable.items()}

    def merge(self, applied: Mapping[bytes, Version | None], *, file_by_file: bool = False) -> None:
        """Plan the selected files, and the folders and ignored paths.

        An ignored folder is brought whole or not at all, since half an environment is of no use. With `file_by_file`,
        its files are treated as recorded ones are.
        """
        for path, theirs in self.files.items():
            with self._planning(path, self.conflicts):
                self._merge_file(path, applied.get(path, self.work.base.get(path)), theirs)
        groups: dict[bytes, list[bytes]] = {}
        for path in sorted(self.work.unrecorded):
            groups.setdefault(path if file_by_file else self.work.ignored_top(path), []).append(path)
        for top, paths in groups.items():
            with self._planning(top, self.left):
                self._merge_unrecorded(top, paths, self.conflicts if file_by_file else self.left)

    def prepare(self) -> None:
        """Verify the contents, and turn what would fail into conflicts."""
        removed = {move.path for move in self.changes.moves if move.was_folder and not move.desired}
        for folder in removed:  # Python would import what is left as an empty package.
            for cache in filter(is_cache, self.disk.children(folder)):
                found = [(cache, self.disk.status(cache)), *self.disk.below(cache)]
                self.changes.moves += [Move(path, status, None) for path, status in found]
        self.changes.prepare()
        self.conflicts |= self.changes.failed
        self.changes.failed = {}
        self._check_links_to_original()

    def _check_links_to_original(self) -> None:
        """Make a conflict of each backup that is only a link to something that this apply would replace."""
        moves = self.changes.moves
        replaced = {place for move in moves if move.status for place in (move.path, *parent_folders(move.path))}
        for path in (move.path for move in moves if move.desired and move.desired.kind == "link"):
            if (original := self.work.linked_original(path)) and original in replaced:
                name = text.printable(original)
                self.conflicts[path] = (
                    f"it is only a link to {name}, which the run changed. Back up {name}, and name the other paths"
                )

    def keep_only_new_files(self) -> None:
        """Drop every move but those that add a path, and every conflict."""
        is_old = {move.path for move in self.changes.moves if move.status} | self.work.base.keys()
        dropped = [move for move in self.changes.moves if move.path in is_old or in_git(move.path)]
        self.left |= self.conflicts | {move.path: "only new files were applied" for move in dropped}
        if self.changes.git_moves:
            self.left[b".git"] = "only new files were applied"
        self.changes.moves = [move for move in self.changes.moves if move.path not in self.left]
        self.changes.git_moves, self.conflicts = [], {}
        self.prepare()
        self.left, self.conflicts = self.left | self.conflicts, {}
        self.files = {path: version for path, version in self.files.items() if path not in self.left}

    @contextlib.contextmanager
    def _planning(self, path: bytes, failures: dict[bytes, str]) -> Iterator[None]:
        try:
            yield
        except (OSError, FileReplaced) as error:
            failures[path] = f"it cannot be read: {getattr(error, 'strerror', 'it keeps changing')}"

    def _merge_file(self, path: bytes, base: Version | None, version: Version | None) -> None:
        status = self.disk.status(path)
        status = status if status and is_file_or_link(status) else None
        current = read_version(self.disk, path, status, None).version if status else None
        ours = replace(Content.of_version(current), file=self.disk.host_path(path)) if current else None
        theirs = self.work.content(path, version)
        try:
            desired = merge_files(self.work.content(path, base), ours, theirs, self.work.store)
        except (Conflict, ContentMissing):
            if not (self._force and path in self.only):
                self.conflicts[path] = _describe_conflict(base, current, version)
                self.clashes.append(path)
                return
            desired = theirs
        if not same(current, desired.version() if desired else None):
            self.changes.moves.append(Move(path, status, _without_setuid(desired), True, current))

    def _merge_unrecorded(self, top: bytes, paths: list[bytes], failures: dict[bytes, str]) -> None:
        moves, changed = [], []
        for path in paths:
            change, theirs = self.work.unrecorded[path], self.work.unrecorded_content(path)
            status = self.disk.status(path)
            if path in self.work.base or path in self.files:  # A recorded file has its own move.
                status = status if status and stat.S_ISDIR(status.st_mode) else None
                theirs = theirs if theirs and theirs.kind == "folder" else None
            if self._is_applied(path, status, theirs) or _is_unchanged(change, theirs):
                continue
            is_folder = theirs.kind == "folder" if theirs else bool(status and stat.S_ISDIR(status.st_mode))
            is_named = path in self.only or top in self.only
            if change.author == "check" and not is_named:
                self.skipped |= {} if is_folder else {top: BY_CHECK}
            elif change.author == "outside" and not is_named:
                self.left[top] = EDITED
            elif not self.is_selected(path):
                is_parent = any(name.startswith(path + b"/") for name in self.files)
                self.left |= {} if is_parent else {top: NOT_NAMED}
                self.has_other_ignored |= not is_folder
            elif _is_as_before(change, status) or (self._force and is_named):
                moves.append(Move(path, status, _without_setuid(theirs)))
                self.has_other_ignored |= change.author != "run"
            elif not is_folder:
                changed.append(path)
        if changed:
            where = "it" if changed == [top] else text.join_first([text.printable(path) for path in changed], 1)
            failures[top], self.has_other_ignored = (
                f"an ignored path, which cannot be merged, and the workspace has changed {where} too",
                True,
            )
        else:
            self.changes.moves += moves

    def _is_applied(self, path: bytes, status: os.stat_result | None, theirs: Content | None) -> bool:
        if status is None or theirs is None:
            return status is None and theirs is None
        if Stamp.of(status) == theirs.stamp:
            return True
        if (status.st_mode, status.st_size) != theirs.stamp[:2]:
            return False
        other = self.work.disk.status(path)
        ours = read_version(self.disk, path, status, None).version
        return other is not None and same(ours, read_version(self.work.disk, path, other, None).version)


def in_git(path: bytes) -> bool:
    return path.startswith(b".git/")


def _stamp_before(change: Unrecorded) -> Stamp | None:
    old = change.before
    return Content(old.kind, old.mode, old.size, None, int(old.mtime)).stamp if old else None


def _is_unchanged(change: Unrecorded, theirs: Content | None) -> bool:
    """Whether the copy has a path as it was at the start."""
    if change.existed and change.before is None:  # Its earlier state is kept only if a call may destroy it.
        return theirs is not None and theirs.kind == "folder"
    return _stamp_before(change) == (theirs.stamp if theirs else None)


def _is_as_before(change: Unrecorded, status: os.stat_result | None) -> bool:
    return Stamp.of(status) == _stamp_before(change)


def _without_setuid(content: Content | None) -> Content | None:
    return replace(content, mode=content.mode & 0o1777) if content and content.kind != "folder" else content


def _describe_conflict(base: Version | None, ours: Version | None, theirs: Version | None) -> str:
    if base is None:
        return "the run and the workspace both added it, with different contents"
    if ours is None:
        return "the run changed it, and the workspace removed it"
    if theirs is None:
        return "the run removed it, and the workspace changed it"
    return "the run and the workspace changed the same part of it"
