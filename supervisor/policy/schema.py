"""Every key that a policy may have. Default lists are in policies/default.toml."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from .. import maxima
from .contract import Contract
from .lanes import Lanes
from .network import Model, Network
from .notify import Notify
from .slurm import Slurm
from .values import (
    Attempts,
    Count,
    DottedName,
    Duration,
    Expression,
    GpuCount,
    GpuIds,
    Label,
    Limit,
    Many,
    Memory,
    Pattern,
    RecordedPattern,
    Size,
    Table,
    Text,
    Variable,
    VariableName,
    folded,
)

# The guards, then the properties that `unguarded` can name.
Assurance = Annotated[
    Literal[
        "landlock",
        "seccomp",
        "namespaces",
        "container",
        "sockets",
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
    BeforeValidator(folded),
]


class Private(Table):
    variable: VariableName
    source: Text
    files: Many[Text] = ()
    links: Many[Text] = ()
    login: Many[Text] = ()
    transcripts: Many[Text] = ()
    checks: bool = False


class Sandbox(Table):
    backend: Annotated[Literal["workspace", "docker"], BeforeValidator(folded)] = "workspace"
    image: Label | None = None
    namespaces: bool = True
    read: Many[Text] = ()
    hooks: Many[Text] = ()
    caches: Many[VariableName] = ()
    private: Many[Private] = ()
    write: Many[Text] = ()
    hide: Many[Text] = ()
    env: Many[Variable] = ()
    require: Many[Assurance] = ()
    waive: Many[Assurance] = ()


class Warn(Table):
    say: Text
    when: Many[Expression] = ()
    unless: Many[Expression] = ()
    file: Text | None = None


class Agent(Table):
    arguments: Many[Text] = ()
    gateway: Many[Text] = ()
    warn: Many[Warn] = ()
    transcript: Text | None = None


class Hold(Table):
    gpus: GpuCount = 0
    gpu: GpuIds = ()
    resources: Many[Label] = ()
    holder: Label | None = None
    purpose: Label | None = None
    timeout: Duration | None = None


class Limits(Table):
    timeout: Limit | None = None
    idle: Limit | None = None
    memory: Memory | None = None
    disk_free: Size | None = None
    processes: Count | None = None
    attempts: Attempts = 1
    tokens: Count | None = None
    model_calls: Count | None = None
    grace: Duration = 10


class Record(Table):
    ignore: Many[Pattern] = ()
    inputs: Many[RecordedPattern] = ()
    keep: Size = 64 * maxima.MIB
    budget: Size = 4 * maxima.GIB
    reads: bool = False
    models: bool = False
    recorder: Annotated[Literal["trace", "sample"], BeforeValidator(folded)] = "trace"


class Anchor(Table):
    url: Text | None = None


class Callsites(Table):
    calls: Many[DottedName] = ()
    transparent: Many[DottedName] = ()
    wrappers: Many[DottedName] = ()
    senders: Many[DottedName] = ()
    routes: Many[Label] = ()
    ids: Many[DottedName] = ()
    prompts: Many[DottedName] = ()
    ignore: Many[Pattern] = ()


class Policy(Table):
    world: Label | None = None
    sandbox: Sandbox = Field(default_factory=Sandbox)
    network: Network = Field(default_factory=Network)
    model: Many[Model] = ()
    agent: Agent = Field(default_factory=Agent)
    hold: Hold = Field(default_factory=Hold)
    limits: Limits = Field(default_factory=Limits)
    record: Record = Field(default_factory=Record)
    contract: Contract = Field(default_factory=Contract)
    notify: Notify = Field(default_factory=Notify)
    slurm: Slurm = Field(default_factory=Slurm)
    anchor: Anchor = Field(default_factory=Anchor)
    lane: Lanes = ()
    callsites: Callsites = Field(default_factory=Callsites)
