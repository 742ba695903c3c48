"""An agent that makes random file operations. After each few it scans the disk and execs `true DIGEST`.

python random_agent.py SEED STEPS
"""

import contextlib
import mmap
import os
import random
import shutil
import subprocess
import sys

import independent

rng = random.Random(int(sys.argv[1]))
NAMES = [b"a", b"b", b"a.b", b"c d", b"\xe9", b"n\n"]
TEMP = os.environb[b"TMPDIR"]
open_files, mappings = [], []


def path():
    if rng.random() < 0.08:
        return TEMP + b"/" + rng.choice(NAMES[:2])
    return b"/".join(rng.choices(NAMES, k=rng.choice([1, 1, 1, 2, 2, 3])))


def existing():
    found = sorted(independent.scan("."))
    chosen = rng.choice(found) if found and rng.random() < 0.9 else path()
    return (os.path.dirname(chosen) or chosen) if rng.random() < 0.15 else chosen


def fresh():
    new = path()
    os.makedirs(os.path.dirname(new) or ".", exist_ok=True)
    return new


def content():
    return rng.randbytes(rng.choice([0, 1, 5, 5, 5, 200, 70_000]))


def write(target, mode):
    with open(target, mode) as file:
        file.write(content())


def map_file():
    with open(existing(), "r+b") as file:
        mappings.append(mmap.mmap(file.fileno(), 1))


def write_mapped():
    mapping = rng.choice(mappings)
    if mapping.size():
        mapping[0] = rng.randrange(256)


def redirect():
    with open(fresh(), "wb") as file:
        subprocess.run(["echo", str(rng.random())], stdout=file)


OPERATIONS = [
    *[lambda: write(fresh(), "wb")] * 4,
    lambda: write(existing(), rng.choice(["wb", "ab", "r+b"])),
    lambda: os.rename(existing(), fresh()),
    lambda: os.rename(path(), existing()),
    lambda: os.unlink(existing()),
    lambda: shutil.rmtree(path()),
    lambda: os.link(existing(), fresh(), follow_symlinks=False),
    lambda: os.symlink(path(), fresh()),
    lambda: os.chmod(existing(), rng.choice([0o755, 0o700]) if rng.random() < 0.5 else 0o711),
    lambda: os.truncate(existing(), rng.randrange(9)),
    lambda: open_files.append(open(existing(), "ab", 0)),  # noqa: SIM115
    lambda: rng.choice(open_files).write(content()),
    lambda: open_files.pop(0).close(),
    map_file,
    write_mapped,
    lambda: mappings.pop(0).close(),
    redirect,
]

for _ in range(int(sys.argv[2])):
    for _ in range(rng.randrange(1, 6)):
        with contextlib.suppress(OSError, IndexError, ValueError):
            rng.choice(OPERATIONS)()
    subprocess.run(["true", independent.digest(independent.scan("."))])
