"""A model's reply, streamed or not, as the one JSON object that its API gives when it does not stream."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import orjson

from ..journal.values import Json

MESSAGES, CHAT, RESPONSES, OTHER = "messages", "chat", "responses", "other"
_ENDINGS = {"/chat/completions": CHAT, "/responses": RESPONSES, "/messages": MESSAGES}
_MISSHAPEN = (LookupError, TypeError, AttributeError, ValueError, RecursionError)
MOST_TOKENS = 1 << 40


class Reply(NamedTuple):
    whole: Json | None  # None for what is neither JSON nor a stream of events.
    finished: bool  # Whether a stream reached its last event.
    understood: bool  # Whether `whole` holds all that the stream said.


def api_of(path: str) -> str:
    return next((api for ending, api in _ENDINGS.items() if path.rstrip("/").endswith(ending)), OTHER)


def parse(data: bytes | str) -> Json | None:
    try:
        value = orjson.loads(data)
    except orjson.JSONDecodeError:
        try:
            value = json.loads(data)  # It also takes half a surrogate pair, which JavaScript's slicing leaves.
        except (ValueError, RecursionError):
            return None
    return value if isinstance(value, dict) else None


def read_reply(api: str, body: bytes) -> Reply:
    if not is_stream(body):
        return Reply(parse(body), finished=True, understood=False)
    whole: Json = {}
    finished, understood = api == OTHER, api != OTHER
    for data in _events(body):
        if data == b"[DONE]":
            finished = True
            continue
        try:
            event = parse(data)
            if event is None:
                raise ValueError
            if event.get("type") == "error" or event.get("error"):
                whole["error"] = event.get("error") or event
            else:
                finished |= _STEPS[api](whole, event)
        except _MISSHAPEN:
            understood = False
    return Reply(whole or None, finished, understood and bool(whole))


def is_stream(body: bytes) -> bool:
    return re.match(rb"\s*(data|event|id|retry|):", body) is not None


def _events(body: bytes) -> Iterator[bytes]:
    lines: list[bytes] = []
    for line in (*body.splitlines(), b""):
        if line.startswith(b"data:"):
            lines.append(line[5:].strip())
        elif lines and not line:
            yield b"\n".join(lines)
            lines = []


def _messages(whole: Json, event: Json) -> bool:
    match event["type"]:
        case "message_start":
            whole.update(event["message"])
        case "content_block_start":
            whole.setdefault("content", []).append(event["content_block"])
        case "content_block_delta":
            block, delta = whole["content"][event["index"]], event["delta"]
            if "citation" in delta:
                block["citations"] = [*(block.get("citations") or ()), delta.pop("citation")]
            _add(block, {key: value for key, value in delta.items() if key != "type"})
        case "content_block_stop":
            block = whole["content"][event["index"]]
            if (given := parse(block.get("partial_json") or "{}")) is not None and block.pop("partial_json", None):
                block["input"] = given
        case "message_delta":
            counted = {key: value for key, value in (event.get("usage") or {}).items() if value is not None}
            whole.update(event["delta"], usage=(whole.get("usage") or {}) | counted)
        case "ping" | "message_stop":
            pass
        case _:
            raise ValueError
    return bool(event["type"] == "message_stop")


def _chat(whole: Json, event: Json) -> bool:
    whole.update({key: value for key, value in event.items() if value and key not in ("choices", "obfuscation")})
    whole["object"] = "chat.completion"
    for part in event.get("choices") or ():
        choice = _numbered(whole.setdefault("choices", []), part)
        message = choice.setdefault("message", {})
        delta = part.pop("delta", None) or {}
        for call in delta.pop("tool_calls", None) or ():
            _add(_numbered(message.setdefault("tool_calls", []), call), call)
        _add(message, delta)
        _add(choice, part)
    return any(choice.get("finish_reason") for choice in whole.get("choices", ()))


def _responses(whole: Json, event: Json) -> bool:
    kind, output = event["type"], whole.setdefault("output", [])
    if "response" in event:
        whole.update(event["response"], output=event["response"].get("output") or output)
    elif kind in ("response.output_item.added", "response.output_item.done"):
        at = event.get("output_index", len(output))
        output[at : at + 1] = [event["item"]]
    elif kind == "response.function_call_arguments.delta":
        _add(output[event["output_index"]], {"arguments": event["delta"]})
    elif kind == "response.output_text.delta":
        content = output[event["output_index"]].setdefault("content", [])
        content[:] = content or [{"type": "output_text"}]
        _add(content[-1], {"text": event["delta"]})
    return kind in ("response.completed", "response.incomplete", "response.failed")


def _other(whole: Json, event: Json) -> bool:
    whole.update({key: event[key] for key in ("id", "model", "usage") if event.get(key)})
    return False


_STEPS: dict[str, Callable[[Json, Json], bool]] = {
    MESSAGES: _messages,
    CHAT: _chat,
    RESPONSES: _responses,
    OTHER: _other,
}


def _numbered(items: list[Json], part: Json) -> Json:
    index = part.get("index", 0)
    if (found := next((item for item in items if item["index"] == index), None)) is None:
        items.append(found := {"index": index})
    return found


def _add(whole: Json, part: Json) -> None:
    for key, value in part.items():
        if isinstance(value, dict) and isinstance(whole.get(key), dict):
            _add(whole[key], value)
        elif isinstance(value, str | list) and whole.get(key) and key not in ("id", "role", "type", "finish_reason"):
            whole[key] += value
        elif value is not None or key not in whole:
            whole[key] = value


def usage_of(reply: Json | None) -> Json | None:
    """`input_tokens` counts all of the prompt, as OpenAI does; Anthropic leaves out what its cache served or took."""
    usage = (reply or {}).get("usage")
    if not isinstance(usage, dict) or not usage.keys() & {"input_tokens", "prompt_tokens", "output_tokens"}:
        return None
    details = usage.get("input_tokens_details") or usage.get("prompt_tokens_details")
    cached = _count(usage, "cache_read_input_tokens")
    prompt = _count(usage, "prompt_tokens")
    return {
        "input_tokens": prompt or cached + _count(usage, "input_tokens") + _count(usage, "cache_creation_input_tokens"),
        "output_tokens": _count(usage, "output_tokens") or _count(usage, "completion_tokens"),
        "cached_tokens": cached or _count(details, "cached_tokens"),
    }


def _count(usage: Any, key: str) -> int:
    value = usage.get(key) if isinstance(usage, dict) else None
    return value if type(value) is int and 0 <= value < MOST_TOKENS else 0
