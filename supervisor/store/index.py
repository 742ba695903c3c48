"""Where each object lies. The packs are the truth; this is one host's cache of them, rebuilt at need."""

import contextlib
import os
import sqlite3
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from urllib.parse import quote

from . import pack

SCHEMA = """
CREATE TABLE IF NOT EXISTS objects (digest BLOB PRIMARY KEY, pack TEXT, offset INTEGER) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS packs (name TEXT PRIMARY KEY, indexed INTEGER) WITHOUT ROWID;
"""
BUSY_SECONDS = 60
BATCH = 100_000


class Index:
    def __init__(self, store: Path, *, foreign: bool = False) -> None:
        """In a `foreign` store nothing is written, and no index that came with it is believed."""
        self._packs = store / "packs"
        # One file for each host: SQLite must not be shared over NFS.
        path = store / f"index-{quote(os.uname().nodename, safe='')}.sqlite"
        try:
            self._db = _connect("" if foreign else path)
        except sqlite3.OperationalError:
            self._db = _connect(":memory:")  # A full or read-only disk can still be read.
        except sqlite3.DatabaseError:
            path.unlink()
            self._db = _connect(path)
        self._empty = self._db.execute("SELECT 1 FROM objects LIMIT 1").fetchone() is None

    def find(self, digest: bytes) -> tuple[str, int] | None:
        if self._empty:
            return None
        try:
            row: tuple[str, int] | None = self._db.execute(
                "SELECT pack, offset FROM objects WHERE digest = ?", (digest,)
            ).fetchone()
        except sqlite3.DatabaseError:
            return None
        return row

    def add(self, name: str, objects: Iterable[tuple[bytes, int]], end: int) -> None:
        """Note objects that are already durable. If we cannot, `catch_up` will find them."""
        rows = sorted((digest, name, offset) for digest, offset in objects)
        with contextlib.suppress(sqlite3.DatabaseError), self._db:
            self._db.executemany("INSERT OR REPLACE INTO objects VALUES (?, ?, ?)", rows)
            self._db.execute("INSERT OR REPLACE INTO packs VALUES (?, ?)", (name, end))
            self._empty = False

    def catch_up(self) -> None:
        """Index what live, killed and other hosts' runs have written."""
        indexed = dict(self._db.execute("SELECT name, indexed FROM packs"))
        for path in self._packs.glob("*.pack"):
            start = indexed.get(path.name, 0)
            with contextlib.suppress(OSError):  # It may have been pruned meanwhile.
                records = pack.records(path, start) if path.stat().st_size > start else iter(())
                while found := list(islice(records, BATCH)):
                    self.add(path.name, [(digest, offset) for digest, offset, _ in found], found[-1][2])

    def indexed(self, name: str) -> int:
        row = self._db.execute("SELECT indexed FROM packs WHERE name = ?", (name,)).fetchone()
        return int(row[0]) if row else 0

    def forget(self, name: str) -> None:
        """Its objects' rows stay until `tidy`: whoever finds one sees that the pack has gone."""
        with contextlib.suppress(sqlite3.DatabaseError), self._db:
            self._db.execute("DELETE FROM packs WHERE name = ?", (name,))

    def tidy(self) -> None:
        with contextlib.suppress(sqlite3.DatabaseError), self._db:
            self._db.execute("DELETE FROM objects WHERE pack NOT IN (SELECT name FROM packs)")

    def rebuild_in_memory(self) -> None:
        self._db.close()
        self._db = _connect(":memory:")
        self.catch_up()

    def close(self) -> None:
        self._db.close()


def _connect(path: Path | str) -> sqlite3.Connection:
    db = sqlite3.connect(path, timeout=BUSY_SECONDS)
    db.executescript(SCHEMA)
    return db
