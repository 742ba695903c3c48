"""Pruning: choosing old runs, and deleting the stored contents that no other run needs."""

import contextlib
import os
import re
import shutil
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from ..fs import sync_folder
from ..journal.entries import Entry, RunStart
from ..journal.values import parse_timestamp
from ..journal.writer import is_being_written
from ..runs.archive import OUTPUT_FILE_NAME
from ..runs.copy_state import has_copy
from ..runs.lookup import first_entry, read_start
from ..state_dir import UNDO_PREFIX, RunFolder, StateDir
from ..store.gc import GarbageCollector, freeze_pins
from ..store.reader import ContentMissing, Store

_DIGEST = re.compile(rb'"([0-9a-f]{64})"')
_MANIFEST = re.compile(rb'"manifest":"([0-9a-f]{64})"')


@dataclass(frozen=True)
class RetentionLimits:
    """A run is pruned if it exceeds any of these."""

    seconds: float | None = None
    runs: int | None = None
    size: int | None = None


@dataclass
class PruneResult:
    """What was pruned. `prune --json` prints these fields by name."""

    runs: int = 0
    pruned: list[str] = field(default_factory=list)
    undos: list[str] = field(default_factory=list)
    unsealed: list[str] = field(default_factory=list)
    awaited: list[str] = field(default_factory=list)  # Their records stay, since a job is waiting to follow them.
    freed: int = 0


def prune(home: StateDir, limits: RetentionLimits, *, records: bool, dry_run: bool) -> PruneResult:
    """Prune the runs that exceed `limits`. With `records`, delete their journals and verdicts too."""
    result = PruneResult()
    if not home.store.is_dir():
        return result
    with freeze_pins(home.store), contextlib.closing(Store(home.store)) as store:
        collector = GarbageCollector(home.store)
        needed = collector.with_chunks(collector.pinned)
        folders = _list_folders_newest_first(home)
        running = {folder for _, folder in folders if _may_be_running(folder)}
        followed = {run for start in list_unfinished(home) for run in start.data.predecessors}
        unapplied = {folder for _, folder in folders if (start := first_entry(folder)) and has_copy(start.data)}
        for folder in running | unapplied:
            needed |= _needed_objects(folder, collector, store)
        size, count, to_prune = sum(collector.sizes[digest] for digest in needed), 0, []
        for started, folder in folders:
            is_undo = folder.path.name.startswith(UNDO_PREFIX)
            result.runs += not is_undo
            if folder in running:
                result.unsealed.append(folder.path.name)
                continue
            if folder in unapplied:  # Applying its copy needs its record and its contents.
                continue
            count += not is_undo
            expired = (limits.seconds is not None and time.time() - started > limits.seconds) or (
                limits.runs is not None and max(count, 1) > limits.runs
            )
            if not expired and (limits.size is None or size <= limits.size):
                extra = set() if folder.pruned.exists() else _needed_objects(folder, collector, store) - needed
                size += sum(collector.sizes[digest] for digest in extra) + _folder_bytes(folder, everything=records)
                if limits.size is None or size <= limits.size:
                    needed |= extra
                    continue
            if is_awaited := records and folder.path.name in followed:
                result.awaited.append(folder.path.name)
            remove_record = is_undo or (records and not is_awaited)
            if remove_record or not folder.pruned.exists():
                (result.undos if is_undo else result.pruned).append(folder.path.name)
                to_prune.append((folder, remove_record))
        for folder, remove_record in to_prune:
            result.freed += _folder_bytes(folder, everything=remove_record)
            if not dry_run:
                _prune_folder(folder, remove_record)
        result.freed += collector.sweep(needed, dry_run=dry_run)
    return result


def list_unfinished(home: StateDir) -> list[Entry[RunStart]]:
    """Return the first entry of each queued job and of each run that is not sealed."""
    folders = map(home.run, [*home.pending_ids(), *home.run_ids()])
    return [start for folder in folders if not folder.verdict.exists() and (start := read_start(folder))]


def _list_folders_newest_first(home: StateDir) -> list[tuple[float, RunFolder]]:
    folders = [RunFolder(path) for parent in (home.runs, home.undos) for path in parent.glob("*") if path.is_dir()]
    return sorted(((_start_time(folder), folder) for folder in folders), key=lambda pair: -pair[0])


def _start_time(folder: RunFolder) -> float:
    with contextlib.suppress(ValueError):
        if start := first_entry(folder):
            return parse_timestamp(start.time)
    with contextlib.suppress(OSError):
        return folder.path.stat().st_mtime
    return time.time()


def _may_be_running(folder: RunFolder) -> bool:
    """Return whether a run or an undo may still be written to. A run without a verdict may be alive on another host."""
    if folder.path.name.startswith(UNDO_PREFIX):
        return not folder.journal.exists() or is_being_written(folder.journal)
    return not folder.verdict.exists()


def _needed_objects(folder: RunFolder, collector: GarbageCollector, store: Store) -> set[bytes]:
    """Return every object whose digest appears in a run's text, so that a damaged or newer journal loses nothing."""
    needed: set[bytes] = set()
    for block in _read_journal_and_manifests(folder, store):
        digests = (bytes.fromhex(digest.decode()) for digest in _DIGEST.findall(block))
        needed.update(digest for digest in digests if digest in collector.sizes)
    return collector.with_chunks(needed)


def _read_journal_and_manifests(folder: RunFolder, store: Store) -> Iterator[bytes]:
    with contextlib.suppress(FileNotFoundError), open(folder.journal, "rb") as journal:
        while block := b"".join(journal.readlines(1 << 20)):
            yield block
            for manifest in set(_MANIFEST.findall(block)):
                with contextlib.suppress(ContentMissing):
                    yield store.read(manifest.decode())


def _folder_bytes(folder: RunFolder, *, everything: bool) -> int:
    with os.scandir(folder.path) as files:
        counted = (file for file in files if everything or OUTPUT_FILE_NAME.fullmatch(file.name))
        return sum(file.stat(follow_symlinks=False).st_size for file in counted)


def _prune_folder(folder: RunFolder, remove_record: bool) -> None:
    """Delete a run's output, and mark or remove it. Call this before the sweep, or the run would look damaged."""
    for name in filter(OUTPUT_FILE_NAME.fullmatch, os.listdir(folder.path)):
        (folder.path / name).unlink()
    if remove_record:
        folder.request.unlink(missing_ok=True)
        folder.journal.unlink(missing_ok=True)
        shutil.rmtree(folder.path)
    else:
        folder.pruned.touch()
        sync_folder(folder.path)
