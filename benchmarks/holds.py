"""Whole and shared holds under contention and SIGKILL, and how quickly a hold passes to the next waiter.

The four GPUs are those of the tests' fake driver, which is built with gcc.

python benchmarks/holds.py [--contenders N] [--holds N] [--handovers N]
"""

import argparse
import ctypes
import os
import random
import signal
import statistics
import subprocess
import sys
import time
from collections import Counter, defaultdict
from itertools import pairwise
from pathlib import Path

from bench import REPOSITORY, SUPERVISOR, Workspace, machine, scratch_workspaces

from supervisor.holds.acquire import WaitOptions, acquire_resources
from supervisor.holds.lockfile import HolderLabel
from supervisor.holds.request import HoldRequest, resolve_hold_request
from supervisor.holds.status import FREE, ResourceInspector
from supervisor.limits import GIB
from supervisor.policy.schema import HoldPolicy
from supervisor.procfs import process_stat

CARD_GIB = 80
WHOLE = [{"gpus": 1}] * 4 + [{"gpus": 2}, {"gpu": "0,2"}, {"gpu": "2,0"}, {"gpus": 4}]
SHARED = [{"gpus": 1, "gpu_memory": size * GIB} for size in (8, 8, 8, 8, 20, 20, 20, 30, 30, 41, 70)] * 2
SHARED += [{"gpus": 2, "gpu_memory": 24 * GIB}, {"gpu": "1", "gpu_memory": 16 * GIB}]
LOST_AFTER_SECONDS = 60
HANDOVER_TARGET = 10


def load_fake_driver(base: Path) -> None:
    library, source = base / "libnvidia-ml.so.1", REPOSITORY / "tests/support/fake_driver.c"
    subprocess.run(["gcc", "-w", "-shared", "-fPIC", f"-Wl,-soname,{library.name}", "-o", library, source], check=True)
    (base / "count").write_text("4")
    os.environ["FAKE_GPUS"] = str(base)
    ctypes.CDLL(str(library))  # From now on, its name means this library.


def contend(base: Path, requests: list[HoldRequest]) -> None:
    """Take holds for ever. Each step is one appended line, so the file's order is the true order."""
    log, rng = os.open(base / "log", os.O_WRONLY | os.O_APPEND), random.Random(os.getpid())
    while True:
        label, request = HolderLabel.for_this_process(None, "", None), rng.choice(requests)
        os.write(log, f"ask {os.getpid()}\n".encode())
        asked = time.monotonic()
        with acquire_resources(request, base / "locks", "", label, WaitOptions(LOST_AFTER_SECONDS)) as held:
            waited = time.monotonic() - asked
            # This is how an earlier release, or flock(1), looks at a card.
            seen = all(held.inspector.lock_state(gpu).locked for gpu in held.resources)
            size, cards = held.share // GIB or CARD_GIB, " ".join(str(gpu.index) for gpu in held.gpus)
            os.write(log, f"in {os.getpid()} {waited:.3f} {int(seen)} {size} {cards}\n".encode())
            time.sleep(rng.random() * (0.3 if held.share else 0.05))
            os.write(log, f"out {os.getpid()}\n".encode())


def fork_contender(base: Path, requests: list[HoldRequest]) -> int:
    if pid := os.fork():
        return pid
    try:
        contend(base, requests)
    finally:
        os._exit(1)


def kill(pid: int, log: Path) -> bool:
    """Kill a contender, and return whether it was alive. It is stopped first, so `killed` follows its last line."""
    os.kill(pid, signal.SIGSTOP)
    while (state := process_stat(pid)[0]) not in "TZ":
        time.sleep(0.0002)
    with open(log, "a") as file:
        file.write(f"killed {pid}\n")
    os.kill(pid, signal.SIGKILL)
    os.waitpid(pid, 0)
    return state == "T"


def check_exclusion(base: Path, contenders: int, holds: int) -> bool:
    load_fake_driver(base)
    requests = [resolve_hold_request(HoldPolicy(**hold), base / "locks", {}) for hold in WHOLE + SHARED]
    (log := base / "log").touch()
    rng, pids, lost = random.Random(1), [fork_contender(base, requests) for _ in range(contenders)], 0
    while (steps := log.read_text()).count("in ") < holds:
        time.sleep(rng.random() * 0.4)
        # Half of the time, whoever took a hold last.
        latest = int(steps.rpartition("in ")[2].split()[0]) if "in " in steps else 0
        victim = pids.index(latest) if latest in pids and rng.random() < 0.5 else rng.randrange(contenders)
        lost += not kill(pids[victim], log)
        pids[victim] = fork_contender(base, requests)
    lost += sum(not kill(pid, log) for pid in pids)

    counts, cards, asked_at = Counter(), defaultdict(dict), {}
    waits, passed_by = defaultdict(list), defaultdict(list)
    for step, pid, *rest in map(str.split, log.read_text().splitlines()):
        if step == "ask":
            asked_at[pid] = counts["in"]
        elif step == "in":
            waited, seen, size, *held = rest
            kind = "whole" if int(size) == CARD_GIB else "shared"
            for card in held:
                cards[card][pid] = int(size)
            counts["exceeded"] += any(sum(cards[card].values()) > CARD_GIB for card in held)
            counts["beside"] += any(len(cards[card]) > 1 for card in held)
            counts["unlocked"] += seen == "0"
            waits[kind].append(float(waited))
            passed_by[kind].append(counts["in"] - asked_at[pid])
        else:
            counts[f"{step} holding"] += any([holders.pop(pid, 0) for holders in cards.values()])  # noqa: C419
        counts[step] += 1
    states = ResourceInspector(base / "locks", requests[0].gpus, "").all_states()
    still_held = sum(state.state != FREE for state in states)
    print(
        f"{contenders} contenders took {counts['in']:,} holds under {counts['killed']} SIGKILLs, "
        f"{counts['killed holding']} of them while holding; {counts['beside']:,} were granted beside another:\n"
        f"  {counts['exceeded']} exceeded a card, {counts['unlocked']} left a card's lock open, "
        f"{lost} requests starved, {still_held} cards held at the end"
    )
    for kind, seconds in sorted(waits.items()):
        print(
            f"  {len(seconds):,} {kind}: waited {statistics.median(seconds):.2f} s at the median and "
            f"{max(seconds):.2f} s at most, during at most {max(passed_by[kind])} other grants"
        )
    return not (counts["exceeded"] or counts["unlocked"] or lost or still_held)


def handovers(place: Workspace, prefix: list[str], count: int) -> list[float]:
    """Return the milliseconds from the end of each command to the start of the next waiter's."""
    script = "echo $EPOCHREALTIME >> times; until [ -e go ]; do sleep .05; done; echo $EPOCHREALTIME >> times"
    options = {"cwd": place.work, "env": place.env | {"LC_ALL": "C"}, "stderr": subprocess.PIPE}
    line = [subprocess.Popen([*prefix, "bash", "-c", script], **options)]
    while not (place.work / "times").exists():
        time.sleep(0.01)
    for _ in range(count):
        line.append(subprocess.Popen([*prefix, "bash", "-c", script], **options))
        line[-1].stderr.readline() if prefix[0] == SUPERVISOR else time.sleep(0.02)
    (place.work / "go").touch()
    for process in line:
        process.communicate()
    times = [float(stamp) for stamp in (place.work / "times").read_text().split()]
    return [1000 * (start - end) for end, start in list(pairwise(times))[1::2]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--contenders", type=int, default=16)
    parser.add_argument("--holds", type=int, default=2000)
    parser.add_argument("--handovers", type=int, default=40)
    options = parser.parse_args()
    print(machine())
    with scratch_workspaces() as fresh:
        ok = check_exclusion(next(fresh).base, options.contenders, options.holds)
        if options.handovers < 10:
            sys.exit(not ok)
        theirs, ours = [], []
        for _ in range(options.handovers // 10):
            theirs += handovers(next(fresh), ["flock", "lock"], 10)
            ours += handovers(next(fresh), [SUPERVISOR, "hold", "--hold", "card", "--"], 10)
    flock, hold = statistics.median(theirs), statistics.median(ours)
    print(f"median of {len(ours)} handovers: flock(1) {flock:.1f} ms, supervisor hold {hold:.1f} ms")
    print(f"  {hold / flock:.1f} times, of at most {HANDOVER_TARGET}")
    sys.exit(not ok)


if __name__ == "__main__":
    main()
