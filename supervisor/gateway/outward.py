"""The host's side of a request that the allow-list lets through."""

import asyncio
import base64
import contextlib
import os
import socket
from collections.abc import Iterable, Mapping
from typing import NamedTuple
from urllib.parse import unquote, urlsplit
from urllib.request import proxy_bypass_environment  # type: ignore[attr-defined]

from .. import maxima
from ..errors import UsageError
from ..policy.hosts import LOCALHOST, Address, as_address, spelt
from .threads import in_thread

Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]
NEXT_ADDRESS_SECONDS = 3


class Parent(NamedTuple):
    """A proxy through which this machine itself must go."""

    host: str
    port: int
    authorization: str | None


class Parents:
    def __init__(self, env: Mapping[str, str] = os.environ) -> None:
        def named(name: str) -> str:
            return env.get(f"{name}_proxy") or env.get(f"{name.upper()}_PROXY") or ""

        self._by_scheme = {scheme: _parent(scheme, named(scheme)) for scheme in ("http", "https") if named(scheme)}
        self._except = {"no": named("no")}

    def for_host(self, scheme: str, host: str, port: int) -> Parent | None:
        address = as_address(host)
        if host == LOCALHOST or (address and address.is_loopback):
            return None
        return None if proxy_bypass_environment(spelt(host, port), self._except) else self._by_scheme.get(scheme)


def _parent(scheme: str, url: str) -> Parent:
    with contextlib.suppress(ValueError):
        parts = urlsplit(url if "://" in url else f"http://{url}")
        if parts.scheme == "http" and parts.hostname:
            login = f"{unquote(parts.username or '')}:{unquote(parts.password or '')}".encode()
            authorization = f"Basic {base64.b64encode(login).decode()}" if parts.username else None
            return Parent(parts.hostname, parts.port or 80, authorization)
    raise UsageError(
        f"{scheme.upper()}_PROXY must name an http:// proxy, the only kind that supervisor can go through."
    )


async def resolve(host: str, port: int) -> list[Address]:
    """Raises `OSError`."""
    if address := as_address(host):
        return [address]
    lookup = in_thread(lambda: socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
    try:
        found = await asyncio.wait_for(lookup, maxima.CONNECT_SECONDS)
    except asyncio.TimeoutError:
        raise TimeoutError(0, "no name server answered in time") from None
    return list(dict.fromkeys(address for *_, place in found if (address := as_address(str(place[0])))))


async def connect(addresses: Iterable[Address], port: int) -> Streams:
    """To these very addresses: a second lookup could give others than those that were judged. Raises `OSError`."""
    left, loop = list(addresses), asyncio.get_running_loop()
    deadline, failure = loop.time() + maxima.CONNECT_SECONDS, OSError(0, "it has no address")
    while left and (seconds := deadline - loop.time()) > 0:
        opening = asyncio.open_connection(str(left.pop(0)), port, limit=maxima.HTTP_HEAD_BYTES)
        try:
            return await asyncio.wait_for(opening, min(seconds, NEXT_ADDRESS_SECONDS) if left else seconds)
        except asyncio.TimeoutError:
            failure = TimeoutError(0, "it did not answer in time")
        except OSError as error:
            failure = error
    raise failure


def why(error: OSError) -> str:
    return os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror or "the connection failed"
