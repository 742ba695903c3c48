"""Build and install the seccomp filter, which refuses some system calls and passes others to the tracer."""

import contextlib
import ctypes
import errno
import os
import struct

from .kernel import AUDIT_ARCH, CLONE_NEWNS, CLONE_UNTRACED, KNOWN_SYSCALLS, MACHINE, NR, PR_SET_DUMPABLE, syscall
from .wire import AF_INET, AF_INET6

RET_KILL_PROCESS = 0x80000000
RET_ERRNO = 0x00050000
RET_USER_NOTIF = 0x7FC00000
RET_TRACE = 0x7FF00000
RET_ALLOW = 0x7FFF0000
SET_MODE_FILTER = 1
FILTER_FLAG_SPEC_ALLOW = 1 << 2
FILTER_FLAG_NEW_LISTENER = 1 << 3
FILTER_FLAG_WAIT_KILLABLE_RECV = 1 << 5

BPF_LD, BPF_JEQ, BPF_JGT, BPF_JGE, BPF_JSET, BPF_RET = 0x20, 0x15, 0x25, 0x35, 0x45, 0x06
TIOCSTI, TIOCLINUX = 0x5412, 0x541C
FIOSETOWN, SIOCSPGRP, F_SETOWN, F_SETOWN_EX = 0x8901, 0x8902, 8, 15
AF_UNIX, AF_SMC, SOCK_DGRAM, IPPROTO_SMC, IPPROTO_MPTCP = 1, 43, 2, 256, 262
MSG_FASTOPEN = 0x20000000
CLONE_FILES, CLONE_THREAD = 0x400, 0x10000
PROT_WRITE, MAP_SHARED, MAP_ANONYMOUS = 0x2, 0x1, 0x20
WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC

# The calls of broker.py, and the value in their sixth argument with which the tracer passes one on.
RENAME_CALLS = ("rename", "renameat", "renameat2")
BROKERED_CALLS = {"temp-moves": RENAME_CALLS, "git-state": (*RENAME_CALLS, "open", "openat", "unlink", "unlinkat")}
BROKER_MARK = 0x5B70_6B65_7221_9D43

# The offset in seccomp_data, the BPF jump, its operand, and whether the comparison must be true.
Condition = tuple[int, int, int, bool]
Rule = tuple[str, list[Condition], int]
Instruction = tuple[int, int, int, int]


def _arg_equals(arg: int, value: int) -> Condition:
    return 16 + 8 * arg, BPF_JEQ, value, True


def _any_bit_set(arg: int, bits: int, *, high: bool = False) -> Condition:
    return 16 + 8 * arg + 4 * high, BPF_JSET, bits, True


def _no_bit_set(arg: int, bits: int) -> Condition:
    return 16 + 8 * arg, BPF_JSET, bits, False


BASE_RULES: list[Rule] = [
    # These inject input into a terminal.
    ("ioctl", [_arg_equals(1, TIOCSTI)], RET_ERRNO | errno.EPERM),
    ("ioctl", [_arg_equals(1, TIOCLINUX)], RET_ERRNO | errno.EPERM),
    # Lowering another process's limits would end the supervisor without a signal.
    ("prlimit64", [_any_bit_set(0, 0xFFFFFFFF), _any_bit_set(2, 0xFFFFFFFF)], RET_ERRNO | errno.EPERM),
    ("prlimit64", [_any_bit_set(0, 0xFFFFFFFF), _any_bit_set(2, 0xFFFFFFFF, high=True)], RET_ERRNO | errno.EPERM),
    # The kernel's keyrings hold credentials, and io_uring makes calls that no filter sees.
    *[(name, [], RET_ERRNO | errno.ENOSYS) for name in ("keyctl", "add_key", "request_key")],
    *[(f"io_uring_{name}", [], RET_ERRNO | errno.ENOSYS) for name in ("setup", "enter", "register")],
]

# The calls that change a path, apart from opens and those that need a descriptor from an open for writing.
WATCHED_CALLS = (
    *("creat", "openat2", "truncate", "unlink", "unlinkat", "rmdir", *RENAME_CALLS, "link", "linkat", "symlink"),
    *("symlinkat", "mkdir", "mkdirat", "mknod", "mknodat", "chmod", "fchmod", "fchmodat", "fchmodat2"),
    *("setxattr", "lsetxattr", "fsetxattr"),
)

TRACE_RULES: list[Rule] = [
    ("openat", [_any_bit_set(2, WRITE_FLAGS)], RET_TRACE),
    ("open", [_any_bit_set(1, WRITE_FLAGS)], RET_TRACE),
    ("mmap", [_any_bit_set(2, PROT_WRITE), _any_bit_set(3, MAP_SHARED), _no_bit_set(3, MAP_ANONYMOUS)], RET_TRACE),
    *[(name, [], RET_TRACE) for name in (*WATCHED_CALLS, "ftruncate", "fallocate", "chdir", "fchdir", "ptrace")],
    ("connect", [], RET_TRACE),
    # Landlock refuses mounts. These show that a command tries to start a sandbox of its own.
    ("mount", [], RET_TRACE),
    *[(name, [_any_bit_set(0, CLONE_NEWNS)], RET_TRACE) for name in ("clone", "unshare")],
    # Ways to escape the tracer. The tracer refuses CLONE_UNTRACED itself, so it can report why LeakSanitizer fails.
    # A filter cannot read clone3's flags, which are in memory. On ENOSYS, libc falls back to clone.
    ("clone3", [], RET_ERRNO | errno.ENOSYS),
    ("seccomp", [_arg_equals(0, SET_MODE_FILTER), _any_bit_set(1, FILTER_FLAG_NEW_LISTENER)], RET_ERRNO | errno.EPERM),
]

# Used only when reads are recorded. O_DIRECTORY and O_PATH give no access to a file's content.
READ_RULES: list[Rule] = [
    (name, [_no_bit_set(arg, os.O_DIRECTORY | os.O_PATH)], RET_TRACE) for name, arg in (("open", 1), ("openat", 2))
]

# PR_SET_DUMPABLE succeeds but does nothing, since we cannot read the paths and arguments of an undumpable process.
KEEP_DUMPABLE_RULE: Rule = ("prctl", [_arg_equals(0, PR_SET_DUMPABLE)], RET_ERRNO | 0)


def _fallback_rules(gap: str, keeper_pgid: int) -> list[Rule]:
    """Return the rules that replace one feature that this kernel's Landlock lacks. See landlock_fallback.py."""
    refuse = RET_ERRNO | errno.EPERM
    if gap == "connect":
        return [("connect", [], RET_USER_NOTIF)]
    if gap == "cloud":
        flags_argument = {"sendto": 3, "sendmsg": 2, "sendmmsg": 3}
        return [
            ("connect", [], RET_USER_NOTIF),
            # With TCP Fast Open, a send connects too.
            *[(name, [_any_bit_set(arg, MSG_FASTOPEN)], RET_USER_NOTIF) for name, arg in flags_argument.items()],
            # These fall back to TCP without Landlock's check. Programs that try them go on with plain TCP.
            ("socket", [_arg_equals(0, AF_SMC)], RET_ERRNO | errno.EAFNOSUPPORT),
            *[
                ("socket", [_arg_equals(0, family), _arg_equals(2, protocol)], RET_ERRNO | errno.EPROTONOSUPPORT)
                for family in (AF_INET, AF_INET6)
                for protocol in (IPPROTO_SMC, IPPROTO_MPTCP)
            ],
        ]
    if gap == "sockets":
        # SOCK_RAW, 3, is a datagram socket too; no other type has that bit.
        datagram = [_arg_equals(0, AF_UNIX), _any_bit_set(1, SOCK_DGRAM)]
        return [
            *[(name, [], RET_USER_NOTIF) for name in ("connect", "sendmsg", "sendmmsg")],
            *[("sendto", [_any_bit_set(4, 0xFFFFFFFF, high=high)], RET_USER_NOTIF) for high in (False, True)],
            *[(name, datagram, RET_USER_NOTIF) for name in ("socket", "socketpair")],
            # Two processes that share descriptors. A filter cannot read clone3's flags, so libc must use clone.
            ("clone", [_any_bit_set(0, CLONE_FILES), _no_bit_set(0, CLONE_THREAD)], RET_USER_NOTIF),
            ("clone3", [], RET_ERRNO | errno.ENOSYS),
        ]
    if gap == "signals":
        names = ("tkill", "tgkill", "rt_sigqueueinfo", "rt_tgsigqueueinfo", "pidfd_send_signal")
        return [
            *[(name, [], RET_USER_NOTIF) for name in names],
            ("kill", [_any_bit_set(1, 0xFFFFFFFF)], RET_USER_NOTIF),
            ("fcntl", [_arg_equals(1, F_SETOWN)], RET_USER_NOTIF),
            ("fcntl", [_arg_equals(1, F_SETOWN_EX)], refuse),
            *[("ioctl", [_arg_equals(1, request)], refuse) for request in (FIOSETOWN, SIOCSPGRP)],
            ("setpgid", [_arg_equals(1, keeper_pgid)], refuse),
        ]
    if gap == "truncate":
        # O_TRUNC works on a file that is opened only for reading (access mode 0), or for neither (3).
        return [
            ("truncate", [], RET_USER_NOTIF),
            ("openat2", [], RET_ERRNO | errno.ENOSYS),
            *[
                (name, [_any_bit_set(arg, os.O_TRUNC), *mode], RET_ERRNO | errno.EACCES)
                for name, arg in (("open", 1), ("openat", 2))
                for mode in ([_no_bit_set(arg, 3)], [_any_bit_set(arg, 1), _any_bit_set(arg, 2)])
            ],
        ]
    return [(name, [], RET_USER_NOTIF) for name in ("rename", "renameat", "renameat2", "link", "linkat")]


def _broker_rules(gap: str, traced: bool) -> list[Rule]:
    """Return the rules that send calls to broker.py. Git creates a file either exclusively, or without O_CLOEXEC."""
    if traced:
        marked = [_arg_equals(5, BROKER_MARK & 0xFFFFFFFF), (16 + 8 * 5 + 4, BPF_JEQ, BROKER_MARK >> 32, True)]
        return [(name, marked, RET_USER_NOTIF) for name in BROKERED_CALLS[gap]]
    rules: list[Rule] = []
    for name in BROKERED_CALLS[gap]:
        if arg := {"open": 1, "openat": 2}.get(name):
            kinds = (_any_bit_set(arg, os.O_EXCL), _no_bit_set(arg, os.O_CLOEXEC))
            rules += [(name, [_any_bit_set(arg, os.O_CREAT), kind], RET_USER_NOTIF) for kind in kinds]
        else:
            rules.append((name, [], RET_USER_NOTIF))
    return rules


def _watch_rules(reads: bool) -> list[Rule]:
    """Return the rules that send calls to change_watch.py."""
    opens = [(name, [_any_bit_set(arg, WRITE_FLAGS)]) for name, arg in (("open", 1), ("openat", 2))]
    opens += [(name, conditions) for name, conditions, _ in READ_RULES if reads]
    return [(name, conditions, RET_USER_NOTIF) for name, conditions in (*opens, *((n, []) for n in WATCHED_CALLS))]


def assemble(rules: list[Rule]) -> list[Instruction]:
    """Compile rules into a BPF program. The first matching rule decides.

    A known call that matches none is allowed. Any other fails with ENOSYS, as it does on an older kernel.
    """
    bodies: dict[int, list[Instruction]] = {}
    for name, conditions, action in rules:
        if name not in NR:
            continue
        body = bodies.setdefault(NR[name], [])
        for index, (offset, jump, operand, must_hold) in enumerate(conditions):
            to_next_rule = 2 * (len(conditions) - index) - 1
            jumps = (0, to_next_rule) if must_hold else (to_next_rule, 0)
            body += [(BPF_LD, 0, 0, offset), (jump, *jumps, operand)]
        body.append((BPF_RET, 0, 0, action))

    program = [
        (BPF_LD, 0, 0, 4),
        (BPF_JEQ, 1, 0, AUDIT_ARCH[MACHINE]),
        (BPF_RET, 0, 0, RET_KILL_PROCESS),
        (BPF_LD, 0, 0, 0),
    ]
    for number, body in bodies.items():
        program += [(BPF_JEQ, 0, len(body) + 1, number), *body, (BPF_RET, 0, 0, RET_ALLOW)]
    for first, last in KNOWN_SYSCALLS[MACHINE]:
        program += [(BPF_JGE, 0, 2, first), (BPF_JGT, 1, 0, last), (BPF_RET, 0, 0, RET_ALLOW)]
    return [*program, (BPF_RET, 0, 0, RET_ERRNO | errno.ENOSYS)]


def install(*, traced: bool, reads: bool, gaps: list[str], keeper_pgid: int) -> int:
    """Install the filter on this process. Return the listener's descriptor if there are `gaps`, and otherwise 0."""
    # The first match decides, so CLONE_UNTRACED comes before the listener's rule for clone.
    rules = BASE_RULES + [("clone", [_any_bit_set(0, CLONE_UNTRACED)], RET_TRACE)] * traced
    for gap in gaps:
        if gap in ("changes", "reads"):
            rules += _watch_rules(gap == "reads")
        else:
            rules += _broker_rules(gap, traced) if gap in BROKERED_CALLS else _fallback_rules(gap, keeper_pgid)
    if traced:
        rules += TRACE_RULES + (READ_RULES if reads else [])
    program = assemble([*rules, KEEP_DUMPABLE_RULE] if traced or gaps else rules)
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *instruction) for instruction in program))
    fprog = struct.pack("HP", len(program), ctypes.addressof(code))
    # Without SPEC_ALLOW, kernels before 5.16 slow a filtered process down with speculation barriers.
    flags = FILTER_FLAG_SPEC_ALLOW | (FILTER_FLAG_NEW_LISTENER if gaps else 0)
    if gaps:
        # With this flag (Linux 5.19), a signal cannot interrupt a call that the listener has received.
        with contextlib.suppress(OSError):
            return syscall("seccomp", SET_MODE_FILTER, flags | FILTER_FLAG_WAIT_KILLABLE_RECV, fprog)
    return syscall("seccomp", SET_MODE_FILTER, flags, fprog)
