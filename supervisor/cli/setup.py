"""The commands `init` and `doctor`."""

import os
import shlex
from pathlib import Path
from typing import Annotated

import typer

from .. import text
from ..errors import UsageError
from ..fs import real_path, write_file
from .common import JsonOption, colourize, command_settings, write, write_json, write_lines, write_rows

STATE_COLOURS = {"ok": "green", "missing": "yellow", "broken": "red"}


def init(
    directory: Annotated[str, typer.Option("-C", metavar="DIR", help="The project's folder.")] = ".",
    force: Annotated[bool, typer.Option("--force", help="Replace an existing supervisor.toml.")] = False,
) -> None:
    """Write a supervisor.toml with the checks for a Python, npm, cargo, go or training project.

    \b
    Example:
      supervisor init && supervisor run -- ./agent.sh
    """
    from ..contract.init import as_toml, propose_checks, propose_training_job
    from ..policy.load import WORKSPACE_FILE

    root = Path(os.path.expanduser(directory))
    path = root / WORKSPACE_FILE
    if os.path.lexists(path) and not force:
        raise UsageError(f"{path} already exists", hint="Edit it, or replace it with: supervisor init --force")
    try:
        job = propose_training_job(real_path(root))
        proposals = propose_checks(real_path(root), trains=job is not None)
        write_file(path, as_toml(proposals, job).encode(), mode=0o666)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}", hint="Name a project's folder with -C.") from None
    write_lines(f"wrote {path}")
    for proposal in proposals:
        write_rows([(proposal.name, proposal.run), ("", proposal.remark)])
    if job:
        guess = f"Its metric may be {job.key} in {job.file}."
        write_rows([("training", f"{job.command[-1]}, with {job.library}. {guess}"), ("", job.remark)])
    if real_path(command_settings().home).is_relative_to(real_path(root)):
        write(
            "No run can start here, since supervisor's own state folder is inside this one. Use a project's folder.\n"
        )
    elif job:
        command = shlex.join(["--gpus", "1", "--metric", f"{job.file}:{job.key}", "--", *job.command])
        write_lines(f"Try it with: supervisor run {command}", "Then rank your runs with: supervisor compare")
    elif proposals:
        write("To try the checks with no agent: supervisor run -- true\n")
    else:
        write("Found no Python, npm, cargo or go project here. Add your check to the file, under [[contract.check]].\n")


def doctor(json: JsonOption = False) -> int:
    """Test everything that a run needs on this host, and say how to fix what is missing.

    It tests the sandbox, command tracing, Docker, the GPU driver, the lock folder and the signing key.
    Runs work without what is "missing". Exits 125 if something is "broken".

    \b
    Example:
      supervisor doctor
    """
    from ..doctor import BROKEN, diagnose

    results = []
    # Each is printed at once rather than in a table, so that the user sees which one is slow.
    for result in diagnose(command_settings()):
        results.append(result)
        if not json:
            state = colourize(f"{result.state:8}", STATE_COLOURS[result.state], 1)
            write(f"{state}{result.name:12}{text.printable(result.found)}\n")
            write(f"{'fix: ':>20}{text.printable(result.fix)}\n" if result.fix else "")
    if json:
        write_json({"trials": [result._asdict() for result in results]})
    return 125 if any(result.state == BROKEN for result in results) else 0
