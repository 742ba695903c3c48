"""The main code of a process that runs one job, for the daemon or on a Slurm node."""

import os
import signal
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from .. import console, limits
from ..console import notice
from ..errors import StateUnusable, SupervisorError, UsageError
from ..fs import read_file
from ..journal.entries import QueueOrigin
from ..outcome.rules import judge
from ..policy.environment import SandboxEnvironment
from ..runs import pending
from ..runs.liveness import AlreadyStarted
from ..settings import load_settings
from ..state_dir import StateDir
from .job import Job
from .recovery import seal_unstarted
from .request import SchedulerHooks, build_request, find_workspace
from .run import supervise
from .terminal import STOP_SIGNALS, USER_SIGNALS


def read_job(source: str) -> Job:
    try:
        if source == "-":
            return Job.decode(sys.stdin.buffer.read(limits.MAX_JOB_BYTES + 1))
        return Job.decode(read_file(Path(source), limits.MAX_JOB_BYTES))
    except OSError as error:
        raise UsageError(f"cannot read the job in {source}: {error.strerror}") from None


def run_job(
    job: Job,
    scheduler: SchedulerHooks | None = None,
    *,
    over: Mapping[str, str] = {},
    queued: QueueOrigin | None = None,
) -> int:
    """Take on the submitter's variables, umask and limits for good, run the job, and return its exit code.

    `over` holds the variables that the scheduler sets, such as CUDA_VISIBLE_DEVICES. `queued` replaces the job's own
    value in `run.start`. Start this process with the job's LD_LIBRARY_PATH, which the loader reads only once.
    """
    _adopt_job_environment(job, over)
    settings = load_settings()
    console.configure_log(settings.log)
    home = StateDir(settings.home)
    if (note := pending.read(home.run(job.run))) is None:
        raise AlreadyStarted(f"run {job.run} is not waiting in {home.path}: it has started already, or was stopped.")
    try:
        request = build_request(job.submission, _validate_workspace(job), job.resolved, settings)
        request = replace(request, run=job.run, queued=queued or job.queued, format=note.facts.format)
        sealed = supervise(replace(request, scheduler=scheduler or SchedulerHooks()))
    except UsageError as error:
        # The job worked when it was submitted, but no longer does. If no record can be written, it stays queued.
        message = SandboxEnvironment(job.resolved, os.environ).mask.mask_nested(str(error))
        if not isinstance(error, AlreadyStarted | StateUnusable):
            seal_unstarted(note, home, "cannot-start", message)
        raise
    return judge(sealed.facts).exit_code


def _validate_workspace(job: Job) -> Path:
    if not os.path.lexists(job.workspace):
        raise UsageError(f"its workspace {job.workspace} was removed after it was queued, or is not on this host")
    if (workspace := find_workspace(job.workspace)) != Path(job.workspace):
        # An earlier job may have put the link there, to have this one given another folder.
        raise UsageError(f"its workspace {job.workspace} has become a link to {workspace}")
    return workspace


def _adopt_job_environment(job: Job, over: Mapping[str, str]) -> None:
    os.environ.clear()
    os.environ.update({**job.environment, **over})
    os.umask(job.umask)
    if process_limits := job.process_limits:
        process_limits.apply()
    os.chdir("/")
    with open(os.devnull) as null:
        os.dup2(null.fileno(), 0)
    # Our parent may have been ignoring some, as under nohup.
    for number in (*STOP_SIGNALS, *USER_SIGNALS):
        signal.signal(number, signal.SIG_DFL)


def run_reporting_errors(work: Callable[[], int]) -> int:
    """Call `work`, and turn an error into a message and an exit code, as the command line would."""
    try:
        return work()
    except SupervisorError as error:
        notice(error.message, hint=error.hint)
        return error.exit_code
    except Exception as error:
        notice(f"a fault in supervisor: {error!r}")
        return SupervisorError.exit_code
