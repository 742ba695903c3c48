"""Finds the run that a user names as RUN, and reads the few entries that show its state."""

import contextlib
import heapq
import mmap
import os
import re
import shlex
import time
from collections.abc import Iterable, Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

from .. import limits, text
from ..errors import Altered, UsageError
from ..fs import open_regular
from ..journal.entries import AnyEntry, Entry, MalformedEntry, RunEnd, RunStart, SandboxStart, decode_entry
from ..journal.reader import JournalReader
from ..journal.values import loads, name_text
from ..journal.writer import is_being_written
from ..outcome.facts import MALFORMED, Facts, gather_facts
from ..state_dir import JOURNAL, UNDO_PREFIX, VERDICT, RunFolder, StateDir
from . import archive, order, pending
from .order import ListedRun

MIN_ID_END_CHARACTERS = 4  # The random part. Fewer would too often match a run by chance.
MAX_SILENCE_SECONDS = 120  # Well above the minute for which NFS may keep a file's old time.


def find_run(name: str | os.PathLike[str], home: StateDir) -> RunFolder:
    found = find(name, home)
    if isinstance(found, RunFolder):
        return found
    raise UsageError(
        f"{found} is not a run or an export",
        hint="If it is a receipt, it has no file contents. Use supervisor verify or supervisor show.",
    )


def find(name: str | os.PathLike[str], home: StateDir) -> RunFolder | Path:
    """Return the folder of the run that `name` means, or else the path of a file that may be a receipt.

    It is tried as "last", a whole id, a run's name, the start or end of an id, and a path.
    """
    typed = name.strip().lower() if isinstance(name, str) else ""
    if typed == "last":
        if last := _prefer_this_project(newest_first(home), home):
            return last
        raise UsageError(f"there is no run yet in {home.runs}", hint="Start one with: supervisor run -- COMMAND")
    if typed.startswith(UNDO_PREFIX) and "/" not in typed and (home.undos / typed).is_dir():
        return RunFolder(home.undos / typed)
    is_word = bool(typed) and "/" not in typed
    if is_word and not typed.startswith(".") and len(typed) < 100 and home.run(typed).path.is_dir():
        return home.run(typed)
    runs = list(newest_first(home)) if typed and not typed.startswith(("/", ".", "~")) else []
    if named := _prefer_this_project((run for run in runs if run.name == str(name).strip()), home):
        return named
    may_be_end = len(typed) >= MIN_ID_END_CHARACTERS
    matching = [run.id for run in runs if run.id.startswith(typed) or (may_be_end and run.id.endswith(typed))]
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
        raise UsageError(f'"{name}" matches several runs: {text.join_first(matching)}', hint="Type more of the id.")
    if any(run.group == name for run in runs):
        raise UsageError(
            f'"{name}" is a group, not a run', hint=f"List its runs: supervisor ps --group {shlex.quote(str(name))}"
        )
    known = ["last", *(word for run in runs[:1000] for word in (run.id, run.name) if word)]
    guess = text.did_you_mean(str(name), known)
    hint = 'Give an id, a name, "last" or the path of a record. To list the runs: supervisor ps --all'
    raise UsageError(f'there is no run "{name}" in {home.runs}{guess}', hint=None if guess else hint)


def find_group(group: str, home: StateDir) -> list[RunFolder]:
    """Return a group's runs and queued jobs, oldest first. Raises UsageError if it has none."""
    runs = [run for run in newest_first(home) if run.group]
    if found := [home.run(run.id) for run in reversed(runs) if run.group == group]:
        return found
    groups = list(dict.fromkeys(run.group for run in runs))
    guess = text.did_you_mean(group, groups)
    hint = f"The groups are {text.join_first(groups, 6)}." if groups else "Start one with: supervisor run --group NAME"
    raise UsageError(f'there is no group "{group}"{guess}', hint=None if guess else hint)


def newest_first(home: StateDir) -> Iterator[ListedRun]:
    """Yield every run and queued job, starting with the one that was submitted last, whatever the clock said.

    A run that the order file lacks, such as one that was copied into the state folder, is placed by its id's time.
    """
    # Pending ids are read first, so that a job which starts meanwhile is not missed.
    unlisted, listed = {*home.pending_ids(), *home.run_ids()}, []
    for run in order.read_newest_first(home):
        if run.id in unlisted:
            unlisted.remove(run.id)
            listed.append(run)
    return heapq.merge(listed, _order_by_clock(unlisted, home), key=lambda run: run.id, reverse=True)


def _order_by_clock(ids: Iterable[str], home: StateDir) -> Iterator[ListedRun]:
    # An id gives the time only to the second.
    for _, same_second in groupby(sorted(ids, reverse=True), key=lambda run: run.rpartition("-")[0]):
        starts = {run: read_start(home.run(run)) for run in same_second}
        for run, start in sorted(starts.items(), key=lambda it: submitted_at(it[1]) if it[1] else "", reverse=True):
            yield ListedRun.of(run, start.data) if start else ListedRun(run)


def _prefer_this_project(runs: Iterable[ListedRun], home: StateDir) -> RunFolder | None:
    """Return the first of these runs whose project contains the current folder, or else the first of all."""
    try:
        here = Path.cwd()
    except OSError:
        here = Path("/")
    first = None
    for folder in (home.run(run.id) for run in runs):
        if start := read_start(folder):
            first = first or folder
            if here.is_relative_to(name_text(start.data.workspace)):
                return folder
    return first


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
        raise UsageError(f"run {run} is queued, and has no record yet", hint=f"Wait for it with: supervisor wait {run}")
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
        return "running" if facts.holds or facts.before else "waiting"
    return "unknown"


# `type` is the last key of a line.
OPENING_LINE_ENDS = tuple(
    b',"type":"%s"}\n' % type for type in b"run.start hold.acquire tree.snapshot sandbox.start".split()
)
ATTEMPT_LINE_END = re.compile(rb',"type":"(?:agent\.exit|run\.stop|\w+\.result|attempt\.start|improve\.\w+)"\}\n')
CLOSING_LINE_END = re.compile(rb',"type":"(?:agent\.exit|check\.result|metric\.result|run\.stop)"}\n')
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


def read_closing_entries(folder: RunFolder, *, every_attempt: bool = False) -> list[AnyEntry]:
    """Read the last attempt's `agent.exit`, and the results after it. Only for a sealed journal: it is mapped."""
    found: list[AnyEntry] = []
    with (
        contextlib.suppress(OSError, *MALFORMED),
        open(open_regular(folder.journal), "rb") as file,
        mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as journal,
    ):
        last = max(0, journal.rfind(b',"type":"agent.exit"}\n'))
        for match in ATTEMPT_LINE_END.finditer(journal) if every_attempt else CLOSING_LINE_END.finditer(journal, last):
            found.append(_decode_line(journal[journal.rfind(b"\n", 0, match.start()) + 1 : match.end()]))
    return found


def _decode_line(line: bytes) -> Entry[Any]:
    fields = loads(line)
    return decode_entry(int(fields["seq"]), str(fields["time"]), str(fields["type"]), fields["data"])
