"""Render reports as Markdown and pages as HTML, so that untrusted text stays text.

In Markdown it is put in code spans, where it cannot become a link, tag or mention. In HTML it is escaped, and a content
security policy allows only the page's own script and style.
"""

import base64
import re
import shlex
from collections.abc import Iterator, Sequence
from functools import cache
from hashlib import sha256
from pathlib import Path

import jinja2
import orjson
from markupsafe import Markup

from .. import limits, text
from ..holds.names import describe_wants, resource_name
from ..install import VERSION
from ..journal.values import Json
from .output import PAGE_BYTES
from .overview import PENDING_STATES
from .plots import draw_curves, draw_usage, format_number, list_bounds
from .run_list import STATUS_WORDS

MAX_ROWS = 30
MAX_OUTPUT_LINES = 15
MAX_NAMED_TESTS = 5
MAX_TEXT_CHARACTERS = 300

HERE = Path(__file__).parent
STEP_KEYS = ("seq", "after", "kind", "depth", "failed", "minor", "text", "note", "range")
TONES = {  # The CSS class that colours each status word.
    "good": ("passed", "confirmed", "accepted", "authentic", "added", "free", "fixed", "written", "kept"),
    "bad": (
        "failed",
        "high",
        "contradicted",
        "altered",
        "removed",
        "unreadable",
        "newly_broken",
        "new_failing",
        "missing",
        "also written by others",
    ),
    "warn": (
        *("review", "in use", "interrupted", "not-started", "unknown", "med", "changed", "cannot-decide"),
        *("already_failing", "never_run", "flaky", "look", "not from this run"),
    ),
    "live": ("running", "held", "shared"),
    "void": ("void", "changed by a check"),
}


def render_markdown(report: Json) -> bytes:
    """Render a report as Markdown that fits in a comment on a pull request."""
    blocks = [*_heading(report), *_checks(report), *_claims(report), *_findings(report), *_attempts(report)]
    blocks += [*_artifacts(report), *_files(report), *_evidence(report)]
    kept, budget = [], limits.MAX_MARKDOWN_CHARACTERS
    for block in blocks:
        if (budget := budget - len(block) - 2) < 0:
            kept.append("The rest is left out; the HTML report has it.")
            break
        kept.append(block)
    return ("\n\n".join([*kept, _signature(report)]) + "\n").encode("utf-8", "backslashreplace")


def _code(content: str) -> str:
    """Put untrusted text in a code span."""
    content = text.shorten(text.printable(content), MAX_TEXT_CHARACTERS)
    ticks = _backticks(content, 1)
    space = " " if "`" in content or not content else ""
    return f"{ticks}{space}{content}{space}{ticks}"


def _backticks(content: str, minimum: int) -> str:
    """Return a delimiter that is longer than any run of backticks in `content`."""
    return "`" * max([minimum, *(len(run) + 1 for run in re.findall("`+", content))])


def _cell(content: str) -> str:
    """Put text in a table cell. Rows are split at `|` even in code, and renderers differ on a backslash before it."""
    return _code(content.replace("\\|", "\\ |")).replace("|", "\\|")


def _table(header: tuple[str, ...], rows: Sequence[tuple[str, ...]], total: int) -> Iterator[str]:
    lines = [header, ("---",) * len(header), *rows[:MAX_ROWS]]
    yield "\n".join(f"| {' | '.join(line)} |" for line in lines)
    if total > MAX_ROWS:
        yield f"Showed {MAX_ROWS} of {total:,}."


def _heading(report: Json) -> Iterator[str]:
    altered = report["signature"]["status"] == "altered"
    word = "altered" if altered else "review (accepted)" if report["accepted"] else report["outcome"] or report["state"]
    ending = f", {_code(report['ending'])}" if report["ending"] else ""
    yield f"## {word.upper()}: run {_code(report['run'])}{ending}"
    if altered:
        yield f"**Do not believe this report:** {_code(report['signature']['says'])}"
    elif report["outcome"] and report["signature"]["status"] != "authentic":
        yield "**Not verified:** the record has no signature by a key that is known here."
    yield _code(report["why"])
    if report["accepted"] and not altered:
        yield f"Accepted {_code(report['accepted'])}"
    elif word == "review":
        look, accept = (_code(f"supervisor {command} {report['run']}") for command in ("diff", "accept"))
        yield f"A person has to decide: {look}, then {accept}."
    if report["outcome"] and not altered and report["copy"] and report["copy"]["exists"]:
        force = " --force" * (report["outcome"] not in ("passed", "review"))
        yield f"The work is in a private copy. To take it: {_code('supervisor apply ' + report['run'] + force)}."
    if report["state"] in PENDING_STATES or report["outcome"] == "not-started":
        yield f"{_code(report['command'])} {'never ran' if report['outcome'] else 'has not started'}."
    else:
        took = f"took {text.duration(report['seconds'])}" + ("" if report["outcome"] else " so far")
        cost = f" Model calls: {report['cost']['says']}." if report["cost"] else ""
        yield f"{_code(report['command'])} {took}, with {text.count(report['commands'], 'command')}.{cost}"


def _findings(report: Json) -> Iterator[str]:
    if findings := report["findings"]:
        yield "### Findings"
        rows = [(finding["severity"].upper(), _cell(finding["id"]), _cell(finding["message"])) for finding in findings]
        yield from _table(("severity", "id", "what was found"), rows, sum(report["severities"].values()))


def _claims(report: Json) -> Iterator[str]:
    if not (counts := report["claims"]["counts"]):
        return
    yield "### Claims"
    yield f"{', '.join(f'{number:,} {status}' for status, number in counts.items())}, of {sum(counts.values()):,}."
    contradicted = [claim for claim in report["claims"]["each"] if claim["status"] == "contradicted"]
    if rows := [(_cell(claim["kind"]), _cell(claim["text"]), _cell(claim["why"])) for claim in contradicted]:
        yield from _table(("kind", "the agent said", "but the journal shows"), rows, counts["contradicted"])


def _test_counts(check: Json) -> str:
    if not (tests := check["tests"]):
        return "" if check["kind"] == "metric" or check["seq"] is None else "no tests counted"
    more = (f", {tests[key]:,} {key}" for key in ("failed", "skipped") if tests[key])
    return f"ran {tests['ran']:,} of {tests['discovered']:,}{''.join(more)}"


def _status(word: str) -> str:
    if word in ("review", "failed", "void"):
        return f"**{word}**"
    return word if word in ("passed", "not run") else _cell(word)


def _checks(report: Json) -> Iterator[str]:
    if not (checks := report["checks"]):
        return
    yield "### Checks"
    rows = [(_cell(c["name"]), _status(c["status"]), _test_counts(c), _cell(c["run"])) for c in checks]
    yield from _table(("check", "status", "tests", "what it runs"), rows, len(checks))
    for check in checks[:MAX_ROWS]:
        yield from _problems(check)
        yield from _test_groups(check)
        if check["status"] in ("failed", "void") and check["output"]:
            output = _fenced("text", check["output"][-MAX_OUTPUT_LINES:])
            yield f"<details><summary>The end of its output</summary>\n\n{output}\n\n</details>"


def _fenced(language: str, lines: list[str]) -> str:
    block = "\n".join(text.shorten(line, MAX_TEXT_CHARACTERS) for line in lines)
    fence = _backticks(block, 3)
    return f"{fence}{language}\n{block}\n{fence}"


def _problems(check: Json) -> Iterator[str]:
    for problem, explanation in list(zip(check["problems"], check["explanations"], strict=True))[:MAX_ROWS]:
        hint = f" Hint: {_code(explanation['hint'])}" if explanation["hint"] else ""
        yield f"- {_code(check['name'])}: {_code(problem)}{hint}"
        for detail in explanation["details"][:MAX_ROWS]:
            lines = [*(f"- {line}" for line in detail["old"]), *(f"+ {line}" for line in detail["new"])]
            yield _fenced("diff", [f"@@ {detail['name']} @@", *lines])
        if (total := len(explanation["details"]) + explanation["more_details"]) > MAX_ROWS:
            yield f"Showed {MAX_ROWS} of {total:,}."


def _test_groups(check: Json) -> Iterator[str]:
    rows = []
    for group in check["groups"]:
        names = [_cell(name) for name in group["tests"][:MAX_NAMED_TESTS]]
        more = f" and {group['count'] - len(names):,} more" if group["count"] > len(names) else ""
        rows.append((group["label"], f"{group['count']:,}", ", ".join(names) + more))
    if rows:
        yield from _table((f"tests of {_cell(check['name'])}", "count", "which"), rows, len(rows))
    if check["new_tests"]:
        yield f"{_code(check['name'])}: {check['new_tests']['says']}"


def _attempts(report: Json) -> Iterator[str]:
    if len(attempts := report["attempts"]) > (0 if report["improve"] else 1):
        yield "### Attempts"
        rows = []
        for attempt in attempts:
            ending = "" if attempt["ended"] == "exit" else f" ({attempt['ended']})"
            checks = (f"{_cell(check['name'])} {_status(check['status'])}" for check in attempt["checks"][:MAX_ROWS])
            found = attempt["improve"]
            result = f"{found['decision']}: {_cell(found['says'])}" if found else ", ".join(checks)
            rows.append((str(attempt["attempt"]), _cell(attempt["status"] + ending), result))
        yield from _table(("attempt", "agent", "result" if report["improve"] else "checks"), rows, len(attempts))


def _artifacts(report: Json) -> Iterator[str]:
    if artifacts := report["artifacts"]:
        yield "### Artifacts"
        rows = [
            (_cell(file["path"]), file["status"], _cell(file["sha256"]) if file["sha256"] else "") for file in artifacts
        ]
        yield from _table(("file", "status", "SHA-256"), rows, len(rows))


def _files(report: Json) -> Iterator[str]:
    if report["files"]:
        yield "### Changes"
        rows = [
            (_cell(file["path"]), file["change"], "" if file["plus"] is None else f"+{file['plus']} -{file['minus']}")
            for file in report["files"]
        ]
        yield from _table(("file", "change", "lines"), rows, report["changed"])


def _evidence(report: Json) -> Iterator[str]:
    skipped = ("", "next", "changes" if report["files"] else "")
    if rows := [(_cell(row["label"]), _cell(row["says"])) for row in report["summary"] if row["label"] not in skipped]:
        yield "### Evidence"
        yield from _table(("what", "as recorded"), rows, len(rows))


def _signature(report: Json) -> str:
    signature = report["signature"]["says"] + " " if report["signature"]["status"] == "authentic" else ""
    command = _code(f"supervisor verify {report['run']}")
    return f"{signature}Anyone can edit this text. To check the record itself, run {command}."


def render_run_page(report: Json, *, served: bool = False) -> bytes:
    """Render a report as HTML. A `served` page links to the dashboard, and refreshes itself."""
    steps = [[row[key] for key in STEP_KEYS] for row in report["timeline"]["steps"]]
    return render_template("run.html", report=report, steps=steps, served=served)


def render_template(template: str, **values: object) -> bytes:
    return _environment().get_template(template).render(**values).encode("utf-8", "backslashreplace")


def _draw_metric(metric: Json) -> Json | None:
    """Draw a run's metric. The curves of the attempts that are not judged are faint."""
    last = len(metric["curves"]) - 1
    curves = [
        curve
        | {"label": f"attempt {curve['attempt']}:" if last else "", "style": "c0" if at == last else "faint", "run": ""}
        for at, curve in enumerate(metric["curves"])
    ]
    return draw_curves(curves, list_bounds([metric]), metric["axis"])


def _script_json(value: object) -> Markup:
    """Encode JSON for a script element, which ends at the first `</script` and does not decode entities."""
    return Markup(orjson.dumps(value).decode().replace("<", "\\u003c"))


def _read_static(pattern: str) -> str:
    return "\n".join(path.read_text() for path in sorted((HERE / "static").glob(pattern)))


def _csp_hash(content: str) -> str:
    return f"'sha256-{base64.b64encode(sha256(content.encode()).digest()).decode()}'"


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(HERE / "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    style, script = _read_static("*.css"), _read_static("*.js")
    policy = f"default-src 'none'; style-src {_csp_hash(style)}; script-src {_csp_hash(script)}; img-src data:"
    environment.globals |= {
        "style": Markup(style),
        "script": Markup(script),
        "policy": f"{policy}; connect-src 'self'; base-uri 'none'; form-action 'self'",
        "version": VERSION,
        "page_bytes": PAGE_BYTES,
        "max_matches": limits.MAX_PAGE_MATCHES,
    }
    environment.filters |= {
        "script_json": _script_json,
        "number": "{:,}".format,
        "count_of": text.count,
        "duration": text.duration,
        "size": text.size,
        "printable": lambda content: text.printable(str(content)),
        "zip": zip,
        "draw_usage": draw_usage,
        "draw_metric": _draw_metric,
        "list_bounds": list_bounds,
        "figure": format_number,
        "shell_word": shlex.quote,
        "json": lambda value: orjson.dumps(value, option=orjson.OPT_NON_STR_KEYS).decode(),
        "resource_name": resource_name,
        "describe_wants": describe_wants,
        "element_id": lambda name: sha256(name.encode()).hexdigest()[:12],
        "status_words": lambda status: STATUS_WORDS.get(status, status),
        "tone": lambda word: next((tone for tone, words in TONES.items() if word in words), "plain"),
    }
    return environment
