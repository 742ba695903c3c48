"""What a connection that a command makes by itself comes to, and which flag would have let it through."""

import contextlib
import socket
import time
from typing import TYPE_CHECKING

from ..gateway.notes import Request
from ..policy.hosts import Address, as_address, spelt

if TYPE_CHECKING:
    from ..backends.sandbox import Sandbox

LOOKUP = 0  # In place of a socket's inode.
LISTEN = "0A"
FRESH_SECONDS = 2  # Reading the kernel's table takes milliseconds.

WALLED_IN = "cannot be reached directly: the sandbox has a network of its own"
NO_LOOKUPS = "cannot be asked for names: the sandbox has a network of its own"
NOT_BROUGHT_IN = "is served on this machine, but the sandbox has a loopback of its own"


class Direct:
    def __init__(self) -> None:
        self.doors: set[tuple[str, int]] = set()  # The proxy and the gateway tell of what comes to these.
        self._host_ports: set[int] = set()
        self._stale_at = 0.0

    def request(self, sandbox: "Sandbox", inode: int, sockaddr: bytes) -> Request | None:
        """None for what stays within the sandbox."""
        address, port = _place(sockaddr)
        if address is None or (str(address), port) in self.doors:
            return None
        tried = Request(str(address), port, "direct", inode)
        if not sandbox.confinement.own_network or "network" in sandbox.in_force.unguarded:
            return None if inode == LOOKUP else tried
        if inode == LOOKUP:
            return tried._replace(allowed=False, why=NO_LOOKUPS)
        if not (address.is_loopback or address.is_unspecified):
            return tried._replace(allowed=False, why=WALLED_IN, allow=spelt(tried.host, port))
        if self._is_served_on_the_host(port) and not self._is_served_within(sandbox, port):
            return tried._replace(allowed=False, why=NOT_BROUGHT_IN, allow=f"localhost:{port}")
        return None

    def _is_served_on_the_host(self, port: int) -> bool:
        if time.monotonic() >= self._stale_at:
            self._host_ports, self._stale_at = _listened_on("self"), time.monotonic() + FRESH_SECONDS
        return port in self._host_ports

    def _is_served_within(self, sandbox: "Sandbox", port: int) -> bool:
        return any(port == ours for _, ours in self.doors) or port in _listened_on(sandbox.tracer)


def _place(sockaddr: bytes) -> tuple[Address | None, int]:
    family, port = int.from_bytes(sockaddr[:2], "little"), int.from_bytes(sockaddr[2:4], "big")
    packed = sockaddr[4:8].ljust(4) if family == socket.AF_INET else sockaddr[8:24].ljust(16)
    return as_address(socket.inet_ntop(family, packed)), port


def _listened_on(process: int | str) -> set[int]:
    """The TCP ports, in the network of this process."""
    ports = set()
    for name in ("tcp", "tcp6"):
        with contextlib.suppress(OSError), open(f"/proc/{process}/net/{name}") as table:
            ports |= {int(fields[1][-4:], 16) for fields in map(str.split, table) if fields[3] == LISTEN}
    return ports
