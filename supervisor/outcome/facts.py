"""Summarises a journal in one pass. Memory grows with the number of changed paths, not with that of entries."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..cost.totals import RunCosts
from ..errors import Altered, CannotDecide
from ..journal import entries
from ..journal.entries import AnyEntry, ContractDeclare, Entry, FileChange, MalformedEntry, NetworkRequest
from ..journal.values import Json, from_name, name_text, parse_timestamp
from ..policy.hosts import join_host_port
from ..tree.tree import Version, same
from .improvement import Improvement
from .submitted import is_policy_file, with_job_copy


def request_destination(data: NetworkRequest) -> str:
    """Return a request's destination as HOST:PORT."""
    return join_host_port(name_text(data.host), data.port)


@dataclass
class TrafficTotals:
    """Counts of a run's network requests and model calls. No outcome depends on them."""

    reached: Counter[str] = field(default_factory=Counter)
    refused: Counter[str] = field(default_factory=Counter)
    refusals: dict[str, NetworkRequest] = field(default_factory=dict)  # The last for each destination, oldest first.
    unobserved: Counter[str] = field(default_factory=Counter)  # The agent's requests that bypassed the model gateway.
    models: Counter[str] = field(default_factory=Counter)
    endings: Counter[str] = field(default_factory=Counter)
    input_tokens: int = 0
    output_tokens: int = 0
    uncounted: int = 0  # Calls that did not fail, but reported no token counts.

    def add_request(self, data: NetworkRequest) -> None:
        """Count a network request by its destination: as reached or refused, and as unobserved if it was."""
        where = request_destination(data)
        (self.reached if data.allowed else self.refused)[where] += 1
        if not data.allowed:
            self.refusals.pop(where, None)
            self.refusals[where] = data
        elif data.via != "gateway" and not data.why and not data.by_check:
            self.unobserved[where] += 1

    def add_call(self, data: entries.ModelExchange) -> None:
        """Count a model call by its model and by how it ended, and add its tokens."""
        self.models[name_text(data.model or "unnamed")] += 1
        self.endings[data.ended] += 1
        if data.usage:
            self.input_tokens += data.usage.input_tokens
            self.output_tokens += data.usage.output_tokens
        elif data.ended != "failed":
            self.uncounted += 1

    def models_json(self, recorded: bool, sampled: bool) -> Json:
        """Return the `models` key of `show --json`. A count that was not measured is null, never 0."""
        counts = {
            "calls": self.models.total(),
            "failed": self.endings["failed"],
            "cut_off": self.endings["cut-off"],
            "input_tokens": self.input_tokens,
            "output_tokens": self.output_tokens,
            "uncounted": self.uncounted,
        }
        return {
            "recorded": recorded,
            **(counts if recorded else dict.fromkeys(counts)),
            "unobserved": self.unobserved.total() or (None if sampled else 0),
        }


# What reading a record may raise if its hash chain is intact, but supervisor did not write it.
MALFORMED = (KeyError, TypeError, ValueError, AttributeError, IndexError)


class NetChange(NamedTuple):
    """The combined effect of all changes to one path."""

    before: Version | None
    after: Version | None
    seq: int  # Of the last change.


Changes = dict[bytes, NetChange]


class EarlierAttempt(NamedTuple):
    agent: Entry[entries.AgentExit] | None
    checks: list[Entry[entries.CheckResult]]
    changes_by_check: dict[str, Changes]
    next: Entry[entries.AttemptStart]  # The `attempt.start` that followed it.


@dataclass
class Facts:
    """The summary of a journal. The agent, its tree and its checks are the last attempt's; `changes` spans all."""

    start: Entry[entries.RunStart]
    last: AnyEntry
    contract: Entry[ContractDeclare] | None = None
    holds: list[Entry[entries.HoldAcquire]] = field(default_factory=list)
    before: Entry[entries.TreeSnapshot] | None = None
    after: Entry[entries.TreeSnapshot] | None = None
    sandbox: Entry[entries.SandboxStart] | None = None
    agent: Entry[entries.AgentExit] | None = None
    checks: list[Entry[entries.CheckResult]] = field(default_factory=list)
    baselines: list[Entry[entries.CheckResult]] = field(default_factory=list)
    metrics: list[Entry[entries.MetricResult]] = field(default_factory=list)
    metric_samples: dict[int, entries.MetricSample] = field(default_factory=dict)  # The latest of each metric.
    artifact_changes: list[Entry[entries.ArtifactChange]] = field(default_factory=list)
    findings: list[Entry[entries.AuditFinding]] = field(default_factory=list)
    transcripts: list[Entry[entries.StoredTranscript]] = field(default_factory=list)
    claims: list[Entry[entries.AuditedClaim]] = field(default_factory=list)
    gaps: list[Entry[entries.RecordGap]] = field(default_factory=list)
    releases: list[entries.HoldRelease] = field(default_factory=list)  # No outcome depends on this or the next two.
    neighbours: list[entries.RunNeighbours] = field(default_factory=list)
    denials: list[entries.GuardDenied] = field(default_factory=list)
    git: list[entries.GitChange] = field(default_factory=list)
    git_history: dict[tuple[bytes, bytes], entries.GitHistory] = field(default_factory=dict)
    ignored: list[entries.ChangeCounts] = field(default_factory=list)
    temp: entries.TempKept | None = None
    submitted: entries.SubmittedFiles | None = None
    job_apply: entries.JobApply | None = None
    stop: Entry[entries.RunStop] | None = None
    end: Entry[entries.RunEnd] | None = None
    commands: int = 0
    totals: TrafficTotals = field(default_factory=TrafficTotals)
    costs: RunCosts = field(default_factory=RunCosts)
    changes: Changes = field(default_factory=dict)
    touched_by_agent: set[bytes] = field(default_factory=set)  # As opposed to a neighbour, a check or the user.
    outside_changes: Changes = field(default_factory=dict)  # By the user or a neighbour. They are not in `changes`.
    changes_by_baseline: Changes = field(default_factory=dict)
    changes_by_check: dict[str, Changes] = field(default_factory=dict)
    earlier: list[EarlierAttempt] = field(default_factory=list)
    improvement: Improvement | None = None  # It saves and restores the fields that describe an attempt's work.
    _by_checks: list[Entry[FileChange]] = field(default_factory=list)  # In this attempt.
    _left_by_checks: Changes = field(default_factory=dict)  # In earlier ones, on paths that are not in `changes`.

    @property
    def attempt(self) -> int:
        """The number of the attempt that is judged, from 1: the latest, or at the end of `--improve` the best."""
        best = self.improvement.best if self.improvement and self.improvement.end else None
        return best.data.attempt if best else self.attempts_made

    @property
    def attempts_made(self) -> int:
        return len(self.earlier) + 1

    @property
    def run(self) -> str:
        return self.start.data.run

    @property
    def format(self) -> int:
        return self.start.data.format

    @property
    def base(self) -> str | None:
        """The commit that the working tree was judged against, in a run with no agent."""
        return self.start.data.base or None

    @property
    def changes_by_agent(self) -> Changes:
        """The changes, without those that came from outside the sandbox, such as supervisor's own output."""
        by_agent = self.touched_by_agent - self.own_output
        return {path: change for path, change in self.changes.items() if path in by_agent}

    @property
    def own_output(self) -> set[bytes]:
        """The workspace files to which supervisor's own output goes."""
        return set(map(from_name, self.start.data.own_output or ()))

    @property
    def artifacts(self) -> list[entries.ArtifactFile]:
        """The files that matched an artifact pattern when the agent had ended."""
        return (self.after.data.artifacts or []) if self.after else []

    @property
    def declared(self) -> ContractDeclare:
        """The run's contract, or an empty one if the journal has none."""
        if self.contract:
            return self.contract.data
        return ContractDeclare(checks=[], metrics=[], protect=[], scope=[], artifacts=[], inputs=[])

    @property
    def began(self) -> str | None:
        """When the run stopped waiting for its holds and for other runs, or None if it has not."""
        if self.holds:
            return self.holds[0].time
        hold = self.start.data.policy.get("hold", {})
        if self.start.data.after or any(hold.get(key) for key in ("gpus", "gpu", "gpu_memory", "resources")):
            return self.before.time if self.before else None
        return self.start.time

    @property
    def ran_until(self) -> str:
        """The time of the journal's last entry or, if the run died, of that. It may have been sealed hours later."""
        return self.stop.time if self.stop and self.stop.data.why == "died" else self.last.time

    @property
    def seconds(self) -> float:
        """The time for which the run has run. Waiting does not count."""
        return max(0.0, parse_timestamp(self.ran_until) - parse_timestamp(self.began or self.ran_until))

    @property
    def cut_short(self) -> bool:
        """Whether recording stopped while the agent was still running."""
        return bool(self.sandbox and self.stop and self.stop.data.why in ("died", "failure") and not self.agent)

    @property
    def connections_unknown(self) -> bool:
        """Whether the agent may have made connections that are not in the journal."""
        if self.sandbox is None or self.sandbox.data.network is None or self.cut_short:
            return True
        return self.sandbox.data.recorder != "trace" and self.sandbox.data.network == "open"

    def add(self, entry: Entry[Any]) -> None:
        """Update the summary with the journal's next entry."""
        self.last = entry
        if isinstance(entry.data, RunCosts.FOLLOWS):
            self.costs.add(entry.data)
        match data := entry.data:
            case FileChange():
                self._add_change(entry)
            case entries.CommandStart():
                self.commands += 1
            case entries.CommandExit() | entries.FileRead():
                pass  # These are frequent, so they skip the cases below.
            case entries.FileBase():
                self._rebase(data)
            case entries.AttemptStart():
                self._start_attempt(entry)
            case entries.ImproveStart():
                self.improvement = Improvement.begin(entry, self)
            case entries.AttemptResult() | entries.AttemptRollback() | entries.ImproveEnd() if self.improvement:
                self.improvement.add(entry, self)
            case NetworkRequest():
                self.totals.add_request(data)
            case entries.ModelExchange():
                self.totals.add_call(data)
            case ContractDeclare():
                self.contract = entry
            case entries.HoldAcquire():
                self.holds.append(entry)
            case entries.TreeSnapshot() if data.phase == "before":
                self.before = entry
            case entries.TreeSnapshot() if data.phase == "after":
                self.after = entry
            case entries.SandboxStart():
                self.sandbox = entry
            case entries.AgentExit():
                self.agent = entry
            case entries.CheckResult() if data.phase == "final":
                self.checks.append(entry)
            case entries.CheckResult() if data.phase == "baseline":
                self.baselines.append(entry)
            case entries.MetricResult():
                self.metrics.append(entry)
            case entries.MetricSample():
                self.metric_samples[data.metric] = data
            case entries.ArtifactChange():
                self.artifact_changes.append(entry)
            case entries.AuditFinding():
                self.findings.append(entry)
            case entries.StoredTranscript():
                self.transcripts.append(entry)
            case entries.AuditedClaim():
                self.claims.append(entry)
            case entries.RecordGap():
                self.gaps.append(entry)
            case entries.HoldRelease():
                self.releases.append(data)
            case entries.TempKept():
                self.temp = data
            case entries.RunNeighbours():
                self.neighbours.append(data)
            case entries.GuardDenied():
                self.denials.append(data)
            case entries.GitChange():
                self.git.append(data)
            case entries.GitHistory():
                self.git_history[from_name(data.repository), from_name(data.name)] = data
            case entries.IgnoredChanges():
                self.ignored = data.counts
            case entries.SubmittedFiles():
                self.submitted, self.start = data, with_job_copy(self.start, data)
            case entries.JobApply():
                self.job_apply, self.start = data, with_job_copy(self.start, data)
            case entries.RunStop():
                self.stop = entry
            case entries.RunEnd():
                self.end = entry

    def _add_change(self, entry: Entry[FileChange]) -> None:
        data = entry.data
        if data.outside and is_policy_file(self.start.data, data.path):
            return  # The run has its policy already, so the user may edit it for the next.
        if data.outside or data.mixed:
            merge_change(self.outside_changes, entry)
        if data.outside:
            return
        if data.phase == "baseline":
            merge_change(self.changes_by_baseline, entry)
        elif data.check:
            merge_change(self.changes_by_check.setdefault(name_text(data.check), {}), entry)
            self._by_checks.append(entry)
        else:
            if (path := from_name(data.path)) in self._left_by_checks:
                self.changes[path] = self._left_by_checks.pop(path)
            # Sampling cannot tell who made a change.
            if data.command is not None or (self.sandbox and self.sandbox.data.recorder != "trace"):
                self.touched_by_agent.add(path)
            merge_change(self.changes, entry)

    def _rebase(self, data: entries.FileBase) -> None:
        path, base = from_name(data.path), Version.from_state(data.state)
        if (change := self.changes.pop(path, None)) and not same(base, change.after):
            self.changes[path] = change._replace(before=base)

    def _start_attempt(self, entry: Entry[entries.AttemptStart]) -> None:
        """Move the finished attempt to `earlier`.

        The next attempt starts with what the checks wrote, and `changes` must still lead from the start to its tree.
        """
        for change in self._by_checks:
            merge_change(self.changes if from_name(change.data.path) in self.changes else self._left_by_checks, change)
        self.earlier.append(EarlierAttempt(self.agent, self.checks, self.changes_by_check, entry))
        self.agent = self.after = None
        self.artifact_changes, self.metric_samples = [], {}
        self.checks, self.metrics, self.changes_by_check, self._by_checks = [], [], {}, []


def merge_change(changes: Changes, entry: Entry[FileChange]) -> None:
    """Merge one change into the net changes. A path that is back in its first state is dropped."""
    path, after = from_name(entry.data.path), Version.from_state(entry.data.after)
    earlier = changes.pop(path, None)
    before = earlier.before if earlier else Version.from_state(entry.data.before)
    if not same(before, after):
        changes[path] = NetChange(before, after, entry.seq)


def group_changes_by_kind(changes: Changes) -> dict[str, list[bytes]]:
    """Group the changed paths into added, changed and removed, each sorted."""
    kinds: dict[str, list[bytes]] = {"added": [], "changed": [], "removed": []}
    for path, (before, after, _) in sorted(changes.items(), key=lambda item: item[0]):
        kinds["added" if before is None else "removed" if after is None else "changed"].append(path)
    return kinds


def gather_facts(journal: Iterable[Entry[Any]]) -> Facts:
    """Summarise a journal. Raises `Altered` for a malformed entry, and `CannotDecide` if there is no entry."""
    facts = None
    try:
        for entry in journal:
            facts = facts or Facts(start=entry, last=entry)
            try:
                facts.add(entry)
            except MALFORMED:  # Such as a name that is not valid base64.
                raise MalformedEntry(entry.seq) from None
    except MalformedEntry as error:
        raise Altered(f"the journal was altered: {error}") from None
    if facts is None:
        raise CannotDecide("the journal is empty: the run was killed before it recorded anything")
    return facts
