"""Stopping a run, whether it is queued, detached or in somebody's terminal."""

import contextlib
import os
import signal
import time
from collections.abc import Iterable, Iterator

from ..errors import SupervisorError, UsageError
from ..holds.label import boot_id, start_ticks
from ..home import Home, RunFolder
from ..journal.values import Json, name_text
from ..replay import pending
from ..replay.finding import first_entry, still_queued
from ..runner.after import LOOK_SECONDS, has_ended
from ..runner.living import seal_dead_runs
from ..runner.signals import SAME_REQUEST_SECONDS
from ..runner.unstarted import seal_unstarted
from .turns import erase

UNSEEN_SECONDS = 10


def stop_runs(folders: Iterable[RunFolder], home: Home, *, now: bool = False) -> None:
    """Returns once they are sealed. They share one grace period; with `now` there is none, and no closing scan."""
    # Those that wait go first, so that none of them starts in the place that another leaves.
    in_order = sorted(folders, key=lambda folder: (not still_queued(folder), not folder.pending.exists()))
    stopping = [_stopping(folder, home, now) for folder in in_order]
    while stopping := [steps for steps in stopping if next(steps, False)]:
        time.sleep(LOOK_SECONDS)


def _stopping(folder: RunFolder, home: Home, now: bool) -> Iterator[bool]:
    """It yields wherever it has to wait."""
    if folder.path.name in home.on_slurm():
        from ..runner.slurm.stopping import stopping_job

        yield from stopping_job(folder, home, now)
        return
    asked: dict[int, float] = {}  # When each process was last asked. A job that went back to the queue has had two.
    seen = time.monotonic()
    while not has_ended(folder, home):
        if note := still_queued(folder):
            if seal_unstarted(note, home, "stopped", "stopped while it was queued"):
                break
        elif start := first_entry(folder):
            pid = _process_of(start.data)
            if pid is None and time.monotonic() - seen > UNSEEN_SECONDS:
                raise SupervisorError(
                    f"run {folder.path.name} is not sealed yet, and its process cannot be seen from here. "
                    "If it runs in a container, stop it there; else see how it ends with: supervisor wait"
                )
            if pid:
                seen = time.monotonic()
                pending.remove(folder)  # Or else a job that waits for its holds would only go back into the queue.
            # The second request is the one that insists.
            if pid and (pid not in asked or (now and time.monotonic() - asked[pid] > 1.2 * SAME_REQUEST_SECONDS)):
                asked[pid] = time.monotonic()
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGTERM)
                    os.kill(pid, signal.SIGCONT)  # It may have been suspended with Ctrl-Z.
        elif not folder.path.exists():
            folder.pending.unlink(missing_ok=True)  # A note that cannot be read can never become a run.
        yield True
        seal_dead_runs(home, only=folder.path.name)
    erase(home, folder.path.name)


def _process_of(start: Json) -> int | None:
    if (host := name_text(start["host"])) != os.uname().nodename:
        raise UsageError(f"run {start['run']} is on {host}, and only there can it be stopped. Run this command there.")
    pid = int(start["pid"])
    return pid if start["boot_id"] == boot_id() and start_ticks(pid) == start["pid_started_at"] else None
