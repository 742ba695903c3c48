"""Whether a run's command is called an agent or a job, and which lines of its output explain a crash."""

import re

from .facts import Facts

MAX_ERROR_LINES = 8
CLOSING_LINES = 2
ERROR = re.compile(
    r"^(?:\[\w+\]: ?)?[\w.]*(?:Error|Exception|Interrupt)(?::|$)"
    r"|(?i:\b(?:error|fatal|panic(?:ked)?)\b(?::|\]| at )|out of memory|segmentation fault)"
)
# What torchrun, accelerate and Hydra print after the error of the process that they started.
LAUNCHER_ERROR = re.compile(r"ChildFailedError|CalledProcessError|elastic[./]|failed \(exitcode|SignalException")
FRAME = re.compile(r'^(?:\[\w+\]:)?\s+File ".*", line \d+')
POINTER = re.compile(r"^(?:\[\w+\]:)?[\s~^=*_-]*$")


def command_noun(facts: Facts) -> str:
    """Return "agent" if there is a sign of a coding agent, and otherwise "job"."""
    if facts.improvement or (facts.agent and facts.agent.data.gave_up):
        return "agent"
    if (facts.agent and facts.agent.data.coding_agent) or facts.totals.models or facts.transcripts:
        return "agent"
    # An agent that is not known by name is still judged by tests, and has no model to deliver.
    has_tests = any(check.data.tests for check in (*facts.baselines, *facts.checks))
    trains = facts.declared.metrics or facts.declared.artifacts or any(hold.data.gpu for hold in facts.holds)
    return "agent" if has_tests and not trains else "job"


def error_lines(output: str, *, exited_by_itself: bool) -> list[str]:
    """Select the last error in a failed job's output, with the place that raised it, and the closing lines.

    A job that was killed gets only its last lines: an earlier error is one that it survived.
    """
    lines = [line.expandtabs().rstrip() for line in output.split("\n") if not POINTER.match(line)]
    errors = [at for at, line in enumerate(lines) if exited_by_itself and ERROR.search(line)]
    error = next((at for at in reversed(errors) if not LAUNCHER_ERROR.search(lines[at])), None)
    if error is None:
        return lines[-MAX_ERROR_LINES:]
    start = next((at for at in range(max(error - 2, 0), error) if FRAME.match(lines[at])), error)
    if len(lines) - start <= MAX_ERROR_LINES:
        return lines[-MAX_ERROR_LINES:]
    return [*lines[start : error + 2], "...", *lines[-CLOSING_LINES:]]
