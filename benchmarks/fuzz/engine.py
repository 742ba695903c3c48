"""Run targets under atheris. Importing this instruments supervisor, which is slow, so it is done once for all.

For each line that raises, the first failing input is saved with its traceback, and fuzzing continues.
"""

import contextlib
import importlib
import io
import os
import pkgutil
import random
import traceback
from pathlib import Path
from typing import TYPE_CHECKING

import atheris

# atheris names each module on standard error.
with atheris.instrument_imports(include=["supervisor"]), contextlib.redirect_stderr(io.StringIO()):
    import supervisor

    # The commands import lazily, which would be too late for instrumentation.
    for module in pkgutil.walk_packages(supervisor.__path__, "supervisor."):
        if not module.name.startswith(("supervisor.__main__", "supervisor.sandbox")):
            importlib.import_module(module.name)

if TYPE_CHECKING:
    from target import Target


def fuzz(target: "Target", finds: Path, log: Path, arguments: list[str]) -> None:
    """Fuzz a target until libFuzzer ends this process."""
    os.chdir(target.sample.work)
    os.environ.clear()
    os.environ.update(target.sample.env)
    for fd, path in ((1, os.devnull), (2, log)):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o644), fd)

    def test_one_input(data: bytes) -> None:
        try:
            target.check(data)
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            last = next(
                (frame for frame in reversed(frames) if frame.filename.startswith(supervisor.__path__[0])), frames[-1]
            )
            path = Path(finds, f"{type(error).__name__}-{Path(last.filename).stem}-{last.lineno}")
            if not path.exists():
                path.write_bytes(data)
                path.with_suffix(".txt").write_text(traceback.format_exc(), errors="backslashreplace")

    def mutate(data: bytes, max_size: int, seed: int) -> bytes:
        def mutate_bytes(part: bytes) -> bytes:
            return bytes(atheris.Mutate(part or b"a", min(max_size, 2 * len(part) + 64)))

        return target.mutate(data, random.Random(seed), mutate_bytes)[:max_size]

    atheris.Setup(["fuzz", *arguments], test_one_input, custom_mutator=mutate)
    atheris.Fuzz()
