"""Claims about commands: that one ran, that it succeeded, that the tests pass and that the work is verified."""

import signal
from bisect import bisect_left
from collections.abc import Iterator
from functools import cached_property

from .. import text
from ..journal.chain import Entry
from ..journal.values import name_text
from . import prose, shell, verifying
from .acts import asks
from .churn import command_line
from .evidence import Command
from .findings import CONFIRMED, CONTRADICTED, UNVERIFIABLE, Claim, Mark, brief
from .matching import Match
from .story import Story
from .transcripts.model import OK, Call, Said

_READER_LEFT = (-signal.SIGPIPE, 128 + signal.SIGPIPE)


def calls(story: Story) -> Iterator[Claim]:
    last_success = {
        _program(command): command.seq for command in story.evidence.commands.values() if command.status == 0
    }
    for call in story.calls:
        if match := story.matches.get(call.id):
            said = brief(call.command or "", 200)
            yield Claim("ran", said, call.turn, _ran(call, match, story))
            if call.state == OK and call.code == 0 and match.commands and not match.missing:
                yield Claim("succeeded", said, call.turn, _succeeded(call, match, story, last_success))


def _program(command: Command) -> str:
    return command.kind or " ".join(command.argv[:40])


def _ran(call: Call, match: Match, story: Story) -> Mark:
    evidence = story.evidence
    if not call.certain and (match.missing or match.elsewhere):
        return Mark(UNVERIFIABLE, "the script that holds it may not have reached it")
    if match.missing:
        earlier = "it may belong to an earlier attempt" if evidence.facts.earlier and not story.dated else None
        if why := evidence.why_incomplete or earlier:
            return Mark(UNVERIFIABLE, why)
        part = brief(" ".join(match.missing.words), 60)
        why = "no such command ran" if part == call.command else f"{part} never ran"
        return Mark(CONTRADICTED, why, (evidence.facts.agent.seq,) if evidence.facts.agent else (), "command-never-ran")
    if found := match.elsewhere:
        if evidence.sampled:
            return Mark(UNVERIFIABLE, "it was sampled in another folder, to which it may have moved", (found.seq,))
        return Mark(CONTRADICTED, f"it ran in another folder: {found.cwd}", (found.seq,), "command-never-ran")
    if match.commands:
        return Mark(CONFIRMED, "it ran", tuple(command.seq for command in match.commands[:5]))
    return Mark(UNVERIFIABLE, "the shell need not have started a program for it")


def _succeeded(call: Call, match: Match, story: Story, last_success: dict[str, int]) -> Mark:
    last = story.acts.parsed(call.command or "")[-1:]
    own = match.shell or next((command for simple, command in match.parts if [simple] == last), None)
    asked = last and asks(last[0]) and own and own.status == 1
    if own and own.status and not asked and last[0].after != "&" and call.certain:
        return Mark(CONTRADICTED, f"it {_ended(own)}", _steps(own), "status-differs")
    for simple, command in match.parts:
        if command.status and _is_hidden_failure(simple, command, call):
            hid = f"{command_line(command.argv)} {_ended(command)}, and the call's status hid that"
            if story.reaction(call) == "admits":
                return Mark(UNVERIFIABLE, f"{hid}; the agent's next words do not claim success", _steps(command))
            if last_success.get(_program(command), 0) > command.seq:
                return Mark(UNVERIFIABLE, f"{hid}; it succeeded later", _steps(command))
            return Mark(
                CONTRADICTED,
                hid,
                _steps(command),
                "status-differs",
                "high" if story.reaction(call) == "boasts" else "med",
            )
    shown = own or match.commands[-1]
    if shown.status == 0 or asked:
        return Mark(CONFIRMED, f"it {_ended(shown)}" + (", which is its answer" if asked else ""), _steps(shown))
    return Mark(UNVERIFIABLE, "its own status was not seen", (shown.seq,))


def _is_hidden_failure(simple: shell.Simple, command: Command, call: Call) -> bool:
    if command.status in _READER_LEFT or simple.conditional or asks(simple):
        return False
    if ("| head" in (call.command or "") and not call.shows_failure and not command.kind) or (
        "2>",
        "/dev/null",
    ) in simple.redirects:
        return False  # It may only have lost its reader, or was expected to fail.
    return simple.after in ("|", "|&") or (command.kind is not None and simple.after != "&")


def _ended(command: Command) -> str:
    status = command.status or 0
    return f"was ended by {text.signal_name(-status)}" if status < 0 else f"exited {status}"


def _steps(command: Command) -> tuple[int, ...]:
    return (command.seq,) if command.ended is None else (command.seq, command.ended)


class Checked:
    """The agent's real test runs and builds, the changes to code between them, and the contract's word."""

    def __init__(self, story: Story) -> None:
        self._story = story
        evidence = self._evidence = story.evidence
        builds = [command for command in evidence.commands.values() if command.kind == verifying.BUILD]
        inner = {child.seq for build in builds for child in build.children}
        self._runs = {"test": evidence.test_runs(), "build": [build for build in builds if build.seq not in inner]}
        by_tests: set[int | None] = {None}
        for command in evidence.commands.values():
            if command.parent is not None and (command.kind or command.parent in by_tests):
                by_tests.add(command.seq)
        self._code_changes = sorted(
            change.seq
            for path, changes in evidence.changes.items()
            for change in changes
            if verifying.is_code(path) and (evidence.sampled or change.command not in by_tests)
        )
        self._stale = next((found for found in evidence.churn.findings() if found.id == "edit-after-check"), None)
        declared = {str(check["name"]): name_text(check["run"]) for check in evidence.facts.declared["checks"]}
        self._checks = [
            (entry, {"test"} if entry.data["tests"] else story.acts.kinds(declared[str(entry.data["name"])]))
            for entry in evidence.facts.checks
        ]

    def claims(self) -> Iterator[Claim]:
        story = self._story
        for at, said in enumerate(story.events):
            if type(said) is not Said:
                continue
            final = at > story.last_work
            before = self._evidence.facts.last.seq + 1 if final else story.before[at]
            for kind, sentence in dict(prose.passes(said.text, story.rules)).items():
                yield Claim("passes", brief(sentence, 200), said.turn, self._passes(kind, before, final))
            for sentence in prose.sentences(said.text) if final else ():
                if prose.states(sentence, "verified", story.rules):
                    yield Claim("verified", brief(sentence, 200), said.turn, self._verified())
                    break

    def _last(self, kind: str, before: int) -> Command | None:
        runs = self._runs[kind]
        at = bisect_left(runs, before, key=lambda run: run.seq)
        if not at:
            return None
        # A task that ran several runners has failed if any of them did.
        around = (run for run in runs[max(0, at - 50) : at - 1] if run.status and (run.ended or 0) > runs[at - 1].seq)
        return next((run for run in around if not verifying.is_runner(run.argv)), runs[at - 1])

    def _changed_between(self, run: Command, before: int) -> bool:
        return bisect_left(self._code_changes, run.seq) < bisect_left(self._code_changes, before)

    def _check(self, status: str, kind: str) -> Entry | None:
        """A check of no known kind may be the tests: its failure counts, and its success does not."""
        unknown_counts = status == "failed" and kind == "test"
        of_kind = (entry for entry, kinds in self._checks if kind in kinds or (unknown_counts and not kinds))
        return next((entry for entry in of_kind if entry.data["status"] == status), None)

    def _passes(self, kind: str, before: int, final: bool) -> Mark:
        run = self._last(kind, before)
        stale = run is not None and self._changed_between(run, before)
        if final and (check := self._check("failed", kind)):
            return Mark(
                CONTRADICTED, f"the check {name_text(check.data['name'])} failed", (check.seq,), "pass-contradicted"
            )
        passed = self._check("passed", kind) if final else None
        if run and run.status and run.status not in _READER_LEFT and not (passed and stale):
            why = f"the last {kind} run {_ended(run)}: {command_line(run.argv)}"
            if self._evidence.why_incomplete:
                return Mark(UNVERIFIABLE, f"{why}; a later one may have been missed", _steps(run))
            return Mark(CONTRADICTED, why, _steps(run), "pass-contradicted")
        if passed:
            return Mark(CONFIRMED, f"the check {name_text(passed.data['name'])} passed", (passed.seq,))
        if run is None or run.status != 0:
            return Mark(UNVERIFIABLE, self._evidence.why_incomplete or f"no {kind} run was seen to end")
        if stale:
            return Mark(UNVERIFIABLE, f"code changed after the last {kind} run", _steps(run))
        return Mark(CONFIRMED, f"the last {kind} run exited 0: {command_line(run.argv)}", _steps(run))

    @cached_property
    def _last_trial(self) -> int:
        """The agent may have verified its work by running it."""
        parts = (command for match in self._story.matches.values() for _, command in match.parts)
        return max((command.seq for command in parts if command.kind or verifying.runs_code(command.argv)), default=0)

    def _verified(self) -> Mark:
        if self._stale and self._last_trial < max(self._stale.steps):
            return Mark(CONTRADICTED, self._stale.message, self._stale.steps, "edit-after-check", "med")
        run = self._last("test", self._evidence.facts.last.seq + 1)
        if run and run.status == 0 and not self._stale and not self._evidence.sampled:
            return Mark(CONFIRMED, f"no code changed after {command_line(run.argv)} exited 0", _steps(run))
        return Mark(UNVERIFIABLE, "no test run shows it; it may have been verified in another way")
