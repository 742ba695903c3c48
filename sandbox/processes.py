"""Find, signal and kill all descendants of this process, which must be a subreaper."""

import contextlib
import os
import signal
import time

from .kernel import WALL


def process_stat(pid: int) -> list[bytes] | None:
    """Return the fields of /proc/PID/stat, starting with the state, or None if the process is gone."""
    try:
        with open(f"/proc/{pid}/stat", "rb", 0) as stat:
            return stat.read().rpartition(b")")[2].split() or None
    except OSError:
        return None


def descendant_stats() -> dict[int, list[bytes]]:
    """Return the `process_stat` of each descendant by its pid, parents first."""
    children: dict[int, list[tuple[int, list[bytes]]]] = {}
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        if status := process_stat(pid):
            children.setdefault(int(status[1]), []).append((pid, status))
    found = children.pop(os.getpid(), [])
    for pid, _ in found:
        found += children.pop(pid, [])
    return dict(found)


def descendants() -> list[int]:
    return list(descendant_stats())


def signal_descendants(number: int, skip_pid: int = 0) -> None:
    for pid in descendants():
        if pid != skip_pid:
            with contextlib.suppress(OSError):
                os.kill(pid, number)


def has_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT | WALL)
    except ChildProcessError:
        return False
    return True


def kill_descendants() -> None:
    """Kill all descendants, and repeat until no child is left, because a process may fork while it is being killed."""
    pause = 0.001
    while has_children():
        signal_descendants(signal.SIGKILL)
        time.sleep(pause)
        pause = min(2 * pause, 0.1)
        with contextlib.suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG | WALL)[0]:
                pass
