"""A sandbox's way out: sockets in its network that the host serves."""

import socket
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, NamedTuple, Protocol

from .channel import Channel

if TYPE_CHECKING:
    from .workspace import Command


class Doors(NamedTuple):
    channel: Channel
    own_network: bool  # If not, every process on the host can knock too.

    def listen(self, address: str, port: int = 0) -> socket.socket:
        """Raises `OSError`."""
        return self.channel.ask_for_socket(b"listen", address.encode(), b"%d" % port)

    def diag(self) -> socket.socket:
        return self.channel.ask_for_socket(b"diag")


class WayOut(Protocol):
    def serving(self, command: "Command", doors: Doors) -> AbstractContextManager["Command"]:
        """Gives the command, told where its doors are."""
