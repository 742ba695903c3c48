"""Read what is in a private copy: the work of its runs, what their checks wrote, and what was edited there later."""

import contextlib
import os
import stat
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from .. import limits
from ..journal.entries import FileKeep
from ..journal.values import parse_timestamp
from ..outcome.facts import Facts
from ..replay.checkout import Content
from ..replay.history import History, RecordingSettings
from ..replay.work import RunWork
from ..state_dir import RunFolder
from ..store.reader import Store
from ..tree.disk import COARSEST_FILE_TIMES_NS, FileReplaced, is_file_or_link, read_version
from ..tree.index import parent_folders
from ..tree.kept import LeftPath, describe
from ..tree.layered import is_whiteout
from ..tree.tree import Version, same
from ..tree.workspace import Stamp, WorkspaceDisk, is_cache
from .private import PrivateCopy

Files = dict[bytes, Version]


class Unrecorded(NamedTuple):
    """A folder or an ignored path that has changed in the copy."""

    existed: bool
    before: FileKeep | None  # None if it did not exist, or if its state is not known.
    author: str  # run, check or outside


def differing(one: Files, other: Files) -> set[bytes]:
    return {path for path in one.keys() | other.keys() if not same(one.get(path), other.get(path))}


def in_git_folder(path: bytes) -> bool:
    return b".git" in path.lower().split(b"/")


class CopyWork:
    """The base is the first run's start, since a retry goes on in the same copy."""

    def __init__(self, copy: PrivateCopy, runs: Sequence[tuple[RunFolder, Facts]], store: Store) -> None:
        self.copy, self.store, self._read_ns = copy, store, time.time_ns()
        self.first, self.last = runs[0][1], runs[-1][1]
        self.records = [RunWork.read(folder, facts, store, is_trusted=True) for folder, facts in runs]
        self.rules = RecordingSettings(self.last).make_ignore_rules()
        self.disk, self._own_disk, self._shown = copy.open_disk(), WorkspaceDisk(copy.root), set(copy.view().shown)
        self.ended_ns = int(parse_timestamp(self.last.last.time) * 1e9)
        self.began_ns = int(parse_timestamp((self.first.before or self.first.start).time) * 1e9)
        self.has_crashed = bool(self.last.stop and self.last.stop.data.why in ("died", "failure"))
        self.unreadable: dict[bytes, str] = {}

        self.own: set[bytes] = set()  # The recorded paths that the runs changed.
        self.base: Files = {}
        final: Files = {}  # After the last check.
        for number, (folder, facts) in enumerate(runs):
            history = History(folder, store)
            start = history.tree_at(0).files
            if number:
                # A repair before a retry is part of what the retry judged.
                self.own |= {path for path in differing(final, start) if not self._is_live(path)}
            else:
                self.base = start
            self.own |= facts.changes.keys()
            final = history.tree_at(None).files
        self.judged = history.tree_at(self.last.after.seq).files if self.last.after else final
        self.now = self._read_files(final)
        outside = {path for _, facts in runs for path in facts.outside_changes} | differing(final, self.now)
        self.work = {path: self.judged.get(path) for path in self.own & differing(self.base, self.judged)}
        expected = {path: version for path, version in (self.base | self.work).items() if version}
        extra = {path for path in differing(expected, self.now) if not self._is_live(path)}
        self.edited, self.by_checks = extra & outside, extra - outside
        self.unrecorded = self._read_unrecorded([facts for _, facts in runs])

    def close(self) -> None:
        self.disk.close()
        self._own_disk.close()

    def _read_files(self, final: Files) -> Files:
        """Return the copy's recorded files. Only those that may have changed since they were recorded are hashed."""
        snapshot = self.last.after or self.last.before or self.last.start
        settled_ns = parse_timestamp(snapshot.time) * 1e9 - COARSEST_FILE_TIMES_NS
        files = {}
        for path, status in self.disk.walk(self.rules):
            if isinstance(status, OSError):
                self.unreadable[path] = str(status.strerror)
            elif not stat.S_ISDIR(status.st_mode):
                known, is_shown = final.get(path), self.disk.is_shown(path)
                is_alike = known and (known.size, known.mode) == (status.st_size, stat.S_IMODE(status.st_mode))
                try:
                    if not (is_shown or (is_alike and status.st_ctime_ns < settled_ns)):
                        read = read_version(self.disk, path, status, None).version
                        known = known if same(known, read) else read
                except (OSError, FileReplaced) as error:
                    self.unreadable[path] = getattr(error, "strerror", "it keeps changing")
                if known:
                    files[path] = known
        unseen = final.keys() - files.keys()
        return files | {path: final[path] for path in unseen if self.rules.ignores_file(path) or self._is_live(path)}

    def _is_live(self, path: bytes) -> bool:
        """Whether the copy shows the workspace's own state of a path, so that a change to it is not in the copy."""
        places = [path, *parent_folders(path)]
        if self._shown.isdisjoint(places):
            return False
        if self.disk.status_or_none(path):
            return self.disk.is_shown(path)
        return not any((status := self._own_disk.status_or_none(place)) and is_whiteout(status) for place in places)

    def _read_unrecorded(self, runs: Sequence[Facts]) -> dict[bytes, Unrecorded]:
        found: dict[bytes, Unrecorded] = {}
        for record, facts in zip(self.records, runs, strict=True):
            checks_began = facts.after.seq if facts.after else facts.last.seq
            for path, left in self._left_paths(record, facts):
                if is_cache(path) or in_git_folder(path):
                    continue
                stamps = Stamp.of(self.disk.status_or_none(path)), left.stamp
                is_recorded = not (self.rules.ignores_file(path) or any(stamp and stamp.is_folder for stamp in stamps))
                is_as_left = stamps[0] == stamps[1] or is_recorded or path in self.judged
                author = "check" if left.step > checks_began else "run"
                earlier = found.get(path, Unrecorded(left.existed, record.keeps.get(path, (0, None))[1], author))
                author = "run" if earlier.author != "check" else author
                if path in self.base:  # It was a file, which has a move of its own.
                    earlier = Unrecorded(False, None, author)
                found[path] = earlier._replace(author=author if is_as_left else "outside")
        for path, status in self._changed_since(self.ended_ns):
            is_new_folder = stat.S_ISDIR(status.st_mode) and not self.disk.children(path)
            if path not in found and (is_new_folder or not stat.S_ISDIR(status.st_mode)):
                found[path] = Unrecorded(False, None, "outside")
        return found

    def _left_paths(self, record: RunWork, facts: Facts) -> Iterator[tuple[bytes, LeftPath]]:
        """Yield how a run left each path. One that died could not list them, so they are taken from the disk."""
        if record.left is not None:
            yield from record.left.items()
        elif facts.before and facts.stop and facts.sandbox:
            began_ns = int(parse_timestamp(facts.before.time) * 1e9)
            for path in {*record.keeps, *(path for path, _ in self._changed_since(began_ns))}:
                status = self.disk.status_or_none(path)
                yield path, LeftPath(0, path in record.keeps, Stamp.of(status), False)

    def _changed_since(self, time_ns: int) -> Iterator[tuple[bytes, os.stat_result]]:
        """Yield the copy's own folders and ignored files that have changed since then."""
        folders = [b""]
        while folders:
            for path in self._own_disk.children(folders.pop()):
                if is_cache(path) or in_git_folder(path) or not (status := self._own_disk.status_or_none(path)):
                    continue
                is_folder = stat.S_ISDIR(status.st_mode)
                folders += [path] * is_folder
                is_unrecorded = is_folder or (is_file_or_link(status) and self.rules.ignores_file(path))
                if status.st_mtime_ns > time_ns and is_unrecorded and path not in self._shown:
                    yield path, status

    def find_later_edits(self) -> list[bytes]:
        """Return the files and git refs that have changed in the copy since it was read."""
        with contextlib.closing(WorkspaceDisk(self.copy.git_folder.parent)) as checkout:
            files = [(path, status) for path, status in self._own_disk.below(b"") if not in_git_folder(path)]
            files += checkout.below(b".git/refs")
        changed = (path for path, status in files if status.st_ctime_ns > self._read_ns and is_file_or_link(status))
        return [path for path in changed if not is_cache(path)]

    def content(self, path: bytes, version: Version | None) -> Content | None:
        """Return a version of a recorded file, with the place of its bytes."""
        if version is None:
            return None
        is_in_copy = same(version, self.now.get(path))
        if is_in_copy and (version.kind == "link" or not version.stored or version.size > limits.MAX_COPIED_FILE_BYTES):
            return self._from_disk(path, Content.of_version(version))
        record = next((record for record in self.records if record.has(version)), self.records[0])
        return record.content(version)

    def unrecorded_content(self, path: bytes) -> Content | None:
        """Return what the copy has at a folder's or an ignored path."""
        status = self.disk.status_or_none(path)
        if status is None or not (stat.S_ISDIR(status.st_mode) or is_file_or_link(status)):
            return None
        entry = describe(path, status, recorded=False)
        if entry.kind == "folder":
            return Content("folder", entry.mode)
        return self._from_disk(path, Content(entry.kind, entry.mode, entry.size, None, status.st_mtime_ns))

    def _from_disk(self, path: bytes, content: Content) -> Content:
        if content.kind != "link":
            return replace(content, file=self.disk.host_path(path))
        target, root = self.disk.readlink(path), os.fsencode(self.copy.root)
        if (target + b"/").startswith(root + b"/"):  # Without namespaces, a run sees the copy's own path.
            target = os.fsencode(self.copy.project) + target[len(root) :]
        return Content.of_bytes(target, "link", content.mode, content.mtime)

    def linked_original(self, path: bytes) -> bytes | None:
        """Return the workspace's path for which a link in the copy stands, if it is one that leads there.

        Without namespaces a shown path is such a link, and `cp -r` copies the link in place of the content.
        """
        if not self.last.start.data.worked_in:
            return None
        with contextlib.suppress(OSError):
            target, project = self._own_disk.readlink(path), os.fsencode(self.copy.project) + b"/"
            return target.removeprefix(project) if target.startswith(project) else None
        return None

    def ignored_top(self, path: bytes) -> bytes:
        """Return the outermost ignored folder that holds a path, or else the path."""
        return next((top for top in reversed([*parent_folders(path)]) if self.rules.ignores_folder(top)), path)
