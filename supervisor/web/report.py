"""Build a run's report as JSON. The HTML page, the Markdown and the API are made from this alone."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import replace
from itertools import dropwhile
from pathlib import Path

from .. import limits, text
from ..errors import Altered, SupervisorError
from ..gitignore import Patterns
from ..journal.entries import CheckProblem, Entry, MetricResult, NewTests, TestGroup, UsageSample, dump
from ..journal.values import Json, Name, name_text, parse_timestamp
from ..outcome.facts import Changes, Facts, NetChange, group_changes_by_kind
from ..policy.secrets import SecretMask
from ..recording.output import AGENT_OUTPUT, check_output_name, read_output_log
from ..replay.export import EMPTY_DIGEST, SECRET_FILES
from ..replay.history import open_store
from ..replay.patch import Patch
from ..replay.secrets import recover_mask
from ..replay.timeline import Step, describe_exit, flatten, fold
from ..runs.lookup import read_if_queued, state_of
from ..state_dir import RunFolder, StateDir
from ..store.reader import Store
from ..summary import CLAIM_STATUSES, check_rows, describe_holds, queued_rows, summary_rows
from ..tree.tree import Version
from ..verdict.acceptance import load_acceptance
from ..verdict.report import run_json
from ..verdict.verify import trusted_key, verify_run
from .overview import RunReader, describe_briefly, one_line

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
UNSEALED = {"status": "unsealed", "says": "It has no verdict yet."}
MAX_OUTPUT_READ_BYTES = 64 * limits.KIB
HUNK_HEADER = re.compile(rb"@@ -(\d+)\S* \+(\d+)")


def build_report(folder: RunFolder, home: StateDir) -> Json:
    """Return a run's report. docs/dashboard.md lists its keys."""
    sealed = folder.verdict.exists()  # Before reading: a later verdict would cover entries that we lack.
    reader = RunReader(folder)
    facts = reader.read(in_full=True)
    state = state_of(folder, facts) if facts.start.hash else "queued"
    with closing(open_store(folder, home)) as store:
        why_missing = "pruned" if folder.pruned.exists() else "not in the export" if store.foreign else None
        versions = ((path, version) for path, change in facts.changes.items() for version in change[:2] if version)
        mask = recover_mask(store, [(version.sha256, path) for path, version in versions])
        files = _files(facts.changes, store, mask, why_missing)
    output = OutputTail(folder.path / AGENT_OUTPUT, mask)
    if state != "done":
        reader.timeline.add_output(output.size)
    timeline = reader.timeline.take(live=state == "running")
    accepted = load_acceptance(folder)
    return {
        "format": FORMAT,
        **describe_briefly(facts, state),
        "entries": 0 if state == "queued" else facts.last.seq + 1,
        "held": describe_holds(facts),
        "signature": _signature(reader, facts, home) if sealed else UNSEALED,
        "accepted": one_line(str(accepted), 2 * limits.MAX_NOTE_CHARACTERS) if accepted else None,
        "summary": list(_summary(facts, state, folder)),
        "checks": [*_checks(facts, folder, mask), *map(_metric, facts.metrics)],
        "attempts": list(_attempts(facts)),
        "findings": _findings(facts),
        "claims": _claims(facts),
        "changes": {kind: len(paths) for kind, paths in group_changes_by_kind(facts.changes).items()},
        "files": files,
        "network": _network(facts),
        "models": run_json(facts, state, folder)["models"],
        "usage": _usage_series(reader.samples, facts),
        "output": output.last_lines(limits.MAX_PAGE_OUTPUT_LINES),
        "timeline": _timeline(timeline, parse_timestamp(facts.began or facts.last.time), output),
    }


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
    patch = Patch({path: change}, store, binary=False)
    patch_lines = list(patch)
    if why := patch.left_out.get(path):
        return {"note": why_missing if why_missing and why.startswith("the store has no") else why}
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


class OutputTail:
    """Reads the last lines of any byte range of a recorded output, of which parts may have been dropped."""

    def __init__(self, path: Path, mask: SecretMask) -> None:
        self._mask = mask  # It may know a secret that the run learned only after it was printed.
        self._parts: list[tuple[int, bytes]] = []
        self.size = 0
        with suppress(OSError):
            for dropped, data in read_output_log(path):
                self._parts.append((self.size + dropped, data))
                self.size += dropped + len(data)

    def last_lines(self, limit: int, start: int = 0, end: int | None = None) -> list[str]:
        """Return up to `limit` printable lines. If some are left out, an extra first line says so."""
        end = self.size if end is None else end
        first = max(start, end - min(MAX_OUTPUT_READ_BYTES, limit * limits.MAX_PAGE_LINE_CHARACTERS))
        data = b"".join(part[max(first - offset, 0) : max(end - offset, 0)] for offset, part in self._parts)
        lines = [line for line in text.plain_output(self._mask(data)).split("\n") if line.strip()]
        kept = [text.shorten(line.expandtabs(), limits.MAX_PAGE_LINE_CHARACTERS) for line in lines[-limit:]]
        if len(data) < end - start or len(lines) > limit:
            return [f"... {text.size(end - start)} of output{', which ends:' if kept else ', not kept'}", *kept]
        return kept


def _usage_series(samples: list[Entry[UsageSample]], facts: Facts) -> list[Json]:
    """Return a series for each measured quantity. Its `points` are pairs of seconds since the start and a value."""
    start_time = parse_timestamp(facts.began or facts.start.time)
    gpus = {name_text(hold.data.resource): hold.data.gpu.index for hold in facts.holds if hold.data.gpu}
    by_name: dict[str, Json] = {}
    for sample in samples:
        after = round(parse_timestamp(sample.time) - start_time, 1)
        for name, unit, value, ceiling in _sample_values(sample.data, gpus):
            if value is not None:
                empty: Json = {"name": one_line(name), "unit": unit, "ceiling": ceiling, "points": []}
                by_name.setdefault(name, empty)["points"].append((after, int(value)))
    return [series | {"points": _downsample(series["points"])} for series in by_name.values()]


def _sample_values(data: UsageSample, gpus: dict[str, int]) -> Iterator[tuple[str, str, int | None, int | None]]:
    """Yield the name, unit, value and maximum of each quantity in a sample."""
    yield "CPU", "percent", data.cpu.percent, None
    yield "Memory", "bytes", data.memory, None
    for gpu in data.gpus:
        name = f"GPU {gpus.get(gpu.uuid, gpu.uuid)}"
        yield f"{name} load", "percent", gpu.load, 100
        yield f"{name} memory", "bytes", gpu.memory_used, gpu.memory_total


def _downsample(points: list[tuple[float, int]]) -> list[tuple[float, int]]:
    """Reduce a series to the lowest and highest point of each bucket, so that no peak or stall is lost."""
    if len(points) <= limits.MAX_PLOT_POINTS:
        return points
    size = math.ceil(2 * len(points) / limits.MAX_PLOT_POINTS)
    buckets = (points[at : at + size] for at in range(0, len(points), size))
    return sorted({pick(bucket, key=lambda point: point[1]) for bucket in buckets for pick in (min, max)})


def _timeline(steps: list[Step], start_time: float, output: OutputTail) -> Json:
    """Flatten the timeline to rows, in the order and the words of `supervisor replay`."""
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
        head.append(head[-1] | {"kind": "gap", "depth": 0, "failed": False, "minor": False, "text": notice, "note": ""})
    return {"steps": head + tail, "left_out": left_out}


def _timeline_row(step: Step, output: OutputTail) -> Json:
    facts, kind, content, note = step.details, step.kind, text.printable(step.label), ""
    if kind == "output":
        content = "\n".join(output.last_lines(limits.MAX_PAGE_OUTPUT_LINES_PER_STEP, facts["from"], facts["to"]))
    elif kind == "change":
        kind = facts["change"]
    elif kind == "command":
        folder = facts["folder"] not in (".", "") and f"in {text.shorten(facts['folder'], 40)}"
        took = "seconds" in facts and text.duration(facts["seconds"])
        note = text.printable(", ".join(part for part in (folder, facts["status"], took) if part))
    else:
        kind = {"network.request": "network", "model.call": "model"}.get(facts.get("type", ""), "event")
    return {"seq": step.seq, "kind": kind, "depth": step.depth, "failed": step.failed, "text": content, "note": note}


def _signature(reader: RunReader, facts: Facts, home: StateDir) -> Json:
    try:
        verified = verify_run(reader.folder, trusted_key(None, home), read=(reader.journal, facts))
    except SupervisorError as error:
        return {"status": "altered" if isinstance(error, Altered) else "undecided", "says": one_line(str(error))}
    return {"status": "authentic", "says": f"Signed by key {verified.keyid[:16]}, over {verified.checked:,} entries."}


def _summary(facts: Facts, state: str, folder: RunFolder) -> Iterator[Json]:
    """Yield the rows of `supervisor show`, except those that have their own section in the report."""
    in_checks_section = Counter(check_rows(facts, folder))
    pending = read_if_queued(folder)
    rows = queued_rows(pending) if pending else summary_rows(replace(facts, findings=[]), state, folder, in_full=True)
    for row in rows:
        if in_checks_section[row] > 0:
            in_checks_section[row] -= 1
        elif row[0] not in ("command", "started", "claims", "accepted") and (row[0] or not row[1].startswith("| ")):
            yield {"label": one_line(row[0]), "says": one_line(row[1])}


def _checks(facts: Facts, folder: RunFolder, mask: SecretMask) -> Iterator[Json]:
    results = {str(entry.data.name): entry for entry in facts.checks}
    baselines = {str(entry.data.name): entry.data for entry in facts.baselines}
    for number, declared in enumerate(facts.declared.checks, start=1):
        entry, before = results.get(str(declared.name)), baselines.get(str(declared.name))
        data = entry.data if entry else None
        log = folder.path / check_output_name(number, facts.attempt)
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
            "output": OutputTail(log, mask).last_lines(MAX_CHECK_LINES) if entry else [],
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
        **dict.fromkeys(("seconds", "tests", "tests_before", "rulings", "new_tests")),
        **_problems([], data.reason),
        "groups": [],
        "output": [],
    }


def _attempts(facts: Facts) -> Iterator[Json]:
    attempts = [*((attempt.agent, attempt.checks) for attempt in facts.earlier), (facts.agent, facts.checks)]
    for number, (agent, checks) in enumerate(attempts, start=1):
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
            }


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
