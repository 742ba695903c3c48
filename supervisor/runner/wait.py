"""Waits for another run to end, for `--after` and `supervisor wait`."""

import time
from collections.abc import Callable, Iterator, Sequence

from .. import text
from ..console import notice
from ..errors import AfterNotMet, UsageError, VerificationError
from ..outcome.rules import judge
from ..runs.liveness import has_ended
from ..runs.lookup import read_facts
from ..state_dir import RunFolder, StateDir
from .recovery import seal_dead_runs
from .session import Run

POLL_SECONDS = 0.1


def wait_for_predecessor(run: Run) -> None:
    """Wait for the runs that `--after` names. Raise AfterNotMet once one has ended without exiting 0, unaccepted."""
    home = run.request.home
    folders = [home.run(earlier) for earlier in run.request.submission.after]
    if unfinished := [folder.path.name for folder in folders if not has_ended(folder, home)]:
        notice(f"waiting for run {text.join_first(unfinished)} to end")
    for folder in as_ended(folders, home, run.check_cancelled):
        _require_success(folder, home)


def _require_success(folder: RunFolder, home: StateDir) -> None:
    from ..verdict.verify import trusted_key, verify_run

    earlier = folder.path.name
    try:
        judgement = judge(read_facts(folder))
        if judgement.outcome == "review" and verify_run(folder, trusted_key(None, home)).acceptance:
            return
    except (UsageError, VerificationError) as error:
        raise AfterNotMet(f"it waited for run {earlier} (--after), whose outcome cannot be read: {error}") from None
    if judgement.outcome == "review":
        raise AfterNotMet(
            f"it waited for run {earlier} (--after), which needs a review",
            hint=f"Accept that run with supervisor accept {earlier}, then retry this one",
        )
    if judgement.exit_code != 0:
        raise AfterNotMet(
            f"it waited for run {earlier} (--after), which exited {judgement.exit_code} ({judgement.outcome})"
        )


def slurm_poller(home: StateDir, run: str | None = None) -> Callable[[], None]:
    """Return a function that seals the jobs which Slurm has dropped, so that they do not stay queued for ever."""
    if not any(run in (None, job) for job in home.slurm_run_ids()):
        return lambda: None
    from .slurm.jobs import SlurmWatcher  # Only users of Slurm pay for this import.

    return (SlurmWatcher(home, run) if run else SlurmWatcher(home)).poll


def wait_until_ended(folder: RunFolder, home: StateDir, on_poll: Callable[[], None] = lambda: None) -> None:
    next(as_ended([folder], home, on_poll))


def as_ended(folders: Sequence[RunFolder], home: StateDir, on_poll: Callable[[], None]) -> Iterator[RunFolder]:
    """Yield each run once it has ended. Meanwhile, seal those that die."""
    pollers = {folder: slurm_poller(home, folder.path.name) for folder in folders}
    while True:
        for folder in [folder for folder in pollers if has_ended(folder, home)]:
            del pollers[folder]
            yield folder
        if not pollers:
            return
        on_poll()
        for poll_slurm in pollers.values():
            poll_slurm()
        time.sleep(POLL_SECONDS)
        for run in (folder.path.name for folder in pollers):
            if (home.liveness_marks / run).exists():
                seal_dead_runs(home, only=run)
