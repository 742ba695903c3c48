"""Apply the work in a private copy to its workspace, or discard it. The order of an apply is:

1. `open_application` locks the copy and the workspace, and reads the work.
2. `plan` merges it, and changes nothing.
3. The caller has the merged tree rechecked, if `why_recheck` gives a reason.
4. `commit` changes the workspace, all or nothing. It removes the copy if nothing is left in it.
"""

import contextlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from hashlib import sha256
from pathlib import Path

from .. import limits, locking, text
from ..backends.access import plan_confinement
from ..backends.launcher import Backend
from ..console import ProgressBar, notice
from ..errors import SupervisorError, UsageError
from ..fs import is_within, real_path, remove_tree
from ..gitignore import Patterns
from ..holds.lockfile import choose_lock_folder
from ..journal.values import from_name, name_text, to_name
from ..outcome.facts import Facts
from ..policy.load import resolve_policy
from ..replay.recovery import finish_transactions
from ..runs.copy_state import Applied, CopyState
from ..runs.lookup import read_facts, read_start, submitted_at
from ..settings import load_settings
from ..state_dir import RunFolder, StateDir
from ..store.reader import Store
from ..store.writer import StoreWriter
from ..tree.git_folder import INDEX, GitFolder, item_value, parse_items
from ..tree.index import TreeIndex
from ..tree.tree import Version
from ..tree.workspace import UnlockingDisk
from .apply_git import GitPlan, open_workspace, staging_folder
from .apply_plan import EDITED, ApplyPlan, in_git
from .apply_work import CopyWork, Files
from .private import PrivateCopy

RECHECK_LINK = "recheck"  # In a copy's folder: a link to the copy that its recheck works in.


@dataclass
class Application:
    """A locked copy, and the workspace that it may be applied to."""

    home: StateDir
    copy: PrivateCopy
    runs: list[tuple[RunFolder, Facts]]  # Those that have worked in the copy, the first one first.
    state: CopyState
    work: CopyWork
    disk: UnlockingDisk
    stack: contextlib.ExitStack
    branch: str | None = None
    git: GitPlan = field(init=False)  # Of the latest plan.

    @property
    def _applied(self) -> dict[bytes, Version | None]:
        """The versions that earlier applies have brought to the workspace, unless those were undone."""
        applies = [done for done in self.state.applies if not (done.branch or done.redo(self.home))]
        return {from_name(path): version for done in applies for path, version in done.files}

    def plan(
        self, only: Sequence[bytes] = (), *, branch: str | None = None, force: bool = False, is_job: bool = False
    ) -> ApplyPlan:
        """Plan to apply these paths, or all. With `force`, the copy wins a conflict at a path that is named."""
        self.branch, plan = branch, ApplyPlan(self.work, self.disk, only, force=force)
        self.git, applied = GitPlan(plan, self._git_backend), self._applied if branch is None else {}
        plan.select_files(applied)
        if branch is None:
            plan.merge(applied, file_by_file=is_job)
            self.git.merge()
        else:
            self.git.commit_to_branch(branch)
        plan.prepare()
        return plan

    def _git_backend(self) -> Backend:
        """Return a backend for read-only commands, which cannot rewrite supervisor's code."""
        settings = load_settings()
        resolved = resolve_policy(self.copy.folder, "", [], {"sandbox": {"waive": ("code",)}})
        confinement = plan_confinement(
            resolved, self.copy.project, settings.home, choose_lock_folder(settings.lock_dir)
        )
        return Backend(resolved, confinement, settings.landlock_abi, "apply")

    @cached_property
    def _index(self) -> TreeIndex:
        store = self.stack.enter_context(contextlib.closing(StoreWriter(self.home.store, 0)))
        index = TreeIndex(self.disk, self.work.rules, store, Patterns([]), -1)
        with contextlib.closing(ProgressBar("reading the workspace")) as progress:
            list(index.scan(progress.update, at_start=True))
        return index

    @property
    def workspace_files(self) -> Files:
        return self._index.tree.files

    @property
    def workspace_digest(self) -> str:
        return self._index.tree.digest()

    def why_recheck(self, plan: ApplyPlan) -> str | None:
        """Say why the run's verdict does not cover the merged tree, or return None if it does."""
        work = self.work
        if self.branch is not None or plan.is_empty:
            return None
        if len(self.runs) > 1:
            return "this run is a retry, and the run before it may have edited the tests"
        merged = {path: (found.sha256, found.kind) for path, found in self.workspace_files.items()}
        for move in filter(lambda move: move.recorded, plan.changes.moves):
            merged[move.path] = (move.desired.sha256 or "", move.desired.kind) if move.desired else ("", "")
        differing = []
        for path in sorted(merged.keys() | work.judged.keys()):
            is_by_check = path in work.by_checks and path not in work.own and path not in plan.files
            judged = (work.base if is_by_check else work.judged).get(path)
            if merged.get(path, ("", "")) != ((judged.sha256, judged.kind) if judged else ("", "")):
                differing += [text.printable(path)] * (not work.rules.ignores_file(path))
        if differing:
            return f"the merged files differ from those that were checked: {text.join_first(differing)}"
        return "the ignored files differ from those that were checked" if plan.has_other_ignored else None

    def find_later_changes(self) -> list[bytes]:
        """Return the workspace's files that have changed since it was last read."""
        return [path for path, _, _ in self._index.scan(lambda *_: None)] + [b"HEAD"] * self.git.has_head_moved()

    def commit(self, plan: ApplyPlan, recheck: str | None = None) -> None:
        """Carry out a plan that has no conflict. If a move fails, undo the others, and raise SupervisorError."""
        changes, facts = plan.changes, self.work.last
        plan.left |= dict.fromkeys(self.work.find_later_edits(), EDITED)
        for number, move in enumerate(changes.moves if plan.is_whole else ()):
            if (content := move.desired) and content.file and content.size > limits.MAX_COPIED_FILE_BYTES:
                may_link = is_within(content.file, [self.copy.folder])
                changes.moves[number] = move._replace(desired=replace(content, may_link=may_link))
        for number, git_move in enumerate(changes.git_moves):  # An editor's `git status` rewrites the index's times.
            now = GitFolder(self.disk, git_move.repository).read(git_move.name)
            if git_move.name == INDEX and _staged(now) == _staged(git_move.current):
                changes.git_moves[number] = git_move._replace(current=now)
        try:
            changes.commit(
                self.home, ["supervisor", "apply", facts.run], facts.start.data.policy["record"], atomic=True
            )
        finally:
            finish_transactions(self.home)
        for path, why in changes.failed.items():
            raise SupervisorError(f"nothing was applied, since {text.printable(path)} could not be changed: {why}")
        if changes.undo or plan.is_whole:
            files = [] if plan.is_whole else [(to_name(path), version) for path, version in plan.files.items()]
            self.state.applies.append(
                Applied(changes.undo.path.name if changes.undo else None, self.branch, recheck, files)
            )
            self.state.ended = "applied" if plan.is_whole else None
            self.save_state()
        if plan.is_whole:
            _remove(self.copy, self.home)

    def save_state(self) -> None:
        _save_state(self.state, self.copy.record.runs, self.home)


def _staged(index: bytes | None) -> dict[bytes, bytes | None]:
    return {key: item_value(INDEX, item) for key, item in parse_items(INDEX, index).items()}


def _save_state(state: CopyState, runs: Sequence[str], home: StateDir) -> None:
    for folder in map(home.run, runs):
        if folder.path.is_dir():
            state.save(folder)


def _remove(copy: PrivateCopy, home: StateDir) -> None:
    """Remove a copy. Its record goes last, so that another command can finish a removal that was cut short."""
    remove_recheck_copy(copy, home)
    remove_tree(copy.folder / "tree")
    copy.remove(home)


def remove_recheck_copy(copy: PrivateCopy, home: StateDir) -> None:
    if (link := copy.folder / RECHECK_LINK).is_symlink():
        replace(copy, folder=link.readlink()).remove(home)
        link.unlink()


@contextlib.contextmanager
def _lock_copy(folder: RunFolder, facts: Facts, home: StateDir) -> Iterator[PrivateCopy]:
    """Lock a run's copy. Raises UsageError if it has none, or if a run is using it or is queued to."""
    start = facts.start.data
    if not start.copy:
        raise UsageError(
            f"run {facts.run} did not work in a private copy, so its changes are in the workspace already",
            hint=f"To undo them: supervisor restore {facts.run}",
        )
    root = Path(name_text(start.copy))
    if ending := CopyState.read(folder).describe_end(home):
        with contextlib.suppress(UsageError), (copy := PrivateCopy.open(root)).locked():
            _remove(copy, home)  # Its removal was cut short.
        raise UsageError(f"the copy of run {facts.run} is gone: it was {ending}")
    with PrivateCopy.open(root).locked():
        for other in map(home.run, home.pending_ids()):
            if not other.verdict.exists() and (queued := read_start(other)) and queued.data.copy == start.copy:
                stop = f"supervisor stop {other.path.name}"
                raise UsageError("another run is queued to work in this copy", hint=f"Wait for it, or run: {stop}")
        yield PrivateCopy.open(root)


@contextlib.contextmanager
def _lock_workspace(project: Path, home: StateDir) -> Iterator[None]:
    """Let applies to one workspace take turns, so that each is merged with the one before."""
    home.transactions.mkdir(exist_ok=True)
    with open(home.transactions / f".{sha256(os.fsencode(project)).hexdigest()[:32]}.lock", "ab") as lock:
        if not locking.try_lock(lock.fileno()):
            notice(f"waiting for another apply to {project}")
            locking.lock(lock.fileno())
        finish_transactions(home)
        yield


@contextlib.contextmanager
def open_application(folder: RunFolder, home: StateDir) -> Iterator[Application]:
    """Open the copy of a sealed run, with the work of all runs in it. Raises UsageError if there is none."""
    facts = read_facts(folder)
    with contextlib.ExitStack() as stack:
        copy = stack.enter_context(_lock_copy(folder, facts, home))
        runs = [(home.run(run), read_facts(home.run(run))) for run in copy.record.runs]
        if not (runs := [(other, found) for other, found in runs if found.before]):
            raise UsageError(
                f"run {facts.run} never started", hint=f"To remove its copy: supervisor discard {facts.run}"
            )
        if real_path(copy.project) != copy.project or not copy.project.is_dir():
            raise UsageError(
                f"the workspace {copy.project} no longer exists, or has become a link",
                hint=f"The run's work is still in {copy.root}",
            )
        stack.enter_context(_lock_workspace(copy.project, home))
        remove_recheck_copy(copy, home)
        remove_tree(staging_folder(copy))
        stack.callback(remove_tree, staging_folder(copy))
        store = stack.enter_context(contextlib.closing(Store(home.store)))
        work = stack.enter_context(contextlib.closing(CopyWork(copy, runs, store)))
        disk = stack.enter_context(contextlib.closing(open_workspace(copy.project)))
        yield Application(home, copy, runs, CopyState.read(runs[0][0]), work, disk, stack)


def discard(folder: RunFolder, home: StateDir) -> PrivateCopy:
    """Remove a run's copy, with all that was not applied. Raises UsageError if a later run has worked in it."""
    facts = read_facts(folder)
    with _lock_copy(folder, facts, home) as copy:
        for other in reversed(copy.record.runs):
            if (start := read_start(home.run(other))) and submitted_at(start) > submitted_at(facts.start):
                raise UsageError(
                    f"the copy of run {facts.run} also holds the work of its retry, run {other}",
                    hint=f"To delete the work of both: supervisor discard {other}",
                )
        runs = [*copy.record.runs, facts.run]
        state = CopyState.read(home.run(runs[0]))
        state.ended = "discarded"
        _save_state(state, runs, home)
        _remove(copy, home)
    return copy


@dataclass
class JobApplied:
    """What became of a queued job's copy."""

    applied: list[bytes] = field(default_factory=list)
    conflicts: dict[bytes, str] = field(default_factory=dict)  # Each path with the reason.
    is_whole: bool = False  # If so, the copy is gone. Otherwise it stays, with the rest.
    left: dict[bytes, str] = field(default_factory=dict)  # All that stays in the copy, each with the reason.


def apply_job(folder: RunFolder, home: StateDir, *, ended_well: bool) -> JobApplied:
    """Apply a sealed run's copy without a recheck. The run must have released the copy's lock.

    If the run did not end well, or has a conflict, only its new files are applied. Raises SupervisorError or OSError.
    """
    with open_application(folder, home) as application:
        work = application.work
        # As in a job that works in the workspace itself, the reports that its checks wrote end up there.
        work.work |= {path: work.now[path] for path in work.by_checks - work.base.keys() - work.work.keys()}
        work.by_checks -= work.work.keys()
        plan = application.plan(is_job=True)
        conflicts = dict(plan.conflicts)
        if conflicts or not ended_well:
            plan.keep_only_new_files()
        application.commit(plan)
        applied = {move.path for move in plan.changes.moves if not (move.is_folder or in_git(move.path))}
        return JobApplied(sorted(applied), conflicts, plan.is_whole, plan.left)
