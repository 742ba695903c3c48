"""A job may follow a Slurm job, and nothing tells the state folder when Slurm drops one. So Slurm is asked."""

import subprocess
import time
from collections.abc import Sequence

from ..home import Home
from ..runner.job import OUR_OWN, Job
from .queue import Queue, Queued
from .spawning import spawn

# A controller serves everyone.
SHORTEST_SECONDS, LONGEST_SECONDS = 2.0, 60.0


class SlurmQuestions:
    """In a process of their own: Slurm may take a minute to answer."""

    def __init__(self, home: Home, queue: Queue) -> None:
        self._home, self._queue = home, queue
        self._asker: subprocess.Popen[bytes] | None = None
        self._next, self._pause = 0.0, SHORTEST_SECONDS

    def ask_if_due(self, queued: Sequence[Queued]) -> None:
        if self._asker is not None and self._asker.poll() is None:
            return
        on_slurm = set(self._home.on_slurm())
        followers = [job for job in queued if job.after in on_slurm]
        if not followers:
            self._next, self._pause = 0.0, SHORTEST_SECONDS
        elif time.monotonic() >= self._next:
            self._next, self._pause = time.monotonic() + self._pause, min(2 * self._pause, LONGEST_SECONDS)
            # With its submitter's variables, since ours may not lead to Slurm's commands.
            theirs = Job.decode(self._queue.job(followers[-1].run) or b"").environment
            environment = {name: value for name, value in theirs.items() if OUR_OWN.fullmatch(name)}
            runs = sorted({str(job.after) for job in followers})
            self._asker = spawn("supervisor.daemon.sealing", runs, environment, b"{}")
