"""Keeps a SIGTERM that was sent to all of a run's processes, as by Slurm or systemd, from the traced ones.

The host gets it too, and then has the keeper signal them in the order of shutdown.py.
"""

import signal

from . import ptrace


class BroadcastFilter:
    """Knows such a signal by its sender, which has signalled the tracer too. Create this before any thread."""

    def __init__(self) -> None:
        self._senders: set[int] = set()
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])  # So that it stays pending, although it is ignored.

    def drops(self, tid: int, number: int) -> bool:
        """Whether the signal at which a tracee is stopped is not to be delivered."""
        if number != signal.SIGTERM:
            return False
        if ours := signal.sigtimedwait([signal.SIGTERM], 0):
            self._senders.add(ours.si_pid)
        return bool(self._senders) and ptrace.signal_sender(tid) in self._senders
