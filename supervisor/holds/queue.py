"""The queue for holds: a ticket file for each waiter, in the lock folder. It decides the order, never who holds."""

import contextlib
import json
import os
import re
import stat
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

from .. import limits
from ..fs import create_atomically
from ..locking import is_locked, lock
from .lockfile import HolderLabel, bounded_int, open_shared
from .request import ResourceSpec

TICKET_NAME = re.compile(r"[0-9]{20}-[0-9a-f]{8}\.wait")
# A waiter with no heartbeat for this long is suspended or hung, and is skipped until its next one.
STALE_NS = 2_000_000_000
HEARTBEAT_DIGITS = 20


@dataclass(frozen=True)
class Waiter:
    """A waiting request, as read from its ticket."""

    name: str
    label: HolderLabel
    spec: ResourceSpec
    inherited: tuple[str, ...]
    responsive: bool


class QueueTicket:
    """Our place in the queue: a file that is locked while we are alive, and a FIFO through which others wake us."""

    def __init__(self, folder: Path, label: HolderLabel, spec: ResourceSpec, inherited: list[str]) -> None:
        self.name = f"{time.monotonic_ns():020d}-{os.urandom(4).hex()}.wait"
        self._path = folder / self.name
        content = json.dumps(asdict(label) | asdict(spec) | {"inherited": inherited})
        with create_atomically(self._path, 0o644) as self._fd:
            lock(self._fd)
            self.send_heartbeat()
            os.pwrite(self._fd, b"\n%s\n" % content.encode(), HEARTBEAT_DIGITS)
        self.wakeup_fd: int | None = None
        with contextlib.suppress(OSError):  # Without the FIFO, polling still works.
            os.mkfifo(fifo := self._path.with_suffix(".wake"), 0o600)
            self.wakeup_fd = open_shared(fifo, os.O_RDWR, stat.S_IFIFO)
            os.fchmod(self.wakeup_fd, 0o622)

    def send_heartbeat(self) -> None:
        os.pwrite(self._fd, b"%020d" % time.monotonic_ns(), 0)

    def close(self) -> None:
        _remove_ticket(self._path)
        for fd in (self._fd, self.wakeup_fd):
            if fd is not None:
                os.close(fd)


def _remove_ticket(ticket: Path) -> None:
    for path in (ticket.with_suffix(".wake"), ticket):
        with contextlib.suppress(OSError):  # Another user's ticket stays until that user reads the queue.
            path.unlink()


def waiters(folder: Path, before: str | None = None) -> Iterator[Waiter]:
    """Yield the live waiters in queue order, stopping at the ticket named `before`."""
    try:
        names = sorted(filter(TICKET_NAME.fullmatch, os.listdir(folder)))
    except FileNotFoundError:
        return
    for name in names:
        if before is not None and name >= before:
            return
        with contextlib.suppress(OSError, ValueError, TypeError, KeyError, RecursionError):
            if waiter := _read_ticket(folder / name):
                yield waiter


def _read_ticket(path: Path) -> Waiter | None:
    """Read a ticket. If its waiter has died, delete it and return None."""
    with open(fd := open_shared(path, os.O_RDONLY), "rb", 0):
        if not is_locked(fd):
            _remove_ticket(path)
            return None
        heartbeat, _, content = os.pread(fd, limits.MAX_TICKET_BYTES, 0).partition(b"\n")
    data, label = json.loads(content), HolderLabel.parse(content) or HolderLabel()
    named, among, inherited = (tuple(map(str, data[key])) for key in ("named", "among", "inherited"))
    responsive = abs(time.monotonic_ns() - int(heartbeat)) < STALE_NS and not label.stopped
    share = bounded_int(data.get("gpu_memory"), limits.MAX_SIZE_BYTES) or 0
    spec = ResourceSpec(named, max(0, int(str(data["count"]))), among, share)
    return Waiter(path.name, label, spec, inherited, responsive)


def wake_next(folder: Path, resources: set[str]) -> None:
    """Wake the first waiter for each of these resources. That one wakes the next when it acquires or gives up."""
    with contextlib.suppress(OSError):
        for waiter in waiters(folder) if resources else ():
            if waiter.responsive and not resources.isdisjoint(waiter.spec.candidates):
                fifo = (folder / waiter.name).with_suffix(".wake")
                with contextlib.suppress(OSError), open(open_shared(fifo, os.O_WRONLY, stat.S_IFIFO), "wb", 0) as file:
                    file.write(b"!")
                resources = resources.difference(waiter.spec.candidates)
                if not resources:
                    return
