"""The last scan of a workspace, which lets the next run skip the files that have not changed."""

import contextlib
import os
import time
from hashlib import sha256
from pathlib import Path

import orjson
import zstandard

from .. import limits
from ..fs import read_file, write_file
from ..journal.values import from_name, to_name
from ..store.writer import StoreWriter
from .tree import Version

CachedFiles = dict[bytes, tuple[bytes, Version]]  # The signature and the version of each path.


class ScanCache:
    """One workspace's cache file. With the files, it holds the signatures of the packs that their contents are in."""

    def __init__(self, store: StoreWriter, workspace: Path) -> None:
        # The key includes the host, because inode numbers and clocks differ between hosts.
        key = sha256(os.fsencode(f"{os.uname().nodename}\0{workspace}")).hexdigest()[:32]
        self._path = store.folder / "scans" / f"{key}.1.zst"
        self._store = store
        self._read_back_at = time.time()

    def load(self) -> tuple[CachedFiles, bool]:
        """Return the cached files, and whether the store vouches for their `stored` flags without reading anything."""
        try:
            data = zstandard.ZstdDecompressor().decompressobj()
            read_back_at, packs, rows = orjson.loads(data.decompress(read_file(self._path, limits.GIB)))
            if not data.eof:
                raise ValueError  # It was cut short before its checksum.
            files = {from_name(name): (signature.encode(), Version(*rest)) for name, signature, *rest in rows}
            stored = (version.sha256 for _, version in files.values() if version.stored)
            recent = abs(time.time() - read_back_at) < limits.MAX_UNREAD_SECONDS
            if vouched := recent and self._store.reuse_unread(stored, packs):
                self._read_back_at = read_back_at
        except (OSError, ValueError, TypeError, AttributeError, zstandard.ZstdError):
            return {}, False
        return files, vouched

    def save(self, files: CachedFiles) -> None:
        """Save the files for later runs. Call this only after the store has been synced to disk."""
        rows = [(to_name(path), signature.decode(), *version) for path, (signature, version) in files.items()]
        with contextlib.suppress(OSError):  # The cache only saves time, so a failure is harmless.
            self._path.parent.mkdir(exist_ok=True)
            data = orjson.dumps([self._read_back_at, self._store.relied_on, rows])
            write_file(self._path, zstandard.ZstdCompressor(level=1, write_checksum=True).compress(data))
