"""End the runs in good order when they would be killed after the daemon's exit: in a container, or at a shutdown."""

import os
import subprocess
import sys
import time
from pathlib import Path

from ..procfs import boot_id, process_stat, start_ticks
from ..runs import lookup
from ..state_dir import StateDir
from .client import terminate
from .queue import SlotFiles
from .scheduler import log_event

POLL_SECONDS = 0.1


def runs_would_be_killed() -> bool:
    return _is_main_process() or _is_systemd_stopping()


def _is_systemd_stopping() -> bool:
    """Whether this is a service of a user's systemd that is ending. What its services leave behind gets SIGKILL."""
    if os.environ.get("SYSTEMD_EXEC_PID") != str(os.getpid()):
        return False
    try:
        state = subprocess.run(["systemctl", "--user", "is-system-running"], capture_output=True, check=False)
    except OSError:
        return False
    return state.stdout.strip() == b"stopping"


def _is_main_process() -> bool:
    """Whether this is a container's first process, or the command of an init such as `docker-init -- COMMAND`."""
    if os.getppid() != 1:
        return os.getpid() == 1
    try:
        init = os.fsdecode(Path("/proc/1/cmdline").read_bytes()).split("\0")[:-1]
    except OSError:
        return False
    return init[1 - len(sys.argv) :] == sys.argv[1:]


def end_runs(home: StateDir) -> None:
    """Stop every run as a shutdown would, and wait until it is sealed. One that waits for its holds is requeued."""
    signalled = set[int]()
    # A worker that is just starting has no run yet.
    while SlotFiles(home).workers() or _live_runs(home):
        for run, pid in _live_runs(home).items():
            if pid not in signalled:
                log_event("info", "job.stopping", run=run, why="the system is shutting down")
                signalled.add(pid)
                terminate(pid)
        time.sleep(POLL_SECONDS)


def _live_runs(home: StateDir) -> dict[str, int]:
    """Return the pid of each live run's supervisor. Waiting runs come first, so that none takes a hold just freed."""
    found = {}
    for run in sorted(home.local_unsealed_ids(), key=lambda run: not home.run(run).pending.exists()):
        start = lookup.first_entry(home.run(run))
        if start and start.data.boot_id == boot_id() and (pid := start.data.pid):
            status = process_stat(pid)
            if status and status[0] != "Z" and start_ticks(pid) == start.data.pid_started_at:
                found[run] = pid
    return found
