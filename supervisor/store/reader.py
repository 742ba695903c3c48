"""Getting contents back. Nothing is returned that does not match its digest."""

import contextlib
import sqlite3
from collections.abc import Iterator
from hashlib import sha256
from pathlib import Path

import zstandard

from ..errors import SupervisorError
from . import pack
from .index import Index

CHUNK_BYTES = 64 * 1024


class Missing(SupervisorError):
    """The store does not have this content, or has it damaged."""


class Store:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._index = Index(folder)
        self._zstd = zstandard.ZstdDecompressor()
        # What to try, each once, when an object is not where the index says.
        self._remedies = [self._index.catch_up, self._index.rebuild_in_memory]

    def read(self, digest: str) -> bytes:
        return b"".join(self.stream(digest))

    def stream(self, digest: str) -> Iterator[bytes]:
        """Raises `Missing`, at the latest after the last part."""
        record = self._record(bytes.fromhex(digest))
        parts: Iterator[pack.Record] = iter([record])
        if record.kind == pack.CHUNKS:
            listed = record.payload
            parts = (self._record(listed[at : at + 32]) for at in range(0, len(listed), 32))
        whole = sha256()
        for part in parts:
            data = self._expand(part)
            whole.update(data)
            yield data
        if whole.hexdigest() != digest:
            raise Missing(f"the store's copy of {digest} is damaged")

    def _expand(self, record: pack.Record) -> bytes:
        if record.kind != pack.ZSTD:
            return record.payload
        try:
            return self._zstd.stream_reader(record.payload).read(CHUNK_BYTES)
        except zstandard.ZstdError:
            return b""

    def _record(self, digest: bytes) -> pack.Record:
        while True:
            if place := self._index.find(digest):
                with contextlib.suppress(OSError), open(self.folder / "packs" / place[0], "rb", 0) as file:
                    record = pack.read_at(file.fileno(), place[1])
                    if record is not None and record.digest == digest:
                        return record
            if not self._remedies:
                raise Missing(f"the store in {self.folder} has no whole copy of {digest.hex()}")
            with contextlib.suppress(sqlite3.DatabaseError):
                self._remedies.pop(0)()

    def close(self) -> None:
        self._index.close()
