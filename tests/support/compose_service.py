"""Run compose.yaml on the tests' own Docker engine. The tests and benchmarks/compose.py differ only in the image."""

import json
import os
import shutil
import subprocess
from pathlib import Path

from .project import REPOSITORY, SUPERVISOR, RunRecord, until

USER = 4242
# Docker runs the first health check only after one interval.
OVERRIDE = {"healthcheck": {"interval": "2s"}}


class Service:
    def __init__(self, engine, project, override=None, **variables):
        self.engine, self.project = engine, project
        for path in (project.root, *project.root.rglob("*")):
            os.chown(path, USER, USER)
        settings = {"services": {"supervisor": OVERRIDE | (override or {})}}
        self._files = [REPOSITORY / "compose.yaml", project.write(project.outside / "more.yaml", json.dumps(settings))]
        self._env = project.env | {"DOCKER_HOST": engine.address, "WORKSPACE": str(project.root), **variables}
        self._env |= {"RUN_AS": f"{USER}:{USER}"}

    def compose(self, *arguments, check=True):
        files = [word for file in self._files for word in ("-f", file)]
        command = [os.environ.get("COMPOSE") or shutil.which("docker-compose"), "-p", "night", *files, *arguments]
        done = subprocess.run(command, env=self._env, capture_output=True, text=True, stdin=subprocess.DEVNULL)
        assert done.returncode == 0 or not check, done.stdout + done.stderr
        return done

    @property
    def container(self):
        (found,) = self.engine.api.containers(filters={"label": "com.docker.compose.project=night"})
        return self.engine.api.inspect_container(found)

    def inside(self, *argv):
        """Run a command in the service's container, and return its exit code and output."""
        api = self.engine.api
        started = api.exec_create(self.container["Id"], argv)
        out, err = api.exec_start(started, demux=True)
        print((err or b"").decode(), end="")
        return api.exec_inspect(started)["ExitCode"], (out or b"").decode().strip()

    def fetch(self, url):
        """Fetch a URL from the engine's network namespace."""
        beside = ["nsenter", f"--net=/proc/{self.engine.process.pid}/ns/net"]
        return self.project.execute(*beside, "/bin/busybox", "wget", "-qO-", url)

    def run_a_job(self, contract):
        """Follow the steps of docs/dashboard.md in a copy of examples/counter."""
        project = self.project
        # The engine must not make a missing lock folder, which would be root's alone.
        refused = self.compose("up", "-d", "--no-build", check=False)
        assert "no such file" in refused.stderr and not project.locks.exists(), refused
        project.locks.mkdir()
        project.locks.chmod(0o1777)
        self.compose("up", "-d", "--no-build")
        until(lambda: self.container["State"]["Health"]["Status"] == "healthy", "the health check")
        host = self.container["HostConfig"]
        assert not host["Privileged"] and host["CapDrop"] == ["ALL"] and not host["CapAdd"]
        assert not any("sock" in mount["Source"] for mount in self.container["Mounts"])

        # A hold taken on the host keeps the container's job waiting.
        holder = project.spawn(SUPERVISOR, "hold", "--hold", "card", "--", "cat", stdin=subprocess.PIPE)
        until(lambda: any(path.stat().st_size for path in project.locks.glob("card.lock")), "the host's hold")
        code, run = self.inside(
            *["supervisor", "run", "--detach", "--hold", "card", "--contract"], contract, "--", "./agent.sh"
        )
        assert code == 0
        url = json.loads(self.inside("supervisor", "dashboard", "--json")[1])["url"]
        address, _, token = url.partition("?")
        until(lambda: self.fetch(f"{address}api/v1/runs?{token}").json[0]["state"] == "waiting", "the job to wait")
        holder.communicate(b"")

        assert self.inside("supervisor", "wait", run)[0] == 0
        assert self.inside("supervisor", "verify", run, "--require", "passed")[0] == 0
        assert "+= step" in (project.root / "counter.py").read_text()
        assert (project.root / "counter.py").stat().st_uid == USER
        assert "401" in self.fetch(f"{address}runs/{run}").err
        assert "<h1>passed</h1>" in self.fetch(f"{address}runs/{run}?{token}").out
        return run

    def stop_and_start(self):
        """Stop the service with one job running, one waiting for its hold and one queued, then start it again."""
        project, submit = self.project, ("supervisor", "run", "--detach", "--hold", "card", "--", "sh", "-c")
        scripts = ["trap 'sleep 1; echo yes > saved; exit' TERM; echo up > up; sleep 600 & wait", "touch a", "touch b"]
        running, waiting, queued = (self.inside(*submit, script)[1] for script in scripts)
        project.wait_for("up")
        mounts = self.container["Mounts"]
        runs = Path(next(mount["Source"] for mount in mounts if mount["Destination"] == "/state"), "supervisor/runs")
        until((runs / waiting / "journal.jsonl").exists, "the second job to wait")

        self.compose("stop")
        assert (runs / running / "verdict.dsse.json").exists()
        stopped = RunRecord(runs / running)
        assert (stopped.one("agent.exit")["ended"], bool(stopped.changes("saved"))) == ("stopped", True)
        assert not (project.root / "a").exists()

        self.compose("start")
        assert [self.inside("supervisor", "wait", run)[0] for run in (waiting, queued)] == [0, 0]
        assert (project.root / "a").exists() and (project.root / "b").exists()
        assert self.inside("supervisor", "verify", running, "--require", "interrupted")[0] == 0

    def close(self):
        self.compose("down", "--volumes", check=False)
