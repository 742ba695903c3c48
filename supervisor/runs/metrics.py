"""Read a run's metrics from the end of its journal, for lists that cannot afford to read every entry."""

import contextlib
import os
from collections.abc import Iterator
from typing import BinaryIO

from .. import limits
from ..fs import open_regular
from ..journal.entries import MetricResult, MetricSample, decode_entry
from ..journal.values import Json, loads
from ..outcome.facts import MALFORMED, Facts
from ..outcome.metrics import declared_metrics, metrics_json
from ..state_dir import RunFolder

# `type` is the last key of a line.
LINE_ENDS = (b',"type":"metric.result"}', b',"type":"metric.sample"}', b',"type":"attempt.start"}')


def read_metrics(folder: RunFolder, opening: Facts) -> Json:
    """Return the `metrics` key of `ps --json`. `opening` needs only the run's first entry. Nothing is verified."""
    facts, count = Facts(opening.start, opening.start), len(declared_metrics(opening))
    if opening.improvement:  # It has the best attempt's results.
        return metrics_json(opening)
    if not count:
        return {}
    with contextlib.suppress(OSError, *MALFORMED), open(open_regular(folder.journal), "rb") as file:
        for fields in map(loads, _metric_lines_backwards(file)):
            entry = decode_entry(fields["seq"], fields["time"], fields["type"], fields["data"])
            if isinstance(entry.data, MetricResult):
                facts.metrics.insert(0, entry)
            elif isinstance(entry.data, MetricSample):
                facts.metric_samples.setdefault(entry.data.metric, entry.data)
            else:
                break
            if count in (len(facts.metrics), len(facts.metric_samples)):
                break
    return metrics_json(facts)


def _metric_lines_backwards(file: BinaryIO) -> Iterator[bytes]:
    start, partial = file.seek(0, os.SEEK_END), b""
    while start and len(partial) <= limits.MAX_JOURNAL_LINE_BYTES:
        length = min(start, max(64 * limits.KIB, len(partial)))
        start = file.seek(start - length)
        partial, *lines = (file.read(length) + partial).split(b"\n")
        yield from (line for line in reversed(lines) if line.endswith(LINE_ENDS))
