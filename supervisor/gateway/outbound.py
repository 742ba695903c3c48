"""Open connections from the host to a server, directly or through the host's own proxy."""

import asyncio
import base64
import contextlib
import os
import socket
from collections.abc import Iterable
from concurrent.futures import Future
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit
from urllib.request import proxy_bypass_environment  # type: ignore[attr-defined]

from .. import limits, threads
from ..errors import UsageError
from ..policy.hosts import LOCALHOST, Address, join_host_port, parse_address

NEXT_ADDRESS_SECONDS = 3
Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]


class ParentProxy(NamedTuple):
    """A proxy that the host itself must use, from HTTP_PROXY or HTTPS_PROXY."""

    host: str
    port: int
    authorization: str | None


class ParentProxies:
    def __init__(self) -> None:
        values = {
            name: os.environ.get(f"{name}_proxy") or os.environ.get(f"{name.upper()}_PROXY") or ""
            for name in ("http", "https", "no")
        }
        self._no_proxy = {"no": values.pop("no")}
        self._by_scheme = {scheme: _parse_proxy_url(scheme, url) for scheme, url in values.items() if url}

    def for_host(self, scheme: str, host: str, port: int) -> ParentProxy | None:
        """Return the proxy to use for a destination, or None to connect directly."""
        address = parse_address(host)
        if host == LOCALHOST or (address and address.is_loopback):
            return None
        bypassed = proxy_bypass_environment(join_host_port(host, port), self._no_proxy)
        return None if bypassed else self._by_scheme.get(scheme)


def _parse_proxy_url(scheme: str, url: str) -> ParentProxy:
    with contextlib.suppress(ValueError):
        parts = urlsplit(url if "://" in url else f"http://{url}")
        if parts.scheme == "http" and parts.hostname:
            login = f"{unquote(parts.username or '')}:{unquote(parts.password or '')}".encode()
            authorization = f"Basic {base64.b64encode(login).decode()}" if parts.username else None
            return ParentProxy(parts.hostname, parts.port or 80, authorization)
    variable = f"{scheme.upper()}_PROXY"
    raise UsageError(
        f"{variable} is not an http:// proxy, the only kind that supervisor supports",
        hint=f"Set it like {variable}=http://proxy.example.com:3128, or unset it",
    )


async def resolve(host: str, port: int) -> list[Address]:
    """Look up the IP addresses of a host. Raises `OSError`."""
    if address := parse_address(host):
        return [address]
    try:
        records = await asyncio.wait_for(_look_up(host, port), limits.MAX_CONNECT_SECONDS)
    except asyncio.TimeoutError:
        raise TimeoutError(0, "no name server answered in time") from None
    return list(dict.fromkeys(address for *_, sockaddr in records if (address := parse_address(str(sockaddr[0])))))


async def _look_up(host: str, port: int) -> Any:
    """Call `getaddrinfo` in a thread that Python does not wait for at exit. A DNS lookup can hang for minutes."""
    result = Future[Any]()

    def run() -> None:
        if result.set_running_or_notify_cancel():
            try:
                result.set_result(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
            except Exception as error:
                result.set_exception(error)

    while not threads.try_start_thread("lookup", run):
        await asyncio.sleep(threads.RETRY_SECONDS)
    return await asyncio.wrap_future(result)


async def connect(addresses: Iterable[Address], port: int) -> Streams:
    """Connect to the first of the addresses that answers. Raises `OSError`.

    It takes no name, because a second lookup could return addresses that the allow-list has not checked.
    """
    untried, loop = list(addresses), asyncio.get_running_loop()
    deadline, failure = loop.time() + limits.MAX_CONNECT_SECONDS, OSError(0, "it has no address")
    while untried and (seconds := deadline - loop.time()) > 0:
        attempt = asyncio.open_connection(str(untried.pop(0)), port, limit=limits.MAX_HTTP_HEAD_BYTES)
        try:
            return await asyncio.wait_for(attempt, min(seconds, NEXT_ADDRESS_SECONDS) if untried else seconds)
        except asyncio.TimeoutError:
            failure = TimeoutError(0, "it did not answer in time")
        except OSError as error:
            failure = error
    raise failure


def describe_connect_error(error: OSError) -> str:
    return os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror or "the connection failed"
