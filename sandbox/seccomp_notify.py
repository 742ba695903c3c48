"""A seccomp listener (see seccomp_unotify(2)) that passes system calls to the handlers in landlock_fallback.py.

Checking a call's path or address and then letting the call continue would be a race, since another thread may change
the memory or the descriptor. So the listener emulates such a call: it makes the call itself, with its own copies of
the arguments. A call continues in the task only if its registers alone decide that it is allowed, or if Landlock
checks it afterwards.
"""

import contextlib
import errno
import fcntl
import os
import queue
import select
import struct
import threading
from collections.abc import Callable
from functools import partial

from .kernel import SYSCALL_NAMES, process_status, syscall
from .ptrace import ERESTARTSYS

NOTIF_RECV, NOTIF_SEND, NOTIF_ID_VALID = 0xC0502100, 0xC0182101, 0x40082102
NOTIF_SET_FLAGS, USER_NOTIF_FD_SYNC_WAKE_UP = 0x40082104, 1
USER_NOTIF_FLAG_CONTINUE = 1
NOTIF_ADDFD = 0x40182103
PIDFD_THREAD = os.O_EXCL
SIGNAL_POLL_MILLISECONDS = 50
NOTIFICATION = struct.Struct("QIIiIQ6Q")


class PendingSyscall:
    """A system call that waits for the listener. Trust what is read from it only after NOTIF_ID_VALID succeeds."""

    def __init__(self, tid: int, name: str, args: tuple[int, ...], listener: int = -1, id: int = 0) -> None:
        self._listener, self._id = listener, id
        self.tid = tid
        self.name = name
        self.args = args
        self.inputs: list[bytes] = []  # Everything read from the task, to recognise a restarted call.
        self._open_fds: list[int] = []
        self._memory: int | None = None
        self._pidfd: int | None = None

    def int32(self, arg: int) -> int:
        """Return the argument at this index as a signed 32-bit integer."""
        return (self.args[arg] + 2**31) % 2**32 - 2**31

    def close_later(self, fd: int) -> int:
        self._open_fds.append(fd)
        return fd

    def _memory_fd(self) -> int:
        if self._memory is None:
            self._memory = self.close_later(os.open(b"/proc/%d/mem" % self.tid, os.O_RDWR))
        return self._memory

    def read(self, address: int, count: int, *, until_nul: bool = False) -> bytes:
        """Read `count` bytes of the task's memory, or a NUL-terminated string within them. Raise EFAULT on failure."""
        memory = self._memory_fd()
        try:
            data = os.pread(memory, count, address) if count else b""
        except (OSError, OverflowError):
            data = b""
        if until_nul and b"\0" in data:
            data = data[: data.index(b"\0")]
        elif until_nul or len(data) < count:
            raise OSError(errno.EFAULT, "")
        self.inputs.append(data)
        return data

    def write(self, address: int, data: bytes) -> None:
        os.pwrite(self._memory_fd(), data, address)

    def copy_descriptor(self, fd: int) -> int:
        if self._pidfd is None:
            self._pidfd = self.close_later(_open_pidfd(self.tid))
        copy = self.close_later(syscall("pidfd_getfd", self._pidfd, fd, 0))
        self.inputs.append(b"%d" % os.fstat(copy).st_ino)
        return copy

    def install_descriptor(self, fd: int, flags: int) -> int:
        """Give the task a copy of our descriptor, and return its number there."""
        return int(fcntl.ioctl(self._listener, NOTIF_ADDFD, bytearray(struct.pack("QIIII", self._id, 0, fd, 0, flags))))

    def close(self) -> None:
        while self._open_fds:
            os.close(self._open_fds.pop())


def _open_pidfd(tid: int) -> int:
    """Before Linux 6.9, only a process has a pidfd. It is of no use once the main thread has ended."""
    for flags in (PIDFD_THREAD, 0):  # The second works for a main thread, and costs far less than reading its status.
        try:
            return syscall("pidfd_open", tid, flags)
        except OSError:
            continue
    return syscall("pidfd_open", int(process_status(tid)[b"Tgid"]), 0)


def copy_descriptor(pid: int, fd: int) -> int:
    process = syscall("pidfd_open", pid, 0)
    try:
        return syscall("pidfd_getfd", process, fd, 0)
    finally:
        os.close(process)


# A handler raises OSError to refuse the call, or returns None to let it continue. To emulate the call, it returns
# the function that makes it, and whether that function may block.
Emulation = tuple[Callable[[], int], bool]
SyscallHandler = Callable[[PendingSyscall], Emulation | None]


class WouldBlock(Exception):
    """Raised by an emulation that was expected not to block. `finish` makes the rest of the call, and may block."""

    def __init__(self, finish: Callable[[], int]) -> None:
        self.finish = finish


class _EmulatedCall:
    def __init__(self, id: int, call: PendingSyscall, may_block: bool) -> None:
        self.may_block = may_block
        self.id = id
        self.key = (call.name, call.args[0] & 0xFFFFFFFF, call.inputs)
        self.result: int | None = None


class SeccompListener:
    """A thread that receives seccomp notifications and answers each as its handler decides."""

    def __init__(self, fd: int, handlers: dict[str, SyscallHandler]) -> None:
        self._fd = fd
        self._handlers = handlers
        self._lock = threading.Lock()
        # After a signal, a task abandons its call and restarts it. The call must not be emulated twice.
        self._unanswered: dict[int, _EmulatedCall] = {}
        with contextlib.suppress(OSError):
            fcntl.ioctl(fd, NOTIF_SET_FLAGS, USER_NOTIF_FD_SYNC_WAKE_UP)
        # Calls that may block, and have no thread because the job has reached its limit. A spare thread takes them.
        self._backlog: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        threading.Thread(target=self._serve_backlog, daemon=True).start()
        threading.Thread(target=self._run, daemon=True).start()

    def _serve_backlog(self) -> None:
        while True:
            self._backlog.get()()

    def _start_in_thread(self, work: Callable[[], None]) -> None:
        try:
            threading.Thread(target=work, daemon=True).start()
        except RuntimeError:
            self._backlog.put(work)

    def is_blocked(self, tid: int) -> bool:
        """Return whether the task waits in an emulated call that would also block without the sandbox."""
        job = self._unanswered.get(tid)
        return job is not None and job.result is None and job.may_block

    def _interrupt_signalled_calls(self) -> None:
        """Interrupt each blocked call whose task got a signal. The kernel then restarts it or fails it, as usual."""
        with self._lock:
            for tid, job in list(self._unanswered.items()):
                try:
                    status = process_status(tid)
                except OSError:
                    del self._unanswered[tid]
                    continue
                pending = int(status[b"SigPnd"], 16) | int(status[b"ShdPnd"], 16)
                # Of a process's threads, only the one that must handle the signal changes to state D.
                if self.is_blocked(tid) and pending & ~int(status[b"SigBlk"], 16) and status[b"State"][:1] == b"D":
                    self._answer(job.id, -ERESTARTSYS)

    def _run(self) -> None:
        poller = select.poll()
        poller.register(self._fd, select.POLLIN)
        try:
            while True:
                ready = poller.poll(SIGNAL_POLL_MILLISECONDS if self._unanswered else None)
                if not ready:
                    self._interrupt_signalled_calls()
                    with contextlib.suppress(queue.Empty):  # The spare thread may be blocked too.
                        self._start_in_thread(self._backlog.get_nowait())
                elif ready[0][1] & select.POLLIN:
                    self._serve_until_one_blocks()
                else:
                    return
        finally:
            os.close(self._fd)  # If this thread fails, later calls get ENOSYS and do not hang.

    def _serve_until_one_blocks(self) -> None:
        """Answer calls without polling between them, for as long as no emulated call needs watching."""
        # ENOENT: the task was interrupted first, or all tasks have ended. EINTR: we were suspended.
        with contextlib.suppress(FileNotFoundError, InterruptedError):
            while True:
                notification = fcntl.ioctl(self._fd, NOTIF_RECV, bytes(NOTIFICATION.size))
                id, tid, _, number, _, _, *args = NOTIFICATION.unpack(notification)
                self._handle(id, PendingSyscall(tid, SYSCALL_NAMES[number], tuple(args), self._fd, id))
                if self._unanswered or not self._backlog.empty():
                    return

    def _handle(self, id: int, call: PendingSyscall) -> None:
        """Run a call's handler, then refuse the call, let it continue, or emulate it."""
        try:
            if (emulation := self._handlers[call.name](call)) is None:
                self._answer(id, 0, USER_NOTIF_FLAG_CONTINUE)
                call.close()
                return
            # Check that the task still waits. If it died, its tid may now belong to another process.
            fcntl.ioctl(self._fd, NOTIF_ID_VALID, struct.pack("Q", id))
        except (OSError, ValueError, OverflowError, struct.error) as error:
            self._answer(id, -(getattr(error, "errno", None) or errno.EINVAL))
            call.close()
            return
        job = _EmulatedCall(id, call, emulation[1])
        with self._lock:
            earlier = self._unanswered.get(call.tid)
            if earlier is not None and earlier.key == job.key:
                call.close()
                earlier.id = id
                self._deliver_result(call.tid, earlier)
                return
            self._unanswered[call.tid] = job
        if emulation[1]:
            self._start_in_thread(lambda: self._emulate(job, call, emulation[0]))
        else:
            self._emulate(job, call, emulation[0])

    def _emulate(self, job: _EmulatedCall, call: PendingSyscall, emulate: Callable[[], int]) -> None:
        try:
            result = emulate()
        except WouldBlock as rest:
            job.may_block = True
            self._start_in_thread(partial(self._emulate, job, call, rest.finish))
            return
        except OSError as error:
            result = -(error.errno or errno.EIO)
        call.close()
        with self._lock:
            job.result = result
            self._deliver_result(call.tid, job)

    def _deliver_result(self, tid: int, job: _EmulatedCall) -> None:
        if job.result is not None and self._answer(job.id, job.result) and self._unanswered.get(tid) is job:
            del self._unanswered[tid]

    def _answer(self, id: int, result: int, flags: int = 0) -> bool:
        """Send a call's result to the kernel. Return False if the task no longer waits for it."""
        try:
            fcntl.ioctl(self._fd, NOTIF_SEND, struct.pack("QqiI", id, max(result, 0), min(result, 0), flags))
        except OSError:
            return False
        return True
