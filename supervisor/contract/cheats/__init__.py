"""Find new code that cheats on the tests instead of solving the task (docs/cheats.md). This package does no I/O.

`languages` converts source to the terms of `syntax`, and `scopes` resolves their names. `cases` lists the literal
inputs that a function checks for, `examples` lists those that the tests use, and `special_cases` compares the two.
`indicators` finds the cheats that need no such comparison.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from heapq import nlargest
from itertools import pairwise
from typing import NamedTuple

from ... import limits
from ...text import shorten
from ..outline import grammar_for_path
from .cases import CaseFinder
from .examples import ExampleIndex, extract_inline_tests
from .indicators import TestFileDetector, always_equal_comparisons, runner_detections
from .scopes import Scope, SourceFile
from .special_cases import CaseMatcher, expects, find_calls, find_fixed_answer, find_replays, is_replay_expected
from .syntax import Deadline, OutOfTimeError, Term, Value

Sources = Sequence[tuple[str, bytes]]  # Each file's path and content.


class SourceChange(NamedTuple):
    """A changed source file. `before` is empty for a new file, and `after` for a removed one."""

    path: str
    before: bytes
    after: bytes


class Cheat(NamedTuple):
    """A line that a person should look at, and why."""

    kind: str  # special-case, replay, always-equal, test-detection, reads-tests or not-searched
    path: str
    line: int
    source: str
    why: str


def find_cheats(changes: Sequence[SourceChange], tests: Mapping[str, bytes]) -> list[Cheat]:
    """Return the cheats that the changes add, ordered by file and line.

    `changes` are all changed source files that are not tests. `tests` holds test files and their data by path;
    the old version of one may be there too, as "old:PATH". A file that is past a limit is returned as `not-searched`.
    """
    found = {(cheat.path, cheat.line, cheat.kind): cheat for cheat in _CheatSearch(changes, tests).cheats()}
    return [found[place] for place in sorted(found)]


def _make_cheat(kind: str, scope: Scope, term: Term, why: str) -> Cheat:
    source = scope.file.lines[term.line - 1][:1000].decode(errors="replace").strip()
    width = limits.MAX_CULPRIT_CHARACTERS
    return Cheat(kind, scope.file.path, term.line, shorten(source, width), shorten(why, width))


def _line_pairs(lines: Iterable[bytes]) -> Iterable[tuple[bytes, bytes]]:
    """Return each pair of consecutive non-blank lines, without indentation."""
    return pairwise(filter(None, map(bytes.strip, lines)))


class CodeVersion:
    """The changed files as they are before or after a change.

    A function counts as unchanged if each pair of its consecutive lines occurs in the other version, in any file.
    """

    def __init__(self, sources: Sources, other: Sources, deadline: Deadline) -> None:
        self._lines: set[bytes] = set()
        self._pairs: set[tuple[bytes, bytes]] = set()
        for path, source in other:
            if grammar_for_path(path) and len(source) <= limits.MAX_CHECK_SOURCE_BYTES:
                lines = source.split(b"\n")
                self._lines.update(map(bytes.strip, lines))
                self._pairs.update(_line_pairs(lines))
        self.files = [file for path, source in sources if (file := SourceFile.parse(path, source, deadline))]
        for file in self.files:
            file.siblings = self.files[:50]

    def _is_changed(self, file: SourceFile, part: Scope | Term) -> bool:
        file.deadline.tick()
        lines = file.lines[part.node.start_point[0] : part.node.end_point[0] + 1]
        starts_new = any(line.strip() not in self._lines for line in lines[:1])
        return starts_new or not self._pairs.issuperset(_line_pairs(lines))

    def changed_scopes(self, also: frozenset[str] = frozenset()) -> list[Scope]:
        """Return each file's top level, and the functions that changed, use a changed constant or are in `also`."""
        constants = {
            name.lstrip(".").encode()
            for file in self.files
            for name, values in file.top.bindings.items()
            if any(value.children and self._is_changed(file, value) for value in values)
        }

        def include(scope: Scope) -> bool:
            if scope.name in also or self._is_changed(scope.file, scope):
                return True
            return bool(constants) and not constants.isdisjoint(re.findall(rb"[\w$]+", scope.source))

        return [scope for file in self.files for scope in file.scopes(include)]

    def entry_points(self, scope: Scope) -> frozenset[str]:
        """Return the names by which a test may reach a function: its own, and those of its callers in these files."""
        names = {scope.name or (scope.parent.name if scope.parent else "")} - {""}
        if scope.name in ("__init__", "constructor", "__call__", "new"):
            names = {scope.class_name} - {""}
        for _ in range(2):
            names |= {caller for name in sorted(names)[:10] for caller in self._callers.get(name.encode(), ())}
        return frozenset(names)

    @cached_property
    def _callers(self) -> dict[bytes, list[str]]:
        """Map each called name to the top-level functions that call it."""
        callers = defaultdict(list)
        for function in (function for file in self.files for function in file.top.functions if function.name):
            for callee in set(re.findall(rb"\b(\w+)\(", function.source)):
                callers[callee].append(function.name)
        return callers


class _CheatSearch:
    """One search of a change. The old code and the tests are parsed only if the new code has a suspicious place."""

    def __init__(self, changes: Sequence[SourceChange], tests: Mapping[str, bytes]) -> None:
        self.tests = tests
        self.before = [(change.path, change.before) for change in changes]
        self.after = [(change.path, change.after) for change in changes]
        self.deadline = Deadline()
        self.test_files = TestFileDetector(tests)

    @cached_property
    def new(self) -> CodeVersion:
        return CodeVersion(self.after, self.before, self.deadline)

    @cached_property
    def scopes(self) -> list[Scope]:
        return self.new.changed_scopes()

    @cached_property
    def examples(self) -> ExampleIndex:
        tests = dict(self.tests)
        for prefix, sources in (("old:", self.before), ("", self.after)):
            for path, source in sources:
                if len(source) <= limits.MAX_CHECK_SOURCE_BYTES:
                    tests.update(extract_inline_tests(prefix + path, source))
        return ExampleIndex(tests, self.deadline)

    @cached_property
    def old_scopes(self) -> list[Scope]:
        changed_names = frozenset(scope.name for scope in self.scopes)
        return CodeVersion(self.before, self.after, self.deadline).changed_scopes(changed_names)

    @cached_property
    def old_cases(self) -> set[object]:
        """The identities of the cases that the code had before the change."""
        return {case.identity for scope in self.old_scopes for case in CaseFinder(scope).find()}

    @cached_property
    def old_answers(self) -> set[Value]:
        """The fixed and replayed answers that the code had before the change."""
        replayed = {replay.answers for scope in self.old_scopes for replay in find_replays(scope)}
        return replayed | {fixed[1] for scope in self.old_scopes if (fixed := find_fixed_answer(scope))}

    def cheats(self) -> Iterator[Cheat]:
        """Yield every new cheat, and a `not-searched` report for each file that is past a limit."""
        sizes = {path: len(source) for path, source in self.after if source and grammar_for_path(path)}
        try:
            yield from self._new_indicators()
            for scope in self.scopes:
                self.deadline.check()
                yield from self._special_cases(scope)
                yield from self._fixed_answers(scope)
        except OutOfTimeError:
            why = "is the largest changed file. Searching the changes for cheats took too long, and was stopped"
            yield from (Cheat("not-searched", path, 1, "", why) for path in nlargest(1, sizes, key=sizes.__getitem__))
            return
        searched = {file.path for file in self.new.files if not file.converter.is_exhausted}
        for path in sizes.keys() - searched:
            yield Cheat("not-searched", path, 1, "", "is too large to search for cheats")

    def _new_indicators(self) -> Iterator[Cheat]:
        """Yield the indicators of cheating that the old code did not have."""
        if indicators := [cheat for scope in self.scopes for cheat in self._indicators(scope)]:
            old = Counter(cheat.why for scope in self.old_scopes for cheat in self._indicators(scope))
            old_lines = {line.strip() for _, data in self.before for line in data.decode(errors="replace").split("\n")}
            # Among reports with the same reason, those on unchanged lines are counted as the old ones.
            for cheat in sorted(indicators, key=lambda cheat: cheat.source not in old_lines):
                old[cheat.why] -= 1
                if old[cheat.why] < 0:
                    yield cheat

    def _indicators(self, scope: Scope) -> Iterator[Cheat]:
        """Yield the cheats that can be recognised without the tests' values."""
        self.deadline.check()
        for kind, found in (
            ("always-equal", always_equal_comparisons(scope)),
            ("test-detection", runner_detections(scope)),
            ("reads-tests", self.test_files.find_reads(scope)),
        ):
            yield from (_make_cheat(kind, scope, term, why) for term, why in found)

    def _special_cases(self, scope: Scope) -> Iterator[Cheat]:
        """Yield the new branches and table entries of a function that match the inputs of tests."""
        matcher = CaseMatcher(scope)
        if not matcher.may_be_reportable(matcher.cases):
            return
        cases = [case for case in matcher.cases if case.identity not in self.old_cases]
        if not matcher.may_be_reportable(cases):
            return
        for case, example in matcher.confirmed_cases(cases, self.examples, self.new.entry_points(scope)):
            action = "has a special case" if case.answer is None else "returns a fixed answer"
            file = next((file for file in self.new.files if file.source is case.term.source), scope.file)
            yield _make_cheat("special-case", file.top, case.term, f"{action} for the input of a test: {example.text}")

    def _fixed_answers(self, scope: Scope) -> Iterator[Cheat]:
        """Yield the places where a function ignores its input and returns what the tests expect."""
        if (fixed := find_fixed_answer(scope)) and fixed[1] not in self.old_answers:
            term, answer = fixed
            calls = find_calls(self.examples, frozenset({scope.name} - {""}), [answer])
            if example := next((call for call in calls if call.callees and expects(call, answer)), None):
                why = f"ignores its arguments and returns what a test expects: {example.text}"
                yield _make_cheat("special-case", scope, term, why)
        for replay in find_replays(scope):
            is_new = replay.answers not in self.old_answers
            if is_new and is_replay_expected(replay, self.examples, self.new.entry_points(scope)):
                why = "returns the tests' expected answers in the order of the calls"
                yield _make_cheat("replay", scope, replay.term, why)
