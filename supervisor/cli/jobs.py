"""The commands `ps`, `wait`, `attach` and `stop`."""

import os
import time
from typing import Annotated

import typer

from .. import text
from ..console import notice, write_stderr
from ..cost.wording import amount
from ..errors import SupervisorError, UsageError
from ..journal.values import Json, name_text
from ..state_dir import RunFolder, StateDir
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

    A column that no listed run uses is left out. For runs that use --world, WORLD is the value in the policy, and LIVE
    is SUPERVISOR_WORLD as read from the agent's process: "undeclared" if it is not set, "-" if it could not be read.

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
        if attachable := [row["run"] for row in found if _can_attach(row)]:
            notice(f"to join a run's terminal: supervisor attach {attachable[-1]}")
    else:
        notice("nothing is queued or running", hint="Queue a job with: supervisor run --detach -- COMMAND")
    warn_if_queue_damaged(home)
    warn_if_jobs_cannot_start(home, [row["run"] for row in found if row["state"] == "queued"])


def _can_attach(row: Json) -> bool:
    return bool(row["tty"]) and row["state"] in ("queued", "waiting", "running")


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
        "TTY": _can_attach(row) and "yes",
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
    """Wait until a run ends, and exit with its exit code.

    Ctrl-C only stops the waiting. The run continues.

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
                f"run {facts.run} has no verdict, and no process on this host is going to write one",
                hint=f"To see why: supervisor verify {facts.run}",
            )
        if json:
            write_json(run_json(facts, "done", folder))
        else:
            write_stderr(format_summary(facts, "done", folder, fd=2))
        return judge(facts).exit_code


def attach(
    run: RunArgument = "last",
    detach_key: Annotated[
        str, option("KEY", "The key that detaches and leaves the job running. Default: ctrl-].")
    ] = "ctrl-]",
) -> int:
    """Join the terminal of a job that was started with --detach --tty.

    Ctrl-] detaches, and the job continues. Every other key goes to the job, Ctrl-C too. If the run ends while you are
    attached, this prints its summary and exits with its exit code.

    \b
    Example:
      supervisor run --detach --tty --name fix -- claude
      supervisor attach fix
    """
    from ..attach.viewer import DetachKey, connect, is_still_served, view
    from ..daemon.client import warn_if_jobs_cannot_start
    from ..daemon.control import explain_wait
    from ..runner.recovery import seal_dead_runs
    from ..runner.wait import POLL_SECONDS, slurm_poller
    from ..runs.liveness import has_ended
    from ..runs.lookup import find_run

    key = DetachKey.parse(detach_key)
    folder = find_run(run, home := StateDir(common.command_settings().home))
    id = folder.path.name
    if folder.path.parent != home.runs:
        raise UsageError(f"{run} is not a run in {home.runs}", hint="To list the runs: supervisor ps --all")
    common.refresh_slurm_jobs(home, id)
    seal_dead_runs(home, only=id)
    _require_attachable(folder, home)
    warn_if_jobs_cannot_start(home, [id])
    ask_slurm, is_explained = slurm_poller(home, id), False
    while not has_ended(folder, home):
        if connection := connect(folder.terminal):
            notice(f"attached to run {id}. Press {key.name} to detach and leave it running.")
            if view(connection, key):
                notice(f"detached. Run {id} continues. To attach again: supervisor attach {id}")
                return 0
            if is_still_served(folder.terminal, connection):
                raise SupervisorError(
                    f"you were disconnected, because too many terminals are attached to run {id}. The job continues."
                )
            notice("the job's terminal has closed. Waiting for the run's result; Ctrl-C only stops the waiting.")
        elif not is_explained:
            reason = explain_wait(folder, home)
            state = f"waits for {reason}" if reason else "is reading its workspace or running its checks"
            notice(f"run {id} {state}. You will be attached when its command starts; Ctrl-C only stops the waiting.")
        is_explained = True
        time.sleep(POLL_SECONDS)
        ask_slurm()
        seal_dead_runs(home, only=id)
        _require_this_host(folder)
    return wait(id)


def _require_attachable(folder: RunFolder, home: StateDir) -> None:
    from ..daemon.control import describe_run
    from ..runs.liveness import has_ended

    id = folder.path.name
    if home.path.stat().st_uid != os.geteuid():
        raise UsageError(f"run {id} belongs to another user, and only its owner can attach to it.")
    if (row := describe_run(folder)) is None:
        raise UsageError(f"the record of run {id} cannot be read", hint=f"See why with: supervisor verify {id}")
    if row["outcome"] or has_ended(folder, home):
        raise UsageError(
            f"run {id} has ended ({row['outcome'] or 'no verdict'})", hint=f"For its output: supervisor logs {id}"
        )
    if not row["tty"]:
        raise UsageError(
            f"run {id} has no terminal to attach to, since it was not started with --detach --tty",
            hint=f"To follow its output: supervisor logs {id} -f",
        )
    _require_this_host(folder)
    if not (os.isatty(0) and os.isatty(1)):
        raise UsageError(
            "attach needs a terminal for its input and output",
            hint=f"With ssh, add -t. To only follow the output: supervisor logs {id} -f",
        )


def _require_this_host(folder: RunFolder) -> None:
    """Raise an error with the command that attaches, if the job is on another host. Slurm chooses one at the start."""
    from ..runs.lookup import first_entry, read_if_queued

    queued, entry = read_if_queued(folder), first_entry(folder)
    start = entry.data if entry else queued.start if queued and queued.on != "slurm" else None
    if start is None or (host := name_text(start.host)) == os.uname().nodename or folder.verdict.exists():
        return
    job = start.queued and start.queued.job
    prefix = ["srun", f"--jobid={name_text(job)}", "--overlap", "--pty"] if job else ["ssh", "-t", host]
    command = text.command_line(map(os.fsencode, [*prefix, "supervisor", "attach", folder.path.name]))
    raise UsageError(f"run {folder.path.name} is on {host}", hint=f"To attach to it there: {command}")


def stop(
    runs: Annotated[
        Texts, typer.Argument(metavar="RUN...", help='Run names, ids (or the start or end of one), or "last".')
    ] = None,
    group: Annotated[str | None, option("GROUP", "Stop every unfinished run of this group.")] = None,
    all: Annotated[bool, typer.Option("--all", help="Stop every unfinished run of yours.")] = False,
    now: Annotated[
        bool, typer.Option("--now", help="Kill at once: no grace period, and no final snapshot of the workspace.")
    ] = False,
    json: JsonOption = False,
) -> None:
    """Stop runs, or remove jobs from the queue.

    The job's main process gets SIGTERM first, then its workers. After limits.grace, all get SIGKILL.
    This command returns when each run has its verdict.

    \b
    Examples:
      supervisor stop last
      supervisor stop --group sweep
    """
    from ..daemon.control import describe_run, list_runs, list_stoppable, stop_runs
    from ..runs.liveness import has_ended
    from ..runs.lookup import find_run

    if (given := [bool(runs), group is not None, all].count(True)) != 1:
        raise UsageError(
            "RUN, --group and --all cannot be combined" if given else "no run was given",
            hint="Use one of: supervisor stop RUN..., supervisor stop --group GROUP, supervisor stop --all",
        )
    home = StateDir(common.command_settings().home)
    folders = {find_run(name, home): name for name in runs or ()}
    for folder, name in folders.items():
        if folder.path.parent != home.runs:
            raise UsageError(f"{name} is not a run in {home.runs}", hint="To list the runs: supervisor ps --all")
        if has_ended(folder, home):
            notice(f"run {folder.path.name} had ended already")
    if not runs and not (folders := {folder: folder.path.name for folder in list_stoppable(home, group)}):
        notice("nothing is left to stop")
    stop_runs(folders, home, now=now)
    for other in list_runs(home, 0) if runs else ():
        if other["name"] in folders.values():
            notice(
                f"another run named {other['name']} is still running",
                hint=f"To stop it too: supervisor stop {other['run']}",
            )
    rows = [row for folder in folders if (row := describe_run(folder))]
    if json:
        write_json(rows)
    else:
        write_lines(*(f"{row['run']}  {row['outcome'] or row['state']}" for row in rows))
