"""Stopping a Slurm job's run, from any host."""

import contextlib
import os
import time
from collections.abc import Iterator

from ...errors import UsageError
from ...home import Home, RunFolder
from ...replay.finding import still_queued
from ..after import has_ended
from ..signals import SAME_REQUEST_SECONDS
from ..unstarted import seal_unstarted
from . import commands
from .tickets import Files
from .watching import Watch


def stopping_job(folder: RunFolder, home: Home, now: bool) -> Iterator[bool]:
    """It yields wherever it has to wait, until the run is sealed or nothing here can seal it."""
    run = folder.path.name
    ours = [f"--name={commands.PREFIX}{run}", f"--user={os.geteuid()}"]
    if (note := still_queued(folder)) and seal_unstarted(note, home, "stopped", "stopped while it was queued"):
        Files(home, run).clear()
        with contextlib.suppress(commands.NoAnswer):  # If it does start, it finds nothing to run.
            commands.call("scancel", ours)
        return
    watch, asked = Watch(home, run), None
    while not has_ended(folder, home):
        if asked is None or (now and time.monotonic() - asked > 1.2 * SAME_REQUEST_SECONDS):
            listed = commands.our_jobs().get(run)
            if listed is None and (ticket := Files(home, run).read()) and ticket.cluster != commands.cluster().name:
                raise UsageError(f"run {run} is on the cluster {ticket.cluster}. Stop it from that one's login node.")
            if listed and listed.state not in commands.ENDED:
                _ask(listed)
            asked = time.monotonic()
        watch.look()
        yield True


def _ask(listed: commands.Listed) -> None:
    """A signal to supervisor alone leaves the whole grace period, which a cancellation cuts short."""
    if listed.state == "RUNNING":
        with contextlib.suppress(commands.NoAnswer):
            commands.call("scancel", ["--batch", "--signal=TERM", listed.job])
            return
    commands.call("scancel", ["--quiet", listed.job])
