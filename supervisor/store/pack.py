"""A pack: an append-only file of objects, written by one process."""

import contextlib
import os
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ..durable import open_regular

MAGIC = b"supervisor pack 1\n"
RAW, ZSTD, CHUNKS = 0, 1, 2
# The object's digest, its kind, the payload's length, and a CRC-32 of digest and payload.
HEADER = struct.Struct("<32sBII")
MOST_PAYLOAD_BYTES = 128 << 20  # The list of chunks of a file of 256 GiB.


class Record(NamedTuple):
    digest: bytes
    kind: int
    payload: bytes


def encode(digest: bytes, kind: int, payload: bytes) -> bytes:
    return HEADER.pack(digest, kind, len(payload), zlib.crc32(payload, zlib.crc32(digest))) + payload


def read_at(fd: int, offset: int) -> Record | None:
    """None where no whole, undamaged record starts."""
    header = os.pread(fd, HEADER.size, offset)
    if len(header) < HEADER.size:
        return None
    digest, kind, length, crc = HEADER.unpack(header)
    if length > MOST_PAYLOAD_BYTES or offset + HEADER.size + length > os.fstat(fd).st_size:
        return None
    payload = os.pread(fd, length, offset + HEADER.size)
    return Record(digest, kind, payload) if zlib.crc32(payload, zlib.crc32(digest)) == crc else None


def chunks_in(payload: bytes) -> Iterator[bytes]:
    return (payload[at : at + 32] for at in range(0, len(payload), 32))


def headers(fd: int) -> Iterator[tuple[bytes, int, int, int]]:
    """Digest, kind, offset and size of each record, without reading or checking its payload."""
    offset, end = len(MAGIC), os.fstat(fd).st_size
    while offset + HEADER.size <= end:
        digest, kind, length, _ = HEADER.unpack(os.pread(fd, HEADER.size, offset))
        if offset + HEADER.size + length > end or not any(digest):
            return
        yield digest, kind, offset, HEADER.size + length
        offset += HEADER.size + length


def records(path: Path, start: int) -> Iterator[tuple[bytes, int, int]]:
    """Digest, offset and end of each record from `start` on that is safely on disk."""
    with open(open_regular(path), "rb") as file:
        fd = file.fileno()
        size = os.fstat(fd).st_size
        if os.pread(fd, len(MAGIC), 0) != MAGIC:
            return
        with contextlib.suppress(OSError):  # A read-only disk has nothing to sync.
            os.fsync(fd)
        offset = max(start, len(MAGIC))
        while record := read_at(fd, offset):
            end = offset + HEADER.size + len(record.payload)
            if end > size:
                return
            yield record.digest, offset, end
            offset = end
