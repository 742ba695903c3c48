"""Reading contents from the store, checked against their digests."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from hashlib import sha256
from pathlib import Path

from .. import limits
from ..errors import SupervisorError
from . import pack
from .index import FoundRecord, PackIndex
from .pack import CHUNK_BYTES as CHUNK_BYTES


class ContentMissing(SupervisorError):
    """The store has no undamaged copy of this content."""


class ContentDamaged(ContentMissing):
    """The store's copy of this content does not match its digest or its size."""


class Store:
    """A reader of the store. A `foreign` store is one from elsewhere, such as an export, and is never written to."""

    def __init__(self, folder: Path, *, foreign: bool = False) -> None:
        self.folder = folder
        self.foreign = foreign
        self._index = PackIndex(folder, foreign=foreign)
        self._packs_seen: list[str] | None = None  # When the index last caught up.
        self._rebuilt = foreign
        self._checked: dict[str, int] = {}  # The size of each object that passed `check`.

    def read(self, digest: str, max_bytes: int = limits.MAX_SIZE_BYTES) -> bytes:
        return b"".join(self.stream(digest, max_bytes))

    def stream(self, digest: str, max_bytes: int = limits.MAX_SIZE_BYTES) -> Iterator[bytes]:
        """Yield an object's content in parts, up to `max_bytes`. Each part is checked first, and the whole last."""
        hasher = sha256()
        for part in self._read_parts(digest):
            if part.record.kind != pack.CHUNKS:
                if (max_bytes := max_bytes - len(part.content)) < 0:
                    raise ContentDamaged(f"the store's copy of {digest} is larger than it may be")
                hasher.update(part.content)
                if not part.content:
                    break  # Only the empty object has an empty part. A forged list of millions would keep us busy.
                yield part.content
        if hasher.hexdigest() != digest:
            raise ContentDamaged(f"the store's copy of {digest} is damaged")

    def check(self, digest: str, max_bytes: int) -> None:
        """Raise as `stream` would. An object that has passed is not read again, since many runs share it."""
        if self._checked.get(digest, max_bytes + 1) > max_bytes:
            self._checked[digest] = sum(map(len, self.stream(digest, max_bytes)))

    def records(self, digest: str) -> Iterator[pack.PackRecord]:
        """Yield an object's records as they are stored: its chunks, if it has any, and then its own."""
        return (part.record for part in self._read_parts(digest))

    def _read_parts(self, digest: str) -> Iterator[FoundRecord]:
        found = self._read_record(bytes.fromhex(digest))
        if found.record.kind == pack.CHUNKS:
            yield from map(self._read_record, pack.chunk_digests(found.record.payload))
        yield found

    def _read_record(self, digest: bytes) -> FoundRecord:
        """Read an intact copy of one record, if any pack has one."""
        while not (found := self._index.read(digest)):
            if (packs := self._index.list_packs()) != self._packs_seen:  # If it changes again, a prune moved objects.
                self._packs_seen = packs
                self._index.catch_up()
            elif not self._rebuilt:
                self.check_packs(save_index=False)
                if self._index.read(digest):
                    self._index.save()
            else:
                raise ContentMissing(f"the store has no whole copy of {digest.hex()}")
        return found

    def check_packs(self, *, save_index: bool = True) -> dict[str, int]:
        """Read every record, and rebuild the index from the intact ones. Return each damaged pack's damaged bytes."""
        self._rebuilt = True
        damage = self._index.rebuild()
        for name in {*damage, *self._index.damaged_packs}:
            # A failing disk changes no file's times. This makes every scan cache that relies on the pack check it.
            with contextlib.suppress(OSError):
                os.utime(self.folder / "packs" / name)
        if save_index:
            self._index.save()
        return damage

    def close(self) -> None:
        self._index.close()


@dataclass
class StoreCheck:
    """The result of reading every object of a run. `verify --deep --json` prints these fields by name."""

    read: int = 0
    objects: int = 0
    withheld: int = 0  # Left out of an export on purpose.
    pruned: bool = False
    lost: list[bytes] = field(default_factory=list)
