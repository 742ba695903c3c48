"""Watch folders with inotify. The libraries for this start threads, which fails while the job is at its limit."""

import os
import struct
from collections.abc import Iterator

IN_MODIFY, IN_ATTRIB, IN_CLOSE_WRITE, IN_MOVE, IN_CREATE, IN_DELETE = 0x2, 0x4, 0x8, 0xC0, 0x100, 0x200
IN_Q_OVERFLOW, IN_IGNORED, IN_ONLYDIR, IN_DONT_FOLLOW = 0x4000, 0x8000, 0x1000000, 0x2000000
MASK = IN_MODIFY | IN_ATTRIB | IN_CLOSE_WRITE | IN_MOVE | IN_CREATE | IN_DELETE | IN_ONLYDIR | IN_DONT_FOLLOW
EVENT = struct.Struct("iIII")
READ_BYTES = 1 << 20


class Inotify:
    """Reports the paths that change in some folders below `root`, which ends with a slash. It is not recursive."""

    def __init__(self, root: bytes) -> None:
        import ctypes  # A short run never needs it.

        self._root = root
        self._libc = ctypes.CDLL(None, use_errno=True)
        self._fd = _checked(self._libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC))
        self._prefixes: dict[int, bytes] = {}

    def watch(self, folder: bytes) -> None:
        """Watch a folder, or update its path if it has moved. Raises OSError."""
        watch = _checked(self._libc.inotify_add_watch(self._fd, self._root + folder, MASK))
        self._prefixes[watch] = folder + b"/" if folder else b""

    def changed_paths(self) -> Iterator[bytes]:
        """Yield the paths of the events so far, without waiting. The root's empty path means that some were lost."""
        try:
            data, offset = os.read(self._fd, READ_BYTES), 0
        except BlockingIOError:
            return
        while offset < len(data):
            watch, mask, _, length = EVENT.unpack_from(data, offset)
            offset += EVENT.size + length
            if mask & IN_Q_OVERFLOW:
                yield b""
            elif mask & IN_IGNORED:
                self._prefixes.pop(watch, None)
            elif length and watch in self._prefixes:
                yield self._prefixes[watch] + data[offset - length : offset].rstrip(b"\0")

    def close(self) -> None:
        os.close(self._fd)


def _checked(result: int) -> int:
    if result < 0:
        import ctypes

        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return result
