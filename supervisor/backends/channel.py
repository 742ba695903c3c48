"""The host's end of the conversation with a sandbox. sandbox/wire.py describes the messages."""

import contextlib
import errno
import fcntl
import os
import select
import socket
from collections.abc import Iterable

from .. import maxima
from ..errors import RecordingFailed

Event = list[bytes]
# While events flow we look at them in batches: being woken for each would slow the agent down.
BATCH_SECONDS = 0.02


def split_events(buffer: bytearray) -> list[Event]:
    """Take the whole messages off the front of the buffer."""
    events, at, data = [], 0, bytes(buffer)
    while at + 4 <= len(data):
        length = int.from_bytes(data[at : at + 4], "little")
        if length > maxima.EVENT_BYTES:
            raise RecordingFailed("the sandbox sent a message that is too long to be one of its own")
        if at + 4 + length > len(data):
            break
        events.append(data[at + 4 : at + 4 + length].split(b"\0"))
        at += 4 + length
    del buffer[:at]
    return events


class Channel:
    def __init__(self) -> None:
        self._control, their_control = socket.socketpair()
        self._bell, their_bell = socket.socketpair()
        self._bell.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        self.command_pid = 0  # As the host counts.
        self._events, their_events = os.pipe()
        self.theirs = {"control": their_control.detach(), "bell": their_bell.detach(), "events": their_events}
        with contextlib.suppress(OSError):
            fcntl.fcntl(self._events, fcntl.F_SETPIPE_SZ, 256 * maxima.KIB)
        os.set_blocking(self._events, False)
        self._buffer = bytearray()
        self._flowing = False
        self.ended = False

    def close_theirs(self) -> None:
        while self.theirs:
            os.close(self.theirs.popitem()[1])

    def order(self, *fields: bytes) -> None:
        body = b"\0".join(fields)
        with contextlib.suppress(ConnectionError):  # Its death shows as the end of the events.
            self._control.sendall(len(body).to_bytes(4, "little") + body, socket.MSG_NOSIGNAL)

    def ask_for_socket(self, *fields: bytes) -> socket.socket:
        """Before the plan. sandbox/doors.py describes the orders. Raises `OSError`."""
        self.order(*fields)
        answer, fds, _, _ = socket.recv_fds(self._control, 16, 1)
        if not fds:
            code = int(answer or errno.ECONNRESET)
            raise OSError(code, os.strerror(code))
        os.set_inheritable(fds[0], False)
        return socket.socket(fileno=fds[0])

    def answer(self, yes: bool) -> None:
        with contextlib.suppress(ConnectionError):
            self._bell.send(b"1" if yes else b"0", socket.MSG_NOSIGNAL)

    def wait(self, seconds: float, also: Iterable[int] = ()) -> set[int]:
        """Until there is cause to receive, or one of the other descriptors can be read. Returns those."""
        poller, bell = select.poll(), self._bell.fileno()
        for fd in (bell, *also) if self._flowing else (bell, self._events, *also):
            poller.register(fd, select.POLLIN)
        ready = {fd for fd, _ in poller.poll(1000 * (min(seconds, BATCH_SECONDS) if self._flowing else seconds))}
        if bell in ready:
            with contextlib.suppress(ConnectionError):
                rung, sender, _, _ = self._bell.recvmsg(4096, socket.CMSG_SPACE(12))
                if b"@" in rung:
                    self.command_pid = int.from_bytes(sender[0][2][:4], "little")
        return ready

    def receive(self) -> list[Event]:
        try:
            data = os.read(self._events, 256 * maxima.KIB)
        except BlockingIOError:
            self._flowing = False
            return []
        self.ended = not data
        self._buffer += data
        events = split_events(self._buffer)
        self._flowing = not self._buffer
        return events

    def close(self) -> None:
        """Returns once the tracer has gone, which it does only after every process below it."""
        self.close_theirs()
        self._bell.close()
        os.set_blocking(self._events, True)
        while os.read(self._events, 64 * maxima.KIB):
            pass
        os.close(self._events)

    def hang_up(self) -> None:
        self._control.close()
