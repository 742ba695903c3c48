"""The types of journal entries: one record class for each row of the table in docs/formats.md.

A field without a default is always in the journal. A field that defaults to `UNSET` is left out where it does not
apply; `UNSET` is false, like None. A field with any other default is always written, but older journals may lack it.

A `Name` is text that may not be UTF-8. Writers give a str, `to_name` of bytes or `to_journal_value` of a path.
Readers call `name_text` or `from_name`. A journal holds no floats, so a `Number` that is not whole is a decimal string.
"""

from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Generic, TypeGuard, TypeVar

import msgspec
from msgspec import UNSET, Struct, UnsetType, field

from .values import Json, Name, canonical, to_journal_value

Number = int | str
Dollars = Annotated[str, msgspec.Meta(pattern=r"^[0-9]{1,12}(\.[0-9]{1,12})?$")]
ENTRY_TYPES: dict[str, type["EntryData"]] = {}


class EntryData(Struct):
    """The base class of every entry's data. An entry of an unknown type is read as a plain instance of it."""

    TYPE: ClassVar[str] = ""

    def __init_subclass__(cls) -> None:
        if cls.TYPE:
            ENTRY_TYPES[cls.TYPE] = cls


# The start of a run.


class QueueOrigin(Struct):
    on: str  # The scheduler: daemon or slurm.
    since: str
    job: Name | UnsetType = UNSET  # Slurm's number for the job.
    node: Name | UnsetType = UNSET
    priority: int | UnsetType = UNSET
    manifest: str | UnsetType = UNSET  # The object in the store that lists the files as they were submitted.


class RunStart(EntryData):
    """What was run, where, and by which process. The journal of an undo has only the required fields."""

    TYPE = "run.start"
    format: int  # Selects the rules that derive the outcome.
    run: str
    argv: list[Name]
    workspace: Name
    host: Name
    policy: Json  # The dumped policy, in seconds and bytes.
    version: str | UnsetType = UNSET
    own_output: list[Name] | UnsetType = UNSET  # Workspace files to which supervisor's own output goes.
    boot_id: str | UnsetType | None = UNSET
    pid: int | UnsetType = UNSET
    pid_started_at: str | UnsetType | None = UNSET
    user: Name | UnsetType = UNSET
    base: str | UnsetType = UNSET  # The commit that `supervisor check` compared with.
    after: str | UnsetType = UNSET  # The run that this one had to follow.
    queued: QueueOrigin | UnsetType = UNSET
    tty: bool | UnsetType = UNSET  # Whether the job has a terminal that `attach` can join.
    copy: Name | UnsetType = UNSET  # The private copy in which it worked.
    worked_in: Name | UnsetType = UNSET  # The path that its commands saw, if that is not `workspace`.
    name: Name | UnsetType = UNSET
    group: Name | UnsetType = UNSET
    after_all: list[str] | UnsetType = UNSET  # If it had to follow several runs. `after` is then the first.
    retry_of: str | UnsetType = UNSET
    copy_number: int | UnsetType = UNSET  # From 1, among the `copies` runs that were started together.
    copies: int | UnsetType = UNSET
    policy_files: list[Name] | UnsetType = UNSET  # Patterns of those in the workspace, other than supervisor.toml.

    @property
    def predecessors(self) -> list[str]:
        return self.after_all or ([self.after] if self.after else [])


class DeclaredHoldout(Struct):
    to: Name
    source: Name = field(name="from")


class DeclaredCheck(Struct):
    """A `[[contract.check]]` table of the policy. `env` has only the names of the variables."""

    name: Name
    run: Name
    timeout: Number
    env: list[Name]
    junit: Name | None
    baseline: str | None
    allow_edited: list[Name]
    allow_removed: list[Name]
    min_tests: int | None
    must_fail_before: bool
    holdout: DeclaredHoldout | None
    rulings: Name | None
    allow_already_failing: bool | UnsetType = UNSET
    run_sha256: str | UnsetType = UNSET  # Of the true command, if a secret is masked in `run`.


class DeclaredMetric(Struct):
    file: Name
    key: Name
    min: Number | None
    max: Number | None


class ContractDeclare(EntryData):
    """The policy's `[contract]` table, and `record.inputs`."""

    TYPE = "contract.declare"
    checks: list[DeclaredCheck]
    metrics: list[DeclaredMetric]
    protect: list[Name]
    scope: list[Name]
    artifacts: list[Name]
    inputs: list[Name]
    second_scope: list[Name] | UnsetType = UNSET
    fail_on: str | UnsetType | None = UNSET
    ignore_exit: bool | UnsetType = UNSET
    allow_edited: list[Name] | UnsetType = UNSET
    allow_removed: list[Name] | UnsetType = UNSET
    allow_already_failing: bool | UnsetType = UNSET
    improve: Name | UnsetType = UNSET


class HeldGpu(Struct):
    index: int
    name: Name | None
    slice: int | UnsetType = UNSET  # Its index within the card, for a MIG slice.
    share: int | UnsetType = UNSET  # The bytes held, if not the whole GPU.
    part: Number | UnsetType = UNSET  # How much of a card that or the slice is.


class GpuProcess(Struct):
    pid: int
    name: Name | None
    user: Name | None
    memory: int | None


class Neighbour(Struct):
    """A resource of the same machine that someone else holds or uses."""

    resource: Name
    gpu: int | None  # Its index.
    state: str
    holder: Name | None
    purpose: Name | None
    user: Name | None
    run: Name | None
    outsiders: list[GpuProcess]  # Processes that use the GPU without a hold.


class HoldEvent(EntryData):
    """The fields that `hold.acquire` and `hold.release` share."""

    resource: Name
    holder: Name | None
    purpose: Name | None
    gpu: HeldGpu | None
    inherited: bool  # An enclosing run or `supervisor hold` owns the lock.
    neighbours: list[Neighbour]


class HoldAcquire(HoldEvent):
    TYPE = "hold.acquire"


class HoldRelease(HoldEvent):
    TYPE = "hold.release"


class RunNeighbours(EntryData):
    TYPE = "run.neighbours"
    runs: list[str]  # The other runs that shared the workspace.
    kept_apart: bool | UnsetType = UNSET  # Their changes and transcripts are not in this run's.


class SubmittedFiles(EntryData):
    """Files were edited from outside while a job waited. Each list has only the first paths."""

    TYPE = "job.files"
    put_back: list[Name]  # The job got their submitted versions, in `copy`.
    put_back_count: int
    changed: list[Name]  # The job got them as they were when it started.
    changed_count: int
    why: Name | None = None  # Why they could not be put back.
    copy: Name | UnsetType = UNSET
    worked_in: Name | UnsetType = UNSET
    read_only: list[Name] | UnsetType = UNSET  # The folders that the copy could only show, for lack of overlays.


class JobApply(EntryData):
    """What became of the changes in the copy that `job.files` names. Each list has only the first paths."""

    TYPE = "job.apply"
    whole: bool  # Whether all were applied. The copy is then gone.
    applied: list[Name]
    applied_count: int
    conflicts: list[Name]
    conflicts_count: int
    why: Name | None  # Why the rest stays in the copy.


class SandboxImage(Struct):
    name: Name
    id: Name
    digests: list[Name]


class ServedModel(Struct):
    api: str
    url: Name
    variable: Name  # The environment variable that points the agent at the gateway.
    key: bool  # Whether the gateway holds a key for it.


class SandboxStart(EntryData):
    """The guards that were in force for one attempt."""

    TYPE = "sandbox.start"
    backend: str
    guards: list[str]
    unguarded: list[str]
    landlock_abi: int | None
    writable: list[Name]
    image: SandboxImage | None
    recorder: str | None  # trace or sample. None in a run with no agent.
    world: Name | None  # A name, or "undeclared". None if it could not be read.
    network: str | None = None  # The mode in force.
    models: list[ServedModel] | None = None  # None if model calls were not recorded.
    typed: list[Name] | UnsetType = UNSET  # Hidden paths that were readable because the user typed them.


# The workspace.


class UnreadablePath(Struct):
    path: Name
    folder: bool
    why: Name | None


class GitSummary(Struct):
    head: str | None
    status: list[Name]  # The first lines of `git status --porcelain`.
    status_lines: int  # How many there were in all.


class ArtifactFile(Struct):
    path: Name
    sha256: str
    size: int
    written: bool  # Whether the content is the agent's work.
    target: Name | UnsetType = UNSET  # The real path, if the tree lacks the file under `path`.
    shared: bool | UnsetType = UNSET  # Both the agent and someone else wrote to it.


class TreeSnapshot(EntryData):
    TYPE = "tree.snapshot"
    phase: str  # before, after or found-later.
    tree: str  # The tree digest.
    read: int  # Files, of the `found` ones.
    found: int
    unreadable: list[UnreadablePath]
    manifest: str  # The object in the store that lists the files.
    git: GitSummary | None
    environments: list[Name] | UnsetType = UNSET  # Only before: virtual environments, which are not recorded.
    ignored: list[Name] | UnsetType = UNSET  # Only before: "? PATH" if git ignores it, "H PATH" if tracked anyway.
    artifacts: list[ArtifactFile] | UnsetType = UNSET  # Only after.
    git_folder: Name | UnsetType = (
        UNSET  # Only before: the folder outside the workspace that `.git/@common` stands for.
    )


class FileState(Struct):
    sha256: str
    size: int
    kind: str  # file, exec or link.
    mode: int
    stored: bool  # False if the content was only hashed.


class FileChange(EntryData):
    TYPE = "file.change"
    path: Name
    before: FileState | None
    after: FileState | None
    command: int | None  # Here and below: the step of a `command.start`, or None if the command is not known.
    check: Name | UnsetType = UNSET  # The check that made the change.
    phase: str | UnsetType = UNSET  # Of that check: baseline or final.
    found_later: bool | UnsetType = UNSET  # It was found when a crashed run was sealed.
    after_death: bool | UnsetType = UNSET  # And it may have been made after the crash.
    outside: bool | UnsetType = UNSET  # It was not made by this run's processes.
    mixed: bool | UnsetType = UNSET  # It was made by this run's processes and by others.
    rollback: bool | UnsetType = UNSET  # Supervisor made it, to undo an attempt that was not kept.


class FileBase(EntryData):
    """A file as it would be without the run's edits, where someone else edited it between two of those."""

    TYPE = "file.base"
    path: Name
    state: FileState


class FileKeep(EntryData):
    """A file or folder as it was before the run first changed it, where no stored version says so."""

    TYPE = "file.keep"
    path: Name
    kind: str  # file, exec, link or folder.
    mode: int
    size: int
    mtime: str  # In nanoseconds.
    recorded: bool  # Whether `file.change` entries follow this path. Not so for a folder or an ignored path.
    sha256: str | None = None  # None if it was too large to hash, or only its mode was about to change.
    stored: bool = False  # Whether the store has the content.
    file: str | None = None  # Otherwise its name in the run's `kept` folder, if it is there.


class ChangeCounts(Struct):
    path: Name
    added: int = 0
    changed: int = 0
    removed: int = 0


class IgnoredChanges(EntryData):
    """What the run did to folders and to ignored paths."""

    TYPE = "ignored.changes"
    object: str  # In the store: each such path, and its status as the run left it.
    counts: list[ChangeCounts]  # Of files, for the outermost ignored folders other than caches.


class GitChange(EntryData):
    """The run changed a ref, the index or the list of stashes."""

    TYPE = "git.change"
    repository: Name  # The git folder.
    name: Name  # HEAD, refs/..., index or stash.
    before: Name | None  # What the ref holds, or the object in the store that has the file. None if there is none.
    after: Name | None
    added: int | UnsetType = UNSET  # Only of stashes, as is `removed`.
    removed: int | UnsetType = UNSET


class GitHistory(EntryData):
    """How many commits a ref has gained and lost since the run first changed it. None if git could not tell."""

    TYPE = "git.history"
    repository: Name
    name: Name
    added: int | None
    removed: int | None


class FileRead(EntryData):
    TYPE = "file.read"
    path: Name
    sha256: str | None  # None for a large file that was not hashed yet.
    command: int | None


class ArtifactChange(EntryData):
    """A check changed or removed an artifact that lies outside the tree."""

    TYPE = "artifact.change"
    path: Name
    check: Name


# What the agent did.


class ExitStatus(Struct):
    """How a process ended. Both fields are None if that is not known."""

    code: int | None = None
    signal: int | None = None

    @classmethod
    def from_returncode(cls, returncode: int | None) -> "ExitStatus":
        """Split a status in the form of `subprocess`, where a negative number is a signal."""
        return cls(signal=-returncode) if returncode is not None and returncode < 0 else cls(code=returncode)


class CommandStart(EntryData):
    TYPE = "command.start"
    argv: list[Name]
    cwd: Name | None
    exe: Name | None
    pid: int
    parent: int | None  # The step of the command that started it.
    tree: str  # The tree digest at this moment.
    pending: int  # Paths that may have changed, and were not read yet.
    output: int = 0  # Bytes of output so far.
    writers: list[int] | UnsetType = UNSET  # The commands that may have printed the new part of it, if known.


class CommandExit(EntryData):
    TYPE = "command.exit"
    command: int
    code: int | None  # One of these two is None; both are for a sampled command.
    signal: int | None
    tree: str
    pending: int
    output: int = 0
    ignored_writes: int | UnsetType = UNSET  # Writes to paths that are not recorded. Only if traced.
    writers: list[int] | UnsetType = UNSET


class GuardDenied(EntryData):
    TYPE = "guard.denied"
    action: str  # write, connect, address, mount, read, login or redirect.
    target: Name
    command: int | None
    protected: bool
    allow: Name | None  # The path whose grant would allow it.
    kept_at: Name | UnsetType = UNSET  # For a redirect: where in the private home the file is.


class NetworkRequest(EntryData):
    TYPE = "network.request"
    host: Name
    port: int
    via: str  # http, tunnel, loopback, gateway or direct.
    allowed: bool
    command: int | None
    method: Name | UnsetType = UNSET
    address: Name | UnsetType = UNSET
    why: Name | UnsetType = UNSET  # Why it was refused, or failed.
    allow: Name | UnsetType = UNSET  # The item of `network.allow` that would let it through.
    by_check: bool | UnsetType = UNSET


class TokenUsage(Struct):
    input_tokens: int
    output_tokens: int = 0
    cached_tokens: int = 0  # These are among the input tokens.


class ModelCost(Struct):
    """What some calls to one model used, and at which prices."""

    model: str
    source: str  # Of the counts: gateway or transcript.
    prices: str | None  # Where they are from: "policy", or the table and its version.
    # A kind, its count, and the dollars for a million tokens or a thousand searches. None if that is not known.
    items: list[tuple[str, int, Dollars | None]]
    calls: int = 1
    uncounted: int = 0  # The calls whose tokens are missing from `items`, wholly or in part.
    subscription: bool = False


class AttemptCost(EntryData):
    """The cost of all model calls of an attempt."""

    TYPE = "attempt.cost"
    attempt: int
    models: list[ModelCost]
    reported: Dollars | None  # The agent's own figure.
    unseen: bool = False  # An agent ran, and neither the gateway nor a transcript can say what it used.


class ModelRequest(EntryData):
    """What is known of a model call before it is sent. This is also a line of `calls-begun.jsonl`."""

    api: str  # messages, chat, responses or other.
    upstream: Name  # The host and port that were called.
    path: str | None
    bytes: int  # The size of the request.
    number: int = 0  # Counted from 1 in each run. The first journals of format 1 lack it.


class ModelExchange(ModelRequest):
    """A model call that has ended."""

    TYPE = "model.call"
    model: Name | None = None
    id: str | None = None  # The reply's own id, by which a transcript names it.
    request: str | None = None  # Objects in the store. None if there was no body, or `record.budget` was spent.
    response: str | None = None
    status: int | None = None  # The HTTP status. None if there was no answer.
    ended: str = "complete"  # Or failed or cut-off, and then `error` says why.
    error: Name | None = None
    usage: TokenUsage | None = None
    command: int | None = None
    world: Name | None = None
    ms: int | UnsetType = UNSET  # From the request's arrival to the end of the reply. Not known after a crash.
    cost: list[ModelCost] | UnsetType = UNSET  # Empty for a call that failed and is not billed.


class CpuUsage(Struct):
    milliseconds: int  # So far in this attempt.
    percent: int  # Of one core.


class DiskUsage(Struct):
    free: int
    read: int
    written: int


class GpuUsage(Struct):
    uuid: str
    load: int | None
    memory_used: int | None
    memory_total: int | None


class UsageSample(EntryData):
    TYPE = "usage.sample"
    cpu: CpuUsage
    memory: int  # Bytes, with shared pages counted once.
    processes: int
    disk: DiskUsage
    gpus: list[GpuUsage]


class OutputPart(Struct):
    name: str  # A file in the run's folder.
    offset: int
    sha256: str


class OutputDigest(Struct):
    """The hash and size of a whole masked stream of output, and the parts of it that were kept."""

    sha256: str
    size: int
    parts: list[OutputPart]


class AgentExit(EntryData):
    TYPE = "agent.exit"
    code: int | None
    signal: int | None
    ended: str  # exit, stopped, or the name of a limit.
    attempt: int
    output: OutputDigest | None
    why: Name | None = None  # A sentence, for a limit.
    coding_agent: str | None = None  # The name of a known one that has run.
    logs: list[Name] = field(default_factory=list)  # Patterns of the files that are only the agent's logs.
    gave_up: Name | UnsetType = UNSET  # The agent's reason, if it gave up.


class TempFile(Struct):
    path: Name  # Relative to the run's `tmp`.
    size: int


class TempKept(EntryData):
    """What the agent left in /tmp and $TMPDIR, and was kept in the run's `tmp`."""

    TYPE = "temp.kept"
    files: int
    size: int
    largest: list[TempFile]
    left_in: Name | None  # Where `tmp` leads, if the files could not be moved to the state folder.
    why: Name | None


class AttemptStart(EntryData):
    """The start of the second or a later attempt."""

    TYPE = "attempt.start"
    attempt: int
    after: str  # The outcome of the attempt before.
    output: OutputDigest  # The feedback that this attempt is given.


class ImproveStart(EntryData):
    """The figure of the starting tree, in a run with `--improve`."""

    TYPE = "improve.start"
    key: Name
    better: str  # min or max.
    check: Name  # The evaluator.
    values: list[Number]  # One for each of its runs.
    output: OutputDigest


class AttemptResult(EntryData):
    """Whether an attempt of `--improve` is kept."""

    TYPE = "attempt.result"
    attempt: int
    result: str  # better if it is kept, and otherwise why not.
    why: Name | None
    values: list[Number]
    tree: str | None  # The digest of the tree that the agent left.
    changed: list[Name]  # The first files that it changed.
    changes: int  # How many there were in all.
    evaluator_files: list[Name]  # The first of those that belong to the evaluator.
    output: OutputDigest | None  # Of the evaluator's further runs.


class NotRolledBack(Struct):
    path: Name
    why: Name


class AttemptRollback(EntryData):
    """The run's own changes after the step `to` have been undone, except those in `left`."""

    TYPE = "attempt.rollback"
    attempt: int
    to: int
    left: list[NotRolledBack]


class ImproveEnd(EntryData):
    """No attempt follows. From here on the best attempt is the one that is judged."""

    TYPE = "improve.end"


# The results.


class ProblemDetail(Struct):
    name: Name  # A test, or file:line.
    old: list[Name]
    new: list[Name]


class CheckProblem(Struct):
    code: str
    status: str
    says: Name
    culprits: list[Name]
    hint: Name | None = None
    details: list[ProblemDetail] = field(default_factory=list)  # The expectations that were changed.


class TestCounts(Struct):
    discovered: int
    ran: int
    skipped: int
    failed: int
    unimported: int = 0  # Files that did not import or compile.


class TestGroup(Struct):
    count: int
    tests: list[Name]  # Only the first ones.


class NewTests(Struct):
    added: int
    fail_without_change: int | None  # None if that is not known.


class RulingCounts(Struct):
    upheld: int
    refuted: int
    no_rule: int


class CheckResult(EntryData):
    TYPE = "check.result"
    name: Name
    phase: str  # baseline or final.
    attempt: int
    status: str  # passed, review, failed or void.
    reason: Name | None
    problems: list[CheckProblem]
    code: int | None
    signal: int | None
    tests: TestCounts | None
    runners: list[Name]
    milliseconds: int
    output: OutputDigest | None
    rulings: RulingCounts | None = None
    groups: dict[str, TestGroup] = field(default_factory=dict)  # Such as newly_broken. Empty ones are left out.
    new_tests: NewTests | None = None
    method: str | UnsetType | None = UNSET  # Only of a baseline: collect or run.
    reruns: OutputDigest | UnsetType = UNSET  # Only of a final result: the output of its further runs.


class MetricResult(EntryData):
    TYPE = "metric.result"
    file: Name  # The file that was read, or else the pattern.
    key: Name
    value: Number | None
    status: str  # passed, failed or void.
    code: str | None  # The reason code, unless it passed.
    reason: Name | None


class MetricSample(EntryData):
    """The values that a metric's file has gained while the agent runs. No outcome depends on them."""

    TYPE = "metric.sample"
    metric: int  # Its index in the contract's `metrics`.
    file: Name
    key: Name
    points: list[tuple[Number, Number]]  # A step and a value.


class AuditFinding(EntryData):
    TYPE = "finding"
    id: str
    severity: str  # low, med or high.
    message: Name
    steps: list[int] = field(default_factory=list)


class StoredTranscript(EntryData):
    TYPE = "transcript"
    name: Name
    path: Name | None  # Only if the user named it.
    object: str | None  # In the store, with secrets masked.
    size: int
    attempt: int


class AuditedClaim(EntryData):
    """Something that the agent said, and whether the journal supports it."""

    TYPE = "claim"
    kind: str
    text: Name
    turn: int  # In the transcript.
    status: str  # confirmed, contradicted or unverifiable.
    why: Name
    steps: list[int] = field(default_factory=list)
    finding: str | None = None  # The id of the finding that it caused.


# The end of a run.


class RecordGap(EntryData):
    """Something that the recorder did not observe."""

    TYPE = "record.gap"
    what: str
    why: Name
    path: Name | UnsetType | None = UNSET
    size: int | UnsetType = UNSET  # Only of a torn-tail, as is `sha256`.
    sha256: str | UnsetType = UNSET


class RunStop(EntryData):
    """The run was cut short."""

    TYPE = "run.stop"
    why: str  # A reason code.
    message: Name


class RunEnd(EntryData):
    TYPE = "run.end"
    outcome: str


# Entries, and conversion to and from JSON.

T = TypeVar("T")
Data_co = TypeVar("Data_co", bound=EntryData, covariant=True)


class Entry(Struct, Generic[Data_co], frozen=True):
    """One entry of a journal, with typed data."""

    seq: int
    time: str
    type: str
    data: Data_co
    raw: Json  # The data as it was hashed, with any unknown keys. Use it only to print or copy the data.
    fingerprint: str = ""  # Both are empty if the entry was not checked against the chain.
    hash: str = ""


AnyEntry = Entry[EntryData]


class MalformedEntry(ValueError):
    """An entry's data lacks a key that its type needs, or has a value of the wrong type."""

    def __init__(self, seq: int) -> None:
        super().__init__(f"step {seq} has missing or invalid fields")


def has_type(entry: AnyEntry, cls: type[Data_co]) -> TypeGuard[Entry[Data_co]]:
    """Return whether the entry's data is of this class. Unlike `isinstance`, this narrows the type of the entry."""
    return isinstance(entry.data, cls)


def decode_entry(seq: int, time: str, type: str, data: Json, fingerprint: str = "", hash: str = "") -> Entry[Any]:
    """Convert a parsed line to a typed entry, skipping unknown keys. Raises `MalformedEntry`."""
    try:
        return Entry(seq, time, type, msgspec.convert(data, ENTRY_TYPES.get(type, EntryData)), data, fingerprint, hash)
    except msgspec.ValidationError as error:
        raise MalformedEntry(seq) from error


def encode_data(data: EntryData) -> bytes:
    """Return the canonical JSON that is hashed and written."""
    value = msgspec.to_builtins(data)
    try:
        return canonical(value)
    except TypeError:  # Some text is not UTF-8. That is rare, and the conversion is too slow for every entry.
        return canonical(to_journal_value(value))


def dump(record: object) -> Any:
    """Convert a record, or a list of them, to JSON values."""
    return msgspec.to_builtins(record)


def load(value: object, cls: type[T]) -> T:
    """Convert JSON values to a record, skipping unknown keys. Raises ValueError if they do not fit."""
    return msgspec.convert(value, cls)


def masked(record: T, mask: Callable[[Any], Any]) -> T:
    """Return a copy of a record with its secrets masked. `mask` is given the record as JSON values."""
    return load(mask(dump(record)), type(record))


def unset_if_none(value: T | None) -> T | UnsetType:
    """Return the value for a field that is left out, and not written as null, when there is nothing to say."""
    return UNSET if value is None else value


def command_step(data: EntryData) -> int | None:
    """Return the step of the command that an entry is attributed to, if there is one."""
    if isinstance(data, CommandExit | FileChange | FileRead | GuardDenied | NetworkRequest | ModelExchange):
        return data.command
    return None
