"""Linux system calls that Python does not wrap, including those that drop root's privileges."""

import contextlib
import ctypes
import os
import stat
import struct

libc = ctypes.CDLL(None, use_errno=True)
_syscall = libc.syscall
_syscall.restype = ctypes.c_long
_syscall.argtypes = [ctypes.c_void_p] * 7  # Each takes a number, bytes or a buffer, and fills a whole register.

MACHINE = os.uname().machine
AUDIT_ARCH = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}
# The ranges of the system calls up to Linux 6.12, which the guards and the recorder were written for, and x86-64's
# `uprobe`, which only the kernel's own code calls. Before raising a bound, check what each new call can change:
# the next one, `setxattrat`, sets a file's mode through its ACL.
KNOWN_SYSCALLS = {"x86_64": ((0, 336), (424, 462)), "aarch64": ((0, 243), (260, 294), (424, 462))}

# name: (x86-64, aarch64); None where the machine has no such call.
SYSCALLS = {
    "add_key": (248, 217),
    "capget": (125, 90),
    "capset": (126, 91),
    "chdir": (80, 49),
    "chmod": (90, None),
    "clone": (56, 220),
    "clone3": (435, 435),
    "connect": (42, 203),
    "creat": (85, None),
    "fallocate": (285, 47),
    "fchdir": (81, 50),
    "fchmod": (91, 52),
    "fchmodat": (268, 53),
    "fchmodat2": (452, 452),
    "fcntl": (72, 25),
    "fsetxattr": (190, 7),
    "ftruncate": (77, 46),
    "io_uring_enter": (426, 426),
    "io_uring_register": (427, 427),
    "io_uring_setup": (425, 425),
    "ioctl": (16, 29),
    "keyctl": (250, 219),
    "kill": (62, 129),
    "landlock_add_rule": (445, 445),
    "landlock_create_ruleset": (444, 444),
    "landlock_restrict_self": (446, 446),
    "link": (86, None),
    "linkat": (265, 37),
    "lsetxattr": (189, 6),
    "mkdir": (83, None),
    "mkdirat": (258, 34),
    "mknod": (133, None),
    "mknodat": (259, 33),
    "mmap": (9, 222),
    "mount": (165, 40),
    "open": (2, None),
    "openat": (257, 56),
    "openat2": (437, 437),
    "pidfd_getfd": (438, 438),
    "pidfd_open": (434, 434),
    "pidfd_send_signal": (424, 424),
    "prctl": (157, 167),
    "prlimit64": (302, 261),
    "ptrace": (101, 117),
    "rename": (82, None),
    "renameat": (264, 38),
    "renameat2": (316, 276),
    "request_key": (249, 218),
    "rmdir": (84, None),
    "rt_sigqueueinfo": (129, 138),
    "rt_tgsigqueueinfo": (297, 240),
    "seccomp": (317, 277),
    "sendmmsg": (307, 269),
    "sendmsg": (46, 211),
    "sendto": (44, 206),
    "setpgid": (109, 154),
    "setxattr": (188, 5),
    "socket": (41, 198),
    "socketpair": (53, 199),
    "symlink": (88, None),
    "symlinkat": (266, 36),
    "tgkill": (234, 131),
    "tkill": (200, 130),
    "truncate": (76, 45),
    "unlink": (87, None),
    "unlinkat": (263, 35),
    "unshare": (272, 97),
}
NR = {name: number for name, numbers in SYSCALLS.items() if (number := numbers[MACHINE == "aarch64"]) is not None}
SYSCALL_NAMES = {number: name for name, number in NR.items()}

PR_SET_PDEATHSIG = 1
PR_SET_DUMPABLE = 4
PR_SET_NAME = 15
PR_CAPBSET_DROP = 24
PR_SET_CHILD_SUBREAPER = 36
PR_SET_NO_NEW_PRIVS = 38

CLONE_UNTRACED = 0x00800000
WALL = 0x40000000

CAP_CHOWN, CAP_DAC_OVERRIDE, CAP_FOWNER, CAP_FSETID = 0, 1, 3, 4
CAP_SETGID, CAP_SETUID, CAP_NET_BIND_SERVICE, CAP_SYS_PTRACE = 6, 7, 10, 19
# Enough for root to work in a folder that another user owns. None of them bypasses Landlock or seccomp.
KEPT_CAPABILITIES = (CAP_CHOWN, CAP_DAC_OVERRIDE, CAP_FOWNER, CAP_FSETID, CAP_SETGID, CAP_SETUID, CAP_NET_BIND_SERVICE)
CAPABILITY_VERSION_3 = 0x20080522

CLONE_NEWNS = 0x00020000
MS_RDONLY, MS_NOSUID, MS_NODEV, MS_NOEXEC = 1, 2, 4, 8
MS_REMOUNT, MS_BIND, MS_REC, MS_SLAVE = 32, 1 << 12, 1 << 14, 1 << 19


def syscall(name: str, *args: object) -> int:
    """Make a system call by name, and raise OSError if it fails. Unused arguments are zero, as prctl requires."""
    result: int = _syscall(NR[name], *args, *(0, 0, 0, 0, 0, 0)[len(args) :])
    if result < 0:
        code = ctypes.get_errno()
        raise OSError(code, f"{name}: {os.strerror(code)}")
    return result


def process_status(pid: int) -> dict[bytes, bytes]:
    with open(f"/proc/{pid}/status", "rb") as status:
        return {key: value.strip() for key, _, value in (line.partition(b":") for line in status)}


def _has_capabilities() -> bool:
    """Return whether this process has any capability but the one that a container gets for the seccomp listener."""
    return int(process_status(os.getpid())[b"CapPrm"], 16) & ~(1 << CAP_SYS_PTRACE) != 0


def drop_capabilities() -> None:
    """Drop all capabilities except KEPT_CAPABILITIES. With the others, root could get around Landlock."""
    header = ctypes.create_string_buffer(struct.pack("Ii", CAPABILITY_VERSION_3, 0))
    sets = (ctypes.c_uint32 * 6)()
    syscall("capget", header, sets)
    if not any(sets):
        return
    for capability in set(range(64)).difference(KEPT_CAPABILITIES):
        # Failing here is harmless: with no_new_privs, an exec cannot regain what capset takes away.
        with contextlib.suppress(OSError):
            syscall("prctl", PR_CAPBSET_DROP, capability)
    kept = sum(1 << capability for capability in KEPT_CAPABILITIES)
    syscall("capset", header, struct.pack("6I", sets[0] & kept, sets[1] & kept, 0, 0, 0, 0))


def make_proc_safe_to_write() -> bool:
    """Make the kernel's settings in /proc read-only if needed, and return whether /proc may be granted for writing.

    CUDA names its threads through /proc/PID/task/TID/comm, and no narrower rule covers future processes.
    Root can also change kernel settings in /proc, so those are first made read-only in a new mount namespace.
    """
    if os.geteuid() != 0:
        return True
    entries = [entry for entry in os.scandir(b"/proc") if not (entry.name.isdigit() or entry.is_symlink())]
    settings = [
        entry.path
        for entry in entries
        if (entry.is_dir() or entry.stat().st_mode & stat.S_IWUSR) and not os.statvfs(entry.path).f_flag & os.ST_RDONLY
    ]
    # Docker has already made the settings read-only, and has dropped the capabilities needed to do more.
    if all(os.statvfs(path).f_flag & os.ST_RDONLY for path in (b"/proc/sys", b"/proc/irq")) and not _has_capabilities():
        return True
    try:
        syscall("unshare", CLONE_NEWNS)
        syscall("mount", 0, b"/", 0, MS_REC | MS_SLAVE)
        for path in settings:
            # Not recursive, so this also hides binfmt_misc, which is mounted below /proc/sys.
            syscall("mount", path, path, 0, MS_BIND)
            syscall("mount", 0, path, 0, MS_REMOUNT | MS_BIND | MS_RDONLY | MS_NOSUID | MS_NODEV | MS_NOEXEC)
    except OSError:
        return False
    return True
