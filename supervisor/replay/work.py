"""Read from a journal all that the run itself changed, and where the earlier contents are."""

import os
import re
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from ..errors import Altered
from ..journal import entries
from ..journal.entries import FileChange, FileKeep
from ..journal.reader import JournalReader
from ..journal.values import Name, from_name, parse_timestamp
from ..outcome.facts import Facts
from ..state_dir import RunFolder
from ..store.reader import ContentMissing, Store
from ..tree.kept import LeftPath, decode_left_paths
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
    _first_kept: dict[bytes, tuple[int, FileKeep]] = field(default_factory=dict)
    _kept_by_digest: dict[str, FileKeep] = field(default_factory=dict)

    @classmethod
    def read(cls, folder: RunFolder, facts: Facts, store: Store, *, is_trusted: bool) -> "RunWork":
        work, last_time = cls(folder), facts.start.time
        is_traced = facts.sandbox is not None and facts.sandbox.data.recorder == "trace"
        for entry in JournalReader(folder.journal):
            if facts.stop is None or entry.seq < facts.stop.seq:
                last_time = entry.time
            match data := entry.data:
                case FileChange():
                    before, after = (validate_version(Version.from_state(state)) for state in (data.before, data.after))
                    step = FileStep(entry.seq, before, after, _author(data, is_traced))
                    work.files.setdefault(validate_path(data.path), []).append(step)
                case FileKeep() if is_trusted:
                    work._add_keep(entry.seq, data)
                case entries.GitChange() if is_trusted:
                    key = _validate_any_path(data.repository), from_name(data.name)
                    work.git.setdefault(key, []).append((entry.seq, data))
                case entries.IgnoredChanges() if is_trusted:
                    try:
                        work.left = decode_left_paths(store.read(data.object))
                    except ContentMissing:
                        continue
        work.last_step_ns = int(parse_timestamp(last_time) * 1e9)
        return work

    def _add_keep(self, seq: int, data: FileKeep) -> None:
        path = _validate_any_path(data.path)
        if data.file and not re.fullmatch(r"[0-9a-f]+", data.file):
            raise Altered("the record was altered: it names a kept file that no run can have kept")
        if data.recorded:
            self._first_kept.setdefault(path, (seq, data))
            if data.sha256 and (data.stored or data.file):
                self._kept_by_digest[data.sha256] = data
        else:
            self.keeps[path] = self.keeps.get(path, (seq,))[0], data

    def is_as_left(self, path: bytes, status: os.stat_result | None) -> bool:
        """Whether only the run has changed this folder or ignored path."""
        if self.left and (left := self.left.get(path)):
            return Stamp.of(status) == left.stamp and not left.is_mixed
        return status is None or status.st_mtime_ns <= self.last_step_ns + CRASH_SLACK_NS

    def kept_content(self, entry: FileKeep) -> Content:
        file = self.folder.kept / entry.file if entry.file else None
        sha256 = entry.sha256 if entry.stored or file else None
        return Content(entry.kind, entry.mode, entry.size, sha256, int(entry.mtime), file=file)

    def content(self, version: Version | None) -> Content | None:
        """Return a recorded version with the place of its bytes, which may turn out to be missing."""
        if version is None:
            return None
        content = Content.of_version(version)
        entry = None if version.stored else self._kept_by_digest.get(version.sha256)
        return replace(content, file=self.folder.kept / entry.file) if entry and entry.file else content

    def has(self, version: Version) -> bool:
        """Whether a recorded version's bytes were saved."""
        return version.stored or version.sha256 in self._kept_by_digest

    def unhashed_original(self, path: bytes, after: int) -> Content | None:
        """Return a large file that someone else had changed when the run destroyed it, and that no version names."""
        seq, entry = self._first_kept.get(path, (0, None))
        return self.kept_content(entry) if entry and entry.file and not entry.sha256 and seq > after else None


def _author(data: FileChange, is_traced: bool) -> str:
    if data.mixed or data.after_death:
        return "unknown"
    by_run = data.found_later or data.check or data.command is not None or not is_traced
    return "run" if by_run and not data.outside else "outside"


def _validate_any_path(name: Name) -> bytes:
    """Return a recorded path that may be in a git folder. Raise if it leaves the workspace."""
    path = from_name(name)
    if b"\0" in path or not {b"", b".", b".."}.isdisjoint(path.split(b"/")):
        raise Altered("the record was altered: it names a path that no run can have recorded")
    return path
