"""The dashboard's front page: every run of `ps --all`, verified, counted, filtered and paged."""

import math
import os
import time
from collections import Counter
from functools import lru_cache
from typing import NamedTuple
from urllib.parse import urlencode

from .. import limits, text
from ..cost import wording as cost_wording
from ..cost.totals import Costs
from ..errors import SupervisorError
from ..journal.values import Json, name_text, parse_timestamp
from ..outcome.rules import OUTCOMES
from ..runs.copy_state import has_copy
from ..runs.costs import read_costs
from ..runs.listing_cache import SealedRunCache
from ..runs.lookup import first_entry
from ..state_dir import RunFolder, StateDir
from .overview import (
    PENDING_STATES,
    STATE_SENTENCES,
    RunReader,
    as_usage_error,
    describe_briefly,
    describe_unreadable,
    one_line,
)
from .report import find_error_line

RECENT_SECONDS = 24 * 3600
READ_BUDGET_SECONDS = 10  # For each request. The records that remain are verified at the next.
SECTION_ROWS = 25
MAX_GROUPS = 12
DAMAGED = ("altered", "unreadable")
UNFINISHED = ("running", "unknown", *PENDING_STATES)
STATUSES = ("passed", "accepted", *OUTCOMES[1:], *DAMAGED, *UNFINISHED)
STATUS_WORDS = {"review": "to review", "not-started": "not started", "unknown": "no verdict"}
SECTIONS = {
    "look": "To look at",
    "apply": "To apply",
    "active": "Running",
    "queue": "Queue",
    "fine": "Ended well",
    "earlier": "Earlier",
}
GRAVITY = (*DAMAGED, "void", "failed", "review")


class Query(NamedTuple):
    """What the reader has asked for, as in the page's address."""

    q: str = ""
    show: str = ""  # A status, a section, or `all`.
    group: str = ""
    folder: str = ""
    page: int = 1
    limit: int = 50

    def link(self, **changes: str | int) -> str:
        """Return the address of the first page, or of the given one, with some values changed."""
        values = self._asdict() | {"page": 1} | changes
        return "./?" + urlencode({key: value for key, value in values.items() if value != self._field_defaults[key]})

    def accepts(self, run: Json) -> bool:
        """Whether a run matches everything but `show`."""
        if self.group not in ("", run["group"]) or self.folder not in ("", run["workspace"]):
            return False
        keys = ("run", "name", "group", "status", "whole_command", "workspace", "why", "held", "result", "error")
        searched = " ".join(run[key] or "" for key in keys).lower() if self.q else ""
        return all(word in searched for word in self.q.lower().split())


def is_recent(row: Json) -> bool:
    return row["ended"] is not None and time.time() - parse_timestamp(row["ended"]) < RECENT_SECONDS


class RunList:
    """Builds the front page's data, and caches what it has read of each record."""

    def __init__(self, home: StateDir) -> None:
        self._home = home
        self._deadline = 0.0
        self._details = SealedRunCache(self._read_details)
        self._costs = SealedRunCache(_read_costs)
        # Readers of live runs are kept, so that each request reads only the new entries.
        self._live_reader = lru_cache(maxsize=64)(RunReader)

    def describe(self, rows: list[Json], query: Query) -> Json:
        """Return the headline and the counts of all runs, and the runs that the query asks for."""
        runs = self.describe_runs(rows)
        damaged = self._find_unlisted(rows)
        matching = [run for run in (*damaged, *runs) if query.accepts(run)]
        status, headline = _headline(runs, damaged)
        is_filtered = any((query.q, query.show, query.group, query.folder, query.page > 1))
        return {
            "status": status,
            "headline": headline,
            "sentences": _describe_counts(runs, damaged),
            "cost": self._describe_cost(rows),
            "statuses": count_statuses(runs),
            "choices": {
                "all": len(matching),
                **{name: len(_in_section(matching, name)) for name in ("look", "apply")},
                **count_statuses(matching),
            },
            "sections": {} if is_filtered else _split_into_sections(matching),
            "found": _choose_page(matching, query) if is_filtered else None,
            "groups": [] if is_filtered else _summarise_groups(runs)[:MAX_GROUPS],
            "group_names": sorted({run["group"] for run in runs} - {""}),
            "folders": sorted({run["workspace"] for run in runs}),
            "known_runs": {row["run"] for row in rows},
            "host": text.printable(os.uname().nodename),
        }

    def describe_runs(self, rows: list[Json]) -> list[Json]:
        """Add to the rows of `ps` what needs the whole record. Unfinished runs come first, then the latest to end."""
        self._deadline = time.monotonic() + READ_BUDGET_SECONDS
        sealing = set(self._home.all_unsealed_ids())
        runs, copies = [], set()
        oldest_first = sorted(rows, key=lambda row: row["ended"] or "~")
        for row in reversed(oldest_first):
            run = _list_item(row)
            if row["state"] not in PENDING_STATES:
                run |= self._details(self._home.run(row["run"])) or {}
            if run["signature"] == "unsealed" and row["run"] in sealing:
                run["signature"] = None  # Its verdict is about to be written.
            # A retry works in the same copy, and `apply` goes by the last verdict.
            if start := run.pop("start_in_copy", None):
                run["has_copy"] = name_text(start.copy) not in copies and has_copy(start)
                copies.add(name_text(start.copy))
            runs.append(run | {"section": _choose_section(run)})
        return runs

    def _describe_cost(self, rows: list[Json]) -> Json | None:
        """Total the runs that `supervisor cost` does: those that ended in the last 24 hours, or have not ended."""
        counted = [row["run"] for row in rows if row["cost"] and (is_recent(row) or not row["ended"])]
        total = Costs()
        for costs in map(self._costs, map(self._home.run, counted)):
            total.add(costs.rows)
            total.unseen += costs.unseen
        if not total:
            return None
        parts = cost_wording.describe_parts(total) if total.known else None
        return {"says": cost_wording.headline(total) or "cost unknown", "runs": len(counted), "parts": parts}

    def _find_unlisted(self, rows: list[Json]) -> list[Json]:
        """Return the records that are too damaged for `ps` to list."""
        unlisted = {*self._home.run_ids()} - {*self._home.all_unsealed_ids(), *(row["run"] for row in rows)}
        found = []
        for folder in map(self._home.run, sorted(unlisted, reverse=True)):
            details = self._details(folder) if folder.journal.exists() or folder.verdict.exists() else None
            if details and details.get("status") in DAMAGED:
                found.append(_list_item({"run": folder.path.name, "state": "done"}) | details | {"section": "look"})
        return found

    def _read_details(self, folder: RunFolder) -> Json | None:
        """Read and verify a record. None if this request has no time left for that."""
        if time.monotonic() > self._deadline:
            return None
        try:
            with as_usage_error(folder):
                reader = RunReader(folder) if folder.verdict.exists() else self._live_reader(folder)
                facts = reader.read(in_full=False)
                signature, overview = reader.verify(facts, self._home), describe_briefly(facts, reader.state(facts))
                error_line = find_error_line(facts, folder, self._home)
        except SupervisorError as error:
            signature = describe_unreadable(folder, self._home, error)
        if signature["status"] in DAMAGED:
            return {"status": signature["status"], "signature": signature["status"], "why": signature["says"]}
        details = {key: overview[key] for key in ("why", "tests", "severities", "exit_code")}
        if overview["state"] == "running":
            commands, files = text.count(overview["commands"], "command"), text.count(overview["changed"], "file")
            details["why"] += f" So far: {commands}, {files} changed."
        start = facts.start.data
        details |= {"signature": signature["status"], "error": error_line}
        return details | {"start_in_copy": start if start.copy else None}


def _read_costs(folder: RunFolder) -> Costs:
    start = first_entry(folder)
    return read_costs(folder, start.data) if start else Costs()


def _list_item(row: Json) -> Json:
    accepted = row.get("acceptance")
    is_pending, cost = row["state"] in PENDING_STATES, row.get("cost")
    values = {name: metric["value"] for name, metric in row.get("metrics", {}).items()}
    return {
        **{key: row.get(key) for key in ("state", "seconds", "ended")},
        **{key: one_line(row.get(key) or "") for key in ("run", "name", "group", "workspace", "result")},
        "status": "accepted" if accepted else one_line(row.get("outcome") or row["state"]),
        "signature": None,  # Until its record has been read.
        "accepted": accepted and one_line(accepted["user"]),
        "command": one_line(row.get("command", ""), 300),
        "whole_command": row.get("command", ""),
        "started": row.get("started") or row.get("submitted"),
        "held": one_line(text.join_first(row.get("holds", []))),
        "metrics": [one_line(f"{name} {value:.6g}") for name, value in values.items() if value is not None],
        "why": one_line(f"It waits for {row['waits_for'] or 'its turn'}.")
        if is_pending
        else STATE_SENTENCES.get(row["state"], ""),
        "cost": cost and cost_wording.amount(cost["known_usd"], is_complete=cost["usd"] is not None),
        "has_copy": False,
        "error": None,
        "tests": None,
        "severities": Counter(),
        "exit_code": row.get("agent_status") if row.get("outcome") == "unchecked" else None,
    }


def _went_well(run: Json) -> bool:
    exited_well = run["status"] in ("passed", "unchecked") and not run["exit_code"]
    is_trusted = run["signature"] in ("authentic", None) and not run["severities"]["high"]
    return (exited_well or run["status"] == "accepted") and is_trusted


def _choose_section(run: Json) -> str:
    """A damaged record, an open review and work that can be applied are listed on top however old they are."""
    if run["status"] in (*DAMAGED, "review", "unknown"):
        return "look"
    if run["state"] != "done":
        return "queue" if run["state"] in PENDING_STATES else "active"
    if run["has_copy"] and _went_well(run):
        return "apply"
    if not is_recent(run):
        return "earlier"
    return "fine" if _went_well(run) else "look"


def count_statuses(runs: list[Json]) -> dict[str, int]:
    counts = Counter(run["status"] for run in runs)
    return {status: counts[status] for status in (*STATUSES, *counts) if counts[status]}


def describe_statuses(runs: list[Json]) -> str:
    """Count runs in words, as in "3 passed, 1 to review"."""
    return ", ".join(f"{number:,} {STATUS_WORDS.get(word, word)}" for word, number in count_statuses(runs).items())


def _in_section(runs: list[Json], section: str) -> list[Json]:
    found = [run for run in runs if run["section"] == section]
    if section == "look":
        found.sort(key=lambda run: GRAVITY.index(run["status"]) if run["status"] in GRAVITY else len(GRAVITY))
    return found[::-1] if section == "queue" else found


def _split_into_sections(runs: list[Json]) -> Json:
    sections = {name: _in_section(runs, name) for name in SECTIONS}
    return {
        name: {"title": SECTIONS[name], "count": len(found), "runs": found[:SECTION_ROWS]}
        for name, found in sections.items()
        if found
    }


def _choose_page(runs: list[Json], query: Query) -> Json:
    if query.show in SECTIONS:
        runs = _in_section(runs, query.show)
    elif query.show not in ("", "all"):
        runs = [run for run in runs if run["status"] == query.show]
    size = min(max(query.limit, 1), limits.MAX_DASHBOARD_RUNS)
    pages = max(math.ceil(len(runs) / size), 1)
    page = min(max(query.page, 1), pages)
    first = (page - 1) * size
    return {"count": len(runs), "page": page, "pages": pages, "first": first + 1, "runs": runs[first : first + size]}


def _summarise_groups(runs: list[Json]) -> list[Json]:
    groups: dict[str, list[Json]] = {}
    for run in runs:
        groups.setdefault(run["group"], []).append(run)
    return [
        {"name": name, "count": len(members), "statuses": count_statuses(members), "says": describe_statuses(members)}
        for name, members in groups.items()
        if name
    ]


def _headline(runs: list[Json], unlisted: list[Json]) -> tuple[str, str]:
    """Return the status that colours the front page, and its title. It names its period unless that holds every run."""
    ended = [run for run in runs if run["state"] == "done" or run["section"] == "look"]
    if altered := sum(run["status"] == "altered" for run in (*runs, *unlisted)):
        return "altered", f"{text.count(altered, 'record')} {'was' if altered == 1 else 'were'} altered"
    if not ended and not unlisted:
        running = sum(run["section"] == "active" for run in runs)
        return (
            ("running", f"{running:,} running")
            if running
            else ("queued", f"{len(runs):,} queued" if runs else "No runs yet")
        )
    recent = [run for run in ended if run["section"] == "look" or is_recent(run)]
    counted = [*unlisted, *(recent if any(map(is_recent, ended)) else ended)]
    noun = "run" if len(counted) == len(ended) + len(unlisted) else "recent run"
    total = text.count(len(counted), noun)
    if attention := sum(not _went_well(run) for run in counted):
        return "unknown", f"{attention:,} of {total} need{'s' * (attention == 1)} a look"
    if unread := sum(run["signature"] is None for run in ended):
        return "waiting", f"Verifying {text.count(unread, 'record')}"
    statuses = Counter(run["status"] for run in counted)
    if good := statuses["passed"] + statuses["accepted"]:
        return "passed", f"{good:,} of {total} passed{' or accepted' * bool(statuses['accepted'])}"
    return "unchecked", f"{total} ended unchecked"


def _describe_counts(runs: list[Json], unlisted: list[Json]) -> list[str]:
    sentences = [f"{text.count(len(runs), 'run')} in all: {describe_statuses(runs)}."] if runs else []
    if any(run["ended"] and not is_recent(run) for run in runs):
        recent = describe_statuses([run for run in runs if is_recent(run)])
        sentences.append(f"In the last 24 hours: {recent}." if recent else "None ended in the last 24 hours.")
    if unlisted:
        sentences.append(f"Too damaged to be counted: {text.count(len(unlisted), 'more record')}.")
    if unread := sum(run["state"] == "done" and run["signature"] is None for run in runs):
        sentences.append(f"Not verified yet: {text.count(unread, 'record')}.")
    return sentences or ["Start one with: supervisor run -- COMMAND"]
