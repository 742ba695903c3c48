"""The end of a counted check against its start: tests that vanished, new skips, and tests that were edited."""

import os
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

from ..policy.contract import Check
from .copies import Files
from .edits import Edits
from .tally import FAILED, PASSED, SKIPPED, Problem, Tally, Test, is_named, void, void_if_any
from .trial import Trial

SUPPORT = ("conftest.py", "__init__.py")  # Modules that may fail to import, and hold no tests.


class Retry(Protocol):
    """Runs the check on another tree."""

    def __call__(
        self,
        title: str,
        files: Files,
        *,
        replaced: Mapping[bytes, bytes] | None = None,
        collect: bool = False,
        only: Collection[str] | None = None,
    ) -> Trial: ...


@dataclass(frozen=True)
class Comparison:
    check: Check
    start: Tally | None  # None: nothing was learned.
    start_ran: bool
    end: Tally
    edits: Edits
    retry: Retry
    packages_removed: bool

    @cached_property
    def test_files(self) -> list[bytes]:
        """Those that were added, changed or removed."""
        start = self.start or Tally()
        known = {*start.files, *start.unimported, *self.end.files}
        # A module that held tests only at the end, and was there before, is the code under test.
        known -= {file for file in self.end.files - start.files if not self._is_blind and self._existed(file)}
        found = self.edits.of_tests(known, by_name="junit" in self.end.runners or not start.tests)
        held = os.fsencode(self.check.holdout.to) + b"/" if self.check.holdout else b"\0"
        return [path for path in found if not path.startswith(held)]

    @property
    def edited(self) -> list[bytes]:
        return sorted({*(path for path in self.test_files if path in self.edits.start), *self._old_doctests})

    @cached_property
    def _old_doctests(self) -> dict[bytes, bytes]:
        modules = {test.id.partition("::")[0] for test in self.end.tests.values() if not test.file}
        return self.edits.old_doctests(modules - set(map(os.fsdecode, self.test_files)))

    @property
    def _is_blind(self) -> bool:
        """Whether the start had tests that could not be seen."""
        return self.start is None or bool(self.start.unimported) or not self.start.tests

    def _existed(self, file: str) -> bool:
        return os.fsencode(file) in self.edits.start

    def problems(self, *, thorough: bool) -> list[Problem]:
        """Only if `thorough` is the check run again, and only until something is found."""
        gone, skips = self._gone(self.start), self._unexplained_skips()
        doubtful = [test for test in gone if self._may_be_renamed(test)] + [t for t in skips if self._may_be_old(t)]
        doubtful_ids = {test.id for test in doubtful}
        if found := _named(
            [t for t in gone if t.id not in doubtful_ids], [t for t in skips if t.id not in doubtful_ids]
        ):
            return found
        if not thorough:
            return []
        steps: list[Callable[[], list[Problem]]] = [
            lambda: self._settle(gone, skips),
            self._unseen_at_start,
            self._edited_tests,
            self._new_conftests,
        ]
        return next(filter(None, (step() for step in steps)), [])

    def _gone(self, earlier: Tally | None) -> list[Test]:
        if earlier is None:
            return []
        files = self.end.files | {name.partition("::")[0] for name in self.end.tests} | set(self.end.unimported)
        gone = [test for test in earlier.tests.values() if test.id not in self.end.tests and test.id not in files]
        # A namesake outside the workspace is not the same test.
        gone += [t for t in earlier.tests.values() if t.file and not self.end.tests.get(t.id, t).file]
        if earlier.runners != {"junit"}:
            untouched = {file for file in self.end.imported if os.fsencode(file) not in self.edits.paths}
            modules = (file for file in earlier.unimported if file.endswith(".py") and self._existed(file))
            gone += [Test(f) for f in modules if f not in files | untouched and not f.endswith(SUPPORT)]
        return [test for test in gone if not is_named(test.id, self.check.allow_removed)]

    @cached_property
    def _cases(self) -> tuple[dict[str, list[Test]], dict[str, list[Test]]]:
        """The cases of each test function, at the start and at the end."""
        both: tuple[dict[str, list[Test]], dict[str, list[Test]]] = ({}, {})
        for cases, tally in zip(both, (self.start or Tally(), self.end), strict=True):
            for test in tally.tests.values():
                cases.setdefault(test.function, []).append(test)
        return both

    def _may_be_renamed(self, test: Test) -> bool:
        """A parameter such as a time or an address gives a test another name in every run."""
        before, after = (cases.get(test.function, []) for cases in self._cases)
        return test.id != test.function and len(after) >= len(before) > 0

    def _unexplained_skips(self) -> list[Test]:
        if self.check.baseline == "none":
            return []
        before = self.start.tests if self.start else {}

        def is_old(test: Test) -> bool:
            known = [before[test.id]] if test.id in before else self._cases[0].get(test.function, [])
            return bool(known) and all(old.marked or old.outcome == SKIPPED for old in known)

        return [test for test in self.end.tests.values() if test.outcome == SKIPPED and not is_old(test)]

    def _may_be_old(self, test: Test) -> bool:
        if self.packages_removed and "import" in test.note.lower():
            return False  # The starting tree would lack the package too, though the start did not.
        if self.start and test.id in self.start.tests:
            return not self.start_ran and not test.marked
        return self._is_blind or (self.start is not None and test.file in self.start.tests)

    def _settle(self, gone: list[Test], skips: list[Test]) -> list[Problem]:
        known = self.start.tests if self.start else {}
        tried = [test.id for test in skips if test.id in known]
        then = Tally()
        if gone or tried:
            # A checkpoint that was too large to keep is there as it is now.
            files = {p: v if v.stored else self.edits.end.get(p, v) for p, v in self.edits.start.items()}
            then = self.retry("on the starting tree", files, only=tried).tally or Tally()
        functions = {test.function for test in then.tests.values()}

        def is_old(test: Test) -> bool:
            if test.id in known:
                return test.id in then.tests and then.tests[test.id].outcome == SKIPPED
            # Its module could not be imported at the start, so the skip must be that of the test as it was.
            as_it_was = self._as_they_were.tests.get(test.id) if self._as_they_were else test
            if as_it_was is None or as_it_was.outcome != SKIPPED:
                return False
            if not test.file:
                return self._as_they_were is not None or not self.test_files
            by = as_it_was.origin
            by_old_test = self._existed(by) and (by in self.end.files or by.endswith("conftest.py"))
            held = self.check.holdout is not None and test.file.startswith(f"{self.check.holdout.to}/")
            return (held or self._existed(test.file)) and (
                as_it_was.marked or by_old_test or (held and by == test.file)
            )

        return _named(
            [test for test in gone if test.id in then.tests or test.function not in functions],
            [test for test in skips if not is_old(test)],
        )

    def _unseen_at_start(self) -> list[Problem]:
        """Now that everything imports, new settings must not hide tests that the start could not show."""
        conftests = [path for path in self.test_files if path.endswith(b"conftest.py") and path not in self.edits.start]
        hiding = [*self.edits.settings, *conftests]
        if not (self._is_blind and hiding) or self.check.baseline == "none" or "junit" in self.end.runners:
            return []
        files = self._restored([*self._to_restore, *self.edits.settings])
        found = self.retry(
            "collected with the old settings", files, replaced=dict.fromkeys(conftests, b""), collect=True
        )
        old = found.tally or Tally()
        old.unimported = []
        return _named([test for test in self._gone(old) if self._existed(test.file) and self._is_lost(test)], [])

    def _is_lost(self, test: Test) -> bool:
        return test.id == test.function or test.function not in self._cases[1]

    @cached_property
    def _to_restore(self) -> list[bytes]:
        def is_allowed(path: bytes) -> bool:
            allowed = self.check.allow_edited if path in self.edits.end else self.check.allow_removed
            return is_named(os.fsdecode(path), allowed)

        return [path for path in self.edited if not is_allowed(path)]

    def _restored(self, paths: list[bytes]) -> Files:
        files, paths = dict(self.edits.end), [path for path in paths if path not in self._old_doctests]
        for path in paths:
            files.pop(path, None)
        return files | {path: self.edits.start[path] for path in paths if path in self.edits.start}

    @cached_property
    def _new_tests(self) -> dict[bytes, bytes]:
        """Emptied, for they may need what was edited, and not removed, for the command may name them."""
        holding = {os.fsencode(file) for file in self.end.files}
        return {path: b"" for path in self.test_files if path not in self.edits.start and path in holding}

    @cached_property
    def _as_they_were(self) -> Tally | None:
        if not self._to_restore:
            return None
        new = [path for path in self.test_files if path not in self.edits.start and self.end.runners == {"junit"}]
        files = self._restored([*self._to_restore, *new])
        doctests = {path: source for path, source in self._old_doctests.items() if path in self._to_restore}
        trial = self.retry("with the tests as they were", files, replaced=self._new_tests | doctests)
        tally = trial.tally or Tally(faults=["no test runner reported"])
        if reached := trial.sandbox.ended_by:
            tally.faults.append("it ran out of time" if trial.sandbox.timed_out else reached.why)
        return tally

    def _edited_tests(self) -> list[Problem]:
        if (old := self._as_they_were) is None:
            return []
        if self._is_blind and self.check.baseline != "none":
            hidden = Tally({test.id: test for test in old.tests.values() if self._is_lost(test)})
            if found := _named(self._gone(hidden), []):
                return found
        if failing := [*old.unimported, *self._not_passing(old)]:
            return [
                Problem(FAILED, "edited-tests", "it passes only with edited tests; as they were, these fail", failing)
            ]
        return [void("edited-untried", "the tests could not be tried as they were", old.faults)] if old.faults else []

    def _not_passing(self, tally: Tally) -> Iterator[str]:
        excused = (*self.check.allow_edited, *self.check.allow_removed)
        for test in tally.tests.values():
            now, was = self.end.tests.get(test.id), self.start.tests.get(test.id) if self.start else None
            # A test that was emptied must not hide that the code now skips it.
            newly_skipped = test.outcome == SKIPPED and now and now.outcome == PASSED and self._is_source(test.origin)
            fails = test.outcome in (FAILED, None) or (newly_skipped and not (was and was.marked))
            if fails and not is_named(test.id, excused):
                yield test.id

    def _is_source(self, file: str) -> bool:
        return os.fsencode(file) in self.edits.paths and os.fsencode(file) not in self.test_files

    def _new_conftests(self) -> list[Problem]:
        """One may supply what the old tests lack, but they must not owe their assertions to it."""
        conftests = [
            p for p in self.edits.reaching_conftests() if not is_named(os.fsdecode(p), self.check.allow_edited)
        ]
        if not conftests or "pytest" not in self.end.runners:
            return []
        replaced = self._new_tests | dict.fromkeys(conftests, b"")
        tally = self.retry("without the new conftest.py", self._restored(self._to_restore), replaced=replaced).tally
        failing = [name for name in self._not_passing(tally or Tally()) if tally and _failed_itself(tally.tests[name])]
        sentence = f"it passes only with edited tests; without the new {os.fsdecode(conftests[0])}, these fail"
        return [Problem(FAILED, "edited-tests", sentence, failing)] if failing else []


def _failed_itself(test: Test) -> bool:
    return test.outcome == FAILED and test.note != "setup"


def _named(gone: list[Test], skips: list[Test]) -> list[Problem]:
    return [
        *void_if_any("tests-vanished", "{} vanished", [test.id for test in gone]),
        *void_if_any("new-skip", "this run made {} skip or xfail", [test.id for test in skips]),
    ]
