"""`usage.sample` entries as series, and a series as the outline of a plot."""

import math
from collections.abc import Iterator

from .. import maxima, text
from ..journal.chain import Entry
from ..journal.values import Json, seconds_of
from ..outcome.facts import Facts
from .brief import shown

WIDTH, HEIGHT = 1000, 100


def series(samples: list[Entry], facts: Facts) -> list[Json]:
    """Each has a `name`, a `unit` and its `points`: seconds from the start, and a value."""
    began = seconds_of(facts.start.time)
    gpus = {str(hold.data["resource"]): hold.data["gpu"]["index"] for hold in facts.holds if hold.data.get("gpu")}
    found: dict[str, Json] = {}
    for sample in samples:
        after = round(seconds_of(sample.time) - began, 1)
        for name, unit, value, ceiling in _values(sample.data, gpus):
            if value is not None:
                one = found.setdefault(name, {"name": shown(name), "unit": unit, "ceiling": ceiling, "points": []})
                one["points"].append((after, int(value)))
    return [one | {"points": _thinned(one["points"])} for one in found.values()]


def _values(data: Json, gpus: dict[str, int]) -> Iterator[tuple[str, str, int | None, int | None]]:
    yield "CPU", "percent", data["cpu"]["percent"], None
    yield "Memory", "bytes", data["memory"], None
    for gpu in data["gpus"]:
        name = f"GPU {gpus.get(gpu['uuid'], gpu['uuid'])}"
        yield f"{name} load", "percent", gpu["load"], 100
        yield f"{name} memory", "bytes", gpu["memory_used"], gpu["memory_total"]


def _thinned(points: list[tuple[float, int]]) -> list[tuple[float, int]]:
    """The lowest and the highest of each stretch stay, so that no peak and no stall is lost."""
    if len(points) <= maxima.PLOT_POINTS:
        return points
    size = math.ceil(2 * len(points) / maxima.PLOT_POINTS)
    stretches = (points[at : at + size] for at in range(0, len(points), size))
    return sorted({pick(stretch, key=lambda point: point[1]) for stretch in stretches for pick in (min, max)})


def drawn(one: Json, seconds: float) -> Json:
    def label(value: float) -> str:
        return text.size(value) if one["unit"] == "bytes" else f"{value:,.0f}%"

    peak = max(value for _, value in one["points"])
    top = max(one["ceiling"] or _round_above(peak, one["unit"]), peak, 1)
    places = [
        (round(WIDTH * min(after / max(seconds, 0.1), 1), 1), round(HEIGHT * (1 - value / top), 1))
        for after, value in one["points"]
    ]
    line = "M" + "L".join(f"{x:g} {y:g}" for x, y in places) + "h0"
    return {
        "peak": label(peak),
        "top": label(top),
        "line": line,
        "area": f"{line}V{HEIGHT}H{places[0][0]:g}Z",
        "readings": [
            (x / WIDTH, f"{label(value)} at {text.duration(after)}")
            for (x, _), (after, value) in zip(places, one["points"], strict=True)
        ],
    }


def _round_above(peak: int, unit: str) -> int:
    return 1 << peak.bit_length() if unit == "bytes" else 100 * max(math.ceil((peak - 10) / 100), 1)
