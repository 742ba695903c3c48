"""The steps of a run, in order. The order is stated here and nowhere else."""

from collections.abc import Callable, Mapping
from contextlib import closing

from .. import notify
from ..console import notice
from ..contract.contract import Contract, validate
from ..recording.network import delete_started_calls
from ..tree.tree import Version
from ..verdict.sign import load_signing_key, seal_run
from ..verdict.timestamp import anchor_if_configured, check_url
from .agent import record_guards, run_agent, watch_hook_settings
from .attempts import plan_attempts
from .holds import create_backend, take_holds, track_neighbours
from .job_copy import apply_job_copy
from .recovery import seal_dead_runs
from .request import Request
from .self_copy import survive_upgrades
from .session import Run
from .submitted_files import use_submitted_files
from .temp_files import record_temp_files
from .transcripts import TranscriptAudit
from .wait import wait_for_predecessor


def supervise(request: Request) -> Run:
    """Run an agent and its checks. Return the sealed run, however it ended."""

    def steps(run: Run) -> None:
        wait_for_predecessor(run)
        run.attach_copy()
        run.recorder.scan_before_holds()
        with take_holds(run) as held, use_submitted_files(run), track_neighbours(run), watch_hook_settings(run):
            audit = TranscriptAudit(run)
            contract = Contract(create_backend(run, held), run.recorder, request.environment, run.folder.path)
            run.recorder.snapshot_before(contract.backend)
            contract.run_baseline()
            with plan_attempts(run, contract) as attempts:
                for attempt in attempts:
                    with audit.store_transcripts(attempt.number), contract.record_series():
                        run_agent(run, contract.backend, attempt)
                    run.recorder.snapshot_after(contract.backend)
                    run.signals.resume_stops()
                    if attempts.needs_checks():
                        contract.run_checks(attempt.number)
        audit.finish()

    with survive_upgrades(request):
        run = _run_and_seal(request, steps)
    run.deliver_output()
    return run


def judge_working_tree(request: Request, starting_tree: Callable[[Run], Mapping[bytes, Version]]) -> Run:
    """Judge the workspace as if an agent had made it from another tree. Return the sealed run."""

    def steps(run: Run) -> None:
        run.attach_copy()
        with take_holds(run) as held, track_neighbours(run), watch_hook_settings(run):
            contract = Contract(create_backend(run, held), run.recorder, request.environment, run.folder.path)
            run.recorder.snapshot_before(contract.backend, lambda: starting_tree(run))
            record_guards(run, contract.backend)
            run.recorder.record_all_changes()
            run.recorder.snapshot_after(contract.backend)
            contract.run_baseline(run.recorder.starting_files)
            contract.run_checks(1)

    return _run_and_seal(request, steps)


def _run_and_seal(request: Request, steps: Callable[[Run], None]) -> Run:
    """Open a run and carry out its steps. However they end, seal the journal, sign the verdict and notify."""
    # 1. Refuse what cannot work. An error up to the end of step 2 is raised, and leaves no run.
    validate(request.policy, request.confinement)
    for line in request.notices:
        notice(line)
    anchor_url = request.policy.anchor.url and check_url(request.policy.anchor.url, "anchor.url")

    # 2. Open the run's record.
    request.home.create()
    seal_dead_runs(request.home)
    key = load_signing_key(request.home)
    run = Run(request)

    # 3. Do the work. An error becomes the recorded reason why the run stopped.
    error = None
    try:
        steps(run)
    except BaseException as raised:
        error = raised

    # 4. Seal the journal, and sign the verdict.
    with closing(run):
        run.requeue_if_stopped_early()
        record_temp_files(run)  # The holds are free by now.
        run.finish_journal(error)
        if run.request.copy and not request.copy:  # Before the verdict, for which its followers wait.
            apply_job_copy(run.folder, run.journal, request.home)
        run.facts = seal_run(run.folder, run.journal, key)
        delete_started_calls(run.folder.journal)
        if run.notify_config:
            notify.pop(run.id, request.home)  # Otherwise crash recovery could notify a second time.
    run.log("run.sealed", entries=run.journal.entries)
    run.log("verdict.signed", outcome=run.facts.end and run.facts.end.data.outcome)

    # 5. Have the verdict time-stamped, and notify the user. Neither can change it.
    if anchor_url:
        anchor_if_configured(run.folder, run.facts, anchor_url)
    notify.send(run.notify_config, run.folder, run.facts)
    return run
