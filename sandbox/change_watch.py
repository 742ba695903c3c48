"""Tell the host what an untraced command, such as a check, is about to change. The seccomp listener stops it for that.

    touch WAIT ACTION PATH...   with WAIT 1, the call waits until the host has kept what it may destroy
    read COMMAND PATH           the first open of a workspace file for reading, if the plan asks for those

The ACTION `blind` has no path: the command's memory could not be read. The host answers 1, or with the errno with
which the call must fail. Every other call goes on as it would without us.
"""

import errno
import os
import struct

from .granted_writes import GrantedWrites
from .landlock_fallback import read_path
from .paths import WorkspacePaths, lookup_entry, may_be_ref, tracee_path
from .seccomp import WATCHED_CALLS, WRITE_FLAGS
from .seccomp_notify import Emulation, PendingSyscall, SyscallHandler
from .syscall_events import (
    AT_EMPTY_PATH,
    AT_SYMLINK_FOLLOW,
    ENTRY_CALLS,
    FILE_CALLS,
    O_CREAT_EXCL,
    OPEN_CALLS,
    PathArgs,
)
from .wire import EventSender, LaunchPlan

# The call itself will fail with these, or its task has gone.
HARMLESS_ERRORS = (errno.EFAULT, errno.ENAMETOOLONG, errno.ENOENT, errno.ESRCH, errno.EOVERFLOW)


class Refused(OSError):
    """The host has answered that the call must fail."""


class ChangeWatch:
    def __init__(self, plan: LaunchPlan, events: EventSender) -> None:
        self._paths = WorkspacePaths(plan)
        self._events = events
        self._granted = GrantedWrites(plan, events)
        self._read: set[bytes] | None = set() if plan.watch == b"reads" else None

    def handlers(self, others: dict[str, SyscallHandler]) -> dict[str, SyscallHandler]:
        """Return the listener's handlers. Each reports its call, then leaves it to one of `others` or the kernel."""

        def handle(call: PendingSyscall) -> Emulation | None:
            try:
                if call.name in OPEN_CALLS and not _open_flags(call) & WRITE_FLAGS:
                    self._report_read(call)
                    return None
                self._report_change(call)
            except Refused:
                raise
            except OSError as error:
                if error.errno not in HARMLESS_ERRORS:
                    self._events.send(b"touch", b"0", b"blind")
            return others[call.name](call) if call.name in others else None

        return dict.fromkeys((*OPEN_CALLS, *WATCHED_CALLS), handle)

    def _report_read(self, call: PendingSyscall) -> None:
        if self._read is not None:
            path = self._paths.from_proc_path(_path(call, OPEN_CALLS[call.name]))
            if path and path not in self._read:
                self._read.add(path)
                self._events.send_later(b"read", b"", path)

    def _report_change(self, call: PendingSyscall) -> None:
        if call.name in OPEN_CALLS:
            flags, target = _open_flags(call), _path(call, OPEN_CALLS[call.name])
            self._granted.report_write(b"replace" if flags & os.O_TRUNC else b"open", target)
            if (path := self._paths.from_proc_path(target)) is None and flags & os.O_CREAT:
                path = self._paths.from_entry(lookup_entry(_link_target(call.tid, target)))
                self._granted.report_create(path)
                self._send(*((b"1", b"open") if may_be_ref(path) else (b"0", b"create")), path)
            elif path and flags & O_CREAT_EXCL != O_CREAT_EXCL:
                self._send(b"1", b"replace" if flags & os.O_TRUNC else b"open", path)
        elif call.name in FILE_CALLS:
            action, path_args = FILE_CALLS[call.name]
            self._granted.report_write(action, target := _path(call, path_args))
            self._send(b"1", action, self._paths.from_proc_path(target, folders=True) or b"")
        else:
            action, all_path_args = ENTRY_CALLS[call.name]
            targets = [_path(call, path_args) for path_args in all_path_args]
            entries = [lookup_entry(target) for target in targets]
            self._granted.report_entries(action, entries)
            paths = [self._paths.from_entry(entry) for entry in entries]
            if call.name == "linkat" and call.args[4] & (AT_SYMLINK_FOLLOW | AT_EMPTY_PATH):
                paths[0] = self._paths.from_proc_path(targets[0]) or b""
            if action not in (b"mkdir", b"create"):
                self._send(b"1", action, *paths)
            elif entries[0] and not entries[0][2]:
                self._send(b"0", action, *paths)

    def _send(self, wait: bytes, action: bytes, *paths: bytes) -> None:
        if any(paths):
            send = self._events.send_and_wait if wait == b"1" else self._events.send
            if (answer := send(b"touch", wait, action, *paths)) and answer != b"1":
                raise Refused(ord(answer), "")


def _open_flags(call: PendingSyscall) -> int:
    if call.name == "openat2":
        return int(struct.unpack("Q", call.read(call.args[2], 8))[0])
    return os.O_CREAT | os.O_TRUNC if call.name == "creat" else call.args[2 if call.name == "openat" else 1]


def _path(call: PendingSyscall, path_args: PathArgs) -> bytes:
    dirfd, path = path_args
    return read_path(call, path_args) if path else tracee_path(call.tid, call.args[(dirfd or 0) - 1], b"")


def _link_target(tid: int, proc_path: bytes) -> bytes:
    """Return the path at which an open creates its file. That is another one if this is a dangling symlink."""
    if not os.path.islink(proc_path):
        return proc_path
    target = os.readlink(proc_path)
    return tracee_path(tid, 0, target) if target.startswith(b"/") else os.path.dirname(proc_path) + b"/" + target
