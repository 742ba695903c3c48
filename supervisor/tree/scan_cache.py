"""The last scan of a workspace, which lets the next run skip the files that have not changed."""

import contextlib
import os
import time
from collections.abc import Container
from hashlib import sha256
from itertools import islice
from pathlib import Path
from typing import Literal, NamedTuple

import zstandard
from msgspec import MsgspecError, msgpack

from .. import limits
from ..fs import read_file, write_file
from ..store.writer import StoreWriter
from .tree import Version

FILES_PER_BLOCK = 2000  # Only one block at a time is uncompressed.
Header = tuple[float, dict[str, str]]  # When the contents were last read back, and the signatures of their packs.
# Paths, their signatures, and a list for each field of their versions. As literals, the kinds take no memory.
Block = tuple[
    list[bytes], list[bytes], list[str], list[int], list[Literal["file", "exec", "link"]], list[int], list[bool]
]


class CachedFiles(NamedTuple):
    signatures: dict[bytes, bytes]
    versions: dict[bytes, Version]


class ScanCache:
    """One workspace's cache file: a list of compressed MessagePack values, first a `Header` and then each `Block`."""

    def __init__(self, store: StoreWriter, workspace: Path) -> None:
        # The key includes the host, because inode numbers and clocks differ between hosts.
        key = sha256(os.fsencode(f"{os.uname().nodename}\0{workspace}")).hexdigest()[:32]
        self._path = store.folder / "scans" / f"{key}.2"
        self._store = store
        self._read_back_at = time.time()

    def load(self) -> tuple[CachedFiles, bool]:
        """Return the cached files, and whether the store vouches for their `stored` flags without reading anything."""
        files = CachedFiles({}, {})
        try:
            header, *blocks = msgpack.decode(read_file(self._path, limits.GIB), type=list[bytes])
            read_back_at, packs = msgpack.decode(_decompress(header), type=Header)
            vouched = abs(time.time() - read_back_at) < limits.MAX_UNREAD_SECONDS
            for block in blocks:
                paths, signatures, *_ = columns = msgpack.decode(_decompress(block), type=Block)
                files.signatures.update(zip(paths, signatures, strict=True))
                files.versions.update(zip(paths, map(Version, *columns[2:]), strict=True))
            stored = (version.sha256 for version in files.versions.values() if version.stored)
            if vouched := vouched and self._store.reuse_unread(stored, packs):
                self._read_back_at = read_back_at
        except (OSError, ValueError, MsgspecError, zstandard.ZstdError):
            return CachedFiles({}, {}), False
        return files, vouched

    def save(self, files: CachedFiles, unverified: Container[bytes] = ()) -> None:
        """Save the files that have a verified signature. Call this only after the store has been synced to disk."""
        paths = (path for path in files.signatures if path not in unverified)
        compress = zstandard.ZstdCompressor(level=1, write_checksum=True).compress
        parts = [compress(msgpack.encode((self._read_back_at, self._store.relied_on)))]
        while some := list(islice(paths, FILES_PER_BLOCK)):
            fields = zip(*(files.versions[path] for path in some), strict=True)
            block = some, [files.signatures[path] for path in some], *fields
            parts.append(compress(msgpack.encode(block)))
        with contextlib.suppress(OSError):  # The cache only saves time, so a failure is harmless.
            self._path.parent.mkdir(exist_ok=True)
            write_file(self._path, msgpack.encode(parts))


def _decompress(data: bytes) -> bytes:
    stream = zstandard.ZstdDecompressor().decompressobj()
    content = stream.decompress(data)
    if not stream.eof:
        raise ValueError("it was cut short before its checksum")
    return content
