"""The entry point of the daemon's child processes: a worker, which runs one job, or the reaper, which seals dead runs.

A daemon that is older than the installation starts its workers as `supervisor.daemon.starting FD RUN`, and drops a job
whose worker keeps failing. So this module's name and those arguments must not change.
"""

import json
import os
import sys
import time
from pathlib import Path

from .. import console
from ..errors import SupervisorError
from ..journal.values import format_timestamp
from ..runner.job_main import read_job, run_job, run_reporting_errors
from ..runner.recovery import seal_dead_runs, seal_unstarted
from ..runs import pending
from ..state_dir import StateDir
from .client import JOBS_LOG, open_log
from .queue import WorkerSlot, try_delete_job


def run_worker(home: StateDir, slot_fd: int) -> int:
    """Run the job that is on standard input, and return its exit code."""
    os.set_inheritable(slot_fd, False)
    job = read_job("-")
    _redirect_messages_to_log(home, job.run)
    code = run_reporting_errors(lambda: run_job(job, WorkerSlot(home, job.run, slot_fd)))
    if not home.run(job.run).pending.exists():
        try_delete_job(home, job.run)
    return code


def run_reaper(home: StateDir, slurm_runs: list[str]) -> int:
    """Seal dead runs, the `slurm_runs` that Slurm has dropped, and the lost jobs that standard input lists with why.

    The daemon never does this itself: it may mean reading a large workspace, or waiting to send a notification.
    """
    _redirect_messages_to_log(home, "-")
    seal_dead_runs(home)
    if slurm_runs:
        from ..runner.slurm.jobs import SlurmWatcher

        SlurmWatcher(home, *slurm_runs).poll()
    for run, reason in json.load(sys.stdin).items():
        try:
            if note := pending.read(home.run(run)):
                seal_unstarted(note, home, "job-lost", f"{reason}. Submit it again.")
        except SupervisorError as error:
            console.notice(error.message, hint=error.hint)
    return 0


def _redirect_messages_to_log(home: StateDir, run: str) -> None:
    def append(message: bytes) -> None:
        prefix = f"{format_timestamp(time.time_ns())} {run} ".encode()
        with open_log(home.queue / JOBS_LOG) as file:
            file.write(b"".join(prefix + line for line in message.splitlines(keepends=True)))

    console.redirect_messages(append)


if __name__ == "__main__":
    home = StateDir(Path(os.environ["SUPERVISOR_HOME"]))
    sys.exit(run_reaper(home, sys.argv[2:]) if sys.argv[1] == "reap" else run_worker(home, int(sys.argv[1])))
