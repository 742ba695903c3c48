"""The job's end of `attach`: who gets in, and that no viewer holds the job up."""

import contextlib
import fcntl
import os
import socket
import termios
import tty

import pytest

from supervisor import limits
from supervisor.attach import protocol
from supervisor.attach.server import TerminalServer
from supervisor.attach.viewer import DetachKey, connect
from supervisor.errors import UsageError
from supervisor.state_dir import StateDir
from support.project import TIMEOUT, python, until


class Job:
    def __init__(self, folder):
        self.home = StateDir(folder / ("long" * 30))
        self.home.create()
        self.master, self.slave = os.openpty()
        os.set_blocking(self.master, False)
        tty.setraw(self.slave)
        self.server = TerminalServer(self.home, "run", self.master)
        self.path = self.home.run("run").terminal
        self.channels = []

    def attach(self, size=(24, 80), token=None):
        channel, real_token = connect(self.path)
        channel.settimeout(TIMEOUT)
        channel.send(protocol.HELLO + protocol.SIZE.pack(*size) + (real_token if token is None else token))
        self.channels.append(channel)
        return channel

    def has_size(self, *size):
        return protocol.SIZE.unpack_from(fcntl.ioctl(self.slave, termios.TIOCGWINSZ, bytes(8))) == size


def read_until(channel, wanted):
    seen = b""
    while wanted not in seen[-2 * protocol.PACKET_BYTES :]:
        packet = channel.recv(protocol.PACKET_BYTES)
        assert packet
        seen += packet
    return seen


def is_closed(channel):
    with contextlib.suppress(ConnectionResetError):
        return channel.recv(protocol.PACKET_BYTES) == b""
    return True


@pytest.fixture
def job(tmp_path):
    job = Job(tmp_path)
    yield job
    for channel in job.channels:
        channel.close()
    job.server.close()
    assert not list(job.path.parent.iterdir())
    os.close(job.master)
    os.close(job.slave)


def test_only_a_viewer_with_the_token_sees_or_types(job):
    job.server.add_output(b"private")
    for token in (b"", bytes(protocol.TOKEN_BYTES)):
        assert is_closed(job.attach(token=token))
    with connect(job.path).channel as silent:
        silent.send(protocol.KEYS + b"intruder")
        assert is_closed(silent)
    read_until(owner := job.attach(), b"private")
    owner.send(protocol.KEYS + b"owner")
    assert os.read(job.slave, 100) == b"owner"


JOIN = """
import os, socket, sys
os.chdir(sys.argv[1])
channel = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
token = open('run.token', 'rb').read()
channel.connect('run.socket')
channel.send(b'h' + bytes(4) + token)
print(channel.recv(16384))
"""


def test_another_runs_sandbox_cannot_join(project, job, on_the_host):
    project.env["SUPERVISOR_HOME"] = str(job.home.path)
    job.server.add_output(b"on the screen")
    join = [*python(JOIN), str(job.path.parent)]
    assert "on the screen" in project.execute(*join).out
    inside = project.run(join)
    assert inside.code == 1 and "on the screen" not in inside.out, inside


def test_stalled_viewer_holds_up_nobody_and_later_gets_the_present_screen(job):
    stalled, killed = job.attach(), job.attach()
    for channel in (stalled, killed):
        read_until(channel, b"\x1b>")
    killed.shutdown(socket.SHUT_RDWR)
    for _ in range(3 * limits.MAX_VIEWER_BACKLOG_BYTES // 4000):
        job.server.add_output(b"flood...\r\n" * 400)
    job.server.add_output(b"the end\x1b[6n")
    assert os.read(job.slave, 100) == b"\x1b[24;8R"
    read_until(job.attach(), b"the end")
    caught_up = read_until(stalled, b"the end")
    assert len(caught_up) < 2 * limits.MAX_VIEWER_BACKLOG_BYTES and b"\x1b[6n" not in caught_up


def test_size_follows_the_viewer_that_was_last_active(job):
    assert job.has_size(40, 120)
    first = job.attach((30, 100))
    until(lambda: job.has_size(30, 100))
    second = job.attach((0xFFFF, 1))
    until(lambda: job.has_size(limits.MAX_TERMINAL_SIZE, 2))
    first.send(protocol.KEYS + b"k")
    until(lambda: job.has_size(30, 100))
    second.send(protocol.RESIZE + protocol.SIZE.pack(20, 60))
    until(lambda: job.has_size(20, 60))
    second.close()
    until(lambda: job.has_size(30, 100))


def test_dead_viewers_cannot_lock_the_owner_out(job):
    job.server.add_output(b"hello")
    for _ in range(limits.MAX_VIEWERS + 2):
        read_until(job.attach(), b"hello")
    assert is_closed(job.channels[0]) and is_closed(job.channels[1])
    job.server.add_output(b"still here")
    read_until(job.channels[2], b"still here")


def test_detach_key_is_read_in_the_usual_spellings():
    assert {DetachKey.parse(name) for name in ("ctrl-q", "Ctrl+Q", "C-q", "^Q")} == {("Ctrl-Q", b"\x11")}
    for name in ("", "q", "ctrl-m", "ctrl-[", "ctrl-qq", "ctrl-é"):
        with pytest.raises(UsageError, match="such as ctrl-q"):
            DetachKey.parse(name)
