"""Which of the contract's modules a run loads, and when."""

import re

from support.project import REPOSITORY, SUPERVISOR

FOR_OTHER_FEATURES = {"init", "metric_series", "figure", "evaluator_files", "training"}


def loaded_before_and_after_the_agent(project, *flags):
    """Python names each import on standard error, which the agent shares."""
    argv = [SUPERVISOR, "run", *flags, "--", "sh", "-c", "echo 'the agent' >&2; echo '<testsuite/>' > made.xml"]
    done = project.execute(*argv, env={"PYTHONVERBOSE": "1"})
    before, found, after = done.err.partition("the agent\n")
    assert found, done
    return [set(re.findall(r"import 'supervisor\.contract\.(\w+)'", part)) for part in (before, after)]


def test_run_with_nothing_to_check_loads_none_of_the_evaluator(project):
    assert loaded_before_and_after_the_agent(project, "--artifact", "made.xml") == [{"contract", "results"}, set()]


def test_run_with_a_check_has_loaded_all_of_it_before_the_agent_starts(project):
    policy = project.policy('[[contract.check]]\nname = "a"\nrun = "cp made.xml r.xml"\njunit = "r.xml"')
    everything = {path.stem for path in (REPOSITORY / "supervisor/contract").glob("[a-z]*")}
    assert loaded_before_and_after_the_agent(project, *policy) == [everything - FOR_OTHER_FEATURES, set()]
