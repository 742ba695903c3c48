"""The commands `ps`, `wait` and `stop`."""

import os
from typing import Annotated

import typer

from .. import text
from ..console import notice, write_stderr
from ..cost.wording import amount
from ..errors import SupervisorError, UsageError
from ..journal.values import Json, name_text
from ..state_dir import StateDir
from . import common
from .common import OUTCOME_COLOURS, JsonOption, RunArgument, Texts, option, write_json, write_lines, write_table

COLOURS = OUTCOME_COLOURS | {"running": "cyan", "queued": "dim", "unchecked": None}
MAX_HOLDS_WIDTH, MAX_RESULT_WIDTH = 30, 50
MAX_EXPLAINED_WAITS = 5


def ps(
    recent: Annotated[
        int, typer.Option("--recent", "-n", metavar="N", min=0, help="How many ended runs to list.")
    ] = 10,
    all: Annotated[bool, typer.Option("--all", "-a", help="List every run.")] = False,
    group: Annotated[str | None, option("GROUP", "List only this group's runs.")] = None,
    json: JsonOption = False,
) -> None:
    """List queued, running and recent runs.

    A column that no listed run uses is left out. WORLD is the one that the policy declares, and LIVE the one read from
    the agent's process: "undeclared" if it has none, and "-" if nothing could be read.

    \b
    Example:
      supervisor ps
    """
    from ..daemon.client import warn_if_jobs_cannot_start, warn_if_queue_damaged
    from ..daemon.control import list_runs
    from ..runs.lookup import find_group

    home = StateDir(common.command_settings().home)
    common.refresh_slurm_jobs(home)
    if group is not None:
        find_group(group, home)
    found = list_runs(home, None if all else recent, group)
    if json:
        write_json(found)
    elif found:
        _print_table(found)
        _explain_waits(found)
    else:
        notice("nothing is queued or running. Queue a job with: supervisor run --detach -- COMMAND")
    warn_if_queue_damaged(home)
    warn_if_jobs_cannot_start(home, [row["run"] for row in found if row["state"] == "queued"])


def _print_table(found: list[Json]) -> None:
    folders = _shorten_folders({name_text(row["workspace"]) for row in found})
    rows = [_format_cells(row, folders) for row in found]
    # Columns that say nothing are left out, to make room for the command.
    unused = {name for name in rows[0] if all(row[name] == "-" for row in rows)}
    if all(row["HOST"] == os.uname().nodename for row in rows):
        unused.add("HOST")
    has_world = any(row["WORLD"] != "-" or row["LIVE"] not in ("-", "undeclared") for row in rows)
    unused = unused - {"WORLD", "LIVE"} if has_world else unused | {"WORLD", "LIVE"}
    names = [name for name in rows[0] if name not in unused]
    write_table(names, ([row[name] for name in names] for row in rows), lambda state: COLOURS.get(state, "yellow"))


def _explain_waits(found: list[Json]) -> None:
    """Say below the table what jobs wait for. Those with the same reason share a line."""
    by_reason: dict[str, list[str]] = {}
    for row in (row for row in found if row["waits_for"]):
        by_reason.setdefault(row["waits_for"], []).append(name_text(row["name"] or row["run"]))
    for reason, runs in list(by_reason.items())[:MAX_EXPLAINED_WAITS]:
        notice(f"{text.join_first(runs)} {'waits' if len(runs) == 1 else 'wait'} for {reason}")
    if len(by_reason) > MAX_EXPLAINED_WAITS:
        notice("to see what another job waits for, use: supervisor show RUN")


def _shorten_folders(paths: set[str]) -> dict[str, str]:
    """Return for each folder the shortest end of its path that tells it from the others."""
    shortened = {}
    for path in paths:
        parts = path.split("/")
        ends = ("/".join(parts[-count:]) for count in range(1, len(parts)))
        unique = (end for end in ends if not any(other.endswith(f"/{end}") for other in paths - {path}))
        shortened[path] = next(unique, path) or path
    return shortened


def _format_cells(row: Json, folders: dict[str, str]) -> dict[str, str]:
    is_waiting, status = row["state"] in ("queued", "waiting"), row["agent_status"]
    cells = {
        "RUN": row["run"],
        "STATE": (row["outcome"] or row["state"])
        + (f" ({status})" if row["outcome"] == "unchecked" and status else "")
        + (" (accepted)" if row["acceptance"] else ""),
        "TIME": text.duration(row["seconds"]),
        "COST": (cost := row["cost"]) and amount(cost["known_usd"], is_complete=cost["usd"] is not None),
        "NAME": row["name"],
        "GROUP": row["group"],
        "FOLDER": folders[name_text(row["workspace"])],
        "RESULT": text.shorten(row["result"] or "", MAX_RESULT_WIDTH),
        "HOST": row["host"],
        "HOLDS": text.shorten(", ".join(row["holds"] or (row["wants"] if is_waiting else ())), MAX_HOLDS_WIDTH),
        "AFTER": is_waiting and text.join_first([run.rpartition("-")[2] for run in row["after_all"]]),
        "PRIORITY": is_waiting and row["priority"] and str(row["priority"]),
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
    runs: Annotated[
        Texts, typer.Argument(metavar="RUN...", help='Names, ids, their starts or ends, or "last".')
    ] = None,
    group: Annotated[str | None, option("GROUP", "Stop every unfinished run of this group.")] = None,
    all: Annotated[bool, typer.Option("--all", help="Stop every unfinished run of yours.")] = False,
    now: Annotated[bool, typer.Option("--now", help="Skip the grace period and the closing scan.")] = False,
    json: JsonOption = False,
) -> None:
    """End runs, or take jobs out of the queue.

    A job gets TERM before its workers do, and KILL after limits.grace. This returns once each run is sealed.

    \b
    Examples:
      supervisor stop last
      supervisor stop --group sweep
    """
    from ..daemon.control import describe_run, list_runs, list_stoppable, stop_runs
    from ..runs.liveness import has_ended
    from ..runs.lookup import find_run

    if [bool(runs), group is not None, all].count(True) != 1:
        raise UsageError("say what to stop in one of these ways: supervisor stop RUN..., --group GROUP, or --all")
    home = StateDir(common.command_settings().home)
    folders = {find_run(name, home): name for name in runs or ()}
    for folder, name in folders.items():
        if folder.path.parent != home.runs:
            raise UsageError(f"{name} is not a run in {home.runs}. Name one that supervisor ps lists.")
        if has_ended(folder, home):
            notice(f"run {folder.path.name} had ended already")
    if not runs and not (folders := {folder: folder.path.name for folder in list_stoppable(home, group)}):
        notice("nothing is left to stop")
    stop_runs(folders, home, now=now)
    for other in list_runs(home, 0) if runs else ():
        if other["name"] in folders.values():
            notice(f"another run named {other['name']} goes on. To stop it too: supervisor stop {other['run']}")
    rows = [row for folder in folders if (row := describe_run(folder))]
    if json:
        write_json(rows)
    else:
        write_lines(*(f"{row['run']}  {row['outcome'] or row['state']}" for row in rows))
