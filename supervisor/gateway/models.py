"""The model gateway: it passes each request to one upstream, adds the real key, and notes what was said."""

import asyncio
import contextlib
import os
import socket
import time
from collections.abc import Callable
from typing import cast
from urllib.parse import unquote

import aiohttp
from aiohttp import web
from yarl import URL

from .. import maxima, text
from ..policy.hosts import spelt
from ..policy.models import Upstream
from . import outward
from .front import MOST_HEADERS, Front, response, too_large_a_head
from .keys import Fields, Keys
from .notes import Call, Note, Request
from .outward import Parents
from .peers import Peers
from .refusals import Refusal
from .spending import Spending
from .threads import listen

# Each is about one hop. Bodies are passed on decoded, since they must be read here.
HOP_FIELDS = frozenset(
    {"connection", "keep-alive", "proxy-connection", "proxy-authorization", "te", "trailer", "transfer-encoding"}
    | {"upgrade", "expect", "host", "content-length", "content-encoding", "accept-encoding"}
)
REACH_NO_MODEL = ("/count_tokens", "/input_tokens")


class ModelGateway:
    def __init__(
        self,
        upstream: Upstream,
        parents: Parents,
        peers: Peers,
        spending: Spending,
        begin: Callable[[Call], None],
        note: Callable[[Note], None],
    ) -> None:
        self._url = URL(upstream.url)
        self._host, self._port = self._url.raw_host or "", self._url.port or 0
        self._name = spelt(self._host, self._port)
        self._parent = parents.for_host(self._url.scheme, self._host, self._port)
        self._needs_stand_in = bool(upstream.keys) and not peers.own_network
        self._keys = Keys(upstream)
        self._peers = peers
        self._spending = spending
        self._begin = begin
        self._note = note
        self._held = 0

    async def open(self, door: socket.socket, stack: contextlib.AsyncExitStack) -> None:
        session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(connect=maxima.CONNECT_SECONDS, sock_read=maxima.SILENT_MODEL_SECONDS),
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=("User-Agent", "Accept", "Content-Type"),
            max_field_size=maxima.HTTP_HEAD_BYTES,
        )
        self._session = await stack.enter_async_context(session)
        server = web.Server(self._serve, handler_cancellation=True)
        stack.push_async_callback(_cut_off, server)
        await listen(
            stack, asyncio.get_running_loop().create_server(lambda: Front(server, self._peers), sock=door), door
        )

    async def _serve(self, request: web.BaseRequest) -> web.StreamResponse:
        front, began, body = cast(Front, request.protocol), time.monotonic(), bytearray()
        # On a network that is shared, whoever else knocks gets no use of the key and no line in the journal.
        if not self._keys.shown_in(request.headers.items()) if self._needs_stand_in else front.peer.is_stranger:
            return response(Refusal(401, "this gateway takes only the stand-in key that its own run was given"))
        noted = Request(self._host, self._port, "gateway", front.peer.inode, request.method)
        path = request.raw_path.partition("?")[0]
        front.serving(True)
        try:
            self._check(request, path)
            await self._read(request, body)
            is_call = bool(body) and not path.endswith(REACH_NO_MODEL)
            if is_call and (why := self._spending.refusal()):
                raise Refusal(403, why)
            call = Call(self._name, path, bytes(body), front.peer.inode, began)
            if is_call:
                self._begin(call)
            else:
                self._note(noted)
            return await self._pass_on(request, call, is_call)
        except Refusal as refusal:
            self._note(noted._replace(allowed=False, why=refusal.message))
            return response(refusal)
        finally:
            self._held -= len(body)
            front.serving(False)

    def _check(self, request: web.BaseRequest, path: str) -> None:
        sizes = [len(name) + len(value) for name, value in request.raw_headers]
        if sum(sizes) > maxima.HTTP_HEAD_BYTES or len(sizes) > MOST_HEADERS:
            raise too_large_a_head()
        below = self._url.raw_path.rstrip("/") + "/"
        climbs = any(part.partition(";")[0] == ".." for part in unquote(path).replace("\\", "/").split("/"))
        if climbs or not (path + "/").startswith(below):
            raise Refusal(404, f"this gateway serves only what lies below {below}")
        if request.headers.get("Upgrade", "").lower() == "websocket":
            raise Refusal(426, "WebSockets cannot be recorded. Use HTTP")
        if request.headers.get("Content-Encoding", "").lower() not in ("", "identity", "gzip", "deflate", "br", "zstd"):
            raise Refusal(415, "a body in this encoding cannot be recorded. Send it plain")
        if (request.content_length or 0) > maxima.MODEL_BODY_BYTES:
            raise _too_large()

    async def _read(self, request: web.BaseRequest, body: bytearray) -> None:
        if request.headers.get("Expect", "").lower() == "100-continue" and request.transport:
            request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        content = request.content
        while not content.at_eof():
            try:
                block = content.read_nowait() or await asyncio.wait_for(content.readany(), maxima.STALLED_SECONDS)
            except asyncio.TimeoutError:
                raise Refusal(408, f"the request's body stalled for {maxima.STALLED_SECONDS} seconds") from None
            except web.RequestPayloadError:
                raise Refusal(400, "the request's body is not encoded as its headers say") from None
            body += block
            self._held += len(block)
            if len(body) > maxima.MODEL_BODY_BYTES:
                raise _too_large()
            if self._held > maxima.MODEL_BYTES_AT_ONCE:
                raise Refusal(503, f"more than {text.size(maxima.MODEL_BYTES_AT_ONCE)} of requests are under way")

    async def _pass_on(self, request: web.BaseRequest, call: Call, is_call: bool) -> web.StreamResponse:
        reply = web.StreamResponse()
        try:
            async with await self._send(request, call) as answer:
                call.status = answer.status
                reply.set_status(answer.status)
                reply.headers.extend(self._keys.mask.within(_passed(list(answer.headers.items()))))
                await reply.prepare(request)
                await self._stream(answer, reply, call)
        except (aiohttp.ClientError, OSError, asyncio.TimeoutError) as error:
            gone = request.transport is None or request.transport.is_closing()
            call.fail("the client hung up" if gone else f"{self._name} {_what_happened(error, reply.prepared)}", gone)
            if not reply.prepared:
                return response(Refusal(504 if isinstance(error, asyncio.TimeoutError) else 502, call.error or ""))
            call.cut_off = True
            if request.transport:
                request.transport.close()  # Without the last chunk, so that the client sees that it is not whole.
        except asyncio.CancelledError:
            call.fail("the client hung up", cut_off=True)
            raise
        except Exception as fault:
            call.fail(f"a fault in the gateway: {type(fault).__name__}", cut_off=False)
            raise
        finally:
            if is_call:
                call.seconds = time.monotonic() - call.began
                self._note(call)
                self._spending.count(call)
        return reply

    async def _send(self, request: web.BaseRequest, call: Call) -> aiohttp.ClientResponse:
        fields = [*self._keys.put_into(_passed(list(request.headers.items()))), ("Accept-Encoding", "identity")]
        parent = self._parent
        login = {"Proxy-Authorization": parent.authorization} if parent and parent.authorization else {}
        tunnelled = self._url.scheme == "https"
        return await self._session.request(
            request.method,
            URL(str(self._url.origin()) + request.raw_path, encoded=True),
            headers=fields if tunnelled else [*fields, *login.items()],
            data=call.request or None,
            allow_redirects=False,  # The key is for this upstream alone.
            proxy=f"http://{spelt(parent.host, parent.port)}" if parent else None,
            proxy_headers=login if tunnelled and login else None,
        )

    async def _stream(self, answer: aiohttp.ClientResponse, reply: web.StreamResponse, call: Call) -> None:
        held = b""
        async for block in answer.content.iter_any():
            safe, held = self._keys.mask.split(held + block)
            call.add_to_reply(safe)
            await reply.write(safe)
        if held:
            call.add_to_reply(held := self._keys.mask(held))
            await reply.write(held)


async def _cut_off(server: web.Server) -> None:
    for connection in server.connections:
        if connection.transport:
            connection.transport.abort()
    await asyncio.sleep(0)


def _passed(fields: Fields) -> Fields:
    return [(name, value) for name, value in fields if name.lower() not in HOP_FIELDS]


def _too_large() -> Refusal:
    return Refusal(413, f"the request is larger than {text.size(maxima.MODEL_BODY_BYTES)}")


def _what_happened(error: Exception, began: bool) -> str:
    """Never the error's own text, which may quote headers."""
    if isinstance(error, asyncio.TimeoutError):
        return "did not answer in time"
    if isinstance(error, aiohttp.ClientSSLError):
        return "could not be reached: its certificate or its TLS was not accepted. SSL_CERT_FILE names whom to trust"
    if isinstance(error, aiohttp.ClientConnectorError):
        return f"could not be reached: {outward.why(error.os_error)}"
    if isinstance(error, aiohttp.ClientHttpProxyError):
        return f"could not be reached: this machine's proxy answered {error.status}"
    if isinstance(error, OSError) and error.errno:
        return f"broke off: {os.strerror(error.errno)}"
    return "broke off its reply" if began else "hung up, or did not answer in HTTP"
