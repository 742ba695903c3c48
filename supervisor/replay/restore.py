"""Plan how to undo a run's own work, and only that: in recorded files, in folders and ignored paths, and in git."""

import contextlib
import os
import stat
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from .. import text
from ..errors import UsageError
from ..journal.values import from_name, name_text
from ..outcome.facts import Facts
from ..runs import archive
from ..state_dir import RunFolder, StateDir
from ..store.reader import ContentMissing, Store
from ..tree.disk import FileReplaced, is_file_or_link, read_version
from ..tree.git_folder import split_git_path, state_name
from ..tree.index import parent_folders
from ..tree.tree import Version, same
from ..tree.workspace import Stamp, UnlockingDisk, is_cache, is_outer_git
from .checkout import Content
from .history import History, explain_absent
from .merge import Conflict, merge_files
from .restore_git import OBJECTS, SCRATCH, GitRestore
from .transaction import Move, Transaction
from .work import ALSO_CHANGED, NEVER_SAVED, FileStep, RunWork


def open_workspace(workspace: Path, facts: Facts, *, is_trusted: bool) -> UnlockingDisk:
    """Open a run's workspace, with its git folder if that lies outside. Raises OSError."""
    recorded = facts.before.data.git_folder if facts.before and is_trusted else None
    git_folder = (
        Path(name_text(recorded)) if recorded and str(workspace) == name_text(facts.start.data.workspace) else None
    )
    return UnlockingDisk(workspace, git_folder if git_folder and git_folder.is_dir() else None)


class RestorePlan:
    """A plan for undoing what a run did after a step. Creating it changes nothing on disk."""

    def __init__(
        self,
        folder: RunFolder,
        facts: Facts,
        store: Store,
        disk: UnlockingDisk,
        seq: int,
        only: Sequence[bytes] = (),
        *,
        force: bool = False,
        is_trusted: bool = True,
        work: RunWork | None = None,
    ) -> None:
        self.changes = Transaction(disk, store)
        self.conflicts: dict[bytes, str] = {}
        self.outside: list[bytes] = []  # Files that only others changed during the run.
        self._facts, self._store, self._disk, self._seq, self._only, self._force = facts, store, disk, seq, only, force
        self._work = work = work or RunWork.read(folder, facts, store, is_trusted=is_trusted, since=seq)
        self._git = GitRestore(work, seq, self.changes, self.conflicts, force)
        self._add_unreadable_files()
        self._check_selection()

        for path in filter(self._is_selected, sorted(work.files)):
            with self._planning(path):
                self._plan_file(path, work.files[path])
        self._removed = {move.path for move in self.changes.moves if move.desired is None}
        for repository, name in work.git:
            with self._planning(repository + b"/" + name):
                if self._is_selected(repository):
                    self._git.plan_value(repository, name)
        self._git.keep_checked_out_branches()
        for repository in filter(self._is_selected, sorted(self._git.new_repositories)):
            with self._planning(repository):
                self._git.plan_new_repository(repository)
        for path in filter(self._is_selected, sorted({*work.keeps, *(work.left or ())})):
            with self._planning(path):
                self._plan_unrecorded(path)
        if work.left is None:  # It is not known which folders the run made.
            emptied = {folder for path in self._removed for folder in parent_folders(path)} - work.keeps.keys()
            self.changes.moves += [Move(path, disk.status(path), None) for path in emptied]
        withheld = archive.withheld_digests(folder)
        self.changes.prepare(lambda error, content: explain_absent(folder, error, content.sha256 or "", withheld))
        self._git.skip_lost_commits()

    def apply(self, home: StateDir) -> None:
        self.changes.commit(home, ["supervisor", "restore", self._facts.run], self._facts.start.data.policy["record"])

    @contextlib.contextmanager
    def _planning(self, path: bytes) -> Iterator[None]:
        try:
            yield
        except (OSError, FileReplaced) as error:
            self.changes.failed[path] = f"it cannot be read: {getattr(error, 'strerror', 'it keeps changing')}"
        except ContentMissing as error:
            self.changes.failed[path] = explain_absent(self._work.folder, error, "", frozenset())

    def _is_selected(self, path: bytes) -> bool:
        if is_outer_git(path) and not self._disk.git_folder:
            return False
        return not self._only or not {path, *parent_folders(path), b""}.isdisjoint(self._only)

    def _check_selection(self) -> None:
        changed = [*self._work.files, *self._work.keeps, *(self._work.left or ())]
        for selected in self._only:
            if selected and not any(selected in (path, *parent_folders(path)) for path in changed):
                name = os.fsdecode(selected)
                hint = text.did_you_mean(name, map(os.fsdecode, changed[:1000])) or ". Nothing was restored."
                raise UsageError(f'run {self._facts.run} changed nothing at "{name}"{hint}')

    # Recorded files.

    def _add_unreadable_files(self) -> None:
        """Count a file that the run made unreadable as changed by it, though the journal has no version of that."""
        start, end = self._facts.before, self._facts.after
        if not (start and end and end.data.unreadable):
            return
        locked = {from_name(item.path) for item in end.data.unreadable}
        locked -= {from_name(item.path) for item in start.data.unreadable}
        tree = History(self._work.folder, self._store).tree_at(None)
        for path in {*locked, *(path for folder in locked for path in tree.below(folder))}:
            with contextlib.suppress(OSError, FileReplaced):
                if (
                    (status := self._disk.status(path))
                    and is_file_or_link(status)
                    and not status.st_mode & stat.S_IRUSR
                ):
                    step = FileStep(end.seq, tree.files.get(path), self._read_version(path, status), "run")
                    self._work.files.setdefault(path, []).append(step)

    def _read_version(self, path: bytes, status: os.stat_result) -> Version:
        return read_version(self._disk, path, status, None).version

    def _plan_file(self, path: bytes, steps: list[FileStep]) -> None:
        later = [step for step in steps if step.seq > self._seq]
        goal = later[0].before if later else steps[-1].after
        is_outside = all(step.author == "outside" for step in steps)
        if is_outside and not (self._force and path in self._only):
            self.outside += [path] * bool(later)
            return
        status = self._disk.status(path)
        status = status if status and is_file_or_link(status) else None
        current = self._read_version(path, status) if status else None
        try:
            desired = self._work.content(goal) if is_outside else self._undo_steps(path, steps, later, current)
        except (Conflict, ContentMissing):
            if same(current, goal):
                return
            if not self._force:
                self.conflicts[path] = ALSO_CHANGED if _is_known(current, steps) else "edited since the run"
                return
            desired = self._work.content(goal)
        if desired and not desired.data and (original := self._work.unhashed_original(path, self._seq)):
            self.changes.moves += [Move(path, status, original)] * (Stamp.of(status) != original.stamp)
        elif not same(current, desired.version() if desired else None):
            move = Move(path, status, desired, True, current)
            if desired and goal and desired.sha256 == goal.sha256 and not (move.mode_only or self._work.has(goal)):
                raise ContentMissing(NEVER_SAVED)
            self.changes.moves.append(move)

    def _undo_steps(
        self, path: bytes, steps: list[FileStep], later: list[FileStep], current: Version | None
    ) -> Content | None:
        """Take each stretch of the run's own changes out of the file, the last one first. Raises Conflict."""
        if any(step.author == "unknown" for step in later):
            raise Conflict
        stretches: list[tuple[Version | None, Version | None]] = []
        for previous, step in zip([None, *later], later, strict=False):
            if step.author == "run":
                before = stretches.pop()[0] if previous and previous.author == "run" else step.before
                stretches.append((before, step.after))
        now = replace(Content.of_version(current), file=self._disk.host_path(path)) if current else None
        result = last = now if same(current, steps[-1].after) else self._work.content(steps[-1].after)
        for before, after in reversed(stretches):
            result = merge_files(self._work.content(after), result, self._work.content(before), self._store)
        return result if _is_known(current, steps) else merge_files(last, now, result, self._store)

    # Folders and ignored paths.

    def _plan_unrecorded(self, path: bytes) -> None:
        left, (step, keep) = (self._work.left or {}).get(path), self._work.keeps.get(path, (0, None))
        in_new_repository = not self._git.new_repositories.isdisjoint((path, *parent_folders(path)))
        if (left.step if left else step) <= self._seq or in_new_repository:
            return
        desired = self._work.kept_content(keep) if keep else None
        status = self._disk.status(path)
        in_git = (split_git_path(path) or (b"", b""))[1]
        is_folder = status is not None and stat.S_ISDIR(status.st_mode)
        was_nothing = left is not None and (not left.existed or path in self._work.files)
        if desired is None and not (was_nothing and status and not OBJECTS.fullmatch(in_git)):
            return
        if is_folder and desired is None:
            self.changes.moves += [Move(path, status, None)] * bool(left and left.stamp and left.stamp.is_folder)
        elif path in self._work.files and not is_folder:  # A file has taken a folder's place.
            self.changes.moves += [Move(path, None, desired)] * bool(desired and (not status or path in self._removed))
        elif desired is None and status and (state_name(in_git) or not is_file_or_link(status)):
            return
        elif in_git.startswith(b"logs/") and not (is_folder or (desired and desired.kind == "folder")):
            self._git.plan_reflog(path, status, desired)
        elif not self._is_restored(path, status, desired):
            is_trivial = is_folder or is_cache(path) or SCRATCH.fullmatch(in_git) or OBJECTS.fullmatch(in_git)
            if self._work.is_as_left(path, status) or (self._force and not is_trivial):
                move = Move(path, status, desired)
                if desired and not (desired.sha256 or desired.file or move.is_folder or move.mode_only):
                    raise ContentMissing(NEVER_SAVED)
                self.changes.moves.append(move)
            elif not is_trivial and not (left and left.stamp == (desired.stamp if desired else None)):
                self.conflicts[path] = ALSO_CHANGED

    def _is_restored(self, path: bytes, status: os.stat_result | None, desired: Content | None) -> bool:
        if status is None or desired is None or Stamp.of(status) != desired.stamp:
            return False
        return not desired.sha256 or self._read_version(path, status).sha256 == desired.sha256


def _is_known(version: Version | None, steps: list[FileStep]) -> bool:
    return any(same(version, known) for step in steps for known in (step.before, step.after))


def to_workspace_path(given: str, workspace: Path) -> bytes:
    """Convert a user's path to one within the workspace. From outside it, a relative path starts at its root."""
    start = Path.cwd() if Path.cwd().is_relative_to(workspace) else workspace
    path = Path(os.path.abspath(start / os.path.expanduser(given)))
    for candidate in (path, Path(os.path.realpath(path.parent), path.name)):
        if candidate.is_relative_to(workspace):
            return b"" if candidate == workspace else os.fsencode(candidate.relative_to(workspace))
    raise UsageError(f"{given} is not in the run's workspace, {workspace}")
