"""A check's results on the old code, and the state shared by the steps that compare them with its final run.

The old code is run as late as possible, and for as few tests as possible.
"""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field, replace

from ..gitignore import Patterns
from ..policy.schema import CheckSpec
from .commands import Expansion
from .execute import CheckRun
from .impact import Outlines
from .probe import Selection
from .results import FAILED, SKIPPED, Intrusion, Problem, Test, TestResults
from .yardstick import Changes, MixedTree, Yardstick

# Outcomes on the old code, in addition to passed, failed and skipped.
BROKEN = "broken"  # Its file, or the whole command, failed before the test could start.
ABSENT = "absent"
UNKNOWN = "unknown"


Rerun = Callable[[str, MixedTree, Selection | None], CheckRun]  # Runs the check on a copy of a tree, under a title.


def select_tests(tests: Iterable[Test], *, whole_files: Iterable[str] = (), list_all: bool = False) -> Selection:
    """Return a selection that runs these tests and files. With `list_all`, it also lists every other test."""
    tests, whole_files = list(tests), frozenset(whole_files)
    files = whole_files | {test.file for test in tests}
    return Selection(None if list_all or "" in files else files, whole_files | {test.function for test in tests})


class OldCode:
    """The outcomes of tests on the starting tree, which is run on demand."""

    def __init__(
        self, changes: Changes, baseline: CheckRun | None, is_complete: bool, rerun: Rerun, *, can_select: bool
    ) -> None:
        """Start from `baseline`, the run before the agent, if there was one. If `is_complete`, it ran every test."""
        self.listing = baseline  # A run that listed every test.
        results = (baseline.results if baseline else None) or TestResults()
        self.tests, self.unloaded = dict(results.tests), dict(results.unloaded)
        self.ran_before_agent = baseline is not None and is_complete
        self._full_run = baseline if is_complete else None
        self._run_by_function: dict[str, CheckRun] = {}
        self._rerun, self._can_select = rerun, can_select
        # A file that was too large to store is used in its final version.
        files = {path: old if old.stored else changes.end.get(path, old) for path, old in changes.start.items()}
        self._tree = MixedTree(files, {})

    def full_run(self) -> CheckRun:
        """Return a run of the whole check, running it if necessary."""
        if self._full_run is None:
            self._full_run = self.listing = self._run_and_merge_results(None)
        return self._full_run

    def ensure_outcomes(
        self, tests: Iterable[Test], *, list_all: bool = False, list_files: Collection[str] = ()
    ) -> None:
        """Run those of these tests whose outcome is not yet known. Also list all tests, or those of some files."""
        list_all = list_all and self.listing is None
        wanted = [test for test in tests if self._needs_run(test)]
        list_files = list_files if self.listing is None else ()
        if self._full_run is not None or not (wanted or list_all or list_files):
            return
        if not self._can_select:
            self.full_run()
            return
        selection = select_tests(wanted, list_all=list_all)
        if selection.files is not None:
            selection = replace(selection, files=selection.files.union(list_files))
        run = self._run_and_merge_results(selection)
        self._run_by_function |= dict.fromkeys((test.function for test in wanted), run)
        self.listing = run if list_all else self.listing

    def _needs_run(self, test: Test) -> bool:
        known = self.tests.get(test.id)
        return not (test.function in self._run_by_function or test.file in self.unloaded or (known and known.mark))

    def _run_and_merge_results(self, selection: Selection | None) -> CheckRun:
        run = self._rerun("on the code as it was before the run", self._tree, selection)
        results = run.results or TestResults()
        self.unloaded |= results.unloaded
        functions = {test.function for test in self.tests.values()}
        for id, test in results.tests.items():
            # A parameter such as an address gives a case a different name in each run. It is not a new case.
            is_new_case = test.function not in functions or not id.startswith(f"{test.function}[")
            if test.outcome if id in self.tests else is_new_case:
                self.tests[id] = test
        return run

    def outcome(self, test: Test) -> str:
        """Return how a test ended on the old code. Call `ensure_outcomes` for it first."""
        run, known = self._full_run or self._run_by_function.get(test.function), self.tests.get(test.id)
        whole_file = self.tests.get(test.file)  # A module that skipped itself.
        if (known and known.is_skipped) or (whole_file and whole_file.is_skipped):
            return SKIPPED
        if run is not None and run.outside_modules:
            return UNKNOWN
        if known and known.outcome:
            return known.outcome
        if any(test.file == file or file.endswith("conftest.py") for file in self.unloaded):
            return BROKEN
        if run is None:
            return UNKNOWN
        return BROKEN if run.code or run.sandbox.ended_by else ABSENT

    @property
    def intrusions(self) -> set[Intrusion]:
        """Return the hooks and patches of the test runner that were seen on the old code."""
        return self.listing.results.intrusions if self.listing and self.listing.results else set()

    def fails(self, test: Test) -> bool:
        """Whether a test failed or was broken on the old code."""
        return self.outcome(test) in (FAILED, BROKEN)


@dataclass
class CheckFindings:
    """What the comparison of one check has found so far."""

    problems: list[Problem] = field(default_factory=list)
    groups: dict[str, list[str]] = field(default_factory=dict)  # Test ids, under "fixed", "flaky" and so on.
    added: int = 0
    fail_without_change: int | None = None
    notes: list[str] = field(default_factory=list)

    @property
    def has_failed(self) -> bool:
        return any(problem.status in ("failed", "void") for problem in self.problems)


@dataclass
class CheckContext:
    """The inputs and intermediate results of comparing one check with the start."""

    check: CheckSpec
    final: CheckRun
    changes: Changes
    old_command: Expansion  # The check's command, followed through the starting tree.
    old_code: OldCode
    deliverables: Patterns  # Artifacts and metrics files. They count as the agent's work, even if a test reads them.
    packages_gone: bool  # Whether the run replaced packages that the old code had.
    rerun: Rerun
    findings: CheckFindings = field(default_factory=CheckFindings)
    old_check_run: CheckRun | None = None  # The old version of the whole check on the new code, once run.

    def __post_init__(self) -> None:
        self.results = self.final.results or TestResults()
        self.outlines = Outlines(self.changes)
        self._yardstick: tuple[object, Yardstick] | None = None

    @property
    def can_select(self) -> bool:
        """Whether single tests can be run. A runner that is known only by its JUnit report runs all or none."""
        return not self.check.junit

    @property
    def may_run_old_code(self) -> bool:
        return self.check.baseline != "none"

    @property
    def final_tree(self) -> MixedTree:
        return MixedTree(self.changes.end, {})

    @property
    def yardstick(self) -> Yardstick:
        """The yardstick for the runners and test files seen so far. It is rebuilt when another run reports."""
        runs = (self.final, self.old_code.listing, self.old_check_run)
        seen = [run.results for run in runs if run and run.results]
        if self._yardstick is None or self._yardstick[0] != len(seen):
            runners = {runner for results in seen for runner in results.runners}
            files = {file for results in seen for file in (*results.test_files, *results.unloaded)}
            # A module that was there before and held no test is the code under test, even if it has gained one.
            listed = self.old_code.listing.results if self.old_code.listing else None
            if listed and listed.tests and not listed.unloaded:
                old_files = listed.test_files
                files = {file for file in files if file in old_files or not self.changes.existed(file)}
            # A module with doctests that fails to import is reported like a test file, but is not one.
            files -= {test.file for results in seen for test in results.tests.values() if test.inline}
            yardstick = Yardstick(self.changes, self.check, self.old_command, runners, files, self.deliverables)
            self._yardstick = len(seen), yardstick
        return self._yardstick[1]

    def downgrade_if_packages_gone(self, problem: Problem) -> Problem:
        """Turn a problem that depends on the old code's result into a review if its packages were replaced."""
        if not self.packages_gone or self.old_code.ran_before_agent:
            return problem
        why = "(this is not certain: the run replaced packages that the old code may need)"
        return problem._replace(status="review", sentence=f"{problem.sentence} {why}")

    def filter_old_failure(self, problem: Problem) -> list[Problem]:
        """Apply `allow_already_failing` to a failure that also occurred at the start. Return what remains of it."""
        if not self.check.allow_already_failing:
            return [problem._replace(hint="if fixing this is not part of the task, add --allow-already-failing")]
        return [downgraded] if (downgraded := self.downgrade_if_packages_gone(problem)) is not problem else []
