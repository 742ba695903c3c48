"""The heads of HTTP messages, as the proxy reads them and passes them on."""

import asyncio
import contextlib
import re
from typing import NamedTuple

from .. import maxima, text
from ..policy.hosts import as_address, is_name, spelt, split_host
from .outward import Parent
from .refusals import Refusal

_FIRST_LINE = re.compile(r"([A-Z]{1,20}) ([!-~]+) (HTTP/1\.[01])")
_URL = re.compile(r"(?i)http://(?:[^/?#]*@)?([^/?#@]+)([^#]*)")
_FIELD = re.compile(rb"[!-9;-~]+:[^\r\n\0]*")
_NOT_PASSED_ON = (b"proxy-authorization:", b"proxy-connection:", b"keep-alive:", b"host:")


class Asked(NamedTuple):
    method: str
    host: str
    port: int
    path: str
    version: str
    fields: list[bytes]


async def read(reader: asyncio.StreamReader, seconds: float | None) -> list[bytes]:
    try:
        return (await asyncio.wait_for(reader.readuntil(b"\r\n\r\n"), seconds))[:-4].split(b"\r\n")
    except asyncio.LimitOverrunError:
        raise Refusal(431, f"the headers are larger than {text.size(maxima.HTTP_HEAD_BYTES)}") from None
    except asyncio.TimeoutError:
        raise Refusal(408, f"no whole request came within {seconds} seconds") from None


def parse(lines: list[bytes]) -> Asked:
    with contextlib.suppress(ValueError):
        first = _FIRST_LINE.fullmatch(lines[0].decode("ascii"))
        if first and all(map(_FIELD.fullmatch, lines[1:])):
            method, target, version = first.groups()
            url = None if method == "CONNECT" else _URL.match(target)
            host, port = split_host(url[1] if url else target)
            if (url or (port and method == "CONNECT")) and "%" not in host and (is_name(host) or as_address(host)):
                path = "/" + url[2].removeprefix("/") if url else ""
                return Asked(method, str(as_address(host) or host), port or 80, path, version, lines[1:])
    raise Refusal(400, "this is a proxy: it takes CONNECT HOST:PORT, or a whole http:// address")


def forwarded(asked: Asked, parent: Parent | None) -> bytes:
    """With the host that was judged as its Host, and asking that the connection serve this one request alone."""
    whole = spelt(asked.host, asked.port)
    host = whole.removesuffix(":80") if asked.path else whole
    target = (f"http://{host}" * bool(parent) + asked.path) if asked.path else whole
    lines = [f"{asked.method} {target} {asked.version}".encode(), f"Host: {host}".encode()]
    if parent and parent.authorization:
        lines.append(f"Proxy-Authorization: {parent.authorization}".encode())
    fields = [field for field in asked.fields if not field.lower().startswith(_NOT_PASSED_ON)]
    return joined(lines + (closing(fields) if asked.path else []))


def closing(fields: list[bytes]) -> list[bytes]:
    if any(re.match(rb"(?i)connection:.*upgrade", field) for field in fields):
        return fields
    return [*(field for field in fields if not field.lower().startswith(b"connection:")), b"Connection: close"]


def joined(lines: list[bytes]) -> bytes:
    return b"\r\n".join(lines) + b"\r\n\r\n"


def refusing(refusal: Refusal) -> bytes:
    # In the status line too: of a refused CONNECT, clients show nothing else.
    said = f"supervisor: {refusal.message}".encode()
    fields = [b"Content-Type: text/plain", b"Content-Length: %d" % (len(said) + 1), b"Connection: close"]
    return joined([b"HTTP/1.1 %d %s" % (refusal.status, said), *fields]) + said + b"\n"
