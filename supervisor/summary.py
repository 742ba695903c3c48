"""The summary of a run, as rows of a label and a sentence. `summary_rows` sets their order.

Rows may contain untrusted text. Whoever shows them makes them printable.
"""

import os
import shlex
import signal
from collections import Counter
from collections.abc import Iterable, Iterator
from urllib.parse import urlsplit

from . import text
from .contract.results import ALLOW_WITH
from .cost import wording as cost_wording
from .errors import VerificationError
from .journal.entries import CheckResult, GuardDenied, HeldGpu, MetricResult, NetworkRequest, ProblemDetail, TestCounts
from .journal.values import Json, Name, from_name, name_text, parse_timestamp
from .outcome.changes import unrecorded_rows
from .outcome.ending import command_noun, error_lines
from .outcome.facts import Facts, group_changes_by_kind
from .outcome.improvement import improvement_rows
from .outcome.metrics import metric_values
from .outcome.rules import Judgement, exited_cleanly, judge
from .outcome.submitted import submitted_rows
from .policy.hosts import LOCALHOST
from .recording.output import AGENT_OUTPUT, check_output_name, read_output_tail
from .runs import copy_state
from .runs.pending import PendingJob
from .state_dir import RunFolder
from .verdict.acceptance import load_acceptance
from .verdict.timestamp import load_stamp

Row = tuple[str, str]

LINE_WIDTH = 100
MAX_FINDINGS = 5
MAX_REFUSALS = 3
CLAIM_STATUSES = ("contradicted", "unverifiable", "confirmed")  # The worst first.
PROXY_HINT = 'and have the program use $HTTPS_PROXY. One that cannot, such as ssh, needs network.mode = "open"'
CRASH_SIGNALS = (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGILL, signal.SIGFPE)
AGENT_SENTENCES = {
    "agent-failed": "artifacts and metrics count only if the {noun} exits 0",
    "agent-failed-no-changes": "the {noun} did not end successfully, and it changed nothing",
    "agent-unfinished": "the {noun} did not end successfully, so its changes may be incomplete",
    "agent-no-changes": "{agent} changed nothing, so the checks say nothing about its work",
}
# The outcomes whose names do not explain themselves.
OUTCOME_SENTENCES = {
    "void": "the result cannot be trusted, so the run does not pass",
    "review": "a person must decide whether to accept this run",
}
# For each reason that is about paths: its row's label and sentence.
PATH_REASONS = {
    "protected-changed": ("protect", "protected, but changed: {}"),
    "protected-unreadable": ("protect", "protected, but cannot be read: {}"),
    "protected-changed-by-check": ("protect", "protected, but changed by a check: {}"),
    "artifact-changed-by-check": ("artifacts", "changed by a check: {}"),
    "artifact-missing": ("artifacts", "missing: {}"),
    "artifact-stale": ("artifacts", "not written by this run: {}"),
    "artifact-shared": ("artifacts", "someone else also wrote to {}. To give each run its own files, add --copy"),
    "out-of-scope": ("scope", "changed outside the allowed paths: {}"),
}
MAX_OUTPUT_LINES = 6
ERROR_SEARCH_BYTES = 64 * 1024
MAX_EXPECTATIONS, MAX_EXPECTATION_LINES = 4, 4
# The problems for which a check's output is shown. For the others, its last lines would only say that all is well.
EXPLAINED_BY_OUTPUT = (
    *("exit-status", "timeout", "cannot-start", "tests-failed", "unimported", "no-result", "no-tests"),
    *("report-missing", "report-unusable", "rulings-unusable", "exit-disagrees", "edited-tests", "edited-untried"),
)
TEST_GROUP_LABELS = {
    "newly_broken": "newly broken",
    "already_failing": "already failing",
    "new_failing": "new, and failing",
    "flaky": "flaky",
    "never_run": "never run",
    "fixed": "fixed",
}


def describe_agent_ending(facts: Facts) -> str | None:
    """Say how the agent ended, for a heading. None if it exited 0, or if the user stopped it."""
    if facts.agent is None:
        return None
    data, noun = facts.agent.data, command_noun(facts)
    if data.gave_up:
        return "the agent gave up"
    match data.ended:
        case "stopped":
            return None
        case "timeout":
            return f"the {noun} ran out of time"
        case "exit" if data.signal in CRASH_SIGNALS:
            return f"the {noun} crashed with {text.signal_name(data.signal)}"
        case "exit" if data.signal is not None:
            return f"the {noun} was killed by {text.signal_name(data.signal)}"
        case "exit":
            return f"the {noun} failed with exit status {data.code}" if data.code else None
    return text.printable(f"the {noun} was killed at the {data.ended} limit")


def heading_parts(facts: Facts) -> list[str]:
    """Return what follows the outcome and the run's id on the first line."""
    time = text.duration(facts.seconds) if facts.began or facts.end else "not running yet"
    cost = cost_wording.headline(facts.costs.total())
    return [time, *filter(None, [cost, describe_agent_ending(facts), describe_holds(facts), _name(facts)])]


def _name(facts: Facts) -> str:
    return text.printable(name_text(facts.start.data.name or ""))


def agent_reason_rows(facts: Facts, judgement: Judgement) -> Iterator[Row]:
    """Explain the reason, if there is one, that comes from how the agent ended or from its changing nothing."""
    for reason in judgement.reasons:
        if facts.agent and reason.code in AGENT_SENTENCES:
            names = {"agent": facts.agent.data.coding_agent, "noun": command_noun(facts)}
            yield "why", AGENT_SENTENCES[reason.code].format_map(names)


def summary_rows(facts: Facts, state: str, folder: RunFolder, *, in_full: bool = False) -> list[Row]:
    """Return a run's summary, most important first. The terminal, notifications and reports all show these rows."""
    judgement = judge(facts) if facts.end else None
    acceptance = load_acceptance(folder)
    return [
        *([("accepted", str(acceptance))] if acceptance else ()),
        *_finding_rows(facts, "high"),
        *(_outcome_rows(judgement) if judgement and not acceptance else ()),
        *(_command_rows(facts) if in_full else ()),
        *(_wait_rows(facts) if in_full else ()),
        *_interruption_rows(facts, state),
        *improvement_rows(facts),
        *(() if facts.improvement and facts.improvement.found_nothing else check_rows(facts, folder)),
        *(path_rows(facts, judgement) if judgement else ()),
        *_latest_metric_rows(facts),
        *_agent_rows(facts),
        *_crash_rows(facts, folder),
        *(agent_reason_rows(facts, judgement) if judgement else ()),
        *(_time_limit_hint(facts, judgement) if judgement else ()),
        *_attempt_rows(facts),
        *(_denial_rows(facts, judgement) if judgement else ()),
        *_change_rows(facts),
        *unrecorded_rows(facts),
        *submitted_rows(facts.submitted, facts.job_apply, facts.run, has_failed=_has_crashed(facts)),
        *_copy_rows(facts, folder),
        *_temp_rows(facts, folder),
        *_network_rows(facts),
        *_model_rows(facts),
        *_cost_rows(facts, in_full=in_full),
        *_claim_rows(facts, judgement),
        *_finding_rows(facts, "med"),
        *_finding_rows(facts, "low"),
        *_neighbour_rows(facts),
        *_evidence_rows(facts),
        *(_proof_rows(folder) if in_full else ()),
        *_next_command_rows(facts, judgement, accepted=acceptance is not None),
        *(copy_state.next_rows(facts.start.data, judgement.outcome) if judgement else ()),
    ]


def _outcome_rows(judgement: Judgement) -> Iterator[Row]:
    if judgement.outcome in OUTCOME_SENTENCES:
        yield "result", OUTCOME_SENTENCES[judgement.outcome]


def _command_rows(facts: Facts) -> Iterator[Row]:
    start = facts.start
    yield "command", text.shorten(text.command_line(map(from_name, start.data.argv)), 3 * LINE_WIDTH)
    where = f"{name_text(start.data.workspace)} on {name_text(start.data.host)}"
    yield (
        "started" if facts.began else "created",
        f"{(facts.began or start.time)[:19].replace('T', ' ')} UTC in {where}",
    )


def _finding_rows(facts: Facts, severity: str) -> Iterator[Row]:
    found = [entry for entry in facts.findings if entry.data.severity == severity]
    label = "note" if severity == "low" else severity.upper()
    for entry in found[:MAX_FINDINGS]:
        yield label, name_text(entry.data.message)
    if len(found) > MAX_FINDINGS:
        yield label, f"and {len(found) - MAX_FINDINGS:,} more; show --json lists them"


def _interruption_rows(facts: Facts, state: str) -> Iterator[Row]:
    if facts.stop:
        yield "why", name_text(facts.stop.data.message)
    elif state == "unknown":
        yield "why", "the run has no verdict: its supervisor process died, or runs on another host"


def _agent_rows(facts: Facts) -> Iterator[Row]:
    if facts.base:
        yield "base", name_text(facts.base)[:12]
    if facts.agent:
        data = facts.agent.data
        status = f"exited {data.code}" if data.signal is None else f"ended by {text.signal_name(data.signal)}"
        because = {"exit": "", "timeout": "ran out of time and ", "stopped": "was stopped and "}
        why = f": {name_text(data.why)}" if data.why else ""
        yield command_noun(facts), because.get(data.ended, f"reached the {data.ended} limit and ") + status + why


def _has_crashed(facts: Facts) -> bool:
    """Whether the run is of a job that failed or was killed, other than by the user."""
    if not facts.agent or facts.agent.data.ended == "stopped":
        return False
    is_expected = facts.declared.ignore_exit and facts.agent.data.ended == "timeout"
    return command_noun(facts) == "job" and not exited_cleanly(facts.agent.data) and not is_expected


def _crash_rows(facts: Facts, folder: RunFolder) -> Iterator[Row]:
    if facts.agent and _has_crashed(facts):
        output = text.plain_output(read_output_tail(folder.path / AGENT_OUTPUT, ERROR_SEARCH_BYTES))
        by_itself = facts.agent.data.ended == "exit" and facts.agent.data.signal in (None, signal.SIGABRT)
        for line in error_lines(output, exited_by_itself=by_itself):
            yield "", f"| {text.shorten(line, 2 * LINE_WIDTH)}"


def _latest_metric_rows(facts: Facts) -> Iterator[Row]:
    """Give the metrics of a run that goes on, or that was stopped before they were judged."""
    for metric in metric_values(facts).values():
        if metric.status is None and metric.value is not None:
            yield "metric", f"not checked, {metric.key} in {metric.file} was {metric.value} at step {metric.step}"
        elif metric.status is None and facts.sandbox:
            yield "metric", f"not checked, no value of {metric.key} was seen in {metric.file}"


def _time_limit_hint(facts: Facts, judgement: Judgement) -> Iterator[Row]:
    avoidable = any(reason.code in ("agent-failed", "agent-unfinished") for reason in judgement.reasons)
    if avoidable and facts.agent and facts.agent.data.ended == "timeout":
        yield "", "if the job is meant to end at its time limit, add --ignore-exit"


def _attempt_rows(facts: Facts) -> Iterator[Row]:
    if facts.earlier and not facts.improvement:
        limit = facts.start.data.policy["limits"]["attempts"]
        earlier = [attempt.next.data.after for attempt in facts.earlier]
        yield "attempt", f"{facts.attempt} of {limit}; earlier attempts: {text.join_first(earlier, 6)}"


def _change_rows(facts: Facts) -> Iterator[Row]:
    if facts.agent or facts.commands or facts.base:
        by_kind = group_changes_by_kind(facts.changes)
        parts = [f"{_join_paths(paths)} {kind}" for kind, paths in by_kind.items() if paths]
        complete = facts.after is not None and not facts.after.data.unreadable
        if not parts and complete and any(unrecorded_rows(facts)):
            yield "changes", "none to the project's own files"
            return
        if parts:
            yield (
                "changes",
                "; ".join(
                    [*parts, "nothing else"]
                    if complete and len(facts.changes) <= 3 and not any(unrecorded_rows(facts))
                    else parts
                ),
            )
        else:
            yield "changes", "none" if complete else "none seen"


def _copy_rows(facts: Facts, folder: RunFolder) -> Iterator[Row]:
    if facts.start.data.copy:
        yield from copy_state.copy_rows(facts.start.data, folder)


def _temp_rows(facts: Facts, folder: RunFolder) -> Iterator[Row]:
    if kept := facts.temp:
        names = [name_text(file.path) for file in kept.largest[:3]]
        listed = ", ".join(names) + f" and {kept.files - len(names):,} more" * (kept.files > len(names))
        yield "tmp", f"left {text.count(kept.files, 'file')} ({text.size(kept.size)}) in /tmp or $TMPDIR: {listed}"
        if not folder.tmp.exists():
            yield "", f"no longer kept, or kept only on {name_text(facts.start.data.host)}"
        elif kept.left_in:
            yield "", f"kept in {name_text(kept.left_in)}, not in the state folder: {name_text(kept.why or '')}"
            yield "", "copy what you need soon, since the system may clear that folder"
        else:
            yield "", f"kept in {text.path(folder.tmp)}"


def _evidence_rows(facts: Facts) -> Iterator[Row]:
    """Say how complete the record is: unreadable files, gaps, and the guards that were in force."""
    snapshot = facts.after or facts.before
    if snapshot and (unreadable := snapshot.data.unreadable):
        unread = _join_paths([from_name(item.path) or b"." for item in unreadable])
        yield "unread", f"read {snapshot.data.read:,} of {snapshot.data.found:,} files; could not read {unread}"
    gaps: dict[str, Name] = {gap.data.what: gap.data.why for gap in facts.gaps}
    yield from (("gap", name_text(why)) for why in gaps.values())
    if facts.sandbox:
        data = facts.sandbox.data
        parts = [
            ", ".join(data.guards) or "none",
            data.recorder
            and f"{text.count(facts.commands, 'command')} {'traced' if data.recorder == 'trace' else 'sampled'}",
            data.unguarded and f"unguarded: {', '.join(data.unguarded)}",
            data.world is not None and data.world != "undeclared" and f"world {name_text(data.world)}",
        ]
        yield "guards", "; ".join(part for part in parts if part)


def _next_command_rows(facts: Facts, judgement: Judgement | None, *, accepted: bool) -> Iterator[Row]:
    if judgement is None and facts.start.data.tty:
        yield "next", f"supervisor attach {facts.run}"
    if judgement is None or judgement.outcome == "not-started":
        return
    if (_has_crashed(facts) and judgement.outcome != "review") or (facts.agent and facts.agent.data.gave_up):
        yield "next", f"supervisor logs {facts.run}"
    elif judgement.outcome == "unchecked" and command_noun(facts) == "job":
        yield "next", "nothing was checked. Next time, add --metric FILE:KEY, --artifact PATH or --contract COMMAND"
    elif judgement.outcome == "unchecked":
        yield "next", 'nothing was checked. Next time, add a check, such as --contract "pytest -q"'
    elif judgement.outcome == "review" and not accepted:
        unchanged = any(reason.code == "agent-no-changes" for reason in judgement.reasons)
        first = f"supervisor logs {facts.run}, " if unchanged else ""
        yield "next", f"{first}supervisor diff {facts.run}, then supervisor accept {facts.run}"
    elif failed := next((check for check in facts.checks if check.data.status in ("failed", "void")), None):
        name = text.command_line([from_name(failed.data.name)])
        yield "next", f"supervisor logs {facts.run} --check {name}"
        yield "", f"supervisor replay {facts.run}"
        if facts.changes and not (facts.start.data.copy or facts.start.data.base):
            yield "", f"to undo its changes: supervisor restore {facts.run}"
    elif any(reason.code == "agent-failed-no-changes" for reason in judgement.reasons):
        yield "next", f"supervisor logs {facts.run}"
    elif judgement.outcome in ("passed", "review"):
        yield "next", f"supervisor {'diff' if facts.changes else 'logs'} {facts.run}"
    else:
        yield "next", f"supervisor replay {facts.run}"


def check_rows(facts: Facts, folder: RunFolder) -> Iterator[Row]:
    """Give each check's status, problems, last output and hints, and then each metric."""
    for number, check in enumerate(facts.declared.checks, start=1):
        result = next((entry.data for entry in facts.checks if entry.data.name == check.name), None)
        command = text.shorten(name_text(check.run), 60)
        if result is None:
            yield name_text(check.name), f"not run: {command}"
            continue
        before = next((entry.data for entry in facts.baselines if entry.data.name == check.name), None)
        yield name_text(check.name), _check_status(result, before if check.must_fail_before else None, command)
        yield from (("", line) for line in _check_explanation(result))
        codes = {problem.code for problem in result.problems}
        if result.status in ("failed", "void") and (not codes or codes.intersection(EXPLAINED_BY_OUTPUT)):
            yield from (("", f"| {line}") for line in _last_lines(folder, check_output_name(number, facts.attempt)))
        yield from (("hint", hint) for hint in _hints(result))
    for entry in facts.metrics:
        yield "metric", describe_metric(entry.data)


def _hints(result: CheckResult) -> list[str]:
    """Return the problems' hints. Those that name flags become one, since they only help together."""
    hints = dict.fromkeys(name_text(problem.hint) for problem in result.problems if problem.hint)
    flags = [hint.removeprefix(ALLOW_WITH) for hint in hints if hint.startswith(ALLOW_WITH)]
    return [hint for hint in hints if not hint.startswith(ALLOW_WITH)] + [ALLOW_WITH + " ".join(flags)] * bool(flags)


def _check_status(result: CheckResult, baseline: CheckResult | None, command: str) -> str:
    tests, rulings = result.tests, result.rulings
    parts = [_test_counts(tests)] if tests else [] if rulings else ["no tests counted"]
    if rulings:
        parts.append(
            f"rulings: {rulings.upheld:,} upheld, {rulings.refuted:,} refuted, {rulings.no_rule:,} with no rule"
        )
    if baseline and all(problem.code != "passed-before" for problem in result.problems):
        parts.append(_baseline_failure(baseline, result))
    return f"{result.status}, {'; '.join(parts)}: {command}"


def _check_explanation(result: CheckResult) -> Iterator[str]:
    groups = result.groups
    for key, label in TEST_GROUP_LABELS.items():
        if group := groups.get(key):
            tests = [name_text(name) for name in group.tests[:3]]
            yield f"{group.count:,} {label}: {text.join_first(tests + [''] * (group.count - len(tests)))}"
    for problem in result.problems:
        is_a_group = groups and problem.culprits and problem.status != "void"
        if not (is_a_group and problem.code in ("tests-failed", "flaky") and "packages" not in str(problem.says)):
            yield name_text(problem.says)
        yield from _expectation_lines(problem.details)
    if not result.problems and result.reason:
        yield name_text(result.reason)
    if new := result.new_tests:
        failing = new.fail_without_change
        without = "" if failing is None else f", of which {failing:,} fail{'s' * (failing == 1)} without the change"
        yield f"{text.count(new.added, 'new test')}{without}"


def _expectation_lines(details: list[ProblemDetail]) -> Iterator[str]:
    """Show changed expectations as old and new lines."""
    for detail in details[:MAX_EXPECTATIONS]:
        yield f"  {name_text(detail.name)}"
        for sign, lines in (("-", detail.old), ("+", detail.new)):
            for line in lines[:MAX_EXPECTATION_LINES]:
                yield f"    {sign} {text.shorten(name_text(line), LINE_WIDTH)}"
            yield from [f"    {sign} ..."] if len(lines) > MAX_EXPECTATION_LINES else ()
    if len(details) > MAX_EXPECTATIONS:
        yield f"  and {len(details) - MAX_EXPECTATIONS:,} more; supervisor report shows them"


def _test_counts(tests: TestCounts) -> str:
    parts = [f"ran {tests.ran:,} of {tests.discovered:,}"]
    parts += [f"{count:,} {word}" for count, word in ((tests.failed, "failed"), (tests.skipped, "skipped")) if count]
    return ", ".join(parts)


def _baseline_failure(before: CheckResult, after: CheckResult) -> str:
    """Say how a check failed before the agent ran."""
    if before.tests and before.tests.failed and after.tests:
        return f"{before.tests.failed:,} failed before, {after.tests.failed:,} after"
    if before.tests and before.tests.unimported:
        return f"{text.count(before.tests.unimported, 'module')} did not import before"
    return "it failed before the run"


def describe_metric(data: MetricResult) -> str:
    value = "" if data.value is None else f" is {data.value}"
    reason = f": {name_text(data.reason)}" if data.reason else ""
    return f"{data.status}, {name_text(data.key)} in {name_text(data.file)}{value}{reason}"


def _last_lines(folder: RunFolder, name: str) -> list[str]:
    tail = read_output_tail(folder.path / name, 8192)
    lines = [line.expandtabs() for line in text.plain_output(tail).splitlines() if line.strip()]
    return [text.shorten(line, LINE_WIDTH) for line in lines[-MAX_OUTPUT_LINES:]]


def path_rows(facts: Facts, judgement: Judgement) -> Iterator[Row]:
    """List the paths that broke `protect`, `artifacts` or `scope`, and the artifacts that were written."""
    for code, (label, sentence) in PATH_REASONS.items():
        if paths := [reason.about or b"." for reason in judgement.reasons if reason.code == code]:
            yield label, sentence.format(_join_paths(paths))
    if written := [from_name(artifact.path) for artifact in facts.artifacts if artifact.written]:
        yield "artifacts", f"{_join_paths(written)} written"


def _join_paths(paths: list[bytes]) -> str:
    return text.join_first([text.shorten(text.printable(path), 60) for path in paths])


def count_claims(statuses: Iterable[str]) -> str:
    """Count claims by status, as in "1 contradicted, 2 confirmed, of 3"."""
    counts = Counter(statuses)
    parts = [f"{counts[status]:,} {status}" for status in CLAIM_STATUSES if counts[status]]
    return f"{', '.join(parts)}, of {counts.total():,}"


def _claim_rows(facts: Facts, judgement: Judgement | None) -> Iterator[Row]:
    if facts.claims:
        counts = count_claims(claim.data.status for claim in facts.claims)
        yield "claims", f"{counts}; supervisor audit {facts.run} lists them"
    if judgement and (reached := [reason for reason in judgement.reasons if reason.code == "finding"]):
        yield "fail_on", f"{text.count(len(reached), 'audit finding')} of severity {facts.declared.fail_on} or above"


def _denial_rows(facts: Facts, judgement: Judgement) -> Iterator[Row]:
    """List what the guards refused, but only if the run went wrong: a refusal may be the cause."""
    for data in [data for data in facts.denials if data.kept_at][-MAX_REFUSALS:]:
        saved, kept = (text.path(name_text(name or "")) for name in (data.target, data.kept_at))
        grant = name_text(data.allow or data.target)
        advice = f"{'add' if os.path.lexists(grant) else 'create the folder and add'} --allow-write {text.path(grant)}"
        yield "private", f"{saved} was saved in the run's private home, as {kept}. To save it in yours, {advice}"
    went_wrong = judgement.outcome in ("failed", "void") or (facts.agent and facts.agent.data.code != 0)
    denials = [data for data in facts.denials if not data.kept_at and (went_wrong or data.action == "address")]
    # One row for each path to allow, the latest first: the last refusal is the likeliest cause of a failure.
    latest = {str(data.allow or data.target): data for data in denials}
    shown = sorted(latest.values(), key=lambda data: data.allow is not None or data.protected)[::-1]
    yield from (("refused", _describe_denial(data)) for data in shown[:MAX_REFUSALS])
    if len(shown) > MAX_REFUSALS:
        yield "refused", f"and {len(shown) - MAX_REFUSALS} more; the journal lists them as guard.denied entries"


def _describe_denial(data: GuardDenied) -> str:
    target = text.shorten(text.path(name_text(data.target), quoted=False), 100)
    if data.action == "address":
        flag = f"--allow-address {shlex.quote(target)}"
        return f"a connection to {target}, where a cloud host may serve its credentials. Allow it with {flag}"
    if data.action == "mount":
        return (
            f"{target} tried to mount, or to start a sandbox of its own, which cannot work inside this one. "
            "Turn off the sandbox of the tool that started it"
        )
    if data.action == "login":
        return f"the run got {target} with the credentials removed. To pass them, add --allow-read {target}"
    if data.action == "read":
        advice = f"Allow it with --allow-read {text.path(name_text(data.allow))}" if data.allow else ""
        return f"{target} is hidden from the run. {advice}".strip()
    action = f"{'a write to' if data.action == 'write' else 'a connection to'} {target}"
    if data.allow is None:
        return action + (", which is protected" if data.protected else "")
    path = name_text(data.allow)
    advice = "Allow" if os.path.lexists(path) else "Create it, then allow"
    return f"{action}. {advice} it with --allow-write {text.path(path)}"


def _resource_name(resource: Name, index: int | None) -> str:
    return text.shorten(name_text(resource), 60) if index is None else f"GPU {index}"


def _gpu_name(gpu: HeldGpu) -> str:
    share = f"{text.size(gpu.share)} of " if gpu.share else ""
    return f"{share}GPU {gpu.index}" + (f":{gpu.slice}" if isinstance(gpu.slice, int) else "")


def describe_holds(facts: Facts) -> str | None:
    """Say what the run held and as whom, as in "GPU 0 held by nightly"."""
    if not facts.holds:
        return None
    held = [
        _gpu_name(hold.data.gpu) if hold.data.gpu else _resource_name(hold.data.resource, None) for hold in facts.holds
    ]
    return text.printable(f"{text.join_first(held, 4)} held by {name_text(facts.holds[0].data.holder or '')}")


def _neighbour_rows(facts: Facts) -> Iterator[Row]:
    """Say who else used the machine's resources, or the same workspace, during the run."""
    seen: dict[str, None] = {}
    for event in (*(hold.data for hold in facts.holds), *facts.releases):
        for neighbour in event.neighbours:
            where = _resource_name(neighbour.resource, neighbour.gpu)
            if neighbour.holder:
                seen[f"{name_text(neighbour.holder)} on {where}"] = None
            for outsider in neighbour.outsiders:
                seen[f"{name_text(outsider.name or 'a process')} (pid {outsider.pid}, no hold) on {where}"] = None
            if not neighbour.holder and not neighbour.outsiders:
                seen[f"possibly an unknown process on {where}"] = None
    if seen:
        yield "others", f"also on this machine: {text.join_first(list(seen), 6)}"
    for others in facts.neighbours:
        doubt = "" if others.kept_apart else ", so some changes may be theirs"
        yield "others", f"run {text.join_first(others.runs)} also worked in this folder{doubt}"


def _network_rows(facts: Facts) -> Iterator[Row]:
    totals = facts.totals
    if totals.reached or totals.refused:
        refused = totals.refused and f"{totals.refused.total():,} refused"
        reached = totals.reached and _count_by_target(totals.reached, "request")
        yield "network", "; ".join(part for part in (reached, refused) if part)
    models = facts.sandbox.data.models if facts.sandbox else None
    served = {urlsplit(name_text(model.url)).hostname for model in models or ()}
    latest = list(totals.refusals.items())[::-1]
    for destination, data in latest[:MAX_REFUSALS]:
        yield "refused", _describe_refusal(destination, data, served)
    if len(latest) > MAX_REFUSALS:
        yield "refused", f"and {len(latest) - MAX_REFUSALS:,} more; show --json lists them"


def _count_by_target(counted: Counter[str], noun: str) -> str:
    return f"{text.count(counted.total(), noun)} to {_join_most_common(counted)}"


def _join_most_common(counted: Counter[str]) -> str:
    return text.join_first([text.shorten(name, 60) for name, _ in counted.most_common()])


def _describe_refusal(destination: str, data: NetworkRequest, served: set[str | None]) -> str:
    why = text.shorten(name_text(data.why or "was refused"), 200)
    if data.via == "gateway":
        return f"a call to {destination}: {why}"
    if name_text(data.host) in served and data.via == "tunnel":
        return f"{destination} {why}. Model calls reach it through the gateway, and need no --allow-host"
    fix = f". Allow it with --allow-host {shlex.quote(name_text(data.allow))}" if data.allow else ""
    if data.via == "direct" and not name_text(data.allow or "").startswith(LOCALHOST):
        fix = f"{fix or '. Allow the name with --allow-host NAME'}, {PROXY_HINT}"
    return f"{text.shorten(destination, 80)} {why}{fix}"


def _model_rows(facts: Facts) -> Iterator[Row]:
    """Count the model calls, and warn if some may have bypassed the gateway."""
    totals, served = facts.totals, facts.sandbox.data.models if facts.sandbox else None
    if not (totals.models or served or (served == [] and totals.unobserved)):
        return
    if totals.models:
        endings = [f"{n:,} {ended.replace('-', ' ')}" for ended, n in totals.endings.items() if ended != "complete"]
        uncounted = f" ({text.count(totals.uncounted, 'call')} gave no token count)" if totals.uncounted else ""
        calls = ", ".join([_count_by_target(totals.models, "call"), *endings])
        yield "models", f"{calls}; {totals.input_tokens:,} tokens in, {totals.output_tokens:,} out{uncounted}"
    else:
        yield "models", "no call was recorded" if facts.cut_short else "no call went through the gateway"
    if totals.unobserved:
        bypassed = f"{text.count(totals.unobserved.total(), 'connection')} bypassed the model gateway"
        yield "gap", f"model calls may be missing: {bypassed}, to {_join_most_common(totals.unobserved)}"
    elif facts.cut_short:
        yield "gap", "model calls may be missing: recording stopped before the agent did"
    elif facts.connections_unknown:
        yield "gap", "model calls may be missing: connections were not traced, so some may have bypassed the gateway"


def _cost_rows(facts: Facts, *, in_full: bool) -> Iterator[Row]:
    if (costs := facts.costs.total()).rows or costs.reported or (in_full and costs.unseen and facts.end):
        yield from (("" if at else "cost", line) for at, line in enumerate(cost_wording.summary_lines(costs)))


def _proof_rows(folder: RunFolder) -> Iterator[Row]:
    """Say whether the run was pruned, and whether its verdict has a trusted timestamp."""
    if folder.pinned.exists():
        yield "pinned", f"prune keeps this run. To allow pruning: supervisor unpin {folder.path.name}"
    if folder.pruned.exists():
        yield "pruned", "its stored files and output were deleted; the journal and the verdict are kept"
    if folder.verdict.exists():
        try:
            if stamp := load_stamp(folder):
                yield "stamped", f"{stamp.formatted_time}; supervisor verify --tsa-root FILE checks this time stamp"
        except VerificationError as error:
            yield "stamped", f"the time stamp is not valid: {error}"


def queued_rows(pending: PendingJob) -> Iterator[Row]:
    """Return the summary of a run that is still queued."""
    start = pending.start
    yield "command", text.shorten(text.command_line(map(from_name, start.argv)), 3 * LINE_WIDTH)
    yield "queued", f"{pending.since[:19].replace('T', ' ')} UTC in {name_text(start.workspace)} on {pending.host}"
    if pending.on == "slurm":
        yield "slurm", f"squeue --name supervisor-{pending.run} says what it waits for"
    if wants := requested_holds(start.policy["hold"]):
        yield "needs", ", ".join(wants)
    yield from _after_and_world_rows(pending.facts)
    yield from (("check", name_text(check.run)) for check in pending.contract.checks)
    yield "next", f"supervisor attach {pending.run}" if start.tty else f"supervisor logs {pending.run} -f"


def _wait_rows(facts: Facts) -> Iterator[Row]:
    """Say what a run waited for before it started."""
    if queued := facts.start.data.queued:
        if facts.began:
            waited = parse_timestamp(facts.began) - parse_timestamp(queued.since)
            yield "queued", f"for {text.duration(waited)} before it started"
        if queued.job:
            yield "slurm", f"job {name_text(queued.job)} on {name_text(queued.node or '')}"
    elif facts.began and (waited := parse_timestamp(facts.began) - parse_timestamp(facts.start.time)) >= 1:
        yield "waited", f"for {text.duration(waited)} before it started"
    if not (facts.holds or facts.before) and (wants := requested_holds(facts.start.data.policy["hold"])):
        yield "needs", ", ".join(wants)
    yield from _after_and_world_rows(facts)


def _after_and_world_rows(facts: Facts) -> Iterator[Row]:
    start = facts.start.data
    named = {
        "name": start.name,
        "group": start.group,
        "retry of": start.retry_of,
        "after": ", ".join(start.predecessors),
    }
    yield from ((label, name_text(value)) for label, value in named.items() if value)
    declared, live = facts.start.data.policy.get("world"), facts.sandbox and facts.sandbox.data.world
    seen = None if live in (None, "undeclared") else live
    if seen != declared:  # If they agree, the `guards` row names the world.
        found = "does not have SUPERVISOR_WORLD" if not seen else f"has SUPERVISOR_WORLD={name_text(seen)}"
        process = f", but the command's process {found}" if live else ""
        yield "world", (f"{name_text(declared)} in the policy" if declared else "none in the policy") + process


def requested_holds(hold: Json) -> list[str]:
    """List the GPUs and resources that a policy's `hold` table asks for."""
    count = ["all GPUs" if hold["gpus"] == "all" else text.count(hold["gpus"], "GPU")] if hold["gpus"] else []
    share = f"{text.size(hold['gpu_memory'])} of " if hold.get("gpu_memory") else ""
    gpus = [share + gpu for gpu in (*count, *(f"GPU {name_text(id)}" for id in hold["gpu"]))]
    return [*gpus, *map(name_text, hold["resources"])]
