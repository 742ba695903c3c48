"""Wrappers for ptrace and for reading a tracee's memory. They run at every stop, so buffers are allocated once."""

import ctypes
import errno
import os
import struct

from .kernel import MACHINE, libc

CONT, SYSCALL = 7, 24
GETEVENTMSG, GETSIGINFO, GETREGSET, SETREGSET = 0x4201, 0x4202, 0x4204, 0x4205
SEIZE, LISTEN, GET_SYSCALL_INFO = 0x4206, 0x4208, 0x420E

EVENT_FORK, EVENT_VFORK, EVENT_CLONE, EVENT_EXEC, EVENT_SECCOMP = 1, 2, 3, 4, 7
O_TRACESYSGOOD, O_EXITKILL = 1, 1 << 20
OPTIONS = (
    O_TRACESYSGOOD
    | O_EXITKILL
    | sum(1 << event for event in (EVENT_FORK, EVENT_VFORK, EVENT_CLONE, EVENT_EXEC, EVENT_SECCOMP))
)
SYSCALL_STOP = 0x85  # SIGTRAP | 0x80
NT_PRSTATUS, NT_ARM_SYSTEM_CALL = 1, 0x404
R9, RAX, ORIG_RAX = 8, 10, 15
X8, PC = 8, 32
SVC, ADDRESS_TAG = struct.pack("<I", 0xD4000001), 1 << 56
ERESTARTSYS, ERESTARTNOINTR = 512, 513
PATH_MAX = PAGE = 4096
SHORT_PATH_BYTES = 256

request = libc.ptrace
request.argtypes = [ctypes.c_int, ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p]
request.restype = ctypes.c_long
_readv = libc.process_vm_readv
_readv.argtypes = [ctypes.c_int, *[ctypes.c_void_p] * 5]
_readv.restype = ctypes.c_long

_info = ctypes.create_string_buffer(88)
_INFO = ctypes.addressof(_info)
_unpack_entry = struct.Struct("7Q").unpack_from
_unpack_result = struct.Struct("q").unpack_from
_memory = ctypes.create_string_buffer(PATH_MAX + 1)
_local = (ctypes.c_uint64 * 2)(ctypes.addressof(_memory), PATH_MAX)
_remote = (ctypes.c_uint64 * 4)()
_LOCAL, _REMOTE = ctypes.addressof(_local), ctypes.addressof(_remote)


def _last_error() -> OSError:
    code = ctypes.get_errno()
    return OSError(code, os.strerror(code))


def _checked_request(operation: int, tid: int, address: int, data: object) -> None:
    if request(operation, tid, address, data) < 0:
        raise _last_error()


def seize(pid: int) -> None:
    """Start tracing a process and its future children, without stopping it."""
    _checked_request(SEIZE, pid, 0, OPTIONS)


def event_message(tid: int) -> int:
    """Return the task id that comes with a fork, clone or exec stop."""
    _checked_request(GETEVENTMSG, tid, 0, _INFO)
    return int(_unpack_result(_info)[0])


def signal_sender(tid: int) -> int:
    """Return the pid that sent the signal at which the tracee is stopped. It is 0 outside our pid namespace."""
    _checked_request(GETSIGINFO, tid, 0, ctypes.addressof(info := ctypes.create_string_buffer(128)))
    return int(struct.unpack_from("i", info, 16)[0])


def call_entry(tid: int) -> tuple[int, ...]:
    """Return the number and the six arguments of the system call at which the tracee is stopped."""
    _checked_request(GET_SYSCALL_INFO, tid, 88, _INFO)
    return _unpack_entry(_info, 24)


def call_result(tid: int) -> int:
    _checked_request(GET_SYSCALL_INFO, tid, 88, _INFO)
    return int(_unpack_result(_info, 24)[0])


def _read_into_buffer(tid: int, address: int) -> int:
    """Read up to PATH_MAX bytes of the tracee's memory into `_memory`, and return how many were read."""
    # Read in two parts, so that the first page is still returned if the second is unmapped.
    first = PAGE - address % PAGE
    _remote[:] = [address, first, address + first, PATH_MAX - first]
    count: int = _readv(tid, _LOCAL, 1, _REMOTE, 2, 0)
    if count >= 0:
        return count
    if ctypes.get_errno() not in (errno.EPERM, errno.ENOSYS):
        raise _last_error()
    # Docker's seccomp filter may refuse process_vm_readv but still allow the slower /proc/PID/mem.
    fd = os.open(b"/proc/%d/mem" % tid, os.O_RDONLY)
    try:
        return os.preadv(fd, [memoryview(_memory)[:PATH_MAX]], address)
    finally:
        os.close(fd)


def read_string(tid: int, address: int) -> bytes:
    # Try a short read first: most paths are short, and reading a second page doubles the cost.
    _remote[0], _remote[1] = address, min(SHORT_PATH_BYTES, PAGE - address % PAGE)
    if (count := _readv(tid, _LOCAL, 1, _REMOTE, 1, 0)) > 0:
        _memory[count] = b"\0"
        if len(path := _memory.value) < count:
            return path
    _memory[_read_into_buffer(tid, address)] = b"\0"
    return _memory.value


def read_up_to(tid: int, address: int, count: int) -> bytes:
    return ctypes.string_at(_memory, min(_read_into_buffer(tid, address), count))


def read_word(tid: int, address: int) -> int:
    _read_into_buffer(tid, address)
    return int(_unpack_result(_memory)[0])


def _registers(tid: int) -> tuple[ctypes.Array[ctypes.c_int64], ctypes.Array[ctypes.c_uint64]]:
    """Return the tracee's registers, and the iovec with which SETREGSET writes them back."""
    registers = (ctypes.c_int64 * 64)()
    iovec = (ctypes.c_uint64 * 2)(ctypes.addressof(registers), ctypes.sizeof(registers))
    _checked_request(GETREGSET, tid, NT_PRSTATUS, iovec)
    return registers, iovec


def refuse_call(tid: int, code: int) -> None:
    """Skip the system call at the current seccomp stop, and make it fail with this errno."""
    registers, iovec = _registers(tid)
    if MACHINE == "x86_64":
        registers[ORIG_RAX], registers[RAX] = -1, -code
    else:
        registers[0] = -code
        number = ctypes.c_int(-1)
        _checked_request(SETREGSET, tid, NT_ARM_SYSTEM_CALL, (ctypes.c_uint64 * 2)(ctypes.addressof(number), 4))
    _checked_request(SETREGSET, tid, NT_PRSTATUS, iovec)


def swap_last_argument(tid: int, value: int) -> int:
    """Set the register of a system call's sixth argument, and return its old value."""
    registers, iovec = _registers(tid)
    index = R9 if MACHINE == "x86_64" else 5
    old, registers[index] = registers[index], value
    _checked_request(SETREGSET, tid, NT_PRSTATUS, iovec)
    return int(old)


def restart_if_interrupted(tid: int, calls: set[int]) -> None:
    """If the signal being delivered interrupted one of `calls`, make that call restart instead of fail with EINTR."""
    registers, iovec = _registers(tid)
    if MACHINE == "x86_64":
        if registers[ORIG_RAX] in calls and registers[RAX] == -ERESTARTSYS:
            registers[RAX] = -ERESTARTNOINTR
            request(SETREGSET, tid, NT_PRSTATUS, iovec)
    elif registers[X8] in calls and _is_at_call(tid, registers[PC]):
        # The kernel has moved back to the call. It changes that to EINTR after this stop, unless the tracer has set
        # another address. A tag makes it another, and the processor drops the tag when it jumps there.
        registers[PC] |= ADDRESS_TAG
        request(SETREGSET, tid, NT_PRSTATUS, iovec)


def _is_at_call(tid: int, address: int) -> bool:
    try:
        return read_up_to(tid, address % ADDRESS_TAG, len(SVC)) == SVC
    except OSError:
        return False
