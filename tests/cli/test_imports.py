"""Start-up is mostly imports, so a command must load only what it needs."""


def test_commands_that_read_a_run_load_neither_the_sandbox_nor_the_policy(project):
    project.run("true")
    for command in ("show", "verify", "ps"):
        done = project.cli(command, env={"PYTHONPROFILEIMPORTTIME": "1"})
        loaded = {line.rpartition(" ")[2] for line in done.err.splitlines()}
        assert done.code == 0 and "supervisor.outcome.facts" in loaded
        assert not loaded & {"supervisor.backends.launcher", "supervisor.policy.schema"}
