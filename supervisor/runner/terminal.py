"""Connects the agent to the user's signals, standard streams and terminal."""

import contextlib
import fcntl
import os
import select
import signal
import termios
import time
from collections import deque
from typing import Any

from ..backends.sandbox import Sandbox
from ..console import notice
from ..errors import Stopped
from ..procfs import process_stat
from ..recording.output import OutputForwarder, OutputLog
from ..state_dir import RunFolder, StateDir

STOP_SIGNALS = (signal.SIGTERM, signal.SIGHUP, signal.SIGINT, signal.SIGQUIT)
USER_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)
# timeout(1), systemd and shells send their one request more than once.
SAME_REQUEST_SECONDS = 1.0


class Signals:
    """The signals received so far. A handler only stores one; the run acts on it at its next safe point."""

    def __init__(self) -> None:
        self.stop: int | None = None  # The signal that asked for the run's end.
        self.forced = False  # A second request: skip the grace period, and the closing scan.
        self.stops_deferred = False  # True while the record of a stopped agent is completed.
        self.key_withheld = False  # The request was a Ctrl-C that we read from a raw terminal.
        self.for_agent: deque[int] = deque()
        self.notifications: deque[int] = deque()  # Such as Slurm's warning to save a checkpoint.
        self._forwarded: tuple[int, ...] = ()
        self._stop_time = 0.0
        self.wakeup_fd, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        for number in (*STOP_SIGNALS, *USER_SIGNALS):
            self._catch_unless_ignored(number)

    def _catch_unless_ignored(self, number: int) -> None:
        # What we were told to ignore, as by nohup, stays ignored.
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda *_: self.receive(number))

    def receive(self, number: int) -> None:
        """Record a signal as a notification, as one to forward to the agent, or as a request to stop."""
        if number in USER_SIGNALS:
            self.notifications.append(number)
        elif number in self._forwarded:
            self.for_agent.append(number)
        elif self.stop is None:
            self.stop, self._stop_time = number, time.monotonic()
        elif number != signal.SIGHUP and time.monotonic() - self._stop_time > SAME_REQUEST_SECONDS:
            self.forced = True

    def forward(self, *numbers: int) -> None:
        """Queue exactly these signals for the agent from now on, and no longer act on them here."""
        for number in set(self._forwarded).difference(numbers, STOP_SIGNALS):
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, signal.SIG_DFL)
        self._forwarded = numbers
        for number in numbers:
            self._catch_unless_ignored(number)

    def drain(self) -> None:
        """Empty the pipe that wakes the main loop when a signal arrives."""
        with contextlib.suppress(BlockingIOError):
            os.read(self.wakeup_fd, 4096)

    def resume_stops(self) -> None:
        """Stop deferring stop signals, and raise `Stopped` if one has arrived."""
        self.stops_deferred = False
        self.raise_if_stopped()

    def raise_if_stopped(self) -> None:
        if self.stop is not None and (self.forced or not self.stops_deferred):
            raise Stopped(f"stopped by {signal.Signals(self.stop).name}")


IFLAG, OFLAG, LFLAG, CC = 0, 1, 3, 6
TERMINAL_SIGNALS = (signal.SIGINT, signal.SIGQUIT, signal.SIGTSTP, signal.SIGWINCH, signal.SIGCONT)
# If no key came for this long, an agent's suspension must not suspend us, and the time limit with us.
USER_PRESENT_SECONDS = 5.0
TERMINAL_ERRORS = (OSError, termios.error)


class Terminal:
    """The agent's own pseudo-terminal, made to behave like the user's terminal.

    When attached, the user's terminal is raw and every key goes to the agent's. In a pipeline or in the background, the
    keys are left to others: the agent is a background job on its terminal, and is attached when it reads.
    """

    def __init__(self, outer: int, signals: Signals) -> None:
        self.interrupted = False  # Whether the user has pressed Ctrl-C.
        self.key_withheld = False  # Whether it came as a byte, so that the kernel signalled nobody.
        self.master, self.slave = os.openpty()
        self._outer = outer
        self._signals = signals
        self._saved_mode: list[Any] | None = None  # The user's settings, while attached.
        self._key_fd: int | None = None
        self._typed = b""
        self._last_key = float("-inf")
        self._waiting_reported = False
        self._wants_keys = os.isatty(0) and os.isatty(1)

        os.set_blocking(self.master, False)
        with contextlib.suppress(*TERMINAL_ERRORS):
            # In the background we would copy the settings of the shell's line editor.
            if self._in_foreground():
                termios.tcsetattr(self.slave, termios.TCSANOW, termios.tcgetattr(outer))
        self._copy_window_size()
        self._interrupt_key = termios.tcgetattr(self.slave)[CC][termios.VINTR]
        self.starts_attached = self._wants_keys and self._in_foreground()

    def _in_foreground(self) -> bool:
        try:
            return os.tcgetpgrp(self._outer) == os.getpgrp()
        except OSError:
            return True  # Not our controlling terminal, so there is no job control to respect.

    def _copy_window_size(self) -> None:
        with contextlib.suppress(OSError):
            fcntl.ioctl(self.master, termios.TIOCSWINSZ, fcntl.ioctl(self._outer, termios.TIOCGWINSZ, bytes(8)))

    def start(self) -> None:
        """Begin to forward terminal signals, and switch to raw mode if the agent starts attached."""
        self._signals.forward(*TERMINAL_SIGNALS)
        if self.starts_attached:
            self._enter_raw_mode()

    def _enter_raw_mode(self) -> None:
        with contextlib.suppress(*TERMINAL_ERRORS):
            if self._key_fd is None:
                self._key_fd = os.dup(0) if os.isatty(0) else os.open("/dev/tty", os.O_RDONLY)
            self._saved_mode = self._saved_mode or termios.tcgetattr(self._outer)
            raw: list[Any] = [*self._saved_mode[:CC], list(self._saved_mode[CC])]
            raw[IFLAG] &= ~(termios.ICRNL | termios.INLCR | termios.IGNCR | termios.IXON | termios.BRKINT)
            raw[LFLAG] &= ~(termios.ECHO | termios.ICANON | termios.ISIG | termios.IEXTEN)
            if os.isatty(1):  # Otherwise the rest of a pipeline may be writing here too.
                raw[OFLAG] &= ~termios.OPOST
            raw[CC][termios.VMIN], raw[CC][termios.VTIME] = 1, 0
            self._typed += self._typed_ahead()
            termios.tcsetattr(self._outer, termios.TCSANOW, raw)

    def _typed_ahead(self) -> bytes:
        """Read the complete lines that are waiting. Raw mode would turn an end-of-file among them into a NUL."""
        typed = b""
        if self._saved_mode and self._key_fd is not None and self._saved_mode[LFLAG] & termios.ICANON:
            while select.select([self._key_fd], [], [], 0)[0] and len(typed) < 4096:
                typed += os.read(self._key_fd, 4096) or self._saved_mode[CC][termios.VEOF]
        return typed

    def _restore_terminal_mode(self) -> None:
        if self._saved_mode is not None:
            with contextlib.suppress(*TERMINAL_ERRORS):
                if self._in_foreground():
                    termios.tcsetattr(self._outer, termios.TCSANOW, self._saved_mode)
            self._saved_mode = None

    def convert(self, output: bytes) -> bytes:
        """Remove the CR from each line end, since the user's terminal adds its own unless it is raw."""
        return output if self._saved_mode is not None and os.isatty(1) else output.replace(b"\r\n", b"\n")

    @property
    def input_fds(self) -> list[int]:
        return [self._key_fd] if self._saved_mode is not None and self._key_fd is not None and not self._typed else []

    def serve(self, sandbox: Sandbox, ready: set[int]) -> None:
        """Forward pending signals and typed keys to the agent, and react if it has been suspended."""
        while self._signals.for_agent:
            self._forward_signal(self._signals.for_agent.popleft(), sandbox)
        if self._key_fd in ready and self.input_fds:
            self._read_keys()
        if self._typed:
            with contextlib.suppress(OSError):
                self._typed = self._typed[os.write(self.master, self._typed) :]
        if sandbox.suspended_by is not None:
            self._follow_suspension(sandbox)

    def _read_keys(self) -> None:
        assert self._key_fd is not None
        try:
            self._typed = os.read(self._key_fd, 4096)
        except BlockingIOError:
            return
        except OSError:
            self._typed = b""
        self._last_key = time.monotonic()
        if self._interrupt_key in self._typed:
            self.interrupted = self.key_withheld = True
        if not self._typed:
            self._restore_terminal_mode()
            self.hang_up()

    def hang_up(self) -> None:
        """Act as if SIGHUP had arrived, unless that signal is ignored."""
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
            self._signals.receive(signal.SIGHUP)

    def _forward_signal(self, number: int, sandbox: Sandbox) -> None:
        if number == signal.SIGCONT:
            # After a SIGSTOP that we could not see coming, the shell has reset the terminal.
            if self._saved_mode is not None:
                self._resume_agent(sandbox)
            return
        if number == signal.SIGWINCH:
            self._copy_window_size()
            if self._saved_mode is not None:
                return  # The kernel signals the foreground job itself.
        else:
            self._last_key = time.monotonic()
            self.interrupted |= number != signal.SIGTSTP
        sandbox.signal_job(number)

    def _follow_suspension(self, sandbox: Sandbox) -> None:
        """React to a suspended agent: give it the terminal if it asked, or after Ctrl-Z suspend this job too."""
        if not _is_suspended(sandbox):
            sandbox.suspended_by = None
        elif sandbox.suspended_by in (signal.SIGTTIN, signal.SIGTTOU):
            self._wants_keys = True
            if self._in_foreground():
                self._resume_agent(sandbox)
            elif not self._waiting_reported:
                self._waiting_reported = True
                notice("the agent is waiting for the terminal", hint="Bring it to the foreground with fg.")
        elif time.monotonic() - self._last_key < USER_PRESENT_SECONDS:
            time.sleep(0.05)  # For its last output, which usually puts the screen back.
            self._restore_terminal_mode()
            self._signals.forward(*(number for number in TERMINAL_SIGNALS if number != signal.SIGTSTP))
            os.killpg(0, signal.SIGTSTP)
            self._signals.forward(*TERMINAL_SIGNALS)
            self._signals.for_agent.clear()
            self._resume_agent(sandbox)

    def _resume_agent(self, sandbox: Sandbox) -> None:
        self._copy_window_size()
        attach = self._wants_keys and self._in_foreground()
        (self._enter_raw_mode if attach else self._restore_terminal_mode)()
        sandbox.suspended_by, self._last_key = None, float("-inf")
        sandbox.signal_job(signal.SIGCONT, b"foreground" if attach else b"background")

    def close(self) -> None:
        self._restore_terminal_mode()
        self._signals.forward()
        for fd in (self.master, self.slave, self._key_fd):
            if fd is not None:
                os.close(fd)


def _is_suspended(sandbox: Sandbox) -> bool:
    status = process_stat(sandbox.pid)
    return status is not None and status[0] in "Tt"


IUTF8 = 0o40000  # Backspace erases a whole character. `termios` has it only from Python 3.13.


class DetachedTerminal:
    """The pseudo-terminal of a job that was started with `--tty`. Its keys and size come from `supervisor attach`."""

    starts_attached = True
    key_withheld = False
    input_fds = ()

    def __init__(self, folder: RunFolder, output: OutputLog) -> None:
        from ..attach.server import TerminalServer  # Its emulator is slow to import.

        self._output = output
        self.master, self.slave = os.openpty()
        os.set_blocking(self.master, False)
        mode = termios.tcgetattr(self.slave)
        mode[IFLAG] |= IUTF8
        mode[IFLAG] &= ~termios.IXON  # After a Ctrl-S, the job would stall until someone came back to press Ctrl-Q.
        termios.tcsetattr(self.slave, termios.TCSANOW, mode)
        self._server = TerminalServer(StateDir(folder.path.parent.parent), folder.path.name, self.master)

    @property
    def interrupted(self) -> bool:
        return self._server.interrupt_typed

    def keep_output(self, stream: object, data: bytes) -> None:
        self._output.add(stream, data)
        self._server.add_output(data)

    def start(self) -> None:
        """Do nothing: this process has no terminal whose signals it could forward."""

    def hang_up(self) -> None:
        """Do nothing: no viewer can end the job by leaving."""

    def serve(self, sandbox: Sandbox, ready: set[int]) -> None:
        """Resume an agent that Ctrl-Z has suspended, since there is no shell to type `fg` in."""
        was_typed = time.monotonic() - self._server.last_key_time < USER_PRESENT_SECONDS
        if sandbox.suspended_by is not None and (was_typed or sandbox.suspended_by != signal.SIGSTOP):
            sandbox.suspended_by = None
            if _is_suspended(sandbox):
                sandbox.signal_job(signal.SIGCONT, b"foreground")

    def close(self) -> None:
        self._server.close()
        os.close(self.master)
        os.close(self.slave)


DELIVERY_SECONDS = 1.0


class Streams:
    """The agent's standard streams. Input from a file or pipe is inherited; output is relayed, to be recorded."""

    def __init__(self, output: OutputLog, signals: Signals, attachable: RunFolder | None = None) -> None:
        """With `attachable`, all three are a terminal of the job's own, which viewers find by that run."""
        self.terminal: Terminal | DetachedTerminal | None = None
        self.pumps: list[OutputForwarder] = []
        self._agent_ends: list[int] = []
        stdio = {0: 0}

        if attachable:
            self.terminal = detached = DetachedTerminal(attachable, output)
            self.pumps.append(OutputForwarder(os.dup(detached.master), detached.keep_output))
            stdio = dict.fromkeys((0, 1, 2), detached.slave)
        elif terminals := [fd for fd in (1, 2, 0) if os.isatty(fd)]:
            self.terminal = terminal = Terminal(terminals[0], signals)
            self.pumps.append(OutputForwarder(os.dup(terminal.master), output.add, terminals[0], terminal.convert))
            stdio |= dict.fromkeys(terminals, terminal.slave)
        for fd in (1, 2):
            if fd == 2 and os.path.sameopenfile(1, 2):
                stdio[2] = stdio[1]  # One pipe keeps their order.
            elif fd not in stdio:
                source, stdio[fd] = os.pipe()
                self._agent_ends.append(stdio[fd])
                self.pumps.append(OutputForwarder(source, output.add, fd))
        self.stdio = stdio[0], stdio[1], stdio[2]

    def close_agent_ends(self) -> None:
        while self._agent_ends:
            os.close(self._agent_ends.pop())

    def close(self) -> None:
        self.close_agent_ends()
        for pump in self.pumps:
            pump.finish()
        for pump in self.pumps:
            pump.wait_until_delivered(within=DELIVERY_SECONDS)
        if self.terminal:
            self.terminal.close()
