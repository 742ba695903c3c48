"""Starting another process of ours, which no variable and no folder of a job can make import something else."""

import os
import sys

from ..shipped import PACKAGE

START = "import runpy,sys;sys.path[:]=sys.argv.pop(1).split(':');runpy.run_module(sys.argv.pop(1),run_name='__main__')"


def own_python(module: str) -> list[str]:
    """The command that runs one of our modules as a program."""
    added = {os.path.realpath(entry) for entry in os.environ.get("PYTHONPATH", "").split(":") if entry}
    if str(PACKAGE.parent) in added:
        added = set()  # That is how we were installed.
    folders = [real for entry in sys.path if entry and (real := os.path.realpath(entry)) not in added]
    ours = [*folders, str(PACKAGE.parent)]
    return [sys.executable, "-I", "-Xutf8", "-c", START, ":".join(dict.fromkeys(ours)), module]
