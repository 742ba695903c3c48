"""A run's requests and model calls, added up. No outcome depends on these."""

from collections import Counter
from dataclasses import dataclass, field

from ..journal.values import Json, name_text
from ..policy.hosts import spelt


def place(data: Json) -> str:
    return spelt(name_text(data["host"]), data["port"])


def tokens(data: Json) -> tuple[int, int] | None:
    """Those of a call's prompt, and of its reply."""
    usage = data.get("usage") or {}
    return (int(usage["input_tokens"]), int(usage.get("output_tokens", 0))) if "input_tokens" in usage else None


@dataclass
class Totals:
    reached: Counter[str] = field(default_factory=Counter)
    refused: Counter[str] = field(default_factory=Counter)
    refusals: dict[str, Json] = field(default_factory=dict)  # The last one of each place, the latest last.
    unobserved: Counter[str] = field(default_factory=Counter)  # The agent's, where a model may have been called.
    models: Counter[str] = field(default_factory=Counter)
    endings: Counter[str] = field(default_factory=Counter)
    input_tokens: int = 0
    output_tokens: int = 0
    uncounted: int = 0

    def add_request(self, data: Json) -> None:
        where = place(data)
        (self.reached if data["allowed"] else self.refused)[where] += 1
        if not data["allowed"]:
            self.refusals.pop(where, None)
            self.refusals[where] = data
        elif data.get("via") != "gateway" and not data.get("why") and not data.get("by_check"):
            self.unobserved[where] += 1

    def add_call(self, data: Json) -> None:
        self.models[name_text(data["model"] or "unnamed")] += 1
        self.endings[ended := data.get("ended", "complete")] += 1
        counted = tokens(data)
        self.uncounted += counted is None and ended != "failed"
        self.input_tokens += counted[0] if counted else 0
        self.output_tokens += counted[1] if counted else 0

    def network_json(self) -> Json:
        return {"reached": dict(self.reached), "refused": dict(self.refused)}

    def models_json(self, recorded: bool, sampled: bool) -> Json:
        """Null stands for what was not looked at, and is never the same as 0."""
        counts = {
            "calls": self.models.total(),
            "failed": self.endings["failed"],
            "cut_off": self.endings["cut-off"],
            "input_tokens": self.input_tokens,
            "output_tokens": self.output_tokens,
            "uncounted": self.uncounted,
        }
        return {
            "recorded": recorded,
            **(counts if recorded else dict.fromkeys(counts)),
            "unobserved": self.unobserved.total() or (None if sampled else 0),
        }
