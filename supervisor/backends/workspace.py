"""The workspace back end: a command under Landlock and seccomp, from its launch until nothing of it is left."""

import errno
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from .. import shipped
from ..errors import RecordingFailed, UsageError
from ..holds.nvml import Gpu
from ..log import log
from ..policy.layers import Resolved
from . import guards
from .channel import Channel, Event
from .confinement import Confinement
from .scratch import Scratch

if TYPE_CHECKING:
    import psutil

POLL_SECONDS = 0.05
# For helpers such as `> >(tee log)`, which end by themselves a moment after their command.
LINGER_SECONDS = 0.25
ANY_ABI = 1000


@dataclass(frozen=True)
class Command:
    argv: Sequence[str]
    program: str
    env: Mapping[str, str]
    stdio: tuple[int, int, int]
    temp_variables: Mapping[str, str] = field(default_factory=dict)  # Each names a path in the temp folder.
    trace: bool = False
    read_only: bool = False
    terminal: int | None = None
    foreground: bool = False


@dataclass(frozen=True)
class Backend:
    """What all the sandboxes of one run have in common."""

    resolved: Resolved
    confinement: Confinement
    landlock_abi: int | None
    run: str
    holds: Sequence[int] = ()
    gpus: Sequence[Gpu] = ()
    variables: Mapping[str, str] = field(default_factory=dict)  # Set in every sandbox.

    def changed(
        self, *, workspace: Path | None = None, write: Sequence[Path] = (), hide: Sequence[Path] = ()
    ) -> "Backend":
        """For further sandboxes: in another folder, leaving this one read-only, or with more real paths."""
        was = self.confinement
        workspace = workspace or was.workspace
        writable = (workspace, *was.writable[1:], *write)
        return replace(
            self, confinement=replace(was, workspace=workspace, writable=writable, hidden=(*was.hidden, *hide))
        )

    @contextmanager
    def launch(self, command: Command, heed: Callable[[], None]) -> Iterator["Sandbox"]:
        """The command is confined but waits for `go`. On leaving, none of its processes is alive."""
        with ExitStack() as stack:
            try:
                scratch = Scratch(self.confinement.scratch_root)
                stack.callback(scratch.close)
                channel = Channel()
                stack.callback(channel.hang_up)
                stack.callback(channel.close_theirs)
                plan = self._plan(command, scratch.path, channel)
                keeper = self._start_keeper(command, channel)
            except OSError as error:
                raise UsageError(f"cannot start the sandbox: {error}") from None
            stack.callback(keeper.wait)
            stack.callback(channel.close)
            stack.callback(channel.order, b"end", b"%d" % signal.SIGKILL, b"0")
            channel.close_theirs()
            channel.order(b"plan", *plan)
            sandbox = Sandbox(self, command, channel, keeper.pid, heed)
            log(
                "debug",
                "sandbox.ready",
                argv0=command.argv[0],
                pid=sandbox.pid,
                guards=sandbox.in_force.guards,
            )
            written = ["hide"] if self.resolved.written_by_user("sandbox", "hide") else []
            guards.demand(sandbox.in_force, self.resolved.policy.sandbox, written)
            yield sandbox

    def _start_keeper(self, command: Command, channel: Channel) -> "subprocess.Popen[bytes]":
        # It runs unconfined, so nothing that the agent can write may decide what it loads.
        env = {"SUPERVISOR_RUN": self.run, "LC_ALL": "C"}
        if libraries := self.trusted_search_path("LD_LIBRARY_PATH"):
            env["LD_LIBRARY_PATH"] = libraries
        if world := self.resolved.policy.world:
            env["SUPERVISOR_WORLD"] = world
        terminal = [] if command.terminal is None else [command.terminal]
        return subprocess.Popen(
            [os.path.realpath(sys.executable), "-IS", str(shipped.SANDBOX), str(channel.theirs["control"])],
            stdin=command.stdio[0],
            stdout=command.stdio[1],
            stderr=command.stdio[2],
            pass_fds=[*channel.theirs.values(), *self.holds, *terminal],
            cwd="/",
            env=env,
            start_new_session=True,
        )

    def trusted_search_path(self, variable: str) -> str:
        folders = os.environ.get(variable, "").split(":")
        return ":".join(f for f in folders if os.path.isabs(f) and not self.confinement.can_write(Path(f)))

    def _plan(self, command: Command, temp: Path, channel: Channel) -> list[bytes]:
        in_temp = {"TMPDIR": "", **command.temp_variables}
        env = {**command.env, **self.variables, **{name: temp / path for name, path in in_temp.items()}}
        values: dict[str, Iterable[object]] = {
            "argv": command.argv,
            "program": [command.program],
            "env": [f"{name}={value}" for name, value in (env | {"PWD": self.confinement.workspace}).items()],
            "workspace": [self.confinement.workspace],
            "trace": [int(command.trace)],
            "landlock_abi": [ANY_ABI if self.landlock_abi is None else self.landlock_abi],
            "events": [channel.theirs["events"]],
            "bell": [channel.theirs["bell"]],
            "hold": self.holds,
            "terminal": [] if command.terminal is None else [command.terminal],
            "foreground": [int(command.foreground)],
            **self.confinement.grants(temp, read_only=command.read_only),
        }
        return [os.fsencode(f"{key}={item}") for key, items in values.items() for item in items]


class Sandbox:
    def __init__(
        self, backend: Backend, command: Command, channel: Channel, keeper: int, heed: Callable[[], None]
    ) -> None:
        self.channel = channel
        self.status: int | None = None  # The command's own; negative for a signal.
        self.suspended_by: int | None = None
        self.leftovers: list[list[str]] = []
        self.timed_out = False
        self._command = command
        self._keeper = keeper
        self._grace = backend.resolved.policy.limits.grace
        self._deadline = self._linger_until = float("inf")
        self._ending = self._empty = False

        ready: list[Event] = []
        while not ready:
            heed()
            channel.wait(POLL_SECONDS)
            ready = self.events()
        _, pid, abi, seccomp, why_untraced, world = ready[0]
        self.pid = int(pid)
        self.in_force = guards.in_force(int(abi), seccomp == b"1", backend.confinement.exposed)
        self.why_untraced = why_untraced.decode()
        self.world = world or None

    def go(self, timeout: float | None) -> None:
        if timeout is not None:
            self._deadline = time.monotonic() + timeout
        self.channel.answer(True)

    @property
    def finished(self) -> bool:
        return self._empty

    def events(self) -> list[Event]:
        """Keep the sandbox's clock, and return the events that are for the recorder."""
        theirs = []
        for event in self.channel.receive():
            kind = event[0]
            if kind == b"done":
                self.status = int(event[1])
                self._deadline = float("inf")
                if event[2] == b"1":
                    self._linger_until = time.monotonic() + LINGER_SECONDS
            elif kind == b"empty":
                self._empty = True
            elif kind == b"stopped":
                self.suspended_by = int(event[1])
            elif kind == b"failed":
                raise UsageError(self._cannot_start(int(event[1]), event[2].decode()))
            else:
                theirs.append(event)
        if self.channel.ended and not self._empty:
            raise RecordingFailed("the process that watches the sandbox was killed, or failed")
        if not self._ending and not self._empty:
            now = time.monotonic()
            if now > self._deadline:
                self.timed_out = True
                self.end(signal.SIGTERM)
            elif now > self._linger_until:
                self.leftovers = [argv for _, _, argv in self.processes()]
                self.end(signal.SIGTERM)
        return theirs

    def _cannot_start(self, code: int, why: str) -> str:
        hint = {
            errno.EACCES: ". Is it, or its interpreter, under a hidden path or not executable?",
            errno.ENOENT: ". The interpreter or loader that it names is missing.",
            errno.ENOEXEC: ". It is not a program for this machine.",
        }
        return f"cannot start {self._command.argv[0]}: {why}{hint.get(code, '')}"

    def wait(self, heed: Callable[[], None]) -> int:
        """For a command that nobody records."""
        while not self.finished:
            heed()
            self.channel.wait(POLL_SECONDS)
            self.events()
        assert self.status is not None
        return self.status

    def end(self, number: int, *, at_once: bool = False) -> None:
        """Signal every process, and kill those that are left after the grace period."""
        self._ending = True
        self.channel.order(b"end", b"%d" % number, b"%f" % (0 if at_once else self._grace))

    def signal_job(self, number: int, place: bytes = b"signal") -> None:
        """Signal the command's process group, after moving it to the `foreground` or `background` if asked."""
        self.channel.order(place, b"%d" % self.pid, b"%d" % number)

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
