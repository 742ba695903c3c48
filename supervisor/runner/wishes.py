"""Whom a run is to notify. It is kept beside the record until the run is sealed, by whichever process seals it."""

import contextlib
import json
import os
import re
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from .. import maxima
from ..backends.paths import real, within
from ..console import notice
from ..durable import read_file, write_file
from ..errors import UsageError
from ..home import Home, RunFolder
from ..log import log
from ..outcome.facts import MALFORMED, Facts
from ..policy import notify
from ..policy.schema import Policy
from ..replay.finding import read_facts

FORMAT = 1
# What a command needs in order to run at all, or to reach a desktop or a proxy.
PLAIN = re.compile(r"PATH|HOME|USER|LOGNAME|LANG|LC_.*|TZ|DISPLAY|DBUS_.*|XDG_.*|SUPERVISOR_HOME|(?i:\w+_proxy)")
# Those that say where programs and their modules are found.
SEARCHED = re.compile(r"\w*PATH|PYTHONHOME|PYTHONUSERBASE|LD_PRELOAD|BASH_ENV|ENV|PERL5LIB|RUBYLIB|VIRTUAL_ENV")
INTERPRETER = re.compile(r"(ba|da|z)?sh|python[\d.]*|node|perl|ruby|source|\.")


@dataclass(frozen=True)
class Wishes:
    urls: list[str]
    command: str | None
    on: list[str]
    timeout: float
    folder: str
    variables: dict[str, str]
    format: int = FORMAT


def wishes_of(policy: Policy, workspace: Path, ours: Mapping[str, str]) -> Wishes | None:
    table = policy.notify
    if not table.urls and not table.command:
        return None
    reach = _reach(policy, workspace)

    def is_safe(folder: str) -> bool:
        return os.path.isabs(folder) and not within(real(folder), reach)

    # The command runs outside every sandbox, so nothing that the agent wrote may be found by name.
    variables = {
        name: ":".join(filter(is_safe, value.split(":"))) if SEARCHED.fullmatch(name) else value
        for name, value in ours.items()
    }
    variables = {name: value for name, value in variables.items() if value or not SEARCHED.fullmatch(name)}
    home = ours.get("HOME", "")
    urls = [notify.expanded(url, ours) for url in table.urls]
    return Wishes(urls, table.command, list(table.on), table.timeout, home if is_safe(home) else "/", variables)


def _reach(policy: Policy, workspace: Path) -> list[Path]:
    return [workspace, *(real(workspace / os.path.expanduser(path)) for path in policy.sandbox.write)]


def refuse_unworkable(policy: Policy, workspace: Path) -> None:
    """At submission, since a mistake here would otherwise show as silence in the morning."""
    for number, url in enumerate(policy.notify.urls, start=1):
        import apprise

        if not (whole := notify.expanded(url, os.environ)):
            raise UsageError(f"notify.urls: {notify.variable_of(url)} is not set here. Set it to the URL.")
        if not apprise.Apprise().add(whole):
            raise UsageError(
                f"notify.urls: apprise cannot use number {number} ({notify.shown(url)}). Its service is unknown, "
                "a part is missing, or it needs a further library. Try it with: apprise -vv -b test URL"
            )
    if (wishes := wishes_of(policy, workspace, os.environ)) is None:
        return
    for program in _programs(wishes.command or ""):
        path = real(Path(wishes.folder, os.path.expanduser(os.path.expandvars(program))))
        if within(path, _reach(policy, workspace)) or (not path.exists() and (workspace / program).is_file()):
            raise UsageError(
                f"notify.command runs outside the sandbox, and the agent could rewrite {program}. "
                "Keep it outside the workspace and the writable paths, and give its whole path."
            )


def _programs(command: str) -> Iterator[str]:
    """The files that a shell line plainly runs."""
    lexer = shlex.shlex(command.replace("\n", " ; "), posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    words: list[str] = []
    with contextlib.suppress(ValueError):  # A here-document need not balance its quotes.
        words.extend(lexer)
    for before, word in zip([";", *words], words, strict=False):
        is_first = before in (";", "|", "&&", "||", "&", "(")
        if (is_first and "/" in word and "=" not in word) or INTERPRETER.fullmatch(os.path.basename(before)):
            yield word


def keep(wishes: Wishes | None, run: str, home: Home) -> None:
    """Of the variables, only the plain ones and those that the command names."""
    if wishes:
        named = set(re.findall(r"\$\{?(\w+)", wishes.command or ""))
        kept = {name: value for name, value in wishes.variables.items() if name in named or PLAIN.fullmatch(name)}
        home.wishes.mkdir(mode=0o700, exist_ok=True)
        write_file(home.wishes / run, json.dumps(asdict(replace(wishes, variables=kept))).encode())


def take(run: str, home: Home) -> Wishes | None:
    """Erases them. Of several who ask, one gets them."""
    path = home.wishes / run
    with contextlib.suppress(OSError, RecursionError, *MALFORMED):
        try:
            saved = read_file(path, maxima.JOB_BYTES)
        finally:
            path.unlink()
        fields = json.loads(saved)
        return Wishes(**{key: fields[key] for key in Wishes.__dataclass_fields__})
    return None


def grant(wishes: Wishes | None, folder: RunFolder, facts: Facts | None = None) -> None:
    """For a sealed run. It never raises: a run that cannot be told of has still ended as it did."""
    if wishes:
        try:
            from .notifying import notify as tell  # Seldom needed.

            tell(wishes, facts or read_facts(folder), folder)
        except (Exception, KeyboardInterrupt) as error:
            log("error", "notify.failed", exc_info=error)
            notice(f"could not notify ({type(error).__name__}). The verdict of run {folder.path.name} stands.")
