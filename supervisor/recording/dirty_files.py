"""Track the files that may differ from the journal, and decide when to read each."""

import contextlib
import os
import stat
import threading
import time
from collections.abc import Callable, Container
from dataclasses import dataclass

from .. import limits
from ..threads import try_start_thread
from ..tree import disk
from ..tree.disk import FileReplaced, ReadResult, SafeDisk, read_version, stat_signature
from ..tree.index import Change, TreeIndex
from .open_files import OpenFiles

OPEN_FILE_SECONDS = 0.4  # Between readings of a file that is still open.
OPENING_SECONDS = 0.02  # An `open` has returned once its file has existed for this long.
SETTLED_SECONDS = 2.0  # A file above `record.keep` is hashed once it has not changed for this long.
HINT_SECONDS = 0.15  # A change that the watcher found waits this long for the tracer to name its command.
RECHECK_BYTES = 32 * limits.MIB  # While hashing, check this often that the file has not changed.
# Large files that change only in part, such as logs, are read again at this rate, all together: 1% of a core.
REREAD_BYTES_PER_SECOND = 4 * limits.MIB
# A search for open files that takes longer than this is followed by a pause, as a multiple of its duration.
QUICK_SEARCH_SECONDS, SEARCH_PAUSE_FACTOR = 0.003, 20


class BackgroundHasher:
    """Hashes files above `record.keep` in a thread, one at a time, so that a checkpoint never stalls the agent."""

    def __init__(self, workspace: SafeDisk) -> None:
        self._disk = workspace
        self._results: dict[bytes, tuple[bytes, ReadResult | OSError]] = {}
        self._thread: threading.Thread | None = None
        self._closed = False

    @property
    def is_busy(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def start(self, path: bytes, status: os.stat_result) -> bool:
        """Start hashing a file in this state. Return False if that must be tried again later."""
        if self.is_busy or path in self._results:
            return False
        self._thread = try_start_thread("hasher", lambda: self._hash_unless_changed(path, status))
        return self._thread is not None

    def pop_result(self, path: bytes, status: os.stat_result) -> ReadResult | None:
        """Return the hash of the file in this state, if it is ready. Raises OSError if the file could not be read."""
        signature, result = self._results.pop(path, (None, None))
        if signature != stat_signature(status):
            return None
        if isinstance(result, OSError):
            raise result
        return result

    def _hash_unless_changed(self, path: bytes, status: os.stat_result) -> None:
        signature, unchecked = stat_signature(status), 0

        def on_progress(count: int) -> None:
            nonlocal unchecked
            unchecked += count
            if unchecked >= RECHECK_BYTES:
                unchecked, now = 0, self._disk.status(path)
                if self._closed or now is None or stat_signature(now) != signature:
                    raise FileReplaced

        try:
            self._results[path] = signature, read_version(self._disk, path, status, None, on_progress)
        except FileReplaced:
            pass
        except OSError as error:
            self._results[path] = signature, error

    def finish(self, check_cancelled: Callable[[], None]) -> None:
        """Wait for the file that is being hashed."""
        while self.is_busy:
            check_cancelled()
            time.sleep(0.01)

    def close(self) -> None:
        self._closed = True
        if self._thread:
            self._thread.join()


@dataclass(slots=True)
class DirtyFile:
    """The state of a path that may differ from the journal."""

    command: int | None
    due: float = 0.0
    is_open: bool = False  # The agent may still write to it, as far as was last known.
    was_read_while_open: bool = False  # So the reading may be from the middle of a write.
    opening: bool = False  # Its `open` may not have returned, so having no writer proves nothing.
    mapped: bool = False
    inode: int = 0  # Of the file that the command wrote. 0 until it has been seen.
    closed_as: tuple[int, ...] = ()  # Its `_content_status` when it was found closed. Any later change is from outside.
    last_signature: bytes = b""
    unchanged_since: float = 0.0
    waiting_since: float = 0.0  # For its `open` to return, or for its turn as a large file.


def _content_status(status: os.stat_result) -> tuple[int, ...]:
    """Return what an edit changes. The ctime is left out, since a new hard link changes that too."""
    return status.st_size, status.st_mtime_ns, status.st_mode


class DirtyFiles:
    """The paths that may differ from the journal. A path stays here until the agent has closed it, and it is read.

    A file up to 1 MiB is read at each command's start and end, before it is lost, and soon after it changes. One up to
    `record.keep` is read before it is lost, and when it has been written anew. A larger one is hashed in the
    background, once it has stopped changing. Large files that change only in part take turns, at a low rate.
    """

    def __init__(self, index: TreeIndex, record: Callable[[list[Change], int | None], None], tracer: int) -> None:
        self.paths: dict[bytes, DirtyFile] = {}
        self._index = index
        self._record = record
        self._hasher = BackgroundHasher(index.disk)
        self._open_files = OpenFiles(tracer)
        self._closed: dict[int, tuple[bytes, int]] = {}  # By inode, the path and command of each file found closed.
        self._search_again = self._finished = False
        self._next_search = 0.0
        self._rewritten: set[bytes] = set()  # Large files whose old content is gone.
        self._next_reread = {"stored": 0.0, "hashed": 0.0}

    def add(self, path: bytes, command: int | None) -> DirtyFile:
        """Mark a path as dirty. `command` is its writer, or None if that is unknown."""
        dirty = self.paths.get(path)
        if dirty is None:
            dirty = self.paths[path] = DirtyFile(command, 0 if command else time.monotonic() + HINT_SECONDS)
            self._search_again |= command is None and bool(self._closed)
        elif command is not None:
            dirty.command, dirty.due, dirty.inode, dirty.closed_as = command, 0, 0, ()
        return dirty

    def read_due(self, in_use: Container[bytes]) -> None:
        """Read the files that were just closed or whose time has come, except those that a system call is changing."""
        now = time.monotonic()
        others_are_closed = self._find_open_files(now, at_command=False)
        for path, dirty in list(self.paths.items()):
            just_closed = others_are_closed and dirty.is_open and dirty.inode not in self._open_files.inodes
            if (dirty.due <= now or just_closed) and path not in in_use:
                self._try_read(path, dirty, now, others_are_closed, urgent=False)

    def read_all(self, in_use: Container[bytes]) -> int:
        """Read all files that can be read now, as a command starts or ends. Return how many remain unread."""
        now, pending = time.monotonic(), 0
        others_are_closed = self._find_open_files(now, at_command=True)
        for path, dirty in list(self.paths.items()):
            # If only the watcher has seen a new file, its `open` may not have returned yet.
            too_soon = dirty.command is None and dirty.due > now and path not in self._index.tree.files
            can_read = path not in in_use and not too_soon
            pending += not (can_read and self._try_read(path, dirty, now, others_are_closed, urgent=True))
        return pending

    def read_before_loss(self, path: bytes, status: os.stat_result) -> bool:
        """Record a file's version before it is destroyed. Return False if it is unread, and too large to wait for."""
        if status.st_size > limits.MAX_FULL_HISTORY_FILE_BYTES:
            self._rewritten.add(path)
        return self._read_now(path, status)

    def read_before_open(self, path: bytes, status: os.stat_result, command: int | None) -> None:
        """Record a file that a command is about to write in place, so that no earlier change is credited to it."""
        author = self._author(self.paths.get(path), status)
        if status.st_size <= limits.MAX_FULL_HISTORY_FILE_BYTES:
            if author is None or author != command:
                self._read_now(path, status)
        elif author is None and not self._index.looks_unchanged(path, status):
            self._read_now(path, status)

    def _read_now(self, path: bytes, status: os.stat_result) -> bool:
        dirty = self.paths.get(path)
        if self._index.is_unchanged(path, status) and not (dirty and dirty.mapped):
            return True
        if status.st_size > self._index.max_stored_bytes and status.st_size > limits.MAX_FULL_HISTORY_FILE_BYTES:
            return self._index.looks_unchanged(path, status)
        self._record(self._index.update(path, status), self._author(dirty, status))
        return True

    def _author(self, dirty: DirtyFile | None, status: os.stat_result | None) -> int | None:
        """Return the command behind a file's present state, or None if it changed in a way that the agent did not.

        The tracer reports each open, rename and removal first, and `add` then forgets what is compared here.
        """
        if dirty is None:
            return None
        replaced = dirty.inode and (status is None or status.st_ino != dirty.inode)
        if replaced or (dirty.closed_as and status and _content_status(status) != dirty.closed_as):
            dirty.command, dirty.inode, dirty.closed_as = None, 0, ()
            dirty.is_open = dirty.mapped = False
        return dirty.command

    def _find_open_files(self, now: float, *, at_command: bool) -> bool:
        """Update the list of the agent's open files if needed. Return whether all that it lacks are surely closed.

        Call this before reading: the agent cannot open a file again without waiting for us, so that reading is final.
        """
        if self._finished or now < self._next_search:
            return self._finished
        began, written = time.thread_time(), []
        for path, dirty in self.paths.items():
            if dirty.opening:
                self._check_opening(path, dirty, now)
            if dirty.command and not dirty.closed_as:
                written.append(dirty)
        # A second look, while no command waits for it, finds a file that only seemed closed.
        complete, again = True, self._search_again and not at_command
        if again or not all(self._open_files.is_still_open(dirty.inode) for dirty in written):
            self._search_again &= not again
            mappings = again or any(dirty.mapped for dirty in written)
            complete = self._open_files.scan(mappings=mappings, tracer_waits=at_command)
            self._reopen_missed_files()
        if (cost := time.thread_time() - began) > QUICK_SEARCH_SECONDS:
            self._next_search = now + SEARCH_PAUSE_FACTOR * cost
        return complete

    def _check_opening(self, path: bytes, dirty: DirtyFile, now: float) -> None:
        with contextlib.suppress(OSError):
            if status := self._index.disk.status(path):
                dirty.waiting_since = dirty.waiting_since or now
                dirty.opening = not status.st_size and now - dirty.waiting_since < OPENING_SECONDS

    def _reopen_missed_files(self) -> None:
        """Track the files that only seemed closed, for example while their descriptor was sent through a socket."""
        for inode in [inode for inode in self._open_files.inodes if inode in self._closed]:
            path, command = self._closed.pop(inode)
            known = self.paths.get(path)
            with contextlib.suppress(OSError):
                status = None if known and known.command and not known.closed_as else self._index.disk.status(path)
                if status and status.st_ino == inode:
                    dirty = self.add(path, command)
                    dirty.is_open, dirty.inode = True, inode
                    dirty.mapped = "map_files" in self._open_files.inodes[inode]

    def _note_closed(self, path: bytes, command: int, status: os.stat_result) -> None:
        self._closed[status.st_ino] = path, command
        self._search_again = True

    def _try_read(self, path: bytes, dirty: DirtyFile, now: float, others_are_closed: bool, *, urgent: bool) -> bool:
        """Read a path unless it is better to wait. Return whether the journal is now up to date for it."""
        index, open_inodes = self._index, () if self._finished else self._open_files.inodes
        # By far the most common: a small file, written and closed.
        command = dirty.command if others_are_closed and not (dirty.opening or dirty.inode) else None
        if command and (reading := disk.read_small_file(index.disk, path, index.store_for, unless=open_inodes)):
            self._record(index.apply_read(path, reading), command)
            self._note_closed(path, command, reading.status)
            del self.paths[path]
            return True
        try:
            status, was_open = index.stat_file(path), dirty.is_open
            dirty.is_open = dirty.opening
            if (command := self._author(dirty, status)) and status and not dirty.closed_as:
                dirty.inode = status.st_ino
                dirty.is_open |= not others_are_closed or status.st_ino in open_inodes
                if not dirty.is_open:
                    dirty.closed_as = _content_status(status)
                    self._note_closed(path, command, status)
            if not urgent or not was_open:
                dirty.due = now + OPEN_FILE_SECONDS
            if status is None or stat.S_ISLNK(status.st_mode):
                dirty.is_open = dirty.opening and status is None
                changes = index.update(path, status)
            elif index.is_unchanged(path, status) and not self._may_differ_with_same_status(dirty, status):
                changes = []
            elif status.st_size <= limits.MAX_FULL_HISTORY_FILE_BYTES:
                if others_are_closed and dirty.is_open and not was_open and not urgent:
                    return False  # Most writers finish in a moment, and a half-written file is not worth recording.
                changes = index.update(path, status)
            elif (larger := self._read_large(path, status, dirty, now)) is not None:
                changes = larger
            else:
                return False
        except OSError as error:
            index.mark_unreadable(path, error)
            del self.paths[path]
            return True
        self._record(changes, dirty.command)
        dirty.was_read_while_open = dirty.is_open
        if not dirty.is_open:
            del self.paths[path]
            if dirty.command is None and status is not None:
                index.invalidate(path)  # Its writer may still be there.
        return True

    def _may_differ_with_same_status(self, dirty: DirtyFile, status: os.stat_result) -> bool:
        if status.st_size > self._index.max_stored_bytes:
            return dirty.mapped
        return dirty.mapped or (dirty.was_read_while_open and not dirty.is_open)

    def _read_large(self, path: bytes, status: os.stat_result, dirty: DirtyFile, now: float) -> list[Change] | None:
        """Read a file above 1 MiB and return its changes, or return None if it must wait."""
        dirty.due, dirty.waiting_since = now + 0.05, dirty.waiting_since or now
        old = self._index.tree.files.get(path)
        # Reading a file that was written anew costs about as much as writing it did. Reading a log again does not.
        is_new = old is None or status.st_size >= 2 * old.size or path in self._rewritten
        if status.st_size > self._index.max_stored_bytes:
            return self._hash_in_background(path, status, dirty, now, is_new)
        if not self._finished and (dirty.is_open or not is_new):
            pause = max(1.0, status.st_size / REREAD_BYTES_PER_SECOND)
            if now < self._next_reread["stored"] or (dirty.is_open and now < dirty.waiting_since + pause):
                return None
            self._end_turn("stored", path, status, now)
        self._rewritten.discard(path)
        return self._index.update(path, status)

    def _hash_in_background(
        self, path: bytes, status: os.stat_result, dirty: DirtyFile, now: float, is_new: bool
    ) -> list[Change] | None:
        if reading := self._hasher.pop_result(path, status):
            self._rewritten.discard(path)
            return self._index.apply_read(path, reading)
        if dirty.last_signature != stat_signature(status):
            dirty.last_signature, dirty.unchanged_since = stat_signature(status), now
        # Writes to a mapped file may not change its times, so wait until its last writer has gone.
        settled = now - dirty.unchanged_since >= SETTLED_SECONDS and not (dirty.mapped and dirty.is_open)
        closed = bool(dirty.closed_as) and now > dirty.unchanged_since
        has_turn = is_new or now >= self._next_reread["hashed"]
        if (settled or closed) and has_turn and not self._finished and self._hasher.start(path, status) and not is_new:
            self._end_turn("hashed", path, status, now)
        return None

    def _end_turn(self, kind: str, path: bytes, status: os.stat_result, now: float) -> None:
        """Charge a reading to the rate that its kind of files share, and put the file behind the others."""
        self._next_reread[kind] = now + status.st_size / REREAD_BYTES_PER_SECOND
        dirty = self.paths[path] = self.paths.pop(path)
        dirty.waiting_since = now

    def finish(self, check_cancelled: Callable[[], None]) -> dict[bytes, int | None]:
        """Read what is possible once all processes have ended. Return the writer of each file that remains unread."""
        self._finished = True
        for dirty in self.paths.values():
            dirty.opening = False
        self.read_all(())  # Before the wait, during which a file could be edited from outside.
        self._hasher.finish(check_cancelled)
        self.read_all(())
        for path in self.paths:
            self._index.invalidate(path)
        authors = {path: dirty.command for path, dirty in self.paths.items()}
        self.paths = {}
        return authors

    def close(self) -> None:
        self._hasher.close()
