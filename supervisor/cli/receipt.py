import re
from typing import TYPE_CHECKING, Annotated

import typer

from .. import text
from ..console import notice
from ..errors import UsageError
from .shared import JsonOption, OutputOption, RunArgument, choice, output_file, sealed, write_json

if TYPE_CHECKING:
    from ..home import RunFolder
    from ..outcome.facts import Facts


def receipt(
    output: OutputOption,
    run: RunArgument = "last",
    reveal: Annotated[
        list[str] | None, typer.Option(metavar="SEQ", help="Open this entry, or all of a type: contract.declare.")
    ] = None,
    format: Annotated[str, typer.Option(metavar="supervisor|verify-proof", help="Whose format.")] = "supervisor",
    keep_secret: Annotated[bool, typer.Option("--keep-secret", help="Leave verify-proof's secret in.")] = False,
    json: JsonOption = False,
) -> None:
    """Write one file that proves a run to someone else: its verdict and its chain, but nothing that it saw.

    \b
    Example:
      supervisor receipt last -o run.receipt.json --reveal contract.declare
    """
    from ..durable import writing
    from ..journal.values import plain
    from ..verdict import proofledger
    from ..verdict.receipt import sealed_parts, write_receipt

    theirs = choice(format, ("supervisor", "verify-proof"), "--format") == "verify-proof"
    if theirs and reveal:
        raise UsageError("--reveal: a verify-proof receipt has no place for an entry. Leave out --format.")
    if keep_secret and not theirs:
        raise UsageError("--keep-secret is for --format verify-proof. Our own receipt opens entries with --reveal.")
    with sealed(run) as (home, folder, facts), output_file(output, home, folder) as target:
        steps = _steps(reveal or [], folder, facts)
        with writing(target) as file:
            if theirs:
                file.write(proofledger.encode(folder, facts.run, sealed_parts(folder), keep_secret=keep_secret))
            else:
                write_receipt(folder, file, steps)
    entries = facts.last.seq + 1
    if json:
        write_json(plain({"run": facts.run, "path": target, "entries": entries, "revealed": sorted(steps)}))
    else:
        notice(f"wrote {output}: the verdict and {entries:,} entries, {len(steps):,} of them revealed")


def _steps(typed: list[str], folder: "RunFolder", facts: "Facts") -> set[int]:
    from ..journal.reader import Reader
    from ..replay.history import parse_step

    words = {word for item in typed for word in item.lower().replace(",", " ").split()}
    types = {word for word in words if re.fullmatch(r"[a-z]+[.a-z]*", word)}
    steps, known = {parse_step(word, facts, "--reveal") for word in words - types}, set()
    for entry in Reader(folder.journal) if types else ():
        known.add(entry.type)
        if entry.type in types:
            steps.add(entry.seq)
    for word in types - known:
        hint = text.did_you_mean(word, known) or ". Give a step's number, or a type such as contract.declare."
        raise UsageError(f'--reveal: this run has no entry of the type "{word}"{hint}')
    return steps
