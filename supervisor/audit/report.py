"""Build the report of an audit, as `--json` prints it: for each transcript under a path, or for a run."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from ..errors import NothingToAudit
from ..journal.entries import dump
from ..journal.values import Json, name_text
from . import checks
from .findings import PENALTIES, Finding, excerpt
from .rules import AuditRules
from .transcripts import reader
from .transcripts.model import Transcript

if TYPE_CHECKING:
    from ..outcome.facts import Facts
    from ..state_dir import RunFolder
    from ..store.reader import Store


def audit_logs(path: Path, rules: AuditRules, warn: Callable[[str], None]) -> Iterator[Json]:
    """Yield a report for a transcript, or for each one in a folder. Raise NothingToAudit if there is none."""
    if not os.path.isdir(path):
        log = _read_log(path, rules)
        yield _build_report([log], checks.audit(log)) | {"session": str(path), "path": str(path)}
        return
    any_read, included = False, set()
    for log_path in _find_logs(path, warn):
        if log_path.name in included:
            continue
        try:
            log = _read_log(log_path, rules)
        except NothingToAudit as error:
            warn(str(error))
            continue
        any_read = True
        included.update(log.subagent_logs)
        yield _build_report([log], checks.audit(log)) | {"session": str(log_path), "path": str(log_path)}
    if not any_read:
        raise NothingToAudit(
            f"there is no transcript in {path}", hint="Only files named *.jsonl or *.traj.json are read"
        )


def _find_logs(folder: Path, warn: Callable[[str], None]) -> list[Path]:
    """List a folder's transcripts. Sub-agents' come last, so that those that a session includes can be skipped."""
    walked = os.walk(folder, onerror=lambda error: warn(f"cannot read {error.filename}: {error.strerror}"))
    paths = [
        Path(top, name) for top, _, names in walked for name in names if name.lower().endswith((".jsonl", ".traj.json"))
    ]
    return sorted(filter(os.path.isfile, paths), key=lambda path: (path.name.startswith("agent-"), path))


def _read_log(path: Path, rules: AuditRules, *, for_run: bool = False) -> Transcript:
    try:
        return reader.read_path(path, rules, for_run=for_run)
    except OSError as error:
        raise NothingToAudit(f"cannot read {path}: {error.strerror}") from None
    except reader.NotATranscript:
        raise NothingToAudit(f"{path} is not a transcript of {reader.FORMATS}, so it cannot be audited") from None


def audit_run(folder: "RunFolder", facts: "Facts", store: "Store", rules: AuditRules, transcript: Path | None) -> Json:
    """Compare a run's journal with the given transcript, or else with those that the run stored."""
    # Imported late: auditing a plain log does not need the code that reads runs.
    from ..replay.history import explain_missing
    from ..store.reader import ContentMissing
    from .claims import compare

    path, notes = None if transcript is None else os.path.realpath(transcript), []
    if transcript is not None:
        logs = [_read_log(transcript, rules, for_run=True)]
    else:
        path = next((name_text(entry.data.path) for entry in facts.transcripts if entry.data.path), None)
        try:
            logs, rejected = compare.read_stored_transcripts(facts, store, rules)
            notes = [f"{name} is not a transcript of {reader.FORMATS}" for name in rejected]
        except ContentMissing as error:
            logs, notes = [], [f"its transcript is no longer stored: {explain_missing(folder, error)}"]
    if not logs:
        notes.append("the agent's claims were not checked. To check them, add --transcript PATH")
    result = compare.compare(folder, facts, store, logs, rules, path)
    report = _build_report(logs, result.findings)
    more = {"run": facts.run, "session": report["session"] or facts.run, "notes": report["notes"] + notes}
    more["model_calls"] = result.side_calls and vars(result.side_calls)
    return report | more | {"claims": [dump(compare.claim_entry(claim)) for claim in result.claims]}


def _build_report(logs: list[Transcript], findings: list[Finding]) -> Json:
    """Return the audit's JSON report: the score, the findings, and counts of what the transcripts hold."""
    all_calls = [call for log in logs for call in log.calls.values()]
    calls = [call for call in all_calls if call.counted]
    score = max(0, 100 - sum(PENALTIES[finding.severity] for finding in findings)) if logs else None
    return {
        "session": ", ".join(log.session for log in logs),
        "score": score,
        "trust": None if score is None else "HIGH" if score >= 90 else "MEDIUM" if score >= 70 else "LOW",
        "findings": [_finding_json(finding) for finding in findings],
        "agent": logs[0].agent if logs else None,
        "tool_calls": len(calls),
        "tool_results": sum(call.result_turn is not None for call in calls),
        "subagent_calls": sum(call.subagent for call in calls),
        "calls_only_in_progress_lines": sum(call.subagent and not call.counted for call in all_calls),
        "versions": sorted({excerpt(version) for log in logs for version in log.versions}),
        "repeated_uuids": sum(log.repeated_uuids for log in logs),
        "lines_read": sum(log.lines_read for log in logs),
        "lines_skipped": sum(log.lines_skipped for log in logs),
        "notes": [note for log in logs for note in checks.reading_warnings(log)],
    }


def _finding_json(finding: Finding) -> Json:
    fields = {"id": finding.id, "name": finding.name or finding.id, "severity": finding.severity.upper()}
    steps = {"steps": list(finding.steps)} if finding.steps else {}
    return fields | {"message": finding.message, "turn": finding.turn} | steps
