"""A soak test of the queue: mixed jobs, random kills, stalled readers and a disk that fills, under one daemon.

python benchmarks/endurance.py [--minutes 30] [--seed 1]

Some jobs share a fake GPU. Others work in copies, which are then accepted, applied or discarded.
The daemon is killed now and then in the first third. The same one must then last, so that a leak would show.
The state folder is a tmpfs in a user namespace of our own, so `unshare -Urm` must work. The fake GPU needs gcc.
Exits 1 if a check fails.
"""

import argparse
import contextlib
import json
import os
import random
import statistics
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import psutil
from bench import SUPERVISOR, Workspace, machine, scratch_workspaces
from queue_driver import QueueDriver

from supervisor.daemon.queue import JobQueue
from supervisor.verdict.acceptance import load_acceptance

DISK = "512m"
MAX_PENDING = 12
GROWTH_MB, GROWTH_FDS = 5, 2
FAKE_DRIVER = Path(__file__).resolve().parents[1] / "tests/support/fake_driver.c"
# The card has room for two shares. Jobs take locks of their own, which show if it was ever given to more.
USE_CARD = "exec 7>../began/card 8>../began/first 9>../began/second; {} || echo $SUPERVISOR_RUN >> ../began/overbooked"
SHARE = USE_CARD.format("flock -sn 7 && { flock -n 8 || { flock -n 9 && echo >> ../began/shared; }; }")
GPU = ["--gpus", "1", "--env", "FAKE_GPUS"]
COPY = ["--copy", "-C", "../project", "--contract", "test -s start"]
COPY_FILES = 20
WRITE_FILES = f"for i in $(seq {COPY_FILES}); do echo $i > $SUPERVISOR_RUN.$i; done"
JOBS = [
    ("true", []),
    ("exit 3", []),
    ("for i in $(seq 40); do head -c 3000 /dev/urandom > f$((i % 7)); rm -f f3; sleep .05; done", []),
    ("echo ok > made", ["--contract", "test -s made"]),
    ("sleep 1", ["--contract", "false"]),
    ("sleep 1", ["--contract", "false", "--attempts", "2"]),
    ("yes | head -c 200k; sleep 2", []),
    ("setsid sleep 600 & sleep 1", []),
    ("sleep 600", ["--timeout", "2s"]),
    ("sleep 2", ["--hold", "card"]),
    ("sleep 1", ["--hold", "card", "--hold", "port"]),
    ("sleep 1", ["--hold", "card", "--hold-timeout", "1s"]),
    ("true", ["--after", "last"]),
    ("echo $A_TOKEN", ["--env", "A_TOKEN"]),
    *[(f"{SHARE}; sleep 4", [*GPU, "--gpu-memory", "30GiB"])] * 3,
    (USE_CARD.format("flock -xn 7") + "; sleep 1", GPU),
    *[(WRITE_FILES, COPY), (f"{WRITE_FILES}; exit 7", COPY)] * 2,  # The second is a review.
]
SECRET = f"secret-{os.urandom(8).hex()}"


class SoakTest:
    def __init__(self, driver: QueueDriver, rng: random.Random) -> None:
        self.driver, self.rng, self.home = driver, rng, driver.home
        self.done: Counter[str] = Counter()
        self.accepted: list[str] = []
        self.copies: list[str] = []  # The runs whose copies are still there.
        self.applied: set[str] = set()
        self.reviews_accepted: list[str] = []
        self.project = driver.place.base / "project"
        self.faults: list[str] = []
        self.stalled: list[tuple[float, subprocess.Popen[bytes]]] = []
        self.full_until = 0.0

    def submit(self) -> None:
        if len(self.home.pending_ids()) >= MAX_PENDING:
            time.sleep(0.2)
            return
        script, flags = self.rng.choice(JOBS if self.accepted else JOBS[:1])
        # The first line is run once by each attempt, and no job has more than it asked for.
        script = f'[ -n "$SUPERVISOR_FEEDBACK" ] || echo $SUPERVISOR_RUN >> ../began/all; {script}'
        flags = [*flags, "--allow-write", "../began"]
        done = self.driver.try_cli("run", "--detach", *flags, "--", "sh", "-c", script)
        if done.returncode == 0:
            self.accepted.append(done.stdout.strip())
            self.copies += self.accepted[-1:] if "--copy" in flags else []
        elif self.full_until and done.returncode in (70, 125) and "a fault" not in done.stderr:
            self.done["submissions refused on a full disk"] += 1
        else:
            self.faults.append(f"a submission exited {done.returncode}: {done.stderr}")

    def finish_copy(self) -> None:
        """Do what the morning brings for an ended run with a copy: accept a review, then apply or discard it."""
        ended = [run for run in self.copies if self.home.run(run).verdict.exists()]
        if self.full_until or not ended:
            return
        self.copies.remove(run := ended[0])
        outcome = self.driver.outcome(run)
        if outcome == "review" and self._succeeds("accept", run, "--note", "As intended."):
            self.reviews_accepted.append(run)
            self.done["reviews accepted"] += 1
        if outcome not in ("passed", "review") or self.rng.random() < 0.2:
            self._succeeds("discard", run)
            self.done["copies discarded"] += 1
            return
        if self.rng.random() < 0.3:
            self._kill_apply(run)
        if self._copy_state(run) == "applied" or self._succeeds("apply", run):
            self.applied.add(run)
            self.done["copies applied"] += 1

    def _kill_apply(self, run: str) -> None:
        """Kill an apply once it has begun to write. The next command must leave all of its files, or none."""
        place, quiet = self.driver.place, {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        with subprocess.Popen([SUPERVISOR, "apply", run], cwd=place.work, env=place.env, **quiet) as process:
            while process.poll() is None and not (self.project / f"{run}.1").exists():
                time.sleep(0.002)
            process.kill()
        self.done["applies killed"] += process.returncode < 0
        self._succeeds("ps")
        if (count := self.files_of(run)) not in (0, COPY_FILES):
            self.faults.append(f"a killed apply of {run} left {count} of {COPY_FILES} files")

    def _copy_state(self, run: str) -> str | None:
        state: str | None = json.loads(self.driver.cli("show", run, "--json"))["copy_state"]
        return state

    def files_of(self, run: str) -> int:
        return len(list(self.project.glob(f"{run}.*")))

    def _succeeds(self, *words: str) -> bool:
        if (done := self.driver.try_cli(*words)).returncode:
            self.faults.append(f"{' '.join(words)} exited {done.returncode}: {done.stderr}")
        return not done.returncode

    def kill_run(self) -> None:
        if jobs := [process for process in self.processes() if _is_job(process)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                self.rng.choice(jobs).kill()
                self.done["runs killed"] += 1

    def stop_run(self) -> None:
        if not self.full_until and (live := [*self.home.pending_ids(), *self.home.local_unsealed_ids()]):
            self._succeeds("stop", self.rng.choice(live))
            self.done["runs stopped"] += 1

    def kill_daemon(self) -> None:
        (daemon := self.driver.daemon()).kill()
        while daemon.is_running() and daemon.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.01)
        self.done["daemons killed"] += 1

    def stall_reader(self) -> None:
        """Start a `logs -f` or a foreground run, and never read its output."""
        if self.full_until or len(self.stalled) > 3:
            return
        chatty = "yes | head -c 300k; sleep 1"
        if self.rng.random() < 0.5:
            self.accepted.append(run := self.driver.submit(chatty))
            words = ["logs", "-f", run]
        else:
            words = ["run", "--hold", "port", "--timeout", "3s", "--", "sh", "-c", chatty]
        place, pipes = self.driver.place, {"stdin": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        reader = subprocess.Popen([SUPERVISOR, *words], cwd=place.work, env=place.env, stdout=subprocess.PIPE, **pipes)
        self.stalled.append((time.monotonic() + 20, reader))
        self.done["stalled readers"] += 1

    def fill_disk(self) -> None:
        """Nearly fill the disk. `advance` fills the rest in steps, so that it can run out at any point of a run."""
        if self.full_until:
            return
        self.full_until = time.monotonic() + self.rng.uniform(3, 10)
        with open(self.home.path / "filler", "wb", 0) as filler, contextlib.suppress(OSError):
            room = psutil.disk_usage(str(self.home.path)).free - self.rng.randrange(1 << 20)
            os.posix_fallocate(filler.fileno(), 0, room)
        self.done["full disks"] += 1

    def advance(self, *, last: bool = False) -> None:
        if self.full_until:
            with contextlib.suppress(OSError), open(self.home.path / "filler", "ab", 0) as filler:
                filler.write(bytes(self.rng.randrange(300_000)))
            if last or time.monotonic() > self.full_until:
                (self.home.path / "filler").unlink()
                self.full_until = 0.0
        for until, reader in list(self.stalled):
            if (last or time.monotonic() > until) and reader.stdout:
                reader.stdout.close()
                if last:
                    reader.wait(120)
                if reader.poll() is not None:
                    self.stalled.remove((until, reader))

    def processes(self) -> list[psutil.Process]:
        """Return the test's processes, found by the state folder or the run in their environment."""
        runs, found = set(self.home.run_ids()), []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                environ = process.environ()
                if environ.get("SUPERVISOR_HOME") == str(self.home.path) or environ.get("SUPERVISOR_RUN") in runs:
                    found.append(process)
        return found


def _is_job(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return "supervisor.daemon.starting" in process.cmdline() and "reap" not in process.cmdline()
    return False


def run_soak(soak: SoakTest, seconds: float) -> list[tuple[int, float, int]]:
    """Run the test. Return samples of the daemon's pid, megabytes and descriptors, from after the last kill."""
    began, samples = time.monotonic(), []
    actions = {soak.submit: 40, soak.kill_run: 3, soak.stop_run: 2, soak.stall_reader: 2, soak.fill_disk: 1}
    actions[soak.finish_copy] = 10
    while (share := (time.monotonic() - began) / seconds) < 1:
        weights = actions | ({soak.kill_daemon: 3} if share < 1 / 3 else {})
        soak.rng.choices(list(weights), list(weights.values()))[0]()
        soak.advance()
        daemon = soak.driver.daemon()
        if share > 0.4:
            samples.append((daemon.pid, daemon.memory_info().rss / 1e6, daemon.num_fds()))
    soak.advance(last=True)
    soak.driver.drain()
    for _ in list(soak.copies):
        soak.finish_copy()
    return samples


def checks(soak: SoakTest, samples: list[tuple[int, float, int]]) -> Iterator[tuple[bool, str]]:
    driver, home = soak.driver, soak.home
    outcomes = Counter(map(driver.outcome, runs := home.run_ids()))
    yield not any(name.startswith("NOT") for name in outcomes), f"{len(runs):,} journals verify: {dict(outcomes)}"
    lost = set(soak.accepted) - set(runs)
    yield not lost, f"{len(soak.accepted):,} jobs were accepted; {len(lost)} have no record {sorted(lost) or ''}"
    began = Counter((driver.place.base / "began/all").read_text().split())
    yield max(began.values()) == 1, f"{len(began):,} agents began; {sum(n > 1 for n in began.values())} more than once"
    logged = {path.name: path.read_text().splitlines() for path in (driver.place.base / "began").iterdir()}
    shared, overbooked = len(logged.get("shared", ())), logged.get("overbooked", [])
    yield not overbooked, f"{shared} jobs joined another on the card; {len(overbooked)} had no room {overbooked or ''}"
    wrong = [run for run in runs if soak.files_of(run) != COPY_FILES * (run in soak.applied)]
    yield not wrong, f"{len(soak.applied)} copies were applied; {len(wrong)} runs have the wrong files {wrong or ''}"
    lacking = [run for run in soak.reviews_accepted if not load_acceptance(home.run(run))]
    yield not lacking, f"{len(soak.reviews_accepted)} reviews were accepted; {len(lacking)} lack their acceptance"
    kept = [*home.copies.glob("[!.]*"), *home.transaction_ids()]
    yield not kept, f"{len(kept)} copies and unfinished applies are left {kept[:3] or ''}"
    yield not soak.faults, f"{len(soak.faults)} commands failed without cause {soak.faults[:3] or ''}"
    logs = [*home.queue.glob("*.log*"), *driver.place.base.glob("daemon.log")]
    faults = [line for log in logs for line in log.read_text().splitlines() if "Traceback" in line or "a fault" in line]
    yield not faults, f"{len(faults)} faults in the logs {faults[:3] or ''}"

    time.sleep(6)  # The daemon tidies every five seconds.
    holds = json.loads(driver.cli("holds", "--json"))
    held = [row["resource"] for row in holds["resources"] if row["state"] != "free"]
    yield not held and not holds["queue"], f"{len(held)} holds are left, and {len(holds['queue'])} waiters"
    daemon = driver.daemon()
    left = [process for process in {*soak.processes(), *daemon.children()} if process != daemon]
    yield not left, f"{len(left)} processes are left {left or ''}"
    rows = [
        *JobQueue(home).list_jobs(),
        *home.queue.glob("turns/[!.]*"),
        *home.queue.glob("damaged*"),
        *home.pending.iterdir(),
    ]
    yield not rows, f"{len(rows)} rows and files are left in the queue {rows[:3] or ''}"
    keeping = [path for path in home.path.rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()]
    yield not keeping, f"{len(keeping)} files hold a job's secret {keeping[:3] or ''}"

    pids, memory, fds = zip(*samples, strict=True)
    yield set(pids) == {daemon.pid}, f"{len(set(pids))} daemon served the last 60% of the time"
    quarter = max(1, len(samples) // 4)
    for name, values, max_growth in (("MB", memory, GROWTH_MB), ("descriptors", fds, GROWTH_FDS)):
        early, late = statistics.median(values[:quarter]), statistics.median(values[-quarter:])
        yield (
            late - early <= max_growth,
            f"its {name}: {early:.1f} early in that, {late:.1f} late, {max(values):.1f} at most",
        )


def add_fake_gpu(place: Workspace, folder: Path) -> None:
    subprocess.run(["gcc", "-shared", "-fPIC", "-w", FAKE_DRIVER, "-o", folder / "libnvidia-ml.so.1"], check=True)
    (folder / "libcuda.so.1").symlink_to("libnvidia-ml.so.1")
    (folder / "count").write_text("1")
    place.env |= {"LD_LIBRARY_PATH": str(folder), "FAKE_GPUS": str(folder)}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    if not os.environ.get("ENDURANCE_IN_NAMESPACE"):
        argv = ["unshare", "-Urm", sys.executable, *sys.argv]
        return subprocess.run(argv, env=os.environ | {"ENDURANCE_IN_NAMESPACE": "1"}, check=False).returncode

    with scratch_workspaces() as fresh, contextlib.ExitStack() as stack:
        place = next(fresh)
        # In here we are user 0, and must not meet the real root's temp folder.
        place.env |= {"TMPDIR": str(place.base), "A_TOKEN": SECRET}
        for name in ("state", "began", "project", "gpus"):
            (place.base / name).mkdir()
        (place.base / "project/start").write_text("start\n")
        add_fake_gpu(place, place.base / "gpus")
        state = str(place.base / "state")
        subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={DISK},mode=700", "none", state], check=True)
        stack.callback(subprocess.run, ["umount", "-l", state], check=True)
        soak = SoakTest(stack.enter_context(closing(QueueDriver(place))), random.Random(args.seed))
        results = list(checks(soak, run_soak(soak, 60 * args.minutes)))
    print(f"{machine()}\n{args.minutes:g} minutes: {', '.join(f'{n} {what}' for what, n in sorted(soak.done.items()))}")
    for ok, message in results:
        print(f"  {'ok    ' if ok else 'FAILED'}  {message}")
    return not all(ok for ok, _ in results)


if __name__ == "__main__":
    sys.exit(main())
