"""A group's page: its runs' curves on one plot for each metric, and the table of `supervisor compare`."""

import contextlib

from .. import limits, text
from ..errors import SupervisorError
from ..journal.values import Json
from ..outcome.facts import Facts
from ..outcome.metrics import metric_values
from ..runs import comparison
from ..runs.comparison import ComparedRun
from ..runs.listing_cache import SealedRunCache
from ..state_dir import RunFolder, StateDir
from .overview import RunReader, as_usage_error, one_line
from .plots import downsample, draw_curves, list_bounds, metric_series
from .run_list import DAMAGED, RunList, count_statuses, describe_statuses

COLOURS = 8  # base.css has a class for each.
MAX_CURVES = 100


class GroupPages:
    """Builds the data of a group's page, and caches what it has read of each sealed run."""

    def __init__(self, home: StateDir, run_list: RunList) -> None:
        self._home, self._run_list = home, run_list
        self._read = SealedRunCache(_read_series)

    def describe(self, name: str, rows: list[Json]) -> Json | None:
        """Return the page's data, given the rows of `ps --all`. None if there is no such group."""
        members = {row["run"]: row for row in rows if row["group"] and one_line(row["group"]) == name}
        if not members:
            return None
        listed = {run["run"]: run for run in self._run_list.describe_runs(list(members.values()))}
        compared, series = [], {}
        for run, row in members.items():
            if listed[run]["status"] not in DAMAGED and (found := self._read(self._home.run(run))):
                facts, series[run] = found
                seconds = row["seconds"] if facts.before and row["state"] != "waiting" else None
                accepted = bool(row["acceptance"])
                compared.append(
                    ComparedRun(facts, row["state"], row["outcome"], accepted, seconds, metric_values(facts))
                )
        # By the order of submission, so that a run keeps its colour when the ranking changes.
        colours = {run.facts.run: number % COLOURS for number, run in enumerate(compared)}
        metrics = comparison.find_columns(compared)
        metric, direction, best = comparison.rank(compared, metrics)
        header, cells = comparison.format_table(compared, metrics) if compared else ([], [])
        return {
            "name": name,
            "count": len(listed),
            "statuses": count_statuses(list(listed.values())),
            "says": describe_statuses(list(listed.values())),
            "conclusion": [one_line(line) for line in comparison.conclude(compared, metric, direction, best)],
            "header": header,
            "rows": [
                {
                    **listed[run.facts.run],
                    "cells": [text.printable(cell) for cell in row],
                    "colour": colours[run.facts.run],
                    "best": run is best,
                }
                for run, row in zip(compared, cells, strict=True)
            ],
            "left_out": [run for id, run in listed.items() if id not in series],
            "plotted": min(len(compared), MAX_CURVES),
            "plots": [_plot(text.printable(key), compared[:MAX_CURVES], series, colours, best) for key in metrics],
        }


def _read_series(folder: RunFolder) -> tuple[Facts, list[Json]] | None:
    with contextlib.suppress(SupervisorError), as_usage_error(folder):
        reader = RunReader(folder)
        facts = reader.read(in_full=False)
        return facts, metric_series(reader.metric_samples, facts)
    return None


def _plot(
    name: str, runs: list[ComparedRun], series: dict[str, list[Json]], colours: dict[str, int], best: ComparedRun | None
) -> Json:
    """Draw one metric of each run's judged attempt. The best run is drawn last, so that it lies on top."""
    metrics = [(run, metric) for run in reversed(runs) for metric in series[run.facts.run] if metric["name"] == name]
    points = max(limits.MAX_PLOT_POINTS * COLOURS // max(len(metrics), COLOURS), 50)
    curves = [
        {
            **curve,
            "points": downsample(curve["points"], points),
            "label": one_line(run.name or run.facts.run) + ":",
            "run": run.facts.run,
            "style": f"c{colours[run.facts.run]}" + " best" * (run is best),
        }
        for run, metric in metrics
        for curve in metric["curves"][-1:]
    ]
    axis = " or ".join(sorted({metric["axis"] for _, metric in metrics}))
    return {"name": name, "plot": draw_curves(curves, list_bounds([metric for _, metric in metrics]), axis)}
