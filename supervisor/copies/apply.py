"""Apply the work in a private copy to its workspace."""

import contextlib
import stat
from dataclasses import dataclass, field, replace
from pathlib import Path

from ..journal.values import name_text
from ..replay.checkout import Content
from ..replay.merge import Conflict, merge_files
from ..replay.recovery import finish_transactions
from ..replay.transaction import Move, Transaction
from ..replay.work import RunWork
from ..runs.lookup import read_facts
from ..state_dir import RunFolder, StateDir
from ..store.reader import ContentMissing, Store
from ..tree.disk import read_version
from ..tree.tree import same
from ..tree.workspace import UnlockingDisk
from .private import PrivateCopy


@dataclass
class JobApplied:
    """What became of a queued job's copy."""

    applied: list[bytes] = field(default_factory=list)
    conflicts: dict[bytes, str] = field(default_factory=dict)  # Each path with the reason.
    is_whole: bool = False  # If so, the copy is gone. Otherwise it stays, with the rest.


def apply_job(folder: RunFolder, home: StateDir, *, ended_well: bool) -> JobApplied:
    """Apply a sealed run's copy without a recheck. The run must have released the copy's lock.

    If the run did not end well, or has a conflict, only its new files are applied. Raises SupervisorError or OSError.
    """
    facts, result = read_facts(folder), JobApplied()
    copy = PrivateCopy.open(Path(name_text(facts.start.data.copy or "")))
    with (
        copy.locked(),
        contextlib.closing(Store(home.store)) as store,
        contextlib.closing(UnlockingDisk(copy.project)) as disk,
    ):
        work, moves = RunWork.read(folder, facts, store, is_trusted=True), []
        for path, steps in work.files.items():
            status = disk.status(path)
            status = status if status and not stat.S_ISDIR(status.st_mode) else None
            current = read_version(disk, path, status, None).version if status else None
            theirs = work.content(steps[-1].after)
            if theirs and theirs.kind != "link":
                theirs = replace(theirs, file=copy.root / name_text(path.decode()))
            try:
                desired = merge_files(work.content(steps[0].before), work.content(current), theirs, store)
            except (Conflict, ContentMissing):
                result.conflicts[path] = "changed in the workspace too"
                continue
            if not same(current, desired.version() if desired else None):
                moves.append(Move(path, status, desired, True, current))
        new = [move for move in moves if work.files[move.path][0].before is None]
        changes = Transaction(disk, store, moves if ended_well and not result.conflicts else new)
        is_all = len(changes.moves) == len(moves)
        changes.prepare()
        changes.commit(home, ["supervisor", "apply", facts.run], facts.start.data.policy["record"], atomic=True)
        finish_transactions(home)
        result.conflicts |= changes.failed
        result.applied = [move.path for move in changes.moves]
        if is_all and not result.conflicts:
            result.is_whole = True
            copy.remove(home)
    return result
