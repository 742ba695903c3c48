"""Appends entries to a run's journal, and makes them durable."""

import contextlib
import os
import threading
import time
from collections.abc import Callable
from pathlib import Path

from ..errors import RecordingFailed
from ..fs import sync_folder, write_all
from ..locking import is_locked, lock_if_supported
from ..threads import start_thread
from . import chain
from .entries import EntryData, encode_data
from .reader import JournalReader
from .values import format_timestamp

SYNC_SECONDS = 0.4
SALT_BATCH_SIZE = 256
RESERVE = "reserve"
RESERVE_BYTES = 256 * 1024


class Journal:
    """The only writer of a journal. The file stays locked for as long as its run is alive.

    Entries are buffered for a moment. The stored contents that they refer to are synced before they are written.
    """

    def __init__(self, path: Path, sync_contents: Callable[[], None], *, resume: JournalReader | None = None) -> None:
        """Create the journal. With `resume`, continue a dead run's journal after the last entry that it has read."""
        self.path = path
        self.head = resume.head if resume else chain.GENESIS
        self.entries = resume.entries if resume else 0
        self.sync_output: Callable[[], None] = lambda: None  # Called regularly, even if there is no new entry.
        self._sync_contents = sync_contents
        self._lines: list[bytes] = []
        self._salts: list[str] = []
        self._latest = 0
        self._failure: RecordingFailed | None = None
        self._appending = threading.Lock()
        self._syncing = threading.Lock()
        self._closed = threading.Event()

        # Disk space for the closing entries and the verdict. It is released just before they are written.
        self._reserve = path.with_name(RESERVE)
        if resume is None:
            with open(self._reserve, "xb") as reserve:
                os.posix_fallocate(reserve.fileno(), 0, RESERVE_BYTES)
        self._fd = os.open(path, os.O_RDWR | os.O_APPEND | (0 if resume else os.O_CREAT | os.O_EXCL), 0o600)
        lock_if_supported(self._fd)
        sync_folder(path.parent)
        self._syncer = start_thread("journal", self._sync_periodically)

    def append(self, data: EntryData, observed: int | None = None) -> int:
        """Add an entry, and return its step. `observed` is when it happened, in nanoseconds, if that was earlier."""
        encoded = encode_data(data)
        with self._appending:
            self._salts = self._salts or os.urandom(16 * SALT_BATCH_SIZE).hex(" ", 16).split()
            self._latest = time.time_ns() if observed is None else max(observed, self._latest)
            seq, stamp = self.entries, format_timestamp(self._latest)
            _, self.head, line = chain.hash_and_format_line(
                encoded, self._salts.pop(), self.head, seq, stamp, data.TYPE
            )
            self._lines.append(line)
            self.entries += 1
        return seq

    def raise_if_failed(self) -> None:
        """Raise the error of an earlier write, which may have failed in the background."""
        if self._failure is not None:
            raise self._failure

    def sync(self) -> None:
        """Write the buffered entries, and wait until they are on disk."""
        with self._syncing:
            self.raise_if_failed()
            with self._appending:
                lines, self._lines = self._lines, []
            if not lines:
                return
            try:
                self._sync_contents()
                write_all(self._fd, b"".join(lines))
                os.fdatasync(self._fd)
            except RecordingFailed as error:
                self._failure = error
            except OSError as error:
                self._failure = RecordingFailed(f"cannot write {self.path}: {error.strerror}")
            self.raise_if_failed()

    def _sync_periodically(self) -> None:
        while not self._closed.wait(SYNC_SECONDS):
            with contextlib.suppress(RecordingFailed):
                self.sync()
            with contextlib.suppress(OSError):
                os.utime(self._fd)  # A heartbeat, from which recovery learns the time of a crash.
                self.sync_output()

    def truncate(self, whole_bytes: int) -> None:
        """Truncate the file after its last whole entry, so that nothing is appended to a torn line."""
        os.ftruncate(self._fd, whole_bytes)

    def resume_after_failure(self) -> int:
        """Continue from the last whole entry on disk after a failed write. Return how many entries were lost."""
        with self._syncing, self._appending:
            self.release_reserve()
            reader = JournalReader(self.path)
            for _ in reader.raw_entries():
                pass
            self.truncate(reader.whole_bytes)
            lost = self.entries - reader.entries
            self.head, self.entries, self._lines, self._failure = reader.head, reader.entries, [], None
            self._sync_contents = lambda: None
        return lost

    def release_reserve(self) -> None:
        """Free the disk space that was reserved for the closing entries and the verdict."""
        self._reserve.unlink(missing_ok=True)

    def close(self) -> None:
        self._closed.set()
        self._syncer.join()
        os.close(self._fd)


def is_being_written(path: Path) -> bool:
    """Return whether a live process holds the journal's lock."""
    with open(path, "rb") as file, contextlib.suppress(OSError):
        return is_locked(file.fileno())
    return False
