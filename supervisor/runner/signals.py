"""Signals to the supervisor. A handler only takes note; the run acts on it at its next safe point."""

import contextlib
import os
import signal
import time
from collections import deque

from ..errors import Stopped

STOPPING = (signal.SIGTERM, signal.SIGHUP, signal.SIGINT, signal.SIGQUIT)
NOTIFYING = (signal.SIGUSR1, signal.SIGUSR2)
# timeout(1), systemd and shells send their one request more than once.
SAME_REQUEST_SECONDS = 1.0


class Signals:
    def __init__(self) -> None:
        self.stop: int | None = None  # The signal that asked for the run's end.
        self.insisted = False  # A second request: skip the grace period, and the closing scan.
        self.closing = False  # The first has been acted on, and the record is being completed.
        self.key_withheld = False  # The request was a Ctrl-C that we read from a raw terminal.
        self.for_agent: deque[int] = deque()
        self.notifications: deque[int] = deque()  # Such as Slurm's warning to save a checkpoint.
        self._passed_on: tuple[int, ...] = ()
        self._stop_time = 0.0
        self.woken, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        for number in (*STOPPING, *NOTIFYING):
            self._catch(number)

    def _catch(self, number: int) -> None:
        # What we were told to ignore, as by nohup, stays ignored.
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda *_: self.note(number))

    def note(self, number: int) -> None:
        if number in NOTIFYING:
            self.notifications.append(number)
        elif number in self._passed_on:
            self.for_agent.append(number)
        elif self.stop is None:
            self.stop, self._stop_time = number, time.monotonic()
        elif number != signal.SIGHUP and time.monotonic() - self._stop_time > SAME_REQUEST_SECONDS:
            self.insisted = True

    def pass_on(self, *numbers: int) -> None:
        """From now on these, and no others, are the agent's."""
        for number in set(self._passed_on).difference(numbers, STOPPING):
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, signal.SIG_DFL)
        self._passed_on = numbers
        for number in numbers:
            self._catch(number)

    def drain(self) -> None:
        with contextlib.suppress(BlockingIOError):
            os.read(self.woken, 4096)

    def finish_closing(self) -> None:
        self.closing = False
        self.raise_if_stopped()

    def raise_if_stopped(self) -> None:
        if self.stop is not None and (self.insisted or not self.closing):
            raise Stopped(f"stopped by {signal.Signals(self.stop).name}")
