"""A row of the summary is a label and a sentence. Both are made printable when they are shown."""

from .. import text
from ..journal.chain import Entry
from ..outcome.facts import Facts

Row = tuple[str, str]
LINE_WIDTH = 100


def names(paths: list[bytes]) -> str:
    return text.some([text.shorten(text.printable(path), 60) for path in paths])


def entries(facts: Facts, type: str) -> list[Entry]:
    return [entry for entry in facts.context if entry.type == type]
