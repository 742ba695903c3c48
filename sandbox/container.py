"""Arriving in a container. No descriptor can be inherited there, so the host sends them over a socket."""

import fcntl
import os
import socket

MOST_DESCRIPTORS = 250


def receive_descriptors(path: str) -> int:
    """Put each at the number that it has on the host, and return that of the control socket."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as host:
        host.connect(path)
        message, received, _, _ = socket.recv_fds(host, 4096, MOST_DESCRIPTORS)
    numbers = [int(number) for number in message.split()]
    out_of_the_way = [fcntl.fcntl(fd, fcntl.F_DUPFD, max(numbers + received) + 1) for fd in received]
    for fd in received:
        os.close(fd)
    for fd, number in zip(out_of_the_way, numbers, strict=True):
        os.dup2(fd, number)
        os.close(fd)
    return numbers[3]
