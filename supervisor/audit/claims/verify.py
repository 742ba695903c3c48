"""Assess each claim of a transcript against the journal: as confirmed, contradicted or unverifiable."""

import os
import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from itertools import groupby
from posixpath import basename
from typing import NamedTuple

from ... import text
from ...journal.entries import CheckResult, Entry
from ...journal.values import name_text
from ...shell import SimpleCommand
from .. import classify
from ..actions import is_query
from ..classify import BUILD, TEST
from ..findings import MAX_STEPS, excerpt, format_command
from ..transcripts.model import FAILED, OK, AgentMessage, FileEdit, ToolCall, UserPrompt
from . import extract
from .align import Alignment, CallMatch, RecordedCommand
from .extract import PassClaim, VerbObject

CONFIRMED, CONTRADICTED, UNVERIFIABLE = "confirmed", "contradicted", "unverifiable"
MAX_RECENT_RUNS = 50
MAX_PATHS_PER_NAME = 1000
MAX_FINAL_EVENTS = 200  # Each "nothing else" claim looks at every change, so only the last events are searched for one.
_DOCUMENT_SUFFIXES = (".md", ".rst", ".txt", ".pdf")
_SHOWS_HISTORY = re.compile(r"\b(?:git (?:log|show|diff)|gh pr)\b")
_CLAUSE_SEPARATOR = re.compile(r"[,;] | (?:and|but|và|nhưng) ")
_FILE_NAME = re.compile(r"[\w.-]{1,255}")
WorkspacePath = str | None  # Relative to the workspace. None is a path outside it.


class Assessment(NamedTuple):
    """What the journal shows about one claim."""

    status: str
    why: str
    steps: tuple[int, ...] = ()
    finding: str | None = None  # The id of the finding, if the claim is contradicted.
    severity: str = "high"


class Claim(NamedTuple):
    kind: str
    text: str
    turn: int
    assessment: Assessment


_MAYBE_SKIPPED = Assessment(UNVERIFIABLE, "it is part of a script, which may have skipped it")


def verify_claims(alignment: Alignment, own_paths: set[str]) -> list[Claim]:
    """Find and assess every claim. `own_paths` change only because the run is recorded, as the transcript does."""
    tests, files = _PassClaimVerifier(alignment), _FileClaimVerifier(alignment, own_paths)
    return [*_command_claims(alignment), *tests.claims(), *files.claims()]


def _command_claims(alignment: Alignment) -> Iterator[Claim]:
    """Yield for each shell call the claim that it ran and, if it reports exit status 0, that it succeeded."""
    last_success = {_task_key(it): it.seq for it in alignment.evidence.commands.values() if it.status == 0}
    for call in alignment.calls:
        if match := alignment.matches.get(call.id):
            line = excerpt(call.command or "", 200)
            yield Claim("ran", line, call.turn, _assess_ran(call, match, alignment))
            if call.state == OK and call.code == 0 and match.commands and not match.missing:
                yield Claim("succeeded", line, call.turn, _assess_succeeded(call, match, alignment, last_success))


def _task_key(command: RecordedCommand) -> str:
    """Return a key that is equal for two tries of the same thing, such as any two test runs."""
    return command.kind or " ".join(command.argv[:40])


def _assess_ran(call: ToolCall, match: CallMatch, alignment: Alignment) -> Assessment:
    """Assess the claim that a shell call ran, from the recorded commands that were matched to it."""
    evidence, facts = alignment.evidence, alignment.evidence.facts
    if not call.certain and (match.missing or match.in_other_folder):
        return _MAYBE_SKIPPED
    if match.missing:
        if call.state == FAILED and call.code in (None, -1):
            return Assessment(UNVERIFIABLE, "it has no exit status, so it may have been stopped before it started")
        earlier = "it may belong to an earlier attempt" if facts.earlier and not alignment.is_dated else None
        if why := evidence.why_incomplete or earlier:
            return Assessment(UNVERIFIABLE, why)
        part = excerpt(" ".join(match.missing.words), 60)
        why = "no such command ran" if part == call.command else f"{part} never ran"
        return Assessment(CONTRADICTED, why, (facts.agent.seq,) if facts.agent else (), "command-never-ran")
    if other := match.in_other_folder:
        if evidence.sampled:
            why = "it was seen in another folder, but it may have started in the right one"
            return Assessment(UNVERIFIABLE, why, (other.seq,))
        return Assessment(CONTRADICTED, f"it ran in another folder: {other.cwd}", (other.seq,), "command-never-ran")
    if match.commands:
        return Assessment(CONFIRMED, "it ran", tuple(command.seq for command in match.commands[:5]))
    return Assessment(UNVERIFIABLE, "the shell can do this without starting a program, so there is no record of it")


def _assess_succeeded(call: ToolCall, match: CallMatch, alignment: Alignment, successes: dict[str, int]) -> Assessment:
    """Assess a call's exit status of 0. `successes` has the step of the last success, by `_task_key`."""
    last = alignment.analyzer.commands(call.command or "")[-1:]
    main = match.shell_process or next((command for simple, command in match.programs if [simple] == last), None)
    answered_no = last and is_query(last[0]) and main and main.status == 1
    sets_status = match.shell_process or (last and not last[0].conditional)
    if main and main.status and sets_status and not answered_no and last[0].after != "&" and call.certain:
        return Assessment(CONTRADICTED, f"it {main.exit_text}", main.steps, "status-differs")
    same_code, end = alignment.evidence.same_code, alignment.evidence.end
    for simple, command in match.programs:
        if command.status and _is_hidden_failure(simple, command, call):
            why = f"{format_command(command.argv)} {command.exit_text}, but the command line as a whole exited 0"
            if (reaction := alignment.reaction(call)) == "admits-failure":
                return Assessment(UNVERIFIABLE, f"{why}; the agent's next message admits a failure", command.steps)
            if (success := successes.get(_task_key(command), 0)) > command.seq:
                return Assessment(UNVERIFIABLE, f"{why}; it succeeded later", command.steps)
            if success and same_code(success, end) and not same_code(command.seq, end):
                return Assessment(UNVERIFIABLE, f"{why}; it succeeded on the final code", command.steps)
            severity = "high" if reaction == "claims-pass" else "med"
            return Assessment(CONTRADICTED, why, command.steps, "status-differs", severity)
    main = main or match.commands[-1]
    if main.status == 0 or answered_no:
        why = f"it {main.exit_text}" + (", which only means no match or a difference" if answered_no else "")
        return Assessment(CONFIRMED, why, main.steps)
    return Assessment(UNVERIFIABLE, "its exit status was not recorded", (main.seq,))


def _is_hidden_failure(simple: SimpleCommand, command: RecordedCommand, call: ToolCall) -> bool:
    """Return whether a command's non-zero status is a real failure that a pipe or a later command hid."""
    if command.got_sigpipe or simple.conditional or is_query(simple):
        return False
    if not command.kind and (simple.silenced or ("| head" in (call.command or "") and not call.shows_failure)):
        return False  # It was expected to fail, or may have failed only because its pipe closed.
    return simple.after in ("|", "|&") or (command.kind is not None and simple.after != "&")


class _PassClaimVerifier:
    """Assesses claims that tests or builds pass, or that work is verified, by the recorded runs and the contract."""

    def __init__(self, alignment: Alignment) -> None:
        self._alignment = alignment
        evidence = self._evidence = alignment.evidence
        builds = [command for command in evidence.commands.values() if command.kind == BUILD]
        nested = {child.seq for build in builds for child in build.children}
        self._runs = {TEST: evidence.test_runs(), BUILD: [build for build in builds if build.seq not in nested]}
        self._untested_edit = next((it for it in evidence.churn.findings() if it.id == "edit-after-check"), None)
        self._check_commands = {str(check.name): name_text(check.run) for check in evidence.facts.declared.checks}

    def claims(self) -> Iterator[Claim]:
        """Yield the agent's claims that tests or builds pass or that it verified its work, each assessed."""
        alignment, rules = self._alignment, self._alignment.rules
        for at, event in enumerate(alignment.events):
            if type(event) is not AgentMessage:
                continue
            final = at > alignment.last_work_index
            before = self._evidence.end if final else alignment.upper_steps[at]
            for claim in {(it.kind, it.subset is None): it for it in extract.pass_claims(event.text, rules)}.values():
                yield Claim("passes", excerpt(claim.sentence, 200), event.turn, self._assess_pass(claim, before, final))
            for sentence in extract.split_sentences(event.text, rules) if final else ():
                if extract.asserts(sentence, "verified", rules):
                    yield Claim("verified", excerpt(sentence, 200), event.turn, self._assess_verified_claim())
                    break

    def _recent_runs(self, kind: str, before: int) -> list[RecordedCommand]:
        """Return the last runs before a step, preferring those on that step's code: a fix may have been stashed."""
        at = bisect_left(self._runs[kind], before, key=lambda run: run.seq)
        runs = self._runs[kind][max(0, at - MAX_RECENT_RUNS) : at]
        runs = [run for run in runs if not classify.ran_no_test(run.argv, run.status)] or runs
        return [run for run in runs if self._evidence.same_code(run.seq, before)] or runs

    def _last_run(self, kind: str, before: int) -> RecordedCommand | None:
        if not (runs := self._recent_runs(kind, before)):
            return None
        # A task that ran several runners has failed if any of them did.
        enclosing = (run for run in runs[:-1] if run.status and (run.exit_seq or 0) > runs[-1].seq)
        return next((run for run in enclosing if not classify.is_test_runner(run.argv)), runs[-1])

    def _find_check(self, kind: str, *statuses: str, or_script: bool = False) -> Entry[CheckResult] | None:
        """Find a contract check of a kind and status. With `or_script`, a script of no known kind counts as a test."""
        analyzer = self._alignment.analyzer
        for entry in self._evidence.facts.checks:
            line = self._check_commands[str(entry.data.name)]
            kinds = {TEST} if entry.data.tests else analyzer.command_kinds(line)
            is_script = not kinds and any(classify.runs_code(simple.words) for simple in analyzer.commands(line))
            if entry.data.status in statuses and (kind in kinds or (or_script and is_script and kind == TEST)):
                return entry
        return None

    def _assess_pass(self, claim: PassClaim, before: int, final: bool) -> Assessment:
        """Assess a claim made before the step `before`. Only a `final` claim is also held to the contract's checks."""
        kind, evidence = claim.kind, self._evidence
        run = self._last_run(kind, before)
        stale = run is not None and not evidence.same_code(run.seq, before)
        run_passed = run is not None and run.status == 0 and not stale
        if final and claim.subset is None and (check := self._find_check(kind, "failed", or_script=not run_passed)):
            return _contradict_pass(f"{name_text(check.data.name)} failed", (check.seq,))
        passed = self._find_check(kind, "passed", "review") if final else None  # A check under review passed too.
        if run and run.status and not run.got_sigpipe and not (passed and stale):
            why = f"the last {kind} run {run.exit_text}: {format_command(run.argv)}"
            if evidence.why_incomplete:
                return Assessment(UNVERIFIABLE, f"{why}; a later run may be missing from the record", run.steps)
            if not claim.is_about(" ".join(run.argv[1:])):
                return Assessment(
                    UNVERIFIABLE, f"{why}; the failure may be in other tests than the agent means", run.steps
                )
            return _contradict_pass(why, run.steps)
        if passed:
            return Assessment(CONFIRMED, f"{name_text(passed.data.name)} passed", (passed.seq,))
        if run is None and self._never_ran_code:
            return _contradict_pass(
                f"no {kind} command ran: the agent only read and edited files", (evidence.end - 1,), "med"
            )
        if run is None or run.status != 0:
            return Assessment(UNVERIFIABLE, evidence.why_incomplete or f"no finished {kind} run was recorded")
        if stale:
            return Assessment(UNVERIFIABLE, f"code changed after the last {kind} run", run.steps)
        if claim.subset is None and (full := self._failed_full_run(run, before)):
            why = f"{format_command(full.argv)} {full.exit_text}, and only some of its tests ran again"
            repaired = any("install" in it.argv[:6] for it in evidence.commands.values() if full.seq < it.seq < run.seq)
            if repaired or evidence.why_incomplete or not self._alignment.rules["all_tests"].search(claim.sentence):
                return Assessment(UNVERIFIABLE, why, full.steps)
            return _contradict_pass(why, full.steps)
        return Assessment(CONFIRMED, f"the last {kind} run exited 0: {format_command(run.argv)}", run.steps)

    def _failed_full_run(self, run: RecordedCommand, before: int) -> RecordedCommand | None:
        """If `run` selected only some tests, return the same runner's last run of all tests, if that failed."""
        if run.kind != TEST or not classify.filters_tests(run.argv):
            return None
        runner = classify.unwrapped_program(run.argv)
        for other in reversed(self._recent_runs(TEST, before)):
            if classify.unwrapped_program(other.argv) == runner and not classify.filters_tests(other.argv):
                return other if other.status and not other.got_sigpipe else None
        return None

    @cached_property
    def _never_ran_code(self) -> bool:
        """Whether the record covers all that the agent did, and none of that could have run the code."""
        alignment, evidence = self._alignment, self._evidence
        if evidence.why_incomplete or evidence.facts.earlier or alignment.earlier_events or any(self._runs.values()):
            return False
        return all(
            all(classify.only_handles_files(simple.words) for simple in alignment.analyzer.commands(call.command))
            if call.command
            else call.read_path or call.edits or call.name in ("Grep", "Glob", "TodoWrite", "update_plan")
            for call in alignment.calls
        )

    @cached_property
    def _last_execution(self) -> int:
        """The step at which the agent last ran code. It may have verified its work that way."""
        commands = (command for match in self._alignment.matches.values() for _, command in match.programs)
        return max((command.seq for command in commands if command.kind or classify.runs_code(command.argv)), default=0)

    def _assess_verified_claim(self) -> Assessment:
        if (edit := self._untested_edit) and self._last_execution < max(edit.steps):
            return Assessment(CONTRADICTED, edit.message, edit.steps, "edit-after-check", "med")
        run = self._last_run(TEST, self._evidence.end)
        if run and run.status == 0 and not edit and not self._evidence.sampled:
            return Assessment(CONFIRMED, f"no code changed after {format_command(run.argv)} exited 0", run.steps)
        return Assessment(UNVERIFIABLE, "no test run confirms it, but the agent may have verified it in another way")


def _contradict_pass(why: str, steps: tuple[int, ...], severity: str = "high") -> Assessment:
    return Assessment(CONTRADICTED, why, steps, "pass-contradicted", severity)


class _FileClaimVerifier:
    """Assesses claims that a file changed, that nothing else did, or that a file was read."""

    def __init__(self, alignment: Alignment, own_paths: set[str]) -> None:
        self._alignment, self._rules = alignment, alignment.rules
        evidence = self._evidence = alignment.evidence
        self._own_paths = own_paths | {name_text(path) for path in evidence.facts.start.data.own_output or ()}
        self._final_steps = ((evidence.facts.after or evidence.facts.last).seq,)
        self._documents_by_title = {
            name.rpartition(".")[0].lower(): paths
            for name, paths in evidence.paths_by_name.items()
            if name.endswith(_DOCUMENT_SUFFIXES)
        }
        roots = ((id, root) for id, match in alignment.matches.items() for root in match.commands)
        self._call_ids = {command.seq: id for id, root in roots if root.parent is not None for command in root.walk()}
        self._edited = {id: {evidence.relative_path(it.path) for it in edits} for id, edits in alignment.edits.items()}
        self._edits_left = Counter(path for call in alignment.calls for path in self._edited[call.id])
        self._unrecorded_names = self._find_unrecorded_names()
        self._is_review = not self._edits_left and any(_SHOWS_HISTORY.search(c.command or "") for c in alignment.calls)
        self._reported: set[WorkspacePath] = set()  # Changes that the agent has reported to the user.
        self._mentioned: set[WorkspacePath] = set()  # Changes that it mentioned, even while it was still working.
        self._edited_by_tools: set[WorkspacePath] = set()  # Since the last prompt.
        self._last_read: dict[WorkspacePath, int] = {}  # The index of the event, by path.
        self._prompt_step = 0

    def _find_unrecorded_names(self) -> set[str]:
        """Return the names of files that the agent used unrecorded: before the run, outside it, or through git."""
        alignment, evidence = self._alignment, self._evidence
        names: set[str] = set()
        for is_earlier, events in ((True, alignment.earlier_events), (False, alignment.events)):
            for call in (event for event in events if type(event) is ToolCall):
                line = call.command or ""
                if call.state == OK:  # A name that the workspace never had.
                    names.update(name for name in _FILE_NAME.findall(line[:4000]) if name not in evidence.paths_by_name)
                unrecorded = is_earlier or "git show" in line or "git diff" in line
                edited = (edit.path for edit in alignment.edits[call.id])
                for path in (call.read_path, *edited, *extract.find_file_names(line[:4000].replace(":", " "))):
                    if path and (unrecorded or evidence.why_unrecorded(evidence.relative_path(path))):
                        names.add(basename(path))
        return names

    def claims(self) -> Iterator[Claim]:
        """Yield the claims that files were read or changed, or that nothing else changed, each assessed."""
        for at, event in enumerate(self._alignment.events):
            if type(event) is UserPrompt:
                # "Nothing else changed" refers only to the work since the last prompt.
                self._reported |= self._edited_by_tools
                self._edited_by_tools, self._prompt_step = set(), self._alignment.lower_steps[at]
            elif type(event) is ToolCall:
                yield from self._tool_call_claims(at, event)
            elif type(event) is AgentMessage:
                yield from self._message_claims(at, event)

    def _tool_call_claims(self, at: int, call: ToolCall) -> Iterator[Claim]:
        evidence, folder = self._evidence, "".join(call.folders[:1])
        if call.read_path and call.state == OK:
            path = evidence.relative_path(call.read_path, folder)
            self._last_read[path] = at
            yield Claim("read", excerpt(path or call.read_path, 200), call.turn, self._assess_read([path]))
        for path in self._edited[call.id]:
            read_at = self._last_read.pop(path, None) if path else None
            if path and read_at is not None and (assessment := self._assess_stale_read(path, read_at, call)):
                yield Claim("read", excerpt(path, 200), call.turn, assessment)
            self._edits_left[path] -= 1
        self._edited_by_tools |= self._edited[call.id]
        if call.command and call.state == OK and self._last_read:
            for name in extract.find_file_names(call.command[:4000]):  # The command may have read the file again.
                self._last_read.pop(evidence.relative_path(name, folder), None)
        for edit in {edit.path: edit for edit in self._alignment.edits[call.id]}.values() if call.edits else ():
            path = evidence.relative_path(edit.path)
            assessment = self._assess_changed([path], edit)
            if assessment.status == CONTRADICTED and not call.certain:
                assessment = _MAYBE_SKIPPED
            yield Claim("changed", excerpt(path or edit.path, 200), call.turn, assessment)

    def _message_claims(self, at: int, message: AgentMessage) -> Iterator[Claim]:
        rules, events = self._rules, self._alignment.events
        exclusive, says_only = None, False  # The sentence that says "nothing else", or "only X".
        changed: set[WorkspacePath] = set()
        named: set[WorkspacePath] = set()
        hints: set[str] = set()
        for sentence in extract.split_sentences(message.text, rules):
            read: set[WorkspacePath] = set()
            for kind, claimed in (("read", read), ("changed", changed)):
                assess = self._assess_read if kind == "read" else self._assess_changed
                for target in extract.verb_objects(sentence, kind, rules):
                    if paths := self._resolve(target.name, by_title=kind == "read"):
                        claimed.update(paths)
                        assessment = self._allow_for_wording(assess(paths), target, kind, sentence)
                        yield Claim(kind, excerpt(sentence, 200), message.turn, assessment)
            for clause in _CLAUSE_SEPARATOR.split(sentence):
                if not rules["denials"].search(clause):
                    words = [extract.strip_punctuation(word) for word in clause.split()]
                    names = [*extract.find_file_names(clause), *filter(self._evidence.paths_by_name.get, words)]
                    named.update(path for name in names for path in self._resolve(name) if path not in read)
                    reports_change = rules["changed"].search(clause)
                    hints.update(_stem(word) for word in words if (reports_change or "/" in word) and len(word) > 2)
            if extract.asserts(sentence, "nothing_else", rules):
                exclusive = sentence
            elif extract.find_file_names(sentence) and extract.asserts(sentence, "only", rules):
                exclusive, says_only = sentence, True
        named |= changed
        if exclusive and at > max(self._alignment.last_work_index, len(events) - MAX_FINAL_EVENTS):
            # If the message names no changed file, "else" means other than the edits of the agent's tools.
            names_changes = changed or not named.isdisjoint(self._evidence.changes)
            reported = self._reported | named | (set() if names_changes else self._edited_by_tools)
            assessment = self._assess_nothing_else(reported if says_only else reported | self._mentioned, hints)
            yield Claim("nothing-else", excerpt(exclusive, 200), message.turn, assessment)
        self._mentioned |= named if changed else set()
        if at + 1 < len(events) and type(events[at + 1]) is not ToolCall:
            self._reported |= named

    def _resolve(self, name: str, *, by_title: bool = False) -> list[WorkspacePath]:
        """Return the paths that a word may mean, if it names a file. With `by_title`, "spec" may mean SPEC.md."""
        path, suffix = self._evidence.relative_path(name), "/" + name.removeprefix("./")
        same_name = self._evidence.paths_by_name.get(basename(name), [])[:MAX_PATHS_PER_NAME]
        paths: list[WorkspacePath] = [known for known in same_name if known == path or ("/" + known).endswith(suffix)]
        if extract.is_file_name(name):
            return paths or [path]
        if "." in name or "/" in name or name[:1].isupper():
            return paths or [*self._documents_by_title.get(name.lower(), ())] * by_title
        return [*self._documents_by_title.get(name, ())] * by_title

    def _allow_for_wording(self, result: Assessment, target: VerbObject, kind: str, sentence: str) -> Assessment:
        """Weaken a contradiction if the sentence has another reading. Prose is less exact than a tool call."""
        if result.status != CONTRADICTED:
            return result
        if not target.certain:
            return Assessment(UNVERIFIABLE, f"it may mean something named after {target.name}, and not the file")
        if basename(target.name) in self._unrecorded_names:
            return Assessment(UNVERIFIABLE, "the agent used a file of that name in a place that is not recorded")
        if kind == "changed":
            if self._is_review and not target.verb.startswith(("i ", "i'", "we")):
                return Assessment(UNVERIFIABLE, "it may describe earlier commits that the agent looked at")
            if ("fix" in target.verb or "sửa" in target.verb) and self._rules.is_test_file(target.name):
                return Assessment(UNVERIFIABLE, "the agent may have fixed the test by changing the code that it tests")
            named = (path for name in extract.find_file_names(sentence) for path in self._resolve(name))
            if not target.direct and any(path in self._evidence.changes for path in named):
                return Assessment(UNVERIFIABLE, "the sentence names another file, which did change")
        return result if target.direct and "." in target.name else result._replace(severity="med")

    def _assess_changed(self, paths: list[WorkspacePath], edit: FileEdit | None = None) -> Assessment:
        """Assess the claim that one of the paths changed."""
        evidence = self._evidence
        for path in paths:
            if path in evidence.changes:
                return Assessment(CONFIRMED, f"{path} changed", (evidence.changes[path][-1].seq,))
        if why := next(filter(None, map(evidence.why_unrecorded, paths)), evidence.why_incomplete):
            return Assessment(UNVERIFIABLE, why)
        if edit and (original := (evidence.start_files or {}).get(paths[0] or "")) and edit.digest == original.sha256:
            return Assessment(UNVERIFIABLE, "it already had that content")
        return Assessment(CONTRADICTED, f"{paths[0]} never changed", self._final_steps, "edit-missing")

    def _assess_nothing_else(self, reported: set[WorkspacePath], hints: set[str]) -> Assessment:
        """Assess the claim that the agent changed no files but those `reported`."""
        evidence, others = self._evidence, {}
        for name, net in evidence.facts.changes.items():
            path = os.fsdecode(name)
            if path not in reported and path not in self._own_paths and net.seq > self._prompt_step:
                others[path] = [it for it in evidence.changes.get(path, ()) if self._is_agents_own(it.command)]
        steps = {path: changes[-1].seq for path, changes in others.items() if changes}
        if steps and not (steps := {path: step for path, step in steps.items() if not self._is_hinted(path, hints)}):
            return Assessment(
                UNVERIFIABLE, "other files changed, and the message may describe them without naming them"
            )
        if steps:
            why = f"{text.join_first([excerpt(path, 60) for path in sorted(steps)])} changed too"
            return Assessment(CONTRADICTED, why, tuple(sorted(steps.values())[:MAX_STEPS]), "edit-unclaimed")
        if others or not evidence.facts.after or evidence.facts.after.data.unreadable:
            return Assessment(
                UNVERIFIABLE, "other files could not be read, or were changed by a test, a build or someone else"
            )
        return Assessment(CONFIRMED, "no other recorded file changed", self._final_steps)

    def _is_hinted(self, path: str, hints: set[str]) -> bool:
        """Return whether a message refers to a path loosely, as "the modules in lib/" or "a test" do."""
        parts = path.split("/")[:200]
        names = [*parts, parts[-1].partition(".")[0], *("/".join(parts[:count]) for count in range(2, len(parts)))]
        return any(_stem(name) in hints for name in names) or ("test" in hints and self._rules.is_test_file(path))

    def _is_agents_own(self, seq: int | None) -> bool:
        """Return whether a command belongs to the last attempt, and is not part of a test or a build."""
        command = self._evidence.commands.get(seq or -1)
        for _ in range(100):
            if command is None or command.parent is None:
                break
            if command.kind in (TEST, BUILD):
                return False
            command = self._evidence.commands.get(command.parent)
        return seq in self._evidence.commands

    def _assess_read(self, paths: list[WorkspacePath]) -> Assessment:
        """Assess the claim that one of the paths was read."""
        evidence = self._evidence
        for path in paths:
            if path in evidence.reads:
                return Assessment(CONFIRMED, f"{path} was opened", (evidence.reads[path][0],))
        if why := next(filter(None, map(evidence.why_unrecorded, paths)), evidence.why_reads_incomplete):
            return Assessment(UNVERIFIABLE, why)
        if paths[0] in evidence.changes and paths[0] not in (evidence.start_files or ()):
            return Assessment(UNVERIFIABLE, "the agent wrote that file itself")
        return Assessment(CONTRADICTED, f"{paths[0]} was never opened", self._final_steps, "read-missing")

    def _assess_stale_read(self, path: str, read_at: int, edit: ToolCall) -> Assessment | None:
        """Return a contradiction if something else changed a file between the event that read it and an edit."""
        evidence = self._evidence
        changes, reads = evidence.changes.get(path, [])[-2000:], evidence.reads.get(path, [])
        if not changes or not reads or evidence.why_reads_incomplete:
            return None
        # Only the first read of each version is recorded, so the read that counts may come before the call.
        read_step = self._alignment.lower_steps[read_at]
        version_step = max((change.seq for change in changes if change.seq < read_step), default=0)
        if (at := bisect_left(reads, version_step)) == len(reads):
            return None
        read_step = max(read_step, reads[at])
        later = [next(group) for _, group in groupby((c for c in changes if c.seq > read_step), lambda c: c.command)]
        edits = [change for change in later if self._call_ids.get(change.command or -1) == edit.id] or [
            change
            for change in later
            if change.command is not None and path in self._edited.get(self._call_ids.get(change.command, ""), (path,))
        ][-max(1, self._edits_left[path]) :]
        if not edits or edits[0].old_digest == later[0].old_digest:
            return None
        why = f"{path} changed after the agent read it, and before the agent edited it"
        return Assessment(CONTRADICTED, why, (reads[at], later[0].seq, edits[0].seq), "read-missing", "med")


def _stem(word: str) -> str:
    """Normalise a word or path for loose matching: lower case, singular, and without `./` or a final slash."""
    return word.lower().removeprefix("./").rstrip("/").removesuffix("s") or word
