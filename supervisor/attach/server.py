"""Serves a job's terminal to its viewers, in a thread of the run's own process. The job never waits for a viewer."""

import contextlib
import fcntl
import hmac
import os
import select
import socket
import termios
import threading
import time
from collections import deque
from dataclasses import dataclass, field
from pathlib import Path

from .. import limits, text
from ..fs import pin_folder, write_file
from ..procfs import is_peer_our_user
from ..state_dir import StateDir
from ..threads import start_thread
from . import protocol
from .protocol import PACKET_BYTES, SIZE, TOKEN_BYTES, Size
from .screen import Screen
from .sequences import SequenceFilter, for_viewers

BANNER_SECONDS = 4.0
GREETING_SECONDS = 5.0
FINAL_OUTPUT_SECONDS = 1.0
POLL_MILLISECONDS = 500


@dataclass(eq=False)
class Viewer:
    connection: socket.socket
    connected_at: float = field(default_factory=time.monotonic)
    size: Size | None = None  # None until it has shown the token.
    sending: memoryview = field(default_factory=lambda: memoryview(b""))  # Never dropped, so no sequence is cut.
    backlog: deque[bytes] = field(default_factory=deque)
    backlog_bytes: int = 0
    banner: str = ""  # It names the detach key, for the first seconds.
    is_banner_drawn: bool = False
    missed_output: bool = False
    needs_redraw: bool = False

    @property
    def is_behind(self) -> bool:
        return bool(self.sending or self.backlog or self.needs_redraw or (self.banner and not self.is_banner_drawn))

    def erase_banner(self, screen: Screen, *, for_good: bool) -> None:
        """Erase the banner, as before output that could scroll it away, or leave it behind on the other screen."""
        if self.is_banner_drawn:
            self.queue(screen.erase_banner().encode())
        self.banner, self.is_banner_drawn = "" if for_good else self.banner, False

    def queue(self, output: bytes) -> None:
        """Queue output. A viewer that is too far behind skips it, and later gets the screen as it is by then."""
        if self.size is None or self.missed_output:
            return
        self.backlog.append(output)
        self.backlog_bytes += len(output)
        if self.backlog_bytes > limits.MAX_VIEWER_BACKLOG_BYTES:
            self.backlog.clear()
            self.backlog_bytes, self.missed_output, self.needs_redraw = 0, True, True

    def send(self, screen: Screen) -> None:
        """Send one packet, if any is due. Raises OSError if the viewer has gone."""
        if not self.sending:
            output = b"".join(self.backlog)
            if self.needs_redraw:
                output += screen.draw(switch=self.missed_output).encode()
            if self.banner and (output or not self.is_banner_drawn):
                output += screen.draw_banner(self.banner).encode()
                self.is_banner_drawn = True
            self.sending = memoryview(output)
            self.backlog.clear()
            self.backlog_bytes, self.missed_output, self.needs_redraw = 0, False, False
        if self.sending:
            self.sending = self.sending[self.connection.send(self.sending[:PACKET_BYTES], socket.MSG_NOSIGNAL) :]


class TerminalServer:
    """Keeps the screen of the pseudo-terminal `master`, shows it to viewers, and types their keys into it."""

    def __init__(self, home: StateDir, run: str, master: int) -> None:
        self.last_key_time = float("-inf")
        self.interrupt_typed = False  # Whether a viewer has pressed Ctrl-C or Ctrl-\.
        self._master = master
        self._path = home.run(run).terminal
        self._token = os.urandom(TOKEN_BYTES)
        self._lock = threading.Lock()
        self._filter = SequenceFilter()
        self._screen = Screen(Size(), self._type)
        self._typed = bytearray()
        self._viewers: list[Viewer] = []  # The last one sets the size. It was the last to attach, resize or type.
        self._close_by: float | None = None
        self._set_window_size(self._screen.size)
        try:
            self._listener = _listen(home, self._path, self._token)
        except OSError as error:
            raise home.unusable_error(error) from None
        self._wakeup = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._thread = start_thread("viewers", self._serve)

    def add_output(self, data: bytes) -> None:
        """Show the job's next output. Any thread may call this."""
        with self._lock:
            was_alternate = self._screen.is_alternate
            for viewer in self._viewers:
                viewer.erase_banner(self._screen, for_good=False)
            self._screen.feed(output := self._filter.feed(data))
            shown = for_viewers(output).encode() if self._viewers else b""
            for viewer in self._viewers:
                viewer.queue(shown)
                # One that attached during a full-screen program does not know where the cursor was before it.
                viewer.needs_redraw |= bool(viewer.size) and was_alternate and not self._screen.is_alternate
            if self._viewers or self._typed:
                os.eventfd_write(self._wakeup, 1)

    def _type(self, keys: bytes) -> None:
        self._typed += keys[: limits.MAX_TYPED_AHEAD_BYTES - len(self._typed)]

    def _serve(self) -> None:
        while True:
            with self._lock:
                if self._close_by and (time.monotonic() > self._close_by or not self._is_anyone_behind()):
                    return
                poller = self._build_poller()
            ready = dict(poller.poll(POLL_MILLISECONDS))
            with self._lock:
                if self._wakeup in ready:
                    os.eventfd_read(self._wakeup)
                for viewer in list(self._viewers):
                    self._serve_viewer(viewer, ready.get(viewer.connection.fileno(), 0))
                # Drop the longest idle, so that dead connections cannot lock the owner out.
                for viewer in [viewer for viewer in self._viewers if viewer.size][: -limits.MAX_VIEWERS]:
                    self._drop(viewer)
                if self._listener.fileno() in ready:
                    self._accept()
                if self._typed:
                    with contextlib.suppress(OSError):
                        del self._typed[: os.write(self._master, self._typed)]

    def _is_anyone_behind(self) -> bool:
        return any(viewer.is_behind for viewer in self._viewers)

    def _build_poller(self) -> "select.poll":
        poller = select.poll()
        poller.register(self._wakeup, select.POLLIN)
        poller.register(self._listener, select.POLLIN)
        if self._typed:
            poller.register(self._master, select.POLLOUT)
        for viewer in self._viewers:
            poller.register(viewer.connection, select.POLLIN | (select.POLLOUT if viewer.is_behind else 0))
        return poller

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            connection, _ = self._listener.accept()
            if not is_peer_our_user(connection):
                connection.close()
                return
            connection.setblocking(False)
            if sum(viewer.size is None for viewer in self._viewers) < limits.MAX_VIEWERS:
                self._viewers.insert(0, Viewer(connection))
            else:
                connection.close()

    def _serve_viewer(self, viewer: Viewer, events: int) -> None:
        try:
            with contextlib.suppress(BlockingIOError):
                if events & ~select.POLLOUT:
                    self._handle(viewer, viewer.connection.recv(PACKET_BYTES))
                seconds = time.monotonic() - viewer.connected_at
                if viewer.size is None and seconds > GREETING_SECONDS:
                    raise TimeoutError
                if seconds > BANNER_SECONDS:
                    viewer.erase_banner(self._screen, for_good=True)
                if events & select.POLLOUT:
                    viewer.send(self._screen)
        except OSError:
            self._drop(viewer)

    def _handle(self, viewer: Viewer, packet: bytes) -> None:
        """Act on a viewer's packet. Raises OSError if it has gone, or is not allowed in."""
        kind, body = packet[:1], packet[1:]
        token, banner = body[SIZE.size :][:TOKEN_BYTES], body[SIZE.size + TOKEN_BYTES :]
        if viewer.size is None:
            if kind != protocol.HELLO or not hmac.compare_digest(token, self._token):
                raise PermissionError
            viewer.size = Size.decode(body)
            self._give_size_to(viewer)
            viewer.sending = memoryview(self._screen.draw_all().encode())
            viewer.banner, viewer.needs_redraw = text.printable(banner), False
        elif kind == protocol.RESIZE:
            viewer.size, viewer.needs_redraw = Size.decode(body), True
            self._give_size_to(viewer)
        elif kind == protocol.KEYS:
            self._give_size_to(viewer)
            self._type(body)
            self.last_key_time = time.monotonic()
            self.interrupt_typed |= b"\x03" in body or b"\x1c" in body
            viewer.erase_banner(self._screen, for_good=True)
        else:
            raise ConnectionError

    def _give_size_to(self, viewer: Viewer) -> None:
        self._viewers.remove(viewer)
        self._viewers.append(viewer)
        if viewer.size and viewer.size != self._screen.size:
            self._screen.resize(viewer.size)
            self._set_window_size(viewer.size)
            for other in self._viewers:
                other.needs_redraw = other.size is not None

    def _set_window_size(self, size: Size) -> None:
        fcntl.ioctl(self._master, termios.TIOCSWINSZ, SIZE.pack(*size) + bytes(4))

    def _drop(self, viewer: Viewer) -> None:
        viewer.connection.close()
        self._viewers.remove(viewer)
        if self._viewers:
            self._give_size_to(self._viewers[-1])

    def close(self) -> None:
        """Give the viewers a moment to take the last output, and disconnect them."""
        _remove(self._path)
        with self._lock:
            self._close_by = time.monotonic() + FINAL_OUTPUT_SECONDS
            for viewer in self._viewers:
                viewer.erase_banner(self._screen, for_good=True)
            os.eventfd_write(self._wakeup, 1)
        self._thread.join()
        for connection in (self._listener, *(viewer.connection for viewer in self._viewers)):
            connection.close()
        os.close(self._wakeup)
        self._screen.close()


def _listen(home: StateDir, path: Path, token: bytes) -> socket.socket:
    """Create a run's token and socket, and remove those that killed runs have left."""
    path.parent.mkdir(mode=0o700, exist_ok=True)
    found = list(path.parent.glob("*.socket"))  # Before the live runs are listed, so that a new one is not missed.
    alive = set(home.all_unsealed_ids()) - {path.stem}
    for left in (left for left in found if left.stem not in alive):
        _remove(left)
    write_file(protocol.token_path(path), token)
    listener = protocol.new_socket()
    with pin_folder(path.parent) as folder:  # The whole path may be too long for a socket's address.
        listener.bind(str(folder / path.name))
    listener.listen()
    listener.setblocking(False)
    return listener


def _remove(socket_path: Path) -> None:
    for path in (protocol.token_path(socket_path), socket_path):
        with contextlib.suppress(OSError):
            path.unlink()
