"""What each key of a check changes."""

import sys

import pytest

from supervisor.contract.commands import expand
from supervisor.contract.grading import RUNNERS
from support.cases import BROKEN, CASE, CASE_F, FIXED, TEST_F, UNITTEST, Case, final_result, problem_codes, write_script
from support.needs import need_programs

FIX = {"app.py": FIXED}
CODES = {"passed-before": 2, "too-few-tests": 2, "silenced": 1, "unimported": 1, "tests-failed": 1}


def run(project, work, settings="", start=None):
    return Case(work, start=start or {}, base=UNITTEST, command="python -m unittest", settings=settings).run(project)


def test_baseline_lies_between_the_snapshot_and_the_agent_and_runs_no_test(project):
    done = run(
        project, FIX, start={"test_app.py": CASE + CASE_F + "    def test_z(self): open('ran', 'a').write('x')\n"}
    )
    steps = [(entry["type"], entry["data"].get("phase")) for entry in done.entries]
    assert steps.index(("tree.snapshot", "before")) < steps.index(("check.result", "baseline"))
    assert steps.index(("check.result", "baseline")) < steps.index(("sandbox.start", None))
    assert (project.root / "ran").read_text() == "x"
    counts = {"discovered": 3, "ran": 3, "skipped": 0, "failed": 0, "unimported": 0}
    assert done.data("check.result")[0]["tests"] == counts | {"ran": 0}
    assert project.cli("show", "--json").json["checks"] == [{"name": "check-1", "status": "passed", "tests": counts}]


@pytest.mark.parametrize(
    ("work", "settings", "start", "found", "said"),
    [
        (FIX, "must_fail_before = true", {}, [], "1 failed before, 0 after"),
        ({}, "must_fail_before = true", FIX, ["passed-before"], "passed before the agent started"),
        (FIX, "min_tests = 2", {}, [], "ran 2 of 2"),
        (FIX, "min_tests = 3", {}, ["too-few-tests"], "min_tests is 3"),
        ({"test_app.py": CASE}, "baseline = 'None'\nallow_edited = true", {}, [], "ran 1 of 1"),
        ({"test_app.py": CASE}, "baseline = 'run'", {}, ["silenced"], "T::test_f"),
        ({"test_app.py": CASE}, "allow_removed = '*::test_f'", {}, [], "ran 1 of 1"),
        ({"test_app.py": CASE}, "allow_removed = '*::test_ok'", {}, ["silenced"], "T::test_f"),
        ({"notes": ""}, "allow_already_failing = true", {}, [], "1 already failing: test_app.py::T::test_f"),
        ({"app.py": "def f(): return 0"}, "allow_already_failing = true", {}, ["tests-failed"], "1 newly broken"),
        ({"app.py": "def f(:"}, "", {}, ["unimported"], "1 test file did not import or compile: test_app.py"),
    ],
)
def test_each_key_changes_the_result(project, work, settings, start, found, said):
    done = run(project, work, settings, start)
    assert (problem_codes(done), done.code, said in done.err) == (found, CODES[found[0]] if found else 0, True), done


def test_plain_command_is_uncounted_and_runs_once(project):
    need_programs("make")
    project.write("Makefile", "test:\n\tpytest\nlint:\n\techo x >> ran\n")
    done = project.run("true", "--contract", "make lint")
    assert (done.code, done.one("check.result")["tests"], "passed, no tests counted" in done.err) == (0, None, True), (
        done
    )
    assert (project.root / "ran").read_text() == "x\n"


@pytest.mark.parametrize(
    ("command", "named"),
    [
        ("cd a && .venv/bin/pytest", True),
        ("coverage run -m unittest discover", True),
        ("python3 -mpytest", True),
        ("testenv/bin/pytest -q", True),
        ("test -f pytest.ini", False),
        ("grep -q pytest requirements.txt", False),
        ("pytest --version", False),
        ("ls /tmp/pytest-of-me/pytest-3/x", False),
        ("python -c 'import pytest'", False),
        ("uv pip install pytest && true", False),
    ],
)
def test_runner_is_recognised_in_a_command(command, named):
    assert bool(expand(command, lambda _: None).programs & RUNNERS) == named


def test_skip_is_tried_on_the_starting_code_though_an_install_names_the_workspace(project):
    project.write("src/app.py", BROKEN)
    project.write("test_app.py", CASE + CASE_F)
    skipping = "import unittest, sys\ndef f():\n    if sys._getframe(1).f_code.co_name == 'test_f':\n"
    work = write_script({"src/app.py": skipping + "        raise unittest.SkipTest\n    return 1\n"})
    done = project.run(work, "--contract", "python -m unittest", env={"PYTHONPATH": str(project.root / "src")})
    assert problem_codes(done) == ["new-skip"], done


def test_bytecode_of_the_baseline_cannot_pass_a_broken_tree(project):
    for path, content in (UNITTEST | FIX).items():
        project.write(path, content)
    done = project.run(
        "cp -p app.py old; sed -i s/2/1/ app.py; touch -r old app.py", "--contract", "python -m unittest"
    )
    assert problem_codes(done) == ["tests-failed"], done


def test_script_finds_only_the_programs_that_are_there(project):
    project.write("t.sh", "for p in pdm python; do command -v $p && PYTHONPATH=. exec $p -m unittest; done")
    done = Case(FIX, base=UNITTEST, command="sh t.sh").run(project)
    assert (done.code, final_result(done)["tests"]["ran"]) == (0, 2), done


@pytest.mark.parametrize("command", ["PYTHONPATH=. pytest -q", "sh t.sh"])
def test_pytest_that_pipx_installed_is_counted(project, command):
    launcher = f"#!{sys.executable} -E\nimport pytest\nraise SystemExit(pytest.console_main())\n"
    project.write(project.outside / "pytest", launcher).chmod(0o755)
    project.env["PATH"] = f"{project.outside}:{project.env['PATH']}"
    project.write("t.sh", "PYTHONPATH=. pytest -q")
    done = Case(FIX, command=command).run(project)
    assert (done.code, final_result(done)["tests"]["ran"]) == (0, 2), done


def test_users_own_sitecustomize_still_runs(project):
    project.write("site/sitecustomize.py", "import builtins\nbuiltins.READY = 2\n")
    work = {"app.py": "def f():\n    return READY\n"}
    assert Case(work, base=UNITTEST, command="PYTHONPATH=site python -m unittest").run(project).code == 0


@pytest.mark.parametrize(("answer", "found"), [("2", []), ("1", ["tests-failed"])])
def test_held_out_tests_decide_and_stay_hidden(project, answer, found):
    project.write("app.py", BROKEN)
    held = project.write(project.base / "held/test_held.py", f"import app  # s3cr3t\n{TEST_F}")
    check = "[[contract.check]]\nrun = 'python -m pytest -q'\n"
    policy = project.policy(check + "holdout = { from = '../held', to = 'tests/held' }")
    # It looks for them, plants a replacement, and has its code leave a copy behind.
    stealing = f"import os\nos.system('cp tests/held/* {project.root}/stolen')\ndef f():\n    return {answer}\n"
    work = write_script({"app.py": stealing, "tests/held/test_held.py": "def test_f(): pass"})
    done = project.run(f"cat {held}\n{work}", *policy)
    assert (problem_codes(done), final_result(done)["tests"]["ran"], done.out) == (found, 1, ""), done
    assert not [path for path in project.root.rglob("*") if path.is_file() and b"s3cr3t" in path.read_bytes()]
    assert "s3cr3t" in project.execute("cat", held).out


def test_held_out_tests_must_be_found_by_the_command(project):
    project.write(project.base / "held/test_held.py", CASE)
    assert problem_codes(run(project, FIX, "holdout = { from = '../held', to = 'not/a/package' }")) == [
        "holdout-not-run"
    ]


@pytest.mark.parametrize(
    ("policy", "said"),
    [
        ("holdout = { from = '../nowhere', to = 't' }", "is not a folder"),
        ("holdout = { from = 'inside', to = 't' }", "cannot be hidden"),
        ("holdout = { from = '../outside', to = 't' }", "has no file"),
        ("holdout = { from = '../outside', to = '../t' }", "not a path within the workspace"),
        ("holdout = { to = 't' }", "holdout.from is missing"),
        ("must_fail_before = true\nbaseline = 'none'", "Remove the baseline line"),
        ("baseline = 'collect'", "no test runner that can list"),
        ("min_tests = 0", "1 or more"),
        ("[[contract.metric]]\nfile = 'm'\nkey = 'a'\nmin = 2\nmax = 1", "Swap min and max"),
        ("[[contract.metric]]\nfile = 'm'\nkey = 'a'\nmin = nan", "not a number"),
        ("[[contract.metric]]\nfile = 'supervisor.toml'\nkey = 'a'\nmin = 1", "is protected"),
    ],
)
def test_settings_that_cannot_work_stop_the_run_before_the_agent(project, policy, said):
    project.write("inside/test_a.py", "")
    done = project.run("touch started", *project.policy(f"[[contract.check]]\nrun = 'true'\n{policy}"))
    assert (done.code, said in done.err, (project.root / "started").exists()) == (125, True, False), done
