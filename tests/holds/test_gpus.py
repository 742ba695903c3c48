import json
import shutil

import pytest

from supervisor.recording.usage import sample_interval
from support.holds import FakeGpus, release_holds, start_holder, start_waiter, try_hold, uuid, wait_for_grants
from support.project import SUPERVISOR, python, until
from support.terminal import open_terminal

LIST_OPENABLE_NODES = (
    'for n in /dev/nvidia*; do true 2>/dev/null 3<>$n && printf "${n#/dev/} "; done; echo "[$CUDA_VISIBLE_DEVICES]"'
)


@pytest.fixture
def rig(project):
    return FakeGpus(project, 4)


def resource_rows(project, **options):
    return project.cli("holds", "--json", **options).json["resources"]


def test_gpus_are_locked_by_uuid_and_passed_to_the_command_by_number(project, rig):
    start_holder(project, "a", "--gpu", uuid(1)[:8].lower())
    assert json.loads((project.locks / f"{uuid(1)}.lock").read_text())["holder"] == "a"
    assert project.wait_for("a") == "on 1"
    assert try_hold(project, "--gpus", "2").out == "0,2\n"
    assert try_hold(project, "--gpu", "3,0").out == "3,0\n"
    assert try_hold(project, "--gpu", "3", "--gpus", "2").out == "3,0\n"
    assert [try_hold(project, *flags).code for flags in (["--gpus", "ALL"], ["--hold", uuid(1)])] == [75, 75]
    assert "CUDA_DEVICE_ORDER=PCI_BUS_ID" in project.cli("hold", "--gpus", "1", "env").out


def test_choice_stays_within_the_inherited_visible_devices(project, rig):
    env = {"CUDA_VISIBLE_DEVICES": f"3, {uuid(2)},-1,0"}
    assert try_hold(project, "--gpus", "all", env=env).out == "3,2\n"
    assert try_hold(project, "--gpu", "0", env=env).code == 125


@pytest.mark.parametrize(
    ("flags", "env", "message"),
    [
        (["--gpus", "5"], {}, f"has 4 GPUs: 0 (Fake H100, {uuid(0)})"),
        (["--gpu", "7"], {}, "has 4 GPUs"),
        (["--gpu", "GPU-a"], {}, "does not match exactly one usable GPU"),
        (["--gpu-memory", "8GiB"], {}, "Add --gpus 1"),
        (["--gpus", "0,1"], {}, "use --gpu"),
        (["--gpus", "all"], {"CUDA_VISIBLE_DEVICES": ""}, "leaves 0"),
        (["--gpus", "1"], {"CUDA_VISIBLE_DEVICES": "MIG-1"}, "MIG-1 leaves 0"),
        (["--hold", "/dev/nvidia0"], {}, "--gpu INDEX"),
        (["--hold", "/dev/no-such-port"], {}, "plugged in"),
        (["--hold", "/dev/shm"], {}, "not a device"),
    ],
)
def test_impossible_request_exits_125_and_lists_the_gpus(project, rig, flags, env, message):
    done = project.run("true", *flags, env=env)
    assert (done.code, done.made_run) == (125, False)
    assert message in done.err


def test_no_driver_or_a_failing_one_exits_125(project, rig):
    rig.set("init.error", 18)
    done = try_hold(project, "--gpus", "1")
    assert (done.code, "does not answer" in done.err) == (125, True)
    (rig.folder / "libnvidia-ml.so.1").write_text("")
    done = try_hold(project, "--gpus", "1")
    assert (done.code, "no NVIDIA driver" in done.err) == (125, True)


def test_request_for_four_is_not_starved_by_requests_for_one(project, rig):
    start_holder(project, "a", "--gpus", "1")
    start_waiter(project, "big", "--gpus", "4")
    small = start_waiter(project, "small", "--gpus", "1")
    assert "1 ahead of you" in small.message
    assert try_hold(project, "--gpu", "3").code == 75
    assert try_hold(project, "--hold", "db").code == 0
    release_holds(project, "a", "big")
    assert wait_for_grants(project, 3) == ["a", "big", "small"]


def test_waiter_reserves_only_as_many_gpus_as_it_needs(project, rig):
    start_holder(project, "a", "--hold", "db")
    start_waiter(project, "b", "--hold", "db", "--gpus", "1")
    assert (try_hold(project, "--gpus", "3").out, try_hold(project, "--gpus", "4").code) == ("1,2,3\n", 75)


def test_outside_process_makes_a_gpu_busy_and_is_named(project, rig):
    outsider = project.spawn("sleep", "600")
    rig.set("0.pids", outsider.pid)
    assert try_hold(project, "--gpus", "1").out == "1\n"
    assert try_hold(project, "--gpu", "0", env={"SUPERVISOR_GPU_IGNORE": "sle*"}).code == 0
    next_holder = start_waiter(project, "next", "--gpu", "0")
    assert f"GPU 0 is in use, without a hold, by sleep (pid {outsider.pid}" in next_holder.message
    outsider.kill()
    outsider.wait()
    assert project.wait_for("next") == "on 0"


def test_display_server_does_not_count_unless_the_setting_says_so(project, rig):
    rig.set("0.pids", project.spawn(shutil.copy("/bin/sleep", project.outside / "Xorg"), "600").pid)
    assert try_hold(project, "--gpu", "0").code == 0
    assert try_hold(project, "--gpu", "0", env={"SUPERVISOR_GPU_IGNORE": "none"}).code == 75


def test_next_holder_waits_until_no_process_is_left_on_the_gpu(project, rig):
    first = start_holder(project, "a", "--gpu", "0")
    start_waiter(project, "b", "--gpu", "0")
    slow_worker = project.spawn("sleep", "600")
    rig.set("0.pids", slow_worker.pid)
    first.kill()
    until(lambda: resource_rows(project)[0]["holder"] is None)
    assert (resource_rows(project)[0]["state"], wait_for_grants(project, 1)) == ("held", ["a"])
    rig.set("0.pids", "")
    assert wait_for_grants(project, 2) == ["a", "b"]


def test_what_cannot_be_decided_is_never_free(project, rig):
    rig.set("0.error", 999)
    rig.set("1.lost", 15)
    rig.set("2.used", 70)
    assert [row["state"] for row in resource_rows(project)] == ["cannot-decide"] * 3 + ["free"]
    assert try_hold(project, "--gpus", "1").out == "3\n"
    busy = try_hold(project, "--gpu", "0")
    assert (busy.code, "cannot tell whether GPU 0 is free" in busy.err) == (75, True)
    assert try_hold(project, "--gpus", "all").code == 125
    rig.set("init.error", 18)
    assert {row["state"] for row in resource_rows(project)} == {"cannot-decide"}


@pytest.mark.nonroot
def test_unreadable_lock_is_never_free(project, rig):
    project.write(project.locks / f"{uuid(0)}.lock", "", 0)
    assert resource_rows(project)[0]["state"] == "cannot-decide"
    assert (try_hold(project, "--gpus", "1").out, try_hold(project, "--gpu", "0").code) == ("1\n", 125)


@pytest.mark.parametrize("namespaces", ["true", "false"])
def test_run_opens_only_the_gpus_that_it_holds(project, rig, namespaces):
    project.write("try.sh", LIST_OPENABLE_NODES)
    policy = " ".join(project.policy(f'[sandbox]\nenv = ["FAKE_GPUS"]\nnamespaces = {namespaces}'))
    done = rig.with_nodes(f"""sh try.sh
        supervisor run {policy} -- sh try.sh
        supervisor run {policy} --gpu 1 --contract 'sh try.sh' -- sh try.sh; supervisor logs --check check-1
        echo 1 > $FAKE_GPUS/renumber; supervisor run {policy} --gpu 3,1 -- sh try.sh""")
    assert done.out.splitlines() == [
        "nvidia-uvm nvidia0 nvidia1 nvidia2 nvidia3 nvidiactl []",
        "[]",
        *["nvidia-uvm nvidia2 nvidiactl [1]"] * 2,
        "nvidia-uvm nvidia0 nvidia2 nvidiactl [1,0]",
    ], done
    assert done.err.count("this machine's 4 GPUs are hidden from the run\nhint: To use one, add --gpus 1") == 1


def test_workspace_file_cannot_take_devices(project, rig):
    project.write("supervisor.toml", '[hold]\ngpus = 1\nresources = ["/dev/null", "db"]')
    done = project.run("true")
    assert [hold["resource"] for hold in done.data("hold.acquire")] == ["db"]
    assert len(project.run("true", "--policy", "supervisor.toml").data("hold.acquire")) == 3


def test_neighbours_at_acquire_and_release_are_in_the_journal_and_the_summary(project, rig):
    start_holder(project, "lane-a", "--gpu", "0", "--purpose", "sweep")
    script = "echo up > up; until [ -e go ]; do sleep .05; done"
    process = project.start(script, "--gpus", "1", "--holder", "nightly", "--contract", "true")
    project.wait_for("up")
    rig.set("1.pids", project.spawn("sleep", "600").pid)
    project.write("go", "")
    done = project.finish(process)
    taken, released = (done.one(type)["neighbours"] for type in ("hold.acquire", "hold.release"))
    assert [(n["gpu"], n["holder"], n["purpose"]) for n in taken] == [(0, "lane-a", "sweep")]
    assert [outsider["name"] for outsider in released[1]["outsiders"]] == ["sleep"]
    assert done.outcome == "passed"
    assert all(message in done.err for message in ("GPU 1 held by nightly", "lane-a on GPU 0", "no hold) on GPU 1"))
    assert project.cli("show", "--json").json["holds"] == [uuid(1)]
    assert "lane-a on GPU 0" in project.run("true", "--hold", "licence").err


def test_table_shows_holders_outside_processes_and_the_queue_with_labels_escaped(project, rig):
    working = start_holder(project, "a", "--gpu", "0", "--purpose", "[red]lora\x1b[2J")
    start_holder(project, "b", "--gpu", "1", "--hold", "db")
    start_waiter(project, "c", "--gpus", "4")
    rig.set("0.pids", working.pid)
    rig.set("0.used", 61)
    rig.set("2.pids", project.spawn("sleep", "600").pid)
    screen = open_terminal(project, "env", "NO_COLOR=1", "TERM=dumb", SUPERVISOR, "holds").read()
    lines = [" ".join(line.split()) for line in screen.splitlines()]
    assert lines[1].startswith("GPU 0 held a ") and lines[1].endswith(r"61% 61/80 GiB [red]lora\x1b[2J")
    assert [line[:14] for line in lines[2:6]] == [
        "GPU 1 held, id",
        "GPU 2 in use -",
        "GPU 3 free - -",
        "db held b " + lines[5][10:14],
    ]
    assert "GPU 2: in use, without a hold, by sleep" in screen
    assert lines[-1].startswith("Waiting 1: c (") and "for 4 GPUs" in lines[-1]
    assert "\x1b" not in screen


def test_usage_is_sampled_for_the_tree_and_each_held_gpu(project, rig):
    rig.set("2.used", 30)
    project.start(python("data = b'x' * 200_000_000\nwhile True: pass"), "--gpu", "2")
    sample = until(lambda: [s for r in project.records() for s in r.data("usage.sample") if s["memory"] > 2e8])[0]
    assert sample["gpus"] == [{"uuid": uuid(2), "load": 30, "memory_used": 30 << 30, "memory_total": 80 << 30}]
    assert sample["memory"] < 2.5e8 and sample["processes"] == 1
    assert sample["cpu"]["milliseconds"] > 0 and sample["disk"]["free"] > 0


def test_run_of_three_days_takes_few_usage_samples():
    age, samples = 0, 0
    while age < 3 * 86400:
        age, samples = age + sample_interval(age), samples + 1
    assert samples < 2500
