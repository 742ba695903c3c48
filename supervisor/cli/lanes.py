"""The commands `lanes` and `callsites`, which check what a program sends to models."""

import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from .. import text
from ..console import notice
from ..errors import CannotDecide, UsageError
from ..journal.values import Json, to_journal_value
from ..state_dir import RunFolder
from . import common
from .common import JsonOption, Texts, option, write, write_json, write_lines, write_table

if TYPE_CHECKING:
    from ..audit.callsites.scan import FileSearchResult
    from ..audit.callsites.sites import CallSite

COLUMNS = ("LANE", "STATE", "TRUST", "CALLS", "BYTES", "LARGEST", "BUDGET", "OVERRUNS", "LAST SEEN")
COLOURS = {"live": "green", "mislabelled": "red", "double-counted": "yellow", "unexercised": "yellow", "dead": "dim"}
MAX_SOURCES = 10
CALLSITE_FLAGS = {"callsites.calls": "--call", "callsites.ids": "--id", "callsites.ignore": "--ignore"}


def lanes(
    runs: Annotated[
        Texts, typer.Argument(metavar="[RUN]...", help='Run ids, exports or "last". Default: last.')
    ] = None,
    policy: Annotated[Texts, option("FILE", "Use the lanes in this file instead of the runs' own.")] = None,
    check: Annotated[bool, typer.Option("--check", help="Exit 1 if there is a problem, for use in CI.")] = False,
    json: JsonOption = False,
) -> int:
    """Show what filled the model's prompts, by source, and compare it with your budgets.

    A lane is a source of context that you declare in a policy. With --check, it exits 1 if any text is in no lane,
    or a lane is mislabelled or over budget. Otherwise it exits 3 if some calls were not recorded or cannot be read.

    \b
    Examples:
      supervisor lanes last
      supervisor lanes last --policy lanes.toml --check
    """
    from ..audit.lanes import LaneMeter
    from ..journal.reader import JournalReader
    from ..policy.load import read_lanes
    from ..policy.schema import Policy
    from ..replay.model_calls import read_calls

    declared = {lane.name: lane for lane in read_lanes(policy or [], Path.cwd())}
    found: dict[str, RunFolder] = {}
    unseen, unobserved = [], []
    for run in runs or ["last"]:
        with common.open_run(run) as (_, folder, facts):
            if found.setdefault(facts.run, folder) is folder:
                recorded = bool(facts.sandbox and facts.sandbox.data.models)
                if not recorded:
                    unseen.append(
                        f"run {facts.run} recorded no model calls. Set record.models = true, and name a model"
                    )
                unobserved.append(facts.totals.models_json(recorded, facts.connections_unknown)["unobserved"])
                if not policy:
                    recorded_policy = Policy.model_validate({"lane": facts.start.data.policy.get("lane", ())})
                    declared |= {lane.name: lane for lane in recorded_policy.lane}
    measure = LaneMeter(list(declared.values()))
    for run, folder in found.items():
        with common.open_run_and_store(folder) as (_, _, _, store):
            measure.add_run(run, read_calls(JournalReader(folder.journal), store))
    report: Json = {"runs": list(found)} | measure.as_json() | {"unseen": unseen}
    report["unobserved"] = None if None in unobserved else sum(unobserved)
    if missing := report["calls"] - report["read"]:
        why = "they were pruned, left out of an export, or larger than record.budget allows"
        unseen.append(f"{text.count(missing, 'request')} could not be read: {why}")
    problems = list(_find_lane_problems(report))
    if json:
        write_json(report | {"problems": problems})
    else:
        _write_lanes(report, problems)
    return 0 if not check else 1 if problems else CannotDecide.exit_code if unseen else 0


def _find_lane_problems(report: Json) -> Iterator[str]:
    for lane in report["lanes"]:
        if lane["state"] == "mislabelled":
            seen = f"it was in {text.count(lane['rows'], 'model call')}, most recently at step {lane['last_seq']}"
            yield f'{lane["name"]} should not reach the model (emits = "{lane["emits"]}"), but {seen}'
        if lane["overruns"]:
            calls = f"{lane['overruns']:,} of {text.count(lane['rows'], 'call')}"
            budget = f"its budget of {lane['budget']:,} bytes"
            yield f"{lane['name']} was over {budget} in {calls}; the largest had {lane['most_bytes']:,}"
    if report["undeclared_bytes"]:
        yield f"{report['undeclared_bytes']:,} of {text.count(report['bytes'], 'byte')} match no declared lane"


def _write_lanes(report: Json, problems: list[str]) -> None:
    calls = f"read {report['read']:,} of {text.count(report['calls'], 'model call')}"
    write(f"{calls} in {text.count(len(report['runs']), 'run')}: {text.size(report['bytes'])} of context\n")
    if report["lanes"]:
        write("\n")
        write_table(COLUMNS, map(_format_lane, report["lanes"]), COLOURS.get, right_aligned=COLUMNS[3:8])
    lines = ["", *report["unseen"]]
    if (bypassed := report["unobserved"]) != 0:
        went = f"{text.count(bypassed, 'connection')} bypassed" if bypassed else "some connections may have bypassed"
        lines.append(f"{went} the model gateway; model calls made that way are not measured")
    lines += [
        f"all the text in {lane['name']} is also counted in {lane['under']}"
        for lane in report["lanes"]
        if lane["state"] == "double-counted"
    ]
    lines += problems or ["no problems in the calls that were read"]
    for source in report["undeclared"][:MAX_SOURCES]:
        key = f'tool = "{text.shorten(source["tool"], 60)}"' if source["tool"] else f'role = "{source["role"]}"'
        lines.append(f"  {key}: {text.size(source['bytes'])} in {text.count(source['rows'], 'call')}")
        lines += [f"    step {it['seq']}: {text.shorten(' '.join(it['text'].split()), 80)}" for it in source["samples"]]
    if (more := len(report["undeclared"]) - MAX_SOURCES) > 0:
        lines.append(f"  and {more:,} more; --json lists them")
    if not report["lanes"]:
        lines.append("No lane is declared. Write a [[lane]] for each source, and pass the file with --policy.")
    write_lines(*lines)


def _format_lane(lane: Json) -> tuple[str, ...]:
    sizes = [text.size(size) if size is not None else "-" for size in map(lane.get, ("bytes", "most_bytes", "budget"))]
    last = lane["last_seen"] and lane["last_seen"][:16].replace("T", " ") + "Z"
    cells = [lane["name"], lane["state"], lane["trust"], f"{lane['rows']:,}", *sizes, f"{lane['overruns']:,}", last]
    return tuple(text.shorten(cell or "-", 40) for cell in cells)


def callsites(
    paths: Annotated[Texts, typer.Argument(metavar="[PATH]...", help="Files or folders. Default: this one.")] = None,
    call: Annotated[Texts, option("NAME", "Also treat this function as a model call, such as llm.ask.")] = None,
    id: Annotated[Texts, option("NAME", "Also accept this name as an id, such as job_id.")] = None,
    ignore: Annotated[Texts, option("PATTERN", "Leave these paths out.")] = None,
    policy: Annotated[Texts, option("NAME|FILE", "Add the [callsites] of a policy file.")] = None,
    all_sites: Annotated[bool, typer.Option("--all", help="List every call, not only those with a problem.")] = False,
    json: JsonOption = False,
) -> int:
    """Find the model calls in source code that pass no trace, run or conversation id.

    It reads Python, JavaScript and TypeScript. A comment `TURNLESS: <why>` in the three lines above a call
    says that it needs no id. It exits 1 if a call has neither. Otherwise it exits 3 if a file could not be checked.

    \b
    Examples:
      supervisor callsites src/
      supervisor run --contract "supervisor callsites src/" -- ./agent.sh
    """
    from ..audit.callsites.scan import search
    from ..audit.callsites.sites import CallsiteRules
    from ..policy.load import resolve_policy, validate_layer

    roots = [_parse_source_path(value) for value in paths or ["."]]
    workspace = _find_workspace(roots[0])
    given = {"calls": call or (), "ids": id or (), "ignore": ignore or ()}
    flags = validate_layer({"callsites": given}, "", CALLSITE_FLAGS)
    resolved = resolve_policy(workspace, "", policy or [], flags)
    for line in (line for line in resolved.notices if "callsites." in line):
        notice(line)
    rules = CallsiteRules(resolved.policy.callsites)
    found = {os.path.abspath(file.path): file for root in roots for file in search(root, workspace, rules)}
    files = sorted(found.values(), key=lambda file: file.path)
    states = Counter(site.state for file in files for site in file.sites)
    if json:
        _write_callsites_json(files, states)
    else:
        _write_callsites(files, states, all_sites)
    if not files:
        notice("found no Python, JavaScript or TypeScript there, so nothing was checked.")
    return 1 if states["missing"] else CannotDecide.exit_code if any(file.undecided for file in files) else 0


def _parse_source_path(value: str) -> Path:
    from ..audit.callsites.scan import GRAMMARS, detect_grammar

    path = Path(os.path.expanduser(value))
    try:
        os.stat(os.path.expanduser(value))
    except OSError as error:
        raise UsageError(f'cannot search "{value}": {error.strerror}', hint="Name a source file or a folder.") from None
    if not path.is_dir() and detect_grammar(path) is None:
        raise UsageError(
            f"{value} is not a kind of file that can be searched", hint=f"Name one of: {', '.join(GRAMMARS)}."
        )
    return path


def _find_workspace(root: Path) -> Path:
    """Return the folder whose supervisor.toml applies. Never a subfolder: only the root's file is protected."""
    here, real = Path.cwd(), Path(os.path.realpath(root))
    return real if real.is_dir() and not real.is_relative_to(here) else here


def _write_callsites_json(files: list["FileSearchResult"], states: Counter[str]) -> None:
    sites = [
        {"file": to_journal_value(file.path), **vars(site), "state": site.state}
        for file in files
        for site in file.sites
    ]
    unread = [
        {"file": to_journal_value(file.path), "why": file.problem, "undecided": file.undecided}
        for file in files
        if file.problem
    ]
    counts = {state: states[state] for state in ("identified", "turnless", "missing")}
    write_json(
        {"files": len(files), "read": len(files) - len(unread), "count": len(sites), **counts}
        | {"sites": sites, "unread": unread}
    )


def _write_callsites(files: list["FileSearchResult"], states: Counter[str], all_sites: bool) -> None:
    lines = [
        f"{file.path}:{site.line}: {text.shorten(site.call, 100)} {_describe_site(site)}"
        for file in files
        for site in file.sites
        if all_sites or site.state == "missing"
    ]
    unread = [file for file in files if file.problem]
    for file in unread:
        status = "cannot be checked" if file.undecided else "skipped: it uses no known model client"
        lines.append(f"{file.path}: {status}: {file.problem}")
    lines.append(
        f"{text.count(states.total(), 'call site')}: {states['identified']:,} with an id, {states['turnless']:,} "
        f"marked TURNLESS, {states['missing']:,} with neither; read {len(files) - len(unread):,} of "
        f"{text.count(len(files), 'file')}"
    )
    if states["missing"]:
        lines.append("Pass a trace, run or conversation id, or say why not in a comment above: TURNLESS: <why>")
    if any(file.undecided for file in unread):
        lines.append("Fix the files that cannot be checked, or leave them out with --ignore PATTERN")
    write_lines(*lines)


def _describe_site(site: "CallSite") -> str:
    if site.id or not site.turnless:
        return f"passes {text.shorten(site.id or 'no id', 100)}"
    return f"is marked TURNLESS: {text.shorten(site.turnless, 100)}"
