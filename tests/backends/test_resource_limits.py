"""Each limit ends an agent that exceeds it. test_resource_monitors.py tests what counts towards a limit."""

import sys

import pytest

from supervisor.backends.resource_limits import process_ceiling
from supervisor.errors import UsageError
from supervisor.policy.load import validate_layer
from support.holds import FakeGpus
from support.needs import with_private_mounts
from support.project import SUPERVISOR, growing_limits, is_running, python, unique_sleep, until

SAVE_ON_TERM = "trap 'echo saved > checkpoint; exit 0' TERM; "
MEMORY_HOG = "dd if=/dev/zero bs=40M count=1 2>/dev/null | sleep 600"


def limit_flags(project, **values):
    return project.policy("[limits]\n" + "".join(f'{key} = "{value}"\n' for key, value in values.items()))


def end_reason(done):
    return done.one("agent.exit")["ended"]


def test_memory_of_the_whole_tree_counts_and_leaves_time_for_a_checkpoint(project, everywhere):
    done = project.run(f"{SAVE_ON_TERM} ({MEMORY_HOG}) & ({MEMORY_HOG}) & wait", *limit_flags(project, memory="64MiB"))
    assert (end_reason(done), done.code, (project.root / "checkpoint").read_text()) == ("memory", 143, "saved\n")
    assert "reached the memory limit and exited 0: it used " in done.err and "limits.memory is 64 MiB" in done.err


def test_files_in_shared_memory_count_as_memory(project, with_mounts):
    done = project.run("head -c 80000000 /dev/zero > /dev/shm/a; sleep 600", *limit_flags(project, memory="64MiB"))
    assert end_reason(done) == "memory"


def test_too_many_processes_are_killed_after_the_grace_period(project, everywhere):
    worker = unique_sleep()
    script = f"trap '' TERM; for i in 1 2 3 4 5 6; do (setsid {worker} &); done; {worker}"
    done = project.run(script, *limit_flags(project, processes=5, grace="0.2s"))
    assert (end_reason(done), done.code, is_running(worker)) == ("processes", 137, False)


# Not a shell, which would be suspended at the first sample above the limit.
BURST = """import os, signal, sys, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
for _ in range(int(sys.argv[1])):
    if not os.fork(): os.write(1, b"."); break
time.sleep(600)"""


def test_burst_of_forks_is_killed_at_the_ceiling_whatever_the_grace_period(project):
    done = project.run([sys.executable, "-ISc", BURST, "600"], *limit_flags(project, processes=5, grace="1h"))
    assert (end_reason(done), done.code, len(done.out) <= process_ceiling(5)) == ("processes", 137, True), done
    assert "it had 6 processes, and limits.processes is 5" in done.err


def test_untraced_burst_that_is_killed_at_once_still_names_its_limit(project):
    done = project.run(
        [sys.executable, "-ISc", BURST, "110"], "--recorder", "sample", *limit_flags(project, processes=5, grace="1h")
    )
    assert (end_reason(done), done.code) == ("processes", 137)


def test_threads_and_sequential_commands_stay_within_the_process_limit(project):
    code = """import os, threading, time
for _ in range(10): threading.Thread(target=time.sleep, args=(0.3,)).start()
for _ in range(10): os.system("true")"""
    done = project.run(python(code), "--policy", "overnight", *limit_flags(project, disk_free="1MiB", processes=5))
    assert (end_reason(done), done.code, done.one("run.start")["policy"]["limits"]["memory"]) == ("exit", 0, "90%")


def test_idle_agent_is_ended_though_it_polls_and_the_checks_run(project, everywhere):
    done = project.run("while :; do sleep 0.3; done", "--contract", "true", *limit_flags(project, idle="0.6s"))
    assert (end_reason(done), done.one("check.result")["status"], done.outcome) == ("idle", "passed", "failed")
    assert "the job was killed at the idle limit" in done.err


def test_agent_with_a_busy_gpu_is_not_idle(project):
    rig = FakeGpus(project, 1)
    for seconds in growing_limits(0.7):
        script = f"echo 1 > up-{seconds}; sleep {2 * seconds}; echo 1 > late; sleep 600"
        running = project.start(script, "--gpus", "1", *limit_flags(project, idle=f"{seconds}s"))
        project.wait_for(f"up-{seconds}")
        rig.set("0.used", 50)  # Not before the start, or the GPU would not be free.
        until(lambda running=running: (project.root / "late").exists() or running.poll() is not None)
        rig.set("0.used", 0)
        if (project.root / "late").exists():
            break
    assert end_reason(project.finish(running)) == "idle"


def test_filling_disk_ends_the_agent_while_there_is_room_for_a_checkpoint(project):
    script = f"{SAVE_ON_TERM} head -c 20000000 /dev/zero > big; sleep 600 & wait"
    project.write(project.outside / "agent", script)
    flags = " ".join(limit_flags(project, disk_free="70MiB"))
    run = f"{SUPERVISOR} run {flags} -- sh {project.outside}/agent; cat checkpoint"
    done = with_private_mounts(project, f"mount -t tmpfs -o size=80m none {project.root}; cd {project.root}; {run}")
    assert (end_reason(done), done.out) == ("disk", "saved\n")
    assert f"the disk of {project.root} had" in done.err


def test_disk_limit_holds_in_a_container_too(project, with_mounts):
    assert end_reason(project.run("sleep 600", *limit_flags(project, disk_free="1000TB"))) == "disk"


def test_check_that_goes_past_a_limit_fails(project):
    done = project.run(
        "true", "--contract", f"{SAVE_ON_TERM} ({MEMORY_HOG}) & wait", *limit_flags(project, memory="32MiB")
    )
    assert (done.outcome, "limits.memory is 32 MiB" in done.one("check.result")["reason"]) == ("failed", True)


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
        validate_layer({"limits": {key: value}}, "policy.toml")
