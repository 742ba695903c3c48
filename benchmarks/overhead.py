"""What recording costs: each load run bare and supervised in turn, with start-up subtracted from both.

python benchmarks/overhead.py [--pairs N] [--scale N] [LOAD]...
"""

import argparse
import os
import random
import statistics
from collections.abc import Iterator

from bench import SUPERVISOR, Place, machine, places, spread

RUN = (SUPERVISOR, "run", "--")
MEMORY_TARGET_MB = 150
# name: (what it is, how many, the body of a shell loop over $i, the target)
LOADS = {
    "cpu": ("turns of a CPU loop", 1_000_000, ":", 1.05),
    "execs": ("execs", 1000, "/bin/true", 1.6),
    "files": ("new files", 5000, 'echo "x$i" > f$i', 6),
}
SNAPSHOT_FILES, SNAPSHOT_FILE_BYTES, SNAPSHOT_TARGET = 20_000, 10_000, 1.0


def start_up(place: Place, prefix: tuple[str, ...]) -> float:
    return statistics.median(place.time(*prefix, "sh", "-c", ":").seconds for _ in range(3))


def loop_pair(fresh: Iterator[Place], count: int, body: str) -> tuple[float, float, float]:
    script = f"i=0; while [ $i -lt {count} ]; do {body}; i=$((i+1)); done"
    seconds = []
    for prefix in ((), RUN):
        place = next(fresh)
        os.sync()
        idle = start_up(place, prefix)
        cost = place.time(*prefix, "sh", "-c", script)
        seconds.append(cost.seconds - idle)
    return seconds[0], seconds[1], cost.peak_mb


def snapshot_pair(fresh: Iterator[Place], count: int) -> tuple[float, float, float]:
    place, rng = next(fresh), random.Random(1)
    idle = start_up(place, RUN)
    for number in range(count):
        (folder := place.work / f"d{number // 100}").mkdir(exist_ok=True)
        (folder / f"f{number}").write_text(rng.randbytes(SNAPSHOT_FILE_BYTES // 2).hex())
    os.sync()
    ours = place.time(*RUN, "sh", "-c", ":")
    place.time("git", "init", "-q")
    return place.time("git", "add", "-A").seconds, ours.seconds - idle, ours.peak_mb


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("loads", nargs="*", default=[*LOADS, "snapshot"])
    parser.add_argument("--pairs", type=int, default=9)
    parser.add_argument("--scale", type=int, default=1)
    options = parser.parse_args()
    print(f"{machine()}; medians of {options.pairs} pairs\n")
    print(f"{'load':34}{'other':>8}{'ours':>8}  {'ratio':22}{'target':>6}{'peak MB':>9}")
    with places() as fresh:
        for name in options.loads:
            what, count, body, target = LOADS.get(name, ("files, to git add -A", SNAPSHOT_FILES, "", SNAPSHOT_TARGET))
            count *= options.scale
            pairs = [
                loop_pair(fresh, count, body) if body else snapshot_pair(fresh, count) for _ in range(options.pairs)
            ]
            other, ours, _ = (statistics.median(column) for column in zip(*pairs, strict=True))
            ratios, peak = [pair[1] / pair[0] for pair in pairs], max(pair[2] for pair in pairs)
            met = statistics.median(ratios) <= target and peak < MEMORY_TARGET_MB * options.scale
            print(
                f"{f'{count:,} {what}':34}{other:7.2f}s{ours:7.2f}s  {spread(ratios):22}{target:6}{peak:9.0f}"
                f"  {'met' if met else 'MISSED'}",
                flush=True,
            )
        print(f"\nstart-up: {start_up(next(fresh), RUN):.2f}s")


if __name__ == "__main__":
    main()
