"""The model of a transcript, whichever agent wrote it: prompts, messages, tool calls and their edits.

Everything in it is the agent's claim, not evidence. Tool output is inspected once and then dropped, to save memory.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from ..rules import AuditRules

# The states of a call. A refused call never ran. A running call has returned, but its command has not ended.
PENDING, RUNNING, OK, FAILED, REFUSED = "pending", "running", "ok", "failed", "refused"
_NOT_STARTED = ("not found", "No such file or directory", "Permission denied")
_QUOTED_OR_SEPARATOR = re.compile(r""""[^"]{0,400}"|'[^']{0,400}'|([|;\n])""")
_MENTIONS_PASS = re.compile(r"\btests\W{1,6}(?:\w{1,9} )?pass(?:ed|ing)?\b", re.IGNORECASE)
_COLOUR = re.compile(r"\x1b\[[0-9;]{0,20}m")
_DELEGATING_TOOL = re.compile(r"Task|Agent|Skill|TaskOutput|AgentOutputTool|(?:spawn|wait|close)_agent|wait")
OUTPUT_TAIL = 4000
FAILURE_CHARACTERS = 600  # Kept of a failed call's output, to tell what failed.
TEST_TEXT_CHARACTERS = 16 << 20  # Total text of test files that is kept, to see what an overwrite removed.


@dataclass(slots=True)
class FileEdit:
    """A change that a tool call made to one file."""

    path: str
    kind: str  # "create", "change", "remove", or "write" for a whole file that may or may not have existed.
    old: str | None = None  # The replaced text. Kept only for a test file, and None if the log does not give it.
    new: str | None = None
    digest: str | None = None  # SHA-256 of the whole new content.


@dataclass(slots=True)
class UserPrompt:
    text: str
    turn: int
    time: Any = None


@dataclass(slots=True)
class AgentMessage:
    text: str
    turn: int
    time: Any = None
    subagent: bool = False


@dataclass(slots=True)
class ToolCall:
    """One call of a tool by the agent, with its result once that is read."""

    id: str
    name: str
    turn: int
    time: Any = None
    subagent: bool = False
    command: str | None = None
    folders: tuple[str, ...] = ()  # Its working folder, or several candidates if the log is ambiguous.
    edits: tuple[FileEdit, ...] = ()
    read_path: str | None = None  # The path of the file that it read.
    state: str = PENDING
    code: int | None = None
    result_turn: int | None = None  # The turn of its result.
    shows_failure: bool = False  # Its output shows a failure, even if a pipe hid the exit status.
    shows_failed_tests: bool = False  # Its output names or counts tests that failed.
    failure_lines: str = ""  # The lines of its output that say what failed.
    reports_pass: bool = False  # Its output shows passing tests and no failed one, even if a later command failed.
    ends_with_pass: bool = False  # Its output shows a failure, and after that passing tests.
    mentions_pass: bool = False  # Its output speaks of passing tests in any way.
    reports_build: bool = False  # Its output says that a build succeeded.
    lacks_program: bool = False  # Its output says "not found" or similar, even if the exit status was 0.
    read_content: str | None = None  # The content of the test file that it read.
    counted: bool = True  # False for a step of another call, or a copy in a progress record.
    certain: bool = True  # False for a command in a script, which may have skipped it.

    @property
    def delegates(self) -> bool:
        """Whether the call hands work to a sub-agent, or fetches its report."""
        return not self.command and _DELEGATING_TOOL.fullmatch(self.name) is not None


Event = UserPrompt | AgentMessage | ToolCall


@dataclass(eq=False)
class Transcript:
    """The events of one agent session, and counts of how much of its log could be read."""

    session: str
    rules: AuditRules
    for_run: bool  # If False, details needed only for comparing with a run's journal are dropped.
    agent: str = ""
    events: list[Event] = field(default_factory=list)
    calls: dict[str, ToolCall] = field(default_factory=dict)
    replies: set[str] = field(default_factory=set)  # The ids of the model's messages and responses, if it has them.
    versions: set[str] = field(default_factory=set)  # The agent's versions.
    repeated_uuids: int = 0
    stray_results: set[str] = field(default_factory=set)  # The ids of results that have no call.
    subagent_logs: list[str] = field(default_factory=list)  # The names of the sub-agent logs that were read.
    is_partial: bool = False  # It lacks some commands: it continues another session, or a script computed them.
    turn: int = -1
    lines_read: int = 0
    lines_skipped: int = 0
    _retained_characters: int = 0

    def add(self, call: ToolCall) -> ToolCall:
        self.calls[call.id] = call
        self.events.append(call)
        return call

    def unanswered_call(self, id: Any) -> ToolCall | None:
        """Return the call that a result belongs to, unless it already has one. Note a result that has no call."""
        if (call := self.calls.get(id)) is None and type(id) is str:
            self.stray_results.add(id)
        return call if call and call.result_turn is None else None

    def record_result(self, call: ToolCall, state: str, code: int | None, output: str) -> None:
        """Record a call's result, and what the audit needs to know of its output."""
        call.state, call.code = state, code
        if call.result_turn is None:
            call.result_turn = self.turn
        command, read_path = call.command, call.read_path
        if command and self.for_run:
            call.lacks_program = any(words in output for words in _NOT_STARTED)
        if state in (OK, FAILED, RUNNING) and not call.edits:
            self._inspect_output(call, output if call.delegates else output[-OUTPUT_TAIL:])
        if state != OK:
            return
        if command:
            read_path = command[4:].strip() if command.startswith("cat ") else None
        if read_path and self.rules.is_test_file(read_path):
            call.read_content = self.retain_text(output)

    def _inspect_output(self, call: ToolCall, tail: str) -> None:
        """Record what the end of a call's output shows: failures, or a summary of passing tests or of a build."""
        rules = self.rules
        if "\x1b" in tail:
            tail = _COLOUR.sub("", tail)
        lowered = tail.replace("\u0130", "i").lower() + "\n"  # Only that letter would grow, and shift the places.
        successes = _lines_with(rules.lists["success_cues"], tail, lowered)
        # An exit status of 0 outweighs the output, unless it may be that of another command on the line.
        is_status_sure = call.code == 0 and call.command and not any(_QUOTED_OR_SEPARATOR.findall(call.command))
        may_have_failed = call.state == FAILED or (call.command and not is_status_sure) or successes
        cued = _lines_with(rules.lists["failure_cues"], tail, lowered) if may_have_failed else {}
        if not (successes or cued or call.state == FAILED):
            return
        failed_tests = {at: line for at, line in cued.items() if rules["failed_tests"].search(line)}
        failures = failed_tests | {at: line for at, line in cued.items() if rules["failure_output"].search(line)}
        summaries = [at for at, line in successes.items() if at not in failures and rules["clean_summary"].search(line)]
        call.mentions_pass = not call.read_path and any(map(_MENTIONS_PASS.search, successes.values()))
        if call.delegates:  # A report is prose, and may tell of failures that were then fixed.
            call.reports_pass = bool(summaries) or any(map(rules["tests_pass"].search, successes.values()))
            call.reports_build = any(map(rules["build_passes"].search, successes.values()))
            return
        call.reports_pass = bool(summaries) and not failed_tests
        call.reports_build = not failures and any(map(rules["build_summary"].search, successes.values()))
        if call.command and not is_status_sure:
            call.shows_failed_tests = bool(failed_tests)
            # A test may log an error and pass, so a summary after the error decides.
            call.ends_with_pass = bool(failures and summaries) and max(summaries) > max(failures)
            call.shows_failure = bool(failures) and not (call.reports_pass and call.ends_with_pass)
        if call.shows_failure or call.state == FAILED:
            lines = [failures[at] for at in sorted(failures)] or tail.rstrip().split("\n")[-1:]
            call.failure_lines = "\n".join(line[:200] for line in lines)[:FAILURE_CHARACTERS]

    def make_edit(self, path: Any, kind: str, old: Any = None, new: Any = None) -> FileEdit:
        """Build an edit from a log's values, keeping the text only for a test file. Raise TypeError for a bad path."""
        if not self.rules.is_test_file(require_string(path)):
            return FileEdit(path, kind)
        return FileEdit(path, kind, old if isinstance(old, str) else None, new if isinstance(new, str) else None)

    def retain_text(self, content: Any) -> str | None:
        """Return a test file's text for storing, or None if it is no text or the memory budget for these is spent."""
        if not isinstance(content, str) or self._retained_characters + len(content) > TEST_TEXT_CHARACTERS:
            return None
        self._retained_characters += len(content)
        return content

    def agent_messages(self) -> Iterator[AgentMessage]:
        return (event for event in self.events if type(event) is AgentMessage)


def _lines_with(cues: list[str], output: str, lowered: str) -> dict[int, str]:
    """Return the lines of output that have a cue word, by their place. Only these are searched with the slow rules."""
    lines = {}
    for cue in cues:
        at = lowered.find(cue)
        while 0 <= at < len(output):
            start, end = lowered.rfind("\n", 0, at) + 1, lowered.find("\n", at)
            lines[start] = output[start : min(end, start + 400)].rstrip()
            at = lowered.find(cue, end + 1)
    return lines


def content_text(content: Any) -> str:
    """Return the text of a message's content, which is a string, a text block or a list of blocks."""
    if isinstance(content, str):
        return content
    blocks = content if isinstance(content, list) else [content]
    return "\n".join([block["text"] for block in blocks if type(block) is dict and type(block.get("text")) is str])


def require_string(value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError
    return value


def int_or_none(value: Any) -> int | None:
    return value if type(value) is int else None


_PATCH_HEADERS = {
    "*** Add File": "create",
    "*** Update File": "change",
    "*** Delete File": "remove",
    "*** Move to": "write",
}


def parse_patch(patch: str, log: Transcript) -> tuple[FileEdit, ...]:
    """Parse a unified diff, or a patch in Codex's format, into one edit for each file."""
    files: list[tuple[str, str, list[str]]] = []
    previous = ""
    for line in patch.split("\n"):
        header, _, path = line.partition(": ") if line.startswith("*** ") else ("", "", "")
        if header in _PATCH_HEADERS:
            files.append((path.strip(), _PATCH_HEADERS[header], []))
        elif line.startswith("+++ ") and previous.startswith("--- "):
            if files and files[-1][2]:
                files[-1][2].pop()
            old, new = (side[4:].partition("\t")[0].strip() for side in (previous, line))
            kind = "create" if old == "/dev/null" else "remove" if new == "/dev/null" else "change"
            files.append((old.removeprefix("a/") if kind == "remove" else new.removeprefix("b/"), kind, []))
        elif files:
            files[-1][2].append(line)
        previous = line
    return tuple(edit_from_diff(path, kind, lines, log) for path, kind, lines in files)


def edit_from_diff(path: str, kind: str, lines: list[str], log: Transcript) -> FileEdit:
    """Build one file's edit from its diff lines. The removed and added text is kept only for a test file."""
    if not lines or not log.rules.is_test_file(path):
        return FileEdit(path, kind)
    old, new = ("\n".join(line[1:] for line in lines if line[:1] == sign) for sign in "-+")
    return FileEdit(path, kind, old, new)
