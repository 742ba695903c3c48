"""The command group `snapshot`."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from .. import text
from ..console import notice
from ..errors import UsageError
from .common import JsonOption, command_settings, write, write_json, write_lines

if TYPE_CHECKING:
    from ..api.snapshots import Snapshots

Root = Annotated[str, typer.Option(metavar="DIR", help="The project's folder.")]
Out = Annotated[str, typer.Option(metavar="DIR", help="Where the snapshots are kept. This folder is not part of them.")]
Contract = Annotated[str | None, typer.Option(metavar="CMD", help="The check that must pass.", show_default=False)]
OUT = ".trace-audit"
EXIT_CANNOT_PROVE = 2


snapshot = typer.Typer(
    rich_markup_mode=None,
    help="""Compare a project before and after an agent that supervisor cannot start, such as one in an editor.

    \b
    Example:
      supervisor snapshot before
      supervisor snapshot prove --contract "pytest -q"
    """,
)


def _open_snapshots(root: str, out: str, contract: str | None) -> "Snapshots":
    from ..api.snapshots import Snapshots

    return Snapshots(root, out, contract if contract and contract.strip() else None, command_settings())


def _take_snapshot(phase: str, snapshots: "Snapshots", json: bool) -> None:
    taken = snapshots.take(phase)
    if json:
        write_json(taken)
        return
    read, tests = taken["file_count"], taken["contract"] and len(taken["contract"]["tests"])
    found = f"read {read:,} of {text.count(read + len(taken['unreadable']), 'file')}"
    found += "" if tests is None else f", found {text.count(tests, 'test')}"
    write(f"{found}: {text.printable(str(snapshots.out / phase))}.json\n")


def _write_diff(diff: dict[str, Any]) -> None:
    for kind in ("added", "removed", "changed", "unreadable"):
        write_lines(*(f"{kind:<10}  {path or '.'}" for path in diff[kind]))
    write(f"{diff['added_count']:,} added, {diff['removed_count']:,} removed, {diff['changed_count']:,} changed\n")


@snapshot.command()
def before(root: Root = ".", out: Out = OUT, contract: Contract = None, json: JsonOption = False) -> None:
    """Write before.json. With --contract, also list its tests, so that `prove` notices any that disappear.

    \b
    Example:
      supervisor snapshot before --contract "pytest -q"
    """
    _take_snapshot("before", _open_snapshots(root, out, contract), json)


@snapshot.command()
def after(root: Root = ".", out: Out = OUT, contract: Contract = None, json: JsonOption = False) -> None:
    """Write after.json.

    \b
    Example:
      supervisor snapshot after
    """
    _take_snapshot("after", _open_snapshots(root, out, contract), json)


@snapshot.command()
def diff(root: Root = ".", out: Out = OUT, contract: Contract = None, json: JsonOption = False) -> None:
    """Compare before.json with after.json, and write diff.json.

    \b
    Example:
      supervisor snapshot diff
    """
    (write_json if json else _write_diff)(_open_snapshots(root, out, contract).diff())


@snapshot.command()
def prove(root: Root = ".", out: Out = OUT, contract: Contract = None, json: JsonOption = False) -> int:
    """Take the second snapshot, compare, run the contract in a sandbox, and write prove.json.

    Exits 0 if the contract passed, 1 if it did not, and 2 without a contract or a first snapshot.

    \b
    Example:
      supervisor snapshot prove --contract "pytest -q"
    """
    try:
        proof = _open_snapshots(root, out, contract).prove()
    except UsageError as error:
        notice(error.message, hint=error.hint)
        if not contract:
            notice("no contract was given either", hint='Add one: --contract "pytest -q"')
        return EXIT_CANNOT_PROVE
    result = proof["contract"]
    (write_json if json else _write_diff)(proof if json else proof["diff"])
    if result is None:
        notice("there is no contract, so nothing is proved", hint='Add one: --contract "pytest -q"')
        return EXIT_CANNOT_PROVE
    if not json:
        tests = result["tests"]
        counted = f"ran {tests['ran']:,} of {tests['discovered']:,}" if tests else "no tests counted"
        reason = f" ({result['reason']})" if result["reason"] else ""
        write_lines(f"{result['status'].upper()}, {counted}{reason}: {result['cmd']}")
    return int(result["status"] != "passed")
