"""The ptrace loop. It follows every process of the command, and reports each exec and exit to the host.

    exec WAIT TIME WRITERS COMMAND PARENT PID CWD EXE STDOUT STDERR ARG...
    exit WAIT TIME WRITERS STATUS COMMAND...
    crowded PROCESSES URGENT    sent once when `limits.processes` is exceeded, and once when killing begins

WAIT is 1 when the workspace may have changed, or there is new output. The host then reads both while the process is
stopped, and answers whether anything is still being written. output_watch.py describes WRITERS.
"""

import contextlib
import os
import signal
import time
from collections.abc import Callable

from . import ptrace, syscall_events
from .broadcast import BroadcastFilter
from .granted_writes import GrantedWrites
from .kernel import NR, WALL, process_status
from .output_watch import OutputWatch
from .paths import WorkspacePaths
from .syscall_events import SEND_AFTER, UPDATE_CWD, ReadReporter, SyscallReporter
from .wire import EventSender, LaunchPlan

# With WNOWAIT, an exit can be recorded before the parent sees it. A stop needs no second wait, because resuming
# the tracee clears it.
PEEK = os.WEXITED | os.WNOWAIT | WALL
STOP_SIGNALS = (signal.SIGSTOP, signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU)
FORK_EVENTS = (ptrace.EVENT_FORK, ptrace.EVENT_VFORK, ptrace.EVENT_CLONE)
MIN_STOPS_BETWEEN_SWEEPS = 64
# How long to spin for the next stop: after a system call, and after a fork, an exec or an exit.
SPIN_SECONDS = (0.0001, 0.001)
# A signal can interrupt a call while it waits for the seccomp listener. Programs do not expect EINTR from these
# calls, and assume that an interrupted `connect` is still in progress, so the tracer restarts them.
_RESTARTED = "connect socket socketpair kill tkill tgkill rt_sigqueueinfo rt_tgsigqueueinfo pidfd_send_signal truncate"
RESTARTED_CALLS = {NR[name] for name in f"{_RESTARTED} rename renameat renameat2 link linkat".split() if name in NR}


class TracedProcess:
    __slots__ = ("command", "commands", "cwd", "pid", "threaded")

    def __init__(self, pid: int, command: bytes, cwd: bytes) -> None:
        self.pid = pid
        self.command = command  # The id of its command. A forked child has its parent's until it execs.
        self.commands: list[bytes] = []
        self.cwd = cwd  # Kept for execute-only programs, whose /proc entries we may not read.
        self.threaded = False


class ProcessLimiter:
    """Enforces `limits.processes` at each fork. The host's periodic samples would be too late for a fork bomb."""

    def __init__(self, plan: LaunchPlan, events: EventSender) -> None:
        self.limit = plan.max_processes
        self._ceiling = plan.processes_ceiling
        self._events = events
        self._reported_urgent: bool | None = None

    def enforce(self, processes: int, *tasks: int) -> None:
        """Report a count above the limit, and kill `tasks` (the parent and child of a fork) if it grows further."""
        urgent = bool(self._reported_urgent) or processes > self._ceiling
        if processes > self.limit and self._reported_urgent is not urgent:
            self._reported_urgent = urgent
            self._events.send(b"crowded", b"%d" % processes, b"%d" % urgent)
            self._events.wake_host()
        for task in tasks if urgent else ():
            with contextlib.suppress(OSError):
                os.kill(task, signal.SIGKILL)


class TraceLoop:
    """Waits for the stops of all traced tasks, reports them, and resumes the tasks."""

    def __init__(self, main: int, plan: LaunchPlan, events: EventSender) -> None:
        self._main = main
        self._events = events
        self._paths = WorkspacePaths(plan)
        reads = ReadReporter(self._paths, events) if plan.reads else None
        self._calls = SyscallReporter(self._paths, events, reads, GrantedWrites(plan, events))
        self._tasks = {main: TracedProcess(main, b"", plan.workspace)}
        self._limiter = ProcessLimiter(plan, events)
        self._output = OutputWatch(main, plan.output_fds)
        self._broadcasts = BroadcastFilter()
        self._unannounced: set[int] = set()
        self._in_call: dict[int, int] = {}
        self.is_blocked: Callable[[int], bool] | None = None  # Set when there is a seccomp listener.
        # Set when there is a broker. The first returns whether it wants the call, and the second runs at its return.
        self.broker: tuple[Callable[[int, tuple[int, ...]], bool], Callable[[int], None]] | None = None
        self._command_count = 0
        self._in_burst = self._after_syscall = False
        self._main_status: int | None = None

    def wait_for_main(self) -> int:
        while self._main_status is None:
            self._handle_batch()
        self._main = 0
        status, self._main_status = self._main_status, None
        return status

    def wait_for_all(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while True:
                self._handle_batch()

    def _handle_batch(self) -> None:
        """Handle a batch of stops in the kernel's order, then poll each task once."""
        for _ in range(max(MIN_STOPS_BETWEEN_SWEEPS, 4 * len(self._tasks))):
            self._handle(self._wait_for_stop())
            if self._main_status is not None:
                return
        # waitid always returns the same tracees first, so busy ones would starve the rest.
        for tid in list(self._tasks):
            try:
                self._handle(os.waitid(os.P_PID, tid, PEEK | os.WNOHANG))
            except ChildProcessError:
                self._tasks.pop(tid, None)

    def _wait_for_stop(self) -> "os.waitid_result | None":
        """Wait for the next stop or exit. Spin during a burst, as waking an idle core takes longer than a stop does."""
        began, spin_seconds = time.monotonic(), SPIN_SECONDS[not self._after_syscall]
        while self._in_burst and time.monotonic() - began < spin_seconds:
            if wait_result := os.waitid(os.P_ALL, 0, PEEK | os.WNOHANG):
                return wait_result
            os.sched_yield()  # Let any process with real work use this core.
        wait_result = os.waitid(os.P_ALL, 0, PEEK)
        self._in_burst = time.monotonic() - began < 2 * spin_seconds
        return wait_result

    def _handle(self, wait_result: "os.waitid_result | None") -> None:
        if wait_result is None:
            return
        tid, _, _, status, code = wait_result
        self._after_syscall = status >> 8 == ptrace.EVENT_SECCOMP or status == ptrace.SYSCALL_STOP
        if tid in self._calls.creating:
            self._calls.finish_create(tid)
        if code != os.CLD_TRAPPED:
            self._on_exit(tid, status if code == os.CLD_EXITED else -status)
            return
        try:
            self._on_stop(tid, status)
        except (ProcessLookupError, FileNotFoundError):
            ptrace.request(ptrace.CONT, tid, 0, 0)  # It was killed while we inspected it. Its exit comes next.

    def _on_stop(self, tid: int, status: int) -> None:
        process = self._tasks.get(tid)
        if process is None:
            self._unannounced.add(tid)
            process = self._register_task(tid, None)
            self._check_process_limit(tid)
        event, resume, deliver = status >> 8, ptrace.CONT, 0
        if event == ptrace.EVENT_SECCOMP:
            call = ptrace.call_entry(tid)
            if on_return := self._calls.enter(tid, process.command, call):
                self._in_call[tid] = on_return
                resume = ptrace.SYSCALL
            if self.broker and self.broker[0](tid, call):
                resume = ptrace.SYSCALL
        elif status == ptrace.SYSCALL_STOP:
            result = ptrace.call_result(tid)
            if self.broker:
                self.broker[1](tid)
            on_return = self._in_call.pop(tid, 0)
            if on_return == UPDATE_CWD:
                process.cwd = _read_proc_link(tid, b"cwd")
            self._calls.leave(tid, process.command, on_return, result)
        elif event == 0:
            deliver = 0 if self._broadcasts.drops(process.pid, tid, status) else status
            if self.is_blocked is not None and not self.is_blocked(tid):
                ptrace.restart_if_interrupted(tid, RESTARTED_CALLS)
        elif event in FORK_EVENTS:
            self._on_fork(child := ptrace.event_message(tid), process, event)
            self._check_process_limit(tid, *{child} & self._tasks.keys())
        elif event == ptrace.EVENT_EXEC:
            self._on_exec(tid, process)
        elif status & 0xFF in STOP_SIGNALS:
            resume = ptrace.LISTEN
            if tid == self._main:
                self._events.send(b"stopped", b"%d" % (status & 0xFF))
                self._events.wake_host()
        ptrace.request(resume, tid, 0, deliver)

    def _on_fork(self, child: int, parent: TracedProcess, event: int) -> None:
        if child in self._unannounced:
            self._unannounced.remove(child)
        elif event == ptrace.EVENT_CLONE:
            self._register_task(child, parent)
        else:
            self._tasks[child] = TracedProcess(child, parent.command, parent.cwd)

    def _check_process_limit(self, *tids: int) -> None:
        if 0 < self._limiter.limit < len(self._tasks):
            self._limiter.enforce(sum(task == process.pid for task, process in self._tasks.items()), *tids)

    def _register_task(self, tid: int, parent: TracedProcess | None) -> TracedProcess:
        """Add a task that may be a thread, or that stopped before its parent's fork event arrived."""
        status = process_status(tid)
        process = self._tasks.get(int(status[b"Tgid"]))
        if process is not None:
            process.threaded = True
        else:
            parent = parent or self._tasks.get(int(status[b"PPid"])) or TracedProcess(0, b"", b"")
            process = TracedProcess(tid, parent.command, parent.cwd)
        self._tasks[tid] = process
        return process

    def _on_exec(self, pid: int, process: TracedProcess) -> None:
        if process.threaded:
            process.threaded = False
            # After an exec from a thread, ptrace requests fail until this stop is consumed without WNOWAIT.
            os.waitid(os.P_PID, pid, os.WSTOPPED | os.WNOHANG | WALL)
            self._abandon_call(pid, process)
            if (former := ptrace.event_message(pid)) != pid:
                self._tasks.pop(former, None)
        argv = _read_cmdline(pid)
        writers = self._output.find_writers(self._tasks.values())
        self._output.on_exec(pid)
        self._command_count += 1
        parent, process.command = process.command, b"%d" % self._command_count
        process.commands.append(process.command)
        outputs = [b"", b""]
        if self._calls.dirty:
            with contextlib.suppress(OSError):
                outputs = [self._paths.from_descriptor(pid, fd) for fd in (1, 2)]
        cwd_and_exe = (_read_proc_link(pid, b"cwd") or process.cwd, _read_proc_link(pid, b"exe"))
        self._send_boundary(b"exec", writers, process.command, parent, b"%d" % pid, *cwd_and_exe, *outputs, argv)

    def _on_exit(self, tid: int, status: int) -> None:
        process = self._tasks.pop(tid, None)
        if process is not None:
            self._abandon_call(tid, process)
            # The kernel reports the main thread's exit only after those of the other threads.
            if process.commands and tid == process.pid:
                writers = self._output.find_writers([process, *self._tasks.values()])
                self._send_boundary(b"exit", writers, b"%d" % status, *reversed(process.commands))
            self._output.on_exit(tid)
        os.waitid(os.P_PID, tid, os.WEXITED | WALL)
        if tid == self._main:
            self._main_status = status

    def _abandon_call(self, tid: int, process: TracedProcess) -> None:
        """Make the host look at the paths of a call in which a task died, since the call may have taken effect."""
        if on_return := self._in_call.pop(tid, 0):
            self._calls.leave(tid, process.command, on_return & SEND_AFTER, 0)

    def _send_boundary(self, kind: bytes, writers: bytes, *fields: bytes) -> None:
        """Send an `exec` or `exit` event, and wait for the host if the workspace or the output may have changed."""
        now = b"%d" % time.time_ns()
        with self._events.lock:
            if self._calls.dirty or writers:
                self._calls.dirty = self._events.send_and_wait(kind, b"1", now, writers, *fields) == b"1"
            else:
                self._events.send(kind, b"0", now, writers, *fields)

    def _command_id(self, tid: int) -> bytes:
        return process.command if (process := self._tasks.get(tid)) else b""

    def report_denied(self, tid: int, action: bytes, target: bytes) -> None:
        self._events.send(b"denied", self._command_id(tid), action, target)

    def report_connect(self, tid: int, fd: int, address: bytes) -> None:
        syscall_events.report_emulated_connect(self._events, self._command_id(tid), fd, address)

    def record_call(self, tid: int, action: bytes, real: list[bytes], call: Callable[[], int]) -> int:
        return self._calls.record_call(tid, self._command_id(tid), action, real, call)


def _read_proc_link(pid: int, name: bytes) -> bytes:
    try:
        return os.readlink(b"/proc/%d/%s" % (pid, name))
    except OSError:
        return b""


def _read_cmdline(pid: int) -> bytes:
    """Return a process's arguments joined by NUL, which is also how the fields of a message are joined."""
    with open(b"/proc/%d/cmdline" % pid, "rb", 0) as cmdline:
        return cmdline.read()[:-1]
