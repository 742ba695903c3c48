"""Turn the tracer's events into journal entries. sandbox/trace_loop.py and sandbox/syscall_events.py list them."""

import contextlib
import os
import stat
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from .. import limits
from ..backends.sandbox import Event, Sandbox
from ..journal.entries import FileRead
from ..journal.values import to_name
from ..tree.disk import is_file_or_link
from ..tree.index import parent_folders
from .dirty_files import DirtyFile, DirtyFiles
from .observer import Observer
from .output import OutputLog
from .recorder import Recorder
from .touches import is_in_workspace

# These leave nothing of the old content, so the file counts as written even if the new content is equal.
REWRITING_KINDS = (b"replace", b"remove", b"rename")


class FileOperation(NamedTuple):
    """A system call that changes files, and has not yet returned."""

    command: int | None
    kind: bytes
    paths: list[bytes]
    ignored: bool


class WriteTracker:
    """Handles the tracer's write events: reads versions before they are lost, and marks paths with their writer."""

    def __init__(self, recorder: Recorder, dirty_files: DirtyFiles) -> None:
        self.ignored_writes = Counter[int | None]()
        self._written = recorder.written
        self._index = recorder.index
        self._touches = recorder.touches
        self._dirty_files = dirty_files
        self._record_gap = recorder.record_gap
        self._in_progress: dict[bytes, FileOperation] = {}
        self._creating: dict[bytes, DirtyFile] = {}
        self._opaque_command: int | None = None

    def __contains__(self, path: object) -> bool:
        """Whether a system call on this path, or on a folder above it, is in progress."""
        if not self._in_progress or not isinstance(path, bytes):
            return False
        places = {path, *parent_folders(path)}
        return any(call.kind == b"blind" or not places.isdisjoint(call.paths) for call in self._in_progress.values())

    def on_before_call(self, tid: bytes, command: int | None, kind: bytes, named: list[bytes]) -> None:
        """Read the versions that a system call may destroy, while its process is stopped."""
        paths: list[bytes] = []
        ignored = False
        for position, path in enumerate(named):
            status = self._status(path)
            if status and stat.S_ISDIR(status.st_mode):
                self._record_dirty_files_below(path)
            elif status is None or is_file_or_link(status):
                # The source of a rename or a link keeps its content.
                lost = kind in (*REWRITING_KINDS, b"truncate") and not (len(named) == 2 and position == 0)
                names = self._affected_paths(path, status, content=kind not in (b"remove", b"rename", b"link"))
                for name in names:
                    self._read_old_version(name, status if name == path else self._status(name), command, kind, lost)
                paths += [name for name in names if name != path]
                ignored = not names and is_in_workspace(path)
            paths.append(path)
        self._touches.before_change(kind, named)
        self._in_progress[tid] = FileOperation(command, kind, paths, ignored)

    def _read_old_version(
        self, path: bytes, status: os.stat_result | None, command: int | None, kind: bytes, lost: bool
    ) -> None:
        if status is None or not is_file_or_link(status):
            return
        if kind == b"open":
            self._dirty_files.read_before_open(path, status, command)
        elif not self._dirty_files.read_before_loss(path, status) and lost:
            self._record_gap("version", "a file above record.keep was replaced or removed before it was hashed", path)

    def on_after_call(self, tid: bytes, succeeded: bool) -> None:
        """Mark the paths that a successful system call changed as dirty."""
        command, kind, paths, ignored = self._in_progress.pop(tid)
        if kind not in (b"open", b"replace", b"truncate") or not succeeded:
            self._touches.settle(paths)
        if not succeeded or kind == b"blind":
            return
        self.ignored_writes[command] += ignored and kind not in (b"open", b"replace")
        for path in filter(is_in_workspace, paths):
            for name in self._paths_at_and_below(path) if kind == b"rename" else self._affected_paths(path):
                if kind in (b"rename", b"link") and (status := self._status(name)):
                    # At once: a write through another of its names may come before this one has been read.
                    self._index.add_hard_link(name, status)
                is_source = kind == b"link" and path != paths[-1]
                if is_source and name in self._dirty_files.paths:
                    continue
                dirty = self._dirty_files.add(name, command)
                # Under its old name it may have been mapped.
                dirty.mapped |= kind in (b"rename", b"link") and not is_source
                if kind in REWRITING_KINDS:
                    self._written.add(name)

    def on_opened(self, command: int | None, path: bytes) -> DirtyFile | None:
        self._touches.after_the_fact(b"create", [path])
        if self._index.ignore_rules.ignores_file(path):
            self.ignored_writes[command] += 1
            return None
        return self._dirty_files.add(path, command)

    def on_creating(self, tid: bytes, command: int | None, path: bytes) -> None:
        if dirty := self.on_opened(command, path):
            self._creating[tid] = dirty
            dirty.opening = True

    def on_created(self, tid: bytes) -> None:
        if dirty := self._creating.pop(tid, None):
            dirty.opening, dirty.due = False, 0

    def on_mapped(self, command: int | None, path: bytes) -> None:
        for name in self._affected_paths(path, self._status(path), content=True):
            known = self._dirty_files.paths.get(name)
            (known if known and known.command else self._dirty_files.add(name, command)).mapped = True

    def credit_output(self, command: int, path: bytes) -> None:
        """Credit a dirty file to the command that has it as standard output or error, not to the shell."""
        if path in self._dirty_files.paths:
            self._dirty_files.paths[path].command = command

    def on_opaque_call(self, tid: bytes, command: int | None) -> None:
        """Handle a call whose paths cannot be read, by scanning the workspace now and until its command ends."""
        if command != self._opaque_command:
            self._record_gap("paths", "a command's memory or paths could not be read, so the workspace was scanned")
        self._touches.note_unreported()
        self._scan_workspace()
        self._dirty_files.read_all(self)
        self._opaque_command = command
        self._in_progress[tid] = FileOperation(command, b"blind", [], False)

    def scan_if_opaque(self, ended: Iterable[int] = ()) -> None:
        if self._opaque_command is not None:
            self._scan_workspace()
            if self._opaque_command in ended:
                self._opaque_command = None

    def _scan_workspace(self) -> None:
        """Mark every changed path as dirty. One with no known writer is credited to the opaque command."""
        gone, changed = self._index.find_changed_paths()
        for path in (*gone, *(path for path, _ in changed)):
            known = self._dirty_files.paths.get(path)
            self._dirty_files.add(path, (known and known.command) or self._opaque_command).due = 0

    @property
    def has_writers(self) -> bool:
        dirty_files = self._dirty_files.paths.values()
        return bool(self._in_progress or self._opaque_command) or any(dirty.command for dirty in dirty_files)

    def _status(self, path: bytes) -> os.stat_result | None:
        with contextlib.suppress(OSError):
            return self._index.disk.status(path) if is_in_workspace(path) else None
        return None

    def _affected_paths(
        self, path: bytes, status: os.stat_result | None = None, *, content: bool = False
    ) -> list[bytes]:
        """List the recorded paths that an operation on this one affects. With `content`, include its hard links."""
        if path.startswith(b"/"):
            return sorted(self._index.hard_links(int(path[1:])))
        names = [path] if path and not self._index.ignore_rules.ignores_file(path) else []
        if content and status and status.st_nlink > 1:
            others = self._index.hard_links(status.st_ino) - {path}
            names += [name for name in sorted(others) if (s := self._status(name)) and os.path.samestat(s, status)]
        return names

    def _record_dirty_files_below(self, folder: bytes) -> None:
        """Read what has changed in a folder that is about to be moved or locked, even if no event has told of it."""
        rules = self._index.ignore_rules
        for path, status in () if rules.ignores_folder(folder) else self._index.disk.walk(rules, folder):
            if not isinstance(status, OSError) and is_file_or_link(status):
                self._dirty_files.read_before_loss(path, status)

    def _paths_at_and_below(self, path: bytes) -> Iterator[bytes]:
        index = self._index
        yield from sorted(index.tree.below(path))
        yield from self._affected_paths(path)
        status = self._status(path)
        if status and stat.S_ISDIR(status.st_mode) and not index.ignore_rules.ignores_folder(path):
            for found, what in index.disk.walk(index.ignore_rules, path):
                if not isinstance(what, OSError) and is_file_or_link(what):
                    yield found


class ReadRecorder:
    """Writes a `file.read` entry when a version of a file is first opened for reading."""

    def __init__(self, recorder: Recorder, dirty_files: DirtyFiles) -> None:
        self._journal = recorder.journal
        self._index = recorder.index
        self._dirty_files = dirty_files
        self._last: dict[bytes, str | None] = {}

    def on_opened(self, command: int | None, path: bytes) -> None:
        if self._index.ignore_rules.ignores_file(path):
            return
        sha256 = self._current_digest(path)
        if self._last.get(path, "") != sha256:
            self._last[path] = sha256
            self._journal.append(FileRead(path=to_name(path), sha256=sha256, command=command))

    def _current_digest(self, path: bytes) -> str | None:
        """Return a file's digest, or None if unknown. A large file that has changed is not hashed just for a reader."""
        index = self._index
        try:
            status = index.stat_file(path)
        except OSError:
            return None
        if status is not None and status.st_size <= limits.MAX_FULL_HISTORY_FILE_BYTES:
            self._dirty_files.read_before_loss(path, status)
        elif status is not None and not index.looks_unchanged(path, status):
            return None
        version = index.tree.files.get(path)
        return version.sha256 if version and path not in index.unreadable else None


class TracingObserver(Observer):
    """Records every command and file change from the tracer's events."""

    watcher_delay = 0.75  # Only outside edits need the watcher, and its first scan finds the early ones.

    def __init__(self, recorder: Recorder, sandbox: Sandbox, output: OutputLog) -> None:
        super().__init__(recorder, sandbox, output)
        self._paths_in_use = self._writes = WriteTracker(recorder, self._dirty_files)
        self._reads = ReadRecorder(recorder, self._dirty_files)
        self._debugger_reported = False
        self._printed = output.size

    def handle(self, events: list[Event]) -> None:
        writes, step, answer = self._writes, self._step_by_id.get, self._sandbox.channel.answer
        touches = self._recorder.touches
        for kind, *fields in events:
            if kind == b"creating":
                writes.on_creating(fields[0], step(fields[1]), fields[2])
            elif kind == b"created":
                writes.on_created(fields[0])
            elif kind == b"opened":
                writes.on_opened(step(fields[0]), fields[1])
            elif kind == b"exec":
                self._on_exec(*fields)
            elif kind == b"exit":
                self._on_exit(*fields)
            elif kind == b"before":
                if not touches.refuse_move_of_shown(self._sandbox, fields[2], fields[3]):
                    writes.on_before_call(fields[0], step(fields[1]), fields[2], fields[3:])
                    answer(True)
            elif kind == b"folder":
                answer(self._index.ignore_rules.ignores_folder(fields[0]))
            elif kind == b"ignored":
                writes.ignored_writes[step(fields[0])] += 1
                touches.after_the_fact(fields[1], fields[2:])
            elif kind == b"touch":
                touches.after_the_fact(fields[1], fields[2:])
            elif kind == b"granted":
                touches.on_granted(self._sandbox, fields)
            elif kind == b"after":
                writes.on_after_call(fields[0], fields[1] == b"1")
            elif kind == b"read":
                self._reads.on_opened(step(fields[0]), fields[1])
            elif kind == b"unread":
                why = "a command's memory or paths could not be read, so its reads are missing"
                self._recorder.record_gap("reads", why)
            elif kind == b"connect":
                self._recorder.traffic.on_connect(self._sandbox, step(fields[0]), fields[1], fields[2])
            elif kind == b"mapped":
                writes.on_mapped(step(fields[0]), fields[1])
            elif kind == b"blind":
                writes.on_opaque_call(fields[0], step(fields[1]))
                answer(True)
            elif kind == b"debugger":
                self._report_debugger(self._step_by_id[fields[0]])
        touches.handle(self._sandbox, [])
        super().handle(events)

    def _on_exec(self, *fields: bytes) -> None:
        waits, observed, writers, number, parent, pid, cwd, exe, stdout, stderr, *argv = fields
        self._place_output(writers)
        pending = self._read_dirty_files(waits, [])
        when = int(observed) if waits == b"0" else None
        parent_step = self._step_by_id.get(parent)
        command = self._record_start(argv, cwd, exe, int(pid), parent_step, pending, when, (stdout, stderr))
        self._step_by_id[number] = command
        for path in (stdout, stderr):
            self._writes.credit_output(command, path)
        self._resume(waits)

    def _on_exit(self, waits: bytes, observed: bytes, writers: bytes, status: bytes, *numbers: bytes) -> None:
        self._place_output(writers)
        commands = [self._step_by_id[number] for number in numbers]
        pending = self._read_dirty_files(waits, commands)
        for command in commands:
            ignored_writes = self._writes.ignored_writes.pop(command, 0)
            self._record_exit(command, int(status), pending, int(observed) if waits == b"0" else None, ignored_writes)
        self._resume(waits)

    def _place_output(self, writers: bytes) -> None:
        """Read all that was printed before an exec or exit. If there is any, the process is stopped for this."""
        self._writers = sorted(filter(None, map(self._step_by_id.get, writers.split()))) or None
        if writers:
            self._printed = self._output.catch_up()

    def _output_position(self) -> int:
        return self._printed

    def _read_dirty_files(self, waits: bytes, ending: list[int]) -> int:
        """Read the dirty files if the process is stopped for that, and return how many remain unread."""
        if waits == b"0":
            return len(self._dirty_files.paths)  # The process has continued, so the disk shows a later moment.
        self._writes.scan_if_opaque(ending)
        return self._dirty_files.read_all(self._writes)

    def _resume(self, waits: bytes) -> None:
        """Let a stopped process continue, and tell the tracer whether anything is still being written."""
        if waits == b"1":
            self._sandbox.channel.answer(self._writes.has_writers)

    def _report_debugger(self, command: int) -> None:
        if not self._debugger_reported:
            self._debugger_reported = True
            message = (
                "a command was refused ptrace, which debuggers and LeakSanitizer need: a process can have only "
                'one tracer. To allow it, use --recorder sample (record.recorder = "sample").'
            )
            self._recorder.record_finding("ptrace-refused", "low", message, [command])

    def finish(self) -> None:
        super().finish()
        self._recorder.record_all_changes()
