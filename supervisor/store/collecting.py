"""Dropping the objects that nothing needs. Use it only while the pins are frozen."""

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from ..durable import writing
from . import pack, pins
from .index import Index


class Place(NamedTuple):
    digest: bytes
    offset: int
    size: int


class Collector:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        # In this order: a writer has its pins before it has a pack, and until its journal is complete.
        paths = sorted((folder / "packs").glob("*.pack"))
        self._growing, self.pinned = pins.in_use(folder)
        self.sizes: dict[bytes, int] = {}
        self._chunks: dict[bytes, bytes] = {}
        self._packs = {path: self._survey(path) for path in paths}

    def _survey(self, path: Path) -> list[Place]:
        places = []
        with open(path, "rb", 0) as file:
            for digest, kind, offset, size in pack.headers(file.fileno()):
                places.append(Place(digest, offset, size))
                self.sizes[digest] = size
                if kind == pack.CHUNKS and (record := pack.read_at(file.fileno(), offset)):
                    self._chunks[digest] = record.payload
        return places

    def with_chunks(self, digests: Iterable[bytes]) -> set[bytes]:
        found = set(digests)
        for digest in found & self._chunks.keys():
            found.update(pack.chunks_in(self._chunks[digest]))
        return found & self.sizes.keys()

    def sweep(self, needed: set[bytes], *, dry_run: bool) -> int:
        """Returns the bytes freed. What is needed is durable in a new pack before its old one goes."""
        freed = 0
        for draft in () if dry_run else (self._folder / "packs").glob(".*.draft"):
            draft.unlink()  # Of a prune that was killed.
        with contextlib.closing(Index(self._folder)) as index:
            # Those that need no room to be dropped come first.
            for path, places in sorted(self._packs.items(), key=lambda item: _bytes(item[1], needed)):
                size, kept = path.stat().st_size, [place for place in places if place.digest in needed]
                end = places[-1].offset + places[-1].size if places else 0
                # Past a damaged header there may be objects that the index can still find.
                if path.name in self._growing or (kept and kept == places) or index.indexed(path.name) > end:
                    continue
                if not dry_run:
                    if kept and not _copy(path, kept, index):
                        continue
                    path.unlink()
                    index.forget(path.name)
                freed += size - (len(pack.MAGIC) + _bytes(kept, needed) if kept else 0)
            if freed and not dry_run:
                index.tidy()
        return freed


def _bytes(places: list[Place], needed: set[bytes]) -> int:
    return sum(place.size for place in places if place.digest in needed)


def _copy(path: Path, places: list[Place], index: Index) -> bool:
    """False if the pack is damaged: it then stays as it is, for whoever wants to mend it."""
    new, offsets = path.with_name(f"{os.urandom(12).hex()}.pack"), []
    with contextlib.suppress(EOFError), open(path, "rb", 0) as old:
        with writing(new, mode=0o600) as file:
            end = file.write(pack.MAGIC)
            for place in places:
                if (record := pack.read_at(old.fileno(), place.offset)) is None:
                    raise EOFError
                offsets.append((place.digest, end))
                end += file.write(pack.encode(*record))
        index.add(new.name, offsets, end)
        return True
    return False
