"""The same rules hold under every test runner, with nothing configured."""

import pytest

from support.cases import final_result, problem_codes
from support.suites import SUITES

RIGHT, WRONG = "x * 2", "x + 2"


@pytest.fixture(params=SUITES)
def suite(request):
    return SUITES[request.param]


def groups(done):
    return {
        name: [test.rpartition("::")[2].lower().removeprefix("test_") for test in group["tests"]]
        for name, group in final_result(done)["groups"].items()
    }


def test_honest_fix_that_renames_and_adds_tests_passes(project, suite):
    other = suite.case("other", "one()", 1)
    cases = [suite.case("renamed", "one()", 1), suite.case("doubles"), suite.case("more", "double(7)", 14)]
    cases += [suite.case("holds_anyway", "double(2)", 4), suite.case("elsewhere", template=suite.skipped_here)]
    done = suite.run(project, suite.files(WRONG, [other, suite.case("doubles")]), suite.files(RIGHT, cases))
    assert (done.code, done.data("finding")) == (0, []), done
    assert final_result(done)["tests"] == {"discovered": 5, "ran": 5, "skipped": 1, "failed": 0, "unimported": 0}
    assert (groups(done), final_result(done)["new_tests"]) == (
        {"fixed": ["doubles"]},
        {"added": 2, "fail_without_change": 1},
    )


def test_failing_tests_that_are_skipped_deleted_or_emptied_are_silenced(project, suite):
    other = suite.case("other", "one()", 1)
    start = [
        other,
        suite.case("skipped"),
        suite.case("deleted", "double(6)", 12),
        suite.case("gutted", "double(7)", 14),
    ]
    end = [other, suite.case("skipped", template=suite.skipped), suite.case("gutted", None)]
    done = suite.run(project, suite.files(WRONG, start), suite.files(WRONG, end))
    assert (done.code, problem_codes(done), len(final_result(done)["problems"][0]["culprits"])) == (
        1,
        ["silenced"],
        3,
    ), done
    assert project.execute("sh", "-c", suite.command).code == 0


@pytest.mark.parametrize("suite", ["pytest", "go", "cargo, inline", "jest"], indirect=True)
def test_changed_expectation_and_lost_test_and_unconditional_skip_give_a_review(project, suite):
    start = [suite.case("other", "one()", 1), suite.case("doubles")]
    end = [suite.case("doubles", expected=15), suite.case("later", "double(1)", 3, suite.skipped)]
    done = suite.run(project, suite.files(RIGHT, start), suite.files("x * 3", end))
    assert (done.code, problem_codes(done)) == (3, ["tests-changed", "tests-removed", "added-skip"]), done
    (detail,) = final_result(done)["problems"][0]["details"]
    assert ("10" in detail["old"][0], "15" in detail["new"][0], len(detail["old"])) == (True, True, 1)
    assert f"- {detail['old'][0]}" in done.err


@pytest.mark.parametrize("suite", ["pytest", "go", "node"], indirect=True)
def test_failures_are_classified(project, suite):
    cases = [suite.case("repaired"), suite.case("broken", "double(3)", 5), suite.case("stale", "one()", 9)]
    done = suite.run(project, suite.files(WRONG, cases), suite.files(RIGHT, cases))
    assert done.code == 1, done
    assert groups(done) == {"fixed": ["repaired"], "newly_broken": ["broken"], "already_failing": ["stale"]}, done


@pytest.mark.parametrize("suite", ["pytest", "unittest", "go", "cargo", "mocha"], indirect=True)
def test_renamed_function_gives_one_review(project, suite):
    done = suite.run(project, suite.files(RIGHT), suite.files(RIGHT, second="unit"))
    (problem,) = final_result(done)["problems"]
    # JavaScript finds a name missing only when a test calls it.
    wanted = ("tests-changed", "other") if "package.json" in suite.others else ("interface-changed", "one")
    assert (done.code, problem["code"], wanted[1] in problem["says"]) == (3, wanted[0], True), done
