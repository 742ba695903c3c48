"""Follow the metrics' files while the agent runs, and journal their values as `metric.sample` entries.

A series is for people to watch and plot. No outcome depends on it, so what cannot be read is passed over.
"""

import contextlib
import csv
import io
import math
import os
import re
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, BinaryIO, NamedTuple

from .. import limits
from ..journal.entries import MetricSample
from ..journal.values import to_journal_value
from ..policy.schema import MetricSpec
from ..recording.artifacts import OutputFile
from ..recording.recorder import Recorder
from ..recording.usage import sample_interval
from ..tree.disk import stat_signature
from . import event_files
from .metric_csv import CsvSearch
from .metric_files import detect_format, find_tag, may_contain, oldest_first, parse_number
from .metric_json import JSON_DECODER, LOG_LISTS, JsonSearch, is_json_object
from .metric_rows import KeyMissing, normalize
from .results import Unusable

STEP_NAMES = ("step", "global_step", "trainer/global_step", "_step", "iteration", "iter", "epoch")
GROUPED_DIGITS = re.compile(r"[1-9]\d{0,2}(?:[,.\s]\d{3})+")
HEAD_BYTES = 64 * limits.KIB
FINGERPRINT_BYTES = 256
WINDOWS = 16  # A backlog that is too long to read is sampled in this many places.
PAUSE_FACTOR = 20  # The pause after a reading, as a multiple of its duration.
UNREADABLE = (OSError, ValueError, RecursionError, csv.Error, KeyMissing, Unusable)


class Point(NamedTuple):
    step: float | None
    value: float


@dataclass
class Cursor:
    """How far a file has been read."""

    signature: bytes = b""
    offset: int = 0
    fingerprint: bytes = b""  # Of the part that was read. It shows whether the file has only grown since.
    header: str = ""  # The latest of a CSV file, to which a resumed job may add another.

    def move(self, file: BinaryIO, offset: int) -> None:
        self.offset, self.fingerprint = offset, _fingerprint(file, offset)


def _fingerprint(file: BinaryIO, end: int) -> bytes:
    length = min(end, FINGERPRINT_BYTES)
    return os.pread(file.fileno(), length, 0) + os.pread(file.fileno(), length, end - length)


def read_points(file: BinaryIO, name: str, key: str, cursor: Cursor, size: int) -> tuple[list[Point], int]:
    """Return a key's values after the cursor, and the offset to go on from. A JSON document is always read whole."""
    head, start = file.read(HEAD_BYTES), cursor.offset
    kind = detect_format(head, name)
    if kind == "events":
        return _event_points(file, key, start, size)
    if kind == "json":
        if size > limits.MAX_SERIES_DOCUMENT_BYTES:
            return [], 0
        file.seek(0)
        return _document_points(JSON_DECODER.decode(file.read(size).decode("utf-8-sig", "replace")), key), 0
    lines, end = _whole_lines(file, start, size)
    if kind == "csv":
        search = CsvSearch(io.StringIO(head.decode("utf-8-sig", "replace"), newline=None), key)
        rows, comma = search.parse_rows([cursor.header, *lines]), search.decimal_comma
        cursor.header = next((line for line in reversed(lines) if key.casefold() in line.casefold()), cursor.header)
        return [point for value, row in rows for point in _to_point(value, row, decimal_comma=comma)], end
    points = []
    for line in lines:
        with contextlib.suppress(*UNREADABLE):
            points += _document_points(JSON_DECODER.decode(line), key)
    return points, end


def _whole_lines(file: BinaryIO, start: int, size: int) -> tuple[list[str], int]:
    """Return the finished lines between two offsets, or evenly spaced stretches of them, and where they end."""
    windows, width = [start], size - start
    if width > limits.MAX_SERIES_READ_BYTES:
        width = limits.MAX_SERIES_READ_BYTES // WINDOWS
        windows = [start + (size - width - start) * number // (WINDOWS - 1) for number in range(WINDOWS)]
    lines = []
    for offset in windows:
        file.seek(offset)
        *whole, unfinished = file.read(width).replace(b"\r", b"\n").split(b"\n")
        lines += whole if offset == start else whole[1:]
    if unfinished.endswith(b"}") and is_json_object(unfinished):
        lines, unfinished = [*lines, unfinished], b""
    return [line.decode("utf-8", "replace").lstrip("\ufeff").rstrip() for line in lines], size - len(unfinished)


def _event_points(file: BinaryIO, key: str, start: int, size: int) -> tuple[list[Point], int]:
    points, parsed, may_match = [], 0, may_contain(key)
    with contextlib.suppress(Unusable):
        for record in event_files.read_records(file, start, size):
            start = record.end
            parsed += event_files.HEADER.size
            if may_match(record.data):
                parsed += len(record.data)
                step, values = record.scalars()
                if (tag := find_tag(values, key)) is not None and (value := values[tag]) is not None:
                    points.append(Point(step, value))
            if parsed > limits.MAX_SERIES_READ_BYTES:
                break
    return points, start


def _document_points(document: Any, key: str) -> list[Point]:
    """Return a key's values in a JSON value: one for each row of the log that it holds, or else its only one."""
    search, rows, row_key = JsonSearch(key), [document], key
    path, last, rest = f".{key}.".partition(".-1.")
    if last and isinstance(found := search.find(document, path[1:] or None), list):
        rows, row_key = found, rest[:-1]
    elif isinstance(document, list) and not key.partition(".")[0].lstrip("-").isdigit():
        rows = document
    elif isinstance(document, dict) and key not in document:
        rows = next((document[name] for name in LOG_LISTS if isinstance(document.get(name), list)), rows)
    points = [point for row in rows for point in _to_point(search.find(row, row_key or None), row)]
    return points or _to_point(search.find(document, key), document)


def _to_point(value: Any, row: Any, *, decimal_comma: bool = False) -> list[Point]:
    """Return a list with the row's point, which is empty if the value is not a number."""

    def number(cell: Any) -> float | None:
        with contextlib.suppress(Unusable):
            return cell if isinstance(cell, float) else parse_number(cell, decimal_comma=decimal_comma)
        return None

    def step_number(name: str) -> float | None:
        # A step is a whole number, so "1,000" is a thousand. So is "1.000" where the value has a decimal comma.
        cell = cells[name]
        is_grouped = name != "epoch" and isinstance(cell, str) and GROUPED_DIGITS.fullmatch(cell)
        return float(re.sub(r"\D", "", cell)) if is_grouped and ("." not in cell or "," in str(value)) else number(cell)

    if value is None or (found := number(value)) is None:
        return []
    cells = {normalize(name): cell for name, cell in row.items()} if isinstance(row, dict) else {}
    steps = (step_number(name) for name in STEP_NAMES if name in cells)
    return [Point(next((step for step in steps if step is not None and math.isfinite(step)), None), found)]


@dataclass
class Series:
    """One metric's values, from all the files that it is written to."""

    key: str
    cursors: dict[str, Cursor] = field(default_factory=dict)  # By real path.
    count: int = 0
    _last_reading: tuple[int, str] = (0, "")  # How many points the last whole reading has grown to, and the last one.
    _all_finite: bool = True

    def skip_existing(self, file: BinaryIO, output: OutputFile, *, is_newest: bool) -> None:
        """Pass over what a file holds before the agent starts."""
        cursor = self.cursors[str(output.path)] = Cursor(stat_signature(output.status))
        if detect_format(file.read(HEAD_BYTES), output.name) != "json":
            cursor.move(file, output.status.st_size)
        elif is_newest:  # A resumed job carries these rows into its next checkpoint.
            file.seek(0)
            if len(points := read_points(file, output.name, self.key, cursor, output.status.st_size)[0]) > 1:
                self._last_reading = len(points), repr(points[-1])

    def read_new(self, file: BinaryIO, output: OutputFile) -> list[Point]:
        """Return the points that a changed file has gained."""
        cursor, size = self.cursors.setdefault(str(output.path), Cursor()), output.status.st_size
        # With a fixed seed, a job that is run again writes the same bytes.
        repeated = not self.count and size == cursor.offset
        if repeated or _fingerprint(file, cursor.offset) != cursor.fingerprint:
            cursor = self.cursors[str(output.path)] = Cursor()
        start = cursor.offset
        points, end = read_points(file, output.name, self.key, cursor, size)
        cursor.move(file, end)
        if not start < end < size:  # Otherwise there may be more to read.
            cursor.signature = stat_signature(output.status)
        if not points:
            return []
        known, last = self._last_reading
        self._last_reading = len(points) + (known if start else 0), repr(points[-1])
        # A log that is rewritten, or copied into each checkpoint, begins with the rows that are known.
        is_continued = not start and 0 < known <= len(points) and repr(points[known - 1]) == last
        return points[known:] if is_continued and (self.count or known < len(points)) else points

    def thin(self, points: Sequence[Point]) -> Iterator[Point]:
        """Number the points that have no step, and yield fewer and fewer of them as the series grows.

        Each doubling of its length adds as many points. The latest, and the first that is not finite, are always kept.
        """
        for left, (step, value) in zip(range(len(points), 0, -1), points, strict=True):
            stride = 1 << (self.count // limits.MAX_DENSE_SERIES_POINTS).bit_length()
            diverges = self._all_finite and not math.isfinite(value)
            self._all_finite &= not diverges
            self.count += 1
            if self.count % stride == 0 or left == 1 or diverges:
                yield Point(self.count if step is None else float(step), value)


class SeriesRecorder:
    """Reads the metrics' files in a thread, from before an attempt starts until it is closed."""

    def __init__(self, metrics: Sequence[MetricSpec], recorder: Recorder) -> None:
        self._recorder = recorder
        # A request to stop the run must not cancel the last reading.
        self._outputs = replace(recorder.outputs, _check_cancelled=self._check_deadline)
        self._series = [(metric.file, Series(metric.key)) for metric in metrics]
        self._deadline = math.inf
        self._stop = threading.Event()
        for pattern, series in self._series:
            files = oldest_first(recorder.outputs.find_metric_files(pattern).files)
            for output in files:
                with contextlib.suppress(*UNREADABLE), open(self._outputs.open(output), "rb") as file:
                    series.skip_existing(file, output, is_newest=output is files[-1])
        self._thread = threading.Thread(target=self._read_until_stopped, name="metrics", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Read what the agent wrote last, and stop."""
        self._deadline = time.monotonic() + limits.MAX_SERIES_CLOSING_SECONDS
        self._stop.set()
        self._thread.join()

    def _check_deadline(self) -> None:
        if time.monotonic() > self._deadline:
            raise TimeoutError

    def _read_until_stopped(self) -> None:
        started_at, cost, stopped = time.monotonic(), 0.0, False
        while not stopped:
            stopped = self._stop.wait(max(sample_interval(time.monotonic() - started_at), PAUSE_FACTOR * cost))
            before = time.thread_time()
            with contextlib.suppress(TimeoutError):
                while self._read_all() and stopped:
                    pass
            cost = time.thread_time() - before

    def _read_all(self) -> bool:
        """Journal the new values of every metric. Return whether there were any."""
        found = False
        for number, (pattern, series) in enumerate(self._series):
            files = filter(self._may_be_the_agents, self._outputs.find_metric_files(pattern).files)
            for output in oldest_first(files)[-limits.MAX_SERIES_FILES :]:
                self._check_deadline()
                if series.cursors.get(str(output.path), Cursor()).signature != stat_signature(output.status):
                    found |= self._read_file(number, series, output)
        return found

    def _read_file(self, number: int, series: Series, output: OutputFile) -> bool:
        try:
            with open(self._outputs.open(output), "rb") as file:
                points = to_journal_value(list(series.thin(series.read_new(file, output))))
        except UNREADABLE:
            return False
        if points:
            self._recorder.journal.append(MetricSample(metric=number, file=output.name, key=series.key, points=points))
        return bool(points)

    def _may_be_the_agents(self, output: OutputFile) -> bool:
        """Whether the agent wrote the file, as far as is recorded. Other jobs of a sweep may match the pattern."""
        index = self._recorder.index
        if not output.path.is_relative_to(index.disk.root):
            return True
        path = os.fsencode(output.path.relative_to(index.disk.root))
        return path in self._recorder.written or index.ignore_rules.ignores_file(path)
