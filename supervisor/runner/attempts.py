"""Decides how often the agent is started: until the contract passes, the agent gives up, or no attempt could help."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from ..console import notice
from ..contract.contract import Contract
from ..journal import entries
from ..journal.reader import JournalReader
from ..outcome.facts import Facts, gather_facts
from ..outcome.rules import judge
from ..recording.output import AGENT_OUTPUT, OutputLog, feedback_name
from .feedback import describe_failures, encode_feedback
from .session import Run

# Reason codes that no later attempt can fix.
UNFIXABLE = {
    "protected-changed-by-check": "a check changed a protected path",
    "finding": "an audit finding is as severe as fail_on, or more",
    "passed-before": "a check passed before the agent started, but must_fail_before requires it to fail",
}


@dataclass(frozen=True)
class Attempt:
    number: int
    output: OutputLog  # Shared by all attempts of a run.
    feedback: bytes | None = None


class Attempts:
    """Yields attempts until the contract passes. The caller runs each, with its checks, before it takes the next."""

    def __init__(self, run: Run, contract: Contract) -> None:
        self._run, self._contract, self._total = run, contract, run.request.policy.limits.attempts
        self._output = OutputLog(run.folder.path / AGENT_OUTPUT, run.request.environment.mask)
        run.journal.sync_output = self._output.sync
        self._reader: JournalReader | None = None
        self._facts: Facts | None = None
        self._stdin_offset = None
        with suppress(OSError):
            self._stdin_offset = os.lseek(0, 0, os.SEEK_CUR)

    def __iter__(self) -> Iterator[Attempt]:
        run, total, declared = self._run, self._total, self._run.request.policy.contract
        if total > 1 and not (declared.check or declared.artifacts or declared.metric or declared.scope):
            notice(
                "--attempts needs a check to tell whether an attempt failed", hint='Add one with --contract "pytest -q"'
            )
        yield Attempt(1, self._output)
        for number in range(2, total + 1):
            facts = self._read_facts()
            judgement = judge(facts)
            if judgement.outcome not in ("failed", "void") or (facts.agent and facts.agent.data.gave_up):
                return
            if why := self._reason_to_end() or self._missing_program():
                self._record_early_end(number, why)
                return
            heading = f"Attempt {number - 1} of {total} did not pass. Its changes are still in the workspace."
            feedback = encode_feedback([heading, *describe_failures(run, facts, judgement, self._contract)])
            attempt = self._start_attempt(number, judgement.outcome, feedback)
            result = "failed" if judgement.outcome == "failed" else "gave a result that cannot be trusted (void)"
            # No details here: our own output may be going to a file that the agent can read.
            notice(f"attempt {number - 1} of {total} {result}. Starting again.")
            yield attempt

    def needs_checks(self) -> bool:
        """Whether to run the checks on the attempt that has just ended."""
        return True

    def close(self, error: BaseException | None) -> None:
        """Finish the attempts. `error` is what ended them early."""

    def _read_facts(self) -> Facts:
        """Return the facts of the journal so far, reading only its new entries."""
        self._run.journal.sync()
        self._reader = self._reader or JournalReader(self._run.folder.journal)
        if self._facts is None:
            self._facts = gather_facts(self._reader)
        for entry in self._reader:
            self._facts.add(entry)
        return self._facts

    def _start_attempt(self, number: int, after: str, feedback: bytes) -> Attempt:
        """Journal the start of a later attempt with its feedback, and rewind standard input for it."""
        run, mask = self._run, self._run.request.environment.mask
        if number > 1:
            saved = OutputLog(run.folder.path / feedback_name(number), mask)
            saved.add(None, feedback)
            run.check_cancelled()
            run.journal.append(entries.AttemptStart(attempt=number, after=after, output=saved.close()))
        if self._stdin_offset is not None:
            os.lseek(0, self._stdin_offset, os.SEEK_SET)
        elif number == 2 and stat.S_ISFIFO(os.fstat(0).st_mode):
            notice(
                "standard input is a pipe, which cannot be read a second time. To give the input to every attempt, "
                "use < FILE"
            )
        return Attempt(number, self._output, mask(feedback))

    def _reason_to_end(self, *, with_rollback: bool = False) -> str | None:
        """Say why no further attempt can help. A rollback puts right what a check has changed."""
        facts = self._read_facts()
        if self._run.limit_reached:
            return self._run.limit_reached.why
        if facts.agent and facts.agent.data.ended == "disk":
            return "the disk is nearly full"
        codes = {reason.code for reason in judge(facts).reasons}
        codes.update(problem.code for check in facts.checks for problem in check.data.problems)
        codes -= {"protected-changed-by-check"} if with_rollback else set()
        return next((why for code, why in UNFIXABLE.items() if code in codes), None)

    def _missing_program(self) -> str | None:
        request = self._run.request
        if request.policy.sandbox.image or os.access(request.workspace / request.program, os.X_OK):
            return None
        return f"{request.argv[0]} is gone, or can no longer be executed"

    def _record_early_end(self, number: int, why: str) -> None:
        message = f"attempt {number} of {self._total} was not made: {why}"
        self._run.recorder.record_finding("attempts-given-up", "low", message, [])


@contextmanager
def plan_attempts(run: Run, contract: Contract) -> Iterator[Attempts]:
    """Yield the run's attempts, of the kind that its contract asks for."""
    if contract.figure:
        from .improve import ImprovingAttempts  # Slow to import, and seldom needed.

        attempts: Attempts = ImprovingAttempts(run, contract)
    else:
        attempts = Attempts(run, contract)
    try:
        yield attempts
    except BaseException as error:
        attempts.close(error)
        raise
