"""The user's end of `supervisor attach`: relays keys and output, and puts the terminal back however that ends."""

import contextlib
import fcntl
import os
import re
import select
import signal
import socket
import termios
import tty
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import UsageError
from ..fs import pin_folder, read_file
from ..procfs import is_peer_our_user
from . import protocol
from .protocol import PACKET_BYTES, SIZE, TOKEN_BYTES
from .sequences import ALTERNATE_SCREEN_MODES, MODES, PLAIN, set_modes

END_SIGNALS = (signal.SIGTERM, signal.SIGHUP, signal.SIGINT, signal.SIGQUIT)
RESTORE_SECONDS = 2.0
_SCREEN_SWITCH = re.compile(rf"\x1b(?:\[\?(?:{'|'.join(map(str, ALTERNATE_SCREEN_MODES))})[hl]|c)".encode())
_LEAVE_ALTERNATE_SCREEN = "\x1b7\x1b[?1049l"  # On the main screen, this leaves the cursor where it is.
_RESET = f"\x1b[?2026l\x1b7{PLAIN}\x1b8\x1b[0m\x1b(B\x0f{set_modes(MODES)}\x1b>\x1b[0 q"


class DetachKey(NamedTuple):
    name: str
    code: bytes

    @classmethod
    def parse(cls, value: str) -> "DetachKey":
        # Without H, I, J, M and [, which are also Backspace, Tab, Enter and Escape.
        if not (match := re.fullmatch(r"(?ai)(?:ctrl[-+]|c-|\^)([a-gkln-z\\\]^_])", value)):
            raise UsageError(
                f'--detach-key: "{value}" cannot be used',
                hint="Name Ctrl and one key, such as ctrl-q. Ctrl with H, I, J, M or [ is not possible, since other "
                "keys send the same code.",
            )
        return cls(f"Ctrl-{match[1].upper()}", bytes([ord(match[1].upper()) - ord("@")]))


class Connection(NamedTuple):
    channel: socket.socket
    token: bytes


def connect(path: Path) -> Connection | None:
    """Connect to a job's terminal. Return None if it has none at the moment."""
    channel = protocol.new_socket()
    try:
        with pin_folder(path.parent) as folder:
            channel.connect(str(folder / path.name))
        token = read_file(protocol.token_path(path), TOKEN_BYTES)
    except (FileNotFoundError, ConnectionError):
        channel.close()
        return None
    if not is_peer_our_user(channel):
        raise UsageError(f"run {path.stem} belongs to another user, and only its owner can attach to it.")
    return Connection(channel, token)


def is_still_served(path: Path, earlier: Connection) -> bool:
    """Whether the terminal of an earlier connection is still there. A later attempt's has another token."""
    if connection := connect(path):
        connection.channel.close()
    return connection is not None and connection.token == earlier.token


class _Signalled(Exception):
    pass


def view(connection: Connection, key: DetachKey) -> bool:
    """Join this terminal to the job's. Return True if the user detached, and False if the job's side closed.

    A signal that ends a process still does so, once the terminal has been put back.
    """
    relay = _Relay(connection.channel, key)
    try:
        with connection.channel, _restoring_terminal(relay), _handling_signals() as signals:
            banner = f" attached: {key.name} detaches ".encode()
            relay.send(protocol.HELLO + _window_size() + connection.token + banner)
            return relay.run(signals)
    except _Signalled as ended:
        signal.signal(ended.args[0], signal.SIG_DFL)
        signal.raise_signal(ended.args[0])
        return True


class _Relay:
    def __init__(self, channel: socket.socket, key: DetachKey) -> None:
        self.is_alternate = False
        self._channel, self._key = channel, key
        self._tail = b""

    def send(self, packet: bytes) -> None:
        with contextlib.suppress(ConnectionError):  # The next read finds that out, after the last output.
            self._channel.send(packet)

    def run(self, signals: int) -> bool:
        while True:
            ready = select.select([signals, 0, self._channel.fileno()], [], [])[0]
            if signals in ready:
                if signal.SIGCONT in os.read(signals, 4096):
                    tty.setraw(0, termios.TCSANOW)  # The shell has had the terminal meanwhile.
                self.send(protocol.RESIZE + _window_size())
                continue
            try:
                if 0 in ready and not self._forward_keys():
                    return True
                if self._channel.fileno() in ready and not self._show_output():
                    return False
            except OSError:
                return True  # The terminal has gone, as when an ssh connection drops.

    def _forward_keys(self) -> bool:
        """Send what was typed. Return False at the detach key, or at the end of the input."""
        typed = os.read(0, PACKET_BYTES - 1)
        keys, detach, _ = typed.partition(self._key.code)
        if keys:
            self.send(protocol.KEYS + keys)
        return bool(typed) and not detach

    def _show_output(self) -> bool:
        """Write the next output. Return False if there will be no more."""
        try:
            output = self._channel.recv(PACKET_BYTES)
        except ConnectionResetError:
            return True  # It closed without reading our last keys. Its last output can still be read.
        for switch in _SCREEN_SWITCH.findall(seen := self._tail + output):
            self.is_alternate = switch.endswith(b"h")
        self._tail = seen[-8:]
        _write(output)
        return bool(output)


def _window_size() -> bytes:
    with contextlib.suppress(OSError):
        return fcntl.ioctl(1, termios.TIOCGWINSZ, bytes(8))[: SIZE.size]
    return bytes(SIZE.size)


def _write(data: bytes) -> None:
    while data:
        try:
            data = data[os.write(1, data) :]
        except BlockingIOError:  # Another program has left the terminal non-blocking.
            select.select([], [1], [])


@contextlib.contextmanager
def _handling_signals() -> Iterator[int]:
    """Raise `_Signalled` at a signal that would end us. Yield a pipe with the numbers of those that need a redraw."""

    def handle(number: int, _: object) -> None:
        if number in END_SIGNALS:
            raise _Signalled(number)

    read_end, write_end = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(write_end, warn_on_full_buffer=False)
    before = {number: signal.signal(number, handle) for number in (*END_SIGNALS, signal.SIGWINCH, signal.SIGCONT)}
    try:
        yield read_end
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
        signal.set_wakeup_fd(-1)
        os.close(read_end)
        os.close(write_end)


@contextlib.contextmanager
def _restoring_terminal(relay: _Relay) -> Iterator[None]:
    """Make the terminal raw, and put it back afterwards. A child does that, so that it happens even after SIGKILL."""
    termios.tcdrain(0)  # In the background, this stops us until `fg`. The shell's own settings must not be saved.
    saved = termios.tcgetattr(0)
    tty.setraw(0, termios.TCSANOW)
    raw = termios.tcgetattr(0)
    read_end, write_end = os.pipe()
    if (child := os.fork()) == 0:
        try:
            os.setpgid(0, 0)  # `kill -9 %1` signals the whole group.
            for number in (*END_SIGNALS, signal.SIGTTOU):
                signal.signal(number, signal.SIG_IGN)
            os.closerange(3, read_end)
            os.close(write_end)
            _restore(os.read(read_end, 1), saved, raw)
        finally:
            os._exit(0)
    os.close(read_end)
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            os.write(write_end, b"a" if relay.is_alternate else b"m")
        os.close(write_end)
        os.waitpid(child, 0)
        _restore_settings(saved, raw)


def _restore(screen: bytes, saved: list[Any], raw: list[Any]) -> None:
    """Undo what the job may have set. `screen` is "m" for the main one, "a" for the alternate, or empty if unknown."""
    signal.setitimer(signal.ITIMER_REAL, RESTORE_SECONDS)  # A terminal that takes no output must not keep us.
    _restore_settings(saved, raw)
    # CAN ends a sequence that was cut short. After a kill, the shell's prompt may already be on the screen.
    _write(("\x18" + _LEAVE_ALTERNATE_SCREEN * (screen != b"m") + _RESET + "\r\n\x1b[J" * bool(screen)).encode())


def _restore_settings(saved: list[Any], raw: list[Any]) -> None:
    with contextlib.suppress(termios.error):
        if termios.tcgetattr(0) == raw:  # Otherwise the shell has already set its own.
            termios.tcsetattr(0, termios.TCSANOW, saved)
            termios.tcflush(0, termios.TCIFLUSH)  # Keys that were meant for the job must not reach the shell.
