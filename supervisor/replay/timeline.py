"""A journal as a tree of steps: commands, and under each what it started, changed and printed."""

import os
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from .. import maxima, text
from ..journal.chain import Entry
from ..journal.values import Json, from_name, name_text, seconds_of
from . import events, housekeeping

TEXT_CHARACTERS = 2000
LAG_SECONDS = 0.1  # Events are handled in batches, and each notes how much output there is by then.
DEEPEST = maxima.FOLDER_DEPTH


@dataclass(slots=True)
class Step:
    seq: int
    time: float
    kind: str  # command, ended, change, output, folded or event
    said: str = ""
    depth: int = 0
    failed: bool = False
    facts: Json = field(default_factory=dict)
    below: "list[Step]" = field(default_factory=list)
    chore: str | None = None  # For a command that only looks, its program's name.
    path: bytes | None = None
    shown: bool = False


class Timeline:
    """Entries go in. `take` gives what is new, so a live run can be followed."""

    def __init__(self) -> None:
        self._new: list[Step] = []
        self._commands: dict[int, Step] = {}
        self._running: dict[int, Step] = {}
        self._workspace = ""
        self._output = 0
        self._stretch: tuple[Step, Step | None] | None = None  # The latest output, and its command.
        self._last = Step(0, 0, "event")

    def add(self, entry: Entry) -> None:
        data = entry.data
        step = self._last = Step(entry.seq, seconds_of(entry.time), "event")
        if entry.type == "run.start":
            self._workspace = name_text(data["workspace"])
        if entry.type == "command.start":
            self.printed(data.get("output", 0))
            self._start(step, data)
        elif entry.type == "command.exit":
            self.printed(data.get("output", 0))
            self._exit(step, data)
        elif entry.type == "file.change":
            step.kind, step.path = "change", from_name(data["path"])
            step.said, step.facts = events.change(data)
            self._place(step, self._commands.get(data["command"]))
        else:
            if entry.type == "agent.exit" and data["output"]:
                self.printed(data["output"]["size"])
            if told := events.tell(entry):
                step.said, step.failed = text.shorten(told[0], TEXT_CHARACTERS), told[1]
                step.facts = {"type": entry.type, "log": events.log_of(entry)} | events.figures(entry)
                self._place(step, self._commands.get(data.get("command", -1)))

    def printed(self, size: int) -> None:
        """Output is one stream, so each stretch of it goes to the newest command that was running."""
        if size > self._output:
            step = Step(self._last.seq, self._last.time, "output", facts={"from": self._output, "to": size})
            self._stretch = step, next(reversed(self._running.values()), None)
            self._place(*self._stretch)
            self._output = size

    def _start(self, step: Step, data: Json) -> None:
        argv = [from_name(word) for word in data["argv"][:TEXT_CHARACTERS]]
        step.kind, step.chore = "command", housekeeping.chore(argv)
        step.said = text.shorten(text.command_line(word[:TEXT_CHARACTERS] for word in argv), TEXT_CHARACTERS)
        folder = name_text(data["cwd"] or "")
        if (folder + "/").startswith(self._workspace + "/"):
            folder = os.path.relpath(folder, self._workspace)
        step.facts = {"folder": folder[:TEXT_CHARACTERS], "status": "no end recorded", "parent": data["parent"]}
        self._place(step, self._commands.get(data["parent"]))
        self._commands[step.seq] = self._running[step.seq] = step

    def _exit(self, step: Step, data: Json) -> None:
        if (command := self._running.pop(data["command"], None)) is None:
            return
        command.failed = housekeeping.is_failure(command.chore, data["code"], data["signal"])
        command.facts |= {
            "status": events.status(data),
            "code": data["code"],
            "signal": data["signal"],
            "exit_seq": step.seq,
            "seconds": round(step.time - command.time, 3),
        }
        if command.failed:
            self._claim_output(command)
        if command.shown:
            step.kind, step.said, step.failed, step.facts = "ended", command.said, command.failed, command.facts
            step.depth = command.depth
            self._new.append(step)

    def _claim_output(self, failed: Step) -> None:
        """What a short command prints may be in before the word that it has started. Its error must not be lost."""
        stretch, holder = self._stretch or (None, None)
        if stretch is None or holder is None or holder.failed or holder.shown or stretch.shown:
            return
        if stretch.seq <= failed.seq and failed.time - stretch.time < LAG_SECONDS:
            for at in reversed(range(len(holder.below))):
                if holder.below[at] is stretch:
                    del holder.below[at]
                    self._stretch = stretch, failed
                    self._place(stretch, failed)
                    break

    def _place(self, step: Step, command: Step | None) -> None:
        step.depth = min(command.depth + 1, DEEPEST) if command else 0
        (command.below if command and not command.shown and step.depth < DEEPEST else self._new).append(step)

    def take(self, *, live: bool) -> list[Step]:
        taken, self._new = self._new, []
        for step in self._running.values():
            step.facts["status"] = "running" if live else "no end recorded"
        for step in flatten(taken):
            step.shown = True
        return taken


def flatten(steps: list[Step]) -> Iterator[Step]:
    stack = steps[::-1]
    while stack:
        yield (step := stack.pop())
        stack += step.below[::-1]


def select(steps: list[Step], wanted: Callable[[Step], bool], *, with_own: bool) -> list[Step]:
    """Those that are wanted, and the commands that lead to them. `with_own` keeps a wanted command's output too."""
    kept = []
    for step in steps:
        own = with_own and wanted(step)
        chosen = {id(child) for child in select(step.below, wanted, with_own=with_own)}
        step.below = [child for child in step.below if id(child) in chosen or (own and child.kind != "command")]
        if wanted(step) or step.below:
            kept.append(step)
    return kept


def fold(steps: list[Step], most_changes: int) -> list[Step]:
    """Each stretch of housekeeping, and of changes or requests beyond the first few, becomes one step."""
    folded: list[Step] = []
    changes = requests = 0
    for step in _without_passing_files(steps):
        changes = changes + 1 if step.kind == "change" else 0
        requests = requests + 1 if "place" in step.facts and not step.failed else 0
        if step.depth and _only_looks(step):
            inner = [command for command in flatten([step]) if command.kind == "command"]
            _count(folded, step, "commands", [command.chore or "" for command in inner])
        elif changes > most_changes:
            _count(folded, step, "changes", [step.facts["change"]])
        elif requests > most_changes:
            _count(folded, step, "requests", [step.facts["place"]])
        else:
            step.below = fold(step.below, most_changes)
            folded.append(step)
    return folded


def _without_passing_files(steps: list[Step]) -> list[Step]:
    """Such as the temporary file of an atomic write: added and removed by one command, with nothing run between."""
    added: dict[bytes | None, list[int]] = {}
    passing = set()
    for at, step in enumerate(steps):
        if step.kind != "change":
            added.clear()
        elif step.facts["change"] == "added" or step.path in added:
            added.setdefault(step.path, []).append(at)
            if step.facts["change"] == "removed":
                passing.update(added.pop(step.path))
    return [step for at, step in enumerate(steps) if at not in passing]


def _only_looks(step: Step) -> bool:
    if step.kind != "command" or step.chore is None or step.failed or "exit_seq" not in step.facts:
        return False
    inner = [child for child in step.below if child.kind != "output"]
    return all(map(_only_looks, inner)) and (bool(inner) or step.chore not in housekeeping.WRAPPERS)


def _count(folded: list[Step], step: Step, what: str, names: list[str]) -> None:
    if not folded or folded[-1].kind != "folded" or what not in folded[-1].facts:
        folded.append(Step(step.seq, step.time, "folded", depth=step.depth, facts={what: Counter()}))
    folded[-1].facts[what].update(names)
