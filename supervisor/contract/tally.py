"""The tests of one run of a check, whichever runner told us of them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import NamedTuple

from .. import maxima, text
from ..patterns import Patterns

PASSED, SKIPPED, FAILED = "passed", "skipped", "failed"


class Unusable(Exception):
    """A file that a check is judged by cannot be believed. The message says why."""


@dataclass
class Test:
    __test__ = False

    id: str
    outcome: str | None = None  # None: it reached no result.
    file: str = ""  # Where the runner says.
    marked: bool = False  # Collection alone shows a skip or an expected failure.
    origin: str = ""  # The file whose code skipped it.
    note: str = ""

    @property
    def function(self) -> str:
        """Its name without parameters."""
        file, mark, rest = self.id.partition("::")
        return file + mark + rest.partition("[")[0]


class Meddling(NamedTuple):
    kind: str  # hook or patch
    file: str
    name: str


@dataclass
class Tally:
    tests: dict[str, Test] = field(default_factory=dict)
    unimported: list[str] = field(default_factory=list)
    runners: set[str] = field(default_factory=set)
    # The rest only the probe can tell.
    imported: set[str] = field(default_factory=set)
    faults: list[str] = field(default_factory=list)
    meddling: set[Meddling] = field(default_factory=set)
    prefixes: set[str] = field(default_factory=set)
    runner_failed: bool = False

    def add(self, test: Test) -> None:
        """Tests that share a name are told apart by their order."""
        name, number = test.id, self._repeats.get(test.id, 0) + 1
        self._repeats[name] = number
        test.id = name if number == 1 else f"{name} #{number}"
        self.tests[test.id] = test

    def __post_init__(self) -> None:
        self._repeats: dict[str, int] = {}

    def having(self, outcome: str | None) -> list[str]:
        return [test.id for test in self.tests.values() if test.outcome == outcome]

    @property
    def files(self) -> set[str]:
        return {test.file for test in self.tests.values()} - {""}

    def counts(self) -> dict[str, int]:
        return {
            "discovered": len(self.tests),
            "ran": len(self.tests) - len(self.having(None)),
            "skipped": len(self.having(SKIPPED)),
            "failed": len(self.having(FAILED)),
            "unimported": len(self.unimported),
        }


class Problem(NamedTuple):
    """Why a check did not pass."""

    status: str  # failed or void
    code: str
    sentence: str
    culprits: Sequence[str] = ()

    def __str__(self) -> str:
        names = [text.shorten(name, maxima.CULPRIT_CHARACTERS) for name in self.culprits[: maxima.NAMED_CULPRITS]]
        names += [""] * (len(self.culprits) - len(names))
        return f"{self.sentence}: {text.some(names)}" if names else self.sentence


def void(code: str, sentence: str, culprits: Sequence[str] = ()) -> Problem:
    return Problem("void", code, sentence, culprits)


def void_if_any(code: str, sentence: str, culprits: Sequence[str]) -> list[Problem]:
    """`{}` in the sentence stands for "1 test" or "3 tests"."""
    return [void(code, sentence.format(text.count(len(culprits), "test")), culprits)] if culprits else []


def conclusion(problems: Sequence[Problem]) -> tuple[str, str | None]:
    """A check's status and reason."""
    if not problems:
        return PASSED, None
    ordered = sorted(problems, key=lambda problem: problem.status != "void")
    return ordered[0].status, "; ".join(map(str, ordered))


def is_named(name: str, allowed: tuple[str, ...]) -> bool:
    """Whether a test or a file is among those that a check's setting names, by its name or by its file's pattern."""
    for entry in allowed:
        if name == entry or name.startswith((f"{entry}::", f"{entry}[")) or fnmatchcase(name, entry):
            return True
        if name.endswith(f"::{entry}") or f"::{entry}[" in name:
            return True
    return _patterns(allowed).match(name.partition("::")[0].encode("utf-8", "replace"))


@lru_cache(maxsize=8)
def _patterns(allowed: tuple[str, ...]) -> Patterns:
    try:
        return Patterns(entry.removeprefix("./") for entry in allowed if "::" not in entry)
    except ValueError:
        return Patterns(())
