"""Which jobs to start now. Nothing here touches a disk or a clock.

1. Jobs go in the order of their submission, as far as these rules let them.
2. One that follows another run stays until that has ended.
3. Only so many run at once. One that waits for its holds does not count, and is first once they are free.
4. Of those that ask for the same holds, one at a time joins the machine's line for them; the rest cost no process.
   But a time limit on the wait must start to count, so then they all join it, one after another.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Literal

from .. import maxima
from .queue import Queued
from .turns import GOING, READY, STARTING, WAITING, Active, places_taken

Predecessor = Literal["going", "ended", "failed"]


def choose(
    queued: Sequence[Queued], active: dict[str, Active], limit: int, predecessor: Callable[[str], Predecessor]
) -> Iterator[tuple[str, Active]]:
    free = limit - places_taken(active) - sum(job.phase == READY for job in active.values())
    # Each that has yet to get its holds may come to wait for them.
    waiting = sum(job.phase != GOING and (job.phase != STARTING or bool(job.need)) for job in active.values())
    unstarted = {job.run for job in queued}
    hurried = {job.need for job in queued if job.hurried and job.run not in active}
    in_line = {
        job.need for job in active.values() if job.phase == STARTING or (job.phase != GOING and job.need not in hurried)
    }

    for job in queued:
        if job.run in active or job.after in unstarted:
            continue
        before = predecessor(job.after) if job.after else "ended"
        room_to_wait = waiting < maxima.WAITING_JOBS
        if before == "failed" and room_to_wait:
            waiting += 1
            yield job.run, Active(WAITING, "")  # It needs no place to record that it cannot start.
        elif before == "ended" and free > 0 and (not job.need or (room_to_wait and job.need not in in_line)):
            free -= 1
            waiting += bool(job.need)
            in_line.add(job.need)
            yield job.run, Active(STARTING, job.need)
