"""Rank runs by a metric, beside the arguments in which they differ, for `compare` and for a group's page."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from .. import text
from ..journal.values import name_text
from ..outcome.facts import Facts
from ..outcome.metrics import MetricValue
from ..outcome.ranking import better_direction, may_be_best
from .arguments import differing_arguments

Cell = str | float | None

UNFINISHED = ("queued", "waiting", "running")
FIXED_COLUMNS = ("run", "name", "state", "seconds", "gpu_hours", "time", "best")
MAX_CELL_WIDTH = 40
NUMBER = re.compile(r"[-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?", re.IGNORECASE | re.ASCII)


@dataclass
class ComparedRun:
    facts: Facts
    state: str
    outcome: str | None
    accepted: bool
    seconds: float | None  # None if it has not started.
    metrics: dict[str, MetricValue]
    arguments: dict[str, str | None] = field(default_factory=dict)

    @property
    def name(self) -> str | None:
        return name_text(self.facts.start.data.name or "") or None

    @property
    def gpu_hours(self) -> float:
        """The hours for which cards were held. A share or a slice counts as its part of the card."""
        cards = sum(float(hold.data.gpu.part or 1) for hold in self.facts.holds if hold.data.gpu)
        return round(cards * (self.seconds or 0) / 3600, 6)

    def may_be_best(self, metric: str | None) -> bool:
        return may_be_best(self.outcome, self.metrics.get(metric or ""), accepted=self.accepted)

    def cells(self, metrics: list[str]) -> dict[str, Cell]:
        """Return the run's row, by the names of the columns. An argument that shares a name gets `--` before it."""
        taken = {*FIXED_COLUMNS, *metrics}
        return {
            "run": self.facts.run,
            "name": self.name,
            "state": "review (accepted)" if self.accepted else self.outcome or self.state,
            **{f"--{name}" if name in taken else name: value for name, value in self.arguments.items()},
            **{metric_column(name): self.metrics[name].value if name in self.metrics else None for name in metrics},
            "seconds": self.seconds,
            "gpu_hours": self.gpu_hours,
        }


def metric_column(name: str) -> str:
    return f"metric {name}" if name in FIXED_COLUMNS else name


def find_columns(runs: list[ComparedRun]) -> list[str]:
    """Give each run the arguments in which it differs from the others, and return the names of all metrics."""
    commands = [[name_text(word) for word in run.facts.start.data.argv] for run in runs]
    for run, arguments in zip(runs, differing_arguments(commands), strict=True):
        run.arguments = arguments
    return list(dict.fromkeys(name for run in runs for name in run.metrics))


def rank(
    runs: list[ComparedRun], metrics: list[str], column: str | None = None, typed_direction: str | None = None
) -> tuple[str | None, str | None, ComparedRun | None]:
    """Sort the runs in place. Return the metric that decides, whether "min" or "max" is better, and the best run."""
    # The best run is chosen by the metric that is sorted by, or else by the first.
    metric = next((name for name in metrics if column == metric_column(name)), metrics[0] if metrics else None)
    direction = typed_direction if metric and column == metric_column(metric) else None
    if metric:
        values = [run.metrics[metric] for run in runs if metric in run.metrics]
        goals = (run.facts.improvement.start.data for run in runs if run.facts.improvement)
        direction = direction or next((goal.better for goal in goals if goal.key == metric), None)
        direction = direction or better_direction(values[0].key, values)
        _sort(runs, metrics, metric_column(metric), direction)
        runs.sort(key=lambda run: not run.may_be_best(metric))
    best = runs[0] if direction and runs[0].may_be_best(metric) else None
    if column and not (metric and column == metric_column(metric)):
        _sort(runs, metrics, column, typed_direction)
    return metric, direction, best


def _sort(runs: list[ComparedRun], metrics: list[str], column: str, direction: str | None) -> None:
    """Order runs by a column: numbers, then text, then those that have no value. Equal runs keep their order."""

    def value(run: ComparedRun) -> tuple[int, float, str]:
        cell = run.cells(metrics)[column]
        if isinstance(cell, str):
            return (0, float(cell), "") if NUMBER.fullmatch(cell) else (1, 0, cell)
        return (2, 0, "") if cell is None or not math.isfinite(cell) else (0, cell, "")

    runs.sort(key=value, reverse=direction == "max")
    runs.sort(key=lambda run: value(run)[0])


def format_table(runs: list[ComparedRun], metrics: list[str]) -> tuple[list[str], list[list[str]]]:
    """Return the header and the rows. Columns that no run uses are left out."""
    rows = [_table_cells(run, metrics) for run in runs]
    names = [name for name in rows[0] if name not in ("name", "gpu_hours") or any(row[name] != "-" for row in rows)]
    titles = {"run": "RUN", "name": "NAME", "state": "STATE", "seconds": "TIME", "gpu_hours": "GPU HOURS"}
    header = [titles.get(name) or text.printable(name) for name in names]
    return header, [[row[name] for name in names] for row in rows]


def _table_cells(run: ComparedRun, metrics: list[str]) -> dict[str, str]:
    cells = {name: _shorten_middle(cell) if isinstance(cell, str) else "-" for name, cell in run.cells(metrics).items()}
    for name, metric in run.metrics.items():
        if metric.value is not None:
            cells[metric_column(name)] = f"{metric.value:.6g}" + ("" if metric.status else " (latest)")
    cells["seconds"] = "-" if run.seconds is None else text.duration(run.seconds)
    cells["gpu_hours"] = f"{run.gpu_hours:.2f}" if run.gpu_hours else "-"
    return cells


def _shorten_middle(cell: str) -> str:
    """Shorten a long value, but keep its end, where paths differ."""
    return cell if len(cell) <= MAX_CELL_WIDTH else f"{cell[:10]}...{cell[13 - MAX_CELL_WIDTH :]}"


def conclude(
    runs: list[ComparedRun], metric: str | None, direction: str | None, best: ComparedRun | None
) -> Iterator[str]:
    """Name the best run, or say why there is none."""
    if metric is None:
        yield "None of these runs has a metric to rank it by. Declare one with: supervisor run --metric FILE:KEY"
        return
    candidates = [run for run in runs if run.may_be_best(metric)]
    unfinished = sum(run.state in UNFINISHED for run in runs)
    if best:
        value, word = best.metrics[metric].value, "lowest" if direction == "min" else "highest"
        who = f"{best.name} ({best.facts.run})" if best.name else best.facts.run
        tied = sum(run.metrics[metric].value == value for run in candidates) - 1
        yield f"Best{' so far' if unfinished else ''}: {who}, with the {word} {metric}, {value:.6g}." + (
            f" {text.count(tied, 'later run')} had the same value." if tied else ""
        )
    elif candidates:
        flags = " or ".join(f"--sort {text.command_line([f'{metric}:{side}'.encode()])}" for side in ("min", "max"))
        yield f"To name the best run, say whether a low or a high {metric} is better: {flags}"
    else:
        yield f"There is no best run, since no run has passed with a value of {metric}."
    if candidates and len(candidates) < len(runs):
        yield f"Ranked {len(candidates):,} of {len(runs):,} runs: those that passed with a value of {metric}."
    if unfinished:
        yield f"{text.count(unfinished, 'run')} {'has' if unfinished == 1 else 'have'} not ended yet."
