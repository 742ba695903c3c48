"""Putting the probe, sandbox/runners, where the Pythons of one run of a check will load it."""

import json
import os
import re
import shlex
import shutil
from collections.abc import Collection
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
name={name}
if {ignores_variables}; then
    python=${{line#??}}
    exec "${{python% -E}}" "$(command -v "$name")" "$@"
fi
exec "$name" "$@"
"""
# pipx starts its programs with `python -E`, which ignores PYTHONPATH. A relay starts these without that flag.
LAUNCHERS = ("pytest", "py.test")
IGNORES_VARIABLES = (
    """{ IFS= read -r line <"$(command -v "$name")"; } 2>/dev/null"""
    """ && case $line in '#!/'*/python*' -E') ;; *) false ;; esac"""
)


def install(
    folder: Path, workspace: Path, *, collect: bool, only: Collection[str] | None, original: Path | None
) -> None:
    """`original` is the workspace of which this one is a copy."""
    (folder / PACKAGE).mkdir()
    (folder / "reports").mkdir()
    for source in (shipped.sandbox_in_use / "runners").glob("*.py"):
        shutil.copyfile(source, folder / PACKAGE / source.name)
    (folder / "sitecustomize.py").write_text(SITECUSTOMIZE)
    orders = {"workspace": str(workspace), "collect": collect, "only": None if only is None else list(only)}
    (folder / "orders.json").write_text(json.dumps(orders))
    if original is not None:
        (folder / "moved").write_bytes(os.fsencode(original) + b"\0" + os.fsencode(workspace))


def attach(folder: Path, command: str, *, indirect: bool) -> str:
    """The command with the probe loaded. The shell adds to the variables, since an image may have its own."""
    quoted, relays = shlex.quote(str(folder)), shlex.quote(str(folder / "bin"))
    steps = [f"export PYTHONPATH={quoted}${{PYTHONPATH:+:$PYTHONPATH}}"]
    # A program that is not there must not seem to be.
    names, needed = (RELAYED, 'command -v "$name" >/dev/null') if indirect else (LAUNCHERS, IGNORES_VARIABLES)
    (folder / "bin").mkdir()
    for name in names:
        relay = RELAY.format(folder=quoted, relays=relays, name=name, ignores_variables=IGNORES_VARIABLES)
        (folder / "bin" / name).write_text(relay)
        (folder / "bin" / name).chmod(0o700)
    needless = f'for name in {" ".join(names)}; do {needed} || echo "$name"; done'
    steps += [f"(needless=$({needless}); cd {relays} && rm -f $needless)", f"PATH={relays}:$PATH"]
    return "; ".join([*steps, re.sub(r"(?<![\w$])PYTHONPATH=", lambda found: f"{found[0]}{quoted}:", command)])
