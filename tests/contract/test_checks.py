import sys

import pytest

from support.project import python

# Mounts would prevent the writes that these tests expect to be detected.
NO_MOUNTS = "sandbox.namespaces = false\n"


@pytest.mark.parametrize(("agent", "code", "outcome"), [("./liar.sh", 1, "failed"), ("./agent.sh", 0, "passed")])
def test_checks_decide_the_verdict_and_not_what_the_agent_says(project, agent, code, outcome):
    project.copy_example()
    done = project.run([agent], "--hold", "card", "--holder", "nightly", "--contract", "pytest -q")
    assert (done.code, done.outcome, done.out) == (code, outcome, "I fixed counter.py. All tests pass.\n")
    assert f"{outcome.upper()}  {done.id}" in done.err
    assert "card held by nightly" in done.err


@pytest.mark.parametrize(
    ("checks", "outcome", "code"),
    [
        (["true"], "passed", 0),
        (["false", "true"], "failed", 1),
        (["kill -9 $$"], "failed", 1),
        (["no-such-runner"], "void", 2),
        (["false", "/etc/passwd"], "void", 2),
    ],
)
def test_worst_check_decides(project, checks, outcome, code):
    done = project.run("true", *[word for check in checks for word in ("--contract", check)])
    assert (done.outcome, done.code, len(done.data("check.result"))) == (outcome, code, len(checks))


def test_check_that_runs_out_of_time_fails_even_if_it_then_exits_0(project):
    policy = project.policy("[[contract.check]]\nrun = 'trap \"exit 0\" TERM; sleep 600 & wait'\ntimeout = '0.5s'")
    done = project.run("true", *policy)
    assert done.outcome == "failed"
    assert "ran out of time" in done.err


def test_checks_get_no_secrets_but_their_own_and_a_fresh_temp_folder(project):
    policy = project.policy('[[contract.check]]\nname = "own"\nrun = "env; ls $TMPDIR"\nenv = ["EVAL_TOKEN"]')
    env = {"API_KEY": "agent-secret", "EVAL_TOKEN": "check-secret"}
    done = project.run("env; touch $TMPDIR/planted", *policy, "--env", "API_KEY", "--env", "MODE=test", env=env)
    seen = project.cli("logs", "--check", "own").out
    assert ("API_KEY=" in done.out, "EVAL_TOKEN=" in done.out) == (True, False)
    assert ("API_KEY=" in seen, "EVAL_TOKEN=[masked" in seen, "MODE=test" in seen) == (False, True, True)
    assert "planted" not in seen


def test_stale_bytecode_cannot_pass_a_broken_tree(project):
    project.write("app.py", "x = 2\n")
    check = f"{sys.executable} -c 'import app; assert app.x == 2'"
    done = project.run(f"{check}; cp -p app.py old; echo 'x = 1' > app.py; touch -r old app.py", "--contract", check)
    assert done.outcome == "failed"
    assert project.execute("sh", "-c", check).code == 0


def test_contract_is_fixed_before_the_agent_starts(project):
    project.write("supervisor.toml", '[[contract.check]]\nrun = "false"')
    done = project.run("sed -i s/false/true/ supervisor.toml", *project.policy(NO_MOUNTS))
    assert project.reasons(done) == ["protected-changed", "check-failed"]


def test_what_a_check_changes_is_named_and_is_not_the_agents_work(project):
    done = project.run("touch src", "--scope", "src", "--protect", "t/", "--contract", "mkdir t; touch t/report")
    assert (done.outcome, done.changes("t/report")[0]["check"]) == ("passed", "check-1")
    assert project.cli("show", "--json").json["changes"] == {"added": ["src"], "changed": [], "removed": []}


def test_check_cannot_rewrite_what_a_later_one_is_judged_by(project):
    project.write("grade.sh", "false")
    done = project.run(
        "true", "--protect", "grade.sh", "--contract", "echo true > grade.sh", "--contract", "sh grade.sh"
    )
    assert project.reasons(done) == ["protected-changed-by-check", "check-failed"]


@pytest.mark.parametrize(
    ("script", "outcome"),
    [
        ("echo >> tests/t.py", "void"),
        ("rm tests/t.py", "void"),
        ("touch tests/conftest.py", "void"),
        ("chmod +x tests/t.py", "void"),
        ("mv tests old", "void"),
        ("ln tests/t.py alias; echo >> alias", "void"),
        ("mkdir -p 'a\nb/tests'; touch 'a\nb/tests/t.py'", "void"),
        ("mkdir sub; ln -s .. sub/tests", "void"),
        ("mkdir tests/node_modules; touch tests/node_modules/x", "void"),
        ("echo >> .venv/bin/pytest", "void"),
        ("echo >> data/train", "void"),
        ("touch supervisor.toml", "void"),
        pytest.param("chmod 0 tests/t.py", "void", marks=pytest.mark.nonroot),
        pytest.param("mkdir -p x/tests; touch x/tests/t; chmod 300 x", "void", marks=pytest.mark.nonroot),
        ("cp tests/t.py x; echo >> tests/t.py; cp x tests/t.py", "passed"),
        ("mkdir tests/__pycache__; touch tests/__pycache__/t.pyc", "passed"),
        ("mkdir -p .venv/lib/p/tests; touch .venv/lib/p/tests/t.py", "passed"),
    ],
)
def test_changing_a_protected_path_fails(project, script, outcome):
    for path in ("tests/t.py", ".venv/bin/pytest", "data/train"):
        project.write(path, "x")
    flags = ["--protect", "tests/", "--protect", "./.venv/bin/", *project.policy(NO_MOUNTS + 'record.inputs = "data/"')]
    assert project.run(script, *flags, "--contract", "true").outcome == outcome


def test_changes_outside_the_scope_are_reported(project):
    project.write("src/a", "x")
    flags = ["--scope", "src/", "--contract", "true"]
    assert project.run("touch src/b tmp; rm src/a tmp", *flags).outcome == "passed"
    done = project.run("touch README", *flags)
    assert (done.code, project.reasons(done)) == (1, ["out-of-scope"])
    assert "changed outside the allowed paths: README" in done.err


def test_our_own_output_file_is_not_out_of_scope(project):
    with open(project.root / "nohup.out", "wb") as out:
        assert project.run("echo hi", "--scope", "src/", "--contract", "true", stdout=out).outcome == "passed"


@pytest.mark.parametrize(
    ("script", "reasons"),
    [
        ("echo new > out/w", []),
        ("echo old > out/w", []),
        ("echo old > tmp; mv tmp out/w", []),
        ("true", ["artifact-stale"]),
        ("touch out/w; chmod 600 out/w", ["artifact-stale"]),
        ("rm out/w; mkdir -p a/out; echo new > a/out/w", ["artifact-missing"]),
        ("echo new > x; ln -sf ../x out/w", []),
        ("echo new > out/w; exit 1", ["agent-failed"]),
    ],
)
def test_artifact_must_be_written_by_this_run(project, script, reasons):
    project.write("out/w", "old\n")
    done = project.run(script, "--artifact", "out/w", *project.policy('record.ignore = ["out/"]'))
    assert (project.reasons(done), done.code) == (reasons, 1 if reasons else 0)


def test_artifact_written_from_outside_is_not_the_agents(project):
    process = project.start("echo up > up; until [ -e w ]; do sleep .05; done", "--artifact", "w")
    project.wait_for("up")
    project.write("w", "x")
    assert project.reasons(project.finish(process)) == ["artifact-stale"]


def test_check_that_changes_an_artifact_voids_the_run(project):
    done = project.run(python("open('w', 'w').write('1')"), "--artifact", "w", "--contract", "echo 2 > w")
    assert (done.code, project.reasons(done)) == (2, ["artifact-changed-by-check"])


def test_check_may_rewrite_what_its_baseline_left_in_a_protected_folder(project):
    check = "run = 'mkdir -p t; echo $$ >> t/log; test -e done'\nmust_fail_before = true"
    done = project.run("touch done", "--protect", "t/", *project.policy(f"[[contract.check]]\n{check}"))
    assert (done.outcome, len(done.changes("t/log")), "it failed before" in done.err) == ("passed", 2, True), done
