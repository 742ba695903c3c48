"""Finding the agent's command, or saying what is wrong with it."""

import os
import shutil
from pathlib import Path

from .. import text
from ..errors import UsageError


def find_program(name: str, workspace: Path, search_path: str) -> str:
    """The path to execute, as the agent's shell would find it from the workspace."""
    folders = [str(workspace / folder) for folder in search_path.split(":")]
    program = name if "/" in name else shutil.which(name, path=":".join(folders))
    if program is None:
        raise UsageError(f'there is no command "{text.shorten(name, 80)}"{_hint(name, workspace, folders)}')
    path = workspace / program
    if not os.path.exists(path):
        nearby = [os.path.join(os.path.dirname(name), other) for other in _names_in(str(path.parent))]
        hint = text.did_you_mean(name, nearby) or f". A relative path starts from {workspace}."
        raise UsageError(f'there is no file "{text.shorten(name, 200)}"{hint}')
    if not path.is_file():
        raise UsageError(f'"{name}" is not a program. To work in a folder, use -C {name} before the two dashes.')
    if not os.access(path, os.X_OK):
        raise UsageError(f'"{name}" is not executable. Mend that with: chmod +x {name}')
    _check_interpreter(path, name, workspace)
    return program


def _hint(name: str, workspace: Path, folders: list[str]) -> str:
    if name.startswith("-"):
        return ". Supervisor's own flags go before the two dashes."
    if name.partition("=")[0].isidentifier() and "=" in name:
        return ". To set a variable, use --env NAME=VALUE before the two dashes."
    if " " in name:
        return ". Give the command and its arguments as separate words, or use: sh -c '...'"
    if os.path.isfile(workspace / name):
        return f' on PATH; did you mean "./{name}"?'
    known = [other for folder in folders for other in _names_in(folder)]
    # Among thousands of programs, one is always somewhat alike.
    return " on PATH" + (text.did_you_mean(name, known, likeness=0.8) or ". Install it, or give its path.")


def _names_in(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:
        return []


def _check_interpreter(path: Path, name: str, workspace: Path) -> None:
    try:
        with open(path, "rb") as file:
            first = file.readline(256)
    except OSError:
        return  # An execute-only program.
    if first.startswith(b"\xef\xbb\xbf#!"):
        raise UsageError(f'"{name}" starts with a BOM, which hides its #! line. Save it as UTF-8 without one.')
    if first.startswith(b"#!") and first.endswith(b"\r\n"):
        raise UsageError(f"\"{name}\" has Windows line ends, which Linux cannot run. Use: sed -i 's/\\r$//' {name}")
    words = first[2:].split() if first.startswith(b"#!") else []
    if words and not os.path.exists(workspace / os.fsdecode(words[0])):
        raise UsageError(f'"{name}" names the interpreter {os.fsdecode(words[0])}, which is missing. Mend its #! line.')
