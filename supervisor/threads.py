"""Start threads where the job shares its limit on processes and threads (RLIMIT_NPROC, pids.max) with supervisor.

The threads that a run depends on start before its job does. Any later one must be able to wait for its turn.
"""

import threading
import time
from collections.abc import Callable

from . import limits
from .errors import RecordingFailed

RETRY_SECONDS = 0.05


def try_start_thread(name: str, target: Callable[[], object]) -> threading.Thread | None:
    """Start a daemon thread. Return None if the limit is reached at the moment."""
    thread = threading.Thread(target=target, name=name, daemon=True)
    try:
        thread.start()
    except RuntimeError:
        return None
    return thread


def start_thread(name: str, target: Callable[[], object]) -> threading.Thread:
    """Start a daemon thread, waiting a while if another job has used up the limit."""
    deadline = time.monotonic() + limits.MAX_THREAD_WAIT_SECONDS
    while not (thread := try_start_thread(name, target)):
        if time.monotonic() > deadline:
            raise RecordingFailed(
                "cannot start a thread: the limit on processes is reached",
                hint="Raise `ulimit -u`, or the cgroup's pids.max",
            )
        time.sleep(RETRY_SECONDS)
    return thread
