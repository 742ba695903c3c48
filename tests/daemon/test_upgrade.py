"""Jobs that the first release queued must still run. Its saved queue is never regenerated."""

import fcntl
import shutil
from dataclasses import replace
from hashlib import sha256

from supervisor.daemon import client
from supervisor.daemon.queue import JobQueue, QueuedJob
from supervisor.install import python_command
from supervisor.runner.job import Job
from supervisor.runs import pending
from support import released
from support.queueing import RUN_JOB, gate

SAVED = released.SAVED / "queue"
RUN = "20260131-220405-7c56"


def test_job_queued_by_the_first_release_is_listed_and_run(daemon, project):
    client.create_queue_folder(daemon.home)
    daemon.home.pending.mkdir()
    shutil.copyfile(SAVED / "queue.sqlite", daemon.database)
    shutil.copyfile(SAVED / "note.json", daemon.home.run(RUN).pending)
    (queue := JobQueue(daemon.home)).create()
    assert queue.list_jobs() == [QueuedJob(RUN, (), "c4rd", False)]
    assert pending.read(daemon.home.run(RUN)).digest == sha256(queue.read_job(RUN)).hexdigest()
    assert (daemon.rows()[RUN]["state"], daemon.rows()[RUN]["wants"]) == ("queued", ["card"])
    assert "test -e made" in daemon.call("show", RUN).out

    # Only its paths are replaced, by those of this machine.
    job = replace(Job.decode(queue.read_job(RUN)), workspace=str(project.root), environment=project.env)
    done = project.execute(*RUN_JOB, input=job.encode())
    assert (done.code, done.id, done.outcome) == (0, RUN, "passed"), done
    assert done.one("run.start")["format"] == 1
    assert done.one("run.start")["policy"]["limits"]["timeout"] == 8 * 3600


def test_worker_can_be_started_as_the_first_releases_daemon_starts_it(daemon, project):
    """That daemon keeps running through an upgrade, and drops a job whose worker keeps failing."""
    daemon.start("--max-runs", "1")
    daemon.submit(gate("a"))
    run = daemon.submit("touch made", "--contract", "test -e made")
    daemon.kill()
    with open(daemon.home.queue / "turns" / run, "w+b", 0) as slot:
        fcntl.flock(slot, fcntl.LOCK_EX)
        slot.write(b"s")
        command = [*python_command("supervisor.daemon.starting"), str(slot.fileno()), run]
        encoded = JobQueue(daemon.home).read_job(run)
        done = project.execute(*command, input=encoded, env=Job.decode(encoded).environment, pass_fds=[slot.fileno()])
    assert (done.code, daemon.record(run).outcome) == (0, "passed"), done
    assert JobQueue(daemon.home).read_job(run) is None
