"""One client's connection to the model gateway. aiohttp parses; this adds the deadline and errors that it lacks."""

import asyncio
import logging
from typing import Any

from aiohttp import web
from aiohttp.http_exceptions import LineTooLong

from .. import maxima, text
from .peers import Peer, Peers
from .refusals import Refusal
from .threads import most_connections

MOST_HEADERS = 128
_QUIET = logging.Logger("gateway", logging.CRITICAL + 1)


class Front(web.RequestHandler):
    peer = Peer(None, is_stranger=True)

    def __init__(self, server: web.Server, peers: Peers) -> None:
        super().__init__(
            server,
            loop=asyncio.get_running_loop(),
            logger=_QUIET,
            access_log=_QUIET,
            max_line_size=maxima.HTTP_HEAD_BYTES,
            max_field_size=maxima.HTTP_HEAD_BYTES,
            max_headers=MOST_HEADERS,
        )
        self._server_of_ours = server
        self._peers = peers
        self._deadline: asyncio.TimerHandle | None = None
        self._serving = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        if theirs := transport.get_extra_info("peername"):
            self.peer = self._peers.of(transport.get_extra_info("sockname"), theirs)
        if len(self._server_of_ours.connections) > (most := most_connections()):
            self._hang_up(Refusal(503, f"more than {most} connections are open at once"))
        self._expect_head()

    def data_received(self, data: bytes) -> None:
        if data:
            self._expect_head()
        super().data_received(data)

    def connection_lost(self, exc: BaseException | None) -> None:
        super().connection_lost(exc)
        self.serving(True)

    def serving(self, now: bool) -> None:
        self._serving = now
        if self._deadline:
            self._deadline.cancel()
            self._deadline = None

    def _expect_head(self) -> None:
        if not self._serving and self._deadline is None:
            refusal = Refusal(408, f"no whole request came within {maxima.STALLED_SECONDS} seconds")
            self._deadline = asyncio.get_running_loop().call_later(maxima.STALLED_SECONDS, self._hang_up, refusal)

    def _hang_up(self, refusal: Refusal) -> None:
        if self.transport:
            self.transport.write(refusal.whole)
            self.transport.close()

    def handle_error(
        self, request: web.BaseRequest, status: int = 500, exc: BaseException | None = None, message: Any = None
    ) -> web.StreamResponse:
        super().handle_error(request, status, exc, message)  # It raises where a reply has begun.
        if isinstance(exc, LineTooLong) or "Too many headers" in str(message):
            return response(too_large_a_head())
        if status == 400:
            return response(Refusal(400, "the request is not valid HTTP"))
        return response(Refusal(502, f"a fault in the gateway: {type(exc).__name__}"))


def too_large_a_head() -> Refusal:
    return Refusal(431, f"the headers are larger than {text.size(maxima.HTTP_HEAD_BYTES)}, or more than {MOST_HEADERS}")


def response(refusal: Refusal) -> web.Response:
    made = web.Response(status=refusal.status, body=refusal.body, headers=refusal.fields)
    made.force_close()
    return made
