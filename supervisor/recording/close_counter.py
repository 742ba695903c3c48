"""Count, with inotify, how often a file is closed after writing, or replaced by a rename.

The kernel reports one close for each open, however many processes inherit, duplicate or map the descriptor. So if a
file has more closes than the run has opens, someone else wrote to it. A count can be too low, and is never too high.
watchfiles cannot do this: it merges events, and drops closes.
"""

import contextlib
import ctypes
import os
import struct
from collections import Counter

IN_CLOSE_WRITE, IN_MOVED_TO, IN_EXCL_UNLINK = 0x8, 0x80, 0x4000000
EVENT = struct.Struct("iIII")


class CloseCounter:
    def __init__(self) -> None:
        self.closes, self.arrivals = Counter[bytes](), Counter[bytes]()
        self._libc = ctypes.CDLL(None)
        self._fd = self._libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        self._paths: dict[tuple[int, bytes], bytes] = {}
        self._missing: set[bytes] = set()  # Files that were not there yet.

    def watch(self, path: bytes) -> None:
        folder, name = os.path.split(path)
        number = self._libc.inotify_add_watch(self._fd, folder, IN_CLOSE_WRITE | IN_MOVED_TO | IN_EXCL_UNLINK)
        if number >= 0:
            self._paths[number, name] = path
            self._missing.add(path)
            self._watch_file(path)

    def _watch_file(self, path: bytes) -> None:
        # The kernel merges an event with an equal one just before it. Those of this second watch keep them apart.
        if self._libc.inotify_add_watch(self._fd, path, IN_CLOSE_WRITE) >= 0:
            self._missing.discard(path)

    def update(self) -> None:
        for missing in list(self._missing):
            self._watch_file(missing)
        with contextlib.suppress(OSError):
            while data := os.read(self._fd, 1 << 16):
                at = 0
                while at < len(data):
                    number, mask, _, length = EVENT.unpack_from(data, at)
                    at += EVENT.size + length
                    if path := self._paths.get((number, data[at - length : at].rstrip(b"\0"))):
                        (self.closes if mask & IN_CLOSE_WRITE else self.arrivals)[path] += 1

    def close(self) -> None:
        with contextlib.suppress(OSError):
            os.close(self._fd)
