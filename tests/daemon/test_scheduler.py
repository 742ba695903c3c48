"""When a real daemon starts its jobs."""

from support.holds import FakeGpus, release_holds, start_holder, try_hold
from support.project import until
from support.queueing import gate


def test_job_waiting_for_a_gpu_blocks_none_and_then_keeps_to_the_limit(daemon, project):
    FakeGpus(project, 2)
    others = [start_holder(project, f"other{index}", "--gpu", str(index)) for index in (0, 1)]
    daemon.start(env={"SUPERVISOR_MAX_RUNS": "1"})
    # Real commands, since the loader must find the driver.
    gpu = ["--detach", "--gpus", "1", "--env", "FAKE_GPUS"]
    runs = [project.run(f"echo gpu{n} >> order; echo $SUPERVISOR_HELD", *gpu).out.strip() for n in (1, 2)]
    runs += [daemon.submit(gate("cpu1")), daemon.submit("echo cpu2 >> order")]
    daemon.wait_for_states(runs, "waiting", "queued", "running", "queued")
    assert daemon.rows()[runs[1]]["wants"] == ["1 GPU"]

    release_holds(project, "other1")
    others[1].wait()
    until(lambda: (daemon.home.queue / "turns" / runs[0]).read_bytes()[:1] == b"r")
    # With no slot for it, our job neither takes the GPU nor keeps it from others.
    until(lambda: try_hold(project, "--gpu", "1").code == 0)
    assert daemon.rows()[runs[0]]["state"] == "waiting"

    daemon.open_gates("cpu1", "other0")
    assert [daemon.wait(run) for run in runs] == [0, 0, 0, 0]
    assert daemon.order[2:] == ["cpu1", "gpu1", "gpu2", "cpu2"]
    assert "GPU-a" in daemon.call("logs", runs[0]).out


def test_job_follows_a_review_only_once_it_is_accepted(daemon):
    daemon.start()
    review = daemon.submit("touch a; exit 1", "--contract", "true")
    assert [daemon.wait(run) for run in (review, daemon.submit("true", "--after", review))] == [3, 125]
    assert daemon.call("accept", review).code == 0
    assert daemon.wait(daemon.submit("true", "--after", review)) == 0


def test_after_starts_only_if_that_run_exits_0(daemon, project):
    daemon.start()
    first = project.start(gate("first"))
    project.wait_for("order")
    runs = [daemon.submit(script, "--after", "last") for script in ("echo second >> order; exit 3", "echo no >> order")]
    runs.append(daemon.submit("echo nor >> order", "--after", runs[1][:-1]))
    assert [daemon.rows()[run]["state"] for run in runs] == ["queued"] * 3
    daemon.open_gates("first")
    assert [daemon.wait(run) for run in runs] == [3, 125, 125] and first.wait() == 0
    assert daemon.order == ["first", "second"]
    assert project.reasons(daemon.record(runs[1])) == ["after-not-met"]
    assert f"{runs[0]} (--after), which exited 3" in daemon.call("show", runs[1]).out
    assert daemon.call("verify", runs[2]).code == 0
