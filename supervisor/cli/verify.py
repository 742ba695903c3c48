from typing import Annotated

import typer

from .. import text
from ..errors import Altered, CannotDecide
from .shared import JsonOption, RunArgument, paint, settings, write, write_json


def verify(
    run: RunArgument = "last",
    key: Annotated[
        str | None, typer.Option(metavar="PEM", help="The signer's public key; else this machine's own.")
    ] = None,
    require: Annotated[
        str | None, typer.Option(metavar="OUTCOME", help='Exit 4 unless this is the outcome, as in "passed".')
    ] = None,
    json: JsonOption = False,
) -> None:
    """Check a run's signature and journal, and derive its outcome again.

    Exits 0 authentic, whatever the outcome; 1 altered; 3 cannot decide; 4 authentic, but not as required.

    \b
    Example:
      supervisor verify last --require passed
    """
    from ..api.verifying import verify as verify_run
    from ..verdict import verify as verifying

    settings()
    wanted = None if require is None else verifying.parse_requirement(require)
    try:
        verified = verify_run(run, key=key)
    except (Altered, CannotDecide) as error:
        if json:
            write_json({"status": "altered" if isinstance(error, Altered) else "undecided", "why": str(error)})
        raise
    if json:
        met = wanted in (None, verified.outcome)
        write_json({"status": "authentic", "keyid": verified.keyid, "requirements_met": met} | verified.predicate)
    else:
        entries = verified.predicate["journal"]["entries"]
        write(
            f"{paint('AUTHENTIC', 'bold', 1)}  {text.printable(verified.run)}   outcome: {verified.outcome}\n"
            f"  signed by key {verified.keyid[:16]}; checked {entries:,} of {entries:,} entries\n"
        )
    if wanted:
        verifying.require(verified, wanted)
