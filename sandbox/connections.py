"""TCP connections and lookups of names, as they are asked for. They are reported, never judged: a namespace refuses.

connect COMMAND INODE ADDRESS    the socket's inode, or 0 for a lookup, and its `sockaddr` in hex
"""

import contextlib
import os

from . import ptrace
from .wire import Events

AF_INET, AF_INET6 = 2, 10
ADDRESS_BYTES = 24  # Up to the end of an IPv6 address.
DOMAIN_PORT = 53


def tell_of_call(events: Events, command: bytes, tid: int, fd: int, pointer: int) -> None:
    with contextlib.suppress(OSError):
        socket = b"/proc/%d/fd/%d" % (tid, fd & 0xFFFFFFFF)
        _tell(events, command, socket, ptrace.read_up_to(tid, pointer, ADDRESS_BYTES))


def tell_of_copy(events: Events, command: bytes, fd: int, address: bytes) -> None:
    """For the listener, which has its own copies of the socket and the address."""
    with contextlib.suppress(OSError):
        _tell(events, command, b"/proc/self/fd/%d" % fd, address[:ADDRESS_BYTES])


def _tell(events: Events, command: bytes, socket: bytes, address: bytes) -> None:
    if int.from_bytes(address[:2], "little") not in (AF_INET, AF_INET6):
        return
    if b"TCP" in os.getxattr(socket, "system.sockprotoname"):
        events.tell(b"connect", command, b"%d" % os.stat(socket).st_ino, address.hex().encode())
    elif int.from_bytes(address[2:4], "big") == DOMAIN_PORT:
        events.tell(b"connect", command, b"0", address.hex().encode())
