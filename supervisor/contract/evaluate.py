"""Evaluate a run's checks and metrics, before the agent and after it. Importing this loads all the code for that."""

import os
import re
import shutil
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, suppress
from pathlib import Path

from msgspec import UNSET, UnsetType

from .. import limits, text
from ..backends.docker import DockerImage
from ..backends.launcher import Backend
from ..console import notice
from ..errors import UsageError
from ..gitignore import Patterns
from ..journal.entries import CheckResult, ExitStatus, NewTests, OutputDigest, TestCounts, TestGroup, masked
from ..outcome.rules import artifact_patterns
from ..policy.environment import SandboxEnvironment
from ..recording.output import OutputLog, check_output_name, reruns_output_name
from ..recording.recorder import Recorder
from . import comparison, grading, tampering
from .baseline import CheckContext, CheckFindings, OldCode
from .commands import Expansion, expand
from .execute import CheckExecutor, CheckRun, TreeRunner, make_paths_relative
from .holdout import overlaps_holdout, paths_to_hide, source_of, verify_hidden
from .metrics import MetricEvaluator
from .outside import indistinct_problem, outside_problem, relevant_paths
from .packages import PackageAuditor, PackageChanges
from .probe import LIST_ONLY, Selection
from .results import FAILED, Problem, TestResults, Unusable, review, shortened, status_and_reason, void
from .workspace_copy import Files
from .yardstick import INSTALLED, Changes, EditKind, MixedTree, read_stored

TEST_FAILURE_CODES = ("tests-failed", "unimported")
SHELL_BUILTINS = frozenset(
    ["cd", "command", "eval", "exec", "exit", "export", "read", "set", "trap", "type", "ulimit", "umask", "unset"]
)
# Old code may hang, so a rerun's timeout is these seconds plus this multiple of the final run's time.
RERUN_SECONDS, RERUN_FACTOR = 60, 10


class CheckEvaluator:
    """Runs one check before and after the agent, and journals its results."""

    def __init__(
        self,
        number: int,
        executor: CheckExecutor,
        recorder: Recorder,
        folder: Path,
        holdout_folder: Path | None,
        deliverables: Patterns,
        bypassed_program: str | None,
    ) -> None:
        self.check, self._confinement = executor.check, executor.backend.confinement
        self._number, self._executor, self._recorder, self._folder = number, executor, recorder, folder
        self._holdout_folder, self._deliverables = holdout_folder, deliverables
        self._bypassed_program = bypassed_program  # Its program in a virtual environment that is not active.
        self._baseline: CheckRun | None = None
        self._baseline_is_stale = False  # Whether someone else has since changed what it ran on.
        self._problems: list[Problem] = []
        self._attempt = 1
        self._start: Files = {}
        self._expansion = Expansion()

    @property
    def _baseline_method(self) -> str | None:
        """What is done before the agent starts: "collect", "run", or nothing."""
        if self.check.baseline or self.check.must_fail_before:
            return None if self.check.baseline == "none" else self.check.baseline or "run"
        runners = self._expansion.programs & grading.RUNNERS
        return "collect" if runners and runners <= grading.PYTHON_RUNNERS and not self.check.junit else None

    def _tree_runner(self, *, is_pristine: bool) -> TreeRunner:
        return TreeRunner(self._executor, self._recorder, self._holdout_folder, self._start if is_pristine else None)

    def run_baseline(self, start: Files | None) -> None:
        """List or run the tests before the agent. Pass the starting tree as `start` if the workspace has changed."""
        self._start = dict(self._recorder.index.tree.files) if start is None else start
        with closing(self._recorder.open_store()) as store:
            command = make_paths_relative(self.check.run, self._confinement.workspace)
            self._expansion = expand(command, lambda path: read_stored(store, self._start, path))
        name, started = f"the check `{text.shorten(self.check.run, 60)}`", time.monotonic()
        if program := self._missing_program():
            notice(
                f"{name} cannot run: {program} is not on PATH. It gives no result unless the agent installs {program}",
                hint="Activate the project's environment, or give the program's path in the check",
            )
        if self._baseline_method is None or (program and self._baseline_method == "collect"):
            return
        collect = self._baseline_method == "collect"
        if not collect:
            notice(f"running {name} once before the agent starts")
        log = self._folder / f"baseline-{self._number}.log"
        output = OutputLog(log, self._recorder.mask)
        try:
            with closing(self._tree_runner(is_pristine=True)) as trees:
                selection = LIST_ONLY if collect else None
                if start is None:
                    run = self._baseline = trees.run_current(output.add, selection)
                else:
                    run = self._baseline = trees.run_on_copy(MixedTree(start, {}), output.add, selection, None)
        except Unusable as why:
            raise UsageError(f"{name} could not be run before the agent starts: {why}") from None
        finally:
            kept = output.close()
        expected = ("no-result", "exit-status") if collect else ()
        problems = [problem for problem in grading.grade(run, self.check) if problem.code not in expected]
        self._recorder.record_check_changes(str(self.check.name), "baseline")
        self._record("baseline", run, CheckFindings(problems), started, kept, method=self._baseline_method)
        if collect and run.sandbox.timed_out:
            raise UsageError(
                f"{name} ran out of time while finding its tests",
                hint='Raise the timeout in its [[contract.check]] table, such as timeout = "1h"',
            )
        if collect and (reached := run.sandbox.ended_by):
            raise UsageError(
                f"{name} could not find its tests: {reached.why}", hint="Raise that limit under [limits] in your policy"
            )
        if self.check.baseline == "collect" and run.results is None and not self._expansion.programs & grading.RUNNERS:
            raise UsageError(
                f'{name} has baseline = "collect", but started no test runner that can list its tests',
                hint="Remove the baseline line from that check",
            )
        if any(problem.code == "report-missing" for problem in problems):
            notice(
                f"{name} does not start ({grading.describe_exit(run)}). It gives no result unless the agent fixes that",
                hint=f"Its output is in {log}",
            )
        if self._wrongly_passed_before:
            notice(
                f"{name} has must_fail_before, but it already passes. It cannot "
                "show a fix, so the outcome will be void",
                hint="Add a test that fails, or remove must_fail_before",
            )

    def _missing_program(self) -> str | None:
        """Return the first word of a simple command, if the shell would not find it."""
        simple = re.fullmatch(r"\s*(\w[\w.+-]*)(?: [^|;()\n]*)?", self.check.run)
        if simple is None or simple[1] in SHELL_BUILTINS or isinstance(self._confinement.container, DockerImage):
            return None
        folders = self._executor.env.get("PATH", os.defpath).split(":")
        path = ":".join(str(self._confinement.workspace / folder) for folder in folders)
        return None if shutil.which(simple[1], path=path) else simple[1]

    @property
    def _wrongly_passed_before(self) -> bool:
        """Whether the baseline passed although the check has `must_fail_before`."""
        start = self._baseline
        if not self.check.must_fail_before or start is None:
            return False
        has_failures = start.results and start.results.with_outcome(FAILED)
        return not (start.code or start.sandbox.ended_by or has_failures)

    def run_final(
        self, changes: Changes, packages: PackageChanges, packages_by_others: list[str], attempt: int
    ) -> None:
        """Run the check on the agent's work, compare it with the start, and journal the result."""
        started, run, findings, self._attempt = time.monotonic(), None, CheckFindings(), attempt
        output = OutputLog(self._folder / check_output_name(self._number, attempt), self._recorder.mask)
        reruns = OutputLog(self._folder / reruns_output_name(self._number, attempt), self._recorder.mask)
        with ExitStack() as stack:
            stack.callback(reruns.close)
            trees = stack.enter_context(closing(self._tree_runner(is_pristine=not packages)))
            try:
                run, by_others = self._run_current(trees, output)
                if by_others:
                    self._baseline_is_stale = True
                findings = self._judge(run, changes, packages, trees, reruns)
                if by_others := [*by_others, *packages_by_others]:
                    findings.problems.append(outside_problem(by_others))
                elif runs := self._recorder.indistinct_neighbours():
                    findings.problems.append(indistinct_problem(runs))
                if reruns.size and len(self._confinement.writable) > 1:  # An artifact may lie in a granted folder.
                    self._recorder.record_check_changes(str(self.check.name), on_copy=True)
            except (UsageError, Unusable) as error:
                findings.problems.append(void("cannot-start", f"it could not start: {error}"))
            finally:
                kept = output.close()
        if self._bypassed_program:
            hint = f"the check did not use {self._bypassed_program}. Activate that environment, and start a new run"
            findings.problems[:] = [p._replace(hint=hint) if p.code == "unimported" else p for p in findings.problems]
        self._record("final", run, findings, started, kept, reruns=reruns.close())
        self._problems = findings.problems

    def _run_current(self, trees: TreeRunner, output: OutputLog) -> tuple[CheckRun, list[str]]:
        """Run the check, and record its changes. Also return the paths that it depends on, and that others changed."""
        recorder, touches, began_ns = self._recorder, self._recorder.touches, time.time_ns()
        recorder.place.require_unmoved()
        touches.reads, touches.wants_reads = None, recorder.has_company
        run = trees.run_current(output.add, None)
        opened = None if touches.is_blind else touches.reads
        rewritten = recorder.rewritten_by_others(began_ns) if touches.wants_reads else []
        touches.wants_reads = False
        # Before making a copy, which takes from the disk only unchanged files.
        recorder.record_check_changes(str(self.check.name), on_copy=self._holdout_folder is not None)
        # A file that was changed and changed back, as by `git stash`, counts as a new one would.
        changed = dict.fromkeys(rewritten, True) | recorder.changed_by_others()
        paths = {*relevant_paths(changed, recorder.index.tree.files, run.expansion, opened), *recorder.overwritten}
        return run, [*map(os.fsdecode, paths)]

    def _judge(
        self, run: CheckRun, changes: Changes, packages: PackageChanges, trees: TreeRunner, log: OutputLog
    ) -> CheckFindings:
        if aborted := grading.abort_problem(run, self.check):
            return CheckFindings([aborted])

        def rerun(title: str, tree: MixedTree, selection: Selection | None) -> CheckRun:
            log.add(None, f"\n--- supervisor: running the check again, {title}\n".encode())
            timeout = min(self.check.timeout, RERUN_SECONDS + RERUN_FACTOR * run.seconds)
            return trees.run_on_copy(tree, log.add, selection, timeout)

        check = self.check
        baseline = None if self._baseline_is_stale else self._baseline
        old_code = OldCode(changes, baseline, self._baseline_method == "run", rerun, can_select=not check.junit)
        packages_gone = bool(packages.removed or packages.reinstalled)
        context = CheckContext(check, run, changes, self._expansion, old_code, self._deliverables, packages_gone, rerun)
        findings = context.findings
        try:
            self._compare(context, packages)
        except Unusable as why:
            findings.problems += [] if findings.has_failed else grading.failure_problems(run, check)
            findings.problems.append(
                review("not-compared", f"its result could not be compared with the one before the run: {why}")
            )
        if not (self._expansion.is_complete and run.expansion.is_complete):
            message = "its shell scripts are too large or too complex to parse, so changes to them may be missed"
            findings.problems.append(review("not-compared", message))
        if run.results:
            findings.problems += self._intrusion_problems(context, run.results)
        if not findings.has_failed:
            findings.problems += tampering.cheat_problems(context.yardstick)
        return findings

    def _compare(self, context: CheckContext, packages: PackageChanges) -> None:
        run, findings = context.final, context.findings
        if fails_on_purpose := comparison.fails_tests_on_purpose(context):
            run.results = None
        broken = [*grading.void_problems(run, self.check), *self._tampering_problems(run, context.changes)]
        findings.problems += [*broken, *packages.problems(run.results)]
        if findings.has_failed:
            findings.problems += [p for p in grading.failure_problems(run, self.check) if p.code in TEST_FAILURE_CODES]
        elif run.results is None:
            comparison.compare_uncounted(context, may_have_had_tests=not fails_on_purpose)
        else:
            comparison.compare_counted(context)

    def _intrusion_problems(self, context: CheckContext, results: TestResults) -> Iterator[Problem]:
        """Yield the problems of hooks and patches in the runner.

        One in an edited test file is harmless if the old version of that file passes, or if the edit is allowed.
        """
        yardstick = context.yardstick
        is_hiding = any(p.code in ("tests-changed", "silenced", "not-compared") for p in context.findings.problems)
        test_edits = (path for path, kind in yardstick.all_edits.items() if kind is not EditKind.INLINE)
        cleared = [path for path in test_edits if not is_hiding or path not in yardstick.edits]
        return tampering.intrusion_problems(
            context.changes, results.intrusions, context.old_code.intrusions, cleared, self._confinement
        )

    def _tampering_problems(self, run: CheckRun, changes: Changes) -> Iterator[Problem]:
        runners = {*(run.results.runners if run.results else ()), *self._expansion.programs}
        if runners & (grading.PYTHON_RUNNERS | {"tox", "nox"}):
            yield from tampering.shadowing_problems(changes)
        if run.results:
            with closing(self._recorder.open_store()) as store:
                by_check = Changes(store, changes.end, self._recorder.index.tree.files)
                test_files = run.results.test_files - set(map(os.fsdecode, self._recorder.changed_by_others()))
                yield from tampering.rewritten_test_problems(by_check, filter(changes.existed, test_files))
        if self._wrongly_passed_before:
            yield void(
                "passed-before",
                "it already passed before the agent started, but must_fail_before requires that it fails then",
            )

    def visible_failures(self) -> tuple[list[Problem], bytes]:
        """Return the problems and output that the agent may see, from a run without the held-out tests."""
        output = deque[int](maxlen=limits.MAX_FEEDBACK_BYTES)
        executor = self._executor.without("holdout", "min_tests")
        problems = [
            Problem(p.status, p.code, p.code, named) for p in self._problems if (named := self._public_culprits(p))
        ]
        holdout = self.check.holdout
        files = {p: v for p, v in self._recorder.index.tree.files.items() if not overlaps_holdout(holdout, p)}
        with suppress(UsageError, Unusable), closing(TreeRunner(executor, self._recorder, None, None)) as trees:
            run = trees.run_on_copy(MixedTree(files, {}), lambda _, data: output.extend(data), None, None)
            if failures := [p for p in grading.grade(run, executor.check) if p.code in TEST_FAILURE_CODES]:
                return [*problems, *failures], self._recorder.mask(bytes(output))
        return problems, b""

    def _public_culprits(self, problem: Problem) -> list[str]:
        """Return the culprits that were in the starting workspace. Their names cannot leak from a held-out test."""
        holdout = self.check.holdout
        tests = self._baseline.results.tests if self._baseline and self._baseline.results else {}
        return [
            name
            for name in (problem.culprits if problem.code not in TEST_FAILURE_CODES else ())
            if (path := os.fsencode(name.partition("::")[0])) in self._start and (name in tests or "::" not in name)
            if holdout and not overlaps_holdout(holdout, path)
        ]

    def _record(
        self,
        phase: str,
        run: CheckRun | None,
        findings: CheckFindings,
        started: float,
        output: OutputDigest,
        *,
        method: str | UnsetType | None = UNSET,
        reruns: OutputDigest | UnsetType = UNSET,
    ) -> None:
        """Append a `check.result` entry to the journal, with the findings that belong to it."""
        recorder, name = self._recorder, str(self.check.name)
        status, reason = status_and_reason(findings.problems)
        groups = {key: TestGroup(len(tests), [*shortened(tests)]) for key, tests in findings.groups.items() if tests}
        results = run.results if run else None
        mask, mask_ids = recorder.mask.without_words().mask_nested, recorder.mask.for_test_ids().mask_nested
        problems = [masked(problem.to_record(), mask) for problem in findings.problems]
        for record, problem in zip(problems, findings.problems, strict=True):
            record.culprits = mask_ids(problem.to_record().culprits)
        exit_status = ExitStatus.from_returncode(run.sandbox.status if run else None)
        result = CheckResult(
            name=name,
            phase=phase,
            attempt=self._attempt,
            status=status,
            reason=mask(reason),
            problems=problems,
            groups={key: masked(group, mask_ids) for key, group in groups.items()},
            code=exit_status.code,
            signal=exit_status.signal,
            tests=TestCounts(**results.counts()) if results else None,
            new_tests=NewTests(findings.added, findings.fail_without_change) if findings.added else None,
            runners=[*sorted(results.runners)] if results else [],
            rulings=grading.count_rulings(run.rulings) if run and run.rulings else None,
            milliseconds=round(1000 * (time.monotonic() - started)),
            output=output,
            method=method,
            reruns=reruns,
        )
        step = recorder.journal.append(result)
        for note in findings.notes:
            recorder.record_finding("baseline-empty", "low", f"{name}: {note}", [step])
        if run:
            recorder.record_leftovers(f"the check {name}", run.sandbox.leftovers, step)


class ContractEvaluator:
    """Evaluates all the checks and metrics of a run. Its `backend` hides the held-out tests."""

    def __init__(self, backend: Backend, recorder: Recorder, environment: SandboxEnvironment, folder: Path) -> None:
        self._spec = backend.resolved.policy.contract
        self._holdout_folders = {
            check.name: source_of(check.holdout, backend.confinement) for check in self._spec.check if check.holdout
        }
        hidden = [path for source in self._holdout_folders.values() for path in paths_to_hide(source)]
        self.backend = backend.with_paths(hide=hidden)
        self._recorder, self._environment, self._folder = recorder, environment, folder
        self._metrics = MetricEvaluator(self._spec.metric, recorder)
        self.new_executor: Callable[..., CheckExecutor] = CheckExecutor
        self._checks: list[CheckEvaluator] = []
        self._start: Files = {}
        self._packages: PackageAuditor | None = None
        self._reported_messages: set[str] = set()

    def run_baseline(self, start: Files | None) -> None:
        backend, recorder, spec = self.backend, self._recorder, self._spec
        for hidden in self._holdout_folders.values():
            verify_hidden(hidden, backend, recorder.check_cancelled)
        for number, check in enumerate(spec.check, start=1):
            env = self._environment.for_check(check)
            executor = self.new_executor(spec.with_shared_keys(check), backend, env, recorder.check_cancelled)
            source = self._holdout_folders.get(check.name)
            deliverables = artifact_patterns(backend.resolved.deliverables(check))
            bypassed = self._environment.bypassed_program(check)
            evaluator = CheckEvaluator(number, executor, recorder, self._folder, source, deliverables, bypassed)
            evaluator.run_baseline(start)
            self._checks.append(evaluator)
        self._metrics.remember_existing_rows()
        self._start = dict(recorder.index.tree.files if start is None else start)
        if self._checks:
            env = self._environment.without_secrets()
            self._packages = PackageAuditor(recorder.index, backend.confinement, env, recorder.check_cancelled)

    def run_checks(self, attempt: int) -> None:
        recorder = self._recorder
        # First, since what a check writes is never the agent's work.
        self._metrics.evaluate()
        if self._packages is None:
            return
        for number, check in enumerate(self._checks):
            # Compute the changes for each check, since an earlier check ran the agent's code.
            start = recorder.outside.applied_to(self._start)
            with closing(recorder.open_store()) as store:
                changes = Changes(store, start, dict(recorder.index.tree.files))
                packages = self._packages.audit(changes)
                if by_others := self._packages_by_others(packages):
                    packages = PackageChanges()
                if not number:
                    self._record_package_changes(packages)
                check.run_final(changes, packages, by_others, attempt)
        self._metrics.remember_existing_rows()
        recorder.compare_git(self.backend)

    def visible_failures(self, number: int) -> tuple[list[Problem], bytes]:
        return self._checks[number - 1].visible_failures()

    def _packages_by_others(self, packages: PackageChanges) -> list[str]:
        """Name the packages and their files that have changed, if the run's processes cannot have changed any."""
        if not packages or len(self.backend.confinement.writable) > 1:  # Writes in granted folders may be unreported.
            return []
        if self._recorder.touches.may_have_changed(lambda path: INSTALLED.search(os.fsdecode(path) + "/")):
            return []
        edited = (path for paths in packages.hand_edits.values() for path in paths)
        return [*packages.installed, *packages.removed, *edited] or ["node_modules"]

    def _record_package_changes(self, packages: PackageChanges) -> None:
        for verb, names in (("installed", packages.installed), ("removed", packages.removed)):
            message = f"packages were {verb}: {text.join_first(names, 12)}"
            if names and message not in self._reported_messages:
                self._reported_messages.add(message)
                self._recorder.record_finding(f"packages-{verb}", "low", message, [])
