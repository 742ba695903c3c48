"""Asking the driver from inside a sandbox."""

import shlex
from collections.abc import Callable

from .. import shipped
from ..backends.workspace import Backend
from ..policy.environment import Environment
from ..recording.unobserved import run_shell

PROBE_SECONDS = 120


def ask_cuda(backend: Backend, environment: Environment, heed: Callable[[], None]) -> list[str]:
    """The GPUs' UUIDs in the order in which CUDA counts them there, or what went wrong."""
    output = bytearray()
    command = shlex.join([shipped.PYTHON, "-IS", "-c", (shipped.sandbox_in_use / "gpus.py").read_text()])
    env = environment.without_secrets() | {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    env.pop("CUDA_VISIBLE_DEVICES", None)
    run_shell(backend, command, env, PROBE_SECONDS, lambda _, data: output.extend(data), heed, read_only=True)
    return output.decode(errors="replace").splitlines()
