"""The value of each of a run's metrics: the judged one, or else the latest that was recorded."""

import math
from collections import Counter
from typing import NamedTuple

from ..journal.entries import DeclaredMetric, Number, load
from ..journal.values import Json, name_text
from . import noise
from .facts import Facts


class MetricValue(NamedTuple):
    key: str
    file: str  # The one that the value came from, or else the pattern.
    value: float | None
    status: str | None  # passed, failed or void. None if the value has not been judged.
    step: float | None  # Only of a value that has not been judged.
    min: float | None
    max: float | None


def declared_metrics(facts: Facts) -> list[DeclaredMetric]:
    """Return a run's metrics. They are in its first entry, so a queued run has them too."""
    return load(facts.start.data.policy.get("contract", {}).get("metric", []), list[DeclaredMetric])


def metric_values(facts: Facts) -> dict[str, MetricValue]:
    """Return the last attempt's metrics by key, or by FILE:KEY where several files have the key."""
    declared = declared_metrics(facts)
    files = Counter(key for key, _ in {(name_text(metric.key), name_text(metric.file)) for metric in declared})
    found: dict[str, MetricValue] = {}
    for number, metric in enumerate(declared):
        key, pattern = name_text(metric.key), name_text(metric.file)
        file, value, status, step = metric.file, None, None, None
        if number < len(facts.metrics):
            result = facts.metrics[number].data
            file, value, status = result.file, result.value, result.status
        elif (sample := facts.metric_samples.get(number)) and sample.points:
            file, (step, value) = sample.file, sample.points[-1]
        name = key if files[key] == 1 else f"{pattern}:{key}"
        # A flag and a policy may declare the same metric, each with its own bounds.
        if name not in found or status in ("failed", "void"):
            bounds = _to_float(metric.min), _to_float(metric.max)
            found[name] = MetricValue(key, name_text(file), _to_float(value), status, _to_float(step), *bounds)
    if improvement := facts.improvement:  # The evaluator's figure replaces the agent's own of that name.
        start = improvement.start.data
        key, status = name_text(start.key), "passed" if improvement.best else "failed"
        found.pop(key, None)
        best = MetricValue(key, name_text(start.check), noise.mean(improvement.best_values), status, None, None, None)
        found = {key: best} | found
    return found


def metrics_json(facts: Facts) -> Json:
    """Return the `metrics` key of the commands' JSON. JSON has no NaN or infinity, so they are null."""
    return {
        name: metric._asdict() | ({} if math.isfinite(metric.value or 0) else {"value": None})
        for name, metric in metric_values(facts).items()
    }


def _to_float(number: Number | None) -> float | None:
    return float(number) if isinstance(number, str) else number
