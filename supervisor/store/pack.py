"""Packs. A pack is an append-only file of records, written by one process. Each record can be checked by itself."""

import os
import re
import struct
import zlib
from collections.abc import Iterator
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

import zstandard

MAGIC = b"supervisor pack 1\n"
RAW, ZSTD, CHUNKS = 0, 1, 2
# The object's digest, its kind, the payload's length, and a CRC-32 of digest and payload.
HEADER = struct.Struct("<32sBII")
CHUNK_BYTES = 64 * 1024
MAX_PAYLOAD_BYTES = 128 << 20  # Enough to list the chunks of a file of 256 GiB.
SEARCH_BYTES = 1 << 20
# A kind and a length that fit each other, after a digest that does not end in zeros.
_KIND_AND_LENGTH = re.compile(
    rb"(?s)(?<!\0{4})(?=[\0\x01](?:..\0\0|\0\0\x01\0)|\x02[\0\x20\x40\x60\x80\xa0\xc0\xe0]..\0)"
)


class PackRecord(NamedTuple):
    digest: bytes
    kind: int
    payload: bytes


class PackEntry(NamedTuple):
    """Where a record is in its pack."""

    digest: bytes
    kind: int
    offset: int
    size: int  # With its header.

    @property
    def end(self) -> int:
        return self.offset + self.size


def encode(digest: bytes, kind: int, payload: bytes) -> bytes:
    """Return the bytes of a pack record: a header with a checksum, and then the payload."""
    return HEADER.pack(digest, kind, len(payload), zlib.crc32(payload, zlib.crc32(digest))) + payload


def signature(status: os.stat_result) -> str:
    """Encode the stat fields that change with any write to a pack."""
    return f"{status.st_ino:x} {status.st_size:x} {status.st_mtime_ns:x} {status.st_ctime_ns:x}"


def chunk_digests(payload: bytes) -> Iterator[bytes]:
    """Yield the digests in the payload of a CHUNKS record."""
    return (payload[start : start + 32] for start in range(0, len(payload), 32))


class PackReader:
    """An open pack. Only one thread may use it."""

    def __init__(self, path: Path, zstd: zstandard.ZstdDecompressor | None = None) -> None:
        self.fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
        self.status = os.fstat(self.fd)
        self._zstd = zstd or zstandard.ZstdDecompressor()

    def __enter__(self) -> "PackReader":
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self.fd)

    def read(self, offset: int) -> tuple[PackRecord, bytes] | None:
        """Return the record at `offset` and its content, or None unless an intact record starts there."""
        header = self._read_bytes(offset, HEADER.size)
        if len(header) < HEADER.size:
            return None
        digest, kind, length, crc = HEADER.unpack(header)
        if length > MAX_PAYLOAD_BYTES or offset + HEADER.size + length > self.status.st_size:
            return None
        record = PackRecord(digest, kind, self._read_bytes(offset + HEADER.size, length))
        if zlib.crc32(record.payload, zlib.crc32(digest)) != crc or (content := self._decode(record)) is None:
            return None
        return record, content

    def _read_bytes(self, offset: int, length: int) -> bytes:
        try:
            return os.pread(self.fd, length, offset)
        except OSError:
            return b""  # A bad sector is damage like any other.

    def _decode(self, record: PackRecord) -> bytes | None:
        """Return the content that matches a record's digest, or None. A list of chunks has an empty one."""
        digest, kind, payload = record
        if kind == CHUNKS:
            # The checksum does not cover the kind, so this may be a record of another kind.
            is_content = any(self._decode(PackRecord(digest, other, payload)) for other in (RAW, ZSTD))
            return None if is_content or len(payload) % 32 else b""
        try:
            content = self._zstd.stream_reader(payload).read(CHUNK_BYTES) if kind == ZSTD else payload
        except zstandard.ZstdError:
            return None
        return content if kind in (RAW, ZSTD) and sha256(content).digest() == digest else None

    def _read_header(self, offset: int) -> PackEntry | None:
        header = self._read_bytes(offset, HEADER.size)
        if len(header) < HEADER.size:
            return None
        digest, kind, length, _ = HEADER.unpack(header)
        plausible = any(digest) and kind <= CHUNKS and length <= (MAX_PAYLOAD_BYTES if kind == CHUNKS else CHUNK_BYTES)
        return PackEntry(digest, kind, offset, HEADER.size + length) if plausible else None

    def list_records(self, start: int = 0) -> list[PackEntry]:
        """List the records by their headers alone. If those do not add up to the file's size, list the intact ones."""
        entries, offset = [], max(start, len(MAGIC))
        while entry := self._read_header(offset):
            entries.append(entry)
            offset = entry.end
        return entries if offset == self.status.st_size else list(self.intact_records(start))

    def intact_records(self, start: int = 0, *, past_damage: bool = True) -> Iterator[PackEntry]:
        """Read and check every record from `start` on, and yield the intact ones."""
        offset = max(start, len(MAGIC))
        while offset < self.status.st_size:
            if found := self.read(offset):
                digest, kind, payload = found[0]
                yield PackEntry(digest, kind, offset, HEADER.size + len(payload))
                offset += HEADER.size + len(payload)
            elif past_damage:
                offset = self._skip_damage(offset)
            else:
                return

    def _skip_damage(self, offset: int) -> int:
        """Return the offset of the first intact record after the damaged one at `offset`, or else the file's size."""
        entry, size = self._read_header(offset), self.status.st_size
        unfinished = entry if entry and entry.kind != CHUNKS and entry.end > size else None
        for start in range(offset + 1, size, SEARCH_BYTES):
            for match in _KIND_AND_LENGTH.finditer(self._read_bytes(start, SEARCH_BYTES + HEADER.size), 32):
                candidate = start + match.start() - 32
                if self.read(candidate) and (unfinished is None or self._ends_at(unfinished, candidate)):
                    return candidate
        return size

    def _ends_at(self, entry: PackEntry, end: int) -> bool:
        """Whether only the record's length is wrong. If it was cut short, what looks like a record is its content."""
        start = entry.offset + HEADER.size
        payload = self._read_bytes(start, max(end - start, 0))
        return self._decode(PackRecord(entry.digest, entry.kind, payload)) is not None
