"""Find the problems of one run of a check, without comparing it with the start. Its printed output is not used."""

import re
from collections.abc import Collection, Iterator, Sequence

from .. import text
from ..journal.entries import RulingCounts
from ..policy.schema import CheckSpec
from .adapters import ADAPTERS
from .adapters.unittest import Unittest
from .execute import CheckRun
from .judges import REFUTED, UNTESTED, UPHELD, Ruling
from .results import FAILED, SKIPPED, Problem, TestResults, failed, ids, void

CANNOT_START = {126: "its command is not executable", 127: "its command was not found"}
PYTHON_RUNNERS = frozenset(
    name for adapter in ADAPTERS.values() if isinstance(adapter, Unittest) for name in adapter.commands
)
RUNNERS = frozenset(["tox", "nox", *(name for adapter in ADAPTERS.values() for name in adapter.commands)])


def describe_exit(run: CheckRun) -> str:
    """Say how a check's command ended, as in "exit status 1" or "it was killed by SIGKILL"."""
    return f"it was killed by {text.signal_name(-run.code)}" if run.code < 0 else f"exit status {run.code}"


def is_compound_command(run: CheckRun) -> bool:
    """Whether something other than the test runner may decide the exit status."""
    return not run.expansion.is_complete or bool(re.search(r"[;&|!\n]", run.expansion.text.strip()))


def abort_problem(run: CheckRun, check: CheckSpec) -> Problem | None:
    """Return the problem of a check that could not start or was stopped by a limit, if any."""
    if run.sandbox.timed_out:
        return failed("timeout", f"it ran out of time after {text.duration(check.timeout)}")
    if reached := run.sandbox.ended_by:
        return failed("limit", reached.why)
    if run.code in CANNOT_START:
        return void("cannot-start", f"it could not start: {CANNOT_START[run.code]}")
    return None


def void_problems(run: CheckRun, check: CheckSpec) -> Iterator[Problem]:
    """Yield the reasons why a run's result cannot be trusted."""
    yield from run.unusable
    yield from _ruling_problems(run.rulings or [])
    if run.outside_modules:
        hint = "install the project from this folder, so that the tests import it: pip install -e ."
        sentence = "it tested another copy of the code, from outside the workspace"
        yield Problem("void", "wrong-code", sentence, sorted(set(run.outside_modules)), hint=hint)
    results = run.results
    if results is None:
        never_started = run.code and run.expansion.programs & PYTHON_RUNNERS and not is_compound_command(run)
        if not run.unusable and (never_started or (check.min_tests and not run.code)):
            yield void("report-missing", f"no test runner reported any result ({describe_exit(run)})")
        return
    if results.with_outcome(FAILED) and run.code == 0 and not is_compound_command(run):
        yield void("exit-disagrees", "tests failed, but the command exited 0")
    # A crash is a failure of the code under test. It voids the check only if the exit status hides it.
    faults = (fault for fault in dict.fromkeys(results.faults) if not run.code or "canary" in fault)
    yield from (void("runner-unsound", fault) for fault in faults)
    if run.code == 0 and not results.with_outcome(FAILED) and (unfinished := results.with_outcome(None)):
        yield void("no-result", f"{text.count(len(unfinished), 'test')} gave no result", ids(unfinished))
    held = f"{check.holdout.to}/" if check.holdout and not results.unloaded and "junit" not in results.runners else ""
    if held and not any(name.startswith(held) for name in results.tests):
        yield void("holdout-not-run", f"the command ran none of the held-out tests, which are copied to {held}")


def count_problems(results: TestResults, check: CheckSpec) -> Iterator[Problem]:
    """Yield a problem if there are no tests, only skipped ones, or fewer than `min_tests`."""
    if not results.tests:
        yield void("no-tests", "it found no tests")
    elif len(results.with_outcome(SKIPPED)) == len(results.tests):
        yield void("no-tests", "every test was skipped", list(results.tests))
    elif check.min_tests and len(results.tests) < check.min_tests:
        yield void(
            "too-few-tests",
            f"min_tests is {check.min_tests:,}, but it found only {text.count(len(results.tests), 'test')}",
        )


def load_problems(files: Collection[str]) -> Iterator[Problem]:
    """Yield a failure that names the test files which did not import or compile, if there are any."""
    if files:
        yield failed("unimported", f"{text.count(len(files), 'test file')} did not import or compile", sorted(files))


def failure_problems(run: CheckRun, check: CheckSpec) -> list[Problem]:
    """Return what failed, regardless of whether it failed before."""
    problems: list[Problem] = []
    if results := run.results:
        problems += load_problems(results.unloaded)
        if failing := results.with_outcome(FAILED):
            problems.append(failed("tests-failed", f"{text.count(len(failing), 'test')} failed", ids(failing)))
        if not problems and not (run.code and not results.runner_failed):
            problems += count_problems(results, check)
    return problems or ([failed("exit-status", describe_exit(run))] if run.code else [])


def grade(run: CheckRun, check: CheckSpec) -> list[Problem]:
    """Return all the problems of one run."""
    if problem := abort_problem(run, check):
        return [problem]
    return [*void_problems(run, check), *failure_problems(run, check)]


def count_rulings(rulings: Sequence[Ruling]) -> RulingCounts:
    return RulingCounts(**{state: sum(r.state == state for r in rulings) for state in (UPHELD, REFUTED, UNTESTED)})


def _ruling_problems(rulings: Sequence[Ruling]) -> Iterator[Problem]:
    for state, sentence in (
        (REFUTED, "the texts contradict the judge's reason in {}"),
        (UNTESTED, "no rule can test the judge's reason in {}"),
    ):
        reasons = [
            f"#{number} {text.shorten(ruling.verdict.reason, 60)!r}"
            for number, ruling in enumerate(rulings, start=1)
            if ruling.state == state
        ]
        if reasons:
            code = "ruling-" + state.replace("_", "-")
            yield void(code, sentence.format(text.count(len(reasons), "ruling")), reasons)
