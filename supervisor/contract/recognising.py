"""Telling, before it has run, whether a command leads to a runner that we can count."""

import os
import posixpath
import re
import shlex
import shutil
from collections.abc import Callable, Mapping
from contextlib import closing
from enum import Enum

from .. import maxima
from ..backends.docker import Image
from ..backends.workspace import Backend
from ..policy.contract import Check
from ..recording.unobserved import run_shell
from ..tree.disk import Disk
from . import files

IN_SHELL = re.compile(
    r"(?:(?<![\w.$-])(?<!import )(?<!from )(?:pytest(?:-3)?|py\.test)(?![\w./=-])|-m\s*(?:pytest|unittest)(?![\w.]))"
    r"(?! +(?:--version|--help)\b)"
)
IN_PYTHON = re.compile(r"\b(?:unittest|pytest)\.main\(|\bTextTestRunner\(")
JUST_MAKE = re.compile(r"\s*(?:cd [^\s;&|`$]+ *&& *)?(?:\w+=[^\s;&|`$]* +)*g?make\b[^;&|`$<>\n]*")
ONLY_MENTIONS = re.compile(
    r"(?:^|[;&|(])\s*(?:(?:echo|printf|grep|rg|test|\[|cat|ls|rm|which|command -v)\s|#)[^;&|\n]*"
    r"|\b(?:pip3? (?:install|show)|uv add)\s[^;&|\n]*|--with[ =]\S+",
    re.MULTILINE,
)
BUILT_IN = (
    "cd",
    "command",
    "eval",
    "exec",
    "exit",
    "export",
    "read",
    "set",
    "trap",
    "type",
    "ulimit",
    "umask",
    "unset",
)
DRY_RUN_SECONDS = 60


class Route(Enum):
    PLAIN = "plain"  # No runner of ours.
    DIRECT = "direct"  # The command names one, so a run without its report is void.
    INDIRECT = "indirect"  # A recipe or a script may start one.


def names_a_runner(command: str) -> bool:
    return IN_SHELL.search(ONLY_MENTIONS.sub("", command)) is not None


def absent_program(command: str, backend: Backend, env: Mapping[str, str]) -> str | None:
    """The first word of a plain command, if the shell would not find it. That is better heard now than at dawn."""
    plain = re.fullmatch(r"\s*(\w[\w.+-]*)(?: [^|;()\n]*)?", command)
    if plain is None or plain[1] in BUILT_IN or isinstance(backend.confinement.container, Image):
        return None
    search = [str(backend.confinement.workspace / folder) for folder in env.get("PATH", os.defpath).split(":")]
    return None if shutil.which(plain[1], path=":".join(search)) else plain[1]


def route_of(check: Check, backend: Backend, env: Mapping[str, str], heed: Callable[[], None]) -> Route:
    if names_a_runner(check.run):
        return Route.DIRECT
    if check.baseline in ("collect", "run") or check.min_tests or check.must_fail_before:
        return Route.INDIRECT  # It runs at the start anyway, or has to be counted.
    with closing(Disk(backend.confinement.workspace)) as disk:
        command = check.run
        if JUST_MAKE.fullmatch(command) and (recipes := _recipes(command, backend, env, heed)):
            command = recipes
        elif re.search(r"\bg?make\b", command):
            command += "\n" + "\n".join(files.source(disk, name) for name in (b"Makefile", b"GNUmakefile", b"makefile"))
        root = f"{backend.confinement.workspace}/"
        leads = names_a_runner(command) or _script_starts_one(disk, command.replace(root, ""))
    return Route.INDIRECT if leads else Route.PLAIN


def _recipes(command: str, backend: Backend, env: Mapping[str, str], heed: Callable[[], None]) -> str:
    """What make would do, or nothing if it cannot say."""
    said = bytearray()

    def keep(_: object, data: bytes) -> None:
        said.extend(data[: maxima.CHECK_SOURCE_BYTES - len(said)])

    sandbox = run_shell(backend, f"{command} -n", env, DRY_RUN_SECONDS, keep, heed, read_only=True)
    return "" if sandbox.status else said.decode(errors="replace")


def _script_starts_one(disk: Disk, command: str) -> bool:
    for part in re.split(r"[;&|\n]+", ONLY_MENTIONS.sub("", command))[:1000]:
        try:
            words = [word for word in shlex.split(part) if not re.match(r"-|\w+=", word)]
        except ValueError:
            continue
        # The program, or what an interpreter is given.
        while words and re.fullmatch(r"(?:ba|da|z)?sh|python[\d.]*|uv|poetry|run|env", posixpath.basename(words[0])):
            words.pop(0)
        path = posixpath.normpath(words[0]) if words else "/"
        if not path.startswith(("/", "..")) and "\0" not in path:
            script = files.source(disk, os.fsencode(path))
            if IN_PYTHON.search(script) or (not path.endswith(".py") and names_a_runner(script)):
                return True
    return False
