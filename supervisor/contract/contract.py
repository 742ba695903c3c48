"""A run's entry point to its contract. Every run imports it, so it loads the evaluator only for checks or metrics."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, closing, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

from ..backends.access import Confinement
from ..backends.launcher import Backend
from ..journal.values import Json
from ..outcome.ranking import parse_goal
from ..policy.environment import SandboxEnvironment
from ..policy.schema import Policy
from ..policy.secrets import redact_policy
from ..recording import artifacts
from ..recording.denials import DenialRecorder
from ..recording.output import check_output_name
from ..recording.recorder import Recorder
from ..tree.tree import Version

if TYPE_CHECKING:
    from .figure import Evaluator
    from .results import Problem

# Recorded only when set, so that a policy file still matches the records of earlier versions.
OPTIONAL_KEYS = (
    *("second_scope", "fail_on", "ignore_exit", "improve"),
    *("allow_edited", "allow_removed", "allow_already_failing"),
)


def contract_record(policy: Policy) -> Json:
    """Return the contract as the journal records it, with secrets redacted."""
    contract: Json = redact_policy(policy.contract.model_dump())
    contract["checks"], contract["metrics"] = contract.pop("check"), contract.pop("metric")
    contract["checks"] = [_drop_keys_if_empty(check, ("allow_already_failing",)) for check in contract["checks"]]
    return _drop_keys_if_empty(contract, OPTIONAL_KEYS) | {"inputs": list(policy.record.inputs)}


def _drop_keys_if_empty(table: Json, keys: tuple[str, ...]) -> Json:
    return {key: value for key, value in table.items() if value or key not in keys}


def validate(policy: Policy, confinement: Confinement) -> None:
    """Raise for a contract that cannot work. Call it before opening a run or waiting for a hold."""
    for check in policy.contract.check:
        if check.holdout:
            from .holdout import source_of

            source_of(check.holdout, confinement)
    artifacts.validate(policy, confinement)
    parse_goal(policy.contract)


class Contract:
    def __init__(self, backend: Backend, recorder: Recorder, environment: SandboxEnvironment, folder: Path) -> None:
        declared, self._evaluator = backend.resolved.policy.contract, None
        self._recorder, self._folder = recorder, folder
        if declared.check or declared.metric:
            # Imported before the agent starts, so that it cannot change the code that judges it.
            from .evaluate import ContractEvaluator

            self._evaluator = ContractEvaluator(backend, recorder, environment, folder)
        self.figure: Evaluator | None = None
        if self._evaluator and (goal := parse_goal(declared)):
            from . import figure

            self.figure = figure.Evaluator(goal, backend, recorder)
            self._evaluator.new_executor = self.figure.new_executor
        self.backend = self._evaluator.backend if self._evaluator else backend  # For every sandbox of the run.

    def run_baseline(self, start: Mapping[bytes, Version] | None = None) -> None:
        """Run the checks' baselines. Pass the starting tree as `start` if the workspace no longer holds it."""
        if self._evaluator:
            self._evaluator.run_baseline(start)

    def record_series(self) -> AbstractContextManager[object]:
        """Journal the values that the agent logs for its metrics, until the block ends."""
        if not (metrics := self.backend.resolved.policy.contract.metric):
            return nullcontext()
        from .metric_series import SeriesRecorder

        return closing(SeriesRecorder(metrics, self._recorder))

    def run_checks(self, attempt: int) -> None:
        if not self._evaluator:
            return
        home = self.backend.private.home
        if home and attempt > 1:
            home.build(is_alone=True)  # The last attempt's code ran in this home.
        self._evaluator.run_checks(attempt)
        denials = DenialRecorder(self._recorder, self.backend.confinement)
        for action, target in self.backend.refusals:
            denials.record(None, action, target)
        self.backend.refusals.clear()
        for number in range(1, len(self.backend.resolved.policy.contract.check) + 1):
            denials.record_errors_in(self._folder / check_output_name(number, attempt), home, is_traced=False)

    def visible_failures(self, number: int) -> tuple[list["Problem"], bytes]:
        """Return the problems and the check output that may be shown to the agent."""
        return self._evaluator.visible_failures(number) if self._evaluator else ([], b"")
