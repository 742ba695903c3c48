"""Build a run's report as JSON. The HTML page, the Markdown and the API are made from this alone."""

import re
import signal
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from itertools import dropwhile

from .. import limits, text
from ..cost import wording as cost_wording
from ..gitignore import Patterns
from ..journal.entries import AttemptResult, CheckProblem, Entry, MetricResult, NewTests, TestGroup, dump
from ..journal.values import Json, Name, from_name, name_text, parse_timestamp
from ..outcome.ending import ERROR, LAUNCHER_ERROR, error_lines
from ..outcome.facts import Changes, Facts, NetChange, group_changes_by_kind
from ..outcome.improvement import describe_figure, describe_result, reason_for_giving_up
from ..outcome.rules import judge
from ..policy.secrets import SecretMask
from ..recording.output import AGENT_OUTPUT, check_output_name
from ..replay.export import EMPTY_DIGEST, SECRET_FILES
from ..replay.history import open_store
from ..replay.patch import Patch
from ..replay.secrets import recover_mask
from ..replay.timeline import Step, describe_exit, flatten, fold, merge_repeated_writes
from ..runs.copy_state import CopyState, has_copy
from ..runs.lookup import read_if_queued
from ..state_dir import RunFolder, StateDir
from ..store.reader import Store
from ..summary import CLAIM_STATUSES, check_rows, describe_agent_ending, describe_holds, queued_rows, summary_rows
from ..tree.tree import Version
from ..verdict.acceptance import load_acceptance
from ..verdict.report import run_json
from .output import PagedLog, embed_logs, list_logs
from .overview import RunReader, describe_briefly, one_line
from .plots import metric_series, usage_series

FORMAT = 1
MAX_CHECK_LINES = 40
SEVERITIES = ("high", "med", "low")
MAX_LINKED_STEPS = 20
TEST_GROUP_LABELS = {  # The worst first.
    "newly_broken": "newly broken",
    "new_failing": "new and failing",
    "already_failing": "already failing",
    "never_run": "never run",
    "flaky": "flaky",
    "fixed": "fixed",
}
ARTIFACT_STATUSES = {True: "written", False: "not from this run"}
LOG_NAME = re.compile(r"(check|baseline|reruns|feedback|evaluator)-([0-9]+)(?:-attempt-([0-9]+))?\.log")
LOG_TITLES = {
    "check": "Output of {}",
    "baseline": "Output of {} before the run",
    "reruns": "Output of {} when tests were run again",
    "feedback": "Feedback that attempt {} was given",
    "evaluator": "Output of the evaluator after attempt {}",
}
FIXED_LOG_TITLES = {AGENT_OUTPUT: "The run's output", "evaluator-start.log": "Output of the evaluator before the run"}
HUNK_HEADER = re.compile(rb"@@ -(\d+)\S* \+(\d+)")


def build_report(folder: RunFolder, home: StateDir, *, embed_output: bool = False) -> Json:
    """Return a run's report. docs/dashboard.md lists its keys. `embed_output` adds all pages of its logs."""
    reader = RunReader(folder)
    facts = reader.read(in_full=True)
    state = reader.state(facts)
    with closing(open_store(folder, home)) as store:
        why_missing = "pruned" if folder.pruned.exists() else "not in the export" if store.foreign else None
        mask = find_mask(facts, store)
        files = _files(facts.changes, store, mask, why_missing)
    logs = {name: PagedLog(folder.path / name, mask) for name in (AGENT_OUTPUT, *list_logs(folder))}
    output = logs[AGENT_OUTPUT]
    if state != "done":
        reader.timeline.add_output(output.size)
    timeline = reader.timeline.take(live=state == "running")
    accepted = load_acceptance(folder)
    checks = list(_checks(facts, logs))
    return {
        "format": FORMAT,
        **describe_briefly(facts, state),
        "error": _error_lines(facts, output),
        "entries": 0 if state == "queued" else facts.last.seq + 1,
        "held": describe_holds(facts),
        "signature": reader.verify(facts, home),
        "accepted": one_line(str(accepted), 2 * limits.MAX_NOTE_CHARACTERS) if accepted else None,
        "copy": _describe_copy(facts, folder, home),
        "gave_up": (reason := reason_for_giving_up(facts)) and one_line(reason, limits.MAX_GIVE_UP_CHARACTERS),
        "improve": _describe_improvement(facts),
        "cost": _describe_cost(facts),
        "summary": list(_summary(facts, state, folder)),
        "checks": [*checks, *map(_metric, facts.metrics)],
        "metrics": metric_series(reader.metric_samples, facts),
        "artifacts": _artifacts(facts),
        "attempts": list(_attempts(facts, reader)),
        "findings": _findings(facts),
        "claims": _claims(facts),
        "changes": {kind: len(paths) for kind, paths in group_changes_by_kind(facts.changes).items()},
        "files": files,
        "network": _network(facts),
        "models": run_json(facts, state, folder)["models"],
        "usage": usage_series(reader.samples, facts),
        "output": output.excerpt(limits.MAX_PAGE_OUTPUT_LINES),
        "logs": [_describe_log(log, checks, facts.attempts_made) for log in logs.values() if log.size],
        "timeline": _timeline(timeline, parse_timestamp(facts.began or facts.last.time), output),
        **({"pages": embed_logs(list(logs.values()))} if embed_output else {}),
    }


def find_mask(facts: Facts, store: Store) -> SecretMask:
    """Return the mask for a run's patches and output."""
    versions = ((path, version) for path, change in facts.changes.items() for version in change[:2] if version)
    return recover_mask(store, [(version.sha256, path) for path, version in versions])


def _describe_log(log: PagedLog, checks: list[Json], attempts: int) -> Json:
    """Describe a log, with the pages at which it opens: a failed check's first failure, and otherwise the end."""
    has_failed = any(check["log"] == log.name and check["status"] != "passed" for check in checks)
    numbers, failure = log.numbers, log.find_failure() if has_failed else None
    shown = [number for number in numbers if number >= failure[0]][:2] if failure else numbers[-2:]
    is_listed = log.name == AGENT_OUTPUT or any(check["log"] == log.name for check in checks)
    return log.describe() | {
        "title": _log_title(log.name, checks, attempts),
        "opens_at": failure and failure[1],
        "shown": [log.page(number) for number in shown] if is_listed else [],
    }


def _log_title(name: str, checks: list[Json], attempts: int) -> str:
    found = LOG_NAME.fullmatch(name)
    if not found:
        return FIXED_LOG_TITLES.get(name, name)
    kind, number, attempt = found[1], int(found[2]), found[3]
    if attempts > 1 and kind in ("check", "reruns"):
        attempt = attempt or "1"
    about = (
        checks[number - 1]["name"] if kind not in ("feedback", "evaluator") and 0 < number <= len(checks) else number
    )
    return LOG_TITLES[kind].format(about) + (f", attempt {attempt}" if attempt else "")


def _error_lines(facts: Facts, output: PagedLog) -> list[str]:
    """Return the lines of output that say why the command failed or was killed, if it did."""
    if not facts.agent or not describe_agent_ending(facts) or facts.declared.ignore_exit:
        return []
    by_itself = facts.agent.data.ended == "exit" and facts.agent.data.signal in (None, signal.SIGABRT)
    return error_lines("\n".join(output.last_lines(1000)[0]), exited_by_itself=by_itself)


def find_error_line(facts: Facts, folder: RunFolder, home: StateDir) -> str | None:
    """Return the one line of output that best names why the command failed by itself, if it did."""
    if not facts.agent or facts.agent.data.ended != "exit" or not facts.agent.data.code:
        return None
    with closing(open_store(folder, home)) as store:
        lines = _error_lines(facts, PagedLog(folder.path / AGENT_OUTPUT, find_mask(facts, store)))
    errors = [line for line in lines if ERROR.search(line) and not LAUNCHER_ERROR.search(line)]
    return one_line(errors[-1].strip(), 200) if errors else None


def _describe_copy(facts: Facts, folder: RunFolder, home: StateDir) -> Json | None:
    if not (copy := facts.start.data.copy):
        return None
    ended = CopyState.read(folder).describe_end(home)
    return {"path": one_line(copy), "exists": has_copy(facts.start.data), "ended": ended and one_line(ended)}


def _describe_improvement(facts: Facts) -> Json | None:
    if not (found := facts.improvement):
        return None
    start, best = found.start.data, found.best
    return {
        "key": one_line(start.key),
        "better": "lower" if start.better == "min" else "higher",
        "start": describe_figure(start.values),
        "best": best and describe_figure(best.data.values),
        "attempt": best and best.data.attempt,
    }


def _describe_cost(facts: Facts) -> Json | None:
    if not (costs := facts.costs.total()):
        return None
    amount = cost_wording.amount(costs.known, is_complete=costs.is_complete)
    return {"amount": amount, "says": cost_wording.headline(costs) or "cost unknown"}


def _artifacts(facts: Facts) -> list[Json]:
    """List each artifact's digest, and each declared one that is missing."""
    reasons = judge(facts).reasons if facts.end else []
    changed = {reason.about for reason in reasons if reason.code == "artifact-changed-by-check"}
    shared = {reason.about for reason in reasons if reason.code == "artifact-shared"}
    doubts = dict.fromkeys(shared, "also written by others") | dict.fromkeys(changed, "changed by a check")
    missing = [
        {"path": text.printable(reason.about), "status": "missing", "size": None, "sha256": None}
        for reason in reasons
        if reason.code == "artifact-missing"
    ]
    found = [
        {
            "path": one_line(file.path),
            "status": doubts.get(from_name(file.path), ARTIFACT_STATUSES[file.written]),
            "size": file.size,
            "sha256": one_line(file.sha256),
        }
        for file in facts.artifacts
    ]
    return [*missing, *found]


def _files(changes: Changes, store: Store, mask: SecretMask, why_missing: str | None) -> list[Json]:
    """List the changed files, each with as much of its patch as the page has room for."""
    secret = Patterns(SECRET_FILES)
    # A report is shared as an export is, so it withholds the same contents, even if copied to another name.
    withheld = {
        version.sha256
        for path, change in changes.items()
        if secret.match(path.lower())
        for version in (change.before, change.after)
        if version and version.sha256 != EMPTY_DIGEST
    }
    files, lines_left, bytes_left = [], limits.MAX_PAGE_PATCH_LINES, limits.MAX_PAGE_PATCH_READ_BYTES
    for path in sorted(changes)[: limits.MAX_PAGE_FILES]:
        before, after, seq = change = changes[path]
        versions = [version for version in (before, after) if version]
        file: Json = {
            "path": text.printable(path),
            "change": "added" if before is None else "removed" if after is None else "changed",
            "seq": seq,
            "size": versions[-1].size,
            "plus": None,
            "minus": None,
            "lines": [],
            "note": None,
        }
        if any(version.sha256 in withheld for version in versions):
            file["note"] = "left out, since it looks secret"
        elif lines_left <= 0 or bytes_left <= 0:
            file["note"] = "the page is full; supervisor diff shows it"
        else:
            limit = min(lines_left, limits.MAX_PAGE_PATCH_LINES_PER_FILE)
            file |= _patch(path, change, store, mask, limit, why_missing)
            lines_left -= len(file["lines"])
            bytes_left -= sum(version.size for version in versions) if file["lines"] else 0
        files.append(file)
    return files


def _patch(path: bytes, change: NetChange, store: Store, mask: SecretMask, limit: int, why_missing: str | None) -> Json:
    patch = Patch({path: change}, store, binary=False, why_missing=why_missing)
    patch_lines = list(patch)
    if why := patch.left_out.get(path):
        return {"note": why}
    lines = list(_number_lines(patch_lines))
    if not lines:
        binary = any(line.startswith(b"Binary files ") for line in patch_lines)
        return {"note": "binary" if binary else "its mode changed" if change.before and change.after else "empty"}
    # The whole file is masked, since a hunk may show only the middle of a private key.
    before, after = (_masked_lines(version, store, mask) for version in (change.before, change.after))
    shown = [
        (sign, old, new, _patch_line(after[new - 1] if new else before[old - 1] if old else content))
        for sign, old, new, content in lines[:limit]
    ]
    return {
        "plus": sum(sign == "+" for sign, *_ in lines),
        "minus": sum(sign == "-" for sign, *_ in lines),
        "lines": shown,
        "note": f"{limit:,} of {len(lines):,} lines; supervisor diff shows all" if len(lines) > limit else None,
    }


def _masked_lines(version: Version | None, store: Store, mask: SecretMask) -> list[bytes]:
    return mask.mask_lines(store.read(version.sha256, version.size)) if version else []


def _number_lines(patch: list[bytes]) -> Iterator[tuple[str, int | None, int | None, bytes]]:
    """Yield each line of each hunk, with its sign and its line numbers in the old and the new file."""
    old = new = 0
    in_hunk = False
    for line in dropwhile(lambda line: not line.startswith(b"@@"), patch):
        sign = chr(line[0])
        # A file that became a link has a second header.
        in_hunk = sign == "@" or (in_hunk and sign != "d")
        if header := HUNK_HEADER.match(line):
            old, new = int(header[1]), int(header[2])
        if in_hunk and sign in "@\\":
            yield "@", None, None, line[:-1]
        elif in_hunk:
            yield sign, None if sign == "+" else old, None if sign == "-" else new, line[1:-1]
            old, new = old + (sign != "+"), new + (sign != "-")


def _patch_line(content: bytes) -> str:
    parts = content[: 4 * limits.MAX_PAGE_LINE_CHARACTERS + 4].split(b"\t")
    return text.shorten("\t".join(map(text.printable, parts)), limits.MAX_PAGE_LINE_CHARACTERS)


def _timeline(steps: list[Step], start_time: float, output: PagedLog) -> Json:
    """Flatten the timeline to rows, in the order and the words of `supervisor replay`."""
    steps = merge_repeated_writes(steps)
    for step in flatten(steps):
        step.children = merge_repeated_writes(step.children)
    flat = list(flatten(steps))
    notable = set(map(id, flatten(fold(steps, len(flat)))))

    def take(candidates: Iterable[Step]) -> list[Json]:
        taken: list[Json] = []
        budget = limits.MAX_PAGE_STEP_CHARACTERS // 2
        for step in candidates:
            after = round(max(step.time - start_time, 0), 1)
            row: Json = _timeline_row(step, output) | {"after": after, "minor": id(step) not in notable}
            if (budget := budget - len(row["text"]) - len(row["note"])) < 0 or len(taken) == limits.MAX_PAGE_STEPS // 2:
                break
            taken.append(row)
        return taken

    # If not all steps fit, drop the middle: the start and the end of a run say the most.
    head = take(flat)
    tail = take(reversed(flat[len(head) :]))[::-1]
    left_out = len(flat) - len(head) - len(tail)
    if left_out:
        notice = f"{text.count(left_out, 'step')} are left out here; supervisor replay shows them"
        gap = {"kind": "gap", "depth": 0, "failed": False, "minor": False, "text": notice, "note": "", "range": None}
        head.append(head[-1] | gap)
    return {"steps": head + tail, "left_out": left_out}


def _timeline_row(step: Step, output: PagedLog) -> Json:
    facts, kind, content, note, span = step.details, step.kind, text.printable(step.label), "", None
    if kind == "output":
        span = facts["from"], facts["to"]
        lines, is_whole = output.last_lines(limits.MAX_PAGE_OUTPUT_LINES_PER_STEP, *span)
        size = text.size(span[1] - span[0])
        content = "\n".join(lines) if lines or is_whole else f"... {size} of output, not kept"
        note = f"read all {size}" if lines and not is_whole else ""
    elif kind == "change":
        kind = facts["change"]
    elif kind == "command":
        folder = facts["folder"] not in (".", "") and f"in {text.shorten(facts['folder'], 40)}"
        took = "seconds" in facts and text.duration(facts["seconds"])
        note = text.printable(", ".join(part for part in (folder, facts["status"], took) if part))
    else:
        kind = {"network.request": "network", "model.call": "model"}.get(facts.get("type", ""), "event")
    row = {"seq": step.seq, "kind": kind, "depth": step.depth, "failed": step.failed}
    return row | {"text": content, "note": note, "range": span}


def _summary(facts: Facts, state: str, folder: RunFolder) -> Iterator[Json]:
    """Yield the rows of `supervisor show`, except those that have their own section in the report."""
    in_checks_section = Counter(check_rows(facts, folder))
    pending = read_if_queued(folder)
    rows = queued_rows(pending) if pending else summary_rows(replace(facts, findings=[]), state, folder, in_full=True)
    topic = ""
    for row in rows:
        topic = row[0] or topic
        if in_checks_section[row] > 0:
            in_checks_section[row] -= 1
        elif facts.improvement and re.fullmatch("attempt [0-9]+", row[0]):
            continue
        elif row[0] not in ("command", "started", "claims", "accepted", "result") and (
            row[0] or not row[1].startswith("| ")
        ):
            yield {"label": one_line(row[0]), "topic": one_line(topic), "says": one_line(row[1])}


def _checks(facts: Facts, logs: dict[str, PagedLog]) -> Iterator[Json]:
    results = {str(entry.data.name): entry for entry in facts.checks}
    baselines = {str(entry.data.name): entry.data for entry in facts.baselines}
    for number, declared in enumerate(facts.declared.checks, start=1):
        entry, before = results.get(str(declared.name)), baselines.get(str(declared.name))
        data = entry.data if entry else None
        log = logs.get(check_output_name(number, facts.attempt))
        yield {
            "kind": "check",
            "name": one_line(declared.name),
            "run": one_line(declared.run),
            "status": one_line(data.status) if data else "not run",
            "seq": entry and entry.seq,
            "seconds": data.milliseconds / 1000 if data else None,
            "tests": dump(data.tests) if data else None,
            "tests_before": dump(before.tests) if before else None,
            "rulings": dump(data.rulings) if data else None,
            **(_problems(data.problems, data.reason) if data else _problems([], None)),
            "groups": _test_groups(data.groups) if data else [],
            "new_tests": _new_tests(data.new_tests) if data else None,
            "output": log.excerpt(MAX_CHECK_LINES) if log and entry else [],
            "log": log and log.name,
        }


def _problems(problems: list[CheckProblem], reason: Name | None) -> Json:
    """Return each problem's sentence, and in the same order its hint and its changed expectations."""
    if reason and not problems:
        problems = [CheckProblem(code="", status="", says=reason, culprits=[])]
    explanations = [
        {
            "hint": one_line(problem.hint) if problem.hint else None,
            "details": [
                {"name": one_line(detail.name), "old": _code_lines(detail.old), "new": _code_lines(detail.new)}
                for detail in problem.details[: limits.MAX_PAGE_EXPECTATIONS]
            ],
            "more_details": max(len(problem.details) - limits.MAX_PAGE_EXPECTATIONS, 0),
        }
        for problem in problems
    ]
    return {"problems": [one_line(problem.says) for problem in problems], "explanations": explanations}


def _code_lines(lines: list[Name]) -> list[str]:
    kept = [one_line(name_text(line).expandtabs(4)) for line in lines[:MAX_CHECK_LINES]]
    return kept if len(lines) <= MAX_CHECK_LINES else [*kept, f"... and {len(lines) - MAX_CHECK_LINES:,} more"]


def _test_groups(groups: dict[str, TestGroup]) -> list[Json]:
    return [
        {
            "group": key,
            "label": label,
            "count": groups[key].count,
            "tests": [one_line(name) for name in groups[key].tests[: limits.MAX_NAMED_CULPRITS]],
        }
        for key, label in TEST_GROUP_LABELS.items()
        if key in groups
    ]


def _new_tests(new: NewTests | None) -> Json | None:
    if not new:
        return None
    added, failing = new.added, new.fail_without_change
    how = "not run" if failing is None else f"{failing:,} of them fail{'s' * (failing == 1)}"
    says = f"{text.count(added, 'new test')}; {how} without the change."
    return {"added": added, "fail_without_change": failing, "says": says}


def _metric(entry: Entry[MetricResult]) -> Json:
    data = entry.data
    return {
        "kind": "metric",
        "name": one_line(data.key),
        "run": one_line(data.file) + ("" if data.value is None else f": {one_line(str(data.value))}"),
        "status": one_line(data.status),
        "seq": entry.seq,
        **dict.fromkeys(("seconds", "tests", "tests_before", "rulings", "new_tests", "log")),
        **_problems([], data.reason),
        "groups": [],
        "output": [],
    }


def _attempts(facts: Facts, reader: RunReader) -> Iterator[Json]:
    earlier = ((attempt.agent, attempt.checks) for attempt in facts.earlier)
    results = {entry.data.attempt: entry.data for entry in facts.improvement.results} if facts.improvement else {}
    for number, (agent, checks) in enumerate([*earlier, reader.last_attempt or (facts.agent, facts.checks)], start=1):
        if agent:
            yield {
                "attempt": number,
                "seq": agent.seq,
                "after": round(parse_timestamp(agent.time) - parse_timestamp(facts.began or agent.time), 1),
                "ended": one_line(agent.data.ended),
                "status": one_line(describe_exit(agent.data)),
                "checks": [
                    {"name": one_line(data.name), "status": one_line(data.status), "tests": dump(data.tests)}
                    for data in (check.data for check in checks)
                ],
                "improve": _describe_attempt_result(results[number]) if number in results else None,
            }


def _describe_attempt_result(result: AttemptResult) -> Json:
    decision, _, says = describe_result(result).partition(", ")
    return {"decision": decision, "says": one_line(says)}


def _findings(facts: Facts) -> list[Json]:
    claims = (entry.data for entry in facts.claims if entry.data.status == "contradicted")
    from_claims = {(claim.finding, *claim.steps[:MAX_LINKED_STEPS]) for claim in claims}
    worst_first = sorted(facts.findings, key=lambda entry: SEVERITIES.index(entry.data.severity))
    return [
        {
            "id": one_line(data.id),
            "severity": data.severity,
            "message": one_line(data.message),
            "steps": data.steps[:MAX_LINKED_STEPS],
            "of_a_claim": (data.id, *data.steps[:MAX_LINKED_STEPS]) in from_claims,
        }
        for data in (entry.data for entry in worst_first[: limits.MAX_PAGE_ROWS])
    ]


def _claims(facts: Facts) -> Json:
    claims = sorted((entry.data for entry in facts.claims), key=lambda claim: CLAIM_STATUSES.index(claim.status))
    each = [
        {
            "kind": one_line(claim.kind),
            "text": one_line(claim.text),
            "status": claim.status,
            "why": one_line(claim.why),
            "steps": claim.steps[:MAX_LINKED_STEPS],
        }
        for claim in claims[: limits.MAX_PAGE_ROWS]
    ]
    return {"counts": Counter(claim.status for claim in claims), "each": each}


def _network(facts: Facts) -> Json:
    reached, refused = facts.totals.reached, facts.totals.refused
    hosts = [
        {"host": one_line(host), "allowed": counted is reached, "requests": number}
        for counted in (refused, reached)
        for host, number in counted.most_common(limits.MAX_PAGE_ROWS // 2)
    ]
    return {"requests": reached.total() + refused.total(), "refused": refused.total(), "hosts": hosts}
