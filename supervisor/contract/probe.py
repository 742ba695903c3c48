"""Putting the probe, sandbox/runners, where the Pythons of one run of a check will load it."""

import json
import os
import re
import shlex
import shutil
from collections.abc import Collection, Mapping
from pathlib import Path

from .. import shipped

PACKAGE = "_supervisor_probe"
SITECUSTOMIZE = f"""\
import sys
if sys.version_info >= (3, 8):
    import {PACKAGE}.startup
    {PACKAGE}.startup.start()
"""
# A recipe or a script that sets PYTHONPATH would lose the probe, so these put it back on their way to the program.
RELAYED = ("python", "python3", "pytest", "py.test", "uv", "poetry", "pdm", "coverage")
RELAY = """\
#!/bin/sh
case :$PYTHONPATH: in *:{folder}:*) ;; *) export PYTHONPATH={folder}${{PYTHONPATH:+:$PYTHONPATH}} ;; esac
rest=:$PATH:
rest=${{rest%%:{relays}:*}}:${{rest#*:{relays}:}}
rest=${{rest#:}}
PATH=${{rest%:}}
exec {name} "$@"
"""


def install(
    folder: Path, workspace: Path, *, collect: bool, only: Collection[str] | None, original: Path | None
) -> None:
    """`original` is the workspace of which this one is a copy."""
    (folder / PACKAGE).mkdir()
    (folder / "reports").mkdir()
    for source in (shipped.SANDBOX / "runners").glob("*.py"):
        shutil.copyfile(source, folder / PACKAGE / source.name)
    (folder / "sitecustomize.py").write_text(SITECUSTOMIZE)
    orders = {"workspace": str(workspace), "collect": collect, "only": None if only is None else list(only)}
    (folder / "orders.json").write_text(json.dumps(orders))
    if original is not None:
        (folder / "moved").write_bytes(os.fsencode(original) + b"\0" + os.fsencode(workspace))


def attach(folder: Path, command: str, env: Mapping[str, str], *, indirect: bool) -> tuple[str, dict[str, str]]:
    """The command and the variables with which the probe is loaded."""
    quoted, ours = shlex.quote(str(folder)), dict(env)
    ours["PYTHONPATH"] = ":".join(filter(None, (str(folder), env.get("PYTHONPATH"))))
    if indirect:
        relays, path = folder / "bin", env.get("PATH", os.defpath)
        relays.mkdir()
        for name in RELAYED:
            if shutil.which(name, path=path):
                (relays / name).write_text(RELAY.format(folder=quoted, relays=shlex.quote(str(relays)), name=name))
                (relays / name).chmod(0o700)
        ours["PATH"] = f"{relays}:{path}"
    return re.sub(r"(?<![\w$])PYTHONPATH=", lambda found: f"{found[0]}{quoted}:", command), ours
