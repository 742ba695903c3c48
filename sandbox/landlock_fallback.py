"""Seccomp handlers that enforce what this kernel's Landlock cannot.

below ABI 2    moves and links between folders, which Landlock always refuses, work within the writable paths
below ABI 3    truncate(2), which Landlock ignores, works only within the writable paths
below ABI 6    signals go only to processes of the sandbox
below ABI 9    Unix sockets connect only to the sandbox's own, and to those on paths that it may write
every ABI      no connection goes to an IP address that the plan refuses
"""

import contextlib
import ctypes
import errno
import fcntl
import os
import re
import signal
import stat
import struct
import time
from collections.abc import Callable

from .kernel import syscall
from .paths import AT_FDCWD, is_within, resolve_existing, tracee_path
from .processes import descendants, process_stat
from .seccomp import MSG_FASTOPEN
from .seccomp_notify import Emulation, PendingSyscall, SyscallHandler, WouldBlock
from .syscall_events import AT_EMPTY_PATH, AT_SYMLINK_FOLLOW, ENTRY_CALLS, PathArgs
from .wire import AF_INET, AF_INET6, LaunchPlan

PATH_MAX = 4096
AF_UNIX, SOL_SOCKET, SCM_RIGHTS, SCM_CREDENTIALS = 1, 1, 1, 2
MSG_DONTWAIT, MSG_NOSIGNAL, MSG_ZEROCOPY = 0x40, 0x4000, 0x4000000
MSGHDR, IOVEC, CMSGHDR = struct.Struct("QI4xQQQQi4x"), struct.Struct("QQ"), struct.Struct("Qii")
MAX_ADDRESS_BYTES, MAX_IOVECS, MAX_CONTROL_BYTES = 128, 1024, 65536
MAX_SEND_BYTES = 16 << 20  # On a stream socket, the caller sends the rest in its next call.
MAX_INLINE_BYTES = 256 << 10  # A longer send gets a thread, so as not to delay the calls of other tasks.
PROTOCOL = "system.sockprotoname"  # An attribute of every socket.
# Makes a call for a task and reports it to the host. The arguments are: tid, action, real paths, the call.
RecordCall = Callable[[int, bytes, list[bytes], Callable[[], int]], int]
ReportDenied = Callable[[int, bytes, bytes], None]  # The arguments are: tid, action, target.
ReportConnect = Callable[[int, int, bytes], None]  # The arguments are: tid, socket, address.


class FileFallback:
    """Handlers that allow truncate, rename and link only within the writable paths."""

    def __init__(self, writable: list[bytes], record_call: RecordCall, report_denied: ReportDenied) -> None:
        self._writable = writable
        self._record_call = record_call
        self._report_denied = report_denied
        self.handlers: dict[str, SyscallHandler] = {
            "truncate": self._truncate,
            **dict.fromkeys(("rename", "renameat", "renameat2", "link", "linkat"), self._move),
        }

    def _open_writable(self, call: PendingSyscall, proc_path: bytes) -> bytes:
        """Open a path and return its /proc/self/fd path, which cannot be swapped. Raise EACCES unless writable."""
        pinned = b"/proc/self/fd/%d" % call.close_later(os.open(proc_path, os.O_PATH))
        if not is_within(real := os.readlink(pinned), self._writable):
            self._report_denied(call.tid, b"write", real)
            raise OSError(errno.EACCES, "")
        return pinned

    def _truncate(self, call: PendingSyscall) -> Emulation:
        file = self._open_writable(call, read_path(call, (None, 1)))
        emulate = lambda: syscall("truncate", file, call.args[1])  # noqa: E731
        return lambda: self._record_call(call.tid, b"truncate", [os.readlink(file)], emulate), False

    def _move(self, call: PendingSyscall) -> Emulation:
        action, all_path_args = ENTRY_CALLS[call.name]
        flags = call.int32(4) if call.name in ("renameat2", "linkat") else 0
        pinned: list[bytes] = []
        real = []
        for path_args in all_path_args:
            proc_path = read_path(call, path_args)
            if action == b"link" and not pinned and flags & (AT_SYMLINK_FOLLOW | AT_EMPTY_PATH):
                pinned.append(self._open_writable(call, proc_path))
                real.append(os.readlink(pinned[0]))
                flags = AT_SYMLINK_FOLLOW
                continue
            folder, _, name = proc_path.rstrip(b"/").rpartition(b"/")
            # Only rename keeps a trailing slash. With one, linkat would follow the name if it were a symlink.
            slash = b"/" if action == b"rename" and proc_path.endswith(b"/") else b""
            pinned.append((folder := self._open_writable(call, folder)) + b"/" + name + slash)
            real.append(os.readlink(folder) + b"/" + name)

        def emulate() -> int:
            return syscall("renameat2" if action == b"rename" else "linkat", -100, pinned[0], -100, pinned[1], flags)

        return lambda: self._record_call(call.tid, action, real, emulate), False


def read_path(call: PendingSyscall, path_args: PathArgs) -> bytes:
    """Read a path argument from the calling task, and return it as a path through that task's /proc entry."""
    dirfd, path = path_args
    text = call.read(call.args[(path or 0) - 1], PATH_MAX, until_nul=True)
    return tracee_path(call.tid, call.args[dirfd - 1] if dirfd else AT_FDCWD, text)


def _is_in_sandbox(pid: int) -> bool:
    status = process_stat(pid)
    if status is None:
        raise OSError(errno.ESRCH, "")
    while status is not None and (parent := int(status[1])) != os.getpid():
        status = process_stat(parent)
    return status is not None


def _check_signal_target(target: int) -> None:
    """Raise OSError unless the target (a pid, or a negated process group) is inside the sandbox.

    One member decides for a group, because the seccomp filter stops the command from joining the keeper's group.
    """
    if target < -1:
        inside = any((status := process_stat(pid)) and int(status[2]) == -target for pid in descendants())
        if not inside:
            os.kill(target, 0)  # Raises ESRCH for a group that has gone, as a shell expects.
    else:
        inside = target == 0 or (target > 0 and _is_in_sandbox(target))
    if not inside:
        raise OSError(errno.EPERM, "")


def _send_pidfd_signal(call: PendingSyscall) -> Emulation:
    fd = call.copy_descriptor(call.int32(0))
    with open(f"/proc/self/fdinfo/{fd}", "rb") as info:
        pid = re.search(rb"^Pid:\s*(-?\d+)", info.read(), re.MULTILINE)
    if pid is None or not int(pid[1]) or not _is_in_sandbox(int(pid[1])):
        raise OSError(errno.EPERM, "")
    return lambda: syscall("pidfd_send_signal", fd, call.int32(1), 0, 0), False


SIGNALS_BY_PID = ("kill", "tkill", "tgkill", "rt_sigqueueinfo", "rt_tgsigqueueinfo")
SIGNAL_HANDLERS: dict[str, SyscallHandler] = {
    **dict.fromkeys(SIGNALS_BY_PID, lambda call: _check_signal_target(call.int32(0))),
    "fcntl": lambda call: _check_signal_target(call.int32(2)),  # F_SETOWN chooses who receives SIGIO.
    "pidfd_send_signal": _send_pidfd_signal,
}


class AddressRefused(OSError):
    pass


class SocketFallback:
    """Handlers that keep connections and datagrams away from refused IP addresses and outside Unix sockets.

    Without `guards_unix`, Landlock guards the Unix sockets, and their refusals are only reported.
    """

    def __init__(
        self, plan: LaunchPlan, guards_unix: bool, report_denied: ReportDenied, report_connect: ReportConnect
    ) -> None:
        self._report_connect = report_connect
        self._guards_unix = guards_unix
        self._address_rules = plan.address_rules
        self._allowed = plan.grants["write"] + plan.grants["socket"]
        self._private = plan.grants["scratch"] if plan.contained or not guards_unix else []
        self._report_denied = report_denied
        # Only a Unix datagram socket uses a message's own address, so sends are not checked until one exists.
        self._has_datagram_socket = stat.S_ISSOCK(os.fstat(0).st_mode)
        self._unchecked_senders: set[int] = set()
        self._processes_share_descriptors = False
        self.handlers: dict[str, SyscallHandler] = {
            "connect": self._connect,
            "clone": self._on_shared_descriptors,
            **dict.fromkeys(("socket", "socketpair"), self._on_datagram_socket),
            **dict.fromkeys(("sendto", "sendmsg", "sendmmsg"), self._send),
        }

    def _connect(self, call: PendingSyscall) -> Emulation | None:
        """Check a connection, and make it unless the task can safely do so itself.

        A Unix socket's peer sees who connects, so where Landlock guards those, only TCP is emulated. Swapping the
        socket or the address after this check gains nothing: Landlock refuses every TCP connection of the task's own.
        """
        try:
            address = self._checked_address(call, call.args[1], call.int32(2))
            if (is_unix := int.from_bytes(address[:2], "little") == AF_UNIX) and not self._guards_unix:
                return None
            fd = call.copy_descriptor(call.int32(0))
        except OSError as error:
            if self._guards_unix or isinstance(error, AddressRefused):
                raise
            return None
        self._report_connect(call.tid, fd, address)
        if not self._guards_unix and not (self._address_rules.rules and _is_tcp(fd, address)):
            return None
        if (may_block := _may_block(fd, 0)) and is_unix:
            return lambda: _connect_without_waiting(fd, address), False
        return lambda: syscall("connect", fd, address, len(address)), may_block

    def _checked_address(self, call: PendingSyscall, pointer: int, length: int) -> bytes:
        """Copy a socket address from the task, pinned to the socket that was checked. Raise OSError if forbidden."""
        if not 0 <= length <= MAX_ADDRESS_BYTES:
            raise OSError(errno.EINVAL, "")
        address = call.read(pointer, length)
        if self._address_rules.refuses(address):
            self._report_denied(call.tid, b"address", address.hex().encode())
            raise AddressRefused(errno.EACCES, "")
        if len(address) <= 2 or int.from_bytes(address[:2], "little") != AF_UNIX:
            return address
        if address[2] == 0:
            if not _is_sandbox_socket(shown := b"@" + address[3:].replace(b"\0", b"@")):
                self._report_denied(call.tid, b"connect", shown)
                raise OSError(errno.EPERM, "")
            return address
        path = tracee_path(call.tid, AT_FDCWD, address[2:].partition(b"\0")[0])
        try:
            node = call.close_later(os.open(path, os.O_PATH))
        except FileNotFoundError:
            # The host may have a socket here, which the sandbox's mounts leave out.
            if not is_within(real := resolve_existing(path), self._allowed):
                self._report_denied(call.tid, b"connect", real)
            raise
        real = os.readlink(b"/proc/self/fd/%d" % node)
        # Host paths that are mounted into a private /tmp are read-only, and do not count as private.
        private = is_within(real, self._private) and not os.fstatvfs(node).f_flag & os.ST_RDONLY
        if not private and not is_within(real, self._allowed):
            self._report_denied(call.tid, b"connect", real)
            raise OSError(errno.EACCES, "")
        return address[:2] + b"/proc/self/fd/%d\0" % node

    def _on_datagram_socket(self, _: PendingSyscall) -> None:
        """Start checking sends, because the task is about to create a Unix datagram socket."""
        self._has_datagram_socket = True
        # Wait until each unchecked send has looked up its descriptor, which the new socket could otherwise replace.
        while self._unchecked_senders:
            tid = self._unchecked_senders.pop()
            first = process_stat(tid)
            while first and (now := process_stat(tid)) and now[0] == b"R" and now[11] == first[11]:
                time.sleep(0.001)

    def _on_shared_descriptors(self, _: PendingSyscall) -> None:
        self._processes_share_descriptors = True

    def _is_pinned_to_tcp(self, call: PendingSyscall) -> bool:
        """Whether the call's descriptor is a TCP socket, which no other task can swap for a datagram socket."""
        with contextlib.suppress(OSError):
            # In this order, since a thread could swap the socket and then exit. The folder has a link for each thread.
            if not self._processes_share_descriptors and os.stat(b"/proc/%d/task" % call.tid).st_nlink == 3:
                return os.getxattr(b"/proc/%d/fd/%d" % (call.tid, call.int32(0)), PROTOCOL).startswith(b"TCP")
        return False

    def _send(self, call: PendingSyscall) -> Emulation | None:
        flags = call.int32(2 if call.name == "sendmsg" else 3) & ~MSG_ZEROCOPY
        if not flags & MSG_FASTOPEN:
            if not self._has_datagram_socket:
                self._unchecked_senders.add(call.tid)
                return None
            if self._is_pinned_to_tcp(call):
                return None
        fd = call.copy_descriptor(call.int32(0))
        may_block = _may_block(fd, flags)
        if call.name == "sendto":
            name, control = self._checked_address(call, call.args[4], call.int32(5)), b""
            data = call.read(call.args[1], min(call.args[2], MAX_SEND_BYTES))
        elif call.name == "sendmmsg" and not call.int32(2):
            return lambda: 0, False
        else:
            name, data, control = self._read_message(call)
        if flags & MSG_FASTOPEN:
            self._report_connect(call.tid, fd, name)

        def result(sent: int) -> int:
            if call.name != "sendmmsg":
                return sent
            # Only the first message is sent. Callers of sendmmsg must be ready to send the rest again.
            call.write(call.args[1] + MSGHDR.size, struct.pack("I", sent))
            return 1

        def send(done: int = 0) -> int:
            try:
                return result(done + _sendmsg(fd, name, data[done:], b"" if done else control, flags, call.tid))
            except OSError:
                if not done:
                    raise
                return result(done)

        def send_without_waiting() -> int:
            """Most sends need not wait, and starting a thread for one takes far longer than the send."""
            try:
                sent = _sendmsg(fd, name, data, control, flags | MSG_DONTWAIT, call.tid)
            except BlockingIOError:
                raise WouldBlock(send) from None
            if sent < len(data):
                raise WouldBlock(lambda: send(sent))
            return result(sent)

        if may_block and len(data) <= MAX_INLINE_BYTES and not flags & MSG_FASTOPEN:
            return send_without_waiting, False
        return send, may_block

    def _read_message(self, call: PendingSyscall) -> tuple[bytes, bytes, bytes]:
        """Read a `msghdr` from the task, and return its checked address, its data and its control messages."""
        header = call.read(call.args[1], MSGHDR.size)
        name_ptr, name_length, iovecs_ptr, iovec_count, control_ptr, control_length, _ = MSGHDR.unpack(header)
        if iovec_count > MAX_IOVECS or control_length > MAX_CONTROL_BYTES:
            raise OSError(errno.EMSGSIZE, "")
        data = b""
        for pointer, length in IOVEC.iter_unpack(call.read(iovecs_ptr, iovec_count * IOVEC.size)):
            data += call.read(pointer, min(length, MAX_SEND_BYTES - len(data)))
        name = self._checked_address(call, name_ptr, name_length) if name_ptr else b""
        return name, data, _copy_control_messages(call, call.read(control_ptr, control_length))


def _connect_without_waiting(fd: int, address: bytes) -> int:
    """Connect a blocking Unix socket. That waits only if the peer's queue is full, so it seldom needs a thread."""
    os.set_blocking(fd, False)
    try:
        return syscall("connect", fd, address, len(address))
    except BlockingIOError:
        raise WouldBlock(lambda: syscall("connect", fd, address, len(address))) from None
    finally:
        os.set_blocking(fd, True)


def _is_tcp(fd: int, address: bytes) -> bool:
    is_ip = int.from_bytes(address[:2], "little") in (AF_INET, AF_INET6)
    return is_ip and stat.S_ISSOCK(os.fstat(fd).st_mode) and b"TCP" in os.getxattr(fd, PROTOCOL)


def _may_block(fd: int, flags: int) -> bool:
    return not (flags & MSG_DONTWAIT or fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_NONBLOCK)


def _copy_control_messages(call: PendingSyscall, control: bytes) -> bytes:
    """Rebuild control messages with our copies of the passed descriptors, so that none of the tracer's is sent."""
    copy = b""
    while len(control) >= CMSGHDR.size:
        length, level, kind = CMSGHDR.unpack_from(control)
        if not CMSGHDR.size <= length <= len(control):
            raise OSError(errno.EINVAL, "")
        body, control = control[CMSGHDR.size : length], control[length + -length % 8 :]
        if (level, kind) == (SOL_SOCKET, SCM_RIGHTS):
            body = b"".join(struct.pack("i", call.copy_descriptor(fd)) for (fd,) in struct.iter_unpack("i", body))
        if (level, kind) != (SOL_SOCKET, SCM_CREDENTIALS):
            copy += CMSGHDR.pack(length, level, kind) + body + bytes(-length % 8)
    return copy


def _address_of(data: bytes) -> int:
    """Return where these bytes are, without copying them, or 0 if there are none."""
    return ctypes.c_void_p.from_buffer(ctypes.c_char_p(data)).value or 0 if data else 0


def _sendmsg(fd: int, name: bytes, data: bytes, control: bytes, flags: int, tid: int) -> int:
    iovec = IOVEC.pack(_address_of(data), len(data))
    name_ptr, iovec_ptr, control_ptr = map(_address_of, (name, iovec, control))
    header = MSGHDR.pack(name_ptr, len(name), iovec_ptr, 1, control_ptr, len(control), 0)
    try:
        return syscall("sendmsg", fd, header, flags | MSG_NOSIGNAL)
    except BrokenPipeError:
        if not flags & MSG_NOSIGNAL:
            os.kill(tid, signal.SIGPIPE)
        raise


def _is_sandbox_socket(name: bytes) -> bool:
    """Return whether every abstract socket with this name is open in a process of the sandbox."""
    with open("/proc/net/unix", "rb") as table:
        inodes = re.findall(rb" (\d+) " + re.escape(name) + rb"\n", table.read())
    if not inodes:
        raise OSError(errno.ECONNREFUSED, "")
    foreign = {b"socket:[%s]" % inode for inode in inodes if inode != b"0"}
    for pid in descendants() if foreign else ():
        with contextlib.suppress(OSError):
            for fd in os.listdir(b"/proc/%d/fd" % pid):
                with contextlib.suppress(OSError):
                    foreign.discard(os.readlink(b"/proc/%d/fd/%s" % (pid, fd)))
    return not foreign
