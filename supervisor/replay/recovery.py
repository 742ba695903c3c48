"""Finish what a killed `restore` or `apply` left: remove its temporary files, and roll back an unfinished apply."""

import contextlib
import os
from functools import partial

from .. import locking
from ..console import notice
from ..errors import SupervisorError
from ..fs import is_still_at
from ..outcome.facts import MALFORMED
from ..runs.lookup import read_facts
from ..state_dir import RunFolder, StateDir
from ..store.reader import Store
from ..tree.git_folder import LIST_FILES, PACKED_REFS, remove_own_lock
from .history import RecordingSettings
from .restore import RestorePlan, open_workspace
from .transaction import ALL_OR_NOTHING, temporary_name
from .work import RunWork


def finish_transactions(home: StateDir) -> None:
    for name in home.transaction_ids():
        with contextlib.suppress(FileNotFoundError), open(home.transactions / name, "r+b") as mark:
            if locking.try_lock_once(mark.fileno()) and is_still_at(mark.fileno(), home.transactions / name):
                try:
                    _finish(RunFolder(home.undos / name), home, roll_back=mark.read() == ALL_OR_NOTHING)
                except (OSError, SupervisorError, *MALFORMED) as error:
                    notice(
                        f"a restore or apply was interrupted, and could not be cleaned up ({error})",
                        hint=f"To undo it: supervisor restore {name}",
                    )
                (home.transactions / name).unlink()


def _finish(undo: RunFolder, home: StateDir, *, roll_back: bool) -> None:
    facts, temporary = read_facts(undo), temporary_name(undo)
    workspace = RecordingSettings(facts).workspace
    with (
        contextlib.closing(Store(home.store)) as store,
        contextlib.closing(open_workspace(workspace, facts, is_trusted=True)) as disk,
    ):
        work = RunWork.read(undo, facts, store, is_trusted=True)
        git_files = [
            repository + b"/" + file
            for repository, name in work.git
            for file in (LIST_FILES.get(name, name), PACKED_REFS)
        ]
        for path in git_files:
            with contextlib.suppress(OSError):
                disk.call(partial(remove_own_lock, mark=temporary), path)
        for folder in {os.path.dirname(path) for path in (*work.files, *(work.left or ()), *git_files)}:
            with contextlib.suppress(OSError):
                disk.call(os.unlink, os.path.join(folder, temporary))
        if roll_back:
            plan = RestorePlan(undo, facts, store, disk, 1)
            plan.apply(home)
            if plan.conflicts or plan.changes.failed:
                raise SupervisorError("some of its files have been edited since")
            notice(f"an apply to {workspace} did not finish, so its changes were undone")
