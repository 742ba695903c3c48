"""Pruning: choosing old runs, and deleting the stored contents that no other run needs.

A run with a damaged record may need any object. So while one is kept, nothing is deleted from the store.
"""

import calendar
import contextlib
import math
import os
import re
import shutil
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field

from ..errors import UsageError, VerificationError
from ..fs import open_regular, scan_folder, sync_folder, write_file
from ..journal.entries import Entry, RunEnd, RunStart
from ..journal.reader import JournalReader
from ..journal.values import parse_timestamp
from ..journal.writer import is_being_written
from ..runs import pending
from ..runs.archive import OUTPUT_FILE_NAME
from ..runs.copy_state import has_copy
from ..runs.lookup import first_entry, newest_first, read_start
from ..state_dir import UNDO_PREFIX, RunFolder, StateDir
from ..store.gc import GarbageCollector, freeze_pins
from ..store.reader import ContentMissing, Store
from .disk_usage import content_sizes, remove_content_folders
from .queued import consulted_records, runs_in_copies, submitted_objects

_DIGEST = re.compile(rb'"([0-9a-f]{64})"')
_MANIFEST = re.compile(rb'"manifest":"([0-9a-f]{64})"')
# The digests of which the store must have a copy: a stored version in a journal or a manifest, or another object.
_STORED = re.compile(
    rb'"([0-9a-f]{64})",(?:"size":\d+,"stored":|\d+,"\w+",\d+,)true'
    rb'|"(?:manifest|object|request|response)":"([0-9a-f]{64})"'
)


@dataclass(frozen=True)
class RetentionLimits:
    """A run is pruned if it exceeds any of these."""

    seconds: float | None = None
    runs: int | None = None
    size: int | None = None
    named: frozenset[str] = frozenset()  # These go whatever the limits.


@dataclass
class PruneResult:
    """What was pruned. `prune --json` prints these fields by name."""

    runs: int = 0
    pruned: list[str] = field(default_factory=list)
    undos: list[str] = field(default_factory=list)
    unsealed: list[str] = field(default_factory=list)
    awaited: list[str] = field(default_factory=list)  # Their records stay, since a job is waiting to follow them.
    pinned: list[str] = field(default_factory=list)
    unapplied: list[str] = field(default_factory=list)  # Applying their private copies needs their records.
    damaged: list[str] = field(default_factory=list)  # Runs that stay, and whose needs cannot be known.
    left: list[str] = field(default_factory=list)  # Folders that could not be removed.
    freed: int = 0


def prune(home: StateDir, limits: RetentionLimits, *, records: bool, dry_run: bool) -> PruneResult:
    """Prune the runs that exceed `limits`. With `records`, delete their journals and verdicts too."""
    result = PruneResult()
    if not home.store.is_dir():
        return result
    with freeze_pins(home.store), contextlib.closing(Store(home.store)) as store:
        needs = _Needs(home, store)
        jobs = pending.read_all(home)  # Before the runs, which a job joins before it leaves the queue.
        needs.objects |= needs.collector.with_chunks(submitted_objects(jobs, store) & needs.collector.sizes.keys())
        consulted, folders = consulted_records(jobs, home), _list_folders_newest_first(home)
        unapplied = runs_in_copies(home) & {folder for folder, _ in folders}
        unapplied |= {folder for folder, _ in folders if (start := first_entry(folder)) and has_copy(start.data)}
        running = {folder for folder, _ in folders if _may_be_running(folder)}
        pinned = {folder for folder, _ in folders if folder.pinned.exists()}
        followed = {run for start in list_unfinished(home) for run in start.data.predecessors}
        for folder in running | pinned | unapplied | {it for it in consulted if it.path.parent == home.undos}:
            needs.keep(folder)
        count, to_prune = 0, []
        for folder, started in folders:
            name, is_undo = folder.path.name, folder.path.name.startswith(UNDO_PREFIX)
            result.runs += not is_undo
            if folder in running or folder in pinned:
                (result.unsealed if folder in running else result.pinned).append(name)
                continue
            if folder in unapplied or (is_undo and folder in consulted):
                result.unapplied += [name] * (folder in unapplied)
                continue
            count += not is_undo
            too_old = limits.seconds is not None and time.time() - started > limits.seconds
            expired = name in limits.named or too_old or (limits.runs is not None and max(count, 1) > limits.runs)
            if not expired and needs.keep(folder, limits.size, records=records):
                continue
            if is_awaited := records and (name in followed or folder in consulted):
                result.awaited.append(name)
            remove_record = is_undo or (records and not is_awaited)
            if remove_record or not folder.pruned.exists():
                (result.undos if is_undo else result.pruned).append(name)
            to_prune.append((folder, remove_record))
        for folder, remove_record in to_prune:
            result.freed += _folder_bytes(folder, everything=remove_record)
            if not dry_run:
                result.left += _prune_folder(folder, remove_record)
        result.damaged = sorted(needs.damaged, reverse=True)
        if not result.damaged:
            result.freed += needs.collector.sweep(needs.objects, dry_run=dry_run)
    return result


class _Needs:
    """The objects that the kept runs need, and the bytes that those runs take."""

    def __init__(self, home: StateDir, store: Store) -> None:
        # Only these runs have all their objects in the packs that the collector is about to list.
        self._ended = {folder for folder in _list_folders(home) if not _may_be_running(folder)}
        self._store = store
        self.collector = GarbageCollector(home.store)
        self.objects = self.collector.with_chunks(self.collector.pinned)
        self.damaged: list[str] = []
        self._bytes = self._size_of(self.objects)

    def _size_of(self, digests: set[bytes]) -> int:
        return sum(self.collector.sizes.get(digest, 0) for digest in digests)

    def keep(self, folder: RunFolder, max_bytes: int | None = None, *, records: bool = False) -> bool:
        """Add a run's needs and return True, unless the total is then over `max_bytes`. No later run fits then."""
        if max_bytes is not None and self._bytes > max_bytes:
            return False
        named, is_complete = (set[bytes](), True) if folder.pruned.exists() else self._read_run(folder)
        self._bytes += self._size_of(named - self.objects) + _folder_bytes(folder, everything=records)
        if max_bytes is not None and self._bytes > max_bytes:
            return False
        self.objects |= named
        if not is_complete:
            self.damaged.append(folder.path.name)
        return True

    def _read_run(self, folder: RunFolder) -> tuple[set[bytes], bool]:
        """Return every object whose digest appears in a run's text, and whether that is certain to be all it needs."""
        named, stored, has_ended = set[bytes](), set[bytes](), folder in self._ended
        try:
            for block in _read_journal_and_manifests(folder, self._store):
                named.update(bytes.fromhex(digest.decode()) for digest in _DIGEST.findall(block))
                stored.update(bytes.fromhex(b"".join(groups).decode()) for groups in _STORED.findall(block))
            is_complete = _is_journal_whole(folder, has_ended=has_ended)
        except ContentMissing:
            is_complete = not has_ended and is_being_written(folder.journal)  # Then its pins say what it needs.
        except OSError as error:
            is_complete = not has_ended and isinstance(error, FileNotFoundError)  # It has yet to begin.
        # A missing object may be a list of chunks, or lie in a record whose digest is damaged.
        known = self.collector.sizes.keys()
        is_complete = is_complete and (not has_ended or self.collector.with_chunks(stored) <= known)
        return self.collector.with_chunks(named & known), is_complete


def require_local(folder: RunFolder, home: StateDir) -> RunFolder:
    if folder.path.parent not in (home.runs, home.undos):
        raise UsageError(
            f"{folder.source or folder.path} is not in the state folder, {home.path}, so prune never touches it"
        )
    return folder


def set_pinned(folder: RunFolder, home: StateDir, *, pinned: bool) -> bool:
    """Pin a run or unpin it, and return whether that changed anything."""
    home.store.mkdir(exist_ok=True)
    with freeze_pins(home.store):  # Wait for a prune, which may be about to drop the run.
        if folder.pinned.exists() == pinned:
            return False
        if not pinned:
            folder.pinned.unlink()
        elif folder.path.exists() or folder.pending.exists():
            folder.pinned.parent.mkdir(exist_ok=True)
            sync_folder(home.path)
            write_file(folder.pinned, b"")
        else:
            raise UsageError(f"run {folder.path.name} has just been removed by supervisor prune.")
    return True


def list_unfinished(home: StateDir) -> list[Entry[RunStart]]:
    """Return the first entry of each queued job and of each run that is not sealed."""
    folders = map(home.run, [*home.pending_ids(), *home.run_ids()])
    return [start for folder in folders if not folder.verdict.exists() and (start := read_start(folder))]


def _list_folders(home: StateDir) -> list[RunFolder]:
    return [RunFolder(path) for parent in (home.runs, home.undos) for path in parent.glob("*") if path.is_dir()]


def _list_folders_newest_first(home: StateDir) -> list[tuple[RunFolder, float]]:
    """List the runs and undos with their start times. A run is newer than those before it, whatever the clock said."""
    started = {folder: _start_time(folder) for folder in _list_folders(home)}
    rank, latest = dict(started), 0.0
    for folder in reversed([home.run(run.id) for run in newest_first(home)]):
        if folder in started:
            latest = rank[folder] = max(started[folder], math.nextafter(latest, math.inf))
    return sorted(started.items(), key=lambda pair: -rank[pair[0]])


def _start_time(folder: RunFolder) -> float:
    """Return the time of the first entry or, if that is damaged, the end of the second that the run's id names."""
    with contextlib.suppress(OSError, ValueError, VerificationError):
        for entry in JournalReader(folder.journal).raw_entries():
            return parse_timestamp(entry.time)
    with contextlib.suppress(ValueError):
        return calendar.timegm(time.strptime(folder.path.name.removeprefix(UNDO_PREFIX)[:15], "%Y%m%d-%H%M%S")) + 1
    return time.time()


def _may_be_running(folder: RunFolder) -> bool:
    """Return whether a run or an undo may still be written to. A run without a verdict may be alive on another host."""
    if folder.path.name.startswith(UNDO_PREFIX):
        return not folder.journal.exists() or is_being_written(folder.journal)
    return not folder.verdict.exists()


def _is_journal_whole(folder: RunFolder, *, has_ended: bool) -> bool:
    """Return whether a journal's chain is unbroken and, if its writer has ended, whether it reaches the end."""
    reader = JournalReader(folder.journal)
    try:
        last = deque(reader.raw_entries(), maxlen=1)
    except VerificationError:
        return False
    if not has_ended:
        return True
    if folder.path.name.startswith(UNDO_PREFIX):  # It has no closing entry.
        return reader.entries > 1 and not reader.torn_bytes
    return bool(last) and last[0].type == RunEnd.TYPE


def _read_journal_and_manifests(folder: RunFolder, store: Store) -> Iterator[bytes]:
    with open(open_regular(folder.journal), "rb") as journal:
        while block := b"".join(journal.readlines(1 << 20)):
            yield block
            yield from (store.read(manifest.decode()) for manifest in set(_MANIFEST.findall(block)))


def _folder_bytes(folder: RunFolder, *, everything: bool) -> int:
    total = sum(content_sizes(folder))
    for file in scan_folder(folder.path):
        with contextlib.suppress(OSError):  # A live run deletes files.
            if (everything or OUTPUT_FILE_NAME.fullmatch(file.name)) and file.is_file(follow_symlinks=False):
                total += file.stat().st_size
    return total


def _prune_folder(folder: RunFolder, remove_record: bool) -> list[str]:
    """Mark a run, and delete its output and content folders, and maybe its record. Return the folders that stay.

    The mark comes first, and the sweep last, so that a prune which is killed leaves no run that looks damaged.
    """
    if not folder.pruned.exists():
        folder.pruned.touch()
        sync_folder(folder.path)
    for name in filter(OUTPUT_FILE_NAME.fullmatch, os.listdir(folder.path)):
        (folder.path / name).unlink()
    left = remove_content_folders(folder)
    if remove_record and not left:
        folder.request.unlink(missing_ok=True)
        folder.journal.unlink(missing_ok=True)
        shutil.rmtree(folder.path)
    return [str(path) for path in left]
