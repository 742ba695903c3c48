"""Judge each metric by the last value that the agent wrote to its file."""

import contextlib
import io
import math
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from .. import limits
from ..gitignore import exact_pattern
from ..journal.entries import MetricResult
from ..journal.values import to_journal_value
from ..policy.schema import MetricSpec
from ..recording.artifacts import EVENT_FILE_MARK, REFUSED_LINK, OutputFile
from ..recording.recorder import Recorder
from ..recording.writers import COPY_HINT, SOMEONE_ELSE
from ..tree.disk import stat_signature
from .metric_files import LastValue, oldest_first, read_last_value
from .metric_rows import BLOCK_BYTES, KeyMissing
from .results import Unusable


class _MetricOutcome(NamedTuple):
    file: str
    code: str | None
    reason: str | None = None
    value: float | None = None


def _shared(output: OutputFile, other: str) -> _MetricOutcome:
    reason = f"{other} also wrote to the file, so the value may not be this run's. {COPY_HINT}"
    return _MetricOutcome(output.name, "metric-shared", reason)


class MetricEvaluator:
    """Judges a run's metrics against their bounds, and journals the results."""

    def __init__(self, metrics: Sequence[MetricSpec], recorder: Recorder) -> None:
        self._metrics = metrics
        self._recorder = recorder
        self._outputs = recorder.outputs
        # The name and last value of each file that the agent did not write, by key, then by real path and signature.
        self._existing: dict[str, dict[tuple[Path, bytes], tuple[str, LastValue]]] = defaultdict(dict)
        self._agent_ran = False

    def remember_existing_rows(self) -> None:
        """Remember the values that are not the agent's. Call it before the agent starts, and after checks have run."""
        for metric in self._metrics:
            existing = self._existing[metric.key]
            related = [] if self._agent_ran else self._related(metric.file)
            files = oldest_first([*self._outputs.find_metric_files(metric.file).files, *related])
            # A writer never adds to an old event file, and a folder may hold those of hundreds of runs.
            for output in (output for output in files if output is files[-1] or EVENT_FILE_MARK not in output.name):
                state = output.path, stat_signature(output.status)
                if state not in existing and not self._outputs.is_written(output):
                    with contextlib.suppress(KeyMissing, Unusable):
                        existing[state] = output.name, self._read_last_value(output, metric.key)

    def evaluate(self) -> None:
        """Journal each metric's result. Call it after each attempt, before any check can write to the files."""
        self._agent_ran = True
        for metric in self._metrics:
            file, code, reason, value = self._evaluate_newest_file(metric)
            status = "passed" if code is None else "void" if code == "metric-unusable" else "failed"
            # JSON can hold a lone surrogate, and a journal cannot.
            reason = reason and self._recorder.mask.mask_nested(reason.encode("utf-8", "backslashreplace").decode())
            result = MetricResult(
                file=file, key=metric.key, value=to_journal_value(value), status=status, code=code, reason=reason
            )
            self._recorder.journal.append(result)

    def _evaluate_newest_file(self, metric: MetricSpec) -> _MetricOutcome:
        files, refused = self._outputs.find_metric_files(metric.file)
        writers = self._outputs.writers
        written = [output for output in files if self._outputs.is_written(output) or writers.is_shared(output.path)]
        key_missing = None
        for output in reversed(oldest_first(written)):
            if other := writers.other_writer(output.path):
                return _shared(output, other)
            try:
                last = self._read_last_value(output, metric.key)
                if self._outputs.has_changed_since_scan(output):
                    return _shared(output, SOMEONE_ELSE)
                return self._judge_last_value(metric, output, last)
            except KeyMissing as why:
                key_missing = key_missing or _MetricOutcome(output.name, "metric-missing", str(why))
            except Unusable as why:
                return _MetricOutcome(output.name, "metric-unusable", f"the file cannot be used: {why}")
        if key_missing:
            return key_missing
        if unreadable := next((output for output in files if self._outputs.version(output) is None), None):
            return _MetricOutcome(unreadable.name, "metric-unusable", "the file cannot be read. Check its permissions")
        if any(writers.other_writer(output.path) for output in files):
            return _MetricOutcome(
                metric.file, "metric-stale", f"someone else wrote the file, not this run. {COPY_HINT}"
            )
        if files:
            return _MetricOutcome(metric.file, "metric-stale", "the file was not written by this run")
        if refused:
            return _MetricOutcome(refused[0], "metric-missing", REFUSED_LINK)
        return _MetricOutcome(metric.file, "metric-missing", "the file is missing")

    def _judge_last_value(self, metric: MetricSpec, output: OutputFile, last: LastValue) -> _MetricOutcome:
        name, value = output.name, last.number
        for (path, _), (earlier_name, earlier) in self._existing[metric.key].items():
            # No trainer carries a table's rows into another file, but with a fixed seed it writes the same ones.
            if (path == output.path or not last.is_table) and last.is_inherited_from(earlier):
                reason = f"this run wrote no new value: the last one was already in {earlier_name} before the run"
                return _MetricOutcome(name, "metric-stale", reason)
        if value is None:
            return _MetricOutcome(name, "metric-missing", "its last value is empty or null, which often means NaN")
        if not math.isfinite(value):
            return _MetricOutcome(name, "metric-out-of-bounds", "it is not a finite number", value)
        if last.diverged:
            # With no value, so that a sweep is never ranked by one from before the divergence.
            reason = f"it was {to_journal_value(value)}, but training diverged: {last.diverged}"
            return _MetricOutcome(name, "metric-diverged", reason)
        if metric.min is not None and value < metric.min:
            return _MetricOutcome(name, "metric-out-of-bounds", _describe_miss(metric.min, "below", "above"), value)
        if metric.max is not None and value > metric.max:
            return _MetricOutcome(name, "metric-out-of-bounds", _describe_miss(metric.max, "above", "below"), value)
        return _MetricOutcome(name, None, value=value)

    def _read_last_value(self, output: OutputFile, key: str) -> LastValue:
        try:
            raw = _CancellableFile(self._outputs.open(output), self._recorder.check_cancelled)
            with io.BufferedReader(raw, BLOCK_BYTES) as file:
                return read_last_value(file, output.name, key)
        except OSError as error:
            raise Unusable(f"it cannot be read ({error.strerror})") from None

    def _related(self, pattern: str) -> list[OutputFile]:
        """Find the newest files of the same name, such as checkpoints, which a job may resume from or link to."""
        matches = (self._outputs.find(related).files for related in self._related_patterns(pattern))
        found = {output.path: output for files in matches for output in files}
        return oldest_first(found.values())[-limits.MAX_RELATED_METRIC_FILES :]

    def _related_patterns(self, pattern: str) -> Iterator[str]:
        *folders, name = pattern.split("/")
        yield "/".join([*folders, "*", name])
        for at, folder in enumerate(folders):
            if folder not in ("", "~", "..", "**"):
                yield "/".join([*folders[:at], "*", *folders[at + 1 :], name])
        ending = b"/" + os.fsencode(name)
        for path in self._recorder.index.tree.files:
            if path.endswith(ending):
                yield exact_pattern(os.fsdecode(path))[1:]


class _CancellableFile(io.FileIO):
    def __init__(self, fd: int, check_cancelled: Callable[[], None]) -> None:
        super().__init__(fd)
        self._check_cancelled = check_cancelled

    def readinto(self, buffer: Any) -> int | None:
        self._check_cancelled()
        return super().readinto(buffer)


def _describe_miss(bound: float, side: str, other_side: str) -> str:
    """Say on which side of a bound a value lies. A strict bound such as `<0.5` is kept as the float next to 0.5."""
    strict = math.nextafter(bound, math.inf if side == "above" else -math.inf) + 0.0
    if len(repr(strict)) < len(repr(bound)):
        return f"it is not {other_side} {to_journal_value(strict)}"
    return f"it is {side} {to_journal_value(bound)}"
