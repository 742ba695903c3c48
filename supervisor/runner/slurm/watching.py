"""From any host: finding the jobs that Slurm has ended and that left their runs unsealed."""

import contextlib
import os
import time

from ...console import notice
from ...home import Home
from ...journal.values import name_text
from ...replay import pending
from ...replay.finding import first_entry
from ..living import seal_dead_runs
from ..unstarted import seal_unstarted
from . import commands
from .commands import Listed, NoAnswer
from .tickets import Files, Ticket

# A controller serves everyone, so whoever waits for long asks it seldom.
SHORTEST_SECONDS, LONGEST_SECONDS = 1.0, 30.0


class Watch:
    """`look` may be called as often as its caller likes. With no run named, it looks at them all."""

    def __init__(self, home: Home, *runs: str) -> None:
        self._home, self._runs = home, runs
        self._next, self._pause = 0.0, SHORTEST_SECONDS
        self._told = False

    def look(self) -> None:
        if time.monotonic() < self._next:
            return
        try:
            settle(self._home, [run for run in self._home.on_slurm() if not self._runs or run in self._runs])
        except NoAnswer as error:
            if not self._told:
                self._told = True
                notice(f"cannot ask Slurm whether its jobs are alive: {error}")
        self._next, self._pause = time.monotonic() + self._pause, min(1.5 * self._pause, LONGEST_SECONDS)


def settle(home: Home, runs: list[str]) -> None:
    # Before Slurm is asked: a job that is handed over meanwhile would seem to be gone.
    open_ones = [Files(home, run) for run in runs if not pending.is_being_announced(home.run(run))]
    open_ones = [files for files in open_ones if not _clear_if_over(files) and not files.gone.exists()]
    if not open_ones:
        return
    jobs = commands.our_jobs()
    ended = [files for files in open_ones if files.run not in jobs or jobs[files.run].state in commands.ENDED]
    here = commands.cluster().name if ended else None
    for files in ended:
        # Clusters may share a home, and each knows only its own jobs.
        if (ticket := files.read()) and ticket.cluster == here:
            _close(files, ticket, jobs.get(files.run))
            _clear_if_over(files)


def _clear_if_over(files: Files) -> bool:
    folder = files.home.run(files.run)
    if over := folder.verdict.exists() or not (folder.pending.exists() or folder.path.exists()):
        files.clear()
    return over


def _close(files: Files, ticket: Ticket, listed: Listed | None) -> None:
    home, folder = files.home, files.home.run(files.run)
    how = f"Slurm job {listed.job} ended as {listed.state}" if listed else "Slurm no longer knows its job"
    if (note := pending.read(folder)) and not folder.path.exists():
        cancelled = listed is not None and listed.state == "CANCELLED"
        last = files.said().strip().rpartition("\n")[2]
        hint = last or "Can the nodes reach the state folder, and supervisor's own?"
        message = f"{how} before the run began." + ("" if cancelled else f" {hint}")
        if seal_unstarted(note, home, "stopped" if cancelled else "cannot-start", message):
            return
    seal_dead_runs(home, only=files.run)
    if folder.verdict.exists() or not folder.path.exists():
        return
    try:
        os.close(os.open(files.gone, os.O_CREAT | os.O_EXCL, 0o600))
    except FileExistsError:
        return
    # Only the host that started a run may call it dead, so that host is asked to.
    start, then = first_entry(folder), "Any supervisor command on its node will seal it."
    if start and (node := name_text(start.data.get("queued", {}).get("node", ""))):
        with contextlib.suppress(NoAnswer):
            job = files.sbatch(
                f"sealing-{files.run}", [*ticket.placing, f"--nodelist={node}", "--time=10", "--mem=512M"]
            )
            then = f"Job {job} will seal it on {node}."
    notice(f"run {files.run} is not sealed, though {how}. {then}")
