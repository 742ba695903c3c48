"""Recorded model calls: storing their bodies as deltas, reading them back, and assembling streamed replies.

A request or a reply is stored as `supervisor body 1 SP BASE SP SIZE LF FRAME`. FRAME is one Zstandard frame whose raw
dictionary is the body of the object BASE, or `-` for none. A base is always the `request` of an entry of the same run,
so keeping the objects that a journal names also keeps their bases.
"""

import contextlib
import json
import re
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import orjson
import zstandard

from .. import limits
from ..cost.usage import read_usage
from ..journal.entries import AnyEntry, Entry, ModelExchange, has_type
from ..journal.values import Json
from ..store.reader import ContentDamaged, ContentMissing, Store

_HEADER = re.compile(rb"supervisor body 1 ([0-9a-f]{64}|-) (\d{1,10})\n")
MAX_CACHED_BODIES = 64
MAX_CACHED_BYTES = 128 * limits.MIB
_CHUNK_END = b"},"  # Splitting JSON here gives the same chunks, whatever is inserted before them.


class Body(NamedTuple):
    """A request or a reply, with the length and total size of the chain of deltas that it ends."""

    digest: str  # Of its object.
    data: bytes
    chain_bodies: int
    chain_bytes: int


def encode(data: bytes, base: Body | None) -> bytes:
    """Return the stored form of a body, as a delta from `base`."""
    window_bits = (len(data) + len(base.data if base else b"")).bit_length()
    # Zstandard indexes only as much of a dictionary as its tables can hold.
    table_bits = min(max(window_bits - 3, 12), 23)
    parameters = zstandard.ZstdCompressionParameters.from_level(
        3, window_log=max(window_bits, 10), hash_log=table_bits, chain_log=table_bits, write_content_size=0
    )
    frame = zstandard.ZstdCompressor(compression_params=parameters, dict_data=_dictionary(base)).compress(data)
    return b"supervisor body 1 %s %d\n%s" % (base.digest.encode() if base else b"-", len(data), frame)


def extend_chain(base: Body | None, digest: str, data: bytes) -> Body:
    return Body(digest, data, (base.chain_bodies if base else 0) + 1, (base.chain_bytes if base else 0) + len(data))


def _dictionary(base: Body | None) -> zstandard.ZstdCompressionDict | None:
    if base is None or not base.data:
        return None
    return zstandard.ZstdCompressionDict(base.data, dict_type=zstandard.DICT_TYPE_RAWCONTENT)


class RecentRequests:
    """The latest request of each active conversation. These are the candidates for a new request's base."""

    def __init__(self) -> None:
        self._chunks: OrderedDict[Body, dict[int, int]] = OrderedDict()

    def base_for(self, data: bytes) -> Body | None:
        """Return the request that shares most with `data`, unless its chain is full."""
        chunks = _chunk_sizes(data)
        shared = {body: _shared_bytes(chunks, other) for body, other in self._chunks.items()}
        base = max(reversed(shared), key=shared.__getitem__, default=None)
        # Stay one body below the chain's limits, to leave room for the reply.
        room = limits.MAX_DELTA_CHAIN_BYTES - len(data) - limits.MAX_MODEL_BODY_BYTES
        fits = base and base.chain_bodies < limits.MAX_DELTA_CHAIN_BODIES - 1 and base.chain_bytes <= room
        return base if fits else None

    def add(self, body: Body) -> None:
        """Remember a request, in place of those that it almost wholly contains."""
        chunks = _chunk_sizes(body.data)
        for earlier, other_chunks in list(self._chunks.items()):
            if _shared_bytes(other_chunks, chunks) > 0.99 * len(earlier.data):
                del self._chunks[earlier]
        self._chunks[body] = chunks
        while _exceeds_cache(self._chunks):
            self._chunks.popitem(last=False)


def _chunk_sizes(data: bytes) -> dict[int, int]:
    return {hash(chunk): len(chunk) + len(_CHUNK_END) for chunk in data.split(_CHUNK_END, 100_000)}


def _shared_bytes(chunks: dict[int, int], other: dict[int, int]) -> int:
    return sum(chunks[key] for key in chunks.keys() & other)


def _exceeds_cache(bodies: Iterable[Body]) -> bool:
    sizes = [len(body.data) for body in bodies]
    return len(sizes) > MAX_CACHED_BODIES or (len(sizes) > 1 and sum(sizes) > MAX_CACHED_BYTES)


class BodyReader:
    """A reader of stored bodies. Its cache means that reading a run's calls in order rebuilds each body once."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._cache: OrderedDict[str, Body] = OrderedDict()

    def read(self, digest: str) -> bytes:
        """Return a body, or raise `ContentMissing`."""
        chain, next_digest, total = list[tuple[str, int, bytes]](), digest, 0
        while next_digest != "-" and next_digest not in self._cache:
            stored = self._store.read(next_digest, 2 * limits.MAX_MODEL_BODY_BYTES)
            header = _HEADER.match(stored)
            if header is None:
                raise ContentDamaged(f"{next_digest} is not a model call's body in a format that this version knows")
            chain.append((next_digest, size := int(header[2]), stored[header.end() :]))
            total += size
            too_long = len(chain) > limits.MAX_DELTA_CHAIN_BODIES or total > limits.MAX_DELTA_CHAIN_BYTES
            if too_long or size > limits.MAX_MODEL_BODY_BYTES:
                raise ContentDamaged(f"the store's copy of {digest} is larger than the limit")
            next_digest = header[1].decode()
        body = self._cache.get(next_digest)
        if body:
            self._cache.move_to_end(next_digest)
        for name, size, frame in reversed(chain):
            body = self._cache[name] = extend_chain(body, name, _decompress(name, size, frame, body))
            while _exceeds_cache(self._cache.values()):
                self._cache.popitem(last=False)
        return body.data if body else b""


def _decompress(digest: str, size: int, frame: bytes, base: Body | None) -> bytes:
    try:
        reader = zstandard.ZstdDecompressor(_dictionary(base), max_window_size=4 * limits.MAX_MODEL_BODY_BYTES)
        data = reader.stream_reader(frame).read(size + 1)
    except zstandard.ZstdError:
        data = None
    if data is None or len(data) != size:
        raise ContentDamaged(f"the store's copy of {digest} is damaged")
    return data


MESSAGES, CHAT, RESPONSES, GEMINI, OTHER = "messages", "chat", "responses", "gemini", "other"
_API_BY_PATH_END = {
    "/chat/completions": CHAT,
    "/responses": RESPONSES,
    "/messages": MESSAGES,
    ":generateContent": GEMINI,
    ":streamGenerateContent": GEMINI,
}
_MALFORMED = (LookupError, TypeError, AttributeError, ValueError, RecursionError)


class Reply(NamedTuple):
    whole: Json | None  # None for what is neither JSON nor a stream of events.
    finished: bool  # Whether a stream reached its last event.
    understood: bool  # Whether `whole` holds everything in the stream.


def api_of(path: str) -> str:
    return next((api for ending, api in _API_BY_PATH_END.items() if path.rstrip("/").endswith(ending)), OTHER)


def parse(data: bytes | str) -> Json | None:
    """Parse a JSON object, or return None for anything else."""
    try:
        value = orjson.loads(data)
    except orjson.JSONDecodeError:
        try:
            value = json.loads(data)  # Unlike orjson, it accepts the lone surrogates that JavaScript can send.
        except (ValueError, RecursionError):
            return None
    return value if isinstance(value, dict) else None


def read_reply(api: str, body: bytes) -> Reply:
    """Assemble a reply, streamed or not, into the JSON object that its API returns when it does not stream."""
    if api == GEMINI and not is_stream(body):
        # Without `alt=sse`, a stream is a JSON array of its events.
        events = (parse(b'{"events": %s}' % body) or {}).get("events")
        with contextlib.suppress(*_MALFORMED):
            whole: Json = {}
            for each in events if isinstance(events, list) else [events]:
                _apply_gemini_event(whole, each)
            return Reply(whole, finished=True, understood=False)
    if not is_stream(body):
        return Reply(parse(body), finished=True, understood=False)
    reply: Json = {}
    finished, understood = api == OTHER, api != OTHER
    for data in _event_data(body):
        if data == b"[DONE]":
            finished = True
            continue
        try:
            event = parse(data)
            if event is None:
                raise ValueError
            if event.get("type") == "error" or event.get("error"):
                reply["error"] = event.get("error") or event
            else:
                finished |= _APPLY_EVENT[api](reply, event)
        except _MALFORMED:
            understood = False
    return Reply(reply or None, finished, understood and bool(reply))


def is_stream(body: bytes) -> bool:
    return re.match(rb"\s*(data|event|id|retry|):", body) is not None


def _event_data(body: bytes) -> Iterator[bytes]:
    lines: list[bytes] = []
    for line in (*body.splitlines(), b""):
        if line.startswith(b"data:"):
            lines.append(line[5:].strip())
        elif lines and not line:
            yield b"\n".join(lines)
            lines = []


def _apply_messages_event(reply: Json, event: Json) -> bool:
    match event["type"]:
        case "message_start":
            reply.update(event["message"])
        case "content_block_start":
            reply.setdefault("content", []).append(event["content_block"])
        case "content_block_delta":
            block, delta = reply["content"][event["index"]], event["delta"]
            if "citation" in delta:
                block["citations"] = [*(block.get("citations") or ()), delta.pop("citation")]
            _merge_delta(block, {key: value for key, value in delta.items() if key != "type"})
        case "content_block_stop":
            block = reply["content"][event["index"]]
            if (given := parse(block.get("partial_json") or "{}")) is not None and block.pop("partial_json", None):
                block["input"] = given
        case "message_delta":
            counted = {key: value for key, value in (event.get("usage") or {}).items() if value is not None}
            reply.update(event["delta"], usage=(reply.get("usage") or {}) | counted)
        case "ping" | "message_stop":
            pass
        case _:
            raise ValueError
    return bool(event["type"] == "message_stop")


def _apply_chat_event(reply: Json, event: Json) -> bool:
    reply.update({key: value for key, value in event.items() if value and key not in ("choices", "obfuscation")})
    reply["object"] = "chat.completion"
    for part in event.get("choices") or ():
        choice = _item_for(reply.setdefault("choices", []), part)
        message = choice.setdefault("message", {})
        delta = part.pop("delta", None) or {}
        for call in delta.pop("tool_calls", None) or ():
            _merge_delta(_item_for(message.setdefault("tool_calls", []), call), call)
        _merge_delta(message, delta)
        _merge_delta(choice, part)
    return any(choice.get("finish_reason") for choice in reply.get("choices", ()))


def _apply_responses_event(reply: Json, event: Json) -> bool:
    kind, output = event["type"], reply.setdefault("output", [])
    if "response" in event:
        reply.update(event["response"], output=event["response"].get("output") or output)
    elif kind in ("response.output_item.added", "response.output_item.done"):
        at = event.get("output_index", len(output))
        output[at : at + 1] = [event["item"]]
    elif kind == "response.function_call_arguments.delta":
        _merge_delta(output[event["output_index"]], {"arguments": event["delta"]})
    elif kind == "response.output_text.delta":
        content = output[event["output_index"]].setdefault("content", [])
        content[:] = content or [{"type": "output_text"}]
        _merge_delta(content[-1], {"text": event["delta"]})
    return kind in ("response.completed", "response.incomplete", "response.failed")


def _apply_gemini_event(reply: Json, event: Any) -> bool:
    event = event.get("response") or event  # With a Google login, each event is wrapped.
    reply.update({key: value for key, value in event.items() if key != "candidates"})
    reply.update({ours: event[key] for key, ours in (("responseId", "id"), ("modelVersion", "model")) if key in event})
    for part in event.get("candidates") or ():
        candidate = _item_for(reply.setdefault("candidates", []), part)
        content = candidate.setdefault("content", {"role": "model", "parts": []})
        content["parts"] += (part.pop("content", None) or {}).get("parts") or ()
        candidate.update(part)
    is_blocked = "blockReason" in (reply.get("promptFeedback") or ())
    return is_blocked or any(candidate.get("finishReason") for candidate in reply.get("candidates", ()))


def _apply_other_event(reply: Json, event: Json) -> bool:
    reply.update({key: event[key] for key in ("id", "model", "usage", "usageMetadata") if event.get(key)})
    return False


# Each merges one event into the reply, and returns whether the stream has finished.
_APPLY_EVENT: dict[str, Callable[[Json, Json], bool]] = {
    MESSAGES: _apply_messages_event,
    CHAT: _apply_chat_event,
    RESPONSES: _apply_responses_event,
    GEMINI: _apply_gemini_event,
    OTHER: _apply_other_event,
}


def _item_for(items: list[Json], part: Json) -> Json:
    """Return the item with the same `index` as `part`, adding it if there is none."""
    index = part.get("index", 0)
    if (found := next((item for item in items if item["index"] == index), None)) is None:
        items.append(found := {"index": index})
    return found


def _merge_delta(reply: Json, part: Json) -> None:
    for key, value in part.items():
        if isinstance(value, dict) and isinstance(reply.get(key), dict):
            _merge_delta(reply[key], value)
        elif isinstance(value, str | list) and reply.get(key) and key not in ("id", "role", "type", "finish_reason"):
            reply[key] += value
        elif value is not None or key not in reply:
            reply[key] = value


def usage_of(reply: Json | None) -> Json | None:
    """Return a reply's token counts. `input_tokens` includes cached tokens, which Anthropic counts separately."""
    if not (steps := read_usage(reply)):
        return None
    return {
        "input_tokens": sum(step.prompt for step in steps),
        "output_tokens": sum(step.output for step in steps),
        "cached_tokens": sum(step.cache_read for step in steps),
    }


@dataclass(frozen=True)
class ModelCall:
    """A `model.call` entry with its request and its reply."""

    entry: Entry[ModelExchange]
    request_body: bytes | None  # As it was sent, with secrets masked. None where the store does not have it.
    reply_body: bytes | None

    @property
    def api(self) -> str:
        return self.entry.data.api

    @property
    def id(self) -> str | None:
        return self.entry.data.id

    @cached_property
    def request(self) -> Json | None:
        """The request, or None if it is missing or not a JSON object."""
        return parse(self.request_body) if self.request_body else None

    @cached_property
    def reply(self) -> Json | None:
        """The reply, as `read_reply` assembles it. If it was cut off, this is the part that arrived."""
        return read_reply(self.api, self.reply_body).whole if self.reply_body else None


def read_calls(entries: Iterable[AnyEntry], store: Store) -> Iterator[ModelCall]:
    """Yield the model calls among `entries`. Pass those in order, since each request is a delta from an earlier one."""
    bodies = BodyReader(store)
    for entry in entries:
        if has_type(entry, ModelExchange):
            yield ModelCall(entry, _read_body(bodies, entry.data.request), _read_body(bodies, entry.data.response))


def _read_body(bodies: BodyReader, digest: str | None) -> bytes | None:
    try:
        return bodies.read(digest) if digest and len(digest) == 64 else None
    except (ContentMissing, ValueError):
        return None
