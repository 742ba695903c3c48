"""Admit or refuse the clients that connect to the proxy and the model gateway: who they are, and how many."""

import contextlib
import os
import resource
import socket
import struct
from collections.abc import Iterator
from typing import NamedTuple

from .. import limits

DESCRIPTORS_PER_CONNECTION = 16  # A connection uses two. The rest are for the other listeners and the recorder.
SOCK_DIAG_BY_FAMILY, NLM_F_REQUEST = 20, 1
ALL_STATES = NO_COOKIE = 0xFFFFFFFF
UID_AND_INODE = struct.Struct("=80xII")
Endpoint = tuple[str, int]


class HttpError(Exception):
    """An error response that supervisor sends to a client in place of the server's response."""

    def __init__(self, status: int, message: str) -> None:
        self.status = status
        self.message = message


def connection_limit_error(open_connections: int) -> HttpError | None:
    """Return an error if a listener has too many connections. The agent must not use up the recorder's descriptors."""
    limit = min(limits.MAX_CONNECTIONS, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // DESCRIPTORS_PER_CONNECTION)
    return HttpError(503, f"more than {limit} connections are open at once") if open_connections > limit else None


@contextlib.contextmanager
def raised_descriptor_limit() -> Iterator[None]:
    """Raise the limit on open files, and restore it afterwards so that no later sandbox inherits it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = DESCRIPTORS_PER_CONNECTION * limits.MAX_CONNECTIONS
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, needed)), hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


class Peer(NamedTuple):
    inode: int | None  # Of the client's socket. The tracer maps it to a command.
    is_untrusted: bool


class PeerLookup(NamedTuple):
    diag: socket.socket | None  # A sock_diag netlink socket in the sandbox's network.
    own_network: bool

    def identify(self, local: Endpoint, remote: Endpoint) -> Peer:
        """Find the client of a loopback connection. On a shared network, trust it only if it is provably our user."""
        owner = self._query_sock_diag(local, remote) or (None if self.own_network else _search_proc_net(local, remote))
        # A socket that its process has closed has inode 0, and no owner.
        uid, inode = owner if owner and owner[1] else (None, None)
        return Peer(inode, not self.own_network and uid != self._our_uid(local, remote))

    def _our_uid(self, local: Endpoint, remote: Endpoint) -> int:
        """Return the owner of our own end of a connection. In a rootless container's numbering, that is user 0."""
        ours = self._query_sock_diag(remote, local)
        return ours[0] if ours and ours[1] else os.geteuid()

    def _query_sock_diag(self, local: Endpoint, remote: Endpoint) -> tuple[int, int] | None:
        """Ask the kernel for the user id and inode of the client's socket."""
        if self.diag is None:
            return None
        family = socket.AF_INET6 if ":" in local[0] else socket.AF_INET
        request = struct.pack("=BBxxI", family, socket.IPPROTO_TCP, ALL_STATES)
        addresses = (socket.inet_pton(family, end[0]) for end in (remote, local))
        request += struct.pack("!HH16s16sIII", remote[1], local[1], *addresses, 0, NO_COOKIE, NO_COOKIE)
        with contextlib.suppress(OSError, struct.error):
            self.diag.send(struct.pack("=IHHII", 16 + len(request), SOCK_DIAG_BY_FAMILY, NLM_F_REQUEST, 0, 0) + request)
            reply = self.diag.recv(4096, socket.MSG_DONTWAIT)
            # Compare the ports: if there is no such connection, the kernel returns the socket that listens there.
            if struct.unpack_from("=4xH", reply)[0] == SOCK_DIAG_BY_FAMILY and reply[20:24] == request[8:12]:
                uid, inode = UID_AND_INODE.unpack_from(reply)
                return uid, inode
        return None


def _search_proc_net(local: Endpoint, remote: Endpoint) -> tuple[int, int] | None:
    """Find the user id and inode of the client's socket on a kernel without sock_diag. This takes milliseconds."""
    if ":" in local[0]:
        return None
    ends = [f"{socket.inet_aton(end[0])[::-1].hex().upper()}:{end[1]:04X}" for end in (remote, local)]
    for name in ("tcp", "tcp6"):
        with contextlib.suppress(OSError), open(f"/proc/self/net/{name}") as table:
            for fields in map(str.split, table):
                if [end[-13:] for end in fields[1:3]] == ends:
                    return int(fields[7]), int(fields[9])
    return None
