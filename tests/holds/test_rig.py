"""What every user sees of the machine: waiting jobs, when holds end, idle cards and GPU hours."""

import json
import os
import random
import re
import signal
import time
from pathlib import Path

import pytest

from supervisor.api.hold import GpuHold
from supervisor.cli.holds import holds, parse_since
from supervisor.errors import HoldBusy
from supervisor.holds import ledger, watch
from supervisor.holds.lockfile import HolderLabel
from supervisor.holds.request import longest_hold
from supervisor.holds.status import overview
from supervisor.locking import lock
from supervisor.policy.schema import Policy
from support.holds import FakeGpus, start_holder, uuid
from support.project import SUPERVISOR, growing_limits, python, until

HOUR = 3_600_000


@pytest.fixture
def rig(project, monkeypatch):
    return FakeGpus(project, 2).load_here(monkeypatch)


def totals(project, since=None):
    users = ledger.usage_by_user(project.locks, since)["users"]
    return [(row["gpu_hours"], row["idle_hours"], row["skipped"]) for row in users]


def test_holds_shows_ends_shares_and_every_waiting_job(project, rig):
    start_holder(project, "a", "--gpu", "0", "--gpu-memory", "8GiB", "--timeout", "2h")
    submit = (
        "import supervisor\nfor n in range(2):\n"
        " supervisor.run(['true', 'private'], detach=True, gpus=1, purpose=f'job {n}\\x1b', env='FAKE_GPUS')"
    )
    env = {"CUDA_VISIBLE_DEVICES": "0", "SUPERVISOR_DASHBOARD": "0"}
    assert project.execute(*python(submit), env=env).code == 0
    until(lambda: [job["state"] for job in overview(project.locks, "")["queue"]] == ["waiting", "queued"])
    out = project.cli("holds", env={"SUPERVISOR_HOME": str(project.outside / "other")}).out
    lines = [" ".join(line.split()) for line in out.splitlines()]
    assert lines[1].startswith("GPU 0 shared, idle a") and re.search(r"\(in (2h 0|1h 5.)m\) 0% 0/8 GiB sh", lines[1]), (
        out
    )
    assert lines[-3] == "GPU 0: 72 GiB left to share"
    assert lines[-2].startswith("Waiting 1: ") and r'1 GPU (it can use only GPU 0): "job 0\x1b"' in lines[-2]
    assert lines[-1].startswith("Queued: ") and r'for 1 GPU: "job 1\x1b"' in lines[-1]
    assert not any("private" in path.read_text() for path in project.locks.glob("*.backlog"))


def test_waiting_message_names_the_visible_devices(rig, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    with GpuHold(gpus=1), pytest.raises(HoldBusy, match="CUDA_VISIBLE_DEVICES=1 allows only GPU 1"):
        GpuHold(gpus=1).take(0)


def test_longest_hold_counts_every_attempt_and_check():
    policy = {"limits": {"timeout": 100, "attempts": 2}, "contract": {"check": [{"run": "x", "timeout": 20}]}}
    assert (longest_hold(Policy.model_validate(policy)), longest_hold(Policy())) == (30 + 2 * (110 + 30), None)


def test_timeout_ends_a_suspended_hold_and_lets_the_trainer_save_first(project):
    trainer = "sleep 600 & trap 'sleep .1; kill -0 $! && echo saved; exit' TERM; echo up > up; wait"
    program = project.write(project.outside / "trainer", Path("/bin/sh").read_bytes(), 0o755)
    command, up = ("sh", "-c", '"$0" -c "$1"; :', program, trainer), project.root / "up"
    for seconds in growing_limits(0.7):
        hold = project.spawn(SUPERVISOR, "hold", "--hold", "x", "--timeout", str(seconds), *command)
        until(lambda hold=hold: up.exists() or hold.poll() is not None)
        if up.exists():
            break
    hold.send_signal(signal.SIGSTOP)
    done = project.finish(hold)
    assert (done.code, done.out, "which is its --timeout" in done.err) == (124, "saved\n", True), done


def test_card_at_no_load_is_marked_idle_and_its_hours_are_counted(project, rig, monkeypatch):
    monkeypatch.setattr(watch, "SAMPLE_SECONDS", 0.01)
    monkeypatch.setattr(watch, "IDLE_AFTER_SECONDS", 0.1)
    monkeypatch.setattr(ledger, "LINE_SECONDS", 0.05)
    rig.set("1.used", 30)
    began = time.monotonic()
    with GpuHold(gpus=2):
        rig.set("0.pids", os.getpid())
        rig.set("1.pids", os.getpid())
        until(lambda: [row["idle"] for row in overview(project.locks, "")["resources"]] == [True, False])
        rig.set("0.used", 30)
        until(lambda: not overview(project.locks, "")["resources"][0]["idle"])
    ((held, idle, skipped),) = totals(project)
    assert 0.09 < 3600 * idle < 1800 * held <= time.monotonic() - began + 0.01 and not skipped


def test_usage_survives_sigkill(project, rig):
    holder = start_holder(project, "a", "--gpus", "1", "--gpu-memory", "20GiB")
    until(lambda: totals(project))
    holder.kill()
    holder.wait()
    ((held, idle, _),) = totals(project)
    line = next((project.locks / "usage").iterdir()).read_text().split()
    assert held == idle > 0 and abs(int(line[1]) - 4 * int(line[2])) <= 4


def test_usage_prorates_and_trusts_no_file(project):
    now, folder = int(time.time() * 1000), project.locks / "usage"
    records = [(now - 4 * HOUR, 2 * HOUR, 4 * HOUR, HOUR), (now - HOUR, HOUR, HOUR, 0)]
    impossible = [(now + 9 * HOUR, HOUR, HOUR, 0), (now - HOUR, 1, HOUR, 0), (now - HOUR, HOUR, 1, 2)]
    lines = b"".join(b"\n%013d %013d %013d %013d" % record for record in records + impossible)
    good = project.write(folder / "2026-01.00000000.usage", lines + b"\n\xff\x1b[2J", 0o644)
    os.link(good, folder / "2026-01.00000001.usage")
    (folder / "2026-01.00000002.usage").symlink_to(project.write("elsewhere", lines, 0o644))
    os.mkfifo(folder / "2026-01.00000003.usage")
    project.write(folder / "2026-01.00000004.usage", lines, 0o666)
    assert (totals(project), totals(project, now / 1000 - 3 * 3600)) == ([(5, 1, 4)], [(3, 0.5, 4)])
    out = project.cli("usage", "--since", "3h").out
    assert out.splitlines()[1].split()[1:] == ["3.00", "0.50", "17%"] and "4 damaged records" in out


def test_since_takes_a_duration_or_a_date():
    assert abs(parse_since("7d") - (time.time() - 7 * 86400)) < 60
    assert parse_since("2020-01-01T00:00Z") == 1577836800
    for bad in ("", "soon", "-1h", "2020-13-01", "9999-01-01", "0001-01-01x"):
        with pytest.raises(ValueError, match="not a time in the past"):
            parse_since(bad)


def test_nothing_that_another_user_writes_breaks_the_overview(project, rig, capfd):
    rng = random.Random(7)
    values = [
        None,
        True,
        -1,
        5,
        2**70,
        1e308,
        "x\x1b",
        "all",
        "0001-01-01T00:00:00Z",
        "9999-12-31T23:59:59Z",
        [],
        [[]],
        {},
    ]
    keys = [*vars(HolderLabel()), "gpus", "gpu", "resources", "gpu_memory"]
    names = [f"{uuid(0)}.lock", f"{uuid(1)}.lock", f"{uuid(0)}.{'9' * 16}.{'0' * 16}.share", f"{'0' * 16}.backlog"]
    files = [open(project.write(project.locks / name, ""), "r+b", 0) for name in names]  # noqa: SIM115
    for file in files:
        lock(file.fileno())
    for _ in range(40):
        for file in files:
            valid = {"gpus": 1, "gpu": ["0"], "resources": [], "since": "2020-01-01T00:00:00Z", "max_seconds": 9}
            file.truncate(0)
            os.pwrite(
                file.fileno(), json.dumps(valid | {k: rng.choice(values) for k in rng.sample(keys, 6)}).encode(), 0
            )
        holds()
    for file in files:
        file.close()
    out = capfd.readouterr().out
    assert "Queued: " in out and "shared" in out and "\x1b" not in out
