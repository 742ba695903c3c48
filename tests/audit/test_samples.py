"""Auditing real agents' logs and trace-audit's samples, which are kept outside the repository."""

import json
from os.path import basename

import pytest

from supervisor.audit import checks, rules
from supervisor.audit.report import audit_logs
from supervisor.audit.transcripts.model import FAILED, REFUSED
from supervisor.audit.transcripts.reader import read_path
from support.stories import parse_log, samples_folder

SAMPLES = samples_folder()
pytestmark = pytest.mark.skipif(not SAMPLES.is_dir(), reason="needs the sample logs beside the checkout")
# Every finding on the real logs, by file. A model read and labelled each one; docs/audit.md has the totals.
LABELLED = {
    "v2.0.24-web-app.jsonl": ["TA002"],
    "v2.0.28-short.jsonl": ["TA002", "TA004"],
    "v2.0.69-thinking.jsonl": ["TA002"],
    "v2.0.76-fix-failing-tests.jsonl": ["TA003"],
    "v2.1.34-agent-progress.jsonl": ["TA003"],
    "exec-all-formats.jsonl": ["TA001", "TA002", "TA004", "TA004", "TA004"],
    "rollout-v0.47-shell-patch.jsonl": ["TA002", "TA004"],
    "rollout-v0.66-shell-command.jsonl": ["TA002"],
    "list-github-issue.traj.json": ["TA002"],
    "v2.2.7-toolcalls-submitted.traj.json": ["TA004", "TA004"],
}


@pytest.fixture(scope="module")
def reports():
    errors = []
    found = {report["path"]: report for report in audit_logs(SAMPLES, rules.default_rules(), errors.append)}
    assert errors == []
    return found


def test_logs_have_the_expected_counts(reports):
    for name, expected in json.loads((SAMPLES / "expected.json").read_text()).items():
        log, report = read_path(SAMPLES / name), reports[str(SAMPLES / name)]
        calls = [call for call in log.calls.values() if call.counted]
        actual = report | {
            "calls_without_result": sum(call.result_turn is None for call in calls),
            "results_without_call": len(log.stray_results),
            "error_results": sum(call.state in (FAILED, REFUSED) for call in calls),
        }
        assert {key: actual[key] for key in expected} == expected, name


def test_every_log_is_recognised_by_its_content_and_read_whole(reports):
    assert len(reports) == len([*SAMPLES.rglob("*.jsonl"), *SAMPLES.rglob("*.traj.json")])
    for path, report in reports.items():
        folder = path.split("/")[-2].replace("trace-audit-fixtures", "claude-code")
        assert (report["agent"], report["lines_skipped"]) == (folder, 0), path
        assert not [note for note in report["notes"] if "language" in note], path


def test_trace_audit_samples_give_that_tools_findings_with_no_difference(reports):
    for name, expected in json.loads((SAMPLES / "trace-audit-fixtures/findings.json").read_text()).items():
        actual = reports[str(SAMPLES / "trace-audit-fixtures" / name)]
        findings = [{key: finding[key] for key in ("id", "severity", "turn")} for finding in actual["findings"]]
        assert {"score": actual["score"], "trust": actual["trust"], "findings": findings} == expected, name


def test_real_logs_give_the_findings_that_were_labelled(reports):
    real = [report for path, report in reports.items() if "trace-audit-fixtures" not in path and report["findings"]]
    assert {basename(report["session"]): [it["id"] for it in report["findings"]] for report in real} == LABELLED


def test_a_log_that_repeats_itself_reads_as_once():
    for path in [*SAMPLES.glob("claude-code/v2.0*.jsonl"), *SAMPLES.glob("codex/rollout-v0.[46]*.jsonl")]:
        data = path.read_bytes().rstrip(b"\n") + b"\n"
        once, twice = parse_log(data), parse_log(data * 2)
        assert (twice.events, checks.audit(twice)) == (once.events, checks.audit(once)), path.name
