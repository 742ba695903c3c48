import os
from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from .. import text
from ..console import say
from ..errors import UsageError
from .again import EnvOption, HostOption, PolicyOption, Texts, subject_of
from .shared import JsonOption, RunArgument, opened, paint, pattern_flags, write, write_json, write_paths, write_rows


def replay(
    run: RunArgument = "last",
    at: Annotated[str | None, typer.Option(metavar="SEQ", help="A step, start or end; the last to list.")] = None,
    start: Annotated[str | None, typer.Option("--from", metavar="SEQ", help="The first step to list.")] = None,
    path: Annotated[Texts, typer.Option(metavar="PATTERN", help="List only changes to these paths.")] = None,
    failures: Annotated[bool, typer.Option("--failures", help="List only what failed.")] = False,
    everything: Annotated[bool, typer.Option("--all", help="Fold and shorten nothing.")] = False,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on until the run ends.")] = False,
    to: Annotated[str | None, typer.Option(metavar="DIR", help="Build the tree of --at in a new folder.")] = None,
    rerun: Annotated[bool, typer.Option("--rerun", help="Run the command of --at again, on a copy.")] = False,
    timeout: Annotated[str | None, typer.Option(metavar="DURATION", help="For --rerun; else 1h.")] = None,
    policy: PolicyOption = None,
    env: EnvOption = None,
    allow_host: HostOption = None,
    json: JsonOption = False,
) -> int:
    """Print a run's timeline, build its tree at a step, or run a step again.

    With --to it exits 1 if a stored file could not be built, and with --rerun if the result differs.

    \b
    Examples:
      supervisor replay last --failures
      supervisor replay last --at 57 --to /tmp/step57
      supervisor replay last --at 57 --rerun
    """
    listing = start is not None or path or failures or everything or follow
    if sum(map(bool, (listing, to is not None, rerun))) > 1:
        raise UsageError("--to, --rerun and the flags of the timeline each ask for something else. Give one kind.")
    if not rerun and (timeout or policy or env or allow_host):
        raise UsageError("--timeout, --policy, --env and --allow-host are for --rerun. Add it, or leave them out.")
    if rerun:
        if at is None:
            raise UsageError("--rerun needs the command's step: --at SEQ. supervisor replay lists them.")
        return _rerun(run, at, timeout or "1h", policy, env, allow_host, json)
    if to is not None:
        return _build(run, at or "end", Path(os.path.expanduser(to)), json)

    from ..patterns import Patterns
    from ..replay.history import parse_step
    from .timeline import Printer, View

    paths = Patterns(pattern_flags(path, "--path"))
    with opened(run) as (home, folder, facts):
        first = 0 if start is None else parse_step(start, facts, "--from")
        last = None if at is None else parse_step(at, facts, "--at")
        if last is not None and first > last:
            raise UsageError(f"--from {first} lies after --at {last}. Swap them.")
        Printer(folder, facts, View(first, last, paths, failures, everything, json)).print(home, follow=follow)
    return 0


def _build(run: str, at: str, target: Path, json: bool) -> int:
    from ..journal.values import plain
    from ..replay.building import build, make_empty_folder
    from ..replay.contents import open_store
    from ..replay.history import History, parse_step

    with opened(run) as (home, folder, facts), closing(open_store(folder, home)) as store:
        seq = parse_step(at, facts, "--at")
        tree = History(folder, store).tree_at(seq)
        make_empty_folder(target)
        built = build(tree, folder, store, target)
    if json:
        absent = [{"path": path, "why": why} for path, why in built.absent.items()]
        counts = {"restored": built.restored, "files": built.files, "absent": absent}
        write_json(plain({"run": facts.run, "seq": seq, "tree": tree.digest(), "path": target.absolute()} | counts))
    else:
        counted = f"restored {built.restored:,} of {text.count(built.files, 'file')}"
        write(f"{counted} as of step {seq} in {text.printable(str(target))}\n")
        write_rows([("tree", f"{tree.digest()[:16]}, as the journal has it")])
        write_paths("absent", built.absent)
    return 1 if built.faults else 0


def _rerun(run: str, at: str, timeout: str, policy: Texts, env: Texts, hosts: Texts, json: bool) -> int:
    from ..journal.values import plain
    from ..policy.values import parse_duration
    from ..replay.events import status
    from ..replay.history import parse_step
    from ..rerun.step import rerun

    try:
        seconds = parse_duration(timeout)
    except ValueError as error:
        raise UsageError(f"--timeout: {error}.") from None
    unfinished = bytearray()

    def show(_: object, data: bytes) -> None:
        unfinished.extend(data)
        cut = len(unfinished) if not data or len(unfinished) > 4096 else unfinished.rfind(b"\n") + 1
        if cut:
            say("\n".join(f"| {line}" for line in text.as_lines(bytes(unfinished[:cut])).splitlines()))
            del unfinished[:cut]

    with subject_of(run, policy, env, hosts) as subject:
        done = rerun(subject, parse_step(at, subject.facts, "--at"), seconds, show)
        show(None, b"")
        command = done.command
        if json:
            found = {
                "run": subject.facts.run,
                "command": command.start.seq,
                "argv": command.argv,
                "same": done.agrees,
                "status": {"recorded": command.status, "now": done.status, "same": done.status_agrees},
                "timed_out": done.timed_out,
                "agreeing": done.agreeing,
                "differing": [{"path": path, "how": how} for path, how in done.differing.items()],
                "absent": [{"path": path, "why": why} for path, why in done.absent.items()],
            }
            write_json(plain(found))
            return 0 if done.agrees else 1
        word = paint("SAME", "green", 1) if done.agrees else paint("DIFFERENT", "red", 1)
        write(f"{word}  step {command.start.seq}: {text.shorten(text.command_line(command.argv), 200)}\n")
        was = "the record has none" if done.status_agrees is None else f"{status(command.status)} in the record"
        paths = len(done.agreeing) + len(done.differing)
        write_rows(
            [
                ("status", f"{'ran out of time' if done.timed_out else status(done.status)} now; {was}"),
                ("changes", f"{len(done.agreeing):,} of {paths:,} as recorded" if paths else "none, as recorded"),
            ]
        )
    write_paths("differs", done.differing)
    write_paths("absent", done.absent)
    if not done.agrees:
        shared = "; other commands changed files while it ran" if command.overlapped else ""
        write_rows([("note", f"input, redirections, variables and .git are not recorded{shared}")])
    return 0 if done.agrees else 1
