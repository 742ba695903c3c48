"""What was stored in format 2 must open in every later release. It is never regenerated, and its key protects nothing.

`fix` worked in a copy that was applied, `edit` is an accepted review, and `tune` ran with --improve.
"""

import shutil
from dataclasses import replace
from hashlib import sha256

import pytest

from supervisor.daemon.client import create_queue_folder
from supervisor.daemon.queue import JobQueue
from supervisor.runner.job import Job
from supervisor.runs import pending
from supervisor.state_dir import StateDir
from support import independent
from support.inprocess import call
from support.project import REPOSITORY
from support.queueing import RUN_JOB

SAVED = REPOSITORY / "tests/format-2"
KEY = ("--key", SAVED / "public.pem")
OUTCOMES = {"fix": "passed", "edit": "review", "tune": "passed"}
UNDO, QUEUED = "undo-20261231-045727-d981", "20261231-045852-53e9"


@pytest.fixture
def project(project):
    shutil.copytree(SAVED / "state", project.state)
    project.state.chmod(0o700)
    return project


def test_runs_verify_with_their_signed_outcomes_and_give_back_their_trees(project):
    for number, (run, outcome) in enumerate([*OUTCOMES.items(), (SAVED / "run.zip", "passed")]):
        verified = call(project, "verify", run, *KEY, "--deep", "--require", "passed", "--json")
        assert (verified.code, verified.json["outcome"], verified.json["outcome_derived"]) == (0, outcome, True), run
        tree = project.outside / str(number)
        assert call(project, "replay", run, "--to", tree).code == 0
        assert independent.digest(independent.scan(tree)) == verified.json["tree"]["after"]
    assert {row["name"]: row["outcome"] for row in call(project, "ps", "--json").json} == OUTCOMES


def test_receipts_verify_with_their_contract_and_acceptance(project):
    passed = (*KEY, "--require", "passed")
    assert call(project, "verify", SAVED / "run.receipt.json", *passed, "--contract", SAVED / "policy.toml").code == 0
    review = call(project, "verify", SAVED / "review.receipt.json", *passed, "--json")
    assert (review.code, review.json["outcome"]) == (0, "review")
    assert review.json["acceptance"]["note"] == "The total is doubled on purpose."


def test_runs_show_what_they_did(project):
    fix = call(project, "show", "fix", "--json").json
    assert (fix["copy_state"], fix["pinned"], fix["group"], fix["holds"]) == ("applied", True, "night", ["card"])
    assert (fix["cost"]["usd"], fix["metrics"]["loss"]["value"]) == (0.105, 0.5)
    assert "1.25 at step 2" in call(project, "report", "fix", "-o", "-").out
    assert "total([1, 2]), 6)" in call(project, "show", "edit").out
    assert call(project, "show", "edit", "--json").json["git"]
    tune = call(project, "show", "tune").out
    assert "from 0.9 to 0.25" in tune and "rolled back, 0.7" in tune


def test_apply_can_be_undone(project):
    tree = project.outside / "tree"
    assert call(project, "replay", "fix", "--to", tree).code == 0
    undone = call(project, "restore", UNDO, "-C", tree)
    assert undone.code == 0, undone
    assert independent.digest(independent.scan(tree)) == call(project, "show", "fix", "--json").json["tree"]["before"]


def test_queued_job_is_listed_and_run(project):
    create_queue_folder(home := StateDir(project.state))
    home.pending.mkdir()
    shutil.copyfile(SAVED / "queue/queue.sqlite", (queue := JobQueue(home)).path)
    shutil.copyfile(SAVED / "queue/note.json", home.run(QUEUED).pending)
    queue.create()
    assert [(job.run, job.priority) for job in queue.list_jobs()] == [(QUEUED, 5)]
    assert pending.read(home.run(QUEUED)).digest == sha256(queue.read_job(QUEUED)).hexdigest()
    assert "test -e made" in call(project, "show", "later").out

    # Only its paths are replaced, by those of this machine.
    job = replace(Job.decode(queue.read_job(QUEUED)), workspace=str(project.root), environment=project.env)
    done = project.execute(*RUN_JOB, input=job.encode())
    assert (done.code, done.id, done.outcome) == (0, QUEUED, "passed"), done
    assert call(project, "verify", QUEUED, *KEY).code == 0
