"""The list of commands."""

from typing import Annotated

import typer

from ..shipped import VERSION
from . import diff, key, logs, run, show, verify
from .shared import write

app = typer.Typer(
    add_completion=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)


def _version(asked: bool) -> None:
    if asked:
        write(f"supervisor {VERSION}\n")
        raise typer.Exit


@app.callback()
def supervisor(
    version: Annotated[
        bool, typer.Option("--version", callback=_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Run an agent or a training job under guard, record what it does, and sign a verdict.

    \b
    Example:
      supervisor run --contract "pytest -q" -- ./agent.sh
    """


# What follows the agent's command is the agent's, with or without the two dashes.
app.command(context_settings={"allow_interspersed_args": False})(run.run)
for command in (show.show, diff.diff, logs.logs, verify.verify, key.key):
    app.command()(command)
