"""Keeps a SIGTERM that was sent to all of a run's processes, as by Slurm or systemd, from the traced ones.

The host gets it too, and then has the keeper signal them in the order of shutdown.py.
"""

import mmap
import os
import signal

from . import ptrace

PID_LIMIT = 1 << 22
DUE, DELIVERED = 1, 2
# A byte for each pid, which the keeper shares with the tracer that it forks. The sender alone would not tell them
# apart, since the kernel merges the keeper's signal into one that is still pending.
_states = mmap.mmap(-1, PID_LIMIT)


def mark_due(pid: int) -> None:
    """In the keeper, let this process's next SIGTERM through."""
    _states[pid] = DUE


class BroadcastFilter:
    """Knows such a signal by its sender, which has signalled the tracer too. Create this before any thread."""

    def __init__(self) -> None:
        self._senders = {os.getppid()}  # The keeper, and whoever has signalled us.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])  # So that it stays pending, although it is ignored.

    def drops(self, pid: int, tid: int, number: int) -> bool:
        """Whether the signal at which a tracee is stopped is not to be delivered."""
        if number != signal.SIGTERM:
            return False
        if ours := signal.sigtimedwait([signal.SIGTERM], 0):
            self._senders.add(ours.si_pid)
        if ptrace.signal_sender(tid) not in self._senders:
            return False
        if _states[pid] != DUE:
            return True
        _states[pid] = DELIVERED
        return False
