"""The order in which runs were submitted, with their names and groups. It does not depend on the wall clock.

Each submission appends a line to one file. `lookup.newest_first` adds the runs that have no intact line.
"""

import contextlib
import os
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from ..fs import open_regular, write_all
from ..journal.entries import RunStart
from ..journal.values import name_text
from ..locking import lock_if_supported
from ..state_dir import StateDir


class ListedRun(NamedTuple):
    id: str
    name: str = ""
    group: str = ""

    @classmethod
    def of(cls, run: str, start: RunStart) -> "ListedRun":
        return cls(run, name_text(start.name or ""), name_text(start.group or ""))

    def encode(self) -> bytes:
        """Return its line. The newline comes first, so that a torn line cannot spoil the next."""
        fields = "\t".join(self).encode(errors="replace")
        return b"\n%08x\t%s" % (zlib.crc32(fields), fields)


def append(start: RunStart, home: StateDir, existing: Callable[[], Iterable[ListedRun]]) -> None:
    """Record that this run is the newest. A new file first gets the `existing` runs, which come newest first."""
    fd = os.open(home.order, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
    try:
        lock_if_supported(fd)  # On NFS, appending is not atomic without it.
        earlier = [] if os.fstat(fd).st_size else [run for run in existing() if run.id != start.run]
        write_all(fd, b"".join(run.encode() for run in [*reversed(earlier), ListedRun.of(start.run, start)]))
    finally:
        os.close(fd)


def read_newest_first(home: StateDir) -> Iterator[ListedRun]:
    with contextlib.suppress(OSError), open(open_regular(home.order), "rb") as file:
        for line in reversed(file.read().split(b"\n")):
            checksum, _, fields = line.partition(b"\t")
            if checksum == b"%08x" % zlib.crc32(fields):
                yield ListedRun(*fields.decode(errors="replace").split("\t")[:3])
