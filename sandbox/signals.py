"""Signals, below Landlock ABI 6: only to processes of the sandbox."""

import errno
import os
import re

from .kernel import syscall
from .listener import Call, Handler, Work
from .processes import descendants, process_stat


def _is_inside(pid: int) -> bool:
    status = process_stat(pid)
    if status is None:
        raise OSError(errno.ESRCH, "")
    while status is not None and (parent := int(status[1])) != os.getpid():
        status = process_stat(parent)
    return status is not None


def _judge(target: int) -> None:
    """A group never mixes the sandbox's processes with others: the filter keeps them out of the keeper's."""
    if target < -1:
        inside = any((status := process_stat(pid)) and int(status[2]) == -target for pid in descendants())
        if not inside:
            os.kill(target, 0)  # Raises ESRCH for a group that has gone, as a shell expects.
    else:
        inside = target == 0 or (target > 0 and _is_inside(target))
    if not inside:
        raise OSError(errno.EPERM, "")


def _by_pidfd(call: Call) -> Work:
    fd = call.descriptor(call.int32(0))
    with open(f"/proc/self/fdinfo/{fd}", "rb") as info:
        pid = re.search(rb"^Pid:\s*(-?\d+)", info.read(), re.MULTILINE)
    if pid is None or not int(pid[1]) or not _is_inside(int(pid[1])):
        raise OSError(errno.EPERM, "")
    return lambda: syscall("pidfd_send_signal", fd, call.int32(1), 0, 0), False


HANDLERS: dict[str, Handler] = {
    **dict.fromkeys(
        ("kill", "tkill", "tgkill", "rt_sigqueueinfo", "rt_tgsigqueueinfo"), lambda call: _judge(call.int32(0))
    ),
    "fcntl": lambda call: _judge(call.int32(2)),  # F_SETOWN, which aims SIGIO.
    "pidfd_send_signal": _by_pidfd,
}
