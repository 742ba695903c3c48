"""Follow the paths that the run's own processes change, so that its work can be told from that of others, and undone.

The tree follows the recorded files of a traced agent. This follows the rest: folders, ignored paths, git's state, and
all that a check or a sampled agent changes. A path is *active* from a call that may change it until no process has
it open. It then has the stamp that the run left, and any later stamp is someone else's work.
"""

import errno
import os
import stat
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from ..backends.copy_view import CopyView
from ..backends.sandbox import POLL_SECONDS, Event, Sandbox
from ..fs import is_within
from ..journal.entries import ChangeCounts, IgnoredChanges
from ..journal.values import to_name
from ..journal.writer import Journal
from ..store.writer import StoreWriter
from ..tree.disk import is_file_or_link
from ..tree.git_folder import LIST_FILES, PACKED_REFS, split_git_path, state_name
from ..tree.index import Change, TreeIndex
from ..tree.kept import LeftPath, describe, encode_left_paths
from ..tree.workspace import OUTER_GIT, Stamp, WorkspaceDisk, is_cache
from .git_changes import GitChanges
from .hard_links import HardLinks
from .open_files import OpenFiles
from .originals import Originals
from .place import WorkspacePlace
from .statuses import read_statuses
from .writers import Writers

IN_PLACE_ACTIONS = (b"open", b"replace", b"truncate")
SETTLE_SECONDS = 0.25
MAX_CALL_SECONDS = 5.0  # After this long, a call that has had no effect is taken to have returned.
PAUSE_FACTOR = 50  # After a look at the open files, pause for this many times its duration.
MAX_COUNTED_FOLDERS = 100


def is_in_workspace(path: bytes) -> bool:
    """Whether a path from the sandbox is in the workspace. Others are empty, or `/INODE` if they have hard links."""
    return path[:1] not in (b"", b"/")


def _is_folder(status: os.stat_result | None) -> bool:
    return status is not None and stat.S_ISDIR(status.st_mode)


@dataclass(slots=True)
class Touch:
    step: int  # The journal's length when the run first changed the path.
    first: Stamp | None
    stamp: Stamp | None  # Before the latest call while it is active, and after that as the run left it.
    active_since: float | None = None
    is_kept: bool = False  # Whether there is nothing more to keep of it.
    is_mixed: bool = False  # Whether someone else changed it between two of the run's calls.
    is_journalled: bool = False  # For a recorded path: whether the journal has the run's latest change.
    is_new_file: bool = False  # Whether the run's latest call made it, as anything but a folder.


class Touches:
    def __init__(
        self,
        disk: WorkspaceDisk,
        index: TreeIndex,
        originals: Originals,
        journal: Journal,
        store: StoreWriter,
        record: Callable[[list[Change], int | None], None],
        record_gap: Callable[[str, str, bytes], None],
        check_cancelled: Callable[[], None],
        writers: Writers,
        place: WorkspacePlace,
    ) -> None:
        self.granted: list[Path] = []  # The folders outside the workspace in which sandboxes report their writes.
        self.output_parts: list[str] = []  # They wait before they make a file whose path contains one of these.
        self._writers, self._place = writers, place
        self.git = GitChanges(disk, journal, store)
        self.has_started = self.wants_reads = False
        self.reads: set[bytes] | None = None  # What the latest untraced sandbox opened, if it reported that.
        self.is_blind = False  # Whether the latest sandbox may have changed paths without a report.
        self.was_blind = False  # Whether any process of the run may have.
        self._disk, self._index, self._originals = disk, index, originals
        self._journal, self._store, self._record, self._record_gap = journal, store, record, record_gap
        self._links = HardLinks(disk, check_cancelled)
        self._touches: dict[bytes, Touch] = {}
        self._forgotten: set[bytes] = set()  # The paths of earlier attempts.
        self._active: set[bytes] = set()
        self._written: set[bytes] = set()  # Paths that the run has made or opened, and may still have open.
        self._arriving: set[bytes] = set()  # Paths to which a call is about to move something from outside.
        self._copy: CopyView | None = None
        self._protected: Sequence[Path] = ()
        self._is_traced = False
        self._next_look = self._next_poll = 0.0

    def on_start(self, sandbox: Sandbox) -> None:
        self._place.require_unmoved()  # Only now is it certain which folder the sandbox has.
        confinement = sandbox.confinement
        self._copy = confinement.copy
        self._protected = confinement.protected if confinement.container else ()
        self.has_started, self._is_traced = True, not sandbox.why_untraced
        self.is_blind = not (self._is_traced or sandbox.watch)
        self.reads = set() if sandbox.watch == "reads" else None
        if self.is_blind:
            self.note_unreported()
            why = "this host hides the system calls of checks, so what they did in ignored folders cannot be undone"
            self._record_gap("ignored", why, b"")
            repository = OUTER_GIT if self._disk.git_folder else b".git"
            for rest in (b"HEAD", PACKED_REFS, *LIST_FILES.values()):
                self._touch(repository + b"/" + rest, None, b"open")
            for path, status in self._disk.below(repository):
                self._touch(path, status, b"remove")

    def handle(self, sandbox: Sandbox, events: list[Event]) -> None:
        """Process a sandbox's events, and settle the paths that it has finished with. Call it often."""
        self._note_arrivals()
        for event in events:
            if event[0] == b"touch" and event[1] == b"1":
                if not self.refuse_move_of_shown(sandbox, event[2], event[3]):
                    self.before_change(event[2], event[3:])
                    sandbox.channel.answer(True)
            elif event[0] == b"touch":
                if event[2] == b"blind":
                    self.is_blind = True
                    self.note_unreported()
                self.after_the_fact(event[2], event[3:])
            elif event[0] == b"granted":
                self.on_granted(sandbox, event[1:])
            elif event[0] == b"read" and self.reads is not None:
                self.reads.add(event[2])
        self._originals.make_room()
        if (now := time.monotonic()) >= self._next_poll or sandbox.finished:
            self._next_poll = now + POLL_SECONDS
            self._writers.poll()
            self._place.observe(is_mounted=sandbox.confinement.container is not None)
        if sandbox.finished:
            self.settle(list(self._active))
        elif self._active and not self.is_blind and time.monotonic() >= self._next_look:
            began = time.thread_time()
            self._settle_closed(sandbox)
            self._next_look = time.monotonic() + max(SETTLE_SECONDS, PAUSE_FACTOR * (time.thread_time() - began))

    def on_granted(self, sandbox: Sandbox, fields: Sequence[bytes]) -> None:
        """Handle an event of sandbox/granted_writes.py."""
        self._writers.note(fields[0], fields[1:])
        sandbox.channel.answer(True)

    def note_unreported(self) -> None:
        """Note that a process may have changed any path without a report."""
        self.was_blind = self._writers.is_blind = True

    def may_have_changed(self, matches: Callable[[bytes], object]) -> bool:
        """Whether the run's processes may have changed a path that `matches` accepts."""
        return self.was_blind or any(map(matches, self._touches)) or any(map(matches, self._forgotten))

    def refuse_move_of_shown(self, sandbox: Sandbox, action: bytes, source: bytes) -> bool:
        """Fail a stopped call that renames a copy's shown folder, or one above it. Return whether it is such a call.

        Only the link or the mount would move, and not the files. After EXDEV, `mv` copies and then removes them.
        """
        if not (action == b"rename" and self._copy and is_in_workspace(source)):
            return False
        moved = (top for top in self._copy.shown if (top + b"/").startswith(source + b"/"))
        if not any(_is_folder(self._disk.status_or_none(top)) for top in moved):
            return False
        sandbox.channel.refuse(errno.EXDEV if self._copy.has_overlays else errno.EBUSY)
        return True

    def before_change(self, action: bytes, paths: Sequence[bytes]) -> None:
        """Keep what a stopped call may destroy."""
        statuses = [self._disk.status_or_none(path) if is_in_workspace(path) else None for path in paths]
        if action in (*IN_PLACE_ACTIONS, b"chmod"):
            self._before_change_in_place(action, paths[0], statuses[0])
        else:
            self._before_change_of_names(action, paths, statuses)
        named = [path if is_in_workspace(path) else b"" for path in paths]
        # The tracer reports an open again when it has succeeded.
        self._writers.note(action, named, opens=not self._is_traced or action == b"truncate")
        if self._copy and self._copy.shown:
            self._stop_showing(self._copy, action, [path for path in paths if path])

    def _stop_showing(self, copy: CopyView, action: bytes, paths: list[bytes]) -> None:
        """Give a copy its own version of each shown path that a call is about to change."""
        moved = tuple(path + b"/" for path in paths if action == b"rename")
        for path in [top for top in copy.shown if top in paths or top.startswith(moved)]:
            status = self._disk.status_or_none(path)
            if status is None or self._is_protected(path):
                continue
            if stat.S_ISDIR(status.st_mode) and (path not in paths or action not in (b"remove", b"rename")):
                continue
            is_emptied = action == b"remove" or (action == b"replace" and status.st_mode & stat.S_IWUSR)
            try:
                copy.stop_showing(path, keep_content=not is_emptied)
            except OSError as error:
                self._record_gap("copy", f"{os.fsdecode(path)} stays read-only in the copy: {error.strerror}", path)

    def _before_change_of_names(
        self, action: bytes, paths: Sequence[bytes], statuses: list[os.stat_result | None]
    ) -> None:
        for position, (path, status) in enumerate(zip(paths, statuses, strict=True)):
            if not is_in_workspace(path) or (action == b"link" and (position == 0 or status)):
                continue
            from_outside = action == b"rename" and not is_in_workspace(paths[1 - position])
            self._touch(path, status, action, gets_folder=from_outside or any(map(_is_folder, statuses)))
            if from_outside:
                self._arriving.add(path)
            if action == b"rename" and status and stat.S_ISDIR(status.st_mode):
                other = paths[1 - position]
                for child, found in self._disk.below(path):
                    self._touch(child, found, action)
                    if other and position == 0:
                        self._touch(
                            moved := other + child[len(path) :],
                            self._disk.status_or_none(moved),
                            action,
                            gets_folder=_is_folder(found),
                        )
                        self._links.add_name(moved, found)
        if len(paths) == 2 and paths[1]:
            (self._written.add if paths[0] in self._written and action == b"rename" else self._written.discard)(
                paths[1]
            )
            if statuses[0]:
                self._links.add_name(paths[0], statuses[0])
                self._links.add_name(paths[1], statuses[0])

    def _note_arrivals(self) -> None:
        """Take the content of a folder that the run has moved in for its work. It is known only after the call."""
        for path in list(self._arriving):
            if path not in self._active:
                self._arriving.remove(path)
            elif Stamp.of(self._disk.status_or_none(path)) != self._touches[path].stamp:
                self._arriving.remove(path)
                for child, found in self._disk.below(path):
                    self._touch(child, None, b"rename", is_late=True, gets_folder=_is_folder(found))

    def _before_change_in_place(self, action: bytes, path: bytes, status: os.stat_result | None) -> None:
        if path.startswith(b"/"):  # Through a name outside, in a granted folder.
            for name in self._links.names(int(path[1:])) if self._index.hard_links(int(path[1:])) else ():
                self._touch(name, self._disk.status_or_none(name), action)
        elif status and status.st_nlink > 1 and stat.S_ISREG(status.st_mode) and not self._disk.is_shown(path):
            self._touch_linked(action, path, status)
        else:
            self._touch(path, status, action)
        if action != b"chmod":
            self._written.add(path)

    def _touch_linked(self, action: bytes, path: bytes, status: os.stat_result) -> None:
        """Keep a file under all its names in the workspace, and part it from those outside."""
        names = sorted({path, *self._links.names(status.st_ino)})
        # A rename over a protected file would take away its mount, and one over an open file would lose its writes.
        can_detach = self._written.isdisjoint(names) and not any(map(self._is_protected, names))
        is_detached = len(names) < status.st_nlink and can_detach
        for name in names:
            self._touch(name, status, action)
        if is_detached:
            try:
                self._links.detach(names, status)
            except OSError as error:
                why = f"{os.fsdecode(path)} has a hard link outside the workspace, which changed too: {error.strerror}"
                self._record_gap("hard-link", why, path)

    def _is_protected(self, path: bytes) -> bool:
        return is_within(self._disk.sandbox_path(path), self._protected)

    def after_the_fact(self, action: bytes, paths: Sequence[bytes]) -> None:
        """Note a call that did not wait, since it only made a path or changed one that the run had made."""
        if paths:
            self._writers.note(action, paths)
        source = self._touches.get(paths[0]) if action == b"rename" else None
        moves_new_file = source is not None and source.is_new_file
        for path in filter(None, paths):
            self._touch(path, None, action, is_late=True)
        if action == b"create":
            self._written.add(paths[0])
        elif action == b"rename" and paths[1] and not moves_new_file:
            for child, _ in self._disk.below(paths[1]):
                self._touch(child, None, action, is_late=True)

    def _touch(
        self,
        path: bytes,
        status: os.stat_result | None,
        action: bytes,
        *,
        is_late: bool = False,
        gets_folder: bool = False,
    ) -> None:
        """Make a path active, and keep its state if this is the run's first change to it."""
        stamp, touch = Stamp.of(status), self._touches.get(path)
        is_folder = action == b"mkdir" or bool(stamp and stamp.is_folder)
        is_recorded = not is_folder and not self._index.ignore_rules.ignores_file(path)
        if is_recorded and not (is_late or self._is_traced) and (touch is None or touch.is_journalled):
            self._read_outside_edit(path, status)
        if touch is None:
            touch = self._touches[path] = Touch(self._journal.entries, stamp, stamp, is_kept=status is None)
            touch.is_mixed = is_recorded and not is_late and not self._index.looks_unchanged(path, status)
        elif touch.active_since is None and not is_late and stamp != touch.stamp:
            touch.is_mixed = not (is_recorded and self._index.looks_unchanged(path, status))
        touch.is_new_file = is_late and action == b"create"
        git = None if is_recorded or is_folder else split_git_path(path)
        if git and state_name(git[1]):
            self.git.before_change(*git)
        elif status and not touch.is_kept and not self._is_protected(path):
            self._keep(path, status, touch, action, is_recorded)
        if gets_folder or not (is_recorded and self._is_traced):
            touch.stamp, touch.active_since, touch.is_journalled = stamp, time.monotonic(), False
            self._active.add(path)
        else:
            touch.is_journalled = True  # The tracer's observer does that.

    def _read_outside_edit(self, path: bytes, status: os.stat_result | None) -> None:
        """Journal what someone else has done to a file, so that it does not become part of the run's change."""
        is_quick = status is None or (is_file_or_link(status) and status.st_size <= self._index.max_stored_bytes)
        if is_quick and not self._index.looks_unchanged(path, status):
            self._record(self._index.update(path, status), None)

    def _keep(self, path: bytes, status: os.stat_result, touch: Touch, action: bytes, is_recorded: bool) -> None:
        version = self._index.tree.files.get(path)
        if is_recorded and version and version.stored and self._index.looks_unchanged(path, status):
            touch.is_kept = True
            return
        entry = describe(path, status, recorded=is_recorded)
        if touch.first and touch.first.is_folder == (entry.kind == "folder"):
            entry.mode = stat.S_IMODE(touch.first.mode)
        if entry.kind == "folder" or (action == b"chmod" and is_file_or_link(status)):
            if touch.active_since is None and not is_recorded:
                self._journal.append(entry)
        elif self._disk.is_shown(path):  # The original still has it.
            self._journal.append(entry)
        elif is_file_or_link(status):
            self._originals.keep(entry, path, status, in_place=action in IN_PLACE_ACTIONS)
        touch.is_kept = action != b"chmod" or entry.kind == "folder"

    def settle(self, paths: Iterable[bytes]) -> None:
        """Take the present state of these paths as the one that the run left."""
        self._note_arrivals()
        for path, status in self._statuses(self._active.intersection(paths)).items():
            self._active.remove(path)
            touch = self._touches[path]
            touch.stamp, touch.active_since = Stamp.of(status), None
            if git := split_git_path(path):
                self.git.after_change(*git)

    def _statuses(self, paths: Iterable[bytes]) -> dict[bytes, os.stat_result | None]:
        if self._copy and self._copy.shown:
            return {path: self._disk.status_or_none(path) for path in sorted(paths)}
        return read_statuses(self._disk, paths)

    def _settle_closed(self, sandbox: Sandbox) -> None:
        now, done = time.monotonic(), {}
        # The stamps come first: a file that has changed and is not open afterwards has no call in progress.
        ages = {path: now - (self._touches[path].active_since or now) for path in self._active}
        for path, status in self._statuses(path for path, age in ages.items() if age >= SETTLE_SECONDS).items():
            if ages[path] > MAX_CALL_SECONDS or Stamp.of(status) != self._touches[path].stamp:
                done[path] = status and status.st_ino
        open_files = OpenFiles(sandbox.tracer)
        if done and open_files.scan(mappings=True):
            self.settle(path for path, inode in done.items() if inode not in open_files.inodes)

    def is_untouched_since_read(self, path: bytes) -> bool:
        """Whether the run's processes cannot have written a recorded file since the journal last had it."""
        touch = self._touches.get(path)
        return not self.is_blind and (touch is None or touch.is_journalled)

    def author(self, path: bytes) -> str:
        """Say who made the change to a recorded file that was just read: `run`, `outside` or `mixed`."""
        touch = self._touches.get(path)
        if self.is_blind:
            return "run"
        if touch is None or self._is_traced:
            return "outside"
        is_ours = touch.active_since is not None or touch.stamp == Stamp.of(self._disk.status_or_none(path))
        author = ("mixed" if touch.is_mixed else "run") if is_ours else "outside" if touch.is_journalled else "mixed"
        touch.is_mixed, touch.is_journalled = False, touch.active_since is None or not is_ours
        return author

    def forget(self) -> None:
        """After `finish`, start anew: the next change to any path keeps its state again."""
        self._forgotten.update(self._touches)
        self._touches.clear()
        self._written.clear()

    def changed_ignored_files(self) -> list[bytes]:
        """List the ignored paths that the run has changed, other than in caches and git folders."""
        changed = (path for path, touch in self._touches.items() if touch.first != touch.stamp and not is_cache(path))
        return [path for path in changed if self._index.ignore_rules.ignores_file(path) and not split_git_path(path)]

    def finish(self) -> None:
        """Journal how the run left each folder and ignored path. Call it after the last sandbox has ended."""
        self.settle(list(self._active))
        self._originals.drop_unneeded()
        rules = self._index.ignore_rules
        left, counts = {}, dict[bytes, ChangeCounts]()

        @cache
        def ignored_top(folder: bytes) -> bytes:
            """Return the outermost ignored folder that holds this one or is this one, or b"" if there is none."""
            return folder and (ignored_top(folder.rpartition(b"/")[0]) or folder * rules.ignores_folder(folder))

        for path, touch in self._touches.items():
            stamps = [stamp for stamp in (touch.first, touch.stamp) if stamp]
            is_ignored = rules.ignores_file(path)
            if not (is_ignored or any(stamp.is_folder for stamp in stamps)) or not stamps:
                continue
            left[path] = LeftPath(touch.step, touch.first is not None, touch.stamp, touch.is_mixed)
            if touch.first != touch.stamp and not stamps[-1].is_folder and is_ignored and not is_cache(path):
                top = ignored_top(path.rpartition(b"/")[0]) or path
                if top in counts or len(counts) < MAX_COUNTED_FOLDERS:
                    count = counts[top] = counts.get(top) or ChangeCounts(to_name(top))
                    count.added += touch.first is None
                    count.removed += touch.stamp is None
                    count.changed += len(stamps) == 2
        if left or self._touches:
            digest, _ = self._store.put(encode_left_paths(left), always=True)
            self._journal.append(IgnoredChanges(digest, [counts[top] for top in sorted(counts)]))
