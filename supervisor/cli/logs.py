import os
from typing import Annotated

import typer

from .. import text
from ..console import notice
from ..errors import UsageError
from .shared import RunArgument, opened, write


def logs(
    run: RunArgument = "last",
    check: Annotated[
        str | None, typer.Option(metavar="NAME", help="Print this check's output, not the agent's.")
    ] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Let control codes through to a terminal.")] = False,
) -> None:
    """Print the agent's output, with secrets masked.

    \b
    Example:
      supervisor logs last --check check-1
    """
    from ..journal.values import name_text
    from ..recording.output import AGENT_OUTPUT, check_output_name, read_kept

    with opened(run) as (_, folder, facts):
        if folder.pruned.exists():
            notice(f"the output of run {facts.run} was pruned")
        name = AGENT_OUTPUT
        if check is not None:
            names = [name_text(declared["name"]) for declared in facts.declared.get("checks", [])]
            if check not in names:
                known = f"Its checks are: {', '.join(names)}." if names else "It has none."
                raise UsageError(f'run {facts.run} has no check "{check}". {known}')
            name = check_output_name(names.index(check) + 1, facts.attempt)
        for dropped, data in read_kept(folder.path / name):
            if dropped:
                notice(f"{text.size(dropped)} of output were not kept here")
            write(text.as_lines(data) if os.isatty(1) and not raw else data)
