import os
from contextlib import closing

from .. import text
from ..console import notice
from .shared import JsonOption, RunArgument, opened, paint, write_json

COLOURS = {b"diff": "bold", b"--- ": "bold", b"+++ ": "bold", b"@@": "cyan", b"+": "green", b"-": "red"}


def diff(run: RunArgument = "last", json: JsonOption = False) -> None:
    """Print what changed during the agent's turn, as a patch.

    \b
    Example:
      supervisor diff last > agent.patch
    """
    from ..journal.values import plain
    from ..outcome.facts import by_kind
    from ..replay.patch import Patch
    from ..store.reader import Store

    with opened(run) as (home, _, facts):
        if json:
            write_json(plain(by_kind(facts.changes)))
            return
        if not facts.changes:
            notice("nothing changed")
            return
        on_screen = os.isatty(1)
        with closing(Store(home.store)) as store, open(1, "wb", closefd=False) as out:
            patch = Patch(facts.changes, store, binary=not on_screen)
            for line in patch:
                out.write(_for_screen(line) if on_screen else line)
        for path, why in patch.left_out.items():
            notice(f"not in the patch: {text.printable(path)} ({why})")
        if patch.left_out:
            shown = len(facts.changes) - len(patch.left_out)
            notice(f"showed {shown:,} of {text.count(len(facts.changes), 'changed path')}")


def _for_screen(line: bytes) -> bytes:
    colour = next((colour for start, colour in COLOURS.items() if line.startswith(start)), None)
    return paint("\t".join(map(text.printable, line[:-1].split(b"\t"))), colour, 1).encode() + b"\n"
