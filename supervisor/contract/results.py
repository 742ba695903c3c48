"""The results of a check: its tests, its problems, and safe access to the report files that it wrote."""

import difflib
import errno
import os
import posixpath
import shlex
import stat
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from .. import limits, text
from ..gitignore import IgnoreRules, Patterns, literal_prefix
from ..journal.entries import CheckProblem, ProblemDetail
from ..journal.values import Name
from ..tree.disk import NOT_FOUND_ERRNOS, SafeDisk, stat_signature

Item = TypeVar("Item")
Key = TypeVar("Key")
PASSED, SKIPPED, FAILED = "passed", "skipped", "failed"
# If several sessions report one test, the outcome that comes first here counts.
OUTCOME_PRIORITY = (FAILED, PASSED, SKIPPED, None)


class Unusable(Exception):
    """A file that a check is judged by cannot be used. The message says why."""


@dataclass
class Test:
    """One test case, as any runner reports it."""

    __test__ = False

    id: str
    outcome: str | None = None  # None: it reached no result.
    file: str = ""  # Empty if the runner does not say, or if it lies outside the workspace.
    function: str = ""  # The id without parameters or subtests. A partial run selects tests by it.
    inline: bool = False  # It lies in a file of the code under test, as a doctest does.
    mark: str = ""  # "skip", "skip-always" or "xfail", if a mark rather than the test's code excluded it.
    origin: str = ""  # The file whose code skipped it.
    note: str = ""
    seconds: float = 0

    def __post_init__(self) -> None:
        self.function = self.function or self.id

    @property
    def is_skipped(self) -> bool:
        """Whether it was skipped, or would have been if it had been run."""
        return self.outcome == SKIPPED or (self.outcome is None and bool(self.mark))


class Intrusion(NamedTuple):
    """A hook into the test runner, or a patch of it, by code that is not from an installed library."""

    kind: str  # hook or patch
    file: str
    name: str


@dataclass
class TestResults:
    """The tests of one run of a check, from all the runners that it started."""

    __test__ = False

    tests: dict[str, Test] = field(default_factory=dict)
    unloaded: dict[str, str] = field(default_factory=dict)  # Files that did not import or compile, with the error.
    runners: set[str] = field(default_factory=set)
    faults: list[str] = field(default_factory=list)  # Signs that a runner's report cannot be trusted.
    intrusions: set[Intrusion] = field(default_factory=set)
    prefixes: set[str] = field(default_factory=set)  # The `sys.prefix` of each Python that ran tests.
    runner_failed: bool = False

    def add_session(self, tests: list[Test]) -> None:
        """Add the tests of one start of a runner. Duplicate ids within it get a number."""
        seen: dict[str, int] = {}
        for test in tests:
            seen[test.id] = seen.get(test.id, 0) + 1
            test.id += f" #{seen[test.id]}" if seen[test.id] > 1 else ""
            known = self.tests.get(test.id)
            if known is None or OUTCOME_PRIORITY.index(test.outcome) < OUTCOME_PRIORITY.index(known.outcome):
                self.tests[test.id] = test

    def with_outcome(self, outcome: str | None) -> list[Test]:
        return [test for test in self.tests.values() if test.outcome == outcome]

    @property
    def test_files(self) -> set[str]:
        return {test.file for test in self.tests.values() if test.file and not test.inline}

    def counts(self) -> dict[str, int]:
        return {
            "discovered": len(self.tests),
            "ran": len(self.tests) - len(self.with_outcome(None)),
            "skipped": len(self.with_outcome(SKIPPED)),
            "failed": len(self.with_outcome(FAILED)),
            "unimported": len(self.unloaded),
        }


def ids(tests: list[Test]) -> list[str]:
    return [test.id for test in tests]


def group_by(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    groups: dict[Key, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


Signatures = dict[bytes, bytes]


def read_file(disk: SafeDisk, path: bytes, limit: int) -> bytes:
    """Read a regular file of at most `limit` bytes without following links. Raises Unusable."""
    try:
        fd = disk.open(path)
        try:
            status = os.fstat(fd)
            if not stat.S_ISREG(status.st_mode):
                raise Unusable("it is not a regular file")
            if status.st_size > limit:
                raise Unusable(f"it is larger than {text.size(limit)}")
            with open(fd, "rb", closefd=False) as file:
                return file.read(limit)
        finally:
            os.close(fd)
    except OSError as error:
        reasons = dict.fromkeys(NOT_FOUND_ERRNOS, "it is missing") | {errno.ELOOP: "it is a link"}
        raise Unusable(reasons.get(error.errno or 0, f"it cannot be read ({error.strerror})")) from None


def read_text(disk: SafeDisk, path: bytes) -> str:
    """Return the text of a script or a settings file, or "" if it cannot be read."""
    try:
        return read_file(disk, path, limits.MAX_CHECK_SOURCE_BYTES).decode("utf-8-sig", "replace")
    except Unusable:
        return ""


def matching_files(disk: SafeDisk, pattern: str) -> Signatures:
    """Return the stat signature of each file that matches a pattern, also in ignored folders."""
    anchored = "/" in pattern.rstrip("/")
    top = os.fsencode(literal_prefix(pattern).partition("\\")[0].rpartition("/")[0]) if anchored else b""
    patterns = Patterns([pattern])
    return {
        path: stat_signature(status)
        for path, status in disk.walk(IgnoreRules((), [pattern]), top)
        if isinstance(status, os.stat_result) and not stat.S_ISDIR(status.st_mode) and patterns.match(path)
    }


def written_since(disk: SafeDisk, pattern: str, before: Signatures) -> list[bytes]:
    """Return the matching files that changed since `before`. Raises Unusable if there are none."""
    now = matching_files(disk, pattern)
    fresh = sorted(path for path in now if now[path] != before.get(path))
    if not fresh:
        raise Unusable("it is stale: this check did not write it" if now else "it is missing")
    if len(fresh) > limits.MAX_JUNIT_FILES:
        raise Unusable(f"more than {limits.MAX_JUNIT_FILES:,} files match")
    return fresh


# A check's status is the first of these that any of its problems has.
STATUSES = ("void", "failed", "review")
ALLOW_WITH = "if such changes are part of the task, add "
MAX_HINT_NAMES, MAX_HINT_FILES = 3, 6
MAX_COMMON_PREFIX = 70


class Detail(NamedTuple):
    """A small diff for the user to review: the old lines, and the new lines that replaced them."""

    name: str
    old: Sequence[str]
    new: Sequence[str]


class Problem(NamedTuple):
    """One reason why a check did not pass. `culprits` are the tests or files that it is about."""

    status: str
    code: str
    sentence: str
    culprits: Sequence[str] = ()
    details: Sequence[Detail] = ()
    hint: str | None = None

    def __str__(self) -> str:
        names = shortened(self.culprits)
        names += [""] * (len(self.culprits) - len(names))
        return f"{self.sentence}: {text.join_first(names)}" if names else self.sentence

    def to_record(self) -> CheckProblem:
        """Convert to the form in a `check.result` entry, with long names and lists shortened."""
        details = [
            ProblemDetail(name=shortened([name])[0], old=[*shortened(old)], new=[*shortened(new)])
            for name, old, new in self.details[: limits.MAX_NAMED_CULPRITS]
        ]
        culprits: list[Name] = [*shortened(self.culprits)]
        return CheckProblem(self.code, self.status, says=str(self), culprits=culprits, hint=self.hint, details=details)


def shortened(names: Sequence[str]) -> list[str]:
    """Return the first few names, each cut to the length that a journal entry allows."""
    return [text.shorten(name, limits.MAX_CULPRIT_CHARACTERS) for name in names[: limits.MAX_NAMED_CULPRITS]]


def void(code: str, sentence: str, culprits: Sequence[str] = ()) -> Problem:
    """Build a problem that makes a check void: its result cannot be trusted."""
    return Problem("void", code, sentence, culprits)


def review(code: str, sentence: str, culprits: Sequence[str] = ()) -> Problem:
    """Build a problem that a person must review."""
    return Problem("review", code, sentence, culprits)


def failed(code: str, sentence: str, culprits: Sequence[str] = ()) -> Problem:
    """Build a problem that makes a check fail."""
    return Problem("failed", code, sentence, culprits)


def allow_hint(names_by_flag: Mapping[str, Sequence[str]]) -> str:
    """Return a hint with the flags that cover all of these tests or files."""
    flags = (
        f"{flag} {shlex.quote(pattern)}"
        for flag, names in names_by_flag.items()
        for pattern in _covering_patterns(names)
    )
    return ALLOW_WITH + " ".join(flags)


def _covering_patterns(names: Sequence[str]) -> Sequence[str]:
    """Return a few patterns that cover these tests or files: their names, or their files, or their folder."""
    files = list(dict.fromkeys(name.partition("::")[0] for name in names))
    for patterns, limit in ((names, MAX_HINT_NAMES), (files, MAX_HINT_FILES)):
        if len(patterns) <= limit and all(name.isprintable() and len(name) < 150 for name in patterns):
            return patterns
    folder = posixpath.commonprefix(files).rpartition("/")[0]
    return [f"{folder}/" if folder and folder.isprintable() else "*"]


def status_and_reason(problems: Iterable[Problem]) -> tuple[str, str | None]:
    """Return a check's status and reason."""
    ordered = sorted(problems, key=lambda problem: STATUSES.index(problem.status))
    return (ordered[0].status, "; ".join(map(str, ordered))) if ordered else ("passed", None)


def changed_lines(name: str, old: str, new: str) -> Detail:
    """Return the lines that were replaced or removed. Lines that were only added are shown if there are no others."""
    before, after = ([line.strip() for line in source.splitlines() if line.strip()] for source in (old, new))
    matcher = difflib.SequenceMatcher(None, before[: limits.MAX_COMPARED_LINES], after[: limits.MAX_COMPARED_LINES])
    edits = [edit for edit in matcher.get_opcodes() if edit[0] != "equal"]
    removed, added = list[str](), list[str]()
    for _, start, end, new_start, new_end in [edit for edit in edits if edit[0] != "insert"] or edits:
        old_lines, new_lines = before[start:end], after[new_start:new_end]
        # Shorten a long line to the part that differs.
        for at, pair in enumerate(zip(old_lines, new_lines, strict=False)):
            if (same := len(posixpath.commonprefix(list(pair)))) > MAX_COMMON_PREFIX:
                old_lines[at], new_lines[at] = (f"...{line[same - MAX_COMMON_PREFIX // 2 :]}" for line in pair)
        removed += old_lines
        added += new_lines
    return Detail(name, _first_lines(removed), _first_lines(added))


def _first_lines(lines: list[str]) -> list[str]:
    more = len(lines) - limits.MAX_CHANGED_LINES
    return [*lines[: limits.MAX_CHANGED_LINES], f"(and {text.count(more, 'more line')})"] if more > 0 else lines
