"""Running the command of `supervisor hold`: on the user's terminal, without a sandbox, and never beyond its hold.

A forked keeper process starts the command and shares the locks. Both it and we are subreapers, and each kills the
remaining processes if the other dies. The fork precedes the wait for the hold, to keep the handover fast.
"""

import contextlib
import ctypes
import errno
import json
import math
import os
import select
import signal
import socket
import time
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from .. import text
from ..console import notice
from ..errors import UsageError
from ..procfs import process_link
from .detached import attached_descendants

if TYPE_CHECKING:
    import psutil

    from .watch import Excess

PR_SET_CHILD_SUBREAPER = 36
MAX_LOCKS = 250
LINGER_SECONDS = 0.25
TIMED_OUT = 124
END, KILL = b"end", b"kill"  # Requests to the keeper: to end all processes with a grace period, and without one.
SHELLS = ("sh", "bash", "dash", "ash", "zsh", "ksh", "fish", "csh", "tcsh")
FORWARDED_SIGNALS = (signal.SIGTERM, signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)
KEYBOARD_SIGNALS = (signal.SIGINT, signal.SIGQUIT)


class UnguardedCommand:
    """A command whose keeper process is already forked, and which starts when `run` is called."""

    def __init__(self, argv: Sequence[str], program: str, grace: float, timeout: float | None = None) -> None:
        self._name = argv[0]
        self._exceeded = False
        self.interrupted = False
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        _become_subreaper()
        self._channel, keeper_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
        if os.fork() == 0:
            try:
                self._channel.close()
                _run_keeper(keeper_end, argv, program, grace, timeout)
            finally:
                _end_descendants(0)
                os._exit(0)
        keeper_end.close()

    def run(self, variables: Mapping[str, str], locks: Sequence[int]) -> int:
        """Run the command until all its processes have ended, and return its status as a shell would."""
        for number in _signals_to_forward():
            signal.signal(number, lambda number, _: self._forward_signal(number))
        socket.send_fds(self._channel, [json.dumps(variables).encode()], locks)
        try:
            reply = self._channel.recv(4096).decode()
        except ConnectionError:
            reply = ""
        if not reply:
            _end_descendants(0)
            return 128 + signal.SIGKILL
        if not reply.isdigit():
            raise UsageError(f"cannot start {self._name}: {reply}")
        # If we ended it, it did not finish its work. A suspended shell dies of the SIGHUP that follows the SIGTERM.
        return 128 + signal.SIGTERM if self._exceeded and int(reply) in (0, 128 + signal.SIGHUP) else int(reply)

    def stop_for(self, excess: "Excess") -> None:
        """End the command because it uses more than its share of a GPU. Thread-safe."""
        first, self._exceeded = not self._exceeded, True
        if first:
            notice(f"ending the command: {excess.why}.")
        if first or excess.urgent:
            with contextlib.suppress(OSError):
                self._channel.send(KILL if excess.urgent else END, socket.MSG_DONTWAIT)

    def _forward_signal(self, number: int) -> None:
        self.interrupted |= number == signal.SIGINT
        if number not in KEYBOARD_SIGNALS or not _in_foreground():  # Otherwise the terminal sent it already.
            with contextlib.suppress(OSError):
                self._channel.send(b"%d" % number)


def _signals_to_forward() -> list[signal.Signals]:
    return [number for number in FORWARDED_SIGNALS if signal.getsignal(number) != signal.SIG_IGN]


def _in_foreground() -> bool:
    with contextlib.suppress(OSError), open("/dev/tty", "rb", 0) as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False


def _become_subreaper() -> None:
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))


def _run_keeper(channel: socket.socket, argv: Sequence[str], program: str, grace: float, timeout: float | None) -> None:
    """In the keeper process, receive the locks, run the command, forward signals, end leftovers and send the status."""
    _become_subreaper()
    signals_to_reset = [*_signals_to_forward(), signal.SIGPIPE, signal.SIGXFSZ]
    for number in signals_to_reset:
        signal.signal(number, signal.SIG_IGN)
    wakeup_read, wakeup_write = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(wakeup_write, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    env, parent = dict(os.environ), os.getppid()

    variables, locks, _, _ = socket.recv_fds(channel, 1 << 16, MAX_LOCKS)
    if not variables:
        return
    for lock in locks:
        os.set_inheritable(lock, False)
    try:
        pid = _spawn(program, argv, env | json.loads(variables), signals_to_reset)
    except OSError as error:
        channel.send(str(error.strerror).encode())
        return
    # Leave the session, to survive a SIGKILL sent to the whole shell job. A new process group is not enough: the
    # kernel would treat us as the job's shell, and send SIGHUP to its stopped processes when the command ends.
    os.setsid()

    deadline, timed_out = time.monotonic() + (timeout or math.inf), False
    ending: _Ending | None = None
    while True:
        exited = _reap()
        if ending is None and (status := exited.get(pid)) is not None:
            _end_descendants(grace, linger=LINGER_SECONDS)
            break
        if ending is None and timeout and time.monotonic() >= deadline:
            notice(f"ending the command: it has run for {text.duration(timeout)}, which is its --timeout.")
            ending, timed_out = _Ending(grace), True
        if ending is not None and ending.advance(exited):
            status = ending.exit_codes.get(pid, -signal.SIGKILL)
            break
        pause = 0.05 if ending else max(0, deadline - time.monotonic()) if timeout else None
        ready = select.select([channel.fileno(), wakeup_read], [], [], pause)[0]
        if wakeup_read in ready:
            os.read(wakeup_read, 4096)
        elif not ready:
            continue
        elif (request := channel.recv(16)) in (END, KILL):
            ending = ending or _Ending(grace)
            if request == KILL:
                ending.deadline = 0
        elif request:
            if ending is None or pid not in ending.exit_codes:
                os.kill(pid, int(request))
        else:
            _end_descendants(0)
            for lock in locks:
                os.ftruncate(lock, 0)
            return
    for lock in locks:
        os.close(lock)
    channel.send(b"%d" % (TIMED_OUT if timed_out else status if status >= 0 else 128 - status))
    if ending is not None and os.getppid() == parent:
        os.kill(parent, signal.SIGCONT)  # If Ctrl-Z has suspended it, it would keep the hold.
    while channel.recv(16):  # Exit only after the parent has gone: exiting takes milliseconds, and delays the handover.
        pass


class _Ending:
    """Ends a running command in steps, so that a trainer can save a checkpoint while its workers still run.

    SIGTERM goes to each topmost process that is not a shell, and to the next ones once those have exited. Shells are
    suspended meanwhile, and get it last. SIGKILL follows when the grace period ends.
    """

    def __init__(self, grace: float) -> None:
        self.deadline = time.monotonic() + grace
        self.exit_codes: dict[int, int] = {}
        _signal_descendants(signal.SIGCONT)
        self._awaited: list[psutil.Process] | None = _terminate_topmost()

    def advance(self, exited: dict[int, int]) -> bool:
        """Take the next step if it is due, and return whether every process has gone."""
        self.exit_codes |= exited
        if time.monotonic() >= self.deadline:
            _signal_descendants(signal.SIGKILL)
        elif self._awaited is not None and not any(map(_is_alive, self._awaited)):
            self._awaited = _terminate_topmost() or None
            if self._awaited is None:  # An interactive shell ignores SIGTERM.
                _signal_descendants(signal.SIGTERM, signal.SIGHUP, signal.SIGCONT)
        return not _has_children()


def _terminate_topmost() -> "list[psutil.Process]":
    """Send SIGTERM to the topmost processes that are not shells, and return them. Suspend the shells above them.

    The later commands of a pipeline are spared, or the job's next print would fail.
    """
    import psutil

    pids, shells, signalled = attached_descendants(), {os.getpid()}, []
    outputs = {process_link(pid, name) for pid in pids for name in ("fd/1", "fd/2")}
    pipes = {link for link in outputs if link.startswith(b"pipe:")}
    for pid in pids:
        with contextlib.suppress(psutil.Error):
            if (process := psutil.Process(pid)).ppid() not in shells or not _is_alive(process):
                continue
            # A script's name is its file's, so a shell is known by its program.
            if os.path.basename(process.exe()) in SHELLS:
                shells.add(pid)
                process.suspend()  # Or it would go on to its next line.
            elif process_link(pid, "fd/0") not in pipes:
                process.terminate()
                signalled.append(process)
    return signalled


def _is_alive(process: "psutil.Process") -> bool:
    """Whether a process has not exited. The child of a suspended shell stays a zombie."""
    import psutil

    with contextlib.suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _spawn(program: str, argv: Sequence[str], env: dict[str, str], signals_to_reset: list[signal.Signals]) -> int:
    try:
        return os.posix_spawn(program, list(argv), env, setsigdef=signals_to_reset)
    except OSError as error:
        if error.errno != errno.ENOEXEC:
            raise
    # As in a shell, a script needs no #! line.
    return os.posix_spawn("/bin/sh", ["sh", program, *argv[1:]], env, setsigdef=signals_to_reset)


def _reap() -> dict[int, int]:
    """Reap every child that has exited, and return their exit codes by pid."""
    exit_codes = {}
    with contextlib.suppress(ChildProcessError):
        while (child := os.waitpid(-1, os.WNOHANG))[0]:
            exit_codes[child[0]] = os.waitstatus_to_exitcode(child[1])
    return exit_codes


def _has_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return bool(attached_descendants())


def _children_exit_within(seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while True:
        _reap()
        if not _has_children():
            return True
        if time.monotonic() >= deadline:
            return False
        time.sleep(0.005)


def _end_descendants(grace: float, linger: float = 0) -> None:
    """Give our descendants `linger` seconds to exit, then `grace` seconds after SIGTERM, then kill them."""
    if _children_exit_within(linger):
        return
    if grace:
        names = _signal_descendants(signal.SIGTERM, signal.SIGCONT)
        notice(f"ending what the command left running, since the hold ends here: {text.join_first(names)}")
    while not _children_exit_within(grace):
        _signal_descendants(signal.SIGKILL)
        grace = 0.05


def _signal_descendants(*numbers: int) -> list[str]:
    """Send these signals to each of our descendants, and return their names."""
    import psutil

    names = []
    for pid in attached_descendants():
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(pid)
            names.append(process.name())
            for number in numbers:
                process.send_signal(number)
    return names
