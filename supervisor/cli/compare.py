"""The command `compare`: runs side by side, ranked by a metric."""

import contextlib
import csv
import io
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

import typer

from .. import limits, text
from ..console import notice
from ..daemon.control import describe_run
from ..errors import SupervisorError, UsageError
from ..journal.entries import RunStart
from ..journal.values import Json, name_text
from ..outcome.facts import Facts
from ..outcome.metrics import MetricValue, metric_values, metrics_json
from ..outcome.ranking import better_direction, may_be_best
from ..runs import lookup
from ..runs.arguments import differing_arguments
from ..state_dir import RunFolder, StateDir
from . import common
from .common import OUTCOME_COLOURS, JsonOption, Texts, option, write, write_json, write_lines, write_table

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
            **{_metric_column(name): self.metrics[name].value if name in self.metrics else None for name in metrics},
            "seconds": self.seconds,
            "gpu_hours": self.gpu_hours,
        }


def _metric_column(name: str) -> str:
    return f"metric {name}" if name in FIXED_COLUMNS else name


def compare(
    runs: Annotated[Texts, typer.Argument(metavar="[RUN]...", help="By default, this project's latest runs.")] = None,
    group: Annotated[str | None, option("GROUP", "Compare the runs of this group.")] = None,
    sort: Annotated[
        str | None, option("KEY[:min|:max]", "A metric, an argument, time or gpu_hours; :max puts the highest first.")
    ] = None,
    json: JsonOption = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV, for a spreadsheet.")] = False,
) -> None:
    """Rank runs by a metric, beside the arguments in which they differ.

    The best run is one that passed. A loss is best when lowest, and an accuracy when highest.

    \b
    Examples:
      supervisor compare --group sweep
      supervisor compare --group sweep --sort score:max --csv > sweep.csv
    """
    if json and as_csv:
        raise UsageError("--json and --csv cannot be combined. Choose one.")
    home = StateDir(common.command_settings().home)
    common.refresh_slurm_jobs(home)
    found = _read_runs(runs or [], group, home)
    commands = [[name_text(word) for word in run.facts.start.data.argv] for run in found]
    for run, arguments in zip(found, differing_arguments(commands), strict=True):
        run.arguments = arguments
    metrics = list(dict.fromkeys(name for run in found for name in run.metrics))

    # The best run is chosen by the metric that is sorted by, or else by the first.
    column, typed_direction = _parse_sort(sort, metrics, found[0]) if sort else (None, None)
    metric = next((name for name in metrics if column == _metric_column(name)), metrics[0] if metrics else None)
    direction = typed_direction if metric and column == _metric_column(metric) else None
    if metric:
        values = [run.metrics[metric] for run in found if metric in run.metrics]
        goals = (run.facts.improvement.start.data for run in found if run.facts.improvement)
        direction = direction or next((goal.better for goal in goals if goal.key == metric), None)
        direction = direction or better_direction(values[0].key, values)
        _sort(found, metrics, _metric_column(metric), direction)
        found.sort(key=lambda run: not run.may_be_best(metric))
    best = found[0] if direction and found[0].may_be_best(metric) else None
    if column and not (metric and column == _metric_column(metric)):
        _sort(found, metrics, column, typed_direction)

    if json:
        runs_json = [_to_json(run) for run in found]
        write_json({"metric": metric, "better": direction, "best": best and best.facts.run, "runs": runs_json})
    elif as_csv:
        write(_format_csv([run.cells(metrics) | {"best": "yes" if run is best else None} for run in found]))
    else:
        _print_table(found, metrics)
        write_lines("", *_conclusion(found, metric, direction, best))


def _read_runs(names: list[str], group: str | None, home: StateDir) -> list[ComparedRun]:
    """Read the runs to compare, oldest first. One that the user did not name is left out if it cannot be read."""
    named = [lookup.find_run(name, home) for name in names]
    found = [_read_run(folder, home) for folder in named]
    for folder in lookup.find_group(group, home) if group is not None else () if names else _find_latest(home):
        try:
            found.append(_read_run(folder, home))
        except SupervisorError as error:
            notice(f"{error}. It is left out")
    if not found:
        raise UsageError("there is no run to compare. Start one with: supervisor run --metric FILE:KEY -- COMMAND")
    distinct = {run.facts.run: run for run in found}
    return sorted(distinct.values(), key=lambda run: lookup.submitted_at(run.facts.start))


def _read_starts(home: StateDir) -> dict[RunFolder, RunStart]:
    folders = map(home.run, sorted({*home.pending_ids(), *home.run_ids()}, reverse=True))
    return {folder: start.data for folder in folders if (start := lookup.read_start(folder))}


def _find_latest(home: StateDir) -> list[RunFolder]:
    """Return the latest runs of the project that holds the current folder, or else of any project."""
    found = list(starts := _read_starts(home))
    with contextlib.suppress(OSError):
        here = Path.cwd()
        found = [folder for folder in found if here.is_relative_to(name_text(starts[folder].workspace))] or found
    if len(found) > limits.MAX_COMPARED_RUNS:
        notice(f"comparing the latest {limits.MAX_COMPARED_RUNS} of {len(found):,} runs. Name others, or use --group")
    return found[: limits.MAX_COMPARED_RUNS]


def _read_run(folder: RunFolder, home: StateDir) -> ComparedRun:
    if queued := lookup.read_if_queued(folder):
        return ComparedRun(queued.facts, "queued", None, False, None, metric_values(queued.facts))
    common.refuse_saved_workspace(folder, home)
    # The row of `ps` is read first, so that a run which ends meanwhile never has an outcome without its values.
    row = describe_run(folder)
    with common.open_run(folder) as (_, _, facts):
        if row is None:
            raise ValueError("ps cannot list it")  # `open_run` says how to check the record.
        seconds = row["seconds"] if facts.before and row["state"] != "waiting" else None
        return ComparedRun(facts, row["state"], row["outcome"], bool(row["acceptance"]), seconds, metric_values(facts))


def _parse_sort(typed: str, metrics: list[str], run: ComparedRun) -> tuple[str, str | None]:
    """Return the column that `--sort` names, and "min" or "max" if it says which comes first."""
    columns = {name: name for name in run.cells(metrics)} | {"time": "seconds", "gpu-hours": "gpu_hours"}
    columns |= {name: _metric_column(name) for name in metrics}
    key, colon, direction = typed.rpartition(":")
    if typed in columns or not colon or direction.lower() not in ("min", "max"):
        key, direction = typed, ""
    spellings = {name.lower(): column for name, column in columns.items()}
    if not (column := columns.get(key) or spellings.get(key.lower())):
        choices = text.join_first([*metrics, *run.arguments, "time", "gpu_hours"], 12)
        raise UsageError(f'--sort: these runs have no "{key}". Choose from {choices}, and add :min or :max if needed.')
    return column, direction.lower() or None


def _sort(runs: list[ComparedRun], metrics: list[str], column: str, direction: str | None) -> None:
    """Order runs by a column: numbers, then text, then those that have no value. Equal runs keep their order."""

    def value(run: ComparedRun) -> tuple[int, float, str]:
        cell = run.cells(metrics)[column]
        if isinstance(cell, str):
            return (0, float(cell), "") if NUMBER.fullmatch(cell) else (1, 0, cell)
        return (2, 0, "") if cell is None or not math.isfinite(cell) else (0, cell, "")

    runs.sort(key=value, reverse=direction == "max")
    runs.sort(key=lambda run: value(run)[0])


def _to_json(run: ComparedRun) -> Json:
    return {
        "run": run.facts.run,
        "name": run.name,
        "group": run.facts.start.data.group or None,
        "state": run.state,
        "outcome": run.outcome,
        "accepted": run.accepted,
        "arguments": run.arguments,
        "metrics": metrics_json(run.facts),
        "seconds": run.seconds,
        "gpu_hours": run.gpu_hours,
    }


def _format_csv(rows: list[dict[str, Cell]]) -> str:
    def escape(cell: Cell) -> Cell:
        """Put an apostrophe before text that a spreadsheet would run, also if it splits the line at semicolons."""
        if not isinstance(cell, str) or NUMBER.fullmatch(cell):
            return cell
        return re.sub(r'(^|;)(?=[\s"]*[-=+@])', r"\1'", text.printable(cell))

    out = io.StringIO()
    csv.writer(out, lineterminator="\n").writerows(map(escape, row) for row in (rows[0], *map(dict.values, rows)))
    return out.getvalue()


def _print_table(runs: list[ComparedRun], metrics: list[str]) -> None:
    rows = [_table_cells(run, metrics) for run in runs]
    names = [name for name in rows[0] if name not in ("name", "gpu_hours") or any(row[name] != "-" for row in rows)]
    titles = {"run": "RUN", "name": "NAME", "state": "STATE", "seconds": "TIME", "gpu_hours": "GPU HOURS"}
    header = [titles.get(name) or text.printable(name) for name in names]
    write_table(header, ([row[name] for name in names] for row in rows), OUTCOME_COLOURS.get)


def _table_cells(run: ComparedRun, metrics: list[str]) -> dict[str, str]:
    cells = {name: _shorten_middle(cell) if isinstance(cell, str) else "-" for name, cell in run.cells(metrics).items()}
    for name, metric in run.metrics.items():
        if metric.value is not None:
            cells[_metric_column(name)] = f"{metric.value:.6g}" + ("" if metric.status else " (latest)")
    cells["seconds"] = "-" if run.seconds is None else text.duration(run.seconds)
    cells["gpu_hours"] = f"{run.gpu_hours:.2f}" if run.gpu_hours else "-"
    return cells


def _shorten_middle(cell: str) -> str:
    """Shorten a long value, but keep its end, where paths differ."""
    return cell if len(cell) <= MAX_CELL_WIDTH else f"{cell[:10]}...{cell[13 - MAX_CELL_WIDTH :]}"


def _conclusion(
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
        yield f"Best{' so far' if unfinished else ''}: {who}, with the {word} {metric}, {value}." + (
            f" {text.count(tied, 'later run')} had the same." if tied else ""
        )
    elif candidates:
        flags = " or ".join(f"--sort {text.command_line([f'{metric}:{side}'.encode()])}" for side in ("min", "max"))
        yield f"To name the best run, say whether a low or a high {metric} is better: {flags}"
    else:
        yield f"No run is best, since none has passed with a value of {metric}."
    if candidates and len(candidates) < len(runs):
        yield f"Ranked {len(candidates):,} of {len(runs):,} runs: those that passed with a value of {metric}."
    if unfinished:
        yield f"{text.count(unfinished, 'run')} {'has' if unfinished == 1 else 'have'} not ended yet."
