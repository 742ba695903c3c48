"""The queue's state on disk: the waiting jobs with their secrets, in SQLite, and a slot file for each job's worker.

A worker keeps its slot file locked, so a new daemon finds every worker, and workers obey the limit without a daemon.
The file holds the job's phase in its first byte, and then its holds key. docs/formats.md describes the database.
"""

import contextlib
import os
import signal
import sqlite3
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ..errors import SupervisorError, UsageError
from ..fs import create_atomically, sync_folder
from ..locking import is_locked, lock, try_lock
from ..runner.request import SchedulerHooks
from ..state_dir import StateDir

FORMAT = 2
BUSY_SECONDS = 10
# Each script brings the database from the format that is its index to the next.
MIGRATIONS = (
    """
CREATE TABLE jobs (
    place INTEGER PRIMARY KEY,
    run TEXT NOT NULL UNIQUE,
    after TEXT,
    need TEXT NOT NULL,
    hurried INTEGER NOT NULL,
    job BLOB NOT NULL
);
""",
    "ALTER TABLE jobs ADD COLUMN priority INTEGER NOT NULL DEFAULT 0;",
)
# These SQLite errors are caused by the disk or by another process, so the file itself may be intact.
TRANSIENT_ERRORS = ("locked", "disk is full", "disk I/O error", "unable to open", "readonly", "out of memory")

# The phases of a job that has a worker.
STARTING = b"s"  # It counts against the limit, and has yet to take its holds.
WAITING = b"w"  # It waits for its holds, and does not count.
READY = b"r"  # Its holds are free, and the next free slot is reserved for it.
RUNNING = b"g"


class QueuedJob(NamedTuple):
    run: str
    after: tuple[str, ...] = ()
    # Equal for jobs that ask for the same holds, and empty if they ask for none. Jobs that may compete share a word.
    holds_key: str = ""
    has_hold_timeout: bool = False
    priority: int = 0


class WorkerState(NamedTuple):
    phase: bytes
    holds_key: str


class QueueDamaged(SupervisorError):
    pass


class JobQueue:
    """The database of jobs. Each method opens it anew, in case the file has been replaced."""

    def __init__(self, home: StateDir) -> None:
        self.path = home.queue / "queue.sqlite"

    def create(self) -> None:
        """Create the database, or check the existing one and bring it to our format."""
        os.close(os.open(self.path, os.O_RDWR | os.O_CREAT, 0o600))
        with self._connect() as db:
            ((version,),) = db.execute("PRAGMA user_version")
            if (integrity := db.execute("PRAGMA integrity_check(1)").fetchone()[0]) != "ok":
                raise QueueDamaged(" ".join(integrity.split()))
            if version > FORMAT:
                raise UsageError(
                    f"{self.path} has format {version}, which this version cannot read", hint="Upgrade supervisor."
                )
            if version != FORMAT:
                if version < 0 or (not version and db.execute("SELECT 1 FROM sqlite_master").fetchone()):
                    raise QueueDamaged("it is a database of another kind")
                db.executescript(
                    f"BEGIN IMMEDIATE; {''.join(MIGRATIONS[version:])} PRAGMA user_version = {FORMAT}; COMMIT;"
                )
                sync_folder(self.path.parent)

    def add(self, job: QueuedJob, encoded: bytes) -> None:
        """Append a job durably. One that is already queued keeps its position."""
        with self._connect() as db:
            row = (job.run, " ".join(job.after) or None, job.holds_key, job.has_hold_timeout, encoded, job.priority)
            db.execute("INSERT OR IGNORE INTO jobs VALUES (NULL, ?, ?, ?, ?, ?, ?)", row)

    def list_jobs(self) -> list[QueuedJob]:
        """Return the jobs by priority, and then in the order of their submission."""
        with self._connect() as db:
            rows = db.execute("SELECT run, after, need, hurried, priority FROM jobs ORDER BY priority DESC, place")
            return [QueuedJob(run, tuple((after or "").split()), *rest) for run, after, *rest in rows]

    def read_job(self, run: str, damaged_copy: Path | None = None) -> bytes | None:
        """Return an encoded job, from the queue or from a copy that was moved aside."""
        with self._connect(damaged_copy) as db:
            row = db.execute("SELECT CAST(job AS BLOB) FROM jobs WHERE run = ?", (run,)).fetchone()
        return bytes(row[0] or b"") if row else None

    def delete(self, run: str) -> None:
        with self._connect() as db:
            db.execute("DELETE FROM jobs WHERE run = ?", (run,))

    def move_aside(self) -> Path:
        """Rename a damaged database and its rollback journal, and return the new path."""
        name = f"damaged-{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{os.urandom(2).hex()}.sqlite"
        for suffix in ("-journal", ""):
            with contextlib.suppress(FileNotFoundError):
                os.rename(f"{self.path}{suffix}", self.path.with_name(name + suffix))
        sync_folder(self.path.parent)
        return self.path.with_name(name)

    @contextlib.contextmanager
    def _connect(self, damaged_copy: Path | None = None) -> Iterator[sqlite3.Connection]:
        path = damaged_copy or self.path
        uri = f"{path.as_uri()}?mode={'ro' if damaged_copy else 'rw'}"
        try:
            with contextlib.closing(sqlite3.connect(uri, timeout=BUSY_SECONDS, uri=True, isolation_level=None)) as db:
                # Overwrite deleted secrets. For the same reason there is no write-ahead log, which would keep them.
                db.execute("PRAGMA secure_delete = ON")
                db.execute("PRAGMA synchronous = EXTRA")
                yield db
        except (sqlite3.DatabaseError, UnicodeDecodeError) as error:
            if not path.exists():
                raise QueueDamaged("it has been removed") from None
            if isinstance(error, sqlite3.OperationalError) and any(words in str(error) for words in TRANSIENT_ERRORS):
                raise SupervisorError(f"cannot use the queue in {path}: {error}") from None
            raise QueueDamaged(str(error)) from None


def try_delete_job(home: StateDir, run: str) -> None:
    """Delete a job whose pending note has gone. If this fails, the daemon does it later."""
    with contextlib.suppress(SupervisorError):
        JobQueue(home).delete(run)


class SlotFiles:
    """The folder of slot files, and the limit on how many jobs may run at once."""

    def __init__(self, home: StateDir) -> None:
        self._folder = home.queue / "turns"
        self._limit = self._folder / ".limit"

    def set_limit(self, limit: int) -> None:
        self._folder.mkdir(exist_ok=True)
        with open(os.open(self._limit, os.O_RDWR | os.O_CREAT, 0o600), "wb", 0) as file:
            file.write(b"%9d\n" % limit)

    @contextlib.contextmanager
    def lock_limit(self) -> Iterator[int | None]:
        """Yield the limit while no other process can assign a slot, or None if another is doing so now."""
        with open(self._limit, "r+b", 0) as file:
            yield int(file.read()) if try_lock(file.fileno()) else None

    def workers(self) -> dict[str, WorkerState]:
        """Return the state of each live worker, by run."""
        found = {}
        for path in self._folder.glob("[!.]*"):
            with contextlib.suppress(FileNotFoundError), open(path, "rb", 0) as file:
                if is_locked(file.fileno()):
                    content = file.read()
                    found[path.name] = WorkerState(content[:1], content[1:].decode())
        return found

    def remove_stale(self) -> None:
        """Remove the files of dead workers. This has no race, since only the daemon creates and removes them."""
        live = {name for run in self.workers() for name in (run, self.displaced_marker(run).name)}
        for name in set(os.listdir(self._folder)) - {self._limit.name, *live}:
            (self._folder / name).unlink()

    def displaced_marker(self, run: str) -> Path:
        """Return the file that tells a waiting worker to give way to a job of higher priority."""
        return self._folder / f".{run}.displaced"

    def create(self, run: str, state: WorkerState) -> int:
        """Return a locked slot file for a worker to inherit. Raises FileExistsError if the job has a worker."""
        if run not in self.workers():
            (self._folder / run).unlink(missing_ok=True)
            self.displaced_marker(run).unlink(missing_ok=True)
        with create_atomically(self._folder / run, 0o600) as fd:
            lock(fd)
            os.write(fd, state.phase + state.holds_key.encode())
        return fd


def count_used_slots(workers: dict[str, WorkerState]) -> int:
    return sum(worker.phase in (STARTING, RUNNING) for worker in workers.values())


class WorkerSlot(SchedulerHooks):
    """A worker's own slot file, through which it obeys the limit."""

    def __init__(self, home: StateDir, run: str, fd: int) -> None:
        self._home, self._run, self._fd = home, run, fd
        self._phase = os.pread(fd, 1, 0)
        self._displaced = SlotFiles(home).displaced_marker(run)

    def may_take_holds(self, available: bool) -> bool:
        """Claim a job slot if the holds are `available` and a slot is free. Return whether this worker has one."""
        if self._displaced.exists() and self._home.run(self._run).pending.exists():
            self.requeue(signal.SIGTERM)
        if not available:
            self._set_phase(WAITING)
        elif self._phase != STARTING:
            slots = SlotFiles(self._home)
            with slots.lock_limit() as limit:
                self._set_phase(STARTING if limit and count_used_slots(slots.workers()) < limit else READY)
        return self._phase == STARTING

    def on_holds_taken(self) -> None:
        """Mark the worker as running, and delete its job from the queue."""
        self._set_phase(RUNNING)
        try_delete_job(self._home, self._run)

    def requeue(self, number: int) -> None:
        """Die unsealed, which requeues the job, as a shutdown should. `stop` prevents that by removing the note."""
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)

    def _set_phase(self, phase: bytes) -> None:
        if phase != self._phase:
            self._phase = phase
            with contextlib.suppress(OSError):
                os.pwrite(self._fd, phase, 0)
