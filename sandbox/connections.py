"""TCP connections, as they are asked for. These are reported and never judged: a namespace does the refusing.

connect COMMAND INODE ADDRESS    the socket's inode, and its `sockaddr` in hex
"""

import contextlib
import os

from . import ptrace
from .wire import Events

AF_INET, AF_INET6 = 2, 10
ADDRESS_BYTES = 24  # Up to the end of an IPv6 address.


def tell_of_call(events: Events, command: bytes, tid: int, fd: int, pointer: int) -> None:
    with contextlib.suppress(OSError):
        if _is_tcp(socket := b"/proc/%d/fd/%d" % (tid, fd & 0xFFFFFFFF)):
            _tell(events, command, socket, ptrace.read_up_to(tid, pointer, ADDRESS_BYTES))


def tell_of_copy(events: Events, command: bytes, fd: int, address: bytes) -> None:
    """For the listener, which has its own copies of the socket and the address."""
    with contextlib.suppress(OSError):
        if _is_tcp(socket := b"/proc/self/fd/%d" % fd):
            _tell(events, command, socket, address[:ADDRESS_BYTES])


def _is_tcp(socket: bytes) -> bool:
    return b"TCP" in os.getxattr(socket, "system.sockprotoname")


def _tell(events: Events, command: bytes, socket: bytes, address: bytes) -> None:
    if int.from_bytes(address[:2], "little") in (AF_INET, AF_INET6):
        events.tell(b"connect", command, b"%d" % os.stat(socket).st_ino, address.hex().encode())
