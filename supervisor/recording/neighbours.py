"""Let the runs of one user tell each other where they work, and which artifacts and metrics files they write.

Each live run keeps a locked file of JSON lines in the state folder. The first line describes the run. A run that
starts beside it appends its own description, and one that ends appends its writes. This also works between hosts.
"""

import contextlib
import json
import os
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from ..fs import create_atomically, is_within, write_all
from ..locking import is_locked, lock_if_supported

REPEAT_SECONDS = 10  # A file that is opened again and again is announced this often.


class Presence(NamedTuple):
    run: str
    agent: str | None  # The name of a known coding agent.
    folders: list[str]  # Those that it can write to, the workspace first.

    def shares_workspace(self, other: "Presence") -> bool:
        """Whether either can write in the other's workspace."""
        return _overlap(self.folders[:1], other.folders) or _overlap(self.folders, other.folders[:1])


class Write(NamedTuple):
    run: str
    path: str
    time: float


def _overlap(some: list[str], others: list[str]) -> bool:
    first, second = [*map(Path, some)], [*map(Path, others)]
    return any(is_within(path, second) for path in first) or any(is_within(path, first) for path in second)


def _encode(records: Iterable[Presence | Write]) -> bytes:
    return "".join(json.dumps(record._asdict()) + "\n" for record in records).encode()


def _decode(lines: Iterable[bytes]) -> Iterator[Presence | Write]:
    for line in lines:
        with contextlib.suppress(ValueError, TypeError):  # A line may be half written.
            fields = json.loads(line)
            yield Write(**fields) if "path" in fields else Presence(**fields)


def live_runs(folder: Path) -> Iterator[Presence]:
    """Yield the runs that are at work. A dead run's file is deleted."""
    for path in folder.glob("*.jsonl"):
        with contextlib.suppress(OSError), open(path, "r+b") as file:
            if not is_locked(file.fileno()):
                path.unlink()
            elif isinstance(first := next(_decode([file.readline()]), None), Presence):
                yield first


class Neighbours:
    """The other runs that could write to one of this run's folders at some time during it."""

    def __init__(self, folder: Path, own: Presence) -> None:
        self._folder, self._own = folder, own
        self._writes: dict[str, Write] = {}
        self._announced: dict[str, float] = {}
        folder.mkdir(exist_ok=True)
        with create_atomically(self._file(own.run), 0o600) as self._fd:
            lock_if_supported(self._fd)
            write_all(self._fd, _encode([own]))
        self._earlier = [other for other in live_runs(folder) if other != own and _overlap(other.folders, own.folders)]
        for other in self._earlier:
            self._append(other.run, [own])

    def _file(self, run: str) -> Path:
        return self._folder / f"{run}.jsonl"

    def _append(self, run: str, records: Iterable[Presence | Write]) -> None:
        with contextlib.suppress(OSError), open(os.open(self._file(run), os.O_WRONLY | os.O_APPEND), "wb", 0) as file:
            file.write(_encode(records))

    def _read(self, run: str) -> Iterator[Presence | Write]:
        with contextlib.suppress(OSError), open(self._file(run), "rb") as file:
            yield from (record for record in _decode(file) if record.run != self._own.run)

    def _all(self) -> list[Presence]:
        later = [record for record in self._read(self._own.run) if isinstance(record, Presence)]
        return list({other.run: other for other in (*self._earlier, *later)}.values())

    def in_workspace(self) -> list[Presence]:
        return sorted(filter(self._own.shares_workspace, self._all()), key=lambda other: other.run)

    def announce(self, path: str) -> None:
        """Say that this run writes to a file now."""
        write = self._writes[path] = Write(self._own.run, path, time.time())
        if write.time - self._announced.get(path, 0) >= REPEAT_SECONDS:
            self._announced[path] = write.time
            self._append(self._own.run, [write])

    def writes(self) -> Iterator[Write]:
        """Yield what the neighbours have announced. Our own file comes last, since one of them may end meanwhile."""
        for run in (*(other.run for other in self._all()), self._own.run):
            yield from (record for record in self._read(run) if isinstance(record, Write))

    def close(self) -> None:
        for other in self._all() if self._writes else ():
            self._append(other.run, self._writes.values())
        self._file(self._own.run).unlink(missing_ok=True)
        os.close(self._fd)
