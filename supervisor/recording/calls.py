"""Model calls as entries, with their bodies in the store.

A call is journalled when it ends. So that a supervisor's death can hide none, each is first put on a list beside the
journal: a line with the entry that it is to have if it gets no other.
"""

import contextlib
import itertools
import json
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from .. import maxima
from ..gateway.notes import Call
from ..journal.reader import Reader
from ..journal.values import Json, plain
from ..journal.writer import Journal
from ..policy.secrets import Mask
from ..replay import replies
from ..store.writer import StoreWriter

if TYPE_CHECKING:
    from ..replay.bodies import Body, Recent

BEGUN = "calls-begun.jsonl"
LOST = {"ended": "cut-off", "error": "its supervisor died before it had recorded this call"}
UNKNOWN = ("model", "id", "request", "response", "status", "usage", "command")


class Calls:
    def __init__(self, journal: Journal, store: StoreWriter, mask: Mask, gap: Callable[[str, str], None]) -> None:
        self._journal = journal
        self._store = store
        self._mask = mask
        self._gap = gap
        self._numbers = itertools.count(1)
        self._recent: Recent | None = None

    def begin(self, call: Call) -> None:
        """On the gateway's thread, before anything is sent."""
        call.number = next(self._numbers)
        # A disk that cannot take this cannot take the journal either, and that ends the run.
        with contextlib.suppress(OSError), open(self._journal.path.with_name(BEGUN), "a") as begun:
            begun.write(json.dumps(self._asked(call)) + "\n")

    def write(self, call: Call, command: int | None, world: bytes | None, when: int) -> None:
        data = self._asked(call) | self._answered(call) | {"command": command, "world": plain(world)}
        self._journal.append("model.call", data, when)

    def _asked(self, call: Call) -> Json:
        return {
            "number": call.number,
            "api": replies.api_of(call.path),
            "upstream": call.upstream,
            "path": self._label(call.path),
            "bytes": len(call.request),
        }

    def _answered(self, call: Call) -> Json:
        asked, answered = replies.parse(call.request) or {}, call.reply.whole or {}
        request, response = self._keep(call)
        ended, error = call.ending()
        if call.overlong:
            self._gap("models", "a model's reply was too long to store whole")
        return {
            "model": self._label(asked.get("model") or answered.get("model")),
            "id": self._label(answered.get("id")),
            "request": request,
            "response": response,
            "status": call.status,
            "ended": ended,
            "error": self._label(error),
            "usage": call.usage,
            "ms": round(1000 * call.seconds),
        }

    def _label(self, value: object) -> str | None:
        if not isinstance(value, str):
            return None
        return self._mask(value.encode(errors="replace")).decode(errors="replace")[: maxima.LABEL_TEXT_CHARACTERS]

    def _keep(self, call: Call) -> tuple[str | None, str | None]:
        from ..replay.bodies import Recent

        self._recent = self._recent or Recent()
        asked = self._mask(call.request)
        if request := self._put(asked, self._recent.base_for(asked)):
            self._recent.add(request)
        answered = self._mask(call.reply_to_store)
        response = self._put(answered, request) if answered else None
        return request and request.digest, response and response.digest

    def _put(self, data: bytes, base: "Body | None") -> "Body | None":
        from ..replay import bodies

        data = data[: maxima.MODEL_BODY_BYTES]  # Masking can lengthen it.
        digest, stored = self._store.put(bodies.encode(data, base))
        if not stored:
            self._gap("models", "record.budget is spent, so some model calls were journalled without their text")
        return bodies.after(base, digest, data) if stored else None


def lost_calls(journal: Path, entries: int, world: object) -> list[Json]:
    """Of a run whose supervisor died: each call that was begun, and is not among the journal's first `entries`."""
    try:
        lines = journal.with_name(BEGUN).read_bytes().splitlines()
    except OSError:
        return []
    whole = itertools.islice(Reader(journal), entries)
    recorded = {entry.data.get("number") for entry in whole if entry.type == "model.call"}
    begun = filter(None, map(replies.parse, lines))  # A power cut may have torn one.
    known = dict.fromkeys(UNKNOWN) | LOST | {"world": world}
    return [call | known for call in begun if call["number"] not in recorded]


def forget_begun(journal: Path) -> None:
    """Once the run is sealed."""
    with contextlib.suppress(OSError):
        journal.with_name(BEGUN).unlink()
