"""Measure a private copy against `git worktree add`, and what it costs to keep a large file that a run deletes.

python benchmarks/copies.py [copy] [keep]
"""

import os
import shutil
import subprocess
import sys
import time

import workloads
from bench import SUPERVISOR, Workspace, machine, scratch_workspaces, spread

FILES, ROUNDS = 20_000, 5
ENVIRONMENT_FILES, ENVIRONMENT_FILE_BYTES = 10_000, 100_000
SHARDS, SHARD_BYTES = 50, 10**9
COPY_ALONE = """
import sys, time
from pathlib import Path
from supervisor.copies.private import PrivateCopy
from supervisor.runner.request import prepare
from supervisor.runner.submission import Submission
from supervisor.settings import load_settings
request = prepare(Submission(["true"]), load_settings())
began = time.perf_counter()
PrivateCopy.create(request.confinement, request.home)
print(time.perf_counter() - began)
"""
# It answers as bubblewrap before 0.11 does.
OLD_BUBBLEWRAP = '#!/bin/sh\ncase "$*" in *--overlay-src*) echo "Unknown option" >&2; exit 1;; esac\nexec {} "$@"\n'


def allocate(path: os.PathLike[str], size: int) -> None:
    with open(path, "wb") as file:
        os.posix_fallocate(file.fileno(), 0, size)


def megabytes(folder: os.PathLike[str]) -> int:
    return int(subprocess.check_output(["du", "-sm", folder]).split()[0])


def copy(place: Workspace) -> None:
    workloads.fill(place, FILES, size=1000)
    (place.work / ".gitignore").write_text(".venv/\ndata/\n")
    place.commit()
    for folder, count, size in ((".venv", ENVIRONMENT_FILES, ENVIRONMENT_FILE_BYTES), ("data", SHARDS, SHARD_BYTES)):
        (place.work / folder).mkdir()
        for number in range(count):
            allocate(place.work / folder / str(number), size)
    print(f"the first run, which hashes the data set: {place.time(SUPERVISOR, 'run', '--', 'true').seconds:.1f} s")
    old = place.new_folder() / "bwrap"
    old.write_text(OLD_BUBBLEWRAP.format(shutil.which("bwrap")))
    old.chmod(0o755)

    def without_overlays() -> float:
        return place.time("env", f"PATH={old.parent}:{place.env['PATH']}", SUPERVISOR, "run", "--copy", "--", "true")[0]

    ways = {
        "git worktree add": lambda: place.time("git", "worktree", "add", "--detach", str(place.new_folder()))[0],
        "making the copy": lambda: float(
            subprocess.check_output([sys.executable, "-c", COPY_ALONE], cwd=place.work, env=place.env)
        ),
        "run -- true": lambda: place.time(SUPERVISOR, "run", "--", "true")[0],
        "run --copy -- true": lambda: place.time(SUPERVISOR, "run", "--copy", "--", "true")[0],
        "the same, without overlays": without_overlays,
    }
    times: dict[str, list[float]] = {name: [] for name in ways}
    for _ in range(ROUNDS):
        for name, way in ways.items():
            os.sync()
            times[name].append(way())
    for name, seconds in times.items():
        print(f"{name:28} {spread(seconds)} s")
    print(f"a copy takes {megabytes(next((place.base / 'state/copies').iterdir()))} MB")


def keep(place: Workspace) -> None:
    for name in ("data.bin", "node_modules/data.bin"):
        (place.work / name).parent.mkdir(exist_ok=True)
        allocate(place.work / name, 4 * 10**9)
        script = (
            f"import os, time; began = time.perf_counter(); os.unlink({name!r}); print(time.perf_counter() - began)"
        )
        done = subprocess.run(
            [SUPERVISOR, "run", "--", sys.executable, "-c", script], cwd=place.work, env=place.env, capture_output=True
        )
        began = time.perf_counter()
        place.time(SUPERVISOR, "restore")
        print(f"{name}, 4 GB: kept in {float(done.stdout):.3f} s, restored in {time.perf_counter() - began:.1f} s")
        (place.work / name).unlink()


if __name__ == "__main__":
    print(machine())
    with scratch_workspaces() as workspaces:
        for measure in (keep, copy):
            if measure.__name__ in sys.argv[1:] or len(sys.argv) == 1:
                measure(next(workspaces))
