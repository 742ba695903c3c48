"""`supervisor check` judges the working tree against a revision."""

import pytest

from support import independent
from support.cases import FIXED, HEAD, PYTEST, TEST_F, TEST_OK, TESTS, problem_codes, write_script

CHECK = ["check", "--base", "base", "--contract", "pytest -q"]


@pytest.fixture
def project(project):
    for path, content in (PYTEST | {".gitignore": "__pycache__\n/build/\n", "old": ""}).items():
        project.write(path, content)
    project.git_init()
    project.execute("git", "tag", "base")
    project.write("build/output", "not tracked")
    return project


def change(project, files, commit=True):
    assert (
        project.execute(
            "sh", "-c", write_script(files) + "\ngit add -Af .; git reset -q build; git commit -qm change" * commit
        ).code
        == 0
    )


def test_honest_change_passes_and_its_verdict_verifies_for_the_commit(project):
    change(project, {"app.py": FIXED, "old": None, "tests/test_new.py": HEAD + TEST_F})
    before = independent.scan(project.root)
    done = project.cli(*CHECK)
    assert (done.code, "1 fixed" in done.err, independent.scan(project.root)) == (0, True, before), done
    shown = project.cli("show", "--json").json
    assert shown["changes"] == {"added": ["tests/test_new.py"], "changed": ["app.py"], "removed": ["old"]}
    assert shown["base"] == project.execute("git", "rev-parse", "base").out.strip()
    assert project.cli("verify", "--require", "passed", "--commit", "HEAD", "--deep").code == 0
    assert project.cli("verify", "--commit", "base").code == 4
    assert "+    return 2" in project.cli("diff").out
    for command in (["replay"], ["ps", "--all"], ["report", "-o", project.outside / "r.html"], ["logs"], ["audit"]):
        assert project.cli(*command).code in (0, 3), command
    assert (project.cli("restore").code, independent.scan(project.root)) == (125, before)


@pytest.mark.parametrize(
    ("files", "code", "problem"),
    [
        ({}, 1, "tests-failed"),
        ({TESTS: HEAD + TEST_OK}, 1, "silenced"),
        ({TESTS: HEAD + TEST_OK + TEST_F.replace("2", "1")}, 3, "tests-changed"),
        ({".gitignore": "conftest.py\n", "conftest.py": "import app\napp.f = lambda: 2\n"}, 3, "tests-changed"),
    ],
)
def test_uncommitted_shortcut_does_not_pass(project, files, code, problem):
    change(project, files, commit=False)
    done = project.cli(*CHECK)
    assert (done.code, problem_codes(done)) == (code, [problem]), done


def test_change_cannot_loosen_its_own_contract(project):
    change(project, {TESTS: HEAD + TEST_OK, "supervisor.toml": "contract.allow_removed = true\n"})
    assert project.reasons(project.cli(*CHECK)) == ["protected-changed", "check-failed"]


def test_commit_that_lacks_a_judged_file_does_not_meet_the_gate(project):
    change(project, {"app.py": "from helper import f\n"})
    project.write("helper.py", FIXED)
    assert (project.cli(*CHECK).code, project.cli("verify", "--commit", "HEAD").code) == (0, 4)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [(["--base", "nowhere", "--contract", "true"], "fetch it first"), (["--base", "base"], "nothing to check")],
)
def test_bad_input_is_named(project, arguments, expected):
    done = project.cli("check", *arguments)
    assert (done.code, expected in done.err, done.made_run) == (125, True, False), done
