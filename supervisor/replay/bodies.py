"""The stored form of a model call's request or reply: what it adds to an earlier one.

    supervisor body 1 SP BASE SP SIZE LF FRAME

FRAME is one Zstandard frame whose raw dictionary is the body of the object BASE, or `-` for none. A base is always the
`request` of an entry of the same run, so whatever keeps the objects that a journal names keeps the bases too.
"""

import re
from collections import OrderedDict
from collections.abc import Iterable
from typing import NamedTuple

import zstandard

from .. import maxima
from ..store.reader import Damaged, Store

_HEAD = re.compile(rb"supervisor body 1 ([0-9a-f]{64}|-) (\d{1,10})\n")
REMEMBERED_BODIES = 64
REMEMBERED_BYTES = 128 * maxima.MIB
_PIECE = b"},"  # Cutting here keeps the pieces of a JSON text the same, whatever is put in before them.


class Body(NamedTuple):
    digest: str  # Of its object.
    data: bytes
    chain_bodies: int
    chain_bytes: int


def encode(data: bytes, base: Body | None) -> bytes:
    span = (len(data) + len(base.data if base else b"")).bit_length()
    # Zstandard indexes only as much of a dictionary as its tables can hold.
    tables = min(max(span - 3, 12), 23)
    settings = zstandard.ZstdCompressionParameters.from_level(
        3, window_log=max(span, 10), hash_log=tables, chain_log=tables, write_content_size=0
    )
    frame = zstandard.ZstdCompressor(compression_params=settings, dict_data=_dictionary(base)).compress(data)
    return b"supervisor body 1 %s %d\n%s" % (base.digest.encode() if base else b"-", len(data), frame)


def after(base: Body | None, digest: str, data: bytes) -> Body:
    return Body(digest, data, (base.chain_bodies if base else 0) + 1, (base.chain_bytes if base else 0) + len(data))


def _dictionary(base: Body | None) -> zstandard.ZstdCompressionDict | None:
    if base is None or not base.data:
        return None
    return zstandard.ZstdCompressionDict(base.data, dict_type=zstandard.DICT_TYPE_RAWCONTENT)


class Recent:
    """The latest request of each conversation under way, among which a new one finds its base."""

    def __init__(self) -> None:
        self._pieces: OrderedDict[Body, dict[int, int]] = OrderedDict()

    def base_for(self, data: bytes) -> Body | None:
        ours = _pieces(data)
        shared = {body: sum(ours[key] for key in ours.keys() & theirs) for body, theirs in self._pieces.items()}
        base = max(reversed(shared), key=shared.__getitem__, default=None)
        # One short of the limits, which leaves room for the reply.
        room = maxima.CHAIN_BYTES - len(data) - maxima.MODEL_BODY_BYTES
        return base if base and base.chain_bodies < maxima.CHAIN_BODIES - 1 and base.chain_bytes <= room else None

    def add(self, body: Body) -> None:
        ours = _pieces(body.data)
        for earlier, theirs in list(self._pieces.items()):
            if sum(theirs[key] for key in ours.keys() & theirs) > 0.99 * len(earlier.data):
                del self._pieces[earlier]
        self._pieces[body] = ours
        while _too_many(self._pieces):
            self._pieces.popitem(last=False)


def _pieces(data: bytes) -> dict[int, int]:
    return {hash(piece): len(piece) + len(_PIECE) for piece in data.split(_PIECE, 100_000)}


def _too_many(bodies: Iterable[Body]) -> bool:
    sizes = [len(body.data) for body in bodies]
    return len(sizes) > REMEMBERED_BODIES or (len(sizes) > 1 and sum(sizes) > REMEMBERED_BYTES)


class Bodies:
    """Reads them back. Reading a run's calls in their order rebuilds each body once."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._known: OrderedDict[str, Body] = OrderedDict()

    def read(self, digest: str) -> bytes:
        """Raises `Missing`."""
        chain, wanted, total = list[tuple[str, int, bytes]](), digest, 0
        while wanted != "-" and wanted not in self._known:
            stored = self._store.read(wanted, 2 * maxima.MODEL_BODY_BYTES)
            head = _HEAD.match(stored)
            if head is None:
                raise Damaged(f"{wanted} is not a model call's body in a format that this version knows")
            chain.append((wanted, size := int(head[2]), stored[head.end() :]))
            if (
                size > maxima.MODEL_BODY_BYTES
                or len(chain) > maxima.CHAIN_BODIES
                or (total := total + size) > maxima.CHAIN_BYTES
            ):
                raise Damaged(f"the store's copy of {digest} is larger than it may be")
            wanted = head[1].decode()
        body = self._known.get(wanted)
        if body:
            self._known.move_to_end(wanted)
        for name, size, frame in reversed(chain):
            body = self._known[name] = after(body, name, _expand(name, size, frame, body))
            while _too_many(self._known.values()):
                self._known.popitem(last=False)
        return body.data if body else b""


def _expand(digest: str, size: int, frame: bytes, base: Body | None) -> bytes:
    try:
        reader = zstandard.ZstdDecompressor(_dictionary(base), max_window_size=4 * maxima.MODEL_BODY_BYTES)
        data = reader.stream_reader(frame).read(size + 1)
    except zstandard.ZstdError:
        data = None
    if data is None or len(data) != size:
        raise Damaged(f"the store's copy of {digest} is damaged")
    return data
