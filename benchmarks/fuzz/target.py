"""The base class of fuzz targets, and the mutators and helpers that they share."""

import contextlib
import copy
import json
import os
import random
import re
import shutil
import sys
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from functools import cache
from pathlib import Path
from typing import Any
from unittest import mock

import typer
from sample_run import SampleRun

from supervisor.cli.app import build_app
from supervisor.errors import SupervisorError
from supervisor.journal.values import canonical, to_journal_value

TESTS = Path(__file__).resolve().parents[2] / "tests"
ByteMutator = Callable[[bytes], bytes]
EDGE_VALUES = [
    *(None, True, False, 0, -1, 1, 2**31, 2**53 - 1, 1 - 2**53, [], {}, [None], [[]], [{}], {"": None}),
    *("", " ", "a", "nan", "1e999", "\x1b[2J", "\0", "é" * 300, "0" * 64, ".", "..", "../out", "/", "a/", "a//b"),
    *("0001-01-01T00:00:00.000000Z", "9999-12-31T23:59:59.999999Z", {"base64": "/w=="}, {"base64": "!"}),
    *(float("inf"), float("nan"), 10**400, 0.5, "\ud800", "\udcff"),
]


class Target(ABC):
    def __init__(self, sample: SampleRun) -> None:
        self.sample = sample

    @abstractmethod
    def seeds(self) -> Iterator[bytes]: ...

    @abstractmethod
    def check(self, data: bytes) -> None:
        """Raise if supervisor mishandles this input."""

    def mutate(self, data: bytes, rng: random.Random, mutate_bytes: ByteMutator) -> bytes:
        return mutate_bytes(data)

    def scratch(self) -> AbstractContextManager[Path]:
        return scratch_folder(self.sample.scratch)


@contextlib.contextmanager
def scratch_folder(folder: Path) -> Iterator[Path]:
    """Use a folder for temporary files, and empty it afterwards."""
    try:
        with mock.patch.object(tempfile, "tempdir", str(folder)):
            yield folder
    finally:
        shutil.rmtree(folder)
        folder.mkdir()


class JsonTarget(Target):
    def mutate(self, data: bytes, rng: random.Random, mutate_bytes: ByteMutator) -> bytes:
        return mutate_json(data, rng, mutate_bytes)


def mutate_json(data: bytes, rng: random.Random, mutate_bytes: ByteMutator) -> bytes:
    """Mutate one value of a JSON document, since random changes to its bytes are rarely valid JSON."""
    try:
        document = json.loads(data)
        slots = list(_slots(document))
    except (ValueError, RecursionError):
        slots = []
    if not slots or rng.random() < 0.05:
        return mutate_bytes(data)
    parent, key = rng.choice(slots)
    other, other_key = rng.choice(slots)
    mutation = rng.randrange(8)
    if mutation == 0:
        del parent[key]
    elif mutation == 1 and isinstance(parent, list):
        parent.insert(rng.randrange(len(parent)), copy.deepcopy(parent[key]))
    elif mutation == 2:
        parent[key] = copy.deepcopy(other[other_key])
    elif mutation == 3 and isinstance(parent[key], str):
        parent[key] = mutate_bytes(parent[key].encode(errors="replace")).decode(errors="replace")
    elif mutation == 4 and isinstance(parent[key], str):
        parent[key] += "\x1b[2J"
    else:
        parent[key] = rng.choice(EDGE_VALUES)
    return json.dumps(document).encode()


def mutate_lines(data: bytes, rng: random.Random, mutate_bytes: ByteMutator) -> bytes:
    """Mutate one line of JSON Lines. A line may have a prefix, such as `data:`."""
    lines = data.split(b"\n")
    at = rng.choice([at for at, line in enumerate(lines) if b"{" in line] or [0])
    label, brace, rest = lines[at].partition(b"{")
    lines[at] = label + mutate_json(brace + rest, rng, mutate_bytes)
    if rng.random() < 0.1:
        lines.insert(rng.randrange(len(lines)), lines.pop(at))
    return b"\n".join(lines)


def json_lines(records: Iterable[object]) -> bytes:
    return "".join(json.dumps(record) + "\n" for record in records).encode()


def require_journal_value(value: object) -> None:
    """Raise if a journal could not hold this value."""
    canonical(to_journal_value(value))


def _slots(value: Any) -> Iterator[tuple[Any, Any]]:
    """Yield the container and the key of every value in a JSON document."""
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from _slots(value[key])


@cache
def _command(name: str) -> Any:
    return typer.main.get_command(build_app(name))


def run_command(*words: object) -> tuple[int, bytes]:
    """Run a command in this process, and return its exit code and output.

    It may refuse its input, but must not crash or print terminal control characters.
    """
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
        printed = output.read()
    # A patch and a log carry the agent's bytes unchanged into a pipe.
    assert arguments[0] in ("diff", "logs") or not re.search(b"[\0\x1b]", printed), (arguments, printed)
    return code, printed
