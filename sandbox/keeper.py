"""The keeper, a sandbox's first process. It serves the host's requests and outlives all the other processes.

It shares the holds' descriptors with the host, so a hold stays locked while any process here is alive. The keeper
and the tracer are both subreapers, and each kills the remaining processes when the other dies. The requests are:

    listen ADDRESS PORT    make a listening socket in the sandbox's network; port 0 means any port
    diag                   make a netlink socket, with which the host finds the peer of a connection
    plan KEY=VALUE...      start the tracer and the command; only the requests below may follow
    end SIGNAL SECONDS     signal the processes in the order of shutdown.py, and kill those left after SECONDS
    signal PGID SIGNAL     signal a process group; `foreground` and `background` move it on the terminal first
"""

import contextlib
import fcntl
import os
import select
import signal
import termios

from . import tracer
from .kernel import PR_SET_CHILD_SUBREAPER, PR_SET_DUMPABLE, PR_SET_NAME, syscall
from .processes import kill_descendants
from .shutdown import Shutdown
from .wire import HostDisconnected, LaunchPlan, receive

MAX_DESCRIPTORS = 250
NETLINK_SOCK_DIAG = 4
# A terminal or a batch system sends these. The host and the command act on them; the keeper must survive.
IGNORED_SIGNALS = (
    *(signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2),
    *(signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU),
)


def run_keeper(control: int) -> None:
    """Wait for the host's plan, fork the tracer, and serve the host until no other process is left."""
    already_ignored = [number for number in IGNORED_SIGNALS if signal.signal(number, signal.SIG_IGN) == signal.SIG_IGN]
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    try:
        while (request := receive(control))[0] in (b"listen", b"diag"):
            _send_socket(control, request)
    except (HostDisconnected, ConnectionError):
        return
    if request[0] != b"plan":
        return
    plan = LaunchPlan(request[1:])
    syscall("prctl", PR_SET_CHILD_SUBREAPER, 1)
    if os.getsid(0) != os.getpid():
        os.setsid()
    if plan.terminal is not None:
        fcntl.ioctl(plan.terminal, termios.TIOCSCTTY, 0)

    keeper = os.getpid()
    tracer_alive, tracer_end = os.pipe()
    tracer_pid = os.fork()
    if tracer_pid == 0:
        os.close(control)
        tracer.main(plan, keeper, reset_signals=[number for number in IGNORED_SIGNALS if number not in already_ignored])
    for fd in (0, 1, tracer_end, plan.events_fd, plan.wakeup_fd):
        os.close(fd)
    syscall("prctl", PR_SET_NAME, b"keeper")
    syscall("prctl", PR_SET_DUMPABLE, 0)

    try:
        _serve_requests(control, plan, tracer_pid, tracer_alive)
        os.waitpid(tracer_pid, 0)
    except (HostDisconnected, ConnectionError):
        kill_descendants()
        for hold in plan.hold_fds:
            os.ftruncate(hold, 0)
    finally:
        kill_descendants()
    os._exit(0)


def _serve_requests(control: int, plan: LaunchPlan, tracer_pid: int, tracer_alive: int) -> None:
    """Carry out the host's `end` and job control requests until the tracer exits."""
    poller = select.poll()
    poller.register(control, select.POLLIN)
    poller.register(tracer_alive, select.POLLIN)
    shutdown = None
    while True:
        ready = dict(poller.poll(shutdown.advance() * 1000 if shutdown else None))
        if control in ready:
            request, *fields = receive(control)
            if request == b"end":
                shutdown = shutdown or Shutdown(int(fields[0]), tracer_pid)
                shutdown.end_within(float(fields[1]))
            else:
                _control_job(request, int(fields[0]), int(fields[1]), plan.terminal)
        elif tracer_alive in ready:
            return


def _control_job(request: bytes, group: int, number: int, terminal: int | None) -> None:
    """Signal the command's process group as a shell does, first moving it to the foreground or background if asked."""
    with contextlib.suppress(OSError):
        if terminal is not None and request != b"signal":
            os.tcsetpgrp(terminal, group if request == b"foreground" else os.getpgrp())
        os.killpg(group, number)


def receive_descriptors(path: str) -> int:
    """Receive the descriptors that a container cannot inherit, under the host's numbers. Return the control one."""
    import socket

    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as host:
        host.connect(path)
        message, received, _, _ = socket.recv_fds(host, 4096, MAX_DESCRIPTORS)
    numbers = [int(number) for number in message.split()]
    parked = [fcntl.fcntl(fd, fcntl.F_DUPFD, max(numbers + received) + 1) for fd in received]
    for fd in received:
        os.close(fd)
    for fd, number in zip(parked, numbers, strict=True):
        os.dup2(fd, number)
        os.close(fd)
    return numbers[3]


def _send_socket(control: int, request: list[bytes]) -> None:
    """Make the socket for a `listen` or `diag` request. Reply with an errno, and with the socket if the errno is 0."""
    import socket  # Most sandboxes never need it.

    with socket.socket(fileno=os.dup(control)) as host:
        try:
            if request[0] == b"listen":
                sock = socket.socket(socket.AF_INET6 if b":" in request[1] else socket.AF_INET)
                sock.bind((request[1].decode(), int(request[2])))
                sock.listen()
            else:
                sock = socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, NETLINK_SOCK_DIAG)
        except OSError as error:
            host.send(b"%d" % (error.errno or 1))
            return
        with sock:
            socket.send_fds(host, [b"0"], [sock.fileno()])
