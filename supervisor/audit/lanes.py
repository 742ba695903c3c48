"""Declared lanes, measured against recorded calls."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ..journal.values import Json
from ..policy.lanes import Lane
from ..replay.calls import ModelCall
from .context import Block, Context
from .recognising import Recogniser

MOST_SAMPLES = 3
MOST_SOURCES = 200


class Place(NamedTuple):
    time: str
    run: str
    seq: int


@dataclass
class Tally:
    rows: int = 0
    bytes: int = 0
    most: int = 0
    last: Place | None = None

    def add(self, size: int, place: Place) -> None:
        self.rows, self.bytes, self.most = self.rows + 1, self.bytes + size, max(self.most, size)
        self.last = max(self.last or place, place)

    def as_json(self) -> Json:
        last = self.last
        seen = {"last_seen": last and last.time, "last_run": last and last.run, "last_seq": last and last.seq}
        return {"rows": self.rows, "bytes": self.bytes, "most_bytes": self.most} | seen


@dataclass
class LaneTally(Tally):
    overruns: int = 0
    under: set[int] | None = None  # The lanes that have held every byte of this one so far.


@dataclass
class Undeclared(Tally):
    samples: dict[str, tuple[int, Place]] = field(default_factory=dict)

    def offer(self, sample: str, size: int, place: Place) -> None:
        """The largest are kept."""
        self.samples.setdefault(sample, (size, place))
        if len(self.samples) > MOST_SAMPLES:
            del self.samples[min(reversed(self.samples), key=lambda kept: self.samples[kept][0])]


class Measure:
    def __init__(self, lanes: Sequence[Lane]) -> None:
        self._lanes = lanes
        self._recogniser = Recogniser(lanes)
        self._tallies = [LaneTally() for _ in lanes]
        self._undeclared: dict[tuple[str, str | None], Undeclared] = {}
        self._calls = self._read = self._bytes = 0

    def add_run(self, run: str, calls: Iterable[ModelCall]) -> None:
        context = Context()
        for call in calls:
            self._calls += 1
            if call.request_body is not None or call.entry.data.get("bytes") == 0:
                self._read += 1
                self._add_call(context.blocks(call), Place(call.entry.time, run, call.entry.seq))

    def _add_call(self, blocks: list[Block], place: Place) -> None:
        sizes, undeclared = Counter[int](), Counter[tuple[str, str | None]]()
        for block in blocks:
            shares = self._recogniser.shares(block)
            self._bytes += block.size
            for number, size in shares.sizes.items():
                sizes[number] += size
                tally = self._tallies[number]
                tally.under = shares.under[number] if tally.under is None else tally.under & shares.under[number]
            if shares.undeclared:
                source = self._source(block)
                undeclared[source] += shares.undeclared
                self._undeclared.setdefault(source, Undeclared()).offer(shares.sample, shares.undeclared, place)
        for number, size in sizes.items():
            budget = self._lanes[number].budget
            self._tallies[number].add(size, place)
            self._tallies[number].overruns += budget is not None and size > budget
        for source, size in undeclared.items():
            self._undeclared[source].add(size, place)

    def _source(self, block: Block) -> tuple[str, str | None]:
        named = block.role, block.tool
        has_room = named in self._undeclared or len(self._undeclared) < MOST_SOURCES
        return named if block.role == "tool" and has_room else (block.role, None)

    def _under(self, number: int) -> Lane | None:
        """Of two lanes with the same bytes, the one that is recognised more broadly, or declared first, has them."""

        def rank(lane: int) -> tuple[bool, bool, int]:
            return bool(self._lanes[lane].pattern), bool(self._lanes[lane].tool), lane

        for other in sorted(self._tallies[number].under or (), key=rank):
            same = number in (self._tallies[other].under or ())
            if self._lanes[other].emits == "log" and not (same and rank(number) < rank(other)):
                return self._lanes[other]
        return None

    def _state(self, number: int) -> str:
        seen = self._tallies[number].rows > 0
        if self._lanes[number].emits != "log":
            return "mislabelled" if seen else "dead"
        return "unexercised" if not seen else "double-counted" if self._under(number) else "live"

    def as_json(self) -> Json:
        lanes = [
            {"name": lane.name, "state": self._state(number), "trust": lane.trust, "emits": lane.emits}
            | tally.as_json()
            | {"budget": lane.budget, "overruns": tally.overruns, "under": getattr(self._under(number), "name", None)}
            for number, (lane, tally) in enumerate(zip(self._lanes, self._tallies, strict=True))
        ]
        undeclared = [
            {"role": role, "tool": tool} | tally.as_json() | {"samples": _samples(tally)}
            for (role, tool), tally in sorted(self._undeclared.items(), key=lambda item: -item[1].bytes)
        ]
        return {
            "calls": self._calls,
            "read": self._read,
            "bytes": self._bytes,
            "lanes": lanes,
            "undeclared_bytes": sum(tally.bytes for tally in self._undeclared.values()),
            "undeclared": undeclared,
        }


def _samples(tally: Undeclared) -> list[Json]:
    largest = sorted(tally.samples.items(), key=lambda item: -item[1][0])
    return [{"text": text, "bytes": size, "run": place.run, "seq": place.seq} for text, (size, place) in largest]
