"""List, follow and stop runs. This works from the state folder alone, so it needs no daemon."""

import os
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from .. import limits, text
from ..console import notice
from ..errors import SupervisorError, UsageError
from ..journal.entries import Entry, HoldAcquire, RunEnd, RunStart
from ..journal.values import Json, from_name, name_text, parse_timestamp
from ..outcome.facts import MALFORMED, Facts
from ..outcome.improvement import describe_figure
from ..outcome.rules import agent_exit_code
from ..procfs import boot_id, start_ticks
from ..recording.output import part_offsets
from ..runs import lookup, pending
from ..runs.costs import read_costs
from ..runs.liveness import has_ended
from ..runs.metrics import read_metrics
from ..state_dir import RunFolder, StateDir
from ..summary import requested_holds
from ..verdict.acceptance import load_acceptance, to_json
from .client import terminate
from .waiting import PENDING_STATES, WaitExplainer

READ_BYTES = 256 * limits.KIB
FIND_PROCESS_SECONDS = 10


def follow_output(path: Path, has_ended: Callable[[], bool]) -> Iterator[tuple[int, bytes]]:
    """Yield a run's stored output as it grows, each chunk after the number of bytes that were lost before it.

    Before each pause it yields an empty chunk, so that the caller can flush. A slow caller does not delay the run.
    """
    from ..runner.wait import POLL_SECONDS

    position = 0
    while True:
        ended = has_ended()
        while found := _read_chunk(path, position):
            offset, data = found
            yield offset - position, data
            position = offset + len(data)
        yield 0, b""
        if ended:
            return
        time.sleep(POLL_SECONDS)


def _read_chunk(path: Path, position: int) -> tuple[int, bytes] | None:
    """Return the offset and bytes of the first chunk that is still stored at or after `position`."""
    while True:
        start = 0
        try:
            # The last part of an attempt may be short, so a part that could hold the position may not.
            for start in (start for start in part_offsets(path) if position < start + limits.MAX_OUTPUT_PART_BYTES):
                with open(os.open(f"{path}.{start}" if start else path, os.O_RDONLY | os.O_NOFOLLOW), "rb", 0) as file:
                    offset = max(position, start)
                    if data := os.pread(file.fileno(), READ_BYTES, offset - start):
                        return offset, data
            return None
        except FileNotFoundError:
            if not start:  # Otherwise that part was rotated away just now, so look again.
                return None


def list_runs(
    home: StateDir,
    recent: int | None,
    group: str | None = None,
    describe: Callable[[RunFolder], Json | None] | None = None,
) -> list[Json]:
    """Return the rows of `ps`, oldest first: all unfinished runs, and the newest `recent` finished ones, or all.

    Older runs are not read, so a long history costs little. Nothing is verified. docs/daemon.md lists the keys.
    """
    # Read these in the order in which a job passes through them, so that none is missed.
    live, found, ended = {*home.pending_ids(), *home.all_unsealed_ids()}, [], 0
    for run in lookup.newest_first(home):
        is_wanted = group in (None, run.group) and (recent is None or ended < recent)
        if (is_wanted or run.id in live) and (row := (describe or describe_run)(home.run(run.id))):
            live.discard(run.id)
            if is_wanted or row["state"] != "done":
                found.append(row)
                ended += row["state"] == "done"
        if not live and recent is not None and ended >= recent:
            break
    found.reverse()
    explainer = WaitExplainer(home, found)
    return [
        row | {"waits_for": text.printable(explainer.explain(row))} if row["state"] in PENDING_STATES else row
        for row in found
        if group in (None, row["group"])
    ]


def explain_wait(folder: RunFolder, home: StateDir) -> str | None:
    """Say what a run waits for, and whom. None if it does not wait."""
    return next((row["waits_for"] for row in list_runs(home, 0) if row["run"] == folder.path.name), None)


def describe_run(folder: RunFolder) -> Json | None:
    """Return a run's row of `ps`, or None if its record cannot be read. Only `list_runs` fills in `waits_for`."""
    note = pending.read(folder)
    try:
        if entries := lookup.read_opening_entries(folder):
            return _build_row(folder, entries, lookup.read_end(folder))
        return _build_row(folder, [note.entry], None, queued=True) if note else None
    except (OSError, OverflowError, *MALFORMED):
        return None  # `verify` says what is wrong with it.


def _build_row(
    folder: RunFolder, entries: list[Entry[Any]], end: Entry[RunEnd] | None, *, queued: bool = False
) -> Json:
    facts = Facts(entries[0], entries[0])
    improves = bool(facts.start.data.policy.get("contract", {}).get("improve"))
    for entry in (*entries, *([*lookup.read_closing_entries(folder, every_attempt=improves), end] if end else ())):
        facts.add(entry)
    start = facts.start.data
    state = "queued" if queued else lookup.state_of(folder, facts)
    if state == "unknown" and (end := lookup.read_end(folder)):  # It has ended since we looked.
        return _build_row(folder, lookup.read_opening_entries(folder), end)
    submitted = lookup.submitted_at(facts.start)
    began = None if state in PENDING_STATES else facts.began
    until = parse_timestamp(facts.ran_until) if end else time.time()
    waited = (parse_timestamp(began) if began else until) - parse_timestamp(submitted)
    seconds = waited if state in PENDING_STATES else until - parse_timestamp(began) if began else 0
    return {
        "run": folder.path.name,
        "name": start.name or None,
        "group": start.group or None,
        "state": state,
        "outcome": end.data.outcome if end else None,
        "acceptance": to_json(load_acceptance(folder)) if end else None,
        "agent_status": agent_exit_code(facts.agent.data) if facts.agent else None,
        "result": _describe_result(facts),
        "metrics": read_metrics(folder, facts),
        "cost": read_costs(folder, start).as_json(by_model=False),
        "argv": start.argv,
        "command": text.command_line(map(from_name, start.argv)),
        "workspace": start.workspace,
        "host": start.host,
        "on": start.queued.on if start.queued else None,
        "tty": bool(start.tty),
        "after": start.after or None,
        "after_all": start.predecessors,
        "retry_of": start.retry_of or None,
        "priority": (start.queued and start.queued.priority) or 0,
        "waits_for": None,
        "wants": requested_holds(start.policy["hold"]),
        "holds": [_describe_hold(hold.data) for hold in facts.holds],
        "declared_world": start.policy["world"],
        "world": facts.sandbox.data.world if facts.sandbox else None,
        "submitted": submitted,
        "started": began,
        "ended": end.time if end else None,
        "seconds": max(0, round(seconds, 1)),
        "waited": None if state in PENDING_STATES else max(0, round(waited, 1)),
    }


def _describe_hold(hold: HoldAcquire) -> str:
    if not (gpu := hold.gpu):
        return name_text(hold.resource)
    return f"GPU {gpu.index}" + (f":{gpu.slice}" if isinstance(gpu.slice, int) else "")


def _describe_result(facts: Facts) -> str | None:
    """Sum up in a few words how the agent ended, its tests and checks, and its metrics."""
    parts, agent = [], facts.agent and facts.agent.data
    if found := facts.improvement:
        figure = f"{name_text(found.start.data.key)} {describe_figure((found.best or found.start).data.values)}"
        return text.printable(figure if found.best else f"{figure}, not improved")
    if agent and agent.gave_up:
        parts.append("gave up")
    elif agent and agent.ended != "exit":
        parts.append(agent.ended if agent.ended in ("stopped", "timeout") else f"{agent.ended} limit")
    elif agent and (agent.code != 0 or not (facts.checks or facts.metrics)):
        parts.append(f"exit {agent.code}" if agent.signal is None else text.signal_name(agent.signal))
    elif facts.stop:
        parts.append(facts.stop.data.why)
    checks = [check.data for check in facts.checks]
    if counts := [check.tests for check in checks if check.tests]:
        ran, failed = sum(tests.ran for tests in counts), sum(tests.failed for tests in counts)
        parts.append(f"{failed:,} of {text.count(ran, 'test')} failed" if failed else text.count(ran, "test"))
    if uncounted := [check.status for check in checks if not check.tests]:
        parts.append(f"{uncounted.count('passed')} of {text.count(len(uncounted), 'check')} passed")
    for metric in (entry.data for entry in facts.metrics if entry.data.value is not None):
        parts.append(f"{name_text(metric.key)} {float(metric.value or 0):.5g}")
    return text.printable(", ".join(parts)) or None


def list_stoppable(home: StateDir, group: str | None) -> list[RunFolder]:
    """Return the unfinished runs, of one group or of all. Those that only another host can stop are named instead."""
    if group is not None:
        lookup.find_group(group, home)
    found = []
    for row in list_runs(home, 0, group):
        if row["on"] == "slurm" or row["state"] == "queued" or name_text(row["host"]) == os.uname().nodename:
            found.append(home.run(row["run"]))
        else:
            notice(
                f"run {row['run']} was not stopped: it runs on {name_text(row['host'])}",
                hint="Run this command on that host.",
            )
    return found


def stop_runs(folders: Iterable[RunFolder], home: StateDir, *, now: bool = False) -> None:
    """Stop runs and wait until they are sealed. They share one grace period. `now` skips it and the closing scan."""
    from ..runner.wait import POLL_SECONDS

    # Stop the waiting jobs first, so that none of them starts in a slot that another frees.
    in_order = sorted(folders, key=lambda folder: (not lookup.read_if_queued(folder), not folder.pending.exists()))
    stopping = [_stop_run(folder, home, now) for folder in in_order]
    while stopping := [steps for steps in stopping if next(steps, False)]:
        time.sleep(POLL_SECONDS)


def _stop_run(folder: RunFolder, home: StateDir, now: bool) -> Iterator[bool]:
    """Stop one run. This yields wherever it has to wait, so that several runs can be stopped at once."""
    from ..runner.recovery import seal_dead_runs, seal_unstarted
    from ..runner.terminal import SAME_REQUEST_SECONDS
    from .queue import try_delete_job

    if folder.path.name in home.slurm_run_ids():
        from ..runner.slurm.jobs import stop_job

        yield from stop_job(folder, home, now, lambda: has_ended(folder, home))
        return
    signalled: dict[int, float] = {}  # When each process last got SIGTERM. A requeued job has had several.
    seen = time.monotonic()
    while not has_ended(folder, home):
        if note := lookup.read_if_queued(folder):
            if seal_unstarted(note, home, "stopped", "stopped while it was queued"):
                break
        elif start := lookup.first_entry(folder):
            if pid := _find_process(start.data):
                seen = time.monotonic()
                pending.remove(folder)  # Or else a job that waits for its holds would only be requeued.
                # A second SIGTERM skips the grace period.
                if pid not in signalled or (now and seen - signalled[pid] > 1.2 * SAME_REQUEST_SECONDS):
                    signalled[pid] = time.monotonic()
                    terminate(pid)
            elif time.monotonic() - seen > FIND_PROCESS_SECONDS:
                raise SupervisorError(
                    f"run {folder.path.name} has no verdict yet, and its process cannot be seen from here",
                    hint="If it runs in a container, stop it there. Otherwise wait for it: supervisor wait "
                    f"{folder.path.name}",
                )
        elif not folder.path.exists():
            folder.pending.unlink(missing_ok=True)  # A note that cannot be read can never become a run.
        yield True
        seal_dead_runs(home, only=folder.path.name)
    try_delete_job(home, folder.path.name)


def _find_process(start: RunStart) -> int | None:
    """Return the pid of a run's supervisor, if it is alive and can be seen from here."""
    if (host := name_text(start.host)) != os.uname().nodename:
        raise UsageError(
            f"run {start.run} is on {host}, and can be stopped only from there", hint="Run this command on that host."
        )
    if start.pid and start.boot_id == boot_id() and start_ticks(start.pid) == start.pid_started_at:
        return start.pid
    return None
