"""Derives a run's outcome. The outcome is the first of these that has a reason:

    not-started   the agent never ran
    interrupted   the run did not reach its end
    void          the result cannot be believed
    failed        something declared did not hold
    review        only a person can say whether the result is right
    passed        a check, an artifact or a metric was declared
    unchecked     none was

With several attempts, the last is judged, on all that has changed since the start.

Old verdicts are derived again whenever they are verified, so a journal must always give the same reasons.
Its format selects the rules. Format 1 has no review, and looks at the agent's exit only where there is no check.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from ..gitignore import Patterns, rooted_pattern
from ..journal.entries import AgentExit, ArtifactFile, ContractDeclare, TreeSnapshot
from ..journal.values import Name, from_name, name_text
from .facts import Facts, NetChange

OUTCOMES = ("passed", "review", "failed", "void", "unchecked", "interrupted", "not-started")
AGENT_REASONS = {
    "agent-failed": "failed",
    "agent-failed-no-changes": "failed",
    "agent-unfinished": "review",
    "agent-no-changes": "review",
}


class Reason(NamedTuple):
    code: str
    seq: int
    about: bytes = b""  # A path or a pattern, for people. It stays out of the verdict.


@dataclass(frozen=True)
class Judgement:
    outcome: str
    reasons: list[Reason]
    exit_code: int


def judge(facts: Facts) -> Judgement:
    """Derive the outcome, its reasons and the exit code. Raises ValueError if a started run has no contract."""
    why = facts.stop.data.why if facts.stop else "died"
    cut_short = [Reason(why, (facts.stop or facts.last).seq)]
    if facts.sandbox is None or why == "cannot-start":
        return Judgement("not-started", cut_short, 75 if why == "hold-busy" else 125)

    if facts.contract is None:
        raise ValueError("the journal has no contract.declare")
    checks, artifacts, metrics = facts.declared.checks, facts.declared.artifacts, facts.declared.metrics
    if (improvement := facts.improvement) and improvement.end and improvement.found_nothing and not facts.stop:
        return Judgement("failed", [Reason("not-improved", improvement.end.seq), *_attempt_reasons(facts)], 1)
    unfinished = len(facts.checks) < len(checks) or len(facts.metrics) < len(metrics)
    if facts.stop or not (facts.agent or facts.base) or not facts.before or not facts.after or unfinished:
        return Judgement("interrupted", cut_short, 130 if why == "stopped" else 70)

    start, end, agent = facts.before.data, facts.after, facts.agent
    unreadable = _unreadable_paths(start, end.data)
    review = _result_reasons(facts, "review")
    failed = [
        *_result_reasons(facts, "failed"),
        *_artifact_reasons(artifacts, facts.artifacts, end.seq),
        *_scope_reasons(facts, unreadable, end.seq),
        *_finding_reasons(facts),
    ]
    for reason in _attempt_reasons(facts):
        (failed if reason.code == "gave-up" else review).append(reason)
    if agent and facts.format == 1:
        if (artifacts or metrics) and not checks and not exited_cleanly(agent.data):
            failed.append(Reason("agent-failed", agent.seq))
        # A job keeps the format in which it was queued, so it may meet a check that asks for a review.
        failed, review = failed + review, []
    elif agent and (checks or artifacts or metrics) and (code := _agent_reason(facts, agent.data, unreadable)):
        (failed if AGENT_REASONS[code] == "failed" else review).append(Reason(code, agent.seq))

    if void := [
        *_result_reasons(facts, "void"),
        *_protection_reasons(facts, unreadable, end.seq),
        *_changed_by_checks_reasons(facts),
    ]:
        return Judgement("void", void + failed + review, 2)
    if failed:
        return Judgement("failed", failed + review, 1)
    if review:
        return Judgement("review", review, 3)
    if checks or artifacts or metrics or agent is None:
        return Judgement("passed", [], 0)
    return Judgement("unchecked", [], agent_exit_code(agent.data))


def _attempt_reasons(facts: Facts) -> Iterator[Reason]:
    if facts.agent and facts.agent.data.gave_up:
        yield Reason("gave-up", facts.agent.seq)
    if facts.improvement and facts.improvement.rollback and facts.improvement.leftovers:
        yield Reason("not-rolled-back", facts.improvement.rollback.seq)


def exited_cleanly(agent: AgentExit) -> bool:
    """Return whether the agent exited 0 by itself, before any limit."""
    return agent.code == 0 and agent.ended == "exit"


def agent_exit_code(agent: AgentExit) -> int:
    """Return the agent's exit status as a shell would report it. Raises ValueError if the entry has none."""
    if agent.ended == "timeout":
        return 124
    if agent.ended != "exit" and agent.code == 0:
        return 143  # It exited 0 on the SIGTERM of a limit, so it did not finish its work.
    if agent.signal is not None:
        return 128 + agent.signal
    if agent.code is None:
        raise ValueError("agent.exit has neither a code nor a signal")
    return agent.code


def protected_patterns(contract: ContractDeclare) -> Patterns:
    """Return the patterns of the paths that must not change: the inputs and the protected paths."""
    return Patterns(map(name_text, (*contract.inputs, *contract.protect)))


def artifact_patterns(lines: list[str]) -> Patterns:
    """Return patterns that match from the workspace's root, so that `old/model.pt` does not satisfy `model.pt`."""
    return Patterns(map(rooted_pattern, lines))


class Unreadable(NamedTuple):
    """A path that could not be read at the end. `is_new` means that it was not unreadable at the start."""

    path: bytes
    folder: bool
    is_new: bool


def _unreadable_paths(start: TreeSnapshot, end: TreeSnapshot) -> list[Unreadable]:
    already = {from_name(item.path) for item in start.unreadable}
    found = [(from_name(item.path), item.folder) for item in end.unreadable]
    return [Unreadable(path, folder, path not in already) for path, folder in found]


def _agent_reason(facts: Facts, agent: AgentExit, unreadable: list[Unreadable]) -> str | None:
    """Return the one of `AGENT_REASONS` that applies, if any."""
    logs = Patterns(map(name_text, agent.logs))
    outputs = {from_name(item.path) for item in facts.artifacts if item.written}
    outputs.update(from_name(metric.file) for metric in facts.declared.metrics)
    changed = any(path in outputs or not logs.match(path) for path in facts.changes_by_agent)
    # What can no longer be read may have changed.
    changed = changed or any(item.is_new for item in unreadable)

    if not exited_cleanly(agent) and not facts.declared.ignore_exit:
        if facts.declared.artifacts or facts.declared.metrics:
            return "agent-failed"
        return "agent-unfinished" if changed else "agent-failed-no-changes"
    return "agent-no-changes" if agent.coding_agent and not changed else None


def _result_reasons(facts: Facts, status: str) -> list[Reason]:
    """Return a reason for each check and each metric that has this status."""
    return [Reason(f"check-{status}", check.seq) for check in facts.checks if check.data.status == status] + [
        Reason(metric.data.code or f"metric-{status}", metric.seq)
        for metric in facts.metrics
        if metric.data.status == status
    ]


def _finding_reasons(facts: Facts) -> list[Reason]:
    """Return a reason for each finding whose severity is `fail_on` or higher."""
    at_least = {"high": ("high",), "med": ("high", "med"), "low": ("high", "med", "low")}
    failing = at_least.get(facts.declared.fail_on or "", ())
    return [Reason("finding", finding.seq) for finding in facts.findings if finding.data.severity in failing]


def _is_protected(protect: Patterns, path: bytes, change: NetChange) -> bool:
    # A link may replace a protected folder.
    link = change.after is not None and change.after.kind == "link"
    return protect.match(path) or (link and (protect.match(path, folder=True) or protect.names_path_in(path)))


def _protection_reasons(facts: Facts, unreadable: list[Unreadable], seq: int) -> Iterator[Reason]:
    """Yield a reason for each protected path that changed, or that cannot be read and so may have changed."""
    protect = protected_patterns(facts.declared)
    for path, change in (facts.outside_changes | facts.changes).items():
        if _is_protected(protect, path, change):
            yield Reason("protected-changed", change.seq, path)
    for path, folder, is_new in unreadable:
        if not folder:
            hides = protect.match(path)
        elif is_new:
            hides = protect.may_match_within(path)
        else:
            hides = protect.match(path, folder=True) or protect.names_path_in(path)
        if hides:
            yield Reason("protected-unreadable", seq, path)


def _changed_by_checks_reasons(facts: Facts) -> Iterator[Reason]:
    """Yield a reason for each artifact or protected file that a check changed.

    A check runs the agent's code. It may add files, but not change what it or a later check is judged by.
    """
    protect = protected_patterns(facts.declared)
    delivered = {from_name(item.path) for item in facts.artifacts}
    made_by_checks = {path for path, change in facts.changes_by_baseline.items() if change.before is None}
    earlier = [(changes, False) for attempt in facts.earlier for changes in attempt.changes_by_check.values()]
    for changes, is_last in (*earlier, *((changes, True) for changes in facts.changes_by_check.values())):
        for path, change in changes.items():
            if is_last and path in delivered:
                yield Reason("artifact-changed-by-check", change.seq, path)
            elif change.before is None:
                made_by_checks.add(path)
            elif path not in made_by_checks and protect.match(path):
                yield Reason("protected-changed-by-check", change.seq, path)
    for entry in facts.artifact_changes:
        yield Reason("artifact-changed-by-check", entry.seq, from_name(entry.data.path))


def _artifact_reasons(declared: list[Name], found: list[ArtifactFile], seq: int) -> Iterator[Reason]:
    """Yield a reason for each declared artifact that the agent did not write, or not alone."""
    for name in declared:
        pattern = artifact_patterns([name_text(name)])
        # An artifact in a granted folder may have an absolute name, which its pattern spells out.
        matching = [item for item in found if pattern.match(from_name(item.path).lstrip(b"/"))]
        if shared := [from_name(item.path) for item in matching if item.shared]:
            yield from (Reason("artifact-shared", seq, path) for path in shared)
        elif not any(item.written for item in matching):
            yield Reason("artifact-stale" if matching else "artifact-missing", seq, from_name(name))


def _scope_reasons(facts: Facts, unreadable: list[Unreadable], seq: int) -> Iterator[Reason]:
    """Yield a reason for each path outside the scope that changed, or became unreadable."""
    declared = (facts.declared.scope, facts.declared.second_scope or [])
    scopes = [scope for lines in declared if (scope := Patterns(map(name_text, lines)))]
    if not scopes:
        return
    own_output = facts.own_output
    for path, change in facts.changes.items():
        if not all(scope.match(path) for scope in scopes) and path not in own_output:
            yield Reason("out-of-scope", change.seq, path)
    for path, folder, is_new in unreadable:
        if is_new and not all(scope.match(path, folder=folder) for scope in scopes):
            yield Reason("out-of-scope", seq, path)
