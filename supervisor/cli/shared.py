"""Arguments and ways of printing that several commands have."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated

import typer

from .. import log
from ..durable import write_all
from ..errors import UsageError
from ..home import Home, RunFolder

if TYPE_CHECKING:
    from ..outcome.facts import Facts
    from ..settings import Settings

RunArgument = Annotated[
    str, typer.Argument(metavar="RUN", help='An id, the start of one, "last", or the path of a run folder.')
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]

COLOURS = {"red": 31, "green": 32, "yellow": 33, "cyan": 36, "bold": 1, "dim": 2}


def settings() -> "Settings":
    from ..settings import load_settings

    loaded = load_settings()
    log.configure(loaded.log)
    return loaded


@contextmanager
def opened(run: str) -> Iterator[tuple[Home, RunFolder, "Facts"]]:
    """A run to report on. Its journal may be a stranger's, and lack what ours always have."""
    from ..outcome.facts import MALFORMED
    from ..replay.finding import find_run, read_facts

    home = Home(settings().home)
    folder = find_run(run, home)
    try:
        yield home, folder, read_facts(folder)
    except MALFORMED as error:
        log.log("error", "journal.malformed", exc_info=error)
        raise UsageError(f"{folder.journal} lacks what a run records. Check it with: supervisor verify") from None


def write(data: str | bytes) -> None:
    write_all(1, data if isinstance(data, bytes) else data.encode("utf-8", "backslashreplace"))


def write_json(value: object) -> None:
    # In ASCII, so that no name in it can act on a terminal.
    write(json.dumps(value, indent=2).replace("\x7f", "\\u007f") + "\n")


def paint(text: str, colour: str | None, fd: int) -> str:
    if colour is None or not os.isatty(fd) or os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb":
        return text
    return f"\x1b[{COLOURS[colour]}m{text}\x1b[0m"
