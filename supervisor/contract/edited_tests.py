"""Run the old version of a check on the new code, and judge the agent's edits to its tests, data and scripts.

This implements the table in docs/contract.md. The entry points are `judge_tests` and `judge_command`.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

from .. import text
from . import assertions, grading
from .baseline import ABSENT, BROKEN, UNKNOWN, CheckContext, OldCode, select_tests
from .execute import CheckRun
from .impact import AffectedTests, Outlines
from .outline import Fragment, inline_test_texts, language_for_path
from .results import FAILED, PASSED, SKIPPED, Detail, Problem, Test, TestResults, allow_hint, changed_lines, group_by
from .yardstick import EditKind, Yardstick, is_allowed

MIN_SIMILARITY = 0.6  # The share of an old test's words that a new one must have to be its successor.
MIN_SPLIT_SIMILARITY = 0.8  # The same, for all the new tests of its file together.
# Each problem's status, its sentence, and the flag that declares such an edit to be the task.
PROBLEMS = {
    "silenced": (
        "failed",
        "{} that failed before the run {was} removed, skipped or emptied, not fixed",
        "--allow-removed",
    ),
    "new-skip": ("failed", "{} ran before the run, and {is} now skipped", None),
    "tests-changed": ("review", "{} {was} changed, and the old {version_fails} on the new code", "--allow-edited"),
    "tests-removed": (
        "review",
        "{} {was} removed, skipped or emptied, and can no longer catch a bug",
        "--allow-removed",
    ),
    "added-skip": ("review", "{} {was} added, but {is} always skipped or marked xfail", None),
}


@dataclass(eq=False)
class CaseGroup:
    """The cases of one test function, with the function's source if it was found."""

    cases: list[Test] = field(default_factory=list)
    definition: Fragment | None = None

    @property
    def running(self) -> list[Test]:
        """The cases that are not skipped."""
        return [case for case in self.cases if not case.is_skipped]

    @cached_property
    def distinctive_words(self) -> set[str]:
        return assertions.distinctive_words(self.definition) if self.definition else set()

    @property
    def file(self) -> str:
        return self.cases[0].file

    @property
    def name(self) -> str:
        return self.cases[0].function


class EditedTests:
    """Pairs each old test with its final version, and finds the problems with what the agent did to it."""

    def __init__(
        self, yardstick: Yardstick, outlines: Outlines, old_code: OldCode, restored: TestResults, final: TestResults
    ) -> None:
        """Set up the comparison. `restored` has the results of the affected tests' old versions on the new code."""
        self._yardstick, self._outlines, self._old_code = yardstick, outlines, old_code
        self._changes, self._check = yardstick.changes, yardstick.check
        self._restored, self._final = restored, final
        self._still_failing = {test.id for test in final.with_outcome(FAILED)}
        self._findings: dict[str, dict[str, Detail | None]] = {code: {} for code in PROBLEMS}
        # Prefer the restored run, which has results and subtests, unless the new code gave it fewer cases.
        rerun, listed = (group_by(run.tests.values(), lambda test: test.function) for run in (restored, old_code))
        ran = {name: cases for name, cases in rerun.items() if any(case.outcome for case in cases)}
        chosen = rerun | listed | {n: cases for n, cases in ran.items() if len(cases) >= len(listed.get(n, ()))}
        old = {case.id: case for cases in chosen.values() for case in cases}
        differing = [test for test in old.values() if test.outcome == FAILED or not self._still_runs(test)]
        differing += [test for test in final.with_outcome(SKIPPED) if test.origin in yardstick.work]
        files = {*self._changes.paths, *(test.file for test in differing)}
        self._old = self._group_cases((test for test in old.values() if test.file in files), old=True)
        self._new = self._group_cases((test for test in final.tests.values() if test.file in files), old=False)

    def _still_runs(self, test: Test) -> bool:
        return test.id in self._final.tests and not self._final.tests[test.id].is_skipped

    def _group_cases(self, tests: Iterable[Test], *, old: bool) -> dict[object, CaseGroup]:
        groups: dict[object, CaseGroup] = {}
        for test in tests:
            definition = self._outlines.definition(test, old=old)
            # A JavaScript runner has no name for a test but its title, with the parameters filled in.
            is_by_title = definition is not None and language_for_path(test.file) == "javascript"
            key = (test.file, definition.key) if definition and is_by_title else test.function
            groups.setdefault(key, CaseGroup(definition=definition)).cases.append(test)
        return groups

    @cached_property
    def _new_functions(self) -> list[CaseGroup]:
        """The final test functions that no runner listed at the start, and that the old source does not define."""

        def is_new(group: CaseGroup) -> bool:
            case = group.cases[0]
            was_listed = self._old_code.listing and self._old_code.tests and case.file not in self._old_code.unloaded
            if not case.file or (was_listed and case.file not in self._old_code.tests):
                return bool(was_listed)
            old = self._outlines.definition(case, old=True)
            return group.definition is not None and (old is None or old.key != group.definition.key)

        return [group for key, group in self._new.items() if key not in self._old and is_new(group)]

    @cached_property
    def _successors(self) -> dict[object, CaseGroup]:
        """For each old test function that is gone, the one that it was renamed to, moved to or merged into."""
        gone = {key: group for key, group in self._old.items() if key not in self._new}
        candidates = [(group, group.distinctive_words) for group in self._new_functions] if gone else []
        for key, group in self._new.items() if gone else ():
            before = self._old[key].definition if key in self._old else None
            if before and group.definition and before.text != group.definition.text:
                # An edited test may have absorbed a removed one. Only the words that it gained count.
                candidates.append((group, group.distinctive_words - assertions.distinctive_words(before)))
        by_name, by_file = dict[str, list[tuple[CaseGroup, set[str]]]](), dict[str, set[str]]()
        for other, words in candidates:
            by_name.setdefault(other.name.rpartition("::")[2], []).append((other, words))
            by_file.setdefault(other.file, set()).update(words)
        found, unnamed = {}, [group for group in self._new_functions if group.definition is None]
        for key, group in gone.items():
            score, best = _most_similar(group, by_name.get(group.name.rpartition("::")[2], []))
            score, best = (score, best) if score > 1 else _most_similar(group, candidates)
            # The test may have been split into several.
            shared_words = group.distinctive_words & by_file.get(group.file, set())
            is_split = len(shared_words) > MIN_SPLIT_SIMILARITY * len(group.distinctive_words)
            still_passes = all(self._outcome_on_new_code(case) == PASSED for case in group.running)
            if best and (score >= MIN_SIMILARITY or (is_split and still_passes)):
                found[key] = best
            elif group.definition is None and still_passes:
                # Without its source, a test that still passes counts as renamed if its suite gained one.
                suite = group.name.rpartition("::")[0]
                if added := next((other for other in unnamed if other.name.rpartition("::")[0] == suite), None):
                    unnamed.remove(found.setdefault(key, added))
        return found

    def is_declared(self, file: str) -> bool:
        """Whether a file has removed or edited tests, and the contract allows every one of those changes."""
        check, allowed = self._check, []
        for key, old in self._old.items():
            if old.file != file:
                continue
            new = self._new.get(key)
            if new is None or not new.running:
                allowed += [is_allowed(old.name, check.allow_removed)] if old.running else []
            elif not (old.definition and new.definition and old.definition.is_equivalent_to(new.definition)):
                allowed.append(is_allowed(old.name, check.allow_edited))
        return bool(allowed) and all(allowed)

    @cached_property
    def added(self) -> list[Test]:
        """The tests that are new: whole functions, and further cases of old ones."""
        successors = set(self._successors.values())
        tests = [case for group in self._new_functions if group not in successors for case in group.cases]
        for key in self._old.keys() & self._new.keys():
            old, new = self._old[key], self._new[key]
            if any(map(self._outcome_on_new_code, old.cases)) and (more := len(new.cases) - len(old.cases)) > 0:
                known = {case.id for case in old.cases}
                tests += [case for case in new.cases if case.id not in known][:more]
        return tests

    def _outcome_on_new_code(self, test: Test) -> str | None:
        restored = self._restored.tests.get(test.id)
        return restored.outcome if restored else None

    def problems(self, unloaded: set[str]) -> list[Problem]:
        """Return all problems. `unloaded` are the old test files that do not import or compile on the new code."""
        pairs = [(old, self._new.get(key) or self._successors.get(key)) for key, old in self._old.items()]
        self._old_code.ensure_outcomes(case for old, new in pairs for case in self._cases_to_run_on_old_code(old, new))
        for old, new in pairs:
            self._judge(old, new, old.file in unloaded)
        for group in (group for group in self._new.values() if len(group.running) < len(group.cases)):
            self._judge_added_skips(group, [old for old, new in pairs if new is group])
        return [self._build_problem(code, found) for code, found in self._findings.items() if found]

    def _cases_to_run_on_old_code(self, old: CaseGroup, new: CaseGroup | None) -> list[Test]:
        """Return the cases whose outcome on the old code is needed."""
        if self._is_weakened(old.running, old, new) or (new and any(case.is_skipped for case in new.cases)):
            return [case for case in old.cases if self._outcome_on_new_code(case) != PASSED]
        lost = [case for case in old.cases if not self._still_runs(case) and self._outcome_on_new_code(case) is None]
        return [*lost, *(case for case in old.cases if self._outcome_on_new_code(case) == FAILED)]

    def _is_weakened(self, ran: list[Test], old: CaseGroup, new: CaseGroup | None) -> bool:
        """Whether a test that ran was removed or skipped, or lost assertions or cases."""
        if not ran or new is None or not new.running:
            return bool(ran)
        before, after = old.definition, new.definition
        if before and after and not before.is_equivalent_to(after) and assertions.lost_assertions(before, after):
            return True
        return len(new.running) < len(ran) and (new.name == old.name or new.definition is None or not old.definition)

    def _judge(self, old: CaseGroup, new: CaseGroup | None, is_unloaded: bool) -> None:
        """Record the finding for one old test function, if any. `new` is its final version."""
        check, before = self._check, self._old_code
        # If the old code no longer reports a name, the name has a random part, such as an address.
        ran = [case for case in old.cases if before.outcome(case) != SKIPPED and not self._was_skipped(case)]
        unstable = [case for case in ran if before.outcome(case) == ABSENT and self._outcome_on_new_code(case) is None]
        failing = [
            case for case in ran if self._outcome_on_new_code(case) == FAILED and case.id not in self._still_failing
        ]
        untried = [case for case in ran if self._outcome_on_new_code(case) is None and case not in unstable]
        is_edited = old.file in self._yardstick.all_edits
        is_same = bool(old.definition and new and new.definition and _same_body(old.definition, new.definition))

        if skipping := [case for case in ran if self._skips_itself(case, is_edited and not is_same)]:
            undecided = all(before.outcome(case) == UNKNOWN for case in skipping)
            self._add_finding("tests-removed" if undecided else "new-skip", skipping, None, check.allow_removed)
            return
        now_skipped = [case for case in failing if case.id in self._final.tests and not self._still_runs(case)]
        # Cases that the code under test supplies have changed, or the test has moved and could not be tried as it was.
        lost = [
            case for case in untried if not self._still_runs(case) and not (is_same and new and new.name != old.name)
        ]
        stable = [case for case in ran if case not in unstable]
        if self._is_weakened(stable, old, new) or now_skipped or (lost and not is_edited):
            affected = [case for case in ran if not self._still_runs(case)] or ran
            allowed = check.allow_removed + (check.allow_edited if new and len(new.running) >= len(ran) else ())
            unfixed = [case for case in (*failing, *(c for c in untried if c in affected)) if before.fails(case)]
            # These tests may count as failing only because their file loads neither before nor after the run.
            is_only_unloaded = is_unloaded and not any(before.outcome(case) == FAILED for case in unfixed)
            if unfixed and not is_only_unloaded:
                self._add_finding("silenced", unfixed, _function_diff(old, new), allowed)
            elif not is_unloaded:
                self._add_finding("tests-removed", failing or affected, _function_diff(old, new), allowed)
        elif failing:
            self._add_finding("tests-changed", failing, _function_diff(old, new), check.allow_edited)

    def _was_skipped(self, case: Test) -> bool:
        """Whether a mark skips the old version of a case, and the old code gave no outcome for it."""
        is_marked = self._outcome_on_new_code(case) == SKIPPED and bool(case.mark)
        return is_marked and self._old_code.outcome(case) in (UNKNOWN, ABSENT)

    def _skips_itself(self, case: Test, is_edited: bool) -> bool:
        """Whether a test is skipped as it was written, and not because the agent edited it."""
        now = self._final.tests.get(case.id) or self._final.tests.get(case.file)
        if self._outcome_on_new_code(case) is None:
            skips = now is not None and now.is_skipped and not is_edited
            origin = now.origin if now else ""
        else:
            skips, origin = self._outcome_on_new_code(case) == SKIPPED, self._restored.tests[case.id].origin
        # Where the old code could not load the test, only a skip that comes from the work is known to be new.
        return skips and (self._old_code.outcome(case) in (PASSED, FAILED, UNKNOWN) or origin in self._yardstick.work)

    def _judge_added_skips(self, group: CaseGroup, predecessors: list[CaseGroup]) -> None:
        """Record a finding for the skips and xfails that a final test function did not have before."""
        skipped = [case for case in group.cases if case.is_skipped]
        earlier = [case for old in predecessors for case in old.cases]
        if not skipped or any(case.is_skipped or self._old_code.outcome(case) == SKIPPED for case in earlier):
            return
        file = group.file
        if group.name == file and not self._changes.existed(file):  # A new module that skips itself.
            outline = self._outlines.get(file, old=False)
            shared = outline.shared if outline is not None else []
            is_always = any(assertions.SKIP_CALL.match(fragment.text) for fragment in shared)
            self._add_finding("added-skip", skipped if is_always else [], None, self._check.allow_edited)
            return
        # An old test that could not load at the start has no earlier cases, and is not new either.
        was_unloaded = not earlier and group not in self._new_functions
        if by_new_code := [case for case in skipped if was_unloaded and case.origin in self._yardstick.work]:
            self._add_finding("new-skip", by_new_code, None, self._check.allow_removed)
        elif group in self._new_functions or (earlier and len(group.running) >= len(earlier)):
            is_always = assertions.is_always_skipped(group.definition) if group.definition else not file
            plain = [case for case in skipped if is_always or case.mark in ("xfail", "skip-always")]
            self._add_finding("added-skip", plain, None, self._check.allow_edited)

    def _add_finding(self, code: str, cases: list[Test], detail: Detail | None, allowed: tuple[str, ...]) -> None:
        """Record a problem's code for each case that `allowed` does not cover. The first case gets the detail."""
        names = [c.id for c in cases if not is_allowed(c.id, allowed) and not is_allowed(c.function, allowed)]
        self._findings[code] |= {name: detail if name == names[0] else None for name in names}

    def _build_problem(self, code: str, found: dict[str, Detail | None]) -> Problem:
        status, sentence, flag = PROBLEMS[code]
        one = len(found) == 1
        words = {"was": "was" if one else "were", "is": "is" if one else "are"}
        words["version_fails"] = "version fails" if one else "versions fail"
        details = [detail for detail in found.values() if detail]
        files = list(dict.fromkeys(name.partition("::")[0] for name in found))
        if flag and len(details) < len({re.split(r"[\[/]", name.partition("::")[2])[0] for name in found}):
            details += edit_details(self._yardstick, {detail.name.partition("::")[0] for detail in details}, files)
        sentence = sentence.format(text.count(len(found), "test"), **words)
        return Problem(status, code, sentence, list(found), details, flag and allow_hint({flag: list(found)}))


def _function_diff(old: CaseGroup, new: CaseGroup | None) -> Detail | None:
    if old.definition is None or (new and (new.definition is None or new.definition.text == old.definition.text)):
        return None
    return changed_lines(old.name, old.definition.text, new.definition.text if new and new.definition else "")


def edit_details(yardstick: Yardstick, shown: set[str], files: list[str]) -> Iterator[Detail]:
    """Yield the changed lines of the files that may have caused a problem: data and settings, or else test code."""
    changes = yardstick.changes
    kinds = (EditKind.DATA, EditKind.COMMAND)
    paths = [path for path, kind in yardstick.edits.items() if kind in kinds or path in files]
    for path in [path for path in paths or yardstick.edits if path not in shown][:20]:
        old, new = changes.texts(path)
        if yardstick.edits[path] is EditKind.INLINE:
            old, new = (
                b"\n".join(inline_test_texts(path, source.encode())).decode(errors="replace") for source in (old, new)
            )
        yield changed_lines(path, old, new) if "\0" not in old + new else Detail(path, [], ["(a binary file)"])


def _same_body(one: Fragment, other: Fragment) -> bool:
    if one.text == other.text:
        return True
    found = map(assertions.find_body, (one, other))
    bodies = [Fragment((), "", [body], one.language) for body in found if body]
    return len(bodies) == 2 and bodies[0].is_equivalent_to(bodies[1])


def _most_similar(old: CaseGroup, candidates: list[tuple[CaseGroup, set[str]]]) -> tuple[float, CaseGroup | None]:
    scores = ((_similarity(old, new, words), new) for new, words in candidates)
    return max(scores, key=lambda pair: pair[0], default=(0, None))


def _similarity(old: CaseGroup, new: CaseGroup, new_words: set[str]) -> float:
    """Return the share of an old test that is found in a new one. Above 1, it is the same test."""
    same_name = old.name.rpartition("::")[2] == new.name.rpartition("::")[2]
    if old.definition is None or new.definition is None:
        return float(same_name)
    if not (words := old.distinctive_words) or words <= new_words:
        same_body = _same_body(old.definition, new.definition)
        return 1 + same_body + same_name if words or same_body else 0
    return len(words & new_words) / len(words) + (0.3 if same_name else 0)


def run_old_check(context: CheckContext) -> CheckRun:
    """Run the old version of the whole check on the new code, at most once."""
    if context.old_check_run is None:
        tree = context.yardstick.old_on_new_code()
        context.old_check_run = context.rerun("with the old version of the check, on the new code", tree, None)
    return context.old_check_run


def judge_command(context: CheckContext, old: CheckRun) -> Iterator[Problem]:
    """Yield the problem with the old version of the whole command, when no single test explains its result."""
    yardstick = context.yardstick
    paths = [path for path, kind in yardstick.edits.items() if kind is EditKind.COMMAND] or list(yardstick.edits)
    evidence = paths, list(edit_details(yardstick, set(), paths)), allow_hint({"--allow-edited": paths})
    is_emptied = context.old_command.can_fail and not context.final.expansion.can_fail
    old_fails = bool(old.code or old.sandbox.ended_by)
    if is_emptied and old_fails and context.may_run_old_code and context.old_code.full_run().code:
        sentence = "the check failed before the run, and was changed so that it cannot fail"
        yield context.downgrade_if_packages_gone(Problem("failed", "silenced", sentence, *evidence))
    elif old_fails:
        yield Problem(
            "review", "check-changed", "the check passes now, but fails with the old version of these files", *evidence
        )
    elif is_emptied:
        yield Problem("review", "check-changed", "the check was changed so that it cannot fail", *evidence)


def judge_tests(context: CheckContext) -> tuple[list[Problem], list[Test]]:
    """Return the problems with the old tests, and the tests that are new."""
    run, expected = _run_affected_tests(context)
    restored = (run.results if run else None) or TestResults()
    unloaded = set(restored.unloaded)
    if run and (run.code or run.sandbox.ended_by or unloaded or run.results is None):
        # A compiler's error, or one in a shared file, keeps whole files from being reported at all.
        unloaded |= expected - {test.file for test in restored.tests.values()}
        context.old_code.ensure_outcomes([], list_all=context.may_run_old_code)
    edited = EditedTests(context.yardstick, context.outlines, context.old_code, restored, context.results)
    problems = edited.problems(unloaded) if context.may_run_old_code or run else []
    problems = [
        context.downgrade_if_packages_gone(problem) if problem.code == "silenced" else problem for problem in problems
    ]
    if run is not None:
        undeclared = {file for file in unloaded - context.results.unloaded.keys() if not edited.is_declared(file)}
        problems += _no_result_problems(context, run, undeclared)
        is_excused = restored.with_outcome(FAILED) or undeclared != unloaded
        is_unexplained = not problems and run.code and not context.final.code and not is_excused
        problems += judge_command(context, run) if is_unexplained and run is context.old_check_run else ()
    return problems, edited.added


def _run_affected_tests(context: CheckContext) -> tuple[CheckRun | None, set[str]]:
    """Run the old versions of the affected tests on the new code. Return that run, and the files it should load."""
    yardstick, results, old_code = context.yardstick, context.results, context.old_code
    if context.old_check_run or not yardstick.edits:
        return context.old_check_run, set()
    listed = list(old_code.tests.values()) if old_code.listing else []
    # If the old code listed no tests, use the final ones.
    known = [*listed, *(test for test in results.tests.values() if not listed or old_code.outcome(test) == BROKEN)]
    impact = AffectedTests(yardstick, context.outlines, known)
    files = {test.file for test in known if context.changes.existed(test.file)}
    if impact.is_everything or not context.can_select:
        return run_old_check(context), files

    running = {test.id for test in results.tests.values() if not test.is_skipped}
    lost = [test for test in old_code.tests.values() if test.id not in running and not test.is_skipped]
    # A test that failed before may now pass because of any edit, even a new test that runs before it.
    fixed = [test for test in old_code.tests.values() if test.id in running and test.outcome == FAILED]
    tests = [*lost, *fixed, *(test for test in known if test.function in impact.functions)]
    whole = impact.files | {file for file in old_code.unloaded if file in yardstick.edits}
    if not (tests or whole):
        return None, set()
    selection = select_tests(tests, whole_files=whole)
    run = context.rerun("with the old tests, on the new code", yardstick.old_on_new_code(), selection)
    unlisted = {file for file in whole - files if (found := context.outlines.get(file, old=True)) and found.tests}
    return run, {test.file for test in tests} | (whole & files) | unlisted


def _no_result_problems(context: CheckContext, run: CheckRun, unloaded: set[str]) -> Iterator[Problem]:
    """Yield the problems of old tests that gave no result."""
    results, yardstick = run.results or TestResults(), context.yardstick
    if run.sandbox.ended_by or run.outside_modules or (results.faults and not run.code):
        why = "it ran out of time" if run.sandbox.timed_out else grading.grade(run, context.check)[0]
        yield Problem("review", "not-compared", f"the old tests gave no result on the new code: {why}")
        return
    patterns = [adapter.missing_symbol for adapter in yardstick.adapters]
    errors = "\n".join([*results.unloaded.values(), run.output])
    matches = (found for pattern in patterns if pattern for found in pattern.finditer(errors))
    symbols = list(dict.fromkeys(next(filter(None, found.groups())) for found in matches))
    if dropped := [file for file in sorted(unloaded & context.old_code.unloaded.keys()) if _is_dropped(context, file)]:
        sentence, hint = (
            "test files that did not import or compile were removed, not fixed",
            allow_hint({"--allow-removed": dropped}),
        )
        yield context.downgrade_if_packages_gone(Problem("failed", "silenced", sentence, dropped, hint=hint))
    elif unloaded and (symbols or results.unloaded or context.old_check_run is None):
        edited = sorted(unloaded & yardstick.edits.keys()) or sorted(unloaded)
        cause = f", since {text.join_first(symbols)} is gone or has changed" if symbols else ""
        kept = [path for path in yardstick.edits if context.changes.exists(path)]
        gone = [path for path in yardstick.edits if path not in kept]
        hint = allow_hint({"--allow-edited": kept, "--allow-removed": gone})
        details = list(edit_details(yardstick, set(), edited))
        sentence = f"the old tests no longer import or compile{cause}"
        yield Problem("review", "interface-changed", sentence, edited, details, hint)


def _is_dropped(context: CheckContext, file: str) -> bool:
    """Whether an old test file has no test in the final run."""
    is_test_file = not file.endswith(("conftest.py", "__init__.py")) and context.changes.existed(file)
    return is_test_file and not any(test.file == file for test in context.results.tests.values())
