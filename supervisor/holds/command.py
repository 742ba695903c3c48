"""Running the command of `supervisor hold`: on the user's terminal, without a sandbox, and never beyond its hold.

A forked keeper process starts the command and shares the locks. Both it and we are subreapers, and each kills the
remaining processes if the other dies. The fork precedes the wait for the hold, to keep the handover fast.
"""

import contextlib
import ctypes
import errno
import json
import os
import select
import signal
import socket
import time
from collections.abc import Mapping, Sequence

from .. import text
from ..console import notice
from ..errors import UsageError
from .detached import attached_descendants

PR_SET_CHILD_SUBREAPER = 36
MAX_LOCKS = 250
LINGER_SECONDS = 0.25
FORWARDED_SIGNALS = (signal.SIGTERM, signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)
KEYBOARD_SIGNALS = (signal.SIGINT, signal.SIGQUIT)


class UnguardedCommand:
    """A command whose keeper process is already forked, and which starts when `run` is called."""

    def __init__(self, argv: Sequence[str], program: str, grace: float) -> None:
        self._name = argv[0]
        self.interrupted = False
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        _become_subreaper()
        self._channel, keeper_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
        if os.fork() == 0:
            try:
                self._channel.close()
                _run_keeper(keeper_end, argv, program, grace)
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
        return int(reply)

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


def _run_keeper(channel: socket.socket, argv: Sequence[str], program: str, grace: float) -> None:
    """In the keeper process, receive the locks, run the command, forward signals, end leftovers and send the status."""
    _become_subreaper()
    signals_to_reset = [*_signals_to_forward(), signal.SIGPIPE, signal.SIGXFSZ]
    for number in signals_to_reset:
        signal.signal(number, signal.SIG_IGN)
    wakeup_read, wakeup_write = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(wakeup_write, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    env = dict(os.environ)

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

    while (status := _reap().get(pid)) is None:
        ready = select.select([channel.fileno(), wakeup_read], [], [])[0]
        if wakeup_read in ready:
            os.read(wakeup_read, 4096)
        elif request := channel.recv(16):
            os.kill(pid, int(request))
        else:
            _end_descendants(0)
            for lock in locks:
                os.ftruncate(lock, 0)
            return
    _end_descendants(grace, linger=LINGER_SECONDS)
    channel.send(b"%d" % (status if status >= 0 else 128 - status))
    channel.recv(1)  # Exit only after the parent has gone: exiting takes milliseconds, which would delay the handover.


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


def _children_exit_within(seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while True:
        _reap()
        try:
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        except ChildProcessError:
            return True
        if not attached_descendants():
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
