"""What the guards refused, where that may be why things went wrong."""

import os
import shlex
from collections.abc import Iterator

from .. import text
from ..journal.values import Json, name_text
from ..outcome.facts import Facts
from ..outcome.rules import Judgement
from .rows import Row, entries

MOST_SHOWN = 3


def refusals(facts: Facts, judgement: Judgement) -> Iterator[Row]:
    if judgement.outcome not in ("failed", "void") and (not facts.agent or facts.agent.data["code"] == 0):
        return
    # One for each grant, the latest first: what was refused last is likeliest to have ended the work.
    latest = {str(data["allow"] or data["target"]): data for data in (e.data for e in entries(facts, "guard.denied"))}
    shown = list(latest.values())[::-1]
    yield from (("refused", _sentence(data)) for data in shown[:MOST_SHOWN])
    if len(shown) > MOST_SHOWN:
        yield "refused", f"and {len(shown) - MOST_SHOWN} more, as guard.denied in the journal"


def _sentence(data: Json) -> str:
    act = "a write to" if data["action"] == "write" else "a connection to"
    said = f"{act} {text.shorten(_tilde(name_text(data['target'])), 100)}"
    if data["allow"] is None:
        return said + (", which is protected" if data["protected"] else "")
    path = name_text(data["allow"])
    first = "" if os.path.lexists(path) else "Create it, then allow"
    return f"{said}. {first or 'Allow'} it with --allow-write {_tilde(path, quoted=True)}"


def _tilde(path: str, *, quoted: bool = False) -> str:
    home = os.path.realpath(os.path.expanduser("~")) + "/"
    start, rest = ("~/", path.removeprefix(home)) if path.startswith(home) else ("", path)
    return start + (shlex.quote(rest) if quoted else rest)
