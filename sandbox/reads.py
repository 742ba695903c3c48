"""Files of the workspace that are opened for reading, turned into events.

read COMMAND PATH    it has the file open; said once for as long as the file stays as it is
unread COMMAND       it opens files whose paths we cannot read

The tracee need not wait: whatever could destroy that version comes later on the same pipe, and does wait.
"""

import os
import stat
import time

from .paths import Paths, open_path
from .wire import Events

MOST_REMEMBERED = 200_000
# A file may change again within one tick of its file system's clock, and then keeps its times.
SETTLED_NS = 2_000_000_000


class Reads:
    def __init__(self, paths: Paths, events: Events) -> None:
        self._paths = paths
        self._events = events
        self._told: dict[bytes, tuple[int, int]] = {}
        self._blind = b""

    def is_news(self, seen: bytes) -> bool:
        """Whether it is worth a second stop to learn if this call succeeds. Raises OSError if we cannot tell."""
        fd = open_path(seen)
        if fd is None:
            return False
        try:
            path = self._paths.inside(os.readlink(b"/proc/self/fd/%d" % fd))
            if not path:
                return False
            status = os.fstat(fd)
        finally:
            os.close(fd)
        return stat.S_ISREG(status.st_mode) and self._told.get(path) != (status.st_ino, status.st_ctime_ns)

    def opened(self, tid: int, command: bytes, fd: int) -> None:
        try:
            path = self._paths.descriptor(tid, fd) if fd >= 0 else b""
            if not path:
                return
            status = os.stat(b"/proc/%d/fd/%d" % (tid, fd))
        except OSError:
            self.cannot_tell(command)
            return
        if len(self._told) >= MOST_REMEMBERED:
            self._told.clear()
        if status.st_ctime_ns + SETTLED_NS < time.time_ns():
            self._told[path] = status.st_ino, status.st_ctime_ns
        self._events.tell(b"read", command, path)

    def cannot_tell(self, command: bytes) -> None:
        if command != self._blind:
            self._blind = command
            self._events.tell(b"unread", command)
