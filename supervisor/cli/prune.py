"""The commands `prune`, `pin` and `unpin`."""

from pathlib import Path
from typing import Annotated

import typer

from .. import text
from ..errors import UsageError
from ..journal.values import name_text
from ..state_dir import StateDir
from .common import JsonOption, Texts, command_settings, parse_flag, write, write_journal_json, write_lines, write_rows

LocalRunArgument = Annotated[str, typer.Argument(metavar="RUN", help='An id, the start of one, or "last".')]


def prune(
    runs: Annotated[Texts, typer.Argument(metavar="[RUN]...", help="These runs, whatever their age.")] = None,
    older_than: Annotated[str | None, typer.Option(metavar="DURATION", help="Runs started before this: 30d.")] = None,
    keep: Annotated[int | None, typer.Option(metavar="N", min=0, help="All but the newest N runs.")] = None,
    max_size: Annotated[str | None, typer.Option(metavar="SIZE", help="The oldest, until the rest fit: 20GiB.")] = None,
    records: Annotated[bool, typer.Option("--records", help="Remove their journals and verdicts too.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", "-n", help="Say what would go.")] = False,
    json: JsonOption = False,
) -> None:
    """Drop the stored contents and the output of old runs. They still verify, but cannot be rebuilt.

    A run goes if it is past any limit that is given. Runs that are pinned or not sealed always stay. The private
    caches and agents' sessions of a workspace go if it is gone, or has had no run within --older-than.

    \b
    Example:
      supervisor prune --older-than 30d --max-size 20GiB --dry-run
    """
    from ..backends.private_dirs import remove_unused
    from ..policy.types import parse_duration, parse_size
    from ..replay import prune as pruning
    from ..runs.lookup import find_run

    seconds = None if older_than is None else parse_flag(older_than, parse_duration, "--older-than")
    size = None if max_size is None else parse_flag(max_size, parse_size, "--max-size")
    if seconds is keep is size is None and not runs:
        raise UsageError("say which runs go: --older-than 30d, --keep 100, --max-size 20GiB, or their ids.")
    home = StateDir(command_settings().home)
    named = frozenset(pruning.require_local(find_run(run, home), home).path.name for run in runs or ())
    done = pruning.prune(home, pruning.RetentionLimits(seconds, keep, size, named), records=records, dry_run=dry_run)
    awaited = [Path(name_text(start.data.workspace)) for start in pruning.list_unfinished(home)]
    private, private_bytes = remove_unused(home.path, seconds, awaited, dry_run=dry_run)
    done.freed += private_bytes
    if json:
        write_journal_json(vars(done) | {"private": private, "records": records, "dry_run": dry_run})
        return
    verb, freed = ("would prune", "free") if dry_run else ("pruned", "freed")
    write(f"{verb} {len(done.pruned):,} of {text.count(done.runs, 'run')} and {freed} {text.size(done.freed)}\n")
    rows = [
        ("runs", text.join_first(done.pruned, 4)),
        ("undo", text.join_first(done.undos)),
        ("unsealed", done.unsealed and f"{text.join_first(done.unsealed)}: left alone"),
        (
            "copies",
            done.unapplied and f"{text.join_first(done.unapplied)}: left alone until supervisor apply or discard",
        ),
        ("pinned", done.pinned and f"{text.join_first(done.pinned)}: left alone until supervisor unpin RUN"),
        ("awaited", done.awaited and f"{text.join_first(done.awaited)}: the record stays for a job that is to follow"),
        ("private", private and f"caches and agents' sessions of {text.join_first(private)}"),
        ("kept", done.pruned and not records and "their journals and verdicts; --records removes those too"),
        ("left", done.left and f"could not remove {text.join_first(done.left)}"),
    ]
    if done.damaged:
        rows += [
            ("damaged", f"{text.join_first(done.damaged)}: part of the record or of its contents cannot be read"),
            ("", "a damaged run may need anything in the store, so all stored contents stay"),
            ("next", "supervisor verify --all --deep says what is damaged. Copy that back from a backup,"),
            ("", f"or give up the contents with: supervisor prune {' '.join(done.damaged[:20])}"),
        ]
    write_rows((label, str(value)) for label, value in rows if value)


def pin(run: LocalRunArgument = "last", json: JsonOption = False) -> None:
    """Keep a run whole, whatever limits prune is given.

    \b
    Example:
      supervisor pin last
    """
    _set_pinned(run, json, pinned=True)


def unpin(run: LocalRunArgument = "last", json: JsonOption = False) -> None:
    """Let prune drop a pinned run again.

    \b
    Example:
      supervisor unpin last
    """
    _set_pinned(run, json, pinned=False)


def _set_pinned(run: str, json: bool, *, pinned: bool) -> None:
    from ..replay.prune import require_local, set_pinned
    from ..runs.lookup import find_run

    home = StateDir(command_settings().home)
    folder = require_local(find_run(run, home), home)
    name, changed = folder.path.name, set_pinned(folder, home, pinned=pinned)
    if json:
        write_journal_json({"run": name, "pinned": pinned, "changed": changed, "pruned": folder.pruned.exists()})
    elif not pinned:
        write_lines(f"{name} is no longer pinned" if changed else f"{name} was not pinned")
    else:
        kept = "its journal and verdict, but its contents were pruned before" if folder.pruned.exists() else "all of it"
        write_lines(f"{name} {'is' if changed else 'was already'} pinned: prune keeps {kept}")
