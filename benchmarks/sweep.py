"""Have two users run the sweep of docs/finetune.md on four fake cards, with real PyTorch on the CPU.

    python benchmarks/sweep.py PYTHON

PYTHON has PyTorch, and any user may run it. Run this as root: the two users exist only in its mount namespace.
Each queues three of the six jobs. One is stopped and resumed from its checkpoint, and one command names the best run.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
from support.guides import blocks_of
from support.holds import FakeGpus
from support.project import BIN, REPOSITORY, Project

UIDS = {"ana": 60001, "ben": 60002}
STOPPED, STEPS, DEADLINE = "lr-0.001", 300, 900
(SWEEP,) = (code for _, code in blocks_of("finetune.md") if "--detach" in code)
RATES = re.search(r"for lr in (.*);", SWEEP)[1]


class User:
    """Has their own home, project, state folder and daemon. Only the cards and the lock folder are shared."""

    def __init__(self, name: str, top: Path, env: dict[str, str], rates: list[str]):
        self.name, self.home, self.rates = name, top / name, rates
        self.env = env | {"HOME": str(self.home), "USER": name}
        self.home.mkdir()
        subprocess.run(["cp", "-R", REPOSITORY / "examples/finetune", self.home], check=True)
        subprocess.run(["chown", "-R", f"{UIDS[name]}:{UIDS[name]}", self.home], check=True)

    def type(self, script: str, *, quiet: bool = False, check: bool = True) -> str:
        who = {"user": UIDS[self.name], "group": UIDS[self.name], "extra_groups": []}
        where = {"cwd": self.home / "finetune", "env": self.env, "stdin": subprocess.DEVNULL}
        done = subprocess.run(["bash", "-ec", script], capture_output=True, text=True, **who, **where)
        if not quiet or (check and done.returncode):
            print(f"{self.name}$ {script.strip()}\n{done.stdout}{done.stderr}", flush=True)
        assert not check or done.returncode == 0
        return done.stdout

    def json(self, command: str):
        return json.loads(self.type(f"supervisor {command} --json", quiet=True))

    def wait_for_output(self, run: str, text: str) -> None:
        deadline = time.monotonic() + DEADLINE
        while text not in self.type(f"supervisor logs {run}", quiet=True, check=False):
            assert time.monotonic() < deadline, f"{run} never printed {text!r}"
            time.sleep(3)


def sweep(ana: User, ben: User) -> None:
    for user in (ana, ben):
        user.type("python -c 'import model; model.load_base()'")  # In place of downloading a base model.
    for user in (ana, ben):
        user.type(SWEEP.replace(RATES, " ".join(user.rates)))
    ben.type("supervisor holds")

    ana.wait_for_output(STOPPED, "step 25 of")
    ana.type(f"supervisor stop {STOPPED}")
    saved = int(re.search(r"stopped after step (\d+)", ana.type(f"supervisor logs {STOPPED}"))[1])
    ana.type(f"supervisor retry {STOPPED} && supervisor wait {STOPPED}")
    resumed = ana.type(f"supervisor logs {STOPPED}")
    assert 0 < saved < STEPS and f"resuming after step {saved}\n" in resumed and f"step {STEPS} of" in resumed

    losses, shared = {}, ana.home.parent
    for user in (ana, ben):
        for name in (f"lr-{rate}" for rate in user.rates):
            user.type(f"supervisor wait {name}", quiet=True, check=False)
            rows = Path(user.json(f"show {name}")["copy"], "out/metrics.jsonl").read_text().splitlines()
            assert json.loads(rows[-1])["step"] == STEPS
            losses[name] = json.loads(rows[-1])["eval_loss"]
    for rate in ben.rates:
        ben.type(f"supervisor export lr-{rate} -o {shared}/lr-{rate}.zip && chmod a+r {shared}/lr-{rate}.zip")
    ana.type(f"supervisor {(compare := f'compare --group sweep {shared}/*.zip')}")
    table = ana.json(compare)
    assert {run["run"]: run["name"] for run in table["runs"]}[table["best"]] == min(losses, key=losses.get)
    ana.type("supervisor usage")
    assert {row["user"] for row in ana.json("usage")["users"]} == set(UIDS)


def main(python: Path) -> None:
    with tempfile.TemporaryDirectory(dir="/var/tmp") as name:
        (top := Path(name)).chmod(0o1777)
        accounts = "".join(f"{user}:x:{uid}:{uid}::{top / user}:/bin/sh\n" for user, uid in UIDS.items())
        (top / "passwd").write_text(Path("/etc/passwd").read_text() + accounts)
        subprocess.run(["mount", "--bind", top / "passwd", "/etc/passwd"], check=True)
        FakeGpus(rig := Project(top / "rig"), 4)
        env = {key: rig.env[key] for key in ("LANG", "LD_LIBRARY_PATH", "FAKE_GPUS")}
        env["PATH"] = f"{python.parent}:{BIN}:/usr/bin:/bin"
        env |= {"SUPERVISOR_LOCK_DIR": str(top / "locks"), "SUPERVISOR_DASHBOARD": "off"}
        rates, began = RATES.split(), time.monotonic()
        users = User("ana", top, env, rates[:3]), User("ben", top, env, rates[3:])
        try:
            sweep(*users)
        finally:
            for user in users:
                user.type("supervisor stop --all --now; supervisor daemon --stop", quiet=True, check=False)
        print(f"The sweep took {time.monotonic() - began:.0f} s.")


if __name__ == "__main__":
    if len(sys.argv) < 2 or os.geteuid() != 0:
        sys.exit(__doc__)
    if sys.argv[2:] != ["--inside"]:
        os.execvp("unshare", ["unshare", "--mount", sys.executable, __file__, sys.argv[1], "--inside"])
    main(Path(sys.argv[1]).absolute())
