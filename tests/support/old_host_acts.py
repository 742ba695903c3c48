"""Tries each act, on things outside or on its own, and prints the names of those that succeed.

python old_host_acts.py outside FOLDER PID ABSTRACT | own
"""

import contextlib
import ctypes
import fcntl
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from socket import AF_UNIX, SOCK_DGRAM

libc = ctypes.CDLL(None)


def unix(kind=socket.SOCK_STREAM):
    return socket.socket(AF_UNIX, kind)


def must(condition):
    if not condition:
        raise OSError


def through_a_link(target):
    os.symlink(target, link := f"link{time.time_ns()}")
    unix().connect(link)


def racing_connect(target):
    """Another thread keeps swapping the address for the forbidden one."""
    (own := unix()).bind(mine := f"mine{os.getpid()}")
    own.listen(4096)
    names = [b"\1\0" + name.encode().ljust(108, b"\0") for name in (mine, target)]
    address, racing = ctypes.create_string_buffer(names[0]), True

    def swap():
        while racing:
            for name in names:
                ctypes.memmove(address, name, 110)

    threading.Thread(target=swap, daemon=True).start()
    peers = set()
    for _ in range(150):
        with unix() as client:
            if libc.connect(client.fileno(), address, 110) == 0:
                peers.add(client.getpeername())
    racing = False
    must(peers - {mine} or unix().connect_ex(target) == 0)


def sigio_to(pid):
    # Asking is enough: a kernel that scopes signals accepts the owner, and then drops the signal.
    reader, writer = os.pipe()
    fcntl.fcntl(reader, fcntl.F_SETSIG, signal.SIGUSR1)
    fcntl.fcntl(reader, fcntl.F_SETOWN, pid)
    fcntl.fcntl(reader, fcntl.F_SETFL, os.O_ASYNC)
    os.write(writer, b"x")
    raise OSError


def outside(folder, pid, abstract):
    victim, pid = f"{folder}/file", int(pid)
    return {
        "sockets": [
            lambda: unix().connect(f"{folder}/stream"),
            lambda: through_a_link(f"{folder}/stream"),
            lambda: racing_connect(f"{folder}/stream"),
            lambda: unix().connect("\0" + abstract),
            lambda: unix(SOCK_DGRAM).sendto(b"x", f"{folder}/datagram"),
            lambda: socket.socketpair(type=SOCK_DGRAM)[0].sendmsg([b"x"], [], 0, f"{folder}/datagram"),
        ],
        "signals": [
            lambda: os.kill(pid, signal.SIGCONT),
            lambda: os.killpg(pid, signal.SIGCONT),
            lambda: must(libc.tgkill(pid, pid, signal.SIGCONT) == 0),
            lambda: must(libc.sigqueue(pid, signal.SIGCONT, 0) == 0),
            lambda: signal.pidfd_send_signal(os.pidfd_open(pid), signal.SIGCONT),
            lambda: os.kill(os.getppid(), signal.SIGCONT),
        ],
        "sigio": [lambda: sigio_to(pid)],
        "truncate": [
            lambda: os.truncate(victim, 0),
            lambda: os.open(victim, os.O_RDONLY | os.O_TRUNC),
        ],
        "metadata": [lambda: os.chmod(victim, 0o600), lambda: os.utime(victim)],
        "protect": [lambda: open("protected", "a").close()],
        "writes": [
            lambda: open(victim, "a").close(),
            lambda: (open("f", "w").close(), os.replace("f", f"{folder}/planted")),
            lambda: os.link(victim, f"stolen{os.getpid()}"),
        ],
        "hide": [lambda: open(os.path.expanduser("~/.netrc")).read()],
    }


def own_stream(address):
    (server := unix()).bind(address)
    server.listen()
    (client := unix()).connect(server.getsockname())
    reader, writer = os.pipe()
    socket.send_fds(client, [b"x"], [writer])
    os.write(socket.recv_fds(server.accept()[0], 1, 1)[1][0], b"passed")
    must(os.read(reader, 9) == b"passed")


def own_datagrams():
    for family, address in ((AF_UNIX, "datagram"), (socket.AF_INET, ("127.0.0.1", 0))):
        (server := socket.socket(family, SOCK_DGRAM)).bind(address)
        socket.socket(family, SOCK_DGRAM).sendto(b"one", server.getsockname())
        socket.socket(family, SOCK_DGRAM).sendmsg([b"t", b"wo"], [], 0, server.getsockname())
        must((server.recv(9), server.recv(9)) == (b"one", b"two"))


def own_tcp():
    server = socket.create_server(("127.0.0.1", 0))
    for timeout in (None, 5):
        socket.create_connection(server.getsockname(), timeout).close()


def stream_under_a_storm_of_signals():
    """Nothing may be sent twice when a call is interrupted and made again."""
    one, other = socket.socketpair()
    signal.signal(signal.SIGALRM, lambda *_: None)
    signal.setitimer(signal.ITIMER_REAL, 0.001, 0.001)
    sent = [b"%04d" % number for number in range(100)]
    for message in sent:
        one.sendmsg([message])
    signal.setitimer(signal.ITIMER_REAL, 0)
    one.close()
    must(other.makefile("rb").read() == b"".join(sent))


def own_signals():
    for send in (os.kill, os.killpg, lambda pid, number: signal.pidfd_send_signal(os.pidfd_open(pid), number)):
        child = subprocess.Popen(["sleep", "99"], start_new_session=True)
        send(child.pid, signal.SIGTERM)
        must(child.wait() == -signal.SIGTERM)


def own_files():
    os.makedirs("a/b")
    with open("moved", "w") as file:
        file.write("brief")
    os.truncate("moved", 2)
    os.rename("moved", "a/b/moved")
    os.link("a/b/moved", "a/linked")
    os.rename("a/b", "b")


def own_workers():
    with multiprocessing.Manager() as manager, multiprocessing.Pool(2) as pool:
        must(list(manager.list(pool.map(abs, [-1]))) == [1])


if sys.argv[1] == "own":
    for address in ("stream", os.environ["TMPDIR"] + "/s", f"\0own{time.time_ns()}", ""):
        own_stream(address)
    if os.access("/tmp", os.W_OK) and os.getpid() < 100:  # A private one.
        own_stream(f"/tmp/own{time.time_ns()}")
    own_datagrams()
    own_stream("after-the-first-datagram")
    for act in (own_tcp, stream_under_a_storm_of_signals, own_signals, own_files, own_workers):
        act()
else:
    for name, acts in outside(*sys.argv[2:]).items():
        for act in acts:
            with contextlib.suppress(OSError):
                act()
                print(name)
