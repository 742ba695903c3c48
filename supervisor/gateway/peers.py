"""Who is at the other end of a connection on a sandbox's loopback."""

import contextlib
import os
import socket
import struct
from typing import NamedTuple

SOCK_DIAG_BY_FAMILY, NLM_F_REQUEST = 20, 1
ALL_STATES = NO_COOKIE = 0xFFFFFFFF
UID_AND_INODE = struct.Struct("=80xII")


class Peer(NamedTuple):
    inode: int | None  # Of its socket, by which the tracer knows its command.
    is_stranger: bool


class Peers:
    def __init__(self, diag: socket.socket | None, own_network: bool) -> None:
        self._diag = diag
        self.own_network = own_network

    def of(self, ours: tuple[str, int], theirs: tuple[str, int]) -> Peer:
        """On a network that is shared, one who cannot be shown to be our own user is a stranger."""
        found = self._ask(ours, theirs) or (None if self.own_network else _read_table(ours, theirs))
        # A socket that its process has closed belongs to nobody.
        uid, inode = found if found and found[1] else (None, None)
        return Peer(inode, not self.own_network and uid != os.geteuid())

    def _ask(self, ours: tuple[str, int], theirs: tuple[str, int]) -> tuple[int, int] | None:
        if self._diag is None:
            return None
        family = socket.AF_INET6 if ":" in ours[0] else socket.AF_INET
        request = struct.pack("=BBxxI", family, socket.IPPROTO_TCP, ALL_STATES)
        addresses = (socket.inet_pton(family, end[0]) for end in (theirs, ours))
        request += struct.pack("!HH16s16sIII", theirs[1], ours[1], *addresses, 0, NO_COOKIE, NO_COOKIE)
        with contextlib.suppress(OSError, struct.error):
            self._diag.send(
                struct.pack("=IHHII", 16 + len(request), SOCK_DIAG_BY_FAMILY, NLM_F_REQUEST, 0, 0) + request
            )
            answer = self._diag.recv(4096, socket.MSG_DONTWAIT)
            # Where there is no such connection, the kernel answers with whoever listens on that port.
            if struct.unpack_from("=4xH", answer)[0] == SOCK_DIAG_BY_FAMILY and answer[20:24] == request[8:12]:
                uid, inode = UID_AND_INODE.unpack_from(answer)
                return uid, inode
        return None


def _read_table(ours: tuple[str, int], theirs: tuple[str, int]) -> tuple[int, int] | None:
    """For a kernel without sock_diag. It takes milliseconds."""
    if ":" in ours[0]:
        return None
    ends = [f"{socket.inet_aton(end[0])[::-1].hex().upper()}:{end[1]:04X}" for end in (theirs, ours)]
    for name in ("tcp", "tcp6"):
        with contextlib.suppress(OSError), open(f"/proc/self/net/{name}") as table:
            for fields in map(str.split, table):
                if [end[-13:] for end in fields[1:3]] == ends:
                    return int(fields[7]), int(fields[9])
    return None
