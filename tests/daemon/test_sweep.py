"""Names, groups, priorities and retries in a real queue, and what a job takes from the shell that queued it."""

import os
import resource

from support.holds import FakeGpus, release_holds, start_holder
from support.project import SUPERVISOR, until
from support.queueing import gate


def test_sweep_waits_by_priority_is_stopped_as_a_group_and_is_retried(daemon, project):
    daemon.start()
    start_holder(project, "other", "--hold", "card", "--purpose", "notebook")
    low = daemon.submit("echo low >> order", "--hold", "card", "--name", "low", "--group", "sweep")
    until(lambda: "notebook" in daemon.rows()[low]["waits_for"])
    high = daemon.submit(gate("high"), "--hold", "card", "--name", "high", "--group", "sweep", "--priority", "5")
    merge = daemon.submit("echo merge >> order", "--after", "low", "--after", high[-4:], "--name", "merge")
    until(lambda: "behind high" in daemon.rows()[low]["waits_for"] and "notebook" in daemon.rows()[high]["waits_for"])
    assert "for run low, high" in daemon.call("show", "merge").out
    assert "notebook" in daemon.call("show", "high").out and "high waits for card" in daemon.call("ps").err

    release_holds(project, "other")
    until(lambda: "high" in daemon.order)
    daemon.wait_for_states([low], "waiting")
    assert daemon.call("stop", "--group", "sweep", "--now").out.split() == [low, "not-started", high, "interrupted"]
    assert daemon.wait("merge") == 125 and not daemon.events("job.set_back")
    rows = daemon.rows()
    assert (rows[low]["seconds"], rows[low]["started"], rows[merge]["after_all"]) == (0, None, [low, high])
    assert rows[low]["waited"] > 0 and daemon.call("show", "low").out.split()[2] == "0.0s"

    again = [daemon.call("retry", name).out.strip() for name in ("high", "low", "merge")]
    assert "has not ended" in daemon.call("retry", "high").err
    rows = daemon.rows()
    assert (rows[again[0]]["priority"], rows[again[0]]["retry_of"]) == (5, high)
    assert rows[again[2]]["after_all"] == [again[1], again[0]]
    daemon.open_gates("high")
    assert daemon.wait("merge") == 0 and daemon.order[-4:] == ["high", "high", "low", "merge"]
    assert list(daemon.rows("--group", "sweep")) == [low, high, *again[:2]]
    assert "nothing is left" in daemon.call("stop", "--all").err


def test_job_has_its_submitters_limits_and_nothing_of_the_shell_that_started_the_daemon(daemon, project):
    FakeGpus(project, 2)
    script = f"ulimit -n 200; nice -n 7 supervisor run --detach --env FAKE_GPUS --gpus 2 -- sh -c '{gate('a')}' > id"
    assert project.execute(SUPERVISOR, "hold", "--gpu", "0", "--", "sh", "-c", script).code == 0
    # It could ask for both cards, and it and the daemon outlive the hold.
    first, restricted = project.wait_for("id"), daemon.info["pid"]
    assert daemon.order == ["a"]
    assert [hold["inherited"] for hold in daemon.record(first).data("hold.acquire")] == [False, False]

    def restrict():
        resource.setrlimit(resource.RLIMIT_NOFILE, (300, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
        os.nice(2)

    second = project.run("ulimit -n; nice", "--detach", preexec_fn=restrict)
    assert "add --gpus 1" in second.err and daemon.info["pid"] != restricted
    daemon.open_gates("a")
    assert [daemon.wait(run) for run in (first, second.out.strip())] == [0, 0]
    assert daemon.call("logs", "last").out.split() == ["300", str(os.nice(0) + 2)]
