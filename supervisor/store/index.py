"""The index of the packs. It is only a hint: whoever follows it checks the record that it leads to."""

import contextlib
import os
import sqlite3
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

import zstandard

from ..fs import scan_folder
from .pack import MAGIC, PackReader, PackRecord

SCHEMA = """
CREATE TABLE IF NOT EXISTS objects (digest BLOB PRIMARY KEY, pack TEXT, offset INTEGER) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS packs (name TEXT PRIMARY KEY, indexed INTEGER) WITHOUT ROWID;
"""
BUSY_SECONDS = 60
# What sqlite3 raises for a damaged file. The last two are for text that is not UTF-8, and for an absurd length.
ERRORS = (sqlite3.Error, UnicodeDecodeError, MemoryError)
# These are caused by the disk or by another process, so the file itself may be intact.
TRANSIENT_ERRORS = ("locked", "disk is full", "unable to open")


class FoundRecord(NamedTuple):
    record: PackRecord
    content: bytes  # Empty for a list of chunks.
    pack: str
    status: os.stat_result  # Of the pack, before the record was read.


class PackIndex:
    """One host's cache of which pack holds each object. A damaged one is replaced as soon as that is noticed."""

    def __init__(self, store: Path, *, foreign: bool = False) -> None:
        """Open the index. For a `foreign` store, as in an export, use a temporary one and ignore any that is there."""
        self.damaged_packs: set[str] = set()  # In which `read` did not find what the index promised.
        self._store = store
        self._packs = store / "packs"
        self._foreign = foreign
        self._zstd = zstandard.ZstdDecompressor()
        # One file for each host: SQLite must not be shared over NFS.
        self._path = store / f"index-{quote(os.uname().nodename, safe='')}.sqlite"
        self._replaced = foreign
        self._db, self._file_id = _connect(""), _file_id(self._path)
        try:
            self._db = self._db if foreign else _connect(self._path)
        except ERRORS as error:
            self._replace_if_damaged(error)  # If it is not, the temporary one serves, as on a full or read-only disk.
        self._empty = not self._query("SELECT 1 FROM objects LIMIT 1")

    def _query(self, sql: str, *values: object) -> list[Any]:
        while True:
            try:
                return self._db.execute(sql, values).fetchall()
            except ERRORS as error:
                if not self._replace_if_damaged(error):
                    return []

    def _change(self, *statements: tuple[str, list[tuple[object, ...]]]) -> None:
        """Run statements as one transaction. If that fails, `catch_up` finds the records later."""
        try:
            with self._db:
                for sql, rows in statements:
                    self._db.executemany(sql, rows)
            self._empty = False
        except ERRORS as error:
            if self._replace_if_damaged(error):
                self._change(*statements)

    def _replace_if_damaged(self, error: Exception) -> bool:
        """Start a new index from the packs' headers, and return whether that was done. It is done only once."""
        transient = any(words in str(error) for words in TRANSIENT_ERRORS)
        if transient or self._replaced or not os.access(self._path, os.W_OK):
            return False
        self._db.close()
        if _file_id(self._path) != self._file_id:  # Another process has replaced it, so use that one.
            with contextlib.suppress(*ERRORS):
                self._file_id, self._db = _file_id(self._path), _connect(self._path)
                return True
        self._db = _connect("")
        self.save()
        self.catch_up()
        return True

    def save(self) -> None:
        """Replace the file with the temporary index that is in use, if the disk allows."""
        if self._replaced:
            return
        self._replaced = True
        with contextlib.suppress(OSError, *ERRORS):
            for path in (self._path, Path(f"{self._path}-journal")):
                path.unlink(missing_ok=True)
            self._db.backup(saved := _connect(self._path))
            self._db.close()
            self._db = saved

    def read(self, digest: bytes) -> FoundRecord | None:
        """Read an object's own record and check it. Return None unless the index leads to an intact one."""
        rows = [] if self._empty else self._query("SELECT pack, offset FROM objects WHERE digest = ?", digest)
        for name, offset in rows:
            # The pack may have been pruned, and a damaged row may hold anything.
            with contextlib.suppress(OSError, ValueError, TypeError), self._open(name) as pack:
                if (found := pack.read(offset)) and found[0].digest == digest:
                    return FoundRecord(*found, name, pack.status)
                self.damaged_packs.add(name)
        return None

    def _open(self, name: str) -> PackReader:
        return PackReader(self._packs / os.path.basename(name), self._zstd)

    def add(self, name: str, objects: Iterable[tuple[bytes, int]], end: int | None) -> None:
        """Index objects that are on disk in the pack `name`, which is then indexed up to `end` if that is given."""
        self._change(
            ("INSERT OR REPLACE INTO objects VALUES (?, ?, ?)", sorted((it, name, offset) for it, offset in objects)),
            ("INSERT OR REPLACE INTO packs VALUES (?, ?)", [] if end is None else [(name, end)]),
        )

    def catch_up(self, *, live: bool = True, seconds: float = float("inf")) -> None:
        """Index the records that are not indexed yet: those of killed runs, of other hosts and of `live` runs."""
        indexed = {name: end for name, end in self._query("SELECT name, indexed FROM packs") if isinstance(end, int)}
        deadline, names = time.monotonic() + seconds, self.list_packs()
        # A writer has its file of pins from before it has a pack.
        growing = {entry.name for entry in scan_folder(self._store / "pins")}
        for name in names if live else [name for name in names if name not in growing]:
            with contextlib.suppress(OSError):  # It may have been pruned meanwhile.
                if os.stat(f"{self._packs}/{name}").st_size > (start := indexed.get(name, 0)):
                    self._index_pack(name, start, growing=name in growing)
                    if time.monotonic() > deadline:
                        return

    def _index_pack(self, name: str, start: int, *, growing: bool) -> None:
        with self._open(name) as pack:
            with contextlib.suppress(OSError):  # A read-only disk has nothing to sync.
                os.fsync(pack.fd)
            # Searching a pack from elsewhere for records could be made to take very long.
            entries = list(pack.intact_records(past_damage=False)) if self._foreign else pack.list_records(start)
        end = (entries[-1].end if entries else start) if growing else pack.status.st_size
        self.add(name, ((entry.digest, entry.offset) for entry in entries), end)

    def rebuild(self) -> dict[str, int]:
        """Switch to a temporary index of only the intact records. Return how many other bytes each pack has, if any."""
        self._db.close()
        self._db, damage = _connect(""), {}
        for name in self.list_packs():
            growing = (self._store / "pins" / name).exists()
            with contextlib.suppress(OSError), self._open(name) as pack:
                entries = list(pack.intact_records())
                end = (entries[-1].end if entries else 0) if growing else pack.status.st_size
                self.add(name, ((entry.digest, entry.offset) for entry in entries), end)
                if (unreadable := end - len(MAGIC) - sum(entry.size for entry in entries)) > 0:
                    damage[name] = unreadable
        return damage

    def list_packs(self) -> list[str]:
        return sorted(entry.name for entry in scan_folder(self._packs) if entry.name.endswith(".pack"))

    def remove_pack(self, name: str) -> None:
        """Unlist a pack. Its objects' rows stay until `remove_stale_rows`; a reader notices that the pack is gone."""
        self._change(("DELETE FROM packs WHERE name = ?", [(name,)]))

    def remove_stale_rows(self) -> None:
        self._change(("DELETE FROM objects WHERE pack NOT IN (SELECT name FROM packs)", [()]))

    def close(self) -> None:
        self._db.close()


def _file_id(path: Path) -> int | None:
    try:
        return path.stat().st_ino
    except OSError:
        return None


def _connect(path: Path | str) -> sqlite3.Connection:
    db = sqlite3.connect(path, timeout=BUSY_SECONDS)
    db.executescript(SCHEMA)
    return db
