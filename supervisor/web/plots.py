"""Collect the series of usage and metrics from a journal, and lay them out as SVG paths."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from .. import limits, text
from ..journal.entries import Entry, MetricSample, UsageSample
from ..journal.values import Json, name_text, parse_timestamp
from ..outcome import noise
from ..outcome.facts import Facts
from ..outcome.improvement import to_floats
from ..outcome.metrics import declared_metrics, metric_values

WIDTH, HEIGHT = 1000, 100  # The templates and page.js use the same numbers.
MIN_LOGARITHMIC_RATIO = 100
LARGEST_PLOTTED = 1e300  # Differences of larger numbers overflow.
Number = TypeVar("Number", int, float)
Point = tuple[float, float]


def downsample(points: list[tuple[float, Number]], limit: int = limits.MAX_PLOT_POINTS) -> list[tuple[float, Number]]:
    """Reduce a series to its ends and the lowest and highest point of each bucket, so that no peak or stall is lost."""
    if len(points) <= limit:
        return points
    size = math.ceil(2 * len(points) / (limit - 2))
    buckets = (range(at, min(at + size, len(points))) for at in range(0, len(points), size))
    values = [float(value) for _, value in points]
    kept: set[int] = {pick(bucket, key=values.__getitem__) for bucket in buckets for pick in (min, max)}
    return [points[at] for at in sorted({0, *kept, len(points) - 1})]


def usage_series(samples: list[Entry[UsageSample]], facts: Facts) -> list[Json]:
    """Return a series for each measured quantity. Its `points` are pairs of seconds since the start and a value."""
    start_time = parse_timestamp(facts.began or facts.start.time)
    gpus = {name_text(hold.data.resource): hold.data.gpu.index for hold in facts.holds if hold.data.gpu}
    by_name: dict[str, Json] = {}
    for sample in samples:
        after = round(parse_timestamp(sample.time) - start_time, 1)
        for name, unit, value, ceiling in _sample_values(sample.data, gpus):
            if value is not None:
                empty: Json = {"name": text.printable(name), "unit": unit, "ceiling": ceiling, "points": []}
                by_name.setdefault(name, empty)["points"].append((after, int(value)))
    return [series | {"points": downsample(series["points"])} for series in by_name.values()]


def _sample_values(data: UsageSample, gpus: dict[str, int]) -> Iterator[tuple[str, str, int | None, int | None]]:
    """Yield the name, unit, value and maximum of each quantity in a sample."""
    yield "CPU", "percent", data.cpu.percent, None
    yield "Memory", "bytes", data.memory, None
    for gpu in data.gpus:
        name = f"GPU {gpus.get(gpu.uuid, gpu.uuid)}"
        yield f"{name} load", "percent", gpu.load, 100
        yield f"{name} memory", "bytes", gpu.memory_used, gpu.memory_total


def metric_series(samples: list[tuple[int, MetricSample]], facts: Facts) -> list[Json]:
    """Return each metric with its bounds, its value, and a curve for each attempt. A sample follows its attempt."""
    declared = [(name_text(metric.key), name_text(metric.file), metric) for metric in declared_metrics(facts)]
    found = []
    for name, metric in metric_values(facts).items():
        # A flag and a policy may declare the same metric, each with its own bounds.
        same = [n for n, (key, file, _) in enumerate(declared) if name in (key, f"{file}:{key}")]
        by_attempt: dict[int, list[Point]] = {}
        axis = "step"
        if (improvement := facts.improvement) and name == name_text(improvement.start.data.key):
            figures = [(0, improvement.start.data.values)]
            figures += [(entry.data.attempt, entry.data.values) for entry in improvement.results]
            by_attempt[facts.attempt] = [(at, noise.mean(to_floats(values))) for at, values in figures if values]
            same, axis = [], "attempt"
        for attempt, sample in samples:
            if sample.metric in same[:1]:
                by_attempt.setdefault(attempt, []).extend((float(step), float(value)) for step, value in sample.points)
        lows = [float(low) for n in same if (low := declared[n][2].min) is not None]
        highs = [float(high) for n in same if (high := declared[n][2].max) is not None]
        found.append(
            {
                "name": text.printable(name),
                "file": text.printable(metric.file),
                "status": metric.status and text.printable(metric.status),
                "value": None if metric.value is None else f"{metric.value:.6g}",
                "min": max(filter(_can_plot, lows), default=None),
                "max": min(filter(_can_plot, highs), default=None),
                "axis": axis,
                # The judged attempt comes last. With `--improve`, that is the best one.
                "curves": [
                    {"attempt": attempt, **_curve(by_attempt[attempt])}
                    for attempt in sorted(by_attempt, key=lambda attempt: attempt == facts.attempt)
                ],
            }
        )
    return found


def _can_plot(number: float) -> bool:
    return abs(number) < LARGEST_PLOTTED


def _curve(points: list[Point]) -> Json:
    points = [point for point in points if _can_plot(point[0])]
    return {
        "points": downsample([point for point in points if _can_plot(point[1])]),
        "diverged": next((step for step, value in points if not _can_plot(value)), None),
    }


def _path(positions: Sequence[Point]) -> str:
    return "M" + "L".join(f"{x:g} {y:g}" for x, y in positions) + "h0" if positions else ""


def draw_usage(series: Json, seconds: float) -> Json:
    """Return the SVG paths and the labels for a usage series."""

    def label(value: float) -> str:
        return text.size(value) if series["unit"] == "bytes" else f"{value:,.0f}%"

    peak = max(value for _, value in series["points"])
    top = max(series["ceiling"] or _axis_maximum(peak, series["unit"]), peak, 1)
    positions = [
        (round(WIDTH * min(after / max(seconds, 0.1), 1), 1), round(HEIGHT * (1 - value / top), 1))
        for after, value in series["points"]
    ]
    return {
        "peak": label(peak),
        "top": label(top),
        "line": _path(positions),
        "area": f"{_path(positions)}V{HEIGHT}H{positions[0][0]:g}Z",
        "readings": [
            (x / WIDTH, y / HEIGHT, f"{label(value)} at {text.duration(after)}")
            for (x, y), (after, value) in zip(positions, series["points"], strict=True)
        ],
    }


def _axis_maximum(peak: int, unit: str) -> int:
    return 1 << peak.bit_length() if unit == "bytes" else 100 * max(math.ceil((peak - 10) / 100), 1)


def format_number(number: float) -> str:
    return f"{number:,.0f}" if 1000 <= abs(number) < 1e12 else f"{number:.4g}"


def _scale(low: float, high: float, length: int, logarithmic: bool = False) -> Callable[[float], float]:
    """Return the function that maps the values between `low` and `high` to the positions from 0 to `length`."""
    warp: Callable[[float], float] = math.log if logarithmic else float
    span = warp(high) - warp(low)
    return lambda value: round(length * ((warp(value) - warp(low)) / span if span else 0.5), 1)


def draw_curves(curves: list[Json], bounds: list[tuple[str, float]], axis: str = "step") -> Json | None:
    """Lay out curves, each with its `label`, and a line for each bound, on shared axes. None if there is no point."""
    points = [point for curve in curves for point in curve["points"]]
    if not points:
        return None
    steps = [step for step, _ in points] + [curve["diverged"] for curve in curves if curve["diverged"] is not None]
    values = [value for _, value in (*points, *bounds)]
    low, high = min(values), max(values)
    # One run that blows up would flatten all the others.
    logarithmic = low > 0 and high > MIN_LOGARITHMIC_RATIO * low
    across, down = _scale(min(steps), max(steps), WIDTH), _scale(high, low, HEIGHT, logarithmic)
    middle = math.sqrt(low) * math.sqrt(high) if logarithmic else (low + high) / 2
    return {
        "lines": [
            {
                **curve,
                "path": _path([(across(step), down(value)) for step, value in curve["points"]]),
                "diverged_at": None if curve["diverged"] is None else across(curve["diverged"]),
            }
            for curve in curves
        ],
        "bounds": [{"y": down(value), "label": f"{side} {value:g}"} for side, value in bounds],
        "values": [format_number(high), format_number(middle), format_number(low)]
        if high > low
        else ["", f"{low:g}", ""],
        "steps": [format_number(min(steps)), format_number(max(steps))],
        "axis": axis,
        "logarithmic": logarithmic,
        "readings": [
            (
                across(step) / WIDTH,
                down(value) / HEIGHT,
                f"{curve['label']} {value:.6g} at {axis} {format_number(step)}".strip(),
            )
            for curve in curves
            for step, value in curve["points"]
        ],
    }


def list_bounds(metrics: list[Json]) -> list[tuple[str, float]]:
    """Return the distinct bounds of these metrics, each with the words that go before it."""
    sides = {"min": "at least", "max": "at most"}
    return sorted({(words, m[side]) for m in metrics for side, words in sides.items() if m[side] is not None})
