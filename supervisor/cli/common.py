"""Arguments, options and output functions that several commands share."""

import json
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from inspect import Parameter, Signature
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer

from .. import console, text
from ..errors import UsageError
from ..fs import write_all
from ..state_dir import RunFolder, StateDir

if TYPE_CHECKING:
    from ..outcome.facts import Facts
    from ..settings import Settings
    from ..store.reader import Store

T = TypeVar("T")
Texts = list[str] | None
RunArgument = Annotated[
    str,
    typer.Argument(
        metavar="RUN", help='A run\'s name, its id (or the start or end of it), "last", or the path of a record.'
    ),
]
CommandArgument = Annotated[Texts, typer.Argument(metavar="-- COMMAND...", help="The command and its arguments.")]
DryRunOption = Annotated[bool, typer.Option("--dry-run", "-n", help="Show what would be done, and change nothing.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]

MAX_PATHS = 20
MIN_LAST_COLUMN_WIDTH = 20
COLOURS = {"red": 31, "green": 32, "yellow": 33, "cyan": 36, "bold": 1, "dim": 2}
OUTCOME_COLOURS = {
    "passed": "green",
    "review": "yellow",
    "review (accepted)": "green",
    "failed": "red",
    "void": "red",
    "interrupted": "yellow",
    "not-started": "yellow",
}


def command_settings() -> "Settings":
    """Load the settings, set up logging, and seal the runs whose supervisor has died. Most commands start here."""
    from ..settings import load_settings

    loaded = load_settings()
    console.configure_log(loaded.log)
    if StateDir(loaded.home).local_unsealed_ids():
        from ..runs.liveness import has_dead_runs

        if has_dead_runs(StateDir(loaded.home)):
            from ..runner.recovery import seal_dead_runs  # Slow to import, and seldom needed.

            seal_dead_runs(StateDir(loaded.home))
    if StateDir(loaded.home).transaction_ids():
        from ..replay.recovery import finish_transactions

        finish_transactions(StateDir(loaded.home))
    return loaded


def refresh_slurm_jobs(home: StateDir, run: str | None = None) -> None:
    """Update the state of the runs that were submitted to Slurm, before a command reports it."""
    if home.slurm_run_ids():
        from ..runner.wait import slurm_poller

        slurm_poller(home, run)()


@contextmanager
def open_run(run: str | RunFolder) -> Iterator[tuple[StateDir, RunFolder, "Facts"]]:
    """Find a run and read its facts. A journal from elsewhere may lack fields, which becomes a `UsageError`."""
    from ..outcome.facts import MALFORMED
    from ..runs.lookup import find_run, read_facts
    from ..store.reader import ContentMissing

    home = StateDir(command_settings().home)
    folder = run if isinstance(run, RunFolder) else find_run(run, home)
    try:
        yield home, folder, read_facts(folder)
    except ContentMissing as error:
        if folder.path.parent in (home.runs, home.undos):
            raise
        raise UsageError(
            f"{error}. {folder.source or folder.path} does not include it", hint="Ask for a complete export."
        ) from None
    except (*MALFORMED, OverflowError) as error:
        console.log("error", "journal.malformed", exc_info=error)
        record = folder.source or folder.journal
        raise UsageError(
            f"{record} is damaged: required fields are missing or invalid", hint="Check it with: supervisor verify"
        ) from None


@contextmanager
def open_run_and_store(run: str | RunFolder) -> Iterator[tuple[StateDir, RunFolder, "Facts", "Store"]]:
    from ..replay.history import open_store

    with open_run(run) as (home, folder, facts), closing(open_store(folder, home)) as store:
        yield home, folder, facts, store


def refuse_saved_workspace(folder: RunFolder, home: StateDir) -> None:
    """Raise `UsageError` if the folder is not a run, but a workspace that `restore` saved for undoing."""
    if folder.path.parent == home.undos:
        raise UsageError(
            f"{folder.path.name} is an undo point, not a run", hint="Use it with supervisor restore or supervisor diff."
        )


@contextmanager
def open_sealed_run(run: str) -> Iterator[tuple[StateDir, RunFolder, "Facts"]]:
    """Find a run and read its facts, and refuse it if it has no verdict yet."""
    with open_run(run) as (home, folder, facts):
        if not folder.verdict.exists():
            raise UsageError(
                f"run {facts.run} has no verdict yet",
                hint=f"Wait for it, on the host where it runs: supervisor wait {facts.run}",
            )
        yield home, folder, facts


@contextmanager
def output_file(value: str, home: StateDir, folder: RunFolder) -> Iterator[Path]:
    """Yield the path that `-o` names, unless it is part of a record. A failed write becomes a `UsageError`."""
    target = Path("/dev/stdout" if value == "-" else os.path.abspath(os.path.expanduser(value)))
    real = Path(os.path.realpath(target))
    record = (folder.journal, folder.verdict, folder.acceptance, folder.stamp, folder.source)
    if real.is_relative_to(home.path) or real in record:
        raise UsageError(f"-o: {value} would overwrite part of a record", hint="Choose another place.")
    try:
        yield target
    except BrokenPipeError:
        raise
    except OSError as error:
        raise UsageError(f"cannot write {value}: {error.strerror}", hint="Choose another place with -o.") from None


def parse_choice(value: str, choices: Sequence[str], flag: str) -> str:
    """Return a flag's value in lower case, or raise `UsageError` if it is not one of the choices."""
    if (word := value.strip().lower()) not in choices:
        guess = text.did_you_mean(word, choices)
        hint = None if guess else f"Choose {' or '.join(choices)}."
        raise UsageError(f'{flag}: "{value}" is not known{guess}', hint=hint)
    return word


def parse_flag(value: str, parse: Callable[[str], T], flag: str) -> T:
    """Parse a flag's value. A `ValueError` becomes a `UsageError` that names the flag."""
    try:
        return parse(value)
    except ValueError as error:
        raise UsageError(f"{flag}: {error}.") from None


def parse_patterns(patterns: Sequence[str] | None, flag: str) -> list[str]:
    """Validate the gitignore patterns that were given with a flag, and return them in normal form."""
    if not patterns:
        return []
    from ..policy.load import validate_layer

    return list(validate_layer({"record": {"ignore": patterns}}, "", {"record.ignore": flag})["record"]["ignore"])


def write(data: str | bytes) -> None:
    """Write to standard output, without buffering."""
    write_all(1, data if isinstance(data, bytes) else data.encode("utf-8", "backslashreplace"))


def write_lines(*lines: str) -> None:
    """Print each text as one line, with its control characters escaped."""
    write("".join(f"{text.printable(line)}\n" for line in lines))


def write_json(value: object, *, indent: int | None = 2) -> None:
    # Only printable ASCII, so that a name in the output cannot send control codes to a terminal.
    write(json.dumps(value, indent=indent).replace("\x7f", "\\u007f") + "\n")


def write_journal_json(value: object) -> None:
    """Print JSON in which paths, bytes and floats are encoded as in a journal."""
    from ..journal.values import to_journal_value

    write_json(to_journal_value(value))


def write_rows(rows: Iterable[Sequence[str]], width: int = 8) -> None:
    """Print indented rows of labels and a value. The labels' width is fixed, so that separate calls line up."""
    write_lines(*("".join(f"  {label:<{width}}" for label in labels) + f"  {value}" for *labels, value in rows))


def write_table(
    header: Sequence[str],
    rows: Iterable[Sequence[str]],
    state_colour: Callable[[str], str | None],
    *,
    right_aligned: Collection[str] = (),
    wrap: bool = False,
) -> None:
    """Print a table whose cells are plain text. `state_colour` gives the colour of a cell in the STATE column.

    On a terminal the last column is shortened to fit, or wrapped with `wrap`. In a pipe, every cell is whole.
    """
    from rich.cells import cell_len
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    cells = [[text.printable(cell) for cell in row] for row in rows]
    *widths, last_width = (max(map(cell_len, column)) for column in zip(header, *cells, strict=True))
    used = sum(widths) + 2 * len(widths)
    room = max(Console().width - used, MIN_LAST_COLUMN_WIDTH) if os.isatty(1) else last_width
    columns = (Column(name, justify="right" if name in right_aligned else "left", overflow="fold") for name in header)
    table = Table(*columns, box=None, pad_edge=False, header_style=None)
    table.columns[-1].max_width = room
    for *first, last in cells:
        row = zip(header, [*first, last if wrap or not os.isatty(1) else text.shorten(last, room)], strict=True)
        table.add_row(*(Text(cell, (name == "STATE" and state_colour(cell)) or "") for name, cell in row))
    # A height as well: without one, rich ignores the width on a dumb terminal.
    colours: Any = "standard" if _uses_colour(1) else None
    screen = Console(width=used + room, height=1, color_system=colours, markup=False, emoji=False, highlight=False)
    with screen.capture() as captured:
        screen.print(table)
    write("".join(f"{line.rstrip()}\n" for line in captured.get().splitlines()))


def reasons_json(reasons: Mapping[bytes, str]) -> list[dict[str, object]]:
    return [{"path": path, "why": why} for path, why in reasons.items()]


def write_paths(label: str, paths: Mapping[bytes, str]) -> None:
    """Print a labelled row for each path, with its note if it has one. A long list is cut short."""
    lines = [os.fsdecode(path) + (f" ({note})" if note else "") for path, note in paths.items()]
    if len(lines) > MAX_PATHS + 1:
        lines[MAX_PATHS:] = [f"and {len(lines) - MAX_PATHS:,} more; --json lists them"]
    write_rows((label, line) for line in lines)


def _uses_colour(fd: int) -> bool:
    return os.isatty(fd) and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def colourize(content: str, colour: str | None, fd: int) -> str:
    """Colour a text, if `fd` is a terminal and the user has not turned colour off."""
    return f"\x1b[{COLOURS[colour]}m{content}\x1b[0m" if colour and _uses_colour(fd) else content


def option(metavar: str | None, help: str, *names: str) -> Any:
    """Declare a command-line option whose help does not show its default."""
    return typer.Option(*names, metavar=metavar, help=help, show_default=False)


def with_policy_flags(command: Callable[..., int]) -> Callable[..., int]:
    """Give `run`, `check` or `hold` the flags that the policy's schema declares for it.

    The command receives them in `**options`. In --help they come before its keyword-only parameters.
    """
    from ..policy.schema import flagged_keys

    signature = Signature.from_callable(command)
    parameters = [parameter for name, parameter in signature.parameters.items() if name != "options"]
    for name, (_, flag, unset) in flagged_keys().items():
        if offered := {"run": True, "check": flag.check, "hold": flag.hold}[command.__name__]:
            info = option(flag.metavar, offered if isinstance(offered, str) else flag.help, flag.option)
            kind, default = {(): (Texts, None), False: (bool, False), None: (str | None, None)}[unset]
            hint: Any = Annotated[kind, info]
            parameters.append(Parameter(name, Parameter.POSITIONAL_OR_KEYWORD, default=default, annotation=hint))
    vars(command)["__signature__"] = signature.replace(parameters=sorted(parameters, key=lambda it: it.kind))
    return command
