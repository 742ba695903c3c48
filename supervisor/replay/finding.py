"""From what a user types as RUN to a run's folder, and to where that run stands."""

import os
from itertools import groupby
from pathlib import Path

from .. import maxima, text
from ..durable import open_regular
from ..errors import Altered, UsageError
from ..home import JOURNAL, UNDO, VERDICT, Home, RunFolder
from ..journal.chain import Entry
from ..journal.parsing import loads
from ..journal.reader import Reader
from ..journal.values import name_text
from ..journal.writer import is_being_written
from ..outcome.facts import MALFORMED, Facts, gather
from . import archive


def find_run(name: str | os.PathLike[str], home: Home) -> RunFolder:
    found = find(name, home)
    if isinstance(found, RunFolder):
        return found
    raise UsageError(f"{found} is not a run or an export. If it is a receipt, it has no contents: use verify or show.")


def find(name: str | os.PathLike[str], home: Home) -> RunFolder | Path:
    """A run's folder, or else a file that may be a receipt."""
    typed = name.strip().lower() if isinstance(name, str) else ""
    if typed == "last":
        return _last(home)
    if typed.startswith(UNDO) and "/" not in typed and (home.undos / typed).is_dir():
        return RunFolder(home.undos / typed)
    ids = home.run_ids() if typed and "/" not in typed else []
    matching = [run for run in ids if run.startswith(typed)]
    if len(matching) == 1:
        return RunFolder(home.runs / matching[0])
    path = Path(os.path.abspath(os.path.expanduser(name)))
    path = path.parent if path.name in (JOURNAL, VERDICT) else path
    if os.path.lexists(path / JOURNAL) or os.path.lexists(path / VERDICT):
        return RunFolder(Path(os.path.realpath(path)))
    if os.path.isfile(path):
        try:
            return archive.unpack(path) if archive.is_export(path) else path
        except OSError as error:
            raise UsageError(f"cannot open {path}: {error.strerror}") from None
    if matching:
        raise UsageError(f'"{name}" starts several runs: {text.some(matching)}. Type more of the id.')
    hint = text.did_you_mean(typed, ["last", *ids[:1000]]) or '. Give an id, "last" or the path of a record.'
    raise UsageError(f'there is no run "{name}" in {home.runs}{hint}')


def _last(home: Home) -> RunFolder:
    """The newest run of the workspace that we stand in, else the newest."""
    try:
        here = Path.cwd()
    except OSError:
        here = Path("/")
    newest = None
    # An id gives the start only to the second.
    for _, ids in groupby(home.run_ids(), key=lambda run: run.rpartition("-")[0]):
        starts = [(start, folder) for run in ids if (start := first_entry(folder := RunFolder(home.runs / run)))]
        for start, folder in sorted(starts, key=lambda found: found[0].time, reverse=True):
            newest = newest or folder
            if here.is_relative_to(name_text(start.data["workspace"])):
                return folder
    if newest is None:
        raise UsageError(f"there is no run yet in {home.runs}. Start one with: supervisor run -- COMMAND")
    return newest


def first_entry(folder: RunFolder) -> Entry | None:
    """Unchecked, so that `last` still finds a run whose first line was altered."""
    try:
        with open(open_regular(folder.journal), "rb") as file:
            fields = loads(file.readline(maxima.JOURNAL_LINE_BYTES))
        name_text(fields["data"]["workspace"])
        return Entry(0, str(fields["time"]), "run.start", fields["data"], "", "")
    except (OSError, *MALFORMED):
        return None


def read_facts(folder: RunFolder) -> Facts:
    try:
        return gather(Reader(folder.journal))
    except OSError as error:
        raise UsageError(f"cannot read {folder.journal}: {error.strerror}") from None
    except Altered as error:
        raise UsageError(f"cannot read run {(folder.source or folder.path).name}: {error}") from None


def state_of(folder: RunFolder, facts: Facts) -> str:
    if facts.end is not None:
        return "done"
    if facts.start.data["host"] == os.uname().nodename and is_being_written(folder.journal):
        return "running" if facts.before else "waiting"
    return "unknown"
