"""The `[slurm]` table: options for sbatch, as people type them."""

import re
import shlex
from typing import Annotated

from pydantic import BeforeValidator

from .values import Many, Table, Text

OURS = "supervisor sets it"
ONCE = "a run is one job, which starts once"
RETURNS = "use supervisor wait, or --dry-run"
REFUSED = {
    **dict.fromkeys(("-J", "--job-name", "-o", "--output", "-e", "--error", "-i", "--input", "--open-mode"), OURS),
    **dict.fromkeys(("-D", "--chdir", "--wrap", "--export", "--export-file", "--get-user-env", "--uid"), OURS),
    **dict.fromkeys(("-a", "--array", "--requeue"), ONCE),
    **dict.fromkeys(("-W", "--wait", "--test-only", "-h", "--help", "--usage", "-V", "--version"), RETURNS),
    **dict.fromkeys(("-N", "--nodes"), "a run has one node"),
    **dict.fromkeys(("-M", "--clusters"), "submit from that cluster's own login node"),
}


def name_of(option: str) -> str:
    return option.partition("=")[0] if option.startswith("--") else option[:2]


def is_one_of(option: str, *names: str) -> bool:
    """sbatch also takes the start of a long option's name."""
    name = name_of(option)
    return name in names or (name.startswith("--") and any(whole.startswith(name) for whole in names))


def _options(value: object) -> object:
    """One word for each option, so that none can be taken for the name of a script."""
    items = [value] if isinstance(value, str) else value
    if not isinstance(items, list | tuple) or not all(isinstance(item, str) for item in items):
        return value
    options: list[str] = []
    for item in items:
        # In `--comment=two words` the rest is the value, unless it holds further options.
        whole = re.fullmatch(r"--[\w-]+=(?!['\"])(?!.*\s-).*", item.strip())
        for word in [item.strip()] if whole else shlex.split(item):
            if re.match(r"--?[A-Za-z]", word):
                options.append(word)
            elif options and options[-1] == name_of(options[-1]):
                options[-1] += f"={word}" if options[-1].startswith("--") else word
            else:
                raise ValueError(f'"{word}" is not an option of sbatch. Write it like "--partition=gpu"')
    for option in options:
        for name, why in REFUSED.items():
            if is_one_of(option, name) and option not in ("-N1", "--nodes=1"):
                raise ValueError(f"{name} cannot be given: {why}. Leave it out")
    return options


class Slurm(Table):
    options: Annotated[Many[Text], BeforeValidator(_options)] = ()
