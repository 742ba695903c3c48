"""What the gateway notes of a request, and of a model call."""

import contextlib
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import orjson

from .. import maxima
from ..journal.values import Json
from ..replay import replies


class Request(NamedTuple):
    host: str
    port: int
    via: str  # http, tunnel, loopback, gateway or direct.
    inode: int | None
    method: str | None = None
    allowed: bool = True
    address: str | None = None
    why: str | None = None
    allow: str | None = None  # The entry that would let it through.
    by_check: bool | None = None


@dataclass
class Call:
    upstream: str
    path: str
    request: bytes
    inode: int | None
    began: float
    number: int = 0  # In its run.
    seconds: float = 0.0
    status: int | None = None
    error: str | None = None
    cut_off: bool = False
    overlong: bool = False
    _reply: bytearray = field(default_factory=bytearray)

    def add_to_reply(self, block: bytes) -> None:
        self.overlong |= len(self._reply) + len(block) > maxima.MODEL_BODY_BYTES
        if not self.overlong:
            self._reply += block

    def fail(self, error: str, cut_off: bool) -> None:
        self.error, self.cut_off = error, cut_off

    @cached_property
    def reply(self) -> replies.Reply:
        return replies.read_reply(replies.api_of(self.path), bytes(self._reply))

    @property
    def usage(self) -> Json | None:
        return replies.usage_of(self.reply.whole)

    @property
    def reply_to_store(self) -> bytes:
        """A stream is many times the size of what it says."""
        with contextlib.suppress(orjson.JSONEncodeError):
            if self.reply.understood:
                return orjson.dumps(self.reply.whole)
        return bytes(self._reply)

    @property
    def streamed(self) -> bool:
        return replies.is_stream(bytes(self._reply[:100]))

    def ending(self) -> tuple[str, str | None]:
        said = (self.reply.whole or {}).get("error")
        if said or (self.status or 200) >= 300:
            message = said.get("message") if isinstance(said, dict) else said
            return "failed", message if isinstance(message, str) else f"status {self.status}"
        # Clients hang up as soon as they have the last event.
        if self.streamed and self.reply.finished and (self.reply.understood or not self.error):
            return "complete", None
        if self.error:
            return "cut-off" if self.cut_off else "failed", self.error
        return ("complete", None) if self.reply.finished or self.overlong else ("cut-off", "the stream ended early")


Note = Request | Call
