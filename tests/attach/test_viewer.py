"""`supervisor attach` in a real terminal, against jobs of a real daemon."""

import os
import signal
import termios
from types import SimpleNamespace

import pexpect
import psutil
import pyte
import pytest

from support.project import SUPERVISOR, python, until
from support.queueing import gate
from support.terminal import is_raw, open_terminal

SECRET = "ghp_Zq8x1Vb7Kd3Lm9Np2Rs5Tu4Wy6Ac0Ef1Gh3J"
AGENT = """
import curses, getpass, os, signal
for number in range(100):
    print('line', number, os.environ['TERM'], os.environ['MADE_UP_TOKEN'])
print('length', len(getpass.getpass('password:')))
def main(screen):
    curses.mousemask(curses.ALL_MOUSE_EVENTS)
    keys = [None]
    signal.signal(signal.SIGINT, lambda *_: keys.append('interrupt'))
    screen.timeout(50)
    while keys[-1] != ord('q'):
        screen.erase(); screen.addstr(2, 2, f'size {screen.getmaxyx()} key {keys[-1]}')
        if (key := screen.getch()) != -1:
            keys.append(key)
curses.wrapper(main)
"""


class Window:
    """A terminal that outlives the `supervisor attach` in it."""

    def __init__(self, project, *arguments):
        script = '"$@"; echo "status $?"; exec sleep 600'
        self.terminal = open_terminal(project, "sh", "-c", script, "sh", SUPERVISOR, "attach", *arguments)
        self.screen, self.output = pyte.Screen(120, 30), ""
        self.stream = pyte.Stream(self.screen)

    def shows(self, text):
        while not any(text in line for line in self.screen.display):
            self.output += (more := self.terminal.read_nonblocking(65536, 15))
            self.stream.feed(more)
        return self

    def is_restored(self):
        with pytest.raises(pexpect.TIMEOUT):
            while True:
                self.output += self.terminal.read_nonblocking(65536, 0.05)
        is_off = [self.output.rfind(f"\x1b[?{mode}l") > self.output.rfind(f"\x1b[?{mode}h") for mode in (1, 1000, 1049)]
        return (
            all(is_off) and not is_raw(self.terminal) and termios.tcgetattr(self.terminal.child_fd)[1] & termios.OPOST
        )


def test_job_outlives_every_way_of_leaving_and_stores_no_secret(project, daemon):
    flags = ["--detach", "--tty", "--env", "MADE_UP_TOKEN", "--contract", "true"]
    run = daemon.call("run", *flags, "--", *python(AGENT), env={"MADE_UP_TOKEN": SECRET, "TERM": "dumb"}).out.strip()
    first = Window(project, run).shows("password:")
    assert "Press Ctrl-] to detach" in first.output and "line 0 xterm-256color" in first.output
    first.terminal.send("typed-unseen\r")
    first.shows("size (30, 120) key None").terminal.send("\x1bOA")
    first.shows("key 259").terminal.send("\x03")
    first.shows("key interrupt").terminal.send("\x1a")  # Ctrl-Z must not leave it suspended.
    first.terminal.expect_exact("\x1b[?1049h")
    first.terminal.send("x")
    first.shows("key 120")
    first.terminal.setwinsize(20, 70)
    first.shows("size (20, 70)")
    assert "TTY" in daemon.call("ps").out and f"supervisor attach {run}" in daemon.call("show", run).out

    killed, dropped, last = (Window(project, run, "--detach-key", "ctrl-q") for _ in range(3))
    for window in (killed, dropped, last):
        window.shows("Ctrl-Q detaches").shows("size (30, 120)")
    first.terminal.send("\x1d")
    assert first.shows("status 0").is_restored()
    psutil.Process(killed.terminal.pid).children()[0].send_signal(signal.SIGKILL)
    until(killed.is_restored)
    dropped.terminal.close()

    last.terminal.send("q")
    assert last.shows("status 0").is_restored() and "PASSED" in last.output
    assert "length 12" in (log := daemon.call("logs", run).out) and "[masked:MADE_UP_TOKEN]" in log
    assert SECRET.encode() not in daemon.stored_bytes() and b"typed-unseen" not in daemon.stored_bytes()
    assert daemon.call("verify", run).code == 0
    assert f"has ended (passed)\nhint: For its output: supervisor logs {run}" in daemon.call("attach", run).err


def test_attach_waits_for_a_queued_job_and_ctrl_c_ends_it_as_in_the_foreground(project, daemon, monkeypatch):
    plain = daemon.submit(gate("plain"))
    run = daemon.submit("echo started; exec sleep 600", "--tty", "--after", plain)
    window = Window(project, run).shows(f"run {run} waits for")
    assert f"supervisor logs {plain} -f" in daemon.call("attach", plain).err
    assert "attach needs a terminal" in daemon.call("attach", run).err
    assert "Add --detach" in daemon.call("run", "--tty", "--", "true").err
    daemon.open_gates("plain")
    window.shows("started")
    with monkeypatch.context() as patch:
        patch.setattr(os, "uname", lambda: SimpleNamespace(nodename="another-host"))
        elsewhere = daemon.call("attach", run)
    assert f"ssh -t {os.uname().nodename} supervisor attach {run}" in elsewhere.err
    window.terminal.send("\x03")
    window.shows("status 130")
    assert daemon.record(run).outcome == "interrupted"
