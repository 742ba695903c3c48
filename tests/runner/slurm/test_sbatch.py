"""The sbatch options that a policy gives."""

import random
import shlex

import pytest

from supervisor.errors import UsageError
from supervisor.policy.load import validate_layer
from supervisor.policy.schema import Policy
from supervisor.runner.slurm.jobs import add_dependencies
from supervisor.runner.slurm.node import SlurmAllocation
from supervisor.runner.slurm.sbatch import SlurmJob, SlurmJobFiles, options_for
from supervisor.state_dir import StateDir
from support.project import BIN


def options(given=(), **tables):
    return options_for(Policy.model_validate(validate_layer({"slurm": {"options": given}, **tables}, "")))


def test_time_covers_every_attempt_with_its_checks():
    limits = {"timeout": "1h", "grace": "1m", "attempts": 2, "memory": "10GiB"}
    contract = {"check": [{"run": "true", "timeout": "9m"}]}
    assert options(limits=limits, contract=contract, hold={"gpus": 2}) == ["--gres=gpu:2", "--time=150", "--mem=11264M"]
    assert options(limits={"memory": "90%"}) == []


def test_users_own_options_replace_the_derived_ones():
    given = ["-t30", "--mem-per-cpu=2G", "--gres=gpu:a100:2"]
    assert options(given, limits={"timeout": "1h", "memory": "1GiB"}, hold={"gpus": "all"}) == given
    assert options(["--time-min=5"], limits={"timeout": "50m", "grace": 0}) == ["--time=60", "--time-min=5"]


def test_options_read_alike_however_they_are_typed():
    rng = random.Random(7)
    wanted = ["--partition=gpu", "-Alab", "--exclusive", "--comment=two words"]
    spellings = [(["--partition", "gpu"], ["--partition=gpu"]), (["-A", "lab"], ["-Alab"]), (["--exclusive"],)]
    for _ in range(50):
        words = [word for ways in spellings for word in rng.choice(ways)]
        cut = rng.randrange(len(words) + 1)
        typed = [" ".join(words[:cut]), *words[cut:], rng.choice(["--comment=two words", "--comment 'two words'"])]
        assert options(typed) == options(wanted) == options(shlex.join(wanted)) == wanted


@pytest.mark.parametrize(
    ("given", "hold", "message"),
    [
        (["partition=gpu"], {}, "not an option of sbatch"),
        (["-pgpu", "script.sh"], {}, "not an option of sbatch"),
        (["--comment 'open"], {}, "closing quotation"),
        (["--arr=1-9"], {}, "--array cannot be used"),
        (["-N 2"], {}, "one node"),
        (["-o", "out"], {}, "supervisor sets it"),
        (["--gres=gpu:1"], {}, "Add --gpus all"),
        ([], {"gpus": "all"}, "Give a number"),
        ([], {"gpu": 0}, "Slurm chooses the GPUs"),
    ],
)
def test_what_cannot_work_is_refused(given, hold, message):
    with pytest.raises(UsageError, match=message):
        options(given, hold=hold)


def test_job_depends_on_every_predecessor_that_slurm_still_runs():
    jobs = {"a": SlurmJob("1", "RUNNING"), "b": SlurmJob("2", "COMPLETED"), "c": SlurmJob("3", "PENDING")}
    assert add_dependencies(["a", "b", "c"], jobs, []) == ["--dependency=afterany:1:3"]
    assert add_dependencies(["b"], jobs, ["-p1"]) == ["-p1"]


@pytest.mark.parametrize(
    ("ending", "reason"),
    [("", "stopped"), (" DUE to SIGNAL Terminated", "stopped"), (" DUE TO TIME LIMIT", "preempted")],
)
def test_cancellation_is_recognised_in_every_wording(tmp_path, ending, reason):
    files = SlurmJobFiles(StateDir(tmp_path), "run")
    files.log.parent.mkdir()
    files.log.write_text(f"error: *** JOB 7 ON n1 CANCELLED AT 2026-01-31T22:04:05{ending} ***\n")
    allocation = SlurmAllocation(files, "7")
    assert (allocation.stop_reason()[0], allocation.max_grace_seconds()) == (reason, 20)


def test_without_slurm_nothing_is_queued(project):
    project.write("supervisor.toml", 'slurm.options = ["--account=theirs"]')
    done = project.run(["/bin/true"], "--on", "Slurm", env={"PATH": str(BIN)})
    assert (done.code, "no scontrol on PATH" in done.err, "ignoring slurm" in done.err) == (125, True, True)
    assert (project.cli("ps", "--json").json, 'did you mean "slurm"' in project.run("true", "--on", "slrum").err) == (
        [],
        True,
    )
