"""The command `compare`: runs side by side, ranked by a metric."""

import contextlib
import csv
import io
import re
from pathlib import Path
from typing import Annotated

import typer

from .. import limits, text
from ..console import notice
from ..daemon.control import describe_run
from ..errors import SupervisorError, UsageError
from ..journal.entries import RunStart
from ..journal.values import Json, name_text
from ..outcome.metrics import metric_values, metrics_json
from ..runs import lookup
from ..runs.comparison import NUMBER, Cell, ComparedRun, conclude, find_columns, format_table, metric_column, rank
from ..state_dir import RunFolder, StateDir
from . import common
from .common import OUTCOME_COLOURS, JsonOption, Texts, option, write, write_json, write_lines, write_table


def compare(
    runs: Annotated[
        Texts, typer.Argument(metavar="[RUN]...", help="The runs to compare. Default: this project's latest runs.")
    ] = None,
    group: Annotated[str | None, option("GROUP", "Compare the runs of this group.")] = None,
    sort: Annotated[
        str | None,
        option(
            "KEY[:min|:max]", "Sort by a metric, an argument, time or gpu_hours. Add :max to put the highest first."
        ),
    ] = None,
    json: JsonOption = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV, for a spreadsheet.")] = False,
) -> None:
    """Rank runs by a metric, and show the arguments in which they differ.

    Only a run that passed can be the best. A loss is best when lowest, and an accuracy when highest.

    \b
    Examples:
      supervisor compare --group sweep
      supervisor compare --group sweep --sort score:max --csv > sweep.csv
    """
    if json and as_csv:
        raise UsageError("--json and --csv cannot be combined", hint="Choose one.")
    home = StateDir(common.command_settings().home)
    common.refresh_slurm_jobs(home)
    found = _read_runs(runs or [], group, home)
    metrics = find_columns(found)
    metric, direction, best = rank(found, metrics, *(_parse_sort(sort, metrics, found[0]) if sort else ()))

    if json:
        runs_json = [_to_json(run) for run in found]
        write_json({"metric": metric, "better": direction, "best": best and best.facts.run, "runs": runs_json})
    elif as_csv:
        write(_format_csv([run.cells(metrics) | {"best": "yes" if run is best else None} for run in found]))
    else:
        write_table(*format_table(found, metrics), OUTCOME_COLOURS.get)
        write_lines("", *conclude(found, metric, direction, best))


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
        raise UsageError(
            "there is no run to compare", hint="Start one with: supervisor run --metric FILE:KEY -- COMMAND"
        )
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
        notice(
            f"comparing the latest {limits.MAX_COMPARED_RUNS} of {len(found):,} runs",
            hint="Name others, or use --group",
        )
    return found[: limits.MAX_COMPARED_RUNS]


def _read_run(folder: RunFolder, home: StateDir) -> ComparedRun:
    if queued := lookup.read_if_queued(folder):
        return ComparedRun(queued.facts, "queued", None, False, None, metric_values(queued.facts))
    common.refuse_saved_workspace(folder, home)
    # The row of `ps` is read first, so that a run which ends meanwhile never has an outcome without its values.
    row = describe_run(folder)
    with common.open_run(folder) as (_, _, facts):
        if row is None:
            raise ValueError("its record cannot be read")  # `open_run` says how to check the record.
        seconds = row["seconds"] if facts.before and row["state"] != "waiting" else None
        return ComparedRun(facts, row["state"], row["outcome"], bool(row["acceptance"]), seconds, metric_values(facts))


def _parse_sort(typed: str, metrics: list[str], run: ComparedRun) -> tuple[str, str | None]:
    """Return the column that `--sort` names, and "min" or "max" if it says which comes first."""
    columns = {name: name for name in run.cells(metrics)} | {"time": "seconds", "gpu-hours": "gpu_hours"}
    columns |= {name: metric_column(name) for name in metrics}
    key, colon, direction = typed.rpartition(":")
    if typed in columns or not colon or direction.lower() not in ("min", "max"):
        key, direction = typed, ""
    spellings = {name.lower(): column for name, column in columns.items()}
    if not (column := columns.get(key) or spellings.get(key.lower())):
        choices = text.join_first([*metrics, *run.arguments, "time", "gpu_hours"], 12)
        raise UsageError(
            f'--sort: these runs have no "{key}"', hint=f"Choose from {choices}, and add :min or :max if needed."
        )
    return column, direction.lower() or None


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
