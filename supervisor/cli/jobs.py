"""The commands `ps`, `wait` and `stop`."""

import os
from typing import Annotated

import typer

from .. import text
from ..console import notice, write_stderr
from ..errors import SupervisorError, UsageError
from ..journal.values import Json, name_text
from ..state_dir import StateDir
from . import common
from .common import OUTCOME_COLOURS, JsonOption, RunArgument, write_json, write_lines, write_table

COLOURS = OUTCOME_COLOURS | {"running": "cyan", "queued": "dim", "unchecked": None}
MAX_HOLDS_WIDTH = 30


def ps(
    recent: Annotated[
        int, typer.Option("--recent", "-n", metavar="N", min=0, help="How many ended runs to list.")
    ] = 10,
    all: Annotated[bool, typer.Option("--all", "-a", help="List every run.")] = False,
    json: JsonOption = False,
) -> None:
    """List queued, running and recent runs.

    WORLD is the one that the policy declares, and LIVE the one read from the agent's process: "undeclared" if it has
    none, and "-" if nothing could be read.

    \b
    Example:
      supervisor ps
    """
    from ..daemon.client import warn_if_jobs_cannot_start, warn_if_queue_damaged
    from ..daemon.control import list_runs

    home = StateDir(common.command_settings().home)
    common.refresh_slurm_jobs(home)
    found = list_runs(home, None if all else recent)
    if json:
        write_json(found)
    elif found:
        _print_table(found)
    else:
        notice("nothing is queued or running. Queue a job with: supervisor run --detach -- COMMAND")
    warn_if_queue_damaged(home)
    warn_if_jobs_cannot_start(home, [row["run"] for row in found if row["state"] == "queued"])


def _print_table(found: list[Json]) -> None:
    rows = [_format_cells(row) for row in found]
    # Empty columns are left out, to make room for the command.
    names = [name for name in rows[0] if any(row[name] != "-" for row in rows) or name in ("WORLD", "LIVE")]
    if all(row["HOST"] == os.uname().nodename for row in rows):
        names.remove("HOST")
    write_table(names, ([row[name] for name in names] for row in rows), lambda state: COLOURS.get(state, "yellow"))


def _format_cells(row: Json) -> dict[str, str]:

    is_waiting, status = row["state"] in ("queued", "waiting"), row["agent_status"]
    cells = {
        "RUN": row["run"],
        "STATE": (row["outcome"] or row["state"])
        + (f" ({status})" if row["outcome"] == "unchecked" and status else "")
        + (" (accepted)" if row["acceptance"] else ""),
        "TIME": text.duration(row["seconds"]),
        "HOST": row["host"],
        "HOLDS": text.shorten(", ".join(row["holds"] or (row["wants"] if is_waiting else ())), MAX_HOLDS_WIDTH),
        "AFTER": is_waiting and row["after"],
        "WORLD": row["declared_world"],
        "LIVE": row["world"],
        "COMMAND": row["command"],
    }
    return {name: text.printable(name_text(cell or "-")) for name, cell in cells.items()}


def wait(run: RunArgument = "last", json: JsonOption = False) -> int:
    """Wait for a run's end, and exit as it did.

    Ctrl-C ends the waiting, and leaves the run alone.

    \b
    Example:
      supervisor wait "$(supervisor run --detach -- ./agent.sh)"
    """
    from ..daemon.client import warn_if_jobs_cannot_start
    from ..outcome.rules import judge
    from ..runner.wait import wait_until_ended
    from ..runs.lookup import find_run
    from ..verdict.report import run_json
    from .render import format_summary

    home = StateDir(common.command_settings().home)
    found = find_run(run, home)
    warn_if_jobs_cannot_start(home, [found.path.name])
    wait_until_ended(found, home)
    with common.open_run(found) as (_, folder, facts):
        if facts.end is None:
            raise SupervisorError(
                f"run {facts.run} is not sealed, and nothing here will seal it. See: supervisor verify"
            )
        if json:
            write_json(run_json(facts, "done", folder))
        else:
            write_stderr(format_summary(facts, "done", folder, fd=2))
        return judge(facts).exit_code


def stop(
    runs: Annotated[list[str], typer.Argument(metavar="RUN...", help='Ids, the starts of them, or "last".')],
    now: Annotated[bool, typer.Option("--now", help="Skip the grace period and the closing scan.")] = False,
    json: JsonOption = False,
) -> None:
    """End a run, or take a job out of the queue.

    The job gets TERM before its workers do, and KILL after limits.grace. This returns once the run is sealed.

    \b
    Example:
      supervisor stop last
    """
    from ..daemon.control import describe_run, stop_runs
    from ..runs.liveness import has_ended
    from ..runs.lookup import find_run

    home = StateDir(common.command_settings().home)
    folders = {find_run(name, home): name for name in runs}
    for folder, name in folders.items():
        if folder.path.parent != home.runs:
            raise UsageError(f"{name} is not a run in {home.runs}. Name one that supervisor ps lists.")
        if has_ended(folder, home):
            notice(f"run {folder.path.name} had ended already")
    stop_runs(folders, home, now=now)
    rows = [row for folder in folders if (row := describe_run(folder))]
    if json:
        write_json(rows)
    else:
        write_lines(*(f"{row['run']}  {row['outcome'] or row['state']}" for row in rows))
