"""Sockets that the keeper makes in the sandbox's network and hands to the host, which then serves them from outside.

    listen ADDRESS PORT    a listening socket; port 0 is any
    diag                   one for asking the kernel who is at the other end of a connection

The answer is an errno, with the socket if that is 0.
"""

import os
import socket

NETLINK_SOCK_DIAG = 4


def hand_over(control: int, order: list[bytes]) -> None:
    with socket.socket(fileno=os.dup(control)) as host:
        try:
            made = _listening(order[1].decode(), int(order[2])) if order[0] == b"listen" else _diag()
        except OSError as error:
            host.send(b"%d" % (error.errno or 1))
            return
        with made:
            socket.send_fds(host, [b"0"], [made.fileno()])


def _listening(address: str, port: int) -> socket.socket:
    made = socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET)
    made.bind((address, port))
    made.listen()
    return made


def _diag() -> socket.socket:
    return socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, NETLINK_SOCK_DIAG)
