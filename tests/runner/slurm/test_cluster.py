"""Runs on a real two-node Slurm, driven from a third host that shares only the state folder."""

import json
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from support.holds import FakeGpus, uuid
from support.project import SUPERVISOR, RunRecord, is_running, unique_sleep, until
from support.slurm_cluster import SlurmCluster

pytestmark = pytest.mark.root


@pytest.fixture(scope="module")
def cluster():
    with SlurmCluster() as cluster:
        yield cluster


class LoginNode:
    def __init__(self, project, cluster):
        self.project, self.cluster = project, cluster
        project.env |= cluster.env

    def __call__(self, *arguments, **options):
        return self.project.execute(*self.cluster.login, SUPERVISOR, *arguments, **options)

    def submit(self, script, *flags, slurm=(), **options):
        flags = [*flags, *self.project.policy(f"slurm.options = {json.dumps(list(slurm))}")]
        done = self("run", "--on", "slurm", *flags, "--", "sh", "-c", script, **options)
        assert done.code == 0, done
        run = RunRecord(self.project.state / "runs" / done.out.removesuffix("\n"))
        run.job = done.err.split()[-1]
        return run

    def job(self, run):
        return dict(word.partition("=")[::2] for word in self.cluster.call("scontrol", "show", "job", run.job).split())

    def states(self):
        return {row["run"]: (row["outcome"] or row["state"], row["host"]) for row in self("ps", "--json").json}


@pytest.fixture
def login(project, cluster):
    yield LoginNode(project, cluster)
    cluster.call("scancel", "--user=0", "--quiet")


def leftover_files(project):
    return [path.name for folder in ("slurm", "pending", "notify") for path in (project.state / folder).glob("*")]


def test_runs_on_two_nodes_are_listed_followed_stopped_and_verified_from_the_login_node(project, login):
    script = "echo $MY_TOKEN ${OTHER_KEY-none} $(umask); echo 1 > up; until [ -e go ]; do sleep 0.05; done; echo end"
    flags = ("--env", "MY_TOKEN", "--contract", "test -e up", *project.policy('notify.command = "cat > notified"'))
    first = login.submit(script, *flags, slurm=["-w n1"], env={"MY_TOKEN": "hunter2", "OTHER_KEY": "x"}, umask=0o027)
    saving = "trap 'sleep 0.3; echo 1 > saved; exit' TERM; echo 1 > up2; sleep 600 & wait"
    second = login.submit(saving, slurm=["--nodelist=n2"])
    third = login.submit("true", slurm=["--hold"])
    follower = project.spawn(*login.cluster.login, SUPERVISOR, "logs", "-f", first.id)
    project.wait_for("up"), project.wait_for("up2")
    assert login.states() == {first.id: ("running", "n1"), second.id: ("running", "n2"), third.id: ("queued", "login")}
    assert follower.stdout.readline() == b"[masked:MY_TOKEN] none 0027\n"
    for folder in (project.state, login.cluster.folder):
        assert not [path for path in folder.rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()]

    assert login("stop", second.id, third.id).out == f"{second.id}  interrupted\n{third.id}  not-started\n"
    assert (project.wait_for("saved"), second.one("run.stop")["why"]) == ("1", "stopped")
    assert login.job(third)["JobState"] == "CANCELLED"

    project.write("go", "")
    assert (login("wait", first.id).code, follower.communicate()[0]) == (0, b"end\n")
    assert login("verify", first.id, "--require", "passed").code == 0
    assert f"job {first.job} on n1" in login("show", first.id).out
    assert json.loads(project.wait_for(project.home / "notified"))["outcome"] == "passed"
    until(lambda: not leftover_files(project))
    assert {path.name for path in project.state.rglob("*.sqlite")} == {
        f"index-{host}.sqlite" for host in ("login", "n1", "n2")
    }


def test_gpus_and_limits_are_slurms_and_the_run_holds_the_gpu_that_it_was_given(project, login):
    FakeGpus(project, 2)
    login.cluster.call("sbatch", "--gres=gpu:1", "-o/dev/null", "-D/", "--wrap=sleep 600")
    policy = project.policy('limits.memory = "1GiB"\nlimits.timeout = "1h"\nsandbox.env = ["FAKE_GPUS"]')
    run = login.submit("echo $CUDA_VISIBLE_DEVICES; exit 3", "--gpus", "1", *policy, env={"CUDA_VISIBLE_DEVICES": "0"})
    assert (login("wait").code, login("logs").out, run.one("hold.acquire")["resource"]) == (3, "1\n", uuid(1))
    job = login.job(run)
    assert (job["TimeLimit"], job["MinMemoryNode"], job["TresPerNode"][-5:]) == ("01:12:00", "1.50G", "gpu:1")


def test_preemption_leaves_time_for_a_checkpoint_and_seals_the_run_before_slurms_kill(project, login):
    worker = unique_sleep()
    script = f"trap 'echo 1 > saved' TERM; echo 1 > up; while :; do {worker}; done"
    run = login.submit(script, *project.policy('limits.grace = "10m"\nlimits.memory = "50%"'), slurm=["-wn1"])
    project.wait_for("up")
    login.cluster.call("sbatch", "-purgent", "-wn1", "--exclusive", "-o/dev/null", "-D/", "--wrap=true")
    done = login("wait")
    assert (done.code, run.outcome, run.one("run.stop")["why"]) == (70, "interrupted", "preempted"), done
    assert (f"Slurm ended job {run.job}: preemption" in done.err, is_running(worker)) == (True, False)
    assert run.changes("saved") and login("verify").code == 0
    assert run.one("run.start")["policy"]["limits"]["memory"] == 500 << 20
    until(lambda: login.job(run)["JobState"] == "PREEMPTED")


def test_run_that_was_killed_is_sealed_by_its_own_node(project, login):
    run = login.submit("echo 1 > up; sleep 600", slurm=["-wn2"])
    project.wait_for("up")
    ours = psutil.Process(login.cluster.process.pid).children(recursive=True)
    next(process for process in ours if process.cmdline()[-1:] == [run.id]).kill()
    done = login("wait")
    assert (done.code, run.one("run.stop")["why"], "will write the verdict on n2" in done.err) == (70, "died", True), (
        done
    )


def test_wait_does_not_last_for_ever_when_the_node_cannot_seal(project, login):
    run = login.submit("echo 1 > up; sleep 600", slurm=["-wn1"])
    project.wait_for("up")
    login.cluster.call("scontrol", "update", "NodeName=n1", "State=DRAIN", "Reason=test")
    ours = psutil.Process(login.cluster.process.pid).children(recursive=True)
    next(process for process in ours if process.cmdline()[-1:] == [run.id]).kill()
    until(lambda: login.states()[run.id] == ("unknown", "n1"))
    os.utime(project.state / f"slurm/.{run.id}.gone", (0, 0))
    assert (login("wait").code, login("verify").code) == (70, 3)
    login.cluster.call("scontrol", "update", "NodeName=n1", "State=RESUME")
    until((run.path / "verdict.dsse.json").exists)


def test_job_cancelled_in_slurms_queue_is_sealed_and_so_is_the_one_after_it(project, login):
    first = login.submit("touch ran", *project.policy('notify.command = "cat > notified"'), slurm=["--hold"])
    second = login.submit("touch ran", "--after", first.id)
    assert login.job(second)["Dependency"].startswith(f"afterany:{first.job}")
    login.cluster.call("scancel", first.job)
    assert (login("wait", second.id).code, second.one("run.stop")["why"]) == (125, "after-not-met")
    assert (first.outcome, "ended as CANCELLED" in first.one("run.stop")["message"]) == ("not-started", True)
    assert json.loads(project.wait_for(project.home / "notified"))["run"] == first.id
    assert not (project.root / "ran").exists()
    again = RunRecord(
        project.state / "runs" / login("retry", second.id, "--after", login.submit("true").id).out.strip()
    )
    assert (login("wait", again.id).code, again.one("run.start")["queued"]["on"]) == (0, "slurm")


def test_daemon_notices_by_itself_that_slurm_dropped_the_run_which_its_job_follows(project, login):
    first = login.submit("true", slurm=["--hold"])
    # A daemon that knows nothing of Slurm, as under systemd.
    quiet = {"SLURM_CONF": None, "SUPERVISOR_DASHBOARD": "false"}
    project.spawn(*login.cluster.login, SUPERVISOR, "daemon", env=quiet, stderr=subprocess.DEVNULL)
    until(lambda: list(project.state.glob("queue/login/queue.sqlite")))
    second = RunRecord(project.state / "runs" / login("run", "--detach", "--after", first.id, "--", "true").out.strip())
    login.cluster.call("scancel", first.job)
    until((second.path / "verdict.dsse.json").exists)
    assert (first.outcome, second.one("run.stop")["why"]) == ("not-started", "after-not-met")


def test_what_slurm_refuses_fails_at_submission_and_leaves_nothing(project, login):
    for policy, command, message in [
        ('slurm.options = "-p nosuch"\nnotify.command = "true"', "true", "nvalid partition"),
        ("hold.gpus = 3", "true", "It was given --gres=gpu:3"),
        ("", "./missing", "there is no file"),
    ]:
        done = login("run", "--on", "slurm", *project.policy(policy), "--", command)
        assert (done.code, done.out, message in done.err, leftover_files(project)) == (125, "", True, []), done


def test_agent_cannot_leave_its_sandbox_through_sbatch(project, login):
    escape = "timeout 5 sbatch -H -o/dev/null -D/ --wrap=true"
    code = f"""import supervisor
job = supervisor.run(["sh", "-c", "{escape}"], env=["SLURM_CONF"], on="slurm")
print(job.outcome, job.wait().exit_code != 0)"""
    assert project.execute(*login.cluster.login, sys.executable, "-c", code).out == "queued True\n"
    assert "Munge encode failed" in login("logs").out
    assert "wrap" not in login.cluster.call("squeue", "-tPD", "-o%j")
    assert project.execute(*login.cluster.login, "sh", "-c", escape).code == 0


def test_job_runs_what_was_submitted_and_copies_are_made_on_the_login_node(project, login):
    project.write("train", "submitted\n")
    job = login.submit("cat train > model", slurm=["--hold"])
    script = "echo $SUPERVISOR_COPY >> train"
    group = login("run", "--on", "slurm", "--copies", "2", "--after", job.id, "--", "sh", "-c", script).out.split()
    project.write("train", "edited\n")
    login.cluster.call("scontrol", "release", job.job)
    copies = [login("wait", run, "--json").json["copy"] for run in group]
    assert [Path(copy, "train").read_text() for copy in copies] == ["submitted\n1\n", "submitted\n2\n"]
    assert (project.wait_for("model"), project.wait_for("train")) == ("submitted", "edited")
