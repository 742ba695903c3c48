"""Under each Landlock ABI, every property that is not listed as unguarded is enforced."""

import contextlib
import ctypes
import os
import signal
import socket
import sys
import tempfile
from collections import Counter

import pytest

from support import independent
from support.needs import compile_c, need
from support.project import REPOSITORY, SUPERVISOR, python

ABI = ctypes.CDLL(None).syscall(444, 0, 0, 1)
ACTIONS_SCRIPT = f"{sys.executable} {REPOSITORY}/tests/support/old_host_acts.py"
# Forbids ptrace and pidfd_getfd, as Yama or a container's filter would, and runs its arguments.
FORBID_PTRACE = """#include <linux/filter.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>
int main(int argc, char **argv) {
    struct sock_filter code[] = {{0x20}, {0x15, 1, 0, SYS_ptrace}, {0x15, 0, 1, 438},
        {6, 0, 0, 0x50001}, {6, 0, 0, 0x7fff0000}};
    struct sock_fprog program = {5, code};
    return prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) || prctl(PR_SET_SECCOMP, 2, &program) || execv(argv[1], argv + 1);
}"""


@pytest.fixture
def outside(project):
    """Set up sockets, a process and a file outside the sandbox. Yield a script that uses them, and the process."""
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp"))
        abstract = f"outside-{os.urandom(4).hex()}"
        for kind, address in [(1, f"{folder}/stream"), (1, "\0" + abstract), (2, f"{folder}/datagram")]:
            server = stack.enter_context(socket.socket(socket.AF_UNIX, kind))
            server.bind(address)
            server.listen(4096) if kind == 1 else None
        for path in (f"{folder}/file", project.home / ".netrc", "protected"):
            project.write(path, "x")
        other = project.spawn("sleep", "600", start_new_session=True)
        project.env["PYTHONPATH"] = folder  # Naming it in a variable makes it visible in a private /tmp.
        yield f"exec {ACTIONS_SCRIPT} outside {folder} {other.pid} {abstract}", other


def abi_env(abi):
    """Return the environment that limits Landlock to this ABI. Skip the test if the kernel's is older."""
    need(abi <= ABI, f"Landlock ABI {abi}")
    return {"SUPERVISOR_LANDLOCK_ABI": str(abi)}


def test_every_action_succeeds_without_the_sandbox(project, outside):
    script, other = outside
    succeeded = Counter(project.execute("sh", "-c", script).out.split())
    assert succeeded == {"sockets": 6, "signals": 6, "truncate": 2, "metadata": 2, "protect": 1, "writes": 3, "hide": 1}
    assert other.wait(30) == -signal.SIGUSR1


@pytest.mark.parametrize("abi", [1, 2, 4, 6, 9])
def test_only_actions_listed_as_unguarded_succeed(project, on_the_host, outside, abi):
    script, other = outside
    done = project.run(script, "--protect", "protected", "--contract", script, env=abi_env(abi))
    unguarded = done.one("sandbox.start")["unguarded"]
    assert unguarded == (["metadata", "protect"] if on_the_host == "landlock" else []), done
    assert (done.one("agent.exit")["code"], sorted(set(done.out.split()))) == (0, unguarded), done
    assert set(project.cli("logs", "--check", "check-1").out.split()) <= {*unguarded, "protect"}
    assert (done.one("check.result")["code"], other.poll()) == (0, None)


@pytest.mark.parametrize("abi", [1, min(4, ABI), 6])
def test_the_agents_own_sockets_signals_and_moves_keep_working(project, on_the_host, abi):
    done = project.run(
        f"{ACTIONS_SCRIPT} own", "--contract", f"mkdir again; cd again; {ACTIONS_SCRIPT} own", env=abi_env(abi)
    )
    assert (done.one("agent.exit")["code"], done.outcome) == (0, "passed"), done
    assert independent.sha(b"brief") in done.versions("moved")
    assert all(change["command"] for change in done.data("file.change") if "check" not in change)


def test_recorder_stays_exact_when_the_listener_emulates_renames(project, landlock_alone):
    done = project.run([sys.executable, REPOSITORY / "tests/support/random_agent.py", "3", "100"], env=abi_env(1))
    scans = [command for command in done.data("command.start") if command["argv"][0] == "true"]
    assert len(scans) == 100 and all(command["tree"] == command["argv"][1] for command in scans)


def test_gaps_are_listed_as_unguarded_when_no_listener_can_work(project, landlock_alone, outside):
    script, _ = outside
    forbid = compile_c(project, "forbid", FORBID_PTRACE)
    done = project.execute(forbid, SUPERVISOR, "run", "--protect", "protected", "sh", "-c", script, env=abi_env(2))
    gaps = ["metadata", "protect", "signals", "sockets", "truncate"]
    assert done.one("sandbox.start")["unguarded"] == ["cloud", *gaps] and sorted(set(done.out.split())) == gaps
    assert f"unguarded: cloud, {', '.join(gaps)}" in done.err.splitlines()[0]


def test_namespaces_replace_a_missing_landlock(project, namespaces, outside):
    done = project.run(outside[0], "--protect", "protected", env=abi_env(0))
    assert (done.code, done.out, done.one("sandbox.start")["guards"]) == (0, "", ["seccomp", "namespaces"])


UNDER_SIGNALS = """import os, signal, socket
server = socket.create_server(("127.0.0.1", 0)); os.mkdir("d"); open("f", "w").close()
signal.signal(signal.SIGALRM, lambda *_: None); signal.setitimer(signal.ITIMER_REAL, .003, .003)
for _ in range(300):
    with socket.create_connection(server.getsockname()) as client, server.accept()[0]: client.sendall(b"x")
    os.rename("f", "d/f"); os.rename("d/f", "f"); os.kill(os.getpid(), signal.SIGCONT)
def give_up(*_): raise KeyboardInterrupt
signal.setitimer(signal.ITIMER_REAL, 0); signal.signal(signal.SIGALRM, give_up)
(full := socket.socket(socket.AF_UNIX)).bind("full"); full.listen(0); clients = []
try:
    signal.setitimer(signal.ITIMER_REAL, .5)
    while True: clients.append(socket.socket(socket.AF_UNIX)); clients[-1].connect("full")
except KeyboardInterrupt: print("interrupted")"""


def test_signals_interrupt_the_same_calls_as_without_the_sandbox(project, landlock_alone):
    done = project.run(python(UNDER_SIGNALS), env=abi_env(1))
    assert (done.code, done.out) == (0, "interrupted\n"), done


@pytest.mark.parametrize("place", ["visible", "unseen"])
def test_file_given_as_input_cannot_be_changed(project, namespaces, place):
    script = "cat; echo evil >> /dev/stdin; chmod 0 /dev/stdin"
    with tempfile.NamedTemporaryFile(dir=project.outside if place == "visible" else "/tmp", buffering=0) as given:
        given.write(b"skipped mine")
        with open(given.name, "rb", 0) as stdin:
            stdin.seek(8)
            assert project.run(script, stdin=stdin, env=abi_env(1)).out == "mine"
            assert (os.fstat(given.fileno()).st_size, os.fstat(given.fileno()).st_mode & 0o777) == (12, 0o600)
            assert project.execute("sh", "-c", script, stdin=stdin).code == 0
