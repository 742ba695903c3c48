"""A journal as a tree of steps: each command, and under it what it started, changed and printed."""

import os
import re
import signal
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from msgspec import UNSET

from .. import limits, text
from ..journal import entries
from ..journal.entries import AgentExit, AnyEntry, CheckResult, CommandExit, CommandStart, FileChange
from ..journal.values import Json, from_name, name_text, parse_timestamp
from ..outcome.facts import request_destination
from ..outcome.improvement import describe_figure, describe_result


def describe_exit(data: entries.ExitStatus | CommandExit | AgentExit) -> str:
    """Describe how a process ended, such as "exit 1" or "SIGKILL"."""
    if data.signal is not None:
        return text.signal_name(data.signal)
    return "ended" if data.code is None else f"exit {data.code}"


def _describe_change(data: FileChange) -> tuple[str, Json]:
    before, after = data.before, data.after
    kind = "added" if before is None else "removed" if after is None else "changed"
    baseline = data.phase == "baseline"
    notes = [
        before and after and before.sha256 == after.sha256 and f"mode {before.mode:o} to {after.mode:o}",
        after and after.kind == "link" and "link",
        after and not after.stored and "content not stored",
        data.check and f"by {'the baseline of' if baseline else 'the check'} {name_text(data.check)}",
        data.found_later and ("changed after the crash" if data.after_death else "found after the crash"),
    ]
    note = ", ".join(note for note in notes if note)
    description = text.shorten(name_text(data.path), 500) + (f" ({note})" if note else "")
    return description, {"change": kind, "path": data.path, "command": data.command}


def _event_details(entry: AnyEntry) -> Json:
    """Return an event's JSON fields. `log` names the file with the end of a failed check's output."""
    details: Json = {"type": entry.type, "log": None}
    match data := entry.data:
        case CheckResult(phase="final", status="failed" | "void") if data.output and data.output.parts:
            details["log"] = data.output.parts[-1].name
        case entries.NetworkRequest():
            details |= {"place": request_destination(data), "allowed": data.allowed}
        case entries.ModelExchange():
            details |= {"model": data.model, "usage": entries.dump(data.usage), "ended": data.ended}
    return details


def _describe_request(data: entries.NetworkRequest) -> str:
    why = name_text(data.why or "")
    if not data.allowed:
        return f"refused: {request_destination(data)}{':' * (data.via == 'gateway')} {why}".rstrip()
    verb = "connecting to" if data.via == "direct" else "reached"
    return f"{request_destination(data)} {why}" if why else f"{verb} {request_destination(data)}"


def _describe_model_call(data: entries.ModelExchange) -> str:
    usage, ended = data.usage, data.ended
    parts = [
        ended != "complete" and f"{ended.replace('-', ' ')} ({text.shorten(name_text(data.error or ''), 120)})",
        usage and f"{usage.input_tokens:,} tokens in, {usage.output_tokens:,} out",
        data.ms is not UNSET and text.duration(data.ms / 1000),
    ]
    return f"called {name_text(data.model or 'a model')}: {', '.join(part for part in parts if part)}".rstrip(": ")


def _describe_entry(entry: AnyEntry) -> tuple[str, bool] | None:
    """Return a short description and whether it is a failure, or None for an entry that a timeline omits."""
    match data := entry.data:
        case entries.RunStart():
            where = f"{name_text(data.workspace)} on {name_text(data.host)}"
            return f"run {data.run} started {entry.time[:19].replace('T', ' ')} UTC in {where}", False
        case entries.HoldEvent():
            what = f"GPU {data.gpu.index}" if data.gpu else name_text(data.resource)
            return f"{'took' if isinstance(data, entries.HoldAcquire) else 'released'} {what}", False
        case entries.TreeSnapshot():
            return f"snapshot {data.phase}: read {data.read:,} of {text.count(data.found, 'file')}", False
        case AgentExit():
            how = "" if data.ended == "exit" else f" ({data.ended})"
            return f"the agent ended: {describe_exit(data)}{how}", data.code != 0 or bool(how)
        case entries.AttemptStart():
            return f"attempt {data.attempt}", False
        case entries.ImproveStart():
            return f"{name_text(data.key)} is {describe_figure(data.values)} at the start", False
        case entries.AttemptResult():
            return f"attempt {data.attempt}: {describe_result(data)}", False
        case entries.AttemptRollback():
            return f"{'some' if data.left else 'the'} files were rolled back to step {data.to}", bool(data.left)
        case entries.ImproveEnd():
            return "no further attempt", False
        case CheckResult() if data.method == "collect" and data.status == "passed" and data.tests:
            # None of them was run, so none has passed.
            return f"baseline of {name_text(data.name)}: found {text.count(data.tests.discovered, 'test')}", False
        case CheckResult():
            final, why = data.phase == "final", f" ({name_text(data.reason)})" if data.reason else ""
            description = f"{'check' if final else 'baseline of'} {name_text(data.name)}: {data.status}{why}"
            return description, final and data.status in ("failed", "void")
        case entries.MetricResult():
            why = f" ({name_text(data.reason)})" if data.reason else ""
            return f"metric {name_text(data.key)}: {data.status}{why}", data.status != "passed"
        case entries.ArtifactChange():
            return f"check {name_text(data.check)} changed the artifact {name_text(data.path)}", True
        case entries.GuardDenied():
            return f"refused: {data.action} {name_text(data.target or '')}", True
        case entries.NetworkRequest():
            return _describe_request(data), not data.allowed or bool(data.why)
        case entries.ModelExchange():
            return _describe_model_call(data), data.ended != "complete"
        case entries.AuditFinding():
            return f"{data.severity.upper()}: {name_text(data.message)}", data.severity == "high"
        case entries.RecordGap():
            path = f": {text.printable(from_name(data.path))}" if data.path else ""
            return f"gap: {name_text(data.why)}{path}", False
        case entries.RunStop():
            return f"stopped early: {name_text(data.message)}", True
        case entries.RunEnd():
            return f"outcome: {data.outcome}", data.outcome not in ("passed", "review", "unchecked")
    return None


def _word_set(line: str) -> frozenset[str]:
    return frozenset(line.split())


# Housekeeping is what an agent runs only to look around. It is folded unless it fails or changes a file.
# For the test commands, exit status 1 means "no", which is not a failure.
TEST_COMMANDS = _word_set("grep egrep fgrep rg ag which test [ cmp diff pgrep")
READ_ONLY_COMMANDS = _word_set(
    "ls cat head tail wc find fd tree stat file pwd dirname basename realpath readlink sort uniq cut tr sed awk nl"
    " uname id whoami hostname date locale printenv getconf nproc tty stty tput ps du df true"
)
# These are housekeeping if every command that they start is.
WRAPPERS = _word_set("sh bash dash zsh env xargs timeout nice")
GIT_TEST_COMMANDS = _word_set("rev-parse config check-ignore symbolic-ref merge-base show-ref grep")
GIT_READ_ONLY_COMMANDS = _word_set(
    "status diff log show ls-files ls-tree cat-file rev-list describe blame for-each-ref"
)


def _as_typed(argv: list[bytes]) -> list[bytes]:
    """Return an installed Python command without the two long paths that its start puts first, as in `pytest -q`."""
    start = re.match(rb"/[^\0]*/python[\d.]*\0(?:-[EIsP]+\0)?/[^\0]*/bin/(?=[^/\0]+(?:\0|$))", line := b"\0".join(argv))
    return line[start.end() :].split(b"\0") if start else argv


def _housekeeping_name(argv: list[bytes]) -> str | None:
    """Return the name under which a command is folded, or None if it is not housekeeping."""
    name = os.fsdecode(os.path.basename(argv[0])) if argv else ""
    if name == "git":
        words = iter(map(os.fsdecode, argv[1:]))
        for word in words:
            if word in ("-c", "-C"):
                next(words, None)
            elif not word.startswith("-"):
                writes = word == "config" and len([w for w in words if not w.startswith("-")]) > 1
                return f"git {word}" if word in GIT_TEST_COMMANDS | GIT_READ_ONLY_COMMANDS and not writes else None
    return name if name in TEST_COMMANDS or name in READ_ONLY_COMMANDS or name in WRAPPERS else None


def _is_failure(housekeeping: str | None, code: int | None, signal_number: int | None) -> bool:
    if signal_number is not None:
        return signal_number != signal.SIGPIPE  # SIGPIPE only means that its reader stopped early.
    name = housekeeping or ""
    is_test = name in TEST_COMMANDS or name.removeprefix("git ") in GIT_TEST_COMMANDS
    return bool(code) and not (is_test and code == 1)


MAX_TEXT_CHARACTERS = 2000
MIN_MERGED_WRITES = 3
LOG_NAME = re.compile(rb"\.(log|jsonl|ndjson|csv|tsv|out|err)$|tfevents|(^|[/_.-])logs?([/_-]|\.txt$|$)")
MAX_DEPTH = limits.MAX_FOLDER_DEPTH


@dataclass(slots=True)
class Step:
    """One row of a timeline."""

    seq: int
    time: float
    kind: str  # command, ended, change, output, folded or event
    label: str = ""
    depth: int = 0
    failed: bool = False
    details: Json = field(default_factory=dict)
    children: "list[Step]" = field(default_factory=list)
    housekeeping: str | None = None  # For a command that only reads, the name under which it is folded.
    path: bytes | None = None
    shown: bool = False  # Whether `Timeline.take` has returned it.


class Timeline:
    """Builds steps from entries as they are added, so that a live run can be followed."""

    def __init__(self) -> None:
        self._new: list[Step] = []
        self._commands: dict[int | None, Step] = {}
        self._running: dict[int, Step] = {}
        self._workspace = ""
        self._output = 0
        self._last = Step(0, 0, "event")

    def add(self, entry: AnyEntry) -> None:
        """Turn the journal's next entry into a step, nested under its command if it has one."""
        data = entry.data
        step = self._last = Step(entry.seq, parse_timestamp(entry.time), "event")
        if isinstance(data, entries.RunStart):
            self._workspace = name_text(data.worked_in or data.workspace)
        if isinstance(data, entries.SubmittedFiles) and data.worked_in:
            self._workspace = name_text(data.worked_in)
        if isinstance(data, CommandStart):
            self.add_output(data.output, data.writers or ())
            self._add_command(step, data)
        elif isinstance(data, CommandExit):
            self.add_output(data.output, data.writers or ())
            self._end_command(step, data)
        elif isinstance(data, FileChange):
            step.kind, step.path = "change", from_name(data.path)
            step.label, step.details = _describe_change(data)
            self._nest_under_command(step, self._commands.get(data.command))
        else:
            if isinstance(data, AgentExit) and data.output:
                self.add_output(data.output.size)
            if description := _describe_entry(entry):
                step.label, step.failed = text.shorten(description[0], MAX_TEXT_CHARACTERS), description[1]
                step.details = _event_details(entry)
                self._nest_under_command(step, self._commands.get(entries.command_step(data)))

    def add_output(self, size: int, writers: Sequence[int] = ()) -> None:
        """Note that the output has reached `size`. `writers` are the commands that may have printed the new part."""
        if size > self._output:
            step = Step(self._last.seq, self._last.time, "output", details={"from": self._output, "to": size})
            known = [self._commands[seq] for seq in writers if seq in self._commands]
            self._nest_under_command(step, self._find_printer(known or list(self._running.values())))
            self._output = size

    def _find_printer(self, candidates: list[Step]) -> Step | None:
        """Return the innermost candidate. If several ran side by side, return the command that started them all."""
        if len(candidates) < 2:
            return next(iter(candidates), None)
        lineages = [self._lineage(command) for command in candidates[-MAX_DEPTH:]]
        outer = {seq for lineage in lineages for seq in lineage[:-1]}
        levels = zip(*(lineage for lineage in lineages if lineage[-1] not in outer), strict=False)
        shared = [level[0] for level in levels if len(set(level)) == 1]
        return self._commands[shared[-1]] if shared else None

    def _lineage(self, command: Step) -> list[int]:
        """Return the steps of a command's ancestors, the outermost first, and then its own."""
        lineage = [command.seq]
        while len(lineage) < MAX_DEPTH and (parent := self._commands.get(command.details["parent"])):
            lineage.append((command := parent).seq)
        return lineage[::-1]

    def _add_command(self, step: Step, data: CommandStart) -> None:
        argv = _as_typed([from_name(word) for word in data.argv[:MAX_TEXT_CHARACTERS]])
        step.kind, step.housekeeping = "command", _housekeeping_name(argv)
        step.label = text.shorten(text.command_line(word[:MAX_TEXT_CHARACTERS] for word in argv), MAX_TEXT_CHARACTERS)
        folder = name_text(data.cwd or "")
        if (folder + "/").startswith(self._workspace + "/"):
            folder = os.path.relpath(folder, self._workspace)
        step.details = {"folder": folder[:MAX_TEXT_CHARACTERS], "status": "no end recorded", "parent": data.parent}
        self._nest_under_command(step, self._commands.get(data.parent))
        self._commands[step.seq] = self._running[step.seq] = step

    def _end_command(self, step: Step, data: CommandExit) -> None:
        if (command := self._running.pop(data.command, None)) is None:
            return
        command.failed = _is_failure(command.housekeeping, data.code, data.signal)
        command.details |= {
            "status": describe_exit(data),
            "code": data.code,
            "signal": data.signal,
            "exit_seq": step.seq,
            "seconds": round(step.time - command.time, 3),
        }
        if command.shown:
            step.kind, step.label, step.failed, step.details = "ended", command.label, command.failed, command.details
            step.depth = command.depth
            self._new.append(step)

    def _nest_under_command(self, step: Step, command: Step | None) -> None:
        step.depth = min(command.depth + 1, MAX_DEPTH) if command else 0
        (command.children if command and not command.shown and step.depth < MAX_DEPTH else self._new).append(step)

    def take(self, *, live: bool) -> list[Step]:
        """Return the steps that are new since the last call."""
        taken, self._new = self._new, []
        for step in self._running.values():
            step.details["status"] = "running" if live else "no end recorded"
        for step in flatten(taken):
            step.shown = True
        return taken


def flatten(steps: list[Step]) -> Iterator[Step]:
    """Yield each step followed by all its descendants."""
    stack = steps[::-1]
    while stack:
        yield (step := stack.pop())
        stack += step.children[::-1]


def select(steps: list[Step], wanted: Callable[[Step], bool], *, with_own: bool) -> list[Step]:
    """Keep the wanted steps and their ancestors. `with_own` also keeps a wanted command's output and changes."""
    kept = []
    for step in steps:
        own = with_own and wanted(step)
        chosen = {id(child) for child in select(step.children, wanted, with_own=with_own)}
        step.children = [child for child in step.children if id(child) in chosen or (own and child.kind != "command")]
        if wanted(step) or step.children:
            kept.append(step)
    return kept


def fold(steps: list[Step], max_changes: int) -> list[Step]:
    """Collapse each series of housekeeping commands, and of changes or requests after the first few, into one step."""
    folded: list[Step] = []
    changes = requests = 0
    for step in merge_repeated_writes(_without_temporary_files(steps)):
        changes = changes + 1 if step.kind == "change" else 0
        requests = requests + 1 if "place" in step.details and not step.failed else 0
        if step.depth and _is_housekeeping(step):
            inner = [command for command in flatten([step]) if command.kind == "command"]
            _add_to_folded_step(folded, step, "commands", [command.housekeeping or "" for command in inner])
        elif changes > max_changes:
            _add_to_folded_step(folded, step, "changes", [step.details["change"]])
        elif requests > max_changes:
            _add_to_folded_step(folded, step, "requests", [step.details["place"]])
        else:
            step.children = fold(step.children, max_changes)
            folded.append(step)
    return folded


def merge_repeated_writes(steps: list[Step]) -> list[Step]:
    """Replace repeated writes to one file among these steps by the first of them, with their number.

    A command that did some work separates the writes before it from those after, unless the file is a log.
    """
    series: list[list[Step]] = []
    logs: dict[bytes, list[Step]] = {}
    others: dict[bytes, list[Step]] = {}
    for step in steps:
        if step.path is None:
            if step.kind != "output" and not _is_housekeeping(step):
                others.clear()
            continue
        ongoing = logs if LOG_NAME.search(step.path) else others
        if step.details["change"] == "removed":
            ongoing.pop(step.path, None)
        elif step.path in ongoing:
            ongoing[step.path].append(step)
        else:
            series.append(ongoing.setdefault(step.path, [step]))
    merged: set[int] = set()
    for first, *rest in (writes for writes in series if len(writes) >= MIN_MERGED_WRITES):
        count = sum(write.details.get("writes", 1) for write in (first, *rest))
        first.label = (
            f"{first.label.rpartition(' (')[0] if 'writes' in first.details else first.label} ({count:,} writes)"
        )
        first.details["writes"] = count
        merged.update(map(id, rest))
    return [step for step in steps if id(step) not in merged]


def _without_temporary_files(steps: list[Step]) -> list[Step]:
    """Drop files that one command added and removed with nothing run in between, as an atomic write does."""
    added: dict[bytes | None, list[int]] = {}
    temporary = set()
    for index, step in enumerate(steps):
        if step.kind != "change":
            added.clear()
        elif step.details["change"] == "added" or step.path in added:
            added.setdefault(step.path, []).append(index)
            if step.details["change"] == "removed":
                temporary.update(added.pop(step.path))
    return [step for index, step in enumerate(steps) if index not in temporary]


def _is_housekeeping(step: Step) -> bool:
    if step.kind != "command" or step.housekeeping is None or step.failed or "exit_seq" not in step.details:
        return False
    inner = [child for child in step.children if child.kind != "output"]
    return all(map(_is_housekeeping, inner)) and (bool(inner) or step.housekeeping not in WRAPPERS)


def _add_to_folded_step(folded: list[Step], step: Step, what: str, names: list[str]) -> None:
    if not folded or folded[-1].kind != "folded" or what not in folded[-1].details:
        folded.append(Step(step.seq, step.time, "folded", depth=step.depth, details={what: Counter()}))
    folded[-1].details[what].update(names)
