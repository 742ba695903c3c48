"""A row of the summary is a label and a sentence. Both are made printable when they are shown."""

from ... import text

Row = tuple[str, str]
LINE_WIDTH = 100


def names(paths: list[bytes]) -> str:
    return text.some([text.shorten(text.printable(path), 60) for path in paths])
