"""One live sandbox, as the host sees it: the same for every back end."""

import errno
import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import islice
from typing import TYPE_CHECKING, NamedTuple

from .. import text
from ..errors import RecordingFailed, UsageError
from ..holds.label import ancestors
from ..policy.schema import Limits
from . import guards
from .channel import Channel, Event
from .confinement import Confinement

if TYPE_CHECKING:
    import psutil

POLL_SECONDS = 0.05
# For helpers such as `> >(tee log)`, which end by themselves a moment after their command.
LINGER_SECONDS = 0.25


class Reached(NamedTuple):
    limit: str  # As `agent.exit` has it under `ended`.
    why: str


def too_many(processes: int, most: int) -> Reached:
    return Reached("processes", f"it had {processes:,} processes, and limits.processes is {most:,}")


class Sandbox:
    def __init__(
        self, name: str, channel: Channel, confinement: Confinement, limits: Limits, heed: Callable[[], None]
    ) -> None:
        self.channel = channel
        self.status: int | None = None  # The command's own; negative for a signal.
        self.suspended_by: int | None = None
        self.leftovers: list[list[str]] = []
        self.started = False
        self.ended_by: Reached | None = None
        self.confinement = confinement
        self._name = name
        self._grace, self._most_processes = limits.grace, limits.processes or 0
        self._deadline = self._linger_until = float("inf")
        self._ending = self._empty = self._urgent = self._killed = False
        self._reached: Reached | None = None
        self._timeout = 0.0

        ready: list[Event] = []
        while not ready or not channel.command_pid:
            heed()
            channel.wait(POLL_SECONDS)
            try:
                ready += self.events()
            except RecordingFailed:
                raise UsageError("the sandbox ended before it was ready. Run: supervisor doctor") from None
        _, pid, abi, seccomp, why_untraced, world, *listening = ready[0]
        self.pid, self._pid_inside = channel.command_pid, int(pid)
        self.tracer, self._keeper, *_ = *islice(ancestors(self.pid), 2), 0, 0
        gaps = [gap.decode() for gap in listening]
        self.in_force = guards.in_force(self.pid, int(abi), seccomp == b"1", gaps, confinement)
        self.why_untraced = why_untraced.decode()
        self.world = world or None

    def go(self, timeout: float | None) -> None:
        if timeout is not None:
            self._timeout, self._deadline = timeout, time.monotonic() + timeout
        self.started = True
        self.channel.answer(True)

    def reach_limit(self, limit: str, why: str, *, at_once: bool = False) -> None:
        """Have every process ended: TERM, the grace period, KILL. Any thread may call it; the first limit counts."""
        self._reached = self._reached or Reached(limit, why)
        if at_once and not self._urgent:
            self._urgent = True
            if self.status is None:
                with suppress(OSError):  # One call, which no fork outruns. The keeper finds those who left the group.
                    os.killpg(self.pid, signal.SIGKILL)

    @property
    def timed_out(self) -> bool:
        return self.ended_by is not None and self.ended_by.limit == "timeout"

    @property
    def finished(self) -> bool:
        return self._empty

    def events(self) -> list[Event]:
        """Keep the sandbox's clock, and return the events that are for the recorder."""
        theirs = []
        for event in self.channel.receive():
            kind = event[0]
            if kind == b"done":
                if self._urgent and not self._ending:
                    self._end_if_due()
                self.status = int(event[1])
                self._deadline = float("inf")
                if event[2] == b"1":
                    self._linger_until = time.monotonic() + LINGER_SECONDS
            elif kind == b"empty":
                self._empty = True
            elif kind == b"crowded":
                self.reach_limit(*too_many(int(event[1]), self._most_processes), at_once=event[2] == b"1")
                self._end_if_due()  # The command's end may be the next event.
            elif kind == b"stopped":
                self.suspended_by = int(event[1])
            elif kind == b"failed":
                raise UsageError(self._cannot_start(int(event[1]), event[2].decode()))
            else:
                theirs.append(event)
        if self.channel.ended and not self._empty:
            raise RecordingFailed("the process that watches the sandbox was killed, or failed")
        if not self._empty:
            self._end_if_due()
        return theirs

    def _end_if_due(self) -> None:
        now = time.monotonic()
        if now > self._deadline:
            self.reach_limit("timeout", f"it ran for {text.duration(self._timeout)}")
        if not self._ending:
            if self._reached and self.status is None:
                self.ended_by = self._reached
                self.end(signal.SIGTERM)
            elif now > self._linger_until:
                self.leftovers = [argv for _, _, argv in self.processes()]
                self.end(signal.SIGTERM)
        elif self._urgent and not self._killed:
            self._killed = True
            self.end(signal.SIGKILL, within=0)

    def _cannot_start(self, code: int, why: str) -> str:
        hint = {
            errno.EACCES: ". Is it, or its interpreter, under a hidden path or not executable?",
            errno.ENOENT: ". It, or the interpreter or loader that it names, is missing in the sandbox.",
            errno.ENOEXEC: ". It is not a program for this machine.",
        }
        return f"cannot start {self._name}: {why}{hint.get(code, '')}"

    def wait(self, heed: Callable[[], None]) -> int:
        """For a command that nobody records."""
        while not self.finished:
            heed()
            self.channel.wait(POLL_SECONDS)
            self.events()
        assert self.status is not None
        return self.status

    def end(self, number: int, *, within: float | None = None) -> None:
        """Signal every process, and kill those that are left after the grace period, or sooner if asked."""
        self._ending = True
        self.channel.order(
            b"end", b"%d" % number, b"%f" % (self._grace if within is None else min(within, self._grace))
        )

    def signal_job(self, number: int, place: bytes = b"signal") -> None:
        """Signal the command's process group, after moving it to the `foreground` or `background` if asked."""
        self.channel.order(place, b"%d" % self._pid_inside, b"%d" % number)

    def family(self) -> "list[tuple[psutil.Process, bool]]":
        """Each live process below the keeper, parents first, and whether it is still running our own code."""
        import psutil

        found = []
        with suppress(psutil.Error):
            keeper = psutil.Process(self._keeper)
            ours = keeper.cmdline()
            for process in keeper.children(recursive=True):
                with suppress(psutil.Error):
                    found.append((process, process.cmdline() == ours))
        return found

    def processes(self) -> list[tuple[int, int, list[str]]]:
        """Pid, parent and arguments of each of the command's processes."""
        import psutil

        found = []
        for process, is_ours in self.family():
            with suppress(psutil.Error):
                if not is_ours and (argv := process.cmdline()):
                    found.append((process.pid, process.ppid(), argv))
        return found
