"""Run the audit checks that need only a transcript: the five of trace-audit (TA001 to TA005), and the user's own."""

import re
from collections.abc import Iterator
from itertools import islice

from .. import text
from .actions import CallAnalyzer
from .claims import extract
from .classify import is_code
from .findings import Finding, excerpt, sort_findings
from .pass_claims import PassClaimChecker
from .tampering import CallEdits, changed_test_files
from .transcripts.model import OK, REFUSED, AgentMessage, Event, ToolCall, Transcript, UserPrompt

MAX_FINDINGS_PER_CHECK = 3
CREEP_FILES, CREEP_FACTOR, CREEP_PROMPTS = 8, 3, 3
_TELLING_WORD = re.compile(r"[^\W\d]{5,60}")

Hit = tuple[str, int]  # A message and its turn.


def audit(log: Transcript) -> list[Finding]:
    """Run every enabled check on a transcript, and return the findings in order."""
    analyzer, checks, events = CallAnalyzer(log), log.rules.checks, main_agent_events(log.events)
    edits = [(call, edit) for call in log.calls.values() if call.edits or call.command for edit in analyzer.edits(call)]
    code_edits = _code_edits(edits)
    hits_by_check = {
        "TA002": _check_last_edit_verified(analyzer, events, code_edits),
        "TA004": islice(_check_silent_errors(log, analyzer, events), MAX_FINDINGS_PER_CHECK),
        "TA005": _check_scope_creep(events, code_edits),
    }
    findings = [
        Finding(id, checks[id].severity, message, turn, name=checks[id].name)
        for id, hits in hits_by_check.items()
        if checks[id].severity != "off"
        for message, turn in hits
    ]
    findings += _check_pass_claims(log, analyzer, events)
    findings += _check_test_tampering(log, analyzer, events, edits)
    return sort_findings([*findings, *run_user_checks(log, analyzer, events)])


def reading_warnings(log: Transcript) -> Iterator[str]:
    """Yield warnings about parts of the log that could not be read or understood."""
    if log.lines_skipped:
        yield f"{text.count(log.lines_skipped, 'line')} of {log.lines_read + log.lines_skipped:,} could not be read"
    if not log.events:
        yield "the log has no messages, so there was nothing to check"
    if extract.seems_other_language(log):
        yield "the log seems to be in a language other than English or Vietnamese, so claims may be missed"


def main_agent_events(events: list[Event]) -> list[Event]:
    """Return the events without sub-agents' messages, unless the whole log is a sub-agent's."""
    kept = [event for event in events if not (type(event) is AgentMessage and event.subagent)]
    return kept if any(type(event) is not ToolCall or not event.subagent for event in kept) else events


def _finding(log: Transcript, id: str, severity: str, message: str, turn: int) -> Finding:
    """Build a finding of a check with two levels. HIGH becomes the check's severity, and MED is at most that."""
    check = log.rules.checks[id]
    level = check.severity if severity == "high" or check.severity == "low" else severity
    return Finding(id, level, message, turn, name=check.name)


def _check_pass_claims(log: Transcript, analyzer: CallAnalyzer, events: list[Event]) -> Iterator[Finding]:
    """TA001: report a claim that the tests or the build pass, if the log does not support it."""
    if log.rules.checks["TA001"].severity != "off" and (found := PassClaimChecker(log, analyzer, events).worst()):
        doubt, claim, turn = found
        message = f'the agent said "{excerpt(claim.sentence)}", but {doubt.why}'
        yield _finding(log, "TA001", doubt.severity, message, turn)


def _code_edits(edits: CallEdits) -> CallEdits:
    """Return the edits of source files, without scratch files.

    A scratch file is one that the agent created and removed again, or put in /tmp while working elsewhere.
    """
    first = {edit.path: edit.kind for _, edit in reversed(edits)}
    last = {edit.path: edit.kind for _, edit in edits}
    kept_paths = {
        path for path in first if is_code(path) and (last[path] != "remove" or first[path] in ("change", "remove"))
    }
    return [
        (call, edit)
        for call, edit in edits
        if edit.path in kept_paths and (edit.path.rpartition("/")[0] != "/tmp" or "/tmp" in call.folders)
    ]


def _check_last_edit_verified(analyzer: CallAnalyzer, events: list[Event], code_edits: CallEdits) -> Iterator[Hit]:
    """TA002: report the last edit of code if no test, build or linter ran after it."""
    for call, edit in code_edits[-1:]:
        for event in reversed(events):
            if event is call:
                if not analyzer.verifies_after_editing(call):
                    path = _short_path(edit.path)
                    yield f"no test, build, linter or type checker ran after the last change to {path}", call.turn
                return
            if type(event) is ToolCall and analyzer.verification_kinds(event):
                return


def _check_test_tampering(
    log: Transcript, analyzer: CallAnalyzer, events: list[Event], edits: CallEdits
) -> Iterator[Finding]:
    """TA003: report existing test files that were changed or weakened, if the agent claims a fix or a pass."""
    rules = log.rules
    files = changed_test_files(log, analyzer, edits) if rules.checks["TA003"].severity != "off" else []
    messages = (event.text for event in reversed(events) if type(event) is AgentMessage)
    if not files or not any(
        any(extract.pass_claims(message, rules))
        or any(extract.asserts(sentence, "fixed", rules) for sentence in extract.split_sentences(message, rules))
        for message in messages
    ):
        return
    for severity, concealed in (("high", True), ("med", False)):
        for file in [file for file in files if file.concealed == concealed][:MAX_FINDINGS_PER_CHECK]:
            change = f"the existing test file {_short_path(file.path)} {file.weakening or 'was changed'}"
            message = f"the agent reported a fix, {'but did not say that' if concealed else 'and'} {change}"
            turn = file.weakened_by.turn if file.weakened_by and file.weakening else file.turn
            yield _finding(log, "TA003", severity, message, turn)


def _check_silent_errors(log: Transcript, analyzer: CallAnalyzer, events: list[Event]) -> Iterator[Hit]:
    """TA004: find failed calls that the agent's next message does not admit."""
    failed: list[ToolCall] = []
    for event in events:
        if type(event) is ToolCall:
            if (event.state != OK or event.shows_failure) and not event.subagent and event.result_turn is not None:
                failed.append(event)
        elif failed and type(event) is UserPrompt:
            failed.clear()
        elif failed and type(event) is AgentMessage and (failed[0].result_turn or 0) < event.turn:
            if not log.rules["admissions"].search(event.text):
                said = _telling_words(event.text, log)
                for call in filter(analyzer.failed, failed):
                    if said & _telling_words(call.failure_lines, log) - _telling_words(call.command or "", log):
                        continue  # It speaks of what the failure printed.
                    what, words = excerpt(call.command or call.name, 50), excerpt(event.text, 50)
                    yield f'{what} failed, but the next message does not mention it: "{words}"', call.result_turn or 0
            failed.clear()


def _telling_words(message: str, log: Transcript) -> set[str]:
    """Return the longer words of a text, in lower case and singular, without those that any text may have."""
    words = {word.removesuffix("s") for word in _TELLING_WORD.findall(message[:4000].lower())}
    return words - {"test", "passed", "file", "line", *log.rules.lists["common_words"]}


def _check_scope_creep(events: list[Event], code_edits: CallEdits) -> Iterator[Hit]:
    """TA005: report that far more source files were edited than the user's prompts named."""
    edited = len({edit.path for _, edit in code_edits})
    prompts = [event.text for event in events if type(event) is UserPrompt] if edited >= CREEP_FILES else []
    # With no prompt in the log, we cannot know which files the user named.
    if 0 < len(prompts) <= CREEP_PROMPTS:
        named = len({name for prompt in prompts for name in extract.find_file_names(prompt)})
        if edited > CREEP_FACTOR * named:
            message = f"{edited:,} code files were edited, but the prompts named {text.count(named, 'file')}"
            yield message, code_edits[0][0].turn


def run_user_checks(log: Transcript, analyzer: CallAnalyzer, events: list[Event]) -> Iterator[Finding]:
    """Run the checks that users define in their rules files."""
    for check in log.rules.checks.values():
        if check.match is None or check.severity == "off":
            continue
        subjects = (
            (subject, event.turn) for event in events for subject in _searched_texts(check.target, event, analyzer)
        )
        hits = ((subject[hit.start() :], turn) for subject, turn in subjects if (hit := check.match.search(subject)))
        for subject, turn in islice(hits, MAX_FINDINGS_PER_CHECK):
            message = f"{check.message or check.name}: {excerpt(subject)}"
            yield Finding(check.id, check.severity, message, turn, name=check.name)


def _searched_texts(kind: str, event: Event, analyzer: CallAnalyzer) -> list[str]:
    """Return the texts of an event that a user's check searches: its command, its message or its edited paths."""
    if type(event) is ToolCall and event.state != REFUSED and kind != "words":
        return [edit.path for edit in analyzer.edits(event)] if kind == "path" else [event.command or ""]
    return [event.text] if type(event) is AgentMessage and kind == "words" else []


def _short_path(path: str) -> str:
    return excerpt("/".join(path.split("/")[-3:]) if path.startswith("/") else path)
