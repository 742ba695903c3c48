"""Waiting for another run's end, as `--after` and `wait` do."""

import time
from collections.abc import Callable

from ..console import notice
from ..errors import AfterNotMet, UsageError
from ..home import Home, RunFolder
from ..outcome.rules import judge
from ..replay.finding import read_facts
from .living import seal_dead_runs
from .record import Run

LOOK_SECONDS = 0.1


def wait_for_predecessor(run: Run) -> None:
    if (earlier := run.request.after) is None:
        return
    home = run.request.home
    if not has_ended(folder := home.run(earlier), home):
        notice(f"waiting for run {earlier} to end")
        wait_until_ended(folder, home, run.heed)
    try:
        judgement = judge(read_facts(folder))
    except UsageError as error:
        raise AfterNotMet(f"it was to follow run {earlier}, whose outcome cannot be told: {error}") from None
    if judgement.exit_code != 0:
        raise AfterNotMet(f"it was to follow run {earlier}, which exited {judgement.exit_code} ({judgement.outcome})")


def has_ended(folder: RunFolder, home: Home) -> bool:
    """Whether it is sealed, or nothing is left that could ever seal it."""
    if folder.verdict.exists():
        return True
    # In this order, since a job gets its mark before it loses its note; and again, as it may have gone back.
    alive = folder.pending.exists() or folder.path.name in home.unsealed_anywhere() or folder.pending.exists()
    return not alive


def wait_until_ended(folder: RunFolder, home: Home, meanwhile: Callable[[], None] = lambda: None) -> None:
    while not has_ended(folder, home):
        meanwhile()
        time.sleep(LOOK_SECONDS)
        if (home.living / folder.path.name).exists():
            seal_dead_runs(home, only=folder.path.name)
