"""The commands `prune`, `pin` and `unpin`."""

from pathlib import Path
from typing import Annotated

import typer

from .. import text
from ..errors import UsageError
from ..journal.values import name_text
from ..state_dir import StateDir
from .common import JsonOption, Texts, command_settings, parse_flag, write, write_journal_json, write_lines, write_rows

LocalRunArgument = Annotated[str, typer.Argument(metavar="RUN", help='A run\'s id, the start of one, or "last".')]


def prune(
    runs: Annotated[Texts, typer.Argument(metavar="[RUN]...", help="Prune these runs, whatever their age.")] = None,
    older_than: Annotated[
        str | None, typer.Option(metavar="DURATION", help="Prune runs that are older than this, such as 30d.")
    ] = None,
    keep: Annotated[int | None, typer.Option(metavar="N", min=0, help="Prune all but the newest N runs.")] = None,
    max_size: Annotated[
        str | None,
        typer.Option(metavar="SIZE", help="Prune the oldest runs until the rest fit in this size, such as 20GiB."),
    ] = None,
    records: Annotated[bool, typer.Option("--records", help="Remove their journals and verdicts too.")] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", "-n", help="Show what would be pruned, and change nothing.")
    ] = False,
    json: JsonOption = False,
) -> None:
    """Free disk space by deleting the stored files and output of old runs. They still verify, but cannot be restored.

    A run is pruned if it is past any limit that you give, unless it is pinned or has no verdict yet. A workspace's
    private caches and agent sessions are deleted if it no longer exists, or has had no run within --older-than.

    \b
    Example:
      supervisor prune --older-than 30d --max-size 20GiB --dry-run
    """
    from ..backends.private_pruning import remove_unused
    from ..policy.types import parse_duration, parse_size
    from ..replay import prune as pruning
    from ..runs.lookup import find_run

    seconds = None if older_than is None else parse_flag(older_than, parse_duration, "--older-than")
    size = None if max_size is None else parse_flag(max_size, parse_size, "--max-size")
    if seconds is keep is size is None and not runs:
        raise UsageError(
            "no runs were chosen", hint="Give --older-than 30d, --keep 100, --max-size 20GiB, or the ids of runs."
        )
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
        ("running", done.unsealed and f"{text.join_first(done.unsealed)}: not pruned, since there is no verdict yet"),
        (
            "copies",
            done.unapplied
            and f"{text.join_first(done.unapplied)}: not pruned until you run supervisor apply or discard",
        ),
        ("pinned", done.pinned and f"{text.join_first(done.pinned)}: not pruned until you run supervisor unpin RUN"),
        (
            "needed",
            done.awaited
            and f"{text.join_first(done.awaited)}: the record is kept, since a queued job names it in --after",
        ),
        ("private", private and f"caches and agents' sessions of {text.join_first(private)}"),
        ("kept", done.pruned and not records and "their journals and verdicts; --records removes those too"),
        ("left", done.left and f"could not remove {text.join_first(done.left)}"),
    ]
    if done.damaged:
        rows += [
            ("damaged", f"{text.join_first(done.damaged)}: part of the record or of its contents cannot be read"),
            ("", "no stored contents were removed, since a damaged run may need any of them"),
            ("next", "supervisor verify --all --deep lists the damage. Restore those files from a backup,"),
            ("", f"or delete the damaged runs' contents with: supervisor prune {' '.join(done.damaged[:20])}"),
        ]
    write_rows((label, str(value)) for label, value in rows if value)


def pin(run: LocalRunArgument = "last", json: JsonOption = False) -> None:
    """Protect a run from prune.

    \b
    Example:
      supervisor pin last
    """
    _set_pinned(run, json, pinned=True)


def unpin(run: LocalRunArgument = "last", json: JsonOption = False) -> None:
    """Allow a pinned run to be pruned again.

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
        kept = (
            "its journal and verdict (its file contents were already pruned)" if folder.pruned.exists() else "all of it"
        )
        write_lines(f"{name} {'is' if changed else 'was already'} pinned: prune keeps {kept}")
