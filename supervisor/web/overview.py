"""Read and verify one run for the pages, and put its outcome in a sentence."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

import jinja2

from .. import limits, text
from ..console import log
from ..errors import Altered, CannotDecide, SupervisorError, UsageError
from ..journal.entries import (
    AgentExit,
    AnyEntry,
    CheckResult,
    Entry,
    ImproveEnd,
    MalformedEntry,
    MetricResult,
    MetricSample,
    UsageSample,
    has_type,
)
from ..journal.reader import JournalReader
from ..journal.values import Json, Name, from_name, name_text
from ..outcome.ending import command_noun
from ..outcome.facts import MALFORMED, Facts, gather_facts
from ..outcome.improvement import improvement_rows, reason_for_giving_up
from ..outcome.rules import AGENT_REASONS, Judgement, judge
from ..replay.timeline import Timeline
from ..runs.lookup import read_if_queued, state_of
from ..state_dir import RunFolder, StateDir
from ..summary import agent_reason_rows, describe_agent_ending
from ..verdict.verify import trusted_key, verify_run

PATH_REASON_SENTENCES = {
    "protected-changed": "A protected path was changed",
    "protected-unreadable": "A protected path cannot be read",
    "protected-changed-by-check": "A check changed a protected path",
    "artifact-changed-by-check": "A check changed an artifact",
    "artifact-missing": "An artifact is missing",
    "artifact-stale": "An artifact is there, but this run did not write it",
    "artifact-shared": "Someone else also wrote to an artifact",
    "out-of-scope": "A file outside the allowed scope was changed",
}
ENDING_CONSEQUENCES = {  # Each follows the sentence that says how the agent ended.
    "agent-failed": "Its metrics and artifacts count only if it exits with status 0.",
    "agent-failed-no-changes": "It changed nothing.",
    "agent-unfinished": "The checks pass, but its work may be incomplete.",
}
PENDING_STATES = ("queued", "waiting")
STATE_SENTENCES = {
    "queued": "It is in the queue, and has not started.",
    "waiting": "It has not started. To see what it waits for, run: supervisor ps",
    "unknown": "It has no verdict: supervisor was killed during the run, or the run is on another host.",
}
MAX_WHY_CHARACTERS = 600
MAX_QUOTED_CHARACTERS = 250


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
        "name": one_line(start.name) if start.name else None,
        "group": one_line(start.group) if start.group else None,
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
    """Say why a run ended as it did. A crash or a limit comes first, since later failures may follow from it."""
    if facts.stop:
        return _as_sentence(name_text(facts.stop.data.message))
    ending = describe_agent_ending(facts)
    if facts.agent and facts.agent.data.gave_up:
        ending = _describe_giving_up(facts)
    if judgement is None:
        at_work = "The checks are running." if facts.agent else f"The {command_noun(facts)} is running."
        reason = STATE_SENTENCES.get(state, at_work)
    elif judgement.outcome == "passed":
        reason = _improvement_sentence(facts, "improve") or _explain_pass(facts)
    elif judgement.outcome == "unchecked":
        ending = ending or f"the {command_noun(facts)} exited with status 0"
        reason = "The run has no check, metric or artifact, so its result was not checked."
    else:
        reason = _explain_first_reason(facts, judgement)
    if reason_for_giving_up(facts) and not (facts.agent and facts.agent.data.gave_up):  # After the judged attempt.
        reason += f" {_describe_giving_up(facts)}"
    return f"{_as_sentence(ending)} {reason}".strip() if ending else reason


def _describe_giving_up(facts: Facts) -> str:
    return f"The agent gave up: “{text.shorten(reason_for_giving_up(facts) or '', MAX_QUOTED_CHARACTERS)}”"


def _improvement_sentence(facts: Facts, label: str) -> str:
    """Return the summary's first row with this label as a sentence, or nothing."""
    says = next((says for name, says in improvement_rows(facts) if name == label), "")
    # The other rows begin with the name of a figure or a file, whose case matters.
    return _as_sentence(says) if says.startswith("nothing improved") else says and f"{says}."


def _as_sentence(phrase: str) -> str:
    return phrase[:1].upper() + phrase[1:] + ("" if phrase.endswith((".", "?", "!", "”")) else ".")


def _explain_pass(facts: Facts) -> str:
    contract = facts.declared
    declared = {"check": len(contract.checks), "metric": len(contract.metrics), "artifact": len(contract.artifacts)}
    kinds = ", ".join(text.count(number, noun) for noun, number in declared.items() if number)
    counts = _total_tests(facts)
    ran = f" {counts['ran']:,} of {text.count(counts['discovered'], 'test')} ran." if counts else ""
    return f"Everything that was required passed{f': {kinds}' if kinds else ''}.{ran}"


def _explain_first_reason(facts: Facts, judgement: Judgement) -> str:
    code, seq, _ = judgement.reasons[0]
    if code == "gave-up":
        return ""  # The sentence on how the agent ended has said it.
    if label := {"not-improved": "improve", "not-rolled-back": "rollback"}.get(code):
        return _improvement_sentence(facts, label)
    if code in PATH_REASON_SENTENCES:
        paths = [text.printable(reason.about or b".") for reason in judgement.reasons if reason.code == code]
        return f"{PATH_REASON_SENTENCES[code]}: {text.join_first(paths)}"
    if code in AGENT_REASONS:
        if said := ENDING_CONSEQUENCES.get(code):
            return said
        return " ".join(_as_sentence(phrase) for _, phrase in agent_reason_rows(facts, judgement))
    for finding in facts.findings:
        if finding.seq == seq:
            return f"The audit found a problem: {name_text(finding.data.message)}"
    results: list[Entry[CheckResult | MetricResult]] = [*facts.checks, *facts.metrics]
    for result in results:
        if result.seq == seq:
            return _explain_result(facts, result.data)
    return "It did not reach its end." if code == "died" else f"See step {seq} of the timeline ({code})."


def _explain_result(facts: Facts, result: CheckResult | MetricResult) -> str:
    if isinstance(result, CheckResult) and result.status == "failed" and result.problems and result.tests:
        first, counts = result.problems[0], result.tests
        if first.code == "tests-failed" and first.culprits:
            culprits = text.join_first([name_text(name) for name in first.culprits[:2]])
            more = f" and {counts.failed - 2:,} more" if counts.failed > 2 else ""
            return f"{counts.failed:,} of {text.count(counts.discovered, 'test')} failed: {culprits}{more}"
    if isinstance(result, MetricResult):
        what = f"metric {name_text(result.key)}"
    else:
        command = next((check.run for check in facts.declared.checks if check.name == result.name), result.name)
        what = f"check “{text.shorten(name_text(command), 60)}”"
    how = {"void": "gave no result that can be trusted", "review": "needs a review"}.get(result.status, "failed")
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
        raise UsageError(
            f"run {name} is damaged: required fields are missing or invalid",
            hint=f"Check it with: supervisor verify {name}",
        ) from None


class RunReader:
    """Reads a run's journal incrementally: each `read` continues where the last one ended."""

    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self.samples: list[Entry[UsageSample]] = []
        self.metric_samples: list[tuple[int, MetricSample]] = []  # Each after the number of its attempt.
        self.timeline = Timeline()
        # At the end of `--improve`, the facts forget the last attempt and describe the best one.
        self.last_attempt: tuple[Entry[AgentExit] | None, list[Entry[CheckResult]]] | None = None
        self._journal = JournalReader(folder.journal)
        self._facts: Facts | None = None
        self._damage: str | None = None
        self._sealed = False

    def read(self, *, in_full: bool) -> Facts:
        """Return the facts so far, or up to the first altered entry. `in_full` also collects the timeline and usage."""
        if pending := read_if_queued(self.folder):
            return pending.facts
        self._sealed = self.folder.verdict.exists()  # Before reading: a later verdict would cover entries that we lack.
        try:
            for entry in () if self._damage else self._journal:
                self._add(entry, in_full)
        except (Altered, MalformedEntry) as error:
            if self._facts is None:
                raise
            self._damage = str(error) if isinstance(error, Altered) else f"the journal was altered: {error}"
        if self._facts is None:
            raise CannotDecide("the journal has no complete entry yet")
        return self._facts

    def _add(self, entry: AnyEntry, in_full: bool) -> None:
        if self._facts:
            if isinstance(entry.data, ImproveEnd):
                self.last_attempt = self._facts.agent, [*self._facts.checks]
            self._facts.add(entry)
        else:
            self._facts = gather_facts([entry])
        if isinstance(entry.data, MetricSample):
            self.metric_samples.append((self._facts.attempt, entry.data))
        if in_full:
            self.timeline.add(entry)
            if has_type(entry, UsageSample):
                self.samples.append(entry)

    def state(self, facts: Facts) -> str:
        return state_of(self.folder, facts) if facts.start.hash else "queued"

    def verify(self, facts: Facts, home: StateDir) -> Json:
        """Verify what has been read. Return the `status` of its signature, and a sentence that `says` why."""
        if self._damage:
            return {"status": "altered", "says": _as_sentence(one_line(self._damage))}
        if not self._sealed:
            return {"status": "unsealed", "says": "It has no signed verdict" + ("." if facts.end else " yet.")}
        try:
            verified = verify_run(self.folder, trusted_key(None, home), read=(self._journal, facts))
        except SupervisorError as error:
            status = "altered" if isinstance(error, Altered) else "undecided"
            return {"status": status, "says": _as_sentence(one_line(str(error)))}
        says = f"Key {verified.keyid[:16]} signed all {verified.checked:,} steps, and none has changed since."
        return {"status": "authentic", "says": says}


def describe_unreadable(folder: RunFolder, home: StateDir, error: SupervisorError) -> Json:
    """Say of a record from which no report can be made whether it was altered, in the form of `RunReader.verify`."""
    try:
        verify_run(folder, trusted_key(None, home))
    except Altered as altered:
        return {"status": "altered", "says": _as_sentence(one_line(str(altered)))}
    except SupervisorError:
        pass
    return {"status": "unreadable", "says": _as_sentence(one_line(str(error)))}
