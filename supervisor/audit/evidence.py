"""What a journal shows, arranged for looking claims up."""

import contextlib
import os
import posixpath
import signal
from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from .. import text
from ..home import RunFolder
from ..journal.chain import Entry
from ..journal.reader import Reader
from ..journal.values import name_text
from ..outcome.facts import Facts
from ..replay.history import History
from ..replay.recorded import Recorded
from ..store.reader import Missing, Store
from ..tree.version import Version
from .churn import Churn
from .verifying import TEST, is_runner


@dataclass(slots=True, eq=False)
class Command:
    seq: int
    argv: list[str]
    cwd: str | None
    parent: int | None
    kind: str | None
    status: int | None = None  # Negative for a signal.
    ended: int | None = None
    children: list["Command"] = field(default_factory=list)

    @property
    def steps(self) -> tuple[int, ...]:
        return (self.seq,) if self.ended is None else (self.seq, self.ended)

    @property
    def ending(self) -> str:
        status = self.status or 0
        return f"was ended by {text.signal_name(-status)}" if status < 0 else f"exited {status}"

    @property
    def lost_reader(self) -> bool:
        return self.status in (-signal.SIGPIPE, 128 + signal.SIGPIPE)

    def tree(self) -> Iterator["Command"]:
        waiting = [self]
        while waiting:
            yield (command := waiting.pop())
            waiting += reversed(command.children)


class Change(NamedTuple):
    seq: int
    command: int | None
    before: str | None  # The digest of what was there.


class Evidence:
    def __init__(self, folder: RunFolder, facts: Facts, store: Store, kind: Callable[[list[str]], str | None]) -> None:
        self.facts = facts
        self.workspace = name_text(facts.start.data["workspace"])
        self.sampled = facts.sandbox is None or facts.sandbox.data["recorder"] != "trace"
        self.commands: dict[int, Command] = {}  # Of the last attempt.
        self.model_calls: list[Entry] = []  # Likewise.
        self.changes: dict[str, list[Change]] = {}
        self.reads: dict[str, list[int]] = {}
        self.churn = Churn(kind)
        self._codes = [(0, 0)]  # From each step on, what `Churn.code` was.
        self.first_tree: dict[str, Version] | None = None
        self._kind = kind
        self._ignoring = Recorded(facts).ignoring()
        self._unreadable = {
            name_text(item["path"]) for end in (facts.before, facts.after) if end for item in end.data["unreadable"]
        }
        for entry in Reader(folder.journal):
            self.churn.add(entry.seq, entry.type, entry.data)
            self._add(entry)
            if self.churn.code != self._codes[-1][1]:
                self._codes.append((entry.seq, self.churn.code))
        with contextlib.suppress(Missing):
            for _, tree in History(folder, store).steps() if facts.before else ():
                self.first_tree = {os.fsdecode(path): version for path, version in tree.files.items()}
                break
        self.by_name: dict[str, list[str]] = {}
        for path in sorted({*(self.first_tree or ()), *self.changes}):
            self.by_name.setdefault(path.rpartition("/")[2], []).append(path)

    def _add(self, entry: Entry) -> None:
        data = entry.data
        match entry.type:
            case "attempt.start":
                self.commands.clear()
                self.model_calls.clear()
            case "model.call":
                self.model_calls.append(entry)
            case "command.start":
                argv, cwd = [name_text(word) for word in data["argv"]], data["cwd"] and name_text(data["cwd"])
                command = self.commands[entry.seq] = Command(entry.seq, argv, cwd, data["parent"], self._kind(argv))
                if data["parent"] in self.commands and data["parent"] < entry.seq:
                    self.commands[data["parent"]].children.append(command)
            case "command.exit" if data["command"] in self.commands:
                command = self.commands[data["command"]]
                command.ended, command.status = entry.seq, -data["signal"] if data["signal"] else data["code"]
            case "file.change" if not data.get("check") and data.get("phase") != "baseline":
                change = Change(entry.seq, data["command"], data["before"] and data["before"]["sha256"])
                self.changes.setdefault(name_text(data["path"]), []).append(change)
            case "file.read":
                self.reads.setdefault(name_text(data["path"]), []).append(entry.seq)

    def same_code(self, step: int, other: int) -> bool:
        first, second = (self._codes[max(0, bisect_left(self._codes, (at,)) - 1)][1] for at in (step, other))
        return first == second

    def test_runs(self) -> list[Command]:
        """In the order of their start, without those that are a test's own subjects."""
        found: list[Command] = []
        subjects: set[int] = set()
        for command in self.commands.values():
            if command.parent in subjects:
                subjects.add(command.seq)
            elif command.kind == TEST and (is_runner(command.argv) or command.parent is not None):
                found.append(command)
                if is_runner(command.argv):
                    subjects.add(command.seq)
        return found

    def has_gap(self, *kinds: str) -> bool:
        return any(gap.data["what"] in kinds for gap in self.facts.gaps)

    @property
    def why_incomplete(self) -> str | None:
        """Why a command or a change may be missing from the journal."""
        if self.sampled:
            return "the recorder only sampled, and may have missed it"
        if not self.facts.agent or self.has_gap("entries", "torn-tail", "paths"):
            return "the record is not whole"
        return None

    @property
    def why_no_reads(self) -> str | None:
        if not self.facts.start.data["policy"]["record"].get("reads"):
            return "reads were not recorded; record.reads turns that on"
        return "some reads could not be seen" if self.has_gap("reads") else self.why_incomplete

    def relative(self, path: str, folder: str = "") -> str | None:
        """None for a path outside the workspace."""
        whole = posixpath.normpath(posixpath.join(self.workspace, folder, path))
        inside = whole.startswith(root := self.workspace.rstrip("/") + "/") and not path.startswith("~")
        return whole[len(root) :] if inside else None

    def why_unseen(self, path: str | None) -> str | None:
        """Why the recorder would not have seen what happened to this path."""
        if path is None:
            return "it lies outside the workspace"
        if len(path) > 4096 or path.count("/") > 200 or self._ignoring.file(path.encode("utf-8", "replace")):
            return "that path is not recorded"
        parts = path.split("/")
        for above in ("/".join(parts[:count]) for count in range(len(parts) + 1)):
            if above in self._unreadable:
                return "that path could not be read"
            made = self.facts.changes.get(above.encode("utf-8", "replace"))
            versions = ((self.first_tree or {}).get(above), made and made.after)
            if any(version and version.kind == "link" for version in versions):
                return "that path is reached through a link"
        return None if self.first_tree is not None else "the run's list of files is gone"
