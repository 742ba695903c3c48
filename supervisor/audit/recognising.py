"""Which bytes of a block belong to which lane."""

import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from .. import maxima
from ..errors import UsageError
from ..policy.lanes import Lane
from .context import Block, size_of
from .patience import cpu_limit

Spans = list[tuple[int, int]]
SAMPLE_CHARACTERS = 200
REMEMBERED_BYTES = 64 * maxima.MIB


class Shares(NamedTuple):
    sizes: dict[int, int]  # By the lane's number, for those that have a share.
    under: dict[int, set[int]]  # For each of them, the others that hold all of its share.
    undeclared: int
    sample: str


class Recogniser:
    def __init__(self, lanes: Sequence[Lane]) -> None:
        self._lanes = lanes
        self._patterns = [lane.pattern and re.compile(lane.pattern, re.DOTALL) for lane in lanes]
        # A conversation sends each block again with every later call.
        self._known: dict[Block, Shares] = {}
        self._known_bytes = 0

    def shares(self, block: Block) -> Shares:
        if (shares := self._known.get(block)) is None:
            self._known_bytes += len(block.text) + 1000
            if self._known_bytes > REMEMBERED_BYTES:
                self._known, self._known_bytes = {}, 0
            shares = self._known[block] = self._share_out(block)
        return shares

    def _share_out(self, block: Block) -> Shares:
        text = block.text
        spans = {number: found for number in range(len(self._lanes)) if (found := self._spans(number, block))}
        # The blank lines between two lanes are nobody's context.
        gaps = [gap for start, end in _gaps(spans, len(text)) if (gap := text[start:end]).strip()]
        return Shares(
            {number: sum(size_of(text[start:end]) for start, end in own) for number, own in spans.items()},
            {number: {it for it in spans if it != number and _holds(spans[it], own)} for number, own in spans.items()},
            sum(map(size_of, gaps)),
            max(gaps, key=len, default="").strip()[:SAMPLE_CHARACTERS],
        )

    def _spans(self, number: int, block: Block) -> Spans:
        lane, pattern = self._lanes[number], self._patterns[number]
        # A tool that is only offered, or only asked, has brought nothing in.
        roles = lane.role or (("tool",) if lane.tool else ())
        if roles and block.role not in roles:
            return []
        if lane.tool and not (block.tool and any(fnmatchcase(block.tool.lower(), name.lower()) for name in lane.tool)):
            return []
        if not pattern:
            return [(0, len(block.text))]
        with cpu_limit(maxima.PATTERN_SECONDS, _too_slow(lane)):
            return _joined(found.span() for found in pattern.finditer(block.text) if found.end() > found.start())


def _joined(ordered: Iterator[tuple[int, int]]) -> Spans:
    spans: Spans = []
    for start, end in ordered:
        if spans and start <= spans[-1][1]:
            spans[-1] = spans[-1][0], max(end, spans[-1][1])
        else:
            spans.append((start, end))
    return spans


def _gaps(spans: dict[int, Spans], length: int) -> Iterator[tuple[int, int]]:
    at = 0
    for start, end in _joined(iter(sorted(span for own in spans.values() for span in own))):
        yield at, start
        at = end
    yield at, length


def _holds(outer: Spans, inner: Spans) -> bool:
    return _joined(iter(sorted(outer + inner))) == outer


def _too_slow(lane: Lane) -> UsageError:
    """The text is an agent's, and the pattern may have come with a stranger's record."""
    return UsageError(
        f'the pattern of lane "{lane.name}" took over {maxima.PATTERN_SECONDS} seconds on one block. '
        "Give it a fixed start and no repeats within repeats, and pass it with --policy."
    )
