"""A serialised job, run as any scheduler would."""

import json

import pytest

from supervisor.errors import UsageError
from supervisor.runner.job import Job
from support.inprocess import call
from support.project import RunRecord, python
from support.queueing import RUN_JOB

FREEZE = """
import sys
from supervisor.state_dir import StateDir
from supervisor.runner.job import create_job, register_job
from supervisor.runner.request import read_policy
from supervisor.runner.submission import Submission
from supervisor.settings import load_settings
submission, home = Submission(sys.argv[1:], options={"env": ["MY_TOKEN"]}, on="other"), StateDir(load_settings().home)
with register_job(create_job(submission, *read_policy(submission), home), submission, home) as job:
    sys.stdout.buffer.write(job.encode())
"""


def submit_job(project, *argv, **options):
    done = project.execute(*python(FREEZE), *argv, **options)
    assert done.code == 0, done
    return done.stdout


def test_job_runs_once_as_it_was_submitted(project):
    project.write("supervisor.toml", '[[contract.check]]\nrun = "test -e made"')
    script = b'echo "$MY_TOKEN ${LATER-none} $(umask) $0" > made; cat'
    secrets = {"MY_TOKEN": "named-secret", "OTHER_TOKEN": "unnamed-secret", "TYPED_TOKEN": "typed-secret"}
    job = submit_job(project, "sh", "-c", script, b"caf\xe9", "typed-secret", env=secrets, umask=0o027)
    assert b"named-secret" in job and b"unnamed-secret" not in job
    assert b"-secret" not in next((project.state / "pending").iterdir()).read_bytes()
    project.write("supervisor.toml", '[[contract.check]]\nrun = "false"')
    assert call(project, "prune", "--keep", "0").code == 0

    done = project.execute(*RUN_JOB, input=job, cwd="/", env={"LATER": "1", "SUPERVISOR_HOME": "/nowhere"})
    assert (done.code, done.id, done.outcome) == (0, json.loads(job)["run"], "passed"), done
    assert (project.root / "made").read_bytes() == b"named-secret none 0027 caf\xe9\n"
    assert done.one("run.start")["argv"][-1] == "[masked:TYPED_TOKEN]"
    assert done.one("job.files")["put_back"] == ["supervisor.toml"]
    assert not list((project.state / "pending").iterdir())

    again = project.execute(*RUN_JOB, input=job)
    assert again.code == 125 and "started already" in again.err


def test_job_keeps_the_address_of_its_model(project):
    project.configure('record.models = true\n[[model]]\napi = "anthropic"\nkey = "THE_KEY"')
    env = {"THE_KEY": "made-up-key", "ANTHROPIC_BASE_URL": "http://127.0.0.1:9"}
    assert env.items() <= json.loads(submit_job(project, "true", env=env))["environment"].items()


@pytest.mark.parametrize("fate", ["was removed", "has become a link"])
def test_job_is_not_run_without_its_own_workspace(project, fate):
    (folder := project.root / "sub").mkdir()
    job = submit_job(project, "touch", "made", cwd=folder)
    folder.rmdir()
    if "link" in fate:
        folder.symlink_to(project.outside)
    done = project.execute(*RUN_JOB, input=job)
    assert done.outcome == "not-started" and fate in done.err and not list(project.outside.iterdir())


def test_job_that_can_no_longer_start_leaves_a_sealed_record(project):
    script = project.write(project.outside / "agent.sh", "#!/bin/sh\n", 0o755)
    job = submit_job(project, script)
    script.unlink()
    assert project.execute(*RUN_JOB, input=job).code == 125
    record = RunRecord(project.state / "runs" / json.loads(job)["run"])
    assert record.outcome == "not-started" and "agent.sh" in record.one("run.stop")["message"]
    assert project.cli("verify", record.id).code == 0


@pytest.mark.parametrize("encoded", [b"", b"[]", b"\xff", b'{"format": 1}', b'{"format": 2}', b"[" * 100_000], ids=len)
def test_malformed_job_is_refused(encoded):
    with pytest.raises(UsageError):
        Job.decode(encoded)
