"""The cost of a run, read quickly from its journal, and the total of all runs in a period. Nothing is verified."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import IO

from .. import limits
from ..cost.totals import Costs, RunCosts
from ..fs import open_regular
from ..journal.entries import RunStart, decode_entry
from ..journal.values import Json, format_timestamp, loads, parse_timestamp
from ..outcome.facts import MALFORMED
from ..state_dir import RunFolder, StateDir
from . import lookup

# `type` is the last key of a line.
ATTEMPT_COST, MODEL_CALL, SANDBOX_START = (
    b',"type":"%s"}\n' % name for name in (b"attempt.cost", b"model.call", b"sandbox.start")
)


def read_costs(folder: RunFolder, start: RunStart) -> Costs:
    """Return what a run has cost so far. Only the entries that bear on it are parsed."""
    costs = RunCosts()
    try:
        with open(open_regular(folder.journal), "rb") as file:
            costs.add(start)
            for line in _cost_lines(file):
                fields = loads(line)
                costs.add(decode_entry(0, "", str(fields["type"]), fields["data"]).data)
    except FileNotFoundError:
        pass  # It is queued.
    except (OSError, *MALFORMED):
        total = costs.total()
        total.unseen += 1
        return total
    return costs.total()


def _cost_lines(file: IO[bytes]) -> Iterator[bytes]:
    """Yield each `attempt.cost` line, and the `sandbox.start` and `model.call` lines after the last of them."""
    after_last = 0
    for end, line in _find_lines(file, ATTEMPT_COST):
        after_last = end
        yield line
    file.seek(after_last)
    yield from (line for _, line in _find_lines(file, SANDBOX_START, MODEL_CALL))


def _find_lines(file: IO[bytes], *endings: bytes) -> Iterator[tuple[int, bytes]]:
    """Yield the lines that have one of these endings, each after the offset of its end."""
    while block := file.read(limits.MIB) + file.readline(limits.MAX_JOURNAL_LINE_BYTES):
        offset = file.tell() - len(block)
        for ending in endings:
            end = 0
            while (at := block.find(ending, end)) >= 0:
                end = at + len(ending)
                yield offset + end, block[block.rfind(b"\n", 0, at) + 1 : end]


@dataclass
class PeriodCosts:
    """The runs of a period that used a model, oldest first, and their total."""

    since: float
    runs: list[tuple[RunStart, Costs]] = field(default_factory=list)
    total: Costs = field(default_factory=Costs)

    def as_json(self) -> Json:
        runs = [
            {"run": start.run, "name": start.name or None, "cost": costs.as_json(by_model=False)}
            for start, costs in self.runs
        ]
        return {"since": format_timestamp(int(self.since * 1e9)), "cost": self.total.as_json(), "runs": runs}


def costs_since(home: StateDir, since: float, group: str | None = None) -> PeriodCosts:
    """Total the runs that ended after the Unix time `since`, or that have not ended. Each run counts in full."""
    period = PeriodCosts(since)
    for listed in reversed(list(lookup.newest_first(home))):
        folder = home.run(listed.id)
        if group not in (None, listed.group) or _ended_before(folder, since):
            continue
        if (start := lookup.first_entry(folder)) and (costs := read_costs(folder, start.data)):
            period.runs.append((start.data, costs))
            period.total.add(costs.rows)
            period.total.unseen += costs.unseen
    return period


def _ended_before(folder: RunFolder, moment: float) -> bool:
    with contextlib.suppress(ValueError):
        return (end := lookup.read_end(folder)) is not None and parse_timestamp(end.time) < moment
    return False
