"""Says what each job that has not started is waiting for, and whom."""

import contextlib
import os
from functools import cached_property

from .. import text
from ..errors import SupervisorError
from ..journal.values import Json, name_text
from ..runs.liveness import has_ended
from ..settings import load_settings
from ..state_dir import StateDir
from .client import daemon_info

PENDING_STATES = ("queued", "waiting")


class WaitExplainer:
    """Explains waits from the `ps` rows of all unfinished runs, and from what `supervisor holds` would show."""

    def __init__(self, home: StateDir, rows: list[Json]) -> None:
        self._home, self._host = home, os.uname().nodename
        self._rows = {row["run"]: row for row in rows}
        jobs = [row for row in rows if row["on"] == "daemon" and row["host"] == self._host]
        self._running = [self._label(row["run"]) for row in jobs if row["state"] == "running"]
        self._in_line = {tuple(row["wants"]): row["run"] for row in reversed(jobs) if row["state"] == "waiting"}

    def explain(self, row: Json) -> str:
        """Return the words that follow "it waits for"."""
        if earlier := [run for run in row["after_all"] if not has_ended(self._home.run(run), self._home)]:
            return f"run {text.join_first([self._label(run) for run in earlier])}"
        wants = ", ".join(row["wants"])
        if row["on"] == "slurm" and row["state"] == "queued":
            return "Slurm to start it"
        if row["host"] != self._host:
            return f"{wants or 'its turn'} on {name_text(row['host'])}"
        if row["state"] == "waiting":
            busy = self._describe_holders(row["run"])
            return f"{wants}: {busy}" if busy else "the first snapshot of its files"
        if self._daemon is None:
            return "a daemon to start it"
        if wants and (first := self._in_line.get(tuple(row["wants"]))):
            return f"{wants}, behind {self._label(first)}: {self._describe_holders(first)}".removesuffix(": ")
        return self._describe_limit() or "its turn"

    def _label(self, run: str) -> str:
        name = self._rows.get(run, {}).get("name")
        return name_text(name) if name else run

    @cached_property
    def _daemon(self) -> Json | None:
        return daemon_info(self._home)

    def _describe_limit(self) -> str:
        limit = (self._daemon or {}).get("max_runs")
        if not limit or len(self._running) < limit:
            return ""
        return f"one of {text.join_first(self._running)} to end (SUPERVISOR_MAX_RUNS is {limit})"

    @cached_property
    def _machine(self) -> Json:
        from ..holds.lockfile import choose_lock_folder
        from ..holds.status import overview

        with contextlib.suppress(SupervisorError):
            settings = load_settings()
            return overview(choose_lock_folder(settings.lock_dir), settings.gpu_ignore)
        return {"resources": [], "queue": []}

    def _describe_holders(self, run: str) -> str:
        """Say who has, or is promised, what a run asks for. This is empty if it is not in the machine's line."""
        line = [waiter for waiter in self._machine["queue"] if waiter.get("state") != "queued"]
        resources = self._machine["resources"]
        at = next((at for at, waiter in enumerate(line) if waiter["run"] == run), None)
        if at is None:
            return ""
        wanted = {*line[at]["named"], *line[at]["among"]}
        parts = [_describe_use(it) for it in resources if it["resource"] in wanted and it["state"] != "free"]
        ahead = [it for it in line[:at] if not it["suspended"] and not wanted.isdisjoint([*it["named"], *it["among"]])]
        parts = [text.join_first(parts, 4)] if parts else []
        if ahead:
            parts.append(f"ahead in line: {text.join_first([_describe_holder(waiter) for waiter in ahead])}")
        if line[at]["among"] and any(it["gpu"] and it["resource"] not in wanted for it in resources):
            usable = [_resource_name(it) for it in resources if it["gpu"] and it["resource"] in wanted]
            parts.append(f"it may use only {', '.join(usable)} (see CUDA_VISIBLE_DEVICES)")
        return "; ".join(parts) or self._describe_limit() or "it was just released"


def _resource_name(resource: Json) -> str:
    if not (gpu := resource["gpu"]):
        return str(resource["resource"])
    return f"GPU {gpu['index']}" + ("" if gpu["slice"] is None else f":{gpu['slice']}")


def _describe_holder(label: Json) -> str:
    user = f", user {label['user']}" if label["user"] not in (None, label["holder"]) else ""
    return f"{label['holder'] or 'someone'} ({label['purpose'] or 'no purpose given'}{user})"


def _describe_use(resource: Json) -> str:
    name = _resource_name(resource)
    if shares := [f"{_describe_holder(it)} with {text.size(it['gpu_memory'])}" for it in resource["shares"]]:
        return f"{name} is shared by {text.join_first(shares, 4)}"
    if resource["holder"]:
        return f"{name} is held by {_describe_holder(resource)}"
    if outsiders := [f"{it['user'] or 'someone'} ({it['name'] or 'pid'} {it['pid']})" for it in resource["outsiders"]]:
        return f"{name} is used without a hold by {text.join_first(outsiders)}"
    return f"{name} may be in use: {resource['why']}" if resource["why"] else f"{name} is held"
