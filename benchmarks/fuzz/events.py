"""Fuzz targets for the stream of events that the sandbox sends."""

import contextlib
import os
from collections.abc import Iterator
from functools import cached_property
from types import SimpleNamespace
from typing import Any

from target import Target

from supervisor.backends.sandbox import Event, split_events
from supervisor.errors import RecordingFailed
from supervisor.journal.entries import CommandStart, RunStart
from supervisor.journal.reader import JournalReader
from supervisor.journal.values import from_name
from supervisor.journal.writer import Journal
from supervisor.recording.output import OutputLog
from supervisor.recording.recorder import Recorder
from supervisor.recording.trace import TracingObserver
from supervisor.replay.secrets import SecretNotingWriter
from supervisor.runner.request import Request, prepare
from supervisor.runner.submission import Submission
from supervisor.settings import load_settings
from supervisor.state_dir import RunFolder

# For each kind of event, the index of the first field that an agent controls.
UNTRUSTED_FROM = {b"exec": 7, b"before": 4, b"opened": 2, b"creating": 3, b"read": 2, b"mapped": 2, b"denied": 3}
UNTRUSTED_FROM |= {b"connect": 3, b"touch": 3, b"ignored": 3}
ARGV_FROM = 11


def encode_frames(events: list[Event]) -> bytes:
    return b"".join(len(body).to_bytes(4, "little") + body for body in map(b"\0".join, events))


def split_in_chunks(data: bytes, size: int) -> tuple[list[Event], bytes]:
    buffer, events = bytearray(), []
    for at in range(0, len(data), size):
        buffer += data[at : at + size]
        events += split_events(buffer)
    return events, bytes(buffer)


class FramesTarget(Target):
    """Any bytes split into the same events however they arrive, and none is lost."""

    def seeds(self) -> Iterator[bytes]:
        yield self.sample.events.read_bytes()

    def check(self, data: bytes) -> None:
        with contextlib.suppress(RecordingFailed):
            events, rest = split_in_chunks(data, len(data) + 1)
            assert encode_frames(events) + rest == data
            assert split_in_chunks(data, 1 + len(data) % 97) == (events, rest)


class EventsTarget(Target):
    """A real run's events, with any names and arguments in them, give a journal that holds those arguments."""

    @cached_property
    def _recorded(self) -> list[Event]:
        return split_in_chunks(self.sample.events.read_bytes(), 1 << 20)[0]

    @cached_property
    def _request(self) -> Request:
        return prepare(Submission(["true"], str(self.sample.work)), load_settings())

    def seeds(self) -> Iterator[bytes]:
        yield b"\0".join(
            field for event in self._recorded for field in event[UNTRUSTED_FROM.get(event[0], len(event)) :]
        )

    def check(self, data: bytes) -> None:
        fuzzed, events = iter(data.split(b"\0")), [list(event) for event in self._recorded]
        for event in events:
            for at in range(UNTRUSTED_FROM.get(event[0], len(event)), len(event)):
                event[at] = self._normalize_field(event[0], at, next(fuzzed, event[at]))
        with self.scratch() as scratch:
            request, folder = self._request, RunFolder(scratch)
            store = SecretNotingWriter(scratch / "store", 1 << 30, request.environment.mask)
            with contextlib.closing(store), contextlib.closing(Journal(scratch / "journal", store.sync)) as journal:
                journal.append(RunStart(format=1, run="fuzz", argv=[], workspace="/", host="", policy={}))
                recorder = Recorder(
                    request.confinement, request.policy, request.environment, journal, store, folder, int
                )
                sandbox: Any = SimpleNamespace(
                    channel=SimpleNamespace(answer=bool),
                    confinement=request.confinement,
                    processes=list,
                    tracer=os.getpid(),
                    watch="changes",
                    why_untraced=None,
                    finished=False,
                )
                output = OutputLog(scratch / "output", recorder.mask)
                with contextlib.closing(TracingObserver(recorder, sandbox, output)) as tracing:
                    tracing.handle(split_in_chunks(encode_frames(events), 4096)[0])
                    tracing.finish()
                journal.sync()
            starts = [entry.data.argv for entry in JournalReader(journal.path) if isinstance(entry.data, CommandStart)]
        assert [list(map(from_name, argv)) for argv in starts] == [it[ARGV_FROM:] for it in events if it[0] == b"exec"]

    def _normalize_field(self, kind: bytes, at: int, field: bytes) -> bytes:
        """Make a field look as the tracer would send it: a path is resolved and relative, and an address is hex."""
        if kind == b"exec" and at >= ARGV_FROM:
            return field
        if kind == b"connect":
            return (b"\n\0" if len(field) % 2 else b"\2\0").hex().encode() + field[:22].hex().encode()
        path = b"/".join(part for part in field.split(b"/") if part not in (b"", b".", b".."))
        return os.fsencode(self.sample.base) + b"/" + path if kind == b"denied" else path or b"old"
