from typing import Annotated

import typer

from .. import text
from ..errors import UsageError
from .shared import JsonOption, RunArgument, sealed, write, write_json


def anchor(
    run: RunArgument = "last",
    url: Annotated[
        str | None, typer.Option("--url", metavar="URL", help="An RFC 3161 authority; else anchor.url.")
    ] = None,
    json: JsonOption = False,
) -> None:
    """Get a time stamp for a run's verdict. Only a hash leaves this machine.

    A run keeps its first stamp. Exits 70 if the authority gives none.

    \b
    Example:
      supervisor anchor last --url https://tsa.example.org/
    """
    from ..verdict import anchoring
    from ..verdict.verify import is_ours

    url = None if url is None else anchoring.check_url(url, "--url")
    with sealed(run) as (home, folder, facts):
        if folder.source:
            raise UsageError("an export cannot be changed. Anchor the run where it lies, and export it again.")
        stamp = anchoring.stamp_of(folder)
        new = stamp is None
        if stamp is None:
            # A stranger's journal does not get to choose where we connect.
            url = url or (anchoring.asked_url(facts) if is_ours(folder, home) else None) or _users_own()
            if not url:
                raise UsageError("there is no default authority. Name one with --url, or anchor.url in the policy.")
            stamp = anchoring.anchor(folder, url)
    if json:
        write_json({"run": facts.run, "time": stamp.time.isoformat(), "new": new})
    elif new:
        write(f"anchored {text.printable(facts.run)} at {stamp.shown}\n")
    else:
        write(text.printable(f"already anchored at {stamp.shown}. For another stamp, remove {folder.stamp}") + "\n")


def _users_own() -> str | None:
    from ..rerun.guarding import todays_policy

    return todays_policy([], {}).policy.anchor.url
