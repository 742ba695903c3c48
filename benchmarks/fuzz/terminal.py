"""Fuzz targets for `attach`: a job's output, and a viewer's packets."""

import contextlib
import os
import re
import socket
import threading
import zlib
from collections.abc import Iterator
from unittest import mock

from target import Target

from supervisor.attach import protocol
from supervisor.attach.screen import Screen
from supervisor.attach.sequences import MAX_SEQUENCE_CHARACTERS, SequenceFilter, for_viewers
from supervisor.attach.server import TerminalServer
from supervisor.fs import pin_folder
from supervisor.state_dir import StateDir

# What sets a terminal's clipboard or title, starts a device string, or makes the terminal answer.
DANGEROUS = re.compile(r"\x1b(?:\](?!8;)|[PX^_k]|\[[0-9;>?]*[cnt])|[\x05\x80-\x9f]")
SEPARATOR = b"\n"


class ScreenTarget(Target):
    """No dangerous sequence reaches a viewer, live or in a redraw, however the output is split."""

    def seeds(self) -> Iterator[bytes]:
        yield "é\x1b[1;31ma\x1b[3b\x1b]52;c;YQ==\x07\x1b]8;;http://a\x1b\\b\x1b[6n\x1bP$q\x1b\\\x1b[21t\r\n".encode()
        yield b"\x1b[?1049;25;9999h\x1b[2;5r\x1b[?6h\x1b[44m\x1b[2J\x1b(0q\x1b7\x1b[9S\x1b[?1049l\x1b[?1$p"

    def check(self, data: bytes) -> None:
        split, cut = SequenceFilter(), zlib.crc32(data) % (len(data) + 1)
        parts = [split.feed(part[:MAX_SEQUENCE_CHARACTERS]) for part in (data[:cut], data[cut:])]
        with contextlib.closing(Screen(protocol.Size(5, 20), lambda _: None)) as screen:
            for part in parts:
                screen.feed(part)
            assert not DANGEROUS.search("".join(map(for_viewers, parts)))
            assert not DANGEROUS.search(screen.draw_all())


class AttachTarget(Target):
    """The server survives any packets, and sends nothing to a viewer without the token."""

    def seeds(self) -> Iterator[bytes]:
        size = protocol.SIZE.pack(24, 80)
        yield SEPARATOR.join(
            [protocol.HELLO + size + b"TOKENbanner", protocol.KEYS + b"ls\x03", protocol.RESIZE + size]
        )
        yield protocol.HELLO + size + bytes(protocol.TOKEN_BYTES)

    def check(self, data: bytes) -> None:
        with self.scratch() as scratch, contextlib.ExitStack() as stack:
            crashed = stack.enter_context(mock.patch.object(threading, "excepthook"))
            for fd in (pair := os.openpty()):
                stack.callback(os.close, fd)
            os.set_blocking(pair[0], False)
            home = StateDir(scratch)
            server = stack.enter_context(contextlib.closing(TerminalServer(home, "run", pair[0])))
            server.add_output(b"private")
            path, received = home.run("run").terminal, b""
            viewer = stack.enter_context(protocol.new_socket())
            viewer.settimeout(10)
            viewer.connect(str(stack.enter_context(pin_folder(path.parent)) / path.name))
            with contextlib.suppress(ConnectionError):
                for packet in data.split(SEPARATOR)[:20]:
                    viewer.send(packet.replace(b"TOKEN", protocol.token_path(path).read_bytes(), 1))
                viewer.shutdown(socket.SHUT_WR)
                while packet := viewer.recv(protocol.PACKET_BYTES):
                    received += packet
            assert b"TOKEN" in data or not received
            assert not crashed.called, crashed.call_args
