"""The jobs that wait on this host, with their secrets, in SQLite. docs/formats.md describes the file."""

import contextlib
import os
import sqlite3
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ..durable import sync_folder
from ..errors import SupervisorError, UsageError
from ..home import Home

FORMAT = 1
BUSY_SECONDS = 10
SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE jobs (
    place INTEGER PRIMARY KEY,
    run TEXT NOT NULL UNIQUE,
    after TEXT,
    need TEXT NOT NULL,
    hurried INTEGER NOT NULL,
    job BLOB NOT NULL
);
PRAGMA user_version = {FORMAT};
COMMIT;
"""
# What SQLite says when the trouble lies with the disk or another process, and the file itself may be sound.
PASSING = ("locked", "disk is full", "disk I/O error", "unable to open", "readonly", "out of memory")


class Queued(NamedTuple):
    run: str
    after: str | None = None
    need: str = ""  # The same for jobs that ask for the same holds, and empty if they ask for none.
    hurried: bool = False  # Its wait for them has a time limit.


class Damaged(SupervisorError):
    pass


class Queue:
    """Opened for each use, so that it is always the file which is there now."""

    def __init__(self, home: Home) -> None:
        self.path = home.queue / "queue.sqlite"

    def create(self) -> None:
        """Or check the one that is there."""
        os.close(os.open(self.path, os.O_RDWR | os.O_CREAT, 0o600))
        with _opened(self.path) as db:
            ((version,),) = db.execute("PRAGMA user_version")
            if (said := db.execute("PRAGMA integrity_check(1)").fetchone()[0]) != "ok":
                raise Damaged(" ".join(said.split()))
            if version > FORMAT:
                raise UsageError(f"{self.path} has format {version}, which is newer than ours. Upgrade supervisor.")
            if version != FORMAT:
                if db.execute("SELECT 1 FROM sqlite_master").fetchone():
                    raise Damaged("it is a database of another kind")
                db.executescript(SCHEMA)
                sync_folder(self.path.parent)

    def add(self, queued: Queued, job: bytes) -> None:
        """Durable on return. A job that is there already keeps its place."""
        with _opened(self.path) as db:
            db.execute("INSERT OR IGNORE INTO jobs VALUES (NULL, ?, ?, ?, ?, ?)", (*queued, job))

    def in_order(self) -> list[Queued]:
        with _opened(self.path) as db:
            return [Queued(*row) for row in db.execute("SELECT run, after, need, hurried FROM jobs ORDER BY place")]

    def job(self, run: str) -> bytes | None:
        return _job_in(self.path, run)

    def erase(self, run: str) -> None:
        with _opened(self.path) as db:
            db.execute("DELETE FROM jobs WHERE run = ?", (run,))

    def set_aside(self) -> Path:
        name = f"damaged-{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{os.urandom(2).hex()}.sqlite"
        for ending in ("-journal", ""):
            with contextlib.suppress(FileNotFoundError):
                os.rename(f"{self.path}{ending}", self.path.with_name(name + ending))
        sync_folder(self.path.parent)
        return self.path.with_name(name)


def salvage(damaged: Path, run: str) -> bytes | None:
    with contextlib.suppress(SupervisorError):
        return _job_in(damaged, run, mode="ro")
    return None


def _job_in(path: Path, run: str, mode: str = "rw") -> bytes | None:
    with _opened(path, mode) as db:
        row = db.execute("SELECT CAST(job AS BLOB) FROM jobs WHERE run = ?", (run,)).fetchone()
    return bytes(row[0] or b"") if row else None


@contextlib.contextmanager
def _opened(path: Path, mode: str = "rw") -> Iterator[sqlite3.Connection]:
    try:
        uri = f"{path.as_uri()}?mode={mode}"
        with contextlib.closing(sqlite3.connect(uri, timeout=BUSY_SECONDS, uri=True, isolation_level=None)) as db:
            # Erased secrets are overwritten. For the same reason there is no write-ahead log, which would keep them.
            db.execute("PRAGMA secure_delete = ON")
            db.execute("PRAGMA synchronous = EXTRA")
            yield db
    except (sqlite3.DatabaseError, UnicodeDecodeError) as error:
        if not path.exists():
            raise Damaged("it has been removed") from None
        if isinstance(error, sqlite3.OperationalError) and any(words in str(error) for words in PASSING):
            raise SupervisorError(f"cannot use the queue in {path}: {error}") from None
        raise Damaged(str(error)) from None
