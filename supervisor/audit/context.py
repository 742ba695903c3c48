"""What a request shows a model, cut into blocks of text that read the same in each API."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from ..replay.calls import ModelCall

SPEAKERS = {"system": "system", "developer": "developer", "user": "user", "assistant": "assistant"}
RESULT_ROLES = ("tool", "function")
TEXT_KEYS = ("text", "thinking", "refusal")
MOST_NESTING = 8


class Block(NamedTuple):
    role: str  # A speaker; `tool` for a result, `tools` for a definition; else `other`.
    tool: str | None
    text: str

    @property
    def size(self) -> int:
        return size_of(self.text)


def size_of(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode("utf-8", "surrogatepass"))


class Context:
    """For the calls of one run, in their order: a result may answer a tool call that only the provider still has."""

    def __init__(self) -> None:
        self._tools: dict[str, str] = {}

    def blocks(self, call: ModelCall) -> list[Block]:
        try:
            blocks = list(self._request(call.request or {}))
        except RecursionError:
            blocks = []
        if call.api == "responses":
            for item in _items((call.reply or {}).get("output")):
                self._note(item)
        if not blocks and call.request_body:
            # A shape that we do not know still reached a model.
            blocks = [Block("other", None, call.request_body.decode("utf-8", "replace"))]
        return [block for block in blocks if block.text]

    def said(self, parts: list[dict[str, Any]]) -> list[Block]:
        """The parts of a reply, read as they would be in the next request."""
        try:
            return [block for part in parts for block in self._message(part)]
        except RecursionError:
            return []

    def _request(self, request: dict[str, Any]) -> Iterator[Block]:
        for key in ("system", "instructions"):
            yield from self._content(request.get(key), "system", None)
        for key in ("messages", "input", "prompt"):
            for item in _items(request.get(key)):
                yield from self._message(item)
        for key in ("tools", "functions"):
            yield from (Block("tools", _name(tool), _text(tool)) for tool in _items(request.get(key)))

    def _message(self, item: Any) -> Iterator[Block]:
        if not isinstance(item, dict) or "role" not in item:
            reasoning = isinstance(item, dict) and item.get("type") == "reasoning"
            yield from self._content(item, "assistant" if reasoning else "user", None)
        elif item["role"] in RESULT_ROLES:
            yield from self._content(item.get("content"), "tool", self._answered(item) or _name(item))
        else:
            role = SPEAKERS.get(str(item["role"]), "other")
            for key in ("reasoning_content", "content", "refusal"):
                yield from self._content(item.get(key), role, None)
            yield from map(self._use, [*_items(item.get("tool_calls")), *_items(item.get("function_call"))])
            yield from (Block("tools", _name(tool), _text(tool)) for tool in _items(item.get("tools")))

    def _content(self, content: Any, role: str, tool: str | None, depth: int = 0) -> Iterator[Block]:
        for part in _items(content):
            fields = part if isinstance(part, dict) and depth < MOST_NESTING else {}
            kind = str(fields.get("type"))
            if kind.endswith(("tool_result", "_call_output")):
                result = fields.get("content", fields.get("output", fields))
                yield from self._content(result, "tool", self._answered(fields), depth + 1)
            elif kind.endswith(("tool_use", "_call")):
                yield self._use(part)
            else:
                said = next((fields[key] for key in TEXT_KEYS if isinstance(fields.get(key), str)), part)
                yield Block(role, tool, _text(said))

    def _use(self, use: Any) -> Block:
        self._note(use)
        fields = _function(use)
        return Block("assistant", _name(use), _text(fields.get("arguments", fields.get("input", use))))

    def _note(self, use: Any) -> None:
        if (
            isinstance(use, dict)
            and (name := _name(use))
            and isinstance(id := use.get("call_id") or use.get("id"), str)
        ):
            self._tools[id] = name

    def _answered(self, result: dict[str, Any]) -> str | None:
        id = result.get("tool_use_id") or result.get("tool_call_id") or result.get("call_id")
        return self._tools.get(id) if isinstance(id, str) else None


def _items(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _function(tool: Any) -> dict[str, Any]:
    """Chat Completions puts a tool's fields one level down."""
    if not isinstance(tool, dict):
        return {}
    return inner if isinstance(inner := tool.get("function") or tool.get("custom"), dict) else tool


def _name(tool: Any) -> str | None:
    fields = _function(tool)
    name = fields.get("name") or fields.get("type")
    return name.removesuffix("_call") if isinstance(name, str) and "name" not in fields else _string(name)


def _string(value: Any) -> str | None:
    return value if isinstance(value, str) else None


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, separators=(",", ":"))
