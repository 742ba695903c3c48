"""Whatever is killed or damaged, no job is lost silently and none starts twice."""

import fcntl
import os
import shutil
import signal
import sqlite3

import pytest

from supervisor.daemon import client, scheduler, server
from supervisor.daemon.queue import JobQueue, QueueDamaged, QueuedJob
from supervisor.errors import UsageError
from support.needs import with_private_mounts
from support.project import SUPERVISOR, until
from support.queueing import gate


def test_killed_daemon_stops_no_run_and_loses_no_job(daemon, project):
    daemon.start("--max-runs", "1")
    runs = [daemon.submit(f"echo said; {gate(name)}") for name in "abc"]
    follower = project.spawn(SUPERVISOR, "logs", "-f", runs[0])
    assert follower.stdout.readline() == b"said\n"
    follower.stdout.close()
    assert follower.wait() == 141

    daemon.kill()
    daemon.start("--max-runs", "1")
    # One that is submitted now has been seen by a round of scheduling, in which the running job kept its place.
    runs.append(daemon.submit("echo d >> order"))
    daemon.wait_for_states(runs, "running", "queued", "queued", "queued")
    daemon.open_gates(*"abc")
    assert [daemon.wait(run) for run in runs] == [0] * 4
    assert daemon.order == list("abcd")
    assert [event["run"] for event in daemon.events("job.started")] == runs


@pytest.mark.parametrize(("number", "code"), [(signal.SIGKILL, 70), (signal.SIGTERM, 130)], ids=["crash", "shutdown"])
def test_when_everything_ends_running_jobs_are_sealed_and_the_rest_go_on(daemon, number, code):
    daemon.start()
    runs = [daemon.submit(script, "--hold", "card") for script in (gate("a"), "echo b >> order", "echo c >> order")]
    daemon.wait_for_states(runs, "running", "waiting", "queued")
    assert daemon.order == ["a"]
    daemon.kill()
    daemon.kill_run(runs[1], number)
    daemon.kill_run(runs[0], number)
    daemon.start()
    until((daemon.record(runs[0]).path / "verdict.dsse.json").exists, "the daemon to seal it by itself")
    assert [daemon.wait(run) for run in runs] == [code, 0, 0]
    assert daemon.order == list("abc") and daemon.record(runs[0]).outcome == "interrupted"


def test_killed_waiter_keeps_its_place_while_another_process_removes_its_folder(daemon):
    daemon.start()
    runs = [daemon.submit(script, "--hold", "card") for script in (gate("a"), "echo b >> order", "echo c >> order")]
    daemon.wait_for_states(runs, "running", "waiting", "queued")
    daemon.kill()
    daemon.kill_run(runs[1], signal.SIGKILL)
    with open(next(daemon.project.state.glob(f"living/*/{runs[1]}")), "r+b") as mark:
        fcntl.flock(mark, fcntl.LOCK_EX)
        daemon.start()
        # Once a later job has run, the daemon has looked at these two more than once.
        assert daemon.wait(daemon.submit("true")) == 0
        assert runs[2] not in [event["run"] for event in daemon.events("job.started")]
    daemon.open_gates("a")
    assert ([daemon.wait(run) for run in runs], daemon.order) == ([0, 0, 0], list("abc"))


def test_damaged_queue_is_set_aside_and_its_jobs_are_accounted_for(daemon):
    daemon.start("--max-runs", "1")
    running, lost = daemon.submit(gate("a")), daemon.submit("echo lost >> order")
    daemon.wait_for_states([running], "running")
    daemon.kill()
    daemon.database.write_bytes(damaged := b"not a database" * 1000)
    daemon.start()
    assert daemon.wait(lost) == 125 and "damaged" in daemon.record(lost).one("run.stop")["message"]
    (aside,) = daemon.home.queue.glob("damaged-*")
    assert aside.read_bytes() == damaged and daemon.events("queue.damaged")[0]["kept_as"] == str(aside)
    assert str(aside) in daemon.call("ps").err

    # Under a running daemon, and where the jobs themselves are still whole.
    whole = daemon.submit("echo whole >> order", "--after", running)
    with sqlite3.connect(daemon.database) as db:
        db.execute("ALTER TABLE jobs RENAME COLUMN need TO garbled")
    db.close()
    until(lambda: len(daemon.events("queue.damaged")) == 2)
    daemon.open_gates("a")
    assert daemon.wait(whole) == 0 and daemon.order == ["a", "whole"]


def test_job_that_was_altered_or_lost_its_note_is_sealed_and_never_run(daemon):
    daemon.start("--max-runs", "1")
    daemon.submit(gate("a"))
    altered, without_note = daemon.submit("echo honest >> order"), daemon.submit("echo without_note >> order")
    daemon.kill()
    daemon.database.write_bytes(daemon.database.read_bytes().replace(b"honest", b"hoXest"))
    daemon.home.run(without_note).pending.write_text("{")
    daemon.open_gates("a")
    daemon.start()
    assert [daemon.wait(run) for run in (altered, without_note)] == [125, 125] and daemon.order == ["a"]
    assert daemon.record(altered).one("run.stop")["why"] == "job-lost"


@pytest.mark.parametrize("broken", [["/no/python"], ["sh", "-c", "exit 1"]], ids=["no python", "no module"])
def test_queued_job_survives_a_slow_installer(daemon, monkeypatch, broken):
    daemon.start("--max-runs", "1")
    first, second = daemon.submit(gate("a")), daemon.submit("echo b >> order")
    daemon.wait_for_states([first], "running")
    daemon.kill()
    daemon.open_gates("a")
    failing, tries = scheduler.Scheduler(daemon.home, 2), []
    monkeypatch.setattr(scheduler, "MAX_RETRY_SECONDS", 0)
    monkeypatch.setattr(client, "python_command", lambda module: tries.append(module) or broken)
    until(lambda: failing.dispatch() and (len(tries) > 10 or not JobQueue(daemon.home).read_job(second)))
    daemon.start()
    assert daemon.wait(second) == 0 and daemon.order == ["a", "b"]


def test_jobs_stay_queued_while_the_disk_is_full(project):
    script = f"""
        mkdir {project.state}; mount -t tmpfs -o size=20m,mode=700 none {project.state}
        supervisor run --detach -- true > first; supervisor wait $(cat first)
        head -c 19500k /dev/zero > {project.state}/filler
        supervisor run --detach -- touch made > second
        until grep -q "nearly full" {project.state}/queue/*/daemon.log; do sleep .05; done
        supervisor ps -n 0
        rm {project.state}/filler
        supervisor wait $(cat second) && ls made; supervisor daemon --stop
    """
    done = with_private_mounts(project, script)
    assert "queued" in done.out and done.out.endswith("made\n") and "is nearly full" in done.err, done


def test_queue_of_a_newer_format_is_left_alone(daemon):
    client.create_queue_folder(daemon.home)
    with sqlite3.connect(daemon.database) as db:
        db.execute("PRAGMA user_version = 3")
    db.close()
    before = daemon.database.read_bytes()
    with pytest.raises(UsageError, match="this version cannot read"):
        JobQueue(daemon.home).create()
    assert daemon.database.read_bytes() == before


@pytest.mark.parametrize("kept", [50, 4096, 9000, 20_000])
def test_queue_that_was_truncated_is_not_mistaken_for_an_empty_one(daemon, kept):
    client.create_queue_folder(daemon.home)
    queue = JobQueue(daemon.home)
    queue.create()
    queue.add(QueuedJob("a"), b"x" * 30_000)
    daemon.database.write_bytes(daemon.database.read_bytes()[:kept])
    with pytest.raises(QueueDamaged):
        queue.create()


def test_daemon_ends_when_its_state_folder_is_removed(daemon, project):
    daemon.start()
    until(lambda: daemon.events("daemon.started"))
    shutil.rmtree(project.state, ignore_errors=True)
    daemon.process.send_signal(signal.SIGCHLD)  # Wake it, so as not to wait for its next poll.
    assert daemon.process.wait(60) == 0


def test_socket_is_in_tmp_when_the_home_is_not_local(daemon, monkeypatch):
    monkeypatch.setattr(server, "LOCAL_FILE_SYSTEMS", set())
    lock = server.DaemonLock(daemon.home, {})
    with lock.listen():
        path = daemon.info["socket"]
    lock.close()
    assert path.startswith("/tmp/supervisor-daemon-") and not os.path.exists(path.rpartition("/")[0])
