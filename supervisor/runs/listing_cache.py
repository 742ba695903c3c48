"""Remember what was read from a sealed run, for as long as none of its files changes."""

import os
from collections.abc import Callable
from typing import Generic, TypeVar

from ..state_dir import VERDICT, RunFolder

T = TypeVar("T")
Stamp = frozenset[tuple[str, int, int, int]]


def sealed_stamp(folder: RunFolder) -> Stamp | None:
    """Return a value that changes with any edit of a run's files, even at the same size and date. None if unsealed."""
    try:
        with os.scandir(folder.path) as entries:
            files = {entry.name: entry.stat() for entry in entries if entry.is_file()}
    except OSError:
        return None
    stamp = frozenset((name, status.st_ino, status.st_size, status.st_ctime_ns) for name, status in files.items())
    return stamp if VERDICT in files else None


class SealedRunCache(Generic[T]):
    """Wraps a function of a run. It is called again only for a run that is unsealed, or has changed."""

    def __init__(self, read: Callable[[RunFolder], T]) -> None:
        self._read = read
        self._known: dict[RunFolder, tuple[Stamp, T]] = {}

    def __call__(self, folder: RunFolder) -> T:
        stamp = sealed_stamp(folder)
        if (known := self._known.get(folder)) and known[0] == stamp:
            return known[1]
        value = self._read(folder)
        if stamp and value is not None:
            self._known[folder] = stamp, value
        return value
