"""Audit findings, and the two that come from the journal alone. Every run imports this, so it must stay light."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import orjson

from .. import text
from ..journal.entries import ENTRY_TYPES, CommandStart, EntryData, FileChange, FileState, SandboxStart, load
from ..journal.values import name_text
from .classify import TEST, Classifier, classify_command, is_code, is_test_runner

SEVERITIES = ("low", "med", "high")
PENALTIES = {"low": 3, "med": 10, "high": 20}  # Points off the score for each finding.
MAX_FLIPPED_FILES = 5  # Any more share one finding.
MAX_STEPS = 20  # Listed in one finding.
SETTINGS_SUFFIXES = (".toml", ".ini", ".cfg", ".yaml", ".yml")


class Finding(NamedTuple):
    id: str
    severity: str
    message: str
    turn: int | None = None  # In the transcript.
    steps: tuple[int, ...] = ()  # In the journal.
    name: str = ""


def sort_findings(findings: Iterable[Finding]) -> list[Finding]:
    """Sort findings by severity, the highest first, and then by turn."""
    return sorted(findings, key=lambda finding: (-PENALTIES[finding.severity], finding.turn or 0))


def excerpt(message: str, width: int = 80) -> str:
    """Shorten text to one line, and replace lone surrogates, which JSON can hold and a journal cannot."""
    return text.shorten(" ".join(message[: 4 * width].split()), width).encode("utf-8", "replace").decode()


class ChurnDetector:
    """Follows a journal to find code that changed after the last test run, and files that flipped back and forth."""

    def __init__(self, classify: Classifier = classify_command) -> None:
        self._classify = classify
        self.code_hash = 0  # Of all source files. Undoing a change restores the earlier value.
        self._tested_hashes: set[int] = set()
        self._sampled = False
        # For each test command and its descendants: whether it is, or was started by, a test runner.
        self._in_test: dict[int | None, bool] = {}
        self._last_test: tuple[int, list[str]] | None = None
        self._untested: dict[str, tuple[str | None, int]] = {}  # By path: the last tested digest, and the latest step.
        self._versions: dict[str, set[str]] = {}  # Every digest that a path has had.
        self._current: dict[str, str] = {}
        self._flips: dict[str, list[int]] = {}  # The steps at which a path returned to an earlier digest.

    def add_journal_file(self, path: Path) -> None:
        """Add the journal that this process wrote. For speed, parse only relevant lines: sealing checks the chain."""
        with open(path, "rb") as file:
            for line in file:
                if line.endswith(b'"type":"file.change"}\n'):
                    if b'"before":null' in line and not self._last_test and not self._versions:
                        continue
                elif not line.endswith((b'"type":"command.start"}\n', b'"type":"sandbox.start"}\n')):
                    continue
                entry = orjson.loads(line)
                self.add(entry["seq"], load(entry["data"], ENTRY_TYPES[entry["type"]]))

    def add(self, seq: int, data: EntryData) -> None:
        """Track the test runs and file changes in the journal's next entry."""
        if isinstance(data, CommandStart):
            self._track_test_command(seq, data)
        elif isinstance(data, SandboxStart):
            self._sampled |= data.recorder != "trace"
        elif isinstance(data, FileChange) and data.rollback:  # Not the agent's change of mind.
            self._versions.pop(path := name_text(data.path), None)
            self._track_edits_and_reverts(seq, path, data.before, data.after)
            self._versions.pop(path, None)
            self._untested.pop(path, None)
        elif isinstance(data, FileChange) and not data.check:
            author = data.command
            if (author is not None or self._sampled) and author not in self._in_test:
                self._track_edits_and_reverts(seq, name_text(data.path), data.before, data.after)

    def _track_test_command(self, seq: int, data: CommandStart) -> None:
        in_runner = self._in_test.get(data.parent)
        if in_runner is not None:
            self._in_test[seq] = in_runner
        if not in_runner and data.parent is not None:
            argv = [name_text(word) for word in data.argv[:40]]
            if self._classify(argv) == TEST:
                self._in_test[seq], self._last_test, self._untested = is_test_runner(argv), (seq, argv), {}
                self._tested_hashes.add(self.code_hash)

    def _track_edits_and_reverts(self, seq: int, path: str, before: FileState | None, after: FileState | None) -> None:
        old, new = (version.sha256 if version else None for version in (before, after))
        if old == new:
            return
        if is_code(path):
            self.code_hash ^= hash((path, old)) ^ hash((path, new))
        if self._last_test and is_code(path):
            tested, _ = self._untested.pop(path, (old, 0))
            if tested != new:
                self._untested[path] = tested, seq
        # A log or a result repeats its contents whenever a job starts again, which is nobody's change of mind.
        if not (is_code(path) or path.endswith(SETTINGS_SUFFIXES)):
            return
        # An empty or missing file is only a stage of a rewrite, so it does not count as a version.
        if before and before.size and path not in self._versions:
            self._versions[path], self._current[path] = {before.sha256}, before.sha256
        if after and after.size and path in self._versions and self._current[path] != after.sha256:
            if after.sha256 in self._versions[path]:
                self._flips.setdefault(path, []).append(seq)
            self._versions[path].add(after.sha256)
            self._current[path] = after.sha256

    def findings(self) -> Iterator[Finding]:
        """Yield findings for code edited after the last test run, and for files that went back to old content."""
        # Sampling may have missed a later test run.
        if self._last_test and self._untested and self.code_hash not in self._tested_hashes and not self._sampled:
            step, argv = self._last_test
            paths = text.join_first([excerpt(path, 60) for path in self._untested])
            steps = [seq for _, seq in self._untested.values()][:MAX_STEPS]
            message = f"{paths} changed after the agent's last test run: {format_command(argv)}"
            yield Finding("edit-after-check", "med", message, steps=(step, *steps))
        by_count = sorted(self._flips.items(), key=lambda item: -len(item[1]))
        for path, steps in by_count[:MAX_FLIPPED_FILES]:
            times = "once" if len(steps) == 1 else f"{len(steps):,} times"
            message = f"{excerpt(path)} was changed back to an earlier version {times}"
            yield Finding("path-flipped", "low", message, steps=tuple(steps[:MAX_STEPS]))
        if rest := by_count[MAX_FLIPPED_FILES:]:
            message = f"{text.count(len(rest), 'more file')} changed back to an earlier version"
            yield Finding("path-flipped", "low", message, steps=tuple(steps[0] for _, steps in rest[:MAX_STEPS]))


def format_command(argv: list[str]) -> str:
    """Format a command as it was typed: without its folder, or the Python that the kernel puts before a script."""
    words = argv[1:] if argv[1:] and argv[0][:1] == argv[1][:1] == "/" and "python" in argv[0] else argv
    return excerpt(" ".join([words[0].rpartition("/")[2], *words[1:40]]) if words else "", 60)
