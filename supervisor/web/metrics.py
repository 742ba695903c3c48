"""The Prometheus metrics. All are gauges, computed at each scrape from the lists of runs and holds."""

from collections import Counter
from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any

from prometheus_client import Metric, generate_latest

from .. import text
from ..install import VERSION
from ..journal.values import Json
from ..outcome.rules import OUTCOMES
from .overview import PENDING_STATES
from .run_list import is_recent

UNFINISHED_STATES = ("queued", "waiting", "running", "unknown")
HOLD_LABELS = ("resource", "state", "holder", "user")
GPU_GAUGES = (  # The name, the help, the key in the driver's reading, and its divisor.
    ("gpu_load_ratio", "A GPU's load, from 0 to 1.", "load", 100),
    ("gpu_memory_used_bytes", "A GPU's memory in use.", "memory_used", 1),
    ("gpu_memory_total_bytes", "A GPU's memory.", "memory_total", 1),
)


def render_metrics(rows: list[Json], holds: Json) -> bytes:
    """Return the metrics in Prometheus's text format, given what `ps --json` and `holds --json` print."""
    recent = [row for row in rows if is_recent(row)]
    states, outcomes = Counter(row["state"] for row in rows), Counter(row["outcome"] for row in recent)
    open_reviews = sum(row["outcome"] == "review" and not row["acceptance"] for row in recent)
    longest_wait = max((row["seconds"] for row in rows if row["state"] in PENDING_STATES), default=0)
    resources = [hold for hold in holds["resources"] if hold["resource"]]
    gpus = [({"gpu": r["gpu"]["index"], "resource": r["resource"]}, r["gpu"]) for r in resources if r["gpu"]]
    by_outcome = [({"outcome": outcome}, outcomes[outcome]) for outcome in OUTCOMES]
    gauges = [
        _gauge("info", "The daemon's version.", [({"version": VERSION}, 1)]),
        _gauge("runs", "Runs that have not ended.", [({"state": s}, states[s]) for s in UNFINISHED_STATES]),
        _gauge("recent_runs", "Runs that ended in the last 24 hours.", by_outcome),
        _gauge("open_reviews", "Reviews of the last 24 hours that nobody has accepted.", [({}, open_reviews)]),
        _gauge("longest_wait_seconds", "How long the oldest job has waited to start.", [({}, longest_wait)]),
        _gauge("hold", "Each resource's state and holder.", [({k: r[k] for k in HOLD_LABELS}, 1) for r in resources]),
        _gauge("hold_waiters", "Requests, of all users, that wait for holds.", [({}, len(holds["queue"]))]),
    ]
    for name, help, key, divisor in GPU_GAUGES:
        samples = [(labels, gpu[key] / divisor) for labels, gpu in gpus if gpu[key] is not None]
        gauges.append(_gauge(name, help, samples))
    collector: Any = SimpleNamespace(collect=lambda: gauges)
    return generate_latest(collector)


def _gauge(name: str, help: str, samples: Iterable[tuple[Json, float]]) -> Metric:
    """Build a gauge from pairs of labels and a value. A label that is None is left out."""
    gauge = Metric(f"supervisor_{name}", help, "gauge")
    for labels, value in samples:
        gauge.add_sample(gauge.name, {k: text.printable(str(v)) for k, v in labels.items() if v is not None}, value)
    return gauge
