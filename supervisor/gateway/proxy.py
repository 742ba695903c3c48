"""The allow-list proxy: HTTP, CONNECT, and the allowed ports of the host's loopback."""

import asyncio
import contextlib
import re
from collections.abc import Awaitable, Callable

from .. import maxima
from ..policy.hosts import AllowList, as_address, spelt
from . import heads, outward
from .heads import Asked
from .notes import Note, Request
from .outward import Parent, Parents, Streams
from .peers import Peer, Peers
from .refusals import Refusal
from .threads import most_connections

BLOCK_BYTES = 256 * maxima.KIB


class Proxy:
    def __init__(self, allowed: AllowList, parents: Parents, peers: Peers, note: Callable[[Note], None]) -> None:
        self._allowed = allowed
        self._parents = parents
        self._peers = peers
        self._note = note
        self._open = 0

    async def request(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        await self._attend((reader, writer), self._request)

    async def loopback(self, targets: list[str], reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """What a client sends need not be HTTP, so where nothing listens on the host it is only hung up on."""

        async def forward(client: Streams, peer: Peer) -> None:
            host, port = writer.get_extra_info("sockname")[:2]
            self._note(Request(host, port, "loopback", peer.inode))
            await _join(client, await outward.connect(filter(None, map(as_address, targets)), port))

        await self._attend((reader, writer), forward)

    async def _attend(self, client: Streams, serve: Callable[[Streams, Peer], Awaitable[None]]) -> None:
        writer = client[1]
        self._open += 1
        try:
            # Cancelled is how every connection ends with its sandbox, and no fault.
            with contextlib.suppress(OSError, asyncio.IncompleteReadError, asyncio.CancelledError):
                if self._open > (most := most_connections()):
                    writer.write(heads.refusing(Refusal(503, f"more than {most} connections are open at once")))
                elif theirs := writer.get_extra_info("peername"):
                    await serve(client, self._peers.of(writer.get_extra_info("sockname"), theirs))
        finally:
            self._open -= 1
            writer.close()

    async def _request(self, client: Streams, peer: Peer) -> None:
        try:
            asked = heads.parse(await heads.read(client[0], maxima.STALLED_SECONDS))
            if peer.is_stranger:
                raise Refusal(403, "this proxy is for one run's own commands")
            parent = self._parents.for_host("https" if asked.method == "CONNECT" else "http", asked.host, asked.port)
            server = await self._reach(asked, parent, peer)
        except Refusal as refusal:
            await _refuse(client, refusal)
            return
        tunnel = asked.method == "CONNECT"
        if tunnel and not parent:
            client[1].write(b"HTTP/1.1 200 Connection established\r\n\r\n")
        else:
            server[1].write(heads.forwarded(asked, parent))
        await _join(client, server, _copy if tunnel else _pass_reply)

    async def _reach(self, asked: Asked, parent: Parent | None, peer: Peer) -> Streams:
        host, port = asked.host, asked.port
        noted = Request(host, port, "tunnel" if asked.method == "CONNECT" else "http", peer.inode, asked.method)

        def refused(why: str, allow: str) -> Refusal:
            nonlocal noted
            noted = noted._replace(allowed=False, why=why, allow=spelt(allow, port))
            return Refusal(403, f"{spelt(host, port)} {why}. Allow it with --allow-host {noted.allow}")

        try:
            if not self._allowed.allows_host(host, port):
                raise refused("is not on the allow-list", host)
            try:
                found = await outward.resolve(host, port)
            except OSError:
                if parent is None:
                    raise
                found = []  # Behind a proxy, it may be the only one that can look names up.
            barred = [address for address in found if not self._allowed.allows_address(address, port)]
            if barred and (parent or barred == found):
                raise refused(f"leads to {barred[0]}, which is not a public address", str(barred[0]))
            if parent:
                return await outward.connect(await outward.resolve(parent.host, parent.port), parent.port)
            server = await outward.connect([address for address in found if address not in barred], port)
            noted = noted._replace(address=(server[1].get_extra_info("peername") or [None])[0])
            return server
        except OSError as error:
            noted = noted._replace(why=f"could not be reached: {outward.why(error)}")
            raise Refusal(502, f"{spelt(host, port)} {noted.why}") from None
        finally:
            self._note(noted)


async def _refuse(client: Streams, refusal: Refusal) -> None:
    client[1].write(heads.refusing(refusal))
    client[1].write_eof()

    async def discard() -> None:
        while await client[0].read(BLOCK_BYTES):
            pass

    # Closing on bytes that are unread would reset the connection, and the answer could be lost.
    with contextlib.suppress(asyncio.TimeoutError):
        await asyncio.wait_for(discard(), 2)


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    while block := await reader.read(BLOCK_BYTES):
        writer.write(block)
        await writer.drain()
    writer.write_eof()


async def _pass_reply(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with contextlib.suppress(Refusal):
        while re.match(rb"HTTP/1.1 1(?!01)", (lines := await heads.read(reader, None))[0]):
            writer.write(heads.joined(lines))
        writer.write(heads.joined([lines[0], *heads.closing(lines[1:])]))
        await _copy(reader, writer)


Copy = Callable[[asyncio.StreamReader, asyncio.StreamWriter], Awaitable[None]]


async def _join(client: Streams, server: Streams, copy_back: Copy = _copy) -> None:
    """A client that has finished sending may still be waiting for its answer. One whose server has finished is not."""

    async def send() -> None:
        try:
            await _copy(client[0], server[1])
        except OSError:
            if client[0].exception():
                server[1].transport.abort()

    sending = asyncio.ensure_future(send())
    try:
        await copy_back(server[0], client[1])
    finally:
        sending.cancel()
        server[1].close()
