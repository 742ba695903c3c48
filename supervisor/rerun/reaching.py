"""Noticing that a command opens files of the real workspace. watchfiles tells of changes only, so this is inotify."""

import contextlib
import ctypes
import os
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path

IN_OPEN, IN_ONLYDIR, IN_DONT_FOLLOW, IN_ISDIR = 0x20, 0x1000000, 0x2000000, 0x40000000
EVENT = struct.Struct("iIII")  # The watch, the mask, a cookie, and the length of the name that follows.
MOST_FOLDERS = 4096


@contextlib.contextmanager
def opened_in(root: Path, folders: Iterable[bytes]) -> Iterator[set[bytes]]:
    """The set is filled on leaving. It stays empty where the kernel gives us no watches."""
    libc, opened, watched = ctypes.CDLL(None), set[bytes](), {}
    fd = libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
    if fd < 0:
        yield opened
        return
    try:
        for folder in sorted(folders, key=len)[:MOST_FOLDERS]:
            path = os.path.join(os.fsencode(root), folder)
            watched[libc.inotify_add_watch(fd, path, IN_OPEN | IN_ONLYDIR | IN_DONT_FOLLOW)] = folder
        yield opened
        with contextlib.suppress(BlockingIOError):
            while events := os.read(fd, 1 << 16):
                at = 0
                while at < len(events):
                    watch, mask, _, length = EVENT.unpack_from(events, at)
                    at += EVENT.size + length
                    if mask & IN_OPEN and not mask & IN_ISDIR:
                        opened.add(os.path.join(watched[watch], events[at - length : at].rstrip(b"\0")))
    finally:
        os.close(fd)
