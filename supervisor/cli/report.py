from typing import Annotated

import typer

from ..console import notice
from ..errors import UsageError
from ..home import Home
from .shared import JsonOption, RunArgument, choice, output_file, settings, write, write_json

FORMATS = ("html", "markdown", "json")
ENDINGS = {"md": "markdown", "markdown": "markdown", "json": "json"}


def report(
    run: RunArgument = "last",
    output: Annotated[
        str | None, typer.Option("--output", "-o", metavar="FILE", help="The file to write, or - for standard output.")
    ] = None,
    format: Annotated[
        str | None, typer.Option(metavar="html|markdown|json", help="By default, what the file's ending says, or html.")
    ] = None,
    json: JsonOption = False,
) -> None:
    """Write a run as one page that needs no server and no network, or as markdown for a pull request.

    \b
    Examples:
      supervisor report last -o run.html
      supervisor report last --format markdown | gh pr comment --body-file -
    """
    import json as jsonlib

    from ..durable import writing
    from ..journal.values import plain
    from ..replay.finding import find_run
    from ..web.describing import describe
    from ..web.markdown import markdown
    from ..web.pages import run_page
    from ..web.reading import explaining

    to_file = output not in (None, "-")
    implied = "json" if json and not to_file else ENDINGS.get((output or "").rpartition(".")[2].lower(), "html")
    chosen = implied if format is None else choice(ENDINGS.get(format.strip().lower(), format), FORMATS, "--format")
    if output is None and chosen == "html":
        raise UsageError("name the page's file, as in -o run.html, or print it with --format markdown.")
    if json and not to_file and chosen != "json":
        raise UsageError(f"--json and --format {chosen} cannot both be printed. Name a file with -o.")
    home = Home(settings().home)
    folder = find_run(run, home)
    if folder.path.parent == home.undos:
        raise UsageError(f"{folder.path.name} is a saved workspace, not a run. Use it with restore or diff.")
    with explaining(folder):
        described = describe(folder, home)
        if chosen == "json":
            content = jsonlib.dumps(described).replace("\x7f", "\\u007f").encode() + b"\n"
        else:
            content = run_page(described) if chosen == "html" else markdown(described)
    if output is None or not to_file:
        return write(content)
    with output_file(output, home, folder) as target, writing(target) as file:
        file.write(content)
    if json:
        return write_json(plain({"run": described["run"], "path": target, "format": chosen}))
    return notice(f"wrote {output}")
