"""Starting a process that owes the daemon nothing: no terminal, no signal meant for it, and no pipe."""

import subprocess

from ..durable import in_memory
from ..runner.interpreter import own_python


def spawn(module: str, arguments: list[str], env: dict[str, str], given: bytes, *fds: int) -> "subprocess.Popen[bytes]":
    """`given` is its standard input, whole before it begins, so that our death cannot leave it with half."""
    with in_memory(given) as stdin:
        return subprocess.Popen(
            [*own_python(module), *arguments],
            stdin=stdin,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            pass_fds=fds,
            env=env,
            cwd="/",
            start_new_session=True,
        )
