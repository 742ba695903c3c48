"""What a user should hear about the queue without having asked."""

import shutil
from collections.abc import Iterable

from .. import maxima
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
    if not any(note.is_for_this_daemon for note in notes):
        return
    if presence.running(home) is None:
        notice("no daemon is running, so queued jobs will not start. Start it with: supervisor daemon")
    elif is_short_of_room(home):
        notice(f"{home.path} is nearly full, so queued jobs will not start. Make room, as with: supervisor prune")


def is_short_of_room(home: Home) -> bool:
    """Each job would then fail as it began, until none was left."""
    disk = shutil.disk_usage(home.path)
    return disk.free < min(maxima.ROOM_FOR_A_JOB_BYTES, disk.total // 20)
