"""Measure time, memory and store size at the usual size and at ten times it, less the cost of start-up.

python benchmarks/scale.py [files] [entries] [commands] [--rows N]

With --rows, only the first N rows of each kind are measured: `files --rows 2` leaves out `replay --to`.
"""

import argparse
import os
from collections.abc import Callable, Iterator
from itertools import islice
from typing import NamedTuple

import workloads
from bench import SUPERVISOR, Workspace, machine, scratch_workspaces
from long_journal import long_run

LOG_LINE = "step $i of a long job, with a loss of 0.$i and a rate of 0.000$i, all is well"
NOISE_MB = 5


class Figures(NamedTuple):
    what: str
    seconds: float
    peak_mb: float
    stored_mb: float


def measured(place: Workspace, what: str, *arguments: str) -> Figures:
    def stored() -> int:
        return sum(path.stat().st_size for path in (place.base / "state").rglob("*") if path.is_file())

    os.sync()
    before, cost = stored(), place.time(SUPERVISOR, *arguments)
    return Figures(what, *cost, (stored() - before) / 1e6)


def files(place: Workspace, count: int) -> Iterator[Figures]:
    workloads.fill(place, count, size=1000)
    yield measured(place, "first snapshot", "run", "--", "true")
    yield measured(place, "later run", "run", "--", "true")
    yield measured(place, "replay --to", "replay", "last", "--to", str(place.base / "tree"))


def entries(place: Workspace, count: int) -> Iterator[Figures]:
    run = str(long_run(place, max(count, 1000)))
    yield measured(place, "verify", "verify", run)
    yield measured(place, "show", "show", run)
    yield measured(place, "receipt", "receipt", run, "-o", str(place.base / "receipt"))


def commands(place: Workspace, count: int) -> Iterator[Figures]:
    yield measured(place, "run", "run", "--", *workloads.loop(count, f'/bin/echo "{LOG_LINE}" >> log'))
    yield measured(place, "replay", "replay", "last")


WORK: dict[str, tuple[Callable[[Workspace, int], Iterator[Figures]], int]] = {
    "files": (files, 20_000),
    "entries": (entries, 100_000),
    "commands": (commands, 1000),
}


def column(idle: float, usual: float, large: float, unit: str, noise: float) -> str:
    growth = (
        f"{(large - idle) / (usual - idle):.1f}x" if usual - idle > noise else "flat" if large - idle < noise else ""
    )
    return f"{usual:7.1f}{large:8.1f} {unit:3}{growth:>6}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("kinds", nargs="*", default=list(WORK))
    parser.add_argument("--rows", type=int)
    options = parser.parse_args()
    if unknown := set(options.kinds) - WORK.keys():
        parser.error(f"{unknown.pop()} is not one of {', '.join(WORK)}")
    print(f"{machine()}\n\n{'':35}{'time':>15}{'memory':>25}{'stored':>25}")
    for name in options.kinds:
        work, count = WORK[name]
        with scratch_workspaces() as fresh:
            sizes = (list(islice(work(next(fresh), n), options.rows)) for n in (1, count, 10 * count))
            for idle, usual, large in zip(*sizes, strict=True):
                time = column(idle.seconds, usual.seconds, large.seconds, "s", 0.1)
                memory = column(idle.peak_mb, usual.peak_mb, large.peak_mb, "MB", NOISE_MB)
                stored = column(idle.stored_mb, usual.stored_mb, large.stored_mb, "MB", 0.1)
                print(f"{f'{count:,} {name}: {usual.what}':35}{time}{memory}{stored}", flush=True)


if __name__ == "__main__":
    main()
