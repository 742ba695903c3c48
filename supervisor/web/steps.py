"""The timeline as flat rows, in the order and the words of `supervisor replay`."""

from collections.abc import Iterable

from .. import maxima, text
from ..journal.values import Json
from ..replay.timeline import Step, flatten, fold
from .output import Output


def rows(steps: list[Step], began: float, output: Output) -> Json:
    everything = list(flatten(steps))
    notable = set(map(id, flatten(fold(steps, len(everything)))))

    def take(some: Iterable[Step]) -> list[Json]:
        taken: list[Json] = []
        room = maxima.PAGE_STEP_CHARACTERS // 2
        for step in some:
            row: Json = _row(step, output) | {"after": round(step.time - began, 1), "minor": id(step) not in notable}
            if (room := room - len(row["text"]) - len(row["note"])) < 0 or len(taken) == maxima.PAGE_STEPS // 2:
                break
            taken.append(row)
        return taken

    # If not all fit, the middle goes: how a run began and how it ended say the most.
    head = take(everything)
    tail = take(reversed(everything[len(head) :]))[::-1]
    left_out = len(everything) - len(head) - len(tail)
    if left_out:
        said = f"{text.count(left_out, 'step')} are left out here; supervisor replay shows them"
        head.append(head[-1] | {"kind": "gap", "depth": 0, "failed": False, "minor": False, "text": said, "note": ""})
    return {"steps": head + tail, "left_out": left_out}


def _row(step: Step, output: Output) -> Json:
    facts, kind, said, note = step.facts, step.kind, text.printable(step.said), ""
    if kind == "output":
        said = "\n".join(output.last_lines(maxima.PAGE_OUTPUT_LINES_OF_A_STEP, facts["from"], facts["to"]))
    elif kind == "change":
        kind = facts["change"]
    elif kind == "command":
        folder = facts["folder"] not in (".", "") and f"in {text.shorten(facts['folder'], 40)}"
        took = "seconds" in facts and text.duration(facts["seconds"])
        note = text.printable(", ".join(part for part in (folder, facts["status"], took) if part))
    else:
        kind = {"network.request": "network", "model.call": "model"}.get(facts.get("type", ""), "event")
    return {"seq": step.seq, "kind": kind, "depth": step.depth, "failed": step.failed, "text": said, "note": note}
