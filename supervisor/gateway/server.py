"""Serve the proxy and the model gateways for the lifetime of one sandbox, and point its command at them."""

import asyncio
import contextlib
import json
import os
import re
import socket
import threading
from collections.abc import Callable, Coroutine, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

from .. import limits
from ..backends.launcher import Listeners, SandboxCommand
from ..console import log
from ..errors import UsageError
from ..policy.agent_settings import merge_json
from ..policy.hosts import AllowList, join_host_port
from ..policy.models import APIS, Upstream
from ..policy.schema import AgentPolicy, Policy
from ..policy.secrets import is_placeholder
from .budget import ModelBudget
from .clients import PeerLookup, raised_descriptor_limit
from .events import EgressEvent, GatewayCall
from .outbound import ParentProxies

LOOPBACK = "127.0.0.1"
# The sandbox's own servers, the model gateway and the forwarded ports of the host are all on these addresses.
NO_PROXY = "localhost,127.0.0.1,::1"


class ModelGatewayConfig(NamedTuple):
    upstreams: Sequence[Upstream]
    budget: ModelBudget
    on_call_start: Callable[[GatewayCall], None]  # Called before each model call is sent.


@dataclass(frozen=True)
class Egress:
    """The network services that a sandbox gets: the allow-list proxy, and a model gateway for each upstream."""

    policy: Policy
    record: Callable[[EgressEvent], None]
    models: ModelGatewayConfig | None = None
    listen_addresses: set[tuple[str, int]] = field(default_factory=set)  # `serving` adds those that it listens on.

    @contextlib.contextmanager
    def serving(self, command: SandboxCommand, listeners: Listeners) -> Iterator[SandboxCommand]:
        """Listen inside the sandbox and serve in a thread. Yield the command, changed to use these services."""
        has_proxy = self.policy.network.mode == "allow-list"
        entries = (*self.policy.network.allow, *self.policy.network.allow_addresses)
        allowed, parents = AllowList(entries if has_proxy else ()), ParentProxies()
        upstreams = self.models.upstreams if self.models else ()
        with contextlib.ExitStack() as sockets:
            try:
                diag = sockets.enter_context(listeners.diag())
            except OSError:
                diag = None
            peers = PeerLookup(diag, listeners.own_network)
            # These have fixed ports, so bind them before a random port can take one.
            forwarded = _bind_forwarded_ports(allowed, listeners, sockets) if listeners.own_network else []
            try:
                proxy_sock = sockets.enter_context(listeners.listen(LOOPBACK)) if has_proxy else None
                gateway_socks = [sockets.enter_context(listeners.listen(LOOPBACK)) for _ in upstreams]
            except OSError as error:
                raise UsageError(
                    f"cannot open a port in the sandbox: {error.strerror}", hint="To see why, run: supervisor doctor"
                ) from None
            listening = [sock for sock in (proxy_sock, *gateway_socks, *dict(forwarded)) if sock]
            self.listen_addresses.update(sock.getsockname()[:2] for sock in listening)

            async def start_servers(stack: contextlib.AsyncExitStack) -> None:
                if proxy_sock:
                    from .proxy import AllowListProxy  # Only a run with an allow-list imports h11.

                    proxy = AllowListProxy(allowed, parents, peers, self.record)
                    for sock, targets in forwarded:
                        server = await asyncio.start_server(partial(proxy.serve_port, targets), sock=sock)
                        stack.callback(server.close)
                    server = await asyncio.start_server(
                        proxy.serve_http, sock=proxy_sock, limit=limits.MAX_HTTP_HEAD_BYTES
                    )
                    stack.callback(server.close)
                if self.models and upstreams:
                    from .models import ModelGateway  # aiohttp takes a quarter of a second to import.

                    _, budget, on_call_start = self.models
                    for upstream, sock in zip(upstreams, gateway_socks, strict=True):
                        gateway = ModelGateway(upstream, parents, peers, budget, on_call_start, self.record)
                        await gateway.start(sock, stack)
                for sock in listening:
                    # asyncio set the backlog to 100. A larger burst would wait 1 s.
                    sock.listen(limits.MAX_CONNECTIONS)

            if proxy_sock:
                command = _with_proxy_variables(command, proxy_sock)
            for upstream, sock in zip(upstreams, gateway_socks, strict=True):
                command = _with_gateway(command, upstream, sock, self.policy.agent)
            with raised_descriptor_limit(), _event_loop_thread(start_servers):
                yield command


def _bind_forwarded_ports(
    allowed: AllowList, listeners: Listeners, sockets: contextlib.ExitStack
) -> list[tuple[socket.socket, list[str]]]:
    """Listen in the sandbox on each allowed loopback port. Return each socket with the host addresses to try."""
    bound: dict[tuple[str, int | None], tuple[socket.socket, list[str]]] = {}
    for rule in sorted(allowed.rules, key=lambda rule: -len(rule.loopback)):
        for address in rule.loopback:
            if (address, rule.port) in bound:
                continue
            try:
                sock = sockets.enter_context(listeners.listen(address, rule.port or 0))
            except OSError as error:
                if address != rule.loopback[0]:
                    continue  # The machine has no IPv6.
                hint = "Run the service on a port above 1023" if isinstance(error, PermissionError) else None
                raise UsageError(f"cannot forward {rule} into the sandbox: {error.strerror}", hint=hint) from None
            bound[address, rule.port] = sock, sorted(rule.loopback, key=lambda target: target != address)
    return list(bound.values())


@contextlib.contextmanager
def _event_loop_thread(start: Callable[[contextlib.AsyncExitStack], Coroutine[None, None, None]]) -> Iterator[None]:
    """Run an event loop in a thread, beginning with `start`. On exit, every open request is cancelled and recorded."""
    loop, stack = asyncio.new_event_loop(), contextlib.AsyncExitStack()
    loop.set_exception_handler(lambda _, context: log("error", "gateway.failed", exc_info=context.get("exception")))
    thread = threading.Thread(target=loop.run_forever, name="gateway", daemon=True)
    thread.start()

    async def stop() -> None:
        await stack.aclose()
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    try:
        asyncio.run_coroutine_threadsafe(start(stack), loop).result()
        yield
    finally:
        asyncio.run_coroutine_threadsafe(stop(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


def _with_proxy_variables(command: SandboxCommand, listener: socket.socket) -> SandboxCommand:
    url = f"http://{join_host_port(*listener.getsockname())}"
    variables = {"http_proxy": url, "https_proxy": url, "all_proxy": url, "no_proxy": NO_PROXY}
    added = {spelling: value for name, value in variables.items() for spelling in (name, name.upper())}
    return replace(command, env={**command.env, **added, "NODE_USE_ENV_PROXY": "1"})


def _with_gateway(
    command: SandboxCommand, upstream: Upstream, listener: socket.socket, agent: AgentPolicy
) -> SandboxCommand:
    """Point the command at a model gateway, and replace the real keys in its environment and argv with stand-ins."""

    def hide_keys(value: str) -> str:
        for stand_in, key in upstream.keys.items():
            value = value if is_placeholder(key) else value.replace(key, stand_in)
        return value

    def fill(template: str) -> str:
        # The address may already end with the version that the template adds to it.
        placeholder = rf"\{{{upstream.variables[0]}\}}(/v\w+|)"
        return re.sub(placeholder, lambda found: base_url.removesuffix(found[1]) + found[1], template)

    base_url = f"http://{join_host_port(*listener.getsockname())}{upstream.base_path}"
    env = {name: hide_keys(value) for name, value in command.env.items()}
    env |= upstream.stand_ins | dict.fromkeys(upstream.variables, base_url)
    if any(name.lower() in ("http_proxy", "all_proxy") for name in env):
        direct = (env.get("no_proxy") or env.get("NO_PROXY") or LOOPBACK).split(",")
        direct += [] if {LOOPBACK, "*"} & {*direct} else [LOOPBACK]
        env |= dict.fromkeys(("no_proxy", "NO_PROXY"), ",".join(direct))
    for entry in filter(upstream.is_named_in, (*APIS[upstream.api].gateway_env, *agent.gateway_env)):
        name, _, value = fill(entry).partition("=")
        with contextlib.suppress(KeyError, ValueError):
            value = json.dumps(merge_json(json.loads(env[name]), json.loads(value)))
        env[name] = value
    takes_arguments = agent.gateway_program in (None, os.path.basename(command.argv[0]))
    added = list(map(fill, agent.gateway)) if takes_arguments and any(map(upstream.is_named_in, agent.gateway)) else []
    return replace(command, env=env, argv=[command.argv[0], *added, *map(hide_keys, command.argv[1:])])
