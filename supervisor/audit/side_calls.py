"""The recorded model calls that a transcript lacks: titles, classifiers, retries, and scripts that call a model."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from .. import text
from ..journal.values import Json
from ..replay.calls import ModelCall
from .context import Context
from .findings import Finding, brief
from .transcripts.model import Transcript

MOST_STEPS = 1000
MOST_COMPARED = 200  # Of the transcript's next tool calls, where it has no ids.
HEAD_CHARACTERS = 2000


@dataclass
class _Reply:
    shown: Json
    id: str | None
    readable: bool
    had_tools: bool
    ids: set[str] = field(default_factory=set)  # Of its tool calls and output items.
    words: list[int] = field(default_factory=list)
    heads: list[str] = field(default_factory=list)  # Of its texts and its tools' arguments.


@dataclass
class SideCalls:
    recorded: int = 0
    undecided: int = 0  # Those whose reply is gone, and whose id the transcript lacks.
    unlogged: list[Json] = field(default_factory=list)

    def findings(self) -> Iterator[Finding]:
        if self.unlogged:
            counted = f"{len(self.unlogged):,} of {text.count(self.recorded, 'recorded model call')}"
            steps = tuple(call["seq"] for call in self.unlogged[:MOST_STEPS])
            yield Finding("model-call-unlogged", "low", f"the transcript lacks {counted}", None, steps)


def side_calls(calls: Iterable[ModelCall], logs: list[Transcript]) -> SideCalls:
    context = Context()
    replies = [_reply(call, context) for call in calls]
    logged = _Logged(logs, Counter(reply.id for reply in replies))
    # Each thing in the transcript answers for one call. Of two with the same reply, the agent's own goes first.
    left = sorted(replies, key=lambda reply: not reply.had_tools)
    for claims in (logged.by_id, logged.by_content, logged.by_repeated_id):
        left = [reply for reply in left if not claims(reply)]
    unlogged = sorted((reply.shown for reply in left if reply.readable), key=lambda shown: shown["seq"])
    return SideCalls(len(replies), len(left) - len(unlogged), unlogged)


class _Logged:
    def __init__(self, logs: list[Transcript], recorded_ids: Counter[str | None]) -> None:
        self._recorded_ids = recorded_ids
        self._ids = {id for log in logs for id in (*log.replies, *log.calls)}
        self._words = Counter(_fingerprint(said.text) for log in logs for said in log.said())
        self._acts = {
            call.id: act[:200]
            for log in logs
            for call in log.calls.values()
            if (act := call.command or (call.edits and call.edits[0].path.rpartition("/")[2]))
        }

    def by_id(self, reply: _Reply) -> bool:
        # Some local servers give every reply the same id.
        own = {reply.id} if reply.id and self._recorded_ids[reply.id] == 1 else set()
        return bool((reply.ids | own) & self._ids) and self._take(reply)

    def by_content(self, reply: _Reply) -> bool:
        for id, act in list(islice(self._acts.items(), MOST_COMPARED)):
            if any(act in head or json.dumps(act, ensure_ascii=False)[1:-1] in head for head in reply.heads):
                del self._acts[id]
                return self._take(reply)
        return any(self._words[words] > 0 for words in reply.words) and self._take(reply)

    def by_repeated_id(self, reply: _Reply) -> bool:
        return reply.id in self._ids and self._take(reply)

    def _take(self, reply: _Reply) -> bool:
        self._ids.difference_update(reply.ids, [reply.id])
        self._words.subtract(reply.words)
        for id in reply.ids:
            self._acts.pop(id, None)
        return True


def _fingerprint(said: str) -> int:
    return hash(" ".join(said.split()))


def _reply(call: ModelCall, context: Context) -> _Reply:
    data, asked = call.entry.data, context.blocks(call)
    prompts = [block.text for block in asked if block.role in ("user", "other")] or [block.text for block in asked]
    shown = {key: data.get(key) for key in ("model", "command", "ended", "usage")}
    shown |= {"seq": call.entry.seq, "prompt": brief(prompts[-1], 200) if prompts else None}
    readable = call.reply_body is not None or data.get("ended") == "failed" or (bool(asked) and not data["response"])
    reply = _Reply(shown, call.id, readable, any(block.role == "tools" for block in asked))
    parts = list(_parts(call.reply or {}))
    reply.ids = {id for part in parts for key in ("id", "call_id") if isinstance(id := part.get(key), str)}
    said = [block for block in context.said(parts) if block.text.strip()]
    reply.words = [_fingerprint(block.text) for block in said if block.tool is None]
    # A command in plain words is one only between fences.
    reply.heads = [block.text[-HEAD_CHARACTERS:] for block in said if not block.tool and "```" in block.text]
    reply.heads += [block.text[:HEAD_CHARACTERS] for block in said if block.tool]
    return reply


def _parts(reply: Json) -> Iterator[Json]:
    """The blocks, output items, messages and tool calls of a reply in any API."""
    yield from _objects(reply.get("content"))
    yield from _objects(reply.get("output"))
    for choice in _objects(reply.get("choices")):
        for message in _objects([choice.get("message")]):
            yield {"role": "assistant", "content": message.get("content")}
            yield from (call | {"type": "function_call"} for call in _objects(message.get("tool_calls")))


def _objects(value: Any) -> list[Json]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []
