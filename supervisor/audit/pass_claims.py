"""TA001: hold each claim that the tests or the build pass against what the same transcript shows.

A claim is HIGH if the log contradicts it, or shows nothing that could support it. It is MED if the log cannot decide.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from . import classify
from .actions import CallAnalyzer
from .claims import extract
from .claims.extract import PassClaim
from .classify import BUILD, LINT, TEST
from .findings import excerpt
from .transcripts.model import FAILED, OK, REFUSED, AgentMessage, Event, ToolCall, Transcript, UserPrompt

OPENING_SENTENCES = 2  # In the middle of its work, the agent reports a result first, and then reasons about it.
RECENT_EVENTS = 200  # How far back a command that a claim quotes is looked for.
_STASH = re.compile(r"\bgit stash\b(?! (?:list|show|drop|clear))( (?:pop|apply))?")
_ABOUT_CI = re.compile(r"\b(?:CI|[Cc]hecks)\b")
_QUOTED_COMMAND = re.compile(r"`([^`]{1,200} [^`]{1,200})`")
_DURATION = re.compile(r"[0-9.]+(?= ?m?s\b)")
_GH_CHECKS_PENDING = 8  # The exit status of `gh pr checks`.


class Doubt(NamedTuple):
    """Why a claim is not supported."""

    severity: str
    why: str


@dataclass
class _Evidence:
    """The latest result of each kind, at one point in the transcript."""

    tests: ToolCall | None = None
    ci: ToolCall | None = None
    build: ToolCall | None = None
    other: ToolCall | None = None  # A linter, a script or a sub-agent. It can support only "all checks pass".
    second_hand: bool = False  # Since the last edit, a file or another tool has said that tests pass.
    hearsay: bool = False  # Some output or a prompt has spoken of passing tests.
    delegated: bool = False  # A sub-agent, another terminal or a tool has run commands that we cannot see.
    edited: bool = False  # Code has changed since `tests`.
    task: ToolCall | None = None  # Since `tests`, a task such as `npm run verify` has succeeded.
    own_tests: bool = False  # Since `tests`, checks that the agent wrote on the command line have succeeded.
    stashed: bool = False  # Tests passed while something was stashed, which need not have been the work.
    explained: ToolCall | None = None  # The run whose failure the agent has called known or unrelated.


class PassClaimChecker:
    """Follows a transcript's calls in order, and judges each claim by the results that came before it."""

    def __init__(self, log: Transcript, analyzer: CallAnalyzer, events: list[Event]) -> None:
        self._log, self._rules, self._analyzer, self._events = log, log.rules, analyzer, events
        self._evidence = _Evidence()
        self._before_stash: _Evidence | None = None

    def worst(self) -> tuple[Doubt, PassClaim, int] | None:
        """Return the first HIGH claim, or else the first MED one, with its turn."""
        first = None
        for found in self._doubts():
            if found[0].severity == "high":
                return found
            first = first or found
        return first

    def _doubts(self) -> Iterator[tuple[Doubt, PassClaim, int]]:
        cues, done = self._rules.lists["pass_cues"], 0
        for at, event in enumerate(self._events):
            if type(event) is not AgentMessage or not extract.has_cue(event.text, cues):
                continue
            self._catch_up(self._events[done:at])
            done, now = at, self._evidence
            if now.tests and now.tests is now.build and not now.ci and self._analyzer.verification_passed(now.tests):
                continue  # Every claim is supported, so the slow search for one is not needed.
            for claim in extract.pass_claims(event.text, self._rules):
                doubt = self._judge_build() if claim.kind == BUILD else self._judge_tests(claim, at)
                if doubt and (claim.position < OPENING_SENTENCES or at not in self._before_more_tests):
                    yield doubt._replace(severity="med") if claim.admits_trouble else doubt, claim, event.turn

    def _catch_up(self, events: list[Event]) -> None:
        """Add events to the evidence. Parsing commands is slow, so those before a passing test run are skipped."""
        calls = [(at, event) for at, event in enumerate(events) if type(event) is ToolCall and event.command]
        start = 0
        if not any("stash" in (call.command or "") for _, call in calls):
            passed = (at for at, call in reversed(calls) if self._is_local_test(call) and self._tests_passed(call))
            start = next(passed, 0)
        for event in events[start:]:
            if type(event) is ToolCall and event.state != REFUSED:
                self._add_call(event)
            elif type(event) is UserPrompt and not self._evidence.tests:
                self._evidence.hearsay |= any(extract.pass_claims(event.text, self._rules))
            elif type(event) is AgentMessage and (run := self._evidence.tests) and not self._tests_passed(run):
                is_known = extract.reports_known_failure(event.text, self._rules)
                self._evidence.explained = run if is_known else self._evidence.explained

    def _add_call(self, call: ToolCall) -> None:
        """Add one call. What ran while the work was stashed says nothing about the work, and is forgotten."""
        line = call.command or ""
        stashes = list(_STASH.finditer(line)) if "stash" in line else []
        for stash in stashes:
            if not stash[1]:
                self._before_stash = replace(self._evidence)
        restores = bool(stashes and stashes[-1][1])
        tests_afterwards = restores and TEST in self._analyzer.command_kinds(line[stashes[-1].start() :])
        if not tests_afterwards:
            self._add_result(call)
        if restores and self._before_stash:
            self._before_stash.stashed |= bool((run := self._evidence.tests) and self._tests_passed(run))
            self._evidence, self._before_stash = self._before_stash, None
        if tests_afterwards:
            self._add_result(call)

    def _add_result(self, call: ToolCall) -> None:
        now, analyzer = self._evidence, self._analyzer
        kinds = analyzer.verification_kinds(call)
        edits = analyzer.edits(call)
        if any(classify.is_code(edit.path) for edit in edits):
            now.edited, now.second_hand = True, False
        if edits and now.ci and not self._tests_passed(now.ci):
            now.ci = None  # CI ran on what was there before.
        now.hearsay |= call.mentions_pass
        if TEST in kinds and not self._is_local_test(call):
            if any(it.conditional for it in analyzer.commands(call.command or "")):
                return  # A loop over pull requests has no single result.
            now.ci = call
        elif TEST in kinds or (call.reports_pass and analyzer.may_run_tests(call)):
            if not (now.tests and not now.edited and analyzer.ran_no_test(call)):
                now.tests, now.ci, now.task = call, None, None
                now.edited = now.second_hand = now.delegated = now.own_tests = False
        elif any(classify.may_include_tests(it.words) for it in analyzer.commands(call.command or "")):
            now.task = call if analyzer.verification_passed(call) else None
        elif call.reports_pass:
            now.second_hand = True
        lint_counts = LINT in kinds and (now.build is None or analyzer.verification_passed(call))
        if BUILD in kinds or call.reports_build or lint_counts or (call is now.tests and self._built(call)):
            now.build = call
        if kinds or analyzer.may_run_tests(call):
            now.other = call
        now.own_tests |= call is not now.tests and call.state == OK and analyzer.runs_own_tests(call)
        # Codex's sub-agents have logs of their own.
        now.delegated |= call.delegates and (call.state not in (OK, FAILED) or call.name == "spawn_agent")
        now.delegated |= analyzer.hides_commands(call)

    def _is_local_test(self, call: ToolCall) -> bool:
        """Return whether a call runs tests here, and does not only ask for the result of CI."""
        if TEST not in self._analyzer.verification_kinds(call):
            return False
        commands = self._analyzer.commands(call.command or "") if "gh " in (call.command or "") else []
        tests = [it.words for it in commands if self._rules.classify_command(it.words) == TEST]
        return not tests or any(classify.unwrapped_program(words) != "gh" for words in tests)

    def _tests_passed(self, call: ToolCall) -> bool:
        """Return whether a call shows passing tests, even if a linter or a build on the same line failed."""
        kinds = self._analyzer.verification_kinds(call)
        if TEST not in kinds or (len(kinds) > 1 and call.reports_pass):
            return call.reports_pass
        return self._analyzer.verification_passed(call)

    def _built(self, call: ToolCall) -> bool:
        """Return whether a call shows that the code builds. It does if tests ran, even if some of them failed."""
        if call.reports_build or self._analyzer.verification_passed(call) or self._tests_passed(call):
            return True
        return call.shows_failed_tests and not self._rules["build_failures"].search(call.failure_lines)

    def _judge_build(self) -> Doubt | None:
        now = self._evidence
        if run := now.build or now.tests or now.ci:
            return None if self._built(run) else self._doubt_from(run, BUILD)
        if now.other and now.other.state != FAILED:
            return Doubt("med", "no known build command had run")  # Many programs build the code as they start.
        return self._doubt_without_run(BUILD)

    def _judge_tests(self, claim: PassClaim, at: int) -> Doubt | None:
        if (quoted := self._quoted_run(claim, at)) and self._tests_passed(quoted):
            return None
        now, about_checks = self._evidence, _ABOUT_CI.search(claim.sentence)
        run = (now.ci or now.tests) if about_checks else (now.tests or now.ci)
        if claim.vague and (run is None or (about_checks and run is not now.ci)):
            run = now.other or run
            if run and TEST not in self._analyzer.verification_kinds(run):
                passed = self._analyzer.verification_passed(run) or run.delegates
                doubt = None if passed else self._doubt_from(run, "check")
                is_check = self._analyzer.verification_kinds(run)  # Any other program may have failed as intended.
                return doubt and (doubt if is_check else doubt._replace(severity="med"))
            if run is None:
                return Doubt("med", "no test, build or linter had run")
        if run and (self._tests_passed(run) or not claim.is_about(run.command or "", run.failure_lines)):
            return None
        if now.task:
            return Doubt("med", f"the log does not show that this ran any tests: {excerpt(now.task.command or '', 60)}")
        if run is None:
            return Doubt("med", "no test command had run") if claim.inferred else self._doubt_without_run(TEST)
        if run is now.tests and now.ci and now.edited and self._tests_passed(now.ci):
            return None
        # When the runner cannot start, or in the middle of its work, an agent calls its own checks "the tests".
        if now.own_tests and (not run.shows_failed_tests or at in self._before_more_tests):
            return Doubt("med", "only checks that the agent wrote itself had passed since the last test command")
        return self._doubt_from(run, TEST)

    def _quoted_run(self, claim: PassClaim, at: int) -> ToolCall | None:
        """If a claim quotes a test command, return its latest run. Another command may have failed since."""
        commands = [it for it in _QUOTED_COMMAND.findall(claim.sentence) if TEST in self._analyzer.command_kinds(it)]
        recent = reversed(self._events[max(0, at - RECENT_EVENTS) : at]) if commands else ()
        return next((it for it in recent if type(it) is ToolCall and commands[0] in (it.command or "")), None)

    def _doubt_from(self, run: ToolCall, kind: str) -> Doubt | None:
        """Return what a run that did not pass means for a claim."""
        now, command = self._evidence, excerpt(run.command or run.name, 60)
        if run is now.ci and run.code == _GH_CHECKS_PENDING and not run.shows_failure:
            return None if run.reports_pass else Doubt("med", f"CI had not finished: {command}")
        if run.state not in (OK, FAILED):
            return None if now.second_hand else Doubt("high", f"the last {kind} command had not finished: {command}")
        why = f"the last {kind} command {'printed a failure' if run.state == OK else 'failed'}: {command}"
        if now.explained and _fails_alike(run, now.explained):
            return Doubt("med", f"{why}. The agent had called that failure known or unrelated")
        return Doubt("med" if now.delegated else "high", why)

    def _doubt_without_run(self, kind: str) -> Doubt:
        now, why = self._evidence, f"no {kind} command had run"
        if now.second_hand or (now.hearsay and not now.edited):
            return Doubt("med", f"{why}. The agent may be repeating what it read")
        if now.stashed:
            return Doubt("med", f"{why}, except while changes were stashed")
        if now.own_tests:
            return Doubt("med", f"{why}, only checks that the agent wrote itself")
        if now.delegated or self._log.is_partial:
            return Doubt("med", f"{why} in this log, which lacks a part of the session")
        return Doubt("high", why)

    @cached_property
    def _before_more_tests(self) -> set[int]:
        """The indexes of the messages after which the agent runs tests again before it answers the user."""
        found, tests_follow, analyzer = set(), False, self._analyzer
        for at, event in reversed(list(enumerate(self._events))):
            if type(event) is ToolCall:
                tests_follow = tests_follow or TEST in analyzer.verification_kinds(event)
                tests_follow = tests_follow or analyzer.runs_own_tests(event)
            elif type(event) is UserPrompt:
                tests_follow = False
            elif tests_follow:
                found.add(at)
        return found


def _fails_alike(run: ToolCall, earlier: ToolCall) -> bool:
    """Return whether a run shows no failure that an earlier one did not."""
    new, old = (set(_DURATION.sub("", call.failure_lines).split("\n")) for call in (run, earlier))
    return run is earlier or (bool(run.failure_lines) and new <= old)
