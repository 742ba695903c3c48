"""Undo a rejected attempt while the run goes on, and journal that as the run's own change."""

import os
import shutil
import stat
from collections.abc import Callable
from contextlib import closing, suppress
from typing import TypeVar

from msgspec import structs

from .. import limits
from ..backends.access import Confinement
from ..journal.entries import AttemptRollback, NotRolledBack
from ..journal.values import to_name
from ..outcome.facts import Facts
from ..replay.restore import RestorePlan
from ..replay.transaction import Transaction
from ..replay.work import RunWork
from ..tree.git_folder import git_change
from ..tree.layered import LayeredDisk, is_whiteout
from ..tree.tree import file_change
from ..tree.workspace import UnlockingDisk
from .session import Run

T = TypeVar("T")


class Checkpoint:
    """The workspace as it is now, to which a rollback can return. From here on, all that the run destroys is kept."""

    def __init__(self, run: Run) -> None:
        recorder = run.recorder
        recorder.touches.forget()
        recorder.authors = {}
        self._run, self._step = run, run.journal.entries - 1
        self._written, self._moved = set(recorder.written), dict(recorder.touches.git.moved)
        recorder.originals.start_over()

    def roll_back(self, facts: Facts, attempt: int) -> AttemptRollback:
        """Undo the run's own changes since then, and return the entry to journal. Call `touches.finish` first."""
        run, recorder, copy = self._run, self._run.recorder, self._run.request.confinement.copy
        run.journal.sync()
        with closing(recorder.open_store()) as store, closing(_open_disk(run.request.confinement)) as disk:
            original = copy.original if copy else None
            work = RunWork.read(run.folder, facts, store, is_trusted=True, since=self._step, original=original)
            work.files = {
                path: later for path, steps in work.files.items() if (later := [s for s in steps if s.seq > self._step])
            }
            plan = RestorePlan(run.folder, facts, store, disk, self._step, work=work)
            self._refuse_links_to_original(plan.changes)
            plan.changes.commit_without_undo(b".supervisor-" + os.fsencode(run.id))
        self._record(plan.changes)
        left = plan.conflicts | plan.changes.failed
        if not left:  # Each is back in its place, and the next attempt that destroys it keeps it again.
            recorder.originals.drop_newer()
        recorder.written.clear()
        recorder.written.update(self._written - set(plan.outside))
        recorder.touches.git.moved = dict(self._moved)
        recorder.outputs.scan(by_agent=False)
        listed = sorted(left.items())[: limits.MAX_LISTED_LEFTOVERS]
        return AttemptRollback(attempt, self._step, [NotRolledBack(to_name(path), why) for path, why in listed])

    def _refuse_links_to_original(self, changes: Transaction) -> None:
        """On a full disk a saved file is linked and not copied, which must never happen to the original of a copy."""
        for move in changes.moves:
            content = move.desired
            is_original = content and content.file and content.file.parent != self._run.folder.kept
            if content and is_original and shutil.disk_usage(changes.disk.host_path(b"")).free < 3 * content.size:
                changes.failed[move.path] = "the disk has no room for it"

    def _record(self, changes: Transaction) -> None:
        run, index = self._run, self._run.recorder.index
        for move in sorted(changes.moves, key=lambda move: move.desired is not None):
            with suppress(OSError):  # The path is now marked as unreadable.
                for change in index.update(move.path, index.stat_file(move.path)) if move.recorded else ():
                    run.journal.append(structs.replace(file_change(*change, None), rollback=True))
        for entry in filter(None, (git_change(*move, run.store) for move in changes.git_moves)):
            run.journal.append(entry)


def _open_disk(confinement: Confinement) -> UnlockingDisk:
    if (copy := confinement.copy) is None:
        return UnlockingDisk(confinement.workspace, confinement.outer_git)
    git = confinement.outer_git
    return _CopyDisk(copy.path, git, copy.root, git and copy.git_folder, copy.shown)


class _CopyDisk(LayeredDisk, UnlockingDisk):
    """A private copy, changed from the host. In an overlay's folders it leaves the marks that the kernel would."""

    def call(self, function: Callable[..., T], path: bytes, *arguments: int) -> T:
        if self._top(path) in (None, path):
            return super().call(function, path, *arguments)
        own = self._own.status_or_none(path) if function is os.mkdir else None
        if was_deleted := bool(own and is_whiteout(own)):
            self._own.call(os.unlink, path)
        result = super().call(function, path, *arguments)
        if was_deleted:  # Each file that was in it comes back by a move of its own.
            os.setxattr(self._own.host_path(path), "user.overlay.opaque", b"y", follow_symlinks=False)
        elif function in (os.unlink, os.rmdir) and self.is_shown(path):
            self._own.call(os.mknod, path, stat.S_IFCHR)
        return result
