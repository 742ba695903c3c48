from typing import Annotated

import typer

from ..console import notice
from ..errors import UsageError
from ..home import Home
from .shared import JsonOption, settings, write, write_json


def stop(
    runs: Annotated[list[str], typer.Argument(metavar="RUN...", help='Ids, the starts of them, or "last".')],
    now: Annotated[bool, typer.Option("--now", help="Skip the grace period and the closing scan.")] = False,
    json: JsonOption = False,
) -> None:
    """End a run, or take a job out of the queue.

    Every process gets TERM, and KILL after limits.grace. This returns once the run is sealed.

    \b
    Example:
      supervisor stop last
    """
    from .. import text
    from ..daemon.listing import row_of
    from ..daemon.stopping import stop_runs
    from ..replay.finding import find_run
    from ..runner.after import has_ended

    home = Home(settings().home)
    folders = {find_run(typed, home): typed for typed in runs}
    for folder, typed in folders.items():
        if folder.path.parent != home.runs:
            raise UsageError(f"{typed} is not a run in {home.runs}. Name one that supervisor ps lists.")
        if has_ended(folder, home):
            notice(f"run {folder.path.name} had ended already")
    stop_runs(folders, home, now=now)
    rows = [row for folder in folders if (row := row_of(folder))]
    if json:
        write_json(rows)
    else:
        write("".join(text.printable(f"{row['run']}  {row['outcome'] or row['state']}") + "\n" for row in rows))
