"""Reading JUnit XML reports, and checks that are counted from them."""

import json
import random
from xml.sax.saxutils import quoteattr

import pytest

from supervisor.contract import results
from supervisor.contract.adapters import junit
from supervisor.contract.results import Unusable
from support.cases import final_result, problem_codes, write_script
from support.project import REPOSITORY

SAMPLES = REPOSITORY.parent / "shared/data/junit"
# The right counts where counting elements gives wrong ones: discovered, ran, skipped, failed, unimported.
CORRECT_COUNTS = {
    "ctest-mixed.xml": (5, 5, 2, 2, 0),  # A missing program is a failure.
    "go-junit-report-build-failed.xml": (2, 2, 0, 0, 3),
    "gotestsum-rerun.xml": (3, 3, 1, 0, 0),
    "gotestsum.xml": (59, 59, 5, 12, 1),
    "jest-suite-errors.xml": (0, 0, 0, 0, 2),
    "nextest-setup-script.xml": (0, 0, 0, 0, 0),
    "pytest9-collection-error-continued.xml": (3, 3, 1, 0, 1),
    "pytest9-collection-error.xml": (1, 1, 1, 0, 1),
    "pytest9-early-exit.xml": (2, 1, 0, 0, 0),
    "pytest9-outcomes.xml": (9, 9, 2, 5, 0),
    "pytest9-rerun.xml": (3, 3, 0, 1, 0),
    "vitest3-mixed.xml": (5, 5, 2, 2, 1),
}
CHILD = {"passed": "", "failed": "<failure/>", "error": "<error/>", "skipped": "<skipped/>"}


def report(**outcomes):
    cases = (
        f'<testcase classname="c" name="{name}">{CHILD[outcome]}</testcase>\n' for name, outcome in outcomes.items()
    )
    return f'<?xml version="1.0" encoding="UTF-8"?>\n<testsuite name="s" tests="99">\n{"".join(cases)}</testsuite>\n'


def read(data):
    junit.add_report(parsed := results.TestResults(), data, "/workspace")
    return parsed


def counts(data):
    return tuple(read(data).counts().values())


@pytest.mark.skipif(not SAMPLES.is_dir(), reason="the sample reports are not here")
def test_sample_reports_of_real_runners_are_counted_correctly():
    expected = json.loads((SAMPLES / "expected.json").read_text())
    assert set(expected) == {path.name for path in SAMPLES.glob("*.xml")} > set(CORRECT_COUNTS)
    for name, by_element in expected.items():
        data = (SAMPLES / name).read_bytes()
        if by_element.get("unparseable"):
            with pytest.raises(Unusable, match="cut off"):
                read(data)
            continue
        cases, failed = by_element["cases"], by_element["failed"] + by_element["errors"]
        assert counts(data) == CORRECT_COUNTS.get(name, (cases, cases, by_element["skipped"], failed, 0)), name


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("declared", ["UTF-8", "UTF-16"])
def test_encoding_and_line_ends_do_not_change_the_results(encoding, declared):
    saved = report(café="passed", b="failed", c="skipped").replace("UTF-8", declared).replace("\n", "\r\n\r\n")
    parsed = read(saved.replace("failure", "Failure").encode(encoding))
    assert {name: test.outcome for name, test in parsed.tests.items()} == {
        "s::c::café": "passed",
        "s::c::b": "failed",
        "s::c::c": "skipped",
    }


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "iso-8859-1", "windows-1252"])
def test_leading_blank_line_and_colour_codes_are_accepted_in_any_encoding(encoding):
    saved = "\n" + report(café="failed").replace("UTF-8", encoding).replace("<failure/>", "<failure>\x1b[0m</failure>")
    assert list(read(saved.encode(encoding)).tests) == ["s::c::café"]


@pytest.mark.parametrize("seed", range(20))
def test_nested_suites_count_each_case_once_and_a_truncated_report_is_rejected(seed):
    rng, outcomes = random.Random(seed), []

    def suite(depth):
        inside = []
        for _ in range(rng.randint(1, 4)):
            if depth and rng.random() < 0.4:
                inside.append(suite(depth - 1))
            else:
                outcomes.append(rng.choice(list(CHILD)))
                inside.append(f"<testcase name={quoteattr(rng.choice('ab<&é'))}>{CHILD[outcomes[-1]]}</testcase>")
        return f'<testsuite tests="{rng.randint(0, 9)}">{"".join(inside)}</testsuite>'

    data = suite(3).encode()
    failed = outcomes.count("failed") + outcomes.count("error")
    assert counts(data) == (len(outcomes), len(outcomes), outcomes.count("skipped"), failed, 0)
    with pytest.raises(Unusable):
        read(data[: rng.randrange(len(data))])


RED, GREEN = report(a="passed", b="failed", old="skipped"), report(a="passed", b="passed", old="skipped")
RUNNER = "mkdir -p build; cp results build/r.xml; ! grep -q failure results"
ENTITIES = '<!DOCTYPE t [<!ENTITY a "aaaa"><!ENTITY b "&a;&a;">]><testsuite><testcase name="&b;"/></testsuite>'


@pytest.mark.parametrize(
    ("work", "problem", "message"),
    [
        ({"results": GREEN}, None, "ran 3 of 3, 1 skipped; 1 failed before, 0 after"),
        ({}, "tests-failed", "1 already failing: s::c::b"),
        ({"results": report(a="passed", old="skipped")}, "silenced", "s::c::b"),
        ({"results": report(a="passed", b="skipped", old="skipped")}, "new-skip", "s::c::b"),
        ({"run.sh": "cp results build/r.xml"}, "tests-failed", "1 already failing"),
        ({"run.sh": "cp results build/r.xml; exit 3", "results": GREEN}, "exit-status", "exit status 3"),
        ({"run.sh": "", "build/r.xml": GREEN}, "report-unusable", "stale"),
        ({"run.sh": "rm -r build"}, "report-unusable", "missing"),
        ({"results": GREEN[:-20]}, "report-unusable", "cut off"),
        ({"results": ENTITIES}, "report-unusable", "entities"),
        ({"results": "<html/>"}, "report-unusable", "not a JUnit report"),
        ({"run.sh": "truncate -s 65M build/r.xml"}, "report-unusable", "larger than 64 MiB"),
        ({"run.sh": "ln -sf ../results build/r.xml", "results": GREEN}, "report-unusable", "is a link"),
        ({"run.sh": "rm build/r.xml; mkfifo build/r.xml"}, "report-unusable", "missing"),
    ],
)
def test_any_runner_is_counted_from_its_report(project, work, problem, message):
    project.write("results", RED)
    project.write("run.sh", RUNNER)
    check = "run = 'sh run.sh'\njunit = 'build/*.xml'\nmust_fail_before = true"
    done = project.run(write_script(work), *project.policy(f"record.ignore = 'build/'\n[[contract.check]]\n{check}"))
    assert problem in problem_codes(done) if problem else not problem_codes(done), done
    assert (done.code, message in done.err) == (
        {None: 0, "tests-failed": 1, "silenced": 1, "new-skip": 1, "exit-status": 1}.get(problem, 2),
        True,
    ), done
    assert final_result(done)["tests"] is None or problem != "report-unusable"


def test_edited_tests_of_any_runner_must_pass_as_they_were(project):
    project.write("tests/results", RED)
    project.write("run.sh", RUNNER.replace("results", "tests/results"))
    policy = project.policy("[[contract.check]]\nrun = 'sh run.sh'\njunit = 'r.xml'")
    done = project.run(write_script({"tests/results": GREEN}), *policy)
    assert (done.code, problem_codes(done)) == (3, ["tests-changed"]), done
    assert [change["phase"] for change in done.changes("build/r.xml")] == ["final"]
    assert project.cli("show", "--json").json["changes"] == {"added": [], "changed": ["tests/results"], "removed": []}


def test_baseline_and_held_out_tests_work_in_each_kind_of_sandbox(project, everywhere):
    project.write(project.base / "held/red", RED)
    project.write(project.base / "held/green", GREEN)
    project.write("answer", "red")
    check = "run = 'cp held/$(cat answer) r.xml; ! grep -q failure r.xml'\njunit = 'r.xml'\nmust_fail_before = true\n"
    policy = project.policy(f"[[contract.check]]\n{check}holdout = {{ from = '../held', to = 'held' }}")
    done = project.run("cat ../held/red; echo green > answer", *policy)
    assert (done.code, done.out, "1 failed before, 0 after" in done.err) == (0, "", True), done
    assert sorted(path.name for path in project.root.iterdir()) == ["answer"]


def test_colour_codes_in_a_message_are_accepted():
    data = report(a="failed").replace("<failure/>", '<failure message="\x1b[32m2&#27;&#x1B;[0m"/>')
    assert counts(data.encode()) == (1, 1, 0, 1, 0)


def test_unreadable_baseline_report_needs_review(project):
    project.write("results", RED[:-20])
    project.write("run.sh", RUNNER)
    policy = project.policy("[[contract.check]]\nrun = 'sh run.sh'\njunit = 'r.xml'")
    done = project.run(write_script({"results": report(a="passed")}), *policy)
    assert (done.code, problem_codes(done), "cut off" in done.err) == (3, ["not-compared"], True), done
