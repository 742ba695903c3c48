"""A real daemon for a project. Clients are called in this process, which saves their start-up."""

import contextlib
import json
import os
import signal
import socket

import psutil

from supervisor.daemon import client
from supervisor.daemon.scheduler import CHILD_MODULE
from supervisor.state_dir import StateDir

from .inprocess import call
from .project import SUPERVISOR, RunRecord, is_alive, python, until

# A command that runs the encoded job on its standard input, without a scheduler.
RUN_JOB = python(
    "from supervisor.runner.job_main import *; sys.exit(run_reporting_errors(lambda: run_job(read_job('-'))))"
)


def gate(name):
    """Return a script that appends its name to `order`, and runs until NAME.go exists."""
    return f"echo {name} >> order; until [ -e {name}.go ]; do sleep .05; done"


class DaemonDriver:
    """Starts a project's daemon, submits jobs to it, and inspects them."""

    def __init__(self, project):
        self.project, self.home, self.log = project, StateDir(project.state), project.base / "daemon.log"
        self.database = self.home.queue / "queue.sqlite"
        self.process = None

    def start(self, *flags, **options):
        with open(self.log, "ab") as log:
            self.process = self.project.spawn(SUPERVISOR, "daemon", *flags, stderr=log, **options)
        until(lambda: self.process.poll() is not None or self.info.get("socket"), "the daemon's socket")
        assert self.process.poll() is None, self.log.read_text()

    def kill(self):
        self.process.kill()
        self.process.wait()

    @property
    def info(self):
        return client.daemon_info(self.home) or {}

    def events(self, name):
        return [line for line in map(json.loads, self.log.read_text().splitlines()) if line["event"] == name]

    def call(self, *arguments, **options):
        return call(self.project, *arguments, **options)

    def submit(self, script, *flags, **options):
        done = self.call("run", "--detach", *flags, "--", "sh", "-c", script, **options)
        assert done.code == 0, done
        return done.out.strip()

    def rows(self, *flags):
        return {row["run"]: row for row in self.call("ps", "--json", *flags).json}

    def wait_for_states(self, runs, *states):
        until(lambda: [self.rows()[run]["state"] for run in runs] == list(states), f"the states {states}")

    def wait(self, run):
        return self.call("wait", run).code

    def record(self, run):
        return RunRecord(self.home.runs / run)

    def open_gates(self, *names):
        for name in names:
            self.project.write(f"{name}.go", "")

    @property
    def order(self):
        return self.project.wait_for("order").split()

    def kill_run(self, run, number):
        os.kill(pid := self.record(run).one("run.start")["pid"], number)
        until(lambda: not is_alive(pid))

    def stored_bytes(self):
        return b"".join(path.read_bytes() for path in self.project.state.rglob("*") if path.is_file())

    def send(self, request):
        with socket.socket(socket.AF_UNIX) as connection:
            client.connect(connection, self.info)
            with contextlib.suppress(ConnectionError):
                connection.sendall(request)
                connection.shutdown(socket.SHUT_WR)
            with connection.makefile("rb") as answer:
                return json.loads(answer.readline())

    def close(self):
        """Kill the daemon, and then the processes that it started for this project's state folder."""
        if pid := self.info.get("pid"):
            os.kill(pid, signal.SIGKILL)
            until(lambda: not is_alive(pid))
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                is_ours = process.environ().get("SUPERVISOR_HOME") == str(self.home.path)
                if is_ours and CHILD_MODULE in process.cmdline():
                    process.kill()
