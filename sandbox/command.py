"""The tracer's child between fork and exec. It confines itself, waits for the host's approval, and runs the command."""

import errno
import os
import signal
import stat

from . import kernel, landlock, seccomp
from .kernel import AUDIT_ARCH, MACHINE, PR_SET_NO_NEW_PRIVS, PR_SET_PDEATHSIG, syscall
from .wire import LaunchPlan, send_descriptor

# A gap is a feature that an old Landlock lacks and the seccomp listener provides instead.
GAP_CLOSED_IN_ABI = {"moves": 2, "truncate": 3, "signals": 6, "sockets": 9}


def find_gaps(plan: LaunchPlan, abi: int) -> list[str]:
    """Return what the seccomp listener has to do. No Landlock checks IP addresses, or reports a refused socket."""
    gaps = [gap for gap, min_abi in GAP_CLOSED_IN_ABI.items() if abi < min_abi]
    if plan.contained or not abi:
        gaps = [gap for gap in gaps if gap not in ("moves", "truncate")]
    return gaps + plan.brokered + (["cloud"] if plan.address_rules.rules else ["connect"] if plan.trace else [])


def confine_and_exec(plan: LaunchPlan, reset_signals: list[signal.Signals], from_tracer: int, to_tracer: int) -> None:
    """Confine this process, wait for the tracer's signal to start, and execute the command. Never returns.

    Writes `abi ABI LISTENER_FD GAP...` to the tracer once confined, or `error ERRNO TEXT` on failure.
    """
    try:
        syscall("prctl", PR_SET_PDEATHSIG, signal.SIGKILL)
        keeper_pgid = os.getpgrp()
        os.setpgid(0, 0)
        if plan.terminal is not None and plan.foreground:
            os.tcsetpgrp(plan.terminal, os.getpid())
        os.write(plan.wakeup_fd, b"@")  # The kernel attaches our pid on the host to this message.
        _close_all_but(from_tracer, to_tracer)
        traced, can_copy_fds = (flag == ord("1") for flag in os.read(from_tracer, 2))
        abi, listener, gaps = _confine(plan, traced, can_copy_fds, keeper_pgid)
        report = " ".join(["abi", str(abi), str(listener), *gaps]).encode()
        if listener and not can_copy_fds:
            send_descriptor(to_tracer, report, listener)
        else:
            os.write(to_tracer, report)
        if os.read(from_tracer, 1) == b"G":
            for number in (*reset_signals, signal.SIGPIPE, signal.SIGXFSZ):
                signal.signal(number, signal.SIG_DFL)
            _exec(plan)
    except OSError as error:
        os.write(to_tracer, b"error %d %s" % (error.errno or 0, str(error.strerror).encode()))
    finally:
        os._exit(127)


def _close_all_but(*kept: int) -> None:
    for fd in map(int, os.listdir("/proc/self/fd")):
        if fd > 2 and fd not in kept:
            os.closerange(fd, fd + 1)


def _reopen_stdin() -> None:
    """If stdin is a regular file, reopen it through the sandbox's mounts, or else replace it with a copy.

    The host's descriptor belongs to a writable mount, so the command could change the file through it.
    """
    original = os.fstat(0)
    if not stat.S_ISREG(original.st_mode) or not original.st_nlink:
        return
    try:
        if not os.path.samestat(os.stat(path := os.readlink("/proc/self/fd/0")), original):
            raise FileNotFoundError
        fd = os.open(path, os.O_RDONLY)
    except OSError:
        fd = os.open("/tmp", os.O_RDWR | os.O_TMPFILE, 0o600)
        while os.sendfile(fd, 0, os.lseek(fd, 0, os.SEEK_CUR), 1 << 30):
            pass
    os.lseek(fd, os.lseek(0, 0, os.SEEK_CUR), os.SEEK_SET)
    os.dup2(fd, 0)
    os.close(fd)


def _confine(plan: LaunchPlan, traced: bool, can_copy_fds: bool, keeper_pgid: int) -> tuple[int, int, list[str]]:
    """Install the seccomp filter, apply Landlock and drop capabilities. Return the ABI, the listener and its gaps."""
    if MACHINE not in AUDIT_ARCH:
        raise OSError(errno.ENOSYS, f"{MACHINE} is not supported, only x86-64 and aarch64")
    if kernel.make_proc_safe_to_write():
        plan.grants["device"].append(b"/proc")
    if plan.contained:
        _reopen_stdin()
    os.chdir(plan.workspace)
    os.umask(plan.umask)
    syscall("prctl", PR_SET_NO_NEW_PRIVS, 1)
    abi = min(landlock.available_abi(), plan.landlock_abi)
    if abi == 1 and plan.contained:
        abi = 0  # The mounts already confine files, and unlike ABI 1 they allow moves.
    watch = [plan.watch.decode()] if plan.watch and not traced else []
    listener, gaps = _install_filter(plan, traced, find_gaps(plan, abi) * can_copy_fds + watch, keeper_pgid)
    if abi:
        # The listener then makes the TCP connections. SocketFallback._connect says why.
        landlock.restrict(plan.grants, abi, refuse_tcp="cloud" in gaps and "sockets" not in gaps)
    kernel.drop_capabilities()
    return abi, listener, gaps


def _install_filter(plan: LaunchPlan, traced: bool, gaps: list[str], keeper_pgid: int) -> tuple[int, list[str]]:
    """Install the seccomp filter. Return the listener's descriptor, or 0, and the gaps that the listener closes."""
    # If a parent process already has a seccomp listener, the kernel refuses ours. Then try without one.
    for emulated in (gaps, []):
        try:
            return seccomp.install(traced=traced, reads=plan.reads, gaps=emulated, keeper_pgid=keeper_pgid), emulated
        except OSError:
            if traced and not emulated:
                raise
    return 0, []  # The tracer sees in /proc that there is no filter, and the host decides what to do.


def _exec(plan: LaunchPlan) -> None:
    # The tracer has already reported these variables from this process, so they override the plan's.
    env = plan.env | {name: value for name, value in os.environb.items() if name.startswith(b"SUPERVISOR_")}
    try:
        os.execvpe(plan.program, plan.argv, env)
    except OSError as error:
        if error.errno != errno.ENOEXEC:
            raise
        with open(plan.program, "rb") as program:
            if b"\0" in program.read(256):
                raise
    # As in a shell, a script needs no #! line.
    os.execve(b"/bin/sh", [b"sh", plan.program, *plan.argv[1:]], env)
