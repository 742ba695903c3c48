"""The command `cost`."""

import time
from typing import TYPE_CHECKING, Annotated

from .. import text
from ..journal.values import from_name, name_text
from ..state_dir import StateDir
from . import common
from .common import JsonOption, option, write_json, write_lines, write_table
from .holds import parse_since

if TYPE_CHECKING:
    from ..cost.totals import Costs

DEFAULT_PERIOD = "24h"


def cost(
    since: Annotated[
        str | None, option("WHEN", "Count from this long ago or this date, such as 7d or 2026-01-31. Default: 24h.")
    ] = None,
    group: Annotated[str | None, option("GROUP", "Count only this group's runs, however old they are.")] = None,
    json: JsonOption = False,
) -> None:
    """Show what the model calls of recent runs cost.

    A run counts in full if it ended in the period, or is still going. Amounts are US dollars.

    \b
    Examples:
      supervisor cost
      supervisor cost --since 7d
    """
    from ..cost import wording
    from ..runs.costs import costs_since
    from ..runs.lookup import find_group

    home = StateDir(common.command_settings().home)
    if group is not None:
        find_group(group, home)
    is_unbounded = group is not None and since is None
    start = (
        0.0 if is_unbounded else common.parse_flag(DEFAULT_PERIOD if since is None else since, parse_since, "--since")
    )
    period = costs_since(home, start, group)
    if json:
        write_json(period.as_json())
        return
    when = "" if is_unbounded else time.strftime(" since %Y-%m-%d %H:%M", time.localtime(start))
    if not period.runs:
        write_lines(f"No run has a recorded model call{when}.")
        return
    parts = [name for name in wording.PART_NAMES if period.total.part(name).used]
    amounts = ["COST", *(wording.PART_NAMES[name].upper() for name in parts)]
    rows = [
        [run.run, *_cells(costs, parts), name_text(run.name or "") or text.command_line(map(from_name, run.argv))]
        for run, costs in period.runs
    ]
    rows.append(["total", *_cells(period.total, parts), ""])
    rows = [[text.printable(cell) for cell in row] for row in rows]
    write_table(["RUN", *amounts, "NAME OR COMMAND"], rows, lambda _: None, right_aligned=amounts)
    notes = [f"note: {text.printable(line)}" for line in wording.explain(period.total)]
    write_lines(
        "", f"{text.count(len(period.runs), 'run')}{when}: {wording.headline(period.total) or 'cost unknown'}", *notes
    )


def _cells(costs: "Costs", parts: list[str]) -> list[str]:
    from ..cost.wording import amount

    cells = [amount(it.known, is_complete=it.is_complete) if it.used else "-" for it in map(costs.part, parts)]
    return [amount(costs.known, is_complete=costs.is_complete), *cells]
