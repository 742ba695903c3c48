"""Declares every key of a policy. The default lists are in policies/default.toml.

To add a key, add a field to its table. Two markers in its `Annotated` type say where else it can be set:

    idle: Annotated[TimeLimit | None, RepoMaySet(at_most()), Flag("idle", "DURATION", "End an idle agent.")] = None

`Flag` gives it a flag and a keyword of `supervisor.run()`. Without `RepoMaySet`, supervisor.toml cannot set it.
With it, a rule from tightening.py says which values tighten the user's own policy.
"""

import math
import os
import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple, get_args, get_origin
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, create_model, model_validator
from pydantic.fields import FieldInfo

from ..limits import GIB, MIB
from . import tightening
from .errors import InvalidValue
from .hosts import parse_address_rule, parse_rule
from .metric_flag import parse_metric_flag
from .tightening import allowance, always, at_least, at_most, no_exclusions, ranked, unless
from .types import (
    Attempts,
    CostLimit,
    Count,
    Dollars,
    DottedName,
    Duration,
    EnvEntry,
    Flag,
    GpuCount,
    GpuIds,
    GpuMemory,
    Label,
    Many,
    Memory,
    NotifyUrl,
    PathText,
    Pattern,
    PolicyTable,
    RecordedPattern,
    Regex,
    RepoMaySet,
    Size,
    T,
    Text,
    Texts,
    TimeLimit,
    VariableName,
    normalize_word,
    parse_pattern,
    parse_sbatch_options,
    validate_notify_command,
)


def _parse_workspace_path(value: str) -> str:
    """Normalise a path, and refuse one that is outside the workspace or in .git."""
    path = posixpath.normpath(value)
    if path.startswith(("/", "~/")) or {".", "..", ".git"} & set(path.split("/")):
        raise InvalidValue(f'"{value}" is not a path within the workspace', hint="Write it relative to the workspace")
    return path


def _parse_output_pattern(value: str) -> str:
    """Check the pattern of an artifact or a metrics file, which may lead out of the workspace to a granted folder."""
    outside = match[0] if (match := re.match(r"~/|(?:\.\./)+", value)) else ""
    if ".." in value.removeprefix(outside).split("/"):
        raise InvalidValue(f'"{value}" has .. in the middle', hint="Write the path without it")
    if ".git" in value.split("/"):
        raise InvalidValue(f'"{value}" is in .git, where files are not recorded', hint="Choose another path")
    return outside + parse_pattern(value.removeprefix(outside) or "*")


def _parse_metric_file(value: str) -> str:
    path = posixpath.normpath(value)
    if posixpath.basename(path) in ("", ".", "..", "~"):
        raise InvalidValue(f'"{value}" is a folder', hint="Name the file, such as out/metrics.json")
    _parse_output_pattern(path if path.startswith(("/", "~/", "../")) else f"/{path}")
    return path


def _parse_test_patterns(value: Any) -> Any:
    """Read `true` as a pattern for every test, `false` as none, and a string as a list of one."""
    return (["*"] if value else []) if isinstance(value, bool) else [value] if isinstance(value, str) else value


def _parse_bound(value: Any) -> float:
    try:
        if not isinstance(value, bool) and math.isfinite(number := float(value)):
            return number
    except (TypeError, ValueError, OverflowError):
        pass
    raise InvalidValue(f'"{value}" is not a number', hint="Write it like 0.9 or 1e-3")


def _parse_test_count(value: Any) -> int:
    if not (str(value).isdecimal() and 0 < int(value) < 2**53):
        raise InvalidValue(f'"{value}" is not a number of tests', hint="Write a whole number, 1 or more")
    return int(value)


def _parse_severity(value: Any) -> Any:
    return "med" if normalize_word(value) == "medium" else normalize_word(value)


def _anchor_in_workspace(pattern: str, workspace: Path) -> str:
    """Turn an absolute path in the workspace, as a shell completes it, into a pattern anchored at its root."""
    return pattern.removeprefix(str(workspace)) if pattern.startswith(f"{workspace}/") else pattern


def _relative_to_workspace(pattern: str, workspace: Path) -> str:
    """Remove the workspace's path and leave no leading slash, which in an artifact would mean an absolute path."""
    return pattern.removeprefix(f"{workspace}/")


WorkspacePath = Annotated[Text, AfterValidator(_parse_workspace_path)]
TestPatterns = Annotated[tuple[Text, ...], BeforeValidator(_parse_test_patterns)]
Bound = Annotated[float, BeforeValidator(_parse_bound)]
Baseline = Annotated[Literal["collect", "run", "none"], BeforeValidator(normalize_word)]
TestCount = Annotated[int, BeforeValidator(_parse_test_count)]
Severity = Annotated[Literal["low", "med", "high"], BeforeValidator(_parse_severity)]


class _HoldoutFields(PolicyTable):
    """Held-out tests: files that the agent cannot see, copied `from` a path `to` the workspace for a check."""

    to: WorkspacePath

    @property
    def source(self) -> str:
        return str(getattr(self, "from"))


if TYPE_CHECKING:
    HoldoutSpec = _HoldoutFields
else:
    # `from` is a keyword, so no class statement can have it as a field.
    HoldoutSpec = create_model("HoldoutSpec", __base__=_HoldoutFields, **{"from": (Text, ...)})


Role = Annotated[
    Literal["system", "developer", "user", "assistant", "tool", "tools", "other"], BeforeValidator(normalize_word)
]


def parse_model_url(value: str) -> str:
    """Validate the base URL of a model API, and return it in normal form."""
    try:
        parts = urlsplit(value.strip())
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable or re.search(r"[^!-~]|[\"\\]", value.strip()):
        raise InvalidValue("it is not a web address", hint="Write it like https://api.example.com/v1")
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise InvalidValue(
            "the address cannot include a password or query",
            hint='Put the API key in a variable, and name it, as in key = "OPENAI_API_KEY"',
        )
    return f"{parts.scheme}://{parts.netloc.lower()}{parts.path.rstrip('/')}"


def _validate_key_variable(value: object) -> object:
    # The usual error message repeats the value, which here may be the secret key itself.
    if isinstance(value, str) and not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", value):
        raise InvalidValue(
            "it is not a variable's name",
            hint='Write the name of the variable that has the API key, as in key = "OPENAI_API_KEY"',
        )
    return value


def _parse_network_mode(value: object) -> object:
    return re.sub(r"^allow[ _]?list$", "allow-list", normalize_word(value)) if isinstance(value, str) else value


Outcome = Annotated[
    Literal["passed", "review", "failed", "void", "unchecked", "interrupted", "not-started"],
    BeforeValidator(normalize_word),
]

# What `require` and `waive` can name: first the guards, then the properties that a run may report as `unguarded`.
GuardOrProperty = Annotated[
    Literal[
        "landlock",
        "seccomp",
        "namespaces",
        "container",
        "sockets",
        "cloud",
        "signals",
        "truncate",
        "metadata",
        "protect",
        "hide",
        "network",
        "devices",
        "writes",
        "code",
    ],
    BeforeValidator(normalize_word),
]

_RESULTS = ("contract.check", "contract.artifacts", "contract.metric")
# The agent goes on for the grace period after it has reached one of these.
_ENDING_LIMITS = ("limits.timeout", "limits.idle", "limits.memory", "limits.disk_free", "limits.processes")
_PROTECTED = RepoMaySet(tightening.protection, "the patterns that start with ! in {}")
_SHARED = RepoMaySet(allowance, "{} for your checks")
_TRACED = RepoMaySet(ranked("trace", "sample", bounded_by=("contract.check", "contract.fail_on")))
_EXCUSES_CALLS = RepoMaySet(lambda value, user: None if user.declares("callsites.calls") else value)


def _empty_table() -> Any:
    """Declare a table's default. Calling its class would make pydantic build that table's validator a second time."""
    return Field(default_factory=dict, validate_default=True)


# The tables. They are laid out by hand, because the formatter would give each argument of a Flag its own line.
# fmt: off
class CheckSpec(PolicyTable):
    name: Annotated[Label | None, RepoMaySet(always)] = None
    run: Annotated[Text, RepoMaySet(always)]
    timeout: Annotated[TimeLimit, RepoMaySet(tightening.check_timeout)] = 3600
    env: Many[EnvEntry] = ()
    junit: Annotated[Pattern | None, RepoMaySet(tightening.own_check)] = None
    baseline: Annotated[Baseline | None, RepoMaySet(tightening.baseline)] = None
    allow_edited: Annotated[TestPatterns, RepoMaySet(allowance)] = ()
    allow_removed: Annotated[TestPatterns, RepoMaySet(allowance)] = ()
    allow_already_failing: Annotated[bool, RepoMaySet(allowance)] = False
    min_tests: Annotated[TestCount | None, RepoMaySet(always)] = None
    must_fail_before: Annotated[bool, RepoMaySet(always)] = False
    holdout: HoldoutSpec | None = None
    rulings: Annotated[WorkspacePath | None, RepoMaySet(always)] = None

    @model_validator(mode="after")
    def _check_baseline(self) -> "CheckSpec":
        if self.must_fail_before and self.baseline not in (None, "run"):
            raise InvalidValue(
                "must_fail_before needs to run the check before the agent, but baseline turns that off",
                hint="Remove the baseline line",
            )
        return self


class MetricSpec(PolicyTable):
    file: Annotated[Text, AfterValidator(_parse_metric_file), RepoMaySet(always)]
    key: Annotated[Label, RepoMaySet(always)]
    min: Annotated[Bound | None, RepoMaySet(always)] = None
    max: Annotated[Bound | None, RepoMaySet(always)] = None

    @model_validator(mode="after")
    def _check_bounds(self) -> "MetricSpec":
        if self.min is not None and self.max is not None and self.min > self.max:
            raise InvalidValue(f'"{self.key}" has a min above its max, so no value can pass', hint="Swap min and max")
        return self


class ContractPolicy(PolicyTable):
    protect: Annotated[Many[RecordedPattern], _PROTECTED, Flag(
        "protect", "PATTERN", "Paths that may not be created, changed or removed.", order=20,
        check="Paths that must be the same as in the --base commit.", convert_item=_anchor_in_workspace,
    )] = ()
    scope: Annotated[Many[Pattern], RepoMaySet(always), Flag(
        "scope", "PATTERN", "The only paths that may change.", order=30,
        check="The only paths that may differ from the --base commit.", convert_item=_anchor_in_workspace,
    )] = ()
    second_scope: Many[Pattern] = ()  # A change must match both. The repository's scope goes here if the user has one.
    artifacts: Annotated[Many[Annotated[Text, AfterValidator(_parse_output_pattern)]], RepoMaySet(always), Flag(
        "artifact", "PATTERN", "A file that the agent must write.", order=40, convert_item=_relative_to_workspace,
    )] = ()
    check: Annotated[Many[CheckSpec], RepoMaySet(always), Flag(
        "contract", "CMD", "A command that must exit 0 after the agent ends, such as 'pytest -q'.", order=10,
        check="A command that must exit 0, such as 'pytest -q'.", convert_item=lambda command, _: {"run": command},
    )] = ()
    metric: Annotated[Many[MetricSpec], RepoMaySet(always), Flag(
        "metric", "FILE:KEY", "A number that the job must write, with an optional bound: 'm.json:loss<=0.5'.", order=45,
        convert_item=parse_metric_flag,
    )] = ()
    improve: Annotated[Label | None, Flag(
        "improve", "KEY[:min|:max]", "Keep an attempt only if it improves this number, which a check prints.",
        order=205,
    )] = None
    # These three apply to every check.
    allow_edited: Annotated[TestPatterns, _SHARED, Flag(
        "allow_edited", "PATTERN", "Tests, test data or check scripts that may be changed.", order=50, check=True,
    )] = ()
    allow_removed: Annotated[TestPatterns, _SHARED, Flag(
        "allow_removed", "PATTERN", "Tests that may be removed or skipped.", order=60, check=True,
    )] = ()
    allow_already_failing: Annotated[bool, _SHARED, Flag(
        "allow_already_failing", None, "Let tests fail if they already failed before the run.", order=70, check=True,
    )] = False
    ignore_exit: Annotated[bool, RepoMaySet(ranked(False, True, bounded_by=_RESULTS)), Flag(
        "ignore_exit", None, "Judge the result even if the agent fails or runs out of time.", order=80,
    )] = False
    fail_on: Annotated[Severity | None, RepoMaySet(ranked("low", "med", "high"))] = None

    def with_shared_keys(self, check: CheckSpec) -> CheckSpec:
        """Return the check with the contract's `allow_*` keys added to its own."""
        update = {
            "allow_edited": (*check.allow_edited, *self.allow_edited),
            "allow_removed": (*check.allow_removed, *self.allow_removed),
            "allow_already_failing": check.allow_already_failing or self.allow_already_failing,
        }
        return check.model_copy(update=update)


class LaneSpec(PolicyTable):
    """A `[[lane]]`: a declared source of the text in a model's context."""
    name: Annotated[Label, RepoMaySet(always)]
    budget: Annotated[Size | None, RepoMaySet(always)] = None
    trust: Annotated[Label | None, RepoMaySet(always)] = None
    emits: Annotated[Literal["log", "receipt", "none"], BeforeValidator(normalize_word), RepoMaySet(always)] = "log"
    role: Annotated[Many[Role], RepoMaySet(always)] = ()
    tool: Annotated[Many[Label], RepoMaySet(always)] = ()
    pattern: Annotated[Regex | None, RepoMaySet(always)] = None


def _validate_lanes(lanes: tuple[LaneSpec, ...]) -> tuple[LaneSpec, ...]:
    names = set()
    for lane in lanes:
        if not (lane.role or lane.tool or lane.pattern):
            raise InvalidValue(f'the lane "{lane.name}" matches nothing', hint="Give it a role, a tool or a pattern")
        if lane.name in names:
            raise InvalidValue(f'two lanes are named "{lane.name}"', hint="Give each a different name")
        names.add(lane.name)
    return lanes


Lanes = Annotated[Many[LaneSpec], AfterValidator(_validate_lanes)]


class NetworkPolicy(PolicyTable):
    mode: Annotated[
        Literal["open", "allow-list", "none"],
        BeforeValidator(_parse_network_mode),
        RepoMaySet(ranked("none", "allow-list", "open")),
    ] = "open"
    allow: Annotated[Many[Annotated[Text, AfterValidator(lambda value: str(parse_rule(value)))]], Flag(
        "allow_host", "HOST[:PORT]", "Let the agent reach this host. Hosts not listed are blocked.", order=100,
        check="Let the checks reach this host. Hosts not listed are blocked.",
    )] = ()
    allow_addresses: Annotated[Many[Annotated[Text, AfterValidator(lambda text: str(parse_address_rule(text)))]], Flag(
        "allow_address", "IP[:PORT]", "Unblock a link-local or cloud metadata address.", order=105, check=True,
    )] = ()


class ModelSpec(PolicyTable):
    api: Annotated[Literal["anthropic", "openai", "gemini"], BeforeValidator(normalize_word)]
    url: Annotated[Text, AfterValidator(parse_model_url)] | None = None
    key: Annotated[VariableName, BeforeValidator(_validate_key_variable)] | None = None
    variable: VariableName | None = None


class PriceSpec(PolicyTable):
    """A `[[price]]`: US dollars for a million tokens, or for a thousand searches."""
    model: Label
    input: Dollars
    output: Dollars
    cache_read: Dollars | None = None
    cache_write: Dollars | None = None
    cache_write_1h: Dollars | None = None
    web_search: Dollars | None = None
    above: Count | None = None  # It applies only to prompts of more tokens than this.


class NotifyPolicy(PolicyTable):
    urls: Many[NotifyUrl] = ()
    command: Annotated[Text, BeforeValidator(validate_notify_command)] | None = None
    on: Many[Outcome] = ()
    timeout: TimeLimit = 30


class SlurmPolicy(PolicyTable):
    options: Annotated[Many[Text], BeforeValidator(parse_sbatch_options)] = ()


class PrivateFolderSpec(PolicyTable):
    """A tool's settings folder, of which the sandbox gets a private copy."""
    variable: VariableName | None = None
    home_variable: VariableName | None = None
    source: Text
    files: Many[Text] = ()
    links: Many[Text] = ()
    login: Many[Text] = ()
    transcripts: Many[Text] = ()
    variables: Many[Text] = ()
    overrides: Many[Text] = ()
    dotenv: Many[Text] = ()
    gateway_defaults: Many[Text] = ()
    checks: bool = False


class SandboxPolicy(PolicyTable):
    backend: Annotated[Literal["workspace", "docker"], BeforeValidator(normalize_word)] = "workspace"
    image: Annotated[Label | None, Flag(
        "image", "IMAGE", "Run in a Docker container from this image.", order=120,
        check="Run the checks in a Docker container from this image.",
    )] = None
    namespaces: Annotated[bool, RepoMaySet(tightening.only_on)] = True
    read: Annotated[Many[Text], Flag(
        "allow_read", "PATH", "Let the agent read this path. Home folders are hidden by default.", order=85,
        check="Let the checks read this path. Home folders are hidden by default.",
        convert_item=lambda path, _: path and os.path.abspath(os.path.expanduser(path)),
    )] = ()
    hooks: Annotated[Many[Text], RepoMaySet(always)] = ()
    caches: Many[VariableName] = ()
    private: Many[PrivateFolderSpec] = ()
    write: Annotated[Many[Text], Flag(
        "allow_write", "PATH", "Let the agent write to this path outside the workspace.", order=90,
        check="Let the checks write to this path outside the workspace.",
        convert_item=lambda path, _: path and os.path.abspath(os.path.expanduser(path)),
    )] = ()
    hide: Annotated[Many[Text], RepoMaySet(tightening.hidden_paths)] = ()
    env: Annotated[Many[EnvEntry], Flag(
        "env", "NAME[=VALUE]", "Pass an environment variable to the agent.", order=110,
        check="Pass an environment variable to the checks.",
        python_type=Texts | Mapping[str, str],
    )] = ()
    # The default preset sets "safe". The stored policy of a job that an earlier release queued lacks the key.
    pass_env: Annotated[Literal["safe", "listed"], BeforeValidator(normalize_word)] = "listed"
    require: Annotated[Many[GuardOrProperty], RepoMaySet(always)] = ()
    waive: Many[GuardOrProperty] = ()


class WarningSpec(PolicyTable):
    """A warning to print before the agent starts, if its arguments or a settings file match."""
    say: Text
    when: Many[Regex] = ()
    unless: Many[Regex] = ()
    file: Text | None = None


class AgentPolicy(PolicyTable):
    arguments: Many[Text] = ()
    instruct: bool | None = None  # Unset means true.
    gateway: Many[Text] = ()
    gateway_program: Text | None = None
    gateway_env: Many[Text] = ()
    workspace_settings: Many[Text] = ()
    warn: Many[WarningSpec] = ()
    transcript: Annotated[Text | None, Flag(
        "transcript", "PATH", "Compare the claims in this agent log with what really happened.", order=220,
        python_type=PathText | None,
    )] = None


class HoldPolicy(PolicyTable):
    gpus: Annotated[GpuCount, Flag(
        "gpus", "N|all", "Wait for this many free GPUs, and reserve them.", order=130, hold=True,
        python_type=int | str | None,
    )] = 0
    gpu: Annotated[GpuIds, Flag(
        "gpu", "ID", "Reserve this GPU, by its index in nvidia-smi or its UUID.", order=140, hold=True,
        python_type=int | str | Sequence[int | str],
    )] = ()
    gpu_memory: Annotated[GpuMemory | None, Flag(
        "gpu_memory", "SIZE", "Reserve only this much memory on each GPU, such as 8GiB, and share the rest.", order=145,
        hold=True, python_type=int | str | None,
    )] = None
    resources: Annotated[Many[Label], RepoMaySet(tightening.no_devices, "the devices in {}"), Flag(
        "hold", "RESOURCE", "Lock a shared resource: any name, or a device such as /dev/ttyUSB0.", order=150, hold=True,
    )] = ()
    holder: Annotated[Label | None, RepoMaySet(unless()), Flag(
        "holder", "NAME", "The name that other users see on your GPUs and locks.", order=160, hold=True,
    )] = None
    purpose: Annotated[Label | None, RepoMaySet(unless()), Flag(
        "purpose", "TEXT", "What you need them for. Other users see this.", order=170, hold=True,
    )] = None
    timeout: Annotated[Duration | None, RepoMaySet(at_most()), Flag(
        "hold_timeout", "DURATION", "How long to wait for GPUs and locks. Default: no limit.", order=180, hold=True,
        python_type=str | float | None,
    )] = None


class LimitsPolicy(PolicyTable):
    timeout: Annotated[TimeLimit | None, RepoMaySet(at_most()), Flag(
        "timeout", "DURATION", "Stop the agent after this long, such as 8h.", order=190, python_type=str | float | None,
        hold="Stop the command and release the hold after this long, such as 2h.",
    )] = None
    idle: Annotated[TimeLimit | None, RepoMaySet(at_most())] = None
    memory: Annotated[Memory | None, RepoMaySet(at_most(measure=tightening.memory_bytes))] = None
    disk_free: Annotated[Size | None, RepoMaySet(at_least())] = None
    processes: Annotated[Count | None, RepoMaySet(at_most())] = None
    attempts: Annotated[Attempts, RepoMaySet(at_most("limits.timeout")), Flag(
        "attempts", "N", "Start the agent up to N times, until the checks pass.", order=200, python_type=int | None,
    )] = 1
    cost: Annotated[CostLimit | None, RepoMaySet(at_most()), Flag(
        "max_cost", "DOLLARS", "Stop the agent when its model calls have cost this many US dollars.", order=195,
        python_type=str | float | None,
    )] = None
    tokens: Annotated[Count | None, RepoMaySet(at_most())] = None
    model_calls: Annotated[Count | None, RepoMaySet(at_most())] = None
    grace: Annotated[Duration, RepoMaySet(at_most(*_ENDING_LIMITS))] = 10


class RecordPolicy(PolicyTable):
    ignore: Annotated[Many[Pattern], RepoMaySet(tightening.ignored_paths)] = ()
    inputs: Annotated[Many[RecordedPattern], _PROTECTED] = ()
    keep: Annotated[Size, RepoMaySet(tightening.storage)] = 64 * MIB
    budget: Annotated[Size, RepoMaySet(tightening.storage)] = 4 * GIB
    reads: Annotated[bool, RepoMaySet(at_least())] = False
    models: Annotated[bool, RepoMaySet(tightening.gateway)] = False
    recorder: Annotated[Literal["trace", "sample"], BeforeValidator(normalize_word), _TRACED, Flag(
        "recorder", "trace|sample", "How commands are recorded. Use sample if the agent needs a debugger or strace.",
        order=210,
    )] = "trace"


class AnchorPolicy(PolicyTable):
    url: Text | None = None


class CallsitesPolicy(PolicyTable):
    calls: Annotated[Many[DottedName], RepoMaySet(no_exclusions)] = ()
    transparent: Annotated[Many[DottedName], _EXCUSES_CALLS] = ()
    wrappers: Annotated[Many[DottedName], _EXCUSES_CALLS] = ()
    senders: Annotated[Many[DottedName], RepoMaySet(no_exclusions)] = ()
    routes: Annotated[Many[Label], RepoMaySet(always)] = ()
    ids: Annotated[Many[DottedName], _EXCUSES_CALLS] = ()
    prompts: Annotated[Many[DottedName], _EXCUSES_CALLS] = ()
    ignore: Annotated[Many[Pattern], _EXCUSES_CALLS] = ()


class Policy(PolicyTable):
    world: Annotated[Label | None, RepoMaySet(unless()), Flag(
        "world", "NAME", "A label for the environment, such as staging. It is saved in the verdict.", order=230,
    )] = None
    sandbox: Annotated[SandboxPolicy, RepoMaySet(always)] = _empty_table()
    network: Annotated[NetworkPolicy, RepoMaySet(always)] = _empty_table()
    model: Many[ModelSpec] = ()
    price: Many[PriceSpec] = ()
    agent: AgentPolicy = _empty_table()
    hold: Annotated[HoldPolicy, RepoMaySet(always)] = _empty_table()
    limits: Annotated[LimitsPolicy, RepoMaySet(always)] = _empty_table()
    record: Annotated[RecordPolicy, RepoMaySet(always)] = _empty_table()
    contract: Annotated[ContractPolicy, RepoMaySet(always)] = _empty_table()
    notify: NotifyPolicy = _empty_table()
    slurm: SlurmPolicy = _empty_table()
    anchor: Annotated[AnchorPolicy, RepoMaySet(always)] = _empty_table()
    lane: Annotated[Lanes, RepoMaySet(unless())] = ()
    callsites: Annotated[CallsitesPolicy, RepoMaySet(always)] = _empty_table()
# fmt: on


def find_marker(field: FieldInfo, kind: type[T]) -> T | None:
    """Return a key's `Flag` or `RepoMaySet`, if it has one."""
    return next((marker for marker in field.metadata if isinstance(marker, kind)), None)


def nested_table(field: FieldInfo) -> type[PolicyTable] | None:
    """Return the class of the table, or of the array of tables, that a key holds. Return None for a plain value."""
    kinds = [kind for kind in (field.annotation, *get_args(field.annotation)) if get_origin(kind) is None]
    return next((kind for kind in kinds if isinstance(kind, type) and issubclass(kind, PolicyTable)), None)


def walk_keys(table: type[PolicyTable] = Policy, prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """Yield the dotted name and the declaration of every table and key."""
    for name, field in table.model_fields.items():
        yield prefix + name, field
        if nested := nested_table(field):
            yield from walk_keys(nested, f"{prefix}{name}.")


class FlaggedKey(NamedTuple):
    """A key's dotted name together with its flag."""

    key: str
    flag: Flag
    unset: tuple[()] | Literal[False] | None  # What "not given" is: () for a list, False for a switch, else None.


def flagged_keys() -> dict[str, FlaggedKey]:
    """Return the keys that have a flag, by their Python keyword and in the order of --help."""
    keys = []
    for key, field in walk_keys():
        if flag := find_marker(field, Flag):
            is_list = get_origin(field.annotation) is tuple
            keys.append(FlaggedKey(key, flag, () if is_list else False if field.annotation is bool else None))
    return {key.flag.name: key for key in sorted(keys, key=lambda key: key.flag.order)}
