"""The host's handle on a running sandbox, the same for every back end. sandbox/wire.py describes the messages."""

import errno
import fcntl
import os
import select
import signal
import socket
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Protocol

from .. import limits, text
from ..errors import RecordingFailed, UsageError
from ..policy.schema import LimitsPolicy
from ..procfs import ProcessInfo, ProcessStats, ancestors
from .access import Confinement
from .guards import detect_guards

Event = list[bytes]
Refusals = dict[tuple[str, bytes], None]  # The action and target of `denied` events, in order and without repeats.
MAX_REFUSALS = 1000
# While events keep arriving, read them in batches. Being woken for each one would slow the agent down.
BATCH_SECONDS = 0.02
POLL_SECONDS = 0.05
# How long processes may outlive the command. Some, such as `> >(tee log)`, end by themselves a moment later.
LINGER_SECONDS = 0.25


def split_events(buffer: bytearray) -> list[Event]:
    """Remove the complete messages from the start of the buffer, and return them as lists of fields."""
    events, offset, data = [], 0, bytes(buffer)
    while offset + 4 <= len(data):
        length = int.from_bytes(data[offset : offset + 4], "little")
        if length > limits.MAX_EVENT_BYTES:
            raise RecordingFailed("the sandbox sent a message that is too long to be one of its own")
        if offset + 4 + length > len(data):
            break
        events.append(data[offset + 4 : offset + 4 + length].split(b"\0"))
        offset += 4 + length
    del buffer[:offset]
    return events


class Channel:
    """The connection to a sandbox: a control socket for requests, a pipe for events, and a socket for wake-ups."""

    def __init__(self) -> None:
        self._control, sandbox_control = socket.socketpair()
        self._wakeup, sandbox_wakeup = socket.socketpair()
        self._wakeup.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        self.command_pid = 0  # In the host's pid namespace.
        self._events, sandbox_events = os.pipe()
        self.sandbox_fds = {
            "control": sandbox_control.detach(),
            "bell": sandbox_wakeup.detach(),
            "events": sandbox_events,
        }
        with suppress(OSError):
            fcntl.fcntl(self._events, fcntl.F_SETPIPE_SZ, 256 * limits.KIB)
        os.set_blocking(self._events, False)
        self._buffer = bytearray()
        self._batching = False
        self.ended = False

    def close_sandbox_fds(self) -> None:
        while self.sandbox_fds:
            os.close(self.sandbox_fds.popitem()[1])

    def send(self, *fields: bytes) -> None:
        """Send a request to the keeper. sandbox/keeper.py lists the requests."""
        body = b"\0".join(fields)
        with suppress(ConnectionError):  # If the keeper has died, the event pipe reports it by closing.
            self._control.sendall(len(body).to_bytes(4, "little") + body, socket.MSG_NOSIGNAL)

    def request_socket(self, *fields: bytes) -> socket.socket:
        """Ask the keeper for a socket in the sandbox's network, or raise OSError. This works only before the plan."""
        self.send(*fields)
        answer, fds, _, _ = socket.recv_fds(self._control, 16, 1)
        if not fds:
            code = int(answer or errno.ECONNRESET)
            raise OSError(code, os.strerror(code))
        os.set_inheritable(fds[0], False)
        return socket.socket(fileno=fds[0])

    def answer(self, yes: bool) -> None:
        """Answer the event at which the tracer is waiting."""
        with suppress(ConnectionError):
            self._wakeup.send(b"1" if yes else b"0", socket.MSG_NOSIGNAL)

    def refuse(self, code: int) -> None:
        """Answer that the call at which the tracer is waiting must fail with this errno."""
        with suppress(ConnectionError):
            self._wakeup.send(bytes([code]), socket.MSG_NOSIGNAL)

    def wait(self, seconds: float, also: Iterable[int] = ()) -> set[int]:
        """Wait until it is time to call `receive`, or one of `also` is readable. Return the readable descriptors."""
        poller, wakeup = select.poll(), self._wakeup.fileno()
        for fd in (wakeup, *also) if self._batching else (wakeup, self._events, *also):
            poller.register(fd, select.POLLIN)
        ready = {fd for fd, _ in poller.poll(1000 * (min(seconds, BATCH_SECONDS) if self._batching else seconds))}
        if wakeup in ready:
            with suppress(ConnectionError):
                data, sender, _, _ = self._wakeup.recvmsg(4096, socket.CMSG_SPACE(12))
                if b"@" in data:
                    self.command_pid = int.from_bytes(sender[0][2][:4], "little")
        return ready

    def receive(self) -> list[Event]:
        """Return the events that have arrived, without blocking."""
        try:
            data = os.read(self._events, 256 * limits.KIB)
        except BlockingIOError:
            self._batching = False
            return []
        self.ended = not data
        self._buffer += data
        events = split_events(self._buffer)
        self._batching = not self._buffer
        return events

    def close(self) -> None:
        """Discard events until the tracer exits, which it does only after every process below it has ended."""
        self.close_sandbox_fds()
        self._wakeup.close()
        os.set_blocking(self._events, True)
        while os.read(self._events, 64 * limits.KIB):
            pass
        os.close(self._events)

    def close_control(self) -> None:
        self._control.close()


class ChangeListener(Protocol):
    """Is told what a sandbox changes in the workspace. sandbox/change_watch.py lists the events."""

    wants_reads: bool
    granted: list[Path]
    output_parts: list[str]

    def on_start(self, sandbox: "Sandbox") -> None: ...

    def handle(self, sandbox: "Sandbox", events: list[Event]) -> None: ...


class LimitReached(NamedTuple):
    limit: str  # The value of `ended` in the `agent.exit` entry.
    why: str


def process_limit_reached(processes: int, maximum: int) -> LimitReached:
    return LimitReached("processes", f"it had {processes:,} processes, and limits.processes is {maximum:,}")


class Sandbox:
    """A running sandbox. Creating this object waits until the command is confined and ready to start."""

    def __init__(
        self,
        name: str,
        channel: Channel,
        confinement: Confinement,
        config: LimitsPolicy,
        check_cancelled: Callable[[], None],
        refusals: Refusals,
    ) -> None:
        self.channel = channel
        self._refusals = refusals
        self.status: int | None = None  # The command's exit status, or a negated signal number.
        self.suspended_by: int | None = None
        self.leftovers: list[list[str]] = []
        self.started = False
        self.ended_by: LimitReached | None = None
        self.confinement = confinement
        self._name = name
        self._grace, self._max_processes = config.grace, config.processes or 0
        self._deadline = self._linger_until = float("inf")
        self._ending = self._empty = self._urgent = self._killed = False
        self._limit_reached: LimitReached | None = None
        self._timeout = 0.0

        ready: list[Event] = []
        while not ready or not channel.command_pid:
            check_cancelled()
            channel.wait(POLL_SECONDS)
            try:
                ready += self.read_events()
            except RecordingFailed:
                raise UsageError("the sandbox ended before it was ready. Run: supervisor doctor") from None
        _, pid, abi, seccomp, why_untraced, world, *closed_gaps = ready[0]
        self.pid, self._pid_inside = channel.command_pid, int(pid)
        self.tracer = next(ancestors(self.pid), 0)
        gaps = [gap.decode() for gap in closed_gaps]
        self.active_guards = detect_guards(self.pid, int(abi), seccomp == b"1", gaps, confinement)
        self.watch = next((gap for gap in gaps if gap in ("changes", "reads")), None)  # What it reports if untraced.
        self.why_untraced = why_untraced.decode()
        self.world = world or None

    def start(self, timeout: float | None) -> None:
        """Let the confined command start, with a time limit in seconds."""
        if timeout is not None:
            self._timeout, self._deadline = timeout, time.monotonic() + timeout
        self.started = True
        self.channel.answer(True)

    def reach_limit(self, limit: str, why: str, *, at_once: bool = False) -> None:
        """Ask for all processes to end: SIGTERM, the grace period, SIGKILL. Thread-safe; the first limit is kept."""
        self._limit_reached = self._limit_reached or LimitReached(limit, why)
        if at_once and not self._urgent:
            self._urgent = True
            if self.status is None:
                with suppress(OSError):  # Forks cannot outrun killpg. The keeper kills processes that left the group.
                    os.killpg(self.pid, signal.SIGKILL)

    @property
    def timed_out(self) -> bool:
        return self.ended_by is not None and self.ended_by.limit == "timeout"

    @property
    def finished(self) -> bool:
        return self._empty

    def read_events(self) -> list[Event]:
        """Apply the lifecycle events that have arrived, enforce deadlines, and return the events for the recorder."""
        for_recorder = []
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
                self.reach_limit(*process_limit_reached(int(event[1]), self._max_processes), at_once=event[2] == b"1")
                self._end_if_due()  # The command's end may be the next event.
            elif kind == b"stopped":
                self.suspended_by = None if self._ending else int(event[1])  # A shutdown suspends shells.
            elif kind == b"failed":
                raise UsageError(self._start_error(int(event[1]), event[2].decode()))
            else:
                for_recorder.append(event)
        if self.channel.ended and not self._empty:
            raise RecordingFailed("the process that watches the sandbox was killed, or failed")
        if not self._empty:
            self._end_if_due()
        return for_recorder

    def _end_if_due(self) -> None:
        """End the processes if a limit was reached, or if they have outlived the command for too long."""
        now = time.monotonic()
        if now > self._deadline:
            self.reach_limit("timeout", f"it ran for {text.duration(self._timeout)}")
        if not self._ending:
            if self._limit_reached and self.status is None:
                self.ended_by = self._limit_reached
                self.end(signal.SIGTERM)
            elif now > self._linger_until:
                self.leftovers = [process.argv for process in self.processes()]
                self.end(signal.SIGTERM)
        elif self._urgent and not self._killed:
            self._killed = True
            self.end(signal.SIGKILL, within=0)

    def _start_error(self, code: int, why: str) -> str:
        hint = {
            errno.EACCES: ". Is it, or its interpreter, under a hidden path or not executable?",
            errno.ENOENT: ". It, or the interpreter or loader that it names, is missing in the sandbox.",
            errno.ENOEXEC: ". It is not a program for this machine.",
        }
        return f"cannot start {self._name}: {why}{hint.get(code, '')}"

    def wait(self, check_cancelled: Callable[[], None], changes: ChangeListener | None = None) -> int:
        """Wait until all processes have ended, and return the command's exit status. Of events, keep only refusals."""
        while not self.finished:
            check_cancelled()
            self.channel.wait(POLL_SECONDS)
            events = self.read_events()
            if changes:
                changes.handle(self, events)
            for kind, *fields in events:
                if kind == b"denied" and len(self._refusals) < MAX_REFUSALS:
                    self._refusals[fields[1].decode(), fields[2]] = None
        assert self.status is not None
        return self.status

    def end(self, number: int, *, within: float | None = None) -> None:
        """Signal the processes, topmost first. Kill those left after the grace period, or `within` if sooner."""
        self._ending = True
        self.channel.send(b"end", b"%d" % number, b"%f" % (self._grace if within is None else min(within, self._grace)))

    def signal_job(self, number: int, place: bytes = b"signal") -> None:
        """Signal the command's process group, after moving it to the `foreground` or `background` if asked."""
        self.channel.send(place, b"%d" % self._pid_inside, b"%d" % number)

    def processes(self) -> list[ProcessInfo]:
        """List the command's live processes, parents first."""
        return ProcessStats(self.tracer).processes()
