"""Find the files that were edited from outside while a job waited, and the version of each that the job should see.

That version is the submitted one, with what the user's runs have written since. Their journals say what that is.
"""

import contextlib
import os
import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..fs import open_regular
from ..journal.entries import Entry, FileChange, FileState, SandboxStart, SubmittedFiles, decode_entry
from ..journal.values import from_name, loads
from ..outcome.facts import MALFORMED
from ..replay.checkout import Content
from ..replay.merge import Conflict, merge_files
from ..replay.queued import records_since
from ..state_dir import RunFolder, StateDir
from ..store.reader import ContentMissing, Store
from ..tree.index import TreeIndex, parent_folders
from ..tree.workspace import Stamp
from .logs import LOG_NAME, has_only_grown, open_for_writing
from .submitted import SubmittedTree

# Within this time, a run's write is in its journal, and a log that a loop appends to has grown again.
SETTLE_SECONDS = 1.2
LINE_ENDS = tuple(b',"type":"%s"}\n' % kind.TYPE.encode() for kind in (FileChange, SandboxStart, SubmittedFiles))


def find_outside_edits(
    tree: SubmittedTree, index: TreeIndex, store: Store, home: StateDir, run: str, check_cancelled: Callable[[], None]
) -> dict[bytes, Content]:
    """Return what each edited file should be. `index` is the workspace's, and `run` is the job that starts now."""
    scanned = time.time()
    for _ in index.scan(lambda *_: check_cancelled(), at_start=True):
        pass
    differing = {path: content for path, content in tree.contents().items() if _differs(index, path, content)}
    if not differing:
        return {}
    for path in open_for_writing(index.disk.root):
        differing.pop(path, None)

    def read_writes() -> RunWrites:
        return RunWrites.read(differing, index.disk.root, tree.time, scanned, home, run)

    writes = read_writes()
    edits = writes.unexplained(differing, index, store)
    grown = {path for path, content in edits.items() if has_only_grown(index.disk, path, content)}
    logs = set(filter(LOG_NAME.search, grown))
    if pause := _seconds_until_settled(index, (edits.keys() if writes.has_live_runs else grown) - logs):
        time.sleep(pause)
        check_cancelled()
        logs |= {path for path in grown if _has_grown_since_scan(index, path)}
        edits = read_writes().unexplained(differing, index, store)
    return {path: content for path, content in edits.items() if path not in logs}


def _differs(index: TreeIndex, path: bytes, submitted: Content) -> bool:
    if index.ignore_rules.ignores_file(path):
        return False
    if index.unreadable and not index.unreadable.keys().isdisjoint(parent_folders(path)):
        return False
    if submitted.sha256 is None:
        return _stamp(index, path) != submitted.stamp
    return _identity(index.tree.files.get(path)) != _identity(submitted)


def _identity(state: Any) -> tuple[object, ...] | None:
    """Return what tells the versions of a file apart, for a `Content` or a `Version`."""
    return (state.sha256, state.kind, state.mode) if state else None


def _status(index: TreeIndex, path: bytes) -> os.stat_result | None:
    with contextlib.suppress(OSError):
        return index.disk.status(path)
    return None


def _stamp(index: TreeIndex, path: bytes) -> Stamp | None:
    return Stamp.of(_status(index, path))


def _has_grown_since_scan(index: TreeIndex, path: bytes) -> bool:
    version = index.tree.files.get(path)
    return version is not None and has_only_grown(index.disk, path, Content.of_version(version))


def _seconds_until_settled(index: TreeIndex, paths: Collection[bytes]) -> float:
    """Return how long to wait until the latest change of these paths is SETTLE_SECONDS old."""
    latest = 0.0
    for path in paths:
        statuses = (_status(index, place) for place in (path, *parent_folders(path), b"."))
        latest = max(latest, next((status.st_ctime for status in statuses if status), 0))
    return min(SETTLE_SECONDS, max(0, latest + SETTLE_SECONDS - time.time()))


@dataclass
class RunWrites:
    """What runs, and applying their copies, did to some files of a workspace after a certain time."""

    steps: dict[bytes, list[Entry[FileChange]]] = field(default_factory=dict)
    in_use: set[bytes] = field(default_factory=set)  # A run that may write them again has, or its output goes there.
    has_live_runs: bool = False

    @classmethod
    def read(
        cls, paths: Collection[bytes], workspace: Path, since: str, scanned: float, home: StateDir, run: str
    ) -> "RunWrites":
        writes, by_full_path = cls(), {os.fsencode(workspace) + b"/" + path: path for path in paths}
        for folder, start, written in records_since(since, workspace, home):
            is_restore = folder.path.parent == home.undos and start.argv[1:2] == ["restore"]
            if start.run == run or start.copy or is_restore:
                continue
            prefix = from_name(start.workspace) + b"/"
            is_live = folder.path.parent == home.runs and (written >= scanned or not folder.verdict.exists())
            writes.has_live_runs |= is_live and not folder.pending.exists()
            writes.in_use.update(by_full_path.get(prefix + from_name(name), b"") for name in start.own_output or ())
            for entry in _own_changes(folder):
                if path := by_full_path.get(prefix + from_name(entry.data.path)):
                    if entry.time >= since:
                        writes.steps.setdefault(path, []).append(entry)
                    if is_live:
                        writes.in_use.add(path)
        return writes

    def unexplained(self, submitted: dict[bytes, Content], index: TreeIndex, store: Store) -> dict[bytes, Content]:
        """Return, for each file whose present state no run accounts for, what the runs alone would have made of it."""
        edits = {}
        for path in submitted.keys() - self.in_use:
            versions: list[Content | None] = [submitted[path]]
            for step in sorted(self.steps.get(path, ()), key=lambda entry: entry.time):
                before, after = _content(step.data.before), _content(step.data.after)
                if _identity(before) not in map(_identity, versions):  # The run wrote on top of an edit.
                    with contextlib.suppress(Conflict, ContentMissing):
                        after = merge_files(before, versions[-1], after, store)
                versions.append(after)
            # An earlier version counts too, since `restore` may have brought it back.
            if (last := versions[-1]) and _identity(index.tree.files.get(path)) not in map(_identity, versions):
                edits[path] = last
        return edits


def _content(state: FileState | None) -> Content | None:
    return Content(state.kind, state.mode, state.size, state.sha256) if state else None


def _own_changes(folder: RunFolder) -> Iterator[Entry[FileChange]]:
    """Yield the changes that a run made in the workspace itself. Only the lines needed are parsed, unchecked."""
    is_traced = False
    with contextlib.suppress(OSError, *MALFORMED), open(open_regular(folder.journal), "rb") as journal:
        for fields in (loads(line) for line in journal if line.endswith(LINE_ENDS)):
            entry = decode_entry(fields["seq"], fields["time"], fields["type"], fields["data"])
            match data := entry.data:
                case SubmittedFiles() if data.copy:
                    return
                case SandboxStart():
                    is_traced = data.recorder == "trace"
                case FileChange() if not (data.outside or data.after_death):
                    if data.command is not None or data.check or data.found_later or data.mixed or not is_traced:
                        yield entry
