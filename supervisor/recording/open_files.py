"""Find the files that a sandbox's processes can still write to, by reading /proc. No other program notices this."""

import contextlib
import os
import re
import stat

from ..procfs import descendants

# A running process can move a file to another descriptor while we look, as a shell does for each redirection.
PASSES_IF_RUNNING, MANY_DESCRIPTORS = 6, 32
SHARED_MAPPING = re.compile(rb"(?m)^0*(\w+)-0*(\w+) .w.s \S+ \S+ (\d+) ")
QUEUED_DESCRIPTORS = re.compile(rb"scm_fds:\s*[1-9]")
GONE = (FileNotFoundError, ProcessLookupError)


class OpenFiles:
    """The inodes that are open for writing, or mapped, in the processes below a tracer.

    Only inode numbers are compared, since the path and the device of a file may differ inside a sandbox.
    """

    def __init__(self, tracer: int) -> None:
        self._tracer = tracer
        self._lists_children = os.path.exists(f"/proc/self/task/{os.getpid()}/children")
        self._in_transit = False  # Whether a descriptor was on its way through a socket, where no process shows it.
        self.inodes: dict[int, str] = {}  # As of the last scan, each with the entry in /proc that showed it.

    def is_still_open(self, inode: int) -> bool:
        """Return whether a file is open where the last scan found it. If not, it may be open elsewhere."""
        if entry := self.inodes.get(inode):
            with contextlib.suppress(OSError):
                return os.path.lexists(entry) if "map_files" in entry else _writable_inode(entry) == inode
        return False

    def scan(self, *, mappings: bool, tracer_waits: bool = False) -> bool:
        """Update `inodes`. Return False if it may be incomplete, because a process cannot be inspected."""
        self._in_transit = False
        self.inodes, complete = {}, bool(self._tracer)
        resting = b"SDt" if tracer_waits else b"SD"  # Process states. Only the tracer can end a `t`.
        pending, seen = self._children_of_tracer(), set()
        while pending:
            seen.add(pid := pending.pop())
            try:
                pending += self._scan_process(pid, mappings, resting)
            except GONE:
                pass
            except OSError:
                complete = False
            if not pending and self._lists_children:  # The tracer adopts the children of those that exit meanwhile.
                pending = [pid for pid in self._children_of_tracer() if pid not in seen]
        return complete and not self._in_transit

    def _children_of_tracer(self) -> list[int]:
        if not self._tracer:
            return []
        return _children(self._tracer, self._tracer) if self._lists_children else descendants(self._tracer)[::-1]

    def _scan_process(self, pid: int, mappings: bool, resting: bytes) -> list[int]:
        """Add a process's files, and return its children. They are listed last, as it may fork and then close."""
        fields = _read(f"/proc/{pid}/stat").rpartition(b")")[2].split()
        if not fields:
            return []
        state = fields[0]
        threads = [pid] if fields[17] == b"1" else [*map(int, os.listdir(f"/proc/{pid}/task"))]
        # A main thread that has exited shows no descriptors, but the other threads do.
        if task := next((tid for tid in threads if tid != pid or state != b"Z"), None):
            for number in range(1 if state in resting else PASSES_IF_RUNNING):
                if self._scan_descriptors(task) > MANY_DESCRIPTORS and number:
                    break
            for start, end, inode in SHARED_MAPPING.findall(_read(f"/proc/{task}/maps")) if mappings else ():
                self.inodes.setdefault(int(inode), f"/proc/{task}/map_files/{start.decode()}-{end.decode()}")
        return [child for tid in threads for child in _children(pid, tid)] if self._lists_children else []

    def _scan_descriptors(self, task: int) -> int:
        """Add the files that a task has open for writing, and return how many descriptors it has."""
        folder = os.open(f"/proc/{task}/fd", os.O_RDONLY | os.O_DIRECTORY)
        try:
            for name in (names := os.listdir(folder)):
                try:
                    if inode := _writable_inode(name, folder):
                        self.inodes[inode] = f"/proc/{task}/fd/{name}"
                    elif os.readlink(name, dir_fd=folder).startswith("socket:"):
                        self._in_transit |= bool(QUEUED_DESCRIPTORS.search(_read(f"/proc/{task}/fdinfo/{name}")))
                except GONE:
                    continue
        finally:
            os.close(folder)
        return len(names)


def _writable_inode(entry: str, folder: int | None = None) -> int | None:
    """Return the inode of the regular file that a descriptor can write to. The link's own mode shows its access."""
    if os.lstat(entry, dir_fd=folder).st_mode & stat.S_IWUSR:
        status = os.stat(entry, dir_fd=folder)
        return status.st_ino if stat.S_ISREG(status.st_mode) else None
    return None


def _children(pid: int, tid: int) -> list[int]:
    try:
        return [*map(int, _read(f"/proc/{pid}/task/{tid}/children").split())]
    except GONE:
        return []


def _read(path: str) -> bytes:
    fd = os.open(path, os.O_RDONLY)
    try:
        return b"".join(iter(lambda: os.read(fd, 1 << 16), b""))
    finally:
        os.close(fd)
