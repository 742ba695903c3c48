"""Take the status of many workspace paths, opening each folder once instead of once for every path below it."""

import os
from collections.abc import Iterable

from .. import limits
from ..tree.workspace import WorkspaceDisk

FOLDER_FLAGS = os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW
TOP_DEPTH = 2  # Down to here the disk resolves a path itself, since a git folder outside has a name of two parts.


def read_statuses(disk: WorkspaceDisk, paths: Iterable[bytes]) -> dict[bytes, os.stat_result | None]:
    """Map each path to what `disk.status_or_none` gives. Not for a copy that shows parts of its original."""
    found: dict[bytes, os.stat_result | None] = {}
    opened: list[tuple[bytes, int]] = []  # Nested folders, each with a slash at its end.
    try:
        for path in sorted(paths):
            while opened and not path.startswith(opened[-1][0]):
                os.close(opened.pop()[1])
            try:
                is_deep = TOP_DEPTH <= path.count(b"/") < limits.MAX_FOLDER_DEPTH
                found[path] = _status_below(disk, opened, path) if is_deep else disk.status(path)
            except OSError:
                found[path] = None
    finally:
        for _, fd in opened:
            os.close(fd)
    return found


def _status_below(disk: WorkspaceDisk, opened: list[tuple[bytes, int]], path: bytes) -> os.stat_result:
    """Open the folders between the last one in `opened` and a path, add them there, and return the path's status."""
    if not opened:
        top = b"/".join(path.split(b"/")[:TOP_DEPTH])
        opened.append((top + b"/", disk.open(top, FOLDER_FLAGS)))
    prefix, fd = opened[-1]
    *folders, name = path[len(prefix) :].split(b"/")
    for folder in folders:
        prefix, fd = prefix + folder + b"/", os.open(folder, FOLDER_FLAGS, dir_fd=fd)
        opened.append((prefix, fd))
    return os.lstat(name, dir_fd=fd)
