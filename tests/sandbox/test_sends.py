"""Below Landlock ABI 9, sends are checked once a Unix datagram socket exists. TCP stays fast, and opens no race."""

import socket

import pytest

from support.needs import compile_c
from support.project import python

OLD_KERNEL = {"SUPERVISOR_LANDLOCK_ABI": "4"}
# Sends on a descriptor while a thread, or a process that shares descriptors, swaps TCP and a datagram socket there.
RACE = """#define _GNU_SOURCE
#include <arpa/inet.h>
#include <sched.h>
#include <signal.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/un.h>
#include <unistd.h>
static int tcp, datagram;
static char stack[1 << 16];
static int swap(void *unused) { prctl(PR_SET_PDEATHSIG, SIGKILL); for (;;) { dup2(tcp, 99); dup2(datagram, 99); } }
int main(int argc, char **argv) {
    struct sockaddr_un to = {AF_UNIX};
    strcpy(to.sun_path, argv[1]);
    tcp = socket(AF_INET, SOCK_STREAM, 0), datagram = socket(AF_UNIX, SOCK_DGRAM, 0);
    int thread = strcmp(argv[2], "thread") ? 0 : CLONE_VM | CLONE_SIGHAND | CLONE_THREAD;
    if (clone(swap, stack + sizeof stack, CLONE_FILES | thread, 0) < 0) return 1;
    while (dup(99) < 0) {}
    for (int i = 0; i < 1000; i++) sendto(99, "x", 1, MSG_DONTWAIT | MSG_NOSIGNAL, (void *) &to, sizeof to);
    for (int i = 0; i < 50; i++) {
        usleep(100);
        sendto(99, "x", 1, MSG_DONTWAIT | MSG_NOSIGNAL, (void *) &to, sizeof to);
    }
    _exit(0);
}"""
SENDS = """import os, socket, threading, time
server = socket.create_server(("127.0.0.1", 0)); client = socket.create_connection(server.getsockname())
reader, datagram = server.accept()[0], socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
parts = [os.urandom(size) for size in [200_000] * 50 + [1, 17 << 20]]
def start_reader(expected):
    if not (pid := os.fork()):
        time.sleep(.05); os._exit(reader.makefile("rb").read(len(expected)) != expected)
    return pid
pid = start_reader(parts[-1])
print(client.sendmsg([parts[-1]]) == len(parts.pop()), os.waitpid(pid, 0)[1])  # Emulation stops at 16 MiB.
client.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 17)
pid = start_reader(b"".join(parts))
threading.Thread(target=time.sleep, args=(60,), daemon=True).start()
print(all(client.sendmsg([part[:1], part[1:]]) == len(part) for part in parts), os.waitpid(pid, 0)[1])
"""
FULL_QUEUE = """import os, signal, socket, threading
server, *clients = (socket.socket(socket.AF_UNIX) for _ in range(3))
server.bind("s"), server.listen(0), clients[0].connect("s")
(second := threading.Thread(target=clients[1].connect, args=("s",))).start()
second.join(0.2), os.kill(os.getpid(), signal.SIGCONT)
print("waiting", second.is_alive())
first = server.accept()
second.join()
print("connected", [client.getpeername() == "s" and os.get_blocking(client.fileno()) for client in clients])
"""


def test_lone_thread_sends_on_tcp_by_itself_and_other_sends_arrive_whole(project):
    done = project.run(python(SENDS), env=OLD_KERNEL)
    assert done.out == "True 0\nTrue 0\n", done


def test_unix_connect_waits_for_a_full_queue_without_delaying_other_calls(project):
    done = project.run(python(FULL_QUEUE), env=OLD_KERNEL)
    assert done.out == "waiting True\nconnected [True, True]\n", done


@pytest.mark.parametrize("swapper", ["thread", "process"])
def test_tcp_socket_cannot_be_swapped_for_a_datagram_socket(project, landlock_alone, swapper, tmp_path_factory):
    target = str(tmp_path_factory.mktemp("s") / "s")
    race = [compile_c(project, "race", RACE, "-w"), target, swapper]
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as outside:
        outside.bind(target)
        assert project.run(race, env=OLD_KERNEL).code == 0
        with pytest.raises(BlockingIOError):
            outside.recv(1)
        assert (project.execute(*race).code, outside.recv(1)) == (0, b"x")
