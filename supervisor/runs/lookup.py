"""Finds the run that a user names as RUN, and reads the few entries that show its state."""

import contextlib
import mmap
import os
import time
from itertools import groupby
from pathlib import Path
from typing import Any

from .. import limits, text
from ..errors import Altered, UsageError
from ..fs import open_regular
from ..journal.entries import AgentExit, AnyEntry, Entry, MalformedEntry, RunEnd, RunStart, SandboxStart, decode_entry
from ..journal.reader import JournalReader
from ..journal.values import loads, name_text
from ..journal.writer import is_being_written
from ..outcome.facts import MALFORMED, Facts, gather_facts
from ..state_dir import JOURNAL, UNDO_PREFIX, VERDICT, RunFolder, StateDir
from . import archive, pending

MAX_SILENCE_SECONDS = 120  # Well above the minute for which NFS may keep a file's old time.


def find_run(name: str | os.PathLike[str], home: StateDir) -> RunFolder:
    found = find(name, home)
    if isinstance(found, RunFolder):
        return found
    raise UsageError(f"{found} is not a run or an export. If it is a receipt, it has no contents: use verify or show.")


def find(name: str | os.PathLike[str], home: StateDir) -> RunFolder | Path:
    """Return the folder of the run with this id, prefix or path, or else the path of a file that may be a receipt."""
    typed = name.strip().lower() if isinstance(name, str) else ""
    if typed == "last":
        return _find_last(home)
    if typed.startswith(UNDO_PREFIX) and "/" not in typed and (home.undos / typed).is_dir():
        return RunFolder(home.undos / typed)
    is_word = bool(typed) and "/" not in typed
    if is_word and not typed.startswith(".") and len(typed) < 100 and home.run(typed).path.is_dir():
        return home.run(typed)
    ids = _all_ids(home) if is_word else []
    matching = [run for run in ids if run.startswith(typed)]
    if len(matching) == 1:
        return RunFolder(home.runs / matching[0])
    path = Path(os.path.abspath(os.path.expanduser(name)))
    path = path.parent if path.name in (JOURNAL, VERDICT) else path
    if path.parent == home.runs and home.run(path.name).pending.exists():
        return home.run(path.name)
    if os.path.lexists(path / JOURNAL) or os.path.lexists(path / VERDICT):
        return RunFolder(Path(os.path.realpath(path)))
    if os.path.isfile(path):
        try:
            return archive.unpack(path) if archive.is_export(path) else path
        except OSError as error:
            raise UsageError(f"cannot open {path}: {error.strerror}") from None
    if matching:
        raise UsageError(f'"{name}" starts several runs: {text.join_first(matching)}. Type more of the id.')
    hint = text.did_you_mean(typed, ["last", *ids[:1000]]) or '. Give an id, "last" or the path of a record.'
    raise UsageError(f'there is no run "{name}" in {home.runs}{hint}')


def _all_ids(home: StateDir) -> list[str]:
    """Return all ids, newest first. Pending ids are read first, so that a job which starts meanwhile is not missed."""
    return sorted({*home.pending_ids(), *home.run_ids()}, reverse=True)


def _find_last(home: StateDir) -> RunFolder:
    """Return the newest run of the project that contains the current folder, or else the newest of all."""
    try:
        here = Path.cwd()
    except OSError:
        here = Path("/")
    newest = None
    # An id gives the start only to the second.
    for _, ids in groupby(_all_ids(home), key=lambda run: run.rpartition("-")[0]):
        starts = [(start, folder) for run in ids if (start := read_start(folder := home.run(run)))]
        for start, folder in sorted(starts, key=lambda found: submitted_at(found[0]), reverse=True):
            newest = newest or folder
            if here.is_relative_to(name_text(start.data.workspace)):
                return folder
    if newest is None:
        raise UsageError(f"there is no run yet in {home.runs}. Start one with: supervisor run -- COMMAND")
    return newest


def read_start(folder: RunFolder) -> Entry[RunStart] | None:
    """Return a run's first entry or, for a queued job, the one that it will have."""
    note = pending.read(folder)
    return first_entry(folder) or (note.entry if note else None)


def submitted_at(start: Entry[RunStart]) -> str:
    return start.data.queued.since if start.data.queued else start.time


def read_if_queued(folder: RunFolder) -> pending.PendingJob | None:
    note = pending.read(folder)
    return note if note and first_entry(folder) is None else None


def first_entry(folder: RunFolder) -> Entry[RunStart] | None:
    """Read the first entry without checking it, so that `last` still finds a run whose first line was altered."""
    try:
        with open(open_regular(folder.journal), "rb") as file:
            fields = loads(file.readline(limits.MAX_JOURNAL_LINE_BYTES))
        when, raw = str(fields["time"]), fields["data"]
        workspace = name_text(raw["workspace"])
        try:
            return decode_entry(0, when, RunStart.TYPE, raw)
        except MalformedEntry:
            # Otherwise `verify last` would pass over the altered run, and verify an older one.
            start = RunStart(format=0, run=folder.path.name, argv=[], workspace=workspace, host="", policy={})
            return Entry(0, when, RunStart.TYPE, start, raw)
    except (OSError, *MALFORMED):
        return None


def read_facts(folder: RunFolder) -> Facts:
    if read_if_queued(folder):
        run = folder.path.name
        raise UsageError(f"run {run} is queued, and has no record yet. Wait for it with: supervisor wait {run}")
    try:
        is_sealed, facts = folder.verdict.exists(), gather_facts(JournalReader(folder.journal))
        if is_sealed and facts.end is None:
            raise Altered(f"the journal was altered: it is cut short after step {facts.last.seq}")
        return facts
    except OSError as error:
        raise UsageError(f"cannot read {folder.journal}: {error.strerror}") from None
    except Altered as error:
        raise UsageError(f"cannot read run {(folder.source or folder.path).name}: {error}") from None


def _is_alive_on_slurm(folder: RunFolder) -> bool:
    """Return whether a Slurm job's journal was touched recently. Its writer touches it every second."""
    home = StateDir(folder.path.parent.parent)
    if folder.path.name not in home.slurm_run_ids() or folder.slurm_ended_marker.exists():
        return False
    return time.time() - folder.journal.stat().st_mtime < MAX_SILENCE_SECONDS


def state_of(folder: RunFolder, facts: Facts) -> str:
    if facts.end is not None:
        return "done"
    here = facts.start.data.host == os.uname().nodename
    if is_being_written(folder.journal) if here else _is_alive_on_slurm(folder):
        return "running" if facts.before else "waiting"
    return "unknown"


# `type` is the last key of a line.
OPENING_LINE_ENDS = tuple(
    b',"type":"%s"}\n' % type for type in b"run.start hold.acquire tree.snapshot sandbox.start".split()
)
TAIL_BYTES = 4096


def read_opening_entries(folder: RunFolder) -> list[AnyEntry]:
    """Read `run.start`, and each `hold.acquire` and `tree.snapshot` up to the first `sandbox.start`, unchecked."""
    found: list[AnyEntry] = []
    with contextlib.suppress(OSError, *MALFORMED), open(open_regular(folder.journal), "rb") as file:
        while line := file.readline(limits.MAX_JOURNAL_LINE_BYTES):
            if line.endswith(OPENING_LINE_ENDS):
                found.append(_decode_line(line))
                if isinstance(found[-1].data, SandboxStart):
                    break
    return found


def read_end(folder: RunFolder) -> Entry[RunEnd] | None:
    with contextlib.suppress(OSError, *MALFORMED), open(open_regular(folder.journal), "rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - TAIL_BYTES))
        if (line := file.read(TAIL_BYTES).splitlines(keepends=True)[-1]).endswith(b',"type":"run.end"}\n'):
            return _decode_line(line)
    return None


def read_agent_exit(folder: RunFolder) -> Entry[AgentExit] | None:
    """Read the last attempt's `agent.exit`. Only for a sealed journal, which nobody truncates while it is mapped."""
    with (
        contextlib.suppress(OSError, *MALFORMED),
        open(open_regular(folder.journal), "rb") as file,
        mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as journal,
    ):
        if (at := journal.rfind(b',"type":"agent.exit"}\n')) >= 0:
            journal.seek(journal.rfind(b"\n", 0, at) + 1)
            return _decode_line(journal.readline())
    return None


def _decode_line(line: bytes) -> Entry[Any]:
    fields = loads(line)
    return decode_entry(int(fields["seq"]), str(fields["time"]), str(fields["type"]), fields["data"])
