"""The loop of `--improve`: measure the start, then keep each attempt that is better and roll back every other."""

import difflib
import os
from collections.abc import Iterator
from contextlib import closing
from itertools import islice

from .. import limits, text
from ..console import notice
from ..contract.contract import Contract
from ..contract.results import Unusable
from ..contract.yardstick import Changes
from ..errors import Stopped
from ..journal.entries import AttemptResult, ImproveEnd, ImproveStart, OutputDigest
from ..journal.values import name_text, to_journal_value
from ..outcome.improvement import Improvement, describe_figure, describe_result
from ..outcome.noise import NoiseRule
from ..outcome.rules import exited_cleanly, judge
from ..recording.output import OutputLog
from ..summary import agent_reason_rows, describe_agent_ending, describe_metric, path_rows
from .attempts import Attempt, Attempts
from .feedback import describe_failures, encode_feedback
from .rollback import Checkpoint
from .session import Run

MAX_NAMED_FILES = 3
MAX_DIFF_LINES, MAX_DIFF_WIDTH, MAX_DIFFED_BYTES = 12, 240, 256 * limits.KIB


class ImprovingAttempts(Attempts):
    def __init__(self, run: Run, contract: Contract) -> None:
        super().__init__(run, contract)
        assert contract.figure is not None
        self._evaluator = contract.figure
        self._rule = NoiseRule(contract.figure.goal.better, self._total)
        self._checkpoint: Checkpoint | None = None  # Set while an attempt has not been kept or rolled back.
        self._number = 0
        self._files = dict(run.recorder.index.tree.files)  # As the attempt found them.
        self._changed: list[str] = []
        self._diffs: dict[int, list[str]] = {}
        self._rejection: tuple[str, str | None] | None = None  # Known before the checks, which are then not run.
        self._edited: list[str] = []

    def _improvement(self) -> Improvement:
        found = self._read_facts().improvement
        assert found is not None
        return found

    def __iter__(self) -> Iterator[Attempt]:
        run, after = self._run, ""
        self._measure_start()
        failures: list[str] = []
        while self._number < self._total:
            self._number += 1
            attempt = self._start_attempt(self._number, after, self._feedback(failures))
            run.recorder.record_all_changes()
            self._files, self._changed, self._edited = dict(run.recorder.index.tree.files), [], []
            self._checkpoint, self._rejection = Checkpoint(run), None
            self._evaluator.forget_figures()
            yield attempt
            result, failures = self._decide()
            why = self._reason_to_end(with_rollback=True)
            self._conclude(result)
            run.signals.resume_stops()
            after = "passed" if result.result == "better" else "failed"
            if result.result == "gave-up":
                break
            if self._improvement().leftovers:
                why = f"attempt {self._number} could not be rolled back completely"
            if self._number < self._total and (why := why or self._missing_program()):
                self._record_early_end(self._number + 1, why)
                break
        run.journal.append(ImproveEnd())

    def close(self, error: BaseException | None) -> None:
        """After a stop, roll back the attempt that was cut short. A second stop leaves it, and the summary says so."""
        if isinstance(error, Stopped) and self._number and not self._run.signals.forced:
            if self._checkpoint:
                self._run.signals.stops_deferred = True
                self._note_changes()
                self._conclude(self._result("stopped"))
            self._run.journal.append(ImproveEnd())

    def _measure_start(self) -> None:
        run, evaluator, goal = self._run, self._evaluator, self._evaluator.goal
        log = self._open_log("start")
        try:
            values = to_journal_value(evaluator.measure_start(log))
        finally:
            output = log.close()
        run.recorder.touches.finish()
        run.recorder.touches.forget()
        key, check = to_journal_value([goal.key, str(evaluator.check.name)])
        run.journal.append(ImproveStart(key, goal.better, check, values, output))
        scripts = text.join_first(evaluator.scripts)
        rule = f" An attempt that changes {scripts} is rolled back, unless --allow-edited names it." * bool(scripts)
        notice(f"{goal.key} is {describe_figure(values)} at the start, in {len(values)} runs.{rule}")

    def _open_log(self, name: object) -> OutputLog:
        return OutputLog(self._run.folder.path / f"evaluator-{name}.log", self._run.recorder.mask)

    def needs_checks(self) -> bool:
        """Whether the attempt could still be kept, so that its checks are worth their time."""
        self._note_changes()
        facts = self._read_facts()
        assert facts.agent is not None
        if reason := facts.agent.data.gave_up:
            self._rejection = "gave-up", name_text(reason)
        elif not (exited_cleanly(facts.agent.data) or facts.declared.ignore_exit):
            self._rejection = "unfinished", describe_agent_ending(facts)
        elif not (self._changed or self._run.recorder.touches.changed_ignored_files()):
            self._rejection = "no-changes", None
        else:
            self._reject_if_evaluator_changed()
        return self._rejection is None

    def _reject_if_evaluator_changed(self) -> None:
        if edited := self._evaluator.edited_files():
            self._rejection, self._edited = ("evaluator-changed", text.join_first(edited)), edited

    def _note_changes(self) -> None:
        """Remember which files the attempt changed and a few of the lines, since a rollback leaves no trace of them."""
        recorder = self._run.recorder
        own = self._read_facts().touched_by_agent - self._read_facts().own_output
        with closing(recorder.open_store()) as store:
            changes = Changes(store, self._files, dict(recorder.index.tree.files))
            self._changed = [path for path in changes.paths if os.fsencode(path) in own]
            lines = (line for path in self._changed for line in _changed_lines(changes, path))
            self._diffs[self._number] = list(islice(lines, MAX_DIFF_LINES))

    def _decide(self) -> tuple[AttemptResult, list[str]]:
        """Judge the attempt and measure it. Return its result, and what the next attempt is told of its failures."""
        if self._rejection:
            return self._result(*self._rejection), []
        if failure := self._contract_failure():
            return failure
        log, best = self._open_log(self._number), self._improvement().best_values
        try:
            first = self._evaluator.checked_figure()
            values, result = self._rule.compare(best, first, lambda: self._evaluator.run_again(log))
            why = None
        except Unusable as error:
            values, result, why = [], "no-figure", f"the evaluator gave no usable value: {error}"
        finally:
            output = log.close()
        # The evaluator has run the agent's code, which may have changed it, or what is protected.
        self._reject_if_evaluator_changed()
        if self._rejection:
            return self._result(*self._rejection, output=output), []
        return self._contract_failure() or (self._result(result, why, values=values, output=output), [])

    def _contract_failure(self) -> tuple[AttemptResult, list[str]] | None:
        facts = self._read_facts()
        if (judgement := judge(facts)).outcome == "passed":
            return None
        reasons = [
            # What a held-out test said stays out of the history, which the agent reads.
            name_text(check.name) + ("" if check.holdout or not it.data.reason else f", {name_text(it.data.reason)}")
            for check, it in zip(facts.declared.checks, facts.checks, strict=True)
            if it.data.status != "passed"
        ]
        reasons += [describe_metric(metric.data) for metric in facts.metrics if metric.data.status != "passed"]
        reasons += [f"{label} {says}" for label, says in path_rows(facts, judgement) if not says.endswith(" written")]
        reasons += [says for _, says in agent_reason_rows(facts, judgement)]
        result = self._result(judgement.outcome, "; ".join(reasons) or judgement.reasons[0].code)
        return result, describe_failures(self._run, facts, judgement, self._contract)

    def _result(
        self,
        result: str,
        why: str | None = None,
        *,
        values: list[float] | None = None,
        output: OutputDigest | None = None,
    ) -> AttemptResult:
        after, mask = self._read_facts().after, self._run.recorder.mask.mask_nested
        width = limits.MAX_GIVE_UP_CHARACTERS if result == "gave-up" else 200
        return AttemptResult(
            attempt=self._number,
            result=result,
            why=why and to_journal_value(text.shorten(mask(why), width)),
            values=to_journal_value(values or []),
            tree=after.data.tree if after else None,
            changed=to_journal_value(self._changed[:MAX_NAMED_FILES]),
            changes=len(self._changed),
            evaluator_files=to_journal_value(self._edited[:MAX_NAMED_FILES]),
            output=output,
        )

    def _conclude(self, result: AttemptResult) -> None:
        """Journal an attempt's result, and roll it back unless it is kept. A first stop waits until that is done."""
        run, recorder, checkpoint = self._run, self._run.recorder, self._checkpoint
        assert checkpoint is not None
        run.signals.stops_deferred, self._checkpoint = True, None
        recorder.authors = {}
        recorder.record_check_changes(str(self._evaluator.check.name))  # A stop may have cut a check short.
        recorder.touches.finish()
        run.journal.append(result)
        if result.result != "better":
            rollback = checkpoint.roll_back(self._read_facts(), self._number)
            recorder.touches.forget()
            recorder.record_all_changes()
            recorder.snapshot_after(self._contract.backend)
            run.journal.append(rollback)
        recorder.touches.forget()
        run.journal.sync()
        notice(text.printable(f"attempt {self._number} of {self._total}: {describe_result(result)}"))

    def _feedback(self, failures: list[str]) -> bytes:
        """Describe the goal, every earlier attempt, and why the last one failed its checks."""
        found, evaluator = self._improvement(), self._evaluator
        goal, best = evaluator.goal, found.best
        source = "a check with held-out tests" if evaluator.check.holdout else f"`{evaluator.check.run}`"
        state = (
            f"attempt {best.data.attempt}, with {describe_figure(best.data.values)}" if best else "the starting tree"
        )
        scripts = f" ({text.join_first(evaluator.scripts)})" if evaluator.scripts else ""
        parts = [
            f"This is attempt {self._number} of {self._total}. Make {goal.key} "
            f"{'lower' if goal.better == 'min' else 'higher'}: try one idea, then stop. It is then measured with "
            f"{source}. Your changes are kept only if all checks pass and {goal.key} is better by more than its noise. "
            "Otherwise they are rolled back, commits included. So are the changes of an attempt that gives up, or "
            f"that changes the evaluator{scripts} or its data.",
            f"{goal.key} was {describe_figure(found.start.data.values)} at the start. The workspace holds {state}.",
        ]
        history: list[str] = []
        room = limits.MAX_FEEDBACK_BYTES // 4  # For changed lines, of the latest attempts first.
        for entry in reversed(found.results):
            diff = self._diffs.get(entry.data.attempt, [])
            room -= sum(len(line.encode()) + 5 for line in diff)
            line = text.printable(f"Attempt {entry.data.attempt}: {text.shorten(describe_result(entry.data), 240)}")
            history[:0] = [line, *(f"    {line}" for line in diff if room > 0)]
        parts += ["\n".join(history)] * bool(history)
        parts += [f"Why attempt {self._number - 1} did not pass:", *failures] if failures else []
        return encode_feedback(parts)


def _changed_lines(changes: Changes, path: str) -> Iterator[str]:
    """Yield the lines that an edit of a small text file added and removed."""
    key = os.fsencode(path)
    if not (changes.existed(path) and changes.exists(path) and changes.is_readable(path)):
        return
    if max(changes.start[key].size, changes.end[key].size) <= MAX_DIFFED_BYTES and b"\0" not in changes.after(path):
        old, new = (source.splitlines() for source in changes.texts(path))
        for line in islice(difflib.unified_diff(old, new, n=0), 2, None):
            # A line is left out and not cut, since a part of a secret would not be masked.
            if not line.startswith("@@") and len(line) <= MAX_DIFF_WIDTH:
                yield text.printable(f"{path}: {line.expandtabs()}")
