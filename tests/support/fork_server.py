"""Start `supervisor` by forking a process that has already imported it. Imports are half the time of a short run.

The command is still a process of its own, with its own streams, folder and variables. Only /proc shows the server's
command line and environment, so tests of what one process can learn about another must not use this.
"""

import atexit
import gc
import importlib
import json
import os
import pkgutil
import selectors
import signal
import socket
import subprocess
import sys
import threading
import time

MAX_REQUEST_BYTES = 100_000
READ_AT_START = ("PYTHON", "LD_", "LC_", "LANG")  # A Python reads such variables only when it starts.
LATE_IMPORTS = ("psutil", "watchfiles", "pathspec.patterns.gitignore.basic", "tree_sitter_bash", "tree_sitter_python")
SERVER_ENV = {"LANG": "C.UTF-8"}


class ForkServer:
    def __init__(self):
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            self._process = subprocess.Popen([sys.executable, "-I", __file__], stdin=theirs, env=SERVER_ENV, cwd="/")
        self._busy = threading.Lock()

    def close(self):
        self._socket.close()
        self._process.wait()

    def run(self, argv, *, timeout, **options):
        """Act as `subprocess.run`, and call that for a command that a fork cannot stand in for."""
        plain = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        env = {os.fsdecode(name): os.fsdecode(value) for name, value in options["env"].items()}
        request = json.dumps([list(map(os.fsdecode, argv)), os.fsdecode(options["cwd"]), env]).encode()
        if (
            {name: value for name, value in options.items() if name not in ("cwd", "env")} != plain
            or {name: value for name, value in env.items() if name.startswith(READ_AT_START)} != SERVER_ENV
            or len(request) > MAX_REQUEST_BYTES
            or not self._busy.acquire(blocking=False)
        ):
            return subprocess.run(argv, timeout=timeout, **options)
        try:
            return subprocess.CompletedProcess(argv, *self._fork(request, timeout))
        finally:
            self._busy.release()

    def _fork(self, request, timeout):
        readers, writers = zip(os.pipe(), os.pipe(), strict=True)
        socket.send_fds(self._socket, [request], writers)
        for fd in writers:
            os.close(fd)
        pid = int(self._socket.recv(32))
        try:
            output = _read_all(readers, timeout)
        except BaseException:
            os.kill(pid, signal.SIGKILL)  # The server reaps it only on request, so the id is still its own.
            raise
        finally:
            for fd in readers:
                os.close(fd)
            self._socket.send(b"wait")
            code = int(self._socket.recv(32))
        return code, *output


def _read_all(pipes, timeout):
    output, deadline = {fd: bytearray() for fd in pipes}, time.monotonic() + timeout
    with selectors.DefaultSelector() as selector:
        for fd in pipes:
            selector.register(fd, selectors.EVENT_READ)
        while selector.get_map():
            assert time.monotonic() < deadline, f"the command did not end: {output}"
            for key, _ in selector.select(1):
                output[key.fd] += (chunk := os.read(key.fd, 65536))
                if not chunk:
                    selector.unregister(key.fd)
    return [bytes(data) for data in output.values()]


def _serve():
    import supervisor
    from supervisor import settings
    from supervisor.policy.schema import Policy

    for module in pkgutil.walk_packages(supervisor.__path__, "supervisor."):
        if not module.name.endswith("__main__") and ".sandbox." not in module.name:
            importlib.import_module(module.name)
    for library in LATE_IMPORTS:
        importlib.import_module(library)
    Policy.model_validate({}).model_dump()  # Pydantic builds a validator on first use.
    settings._settings_from_environment()
    gc.freeze()
    with socket.socket(fileno=os.dup(0)) as client:
        while (received := socket.recv_fds(client, MAX_REQUEST_BYTES, 2))[0]:
            request, streams = received[:2]
            if not (pid := os.fork()):
                client.close()
                _run_command(*json.loads(request), streams)
            for fd in streams:
                os.close(fd)
            client.send(b"%d" % pid)
            client.recv(32)
            client.send(b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))


def _run_command(argv, cwd, env, streams):
    from supervisor.cli.main import main

    for target, fd in enumerate([os.open(os.devnull, os.O_RDWR), *streams]):
        os.dup2(fd, target)
        os.close(fd)
    sys.stdout = open(1, "w", closefd=False)  # noqa: SIM115
    sys.stderr = open(2, "w", buffering=1, errors="backslashreplace", closefd=False)  # noqa: SIM115
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    time.tzset()
    sys.argv = argv
    try:
        main()
    except SystemExit as done:  # As Python exits, but without taking hundreds of modules apart.
        threading._shutdown()
        atexit._run_exitfuncs()
        sys.stdout.flush()
        os._exit(done.code)


if __name__ == "__main__":
    _serve()
