"""A job: a submitted run, serialised so that it means the same whenever and wherever `job_main.run_job` runs it."""

import contextlib
import json
import os
import re
import time
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from hashlib import sha256
from pathlib import Path

from .. import limits, notify, text
from ..errors import UsageError
from ..journal.entries import QueueOrigin, dump, load, unset_if_none
from ..journal.values import Json, format_timestamp
from ..outcome.facts import MALFORMED
from ..policy.environment import SandboxEnvironment
from ..policy.load import PolicyLayer, ResolvedPolicy
from ..policy.schema import Policy
from ..policy.secrets import SecretMask, variable_secrets
from ..runs import pending
from ..runs.pending import PendingJob
from ..state_dir import StateDir, new_run_id
from .process_limits import ProcessLimits
from .retry import save_request
from .session import contract_entry, start_entry
from .submission import Submission

FORMAT = 1
# The variables that supervisor itself reads on the host. The agent still gets only what the policy names.
HOST_VARIABLES = re.compile(
    r"SUPERVISOR_(?!(RUN|WORLD|HELD|DETACHED)$).*|HOME|PATH|USER|LOGNAME|LANG|LC_.*|TZ|TMPDIR|XDG_.*|DBUS_.*|DISPLAY"
    r"|LD_LIBRARY_PATH|VIRTUAL_ENV|CONDA_PREFIX|CUDA_VISIBLE_DEVICES|CUDA_DEVICE_ORDER"
    r"|DOCKER_(HOST|CONTEXT|CONFIG)"
    r"|SSL_CERT_(FILE|DIR)|REQUESTS_CA_BUNDLE|SLURM_CONF(_SERVER)?|(?i:(https?|all|no)_proxy)"
)


@dataclass(frozen=True)
class Job:
    """A submitted run. It contains secrets, so keep it private, and delete it once it has started."""

    run: str
    on: str
    since: str
    after: str | None  # The first run that it follows. A daemon of an earlier release reads only this one.
    argv: list[str]
    workspace: str  # The project's path.
    umask: int
    environment: dict[str, str]
    policy: Json
    layers: list[Json]
    nonce: str  # Keeps the job's digest from helping to guess a secret.
    format: int = FORMAT
    submitted: Json = field(default_factory=dict)  # `Submission.plain_fields`.
    process: Json | None = None  # The submitter's `ProcessLimits`. Slurm passes them on by itself.

    @property
    def submission(self) -> Submission:
        stored = {"after": [self.after] if self.after else []} | self.submitted
        return Submission.from_stored(self.argv, self.workspace, stored)

    @property
    def process_limits(self) -> ProcessLimits | None:
        return load(self.process, ProcessLimits) if self.process else None

    @property
    def resolved(self) -> ResolvedPolicy:
        # The notices were needed at submission.
        return ResolvedPolicy(Policy.model_validate(self.policy), [PolicyLayer(**layer) for layer in self.layers], [])

    @property
    def queued(self) -> QueueOrigin:
        priority, manifest = unset_if_none(self.submission.priority or None), unset_if_none(self.submission.manifest)
        return QueueOrigin(on=self.on, since=self.since, priority=priority, manifest=manifest)

    def encode(self) -> bytes:
        """Encode the job as ASCII JSON. A byte that is not UTF-8 is written as a lone surrogate, as Python reads it."""
        return json.dumps(asdict(self)).encode()

    @classmethod
    def decode(cls, encoded: bytes) -> "Job":
        try:
            fields = json.loads(encoded)
            if fields["format"] > FORMAT:
                raise UsageError(
                    f"the job has format {fields['format']}, which this version cannot read", hint="Upgrade supervisor."
                )
            job = cls(**{key: fields[key] for key in cls.__dataclass_fields__ if key in fields})
            texts = [job.run, job.on, job.since, *job.submission.after, job.workspace, *job.argv]
            if not all(b"\0" not in os.fsencode(word) for word in (*texts, *sum(job.environment.items(), ()))):
                raise ValueError
            if not (job.argv and re.fullmatch(r"[0-9a-f-]{1,64}", job.run) and 0 <= job.umask <= 0o777):
                raise ValueError
        except (*MALFORMED, RecursionError):
            raise UsageError(
                "the job's file is damaged, or was not written by `supervisor run`", hint="Submit it again."
            ) from None
        return job


def create_job(submission: Submission, project: Path, resolved: ResolvedPolicy, home: StateDir) -> Job:
    """Create a job, with this process's umask and limits, and the variables that the run will need."""
    os.umask(umask := os.umask(0o077))
    policy = resolved.policy.model_dump(exclude_unset=True)
    variables = _job_environment(os.environ, resolved, project, [*submission.argv, *_strings_in(policy)])
    return Job(
        run=new_run_id(),
        on=submission.on or pending.DAEMON,
        since=format_timestamp(time.time_ns()),
        after=next(iter(submission.after), None),
        argv=list(submission.argv),
        workspace=str(project),
        umask=umask,
        environment=variables | {"SUPERVISOR_HOME": str(home.path)},
        policy=policy,
        layers=[asdict(layer) for layer in resolved.layers],
        nonce=os.urandom(16).hex(),
        submitted=submission.plain_fields(),
        process=None if submission.on else dump(ProcessLimits.of()),
    )


def _job_environment(
    environ: Mapping[str, str], resolved: ResolvedPolicy, project: Path, texts: list[str]
) -> dict[str, str]:
    environment = SandboxEnvironment(resolved, environ, project)
    needed = set(environment.for_agent())
    needed.update(name for check in resolved.policy.contract.check for name in environment.for_check(check))
    # Without these, a key would go to the provider and not to the address that the submitter uses.
    needed.update(name for upstream in environment.upstreams for name in upstream.variables)
    # The host reads some because the policy names them: a model's key, or those in a command that it runs.
    host_policy = resolved.policy.model_dump(exclude={"contract": True, "agent": True, "sandbox": {"env", "caches"}})
    needed.update(re.findall(r"\w+", "\0".join(_strings_in(host_policy))))
    all_text = os.fsencode("\0".join(texts))
    for name, secret in variable_secrets(environ.items()):
        if SecretMask([(name, secret)]).find(all_text):
            needed.add(name)  # The run can only mask a secret that it knows.
    return {name: value for name, value in environ.items() if name in needed or HOST_VARIABLES.fullmatch(name)}


def _strings_in(value: object) -> Iterator[str]:
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings_in(item)
    elif isinstance(value, str):
        yield value


@contextlib.contextmanager
def register_job(job: Job, submission: Submission, home: StateDir) -> Iterator[Job]:
    """Reserve an id, and save the job's files, pending file, request and notification settings. An error undoes it."""
    if (size := len(job.encode())) > limits.MAX_JOB_BYTES:
        raise UsageError(
            f"the command, variables and policy total {text.size(size)}, and the limit for a job is "
            f"{text.size(limits.MAX_JOB_BYTES)}",
            hint="Put long arguments in a file.",
        )
    home.create()
    with contextlib.ExitStack() as stack:
        try:
            if not (submission.live or submission.copy_root):
                from ..copies.submitted import store_submitted_tree  # The daemon imports this module too.

                files = store_submitted_tree(Path(job.workspace), job.resolved.policy, _build_mask(job), home)
                job = replace(job, submitted=job.submitted | {"manifest": stack.enter_context(files)})
            while True:
                with contextlib.suppress(FileExistsError):
                    stack.enter_context(pending.create(note := build_pending(job), home))
                    break
                job = replace(job, run=new_run_id())
            notify.save(notify.build_config(job.resolved.policy, Path(job.workspace), job.environment), job.run, home)
            save_request(note.start, submission, job.resolved, job.environment, _build_mask(job), home)
        except OSError as error:
            raise home.unusable_error(error) from None
        try:
            yield job
        except BaseException:
            notify.pop(job.run, home)
            home.run(job.run).request.unlink(missing_ok=True)
            raise


def _build_mask(job: Job) -> SecretMask:
    mask = SandboxEnvironment(resolved := job.resolved, job.environment).mask
    mask.add_inputs(job.argv, Path(job.workspace), resolved.policy)
    return mask


def build_pending(job: Job) -> PendingJob:
    policy, mask = job.resolved.policy, _build_mask(job)
    start = start_entry(job.run, job.argv, Path(job.workspace), policy, mask, job.queued, job.submission)
    return PendingJob(job.run, start, contract_entry(policy, mask), sha256(job.encode()).hexdigest())
