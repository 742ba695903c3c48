"""Find the arguments in which several command lines differ, without knowing the program that reads them."""

import contextlib
import os
import re
import shlex
from collections import defaultdict
from collections.abc import Iterator, Sequence

OPTION = re.compile(r"--?(?!inf$)([^\W\d][^=\s]*)(?:=(.*))?", re.DOTALL)
ASSIGNMENT = re.compile(r"\+{0,2}([^\W\d][\w./-]*)=(.*)", re.DOTALL)  # A variable, or an override as Hydra takes them.
SCRIPT = re.compile(r".*\.(?:py|sh)")
SHELL = re.compile(r"(?:ba|da|z)?sh")
SHELL_COMMAND_OPTION = re.compile(r"-[a-z]*c")
SHELL_OPERATORS = ("&&", "||", "|", ";", "--")
POSITIONAL = re.compile(r"program|arg\d+")
MAX_POSITIONAL_COLUMNS = 3
SWITCH = "yes"  # The value of an option that has none.


def differing_arguments(commands: Sequence[Sequence[str]]) -> list[dict[str, str | None]]:
    """Return, for each command, its value of every argument that is not the same in all. None means not given."""
    parsed = [_parse(command) for command in commands]
    names = dict.fromkeys(name for arguments in parsed for name in arguments)
    differing = [name for name in names if len({arguments.get(name) for arguments in parsed}) > 1]
    if sum(bool(POSITIONAL.fullmatch(name)) for name in differing) > MAX_POSITIONAL_COLUMNS:
        # These are different commands, and a column for each word would say nothing.
        for arguments in parsed:
            arguments["program"] = " ".join(word for name, word in arguments.items() if POSITIONAL.fullmatch(name))
        differing = ["program", *(name for name in differing if not POSITIONAL.fullmatch(name))]
    return [{name: arguments.get(name) for name in differing} for arguments in parsed]


def _parse(command: Sequence[str]) -> dict[str, str]:
    """Map options to their values, whatever their order. The other words are named `program`, `arg1`, `arg2`..."""
    values: dict[str, list[str]] = defaultdict(list)
    option, positions = None, 0
    for word in _words(command):
        if match := OPTION.fullmatch(word) or ASSIGNMENT.fullmatch(word):
            values[match[1]] += [] if match[2] is None else [match[2]]
            option = match[1] if match[2] is None else None
        elif word in SHELL_OPERATORS:
            option = None
        # In `python -u train.py` and `torchrun --nproc 2 train.py`, the script is not the option's value.
        elif option and not (SCRIPT.fullmatch(word) and positions <= 1):
            values[option].append(word)
        else:
            values[f"arg{positions}" if positions else "program"].append(word)
            option, positions = None, positions + 1
    return {name: " ".join(words) if words else SWITCH for name, words in values.items()}


def _words(command: Sequence[str]) -> Iterator[str]:
    """Yield a command's words, with those of the line that `sh -c` is given in place of the shell."""
    for at in range(len(command) - 2):
        if SHELL.fullmatch(os.path.basename(command[at])) and SHELL_COMMAND_OPTION.fullmatch(command[at + 1]):
            with contextlib.suppress(ValueError):
                return iter([*command[:at], *shlex.split(command[at + 2]), *command[at + 3 :]])
    return iter(command)
