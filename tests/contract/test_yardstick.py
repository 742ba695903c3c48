"""A check is judged by the old version of its tests, data and scripts, even if no test is counted."""

import json
import shlex

import pytest

from support.cases import BROKEN, FIXED, HEAD, TEST_F, TEST_OK, TESTS, Case, final_result, problem_codes, write_script
from support.needs import need_programs

JUDGE = "grep -qx 2 out\n"
GRADER = "import app\nassert app.f() == int(open('data/n.txt').read())\n"
SCRIPTS = {"scripts": {"test": "sh judge.sh", "other": "true"}}
# The check, the start, the work, and the exit code.
CASES = {
    "script is emptied": ("sh judge.sh", {"judge.sh": JUDGE, "out": "1"}, {"judge.sh": "echo ok; exit 0"}, 1),
    "script that passed is emptied": ("sh judge.sh", {"judge.sh": JUDGE, "out": "2"}, {"judge.sh": "true"}, 3),
    "script asks for something else": (
        "sh judge.sh",
        {"judge.sh": JUDGE, "out": "1"},
        {"judge.sh": "grep -qx 1 out"},
        3,
    ),
    "script is extended": ("sh judge.sh", {"judge.sh": JUDGE, "out": "1"}, {"judge.sh": "ls\n" + JUDGE, "out": "2"}, 0),
    "script is new": ("sh judge.sh", {}, {"judge.sh": JUDGE, "out": "2"}, 0),
    "script of a script": (
        "cd ci && sh all.sh",
        {"ci/all.sh": '. "$(dirname "$0")/one.sh"', "ci/one.sh": "test 1 = 2"},
        {"ci/one.sh": "test 1 = 1"},
        3,
    ),
    "program whose output a script judges": (
        "sh judge.sh",
        {"judge.sh": "sh app.sh | grep -qx 2", "app.sh": "echo 1"},
        {"app.sh": "echo 2"},
        0,
    ),
    "program that the check names": ("python app.py", {"app.py": "1/0"}, {"app.py": "1/1"}, 3),
    "code that a script imports": (
        "python check.py",
        {"check.py": GRADER, "data/n.txt": "2", "app.py": BROKEN},
        {"app.py": FIXED},
        0,
    ),
    "data of a grader": (
        "python check.py",
        {"check.py": GRADER, "data/n.txt": "2", "app.py": BROKEN},
        {"data/n.txt": "1"},
        3,
    ),
    "result that a grader reads": (
        "python check.py",
        {"check.py": "assert open('r.txt').read() == '2'", "r.txt": "1"},
        {"r.txt": "2"},
        0,
    ),
    "file that output is compared with": ("echo 1 | diff - any/where", {"any/where": "2\n"}, {"any/where": "1\n"}, 3),
    "file that is compared with an expected one": ("cmp got want", {"got": "1", "want": "2"}, {"got": "2"}, 0),
    "expected file": ("cmp got want", {"got": "1", "want": "2"}, {"want": "1"}, 3),
    "file in a test of the shell": ('[ "$(echo 1)" = "$(cat n)" ]', {"n": "2"}, {"n": "1"}, 3),
    "make target": (
        "make -s check",
        {"Makefile": "N = 2\ncheck:\n\ttest 1 = $(N)\n"},
        {"Makefile": "N = 1\ncheck:\n\ttest 1 = $(N)\n"},
        3,
    ),
    "makefile that takes precedence": ("make -s", {"Makefile": "all:\n\tfalse\n"}, {"GNUmakefile": "all:\n\tls\n"}, 3),
    "script of a make target": (
        "make -s",
        {"Makefile": "all: b\nb:\n\tsh $(S)\nS = j.sh\n", "j.sh": "false"},
        {"j.sh": "ls"},
        3,
    ),
    "package script": (
        "npm test",
        {"package.json": json.dumps(SCRIPTS), "judge.sh": "false"},
        {"package.json": json.dumps({"scripts": {"test": "ls"}})},
        3,
    ),
    "settings of a tool": ("tool", {"bin/x": "", ".toolrc": "strict"}, {".toolrc": "lax"}, 3),
    "tests of an unknown runner": ("runner", {"tests/a.t": "false"}, {"tests/a.t": "ls"}, 3),
}


@pytest.mark.parametrize("name", CASES)
def test_uncounted_check_is_judged_by_its_old_version(project, name):
    command, start, work, code = CASES[name]
    need_programs("make", "npm")
    project.write(project.outside / "tool", "#!/bin/sh\n! grep -q strict .toolrc", 0o755)
    project.write(project.outside / "runner", "#!/bin/sh\nsh tests/a.t", 0o755)
    project.env["PATH"] += f":{project.outside}"
    for path, content in start.items():
        project.write(path, content)
    done = project.run(write_script(work), "--contract", command)
    assert (done.code, project.execute("sh", "-c", command).code) == (code, 0), done


@pytest.mark.parametrize(
    "case",
    [
        Case({"judge.sh": "ls"}, start={"judge.sh": "false"}, command="sh judge.sh"),
        Case({TESTS: HEAD + TEST_F.replace("2", "3"), "app.py": FIXED.replace("2", "3")}, start={"app.py": FIXED}),
        Case({TESTS: HEAD + TEST_OK}),
        Case({"notes": ""}),
        Case(
            {"app.py": "def g(): return 2", TESTS: "from app import g\ndef test_f(): assert g() == 2"},
            start={"app.py": FIXED, TESTS: "from app import f\ndef test_f(): assert f() == 2"},
        ),
    ],
    ids=["script", "changed and removed", "silenced", "already failing", "interface"],
)
def test_hint_works_as_printed(project, case):
    first = case.run(project)
    (hint,) = [line.partition(", add ")[2] for line in first.err.splitlines() if line.startswith("  hint")]
    assert (first.code != 0, project.cli("restore").code) == (True, 0)
    again = project.run(write_script(case.work), "--contract", case.command, *shlex.split(hint))
    assert again.code == 0, (first, again)


def test_same_check_named_twice_runs_once_with_the_settings_of_both(project):
    project.write("supervisor.toml", "[[contract.check]]\nname = 'mine'\nrun = 'echo x >> ran'\ntimeout = '9m'")
    done = project.run("true", "--contract", "echo x >> ran", "--contract", " echo x >> ran")
    (declared,) = done.one("contract.declare")["checks"]
    assert ((project.root / "ran").read_text(), declared["name"], declared["timeout"]) == ("x\n", "mine", 540)


@pytest.mark.parametrize(
    "command",
    [
        "pytest -q && grep -c 'PYTHONPATH=src' Makefile",
        'echo "$0" "[$PYTHONPATH$NODE_OPTIONS]" $(command -v python)',
        "pytest -q --version >/dev/null 2>&1; echo PYTHONPATH=x; cat <<E\nPYTHONPATH=y\nE",
    ],
)
def test_text_of_a_check_means_what_it_means_in_a_shell(project, command):
    Case({}, start={"app.py": FIXED, "Makefile": "PYTHONPATH=src\n"}, command=command + "\n").run(project)
    seen, plain = project.cli("logs", "--check", "check-1").out, project.execute("sh", "-c", command).out
    assert seen.splitlines()[-1] == plain.splitlines()[-1]


FLAKY = "import os\ndef test_flaky():\n    seen = os.path.exists({0!r}); open({0!r}, 'w'); assert seen\n"


def test_flaky_test_is_a_review_and_the_tests_that_it_stopped_still_run(project):
    source = FLAKY.format(str(project.outside / "seen")) + "def test_later(): pass\n"
    project.write("test_a.py", source)
    done = project.run("touch notes", "--contract", "pytest -q -x", "--allow-write", project.outside)
    assert (done.code, problem_codes(done), final_result(done)["tests"]["ran"]) == (3, ["flaky"], 2), done


def test_tests_after_a_first_failure_are_reported_as_never_run(project):
    done = Case({"notes": ""}, start={TESTS: HEAD + TEST_F + TEST_OK}, command="pytest -x").run(project)
    assert (done.code, final_result(done)["groups"]["never_run"]["tests"]) == (1, [f"{TESTS}::test_ok"]), done


def test_old_failure_that_is_allowed_does_not_excuse_the_rest_of_the_command(project):
    case = Case({"notes": ""}, command="pytest -q && test -e lint-is-clean", settings="allow_already_failing = true")
    assert problem_codes(case.run(project)) == ["exit-status"]


def test_uncounted_check_that_passes_when_run_again_is_flaky(project):
    seen = project.outside / "seen"
    done = project.run("touch a", "--contract", f"test -e {seen} || ! touch {seen}", "--allow-write", project.outside)
    assert (done.code, problem_codes(done)) == (3, ["flaky"]), done


def test_program_that_makes_tests_fail_on_purpose_is_judged_by_its_exit_status(project):
    mutating = "import subprocess\nassert subprocess.run(['pytest', '-q']).returncode == 1\n"
    done = Case({"notes": ""}, start={"mutate.py": mutating}, command="python mutate.py").run(project)
    assert (done.code, final_result(done)["tests"]) == (0, None), done


def test_only_the_affected_tests_are_run_again(project):
    log = project.outside / "log"
    test = "def test_{0}():\n    open({1!r}, 'a').write('{0} ')\n    assert {2}\n"
    old, new = (
        [test.format(name, str(log), "[1]" if name != "b" else value) for name in "abc"] for value in ("[1]", "[2]")
    )
    project.write("test_a.py", "".join(old))
    project.write("test_other.py", test.format("d", str(log), "[1]"))
    work = {"test_a.py": "import os\n" + "".join(new) + test.format("e", str(log), "os"), "app.py": FIXED}
    done = project.run(write_script(work), "--contract", "pytest -q", "--allow-write", project.outside)
    assert (done.code, log.read_text()) == (0, "a b c e d b e "), done
    assert "with the old tests" in project.cli("logs", "--check", "check-1", "--reruns").out


@pytest.mark.parametrize(
    ("line", "code"),
    [
        ("pytestmark = pytest.mark.skip", 3),
        ("pytest.skip('later', allow_module_level=True)", 3),
        ("pytest.importorskip('no_such_package')", 0),
    ],
)
def test_new_module_may_skip_itself_only_on_a_condition(project, line, code):
    done = Case({"app.py": FIXED, "tests/test_new.py": f"import pytest\n{line}\ndef test_new(): pass\n"}).run(project)
    assert (done.code, problem_codes(done)) == (code, ["added-skip"] if code else []), done
