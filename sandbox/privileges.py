"""What must be taken from root before Landlock means anything."""

import contextlib
import ctypes
import os
import stat
import struct

from .kernel import PR_CAPBSET_DROP, process_status, syscall

CAP_CHOWN, CAP_DAC_OVERRIDE, CAP_FOWNER, CAP_FSETID = 0, 1, 3, 4
CAP_SETGID, CAP_SETUID, CAP_NET_BIND_SERVICE = 6, 7, 10
# Enough for root to work in a folder that someone else owns. None of them lifts Landlock or seccomp.
KEPT = (CAP_CHOWN, CAP_DAC_OVERRIDE, CAP_FOWNER, CAP_FSETID, CAP_SETGID, CAP_SETUID, CAP_NET_BIND_SERVICE)
CAPABILITY_VERSION_3 = 0x20080522

CLONE_NEWNS = 0x00020000
MS_RDONLY, MS_NOSUID, MS_NODEV, MS_NOEXEC = 1, 2, 4, 8
MS_REMOUNT, MS_BIND, MS_REC, MS_SLAVE = 32, 1 << 12, 1 << 14, 1 << 19


def _capabilities() -> bool:
    return int(process_status(os.getpid())[b"CapPrm"], 16) != 0


def drop_capabilities() -> None:
    header = ctypes.create_string_buffer(struct.pack("Ii", CAPABILITY_VERSION_3, 0))
    sets = (ctypes.c_uint32 * 6)()
    syscall("capget", header, sets)
    if not any(sets):
        return
    for capability in set(range(64)).difference(KEPT):
        # Failing here is harmless: with no_new_privs, an exec cannot regain what capset takes away.
        with contextlib.suppress(OSError):
            syscall("prctl", PR_CAPBSET_DROP, capability)
    kept = sum(1 << capability for capability in KEPT)
    syscall("capset", header, struct.pack("6I", sets[0] & kept, sets[1] & kept, 0, 0, 0, 0))


def proc_is_safe_to_write() -> bool:
    """Whether /proc may be granted for writing, after making it so where that is possible.

    CUDA names its threads through /proc/PID/task/TID/comm, and no narrower rule covers processes to come.
    To root, /proc also offers the kernel's settings, so those are first made read-only in a mount namespace.
    """
    if os.geteuid() != 0:
        return True
    entries = [entry for entry in os.scandir(b"/proc") if not (entry.name.isdigit() or entry.is_symlink())]
    settings = [
        entry.path
        for entry in entries
        if (entry.is_dir() or entry.stat().st_mode & stat.S_IWUSR) and not os.statvfs(entry.path).f_flag & os.ST_RDONLY
    ]
    # Docker has done this already, and leaves us no power to do more.
    if all(os.statvfs(path).f_flag & os.ST_RDONLY for path in (b"/proc/sys", b"/proc/irq")) and not _capabilities():
        return True
    try:
        syscall("unshare", CLONE_NEWNS)
        syscall("mount", 0, b"/", 0, MS_REC | MS_SLAVE)
        for path in settings:
            # Not recursive: binfmt_misc, mounted below /proc/sys, is covered up with the rest.
            syscall("mount", path, path, 0, MS_BIND)
            syscall("mount", 0, path, 0, MS_REMOUNT | MS_BIND | MS_RDONLY | MS_NOSUID | MS_NODEV | MS_NOEXEC)
    except OSError:
        return False
    return True
