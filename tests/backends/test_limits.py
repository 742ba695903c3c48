"""Each limit ends an agent that goes past it, and leaves alone one that does not."""

import pytest

from supervisor.errors import UsageError
from supervisor.policy.parsing import checked
from support.needs import with_private_mounts
from support.project import SUPERVISOR, is_running, python, sleeper
from support.rig import Rig

SAVING = "trap 'echo saved > checkpoint; exit 0' TERM; "
HOG = "dd if=/dev/zero bs=40M count=1 2>/dev/null | sleep 600"
# One block of 60 MiB, shared by six processes.
SHARING = """import os, time
block = b'x' * (60 << 20)
for _ in range(5): os.fork() or (time.sleep(1), os._exit(0))
os.wait()"""


def limits(project, **values):
    return project.policy("[limits]\n" + "".join(f'{key} = "{value}"\n' for key, value in values.items()))


def ended(done):
    return done.one("agent.exit")["ended"]


def test_memory_of_the_whole_tree_counts_and_leaves_time_for_a_checkpoint(project, everywhere):
    done = project.run(f"{SAVING} ({HOG}) & ({HOG}) & wait", *limits(project, memory="64MiB"))
    assert (ended(done), done.code, (project.root / "checkpoint").read_text()) == ("memory", 143, "saved\n")
    assert "reached the memory limit and exited 0: it used " in done.err and "limits.memory is 64 MiB" in done.err


def test_shared_pages_count_once(project):
    assert ended(project.run(python(SHARING), *limits(project, memory="100MiB"))) == "exit"
    assert ended(project.run(python(SHARING), *limits(project, memory="50MiB"))) == "memory"


def test_mapped_file_is_not_memory(project):
    (project.outside / "data").write_bytes(b"x" * (80 << 20))
    code = f"import mmap, time; f = open('{project.outside}/data'); m = mmap.mmap(f.fileno(), 0, prot=1); m.find(b'y')"
    assert ended(project.run(python(f"{code}; time.sleep(0.6)"), *limits(project, memory="40MiB"))) == "exit"


def test_files_in_shared_memory_are_memory(project, with_mounts):
    done = project.run("head -c 80000000 /dev/zero > /dev/shm/a; sleep 600", *limits(project, memory="64MiB"))
    assert ended(done) == "memory"


def test_process_cannot_hide_its_memory(project):
    code = "import ctypes, time; ctypes.CDLL(None).prctl(4, 0); block = b'x' * (80 << 20); time.sleep(600)"
    assert ended(project.run(python(code), *limits(project, memory="64MiB"))) == "memory"


def test_too_many_processes_are_killed_after_the_grace_period(project, everywhere):
    worker = sleeper()
    script = f"trap '' TERM; for i in 1 2 3 4 5 6; do (setsid {worker} &); done; {worker}"
    done = project.run(script, *limits(project, processes=5, grace="0.2s"))
    assert (ended(done), done.code, is_running(worker)) == ("processes", 137, False)


def test_processes_that_have_gone_do_not_count(project):
    done = project.run("for i in $(seq 10); do sleep 0.05; done", *limits(project, processes=5))
    assert (ended(done), done.code) == ("exit", 0)


def test_idle_agent_is_ended_though_it_polls_and_the_checks_run(project, everywhere):
    done = project.run("while :; do sleep 0.3; done", "--contract", "true", *limits(project, idle="0.6s"))
    assert (ended(done), done.outcome) == ("idle", "passed")


def test_output_writes_and_cpu_are_each_work(project):
    code = f"""import time
def during(act):
    end = time.monotonic() + 1.1
    while time.monotonic() < end: act()
log = open("{project.outside}/log", "wb", 0)
during(lambda: (print(".", flush=True), time.sleep(0.1)))
during(lambda: (log.write(b"."), time.sleep(0.1)))
during(lambda: None)
"""
    assert ended(project.run(python(code), "--allow-write", project.outside, *limits(project, idle="0.7s"))) == "exit"


def test_event_loop_that_wakes_itself_is_idle(project):
    code = "import os, time\nfd = os.eventfd(0)\nwhile True: os.eventfd_write(fd, 1); time.sleep(0.05)"
    assert ended(project.run(python(code), *limits(project, idle="0.5s"))) == "idle"


def test_gpu_work_is_work(project):
    rig = Rig(project, 1)
    running = project.start(
        "echo 1 > up; sleep 2; echo 1 > late; sleep 600", "--gpus", "1", *limits(project, idle="1s")
    )
    project.wait_for("up")
    rig.set("0.used", 50)
    project.wait_for("late")
    rig.set("0.used", 0)
    assert ended(project.finish(running)) == "idle"


def test_filling_disk_ends_the_agent_while_there_is_room_for_a_checkpoint(project):
    script = f"{SAVING} while :; do head -c 2000000 /dev/zero >> big; sleep 0.05; done"
    project.write(project.outside / "agent", script)
    flags = " ".join(limits(project, disk_free="70MiB"))
    run = f"{SUPERVISOR} run {flags} -- sh {project.outside}/agent; cat checkpoint"
    done = with_private_mounts(project, f"mount -t tmpfs -o size=80m none {project.root}; cd {project.root}; {run}")
    assert (ended(done), done.out) == ("disk", "saved\n")
    assert f"the disk of {project.root} had" in done.err


def test_disk_limit_holds_in_a_container_too(project, with_mounts):
    assert ended(project.run("sleep 600", *limits(project, disk_free="1000TB"))) == "disk"


def test_check_that_goes_past_a_limit_fails(project):
    done = project.run("true", "--contract", f"{SAVING} ({HOG}) & wait", *limits(project, memory="32MiB"))
    assert (done.outcome, "limits.memory is 32 MiB" in done.one("check.result")["reason"]) == ("failed", True)


def test_overnight_preset_lets_ordinary_work_finish(project):
    done = project.run("sleep 0.5", "--policy", "overnight", *limits(project, disk_free="1MiB"))
    assert (done.code, done.one("run.start")["policy"]["limits"]["memory"]) == (0, "90%")


@pytest.mark.parametrize(
    ("key", "value", "said"),
    [
        ("memory", 32, "Give it a unit"),
        ("memory", "120%", "like 90%"),
        ("memory", "lots", "not a size"),
        ("processes", 0, "above 0"),
        ("processes", True, "above 0"),
        ("processes", 2.5, "above 0"),
        ("idle", "0s", "no time to run"),
        ("disk_free", "-1GiB", "not a size"),
    ],
)
def test_bad_limit_is_explained(key, value, said):
    with pytest.raises(UsageError, match=f"limits.{key}.*{said}"):
        checked({"limits": {key: value}}, "policy.toml")
