"""Add up the costs in a journal. Only recorded prices are used, so a total never changes."""

from collections import Counter
from collections.abc import Iterable
from decimal import Decimal
from typing import NamedTuple

from .. import limits
from ..journal.entries import AttemptCost, EntryData, ModelCost, ModelExchange, RunStart, SandboxStart
from ..journal.values import Json, name_text

GATEWAY, TRANSCRIPT = "gateway", "transcript"
OTHER_MODELS = "other models"
MAX_COUNT = 2**53 - 1  # The largest integer of a journal.
# The parts in which a cost is shown, and the kinds of item in each.
PARTS = {
    "input": ("input",),
    "cache_read": ("cache_read",),
    "cache_write": ("cache_write", "cache_write_1h"),
    "output": ("output",),
    "web_search": ("web_search",),
}
Item = tuple[str, int, str | None]


def dollars(items: Iterable[Item]) -> Decimal:
    """Add up the items that have a price."""
    amounts = (count * Decimal(rate) / (1000 if kind == "web_search" else 10**6) for kind, count, rate in items if rate)
    return sum(amounts, Decimal(0))


def is_unpriced(cost: ModelCost) -> bool:
    return any(rate is None for _, _, rate in cost.items)


class Part(NamedTuple):
    used: int  # Tokens, or searches.
    known: Decimal
    is_complete: bool

    def as_json(self) -> Json:
        return {"count": self.used, "usd": float(self.known) if self.is_complete else None}


class Costs:
    """The cost of some calls, with one row for each model and source of its counts and prices."""

    def __init__(self, rows: Iterable[ModelCost] = ()) -> None:
        self._rows: dict[tuple[str, str, str | None, bool], ModelCost] = {}
        self.unseen = 0  # Attempts of an agent whose calls are on no record.
        self.reported: Decimal | None = None  # The agent's own figure, if it gave one in each attempt.
        self.add(rows)

    def __bool__(self) -> bool:
        return bool(self._rows or self.unseen)

    def add(self, rows: Iterable[ModelCost]) -> None:
        for row in rows:
            key = (row.model, row.source, row.prices, row.subscription)
            if key not in self._rows and len(self._rows) >= limits.MAX_COST_MODELS:
                key = (OTHER_MODELS, *key[1:])
            total = self._rows.setdefault(key, ModelCost(*key[:3], [], calls=0, subscription=row.subscription))
            counts: Counter[tuple[str, str | None]] = Counter()
            for kind, count, rate in (*total.items, *row.items):
                counts[kind, rate] += count
            total.items = [(kind, min(count, MAX_COUNT), rate) for (kind, rate), count in counts.items()]
            total.calls += row.calls
            total.uncounted += row.uncounted

    @property
    def rows(self) -> list[ModelCost]:
        """The rows, the dearest first."""
        return sorted(self._rows.values(), key=lambda row: -dollars(row.items))

    @property
    def known(self) -> Decimal:
        """The dollars for all that has a count and a price."""
        return dollars(item for row in self._rows.values() for item in row.items)

    @property
    def is_complete(self) -> bool:
        return not self.unseen and not any(row.uncounted or is_unpriced(row) for row in self._rows.values())

    def part(self, name: str) -> Part:
        """Return the total of one of `PARTS`."""
        items = [item for row in self._rows.values() for item in row.items if item[0] in PARTS[name]]
        return Part(sum(count for _, count, _ in items), dollars(items), all(rate for _, _, rate in items))

    def as_json(self, *, by_model: bool = True) -> Json | None:
        """Return the `cost` of `show --json`, or None if there is no sign of a model call."""
        if not self:
            return None
        rows = self.rows
        summary = {
            "usd": float(self.known) if self.is_complete else None,
            "known_usd": float(self.known),
            "sources": sorted({row.source for row in rows}),
            "subscription": any(row.subscription for row in rows),
            "calls": sum(row.calls for row in rows),
            "uncounted": sum(row.uncounted for row in rows),
            "unpriced": sorted({row.model for row in rows if is_unpriced(row)}),
            "parts": {name: self.part(name).as_json() for name in PARTS if rows},
        }
        if not by_model:
            return summary
        models = [
            {"model": it.model, "prices": it.prices, **(Costs([it]).as_json(by_model=False) or {})} for it in rows
        ]
        return summary | {"reported_usd": float(self.reported) if self.reported else None, "models": models}


class RunCosts:
    """Follows a journal. An `attempt.cost` entry takes the place of its attempt's `model.call` entries."""

    FOLLOWS = (ModelExchange, AttemptCost, SandboxStart, RunStart)

    def __init__(self) -> None:
        self._attempts: list[AttemptCost] = []
        self._calls = Costs()  # Of the attempt that has not ended.
        self._writes_transcript = self._awaits_transcript = False

    def add(self, data: EntryData) -> None:
        match data:
            case ModelExchange():
                self._calls.add(_cost_of_call(data))
            case AttemptCost():
                self._attempts.append(data)
                self._calls, self._awaits_transcript = Costs(), False
            case SandboxStart():
                self._awaits_transcript = self._writes_transcript and data.recorder is not None and not data.models
            case RunStart():
                folders = data.policy.get("sandbox", {}).get("private", ())
                self._writes_transcript = any(folder.get("transcripts") for folder in folders)

    def total(self) -> Costs:
        total = Costs([*(row for attempt in self._attempts for row in attempt.models), *self._calls.rows])
        total.unseen = sum(it.unseen for it in self._attempts) + (self._awaits_transcript and not self._calls)
        reported = [Decimal(attempt.reported) for attempt in self._attempts if attempt.reported]
        if reported and len(reported) == len(self._attempts) and not self._calls:
            total.reported = sum(reported, Decimal(0))
        return total


def _cost_of_call(data: ModelExchange) -> list[ModelCost]:
    """Return a call's recorded cost. One that a crash cut off has none, and neither has one of an older release."""
    if isinstance(data.cost, list):
        return data.cost
    model = name_text(data.model or "")
    if usage := data.usage:
        counts = {"input": usage.input_tokens - usage.cached_tokens, "cache_read": usage.cached_tokens}
        counts["output"] = usage.output_tokens
        return [ModelCost(model, GATEWAY, None, [(kind, count, None) for kind, count in counts.items()])]
    return [] if data.ended == "failed" else [ModelCost(model, GATEWAY, None, [], uncounted=1)]
