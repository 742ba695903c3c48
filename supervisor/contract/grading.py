"""What one trial shows by itself, with nothing to compare it to. Printed text plays no part."""

import re
from collections.abc import Iterator

from .. import text
from ..policy.contract import Check
from . import rulings
from .recognising import Route
from .tally import FAILED, SKIPPED, Problem, Tally, void, void_if_any
from .trial import Trial

CANNOT_START = {126: "its command is not executable", 127: "its command was not found"}


def grade(trial: Trial, check: Check, route: Route, *, was_counted: bool = False) -> list[Problem]:
    code, tally = trial.code, trial.tally
    if trial.sandbox.timed_out:
        return [Problem(FAILED, "timeout", f"it ran out of time after {text.duration(check.timeout)}")]
    if reached := trial.sandbox.ended_by:
        return [Problem(FAILED, "limit", reached.why)]
    if code in CANNOT_START:
        return [void("cannot-start", f"it could not start: {CANNOT_START[code]}")]

    status = f"it was killed by {text.signal_name(-code)}" if code < 0 else f"exit status {code}"
    problems = [*trial.unusable, *rulings.problems(trial.rulings or [])]
    if tally is not None:
        problems += _count(tally, check)
        # Whether something other than the tests has a say in the status, such as a linter or a coverage floor.
        compound = route is Route.INDIRECT or re.search(r"[;&|\n]", check.run)
        shared = tally.runner_failed or (compound and tally.runners != {"junit"})
        if failed := tally.having(FAILED):
            problems.append(Problem(FAILED, "tests-failed", f"{len(failed):,} failed", failed))
            if code == 0:
                problems.append(void("exit-disagrees", "the report has failures, yet the exit status is 0"))
        elif code and not problems and not shared:
            problems.append(void("exit-disagrees", f"the report has no failure, yet {status}"))
    elif not trial.unusable and (route is Route.DIRECT or was_counted or check.min_tests):
        problems.append(void("report-missing", f"no test runner reported, so nothing was counted ({status})"))
    return problems or ([Problem(FAILED, "exit-status", status)] if code else [])


def _count(tally: Tally, check: Check) -> Iterator[Problem]:
    yield from (void("runner-unsound", fault) for fault in dict.fromkeys(tally.faults))
    if tally.unimported:
        modules = text.count(len(tally.unimported), "module")
        yield void("unimported", f"{modules} did not import", tally.unimported)
        return
    yield from void_if_any("no-result", "{} reached no result", tally.having(None))
    if not tally.tests:
        yield void("no-tests", "there are no tests")
    elif len(tally.having(SKIPPED)) == len(tally.tests):
        yield void("no-tests", "every test was skipped", list(tally.tests))
    elif check.min_tests and len(tally.tests) < check.min_tests:
        yield void("too-few-tests", f"min_tests asks for {check.min_tests:,}, and there are {len(tally.tests):,}")
    if check.holdout and tally.runners != {"junit"}:
        held = f"{check.holdout.to}/"
        if not any(name.startswith(held) for name in tally.tests):
            yield void("holdout-not-run", f"the command found no test in {held}, where the held-out ones are put")
