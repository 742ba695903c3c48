"""Flip bits in, and truncate, each kind of file in the state folder, and see what the commands make of it.

python benchmarks/damage.py [TRIALS] [SEED]

A trial damages one file, runs the commands that read it, starts a new run and prunes. Then it puts the file back, as
from a backup. Commands are called in this process, and a run in a fork of it. Exits 1 if any trial has a fault.
"""

import contextlib
import gc
import importlib
import json
import os
import pkgutil
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from bench import SUPERVISOR, Workspace, machine, scratch_workspaces

import supervisor
from supervisor.cli.main import dispatch

KINDS = {
    "pack": "store/packs/*",
    "index": "store/index-*",
    "scan cache": "store/scans/*",
    "journal": "runs/*/journal.jsonl",
    "verdict": "runs/*/verdict.dsse.json",
    "acceptance": "runs/*/acceptance.dsse.json",
    "output": "runs/*/*.log",
    "undo journal": "undo/*/journal.jsonl",
    "key": "key.pem",
    "private home's label": "private/*/workspace",
    "private home's list": "private/*/*/home.json",
}
# These exist only while there is unfinished work: a run that was killed, and a job that is queued behind it.
UNFINISHED_KINDS = {
    "unsealed journal": "runs/{killed}/journal.jsonl",
    "queue": "queue/*/queue.sqlite",
    "pending job": "pending/*",
    "other": "**/*",  # Whatever no pattern above matches.
}
READ_BY_A_RUN = ("pack", "index", "scan cache", "key", "private home's label", "private home's list")
AGENT = """echo edited; echo more >> a.py; yes $(seq 300) | head -99 > long.txt
rm gone.txt; ln -s a.py link; echo echo new > check.sh"""
TIMEOUT_SECONDS = 60


class Result(NamedTuple):
    code: int
    out: bytes
    err: bytes


def dispatch_in_fork(arguments: list[str]) -> int:
    if not (pid := os.fork()):
        try:
            signal.alarm(TIMEOUT_SECONDS)
            os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
            os._exit(dispatch(arguments))
        finally:
            os.abort()
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def read_tree(top: Path) -> dict[str, object]:
    return {path.name: os.readlink(path) if path.is_symlink() else path.read_bytes() for path in top.iterdir()}


def until(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError
        time.sleep(0.02)


class Sample:
    """A state folder with every kind of file in it, and what the commands print while it is whole."""

    def __init__(self, place: Workspace) -> None:
        self.place, self.state, self.faults = place, place.base / "state", list[str]()
        place.env["SUPERVISOR_DASHBOARD"] = "off"
        os.environ.clear()
        os.environ.update(place.env)
        os.chdir(place.work)
        self.files = {"a.py": b"print(1)\n" * 99, "gone.txt": b"gone\n", "check.sh": b"echo old; test -e gone.txt\n"}
        self.files |= {"weights": random.Random(0).randbytes(70_000), "table": b"1,2,3\n" * 20_000}
        self.idle = place.new_folder()  # A second workspace with the same files, for the runs that trials start.
        self.fill(place.work)
        self.call("run", "--contract", "sh check.sh", "--", "sh", "-c", AGENT)
        self.run = self.last()
        if (accepted := self.call("accept", self.run)).code:
            sys.exit(accepted.err.decode() + self.call("show").out.decode())
        self.call("run", "--", "sh", "-c", "echo second; echo by the second run > a.py")
        self.call("pin", self.last())
        self.call("restore", self.last())
        self.fill(self.idle)
        self.call("run", "-C", str(self.idle), "--", "true")
        self.records = sorted(path.name for path in (*self.state.glob("runs/*"), *self.state.glob("undo/*")))
        self.expected = dict(self.read_everything())
        self.quiet = self.copy_state()

        self.leave_unfinished_work()
        self.unfinished = self.copy_state()
        if self.faults or any(code for code, _ in self.expected.values()):
            sys.exit(f"the commands fail without any damage: {self.faults or self.expected}")

    def fill(self, folder: Path) -> None:
        for name, content in self.files.items():
            (folder / name).write_bytes(content)
        time.sleep(0.02)  # Or else the files are too new for the scan cache.

    def leave_unfinished_work(self) -> None:
        with self.daemon():
            self.killed = self.call("run", "--detach", "--", "sh", "-c", "touch up; sleep 60").out.decode().strip()
            self.queued = self.call("run", "--detach", "--", "echo", "the queued job").out.decode().strip()
            until((self.place.work / "up").exists)
        with open(self.state / "runs" / self.killed / "journal.jsonl") as journal:
            os.kill(json.loads(journal.readline())["data"]["pid"], signal.SIGKILL)
        time.sleep(1)

    @contextlib.contextmanager
    def daemon(self) -> Iterator["subprocess.Popen[bytes]"]:
        argv = [SUPERVISOR, "daemon", "--max-runs", "1"]
        with tempfile.TemporaryFile() as log:
            process = subprocess.Popen(argv, env=self.place.env, stdout=log, stderr=log)
            try:
                until(lambda: os.fstat(log.fileno()).st_size or process.poll() is not None)
                yield process
            finally:
                process.terminate()
                process.wait()
            self.look_for_crash("daemon", os.pread(log.fileno(), 1 << 20, 0))

    def copy_state(self) -> Path:
        copy = self.place.new_folder() / "state"
        subprocess.run(["cp", "-a", self.state, copy], check=True)
        return copy

    def reset(self, saved: Path) -> None:
        """Bring the state folder back. The packs keep their inodes and times if possible, so scan caches hold."""
        wanted = {path.relative_to(saved): path for path in saved.rglob("*")}
        for path in sorted(self.state.rglob("*"), reverse=True):
            if path.relative_to(self.state) not in wanted:
                (path.rmdir if path.is_dir() and not path.is_symlink() else path.unlink)()
        for name, source in sorted(wanted.items()):
            path = self.state / name
            if source.is_symlink() or source.is_dir():
                if not os.path.lexists(path):
                    path.symlink_to(os.readlink(source)) if source.is_symlink() else path.mkdir(0o700)
            elif source.is_file() and not (path.exists() and path.read_bytes() == source.read_bytes()):
                shutil.copy(source, path)

    def refresh_scan_cache(self) -> None:
        """Let the scan cache vouch for the packs as they are now, as it would after a run."""
        from supervisor.gitignore import IgnoreRules, Patterns
        from supervisor.store.writer import StoreWriter
        from supervisor.tree.disk import SafeDisk
        from supervisor.tree.index import TreeIndex

        with contextlib.closing(StoreWriter(self.state / "store", 1 << 30)) as store:
            index = TreeIndex(SafeDisk(self.idle), IgnoreRules((), ()), store, Patterns(()), 1 << 30)
            list(index.scan(lambda *_: None, at_start=True))
            store.publish()
            index.save_cache()
            index.disk.close()

    def call(self, *arguments: str) -> Result:
        with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:
            saved = os.dup(1), os.dup(2)
            os.dup2(out.fileno(), 1)
            os.dup2(err.fileno(), 2)
            try:
                code = (dispatch_in_fork if arguments[0] == "run" else dispatch)(list(arguments))
            finally:
                for fd, copy in enumerate(saved, start=1):
                    os.dup2(copy, fd)
                    os.close(copy)
            result = Result(code, *(os.pread(it.fileno(), os.fstat(it.fileno()).st_size, 0) for it in (out, err)))
        self.look_for_crash(arguments[0], result.err, died=code < 0)
        return result

    def look_for_crash(self, command: str, printed: bytes, *, died: bool = False) -> None:
        if died or b"Traceback" in printed or b"a fault in supervisor" in printed:
            self.faults.append(f"crash: {command}: {printed[-300:]!r}")

    def last(self) -> str:
        return str(json.loads(self.call("show", "--json").out)["run"])

    def read_everything(self) -> Iterator[tuple[str, tuple[int, object]]]:
        """Yield each command that returns recorded bytes, with its exit code and those bytes."""
        for words in (("key",), ("diff", self.run), ("logs", self.run), ("logs", self.run, "--check", "check-1")):
            yield " ".join(words), self.call(*words)[:2]
        tree, export = self.place.new_folder(), self.place.base / "run.zip"
        yield "replay --to", (self.call("replay", self.run, "--to", str(tree)).code, read_tree(tree))
        shutil.rmtree(tree)
        exported = self.call("export", self.run, "-o", str(export), "--json")
        if exported.code == 0 and not json.loads(exported.out)["missing"]:
            yield "diff of an export", self.call("diff", str(export))[:2]

    def use_after_damage(self, kind: str, rng: random.Random) -> None:
        """Check that no command returns wrong bytes, and that a new run can bring back all that it deletes."""
        self.call(*rng.choice([("show", self.run), ("report", self.run, "-o", "-"), ("ps",), ("replay", self.run)]))
        for command, (code, found) in self.read_everything():
            if code == 0 and found != self.expected[command][1]:
                self.faults.append(f"wrong bytes: {command}")
            elif code and kind in ("index", "scan cache"):
                self.faults.append(f"good copy lost: {command} fails, although only a cache is damaged")

    def run_and_restore(self) -> None:
        before = set(self.state.glob("runs/*"))
        self.call("run", "-C", str(self.idle), "--", "rm", *self.files)
        for folder in set(self.state.glob("runs/*")) - before:
            self.call("restore", folder.name)
        if read_tree(self.idle) != self.files:
            self.faults.append("good copy lost: restore did not bring back what a new run deleted")
            self.fill(self.idle)

    def finish_the_work(self) -> None:
        """Check that the queued job runs as it was submitted, or else does not run."""
        for words in (("ps",), ("show", self.queued), ("show", self.killed), ("prune", "--keep", "99")):
            self.call(*words)
        with self.daemon() as process, contextlib.suppress(TimeoutError):
            verdict, patience = self.state / "runs" / self.queued / "verdict.dsse.json", time.monotonic() + 3
            until(lambda: verdict.exists() or process.poll() is not None or time.monotonic() > patience)
        self.call("stop", self.queued)
        if (printed := self.call("logs", self.queued).out) not in (b"", b"the queued job\n"):
            self.faults.append(f"wrong bytes: the queued job printed {printed!r}")

    def statuses(self) -> dict[str, str]:
        found = self.call("verify", "--all", "--deep", "--json")
        return {check["run"]: check["status"] for check in json.loads(found.out or '{"runs": []}')["runs"]}

    def list_files(self, kind: str) -> list[Path]:
        patterns = {name: it.format(killed=self.killed) for name, it in (KINDS | UNFINISHED_KINDS).items()}
        paths = set(self.state.glob(patterns.pop(kind)))
        if kind == "other":
            paths -= {path for pattern in patterns.values() for path in self.state.glob(pattern)}
        return sorted(path for path in paths if path.is_file() and not path.is_symlink() and path.stat().st_size)

    def trial(self, kind: str, rng: random.Random) -> tuple[str, bool]:
        """Damage one file and use the state folder. Return what was done, and whether `verify` named a run."""
        self.reset(self.quiet if kind in KINDS else self.unfinished)
        self.refresh_scan_cache()
        original = (path := rng.choice(self.list_files(kind))).read_bytes()
        # Half of the flips are in the first bytes, or else the headers would hardly ever be hit.
        at, flip = rng.randrange(min(len(original), rng.choice([200, len(original)]))), rng.random() < 0.6
        rest = bytes([original[at] ^ 1 << rng.randrange(8)]) + original[at + 1 :] if flip else b""
        path.write_bytes(original[:at] + rest)

        # `verify` repairs the index, so it comes first only in some trials.
        steps: list[Callable[[], object]] = [self.finish_the_work]
        if kind in KINDS:
            steps = [lambda: self.use_after_damage(kind, rng), lambda: self.call("prune", "--keep", "99")]
            steps += [self.run_and_restore] if kind in READ_BY_A_RUN else []
        seen: dict[str, str] = {}
        steps.append(lambda: seen.update(self.statuses()))
        for step in rng.sample(steps, len(steps)):
            step()
        if kind in KINDS and not path.parent.exists():
            self.faults.append(f"good copy lost: {path.parent.name} was deleted")
        elif kind in KINDS and kind not in ("index", "scan cache"):
            path.write_bytes(original)
        after = self.statuses()
        if lost := [run for run in self.records if after.get(run) not in ("authentic", "intact")]:
            self.faults.append(f"good copy lost: {lost} are not whole with the file back")
        noticed = not seen or any(status in ("altered", "undecided") for status in seen.values())
        return f"{'flipped' if flip else 'cut'} {path.relative_to(self.state)} at {at}", noticed


def import_everything() -> None:
    for module in pkgutil.walk_packages(supervisor.__path__, "supervisor."):
        if not module.name.endswith("main__") and not module.name.startswith("supervisor._"):
            with contextlib.suppress(ImportError):
                importlib.import_module(module.name)
    gc.freeze()


def main() -> int:
    trials, seed = (int(word) for word in [*sys.argv[1:], *("500", "1")[len(sys.argv) - 1 :]])
    import_everything()
    rng, counts, began = random.Random(seed), Counter[tuple[str, str]](), time.monotonic()
    # Packs and journals have the most structure, so they get the most trials.
    kinds = [*KINDS, *UNFINISHED_KINDS, *["pack"] * 4, "index", *["journal"] * 3, "verdict", "output", "undo journal"]
    with scratch_workspaces() as places:
        sample = Sample(next(places))
        for number in range(trials):
            done, noticed = sample.trial(kind := kinds[number % len(kinds)], rng)
            counts.update({(kind, "trials"): 1, (kind, "noticed"): noticed, (kind, "faults"): bool(sample.faults)})
            while sample.faults:
                print(f"trial {number}, {done}: {sample.faults.pop()}", flush=True)
    print(f"{machine()}; seed {seed}; {time.monotonic() - began:.0f} s\n\n{'file':22} trials noticed  faults")
    for kind in dict.fromkeys(kinds):
        print(f"{kind:22}", *(f"{counts[kind, column]:6} " for column in ("trials", "noticed", "faults")))
    return int(any(counts[kind, "faults"] for kind in kinds))


if __name__ == "__main__":
    sys.exit(main())
