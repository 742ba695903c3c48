"""Measure the declared lanes: how many bytes of each recorded model request belong to which lane, or to none."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from .. import limits
from ..errors import UsageError
from ..journal.values import Json
from ..policy.schema import LaneSpec
from ..replay.model_calls import ModelCall
from .rules import cpu_limit

MESSAGE_ROLES = ("system", "developer", "user", "assistant")
RESULT_ROLES = ("tool", "function")
TEXT_KEYS = ("text", "thinking", "refusal")
MAX_NESTING = 8
MAX_CACHE_BYTES = 64 * limits.MIB
MAX_SAMPLES = 3  # Of undeclared text, for each source.
MAX_SOURCES = 200  # Results of any further tools are counted together.
SAMPLE_CHARACTERS = 200

Spans = list[tuple[int, int]]


class TextBlock(NamedTuple):
    """One piece of text in a request, in a form that is the same for every API."""

    role: str  # One of MESSAGE_ROLES, `tool` for a tool's result, `tools` for its definition, or `other`.
    tool: str | None
    text: str


def _byte_size(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode("utf-8", "surrogatepass"))


class RequestParser:
    """Splits a run's model calls into text blocks, in order: a result may answer a call in an earlier reply."""

    def __init__(self) -> None:
        self._tool_names: dict[str, str] = {}

    def parse_request(self, call: ModelCall) -> list[TextBlock]:
        """Split a model call's request into blocks of text, each with its role and tool."""
        try:
            blocks = list(self._request_blocks(call.request or {}))
        except RecursionError:
            blocks = []
        if call.api == "responses":
            for item in _as_list((call.reply or {}).get("output")):
                self._remember_tool_name(item)
        if not blocks and call.request_body:
            # A request of unknown shape still reached a model, so it counts.
            blocks = [TextBlock("other", None, call.request_body.decode("utf-8", "replace"))]
        return [block for block in blocks if block.text]

    def parse_reply(self, parts: list[dict[str, Any]]) -> list[TextBlock]:
        """Return the blocks of a reply's parts, as they would appear in the next request."""
        try:
            return [block for part in parts for block in self._message_blocks(part)]
        except RecursionError:
            return []

    def _request_blocks(self, request: dict[str, Any]) -> Iterator[TextBlock]:
        for key in ("system", "instructions"):
            yield from self._content_blocks(request.get(key), "system", None)
        for key in ("messages", "input", "prompt"):
            for item in _as_list(request.get(key)):
                yield from self._message_blocks(item)
        if isinstance(_field(inner := request.get("request", request), "contents"), list):  # A login wraps it.
            yield from self._gemini_blocks(inner)
            return
        for key in ("tools", "functions"):
            yield from (TextBlock("tools", _tool_name(tool), _as_text(tool)) for tool in _as_list(request.get(key)))

    def _gemini_blocks(self, request: dict[str, Any]) -> Iterator[TextBlock]:
        system = request.get("systemInstruction") or request.get("system_instruction")
        yield from self._content_blocks(_field(system, "parts") or system, "system", None)
        for content in _as_list(request["contents"]):
            role = "assistant" if _field(content, "role") == "model" else "user"
            for part in _as_list(_field(content, "parts") or content):
                if call := _field(part, "functionCall"):
                    yield TextBlock("assistant", _tool_name(call), _as_text(_field(call, "args") or call))
                elif result := _field(part, "functionResponse"):
                    yield TextBlock("tool", _tool_name(result), _as_text(_field(result, "response") or result))
                else:
                    yield from self._content_blocks(part, role, None)
        for group in _as_list(request.get("tools")):
            tools = _as_list(_field(group, "functionDeclarations") or group)
            yield from (TextBlock("tools", _tool_name(tool), _as_text(tool)) for tool in tools)

    def _message_blocks(self, item: Any) -> Iterator[TextBlock]:
        if not isinstance(item, dict) or "role" not in item:
            reasoning = isinstance(item, dict) and item.get("type") == "reasoning"
            yield from self._content_blocks(item, "assistant" if reasoning else "user", None)
        elif item["role"] in RESULT_ROLES:
            tool = self._result_tool_name(item) or _tool_name(item)
            yield from self._content_blocks(item.get("content"), "tool", tool)
        else:
            role = item["role"] if item["role"] in MESSAGE_ROLES else "other"
            for key in ("reasoning_content", "content", "refusal"):
                yield from self._content_blocks(item.get(key), role, None)
            for key in ("tool_calls", "function_call"):
                yield from map(self._tool_call_block, _as_list(item.get(key)))
            yield from (TextBlock("tools", _tool_name(tool), _as_text(tool)) for tool in _as_list(item.get("tools")))

    def _content_blocks(self, content: Any, role: str, tool: str | None, depth: int = 0) -> Iterator[TextBlock]:
        for part in _as_list(content):
            fields = part if isinstance(part, dict) and depth < MAX_NESTING else {}
            kind = str(fields.get("type"))
            if kind.endswith(("tool_result", "_call_output")):
                result = fields.get("content", fields.get("output", fields))
                yield from self._content_blocks(result, "tool", self._result_tool_name(fields), depth + 1)
            elif kind.endswith(("tool_use", "_call")):
                yield self._tool_call_block(part)
            else:
                value = next((fields[key] for key in TEXT_KEYS if isinstance(fields.get(key), str)), part)
                yield TextBlock(role, tool, _as_text(value))

    def _tool_call_block(self, tool_call: Any) -> TextBlock:
        self._remember_tool_name(tool_call)
        fields = _tool_fields(tool_call)
        arguments = fields.get("arguments", fields.get("input", tool_call))
        return TextBlock("assistant", _tool_name(tool_call), _as_text(arguments))

    def _remember_tool_name(self, tool_call: Any) -> None:
        if (name := _tool_name(tool_call)) and isinstance(id := tool_call.get("call_id") or tool_call.get("id"), str):
            self._tool_names[id] = name

    def _result_tool_name(self, result: dict[str, Any]) -> str | None:
        id = result.get("tool_use_id") or result.get("tool_call_id") or result.get("call_id")
        return self._tool_names.get(id) if isinstance(id, str) else None


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _field(value: Any, key: str) -> Any:
    return value.get(key) if isinstance(value, dict) else None


def _tool_fields(tool: Any) -> dict[str, Any]:
    """Return the fields of a tool or tool call. Chat Completions nests them one level down."""
    if not isinstance(tool, dict):
        return {}
    return inner if isinstance(inner := tool.get("function") or tool.get("custom"), dict) else tool


def _tool_name(tool: Any) -> str | None:
    fields = _tool_fields(tool)
    name = fields.get("name") or fields.get("type")
    if not isinstance(name, str):
        return None
    return name if "name" in fields else name.removesuffix("_call")


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, separators=(",", ":"))


class _Attribution(NamedTuple):
    """How the bytes of one block divide among the lanes."""

    sizes: dict[int, int]  # Bytes by lane index, for the lanes that match.
    covered_by: dict[int, set[int]]  # For each of those, the other lanes that match all its bytes.
    undeclared: int  # Bytes in no lane.
    sample: str  # The start of the longest text in no lane.


class _LaneMatcher:
    """Finds the bytes of a block that each lane matches."""

    def __init__(self, lanes: Sequence[LaneSpec]) -> None:
        self._lanes = lanes
        self._patterns = [lane.pattern and re.compile(lane.pattern, re.DOTALL) for lane in lanes]
        # A conversation sends each block again with every later call.
        self._cache: dict[TextBlock, _Attribution] = {}
        self._cache_bytes = 0

    def attribute(self, block: TextBlock) -> _Attribution:
        """Return how many of a block's bytes are in each lane, and how many are in none. This is cached."""
        if (attribution := self._cache.get(block)) is None:
            self._cache_bytes += len(block.text) + 1000
            if self._cache_bytes > MAX_CACHE_BYTES:
                self._cache, self._cache_bytes = {}, 0
            attribution = self._cache[block] = self._attribute_uncached(block)
        return attribution

    def _attribute_uncached(self, block: TextBlock) -> _Attribution:
        text = block.text
        spans = {index: found for index in range(len(self._lanes)) if (found := self._lane_spans(index, block))}
        # Whitespace between two lanes does not count as undeclared.
        gaps = [gap for start, end in _uncovered_spans(spans, len(text)) if (gap := text[start:end]).strip()]
        return _Attribution(
            {index: sum(_byte_size(text[start:end]) for start, end in own) for index, own in spans.items()},
            {
                index: {it for it in spans if it != index and _spans_cover(spans[it], own)}
                for index, own in spans.items()
            },
            sum(map(_byte_size, gaps)),
            max(gaps, key=len, default="").strip()[:SAMPLE_CHARACTERS],
        )

    def _lane_spans(self, index: int, block: TextBlock) -> Spans:
        lane, pattern = self._lanes[index], self._patterns[index]
        # By default a tool's lane is its results, not its definition or its arguments.
        roles = lane.role or (("tool",) if lane.tool else ())
        if roles and block.role not in roles:
            return []
        if lane.tool and not (block.tool and any(fnmatchcase(block.tool.lower(), name.lower()) for name in lane.tool)):
            return []
        if not pattern:
            return [(0, len(block.text))]
        timeout = UsageError(
            f'the pattern of lane "{lane.name}" took over {limits.MAX_PATTERN_SECONDS} seconds on one message',
            hint="Start the pattern with fixed text, avoid nested repeats such as "
            "(a+)+, and pass the new one with --policy",
        )
        # Neither the text nor the pattern, which a record can carry, is trusted.
        with cpu_limit(limits.MAX_PATTERN_SECONDS, timeout):
            return _merge_spans(found.span() for found in pattern.finditer(block.text) if found.end() > found.start())


def _merge_spans(ordered: Iterable[tuple[int, int]]) -> Spans:
    spans: Spans = []
    for start, end in ordered:
        if spans and start <= spans[-1][1]:
            spans[-1] = spans[-1][0], max(end, spans[-1][1])
        else:
            spans.append((start, end))
    return spans


def _uncovered_spans(spans: dict[int, Spans], length: int) -> Iterator[tuple[int, int]]:
    at = 0
    for start, end in _merge_spans(sorted(span for own in spans.values() for span in own)):
        yield at, start
        at = end
    yield at, length


def _spans_cover(outer: Spans, inner: Spans) -> bool:
    return _merge_spans(sorted(outer + inner)) == outer


class _CallLocation(NamedTuple):
    time: str
    run: str
    seq: int


@dataclass
class _ByteTotals:
    rows: int = 0  # Calls.
    bytes: int = 0
    max_bytes: int = 0
    last: _CallLocation | None = None

    def add(self, size: int, location: _CallLocation) -> None:
        """Count one more model call, which carried `size` bytes."""
        self.rows, self.bytes, self.max_bytes = self.rows + 1, self.bytes + size, max(self.max_bytes, size)
        self.last = max(self.last or location, location)

    def as_json(self) -> Json:
        last = self.last
        seen = {"last_seen": last and last.time, "last_run": last and last.run, "last_seq": last and last.seq}
        return {"rows": self.rows, "bytes": self.bytes, "most_bytes": self.max_bytes} | seen


@dataclass
class _LaneTotals(_ByteTotals):
    overruns: int = 0
    covered_by: set[int] | None = None  # The lanes that have matched every byte of this one so far.


@dataclass
class _UndeclaredTotals(_ByteTotals):
    samples: dict[str, tuple[int, _CallLocation]] = field(default_factory=dict)

    def add_sample(self, sample: str, size: int, location: _CallLocation) -> None:
        """Add a sample, and keep only the largest few."""
        self.samples.setdefault(sample, (size, location))
        if len(self.samples) > MAX_SAMPLES:
            del self.samples[min(reversed(self.samples), key=lambda kept: self.samples[kept][0])]

    def as_json(self) -> Json:
        largest = sorted(self.samples.items(), key=lambda item: -item[1][0])
        samples = [{"text": text, "bytes": size, "run": call.run, "seq": call.seq} for text, (size, call) in largest]
        return super().as_json() | {"samples": samples}


class LaneMeter:
    """Totals the bytes of each lane, and of undeclared text, over the model calls of one or more runs."""

    def __init__(self, lanes: Sequence[LaneSpec]) -> None:
        self._lanes = lanes
        self._matcher = _LaneMatcher(lanes)
        self._totals = [_LaneTotals() for _ in lanes]
        self._undeclared: dict[tuple[str, str | None], _UndeclaredTotals] = {}
        self._calls = self._calls_read = self._bytes = 0

    def add_run(self, run: str, calls: Iterable[ModelCall]) -> None:
        """Measure the requests of a run's model calls, and add them to each lane's totals."""
        parser = RequestParser()
        for call in calls:
            self._calls += 1
            if call.request_body is not None or call.entry.data.bytes == 0:
                self._calls_read += 1
                self._add_call(parser.parse_request(call), _CallLocation(call.entry.time, run, call.entry.seq))

    def _add_call(self, blocks: list[TextBlock], location: _CallLocation) -> None:
        """Add one request's bytes to the lane and undeclared totals, and count each budget that it overruns."""
        sizes, undeclared = Counter[int](), Counter[tuple[str, str | None]]()
        for block in blocks:
            attribution = self._matcher.attribute(block)
            self._bytes += _byte_size(block.text)
            for index, size in attribution.sizes.items():
                sizes[index] += size
                totals, covering = self._totals[index], attribution.covered_by[index]
                totals.covered_by = covering if totals.covered_by is None else totals.covered_by & covering
            if attribution.undeclared:
                source = self._source(block)
                undeclared[source] += attribution.undeclared
                source_totals = self._undeclared.setdefault(source, _UndeclaredTotals())
                source_totals.add_sample(attribution.sample, attribution.undeclared, location)
        for index, size in sizes.items():
            budget = self._lanes[index].budget
            self._totals[index].add(size, location)
            self._totals[index].overruns += budget is not None and size > budget
        for source, size in undeclared.items():
            self._undeclared[source].add(size, location)

    def _source(self, block: TextBlock) -> tuple[str, str | None]:
        """Return the role and tool under which a block's undeclared bytes are reported."""
        named = block.role, block.tool
        has_room = named in self._undeclared or len(self._undeclared) < MAX_SOURCES
        return named if block.role == "tool" and has_room else (block.role, None)

    def _covering_lane(self, index: int) -> LaneSpec | None:
        """Return a lane that has all of this one's bytes. Of two equal lanes, the broader or earlier one covers."""

        def rank(lane: int) -> tuple[bool, bool, int]:
            return bool(self._lanes[lane].pattern), bool(self._lanes[lane].tool), lane

        for other in sorted(self._totals[index].covered_by or (), key=rank):
            same = index in (self._totals[other].covered_by or ())
            if self._lanes[other].emits == "log" and not (same and rank(index) < rank(other)):
                return self._lanes[other]
        return None

    def _lane_state(self, index: int) -> str:
        seen = self._totals[index].rows > 0
        if self._lanes[index].emits != "log":
            return "mislabelled" if seen else "dead"
        return "unexercised" if not seen else "double-counted" if self._covering_lane(index) else "live"

    def as_json(self) -> Json:
        lanes = [
            {"name": lane.name, "state": self._lane_state(index), "trust": lane.trust, "emits": lane.emits}
            | totals.as_json()
            | {"budget": lane.budget, "overruns": totals.overruns}
            | {"under": getattr(self._covering_lane(index), "name", None)}
            for index, (lane, totals) in enumerate(zip(self._lanes, self._totals, strict=True))
        ]
        undeclared = [
            {"role": role, "tool": tool} | totals.as_json()
            for (role, tool), totals in sorted(self._undeclared.items(), key=lambda item: -item[1].bytes)
        ]
        return {
            "calls": self._calls,
            "read": self._calls_read,
            "bytes": self._bytes,
            "lanes": lanes,
            "undeclared_bytes": sum(totals.bytes for totals in self._undeclared.values()),
            "undeclared": undeclared,
        }
