"""What `replay --rerun` and `bisect` share: their flags, and the run that they work on."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING, Annotated

import typer

from ..console import notice
from ..errors import UsageError
from .shared import opened, settings

if TYPE_CHECKING:
    from ..rerun.copy import Subject

Texts = list[str] | None
PolicyOption = Annotated[Texts, typer.Option(metavar="NAME|FILE", help="A preset or policy file for the sandbox.")]
EnvOption = Annotated[Texts, typer.Option(metavar="NAME[=VALUE]", help="Pass a variable into the sandbox.")]


@contextmanager
def subject_of(run: str, policies: Texts, env: Texts) -> Iterator["Subject"]:
    from ..policy.parsing import checked
    from ..replay.contents import open_store
    from ..rerun.copy import Subject
    from ..verdict.verify import is_ours

    flags = checked({"sandbox": {"env": env}} if env else {}, "", {"sandbox.env": "--env"})
    with opened(run) as (home, folder, facts), closing(open_store(folder, home)) as store:
        if folder.path.parent == home.undos:
            raise UsageError(f"{facts.run} is a saved workspace, not a run. Use it with restore or diff.")
        ours = is_ours(folder, home)
        if not ours:
            notice("this run is not one of yours, so its policy is ignored; its commands run under your own.")
        yield Subject(folder, facts, store, ours, settings(), policies or [], flags)
