"""Turn traced system calls into events for the host. COMMAND is the id that trace_loop.py gave to an exec.

    before TID COMMAND ACTION PATH...   the tracee waits until the host has read what the action may destroy. The
                                        host answers 1, or with the errno with which the call must fail
    after TID OK                        that call has returned
    creating TID COMMAND PATH           a new file is about to be opened for writing; we do not stop at the return
    created TID                         that call has returned by now
    ignored COMMAND ACTION PATH...      it changes something that is not recorded, and that need not be kept first
    touch 0 mkdir PATH                  a folder is about to be made
    opened COMMAND PATH                 a file is open for writing
    mapped COMMAND PATH                 a file is mapped for writing, so it can change without new timestamps
    blind TID COMMAND                   like `before`, for a call whose paths we cannot read
    denied COMMAND ACTION PATH          the kernel refused the call, perhaps because of a guard. ACTION is `write`,
                                        `connect`, `address` (PATH is a `sockaddr` in hex) or `mount` (the program)
    debugger COMMAND                    it tried to use ptrace, which only the tracer may do
    folder PATH                         a question; the host answers 1 if it records nothing in or below this folder
    read COMMAND PATH                   a workspace file is opened for reading; sent once for each version of the file
    unread COMMAND                      it opens files whose paths we cannot read
    connect COMMAND INODE ADDRESS       a TCP connection, or a DNS lookup (INODE 0), with its `sockaddr` in hex

The tracee does not wait at `read`: any call that could destroy that version comes later on the same pipe, and waits.
Connections are only reported here. It is the network namespace or the seccomp listener that refuses them.
"""

import contextlib
import errno
import os
import signal
import stat
import time
from collections.abc import Callable

from . import ptrace
from .granted_writes import GrantedWrites
from .kernel import CLONE_UNTRACED, SYSCALL_NAMES
from .paths import AT_FDCWD, WorkspacePaths, lookup_entry, may_be_ref, open_path, resolve_existing, tracee_path
from .seccomp import WRITE_FLAGS
from .wire import AF_INET, AF_INET6, EventSender

ADDRESS_BYTES = 24  # Up to the end of an IPv6 address.
DNS_PORT = 53

# The positions, from 1, of a call's dirfd argument and path argument. None if it has no such argument.
PathArgs = tuple[int | None, int | None]
OPEN_CALLS: dict[str, PathArgs] = {"open": (None, 1), "creat": (None, 1), "openat": (1, 2), "openat2": (1, 2)}
FILE_CALLS: dict[str, tuple[bytes, PathArgs]] = {
    "truncate": (b"truncate", (None, 1)),
    "ftruncate": (b"truncate", (1, None)),
    "fallocate": (b"truncate", (1, None)),
    "chmod": (b"chmod", (None, 1)),
    "fchmod": (b"chmod", (1, None)),
    "fchmodat": (b"chmod", (1, 2)),
    "fchmodat2": (b"chmod", (1, 2)),
    # Setting a file's ACL sets its mode too.
    "setxattr": (b"chmod", (None, 1)),
    "lsetxattr": (b"chmod", (None, 1)),
    "fsetxattr": (b"chmod", (1, None)),
}
ENTRY_CALLS: dict[str, tuple[bytes, list[PathArgs]]] = {
    "unlink": (b"remove", [(None, 1)]),
    "unlinkat": (b"remove", [(1, 2)]),
    "rmdir": (b"remove", [(None, 1)]),
    "rename": (b"rename", [(None, 1), (None, 2)]),
    "renameat": (b"rename", [(1, 2), (3, 4)]),
    "renameat2": (b"rename", [(1, 2), (3, 4)]),
    "link": (b"link", [(None, 1), (None, 2)]),
    "linkat": (b"link", [(1, 2), (3, 4)]),
    "symlink": (b"create", [(None, 2)]),
    "symlinkat": (b"create", [(2, 3)]),
    "mkdir": (b"mkdir", [(None, 1)]),
    "mkdirat": (b"mkdir", [(1, 2)]),
    "mknod": (b"create", [(None, 1)]),
    "mknodat": (b"create", [(1, 2)]),
}

MAX_CACHED_FOLDERS = 50_000
MAX_CACHED_READS = 200_000
# A file that changes twice within one tick of the file system's clock keeps its ctime, so a recent one is not cached.
CTIME_MARGIN_NS = 2_000_000_000

AT_SYMLINK_FOLLOW, AT_EMPTY_PATH = 0x400, 0x1000
# Flags for what to do when a call returns.
SEND_AFTER, SEND_OPENED, UPDATE_CWD, SEND_DENIED, SEND_READ = 1, 2, 4, 8, 16
O_CREAT_EXCL = os.O_CREAT | os.O_EXCL
DENIED_RESULTS = (-errno.EACCES, -errno.EROFS, -errno.EBUSY)


def report_traced_connect(events: EventSender, command: bytes, tid: int, fd: int, pointer: int) -> None:
    """Report a `connect` at which a tracee is stopped. `pointer` is the address of its `sockaddr`."""
    with contextlib.suppress(OSError):
        socket = b"/proc/%d/fd/%d" % (tid, fd & 0xFFFFFFFF)
        _report_connect(events, command, socket, ptrace.read_up_to(tid, pointer, ADDRESS_BYTES))


def report_emulated_connect(events: EventSender, command: bytes, fd: int, address: bytes) -> None:
    """Report a `connect` that the seccomp listener makes, using its copies of the socket and the address."""
    with contextlib.suppress(OSError):
        _report_connect(events, command, b"/proc/self/fd/%d" % fd, address[:ADDRESS_BYTES])


def _report_connect(events: EventSender, command: bytes, socket: bytes, address: bytes) -> None:
    if int.from_bytes(address[:2], "little") not in (AF_INET, AF_INET6):
        return
    if b"TCP" in os.getxattr(socket, "system.sockprotoname"):
        events.send(b"connect", command, b"%d" % os.stat(socket).st_ino, address.hex().encode())
    elif int.from_bytes(address[2:4], "big") == DNS_PORT:
        events.send(b"connect", command, b"0", address.hex().encode())


def read_path_argument(tid: int, call: tuple[int, ...], path_args: PathArgs) -> bytes:
    """Read a path argument from the tracee, and return it as a path through the tracee's /proc entry."""
    dirfd, path = path_args
    text = ptrace.read_string(tid, call[path]) if path and call[path] else b""
    return tracee_path(tid, call[dirfd] if dirfd else AT_FDCWD, text)


class WritableFolderCache:
    """The real paths of writable folders, where a call needs no second stop. Dropping an entry only costs time."""

    def __init__(self, paths: WorkspacePaths, events: EventSender) -> None:
        self._paths = paths
        self._events = events
        # A file was created in each, so no guard will deny the next. The value is True if the folder is unrecorded.
        self.writable: dict[bytes, bool] = {}
        self.expendable: set[bytes] = set()  # Unrecorded folders that the run made, or that lie outside the workspace.

    def add(self, folder: bytes) -> None:
        """Cache a folder as writable, and ask the host whether it records anything there."""
        if folder not in self.writable:
            path = self._paths.relative(folder + b"/x")
            self._store(folder, not path or self._events.send_and_wait(b"folder", path[:-2]) == b"1")
            if not path:
                self.expendable.add(folder)

    def add_child(self, parent: bytes, name: bytes) -> None:
        """Cache a new folder as writable and unrecorded, if its parent is unrecorded."""
        if self.writable[parent]:
            self._store(folder := parent + b"/" + name, True)
            if not may_be_ref(self._paths.relative(folder + b"/x")):
                self.expendable.add(folder)

    def _store(self, folder: bytes, unrecorded: bool) -> None:
        if len(self.writable) >= MAX_CACHED_FOLDERS:
            self.writable.clear()
            self.expendable.clear()
        self.writable[folder] = unrecorded


class ReadReporter:
    """Sends a `read` event for each version of a workspace file that is opened for reading."""

    def __init__(self, paths: WorkspacePaths, events: EventSender) -> None:
        self._paths = paths
        self._events = events
        self._reported: dict[bytes, tuple[int, int]] = {}
        # A command has opened a file of our user with this mode in this folder, so no guard will refuse the next one.
        self._readable: set[tuple[bytes, bytes, int]] = set()
        self._user = os.geteuid()
        self._last_unreadable_command = b""

    def enter(self, command: bytes, proc_path: bytes, flags: int, *, is_predictable: bool) -> int:
        """Handle the start of an open. Return SEND_READ if only its result can tell. Raise OSError if unsure."""
        fd = open_path(proc_path, flags & os.O_NOFOLLOW)
        if fd is None:
            return 0
        try:
            path = self._paths.relative(os.readlink(b"/proc/self/fd/%d" % fd))
            if not path:
                return 0
            status = os.fstat(fd)
        finally:
            os.close(fd)
        if not stat.S_ISREG(status.st_mode) or self._reported.get(path) == (status.st_ino, status.st_ctime_ns):
            return 0
        kind = command, path.rpartition(b"/")[0], status.st_mode
        if not (is_predictable and status.st_uid == self._user and kind in self._readable):
            return SEND_READ
        self._report(command, path, status)
        return 0

    def report_open(self, tid: int, command: bytes, fd: int) -> None:
        try:
            path = self._paths.from_descriptor(tid, fd) if fd >= 0 else b""
            if not path:
                return
            status = os.stat(b"/proc/%d/fd/%d" % (tid, fd))
        except OSError:
            self.report_unreadable(command)
            return
        if len(self._readable) >= MAX_CACHED_FOLDERS:
            self._readable.clear()
        if status.st_uid == self._user:
            self._readable.add((command, path.rpartition(b"/")[0], status.st_mode))
        self._report(command, path, status)

    def _report(self, command: bytes, path: bytes, status: os.stat_result) -> None:
        if len(self._reported) >= MAX_CACHED_READS:
            self._reported.clear()
        if status.st_ctime_ns + CTIME_MARGIN_NS < time.time_ns():
            self._reported[path] = status.st_ino, status.st_ctime_ns
        self._events.send(b"read", command, path)

    def report_unreadable(self, command: bytes) -> None:
        if command != self._last_unreadable_command:
            self._last_unreadable_command = command
            self._events.send(b"unread", command)


class SyscallReporter:
    """Sends the events for a system call when it starts and when it returns."""

    def __init__(
        self, paths: WorkspacePaths, events: EventSender, reads: ReadReporter | None, granted: GrantedWrites
    ) -> None:
        self._granted = granted
        self._reads = reads
        self._paths = paths
        self._events = events
        self._targets: dict[int, list[bytes]] = {}
        self._folders = WritableFolderCache(paths, events)
        self._untested_dirs: dict[int, bytes] = {}  # By task. Each is cached as writable if the call succeeds.
        self._unreported: dict[
            int, tuple[bytes, bytes]
        ] = {}  # By task, the command and path of a creation in progress.
        self._changing: set[int] = set()
        self.creating: dict[int, bytes] = {}
        self.dirty = False  # Whether the workspace may differ from what the host has recorded.

    def enter(self, tid: int, command: bytes, call: tuple[int, ...]) -> int:
        """Handle the start of a system call. Return flags that say what to do when it returns, or 0 for nothing."""
        name = SYSCALL_NAMES.get(call[0], "")
        try:
            if name in OPEN_CALLS:
                return self._enter_open(tid, command, name, call)
            if name in ENTRY_CALLS:
                return self._enter_entry_change(tid, command, name, call)
            if name in FILE_CALLS:
                action, path_args = FILE_CALLS[name]
                target = read_path_argument(tid, call, path_args)
                self._granted.report_write(action, target)
                path = self._paths.from_proc_path(target, folders=action == b"chmod")
                # The guards have judged a descriptor when it was opened for writing.
                on_return = 0 if name in ("ftruncate", "fallocate") else self._save_targets(tid, target)
                return on_return | (self._send_before(tid, command, action, path) if path else 0)
            if name == "mmap" and (path := self._paths.from_proc_path(read_path_argument(tid, call, (5, None)))):
                self._send_change(b"mapped", command, path)
        except ProcessLookupError:
            return 0
        except OSError:
            self.dirty = True
            self._events.send_and_wait(b"blind", b"%d" % tid, command)
            return SEND_AFTER
        if name == "connect":
            report_traced_connect(self._events, command, tid, call[1], call[2])
        elif name == "ptrace" or (name == "clone" and call[1] & CLONE_UNTRACED):
            self._events.send(b"debugger", command)
            _refuse_or_kill(tid, errno.EPERM)
        elif name in ("mount", "unshare", "clone"):
            with contextlib.suppress(OSError):
                self._events.send(b"denied", command, b"mount", os.readlink(b"/proc/%d/exe" % tid))
        return UPDATE_CWD if name in ("chdir", "fchdir") else 0

    def leave(self, tid: int, command: bytes, on_return: int, result: int) -> None:
        """Handle the return of a system call, as the flags from `enter` ask."""
        targets = self._targets.pop(tid, [])
        self._unreported.pop(tid, None)
        if (folder := self._untested_dirs.pop(tid, None)) and result >= 0:
            self._folders.add(folder)
        if result in DENIED_RESULTS:
            with contextlib.suppress(OSError):
                for proc_path in targets:
                    self._events.send(b"denied", command, b"write", resolve_existing(proc_path))
        if on_return & SEND_AFTER:
            self._send_after(tid, result >= 0)
        if on_return & SEND_READ and self._reads:
            self._reads.report_open(tid, command, result)
        if on_return & SEND_OPENED and result >= 0:
            try:
                # Use the descriptor, because the path may lead elsewhere than it did when the call started.
                if path := self._paths.from_descriptor(tid, result):
                    self._send_change(b"opened", command, path)
            except OSError:
                self._events.send_and_wait(b"blind", b"%d" % tid, command)
                self._send_change(b"after", b"%d" % tid, b"1")

    def _enter_open(self, tid: int, command: bytes, name: str, call: tuple[int, ...]) -> int:
        if name == "openat":
            flags = call[3]
        elif name == "openat2":
            flags = ptrace.read_word(tid, call[3])
        else:
            flags = call[2] if name == "open" else os.O_CREAT | os.O_TRUNC
        reads = self._reads if not flags & (os.O_WRONLY | os.O_TRUNC | os.O_PATH) else None
        if not flags & WRITE_FLAGS:
            return self._enter_read(reads, tid, command, name, call, flags) if reads else 0
        proc_path = read_path_argument(tid, call, OPEN_CALLS[name])
        if proc_path == b"/proc/%d/root/dev/null" % tid:
            return 0
        if flags & os.O_CREAT and (entry := lookup_entry(proc_path)) and not entry[2]:
            return self._enter_create(tid, command, proc_path, entry[0], entry[1])
        action = b"replace" if flags & os.O_TRUNC else b"open"
        self._granted.report_write(action, proc_path)
        # With O_EXCL, an existing file is not changed.
        path = b"" if flags & O_CREAT_EXCL == O_CREAT_EXCL else self._paths.from_proc_path(proc_path)
        self._save_targets(tid, proc_path)
        if not path:
            return SEND_OPENED
        return SEND_OPENED | (SEND_READ if reads else 0) | self._send_before(tid, command, action, path)

    def _enter_read(
        self, reads: ReadReporter, tid: int, command: bytes, name: str, call: tuple[int, ...], flags: int
    ) -> int:
        # Another call in progress may replace the file, and openat2 has its own rules for resolving a path.
        is_predictable = not self._changing and name != "openat2"
        try:
            proc_path = read_path_argument(tid, call, OPEN_CALLS[name])
            return reads.enter(command, proc_path, flags, is_predictable=is_predictable)
        except OSError as error:
            if error.errno not in (errno.ESRCH, errno.EFAULT, errno.ENAMETOOLONG):
                reads.report_unreadable(command)
            return 0

    def _enter_create(self, tid: int, command: bytes, proc_path: bytes, folder: bytes, name: bytes) -> int:
        path = self._paths.relative(real := folder + b"/" + name)
        if path:
            self._granted.report_create(path)
        else:
            self._granted.report(b"create", [real])
        if path and (path in self.creating.values() or may_be_ref(path)):
            # If two tasks create the same file, the host must not guess which did. A new ref may hide a packed one.
            return self._save_targets(tid, proc_path) | SEND_OPENED | self._send_before(tid, command, b"open", path)
        # Stop again at the return if another call is in progress, as it may move this folder or take this name.
        may_race = path and (self._changing or folder in self._untested_dirs.values())
        if may_race or folder not in self._folders.writable:
            self._untested_dirs[tid] = folder
            if path:
                self._unreported[tid] = command, path
            return self._save_targets(tid, proc_path) | SEND_OPENED
        if path and self._folders.writable[folder]:
            self._events.send_later(b"ignored", command, b"create", path)
        elif path:
            self.creating[tid] = path
            self._send_change(b"creating", b"%d" % tid, command, path)
        return 0

    def finish_create(self, tid: int) -> None:
        """Report that a task's `creating` call has returned. Call this at the task's next stop."""
        del self.creating[tid]
        self._events.send_later(b"created", b"%d" % tid)

    def _enter_entry_change(self, tid: int, command: bytes, name: str, call: tuple[int, ...]) -> int:
        """Handle the start of a call that adds, removes or renames a folder entry."""
        action, all_path_args = ENTRY_CALLS[name]
        if action == b"mkdir":
            return self._enter_mkdir(tid, read_path_argument(tid, call, all_path_args[0]))
        proc_paths = [read_path_argument(tid, call, path_args) for path_args in all_path_args]
        found = [lookup_entry(path) for path in proc_paths]
        self._granted.report_entries(action, found)
        paths = [self._paths.from_entry(entry) for entry in found]
        if action != b"link" and all(entry and entry[0] in self._folders.expendable for entry in found):
            if found[0] and found[0][2] != (action == b"create") and any(paths):
                self._events.send_later(b"ignored", command, action, *paths)
            return 0
        self._save_targets(tid, *proc_paths)
        if name == "linkat" and call[5] & (AT_SYMLINK_FOLLOW | AT_EMPTY_PATH):
            paths[0] = self._paths.from_proc_path(proc_paths[0]) or b""
        if not any(paths):
            return SEND_DENIED
        if code := self._ask_before(tid, command, action, *paths):
            del self._targets[tid]
            _refuse_or_kill(tid, code)
            return 0
        return SEND_AFTER

    def _enter_mkdir(self, tid: int, proc_path: bytes) -> int:
        """Handle the start of mkdir. It destroys nothing, so the tracee does not wait."""
        # Most mkdir calls are for a folder that already exists.
        entry = None if os.access(proc_path, os.F_OK) else lookup_entry(proc_path)
        if entry is None or entry[2]:
            return 0
        folder, name, _ = entry
        if path := self._paths.relative(folder + b"/" + name):
            self._events.send_later(b"touch", b"0", b"mkdir", path)
        if folder in self._folders.writable:
            self._folders.add_child(folder, name)
            return 0
        self._untested_dirs[tid] = folder
        return self._save_targets(tid, proc_path)

    def _save_targets(self, tid: int, *proc_paths: bytes) -> int:
        """Remember the paths of a task's call, to name them if the call is denied."""
        self._targets[tid] = list(proc_paths)
        return SEND_DENIED

    def record_call(self, tid: int, command: bytes, action: bytes, real: list[bytes], call: Callable[[], int]) -> int:
        """Make a call for the seccomp listener, between a `before` and an `after` event."""
        with self._events.lock:
            self._granted.report(action, real)
            if code := self._ask_before(tid, command, action, *map(self._paths.relative, real)):
                raise OSError(code, "")
            try:
                return call()
            finally:
                self._send_after(tid, True)

    def _send_before(self, tid: int, command: bytes, action: bytes, *paths: bytes) -> int:
        self._ask_before(tid, command, action, *paths)
        return SEND_AFTER

    def _ask_before(self, tid: int, command: bytes, action: bytes, *paths: bytes) -> int:
        """Send `before`. Return 0 if the call may go on, or else the errno with which it must fail."""
        self.dirty = True
        self._changing.add(tid)
        for creator, (by, path) in list(self._unreported.items()):
            if path in paths:  # Another task has just made it. The host must not take it for an outside change.
                del self._unreported[creator]
                self._events.send(b"opened", by, path)
        if (answer := self._events.send_and_wait(b"before", b"%d" % tid, command, action, *paths)) == b"1":
            return 0
        self._changing.discard(tid)
        return ord(answer)

    def _send_after(self, tid: int, succeeded: bool) -> None:
        self._changing.discard(tid)
        self._send_change(b"after", b"%d" % tid, b"%d" % succeeded)

    def _send_change(self, *fields: bytes) -> None:
        self.dirty = True
        self._events.send(*fields)


def _refuse_or_kill(tid: int, code: int) -> None:
    try:
        ptrace.refuse_call(tid, code)
    except OSError:
        with contextlib.suppress(OSError):
            os.kill(tid, signal.SIGKILL)
