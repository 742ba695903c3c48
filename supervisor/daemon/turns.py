"""Which jobs have a process, and which of those count against the limit.

Each has a file that its process keeps locked, so a new daemon finds them all, and they keep to the limit without one.
The file holds the job's phase in its first byte, and then what it needs.
"""

import contextlib
import fcntl
import os
import signal
from collections.abc import Iterator
from typing import NamedTuple

from ..errors import SupervisorError
from ..holds.lock import is_locked, publishing, try_lock
from ..home import Home
from ..runner.request import Turn
from .queue import Queue

STARTING = b"s"  # It counts, and is yet to take its holds.
WAITING = b"w"  # For its holds. It does not count.
READY = b"r"  # Its holds are free, and the next place that comes free is kept for it.
GOING = b"g"


class Active(NamedTuple):
    phase: bytes
    need: str


class Turns:
    def __init__(self, home: Home) -> None:
        self._folder = home.queue / "turns"
        self._limit = self._folder / ".limit"

    def set_limit(self, most: int) -> None:
        self._folder.mkdir(exist_ok=True)
        with open(os.open(self._limit, os.O_RDWR | os.O_CREAT, 0o600), "wb", 0) as file:
            file.write(b"%9d\n" % most)

    @contextlib.contextmanager
    def counting(self) -> Iterator[int | None]:
        """The limit, while nobody else gives out a place. None if somebody is doing so."""
        with open(self._limit, "r+b", 0) as file:
            yield int(file.read()) if try_lock(file.fileno()) else None

    def active(self) -> dict[str, Active]:
        found = {}
        for path in self._folder.glob("[!.]*"):
            with contextlib.suppress(FileNotFoundError), open(path, "rb", 0) as file:
                if is_locked(file.fileno()):
                    content = file.read()
                    found[path.name] = Active(content[:1], content[1:].decode())
        return found

    def sweep(self) -> None:
        """The daemon alone makes these files and removes them."""
        for name in set(os.listdir(self._folder)) - {self._limit.name, *self.active()}:
            (self._folder / name).unlink()

    def open(self, run: str, active: Active) -> int:
        """A locked descriptor for the job's process to inherit. Raises FileExistsError if it has a process."""
        if run not in self.active():
            (self._folder / run).unlink(missing_ok=True)
        with publishing(self._folder / run, 0o600) as fd:
            fcntl.flock(fd, fcntl.LOCK_EX)
            os.write(fd, active.phase + active.need.encode())
        return fd


def places_taken(active: dict[str, Active]) -> int:
    return sum(job.phase in (STARTING, GOING) for job in active.values())


class OurTurn(Turn):
    """The job's side."""

    def __init__(self, home: Home, run: str, fd: int) -> None:
        self._home, self._run, self._fd = home, run, fd
        self._phase = os.pread(fd, 1, 0)

    def ask(self, could_go: bool) -> bool:
        if not could_go:
            self._enter(WAITING)
        elif self._phase != STARTING:
            turns = Turns(self._home)
            with turns.counting() as limit:
                self._enter(STARTING if limit and places_taken(turns.active()) < limit else READY)
        return self._phase == STARTING

    def begin(self) -> None:
        self._enter(GOING)
        erase(self._home, self._run)

    def give_back(self, number: int) -> None:
        """As at a shutdown: `stop` removes the note first. To die unsealed puts the job back in the queue."""
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)

    def _enter(self, phase: bytes) -> None:
        if phase != self._phase:
            self._phase = phase
            with contextlib.suppress(OSError):
                os.pwrite(self._fd, phase, 0)


def erase(home: Home, run: str) -> None:
    """A job whose note has gone. Where this fails, the daemon does it later."""
    with contextlib.suppress(SupervisorError):
        Queue(home).erase(run)
