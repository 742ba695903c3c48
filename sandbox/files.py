"""truncate(2), which Landlock ignores below ABI 3; and moves between folders, which ABI 1 always refuses."""

import errno
import os
from collections.abc import Callable

from .calls import AT_EMPTY_PATH, AT_SYMLINK_FOLLOW
from .kernel import syscall
from .listener import Call, Handler, Work
from .paths import AT_FDCWD, as_seen_by, is_within
from .places import ON_NAMES, Place

PATH_MAX = 4096
# Makes a call for a task, with the recorder looking on: (tid, act, paths, the call).
Recorded = Callable[[int, bytes, list[bytes], Callable[[], int]], int]


class Files:
    def __init__(self, writable: list[bytes], recorded: Recorded, denied: Callable[[int, bytes, bytes], None]) -> None:
        self._writable = writable
        self._recorded = recorded
        self._denied = denied
        self.handlers: dict[str, Handler] = {
            "truncate": self._truncate,
            **dict.fromkeys(("rename", "renameat", "renameat2", "link", "linkat"), self._move),
        }

    def _open(self, call: Call, seen: bytes) -> bytes:
        """A path of ours that stays with the file or folder, which must be one that the sandbox may write."""
        ours = b"/proc/self/fd/%d" % call.own(os.open(seen, os.O_PATH))
        if not is_within(real := os.readlink(ours), self._writable):
            self._denied(call.tid, b"write", real)
            raise OSError(errno.EACCES, "")
        return ours

    def _truncate(self, call: Call) -> Work:
        file = self._open(call, _seen(call, (None, 1)))
        work = lambda: syscall("truncate", file, call.args[1])  # noqa: E731
        return lambda: self._recorded(call.tid, b"truncate", [os.readlink(file)], work), False

    def _move(self, call: Call) -> Work:
        act, places = ON_NAMES[call.name]
        flags = call.int32(4) if call.name in ("renameat2", "linkat") else 0
        ours: list[bytes] = []
        real = []
        for place in places:
            seen = _seen(call, place)
            if act == b"link" and not ours and flags & (AT_SYMLINK_FOLLOW | AT_EMPTY_PATH):
                ours.append(self._open(call, seen))
                real.append(os.readlink(ours[0]))
                flags = AT_SYMLINK_FOLLOW
                continue
            folder, _, name = seen.rstrip(b"/").rpartition(b"/")
            # With a slash at its end, the kernel would follow the name if it were a link.
            slash = b"/" if act == b"rename" and seen.endswith(b"/") else b""
            ours.append((folder := self._open(call, folder)) + b"/" + name + slash)
            real.append(os.readlink(folder) + b"/" + name)

        def work() -> int:
            return syscall("renameat2" if act == b"rename" else "linkat", -100, ours[0], -100, ours[1], flags)

        return lambda: self._recorded(call.tid, act, real, work), False


def _seen(call: Call, place: Place) -> bytes:
    dirfd, path = place
    text = call.read(call.args[(path or 0) - 1], PATH_MAX, up_to=True)
    return as_seen_by(call.tid, call.args[dirfd - 1] if dirfd else AT_FDCWD, text)
