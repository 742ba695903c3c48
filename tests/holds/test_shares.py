"""Several holders on one card, MIG slices, and what else the driver reports."""

import os
import random
import shutil
import signal
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil
import pytest

from supervisor.api.hold import GpuHold
from supervisor.errors import HoldBusy, UsageError
from supervisor.holds import acquire, nvml
from supervisor.holds.lockfile import HolderLabel
from supervisor.holds.placement import Availability
from supervisor.holds.queue import QueueTicket
from supervisor.holds.request import ResourceSpec
from supervisor.holds.status import FREE, HELD, ResourceState, overview
from supervisor.limits import GIB
from support.holds import FakeGpus, hold_line, start_holder, start_waiter, uuid
from support.needs import need_programs
from support.project import REPOSITORY, SUPERVISOR, Project, python, unique_sleep, until

BEFORE_SHARES = "b71ca7d"


@pytest.fixture
def rig(project, monkeypatch):
    return FakeGpus(project, 2).load_here(monkeypatch)


@pytest.fixture
def take(rig):
    """Take a hold at once, in this process. It is released when the test ends."""
    with ExitStack() as stack:
        yield lambda **wanted: stack.enter_context(GpuHold(timeout=0, **wanted))


def card(hold):
    return hold.env["CUDA_VISIBLE_DEVICES"]


def rows(project):
    return overview(project.locks, "")["resources"]


@contextmanager
def waiting_for(project, spec):
    ticket = QueueTicket(project.locks, HolderLabel("early"), spec, [])
    yield
    ticket.close()


def test_shares_fill_one_card_before_the_next_and_never_exceed_it(project, take):
    holds = [take(gpus=1, gpu_memory=size) for size in ("50GiB", "40GiB", "30GiB", "8GiB")]
    assert [card(hold) for hold in holds] == ["0", "1", "0", "1"]
    assert holds[0].env["XLA_PYTHON_CLIENT_PREALLOCATE"] == "false"
    with pytest.raises(HoldBusy, match=r"with 30 GiB, which leaves 0 B; GPU 1 is shared by .* which leaves 32 GiB"):
        take(gpus=1, gpu_memory="33GiB")
    assert (GpuHold(gpus=1).is_free(), GpuHold(gpus=1, gpu_memory="32GiB").is_free()) == (False, True)
    holds[0].let_go()
    with pytest.raises(HoldBusy):
        take(gpu=0)
    holds[2].let_go()
    assert card(take(gpus=1)) == "0"
    with pytest.raises(HoldBusy, match="GPU 0 is held by"):
        take(gpu=0, gpu_memory="1GiB")


@pytest.mark.parametrize(
    ("wanted", "message"),
    [
        ({"gpus": 1, "gpu_memory": "81GiB"}, "cannot hold 81 GiB of 1 GPU: GPU 0 has 80 GiB"),
        ({"gpu": 1, "gpu_memory": "81GiB"}, "cannot hold 81 GiB"),
        ({"gpus": 1, "gpu_memory": "8"}, "Give it a unit"),
        ({"gpus": 1, "gpu_memory": "lots"}, "not a size"),
        ({"gpus": 0, "gpu_memory": "8GiB"}, "nothing to hold"),
    ],
)
def test_impossible_share_is_refused(rig, wanted, message):
    with pytest.raises(UsageError, match=message):
        GpuHold(**wanted)


def test_later_shares_do_not_starve_a_whole_card_or_a_large_share(project, take):
    take(gpu="0,1", gpu_memory="8GiB")
    both = (uuid(0), uuid(1))
    for spec in (ResourceSpec((), 1, both), ResourceSpec(both), ResourceSpec((), 1, both, 75 * GIB)):
        with waiting_for(project, spec), pytest.raises(HoldBusy, match="goes first to early"):
            take(gpus=1, gpu_memory="8GiB")
    with waiting_for(project, ResourceSpec((uuid(0),))):
        assert card(take(gpus=1, gpu_memory="8GiB")) == "1"
    with waiting_for(project, ResourceSpec(("db", uuid(0)), gpu_memory=60 * GIB)):
        assert [card(take(gpus=1, gpu_memory="8GiB")) for _ in range(2)] == ["0", "1"]


def test_no_request_takes_what_an_earlier_one_could_use():
    rng, cards = random.Random(19), ("a", "b", "c")
    for _ in range(500):
        available, left = Availability(), {name: rng.choice([80, 80, 50, 10, 0]) for name in cards}
        for name, room in left.items():
            available.add(ResourceState(name, FREE if room == 80 else HELD, nvml.Gpu(0), room=room))
        still_open = set(cards)
        for _ in range(6):
            spec = ResourceSpec((), rng.randint(1, 2), cards, rng.choice([0, 8, 30, 60]))
            taken = available.select(spec, cards)
            available.reserve(spec)
            assert still_open.issuperset(taken)
            if not spec.is_met_by(taken):
                still_open &= set(taken)
            for name in taken:
                left[name] -= spec.gpu_memory or 80
            assert min(left.values()) >= 0


def test_room_shrinks_with_real_use_and_closes_for_a_stranger_or_an_exclusive_card(project, rig, take, monkeypatch):
    monkeypatch.setattr(GpuHold, "_stop_for", lambda *_: None)
    take(gpu=0, gpu_memory="8GiB")
    rig.set("0.pids", f"{os.getpid()}={20 << 10}")
    assert rows(project)[0]["room"] == 60 * GIB
    rig.set("0.pids", os.getppid())
    with pytest.raises(HoldBusy, match="uses it without a hold"):
        take(gpu=0, gpu_memory="8GiB")
    rig.set("1.exclusive", 1)
    take(gpu=1, gpu_memory="8GiB")
    with pytest.raises(HoldBusy, match="allows only one process"):
        take(gpu=1, gpu_memory="8GiB")


def test_earlier_release_sees_a_shared_card_as_held_until_its_last_holder_has_gone(project, rig, take):
    need_programs("git")
    archive = subprocess.run(
        ["git", "-C", REPOSITORY, "archive", BEFORE_SHARES, "supervisor", "sandbox", "policies"], capture_output=True
    )
    if archive.returncode:
        pytest.skip("this checkout has no history")
    subprocess.run(["tar", "-xC", project.outside], input=archive.stdout, check=True)
    first = start_holder(project, "a", "--gpus", "1", "--gpu-memory", "8GiB")
    second = take(gpus=1, gpu_memory="8GiB")
    first.kill()
    until(lambda: len(rows(project)[0]["shares"]) == 1)
    look = f"""if True:
        import pathlib, supervisor.holds.status as status
        from supervisor.api.hold import Hold
        assert status.__file__.startswith({str(project.outside)!r})
        locks = pathlib.Path({str(project.locks)!r})
        hold = Hold(locks / "{uuid(0)}.lock")
        print(status.overview(locks, "")["resources"][0]["state"], flush=True)
        try:
            hold.take(0)
        except Exception as error:
            print(error, flush=True)
        hold.take(30)"""
    # As an orphan, since a descendant of this process would inherit its hold.
    project.write(project.outside / "look.py", look + "\n        print('taken')")
    old = project.spawn("sh", "-c", '"$0" look.py &', python("")[0], cwd=project.outside)
    assert old.stdout.readline() == b"held\n"
    assert old.stdout.readline().startswith(b"GPU 0 is held by ")
    assert project.execute("flock", "-ns", project.locks / f"{uuid(0)}.lock", "true").code == 1
    second.let_go()
    assert old.stdout.readline() == b"taken\n"


def test_only_the_job_that_exceeds_its_share_is_stopped(project, rig, take):
    share = ("--gpu", "0", "--gpu-memory", "8GiB")
    sleeps = [unique_sleep() for _ in range(3)]
    run = project.start(f"{sleeps[0]} & {sleeps[1]}", *share)
    hold = project.spawn("sh", "-c", "exec " + hold_line(*share, *sleeps[2].split()))
    program = "import time, supervisor; supervisor.GpuHold(gpu=0, gpu_memory='8GiB').take()\n"
    program += "print(flush=True); time.sleep(600)"
    script = project.spawn(*python(program))
    script.stdout.readline()

    def pids():
        found = {" ".join(p.info["cmdline"] or ()): p.pid for p in psutil.process_iter(["cmdline"])}
        return all(sleep in found for sleep in sleeps) and [found[sleep] for sleep in sleeps]

    a, b, c = until(pids)
    rig.set("0.pids", f"{a}=5000 {b}=5000 {c}=8192 {script.pid}=8192")
    done = project.finish(run)
    assert (done.code, done.one("agent.exit")["ended"]) == (143, "gpu-memory"), done
    assert "it used 9.8 GiB of GPU 0, and its share (--gpu-memory) is 8 GiB" in done.err
    (row,) = project.cli("compare", done.id, "--json").json["runs"]
    assert row["gpu_hours"] == pytest.approx(row["seconds"] / 3600 * 8 / 80, abs=1e-6)
    assert "8 GiB of GPU 0 held by" in done.err and len(done.one("hold.release")["neighbours"]) == 2
    assert (hold.poll(), script.poll()) == (None, None)
    rig.set("0.pids", f"{c}=8193 {script.pid}=8193")
    assert (project.finish(hold).code, script.wait()) == (143, -signal.SIGTERM)


def test_ended_hold_lets_a_piped_trainer_save_and_skips_the_next_line(project, rig):
    # It stands for any program that is not a shell.
    trainer = project.write(project.outside / "trainer", Path("/bin/sh").read_bytes(), 0o755)
    work = "trap 'sleep .1; echo saving && echo > saved; exit' TERM; sleep 600 & echo $$ > up; wait"
    script = '"$0" -c "$1" | tee log; echo > next'
    hold = project.spawn(SUPERVISOR, "hold", "--gpu", "0", "--gpu-memory", "1GiB", "sh", "-c", script, trainer, work)
    rig.set("0.pids", project.wait_for("up"))
    done = project.finish(hold)
    assert [done.code, *((project.root / name).exists() for name in ("saved", "next"))] == [143, True, False], done


def test_excess_on_a_nearly_full_card_is_urgent_only_with_neighbours(project, rig, take, monkeypatch):
    seen = []
    monkeypatch.setattr(GpuHold, "_stop_for", lambda _, excess: None)
    watch = take(gpu=0, gpu_memory="8GiB")._held.watch
    neighbour = take(gpu=0, gpu_memory="1GiB")
    rig.set("0.pids", f"{os.getpid()}={9 << 10}")
    assert watch.find_excess() is None  # Both shares are this process's.
    neighbour._held.locks[uuid(0)].set_label(HolderLabel("other", pid=1))
    for used in (20, 79):
        rig.set("0.used", used)
        seen.append(watch.find_excess().urgent)
    neighbour.let_go()
    assert [*seen, watch.find_excess().urgent] == [False, True, False]


def test_job_below_a_holder_with_its_own_share_is_not_counted_against_that_holder(project, rig, take, monkeypatch):
    """So is a queued job, if the daemon was started in a held shell."""
    monkeypatch.setattr(GpuHold, "_stop_for", lambda *_: None)
    shell, job = take(gpu=0, gpu_memory="1GiB"), take(gpu=0, gpu_memory="8GiB")
    child = project.spawn("sleep", "600").pid
    job._held.locks[uuid(0)].set_label(HolderLabel("job", pid=child))
    rig.set("0.pids", child)
    assert shell._held.watch.find_excess() is None
    assert {share["pid"]: share["memory_used"] for share in rows(project)[0]["shares"]}[os.getpid()] is None
    job.let_go()
    assert shell._held.watch.find_excess().pids == [child]


def test_nested_request_inherits_a_share_but_cannot_have_more(project, take):
    take(gpu=0, gpu_memory="8GiB")
    script = (
        "from supervisor import GpuHold\nGpuHold(gpus=1, gpu_memory='8GiB').take(0)\ntry: GpuHold(gpus=1).take(0)\n"
    )
    script += "except Exception as error: print(error)"
    assert "only 8 GiB of GPU 0" in project.execute(*python(script)).out


@pytest.mark.root
def test_two_users_share_a_card_and_are_counted_apart():
    with tempfile.TemporaryDirectory(dir="/tmp") as base:
        project = Project(Path(base))
        FakeGpus(project, 1)
        for folder in (project.base, project.root):
            folder.chmod(0o1777)
        project.write("order", "", 0o666)
        one, two = ({"user": uid, "group": uid, "extra_groups": [], "umask": 0o077} for uid in (60001, 60002))
        try:
            share = ("--gpus", "1", "--gpu-memory", "40GiB")
            first, second = start_holder(project, "a", *share, **one), start_holder(project, "b", *share, **two)
            assert "(user 60002" in start_waiter(project, "whole", "--gpus", "1", **one).message
            first.kill()
            until(lambda: len(project.cli("usage", "--json", **one).json["users"]) == 2)
            assert not (project.root / "whole").exists()
            second.kill()
            project.wait_for("whole")
        finally:
            project.close()


def test_mig_slices_are_held_one_by_one_and_passed_by_uuid(project, rig, take, monkeypatch):
    slices = [f"MIG-0000020{n}-0000-0000-0000-000000000000" for n in range(4)]
    rig.set("1.mig", 4)
    assert card(take(gpus="all")) == uuid(0)
    with pytest.raises(HoldBusy):  # A job that gives no size is not put on a slice while there are whole cards.
        take(gpus=1)
    with pytest.raises(UsageError, match=r"1:0 \(Fake H100, MIG-"):
        take(gpu=1)
    rig.set("200.pids", os.getppid())
    assert [card(take(gpu="1:2")), card(take(gpus=1, gpu_memory="9GiB"))] == [slices[2], slices[1]]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", slices[3])
    assert card(take(gpus=1)) == slices[3]
    assert [(row["gpu"]["slice"], row["state"]) for row in rows(project)] == [(n, "held") for n in (None, 0, 1, 2, 3)]
    gpu = nvml.list_gpus()[2]
    minors = "config 1\ngpu0/gi7/access 66\ngpu0/gi7/ci0/access 67\ngpu0/gi8/access 75\ngpu0/gi8/ci0/access 76\n"
    monkeypatch.setattr(nvml, "MIG_MINORS", project.write("minors", minors))
    monkeypatch.setattr(os.path, "exists", lambda _: True)
    nodes = {node.name for node in nvml.gpu_device_nodes([gpu]) if "-cap" in node.name}
    assert (nodes, gpu.part_of_card(0)) == ({"nvidia-cap75", "nvidia-cap76", "nvidia-caps-imex-channels"}, 0.25)


def test_run_holds_a_mig_slice(project, rig):
    rig.set("0.mig", 2)
    rig.set("1.mig", -1)
    done = project.run("echo $CUDA_VISIBLE_DEVICES", "--gpus", "1")
    assert (done.out[:12], "GPU 0:0 held by" in done.err) == ("MIG-00000100", True), done


@pytest.mark.parametrize("error", [3, 4], ids=["not-supported", "no-permission"])
def test_driver_that_will_never_answer_is_an_error_and_no_wait(rig, take, monkeypatch, error):
    rig.set("0.error", error)
    assert card(take(gpus=1)) == "1"
    with pytest.raises(UsageError, match=r"cannot see who uses GPU 0.*SUPERVISOR_GPU_IGNORE='\*'"):
        GpuHold(gpu=0).take()
    monkeypatch.setenv("SUPERVISOR_GPU_IGNORE", "*")
    take(gpu=0)


def test_desktop_programs_and_the_mps_server_are_not_jobs_but_simulators_and_mps_clients_are(project, rig, take):
    app = project.spawn("sleep", "600").pid
    server = project.spawn(shutil.copy("/bin/sleep", project.outside / nvml.MPS_SERVER), "600").pid
    cases = [
        ({"pids": f"{app}=200"}, False),
        ({"pids": f"{app}=200", "graphics": app}, True),
        ({"pids": f"{app}=5000", "graphics": app}, False),
        ({"pids": server, "mps": app}, False),
        ({"pids": server}, True),
    ]
    for files, is_free in cases:
        for name in ("pids", "graphics", "mps"):
            rig.set(f"0.{name}", files.get(name, ""))
        assert GpuHold(gpu=0).is_free() == is_free, files
    rig.set("0.exclusive", 1)
    with pytest.raises(UsageError, match="A run cannot use MPS"):
        acquire.device_nodes(take(gpu=0)._held)
    rig.set("1.pids", app)
    with pytest.raises(HoldBusy, match="If sleep is not a job, add it to SUPERVISOR_GPU_IGNORE"):
        take(gpu=1)
