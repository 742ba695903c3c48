"""Seals the runs that cannot seal themselves: those whose supervisor died, and jobs that will never start."""

import contextlib
import os
import shutil
import stat
import time
from collections.abc import Iterator
from hashlib import sha256
from pathlib import Path

from msgspec import structs

from .. import notify, text
from ..console import ProgressBar, log, notice
from ..errors import Altered, RecordingFailed, SupervisorError
from ..fs import atomic_writer
from ..journal.entries import EntryData, FileChange, RecordGap, RunStop, TreeSnapshot
from ..journal.reader import JournalReader
from ..journal.values import name_text, parse_timestamp
from ..journal.writer import SYNC_SECONDS, Journal
from ..outcome.facts import MALFORMED, Facts, gather_facts
from ..procfs import boot_id
from ..recording.network import delete_started_calls, lost_calls
from ..recording.recorder import unreadable_paths
from ..runs import pending
from ..runs.liveness import AlreadyStarted, LivenessMark, claim_dead_runs, with_this_process
from ..runs.pending import PendingJob
from ..state_dir import RunFolder, StateDir
from ..store.reader import Store
from ..store.writer import StoreWriter
from ..tree.disk import SafeDisk
from ..tree.index import TreeIndex, parent_folders
from ..tree.tree import Tree, file_change, same, store_manifest
from ..verdict.sign import load_signing_key, seal_run, write_verdict
from ..verdict.timestamp import anchor_if_configured
from .job_copy import apply_job_copy
from .temp_files import keep_temp_files

# A writer died at most this long after its journal's modification time.
MAX_UNSYNCED_NS = int((SYNC_SECONDS + 0.1) * 1e9)
RETRY_SECONDS = 30
_retry_at: dict[str, float] = {}  # For runs that could not be sealed. A waiting command polls ten times a second.


def seal_dead_runs(home: StateDir, only: str | None = None) -> None:
    """Seal this host's runs whose supervisor has died, or only the one named."""
    for run, mark in claim_dead_runs(home, [only] if only else home.local_unsealed_ids()):
        folder = home.run(run)
        if (job := pending.read(folder)) and job.on == pending.DAEMON and not folder.verdict.exists():
            # It was still waiting for its holds, so nothing has happened yet: it goes back into the queue.
            shutil.rmtree(folder.path, ignore_errors=True)
            mark.unlink(missing_ok=True)
        elif time.monotonic() >= _retry_at.get(run, 0):
            if recover(folder, home):
                if folder.path.exists():
                    pending.remove(folder)
                mark.unlink(missing_ok=True)
            else:
                _retry_at[run] = time.monotonic() + RETRY_SECONDS


def recover(folder: RunFolder, home: StateDir) -> bool:
    """Seal a dead run and notify its user. Return False if that is not possible yet, and must be retried."""
    try:
        if not folder.verdict.exists():
            _seal(folder, home)
    except (Altered, *MALFORMED) as error:
        notice(f"the supervisor process of run {folder.path.name} died, and no verdict can be written: {error}")
    except (OSError, SupervisorError) as error:
        notice(f"the supervisor process of run {folder.path.name} died, and its verdict cannot be written yet: {error}")
        return False
    # With no folder it died before it had recorded anything, and a job may yet be started again.
    if folder.path.exists() or not folder.pending.exists():
        config = notify.pop(folder.path.name, home)
        notify.send(config if folder.verdict.exists() else None, folder)
    return True


def _seal(folder: RunFolder, home: StateDir) -> None:
    """Complete a dead run's journal and sign its verdict, or delete its folder if it recorded nothing."""
    reader = JournalReader(folder.journal)
    facts = _read_complete_entries(reader) if folder.journal.exists() else None
    if facts is None:
        shutil.rmtree(folder.path, ignore_errors=True)  # It died before it had recorded anything.
        return
    key = load_signing_key(home)
    if facts.stop and facts.end is facts.last and folder.journal.stat().st_size == reader.whole_bytes:
        write_verdict(folder, facts, reader, key)
    else:
        # The journal's heartbeat says when the run was last alive. A power cut may have lost the latest beats.
        died = max(min(folder.journal.stat().st_mtime_ns, time.time_ns()), _nanoseconds(facts.last.time))
        with contextlib.ExitStack() as stack:
            found = _scan_after_crash(folder, facts, home, stack) if facts.before and facts.sandbox else []
            found += filter(None, [None if facts.temp else keep_temp_files(folder, lambda: True)])
            journal = stack.enter_context(contextlib.closing(Journal(folder.journal, lambda: None, resume=reader)))
            _append_closing_entries(folder, journal, facts, reader.whole_bytes, found, died)
            if facts.submitted and facts.submitted.copy and not facts.job_apply:
                apply_job_copy(folder, journal, home)
            facts = seal_run(folder, journal, key)
    delete_started_calls(folder.journal)
    assert facts.end is not None
    notice(f"the supervisor process of run {facts.run} had died. The run now has a verdict: {facts.end.data.outcome}.")
    log("info", "run.recovered", run=facts.run, outcome=facts.end.data.outcome)
    anchor_if_configured(folder, facts)


def _nanoseconds(timestamp: str) -> int:
    return round(parse_timestamp(timestamp) * 1e6) * 1000


def _read_complete_entries(reader: JournalReader) -> Facts | None:
    facts = None
    try:
        for entry in reader:
            if facts is None:
                facts = gather_facts([entry])
            else:
                facts.add(entry)
    except Altered:
        # After a power cut, blocks of the last write may have reached the disk with zeros in between.
        rebooted = facts is None or facts.start.data.boot_id != boot_id()
        if not (rebooted and reader.next_line_has_unwritten_block()):
            raise
    return facts


def _append_closing_entries(
    folder: RunFolder, journal: Journal, facts: Facts, complete_bytes: int, found: list[EntryData], died: int
) -> None:
    """Cut off a dead run's torn tail, then journal its lost calls, why it stopped, and the entries `found`."""
    world = facts.sandbox.data.world if facts.sandbox else None
    closing: list[EntryData] = [*lost_calls(folder.journal, facts.last.seq + 1, world)]
    if torn := _save_torn_tail(folder, complete_bytes):
        closing.append(torn)
    if facts.stop is None:
        cause = "its supervisor was killed" if facts.start.data.boot_id == boot_id() else "the machine went down"
        when = facts.last.time[:19].replace("T", " ")
        closing.append(RunStop(why="died", message=f"{cause} after step {facts.last.seq} ({when} UTC)"))
    journal.truncate(complete_bytes)
    try:
        for data in closing:
            journal.append(data, died)
        for data in found:
            journal.append(data)
        journal.sync()
    except RecordingFailed as failure:
        journal.resume_after_failure()
        written = journal.entries - facts.last.seq - 1
        for data in closing[written:]:
            journal.append(data, died)
        journal.append(_failed_scan_entry(str(failure)))
    journal.release_reserve()


def _save_torn_tail(folder: RunFolder, complete_bytes: int) -> RecordGap | None:
    """Copy the bytes after the last complete entry beside the journal, if there is room. Return the gap to record."""
    with open(folder.journal, "rb") as journal:
        size = journal.seek(0, os.SEEK_END) - complete_bytes
        if not size:
            return None
        digest = sha256()
        journal.seek(complete_bytes)
        while block := journal.read(1 << 20):
            digest.update(block)
        journal.seek(complete_bytes)
        with contextlib.suppress(OSError), atomic_writer(folder.path / "journal.torn", mode=0o600) as copy:
            shutil.copyfileobj(journal, copy)
    why = f"the journal's last write was cut off, which left an incomplete entry of {text.count(size, 'byte')}"
    return RecordGap(what="torn-tail", why=why, size=size, sha256=digest.hexdigest())


def _failed_scan_entry(why: str) -> RecordGap:
    return RecordGap(what="found-later", why=f"the workspace was not recorded after the crash: {why}")


def _scan_after_crash(folder: RunFolder, facts: Facts, home: StateDir, stack: contextlib.ExitStack) -> list[EntryData]:
    """Return entries for the workspace as it is now. Their contents are on disk, and `stack` keeps `prune` off them."""
    from ..replay.history import History, RecordingSettings  # Every run imports this module, and few need this.

    recorded, died = RecordingSettings(facts), folder.journal.stat().st_mtime_ns + MAX_UNSYNCED_NS
    try:
        tree = History(folder, stack.enter_context(contextlib.closing(Store(home.store)))).tree_at(None)
        disk = stack.enter_context(contextlib.closing(_open_disk(facts, recorded.workspace)))
        store = stack.enter_context(contextlib.closing(StoreWriter(home.store, recorded.budget)))
        index = TreeIndex(disk, recorded.make_ignore_rules(), store, recorded.inputs, recorded.keep)
        with contextlib.closing(ProgressBar(f"reading the workspace of run {facts.run}")) as progress:
            for _ in index.scan(progress.update, at_start=True):
                pass
        changes = list(_changes_since(tree, index, died))
        snapshot = TreeSnapshot(
            phase="found-later",
            tree=tree.digest(),
            read=len(index.tree.files),
            found=len(index.tree.files) + len(index.unreadable),
            unreadable=unreadable_paths(index),
            manifest=store_manifest(tree.files, store),
            git=None,
        )
        store.publish()
        return [*changes, snapshot]
    except KeyboardInterrupt:
        return [_failed_scan_entry("the reading was stopped")]
    except (OSError, SupervisorError) as error:
        return [_failed_scan_entry(f"{error.strerror}: {error.filename}" if isinstance(error, OSError) else str(error))]


def _open_disk(facts: Facts, workspace: Path) -> SafeDisk:
    if copy := facts.start.data.copy:
        from ..copies.private import PrivateCopy

        return PrivateCopy.open(Path(name_text(copy))).open_disk()
    return SafeDisk(workspace)


def _changes_since(tree: Tree, index: TreeIndex, died: int) -> Iterator[FileChange]:
    now = index.tree.files
    unknown = {path for top in index.unreadable for path in (top, *tree.below(top))}
    gone = sorted(
        path for path in tree.files.keys() - now.keys() - unknown if not index.ignore_rules.ignores_file(path)
    )
    for path in (*gone, *sorted(now)):
        before, after = tree.files.get(path), now.get(path)
        if not same(before, after):
            tree.set(path, after)
            after_death = _changed_at(index.disk, path, removed=after is None) > died
            yield structs.replace(file_change(path, before, after, None), found_later=True, after_death=after_death)


def _changed_at(disk: SafeDisk, path: bytes, *, removed: bool) -> int:
    """Return the latest time at which a path can have changed. For a removal, that is its nearest folder's ctime."""
    for place in (path, *parent_folders(path)):
        status = disk.status(place)
        if status and (stat.S_ISDIR(status.st_mode) or not removed):
            return status.st_ctime_ns
    return disk.root.stat().st_ctime_ns


def seal_unstarted(job: PendingJob, home: StateDir, why: str, message: str) -> bool:
    """Seal the record of a job that will never start, from any host. Return False if its run was opened first."""
    key = load_signing_key(home)
    try:
        mark = LivenessMark(home, job.run)
    except AlreadyStarted:
        return False
    except OSError as error:
        raise home.unusable_error(error) from None
    try:
        with contextlib.closing(Journal(mark.folder.journal, lambda: None)) as journal:
            journal.append(with_this_process(job.start))
            journal.append(job.contract)
            journal.append(RunStop(why=why, message=message))
            seal_run(mark.folder, journal, key)
    except OSError as error:
        raise RecordingFailed(f"cannot write the verdict of run {job.run}: {error.strerror}") from None
    finally:
        mark.close(sealed=mark.folder.verdict.exists())
    notify.send(notify.pop(job.run, home), mark.folder)
    return True
