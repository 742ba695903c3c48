"""What a user should hear about the queue without having asked."""

from collections.abc import Iterable

from ..console import notice
from ..home import Home
from ..replay.finding import still_queued
from . import presence


def tell_of_damage(home: Home) -> None:
    for path in sorted(home.queue.glob("damaged-*.sqlite")):
        notice(
            f"the queue was damaged, and is set aside as {path}. Jobs that were lost are sealed as not-started. "
            "It may hold their secrets: remove it when you are done with it."
        )


def tell_if_unattended(home: Home, runs: Iterable[str]) -> None:
    notes = filter(None, (still_queued(home.run(run)) for run in runs))
    if presence.running(home) is None and any(note.is_for_this_daemon for note in notes):
        notice("no daemon is running, so queued jobs will not start. Start it with: supervisor daemon")
