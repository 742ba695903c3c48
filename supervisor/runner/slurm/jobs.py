"""Submit and stop Slurm jobs, and seal the runs that Slurm ended. This works from any host of the cluster."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from ...console import notice
from ...contract.contract import validate
from ...errors import GuardMissing, UsageError
from ...journal.values import name_text
from ...policy.load import ResolvedPolicy
from ...policy.schema import HoldPolicy
from ...policy.types import is_sbatch_option
from ...runs import pending
from ...runs.lookup import first_entry, read_if_queued
from ...settings import Settings
from ...state_dir import RunFolder, StateDir
from ...verdict.sign import load_signing_key
from ...verdict.timestamp import check_url
from ..job import create_job, register_job
from ..recovery import seal_dead_runs, seal_unstarted
from ..request import build_request, find_predecessors, missing_gpu_notices, read_policy
from ..submission import Submission
from ..terminal import SAME_REQUEST_SECONDS
from . import sbatch
from .sbatch import SlurmError, SlurmJob, SlurmJobFiles, SubmissionInfo

MIN_POLL_SECONDS, MAX_POLL_SECONDS = 1.0, 30.0  # Slurm's controller is shared, so polling backs off.


class SlurmWatcher:
    """Finds the jobs that Slurm ended with their runs unsealed. It watches the given runs, or else all."""

    def __init__(self, home: StateDir, *runs: str) -> None:
        self._home, self._runs = home, runs
        self._next_poll, self._interval, self._warned = 0.0, MIN_POLL_SECONDS, False

    def poll(self) -> None:
        """Ask Slurm and seal what it has ended, unless it was asked too recently. This may be called at any rate."""
        if time.monotonic() < self._next_poll:
            return
        try:
            _seal_ended_jobs(self._home, [r for r in self._home.slurm_run_ids() if not self._runs or r in self._runs])
        except SlurmError as error:
            if not self._warned:
                self._warned = True
                notice(f"cannot ask Slurm for the state of its jobs: {error}")
        self._next_poll, self._interval = time.monotonic() + self._interval, min(1.5 * self._interval, MAX_POLL_SECONDS)


def _seal_ended_jobs(home: StateDir, runs: list[str]) -> None:
    # Filter before Slurm is asked: a job that is submitted in between would seem to have gone.
    submitted = [SlurmJobFiles(home, run) for run in runs if not pending.is_being_submitted(home.run(run))]
    unsealed = [files for files in submitted if not _remove_if_finished(files) and not files.ended_marker.exists()]
    jobs = sbatch.list_jobs() if unsealed else {}
    ended = [files for files in unsealed if files.run not in jobs or jobs[files.run].state in sbatch.FINAL_STATES]
    cluster = sbatch.query_cluster()[0] if ended else None
    for files in ended:
        # Clusters may share a home, and each knows only its own jobs.
        if (info := files.read_info()) and info.cluster == cluster:
            _seal_ended_job(files, info, jobs.get(files.run))
            _remove_if_finished(files)


def _remove_if_finished(files: SlurmJobFiles) -> bool:
    """Remove a job's files if its run is sealed or has gone, and return whether it was."""
    folder = files.home.run(files.run)
    if finished := folder.verdict.exists() or not (folder.pending.exists() or folder.path.exists()):
        files.remove()
    return finished


def _seal_ended_job(files: SlurmJobFiles, info: SubmissionInfo, slurm_job: SlurmJob | None) -> None:
    """Seal the run of a job that Slurm has ended, or submit a short job that seals it on its node."""
    home, folder = files.home, files.home.run(files.run)
    how = f"Slurm job {slurm_job.id} ended as {slurm_job.state}" if slurm_job else "Slurm no longer knows its job"
    if (note := pending.read(folder)) and not folder.path.exists():
        cancelled = slurm_job is not None and slurm_job.state == "CANCELLED"
        last = files.log_tail().strip().rpartition("\n")[2]
        hint = last or "Check that the nodes can reach the state folder and supervisor's installation."
        message = f"{how} before the run began." + ("" if cancelled else f" {hint}")
        if seal_unstarted(note, home, "stopped" if cancelled else "cannot-start", message):
            return
    seal_dead_runs(home, only=files.run)
    if folder.verdict.exists() or not folder.path.exists():
        return
    try:
        os.close(os.open(files.ended_marker, os.O_CREAT | os.O_EXCL, 0o600))
    except FileExistsError:
        return
    # Only the host that started a run may declare it dead.
    start, next_step = first_entry(folder), "Any supervisor command on its node will write the verdict."
    if start and start.data.queued and (node := name_text(start.data.queued.node or "")):
        with contextlib.suppress(SlurmError):
            options = [*info.placing, f"--nodelist={node}", "--time=10", "--mem=512M"]
            next_step = f"Job {files.submit_script(f'sealing-{files.run}', options)} will write the verdict on {node}."
    notice(f"run {files.run} has no verdict, although {how}. {next_step}")


def stop_job(folder: RunFolder, home: StateDir, now: bool, has_ended: Callable[[], bool]) -> Iterator[bool]:
    """Stop a Slurm job's run. This yields wherever it has to wait, until `has_ended` returns true."""
    files = SlurmJobFiles(home, run := folder.path.name)
    if (note := read_if_queued(folder)) and seal_unstarted(note, home, "stopped", "stopped while it was queued"):
        files.remove()
        with contextlib.suppress(SlurmError):  # If the job does start, it finds nothing to run.
            sbatch.call("scancel", [f"--name={sbatch.NAME_PREFIX}{run}", f"--user={os.geteuid()}"])
        return
    watcher, signalled = SlurmWatcher(home, run), None
    while not has_ended():
        if signalled is None or (now and time.monotonic() - signalled > 1.2 * SAME_REQUEST_SECONDS):
            slurm_job = sbatch.list_jobs().get(run)
            if slurm_job is None and (info := files.read_info()) and info.cluster != sbatch.query_cluster()[0]:
                raise UsageError(
                    f"run {run} is on the cluster {info.cluster}", hint="Stop it from that cluster's login node."
                )
            if slurm_job and slurm_job.state not in sbatch.FINAL_STATES:
                _terminate(slurm_job)
            signalled = time.monotonic()
        watcher.poll()
        yield True


def _terminate(job: SlurmJob) -> None:
    """Send SIGTERM to a job's supervisor alone, or else cancel the job, which cuts the grace period short."""
    if job.state == "RUNNING":
        with contextlib.suppress(SlurmError):
            sbatch.call("scancel", ["--batch", "--signal=TERM", job.id])
            return
    sbatch.call("scancel", ["--quiet", job.id])


def submit(submission: Submission, settings: Settings) -> str:
    """Submit a run through sbatch, and return the run's id once Slurm has accepted the job."""
    workspace, resolved = read_policy(submission)
    home, policy = StateDir(settings.home), resolved.policy
    options, submission = sbatch.options_for(policy), find_predecessors(submission, home)
    _validate_on_login_node(submission, workspace, resolved, settings)
    info = SubmissionInfo(*sbatch.query_cluster(), sbatch.user_options(policy, *sbatch.ACCOUNT_OPTIONS))
    if unfinished := [run for run in submission.after if not home.run(run).verdict.exists()]:
        options = add_dependencies(unfinished, sbatch.list_jobs(), options)
    home.create()
    load_signing_key(home)
    with register_job(create_job(submission, workspace, resolved, home), submission, home) as job:
        files = SlurmJobFiles(home, job.run)
        try:
            files.write(info, job.encode())
            job_id = files.submit_script(sbatch.NAME_PREFIX + job.run, options)
        except BaseException as error:
            # If Slurm did accept the job, it will find nothing to run.
            with contextlib.suppress(OSError):
                files.remove()
            if isinstance(error, SlurmError):
                asked = " ".join(options) or "no option"
                raise UsageError(
                    f"{error}. It was given {asked}", hint="To change that, set slurm.options in the policy."
                ) from None
            raise home.unusable_error(error) if isinstance(error, OSError) else error from None
    notice(f"run {job.run} is Slurm job {job_id}")
    return job.run


def _validate_on_login_node(
    submission: Submission, workspace: Path, resolved: ResolvedPolicy, settings: Settings
) -> None:
    """Check what can be checked on a login node. GPUs, devices, Docker and the guards depend on the job's node."""
    policy = resolved.policy
    if policy.anchor.url:
        check_url(policy.anchor.url, "anchor.url")
    sandbox = policy.sandbox.model_copy(update={"image": None, "backend": "workspace"})
    here = replace(resolved, policy=policy.model_copy(update={"hold": HoldPolicy(), "sandbox": sandbox}))
    if policy.sandbox.image:
        submission = replace(submission, argv=["/bin/sh"])
    try:
        request = build_request(submission, workspace, here, settings)
    except GuardMissing as missing:
        notices = [
            *resolved.notices,
            f"if the compute node is set up like this host, the run will not start: {missing}",
        ]
    else:
        validate(policy, request.confinement)
        notices = [*request.notices, *([] if policy.hold.gpus else missing_gpu_notices(request))]
    for line in notices:
        notice(line)


def add_dependencies(earlier: Sequence[str], jobs: dict[str, SlurmJob], options: list[str]) -> list[str]:
    """Make the job wait for earlier runs' jobs. Whether those runs exited 0 is read later, from their records."""
    for run in (run for run in earlier if run not in jobs):
        notice(
            f"run {run} is not a Slurm job, so this job will wait for it on a compute node, and that time will be "
            "charged."
        )
    if not (ids := [jobs[run].id for run in earlier if run in jobs and jobs[run].state not in sbatch.FINAL_STATES]):
        return options
    ours = ":".join(["afterany", *ids])
    theirs = [option for option in options if is_sbatch_option(option, "-d", "--dependency")]
    return [*options, f"{theirs[-1]},{ours}" if theirs else f"--dependency={ours}"]
