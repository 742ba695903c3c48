"""Running a command guarded but untraced, with no input: a check, or git."""

import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack

from ..backends.workspace import Backend, Command, Sandbox
from .pump import Pump


def run_shell(
    backend: Backend,
    script: str,
    env: Mapping[str, str],
    timeout: float,
    keep: Callable[[object, bytes], None],
    heed: Callable[[], None],
    *,
    read_only: bool = False,
) -> Sandbox:
    """Returns the finished sandbox."""
    with ExitStack() as stack:
        source, output = os.pipe()
        stack.callback(Pump(source, keep).finish)
        stack.callback(os.close, output)
        nothing = stack.enter_context(open(os.devnull, "rb")).fileno()
        command = Command(
            ["sh", "-c", script],
            "/bin/sh",
            env,
            (nothing, output, output),
            # Python then loads no bytecode that it did not compile itself, in this sandbox.
            temp_variables={"PYTHONPYCACHEPREFIX": "pycache"},
            read_only=read_only,
        )
        sandbox = stack.enter_context(backend.launch(command, heed))
        sandbox.go(timeout)
        sandbox.wait(heed)
    return sandbox
