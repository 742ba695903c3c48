"""Compare a check's final run with the start: which tests are newly broken, already failing, flaky or fixed.

The entry points are `compare_counted` and `compare_uncounted`. Each step reruns only the tests that it needs.
"""

import re
from collections.abc import Iterator

from .. import text
from . import assertions, edited_tests, grading
from .adapters import ADAPTERS
from .baseline import BROKEN, CheckContext, select_tests
from .impact import unmatched
from .outline import PLACEHOLDER
from .results import FAILED, PASSED, SKIPPED, Problem, Test, TestResults, failed, group_by, ids, review

MAX_ROUNDS = 3
MAX_CHANGED_FILES = 100
# The time for finding fixed tests: this share of the suite's time, but at least this many seconds.
FIXED_TESTS_SHARE, FIXED_TESTS_SECONDS = 0.05, 0.3
DOCUMENTATION_PATH = re.compile(
    r"\.(?:md|rst|adoc|png|jpe?g|gif|svg)\Z|(?:^|/)(?:\.github/|LICEN[CS]E|AUTHORS|CHANGE|README)"
)
FAILURE_MESSAGES = {
    "newly_broken": "{} passed before the run, and now {fails}",
    "already_failing": "{} failed before the run, and still {fails}",
    "new_failing": "{} that the run added or changed {fails}",
}


def _uncounted_problems(context: CheckContext) -> list[Problem]:
    """Return the problems of an uncounted check that failed."""
    status = grading.describe_exit(context.final)
    if not context.may_run_old_code:
        return [failed("exit-status", status)]
    old = context.old_code.full_run()
    if old.code or old.sandbox.ended_by:
        return context.filter_old_failure(failed("exit-status", f"{status}; it failed before the run too"))
    if _old_run_is_a_retry(context) or not context.rerun("to see if the check is flaky", context.final_tree, None).code:
        return [review("flaky", f"it is flaky: it failed ({status}), and passed when it was run again")]
    return [failed("exit-status", f"{status}; it passed before the run")]


def _old_run_is_a_retry(context: CheckContext) -> bool:
    """Whether the old code's run already was a retry: it ran after the agent, which changed nothing."""
    return not context.changes.paths and not context.old_code.ran_before_agent


def _test_problems(context: CheckContext) -> list[Problem]:
    """Sort the tests into the findings' groups, and return the problems that follow from those."""
    results, groups = context.results, context.findings.groups
    status = _classify_and_run_rest(context)
    groups["fixed"] = ids([test for test in results.with_outcome(PASSED) if _failed_before(context, test)])
    groups["never_run"] = ids(_never_run(context)) if context.final.code else []

    problems = list(grading.load_problems(_unexcused_unloaded(context)))
    for name, sentence in FAILURE_MESSAGES.items():
        if tests := groups.get(name):
            message = sentence.format(text.count(len(tests), "test"), fails="fails" if len(tests) == 1 else "fail")
            problem = failed("tests-failed", message, tests)
            problems += context.filter_old_failure(problem) if name == "already_failing" else [problem]
    if flaky := groups.get("flaky"):
        message = f"{text.count(len(flaky), 'flaky test')} failed, and passed when run again"
        problems.append(review("flaky", message, flaky))
    if any(problem.status == "failed" for problem in problems):
        return problems
    # A runner that finds no test exits non-zero too. That is reported separately, as no-tests.
    if status and (results.tests or not results.runner_failed):
        problems.append(failed("exit-status", grading.describe_exit(context.final)))
    elif unfinished := ids(results.with_outcome(None)):
        problems.append(failed("no-result", f"{text.count(len(unfinished), 'test')} never ran", unfinished))
    return problems


def _classify_and_run_rest(context: CheckContext) -> int:
    """Classify the failures, and return the exit status that still counts.

    If every failure is excused or flaky, also run the tests that those failures kept from running.
    """
    results, excused = context.results, context.check.allow_already_failing
    status, classified = context.final.code, set[str]()
    for _ in range(MAX_ROUNDS):
        failing = [test for test in results.with_outcome(FAILED) if test.id not in classified]
        classified.update(ids(failing))
        _classify(context, failing)
        counting = FAILURE_MESSAGES.keys() - ({"already_failing"} if excused else set())
        if any(map(context.findings.groups.get, counting)) or _unexcused_unloaded(context):
            break
        if not (classified or results.unloaded):
            break
        context.old_code.ensure_outcomes([], list_all=bool(context.changes.paths))
        waiting = _never_run(context)
        if not context.can_select or not (waiting or grading.is_compound_command(context.final)):
            return 0
        selection = select_tests(waiting, list_all=True)
        rest = context.rerun("for the tests that did not run", context.final_tree, selection)
        results.add_session(list((rest.results or TestResults()).tests.values()))
        status = rest.code if excused else 0
        if not results.with_outcome(None) and classified.issuperset(ids(results.with_outcome(FAILED))):
            return status
    _classify(context, [test for test in results.with_outcome(FAILED) if test.id not in classified])
    return status


def _unexcused_unloaded(context: CheckContext) -> list[str]:
    """Return the test files that failed to load, except those that `allow_already_failing` excuses."""
    excused = context.old_code.unloaded if context.check.allow_already_failing else {}
    return [file for file in context.results.unloaded if file not in excused]


def _never_run(context: CheckContext) -> list[Test]:
    """Return the tests that reached no result, and the old tests that the final run should have listed but did not."""
    results, edited = context.results, set(context.changes.paths)
    functions = {test.function for test in results.tests.values()}
    old_tests = context.old_code.tests.values()
    unseen = [test for test in old_tests if test.function not in functions and not test.is_skipped]
    expected = [test for test in unseen if test.file not in edited or test.file in results.unloaded]
    return [*results.with_outcome(None), *expected]


def _failed_before(context: CheckContext, test: Test) -> bool:
    outcome = context.old_code.outcome(test)
    could_not_load = outcome == BROKEN and test.file in context.old_code.unloaded
    return outcome == FAILED or (could_not_load and context.outlines.definition(test, old=True) is not None)


def _classify(context: CheckContext, failing: list[Test]) -> None:
    """Add each failing test to the group newly_broken, already_failing, new_failing or flaky."""
    old_code = context.old_code
    old_code.ensure_outcomes(failing)
    passed_before = [test for test in failing if old_code.outcome(test) == PASSED]
    flaky = set(ids(passed_before))
    if passed_before and not _old_run_is_a_retry(context):
        selection = select_tests(passed_before) if context.can_select else None
        again = context.rerun("to see if the failures are flaky", context.final_tree, selection).results
        flaky &= set(ids(again.with_outcome(PASSED) if again else []))
    for test in failing:
        before = old_code.outcome(test)
        # allow_already_failing excuses only a test that was seen to fail, and not one whose file did not load.
        is_old = before == FAILED if context.check.allow_already_failing else _failed_before(context, test)
        group = "newly_broken" if before == PASSED else "already_failing" if is_old else "new_failing"
        context.findings.groups.setdefault("flaky" if test.id in flaky else group, []).append(test.id)


def _possibly_fixed(context: CheckContext) -> list[Test]:
    """Return the quickest of the passing old tests that name a function or a class which the run changed."""
    names: set[str] = set()
    for path in context.yardstick.work[:MAX_CHANGED_FILES] if context.can_select else ():
        old, new = context.outlines.get(path, old=True), context.outlines.get(path, old=False)
        for fragment in unmatched(new.shared, old.shared) if old and new else ():
            names |= {fragment.name, *fragment.scope} if fragment.name else {path.rpartition("/")[2].partition(".")[0]}
    if not names:
        return []
    mention, passing = re.compile(rf"\b(?:{'|'.join(map(re.escape, names))})\b"), context.results.with_outcome(PASSED)
    files = {file for file in {test.file for test in passing} if mention.search(context.changes.texts(file)[0])}
    cases = group_by((test for test in passing if test.file in files), lambda test: test.function)

    def cost(tests: list[Test]) -> float:
        return sum(test.seconds + 0.001 for test in tests)

    budget, chosen = max(FIXED_TESTS_SECONDS, FIXED_TESTS_SHARE * context.final.seconds), []
    for tests in sorted(cases.values(), key=cost):
        definition = context.outlines.definition(tests[0], old=True)
        if definition and mention.search(definition.text):
            if (budget := budget - cost(tests)) < 0:
                break
            chosen += tests
    return chosen


def fails_tests_on_purpose(context: CheckContext) -> bool:
    """Whether the check is a program that makes tests fail on purpose, as a mutation tester does."""
    ignores_failures = context.final.code == 0 and context.results.with_outcome(FAILED) and context.can_select
    if not ignores_failures or not context.may_run_old_code or context.old_command.programs & grading.RUNNERS:
        return False
    old = context.old_code.full_run()
    return old.code == 0 and bool(old.results and old.results.with_outcome(FAILED))


def compare_uncounted(context: CheckContext, *, may_have_had_tests: bool) -> None:
    """Compare a check in which no test was counted."""
    findings = context.findings
    if context.final.code:
        findings.problems += _uncounted_problems(context)
    if findings.has_failed or not context.changes.paths:
        return
    if context.yardstick.edits:
        edited_tests.run_old_check(context)
    elif context.old_command.programs & grading.RUNNERS:
        context.old_code.ensure_outcomes([], list_all=context.may_run_old_code)
    earlier = (run.results for run in (context.old_code.listing, context.old_check_run) if run)
    if may_have_had_tests and not context.final.code and any(results and results.tests for results in earlier):
        findings.problems += edited_tests.judge_tests(context)[0]
    elif context.old_check_run:
        findings.problems += edited_tests.judge_command(context, context.old_check_run)


def compare_counted(context: CheckContext) -> None:
    """Compare a check whose runner reported its tests."""
    findings = context.findings
    if context.may_run_old_code:
        findings.problems += _skips_for_lost_packages(context)
        _run_old_tests(context)
        findings.problems += _test_problems(context)
    else:
        findings.problems += grading.failure_problems(context.final, context.check)
    if not findings.has_failed and context.changes.paths:
        problems, added = edited_tests.judge_tests(context)
        findings.problems += problems
        _count_added(context, [test for test in added if test.outcome == PASSED])
    if not findings.has_failed:
        # Removed tests are already reported, so they do not also count as no-tests.
        is_reported = not context.final.code and any(problem.code == "tests-removed" for problem in findings.problems)
        count_problems = grading.count_problems(context.results, context.check)
        findings.problems += [problem for problem in count_problems if not (is_reported and problem.code == "no-tests")]


def _skips_for_lost_packages(context: CheckContext) -> Iterator[Problem]:
    """Yield a review for tests that may be skipped only because the run removed packages.

    The old code would now skip them too, so running it cannot show whether they ran at the start.
    """
    old_code = context.old_code
    if not context.packages_gone or old_code.ran_before_agent:
        return

    def may_be_new(test: Test) -> bool:
        before = old_code.tests.get(test.id)
        if before is None:
            return test.id == test.file and context.changes.existed(test.file)
        return not before.is_skipped and bool(test.mark or "import" in test.note.lower())

    if skipped := ids(list(filter(may_be_new, context.results.with_outcome(SKIPPED)))):
        sentence = "the run removed or replaced packages, and these tests may be skipped because of that"
        yield review("not-compared", sentence, skipped)


def _run_old_tests(context: CheckContext) -> None:
    """Run the old code once: list its tests if some may be gone, and run those that fail, skip or may be fixed."""
    results, changes = context.results, context.changes
    if not changes.paths:
        return
    adapters = [ADAPTERS[name] for name in results.runners if name in ADAPTERS]
    paths = [
        path for path in changes.paths if not DOCUMENTATION_PATH.search(path) or path in context.yardstick.all_edits
    ]
    list_all = any(a.may_change_list(path, changes.differing_lines(path)) for path in paths for a in adapters)
    can_generate = bool(paths) and any(adapter.generates_tests for adapter in adapters)
    incomplete = _files_that_may_lack_tests(context) if can_generate and not list_all else []
    # In Go and Rust, a mark is in the test's source, and so is judged with its edits.
    unsure = [test for test in results.with_outcome(SKIPPED) if paths and (list_all or can_generate or not test.mark)]
    unsure = [test for test in unsure if not _always_skipped(context, test)]
    wanted = [*results.with_outcome(FAILED), *unsure, *_possibly_fixed(context)]
    context.old_code.ensure_outcomes(wanted, list_all=list_all, list_files=incomplete)

    listing = context.old_code.listing
    if listing is None or (listing.results and (listing.results.tests or listing.results.unloaded)):
        return
    # A missing report means that the old code never reached its tests. An unreadable one may hide them.
    if damaged := [why for why in map(str, listing.unusable) if not re.search("it is (?:missing|stale)", why)]:
        sentence = f"supervisor could not list the tests that existed before the run, because {damaged[0]}"
        context.findings.problems.append(review("not-compared", sentence))
    elif listing.code and context.yardstick.old_tests:
        status = grading.describe_exit(listing)
        context.findings.notes.append(f"before the run, this check failed without running any test ({status})")


def _always_skipped(context: CheckContext, test: Test) -> bool:
    """Whether the old source shows that a test was skipped at the start, so the old code need not run it."""
    definition = context.outlines.definition(test, old=True)
    is_edited = test.file in context.changes.paths
    return definition is not None and not is_edited and assertions.is_always_skipped(definition)


def _files_that_may_lack_tests(context: CheckContext) -> list[str]:
    """Return the old test files that define an unreported test, or whose tests the changed code may generate."""
    yardstick, outlines = context.yardstick, context.outlines
    code_changed = not all(map(DOCUMENTATION_PATH.search, yardstick.work))
    by_file: dict[str, list[Test]] = {file: [] for file in yardstick.old_tests if context.changes.exists(file)}
    by_file |= group_by(context.results.tests.values(), lambda test: test.file)

    def may_lack_tests(file: str) -> bool:
        if (outline := outlines.get(file, old=False)) is None:
            return bool(by_file[file]) or yardstick.is_test_file(file)
        found = [outline.find(test.function) for test in by_file[file]]
        if {test.key for test in outline.tests} - {test.key for test in found if test}:
            return True
        is_generated = len(found) > len(outline.tests) or not all(t and not PLACEHOLDER.search(t.name) for t in found)
        return is_generated and code_changed

    return [file for file in by_file if context.changes.existed(file) and may_lack_tests(file)]


def _count_added(context: CheckContext, added: list[Test]) -> None:
    """Count the new tests, and those of them that fail on the old code. This does not affect the verdict."""
    findings = context.findings
    findings.added = len(added)
    if not added or not context.can_select or not context.may_run_old_code or findings.has_failed:
        return
    if all(DOCUMENTATION_PATH.search(path) for path in context.yardstick.work):
        findings.fail_without_change = 0
        return
    tree = context.yardstick.new_on_old_code()
    run = context.rerun("with the new tests, on the old code", tree, select_tests(added))
    before = run.results.tests if run.results else {}
    not_failing = [test for test in added if test.id in before and before[test.id].outcome in (PASSED, SKIPPED)]
    findings.fail_without_change = None if run.outside_modules else len(added) - len(not_failing)
