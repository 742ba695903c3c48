"""Measure supervisor's overhead against its targets and its peers. Each workload runs in turn under every tool.

python benchmarks/speed.py [--pairs N] [--alone] [--listener] [--docker] [LOAD]...

The fine-tune and torchrun need FINETUNE_PYTHON, a Python with torch. --docker starts an engine, which needs root.
"""

import argparse
import contextlib
import os
import statistics
import sys
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import NamedTuple

import peers
import workloads
from bench import SUPERVISOR, Cost, Unavailable, Workspace, machine, scratch_workspaces, spread
from long_journal import long_run
from peers import Wrap

FILES, ENTRIES, CHECKPOINT_BYTES = 20_000, 1_000_000, 4_000_000_000
ONLY_PARSING = "import json, sys\nfor line in open(sys.argv[1]): json.loads(line)"
# The agent moves a checkpoint into place, and goes on running commands while it is hashed.
BUSY_AGENT = """
import os, subprocess, time
longest, last = 0, time.monotonic()
os.rename("node_modules/checkpoint", "checkpoint")
for _ in range(300):
    subprocess.run("true")
    longest, last = max(longest, time.monotonic() - last), time.monotonic()
    time.sleep(0.005)
open("longest", "w").write(str(longest))
"""

Round = dict[str, Cost]  # Keyed by tool. The baseline has the key "".
Rounds = Callable[[Iterator[Workspace], dict[str, Wrap]], Iterator[Round]]


class Workload(NamedTuple):
    title: str
    against: str
    target: float | None
    rounds: Rounds
    with_peers: bool = False


def start_up(place: Workspace, wrap: Wrap) -> float:
    return statistics.median(place.time(*wrap(place, ["true"])).seconds for _ in range(3))


def net(place: Workspace, wrap: Wrap, argv: list[str], idle: float) -> Cost:
    os.sync()
    cost = place.time(*wrap(place, argv))
    return cost._replace(seconds=cost.seconds - idle)


def commands(
    prepare: Callable[[Workspace], list[str]], fresh: Iterator[Workspace], tools: dict[str, Wrap]
) -> Iterator[Round]:
    def measure(wrap: Wrap) -> Cost:
        argv = prepare(place := next(fresh))
        return net(place, wrap, argv, start_up(place, wrap))

    while True:
        yield {name: measure(wrap) for name, wrap in ({"": peers.bare} | tools).items()}


def starts(fresh: Iterator[Workspace], tools: dict[str, Wrap]) -> Iterator[Round]:
    workloads.fill(place := next(fresh), 10)
    place.commit()
    tools = {"": peers.sandbox_runtime} | tools
    while True:
        yield {name: Cost(start_up(place, wrap), 0) for name, wrap in tools.items()}


def first_snapshots(fresh: Iterator[Workspace], tools: dict[str, Wrap]) -> Iterator[Round]:
    workloads.fill(full := next(fresh), FILES)
    while True:
        found = {}
        for name, wrap in _snapshotting(tools).items():
            idle = start_up(place := next(fresh), wrap)
            place.work = full.work
            found[name] = net(place, wrap, ["true"], idle)
        git = ["git", f"--git-dir={full.new_folder()}", "--work-tree=."]
        full.time(*git, "init", "-q")
        yield found | {"": net(full, peers.bare, [*git, "add", "-A"], 0)}


def later_runs(fresh: Iterator[Workspace], tools: dict[str, Wrap]) -> Iterator[Round]:
    place, empty, tools = next(fresh), next(fresh), _snapshotting(tools)
    empty.commit()
    workloads.fill(place, FILES)
    place.commit()
    for name in tools.keys() - peers.PEERS.keys():
        start_up(place, tools[name])
    while True:
        # Start-up takes longer than the scans, so it is measured anew in each round.
        found = {name: net(place, wrap, ["true"], start_up(empty, wrap)) for name, wrap in tools.items()}
        yield found | {"": net(place, peers.bare, ["git", "status"], 0)}


def _snapshotting(tools: dict[str, Wrap]) -> dict[str, Wrap]:
    return {name: wrap for name, wrap in tools.items() if name not in peers.PEERS or name in ("nono-py", "in-toto")}


def checkpoints(fresh: Iterator[Workspace], _: dict[str, Wrap]) -> Iterator[Round]:
    idle = start_up(place := next(fresh), peers.supervisor)
    (ignored := place.work / "node_modules").mkdir()
    with open(ignored / "checkpoint", "wb") as file:
        block = os.urandom(CHECKPOINT_BYTES // 1000)
        file.writelines(block for _ in range(1000))
    place.time(SUPERVISOR, "run", "--", sys.executable, "-c", BUSY_AGENT)
    waited = float((place.work / "longest").read_text())
    print(f"(while the checkpoint was hashed, the agent's slowest command took {1000 * waited:.0f} ms)")
    while True:
        (place.work / "checkpoint").rename(ignored / "checkpoint")
        other = place.time("openssl", "dgst", "-sha256", "node_modules/checkpoint")
        yield {"": other, "supervisor": net(place, peers.supervisor, ["mv", "node_modules/checkpoint", "."], idle)}


def verifying(fresh: Iterator[Workspace], _: dict[str, Wrap]) -> Iterator[Round]:
    run = long_run(place := next(fresh), ENTRIES)
    while True:
        other = place.time(sys.executable, "-c", ONLY_PARSING, str(run / "journal.jsonl"))
        yield {"": other, "supervisor": place.time(SUPERVISOR, "verify", str(run))}


LOADS = {
    "start": Workload("start-up, run -- true", "sandbox-runtime", 0.8, starts, True),
    "suite": Workload("a real test suite", "bare", 1.03, partial(commands, workloads.suite)),
    "finetune": Workload("the fine-tune example", "bare", 1.03, partial(commands, workloads.fine_tune)),
    "torchrun": Workload("torchrun, two ranks on gloo", "bare", 1.05, partial(commands, workloads.torchrun)),
    "agent": Workload("Claude Code and a mock", "bare", 1.05, partial(commands, workloads.agent)),
    "pip": Workload("pip install", "bare", 1.2, partial(commands, workloads.pip_install)),
    "npm": Workload("npm install", "bare", 1.15, partial(commands, workloads.npm_install)),
    "execs": Workload("1,000 execs", "bare", 1.3, partial(commands, workloads.execs), True),
    "files": Workload("5,000 new files", "bare", 2.2, partial(commands, workloads.new_files), True),
    "first": Workload("snapshot, 20,000 files", "git add -A", 0.5, first_snapshots, True),
    "later": Workload("that tree again", "git status", 4, later_runs, True),
    "hash": Workload("a 4 GB checkpoint", "openssl dgst", 1.2, checkpoints),
    "verify": Workload("verify, a million entries", "json.loads", 3, verifying),
    "reads": Workload("the suite, with reads", "bare", None, partial(commands, workloads.suite_with_reads)),
    "search": Workload("grep 5,000 files, with reads", "bare", 3, partial(commands, workloads.search_with_reads)),
}


def ratios(rounds: list[Round], tool: str) -> list[float]:
    return [found[tool].seconds / found[""].seconds for found in rounds]


def row(load: Workload, rounds: list[Round], tool: str) -> str:
    other, ours = (statistics.median(found[name].seconds for found in rounds) for name in ("", tool))
    peak, times = max(found[tool].peak_mb for found in rounds), ratios(rounds, tool)
    target = None if tool in peers.PEERS else load.target
    figures = f"{other:6.2f}s{ours:7.2f}s  {spread(times):25}{target or '':6}{f'{peak:.0f}' if peak else '':>5}"
    met = "" if target is None else "met" if statistics.median(times) <= target else "MISSED"
    return f"{load.title:30}{tool:19}{load.against:16}{figures}  {met}"


def measure(load: Workload, tools: dict[str, Wrap], pairs: int) -> None:
    try:
        with scratch_workspaces() as fresh:
            rounds = list(islice(load.rounds(fresh, tools), pairs))
    except Unavailable as why:
        print(f"{load.title:30}not run: {why}")
        return
    for tool in filter(rounds[0].__contains__, tools):
        print(row(load, rounds, tool), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("loads", nargs="*", default=list(LOADS), metavar="LOAD", help=", ".join(LOADS))
    parser.add_argument("--pairs", type=int, default=5)
    parser.add_argument("--alone", action="store_true", help="leave the peers out")
    parser.add_argument("--listener", action="store_true", help="also as on Linux 6.8, where the listener guards")
    parser.add_argument("--docker", action="store_true", help="also in a container, with the host's programs")
    options = parser.parse_args()
    if unknown := [name for name in options.loads if name not in LOADS]:
        parser.error(f"there is no load {unknown[0]}. Choose from: {', '.join(LOADS)}")
    loads = [LOADS[name] for name in options.loads]
    if LOADS["start"] in loads or (not options.alone and any(load.with_peers for load in loads)):
        peers.install()
    print(f"{machine()}; medians of {options.pairs} pairs\n")
    print(f"{'load':30}{'under':19}{'against':16}{'other':>7}{'its':>8}  {'ratio':25}{'target':>6}{'MB':>5}")
    ours: dict[str, Wrap] = {"supervisor": peers.supervisor}
    with contextlib.ExitStack() as stack:
        if options.listener:
            ours["with the listener"] = peers.with_listener
        if options.docker:
            ours["in Docker"] = stack.enter_context(peers.in_docker())
        for load in loads:
            measure(load, ours | (peers.PEERS if load.with_peers and not options.alone else {}), options.pairs)


if __name__ == "__main__":
    main()
