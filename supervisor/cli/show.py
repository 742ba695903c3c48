"""The commands that read a run: `show`, `report`, `diff` and `logs`."""

import os
import select
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from .. import text
from ..console import notice
from ..errors import Altered, UsageError
from ..fs import atomic_writer
from ..journal.values import name_text, parse_timestamp, to_journal_value
from ..state_dir import RunFolder, StateDir
from . import common
from .common import JsonOption, RunArgument, colourize, option, write, write_json, write_rows

if TYPE_CHECKING:
    from ..journal.entries import ContractDeclare
    from ..outcome.facts import Changes, Facts
    from ..runs.pending import PendingJob
    from ..store.reader import Store
    from ..tree.tree import Version

    Files = dict[bytes, Version]

FORMATS = ("html", "markdown", "json")
FORMAT_BY_SUFFIX = {"md": "markdown", "markdown": "markdown", "json": "json"}
MAX_PENDING_BYTES = 4096


def show(run: RunArgument = "last", json: JsonOption = False) -> None:
    """Show a run's outcome, the reasons for it, and what to do next.

    \b
    Example:
      supervisor show last
    """
    from ..outcome.facts import MALFORMED
    from ..runs.lookup import find, read_if_queued, state_of
    from ..verdict.report import run_json
    from .render import format_summary

    found = find(run, home := StateDir(common.command_settings().home))
    if not isinstance(found, RunFolder):
        return _show_receipt(found, json)
    common.refresh_slurm_jobs(home, found.path.name)
    if queued := read_if_queued(found):
        try:
            return _show_queued(queued, found, json)
        except MALFORMED:
            raise UsageError(
                f"{found.pending} is damaged", hint=f"To drop the job: supervisor stop {queued.run}"
            ) from None
    with common.open_run(found) as (home, folder, facts):
        common.refuse_saved_workspace(folder, home)
        state = state_of(folder, facts)
        if json:
            return write_json(run_json(facts, state, folder))
        write(format_summary(facts, state, folder, fd=1, in_full=True) + "\n")
        return write_rows(_wait_rows(folder) if state == "waiting" else [])


def _wait_rows(folder: RunFolder) -> list[tuple[str, str]]:
    from ..daemon.control import explain_wait

    reason = explain_wait(folder, StateDir(folder.path.parent.parent))
    return [("waits", f"for {reason}")] if reason else []


def _show_queued(queued: "PendingJob", folder: RunFolder, json: bool) -> None:
    from ..daemon.client import warn_if_jobs_cannot_start
    from ..summary import queued_rows
    from ..verdict.report import run_json

    if json:
        write_json(run_json(queued.facts, "queued", folder))
    else:
        waited = text.duration(time.time() - parse_timestamp(queued.since))
        write(f"{colourize('QUEUED', 'bold', 1)}  {queued.run}   {waited}\n")
        pinned = [("pinned", "prune will keep it")] * folder.pinned.exists()
        write_rows([*_wait_rows(folder), *queued_rows(queued), *pinned])
    warn_if_jobs_cannot_start(StateDir(folder.path.parent.parent), [queued.run])


def _show_receipt(path: Path, json: bool) -> None:
    from ..outcome.facts import MALFORMED
    from ..verdict.acceptance import parse_acceptance, to_json
    from ..verdict.receipt import read_receipt
    from ..verdict.verify import unverified_predicate

    receipt = read_receipt(path)
    if receipt.verdict is None:
        raise UsageError(
            f"{path} is a verify-proof receipt, which has no verdict to show",
            hint=f"Check it with: supervisor verify {path}",
        )
    predicate = unverified_predicate(receipt.verdict)
    acceptance = parse_acceptance(receipt.acceptance, receipt.verdict) if receipt.acceptance else None
    if json:
        more = {"state": "done", "path": to_journal_value(path), "changes": None, "findings": None}
        write_json(predicate | more | {"acceptance": to_json(acceptance)})
        return
    try:
        rows = [
            *([("accepted", str(acceptance))] if acceptance else ()),
            *((str(check["name"]), str(check["status"])) for check in predicate["checks"]),
            *(("reason", f"{reason['code']} at step {reason['seq']}") for reason in predicate["reasons"][:5]),
            ("guards", ", ".join(predicate["guards"]) or "none"),
            *([("stamped", "it has a time stamp")] if receipt.stamp else ()),
            ("next", f"this {receipt.kind} was not verified. To verify it: supervisor verify {text.path(path)}"),
        ]
        outcome = colourize(text.printable(predicate["outcome"].upper()), "bold", 1)
        write(f"{outcome}  {text.printable(predicate['run'])}\n")
    except MALFORMED:
        raise UsageError(
            f"{path} is damaged: required fields of the verdict are missing or invalid",
            hint=f"Check it with: supervisor verify {path}",
        ) from None
    write_rows(rows)


def report(
    run: RunArgument = "last",
    output: Annotated[
        str | None, option("FILE", "The file to write, or - for standard output.", "--output", "-o")
    ] = None,
    format: Annotated[
        str | None, option("html|markdown|json", "The format. Default: chosen by the file's extension, or html.")
    ] = None,
    json: JsonOption = False,
) -> None:
    """Write a run's report as one HTML file that works offline, or as markdown for a pull request.

    \b
    Examples:
      supervisor report last -o run.html
      supervisor report last --format markdown | gh pr comment --body-file -
    """
    import json as jsonlib

    from ..runs.lookup import find_run
    from ..web.overview import as_usage_error
    from ..web.render import render_markdown, render_run_page
    from ..web.report import build_report

    to_file = output not in (None, "-")
    if format is not None:
        chosen = common.parse_choice(FORMAT_BY_SUFFIX.get(format.strip().lower(), format), FORMATS, "--format")
    elif json and not to_file:
        chosen = "json"
    else:
        chosen = FORMAT_BY_SUFFIX.get((output or "").rpartition(".")[2].lower(), "html")
    if output is None and chosen == "html":
        raise UsageError(
            "an HTML report needs a file to write to",
            hint="Add -o run.html, or print the report with --format markdown.",
        )
    if json and not to_file and chosen != "json":
        raise UsageError(f"--json and --format {chosen} cannot both be printed", hint="Name a file with -o.")
    home = StateDir(common.command_settings().home)
    folder = find_run(run, home)
    common.refuse_saved_workspace(folder, home)
    with as_usage_error(folder):
        described = build_report(folder, home, embed_output=chosen == "html")
        if chosen == "json":
            content = jsonlib.dumps(described).replace("\x7f", "\\u007f").encode() + b"\n"
        else:
            content = render_run_page(described) if chosen == "html" else render_markdown(described)
    if output is None or not to_file:
        return write(content)
    with common.output_file(output, home, folder) as target, atomic_writer(target) as file:
        file.write(content)
    if json:
        return common.write_journal_json({"run": described["run"], "path": target, "format": chosen})
    return notice(f"wrote {output}")


def diff(
    run: RunArgument = "last",
    other: Annotated[str | None, typer.Argument(metavar="[RUN]", help="A second run, to compare the two.")] = None,
    start: Annotated[
        str | None, typer.Option("--from", metavar="SEQ", help="Compare from the files as they were at this step.")
    ] = None,
    at: Annotated[
        str | None, typer.Option(metavar="SEQ", help="Compare to the files as they were at this step.")
    ] = None,
    stat: Annotated[bool, typer.Option("--stat", help="Count the changed lines of each file.")] = False,
    json: JsonOption = False,
) -> None:
    """Print what a run changed, what changed between two steps, or how two runs' results differ.

    \b
    Examples:
      supervisor diff last > agent.patch
      supervisor diff last --from 40 --at 57
      supervisor diff fix-1 fix-2 --stat
    """
    from ..outcome.facts import group_changes_by_kind
    from ..replay.diffstat import count_lines, format_stat
    from ..replay.history import changes_between, open_store, parse_step, validate_path
    from ..replay.patch import Patch
    from .render import write_patch

    with ExitStack() as stack:
        runs = [stack.enter_context(common.open_run(name)) for name in ([run] if other is None else [run, other])]
        (home, folder, facts), changes = runs[0], runs[0][2].changes
        needs_contents = other is not None or stat or not json
        stores = [stack.enter_context(closing(open_store(it, home))) for _, it, _ in runs if needs_contents]
        if other is not None:
            old = _files_at(folder, facts, stores[0], start, "--from")
            changes = _changes_from(old, _files_at(*runs[1][1:], stores[1], at, "--at"))
        elif start is not None or at is not None:
            last = (facts.after or facts.last).seq if at is None else parse_step(at, facts, "--at")
            changes = changes_between(folder, parse_step("start" if start is None else start, facts, "--from"), last)
        for path in changes:
            validate_path(to_journal_value(path))
        stats = list(count_lines(Patch(changes, stores[-1], binary=False, old_store=stores[0]))) if stat else []
        if json:
            counts = [{"path": it.path, "insertions": it.insertions, "deletions": it.deletions} for it in stats]
            common.write_journal_json({**group_changes_by_kind(changes), **({"stat": counts} if stat else {})})
        elif not changes:
            notice("nothing changed" if other is None else "the two runs left the same files")
        elif stat:
            common.write_lines(*format_stat(stats))
        else:
            is_pruned, is_foreign = any(it.pruned.exists() for _, it, _ in runs), any(it.foreign for it in stores)
            why = "pruned" if is_pruned else "not in the export" if is_foreign else None
            if write_patch(changes, stores[-1], why_missing=why, old_store=stores[0]) and why is None:
                raise Altered(
                    "the patch is incomplete", hint="See what is damaged with: supervisor verify --all --deep"
                )


def _files_at(folder: RunFolder, facts: "Facts", store: "Store", step: str | None, flag: str) -> "Files":
    """Return a run's files at a step, or else as its agent left them."""
    from ..replay.history import History, parse_step

    if facts.before is None:
        raise UsageError(
            f"run {facts.run} has recorded no files to compare", hint=f"See why with: supervisor show {facts.run}"
        )
    seq = (facts.after or facts.last).seq if step is None else parse_step(step, facts, flag)
    return History(folder, store).tree_at(seq).files


def _changes_from(old: "Files", new: "Files") -> "Changes":
    from ..outcome.facts import NetChange
    from ..tree.tree import same

    changes = {path: NetChange(old.get(path), new.get(path), 0) for path in old.keys() | new.keys()}
    return {path: change for path, change in changes.items() if not same(change.before, change.after)}


def logs(
    run: RunArgument = "last",
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Keep printing until the run ends.")] = False,
    check: Annotated[str | None, option("NAME", "Print this check's output, not the agent's.")] = None,
    reruns: Annotated[
        bool,
        typer.Option(
            "--reruns", help="With --check: print the output of its extra runs, on the old tests or the old code."
        ),
    ] = False,
    raw: Annotated[bool, typer.Option("--raw", help="Do not escape control codes on a terminal.")] = False,
) -> None:
    """Print the agent's output, with secrets masked.

    \b
    Examples:
      supervisor logs last -f
      supervisor logs last --check check-1
    """
    from ..recording.output import read_output_log, reruns_output_name
    from ..runs.lookup import find_run, read_end, read_if_queued

    if reruns and (check is None or follow):
        raise UsageError(
            "--reruns needs --check NAME, and cannot be combined with --follow",
            hint="Try: supervisor logs last --check check-1 --reruns",
        )
    home = StateDir(common.command_settings().home)
    folder = find_run(run, home)
    if queued := read_if_queued(folder):
        number, attempt = _find_check_number(check, queued.contract, queued.run), 1
        notice(f"run {queued.run} is queued" + (". Its output will follow." if follow else ", so it has no output yet"))
    else:
        with common.open_run(folder) as (_, _, facts):
            number, attempt = _find_check_number(check, facts.declared, facts.run), facts.attempt
        if folder.pruned.exists():
            notice(f"the output of run {facts.run} was pruned")
    if follow:
        parts = _follow_output(folder, home, number, attempt)
    else:
        name = reruns_output_name(number, attempt) if reruns and number else _output_name(number, attempt)
        parts = iter(()) if queued else read_output_log(folder.path / name)
    write_output(parts, as_text=os.isatty(1) and not raw)
    if not queued and facts.end:
        from ..verdict.verify import check_output

        check_output(folder, facts, _output_name(number, attempt) if follow else name)
    if (end := read_end(folder)) and end.data.outcome == "not-started":
        run = folder.path.name
        notice(f"the agent of run {run} never started", hint=f"See why with: supervisor show {run}")


def _find_check_number(check: str | None, declared: "ContractDeclare", run: str) -> int | None:

    if check is None:
        return None
    names = [name_text(one.name) for one in declared.checks]
    if check not in names:
        known = f"Its checks are: {', '.join(names)}." if names else "It has none."
        raise UsageError(f'run {run} has no check "{check}"', hint=known)
    return names.index(check) + 1


def _output_name(check: int | None, attempt: int) -> str:
    from ..recording.output import AGENT_OUTPUT, check_output_name

    return AGENT_OUTPUT if check is None else check_output_name(check, attempt)


def _follow_output(folder: RunFolder, home: StateDir, check: int | None, attempt: int) -> Iterator[tuple[int, bytes]]:
    """Yield output as it is written, until the run ends. Each chunk has the count of bytes dropped before it."""
    from ..daemon.client import warn_if_jobs_cannot_start
    from ..daemon.control import follow_output
    from ..runner.recovery import seal_dead_runs
    from ..runner.wait import slurm_poller
    from ..runs.liveness import has_ended

    def is_superseded() -> bool:
        """Whether the check has started a later attempt, which has its own file."""
        return check is not None and (folder.path / _output_name(check, attempt + 1)).exists()

    def is_over() -> bool:
        if reader.poll(0):
            raise BrokenPipeError  # Otherwise we would notice the closed pipe only at the next output.
        seal_dead_runs(home, only=folder.path.name)
        ask_slurm()
        return has_ended(folder, home) or is_superseded()

    ask_slurm, reader = slurm_poller(home, folder.path.name), select.poll()
    reader.register(1, 0)
    warn_if_jobs_cannot_start(home, [folder.path.name])
    yield from follow_output(folder.path / _output_name(check, attempt), is_over)
    while is_superseded():
        attempt += 1
        yield from follow_output(folder.path / _output_name(check, attempt), is_over)


def write_output(parts: Iterable[tuple[int, bytes]], *, as_text: bool) -> None:
    """Print kept output. With `as_text`, convert whole lines, since a chunk may end inside a character."""
    pending = b""
    for dropped, data in parts:
        if dropped or not data:
            write(text.plain_output(pending))
            pending = b""
        if dropped:
            notice(f"{text.size(dropped)} of output were not kept here")
        if as_text:
            data = pending + data
            whole = data.rfind(b"\n", max(0, len(data) - MAX_PENDING_BYTES)) + 1
            whole = whole or (len(data) if len(data) > MAX_PENDING_BYTES else 0)
            data, pending = text.plain_output(data[:whole]).encode(), data[whole:]
        write(data)
    write(text.plain_output(pending))
