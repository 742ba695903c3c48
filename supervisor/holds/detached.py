"""Separates the daemon and its jobs from the hold of whichever shell started them.

`supervisor hold` is a subreaper, so no process can leave its tree. The daemon and its workers are started with a
variable instead. A process that has it inherits no hold from above, and does not end when such a hold does.
"""

import os
from collections.abc import Iterator, Mapping
from itertools import takewhile
from pathlib import Path

from ..procfs import ancestors, descendants

DETACHED_VARIABLE, HELD_VARIABLE = "SUPERVISOR_DETACHED", "SUPERVISOR_HELD"
CUDA_VARIABLES = ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER")


def starting_variables(pid: int) -> dict[str, str]:
    """Return the variables with which a process was started, or none if they cannot be read."""
    try:
        entries = os.fsdecode(Path(f"/proc/{pid}/environ").read_bytes()).split("\0")
    except OSError:
        return {}
    return dict(entry.split("=", 1) for entry in entries if "=" in entry)


def _is_detached(pid: int) -> bool:
    return DETACHED_VARIABLE in starting_variables(pid)


def attached_ancestors() -> Iterator[int]:
    """Yield the ancestors whose holds this process may use."""
    child = os.getpid()
    for parent in ancestors(child):
        if _is_detached(child):
            return
        yield (child := parent)


def attached_descendants() -> list[int]:
    """Return the descendants that must end with this process's hold."""
    found = descendants(os.getpid())
    spared = {pid for root in filter(_is_detached, found) for pid in (root, *descendants(root))}
    return [pid for pid in found if pid not in spared]


def without_hold(environ: Mapping[str, str]) -> dict[str, str]:
    """Return this process's variables with the choice of GPUs that applied before `supervisor hold` narrowed it."""
    variables = dict(environ)
    if not (held := variables.pop(HELD_VARIABLE, None)):
        return variables
    chain = [starting_variables(pid) for pid in (os.getpid(), *ancestors(os.getpid()))]
    inside = list(takewhile(lambda given: given.get(HELD_VARIABLE) == held, chain))
    outside = next((given for given in chain if HELD_VARIABLE not in given), None)
    # A choice that the user made inside the hold stays.
    if inside and outside and inside[-1].get(CUDA_VARIABLES[0]) == variables.get(CUDA_VARIABLES[0]):
        variables = {name: value for name, value in variables.items() if name not in CUDA_VARIABLES}
        variables |= {name: outside[name] for name in CUDA_VARIABLES if name in outside}
    return variables
