"""Where a run stood before it began: in the queue, after which run, and in which world."""

from collections.abc import Iterator

from .. import text
from ..journal.values import Json, from_name, name_text, seconds_of
from ..outcome.facts import Facts
from ..replay.pending import Pending
from .rows import LINE_WIDTH, Row


def queued_rows(note: Pending) -> Iterator[Row]:
    start = note.start
    yield "command", text.shorten(text.command_line(map(from_name, start["argv"])), 3 * LINE_WIDTH)
    yield "queued", f"{note.since[:19].replace('T', ' ')} UTC in {name_text(start['workspace'])} on {note.host}"
    if note.on == "slurm":
        yield "slurm", f"squeue --name supervisor-{note.run} says what it waits for"
    if wants := wanted(start["policy"]["hold"]):
        yield "wants", ", ".join(wants)
    yield from _after_and_world(note.facts)
    yield from (("check", name_text(check["run"])) for check in note.contract["checks"])
    yield "next", f"supervisor logs {note.run} -f"


def wait_and_world(facts: Facts) -> Iterator[Row]:
    if queued := facts.start.data.get("queued"):
        yield "queued", f"for {text.duration(seconds_of(facts.start.time) - seconds_of(queued['since']))} before that"
        if queued.get("job"):
            yield "slurm", f"job {name_text(queued['job'])} on {name_text(queued['node'])}"
    if not (facts.holds or facts.before) and (wants := wanted(facts.start.data["policy"]["hold"])):
        yield "wants", ", ".join(wants)
    yield from _after_and_world(facts)


def _after_and_world(facts: Facts) -> Iterator[Row]:
    if after := facts.start.data.get("after"):
        yield "after", str(after)
    declared, live = facts.start.data["policy"].get("world"), facts.sandbox and facts.sandbox.data["world"]
    yield "world", f"declared: {name_text(declared or 'none')}; live: {name_text(live or '-')}"


def wanted(hold: Json) -> list[str]:
    count = ["all GPUs" if hold["gpus"] == "all" else text.count(hold["gpus"], "GPU")] if hold["gpus"] else []
    return [*count, *(f"GPU {name_text(id)}" for id in hold["gpu"]), *map(name_text, hold["resources"])]
