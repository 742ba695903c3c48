"""Read from a journal all that the run itself changed, and where the earlier contents are."""

import contextlib
import os
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from ..errors import Altered
from ..journal import entries
from ..journal.entries import FileChange, FileKeep
from ..journal.reader import JournalReader
from ..journal.values import Name, from_name, name_text, parse_timestamp
from ..outcome.facts import Facts
from ..state_dir import RunFolder
from ..store.reader import ContentMissing, Store
from ..tree.kept import LeftPath, decode_left_paths, stamp_of
from ..tree.tree import Version
from ..tree.workspace import Stamp
from .checkout import Content
from .history import validate_path, validate_version

ALSO_CHANGED = "someone else changed it too"
CRASH_SLACK_NS = 1_000_000_000
NEVER_SAVED = "no copy of its earlier content was saved"


class FileStep(NamedTuple):
    seq: int
    before: Version | None
    after: Version | None
    author: str  # run, outside, or unknown if both may have had a part in it.


@dataclass
class RunWork:
    """A run's changes. Those to ignored paths and to git are left out of a record from elsewhere."""

    folder: RunFolder
    files: dict[bytes, list[FileStep]] = field(default_factory=dict)
    keeps: dict[bytes, tuple[int, FileKeep]] = field(default_factory=dict)  # Of unrecorded paths, with the first step.
    last_step_ns: int = 0  # The time of the last entry that the run itself wrote.
    left: dict[bytes, LeftPath] | None = None  # None if the run died before it could list them, or never did.
    git: dict[tuple[bytes, bytes], list[tuple[int, entries.GitChange]]] = field(default_factory=dict)
    original: Path | None = None  # Of a private copy. It still has the files that the copy only showed.
    _first_kept: dict[bytes, tuple[int, FileKeep]] = field(default_factory=dict)
    _kept_by_digest: dict[str, FileKeep] = field(default_factory=dict)
    _in_original: dict[str, bytes] = field(default_factory=dict)  # The paths of unstored versions, by digest.
    _unlisted: set[bytes] = field(default_factory=set)  # Changed again after `left` listed them, by a run that died.

    @classmethod
    def read(
        cls,
        folder: RunFolder,
        facts: Facts,
        store: Store,
        *,
        is_trusted: bool,
        since: int = 0,
        original: Path | None = None,
    ) -> "RunWork":
        """Read a run's work. With `--improve`, the attempts that had ended by the step `since` count as its start."""
        work, last_time, period = cls(folder, original=original), facts.start.time, _Period()
        is_traced = facts.sandbox is not None and facts.sandbox.data.recorder == "trace"
        for entry in JournalReader(folder.journal):
            if facts.stop is None or entry.seq < facts.stop.seq:
                last_time = entry.time
            match data := entry.data:
                case FileChange():
                    before, after = (validate_version(Version.from_state(state)) for state in (data.before, data.after))
                    step = FileStep(entry.seq, before, after, _author(data, is_traced))
                    work.files.setdefault(path := validate_path(data.path), []).append(step)
                    if original and before and not before.stored:
                        work._in_original.setdefault(before.sha256, path)
                case FileKeep() if is_trusted:
                    period.keeps.append((entry.seq, data))
                case entries.GitChange() if is_trusted:
                    key = _validate_any_path(data.repository), from_name(data.name)
                    work.git.setdefault(key, []).append((entry.seq, data))
                case entries.IgnoredChanges() if is_trusted:
                    with contextlib.suppress(ContentMissing):
                        period.left = decode_left_paths(store.read(data.object))
                case entries.AttemptRollback() if not data.left:
                    period = _Period()  # All of it is as it was, and its kept files are gone.
                case entries.ImproveStart() | entries.AttemptStart() if facts.improvement:
                    work._add_period(period, is_over=entry.seq <= since or bool(period.end and period.end <= since))
                    period = _Period()
                case entries.AttemptResult():
                    period.end = entry.seq
        work._add_period(period, is_over=False)
        work.last_step_ns = int(parse_timestamp(last_time) * 1e9)
        return work

    def _add_period(self, period: "_Period", *, is_over: bool) -> None:
        """Join a period to the earlier ones: a path has its state before the first, and its stamp after the last."""
        earlier = {*self.keeps, *(self.left or ())}
        for seq, data in period.keeps:
            path = _validate_any_path(data.path)
            if data.file and not re.fullmatch(r"[0-9a-f]+", data.file):
                raise Altered("the record was altered: it has an invalid name for a saved file")
            if data.recorded and data.sha256 and (data.stored or data.file):
                self._kept_by_digest[data.sha256] = data
            if is_over:
                continue
            if data.recorded:
                self._first_kept.setdefault(path, (seq, data))
            elif path not in earlier:
                self.keeps[path] = self.keeps.get(path, (seq,))[0], data
            elif period.left is None:
                self._unlisted.add(path)
            elif self.left and path in self.left and data.kind != "folder":
                found = stamp_of(data.kind, data.mode, data.size, int(data.mtime))
                if found != self.left[path].stamp:  # Someone else changed it between the periods.
                    self.left[path] = self.left[path]._replace(is_mixed=True)
        if period.left is not None and not is_over:
            self.left = self.left or {}
            for path, new in period.left.items():
                old = self.left.get(path, new)
                self.left[path] = old._replace(stamp=new.stamp, is_mixed=old.is_mixed or new.is_mixed)

    def is_as_left(self, path: bytes, status: os.stat_result | None) -> bool:
        """Whether only the run has changed this folder or ignored path."""
        if self.left and path not in self._unlisted and (left := self.left.get(path)):
            return Stamp.of(status) == left.stamp and not left.is_mixed
        return status is None or status.st_mtime_ns <= self.last_step_ns + CRASH_SLACK_NS

    def kept_content(self, entry: FileKeep) -> Content:
        file = self.folder.kept / entry.file if entry.file else None
        if self.original and not (file or entry.stored) and entry.kind != "folder":
            return _shown_content(entry, self.original / name_text(entry.path))
        sha256 = entry.sha256 if entry.stored or file else None
        return Content(entry.kind, entry.mode, entry.size, sha256, int(entry.mtime), file=file)

    def content(self, version: Version | None) -> Content | None:
        """Return a recorded version with the place of its bytes, which may turn out to be missing."""
        if version is None:
            return None
        content = Content.of_version(version)
        entry = None if version.stored else self._kept_by_digest.get(version.sha256)
        if self.original and not (entry or version.stored) and (path := self._in_original.get(version.sha256)):
            return replace(content, file=self.original / os.fsdecode(path))
        return replace(content, file=self.folder.kept / entry.file) if entry and entry.file else content

    def has(self, version: Version) -> bool:
        """Whether a recorded version's bytes were saved."""
        return version.stored or version.sha256 in self._kept_by_digest or version.sha256 in self._in_original

    def unhashed_original(self, path: bytes, after: int) -> Content | None:
        """Return a large file that someone else had changed when the run destroyed it, and that no version names."""
        seq, entry = self._first_kept.get(path, (0, None))
        return self.kept_content(entry) if entry and entry.file and not entry.sha256 and seq > after else None


@dataclass
class _Period:
    """A stretch of a run in which each path's first state is kept: the whole run, or with `--improve` one attempt."""

    keeps: list[tuple[int, FileKeep]] = field(default_factory=list)
    left: dict[bytes, LeftPath] | None = None
    end: int = 0


def _shown_content(entry: FileKeep, source: Path) -> Content:
    """Return the content of a file or a link that a copy showed from its original."""
    if entry.kind == "link":
        return Content.of_bytes(os.fsencode(os.readlink(source)), "link", entry.mode, int(entry.mtime))
    return Content(entry.kind, entry.mode, entry.size, None, int(entry.mtime), file=source)


def _author(data: FileChange, is_traced: bool) -> str:
    if data.mixed or data.after_death:
        return "unknown"
    by_run = data.found_later or data.check or data.rollback or data.command is not None or not is_traced
    return "run" if by_run and not data.outside else "outside"


def _validate_any_path(name: Name) -> bytes:
    """Return a recorded path that may be in a git folder. Raise if it leaves the workspace."""
    path = from_name(name)
    if b"\0" in path or not {b"", b".", b".."}.isdisjoint(path.split(b"/")):
        raise Altered("the record was altered: it has an invalid path")
    return path
