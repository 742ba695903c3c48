from contextlib import closing
from typing import Annotated

import typer

from ..console import notice
from .shared import JsonOption, RunArgument, opened, write_json


def diff(
    run: RunArgument = "last",
    start: Annotated[str | None, typer.Option("--from", metavar="SEQ", help="From the tree of this step.")] = None,
    at: Annotated[str | None, typer.Option(metavar="SEQ", help="To the tree of this step.")] = None,
    json: JsonOption = False,
) -> None:
    """Print what changed during the agent's turn, or between two steps, as a patch.

    \b
    Examples:
      supervisor diff last > agent.patch
      supervisor diff last --from 40 --at 57
    """
    from ..journal.values import plain
    from ..outcome.facts import by_kind
    from ..replay.contents import open_store
    from ..replay.history import changes_between, parse_step, safe_path
    from .patches import write_patch

    with opened(run) as (home, folder, facts):
        changes = facts.changes
        if start is not None or at is not None:
            last = (facts.after or facts.last).seq if at is None else parse_step(at, facts, "--at")
            changes = changes_between(folder, parse_step(start or "start", facts, "--from"), last)
        for path in changes:
            safe_path(plain(path))
        if json:
            write_json(plain(by_kind(changes)))
        elif not changes:
            notice("nothing changed")
        else:
            with closing(open_store(folder, home)) as store:
                why = "pruned" if folder.pruned.exists() else "not in the export" if store.foreign else None
                write_patch(changes, store, why_missing=why)
