"""Garbage collection of the store, which is safe while runs are writing.

A writer pins each existing object that it reuses, since no journal may name it yet. Pinned objects are kept.
"""

import contextlib
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from ..errors import UsageError
from ..fs import atomic_writer, is_still_at, write_all
from ..locking import is_locked, lock, lock_if_supported, try_lock_once, unlock
from . import pack
from .index import PackIndex
from .pack import PackEntry, PackReader


class Pins:
    """The objects that one writer has pinned: a file of digests, named after its pack and locked while it lives."""

    def __init__(self, store: Path, pack: str) -> None:
        self._path = store / "pins" / pack
        self._path.parent.mkdir(exist_ok=True)
        self._store_lock = _open_store_lock(store)
        while True:
            self._fd = os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o600)
            lock_if_supported(self._fd)  # Without locks, `prune` refuses to run.
            if is_still_at(self._fd, self._path):  # Otherwise a prune deleted it before we had locked it.
                break
            os.close(self._fd)
        self._failed = False

    def add(self, digests: bytes, exists: Callable[[], bool]) -> bool:
        """Pin objects, and return whether they exist and will be kept. During a prune, return False without waiting."""
        try:
            if not try_lock_once(self._store_lock, shared=True):
                return False
        except OSError:
            return exists()
        try:
            if self._failed or not exists():
                return False
            write_all(self._fd, digests)
            # On NFS, taking a lock flushes what was written to the server.
            lock(self._fd)
        except OSError:
            self._failed = True  # After a partly written digest, later ones would be misaligned.
        finally:
            unlock(self._store_lock)
        return not self._failed

    def are_frozen(self) -> bool:
        """Return whether a prune is under way, so that `add` would fail."""
        try:
            return is_locked(self._store_lock)
        except OSError:
            return False

    def close(self) -> None:
        self._path.unlink(missing_ok=True)
        os.close(self._fd)
        os.close(self._store_lock)


def _open_store_lock(store: Path) -> int:
    return os.open(store / "lock", os.O_RDWR | os.O_CREAT, 0o600)


@contextlib.contextmanager
def freeze_pins(store: Path) -> Iterator[None]:
    """Lock the store, so that no writer can pin another object during the `with` block."""
    store_lock = _open_store_lock(store)
    try:
        try:
            lock(store_lock)
        except OSError as error:
            raise UsageError(f"cannot lock {store} ({error.strerror}), so pruning could harm a live run.") from None
        yield
    finally:
        os.close(store_lock)


def _collect_live_pins(store: Path) -> tuple[set[str], set[bytes]]:
    """Return the packs that are being written, and the pinned digests. Delete the pin files of dead writers."""
    packs, digests = set(), set[bytes]()
    for path in (store / "pins").glob("*"):
        with contextlib.suppress(FileNotFoundError), open(path, "r+b") as file:
            if try_lock_once(file.fileno()):
                path.unlink()
            else:
                packs.add(path.name)
                digests.update(iter(lambda: file.read(32), b""))
    return packs, digests


class GarbageCollector:
    """Deletes the objects that nothing needs. Use it only inside `freeze_pins`."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        # List packs before pins: a writer has its pins from before it has a pack until its journal is complete.
        paths = sorted((folder / "packs").glob("*.pack"))
        self._live_packs, self.pinned = _collect_live_pins(folder)
        self.sizes: dict[bytes, int] = {}
        self._chunks: dict[bytes, bytes] = {}
        self._packs: dict[Path, list[PackEntry]] = {}
        for path in paths:
            with contextlib.suppress(OSError), PackReader(path) as reader:
                entries = [entry for entry in reader.list_records() if self._add_entry(reader, entry)]
                if entries or pack.MAGIC.startswith(os.pread(reader.fd, len(pack.MAGIC), 0)):
                    self._packs[path] = entries  # Any other file is not ours to delete: it may be of a newer format.

    def _add_entry(self, reader: PackReader, entry: PackEntry) -> bool:
        """Remember a record's size and chunks. Return False if it may be a list of chunks, and is damaged."""
        length = entry.size - pack.HEADER.size
        if entry.kind == pack.CHUNKS or (length % 32 == 0 and length != pack.CHUNK_BYTES):
            if not (found := reader.read(entry.offset)):
                return False
            if entry.kind == pack.CHUNKS:
                self._chunks[entry.digest] = self._chunks.get(entry.digest, b"") + found[0].payload
        self.sizes[entry.digest] = entry.size
        return True

    def with_chunks(self, digests: Iterable[bytes]) -> set[bytes]:
        """Return these digests and those of their chunks, whether or not the store has them."""
        found = set(digests)
        for digest in found & self._chunks.keys():
            found.update(pack.chunk_digests(self._chunks[digest]))
        return found

    def sweep(self, needed: set[bytes], *, dry_run: bool) -> int:
        """Delete all but `needed`, and return the bytes freed. A pack goes only once its needed objects are copied."""
        freed = 0
        for temporary in () if dry_run else (self._folder / "packs").glob(".*.draft"):
            temporary.unlink()  # Left by a prune that was killed.
        packs = {path: entries for path, entries in self._packs.items() if path.name not in self._live_packs}
        chosen = _choose_among_copies(packs, needed)
        keeping = {
            path: [it for it in entries if it.digest in needed and chosen.get(it.digest, (path, it)) == (path, it)]
            for path, entries in packs.items()
        }
        with contextlib.closing(PackIndex(self._folder)) as index:
            for path, kept in () if dry_run else keeping.items():
                if moved := [(entry.digest, entry.offset) for entry in kept if entry.digest in chosen]:
                    index.add(path.name, moved, None)
            # Start with the packs that need the least copying, since the disk may be full.
            for path, kept in sorted(keeping.items(), key=lambda item: _pack_bytes(item[1])):
                size = path.stat().st_size
                if kept and size == _pack_bytes(kept):
                    continue
                if not dry_run:
                    if kept and not _copy_records(path, kept, index):
                        continue
                    path.unlink()
                    index.remove_pack(path.name)
                freed += size - _pack_bytes(kept)
            if freed and not dry_run:
                index.catch_up()
                index.remove_stale_rows()
        for note in () if dry_run or self._live_packs else (self._folder / "secrets").glob("[0-9a-f]" * 64 + ".*"):
            if (digest := bytes.fromhex(note.name[:64])) in self.sizes and digest not in needed:
                note.unlink()  # It says where a secret lay in a deleted object.
        return freed


def _pack_bytes(entries: list[PackEntry]) -> int:
    return len(pack.MAGIC) + sum(entry.size for entry in entries) if entries else 0


def _choose_among_copies(packs: dict[Path, list[PackEntry]], needed: set[bytes]) -> dict[bytes, tuple[Path, PackEntry]]:
    """Pick an intact copy of each content that is stored more than once, as after damage or by runs side by side."""
    copies = Counter(entry.digest for entries in packs.values() for entry in entries if entry.digest in needed)
    chosen: dict[bytes, tuple[Path, PackEntry]] = {}
    for path, entries in packs.items():
        with PackReader(path) as reader:
            for entry in entries:
                wanted = copies[entry.digest] > 1 and entry.digest not in chosen and entry.kind != pack.CHUNKS
                if wanted and reader.read(entry.offset):
                    chosen[entry.digest] = path, entry
    return chosen


def _copy_records(path: Path, entries: list[PackEntry], index: PackIndex) -> bool:
    """Copy these records to a new pack. If one is damaged, return False, so that the pack is kept for repair."""
    new, offsets = path.with_name(f"{os.urandom(12).hex()}.pack"), []
    with contextlib.suppress(EOFError), PackReader(path) as old:
        with atomic_writer(new, mode=0o600) as file:
            end = file.write(pack.MAGIC)
            for entry in entries:
                if (found := old.read(entry.offset)) is None:
                    raise EOFError
                offsets.append((entry.digest, end))
                end += file.write(pack.encode(*found[0]))
        index.add(new.name, offsets, end)
        return True
    return False
