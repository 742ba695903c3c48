"""The allow-list proxy. It forwards plain HTTP, CONNECT tunnels, and the allowed ports of the host's loopback.

It checks the head of a connection's first request, and relays what follows as bytes. So a parent proxy must never take
those bytes for a second request: see `_with_connection_close` and `_relay_response`.
"""

import asyncio
import contextlib
import re
from asyncio import Future, StreamReader, StreamWriter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import h11

from .. import limits, text
from ..policy.hosts import AllowList, is_host_name, join_host_port, parse_address, split_host_port
from . import outbound
from .clients import HttpError, Peer, PeerLookup, connection_limit_error
from .events import EgressEvent, EgressRequest
from .outbound import ParentProxies, ParentProxy, Streams

BLOCK_BYTES = 256 * limits.KIB
_METHOD_AND_VERSION = re.compile(rb"[A-Z]{1,20} 1\.[01]")
_URL = re.compile(r"(?i)http://(?:[^/?#]*@)?([^/?#@]+)([^#]*)")
# h11 would accept a bare LF or an empty name, and take quadratic time to reject the others after many spaces.
_FORBIDDEN_IN_HEAD = re.compile(rb"(?<!\r)\n|\n:|\r(?!\n)|[\0\v\f]")
_DROPPED_HEADERS = (b"proxy-authorization", b"proxy-connection", b"keep-alive", b"host")
Headers = list[tuple[bytes, bytes]]
Copier = Callable[[StreamReader, StreamWriter], Awaitable[None]]


class RequestHead(NamedTuple):
    method: str
    host: str
    port: int
    path: str  # Empty for CONNECT.
    version: str
    headers: Headers


@dataclass(repr=False)
class AllowListProxy:
    allowed: AllowList
    parents: ParentProxies
    peers: PeerLookup
    record: Callable[[EgressEvent], None]
    _open_connections: int = 0

    async def serve_http(self, reader: StreamReader, writer: StreamWriter) -> None:
        await self._serve_connection((reader, writer), self._forward_request)

    async def serve_port(self, targets: list[str], reader: StreamReader, writer: StreamWriter) -> None:
        """Relay a connection to the same port on the host. It may not be HTTP, so a failure only closes it."""

        async def forward(client: Streams, peer: Peer) -> None:
            host, port = writer.get_extra_info("sockname")[:2]
            self.record(EgressRequest(host, port, "loopback", peer.inode))
            await _relay(client, await outbound.connect(filter(None, map(parse_address, targets)), port), _copy)

        await self._serve_connection((reader, writer), forward)

    async def _serve_connection(self, client: Streams, handler: Callable[[Streams, Peer], Awaitable[None]]) -> None:
        """Run the handler for a new connection, unless too many are open, and then close the connection."""
        writer = client[1]
        self._open_connections += 1
        try:
            # Every open connection is cancelled when its sandbox ends, so that is not an error.
            with contextlib.suppress(OSError, asyncio.IncompleteReadError, asyncio.CancelledError):
                if error := connection_limit_error(self._open_connections):
                    writer.write(_encode_error(error))
                elif remote := writer.get_extra_info("peername"):
                    await handler(client, self.peers.identify(writer.get_extra_info("sockname"), remote))
        finally:
            self._open_connections -= 1
            writer.close()

    async def _forward_request(self, client: Streams, peer: Peer) -> None:
        """Read one request, and either refuse it or relay the connection to its destination."""
        try:
            request = parse_request(await _read_head(client[0], limits.MAX_STALL_SECONDS))
            if peer.is_untrusted:
                raise HttpError(403, "this proxy accepts connections only from its own run")
            tunnel = request.method == "CONNECT"
            parent = self.parents.for_host("https" if tunnel else "http", request.host, request.port)
            server = await self._connect_if_allowed(request, parent, peer)
        except HttpError as error:
            await _send_error(client, error)
            return
        if tunnel and not parent:
            client[1].write(b"HTTP/1.1 200 Connection established\r\n\r\n")
            await _relay(client, server, _copy)
            return
        server[1].write(encode_request(request, parent))
        switched = Future[bool]()
        gate = switched if parent and _may_switch_protocol(request) else None
        await _relay(client, server, partial(_relay_response, tunnel, switched), gate)

    async def _connect_if_allowed(self, request: RequestHead, parent: ParentProxy | None, peer: Peer) -> Streams:
        """Check the host and its addresses against the allow-list, connect, and record the result."""
        host, port = request.host, request.port
        via = "tunnel" if request.method == "CONNECT" else "http"
        event = EgressRequest(host, port, via, peer.inode, request.method)

        def deny(reason: str, host_to_allow: str) -> HttpError:
            nonlocal event
            event = event._replace(allowed=False, why=reason, allow=join_host_port(host_to_allow, port))
            return HttpError(403, f"{join_host_port(host, port)} {reason}. Allow it with --allow-host {event.allow}")

        try:
            if not self.allowed.allows_host(host, port):
                raise deny("is not on the allow-list", host)
            try:
                addresses = await outbound.resolve(host, port)
            except OSError:
                if parent is None:
                    raise
                addresses = []  # The parent proxy may be the only machine that can look up names.
            denied = [address for address in addresses if not self.allowed.allows_address(address, port)]
            if denied and (parent or denied == addresses):
                raise deny(f"resolves to {denied[0]}, which is not a public address", str(denied[0]))
            if parent:
                return await outbound.connect(await outbound.resolve(parent.host, parent.port), parent.port)
            server = await outbound.connect([address for address in addresses if address not in denied], port)
            event = event._replace(address=(server[1].get_extra_info("peername") or [None])[0])
            return server
        except OSError as error:
            event = event._replace(why=f"could not be reached: {outbound.describe_connect_error(error)}")
            raise HttpError(502, f"{join_host_port(host, port)} {event.why}") from None
        finally:
            self.record(event)


async def _read_head(reader: StreamReader, timeout: float | None) -> bytes:
    """Read an HTTP start line and its headers. The result does not include the empty line that ends them."""
    try:
        return (await asyncio.wait_for(reader.readuntil(b"\r\n\r\n"), timeout))[:-4]
    except asyncio.LimitOverrunError:
        raise HttpError(431, f"the headers are larger than {text.size(limits.MAX_HTTP_HEAD_BYTES)}") from None
    except asyncio.TimeoutError:
        raise HttpError(408, f"the request was still incomplete after {timeout} seconds") from None


def _parse_head(connection: h11.Connection, head: bytes) -> tuple[object, Headers]:
    """Parse the syntax of a head into an h11 event and the headers. The event is None if the head is invalid."""
    # The prefix keeps h11 from interpreting any header, and makes a folded line an error. We replace Host, which
    # clients may omit, and leave Content-Length and Transfer-Encoding to the server that reads the body.
    connection.receive_data(head.replace(b"\r\n", b"\r\n_") + b"\r\nHost: unused\r\n\r\n")
    with contextlib.suppress(h11.ProtocolError):
        event = None if _FORBIDDEN_IN_HEAD.search(head) else connection.next_event()
        if isinstance(event, h11.Request | h11.Response | h11.InformationalResponse):
            return event, [(name[1:], value) for name, value in event.headers.raw_items()[:-1]]
    return None, []


def parse_request(head: bytes) -> RequestHead:
    """Parse a request to the proxy, or raise `HttpError`. The destination comes from the request line, never Host."""
    event, headers = _parse_head(h11.Connection(h11.SERVER), head)
    if isinstance(event, h11.Request) and _METHOD_AND_VERSION.fullmatch(event.method + b" " + event.http_version):
        method, target, version = event.method.decode(), event.target.decode(), event.http_version.decode()
        url = None if method == "CONNECT" else _URL.match(target)
        with contextlib.suppress(ValueError):
            host, port = split_host_port(url[1] if url else target)
            is_valid_host = "%" not in host and (is_host_name(host) or parse_address(host))
            if is_valid_host and (url or (port and method == "CONNECT")):
                path = "/" + url[2].removeprefix("/") if url else ""
                return RequestHead(method, str(parse_address(host) or host), port or 80, path, version, headers)
    raise HttpError(400, "this is a proxy: send CONNECT HOST:PORT, or a request with a full http:// URL")


def encode_request(request: RequestHead, parent: ParentProxy | None) -> bytes:
    """Build the head to send to the server or the parent proxy. Its Host is the one that the allow-list checked."""
    target = host = join_host_port(request.host, request.port)
    headers = []
    if request.method != "CONNECT":
        host = host.removesuffix(":80")
        target = f"http://{host}{request.path}" if parent else request.path
        headers = [header for header in request.headers if header[0].lower() not in _DROPPED_HEADERS]
        if not (_may_switch_protocol(request) if parent else _has_upgrade(headers)):
            headers = _with_connection_close(headers)
    if parent and parent.authorization:
        headers.insert(0, (b"Proxy-Authorization", parent.authorization.encode()))
    request_line = f"{request.method} {target} HTTP/{request.version}"
    return _encode_head(request_line.encode(), [(b"Host", host.encode()), *headers])


def _has_upgrade(headers: Headers) -> bool:
    return any(name.lower() == b"connection" and b"upgrade" in value.lower() for name, value in headers)


def _may_switch_protocol(request: RequestHead) -> bool:
    """Whether this is a CONNECT, or an upgrade without a body. Then the client's next bytes can wait for the reply."""
    framing = [value for name, value in request.headers if name.lower() in (b"content-length", b"transfer-encoding")]
    return request.method == "CONNECT" or (_has_upgrade(request.headers) and framing in ([], [b"0"]))


def _with_connection_close(headers: Headers) -> Headers:
    """Set `Connection: close`, so that the connection serves only the one request that was checked."""
    return [*(header for header in headers if header[0].lower() != b"connection"), (b"Connection", b"close")]


def _encode_head(start_line: bytes, headers: Headers) -> bytes:
    """Serialize a head. h11 writes only HTTP/1.1, and an HTTP/1.0 client must not be sent a chunked response."""
    return b"\r\n".join([start_line, *map(b": ".join, headers), b"", b""])


def _encode_error(error: HttpError) -> bytes:
    """Build an error response. The status line has the message too: for CONNECT, clients show nothing else."""
    message = f"supervisor: {error.message}".encode()
    headers = [(b"Content-Type", b"text/plain"), (b"Content-Length", b"%d" % (len(message) + 1))]
    return _encode_head(b"HTTP/1.1 %d %s" % (error.status, message), _with_connection_close(headers)) + message + b"\n"


async def _send_error(client: Streams, error: HttpError) -> None:
    client[1].write(_encode_error(error))
    client[1].write_eof()

    async def discard_input() -> None:
        while await client[0].read(BLOCK_BYTES):
            pass

    # Closing a socket with unread bytes resets the connection, and the client could lose the response.
    with contextlib.suppress(asyncio.TimeoutError):
        await asyncio.wait_for(discard_input(), 2)


async def _copy(reader: StreamReader, writer: StreamWriter, gate: Awaitable[bool] | None = None) -> None:
    """Copy a stream to its end. With a `gate`, wait for its result first, and copy nothing if that is False."""
    while (block := await reader.read(BLOCK_BYTES)) and (gate is None or await gate):
        writer.write(block)
        await writer.drain()
    writer.write_eof()


async def _relay_response(tunnel: bool, switched: Future[bool], reader: StreamReader, writer: StreamWriter) -> None:
    """Copy a response to the client, and set `switched` to whether it accepts a tunnel or an upgrade."""
    with contextlib.suppress(HttpError):
        while not switched.done():
            connection = h11.Connection(h11.CLIENT)  # It parses a 101 only after it has asked for an upgrade.
            connection.send(h11.Request(method="GET", target="/", headers=[("Host", "unused"), ("Upgrade", "any")]))
            event, headers = _parse_head(connection, head := await _read_head(reader, None))
            status = event.status_code if isinstance(event, h11.Response | h11.InformationalResponse) else 0
            interim = status // 100 == 1 and status != 101
            if interim or tunnel or not status or _has_upgrade(headers):
                writer.write(head + b"\r\n\r\n")
            else:
                writer.write(_encode_head(head.partition(b"\r\n")[0], _with_connection_close(headers)))
            if not interim:
                switched.set_result(status // 100 == 2 if tunnel else status == 101)
        await _copy(reader, writer)


async def _relay(client: Streams, server: Streams, copy_back: Copier, gate: Awaitable[bool] | None = None) -> None:
    """Copy in both directions until the server has finished. A client that has finished may still await its reply."""

    async def send() -> None:
        try:
            await _copy(client[0], server[1], gate)
        except OSError:
            if client[0].exception():
                server[1].transport.abort()

    sending = asyncio.ensure_future(send())
    try:
        await copy_back(server[0], client[1])
    finally:
        sending.cancel()
        server[1].close()
