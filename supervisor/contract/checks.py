"""Declaring the contract, and running each check in a fresh sandbox."""

import time
from collections.abc import Callable
from pathlib import Path

from .. import text
from ..backends.workspace import Backend, Sandbox
from ..errors import UsageError
from ..journal.values import Json, plain
from ..policy.contract import Check
from ..policy.environment import Environment, without_values
from ..policy.schema import Policy
from ..recording.observing import status_json
from ..recording.output import KeptOutput, check_output_name
from ..recording.recorder import Recorder
from ..recording.unobserved import run_shell

CANNOT_START = {126: "its command is not executable", 127: "its command was not found"}


def declaration(policy: Policy) -> Json:
    contract: Json = without_values(policy.contract.model_dump())
    contract["checks"] = contract.pop("check")
    return contract | {"inputs": list(policy.record.inputs)}


def run_checks(backend: Backend, recorder: Recorder, environment: Environment, folder: Path) -> None:
    checks = backend.resolved.policy.contract.check
    for number, check in enumerate(checks, start=1):
        _run_check(
            check,
            KeptOutput(folder / check_output_name(number), environment.mask),
            backend,
            recorder,
            environment,
        )
    if checks:
        recorder.compare_git(backend)


def _run_check(
    check: Check, output: KeptOutput, backend: Backend, recorder: Recorder, environment: Environment
) -> None:
    began, sandbox = time.monotonic(), None
    try:
        sandbox = run_shell(backend, check.run, environment.for_check(check), check.timeout, output.add, recorder.heed)
        status, reason = _grade(sandbox, check)
    except UsageError as error:
        status, reason = "void", f"it could not start: {error}"
    finally:
        kept = output.close()
    seconds = time.monotonic() - began

    recorder.after_check(str(check.name))
    result = {
        "name": check.name,
        "phase": "final",
        "attempt": 1,
        "status": status,
        "reason": reason,
        **status_json(sandbox.status if sandbox else None),
        "tests": None,
        "milliseconds": round(1000 * seconds),
        "output": kept,
    }
    step = recorder.journal.append("check.result", plain(result))
    if sandbox:
        recorder.note_leftovers(f"the check {check.name}", sandbox.leftovers, step)


def try_check(
    check: Check, backend: Backend, environment: Environment, heed: Callable[[], None]
) -> tuple[str, str | None]:
    """A check's status and reason on the back end's workspace as it stands. Nothing is recorded."""
    sandbox = run_shell(backend, check.run, environment.for_check(check), check.timeout, lambda *_: None, heed)
    return _grade(sandbox, check)


def _grade(sandbox: Sandbox, check: Check) -> tuple[str, str | None]:
    code = sandbox.status or 0
    if sandbox.timed_out:
        return "failed", f"it ran out of time after {text.duration(check.timeout)}"
    if code in CANNOT_START:
        return "void", f"it could not start: {CANNOT_START[code]}"
    if code < 0:
        return "failed", f"it was killed by {text.signal_name(-code)}"
    return ("failed", f"exit status {code}") if code else ("passed", None)
