"""What a target is, and the ways of changing an input that several share."""

import contextlib
import copy
import json
import os
import random
import re
import sys
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import typer
from specimens import Specimens

from supervisor.cli.app import build_app
from supervisor.errors import SupervisorError

Scramble = Callable[[bytes], bytes]
ODD_VALUES = [
    *(None, True, False, 0, -1, 1, 2**31, 2**53 - 1, 1 - 2**53, [], {}, [None], [[]], [{}], {"": None}),
    *("", " ", "a", "nan", "1e999", "\x1b[2J", "\0", "é" * 300, "0" * 64, ".", "..", "../out", "/", "a/", "a//b"),
    *("0001-01-01T00:00:00.000000Z", "9999-12-31T23:59:59.999999Z", {"base64": "/w=="}, {"base64": "!"}),
]


class Target(ABC):
    def __init__(self, specimens: Specimens) -> None:
        self.specimens = specimens

    @abstractmethod
    def seeds(self) -> Iterator[bytes]: ...

    @abstractmethod
    def check(self, data: bytes) -> None:
        """Raises if the product does wrong by this input."""

    def mutate(self, data: bytes, chance: random.Random, scramble: Scramble) -> bytes:
        return scramble(data)


class JsonTarget(Target):
    def mutate(self, data: bytes, chance: random.Random, scramble: Scramble) -> bytes:
        return mutate_json(data, chance, scramble)


def mutate_json(data: bytes, chance: random.Random, scramble: Scramble) -> bytes:
    """Changed bytes are seldom JSON still, so this mostly changes one value."""
    try:
        whole = json.loads(data)
        places = list(_places(whole))
    except (ValueError, RecursionError):
        places = []
    if not places or chance.random() < 0.05:
        return scramble(data)
    holder, key = chance.choice(places)
    other, other_key = chance.choice(places)
    way = chance.randrange(8)
    if way == 0:
        del holder[key]
    elif way == 1 and isinstance(holder, list):
        holder.insert(chance.randrange(len(holder)), copy.deepcopy(holder[key]))
    elif way == 2:
        holder[key] = copy.deepcopy(other[other_key])
    elif way == 3 and isinstance(holder[key], str):
        holder[key] = scramble(holder[key].encode(errors="replace")).decode(errors="replace")
    elif way == 4 and isinstance(holder[key], str):
        holder[key] += "\x1b[2J"
    else:
        holder[key] = chance.choice(ODD_VALUES)
    return json.dumps(whole).encode()


def mutate_lines(data: bytes, chance: random.Random, scramble: Scramble) -> bytes:
    """For a JSON object on each line, which may have a label before it."""
    lines = data.split(b"\n")
    at = chance.choice([at for at, line in enumerate(lines) if b"{" in line] or [0])
    label, brace, rest = lines[at].partition(b"{")
    lines[at] = label + mutate_json(brace + rest, chance, scramble)
    if chance.random() < 0.1:
        lines.insert(chance.randrange(len(lines)), lines.pop(at))
    return b"\n".join(lines)


def _places(value: Any) -> Iterator[tuple[Any, Any]]:
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from _places(value[key])


@cache
def _command(name: str) -> Any:
    return typer.main.get_command(build_app(name))


def command(*words: object) -> tuple[int, bytes]:
    """The exit code and the output. It may refuse, but not fail, and it may not speak to the terminal."""
    arguments = list(map(str, words))
    with contextlib.ExitStack() as stack:
        output = stack.enter_context(tempfile.TemporaryFile())
        for fd in (1, 2):
            saved = os.dup(fd)
            stack.callback(os.close, saved)
            stack.callback(os.dup2, saved, fd)
            os.dup2(output.fileno(), fd)
        try:
            with _command(arguments[0]).make_context("supervisor", arguments) as context:
                code = int(context.command.invoke(context) or 0)
        except SupervisorError as error:
            if (code := error.exit_code) == SupervisorError.exit_code:
                raise
        sys.stdout.flush()
        output.seek(0)
        said = output.read()
    # A patch and a log carry the agent's bytes unchanged into a pipe.
    assert arguments[0] in ("diff", "logs") or not re.search(b"[\0\x1b]", said), (arguments, said)
    return code, said
