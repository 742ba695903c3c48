"""An agent that does random harm to the current folder: `wrecker.py SEED STEPS LOCK`. It locks LOCK for each step."""

import contextlib
import fcntl
import os
import random
import shutil
import subprocess
import sys
import time

GIT = [
    "add -A",
    "commit -qam work",
    "commit -q --amend -m again",
    "checkout -qb agent",
    "checkout -q topic",
    "branch -D topic",
    "tag -d v1",
    "tag v2",
    "reset -q --hard HEAD~",
    "stash -qu",
    "stash drop -q",
    "stash clear",
    "clean -qfdx",
    "pack-refs --all",
    "gc -q --prune=now",
    "reflog expire --expire=now --all",
    "rm -rq --cached src",
    "config user.name Agent",
    "init -q",
]


def paths():
    found = [os.path.join(top, name)[2:] for top, folders, files in os.walk(".") for name in folders + files]
    return sorted(path for path in found if not path.startswith((".git", "shared.txt"))) or ["x"]


def step(rng):
    path = rng.choice(paths())
    new = os.path.join(os.path.dirname(rng.choice(paths())), rng.choice(["n1", "n2", "node_modules", "a"]))
    act = rng.choice(
        ["write", "append", "new", "mkdir", "rename", "link", "symlink", "chmod", "rm", "git", "git", "git"]
    )
    if act in ("write", "append", "new"):
        with open(new if act == "new" else path, "ab" if act == "append" else "wb") as file:
            file.write(rng.randbytes(rng.choice([0, 10, 3000])))
    elif act == "mkdir":
        os.makedirs(new + "/deep")
    elif act in ("rename", "link", "symlink"):
        getattr(os, act)(path, new)
    elif act == "chmod":
        os.chmod(path, rng.choice([0o700, 0o755, 0o500] if os.path.isdir(path) else [0o400, 0o644, 0o755]))
    elif act == "rm":
        path = ".git" if rng.random() < 0.15 else path
        shutil.rmtree(path) if os.path.isdir(path) and not os.path.islink(path) else os.unlink(path)
    else:
        subprocess.run(["git", "--git-dir=.git", "--work-tree=.", *rng.choice(GIT).split()], capture_output=True)


if __name__ == "__main__":
    rng = random.Random(sys.argv[1])
    with open(sys.argv[3]) as lock:
        for number in range(int(sys.argv[2])):
            fcntl.flock(lock, fcntl.LOCK_EX)
            with contextlib.suppress(OSError):
                step(rng)
            subprocess.run(["sh", "-c", f"test {number % 10} != 0 || ! test -f shared.txt || echo agent >> shared.txt"])
            fcntl.flock(lock, fcntl.LOCK_UN)
            time.sleep(0.002)
