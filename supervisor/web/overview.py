"""Overviews of runs: one run's outcome in a sentence, and the list of runs on the dashboard's front page."""

import os
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache

import jinja2

from .. import limits, text
from ..console import log
from ..errors import Altered, CannotDecide, SupervisorError, UsageError
from ..journal.entries import CheckResult, Entry, MetricResult, UsageSample, has_type
from ..journal.reader import JournalReader
from ..journal.values import Json, Name, from_name, name_text, parse_timestamp
from ..outcome.ending import command_noun
from ..outcome.facts import MALFORMED, Facts, gather_facts
from ..outcome.improvement import improvement_rows
from ..outcome.rules import AGENT_REASONS, OUTCOMES, Judgement, judge
from ..replay.timeline import Timeline, describe_exit
from ..runs.lookup import read_if_queued
from ..state_dir import RunFolder, StateDir
from ..summary import agent_reason_rows, describe_agent_ending

PATH_REASON_SENTENCES = {
    "protected-changed": "A protected path was changed",
    "protected-unreadable": "A protected path cannot be read",
    "protected-changed-by-check": "A check changed a protected path",
    "artifact-changed-by-check": "A check changed an artifact",
    "artifact-missing": "An artifact is missing",
    "artifact-stale": "An artifact was not written by this run's agent",
    "out-of-scope": "A change lies outside the scope",
}
PENDING_STATES = ("queued", "waiting")
STATE_SENTENCES = {
    "queued": "It is queued, and has no record yet.",
    "waiting": "It waits for its holds or for another run, or is first reading the workspace.",
    "unknown": "It is not sealed: its supervisor died, or lives on another host.",
}
MAX_WHY_CHARACTERS = 300
RECENT_SECONDS = 24 * 3600
READ_BUDGET_SECONDS = 1.0  # For each request. Journals that remain unread are read at the next.


def one_line(name: Name, limit: int = limits.MAX_PAGE_LINE_CHARACTERS) -> str:
    """Escape and shorten untrusted text to one printable line."""
    return text.shorten(text.printable(name_text(name)[: limit + 1]), limit)


def describe_briefly(facts: Facts, state: str) -> Json:
    """Return the top of a run's report: its outcome, the reason, and the main figures."""
    judgement = judge(facts) if facts.end else None
    start = facts.start.data
    return {
        "run": one_line(facts.run),
        "state": state,
        "outcome": judgement and judgement.outcome,
        "exit_code": judgement and judgement.exit_code,
        "why": one_line(_explain_outcome(facts, state, judgement), MAX_WHY_CHARACTERS),
        "command": one_line(text.command_line(map(from_name, start.argv[: limits.MAX_PAGE_LINE_CHARACTERS]))),
        "workspace": one_line(start.workspace),
        "host": one_line(start.host),
        "started": facts.began or facts.start.time,
        "seconds": round(facts.seconds, 3),
        "ended": facts.agent and one_line(facts.agent.data.ended),
        "ending": describe_agent_ending(facts),
        "tests": _total_tests(facts),
        "changed": len(facts.changes),
        "commands": facts.commands,
        "severities": Counter(one_line(finding.data.severity) for finding in facts.findings),
    }


def _total_tests(facts: Facts) -> dict[str, int] | None:
    counted = [check.data.tests for check in facts.checks if check.data.tests]
    keys = ("discovered", "ran", "skipped", "failed")
    return {key: sum(getattr(counts, key) for counts in counted) for key in keys} if counted else None


def _explain_outcome(facts: Facts, state: str, judgement: Judgement | None) -> str:
    if judgement is None:
        return STATE_SENTENCES.get(state) or ("The checks are running." if facts.agent else "The agent is at work.")
    if facts.stop:
        return _as_sentence(name_text(facts.stop.data.message))
    if judgement.outcome == "passed":
        return _explain_pass(facts)
    if judgement.outcome == "unchecked" and facts.agent:
        agent = facts.agent.data
        how = f"ended with {describe_exit(agent)}" if agent.ended == "exit" else f"reached the {agent.ended} limit"
        return f"Nothing was declared, so nothing was checked. The {command_noun(facts)} {how}."
    return _explain_first_reason(facts, judgement)


def _as_sentence(phrase: str) -> str:
    return phrase[:1].upper() + phrase[1:] + ("" if phrase.endswith((".", "?", "!")) else ".")


def _explain_pass(facts: Facts) -> str:
    contract = facts.declared
    declared = {"check": len(contract.checks), "metric": len(contract.metrics), "artifact": len(contract.artifacts)}
    kinds = ", ".join(text.count(number, noun) for noun, number in declared.items() if number)
    counts = _total_tests(facts)
    ran = f", with {counts['ran']:,} of {text.count(counts['discovered'], 'test')} run" if counts else ""
    return f"All that was declared held: {kinds}{ran}."


def _explain_first_reason(facts: Facts, judgement: Judgement) -> str:
    code, seq, _ = judgement.reasons[0]
    if label := {"gave-up": "gave up", "not-improved": "improve", "not-rolled-back": "rollback"}.get(code):
        says = next((says for name, says in improvement_rows(facts) if name == label), code)
        return f"The agent gave up: {says}" if code == "gave-up" else _as_sentence(says)
    if code in PATH_REASON_SENTENCES:
        paths = [text.printable(reason.about or b".") for reason in judgement.reasons if reason.code == code]
        return f"{PATH_REASON_SENTENCES[code]}: {text.join_first(paths)}"
    if code in AGENT_REASONS:
        return " ".join(_as_sentence(phrase) for _, phrase in agent_reason_rows(facts, judgement))
    for finding in facts.findings:
        if finding.seq == seq:
            return f"A finding fails it: {name_text(finding.data.message)}"
    results: list[Entry[CheckResult | MetricResult]] = [*facts.checks, *facts.metrics]
    for result in results:
        if result.seq == seq:
            return _explain_result(result.data)
    return "It did not reach its end." if code == "died" else f"{code}, at step {seq}."


def _explain_result(result: CheckResult | MetricResult) -> str:
    if isinstance(result, CheckResult) and result.status == "failed" and result.problems and result.tests:
        first, counts = result.problems[0], result.tests
        if first.code == "tests-failed" and first.culprits:
            culprits = text.join_first([name_text(name) for name in first.culprits[:2]])
            more = f" and {counts.failed - 2:,} more" if counts.failed > 2 else ""
            return f"{counts.failed:,} of {text.count(counts.discovered, 'test')} failed: {culprits}{more}"
    what = f"metric {name_text(result.key)}" if isinstance(result, MetricResult) else f"check {name_text(result.name)}"
    how = {"void": "is void", "review": "needs a review"}.get(result.status, "failed")
    return f"The {what} {how}" + (f": {name_text(result.reason)}" if result.reason else ".")


@contextmanager
def as_usage_error(folder: RunFolder) -> Iterator[None]:
    """Turn any error from reading a run, whose record may be damaged or forged, into a one-line UsageError."""
    name = (folder.source or folder.path).name
    try:
        yield
    except OSError as error:
        raise UsageError(f"cannot read run {name}: {error.strerror}") from None
    except Altered as error:
        raise UsageError(f"cannot read run {name}: {error}") from None
    except (*MALFORMED, ArithmeticError, jinja2.UndefinedError) as error:
        log("error", "journal.malformed", exc_info=error)
        raise UsageError(f"run {name} lacks what a run records. Check it with: supervisor verify") from None


class RunReader:
    """Reads a run's journal incrementally: each `read` continues where the last one ended."""

    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self.samples: list[Entry[UsageSample]] = []
        self.timeline = Timeline()
        self.journal = JournalReader(folder.journal)
        self._facts: Facts | None = None

    def read(self, *, in_full: bool) -> Facts:
        """Read the new entries and return the facts so far. With `in_full`, also collect the timeline and usage."""
        if pending := read_if_queued(self.folder):
            return pending.facts
        for entry in self.journal:
            if self._facts:
                self._facts.add(entry)
            else:
                self._facts = gather_facts([entry])
            if in_full:
                self.timeline.add(entry)
                if has_type(entry, UsageSample):
                    self.samples.append(entry)
        if self._facts is None:
            raise CannotDecide("the journal has no whole entry yet")
        return self._facts


def is_recent(row: Json) -> bool:
    return row["ended"] is not None and time.time() - parse_timestamp(row["ended"]) < RECENT_SECONDS


class RunList:
    """Builds the front page's data, and caches what it has read of each journal."""

    def __init__(self, home: StateDir) -> None:
        self._home = home
        self._cache: dict[str, Json] = {}  # The details of finished runs.
        # Readers of live runs are kept, so that each request reads only the new entries.
        self._live_reader = lru_cache(maxsize=64)(lambda run: RunReader(home.run(run)))

    def describe(self, rows: list[Json], limit: int) -> Json:
        """Group the rows of `ps` by whether they need attention, and add a headline."""
        deadline = time.monotonic() + READ_BUDGET_SECONDS
        queued = [row for row in rows if row["state"] in PENDING_STATES]
        started = [row for row in rows if row["state"] not in PENDING_STATES]
        started.sort(key=lambda row: row["ended"] or "~", reverse=True)
        self._cache = {row["run"]: self._cache[row["run"]] for row in started if row["run"] in self._cache}
        groups: dict[str, list[Json]] = {"attention": [], "running": [], "fine": [], "earlier": []}
        for row in started:
            run = _list_item(row) | self._details(row, may_read=time.monotonic() < deadline)
            groups[_choose_group(row, run)].append(run)
        groups["attention"].sort(key=lambda run: run["outcome"] not in ("failed", "void", "unreadable"))

        counts = Counter("accepted" if row["acceptance"] else row["outcome"] for row in started if is_recent(row))
        outcomes = {outcome: counts[outcome] for outcome in ("accepted", *OUTCOMES) if counts[outcome]}
        status, headline = _headline(groups, outcomes, len(queued))
        return {
            **groups,
            "queued": [_list_item(row) for row in queued[: limits.MAX_DASHBOARD_RUNS]],
            "unlisted": max(len(queued) - limits.MAX_DASHBOARD_RUNS, 0),
            "outcomes": outcomes,
            "status": status,
            "headline": headline,
            "sentence": _describe_counts(outcomes, len(groups["running"]), len(queued)),
            "known_runs": {row["run"] for row in rows},
            "limit": limit,
            "truncated": sum(row["state"] == "done" for row in rows) >= limit,
            "host": text.printable(os.uname().nodename),
        }

    def _details(self, row: Json, *, may_read: bool) -> Json:
        """Return the fields that `ps` lacks. They need the whole journal, so without `may_read` use only the cache."""
        run = row["run"]
        if run in self._cache or not may_read:
            return self._cache.get(run, {})
        try:
            with as_usage_error(self._home.run(run)):
                reader = RunReader(self._home.run(run)) if row["state"] == "done" else self._live_reader(run)
                overview = describe_briefly(reader.read(in_full=False), row["state"])
            details = {key: overview[key] for key in ("why", "ending", "tests", "severities", "exit_code")}
            if row["state"] == "running" and overview["outcome"] is None:
                commands, files = text.count(overview["commands"], "command"), text.count(overview["changed"], "file")
                details["why"] += f" So far: {commands}, {files} changed."
        except SupervisorError as error:
            details = {"outcome": "unreadable", "why": text.printable(str(error))}
        if row["state"] == "done":
            self._cache[run] = details
        return details


def _list_item(row: Json) -> Json:
    return {
        **{key: row[key] for key in ("run", "state", "outcome", "seconds")},
        "name": one_line(row["name"] or ""),
        "command": one_line(row["command"], 300),
        "workspace": one_line(row["workspace"]),
        "started": row["started"] or row["submitted"],
        "held": one_line(text.join_first(row["holds"])),
        "why": _explain_wait(row) if row["state"] in PENDING_STATES else STATE_SENTENCES.get(row["state"], ""),
        "accepted": row["acceptance"] and one_line(row["acceptance"]["user"]),
        "ending": None,
        "tests": None,
        "severities": Counter(),
    }


def _explain_wait(row: Json) -> str:
    return one_line(f"It waits for {row['waits_for'] or 'its turn'}.", MAX_WHY_CHARACTERS)


def _choose_group(row: Json, run: Json) -> str:
    if row["state"] != "done":
        return "running"
    if not is_recent(row):
        return "earlier"
    exited_well = run["outcome"] in ("passed", "unchecked") and not run.get("exit_code")
    accepted = run["outcome"] == "review" and run["accepted"]
    return "fine" if (exited_well or accepted) and not run["severities"]["high"] else "attention"


def _headline(groups: dict[str, list[Json]], outcomes: dict[str, int], queued: int) -> tuple[str, str]:
    """Return the status that colours the front page, and its title."""
    ended, attention = sum(outcomes.values()), len(groups["attention"])
    if attention:
        return "unknown", f"{attention:,} of {text.count(ended, 'run')} need{'s' * (attention == 1)} a look"
    if accepted := outcomes.get("accepted"):
        return "passed", f"{accepted + outcomes.get('passed', 0):,} of {text.count(ended, 'run')} passed or accepted"
    if passed := outcomes.get("passed"):
        return "passed", f"{passed:,} of {text.count(ended, 'run')} passed"
    if ended:
        return "unchecked", f"{text.count(ended, 'run')} ended unchecked"
    if groups["running"]:
        return "running", f"{len(groups['running']):,} running"
    return "queued", f"{queued:,} queued" if queued else "Nothing ran in the last 24 hours"


def _describe_counts(outcomes: dict[str, int], running: int, queued: int) -> str:
    words = {"review": "to review", "not-started": "not started"}
    ended = ", ".join(f"{number:,} {words.get(outcome, outcome)}" for outcome, number in outcomes.items())
    now = " and ".join(f"{number:,} {word}" for number, word in ((running, "running"), (queued, "queued")) if number)
    sentences = [f"In the last 24 hours: {ended}."] * bool(ended) + [f"Now {now}."] * bool(now)
    return " ".join(sentences) or "Queue a job with: supervisor run --detach -- COMMAND"
