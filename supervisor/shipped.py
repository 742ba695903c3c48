"""Where `sandbox/` and `policies/` are: inside the package in a wheel, beside it in a checkout."""

import os
import sys
from pathlib import Path

VERSION = "0.1.0"

PACKAGE = Path(__file__).resolve().parent
_BASE = PACKAGE if (PACKAGE / "sandbox").is_dir() else PACKAGE.parent

SANDBOX = _BASE / "sandbox"
POLICIES = _BASE / "policies"
# Resolved now, since an installer may take the link to it away.
PYTHON = os.path.realpath(sys.executable)

sandbox_in_use = SANDBOX  # A run that lasts has a copy, which no upgrade replaces.


def compile_sandbox(folder: Path) -> None:
    """Some installers leave that to the first import, but in the sandbox this folder is read-only."""
    compiled = folder / "__pycache__" / f"keeper.{sys.implementation.cache_tag}.pyc"
    if not (sys.dont_write_bytecode or sys.pycache_prefix or compiled.exists()) and os.access(folder, os.W_OK):
        import compileall

        compileall.compile_dir(folder, maxlevels=0, quiet=2)
