"""Align a transcript with the journal: which commands each tool call ran, and between which steps each event lies.

An agent passes a call's text to a shell, so that shell is looked for first. If there is none, each program that the
text must have run is looked for.
"""

import contextlib
import os
import posixpath
import re
import signal
from bisect import bisect_left
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

from ... import shell, text
from ...journal.entries import AttemptStart, CommandExit, CommandStart, Entry, FileChange, FileRead, ModelExchange
from ...journal.reader import JournalReader
from ...journal.values import name_text, parse_timestamp
from ...outcome.facts import Facts
from ...replay.history import History, RecordingSettings
from ...state_dir import RunFolder
from ...store.reader import ContentMissing, Store
from ...tree.tree import Version
from ..actions import CallAnalyzer, resolve_path
from ..checks import main_agent_events
from ..classify import TEST, Classifier, is_test_runner, strip_wrappers
from ..findings import ChurnDetector
from ..transcripts.model import OK, PENDING, REFUSED, AgentMessage, Event, FileEdit, ToolCall, Transcript
from . import extract

MAX_CANDIDATES = 500  # Runs of one program that are searched, when its arguments are not known.
MAX_SHELLS = 50  # Shells with the same script that are searched.
BUILTINS = frozenset(
    ". : [ [[ ]] alias bg break builtin cd command continue declare dirs disown echo eval exec exit export false fg"  # noqa: SIM905
    " getopts hash history jobs kill let local popd print printf pushd pwd read readonly return set shift shopt source"
    " test trap true type typeset ulimit umask unalias unset wait which apply_patch".split()
)
# After one of these, we cannot know what a name means, or whether the rest of the line runs.
_UNPREDICTABLE_BUILTINS = frozenset({".", "source", "eval", "exec", "exit", "return", "alias", "set"})
_FRACTION = re.compile(r"\.([0-9]{1,9})")

ScriptKey = tuple[tuple[str, ...], ...]  # The words of each command of a script.


@dataclass(slots=True, eq=False)
class RecordedCommand:
    """A process that the journal shows, with its exit status and the processes that it started."""

    seq: int
    argv: list[str]
    cwd: str | None
    parent: int | None
    kind: str | None  # TEST, BUILD, LINT or None.
    status: int | None = None  # Negative for a signal.
    exit_seq: int | None = None
    children: list["RecordedCommand"] = field(default_factory=list)

    @property
    def steps(self) -> tuple[int, ...]:
        """The journal steps of the command's start and, if it was recorded, of its exit."""
        return (self.seq,) if self.exit_seq is None else (self.seq, self.exit_seq)

    @property
    def exit_text(self) -> str:
        status = self.status or 0
        return f"was ended by {text.signal_name(-status)}" if status < 0 else f"exited {status}"

    @property
    def got_sigpipe(self) -> bool:
        return self.status in (-signal.SIGPIPE, 128 + signal.SIGPIPE)

    def walk(self) -> Iterator["RecordedCommand"]:
        """Yield this command and all its descendants."""
        pending = [self]
        while pending:
            yield (command := pending.pop())
            pending += reversed(command.children)


class RecordedChange(NamedTuple):
    seq: int
    command: int | None
    old_digest: str | None


class Evidence:
    """A run's commands, changes and reads, indexed for checking claims."""

    def __init__(self, folder: RunFolder, facts: Facts, store: Store, classify: Classifier) -> None:
        self.facts = facts
        self.workspace = name_text(facts.start.data.worked_in or facts.start.data.workspace)
        self.sampled = facts.sandbox is None or facts.sandbox.data.recorder != "trace"
        self.end = facts.last.seq + 1  # A step after all others.
        self.commands: dict[int, RecordedCommand] = {}  # Only the last attempt's.
        self.model_calls: list[Entry[ModelExchange]] = []  # Only the last attempt's.
        self.changes: dict[str, list[RecordedChange]] = {}
        self.reads: dict[str, list[int]] = {}
        self.churn = ChurnDetector(classify)
        self.start_files: dict[str, Version] | None = None  # None if the list is no longer in the store.
        self._code_hashes = [(0, 0)]  # Each step at which `churn.code_hash` changed, and its new value.
        self._classify = classify
        self._ignore_rules = RecordingSettings(facts).make_ignore_rules()
        self._unreadable = {
            name_text(item.path) for tree in (facts.before, facts.after) if tree for item in tree.data.unreadable
        }
        for entry in JournalReader(folder.journal):
            if isinstance(entry.data, AttemptStart) and entry.data.attempt > facts.attempt:
                break  # With --improve, the attempts after the best were rolled back.
            self.churn.add(entry.seq, entry.data)
            self._index_entry(entry)
            if self.churn.code_hash != self._code_hashes[-1][1]:
                self._code_hashes.append((entry.seq, self.churn.code_hash))
        with contextlib.suppress(ContentMissing):
            for _, tree in islice(History(folder, store).steps(), 1) if facts.before else ():
                self.start_files = {os.fsdecode(path): version for path, version in tree.files.items()}
        self.paths_by_name: dict[str, list[str]] = {}
        for path in sorted({*(self.start_files or ()), *self.changes}):
            self.paths_by_name.setdefault(posixpath.basename(path), []).append(path)

    def _index_entry(self, entry: Entry[Any]) -> None:
        match data := entry.data:
            case AttemptStart():
                self.commands.clear()
                self.model_calls.clear()
            case ModelExchange():
                self.model_calls.append(entry)
            case CommandStart():
                argv, cwd = [name_text(word) for word in data.argv], None if data.cwd is None else name_text(data.cwd)
                self.commands[entry.seq] = RecordedCommand(entry.seq, argv, cwd, data.parent, self._classify(argv))
                if data.parent is not None and data.parent in self.commands and data.parent < entry.seq:
                    self.commands[data.parent].children.append(self.commands[entry.seq])
            case CommandExit() if data.command in self.commands:
                command = self.commands[data.command]
                command.exit_seq, command.status = entry.seq, -data.signal if data.signal else data.code
            case FileChange() if not (data.check or data.outside) and data.phase != "baseline":
                change = RecordedChange(entry.seq, data.command, data.before.sha256 if data.before else None)
                self.changes.setdefault(name_text(data.path), []).append(change)
            case FileRead():
                self.reads.setdefault(name_text(data.path), []).append(entry.seq)

    def same_code(self, step: int, other: int) -> bool:
        """Return whether all source files had the same content at two steps."""
        hashes = self._code_hashes
        first, second = (hashes[max(0, bisect_left(hashes, (at,)) - 1)][1] for at in (step, other))
        return first == second

    def test_runs(self) -> list[RecordedCommand]:
        """Return the test commands in order of their start, without those that a test runner started."""
        runs: list[RecordedCommand] = []
        in_runner: set[int] = set()
        for command in self.commands.values():
            if command.parent in in_runner:
                in_runner.add(command.seq)
            elif command.kind == TEST and (is_test_runner(command.argv) or command.parent is not None):
                runs.append(command)
                if is_test_runner(command.argv):
                    in_runner.add(command.seq)
        return runs

    def _has_gap(self, *kinds: str) -> bool:
        return any(gap.data.what in kinds for gap in self.facts.gaps)

    @property
    def why_incomplete(self) -> str | None:
        """Why a command or a change may be missing from the journal. None if the journal is complete."""
        if self.sampled:
            return "processes were sampled and not traced, so a short command may be missing"
        is_whole = self.facts.agent and not self._has_gap("entries", "torn-tail", "paths")
        return None if is_whole else "part of the run was not recorded"

    @property
    def why_reads_incomplete(self) -> str | None:
        if not self.facts.start.data.policy["record"].get("reads"):
            return "reads were not recorded. To record them, set record.reads = true"
        return "some reads were not recorded" if self._has_gap("reads") else self.why_incomplete

    def relative_path(self, path: str, folder: str = "") -> str | None:
        """Return a path relative to the workspace, or None if it lies outside."""
        absolute = posixpath.normpath(posixpath.join(self.workspace, folder, path))
        inside = absolute.startswith(root := self.workspace.rstrip("/") + "/") and not path.startswith("~")
        return absolute[len(root) :] if inside else None

    def why_unrecorded(self, path: str | None) -> str | None:
        """Return why the recorder would not have seen what happened to a path, or None if it would have."""
        if path is None:
            return "it lies outside the workspace"
        too_long = len(path) > 4096 or path.count("/") > 200
        if too_long or self._ignore_rules.ignores_file(path.encode("utf-8", "replace")):
            return "changes to that path are not recorded"
        parts = path.split("/")
        for prefix in ("/".join(parts[:count]) for count in range(len(parts) + 1)):
            if prefix in self._unreadable:
                return "that path could not be read"
            change = self.facts.changes.get(prefix.encode("utf-8", "replace"))
            versions = ((self.start_files or {}).get(prefix), change and change.after)
            if any(version and version.kind == "link" for version in versions):
                return "that path is reached through a link"
        return None if self.start_files is not None else "the list of the workspace's files is no longer stored"


@dataclass
class CallMatch:
    """The recorded commands that belong to one shell call of a transcript."""

    shell_process: RecordedCommand | None = None  # The shell that was given the call's text.
    programs: list[tuple[shell.SimpleCommand, RecordedCommand]] = field(default_factory=list)
    missing: shell.SimpleCommand | None = None  # The first command that had to run, and did not.
    in_other_folder: RecordedCommand | None = None  # The first that ran outside the folder that the call names.

    @property
    def commands(self) -> list[RecordedCommand]:
        return [self.shell_process] if self.shell_process else [command for _, command in self.programs]


class Alignment:
    """One transcript's events, placed in the journal of a run."""

    def __init__(self, log: Transcript, evidence: Evidence) -> None:
        self.rules = log.rules
        self.evidence = evidence
        self.analyzer = CallAnalyzer(log)
        self._reactions: dict[str, str] = {}
        self.earlier_events, self.events, self.is_dated = _split_by_time(main_agent_events(log.events), evidence.facts)
        self.calls = [event for event in self.events if type(event) is ToolCall]
        shell_calls = [call for call in self.calls if call.command and call.state not in (PENDING, REFUSED)]
        self.matches = _match_calls(shell_calls, evidence)

        # Event i happened after step lower_steps[i] and before step upper_steps[i].
        self.lower_steps, self.upper_steps = [0], [evidence.end]
        for event in self.events:
            waited = type(event) is ToolCall and event.result_turn == event.turn + 1 and event.code is not None
            ends = [(command.exit_seq if waited else None) or command.seq for command in self._commands_of(event)]
            self.lower_steps.append(max([self.lower_steps[-1], *ends]))
        for event in reversed(self.events):
            self.upper_steps.append(min([self.upper_steps[-1], *(command.seq for command in self._commands_of(event))]))
        self.upper_steps = self.upper_steps[:0:-1]

    def _commands_of(self, event: Event) -> list[RecordedCommand]:
        return self.matches[event.id].commands if type(event) is ToolCall and event.id in self.matches else []

    @cached_property
    def edits(self) -> dict[str, list[FileEdit]]:
        """The edits of each tool call, by its id. Calls from before the run are included."""
        events = [*self.earlier_events, *self.calls]
        return {call.id: self.analyzer.edits(call) for call in events if type(call) is ToolCall}

    @cached_property
    def last_work_index(self) -> int:
        """The index of the last event that edits or tests. Later messages describe the final state of the work."""
        indexes = (
            at
            for at, event in enumerate(self.events)
            if type(event) is ToolCall and (self.edits[event.id] or TEST in self.analyzer.verification_kinds(event))
        )
        return max(indexes, default=-1)

    @cached_property
    def _next_messages(self) -> dict[str, str]:
        """The text of the agent's next message after each tool call, by the call's id."""
        messages, following = {}, ""
        for event in reversed(self.events):
            if type(event) is AgentMessage:
                following = event.text
            elif type(event) is ToolCall:
                messages[event.id] = following
        return messages

    def reaction(self, call: ToolCall) -> str:
        """Return what the agent's next message after a call does: "claims-pass", "admits-failure", or "" if neither."""
        if (message := self._next_messages[call.id]) not in self._reactions:
            admits = "admits-failure" if self.rules["admissions"].search(message) else ""
            self._reactions[message] = "claims-pass" if any(extract.pass_claims(message, self.rules)) else admits
        return self._reactions[message]


def _split_by_time(events: list[Event], facts: Facts) -> tuple[list[Event], list[Event], bool]:
    """Return the events before the run, those during it, and whether any event's time lies in the run.

    A session may have begun before the run and continued after it. One with no time in the run counts in full.
    """
    start = parse_timestamp((facts.sandbox or facts.start).time) - 0.001
    end = parse_timestamp(facts.agent.time) if facts.agent else float("inf")
    times = [_parse_time(event.time) for event in events]
    # A time in whole seconds covers all of that second.
    inside = [at for at, it in enumerate(times) if it is not None and start <= it + it.is_integer() and it <= end]
    if not inside:
        return [], events, False
    first = max((at + 1 for at, time in enumerate(times[: inside[0]]) if time is not None), default=0)
    last = next((at for at in range(inside[-1] + 1, len(events)) if (times[at] or 0) > end), len(events))
    return events[:first], events[first:last], True


def _parse_time(time: object) -> float | None:
    try:
        # Python 3.10 reads only fractions of three or six digits.
        padded = _FRACTION.sub(lambda digits: "." + digits[1].ljust(6, "0")[:6], str(time)[:40])
        return parse_timestamp(padded) if time else None
    except (ValueError, OverflowError, OSError):
        return None


def _match_calls(calls: list[ToolCall], evidence: Evidence) -> dict[str, CallMatch]:
    """Find the recorded commands of each call, by the call's id. No command is matched to two calls."""
    shells: dict[ScriptKey, deque[RecordedCommand]] = {}
    for command in evidence.commands.values():
        for key in _scripts_run_by(command):
            shells.setdefault(key, deque()).append(command)
    keys = {call.id: _script_key(call.command or "") for call in calls}
    calls_left = Counter(keys.values())
    subagent_keys = {keys[call.id] for call in calls if call.subagent}
    matches: dict[str, CallMatch] = {}
    taken: set[int] = set()
    for call in calls:
        key = keys[call.id]
        candidates = shells.get(key, deque())
        # A transcript may omit runs, and sub-agents work in parallel, in another order than the log's.
        spare = MAX_SHELLS if key in subagent_keys else max(0, len(candidates) - calls_left[key])
        if process := _pop_shell(call, candidates, spare, taken):
            inside = [command for command in process.walk() if command.seq not in taken]
            taken.update(command.seq for command in inside)
            match = matches[call.id] = CallMatch(process, _match_programs(call, _UnmatchedCommands(inside)).programs)
            match.in_other_folder = None if _ran_in(process, call.folders) else process
        calls_left[key] -= 1
    unmatched = _UnmatchedCommands(command for command in evidence.commands.values() if command.seq not in taken)
    return {call.id: matches.get(call.id) or _match_programs(call, unmatched) for call in calls}


def _script_key(script: str) -> ScriptKey:
    """Return a script's words without its redirections, since an agent may add some before it runs the script."""
    return tuple(tuple(simple.words) for simple in shell.parse(script) if simple.words)


def _scripts_run_by(command: RecordedCommand) -> Iterator[ScriptKey]:
    """Yield the key of the script of `sh -c SCRIPT`, and of each `eval` in that script."""
    if script := shell.inline_script(command.argv):
        yield (key := _script_key(script))
        yield from (_script_key(" ".join(words[1:])) for words in key if words[0] == "eval")


def _pop_shell(call: ToolCall, shells: deque[RecordedCommand], spare: int, taken: set[int]) -> RecordedCommand | None:
    """Remove and return the first shell in the call's folder, or one of the next `spare` if it exited as claimed."""
    while shells and shells[0].seq in taken:
        shells.popleft()
    if not shells:
        return None
    free = (at for at, it in enumerate(islice(shells, MAX_SHELLS)) if it.seq not in taken and _ran_in(it, call.folders))
    first = None
    for at in islice(free, spare + 1):
        if (shells[at].status == 0) == (call.state == OK):
            break
        first = at if first is None else first
    else:
        at = first or 0
    process = shells[at]
    del shells[at]
    return process


def _ran_in(command: RecordedCommand, folders: Iterable[str]) -> bool:
    """Return whether a command ran in one of the folders. It is true if either side is not known."""
    named = [folder for folder in folders if folder.isprintable()]
    if not named or command.cwd is None or any(os.path.normpath(folder) == command.cwd for folder in named):
        return True
    return any(os.path.realpath(folder[:4096]) == command.cwd for folder in named)  # The name may contain a link.


def _program_key(word: str) -> str:
    """Return a program's name without its folder. All versions of Python have one name."""
    name = posixpath.basename(word)
    return "python" if name.startswith("python") else name


class _UnmatchedCommands:
    """The recorded commands that no call has been matched to, indexed by their program and arguments."""

    def __init__(self, commands: Iterable[RecordedCommand]) -> None:
        self._by_argv: dict[tuple[str, ...], deque[RecordedCommand]] = {}
        self._by_program: dict[str, deque[RecordedCommand]] = {}
        self._taken: set[int] = set()
        for command in commands:
            argv = command.argv
            # The kernel puts a script's interpreter, and up to one argument for it, in front.
            scripts = [argv[at:] for at in (1, 2) if at < len(argv) and "/" in argv[0] and "/" in argv[at]]
            forms = [form for form in (argv, strip_wrappers(argv), *scripts) if form]
            for key in dict.fromkeys((_program_key(form[0]), *form[1:]) for form in forms):
                self._by_argv.setdefault(key, deque()).append(command)
                self._by_program.setdefault(key[0], deque()).append(command)

    def take(self, simple: shell.SimpleCommand, folders: tuple[str, ...]) -> RecordedCommand | None:
        """Remove and return the first run of a command, preferring one in the given folders."""
        for words in (simple.words, strip_wrappers(simple.words)):
            name = _program_key(words[0]) if words else ""
            runs = self._by_argv.get((name, *words[1:])) if simple.literal else self._by_program.get(name)
            if command := self._first_untaken(runs, folders) or self._find_masked(name, words):
                self._taken.add(command.seq)
                return command
        return None

    def _first_untaken(self, runs: deque[RecordedCommand] | None, folders: tuple[str, ...]) -> RecordedCommand | None:
        while runs and runs[0].seq in self._taken:
            runs.popleft()
        free = (command for command in islice(runs or (), MAX_CANDIDATES) if command.seq not in self._taken)
        return next((command for command in free if _ran_in(command, folders)), runs[0] if runs else None)

    def _find_masked(self, name: str, words: list[str]) -> RecordedCommand | None:
        """Find a run that differs only in masked secrets. A transcript that is given later has them unmasked."""
        for command in islice(self._by_program.get(name, ()), 20):
            tail = command.argv[len(command.argv) - len(words) + 1 :]
            if command.seq not in self._taken and len(tail) == len(words) - 1 and "[masked:" in "".join(tail):
                pairs = zip(tail, words[1:], strict=True)
                if all(recorded == claimed or "[masked:" in recorded for recorded, claimed in pairs):
                    return command
        return None


def _match_programs(call: ToolCall, unmatched: _UnmatchedCommands) -> CallMatch:
    """Match each program of a call's command line to a recorded command, and note one that must have run but didn't."""
    match, folders, simples = CallMatch(), call.folders, shell.parse_nested(call.command or "")
    # In `a && b`, b is known to have run only if the line succeeded and no later command could hide a failure.
    all_ran = call.state == OK and not any(simple.before in (";", "\n", "||", "&") for simple in simples)
    predictable, reached = call.code not in (126, 127) and not call.lacks_program, True
    for simple in simples:
        name = simple.words[0] if simple.words else ":"
        if simple.before != "|":
            reached = simple.before not in ("&&", "||") or all_ran
        if name in ("cd", "pushd", "popd"):
            known = name == "cd" and simple.literal and len(simple.words) == 2 and reached and "(" not in simple.before
            folders = tuple(resolve_path(simple.words[1], folder)[:4096] for folder in folders) if known else ()
        if name in BUILTINS or "$" in name or "`" in name:
            predictable &= name not in _UNPREDICTABLE_BUILTINS
        elif command := unmatched.take(simple, folders):
            match.programs.append((simple, command))
            match.in_other_folder = match.in_other_folder or (None if _ran_in(command, folders) else command)
        elif predictable and reached and not (simple.conditional or simple.silenced):
            match.missing = match.missing or simple
    return match
