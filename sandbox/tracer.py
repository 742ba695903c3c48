"""The tracer, a sandbox's second process. It starts the command, reports its guards, and waits for all to end.

ready PID ABI SECCOMP WHY_UNTRACED WORLD GAP...   the command is confined, and waits for the host's answer
failed ERRNO TEXT                                 it could not be confined or executed
stopped SIGNAL                                    it was suspended
done STATUS OTHERS                                it ended (a negative status is a signal); 1 if others remain
empty                                             every other process has ended too
"""

import _socket
import contextlib
import os
import select
import signal
import sys
from collections.abc import Callable

from . import command, kernel, landlock, ptrace, syscall_events
from .kernel import WALL, process_status, syscall
from .processes import has_children, kill_descendants
from .trace_loop import TraceLoop
from .wire import EventSender, HostDisconnected, LaunchPlan

KEEPER_DIED = signal.SIGRTMIN


class WaitLoop:
    """Waits for a command that is not traced. It has the same interface as `TraceLoop`."""

    def __init__(self, main: int, events: EventSender) -> None:
        self._main = main
        self._events = events

    def wait_for_main(self) -> int:
        while True:
            pid, status = os.waitpid(-1, os.WUNTRACED | WALL)
            if pid == self._main:
                if not os.WIFSTOPPED(status):
                    return os.waitstatus_to_exitcode(status)
                self._events.send(b"stopped", b"%d" % os.WSTOPSIG(status))
                self._events.wake_host()

    def wait_for_all(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while True:
                os.waitpid(-1, WALL)

    def report_denied(self, tid: int, action: bytes, target: bytes) -> None:
        self._events.send(b"denied", b"", action, target)

    def report_connect(self, _tid: int, fd: int, address: bytes) -> None:
        syscall_events.report_emulated_connect(self._events, b"", fd, address)

    def record_call(self, _tid: int, _action: bytes, _real: list[bytes], call: Callable[[], int]) -> int:
        return call()


def main(plan: LaunchPlan, keeper: int, reset_signals: list[signal.Signals]) -> None:
    """Run the tracer process, then kill whatever is left and exit. Never returns."""
    try:
        syscall("prctl", kernel.PR_SET_NAME, b"tracer")
        syscall("prctl", kernel.PR_SET_CHILD_SUBREAPER, 1)
        signal.signal(KEEPER_DIED, _kill_all_and_exit)
        syscall("prctl", kernel.PR_SET_PDEATHSIG, KEEPER_DIED)
        if os.getppid() == keeper:
            _run(plan, reset_signals, EventSender(plan.events_fd, plan.wakeup_fd))
    except HostDisconnected:
        pass
    except BaseException as error:
        sys.excepthook(type(error), error, error.__traceback__)
    finally:
        _kill_all_and_exit()


def _kill_all_and_exit(*_: object) -> None:
    kill_descendants()
    os._exit(0)


def _run(plan: LaunchPlan, reset_signals: list[signal.Signals], events: EventSender) -> None:
    """Fork the command, trace it if possible, start it when the host agrees, and report how it ends."""
    child_in, to_child = os.pipe()
    from_child, child_end = _socket.socketpair()
    child_out = child_end.detach()
    pid = os.fork()
    if pid == 0:
        command.confine_and_exec(plan, reset_signals, child_in, child_out)
    for fd in (1, child_in, child_out):
        os.close(fd)
    syscall("prctl", kernel.PR_SET_DUMPABLE, 0)

    world = _read_world(pid)
    why_untraced = _try_seize(pid) if plan.trace else b"not asked for"
    has_gaps = bool(command.find_gaps(plan, min(landlock.available_abi(), plan.landlock_abi)))
    can_copy_fds = has_gaps and _can_copy_fds(pid)
    with contextlib.suppress(BrokenPipeError):  # A stop has killed it already.
        os.write(to_child, b"%d%d" % (not why_untraced, can_copy_fds))
    report, sent_listener = _wait_until_confined(pid, from_child)
    if report.startswith(b"abi "):
        _, abi, listener, *gaps = report.split()
        loop = WaitLoop(pid, events) if why_untraced else TraceLoop(pid, plan, events)
        if gaps:
            from .seccomp_notify import copy_descriptor

            _start_listener(sent_listener or copy_descriptor(pid, int(listener)), plan, gaps, loop, events)
        os.close(0)
        filtered = b"%d" % _has_own_seccomp_filter(pid)
        if events.send_and_wait(b"ready", b"%d" % pid, abi, filtered, why_untraced, world, *gaps) != b"1":
            return
        os.write(to_child, b"G")
        status = loop.wait_for_main()
        report = from_child.recv(4096)
    if report:
        events.send(b"failed", *report.split(b" ", 2)[1:])
        return
    events.send(b"done", b"%d" % status, b"%d" % has_children())
    events.wake_host()
    loop.wait_for_all()
    events.send(b"empty")


def _can_copy_fds(pid: int) -> bool:
    """Return whether a seccomp listener can emulate calls. It needs pidfd_getfd, which Docker's defaults forbid."""
    from .seccomp_notify import copy_descriptor

    try:
        os.close(copy_descriptor(pid, 2))
    except OSError:
        return False
    return True


def _start_listener(
    fd: int, plan: LaunchPlan, gaps: list[bytes], loop: WaitLoop | TraceLoop, events: EventSender
) -> None:
    from .landlock_fallback import SIGNAL_HANDLERS, FileFallback, SocketFallback
    from .seccomp_notify import SeccompListener

    sockets = SocketFallback(plan, b"sockets" in gaps, loop.report_denied, loop.report_connect)
    files = FileFallback(plan.grants["write"] + plan.grants["scratch"], loop.record_call, loop.report_denied)
    needed = {name: b"truncate" if name == "truncate" else b"moves" for name in files.handlers}
    handlers = sockets.handlers | SIGNAL_HANDLERS | {n: files.handlers[n] for n, gap in needed.items() if gap in gaps}
    if any(gap.encode() in gaps for gap in plan.brokered):
        from .broker import Broker

        broker = Broker(plan)
        handlers |= broker.handlers(files.handlers if b"moves" in gaps else {}, traced=isinstance(loop, TraceLoop))
        if isinstance(loop, TraceLoop):
            loop.broker = broker.mark, broker.unmark
    if plan.watch in gaps:
        from .change_watch import ChangeWatch

        handlers |= ChangeWatch(plan, events).handlers(dict(handlers))
    listener = SeccompListener(fd, handlers)
    if isinstance(loop, TraceLoop):
        loop.is_blocked = listener.is_blocked


def _try_seize(pid: int) -> bytes:
    """Start tracing a process. Return b"" on success, or the reason why it cannot be traced."""
    try:
        ptrace.seize(pid)
    except OSError as error:
        return f"ptrace is forbidden here ({error.strerror})".encode()
    return b""


def _wait_until_confined(pid: int, from_child: _socket.socket) -> tuple[bytes, int]:
    """Return the child's first report, and any descriptor with it. Meanwhile, resume it whenever it stops."""
    poller = select.poll()
    poller.register(from_child, select.POLLIN)
    while not poller.poll(20):
        _, status = os.waitpid(pid, os.WNOHANG | WALL)
        if os.WIFSTOPPED(status):
            ptrace.request(ptrace.CONT, pid, 0, 0)
    report, attached, _, _ = from_child.recvmsg(4096, _socket.CMSG_SPACE(4))
    fd = int.from_bytes(attached[0][2], "little") if attached else 0
    return report or b"error 0 it was killed while being confined", fd


def _has_own_seccomp_filter(pid: int) -> bool:
    """Return whether the child has a seccomp filter in addition to any that a container put on all processes."""
    child, tracer = process_status(pid), process_status(os.getpid())
    if b"Seccomp_filters" in child:
        return int(child[b"Seccomp_filters"]) > int(tracer[b"Seccomp_filters"])
    return child.get(b"Seccomp") == b"2"


def _read_world(pid: int) -> bytes:
    """Return SUPERVISOR_WORLD from a process's environment, b"undeclared" if unset, or b"" if unreadable."""
    try:
        with open(f"/proc/{pid}/environ", "rb") as environ:
            entries = environ.read().split(b"\0")
    except OSError:
        return b""
    prefix = b"SUPERVISOR_WORLD="
    return next((entry[len(prefix) :] for entry in entries if entry.startswith(prefix)), b"undeclared")
