"""How a viewer reaches a job's terminal, and what the two say to each other.

The socket is in the state folder, and beside it is a random token. A viewer has to be the same user and know the token,
so a sandbox that could reach the socket is still refused. The server sends only output. A viewer's packets are:

    HELLO SIZE TOKEN BANNER    the first packet
    RESIZE SIZE                its window has changed, or has to be drawn again
    KEYS BYTES                 what was typed
"""

import socket
import struct
from pathlib import Path
from typing import NamedTuple

from .. import limits

HELLO, RESIZE, KEYS = b"h", b"r", b"k"
TOKEN_BYTES = 32
PACKET_BYTES = 16 * limits.KIB
SIZE = struct.Struct("HH")


class Size(NamedTuple):
    rows: int = 40
    columns: int = 120

    @classmethod
    def decode(cls, data: bytes) -> "Size":
        """Read a size as TIOCGWINSZ gives it. A terminal that reports none gets the default."""
        numbers = SIZE.unpack_from(data.ljust(SIZE.size, b"\0"))
        return cls(*(min(max(number, 2), limits.MAX_TERMINAL_SIZE) for number in numbers)) if all(numbers) else cls()


def token_path(socket_path: Path) -> Path:
    return socket_path.with_suffix(".token")


def new_socket() -> socket.socket:
    return socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
