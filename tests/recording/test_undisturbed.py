"""Recording disturbs nobody, and credits the agent only with what it could have written."""

import mmap
import os
import resource
import subprocess
import time
from contextlib import closing

import psutil
import pytest

from supervisor.gitignore import IgnoreRules, Patterns
from supervisor.recording import dirty_files
from supervisor.recording.dirty_files import DirtyFiles
from supervisor.recording.open_files import OpenFiles
from supervisor.store.writer import StoreWriter
from supervisor.tree.disk import SafeDisk
from supervisor.tree.index import TreeIndex
from support.independent import sha
from support.project import python, until

MIB = 1 << 20
AGENT = 7


class Recording:
    """Dirty files whose agent is the test's child processes. The test itself edits from outside."""

    def __init__(self, project):
        self.root, self.changes = project.root, []
        self.store = StoreWriter(project.state, 1 << 30)
        self.index = TreeIndex(SafeDisk(self.root), IgnoreRules([], []), self.store, Patterns([]), 4 * MIB)
        self.files = DirtyFiles(self.index, self._record, os.getpid())

    def _record(self, changes, command):
        self.changes += [(path.decode(), after and after.size, command) for path, _, after in changes]

    def append(self, name, data, command):
        with open(self.root / name, "ab") as file:
            file.write(data)
        if command:
            self.files.add(name.encode(), command)

    def close(self):
        self.files.close()
        self.store.close()
        self.index.disk.close()


@pytest.fixture
def recording(project, monkeypatch):
    monkeypatch.setattr(dirty_files, "SEARCH_PAUSE_FACTOR", 0)
    with closing(Recording(project)) as made:
        yield made


def test_only_descriptors_and_mappings_that_can_write_count(project):
    inodes = {os.stat(project.write(name, "x")).st_ino: name for name in ("write", "read", "map", "view", "ours")}
    code = (
        "import ctypes, os, time\nlibc = ctypes.CDLL(None)\n"
        f"for name, access in ('map', {mmap.PROT_WRITE}), ('view', {mmap.PROT_READ}):\n"
        " libc.mmap(None, 1, access, 1, fd := os.open(name, os.O_RDWR), 0); os.close(fd)\n"
        "files = open('write', 'a'), open('read')\nif os.fork(): files[0].close(); print(flush=True)\nos.read(0, 1)"
    )
    child = project.spawn(*python(code), stdin=subprocess.PIPE)
    child.stdout.readline()
    open_files = OpenFiles(os.getpid())
    with open(project.root / "ours", "a"):
        open_files.scan(mappings=True)
    assert {name for inode, name in inodes.items() if open_files.is_still_open(inode)} == {"write", "map"}
    child.communicate()
    until(lambda: not any(map(open_files.is_still_open, inodes)))


def test_file_that_a_busy_shell_moves_between_descriptors_is_found(project):
    project.spawn("sh", "-c", "exec > log; echo up; while :; do : > /dev/null; done")
    project.wait_for("log")
    open_files, inode, found = OpenFiles(os.getpid()), (project.root / "log").stat().st_ino, 0
    for _ in range(200):
        open_files.scan(mappings=False)
        found += inode in open_files.inodes
    assert found >= 196


def test_large_logs_take_turns_and_a_new_checkpoint_does_not_wait(recording):
    logs = ["a", "b", "c"]
    for name in logs:
        recording.append(name, bytes(3 * MIB), AGENT)
    assert recording.files.read_all(()) == 0
    recording.changes.clear()
    for _ in range(5):
        for name in logs:
            recording.append(name, b"x", AGENT)
        recording.files.read_all(())
    recording.append("checkpoint", bytes(3 * MIB), AGENT)
    recording.files.read_all(())
    assert recording.changes == [("a", 3 * MIB + 1, AGENT), ("checkpoint", 3 * MIB, AGENT)]

    recording.append("b", b"from outside", None)  # It was found closed, and has not been read.
    os.link(recording.root / "c", recording.root / "another name")
    recording.files.finish(lambda: None)
    assert {name: command for name, _, command in recording.changes[2:]} == {"a": AGENT, "b": None, "c": AGENT}


def test_file_that_replaces_an_open_one_from_outside_is_not_the_agents(project, recording):
    project.spawn("sh", "-c", "exec > log; echo up; exec sleep 600")
    project.wait_for("log")
    recording.files.add(b"log", AGENT)
    recording.files.read_all(())
    project.write("saved", "by an editor").rename(project.root / "log")
    recording.files.read_all(())
    assert recording.changes == [("log", 3, AGENT), ("log", 12, None)]


EDITED = """
import os, socket, time
for name, size in ('small', 1), ('large', 2 << 20), ('empty', 0):
    with open(name, 'wb') as file: file.write(bytes(size))
log = open('log', 'wb', 0); log.write(b'1')
print(flush=True); input()
log.close(); print(flush=True); input()
open('large', 'ab').write(b'again')
here, there = socket.socketpair()
with open('sent', 'wb') as file: socket.send_fds(here, [b'.'], [file.fileno()])
time.sleep(0.3)
os.write(socket.recv_fds(there, 1, 1)[1][0], b'late'); print(flush=True); input()
"""


def test_edit_from_outside_after_the_agent_has_closed_a_file_is_a_change_of_its_own(project):
    process = project.start(python(EDITED), stdin=subprocess.PIPE, bufsize=0)
    for names in ("small", "large", "empty"), ("log",):
        process.stdout.readline()
        # A close is found by polling. Outlast its longest pause, and then wait for a sign that it has run again.
        time.sleep(0.5)
        project.write(mark := f"after-{names[0]}", "x")
        until(lambda mark=mark: project.records()[0].changes(mark), mark)
        for name in names:
            with open(project.root / name, "ab") as file:
                file.write(b"user")
        process.stdin.write(b"\n")
    process.stdout.readline()
    until(lambda: sha(b"late") in project.records()[0].versions("sent"))
    process.stdin.write(b"\n")
    done = project.finish(process)

    def last_changes(name, count):
        return [(change["after"]["size"], bool(change["command"])) for change in done.changes(name)[-count:]]

    assert last_changes("small", 2) == last_changes("log", 2) == [(1, True), (5, False)]
    assert last_changes("empty", 2) == [(0, True), (4, False)]
    assert last_changes("large", 3) == [(2 * MIB, True), (2 * MIB + 4, False), (2 * MIB + 9, True)]
    assert last_changes("sent", 1) == [(4, True)]


AT_THE_LIMIT = """
import os, socket
print(flush=True); input()
open('weights', 'wb').write(bytes(3 << 20)); os.mkdir('new')
with socket.create_server(('127.0.0.1', 0)) as server:
    for _ in range(2): socket.create_connection(server.getsockname()).close()
print('connected', flush=True); input()
"""


@pytest.mark.nonroot
def test_run_goes_on_while_supervisor_cannot_start_a_thread(project):
    policy = project.policy('record.keep = "2MiB"')
    process = project.start(python(AT_THE_LIMIT), *policy, stdin=subprocess.PIPE, bufsize=0)
    process.stdout.readline()
    ours = [process.pid, *(child.pid for child in psutil.Process(process.pid).children(recursive=True))]
    usual = resource.getrlimit(resource.RLIMIT_NPROC)
    for pid in ours:
        resource.prlimit(pid, resource.RLIMIT_NPROC, (1, usual[1]))
    process.stdin.write(b"\n")
    assert process.stdout.readline() == b"connected\n"
    project.write("new/outside", "x")
    until(lambda: project.records()[0].changes("new/outside"))
    assert sha(bytes(3 * MIB)) not in project.records()[0].versions("weights")
    for pid in ours:
        resource.prlimit(pid, resource.RLIMIT_NPROC, usual)
    until(lambda: sha(bytes(3 * MIB)) in project.records()[0].versions("weights"))
    process.stdin.write(b"\n")
    done = project.finish(process)
    assert (done.code, done.data("record.gap")) == (0, []), done
