"""A scratch workspace with a home, state and lock folder of its own, driven through the real command."""

import json
import os
import shutil
import subprocess
import sys
import time
from functools import cached_property
from pathlib import Path

import psutil

from . import independent
from .needs import SEARCH_PATH, need_programs

REPOSITORY = Path(__file__).resolve().parents[2]
BIN = Path(sys.executable).parent
SUPERVISOR = str(BIN / "supervisor")
TIMEOUT = int(os.environ.get("TEST_TIMEOUT", 60))  # Seconds. The VM tests raise it.


def until(condition, what="the condition"):
    deadline = time.monotonic() + TIMEOUT
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)
    return value


def growing_limits(seconds):
    """Yield ever longer time limits, for a job that must get ready before its limit. Leave the loop once it has."""
    while seconds < TIMEOUT:
        yield seconds
        seconds *= 4
    raise AssertionError("the job never got ready before its time limit")


def is_alive(pid):
    try:
        return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def unique_sleep():
    """Return a `sleep` command with a unique argument, so that it can be found from any pid namespace."""
    return f"sleep 600.{os.urandom(4).hex().translate(str.maketrans('abcdef', '123456'))}"


def is_running(command):
    return any(" ".join(process.info["cmdline"] or ()) == command for process in psutil.process_iter(["cmdline"]))


def python(code):
    return [sys.executable, "-c", code]


class RunRecord:
    """One run's folder."""

    def __init__(self, path):
        self.path = path
        self.id = path.name

    @property
    def entries(self):
        return independent.read_journal(self.path / "journal.jsonl")

    def data(self, type):
        return [entry["data"] | {"seq": entry["seq"]} for entry in self.entries if entry["type"] == type]

    def one(self, type):
        (data,) = self.data(type)
        return data

    @property
    def outcome(self):
        return self.one("run.end")["outcome"]

    def changes(self, path):
        return [change for change in self.data("file.change") if change["path"] == path]

    def versions(self, path):
        return [change["after"] and change["after"]["sha256"] for change in self.changes(path)]

    def argv_of(self, step):
        return None if step is None else self.entries[step]["data"]["argv"]

    def snapshot(self, phase):
        return next(data for data in self.data("tree.snapshot") if data["phase"] == phase)

    def findings(self, id):
        return [finding for finding in self.data("finding") if finding["id"] == id]


class CommandResult(RunRecord):
    """A finished command's exit code and output, and the run that it created, if any."""

    def __init__(self, process, path):
        super().__init__(path or Path("/no/run/was/made"))
        self.made_run = path is not None
        self.code, self.stdout = process.returncode, process.stdout
        self.out, self.err = (data.decode(errors="replace") for data in (process.stdout or b"", process.stderr or b""))
        assert "Traceback" not in self.err or "supervisor/" not in self.err, self.err
        assert "a fault in supervisor" not in self.err, self.err

    @cached_property
    def entries(self):
        return super().entries

    def __str__(self):
        return f"exit {self.code}\n--- stdout\n{self.out[-2000:]}\n--- stderr\n{self.err[-3000:]}"

    __repr__ = __str__

    @property
    def json(self):
        return json.loads(self.stdout)


class Project:
    def __init__(self, base, fork_server=None):
        self.base, self._fork_server = base, fork_server
        self.root, self.home, self.outside = base / "work", base / "home", base / "outside"
        self.state, self.locks = base / "state", base / "locks"
        for folder in (self.root, self.home, self.outside):
            folder.mkdir(parents=True)
        self.env = {
            "PATH": SEARCH_PATH,
            "HOME": str(self.home),
            "LANG": "C.UTF-8",
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",  # Our own plugins would double the time of each pytest in a test.
            "SUPERVISOR_HOME": str(self.state),
            "SUPERVISOR_LOCK_DIR": str(self.locks),
            **{f"GIT_{who}_{what}": "test" for who in ("AUTHOR", "COMMITTER") for what in ("NAME", "EMAIL")},
        }
        self._started = []

    def write(self, path, content, mode=None):
        path = self.root / path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        if mode is not None:
            path.chmod(mode)
        return path

    def policy(self, content):
        """Write a policy file outside the workspace, and return the arguments that pass it."""
        return ["--policy", str(self.write(self.base / f"policy-{os.urandom(3).hex()}.toml", content))]

    def configure(self, content):
        """Write the user's own policy file, which applies to every later run."""
        self.write(self.home / ".config/supervisor/policy.toml", content)

    def copy_example(self, name="counter"):
        ignore = shutil.ignore_patterns("__pycache__", ".pytest_cache")
        shutil.copytree(REPOSITORY / "examples" / name, self.root, dirs_exist_ok=True, ignore=ignore)

    def git_init(self):
        need_programs("git")
        assert self.execute("sh", "-c", "git init -q && git add -A && git commit -qm start --allow-empty").code == 0

    def _options(self, options):
        env = self.env | options.pop("env", {})
        stdin = {} if "input" in options else {"stdin": subprocess.DEVNULL}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return {"cwd": self.root, "env": {k: v for k, v in env.items() if v is not None}} | stdin | pipes | options

    def execute(self, *argv, **options):
        """Run a command in the workspace, with the project's environment."""
        before = set(self.run_paths())
        run = self._fork_server.run if self._fork_server and argv[0] == SUPERVISOR else subprocess.run
        process = run(argv, timeout=TIMEOUT, **self._options(options))
        return CommandResult(process, next(iter(set(self.run_paths()) - before), None))

    def cli(self, *arguments, **options):
        return self.execute(SUPERVISOR, *arguments, **options)

    def run(self, command, *flags, **options):
        """Run a command under `supervisor run`. A string is run as a shell script."""
        return self.cli("run", *flags, "--", *_argv(command), **options)

    def run_out_of_time(self, command, *flags):
        """Run a command into its time limit. It must make the file `up` first, and gets more time until it does."""
        for seconds in growing_limits(0.3):
            done = self.run(command, "--timeout", str(seconds), *flags)
            if (self.root / "up").exists():
                break
        return done

    def start(self, command, *flags, **options):
        return self.spawn(SUPERVISOR, "run", *flags, "--", *_argv(command), **options)

    def spawn(self, *argv, **options):
        self._started.append(subprocess.Popen(argv, **self._options(options)))
        return self._started[-1]

    def finish(self, process):
        out, err = process.communicate(timeout=TIMEOUT)
        made = [record.path for record in self.records() if record.one("run.start")["pid"] == process.pid]
        return CommandResult(subprocess.CompletedProcess([], process.returncode, out, err), made[0] if made else None)

    def run_paths(self):
        return sorted((self.state / "runs").glob("*"))

    def records(self):
        journals = [path / "journal.jsonl" for path in self.run_paths()]
        return [RunRecord(path.parent) for path in journals if path.exists() and path.stat().st_size]

    def wait_for(self, path):
        """Wait until a file in the workspace is not empty, and return its text."""
        return until(lambda: (self.root / path).exists() and (self.root / path).read_text().strip(), path)

    def reasons(self, record):
        return [reason["code"] for reason in self.cli("show", record.id, "--json").json["reasons"]]

    def close(self):
        for process in self._started:
            with process:
                process.kill()


def _argv(command):
    return ["sh", "-c", command] if isinstance(command, str) else command
