"""The rows that say how the contract fared."""

import contextlib
from collections.abc import Iterator

from ... import text
from ...home import RunFolder
from ...journal.values import from_name, name_text
from ...outcome.facts import Facts
from ...outcome.rules import Judgement
from ...recording.output import check_output_name, read_kept
from .rows import LINE_WIDTH, Row, names

# For reasons that are about paths: the row that shows them, and what it says.
PATH_REASONS = {
    "protected-changed": ("protect", "changed: {}"),
    "protected-unreadable": ("protect", "cannot be read: {}"),
    "protected-changed-by-check": ("protect", "changed by a check: {}"),
    "artifact-changed-by-check": ("artifacts", "changed by a check: {}"),
    "artifact-missing": ("artifacts", "missing: {}"),
    "artifact-stale": ("artifacts", "not written by this run's agent: {}"),
    "out-of-scope": ("scope", "changed outside it: {}"),
}
FAILURE_LINES = 6


def checks(facts: Facts, folder: RunFolder) -> Iterator[Row]:
    declared = facts.declared.get("checks", [])
    for number, check in enumerate(declared, start=1):
        result = next((entry.data for entry in facts.checks if entry.data["name"] == check["name"]), None)
        command = text.shorten(name_text(check["run"]), 60)
        if result is None:
            yield name_text(check["name"]), f"not run: {command}"
            continue
        reason = f" ({name_text(result['reason'])})" if result["reason"] else ""
        yield name_text(check["name"]), f"{result['status']}{reason}: {command}"
        if result["status"] != "passed":
            yield from (("", f"| {line}") for line in _last_lines(folder, number))


def _last_lines(folder: RunFolder, number: int) -> list[str]:
    tail = b""
    with contextlib.suppress(OSError):
        for _, data in read_kept(folder.path / check_output_name(number)):
            tail = (tail + data[-8192:])[-8192:]
    lines = [line.expandtabs() for line in text.as_lines(tail).splitlines() if line.strip()]
    return [text.shorten(line, LINE_WIDTH) for line in lines[-FAILURE_LINES:]]


def paths(facts: Facts, judgement: Judgement) -> Iterator[Row]:
    for code, (label, sentence) in PATH_REASONS.items():
        if about := [reason.about or b"." for reason in judgement.reasons if reason.code == code]:
            yield label, sentence.format(names(about))
    if facts.after and (made := [from_name(a["path"]) for a in facts.after.data["artifacts"] if a["written"]]):
        yield "artifacts", f"{names(made)} written"
    if any(reason.code == "agent-failed" for reason in judgement.reasons):
        yield "why", "there is no check, so the agent itself had to exit 0"
