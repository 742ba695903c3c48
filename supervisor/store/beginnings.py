"""How the last few objects began. A log is read at every command, and only its end need be hashed again."""

from collections import deque
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from _hashlib import HASH

MOST_OBJECTS = 8
MOST_CHUNKS = 16  # Larger files are read at most once a second.


class Chunk(NamedTuple):
    data: bytes
    digest: bytes
    so_far: "HASH"  # Of the object, up to this chunk's end.


class Beginnings:
    def __init__(self) -> None:
        self._known: deque[list[Chunk]] = deque(maxlen=MOST_OBJECTS)

    def take(self, first: bytes) -> list[Chunk]:
        for known in self._known:
            if known[0].data == first:
                self._known.remove(known)
                return known
        return []

    def keep(self, chunks: list[Chunk]) -> None:
        if chunks:
            self._known.appendleft(chunks)
