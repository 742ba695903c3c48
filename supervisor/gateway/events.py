"""The events that the proxy and the model gateway report: network requests and model calls."""

import contextlib
import re
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import orjson

from .. import limits
from ..cost.usage import Usage, read_usage, string
from ..journal.entries import ModelCost
from ..journal.values import Json
from ..replay import model_calls


class EgressRequest(NamedTuple):
    """A network request that was allowed or refused. The fields, except `inode`, are keys of its journal entry."""

    host: str
    port: int
    via: str  # http, tunnel, loopback, gateway or direct.
    inode: int | None
    method: str | None = None
    allowed: bool = True
    address: str | None = None
    why: str | None = None
    allow: str | None = None  # The allow-list entry that would permit it.
    by_check: bool | None = None


@dataclass
class GatewayCall:
    """A model call that passes through the gateway. It is filled in as the reply arrives."""

    upstream: str
    path: str
    request: bytes
    inode: int | None
    began: float
    number: int = 0  # Its position among the calls of its run.
    seconds: float = 0.0
    status: int | None = None
    error: str | None = None
    cut_off: bool = False
    reply_too_long: bool = False
    url: str | None = None  # The upstream's, which says whose prices apply.
    on_subscription: bool = False
    cost: list[ModelCost] = field(default_factory=list)
    _reply: bytearray = field(default_factory=bytearray)

    def add_to_reply(self, block: bytes) -> None:
        self.reply_too_long |= len(self._reply) + len(block) > limits.MAX_MODEL_BODY_BYTES
        if not self.reply_too_long:
            self._reply += block

    @cached_property
    def reply(self) -> model_calls.Reply:
        return model_calls.read_reply(model_calls.api_of(self.path), bytes(self._reply))

    @property
    def usage(self) -> Json | None:
        return model_calls.usage_of(self.reply.whole)

    @cached_property
    def steps(self) -> list[Usage]:
        return read_usage(self.reply.whole)

    @property
    def may_be_billed(self) -> bool:
        return self.cut_off or 200 <= (self.status or 0) < 300

    @property
    def is_fully_counted(self) -> bool:
        """Whether the reply's last count of tokens has arrived. A stream's first one leaves out the output."""
        return bool(self.steps) and self.reply.finished and not self.reply_too_long

    @cached_property
    def request_json(self) -> Json:
        return model_calls.parse(self.request) or {}

    @property
    def requested_model(self) -> str | None:
        """The model that the request names. Gemini and Azure have it in the path."""
        in_path = re.search(r"/(?:models|deployments)/([^/:]+)[:/]", self.path)
        return in_path[1] if in_path else string(self.request_json, "model")

    @property
    def model_names(self) -> list[str]:
        """The names of the model that answered, and of the one that was asked."""
        return list(filter(None, [string(self.reply.whole, "model"), self.requested_model]))

    @property
    def reply_to_store(self) -> bytes:
        """The reply as one JSON document if it can be parsed, or else raw. An event stream is many times larger."""
        with contextlib.suppress(orjson.JSONEncodeError):
            if self.reply.understood:
                return orjson.dumps(self.reply.whole)
        return bytes(self._reply)

    @property
    def streamed(self) -> bool:
        return model_calls.is_stream(bytes(self._reply[:100]))

    def ending(self) -> tuple[str, str | None]:
        """Return how the call ended (complete, failed or cut-off), and the error message if there is one."""
        reported = (self.reply.whole or {}).get("error")
        if reported or (self.status or 200) >= 300:
            message = reported.get("message") if isinstance(reported, dict) else reported
            return "failed", message if isinstance(message, str) else f"status {self.status}"
        # Clients disconnect as soon as they have the last event, so that is not a failure.
        if self.streamed and self.reply.finished and (self.reply.understood or not self.error):
            return "complete", None
        if self.error:
            return "cut-off" if self.cut_off else "failed", self.error
        is_complete = self.reply.finished or self.reply_too_long
        return ("complete", None) if is_complete else ("cut-off", "the stream ended early")


EgressEvent = EgressRequest | GatewayCall
