"""One check, from its baseline to its result."""

import os
import time
from collections import deque
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from .. import maxima, patterns, text
from ..console import notice
from ..errors import UsageError
from ..journal.values import Json, plain
from ..recording.observing import status_json
from ..recording.output import KeptOutput, check_output_name
from ..recording.recorder import Recorder
from . import holdout, rulings
from .comparing import Comparison
from .copies import Files, copy_of
from .edits import Edits
from .environments import Audit
from .grading import CANNOT_START, grade
from .recognising import Route, absent_program
from .tally import FAILED, Problem, Tally, Unusable, conclusion, void
from .trial import Bench, Trial

SHOWN_BY_TESTS = ("tests-failed", "unimported")


class Examination:
    def __init__(self, number: int, bench: Bench, recorder: Recorder, folder: Path, held: Path | None) -> None:
        self.bench, self.check = bench, bench.check
        self.edited: list[bytes] = []  # Test files, once the result is known.
        self._number, self._recorder, self._folder, self._held = number, recorder, folder, held
        self._start: Trial | None = None
        self._attempt = 1
        self._problems: list[Problem] = []

    @property
    def _method(self) -> str:
        """How the starting state is learned."""
        if self.check.baseline:
            return self.check.baseline
        if self.check.must_fail_before or self.check.junit:
            return "run"
        return "none" if self.bench.route is Route.PLAIN else "collect"

    def learn(self) -> None:
        if self._method == "none":
            if program := absent_program(self.check.run, self.bench.backend, self.bench.env):
                notice(
                    f'the check {self.check.name} needs "{program}", which is not on PATH. '
                    "Unless the agent mends that, it will be void."
                )
            return
        collect, began = self._method == "collect", time.monotonic()
        if not collect:
            notice(f"running the check {self.check.name} on the starting tree")
        output = KeptOutput(self._folder / f"baseline-{self._number}.log", self._recorder.mask)
        try:
            trial = self._start = self._in_place(output, collect=collect)
        except Unusable as why:
            raise UsageError(f"the check {self.check.name} could not be tried at the start: {why}") from None
        finally:
            kept = output.close()
        problems = grade(trial, self.check, self.bench.route)
        if collect and not trial.sandbox.timed_out:
            problems = [problem for problem in problems if problem.code not in ("no-result", "exit-status")]
        self._record("baseline", trial, problems, began, {"output": kept, "method": self._method})
        if collect and trial.sandbox.timed_out:
            raise UsageError(f"the check {self.check.name} ran out of time while finding its tests. Raise its timeout.")
        if collect and (reached := trial.sandbox.ended_by):
            raise UsageError(f"the check {self.check.name} could not find its tests: {reached.why}. Raise that limit.")
        if self.check.baseline == "collect" and trial.tally is None and self.bench.route is not Route.DIRECT:
            raise UsageError(
                f'the check {self.check.name} has baseline = "collect", and started neither pytest nor unittest. '
                'Leave baseline out, or use "run".'
            )
        if trial.tally is None and self.bench.route is Route.DIRECT:
            notice(
                f"the check {self.check.name} started no runner that can be counted (exit status {trial.code}). Unless "
                f"the agent mends that, it will be void. Its output is in {self._folder}/baseline-{self._number}.log"
            )
        if self._was_green:
            notice(
                f"the check {self.check.name} must fail before the agent starts, and it passes: the run will be void."
            )

    @property
    def _was_green(self) -> bool:
        start = self._start
        if not self.check.must_fail_before or start is None:
            return False
        return start.code == 0 and not start.sandbox.ended_by and not (start.tally and start.tally.having(FAILED))

    def conclude(self, edits: Edits, audits: list[Audit], attempt: int) -> None:
        began, trial, self._attempt = time.monotonic(), None, attempt
        output = KeptOutput(self._folder / check_output_name(self._number, attempt), self._recorder.mask)
        problems: list[Problem] = []
        try:
            trial = self._in_place(output)
            # Before any copy is made: copies take from the disk only what is known to be unchanged.
            self._recorder.after_check(str(self.check.name))
            problems += self._judge(trial, edits, audits)
            problems += self._compare(trial, edits, audits, output, thorough=not problems)
        except (UsageError, Unusable) as error:
            problems.append(void("cannot-start", f"{'a further trial' if trial else 'it'} could not start: {error}"))
        finally:
            kept = output.close()
        self._record("final", trial, problems, began, {"output": kept})
        self._problems = problems
        # The agent's code has had the folder, and the next attempt may change a source within the second.
        if self.bench.bytecode:
            self.bench = replace(self.bench, bytecode=None)

    def visible_failures(self, at_start: Files) -> tuple[list[Problem], bytes]:
        """For a check with held-out tests: its problems, and its output, from a trial that has never had them."""
        files, output = self._recorder.ledger.tree.files, deque[int](maxlen=maxima.FEEDBACK_BYTES)
        bench = replace(self.bench, check=self.check.model_copy(update={"holdout": None, "min_tests": None}))
        problems = [
            Problem(p.status, p.code, p.code, named) for p in self._problems if (named := self._known(p, at_start))
        ]
        with suppress(UsageError, Unusable), self._copy(files, None, with_held=False) as copy:
            trial = bench.run(lambda _, data: output.extend(data), copy=copy)
            if failures := [p for p in grade(trial, bench.check, bench.route) if p.code in SHOWN_BY_TESTS]:
                return [*problems, *failures], self._recorder.mask(bytes(output))
        return problems, b""

    def _known(self, problem: Problem, at_start: Files) -> list[str]:
        """The culprits that were in the workspace before the agent, so that no held-out test can have named them."""
        held, tests = self.check.holdout, self._start.tally.tests if self._start and self._start.tally else {}
        return [
            name
            for name in (problem.culprits if problem.code not in SHOWN_BY_TESTS else ())
            if (path := os.fsencode(name.partition("::")[0])) in at_start and (name in tests or "::" not in name)
            if held and not holdout.is_in_the_way(held, path)
        ]

    def _judge(self, trial: Trial, edits: Edits, audits: list[Audit]) -> Iterator[Problem]:
        start, end = self._start.tally if self._start else None, trial.tally
        if self.bench.route is Route.DIRECT or any(tally and tally.runners - {"junit"} for tally in (start, end)):
            confinement = self.bench.backend.confinement
            yield from edits.shadows()
            yield from edits.rewritten_by_check(end.files if end else ())
            yield from edits.meddling(end.meddling if end else (), start.meddling if start else set(), confinement)
            yield from _strays(audits, end, confinement.workspace)
        yield from grade(trial, self.check, self.bench.route, was_counted=start is not None)
        if self._was_green:
            yield void("passed-before", "it passed before the agent started, and must_fail_before demands that it fail")

    def _compare(
        self, trial: Trial, edits: Edits, audits: list[Audit], output: KeptOutput, *, thorough: bool
    ) -> list[Problem]:
        end = trial.tally
        if end is None or trial.sandbox.ended_by or trial.code in CANNOT_START:
            return []

        def retry(
            title: str,
            files: Files,
            *,
            replaced: Mapping[bytes, bytes] | None = None,
            collect: bool = False,
            only: Collection[str] | None = None,
        ) -> Trial:
            output.add(None, f"\n--- supervisor: once more, {title}\n".encode())
            with self._copy(files, replaced) as copy:
                bench = replace(self.bench, check=self.check.model_copy(update={"rulings": None}))
                return bench.run(output.add, copy=copy, collect=collect, only=only)

        start = self._start.tally if self._start else None
        removed = any(audit.removed for audit in audits)
        comparison = Comparison(self.check, start, self._method == "run", end, edits, retry, removed)
        self.edited = comparison.edited
        # Where collection broke off, every test would seem to have vanished.
        return [] if end.unimported or (end.faults and not end.tests) else comparison.problems(thorough=thorough)

    def _in_place(self, output: KeptOutput, *, collect: bool = False) -> Trial:
        """On the tree as it stands. With held-out tests that is a copy, so that the workspace never has them."""
        if self._held is None:
            return self.bench.run(output.add, collect=collect)
        with self._copy(self._recorder.ledger.tree.files, None) as copy:
            return self.bench.run(output.add, copy=copy, collect=collect)

    @contextmanager
    def _copy(self, files: Files, replaced: Mapping[bytes, bytes] | None, *, with_held: bool = True) -> Iterator[Path]:
        check, held = self.check, self.check.holdout
        reports = patterns.Patterns(filter(None, (check.junit, check.rulings and patterns.exactly(check.rulings))))

        def is_held(path: bytes) -> bool:
            return held is not None and holdout.is_in_the_way(held, path)

        def vacant(path: bytes) -> bool:
            return is_held(path) or reports.match(path) or reports.reach_into(path)

        files = {path: version for path, version in files.items() if not is_held(path)}
        root = self.bench.backend.confinement.scratch_root
        with copy_of(self._recorder, root, files, replaced=replaced, vacant=vacant) as copy:
            if held and self._held and with_held:
                holdout.put(held, self._held, copy)
            yield copy

    def _record(self, phase: str, trial: Trial | None, problems: list[Problem], began: float, more: Json) -> None:
        recorder, name = self._recorder, str(self.check.name)
        milliseconds = round(1000 * (time.monotonic() - began))
        if phase == "baseline":
            recorder.after_check(name, phase)
        status, reason = conclusion(problems)
        said = {"reason": reason, "problems": [_problem_json(problem) for problem in problems]}
        result = {
            "name": name,
            "phase": phase,
            "attempt": self._attempt,
            "status": status,
            **recorder.mask.within(said),
            **status_json(trial.sandbox.status if trial else None),
            "tests": trial.tally.counts() if trial and trial.tally else None,
            "runners": sorted(trial.tally.runners) if trial and trial.tally else [],
            "rulings": rulings.counts(trial.rulings) if trial and trial.rulings else None,
            "milliseconds": milliseconds,
        }
        step = recorder.journal.append("check.result", plain(result | more))
        if trial:
            recorder.note_leftovers(f"the check {name}", trial.sandbox.leftovers, step)


def _problem_json(problem: Problem) -> Json:
    named = [text.shorten(name, maxima.CULPRIT_CHARACTERS) for name in problem.culprits[: maxima.NAMED_CULPRITS]]
    return {"code": problem.code, "status": problem.status, "says": str(problem), "culprits": named}


def _strays(audits: list[Audit], tally: Tally | None, workspace: Path) -> Iterator[Problem]:
    # An environment that the agent made for its own use is no evidence.
    used = (audit for audit in audits if not audit.is_new or tally is None or str(audit.root) in tally.prefixes)
    paths = [
        str(audit.root / os.fsdecode(path)).removeprefix(f"{workspace}/") for audit in used for path in audit.strays
    ]
    if paths:
        sentence = "the environment has files that match no package's RECORD, or that run at start-up"
        yield void("environment-changed", sentence, paths)
