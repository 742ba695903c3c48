"""The commands `init` and `doctor`."""

import os
import re

import pytest

from supervisor.policy.load import read_layer
from support.cases import BROKEN, CASE, CASE_F, HEAD, TEST_F
from support.holds import FakeGpus
from support.inprocess import call
from support.needs import need_programs

NODE_TEST = "require('node:test')('f', () => require('assert').equal(require('./app.js')(), 2))\n"
RUST_TEST = "#[test]\nfn f() { assert_eq!(app::f(), 2); }\n"
GO_TEST = 'package app\nimport "testing"\nfunc TestF(t *testing.T) { if f() != 2 { t.Fail() } }\n'
# Kind -> the program it needs, the expected summary, and its files. The first file is the one to fix.
PROJECTS = {
    "pytest": ("pytest", "ran 1 of 1", {"src/app.py": BROKEN, "tests/test_app.py": HEAD + TEST_F}),
    "unittest": ("python3", "ran 2 of 2", {"app.py": BROKEN, "tests/test_app.py": CASE + CASE_F}),
    "npm": (
        "node",
        "ran 1 of 1",
        {
            "app.js": "module.exports = () => 1\n",
            "app.test.js": NODE_TEST,
            "package.json": '\ufeff{"scripts": {"test": "node --test"}}',
        },
    ),
    "cargo": (
        "cargo",
        "ran 1 of 1",
        {
            "src/lib.rs": "pub fn f() -> u8 { 1 }\n",
            "tests/f.rs": RUST_TEST,
            "Cargo.toml": '[package]\nname = "app"\nversion = "0.1.0"\nedition = "2021"\n',
        },
    ),
    "go": (
        "go",
        "ran 1 of 1",
        {"app.go": "package app\nfunc f() int { return 1 }\n", "app_test.go": GO_TEST, "go.mod": "module app\n"},
    ),
}


@pytest.mark.parametrize("kind", PROJECTS)
def test_generated_policy_checks_the_project(project, kind):
    program, expected, files = PROJECTS[kind]
    need_programs(program)
    project.env["RUSTUP_HOME"] = os.environ.get("RUSTUP_HOME", os.path.expanduser("~/.rustup"))
    for path, content in files.items():
        project.write(path, content)
    assert re.search(rf"^  {kind} ", project.cli("init").out, re.MULTILINE)
    if kind not in ("go", "cargo"):  # A failure runs the check again, which compiles it anew.
        assert (done := project.run("true")).outcome == "failed", done
    done = project.run(["sed", "-i", "s/1/2/", next(iter(files))])
    assert (done.outcome, expected in done.err, "ignoring" in done.err) == ("passed", True, False), done


def test_commented_lines_are_valid_and_replacing_the_file_needs_force(project):
    project.write("test_a.py", TEST_F)
    assert project.cli("init").code == 0
    path = project.root / "supervisor.toml"
    path.write_text(re.sub(r"^# (?=\w+ = |\[\[)", "", path.read_text(), flags=re.MULTILINE))
    contract = read_layer(path, "", trusted=False)["contract"]
    assert (contract["check"][0]["min_tests"], contract["metric"][0]["min"]) == (10, 0.9)
    again = project.cli("init")
    assert (again.code, "--force" in again.err, "\nmin_tests" in path.read_text()) == (125, True, True)
    assert (project.cli("init", "--force").code, "\nmin_tests" in path.read_text()) == (0, False)


def test_unknown_project_gets_no_check_that_cannot_fail(project):
    assert "Found no" in project.cli("init").out
    assert project.run("true").outcome == "unchecked"
    assert project.cli("init", "-C", "nowhere").code == 125


def test_init_warns_if_the_folder_cannot_be_a_workspace(project):
    assert "No run can start here" in project.cli("init", "-C", str(project.base)).out
    assert "No run can start here" not in project.cli("init").out


def run_doctor(project, **options):
    done = project.cli("doctor", "--json", **options)
    return done.code, {trial["name"]: trial for trial in done.json["trials"]}


def test_doctor_passes_on_a_working_host(project, namespaces):
    FakeGpus(project, 2)
    project.configure('sandbox.env = ["FAKE_GPUS"]')
    code, found = run_doctor(project, env={"DOCKER_HOST": f"unix://{project.outside}/none"})
    assert (code, [name for name, trial in found.items() if trial["state"] != "ok"]) == (0, ["docker"])
    assert {"landlock", "seccomp", "namespaces", "recorder", "gpus", "holds", "key"} <= found.keys()
    assert "finds 2 of 2 GPUs" in found["gpus"]["found"]


def test_doctor_prints_a_fix_for_each_problem(project):
    project.write(project.outside / "bwrap", "#!/bin/sh\necho 'setting up uid map: Permission denied' >&2\n", 0o755)
    project.locks.mkdir()
    os.chmod(project.locks, 0o755)
    env = {"PATH": f"{project.outside}:{project.env['PATH']}", "SUPERVISOR_LANDLOCK_ABI": "0"}
    code, found = run_doctor(project, env=env | {"DOCKER_HOST": f"unix://{project.outside}/none"})
    assert (code, found["landlock"]["state"], found["holds"]["state"]) == (125, "broken", "broken")
    assert "bwrap-userns-restrict" in found["namespaces"]["fix"] and "lsm=" in found["landlock"]["fix"]
    assert found["holds"]["fix"] == f"chmod 1777 {project.locks}"


def test_training_project_gets_a_metric_and_no_pytest_until_it_has_tests(project):
    for path, content in {"pyproject.toml": "", "train.py": "import torch\n", "test.py": "print(score())\n"}.items():
        project.write(path, content)
    out, path = call(project, "init").out, project.root / "supervisor.toml"
    assert "--metric out/metrics.json:loss -- python3 train.py" in out and "pytest" not in out + path.read_text()
    path.write_text(re.sub(r"^# (?=\w+ = |\[\[)", "", path.read_text(), flags=re.MULTILINE))
    assert read_layer(path, "", trusted=False)["contract"]["metric"][0]["key"] == "loss"
    project.write("tests/test_a.py", TEST_F)
    assert "pytest -q" in call(project, "init", "--force").out
