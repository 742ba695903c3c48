"""Kill `apply` at random moments, and see what the workspace is like once the next command has run.

python benchmarks/apply.py [KILLS] [SEED]

Each command is forked from this process, which has imported supervisor, so that no kill is spent on Python's start.
Half of the kills are spread over the whole command, and half over the part that changes the workspace and the copy.
"""

import os
import random
import signal
import stat
import subprocess
import sys
import time
from collections import Counter
from hashlib import sha256
from importlib import import_module

from bench import SUPERVISOR, Workspace, machine, scratch_workspaces

from supervisor.cli.main import dispatch

FILES = 30
AGENT = """
set -e
sed -i s/^1$/one/ src/*; git rm -qr old; git -c user.name=a -c user.email=a commit -qam work; git tag done
mkdir -p new/empty; echo 1 > new/file; ln -s file new/link; chmod +x src/0; echo 2 > env/lib; echo 1 > env/added
head -c 9M /dev/zero > model.pt
"""


def prepare(place: Workspace) -> None:
    """Leave a run's copy, and a workspace that has moved on: a commit, a staged edit and an unstaged one."""
    for name in (*(f"src/{number}" for number in range(FILES)), "old/a", "old/b", "env/lib"):
        (place.work / name).parent.mkdir(exist_ok=True)
        (place.work / name).write_text("".join(f"{line}\n" for line in range(1, 10)))
    (place.work / ".gitignore").write_text("env/\n")
    (policy := place.base / "policy.toml").write_text('record.ignore = ["env/"]')
    place.commit()
    place.time(SUPERVISOR, "run", "--copy", "--policy", str(policy), "--", "sh", "-c", AGENT)
    edits = "sed -i s/^5$/five/ src/1; git -c user.name=u -c user.email=u commit -qam mine; "
    place.time("sh", "-c", edits + "echo staged >> src/2; git add src/2; echo unstaged >> src/3")


def describe(place: Workspace) -> object:
    """Return all that a user would see of the workspace and its repository."""
    files = {}
    for path in place.work.rglob("*"):
        name, mode = path.relative_to(place.work), path.lstat().st_mode
        if name.parts[0] != ".git" or name.name.endswith(".lock") or name.name.startswith(".supervisor"):
            content = os.readlink(path) if stat.S_ISLNK(mode) else stat.S_ISREG(mode) and path.read_bytes()
            files[name] = mode, sha256(content).digest() if isinstance(content, bytes) else content
    git = "git log --format='%T %s' --first-parent; git tag; git ls-files -s; git fsck --no-dangling 2>&1"
    return files, subprocess.run(
        git, shell=True, cwd=place.work, env=place.env, capture_output=True, check=False
    ).stdout


def fork(place: Workspace, *arguments: str) -> int:
    if (pid := os.fork()) == 0:
        try:
            os.chdir(place.work)
            os.environ.clear()
            os.environ.update(place.env)
            for fd in (1, 2):
                os.dup2(os.open(os.devnull, os.O_WRONLY), fd)
            os._exit(dispatch(list(arguments)))
        finally:
            os._exit(1)
    return pid


def wait_for_changes(place: Workspace, pid: int) -> None:
    """Return when an apply begins to change the workspace, or has ended."""
    while not (any(place.base.glob("state/transactions/undo-*")) or has_ended(pid)):
        time.sleep(0.0005)


def has_ended(pid: int) -> bool:
    return os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None


def main(kills: int = 100, seed: int = 1) -> int:
    for module in ("cli.apply", "cli.jobs", "cli.show", "cli.render", "api.recheck", "verdict.verify"):
        import_module(f"supervisor.{module}")
    chance, counts = random.Random(seed), Counter[str]()
    with scratch_workspaces() as places:
        prepare(place := next(places))
        saved, before = next(places).base / "saved", describe(place)
        subprocess.run(["cp", "-a", place.base, saved], check=True)
        began, pid = time.monotonic(), fork(place, "apply", "--force")
        wait_for_changes(place, pid)
        changing = time.monotonic()
        if os.waitpid(pid, 0)[1]:
            sys.exit("apply failed without a kill")
        ended, merged = time.monotonic(), describe(place)

        while counts["killed"] < kills:
            subprocess.run(["sh", "-c", 'rm -rf "$1" && cp -a "$0" "$1"', saved, place.base], check=True)
            pid, is_aimed = fork(place, "apply", "--force"), counts["killed"] % 2
            if is_aimed:
                wait_for_changes(place, pid)
            time.sleep(chance.uniform(0, ended - (changing if is_aimed else began)))
            os.kill(pid, signal.SIGKILL)
            if os.waitpid(pid, 0)[1] != signal.SIGKILL:
                continue
            counts["killed"] += 1
            counts["half changed before the next command"] += describe(place) not in (before, merged)
            os.waitpid(fork(place, "show"), 0)
            found = describe(place)
            counts["then as it was" if found == before else "then merged" if found == merged else "BROKEN"] += 1
            os.waitpid(fork(place, "apply", "--force"), 0)
            counts["merged by a second apply" if describe(place) == merged else "BROKEN"] += 1
    print(machine())
    print(f"an apply took {ended - began:.2f} s, of which {ended - changing:.2f} s from its first change")
    for name, count in counts.items():
        print(f"{count:5}  {name}")
    return bool(counts["BROKEN"])


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
