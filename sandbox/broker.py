"""Make two kinds of system call for the command, which mounts and Landlock cannot allow without allowing much more.

temp-moves   A rename from a temp folder into a writable one. The kernel refuses any rename between two mounts, so it
             is made through descriptors of the same folders on the host. Where it fails there, it fails here.
git-state    Writing the index, HEAD and their lock files, at the top of a git folder that is otherwise read-only.
             A Landlock grant of that folder would include its hooks and settings.

A call that goes to the seccomp listener is not traced. So a traced call stops at the tracer first, which records it,
and passes it on to the listener by putting a mark in an unused argument.
"""

import contextlib
import errno
import os
import re
from collections.abc import Callable

from . import ptrace
from .kernel import SYSCALL_NAMES, syscall
from .landlock_fallback import read_path
from .paths import is_within
from .seccomp import BROKER_MARK, BROKERED_CALLS
from .seccomp_notify import Emulation, PendingSyscall, SyscallHandler
from .syscall_events import ENTRY_CALLS, OPEN_CALLS, PathArgs, read_path_argument
from .wire import LaunchPlan

RENAME_NOREPLACE = 1
FOLDER_FLAGS = os.O_PATH | os.O_DIRECTORY


class Broker:
    def __init__(self, plan: LaunchPlan) -> None:
        self._plan = plan
        self._calls = {name for gap in plan.brokered for name in BROKERED_CALLS[gap]}
        self._state_file = re.compile(plan.git_state_files)
        self._marked: dict[int, int] = {}  # By task, the argument that the mark has replaced.

    def mark(self, tid: int, entry: tuple[int, ...]) -> bool:
        """Pass the call at which a tracee is stopped on to the listener, if it is one of ours. Return whether it is."""
        if (name := SYSCALL_NAMES.get(entry[0], "")) not in self._calls or not self._may_be_ours(tid, name, entry):
            return False
        with contextlib.closing(PendingSyscall(tid, name, entry[1:])) as call:
            if self._prepare(call) is None:
                return False
        self._marked[tid] = ptrace.swap_last_argument(tid, BROKER_MARK)
        return True

    def _may_be_ours(self, tid: int, name: str, entry: tuple[int, ...]) -> bool:
        """Rule out most calls by the text of their paths, such as a rename within one folder."""
        try:
            entries = [_split(read_path_argument(tid, entry, args)) for args in _path_args(name)]
        except OSError:
            return False
        return self._names_git_state(entries) or entries[0][0] != entries[-1][0]

    def _names_git_state(self, entries: list[tuple[bytes, bytes]]) -> bool:
        return bool(self._plan.git_state) and all(self._state_file.fullmatch(name) for _, name in entries)

    def unmark(self, tid: int) -> None:
        """Restore the argument when a call returns, since the caller may still need that register."""
        if (original := self._marked.pop(tid, None)) is not None:
            ptrace.swap_last_argument(tid, original)

    def handlers(self, fallbacks: dict[str, SyscallHandler], *, traced: bool) -> dict[str, SyscallHandler]:
        """Return the listener's handlers. `fallbacks` take the calls that are not ours."""

        def handle(call: PendingSyscall) -> Emulation | None:
            is_untraced = traced and call.tid not in self._marked and call.name not in fallbacks
            if not is_untraced and (emulate := self._prepare(call)):
                return emulate, False
            if call.name in fallbacks:
                return fallbacks[call.name](call)
            if traced:
                raise OSError(errno.EACCES, "")  # The tracer has not seen this call, or its paths have changed since.
            return None

        return dict.fromkeys(self._calls, handle)

    def _prepare(self, call: PendingSyscall) -> Callable[[], int] | None:
        """Return a function that makes the call, or None if it is left to the kernel."""
        with contextlib.suppress(OSError):
            entries = [_split(read_path(call, args)) for args in _path_args(call.name)]
            if self._names_git_state(entries):
                return self._change_git_state(call, entries)
            if self._plan.host_folders and len(entries) == 2:
                return self._move_from_temp(call, *entries)
        return None

    def _change_git_state(self, call: PendingSyscall, entries: list[tuple[bytes, bytes]]) -> Callable[[], int] | None:
        folders = [call.close_later(os.open(folder, FOLDER_FLAGS)) for folder, _ in entries]
        if any(_path_of(folder) != self._plan.git_state for folder in folders):
            return None
        folder, name = folders[0], entries[0][1]
        if len(entries) == 2:
            return lambda: syscall("renameat2", folder, name, folder, entries[1][1], _rename_flags(call))
        if call.name not in OPEN_CALLS:
            return lambda: syscall("unlinkat", folder, name, 0)
        flags, mode = call.args[2:4] if call.name == "openat" else call.args[1:3]
        ours = flags & (os.O_ACCMODE | os.O_CREAT | os.O_EXCL | os.O_TRUNC | os.O_APPEND) | os.O_NOFOLLOW

        def open_file() -> int:
            fd = call.close_later(os.open(name, ours, mode & 0o666, dir_fd=folder))
            return call.install_descriptor(fd, flags & os.O_CLOEXEC)

        return open_file

    def _move_from_temp(
        self, call: PendingSyscall, source: tuple[bytes, bytes], target: tuple[bytes, bytes]
    ) -> Callable[[], int] | None:
        source_fd, source_top = self._open_inside(call, source[0])
        if source_top not in self._plan.temp_folders:
            return None
        target_fd, target_top = self._open_inside(call, target[0])
        if target_top in (source_top, b"") or _rename_flags(call) & ~RENAME_NOREPLACE:
            return None
        old, new = self._open_on_host(call, source_fd, source_top), self._open_on_host(call, target_fd, target_top)
        # The kernel still refuses to move or replace a mount point of the sandbox, such as a protected file.
        return lambda: syscall("renameat2", old, source[1], new, target[1], _rename_flags(call))

    def _open_inside(self, call: PendingSyscall, folder: bytes) -> tuple[int, bytes]:
        """Open a folder as the command sees it. Also return the host folder that holds it, or b"" if not writable."""
        fd = call.close_later(os.open(folder, FOLDER_FLAGS))
        path, is_read_only = _path_of(fd), os.fstatvfs(fd).f_flag & os.ST_RDONLY
        tops = [top for top in self._plan.host_folders if is_within(path, [top]) and not is_read_only]
        return fd, max(tops, key=len, default=b"")

    def _open_on_host(self, call: PendingSyscall, inside: int, top: bytes) -> int:
        """Open the same folder through the host's mount. Raise OSError if the host has another one at its path."""
        fd = self._plan.host_folders[top]
        for name in filter(None, _path_of(inside)[len(top) :].split(b"/")):
            fd = call.close_later(os.open(name, FOLDER_FLAGS | os.O_NOFOLLOW, dir_fd=fd))
        if not os.path.samestat(os.fstat(fd), os.fstat(inside)):
            raise OSError(errno.EXDEV, "")
        return fd


def _path_args(name: str) -> list[PathArgs]:
    return [OPEN_CALLS[name]] if name in OPEN_CALLS else ENTRY_CALLS[name][1]


def _split(proc_path: bytes) -> tuple[bytes, bytes]:
    """Return a path's folder and its last name, which keeps a trailing slash."""
    folder, _, name = proc_path.rstrip(b"/").rpartition(b"/")
    return folder, name + b"/" * proc_path.endswith(b"/")


def _path_of(fd: int) -> bytes:
    return os.readlink(b"/proc/self/fd/%d" % fd)


def _rename_flags(call: PendingSyscall) -> int:
    return call.int32(4) if call.name == "renameat2" else 0
