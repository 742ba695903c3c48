"""The order of a run. It is stated here and nowhere else."""

from ..console import notice
from ..contract.checks import run_checks
from .agent import run_agent
from .holding import take_holds
from .record import Run
from .request import Request


def supervise(request: Request) -> Run:
    """Returns the run, sealed, however it ended."""
    for line in request.notices:
        notice(line)
    with Run(request) as run:
        run.recorder.warm_up()
        with take_holds(run) as backend:
            run.recorder.snapshot_before(backend)
            run_agent(run, backend)
            run.recorder.snapshot_after(backend)
            run.signals.finish_closing()
            run_checks(backend, run.recorder, request.environment, run.folder.path)
    run.deliver_output()
    return run
