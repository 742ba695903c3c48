"""Observe a running agent, and record its commands and denials. trace.py has the observer that uses ptrace."""

import contextlib
import os
import time
from collections.abc import Container, Sequence
from typing import NamedTuple

from ..backends.sandbox import Event, Sandbox
from ..errors import RecordingFailed
from ..journal.entries import CommandExit, CommandStart, ExitStatus, unset_if_none
from ..journal.values import to_name
from ..procfs import process_link
from .denials import DenialRecorder
from .dirty_files import DirtyFiles
from .output import OutputLog
from .recorder import Recorder
from .watcher import FileWatcher

TICK_SECONDS = 0.02
SAMPLE_SECONDS = 0.05
PAUSE_FACTOR = 20  # After a sample, pause for this many times its duration.


class Observer:
    """The base class of both recorders, `trace` and `sample`. It reads changed files and writes command entries."""

    watcher_delay = 0.0

    def __init__(self, recorder: Recorder, sandbox: Sandbox, output: OutputLog) -> None:
        self._recorder = recorder
        self._sandbox = sandbox
        self._output = output
        self._writers: list[int] | None = None  # Of the output since the last command entry.
        self._index = recorder.index
        recorder.touches.on_start(sandbox)
        recorder.outputs.begin_turn(sandbox.tracer)
        self._dirty_files = DirtyFiles(self._index, recorder.record, sandbox.tracer)
        self._watcher = FileWatcher(self._index, self.watcher_delay)
        self._paths_in_use: Container[bytes] = ()
        self._denials = DenialRecorder(recorder, sandbox.confinement)
        # The journal step of each of the tracer's command ids. All are kept, as a fork may outlive its command.
        self._step_by_id: dict[bytes, int] = {}
        self._next_tick = 0.0
        self._watcher_gap_recorded = False

    def handle(self, events: list[Event]) -> None:
        """Process the sandbox's new events, and read the files that are due. Call it often, even with no events."""
        for event in events:
            if event[0] == b"denied":
                self._denials.record(self._step_by_id.get(event[1]), event[2].decode(), event[3])
        self._recorder.traffic.after_batch(self._sandbox)
        if time.monotonic() < self._next_tick:
            return
        self._dirty_files.read_due(self._paths_in_use)
        # After reading, so that the tracer's events for these paths arrive before they are read in turn.
        while self._watcher.hints:
            self._apply_hint(self._watcher.hints.popleft())
        if self._watcher.error_message and not self._watcher_gap_recorded:
            self._watcher_gap_recorded = True
            self._recorder.record_gap("watching", f"{self._watcher.error_message}; changes were found by scanning")
        self._next_tick = time.monotonic() + TICK_SECONDS

    def _apply_hint(self, path: bytes) -> None:
        """Mark a path that the watcher reported as dirty, if it still differs from the index."""
        if path not in self._dirty_files.paths and path not in self._index.unreadable:
            with contextlib.suppress(OSError):
                if not self._index.looks_unchanged(path, self._index.stat_file(path)):
                    self._dirty_files.add(path, None)

    def finish(self) -> None:
        """Record what is outstanding. Call it after all processes have ended."""
        self._recorder.traffic.write(self._sandbox, wait_for_tracer=False)
        self._watcher.stop()
        self._recorder.authors = self._dirty_files.finish(self._recorder.check_cancelled)

    def close(self) -> None:
        self._watcher.stop()
        self._dirty_files.close()
        with contextlib.suppress(RecordingFailed):  # After a failure, `finish` has not written these.
            self._recorder.traffic.write(self._sandbox, wait_for_tracer=False)

    def _output_position(self) -> int:
        return self._output.size

    def _record_start(
        self,
        argv: Sequence[bytes],
        cwd: bytes,
        exe: bytes,
        pid: int,
        parent: int | None,
        pending: int,
        observed: int | None = None,
        outputs: Sequence[bytes] = (),
    ) -> int:
        """Write a `command.start` entry and return its step. `pending` is the number of unread files."""
        self._recorder.agent_detector.inspect_command(argv, cwd, outputs)
        self._recorder.traffic.write(self._sandbox, observed)
        data = CommandStart(
            argv=[to_name(word) for word in self._recorder.mask.mask_arguments(argv)],
            cwd=to_name(self._recorder.mask(cwd)) or None,
            exe=to_name(self._recorder.mask(exe)) or None,
            pid=pid,
            parent=parent,
            tree=self._index.tree.digest(),
            pending=pending,
            output=self._output_position(),
            writers=unset_if_none(self._writers),
        )
        return self._recorder.journal.append(data, observed)

    def _record_exit(
        self,
        command: int,
        returncode: int | None,
        pending: int,
        observed: int | None = None,
        ignored_writes: int | None = None,
    ) -> None:
        self._recorder.traffic.write(self._sandbox, observed)
        status = ExitStatus.from_returncode(returncode)
        data = CommandExit(
            command=command,
            code=status.code,
            signal=status.signal,
            tree=self._index.tree.digest(),
            pending=pending,
            output=self._output_position(),
            writers=unset_if_none(self._writers),
            ignored_writes=unset_if_none(ignored_writes),
        )
        self._recorder.journal.append(data, observed)


class SampledProcess(NamedTuple):
    argv: list[str] | None
    command: int
    started: list[int]  # The commands that it executed. Empty for a fork, which belongs to its parent's command.


class SamplingObserver(Observer):
    """Finds commands by listing the processes periodically, where ptrace is forbidden or unwanted."""

    def __init__(self, recorder: Recorder, sandbox: Sandbox, output: OutputLog, argv: Sequence[str]) -> None:
        super().__init__(recorder, sandbox, output)
        recorder.sampled = True
        self._arguments = list(argv[1:])
        workspace = os.fsencode(self._index.disk.root)
        main = self._record_start([os.fsencode(word) for word in argv], workspace, b"", sandbox.pid, None, 0)
        self._seen = {sandbox.pid: SampledProcess(None, main, [main])}
        self._next_sample = 0.0

    def handle(self, events: list[Event]) -> None:
        if time.monotonic() >= self._next_sample:
            began = time.thread_time()
            self._sample()
            pause = min(PAUSE_FACTOR * (time.thread_time() - began), 1.0) if self._next_sample else 0
            self._next_sample = time.monotonic() + max(SAMPLE_SECONDS, pause)
        self._recorder.touches.handle(self._sandbox, events)
        for event in events:
            if event[0] == b"connect":
                self._recorder.traffic.on_connect(self._sandbox, None, event[2], event[3])
        super().handle(events)

    def _sample(self) -> None:
        """Record a start for each new command line, and an exit for each process that has gone."""
        live = self._sandbox.processes()
        for pid, parent, argv in live:
            seen, seen_parent = self._seen.get(pid), self._seen.get(parent)
            if seen is None and seen_parent is not None and seen_parent.argv == argv:
                self._seen[pid] = SampledProcess(argv, seen_parent.command, [])
            elif seen and seen.argv is None and argv[len(argv) - len(self._arguments) :] == self._arguments:
                self._seen[pid] = seen._replace(argv=argv)  # The agent itself, perhaps behind its interpreter.
            elif seen is None or seen.argv != argv:
                starter = seen or seen_parent
                words = [os.fsencode(word) for word in argv]
                cwd, exe = process_link(pid, "cwd"), process_link(pid, "exe")
                command = self._record_start(words, cwd, exe, pid, starter and starter.command, self._pending)
                self._seen[pid] = SampledProcess(argv, command, [*(seen.started if seen else ()), command])
        for pid in self._seen.keys() - {pid for pid, _, _ in live} - {self._sandbox.pid}:
            self._record_process_end(pid, None)

    @property
    def _pending(self) -> int:
        return len(self._dirty_files.paths)

    def _record_process_end(self, pid: int, status: int | None) -> None:
        for command in reversed(self._seen.pop(pid).started):
            self._record_exit(command, status, self._pending)

    def finish(self) -> None:
        super().finish()
        # A write through a mapping may not change a file's times, and sampling does not see mappings.
        for path, version in self._index.tree.files.items():
            if self._index.should_store(path, version.size):
                self._index.invalidate(path)
        self._recorder.record_all_changes()
        for pid in reversed(list(self._seen)):
            self._record_process_end(pid, self._sandbox.status if pid == self._sandbox.pid else None)
