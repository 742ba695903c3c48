"""The command `audit`, and the program `trace-audit`."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from .. import text
from ..console import notice
from ..errors import NothingToAudit, UsageError
from ..journal.values import Json
from ..state_dir import RunFolder, StateDir
from . import common
from .common import Texts, colourize, option, write, write_json, write_rows

if TYPE_CHECKING:
    from ..audit.rules import AuditRules

JsonLinesOption = Annotated[bool, typer.Option("--json", help="Print one JSON object per line.")]
FailOnOption = Annotated[str | None, option("low|med|high", "Exit 1 if a finding is this severe, or more severe.")]
RulesOption = Annotated[Texts, option("FILE", "Add the rules in this YAML file.", "--rules")]
MAX_ROWS = 40
TRUST_COLOURS = {"HIGH": "green", "MEDIUM": "yellow", "LOW": "red"}


def audit(
    subject: Annotated[
        str, typer.Argument(metavar="PATH|RUN", help="A transcript, a folder of them, or a run.")
    ] = "last",
    transcript: Annotated[
        str | None, option("PATH", "For a run: use this transcript instead of the stored one.")
    ] = None,
    fail_on: FailOnOption = None,
    rules: RulesOption = None,
    json: JsonLinesOption = False,
) -> int:
    """Check what an agent said against what it did.

    It reads the logs of Claude Code, Codex and mini-swe-agent. For a run, it compares each claim with what was
    recorded. It exits 1 if --fail-on is met, 3 if the path is missing or has no logs, and otherwise 0.

    \b
    Examples:
      supervisor audit last
      supervisor audit ~/.claude/projects --fail-on high
    """
    run = _find_run(subject)
    if run is None and transcript is not None:
        raise UsageError(
            f"--transcript needs a run, and {subject} is not one", hint="Try: supervisor audit last --transcript PATH"
        )
    severity, loaded = _parse_severity(fail_on), _load_rules(rules)
    reports = [_audit_run(run, transcript, loaded)] if run else _audit_logs(subject, loaded)
    return _write_reports(reports, severity, json)


def trace_audit(
    path: Annotated[str, typer.Argument(metavar="PATH", help="A transcript, or a folder of them.")],
    fail_on: FailOnOption = None,
    rules: RulesOption = None,
    json: JsonLinesOption = False,
) -> int:
    """Check an agent's claims against the commands in its own logs, and score each log.

    It exits 1 if --fail-on is met, 3 if the path is missing or has no logs, and otherwise 0.

    \b
    Example:
      trace-audit ~/.claude/projects --fail-on high
    """
    return _write_reports(_audit_logs(path, _load_rules(rules)), _parse_severity(fail_on), json)


def _parse_severity(value: str | None) -> str | None:
    levels = ("low", "med", "high")
    return None if value is None else common.parse_choice(value.lower().replace("medium", "med"), levels, "--fail-on")


def _load_rules(files: Texts) -> "AuditRules":
    from ..audit import rules

    return rules.load([*rules.user_rule_files(), *(files or ())])


def _find_run(subject: str) -> RunFolder | None:
    """Return the run that the argument names, or None if it names transcripts."""
    path = Path(os.path.expanduser(subject))
    # Looking into a pipe would consume it, and a plain log need not import the code that reads runs.
    is_transcript = path.suffix == ".jsonl" or not (path.is_file() or path.is_dir())
    if path.exists() and is_transcript and path.name != "journal.jsonl":
        return None
    from ..runs.lookup import find

    try:
        found = find(path if path.exists() else subject, StateDir(common.command_settings().home))
    except UsageError as error:
        if "/" in subject or path.suffix or path.is_dir():
            return None
        raise NothingToAudit(str(error)) from None
    return found if isinstance(found, RunFolder) else None


def _audit_logs(path: str, rules: "AuditRules") -> Iterable[Json]:
    from ..audit.report import audit_logs

    return audit_logs(Path(os.path.expanduser(path)), rules, notice)


def _audit_run(run: RunFolder, transcript: str | None, rules: "AuditRules") -> Json:
    from ..audit.report import audit_run

    path = None if transcript is None else Path(os.path.expanduser(transcript))
    with common.open_run_and_store(run) as (_, folder, facts, store):
        return audit_run(folder, facts, store, rules, path)


def _write_reports(reports: Iterable[Json], severity: str | None, json: bool) -> int:
    """Print the reports. Return 1 if a finding has at least this severity, else 0."""
    from ..audit.findings import PENALTIES

    met, logs, findings = False, 0, 0
    for report in reports:
        costs = [PENALTIES[finding["severity"].lower()] for finding in report["findings"]]
        met |= severity is not None and any(cost >= PENALTIES[severity] for cost in costs)
        logs, findings = logs + 1, findings + len(report["findings"])
        if json:
            write_json(report, indent=None)
            for note in report["notes"]:
                notice(f"{report['session']}: {note}")
        else:
            _write_report(report)
    if logs > 1 and not json:
        write(f"\n{text.count(logs, 'log')}, {text.count(findings, 'finding')}\n")
    return int(met)


def _write_report(report: Json) -> None:
    heading = [report.get("run") or report["path"]]
    if report["agent"]:
        lines = f"read {report['lines_read']:,} of {text.count(report['lines_read'] + report['lines_skipped'], 'line')}"
        heading += [report["agent"], text.count(report["tool_calls"], "tool call"), lines]
    scored = f"score {report['score']}, trust {report['trust']}" if report["agent"] else "no transcript"
    write(f"{colourize(scored, TRUST_COLOURS.get(report['trust']), 1)}  {text.printable('   '.join(heading))}\n")
    rows = []
    for finding in report["findings"]:
        name = finding["id"] if finding["name"] == finding["id"] else f"{finding['id']} {finding['name']}"
        rows.append((finding["severity"], f"{name}{_format_location(finding)}: {finding['message']}"))
    write_rows([*rows, *(("note", note) for note in report["notes"])])
    if calls := report.get("model_calls"):
        _write_model_calls(calls)
    if claims := report.get("claims"):
        from ..summary import count_claims

        write(f"\nclaims: {count_claims(claim['status'] for claim in claims)}\n")
        rank = {"contradicted": 0, "unverifiable": 1, "confirmed": 2}
        for claim in sorted(claims, key=lambda claim: rank[claim["status"]])[:MAX_ROWS]:
            detail = f'"{text.shorten(claim["text"], 60)}": {claim["why"]}{_format_location({"steps": claim["steps"]})}'
            write_rows([(claim["status"], claim["kind"], detail)], width=12)
        _write_omitted_count(len(claims))


def _write_model_calls(calls: Json) -> None:
    unlogged, undecided = calls["unlogged"], calls["undecided"]
    logged = f"{calls['recorded'] - len(unlogged) - undecided:,} of {calls['recorded']:,} are in the transcript"
    write(
        f"\nmodel calls: {logged}"
        + (f"; {undecided:,} cannot be checked, as their replies are no longer stored\n" if undecided else "\n")
    )
    for call in unlogged[:MAX_ROWS]:
        sender = "" if call["command"] is None else f", from step {call['command']}"
        ending = "" if call["ended"] == "complete" else f", {call['ended']}"
        prompt = text.shorten(call["prompt"] or "", 60)
        detail = f"step {call['seq']}: {call['model'] or 'unnamed'}{sender}{ending}: {prompt}"
        write_rows([("unlogged", detail)], width=12)
    _write_omitted_count(len(unlogged))


def _write_omitted_count(total: int) -> None:
    if total > MAX_ROWS:
        write(f"  and {total - MAX_ROWS:,} more; --json lists them\n")


def _format_location(item: Json) -> str:
    if steps := item.get("steps"):
        return f" (step{'s' * (len(steps) > 1)} {text.join_first([str(step) for step in steps])})"
    return "" if item.get("turn") is None else f" (turn {item['turn']})"
