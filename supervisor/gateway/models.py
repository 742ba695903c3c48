"""The model gateway. It forwards each request to one upstream, adds the real API key, and records the call."""

import asyncio
import base64
import contextlib
import hmac
import html
import logging
import os
import re
import socket
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, cast
from urllib.parse import quote, quote_plus, unquote

import aiohttp
import orjson
from aiohttp import web
from aiohttp.http_exceptions import LineTooLong
from yarl import URL

from .. import limits, text
from ..policy.hosts import join_host_port
from ..policy.models import APIS, Upstream
from ..policy.secrets import SecretMask, is_placeholder
from .budget import ModelBudget
from .clients import HttpError, Peer, PeerLookup, connection_limit_error
from .events import EgressEvent, EgressRequest, GatewayCall
from .outbound import ParentProxies, describe_connect_error

MAX_HEADERS = 128
CREDENTIAL_HEADERS = ("authorization", "x-api-key", "api-key", "x-goog-api-key")
# These apply to one hop only. The encodings are among them because the gateway decodes bodies to record them.
HOP_HEADERS = frozenset(
    {"connection", "keep-alive", "proxy-connection", "proxy-authorization", "te", "trailer", "transfer-encoding"}
    | {"upgrade", "expect", "host", "content-length", "content-encoding", "accept-encoding"}
)
# These run no model: they count tokens, or look up the account of a Google login.
NOT_A_CALL = re.compile(r"(/count_tokens|/input_tokens|:countTokens|/v1internal:(?!generate|stream|complete)\w+)$")
ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    431: "request_too_large",
    502: "api_error",
    503: "overloaded_error",
    504: "timeout_error",
}
_SILENT_LOGGER = logging.Logger("gateway", logging.CRITICAL + 1)
Headers = list[tuple[str, str]]


class GatewayConnection(web.RequestHandler):
    """One client's connection. It adds a timeout for the request head, and JSON errors, to aiohttp's handler."""

    peer = Peer(None, is_untrusted=True)

    def __init__(self, server: web.Server, peers: PeerLookup) -> None:
        super().__init__(
            server,
            loop=asyncio.get_running_loop(),
            logger=_SILENT_LOGGER,
            access_log=_SILENT_LOGGER,
            max_line_size=limits.MAX_HTTP_HEAD_BYTES,
            max_field_size=limits.MAX_HTTP_HEAD_BYTES,
            max_headers=MAX_HEADERS,
        )
        self._web_server = server
        self._peers = peers
        self._deadline: asyncio.TimerHandle | None = None
        self._busy = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        if remote := transport.get_extra_info("peername"):
            self.peer = self._peers.identify(transport.get_extra_info("sockname"), remote)
        if error := connection_limit_error(len(self._web_server.connections)):
            self._close_with_error(error)
        self._start_head_timeout()

    def data_received(self, data: bytes) -> None:
        if data:
            self._start_head_timeout()
        super().data_received(data)

    def connection_lost(self, exc: BaseException | None) -> None:
        super().connection_lost(exc)
        self.set_busy(True)

    def set_busy(self, busy: bool) -> None:
        """Set whether a request is being handled, and cancel the timeout for its head."""
        self._busy = busy
        if self._deadline:
            self._deadline.cancel()
            self._deadline = None

    def _start_head_timeout(self) -> None:
        if not self._busy and self._deadline is None:
            seconds = limits.MAX_STALL_SECONDS
            error = HttpError(408, f"the request was still incomplete after {seconds} seconds")
            self._deadline = asyncio.get_running_loop().call_later(seconds, self._close_with_error, error)

    def _close_with_error(self, error: HttpError) -> None:
        if self.transport:
            reply = _error_response(error)
            body = cast(bytes, reply.body)
            head = "".join(f"{name}: {value}\r\n" for name, value in reply.headers.items())
            head = f"HTTP/1.1 {error.status} Refused\r\n{head}Content-Length: {len(body)}\r\n\r\n"
            self.transport.write(head.encode() + body)
            self.transport.close()

    def handle_error(
        self, request: web.BaseRequest, status: int = 500, exc: BaseException | None = None, message: Any = None
    ) -> web.StreamResponse:
        super().handle_error(request, status, exc, message)  # This raises if a reply has already started.
        if isinstance(exc, LineTooLong) or "Too many headers" in str(message):
            return _error_response(_head_too_large())
        if status == 400:
            return _error_response(HttpError(400, "the request is not valid HTTP"))
        return _error_response(HttpError(502, f"a fault in supervisor's model gateway: {type(exc).__name__}"))


def _head_too_large() -> HttpError:
    size = text.size(limits.MAX_HTTP_HEAD_BYTES)
    return HttpError(431, f"the headers are larger than {size}, or there are more than {MAX_HEADERS} of them")


def _error_response(error: HttpError) -> web.Response:
    """Format an error as JSON in a shape that the clients of all three APIs can read."""
    kind, retry = ERROR_TYPES.get(error.status, "invalid_request_error"), error.status == 408 or error.status >= 500
    details = {"type": kind, "message": f"supervisor: {error.message}", "code": kind, "param": None}
    headers = {"Content-Type": "application/json", "x-should-retry": str(retry).lower(), "Connection": "close"}
    reply = web.Response(status=error.status, body=orjson.dumps({"type": "error", "error": details}), headers=headers)
    reply.force_close()
    return reply


def _encoded_forms(key: str) -> set[str]:
    """Return the forms in which a server may echo a key: in a URL, HTML, a request dump, or JSON from any writer."""
    in_url = {quote(key), quote(key, safe=""), quote_plus(key), quote(quote(key, safe=""))}
    in_url |= {re.sub("%..", lambda escape: escape[0].lower(), form) for form in in_url}
    in_json = {key.replace("/", "\\/"), _escape(key, "<>&", "\\u{:04x}"), _escape(key, "<>&='", "\\u{:04x}")}
    in_json.add(_escape(key, "<>&+'\"`", "\\u{:04X}"))
    in_html = {html.escape(key), _escape(key, "+", "&#{};"), _escape(key, "/=", "&#x{:X};")}
    dumped = {key.encode().hex(), key.encode().hex().upper(), "\0".join(key), *_base64_forms(key.encode())}
    return {key, *in_url, *in_json, *in_html, *dumped}


def _escape(key: str, characters: str, form: str) -> str:
    """Replace each of `characters` in the key with its code point, formatted by `form`."""
    return key.translate({ord(character): form.format(ord(character)) for character in characters})


def _base64_forms(key: bytes) -> Iterator[str]:
    """Yield the base64 characters that depend only on the key, for each alignment that it can have in the data."""
    for offset in range(3):
        for encode in (base64.b64encode, base64.urlsafe_b64encode):
            yield encode(bytes(offset) + key).decode()[(4 * offset + 2) // 3 : 4 * (offset + len(key)) // 3]


class UpstreamKeys:
    """Puts an upstream's real API key into requests, and masks it in replies."""

    def __init__(self, upstream: Upstream) -> None:
        self._upstream = upstream
        secrets = [key for key in upstream.keys.values() if not is_placeholder(key)]
        self.mask = SecretMask(("key", form) for key in secrets for form in _encoded_forms(key))

    def swap_stand_ins(self, headers: Iterable[tuple[str, str]]) -> Headers:
        """Return only the credential headers that hold a stand-in key, each with the real key in its place."""
        return [
            (name, value[: -len(stand_in)] + key)
            for name, value in headers
            if name.lower() in CREDENTIAL_HEADERS
            for stand_in, key in self._upstream.keys.items()
            if hmac.compare_digest(value[-len(stand_in) :].encode(errors="replace"), stand_in.encode())
        ]

    def move_key_to_header(self, request: web.BaseRequest) -> tuple[str, Headers]:
        """Return a request's target and headers. Gemini also takes a key in the query, which becomes a header here."""
        headers = _without_hop_headers(request.headers)
        if self._upstream.api != "gemini" or not self._upstream.keys:
            return request.raw_path, headers
        path, _, query = request.raw_path.partition("?")
        # Google reads each of these names as a credential.
        credentials = ("key", "$key", "access_token", "oauth_token")
        kept = "&".join(item for item in query.split("&") if unquote(item.partition("=")[0]) not in credentials)
        headers += [("x-goog-api-key", key) for key in request.query.getall("key", [])]
        return f"{path}?{kept}" if kept else path, list(dict.fromkeys(headers))

    def authorize(self, headers: Headers) -> Headers:
        """Replace all credentials with the real key, so that the agent cannot send data to someone else's account."""
        if not self._upstream.keys:
            return headers
        key = next(iter(self._upstream.keys.values()))
        name = APIS[self._upstream.api].key_header
        default = (name, f"Bearer {key}" if name == "Authorization" else key)
        others = [header for header in headers if header[0].lower() not in CREDENTIAL_HEADERS]
        return others + (self.swap_stand_ins(headers) or [default])


@dataclass(repr=False)  # A repr would show the upstream's keys.
class ModelGateway:
    upstream: Upstream
    parents: ParentProxies
    peers: PeerLookup
    budget: ModelBudget
    on_call_start: Callable[[GatewayCall], None]
    record: Callable[[EgressEvent], None]

    def __post_init__(self) -> None:
        self._url = URL(self.upstream.url)
        self._host, self._port = self._url.raw_host or "", self._url.port or 0
        self._name = join_host_port(self._host, self._port)
        self._parent = self.parents.for_host(self._url.scheme, self._host, self._port)
        self._needs_stand_in = bool(self.upstream.keys) and not self.peers.own_network
        self._keys = UpstreamKeys(self.upstream)
        self._buffered_bytes = 0

    async def start(self, listener: socket.socket, stack: contextlib.AsyncExitStack) -> None:
        session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(
                connect=limits.MAX_CONNECT_SECONDS, sock_read=limits.MAX_MODEL_SILENCE_SECONDS
            ),
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=("User-Agent", "Accept", "Content-Type"),
            max_field_size=limits.MAX_HTTP_HEAD_BYTES,
        )
        self._session = await stack.enter_async_context(session)
        server = web.Server(self._handle_request, handler_cancellation=True)
        stack.push_async_callback(_abort_connections, server)
        loop = asyncio.get_running_loop()
        stack.callback((await loop.create_server(lambda: GatewayConnection(server, self.peers), sock=listener)).close)

    async def _handle_request(self, request: web.BaseRequest) -> web.StreamResponse:
        connection, began, body = cast(GatewayConnection, request.protocol), time.monotonic(), bytearray()
        trusted = not connection.peer.is_untrusted
        # On a shared network, other processes must not be able to use the key or add entries to the journal.
        _, headers = self._keys.move_key_to_header(request)
        if not (self._keys.swap_stand_ins(headers) if self._needs_stand_in else trusted):
            message = "wrong API key: this gateway accepts only the placeholder key that supervisor gave to its run"
            return _error_response(HttpError(401, message))
        event = EgressRequest(self._host, self._port, "gateway", connection.peer.inode, request.method)
        path = request.raw_path.partition("?")[0]
        connection.set_busy(True)
        try:
            self._validate(request, path)
            await self._read_body(request, body)
            is_call = bool(body) and not NOT_A_CALL.search(path)
            call = GatewayCall(self._name, path, bytes(body), connection.peer.inode, began, url=self.upstream.url)
            call.on_subscription = self._is_subscription(path, self._keys.authorize(headers))
            if is_call and (reason := self.budget.reserve_call(call)):
                raise HttpError(403, reason)
            if is_call:
                self.on_call_start(call)
            else:
                self.record(event)
            return await self._forward(request, call, is_call)
        except HttpError as error:
            self.record(event._replace(allowed=False, why=error.message))
            return _error_response(error)
        finally:
            self._buffered_bytes -= len(body)
            connection.set_busy(False)

    def _is_subscription(self, path: str, headers: Headers) -> bool:
        """Whether a call is made with a login to Claude, Google or ChatGPT, which is not billed by the token."""
        sent = {name.lower(): value for name, value in headers}
        is_oauth = "oauth-" in sent.get("anthropic-beta", "") and "x-api-key" not in sent
        is_claude = is_oauth or sent.get("authorization", "").startswith("Bearer sk-ant-oat")
        return is_claude or "/v1internal:" in path or self._host == "chatgpt.com"

    def _validate(self, request: web.BaseRequest, path: str) -> None:
        """Raise `HttpError` if the request is too large, is outside the upstream's URL, or cannot be recorded."""
        sizes = [len(name) + len(value) for name, value in request.raw_headers]
        if sum(sizes) > limits.MAX_HTTP_HEAD_BYTES or len(sizes) > MAX_HEADERS:
            raise _head_too_large()
        base_path = self._url.raw_path.rstrip("/") + "/"
        has_dot_dot = any(part.partition(";")[0] == ".." for part in unquote(path).replace("\\", "/").split("/"))
        if has_dot_dot or not (path + "/").startswith(base_path):
            raise HttpError(404, f"this gateway serves only paths under {base_path}")
        if request.headers.get("Upgrade", "").lower() == "websocket":
            raise HttpError(426, "WebSockets cannot be recorded. Use HTTP")
        if request.headers.get("Content-Encoding", "").lower() not in ("", "identity", "gzip", "deflate", "br", "zstd"):
            raise HttpError(415, "a body with this Content-Encoding cannot be recorded. Send it uncompressed")
        if (request.content_length or 0) > limits.MAX_MODEL_BODY_BYTES:
            raise _body_too_large()

    async def _read_body(self, request: web.BaseRequest, body: bytearray) -> None:
        if request.headers.get("Expect", "").lower() == "100-continue" and request.transport:
            request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        content = request.content
        while not content.at_eof():
            try:
                block = content.read_nowait() or await asyncio.wait_for(content.readany(), limits.MAX_STALL_SECONDS)
            except asyncio.TimeoutError:
                raise HttpError(408, f"the request's body stalled for {limits.MAX_STALL_SECONDS} seconds") from None
            except web.RequestPayloadError:
                raise HttpError(400, "the request's body is not encoded as its headers say") from None
            body += block
            self._buffered_bytes += len(block)
            if len(body) > limits.MAX_MODEL_BODY_BYTES:
                raise _body_too_large()
            if self._buffered_bytes > limits.MAX_MODEL_BYTES_IN_FLIGHT:
                limit = text.size(limits.MAX_MODEL_BYTES_IN_FLIGHT)
                raise HttpError(503, f"more than {limit} of requests are in progress")

    async def _forward(self, request: web.BaseRequest, call: GatewayCall, is_call: bool) -> web.StreamResponse:
        """Send the request upstream and stream the reply back. Record a model call however it ends."""
        reply = web.StreamResponse()
        try:
            async with await self._send_upstream(request, call) as upstream_reply:
                call.status = upstream_reply.status
                reply.set_status(upstream_reply.status)
                reply.headers.extend(self._keys.mask.mask_nested(_without_hop_headers(upstream_reply.headers)))
                await reply.prepare(request)
                await self._stream_reply(upstream_reply.content, reply, call)
        except (aiohttp.ClientError, OSError, asyncio.TimeoutError) as error:
            client_gone = request.transport is None or request.transport.is_closing()
            failure = f"{self._name} {_describe_upstream_error(error, reply.prepared)}"
            call.error = "the client closed the connection" if client_gone else failure
            call.cut_off = client_gone or reply.prepared
            if not reply.prepared:
                return _error_response(HttpError(504 if isinstance(error, asyncio.TimeoutError) else 502, call.error))
            if request.transport:
                request.transport.close()  # Send no final chunk, so the client sees that the reply is incomplete.
        except asyncio.CancelledError:
            call.error, call.cut_off = "the client closed the connection", True
            raise
        except Exception as fault:
            call.error = f"a fault in supervisor's model gateway: {type(fault).__name__}"
            raise
        finally:
            if is_call:
                call.seconds = time.monotonic() - call.began
                self.budget.price_call(call)
                self.record(call)
                self.budget.add_call(call)
        return reply

    async def _send_upstream(self, request: web.BaseRequest, call: GatewayCall) -> aiohttp.ClientResponse:
        target, headers = self._keys.move_key_to_header(request)
        headers = [*self._keys.authorize(headers), ("Accept-Encoding", "identity")]
        parent = self._parent
        login = {"Proxy-Authorization": parent.authorization} if parent and parent.authorization else {}
        tunnelled = self._url.scheme == "https"
        return await self._session.request(
            request.method,
            URL(str(self._url.origin()) + target, encoded=True),
            headers=headers if tunnelled else [*headers, *login.items()],
            data=call.request or None,
            allow_redirects=False,  # The key must go only to this upstream.
            proxy=f"http://{join_host_port(parent.host, parent.port)}" if parent else None,
            proxy_headers=login if tunnelled and login else None,
        )

    async def _stream_reply(self, content: aiohttp.StreamReader, reply: web.StreamResponse, call: GatewayCall) -> None:
        """Copy the reply to the client and into `call`, with the key masked even if it spans two blocks."""
        pending = b""
        async for block in content.iter_any():
            safe, pending = self._keys.mask.split(pending + block)
            call.add_to_reply(safe)
            await reply.write(safe)
        if pending:
            call.add_to_reply(pending := self._keys.mask(pending))
            await reply.write(pending)


async def _abort_connections(server: web.Server) -> None:
    for connection in server.connections:
        if connection.transport:
            connection.transport.abort()
    await asyncio.sleep(0)


def _without_hop_headers(headers: Mapping[str, str]) -> Headers:
    return [(name, value) for name, value in headers.items() if name.lower() not in HOP_HEADERS]


def _body_too_large() -> HttpError:
    return HttpError(413, f"the request is larger than {text.size(limits.MAX_MODEL_BODY_BYTES)}")


def _describe_upstream_error(error: Exception, reply_started: bool) -> str:
    """Describe a failure without using the exception's own text, which may quote headers."""
    if isinstance(error, asyncio.TimeoutError):
        return "did not answer in time"
    if isinstance(error, aiohttp.ClientSSLError):
        return (
            "could not be reached: TLS failed, or its certificate is not trusted. "
            "To trust a private CA, set SSL_CERT_FILE"
        )
    if isinstance(error, aiohttp.ClientConnectorError):
        return f"could not be reached: {describe_connect_error(error.os_error)}"
    if isinstance(error, aiohttp.ClientHttpProxyError):
        return f"could not be reached: this machine's proxy answered {error.status}"
    if isinstance(error, OSError) and error.errno:
        return f"dropped the connection: {os.strerror(error.errno)}"
    return (
        "closed the connection during its reply"
        if reply_started
        else "closed the connection, or did not answer in HTTP"
    )
