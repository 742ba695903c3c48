"""The list of commands."""

from importlib import import_module
from importlib.util import find_spec
from typing import Annotated

import typer

from ..shipped import VERSION
from . import hold, run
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
for starter in (run.run, hold.hold):
    app.command(context_settings={"allow_interspersed_args": False})(starter)
NAMES = [
    "init",
    "holds",
    "doctor",
    "show",
    "diff",
    "logs",
    "replay",
    "restore",
    "bisect",
    "verify",
    "receipt",
    "anchor",
    "export",
    "key",
    "prune",
]
for name in NAMES:
    if find_spec(f"{__package__}.{name}"):
        app.command()(getattr(import_module(f"{__package__}.{name}"), name))
if find_spec(f"{__package__}.snapshot"):
    app.add_typer(import_module(f"{__package__}.snapshot").app, name="snapshot")
