"""The commands `hold`, `holds` and `usage`."""

import os
import signal
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any

from .. import limits, text
from ..console import notice
from ..errors import UsageError
from ..holds.names import describe_wants, resource_name
from ..journal.values import Json
from . import common
from .common import CommandArgument, JsonOption, option, with_policy_flags, write_json, write_lines, write_table
from .main import exit_by_sigint


@with_policy_flags
def hold(command: CommandArgument = None, **options: Any) -> int:
    """Reserve GPUs or named resources, waiting if they are busy, and run a command with no sandbox.

    Exits with the command's status; 75 if a resource did not become free in time, and 124 at its --timeout.

    \b
    Example:
      supervisor hold --gpus 1 --purpose "lora sweep" -- python train.py
    """
    from ..holds.acquire import WaitOptions, acquire_resources
    from ..holds.command import UnguardedCommand
    from ..holds.lockfile import HolderLabel, choose_lock_folder
    from ..holds.request import longest_hold, resolve_hold_request
    from ..policy.load import flag_layer
    from ..policy.schema import Policy
    from ..runner.request import find_program

    if not command or not command[0]:
        raise UsageError("there is no command to run", hint="Put it after two dashes: supervisor hold --gpus 1 -- bash")
    config, policy = common.command_settings(), Policy.model_validate(flag_layer(options, Path()))
    if not (policy.hold.gpus or policy.hold.gpu or policy.hold.resources or policy.hold.gpu_memory):
        raise UsageError("there is nothing to hold", hint="Add --gpus N, --gpu ID or --hold NAME.")
    program = find_program(command[0], Path.cwd(), os.environ.get("PATH", os.defpath))
    # Fork before the GPU driver is loaded, because the driver does not survive a fork.
    child = UnguardedCommand(command, program, policy.limits.grace, policy.limits.timeout)
    folder = choose_lock_folder(config.lock_dir)
    wanted = resolve_hold_request(policy.hold, folder, os.environ)
    purpose = policy.hold.purpose or os.path.basename(command[0])
    label = HolderLabel.for_this_process(policy.hold.holder, purpose, None, longest_hold(policy))
    with acquire_resources(
        wanted, folder, config.gpu_ignore, label, WaitOptions(policy.hold.timeout, report=notice)
    ) as held:
        if held.watch:
            held.watch.on_excess = child.stop_for
        code = child.run(held.cuda_variables | held.variables, held.fds)
    if code == 128 + signal.SIGINT and child.interrupted:
        exit_by_sigint()
    return code


COLUMNS = ("RESOURCE", "STATE", "HOLDER", "USER", "AGE", "ENDS BY", "LOAD", "MEMORY", "PURPOSE")
STYLES = {"free": "green", "held": "yellow", "cannot-decide": "red"}
MAX_QUEUED_LINES = 10


def holds(json: JsonOption = False) -> None:
    """Show who has reserved each GPU and resource, and who is waiting.

    It also shows when each hold ends, and who uses a GPU without a hold.

    \b
    Example:
      supervisor holds
    """
    from ..holds.lockfile import choose_lock_folder
    from ..holds.status import overview

    if "SUPERVISOR_RUN" in os.environ:
        raise UsageError(
            "the machine's holds cannot be seen from inside a run",
            hint="To list this run's own holds: echo $SUPERVISOR_HELD",
        )
    config = common.command_settings()
    status = overview(choose_lock_folder(config.lock_dir), config.gpu_ignore)
    if json:
        write_json(status)
        return
    if status["resources"]:
        _print_table(status["resources"])
    notes = [*_note_lines(status), *_format_waiters(status)]
    write_lines(*(["", *notes] if notes and status["resources"] else notes))


def _duration(seconds: float) -> str:
    return text.duration(seconds).replace(".0", "")


def _format_end(seconds_left: int) -> str:
    """Format a hold's latest end in local time, with the day unless it is today."""
    if not seconds_left:
        return "now"
    end = datetime.fromtimestamp(time.time() + seconds_left).astimezone()
    day = "" if end.date() == datetime.now().astimezone().date() else f"{end:%b} {end.day} "
    return f"{day}{end:%H:%M} (in {_duration(seconds_left)})"


def _format_memory(used: int | None, total: int | None) -> str | None:
    if not total:
        return None
    digits = 1 if total < 10 * limits.GIB else 0
    return "/".join(f"{round(size / limits.GIB, digits):g}" for size in (used or 0, total)) + " GiB"


def _holder_cells(row: Json, holder: Json) -> list[str | None]:
    """Return the table's row for a resource's holder, or for the holder of one of its shares."""
    gpu = row["gpu"] or {}
    if row["shares"]:
        state, memory = "shared", _format_memory(holder["memory_used"], holder["gpu_memory"])
    else:
        state = "in use" if row["outsiders"] and row["pid"] is None else row["state"].replace("-", " ")
        memory = _format_memory(gpu.get("memory_used"), gpu.get("memory_total"))
    idle = ", idle" + (f" {_duration(holder['idle_seconds'])}" if holder["idle_seconds"] else "")
    return [
        resource_name(row),
        state + (", stopped" if holder["stopped"] else idle if holder["idle"] else ""),
        holder["holder"],
        holder["user"],
        None if holder["seconds"] is None else _duration(holder["seconds"]),
        None if holder["seconds_left"] is None else _format_end(holder["seconds_left"]),
        None if gpu.get("load") is None else f"{gpu['load']}%",
        memory,
        holder["purpose"],
    ]


def _print_table(rows: list[Json]) -> None:
    table = [(row["state"], _holder_cells(row, holder)) for row in rows for holder in row["shares"] or [row]]
    colours = {cells[1]: STYLES[state] for state, cells in table}
    shown = [n for n, name in enumerate(COLUMNS) if name != "ENDS BY" or any(cells[n] for _, cells in table)]
    lines = [[cells[n] or "-" for n in shown] for _, cells in table]
    write_table([COLUMNS[n] for n in shown], lines, colours.get, wrap=True)


def _note_lines(status: Json) -> Iterator[str]:
    """Yield the lines to print below the table: why a state is unknown, and who uses a GPU without a hold."""
    from ..holds.status import OutsideProcess

    if status["driver"]["state"] == "failing":
        yield f"Cannot tell whether any GPU is free: {status['driver']['why']}."
    elif not status["resources"]:
        yield f"Nothing is held in {status['folder']}, and {status['driver']['why'] or 'there is no GPU'}."
    for row in status["resources"]:
        if row["why"]:
            yield f"{resource_name(row)}: {row['why']}"
        elif row["shares"]:
            yield f"{resource_name(row)}: {text.size(row['room'])} left to share"
        for outsider in row["outsiders"]:
            yield f"{resource_name(row)}: in use, without a hold, by {OutsideProcess(**outsider)}"


def _format_waiters(status: Json) -> Iterator[str]:
    """Yield a line for each waiter, and for the first queued jobs of each user."""
    queued: Counter[str] = Counter()
    for position, waiter in enumerate(status["queue"], start=1):
        if is_queued := waiter["state"] == "queued":
            queued[waiter["user"]] += 1
            if queued[waiter["user"]] > MAX_QUEUED_LINES:
                continue
        details = [f"user {waiter['user']}", _duration(waiter["seconds"] or 0)]
        details += [f"run {waiter['run']}"] if waiter["run"] else []
        details += ["suspended"] if waiter["suspended"] else []
        place, wants = "Queued" if is_queued else f"Waiting {position}", describe_wants(waiter, status["resources"])
        yield f'{place}: {waiter["holder"]} ({", ".join(details)}) for {wants}: "{waiter["purpose"]}"'
    for user, count in queued.items():
        if count > MAX_QUEUED_LINES:
            yield f"Queued: {count - MAX_QUEUED_LINES:,} more jobs of user {user}; --json lists them"


def usage(
    since: Annotated[
        str | None, option("WHEN", "Count from this long ago or this date, such as 7d or 2026-01-31.")
    ] = None,
    json: JsonOption = False,
) -> None:
    """Show each user's GPU hours on this machine, and how many of them were idle.

    \b
    Example:
      supervisor usage --since 7d
    """
    from ..holds.ledger import usage_by_user
    from ..holds.lockfile import choose_lock_folder
    from ..journal.values import parse_timestamp

    if "SUPERVISOR_RUN" in os.environ:
        raise UsageError(
            "the machine's use of GPUs cannot be seen from inside a run", hint="Run this command outside the run."
        )
    start = None if since is None else common.parse_flag(since, parse_since, "--since")
    report = usage_by_user(choose_lock_folder(common.command_settings().lock_dir), start)
    if json:
        write_json(report)
        return
    users = report["users"]
    period = report["since"] and time.strftime(
        " since %Y-%m-%d %H:%M", time.localtime(parse_timestamp(report["since"]))
    )
    if not users:
        write_lines(f"Nobody has held a GPU{period or ' yet'}.")
        return
    totals = [(row["user"], row["gpu_hours"], row["idle_hours"]) for row in users]
    totals += [("total", sum(row[1] for row in totals), sum(row[2] for row in totals))] * (len(users) > 1)
    header = ("USER", "GPU HOURS", "IDLE HOURS", "IDLE")
    rows = [[user, _hours(held), _hours(idle), f"{idle / held:.0%}" if held else "-"] for user, held, idle in totals]
    write_table(header, rows, lambda _: None, right_aligned=header[1:])
    write_lines("", f"Counted{period or ''}. A share of a GPU, or a MIG slice, counts as that fraction of a GPU.")
    for row in users:
        if row["skipped"]:
            damaged = text.count(row["skipped"], "damaged record")
            write_lines(f"Not counted: {damaged} of user {row['user']}, in {report['folder']}.")


def _hours(hours: float) -> str:
    return "<0.01" if 0 < hours < 0.005 else f"{hours:,.2f}"


def parse_since(value: str) -> float:
    """Return the time that a duration before now, or an ISO date, stands for. A date is in local time."""
    from ..policy.types import parse_duration

    with suppress(ValueError, OverflowError, OSError):
        if "-" in value:
            start = max(0.0, datetime.fromisoformat(value.strip().replace("Z", "+00:00")).timestamp())
        else:
            start = time.time() - parse_duration(value)
        if start <= time.time():
            return start
    raise ValueError(f'"{value}" is not a time in the past. Write it like 12h, 7d or 2026-01-31')
