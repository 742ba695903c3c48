"""Finding a run by its name, its group, a part of its id, or as the last."""

import json
import random

import pytest

from supervisor.errors import UsageError
from supervisor.journal.entries import RunStart, dump
from supervisor.runner.submission import Submission
from supervisor.runs import order
from supervisor.runs.lookup import find, find_group, newest_first
from supervisor.state_dir import StateDir


def add_run(home, run, workspace="/elsewhere", *, listed=True, **labels):
    start = RunStart(format=2, run=run, argv=["true"], workspace=workspace, host="h", policy={}, **labels)
    home.run(run).path.mkdir(parents=True)
    home.run(run).journal.write_text(json.dumps({"time": "2026-01-31T22:00:00.000000Z", "data": dump(start)}) + "\n")
    if listed:
        order.append(start, home, lambda: newest_first(home))


def test_run_is_found_by_name_or_part_of_its_id_and_last_ignores_the_clock(tmp_path, monkeypatch):
    home, ids = (
        StateDir(tmp_path),
        [f"20260131-{hour}0000-{end}" for hour, end in enumerate(["beef", "aaaa", "aaaa"], 20)],
    )
    add_run(home, ids[2], listed=False, name="old", group="g")
    add_run(home, ids[1], str(tmp_path), name="meta/lr=1e-3")
    add_run(home, ids[0], name="meta/lr=1e-3", group="g")
    monkeypatch.chdir("/")
    for name in ("last", "meta/lr=1e-3", "beef", "00-BEEF", "20260131-20"):
        assert find(name, home) == home.run(ids[0])
    assert find("old", home) == home.run(ids[2])
    assert find_group("g", home) == [home.run(ids[2]), home.run(ids[0])]
    for name, message in {"aaaa": "matches several", "f": "no run", "g": "is a group", "olde": 'mean "old"'}.items():
        with pytest.raises(UsageError, match=message):
            find(name, home)
    monkeypatch.chdir(tmp_path)
    assert find("last", home) == find("meta/lr=1e-3", home) == home.run(ids[1])
    add_run(home, "20260131-100000-0000", name="beef")
    assert find("beef", home).path.name.endswith("0000")


def test_damaged_order_file_loses_no_run_and_no_name(tmp_path):
    home, rng = StateDir(tmp_path), random.Random(3)
    for number in range(10):
        add_run(home, f"20260131-2200{number:02}-abcd", name=f"n{number}", group="g")
    whole, expected = home.order.read_bytes(), list(newest_first(home))
    for _ in range(100):
        damaged = bytearray(whole[: rng.choice([None, rng.randrange(1, len(whole))])])
        damaged[rng.randrange(len(damaged))] = rng.randrange(256)
        home.order.write_bytes(damaged)
        assert list(newest_first(home)) == expected


@pytest.mark.parametrize(
    "fields",
    [
        *({"name": name} for name in ("", "Last", "./x", "a\nb", "--gpus", "x" * 101, "20260131-220405-7c56", 3)),
        {"group": "a\tb"},
        {"priority": 1},
        {"priority": 1, "on": "slurm", "detach": True},
        {"priority": 10**20, "detach": True},
    ],
)
def test_unusable_name_or_priority_is_refused(fields):
    with pytest.raises(UsageError, match=f"--{next(iter(fields))}"):
        Submission(["true"], **fields).validate()
