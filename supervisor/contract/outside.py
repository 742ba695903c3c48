"""Decide whether someone else changed what a check ran on. If so, its result is not about this run's work alone."""

import os
import re
from collections.abc import Collection, Iterator, Mapping

from ..backends.copy_view import CODE
from .commands import Expansion
from .results import Problem
from .workspace_copy import Files
from .yardstick import mentions_file

# The swap, backup and lock files of editors and file managers, and logs.
INERT = re.compile(
    rb"(?:^|/)(?:\.[^/]*\.sw[a-p]|[^/]*~|\.#[^/]*|#[^/]*#|4913|\.DS_Store|nohup\.out|slurm-[\d_]+\.out|[^/]*\.log)\Z"
)
OTHER_CODE = re.compile(rb"\.(?:pyi|pyx|pth|so|ipynb|cu|cuh|hpp|kt|scala|swift|cs|php|pl|lua|jl|[rR]|bash|vue)\Z")
HINT = "to work in a private copy that nobody else changes, add --copy"


def relevant_paths(
    changed: Mapping[bytes, bool], files: Files, expansion: Expansion, opened: Collection[bytes] | None
) -> Iterator[bytes]:
    """Select the changes that a check may depend on. `changed` says of each path whether it is new.

    `opened` is what the check opened, or None if that is not known.
    """
    for path, is_new in changed.items():
        version = files.get(path)
        if is_new and version is None:
            continue
        is_used = path in (opened or ()) or mentions_file(expansion.text, os.fsdecode(path))
        is_code = CODE.search(path) or OTHER_CODE.search(path) or (version and version.kind != "file")
        if is_used or (not INERT.search(path) and (is_code or not is_new or opened is None)):
            yield path


def outside_problem(names: Collection[str]) -> Problem:
    sentence = "someone else changed files that the check may use"
    return Problem("review", "changed-outside", sentence, sorted(names), hint=HINT)


def indistinct_problem(runs: list[str]) -> Problem:
    sentence = "this run's changes could not be told apart from those of other runs in the same folder"
    return Problem("review", "changed-outside", sentence, runs, hint=HINT)
