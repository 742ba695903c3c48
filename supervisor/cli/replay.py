"""The commands `replay` and `bisect`, which work on the recorded trees of a run."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from .. import text
from ..console import notice, write_stderr
from ..errors import UsageError
from ..journal.values import from_name
from . import common
from .common import JsonOption, RunArgument, Texts, write, write_journal_json, write_lines, write_paths, write_rows

if TYPE_CHECKING:
    from ..rerun.bisect import Bisection, TreeResult
    from ..rerun.environment import RerunSource

PolicyOption = Annotated[Texts, typer.Option(metavar="NAME|FILE", help="A preset or policy file for the sandbox.")]
EnvOption = Annotated[Texts, typer.Option(metavar="NAME[=VALUE]", help="Pass a variable into the sandbox.")]
HostOption = Annotated[Texts, typer.Option(metavar="HOST[:PORT]", help="Let the sandbox reach this host.")]


@contextmanager
def _open_for_rerun(run: str, policies: Texts, env: Texts, hosts: Texts) -> Iterator["RerunSource"]:
    """Open a run whose commands are to run again, with the sandbox settings that the flags give."""
    from ..policy.load import validate_layer
    from ..rerun.environment import RerunSource
    from ..verdict.verify import is_own_run

    given = ({"sandbox": {"env": env}} if env else {}) | ({"network": {"allow": hosts}} if hosts else {})
    flags = validate_layer(given, "", {"sandbox.env": "--env", "network.allow": "--allow-host"})
    with common.open_run_and_store(run) as (home, folder, facts, store):
        common.refuse_saved_workspace(folder, home)
        ours = is_own_run(folder, home)
        if not ours:
            notice("this run was not signed with your key, so its commands run under your policy instead of its own.")
        yield RerunSource(folder, facts, store, ours, common.command_settings(), policies or [], flags)


def replay(
    run: RunArgument = "last",
    at: Annotated[
        str | None,
        typer.Option(
            metavar="SEQ",
            help='A step number, "start" or "end": the last step to list, or the step for --to and --rerun.',
        ),
    ] = None,
    start: Annotated[str | None, typer.Option("--from", metavar="SEQ", help="The first step to list.")] = None,
    path: Annotated[Texts, typer.Option(metavar="PATTERN", help="List only changes to these paths.")] = None,
    failures: Annotated[bool, typer.Option("--failures", help="List only what failed.")] = False,
    everything: Annotated[bool, typer.Option("--all", help="Show every step, and shorten nothing.")] = False,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Keep printing until the run ends.")] = False,
    to: Annotated[
        str | None, typer.Option(metavar="DIR", help="Write the files, as they were at step --at, to a new folder.")
    ] = None,
    rerun: Annotated[
        bool, typer.Option("--rerun", help="Run the command of step --at again, in a copy of the workspace.")
    ] = False,
    timeout: Annotated[str | None, typer.Option(metavar="DURATION", help="For --rerun; else 1h.")] = None,
    policy: PolicyOption = None,
    env: EnvOption = None,
    allow_host: HostOption = None,
    json: JsonOption = False,
) -> int:
    """Print a run's timeline, get its files as they were at a step, or run a step again.

    With --to it exits 1 if a stored file could not be written, and with --rerun if the result differs.

    \b
    Examples:
      supervisor replay last --failures
      supervisor replay last --at 57 --to /tmp/step57
      supervisor replay last --at 57 --rerun
    """
    listing = start is not None or path or failures or everything or follow
    if sum(map(bool, (listing, to is not None, rerun))) > 1:
        raise UsageError(
            "--to, --rerun and the flags that filter the timeline cannot be combined", hint="Use only one of the three."
        )
    if not rerun and (timeout or policy or env or allow_host):
        raise UsageError(
            "--timeout, --policy, --env and --allow-host need --rerun", hint="Add --rerun, or leave them out."
        )
    if rerun:
        if at is None:
            raise UsageError(
                "--rerun needs the step of the command to run",
                hint="Add --at SEQ. To list the steps: supervisor replay RUN",
            )
        return _rerun_step(run, at, timeout or "1h", policy, env, allow_host, json)
    if to is not None:
        return _check_out_step(run, "end" if at is None else at, Path(os.path.expanduser(to)), json)

    from ..gitignore import Patterns
    from ..replay.history import parse_step
    from .render import TimelineOptions, TimelinePrinter

    paths = Patterns(common.parse_patterns(path, "--path"))
    with common.open_run(run) as (home, folder, facts):
        first = 0 if start is None else parse_step(start, facts, "--from")
        last = None if at is None else parse_step(at, facts, "--at")
        if last is not None and first > last:
            raise UsageError(f"--from {first} is after --at {last}", hint="Swap them.")
        options = TimelineOptions(first, last, paths, failures, everything, json)
        TimelinePrinter(folder, facts, options).print(home, follow=follow)
    return 0


def _check_out_step(run: str, at: str, target: Path, json: bool) -> int:
    from ..replay.checkout import check_out_tree, make_empty_folder
    from ..replay.history import History, parse_step

    with common.open_run_and_store(run) as (_, folder, facts, store):
        seq = parse_step(at, facts, "--at")
        tree = History(folder, store).tree_at(seq)
        make_empty_folder(target)
        built = check_out_tree(tree, folder, store, target)
    if json:
        counts = {"restored": built.restored, "files": built.files, "absent": common.reasons_json(built.absent)}
        write_journal_json({"run": facts.run, "seq": seq, "tree": tree.digest(), "path": target.absolute()} | counts)
    else:
        counted = f"restored {built.restored:,} of {text.count(built.files, 'file')}"
        write_lines(f"{counted} to {target}, as they were at step {seq}")
        write_rows([("tree", f"{tree.digest()[:16]}, as recorded in the journal")])
        write_paths("absent", built.absent)
    return 1 if built.faults else 0


def _rerun_step(run: str, at: str, timeout: str, policy: Texts, env: Texts, hosts: Texts, json: bool) -> int:
    from ..journal.entries import dump
    from ..policy.types import parse_duration
    from ..replay.history import parse_step
    from ..replay.timeline import describe_exit
    from ..rerun.step import rerun

    seconds = common.parse_flag(timeout, parse_duration, "--timeout")
    pending = bytearray()

    def echo_output(_: object, data: bytes) -> None:
        pending.extend(data)
        cut = len(pending) if not data or len(pending) > 4096 else pending.rfind(b"\n") + 1
        if cut:
            write_stderr("\n".join(f"| {line}" for line in text.plain_output(bytes(pending[:cut])).splitlines()))
            del pending[:cut]

    with _open_for_rerun(run, policy, env, hosts) as subject:
        done = rerun(subject, parse_step(at, subject.facts, "--at"), seconds, echo_output)
        echo_output(None, b"")
        command = done.command
        if json:
            found = {
                "run": subject.facts.run,
                "command": command.start.seq,
                "argv": command.argv,
                "same": done.agrees,
                "status": {"recorded": dump(command.status), "now": dump(done.status), "same": done.status_agrees},
                "timed_out": done.timed_out,
                "agreeing": done.agreeing,
                "differing": [{"path": path, "how": how} for path, how in done.differing.items()],
                "absent": common.reasons_json(done.absent),
            }
            write_journal_json(found)
            return 0 if done.agrees else 1
        word = common.colourize("SAME", "green", 1) if done.agrees else common.colourize("DIFFERENT", "red", 1)
        write(f"{word}  step {command.start.seq}: {text.shorten(text.command_line(command.argv), 200)}\n")
        was = (
            "no exit status was recorded"
            if done.status_agrees is None
            else f"{describe_exit(command.status)} in the record"
        )
        paths = len(done.agreeing) + len(done.differing)
        now = "ran out of time" if done.timed_out else describe_exit(done.status)
        changes = f"{len(done.agreeing):,} of {paths:,} as recorded" if paths else "none, as recorded"
        write_rows([("status", f"{now} now; {was}"), ("changes", changes)])
    write_paths("differs", done.differing)
    write_paths("absent", done.absent)
    if not done.agrees:
        shared = "; other commands changed files while it ran" if command.overlapped else ""
        write_rows([("note", f"input, redirections, variables and .git are not recorded{shared}")])
    return 0 if done.agrees else 1


def bisect(
    run: RunArgument = "last",
    check: Annotated[Texts, typer.Option(metavar="NAME", help="Only this one of the run's checks.")] = None,
    contract: Annotated[Texts, typer.Option(metavar="CMD", help="A check to use instead of the run's own.")] = None,
    every: Annotated[
        bool, typer.Option("--every", help="Test every recorded version of the files, however many there are.")
    ] = False,
    policy: PolicyOption = None,
    env: EnvOption = None,
    allow_host: HostOption = None,
    json: JsonOption = False,
) -> None:
    """Find the step that broke the checks. They run in the sandbox, on copies of the recorded files.

    Exits 0 with an answer, and 3 if the checks give a different result on a copy than they gave in the run.

    \b
    Examples:
      supervisor bisect last
      supervisor bisect last --contract "pytest -q tests/test_counter.py"
    """
    from ..policy.schema import CheckSpec
    from ..rerun.bisect import Bisector, recorded_checks

    if check and contract:
        raise UsageError(
            "--check picks one of the run's checks, and --contract replaces them", hint="Give one of the two."
        )
    if not all(command.strip() for command in contract or ()):
        raise UsageError("--contract: it is empty", hint='Give a command, as in --contract "pytest -q"')
    with _open_for_rerun(run, policy, env, allow_host) as subject:
        lines = enumerate(contract or (), 1)
        given = [CheckSpec(name=f"check-{number}", run=line, env=tuple(env or ())) for number, line in lines]
        checks = given or recorded_checks(subject, check or [], env or [])
        bisector = Bisector(subject, checks, lambda trial: notice(f"step {trial.seq}: {_describe_trial(trial)}"))
        found = bisector.run(as_recorded=not given, every=every)
        (_write_bisection_json if json else _write_bisection)(subject, found)


def _describe_trial(trial: "TreeResult") -> str:
    if trial.check is None:
        return "passed"
    return f"{trial.check} {trial.status}" + (f" ({trial.reason})" if trial.reason else "")


def _write_bisection_json(subject: "RerunSource", found: "Bisection") -> None:
    from ..replay.history import changes_between
    from ..replay.patch import Patch

    changes = changes_between(subject.folder, found.last_good or 0, found.first_bad or 0)
    result = {
        "run": subject.facts.run,
        "result": found.result,
        "first_bad": found.first_bad,
        "last_good": found.last_good,
        "check": found.failure and found.failure.check,
        "command": found.command and found.command.seq,
        "argv": found.command and found.command.data.argv,
        "paths": sorted(changes),
        "diff": b"".join(Patch(changes, subject.store, binary=True)),
        "trees": found.trees,
        "tested": [trial._asdict() for trial in found.trials],
        "untested_after": found.untested_after,
        "absent": common.reasons_json(found.absent),
    }
    write_journal_json(result)


def _write_bisection(subject: "RerunSource", found: "Bisection") -> None:
    from ..outcome.rules import judge
    from ..replay.history import changes_between
    from .render import write_patch

    facts, rows = subject.facts, []
    if found.result == "broke":
        steps = f"at step {found.first_bad}; it last passed at step {found.last_good}"
        write(f"{common.colourize('BROKE', 'red', 1)} {steps}\n")
        if command := found.command:
            line = text.command_line(map(from_name, command.data.argv))
            rows.append(("command", f"{text.shorten(line, 200)} (step {command.seq})"))
        else:
            rows.append(("command", "unknown: the command was not traced, or the change came from outside the run"))
    elif found.result == "never-passed":
        write(
            f"{common.colourize('NEVER PASSED', 'red', 1)}: the checks failed at the start, and at every step tested\n"
        )
    else:
        write(f"{common.colourize('NOT BROKEN', 'green', 1)}: the checks pass on the run's final files\n")
        if facts.end and (reasons := judge(facts).reasons):
            why = text.join_first([f"{reason.code} at step {reason.seq}" for reason in reasons])
            rows.append(("but", f"the run is {facts.end.data.outcome}: {why}"))
    if found.failure:
        rows.append(("check", _describe_trial(found.failure)))
    skipped = (
        f"; {found.untested_after:,} later ones were skipped (--every tests them all)" if found.untested_after else ""
    )
    rows.append(("tested", f"{len(found.trials):,} of {text.count(found.trees, 'version')} of the files{skipped}"))
    if found.redirected and found.result == "never-passed":
        note = (
            "on a host without namespaces, each copy is at a different path, so a check that uses the workspace's "
            "path fails"
        )
        rows.append(("note", note))
    if found.last_good is not None:
        rows.append(("next", f"supervisor restore {facts.run} --at {found.last_good}"))
    write_rows(rows)
    write_paths("absent", found.absent)
    if found.last_good is not None and found.first_bad is not None:
        write("\n")
        write_patch(changes_between(subject.folder, found.last_good, found.first_bad), subject.store, readable=True)
