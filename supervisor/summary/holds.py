"""What a run held, and who else was there."""

from collections.abc import Iterator

from .. import text
from ..journal.values import Json, name_text
from ..outcome.facts import Facts
from .rows import Row, entries


def _shown(resource: Json, index: int | None) -> str:
    return text.shorten(name_text(resource), 60) if index is None else f"GPU {index}"


def heading(facts: Facts) -> list[str]:
    if not facts.holds:
        return []
    held = [_shown(hold.data["resource"], (hold.data.get("gpu") or {}).get("index")) for hold in facts.holds]
    return [text.printable(f"{text.some(held, 4)} held by {name_text(facts.holds[0].data['holder'])}")]


def neighbours(facts: Facts) -> Iterator[Row]:
    said: dict[str, None] = {}
    for entry in (*facts.holds, *entries(facts, "hold.release")):
        for neighbour in entry.data["neighbours"]:
            where = _shown(neighbour["resource"], neighbour["gpu"])
            if neighbour["holder"]:
                said[f"{name_text(neighbour['holder'])} on {where}"] = None
            for outsider in neighbour["outsiders"]:
                said[f"{name_text(outsider['name'] or 'a process')} (pid {outsider['pid']}, no hold) on {where}"] = None
            if not neighbour["holder"] and not neighbour["outsiders"]:
                said[f"someone unknown, perhaps, on {where}"] = None
    if said:
        yield "beside", text.some(list(said), 6)
    for entry in entries(facts, "run.neighbours"):
        yield "beside", f"in this workspace, so some changes may be theirs: run {text.some(entry.data['runs'])}"
