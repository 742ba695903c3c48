"""Opening a sandbox's doors, and serving them while it lives."""

import asyncio
import contextlib
import socket
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from .. import maxima
from ..backends.doors import Doors
from ..backends.workspace import Command
from ..errors import UsageError
from ..policy.hosts import AllowList, spelt
from ..policy.models import Upstream
from ..policy.schema import Policy
from .notes import Call, Note
from .outward import Parents
from .peers import Peers
from .proxy import Proxy
from .spending import Spending
from .telling import HOME, with_gateway, with_proxy
from .threads import listen, more_descriptors, served


class Models(NamedTuple):
    upstreams: Sequence[Upstream]
    spending: Spending
    begin: Callable[[Call], None]  # Told of each call before it is sent.


@dataclass(frozen=True)
class WayOut:
    policy: Policy
    note: Callable[[Note], None]
    models: Models | None = None
    opened: set[tuple[str, int]] = field(default_factory=set)  # Gains the addresses of our own doors.

    @contextlib.contextmanager
    def serving(self, command: Command, doors: Doors) -> Iterator[Command]:
        listed = self.policy.network.mode == "allow-list"
        allowed, parents = AllowList(self.policy.network.allow if listed else ()), Parents()
        upstreams = self.models.upstreams if self.models else ()
        with contextlib.ExitStack() as sockets:
            try:
                diag = sockets.enter_context(doors.diag())
            except OSError:
                diag = None
            peers = Peers(diag, doors.own_network)
            # These first, while their ports are sure to be free.
            forwarded = _loopback_doors(allowed, doors, sockets) if doors.own_network else []
            try:
                entrance = sockets.enter_context(doors.listen(HOME)) if listed else None
                gates = [sockets.enter_context(doors.listen(HOME)) for _ in upstreams]
            except OSError as error:
                raise UsageError(f"cannot listen in the sandbox: {error.strerror}. Run: supervisor doctor") from None
            every = (entrance, *gates, *(door for door, _ in forwarded))
            self.opened.update(door.getsockname()[:2] for door in every if door)
            proxy = Proxy(allowed, parents, peers, self.note)

            async def opening(stack: contextlib.AsyncExitStack) -> None:
                for door, targets in forwarded:
                    await listen(stack, asyncio.start_server(partial(proxy.loopback, targets), sock=door), door)
                if entrance:
                    await listen(
                        stack,
                        asyncio.start_server(proxy.request, sock=entrance, limit=maxima.HTTP_HEAD_BYTES),
                        entrance,
                    )
                if self.models and upstreams:
                    from .models import ModelGateway  # aiohttp takes a quarter of a second to import.

                    _, spending, begin = self.models
                    for upstream, gate in zip(upstreams, gates, strict=True):
                        await ModelGateway(upstream, parents, peers, spending, begin, self.note).open(gate, stack)

            if entrance:
                command = with_proxy(command, _address(entrance))
            for upstream, gate in zip(upstreams, gates, strict=True):
                command = with_gateway(command, upstream, _address(gate), self.policy.agent.gateway)
            with more_descriptors(), served(opening):
                yield command


def _loopback_doors(
    allowed: AllowList, doors: Doors, sockets: contextlib.ExitStack
) -> list[tuple[socket.socket, list[str]]]:
    opened: dict[tuple[str, int | None], tuple[socket.socket, list[str]]] = {}
    for rule in sorted(allowed.rules, key=lambda rule: -len(rule.loopback)):
        for address in rule.loopback:
            if (address, rule.port) in opened:
                continue
            try:
                door = sockets.enter_context(doors.listen(address, rule.port or 0))
            except OSError as error:
                if address != rule.loopback[0]:
                    continue  # A machine without IPv6.
                fix = ". Serve it on a port above 1023" if isinstance(error, PermissionError) else ""
                raise UsageError(f"cannot bring {rule} into the sandbox: {error.strerror}{fix}.") from None
            opened[address, rule.port] = door, sorted(rule.loopback, key=lambda target: target != address)
    return list(opened.values())


def _address(door: socket.socket) -> str:
    return f"http://{spelt(*door.getsockname())}"
