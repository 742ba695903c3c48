"""`limits.processes`, judged at each birth. The host's own readings come too late for a fork bomb.

crowded PROCESSES URGENT    once past the limit, and once when killing begins
"""

import contextlib
import os
import signal

from .plan import Plan
from .wire import Events


class Crowd:
    def __init__(self, plan: Plan, events: Events) -> None:
        self.most = plan.most_processes
        self._ceiling = plan.processes_ceiling
        self._events = events
        self._told: bool | None = None

    def grew(self, processes: int, *tasks: int) -> None:
        """The tasks have just been born, or have just forked."""
        urgent = bool(self._told) or processes > self._ceiling
        if processes > self.most and self._told is not urgent:
            self._told = urgent
            self._events.tell(b"crowded", b"%d" % processes, b"%d" % urgent)
            self._events.ring()
        for task in tasks if urgent else ():
            with contextlib.suppress(OSError):
                os.kill(task, signal.SIGKILL)
