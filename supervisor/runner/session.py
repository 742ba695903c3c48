"""The state of an open run, and the entries that open and close its journal."""

import contextlib
import os
import shutil
import stat
from collections.abc import Callable, Sequence
from hashlib import sha256
from pathlib import Path

from .. import notify
from ..backends.private_dirs import Slot
from ..backends.sandbox import LimitReached
from ..console import log
from ..contract.contract import contract_record
from ..errors import AfterNotMet, GuardMissing, HoldBusy, RecordingFailed, Stopped, SupervisorError, UsageError
from ..gateway.budget import ModelBudget
from ..gitignore import Patterns
from ..install import VERSION
from ..journal import entries
from ..journal.chain import FORMAT
from ..journal.entries import ContractDeclare, QueueOrigin, RecordGap, RunStart, RunStop, load, unset_if_none
from ..journal.values import Json, from_name, to_journal_value
from ..journal.writer import Journal
from ..outcome.facts import Facts
from ..policy.schema import Policy
from ..policy.secrets import SecretMask, redact_policy
from ..recording.output import OutputForwarder
from ..recording.recorder import Recorder
from ..replay.secrets import SecretNotingWriter
from ..runs.liveness import LivenessMark, with_this_process
from .request import Request
from .retry import save_request
from .submission import Submission
from .terminal import Signals

STOP_REASONS: dict[type, str] = {
    AfterNotMet: "after-not-met",
    HoldBusy: "hold-busy",
    GuardMissing: "guard-missing",
    UsageError: "cannot-start",
    Stopped: "stopped",
}


class Run:
    """What the steps of a run share. Creating it makes the run's folder and writes the first entries."""

    facts: Facts  # Set when the run is sealed.

    def __init__(self, request: Request) -> None:
        self.request, home = request, request.home
        request.environment.mask.add_inputs(request.argv, request.workspace, request.policy)
        self.signals = Signals()
        self.output_pumps: list[OutputForwarder] = []
        self.agent_ran = False
        self._copy_in_use = contextlib.ExitStack()
        self.typed_paths: tuple[Path, ...] = ()  # Of the agent and the checks. A rerun needs them too.
        self.slot: Slot | None = None  # Its private folders, once it has its holds.
        self.limit_reached: LimitReached | None = None
        self.model_budget: ModelBudget | None = None
        try:
            self._mark = LivenessMark(home, request.run)
        except OSError as error:
            raise home.unusable_error(error) from None
        self.folder = self._mark.folder
        self.id = self.folder.path.name
        self.notify_config = notify.build_config(request.policy, request.project, os.environ)
        try:
            notify.save(self.notify_config, self.id, home)
            self.store = SecretNotingWriter(home.store, request.policy.record.budget, request.environment.mask)
            self.journal = (
                _LoggedJournal(self) if request.settings.log else Journal(self.folder.journal, self.store.sync)
            )
            self.recorder = self.create_recorder()
            self._write_opening_entries()
        except (OSError, RecordingFailed) as error:
            shutil.rmtree(self.folder.path, ignore_errors=True)
            if not request.queued:
                notify.pop(self.id, home)
            raise home.unusable_error(error if isinstance(error, OSError) else OSError(0, str(error))) from None

    def create_recorder(self) -> Recorder:
        request = self.request
        recorder = Recorder(
            request.confinement,
            request.policy,
            request.environment,
            self.journal,
            self.store,
            self.folder,
            self.check_cancelled,
        )
        recorder.policy_files = Patterns(request.policy_files)
        return recorder

    def _write_opening_entries(self) -> None:
        request, mask = self.request, self.request.environment.mask
        start = start_entry(
            self.id, request.argv, request.project, request.policy, mask, request.queued, request.submission
        )
        start.format, start.base = request.format, unset_if_none(request.base)
        start.own_output = [] if request.copy else to_journal_value(own_output_files(request.workspace))
        start.policy_files = unset_if_none(to_journal_value(request.policy_files) or None)
        if request.workspace != request.project:
            start.worked_in = to_journal_value(request.workspace)
        if not (request.queued or request.base):  # A job's was saved when it was queued.
            save_request(start, request.submission, request.resolved, os.environ, mask, request.home)
        self.recorder.own_output = set(map(from_name, start.own_output or ()))
        self.journal.append(start)
        self.journal.append(contract_entry(request.policy, mask))
        self.journal.sync()

    def attach_copy(self) -> None:
        """Take the run's private copy, if it has one, until its journal is finished."""
        if (copy := self.request.copy) and (view := self.request.confinement.copy):
            self._copy_in_use.enter_context(copy.attach(view, self.id))

    def log(self, event: str, level: str = "info", **fields: object) -> None:
        """Write an event with this run's id to the log, if that is on. A closed log must not end the run."""
        with contextlib.suppress(OSError):
            log(level, event, run=self.id, **fields)

    def check_cancelled(self) -> None:
        """Raise if the run was stopped, or can no longer be recorded. All slow work calls this regularly."""
        self.signals.raise_if_stopped()
        self.journal.raise_if_failed()

    def reach_limit(self, limit: str, why: str) -> None:
        """End the agent, with no further attempt, at a limit on the whole run. Any thread may call this.

        `limit` becomes `ended` in `agent.exit`, and `why` reads like "it used 12 tokens, and limits.tokens is 10".
        """
        self.limit_reached = self.limit_reached or LimitReached(limit, why)

    def requeue_if_stopped_early(self) -> None:
        """Let the scheduler take back a job that got a signal before it had its holds. Then this does not return."""
        if self.signals.stop is not None and self.folder.pending.exists():
            self.request.scheduler.requeue(self.signals.stop)

    def finish_journal(self, error: BaseException | None) -> None:
        """Write what is still buffered, and the reason why the run stopped if `error` ended it."""
        if error is not None and not isinstance(error, SupervisorError):
            self.log("run.failed", "error", exc_info=error)
        try:
            self.recorder.touches.finish()
            self.store.publish()
            self.journal.sync()
            if error is None:
                self.recorder.index.save_cache()
        except RecordingFailed as failure:
            lost = self.journal.resume_after_failure()
            self.journal.append(RecordGap(what="entries", why=f"{failure}; {lost} were lost"))
            error = failure
        self._copy_in_use.close()  # Before the verdict, after which the copy may be applied.
        self.journal.release_reserve()  # Only now, so that the writes above cannot use the space kept for the seal.
        if error is not None:
            self.journal.append(self._stop_entry(error))

    def _stop_entry(self, error: BaseException) -> RunStop:
        message = str(error)
        if not isinstance(error, SupervisorError | OSError):
            message = f"a fault in supervisor: {error!r}. SUPERVISOR_LOG=error shows where it lies."
        # Once the agent has run, a later failure to start something must not make the run "not-started".
        why = (
            "failure" if self.agent_ran and isinstance(error, UsageError) else STOP_REASONS.get(type(error), "failure")
        )
        if self.signals.stop is not None:
            # A scheduler signals every process, so the error may only be that the signal killed a helper.
            why, message = self.request.scheduler.stop_reason() or (why, message)
        return RunStop(why=why, message=self.request.environment.mask.mask_nested(message))

    def close(self) -> None:
        if self.slot:
            self.slot.close()
        self.journal.close()
        self.store.close()
        self._mark.close(sealed=self.folder.verdict.exists())

    def deliver_output(self) -> None:
        """Wait until a slow reader has all of the agent's output. This comes last, so that it delays nothing."""
        for pump in self.output_pumps:
            while not pump.wait_until_delivered(within=0.1) and self.signals.stop is None:
                pass


class _LoggedJournal(Journal):
    """A journal that also writes a run's main events to the log, as they are recorded."""

    def __init__(self, run: Run) -> None:
        super().__init__(run.folder.journal, run.store.sync)
        self._log: Callable[..., None] = run.log

    def append(self, data: entries.EntryData, observed: int | None = None) -> int:
        match data:
            case entries.HoldAcquire():
                self._log("hold.taken", resource=data.resource)
            case entries.AgentExit():
                self._log("agent.ended", attempt=data.attempt, ended=data.ended, code=data.code, signal=data.signal)
            case entries.CheckResult():
                self._log("check.ended", name=data.name, phase=data.phase, attempt=data.attempt, status=data.status)
        return super().append(data, observed)


def start_entry(
    run: str,
    argv: Sequence[str],
    project: Path,
    policy: Policy,
    mask: SecretMask,
    queued: QueueOrigin | None,
    submission: Submission,
) -> RunStart:
    """Build the `run.start` entry of a run that this process would start now."""
    start = RunStart(
        format=FORMAT,
        run=run,
        argv=to_journal_value(mask.mask_command(argv)),
        workspace=to_journal_value(project),
        host="",  # Filled in below.
        policy=to_journal_value(_policy_record(policy, mask)),
        version=VERSION,
        own_output=[],
        queued=unset_if_none(queued),
        after=unset_if_none(next(iter(submission.after), None)),
        after_all=unset_if_none(list(submission.after) if len(submission.after) > 1 else None),
        name=unset_if_none(submission.name and mask.without_words().mask_nested(submission.name)),
        group=unset_if_none(submission.group and mask.without_words().mask_nested(submission.group)),
        tty=unset_if_none(submission.tty or None),
        retry_of=unset_if_none(submission.retry_of),
        copy=unset_if_none(to_journal_value(submission.copy_root)),
        copy_number=unset_if_none(submission.copy_number),
        copies=unset_if_none(submission.copies),
    )
    return with_this_process(start)


def _policy_record(policy: Policy, mask: SecretMask) -> Json:
    """Dump the policy without its secrets. Names and patterns stay, since a masked one would mean something else."""
    dumped, mask = redact_policy(policy.model_dump()), mask.without_words()
    for check in dumped["contract"]["check"]:
        [check["run"]] = mask.mask_command([check["run"]])
    return {key: table if key in ("contract", "record") else mask.mask_nested(table) for key, table in dumped.items()}


def contract_entry(policy: Policy, mask: SecretMask) -> ContractDeclare:
    """Build the `contract.declare` entry. A command that holds a secret is shown masked, and bound by its digest."""
    contract, mask = contract_record(policy), mask.without_words()
    for check in contract["checks"]:
        if [check["run"]] != (shown := mask.mask_command([check["run"]])):
            check |= {"run": shown[0], "run_sha256": sha256(os.fsencode(check["run"])).hexdigest()}
    return load(to_journal_value(contract), ContractDeclare)


def own_output_files(workspace: Path) -> list[Path]:
    """Return the files in the workspace, such as nohup.out, that our own output goes to."""
    found = set()
    for fd in (1, 2):
        with contextlib.suppress(OSError, ValueError):
            if stat.S_ISREG(os.fstat(fd).st_mode):
                found.add(Path(os.readlink(f"/proc/self/fd/{fd}")).relative_to(workspace))
    return sorted(found)
