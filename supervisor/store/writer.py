"""Writing contents to the store, within one run's budget of bytes.

A copy that is already in the store is reused only if it was read back and found intact, by this writer or by an
earlier one since whose reading the pack has not been written to. Otherwise the content is stored again.
"""

import contextlib
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from hashlib import sha256
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import zstandard

from .. import limits
from ..errors import RecordingFailed
from ..fs import sync_folder, write_all
from . import pack
from .gc import Pins
from .index import PackIndex
from .pack import CHUNK_BYTES

if TYPE_CHECKING:
    from _hashlib import HASH

MAX_CACHED_OBJECTS = 8
MAX_CACHED_CHUNKS = 16  # Larger files need no cache, since they are read at most once a second.
BUFFER_BYTES = 1024 * 1024
MIN_COMPRESS_BYTES = 256
BURST = 64  # New objects in a row.
MAX_BURST_OBJECT_BYTES = 4096
MAX_UNINDEXED = 30_000
CATCH_UP_SECONDS = 5


class HashedChunk(NamedTuple):
    data: bytes
    digest: bytes
    hash_state: "HASH"  # The object's hash state at this chunk's end.


def split_into_chunks(data: bytes) -> Iterator[bytes]:
    return (data[start : start + CHUNK_BYTES] for start in range(0, len(data), CHUNK_BYTES))


class StoreWriter:
    """Appends one run's objects to a new pack. Only one thread may call `put`, but any may call `sync`."""

    def __init__(self, folder: Path, budget: int) -> None:
        self.folder = folder
        self.over_budget = False
        self.budget = budget  # What is left of it.
        self.relied_on: dict[str, str] = {}  # The signature of each pack, from when what we need of it was intact.
        self._packs = folder / "packs"
        if not self._packs.is_dir():
            self._packs.mkdir(parents=True, exist_ok=True)
            sync_folder(folder)
            sync_folder(folder.parent)
        self._index = PackIndex(folder)
        self._compress = zstandard.ZstdCompressor(level=1).compress
        self._caught_up = False

        self._files = contextlib.ExitStack()
        self._pinned: set[bytes] = set()
        self._new_in_a_row = 0
        # The first chunks of the latest objects. A log is read after every command, and only its end is hashed again.
        self._prefixes: deque[list[HashedChunk]] = deque(maxlen=MAX_CACHED_OBJECTS)
        self._lock = threading.Lock()
        self._unindexed: dict[bytes, int] = {}
        self._failure: RecordingFailed | None = None
        self._start_pack()

    def _start_pack(self) -> None:
        name = f"{os.urandom(12).hex()}.pack"
        self._pins = self._files.enter_context(contextlib.closing(Pins(self.folder, name)))
        with self._lock:
            self._name = name
            self._fd: int | None = None
            self._buffer = bytearray(pack.MAGIC)
            self._end = self._synced = len(pack.MAGIC)

    def put(self, data: bytes, *, always: bool = False) -> tuple[str, bool]:
        """Store `data`; return its digest and whether it was stored. `always` exempts our records from the budget."""
        if len(data) > CHUNK_BYTES:
            return self.put_chunks(split_into_chunks(data), always=always)
        digest = sha256(data).digest()
        return digest.hex(), self._put_blob(digest, data, always)

    def put_chunks(self, chunks: Iterable[bytes], *, always: bool = False) -> tuple[str, bool]:
        """Do the same as `put`, for content that is already split into chunks."""
        hasher, digests, stored = sha256(), [], True
        prefix: list[HashedChunk] = []
        for number, chunk in enumerate(chunks):
            if number == 0:
                prefix = self._pop_prefix(chunk)
            if number < len(prefix) and prefix[number].data == chunk:
                digests.append(prefix[number].digest)
                hasher = prefix[number].hash_state.copy()
                continue
            del prefix[number:]
            hasher.update(chunk)
            if stored:
                digests.append(sha256(chunk).digest())
                stored = self._put_blob(digests[-1], chunk, always)
            if stored and number < MAX_CACHED_CHUNKS:
                prefix.append(HashedChunk(chunk, digests[-1], hasher.copy()))
        if prefix:
            self._prefixes.appendleft(prefix)
        digest = hasher.digest()
        if stored and not self._find_and_pin(digest):
            self._buffer_record(digest, pack.CHUNKS, b"".join(digests))
        return digest.hex(), stored

    def _pop_prefix(self, first_chunk: bytes) -> list[HashedChunk]:
        """Remove and return the cached chunks of an object that starts with `first_chunk`, if there is one."""
        for prefix in self._prefixes:
            if prefix[0].data == first_chunk:
                self._prefixes.remove(prefix)
                return prefix
        return []

    def reuse(self, digest: str) -> bool:
        """Return whether the store has an intact copy of this object. If so, `prune` keeps it."""
        return self._find_and_pin(bytes.fromhex(digest))

    def reuse_unread(self, digests: Iterable[str], relied_on: Mapping[str, str]) -> bool:
        """Reuse the objects of an earlier writer, given its `relied_on`. Return False if any of those packs changed."""
        if not self._pins.add(bytes.fromhex("".join(digests)), lambda: self._are_unchanged(relied_on)):
            return False
        for name, signature in relied_on.items():
            self.relied_on.setdefault(name, signature)
        return True

    def _are_unchanged(self, signatures: Mapping[str, str]) -> bool:
        try:
            return all(pack.signature(os.stat(f"{self._packs}/{name}")) == old for name, old in signatures.items())
        except OSError:
            return False

    def _find_and_pin(self, digest: bytes, *, is_chunk: bool = False) -> bool:
        """Return whether the store has an intact copy of this object, with all its chunks, and pin it."""
        if digest in self._unindexed or digest in self._pinned:
            return True
        found = self._index.read(digest)
        if found is None:
            return False
        if found.record.kind == pack.CHUNKS and found.record.payload:
            chunks = pack.chunk_digests(found.record.payload)
            if is_chunk or not all(self._find_and_pin(chunk, is_chunk=True) for chunk in chunks):
                return False
        if not self._pins.add(digest, lambda: os.path.exists(f"{self._packs}/{found.pack}")):
            return False
        if found.pack != self._name:
            self.relied_on.setdefault(found.pack, pack.signature(found.status))
        if len(self._pinned) >= MAX_UNINDEXED:
            self._pinned.clear()
        self._pinned.add(digest)
        return True

    def wait_for_prune(self, on_wait: Callable[[], None]) -> None:
        """Give a prune time to end. While one is under way nothing can be reused, so all would be stored again."""
        deadline = time.monotonic() + limits.MAX_PRUNE_WAIT_SECONDS
        while self._pins.are_frozen() and time.monotonic() < deadline:
            on_wait()
            time.sleep(0.05)

    def catch_up(self) -> None:
        """Learn of the packs that the index lacks, as after its loss, so that their contents are not stored again."""
        if not self._caught_up:
            self._caught_up = True
            self._index.catch_up(live=False, seconds=CATCH_UP_SECONDS)

    def _put_blob(self, digest: bytes, data: bytes, always: bool) -> bool:
        """Store one chunk or small object unless it is there already. Return False if it exceeds the budget."""
        # An index lookup takes longer than writing a small object, so a burst of new ones skips most lookups.
        in_burst = len(data) < MAX_BURST_OBJECT_BYTES and self._new_in_a_row > BURST and self._new_in_a_row % BURST
        if digest in self._unindexed:
            return True
        if self._end + len(data) > CHUNK_BYTES:
            self.catch_up()  # Not sooner: it looks at every pack, and most runs store little.
        if not in_burst and self._find_and_pin(digest, is_chunk=True):
            self._new_in_a_row = 0
            return True
        self._new_in_a_row += 1
        if not always:
            if len(data) > self.budget:
                self.over_budget = True
                return False
            self.budget -= len(data)
        if len(data) >= MIN_COMPRESS_BYTES and len(packed := self._compress(data)) < len(data):
            self._buffer_record(digest, pack.ZSTD, packed)
        else:
            self._buffer_record(digest, pack.RAW, data)
        return True

    def _buffer_record(self, digest: bytes, kind: int, payload: bytes) -> None:
        record = pack.encode(digest, kind, payload)
        with self._lock:
            self._unindexed[digest] = self._end
            self._buffer += record
            self._end += len(record)
            if len(self._buffer) > BUFFER_BYTES:
                self._flush()
        if len(self._unindexed) >= MAX_UNINDEXED:
            self.publish()

    def _flush(self) -> int:
        """Write the buffer to the pack, creating that if needed, and return the pack's descriptor."""
        if self._failure is not None:
            raise self._failure  # Records after a partly written one could never be found.
        try:
            if self._fd is None:
                self._fd = os.open(self._packs / self._name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
                self._files.callback(os.close, self._fd)
                sync_folder(self._packs)
            # If someone else has written to our pack, its signature stays behind, so that later runs check it.
            untouched = self.relied_on.get(self._name) in (None, pack.signature(os.fstat(self._fd)))
            write_all(self._fd, self._buffer)
            if untouched:
                self.relied_on[self._name] = pack.signature(os.fstat(self._fd))
        except OSError as error:
            raise self._record_failure(error) from None
        self._buffer = bytearray()
        return self._fd

    def _record_failure(self, error: OSError) -> RecordingFailed:
        self._failure = RecordingFailed(f"cannot write to the store in {self.folder}: {error.strerror}")
        return self._failure

    def sync(self) -> None:
        with self._lock:
            end = self._end
            if end == self._synced:
                return
            fd = self._flush()
        try:
            os.fdatasync(fd)
        except OSError as error:
            raise self._record_failure(error) from None
        with self._lock:
            if fd == self._fd:
                self._synced = max(self._synced, end)

    def publish(self) -> None:
        """Sync our objects and add them to the index, so that other runs can reuse them."""
        if self._unindexed:
            self.sync()
            self._index.add(self._name, self._unindexed.items(), self._end)
            self._unindexed = {}

    def finish_pack(self) -> None:
        """Publish, and continue in a new pack. A run that relies on a pack that still grows has to read it back."""
        self.publish()
        if self._fd is not None:
            self._start_pack()

    def close(self) -> None:
        """Release the files without syncing or indexing. Call `publish` first."""
        self._index.close()
        self._files.close()
