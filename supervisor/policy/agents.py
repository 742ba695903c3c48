"""What a preset warns of before its agent starts."""

import contextlib
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from .. import maxima, text
from ..durable import read_file
from .schema import Agent


def warnings(agent: Agent, argv: Sequence[str]) -> Iterator[str]:
    for warn in agent.warn:
        subjects = list(argv[1:])
        if warn.file is not None:
            subjects = []
            with contextlib.suppress(OSError, ValueError):
                subjects = [text.decode(read_file(Path(os.path.expanduser(warn.file)), maxima.POLICY_BYTES))]
        if (not warn.when or _any_match(warn.when, subjects)) and not _any_match(warn.unless, subjects):
            yield warn.say


def _any_match(expressions: Sequence[str], subjects: list[str]) -> bool:
    return any(re.search(expression, subject) for expression in expressions for subject in subjects)
