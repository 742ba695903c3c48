"""What the pages say after a night of agents: the cost, what to accept or apply, giving up, and `--improve`."""

import json

import pytest

from support.dashboard import DashboardClient
from support.inprocess import call
from support.many_runs import copy_run
from support.markup import HOSTILE
from support.mock_model import MockModel
from support.needs import need_programs
from support.project import Project

ASK = f"curl -s $ANTHROPIC_BASE_URL/v1/messages -d '{json.dumps({'model': 'm', 'messages': []})}' > /dev/null"
POLICY = """record.models = true
model = [{{api = "anthropic", url = "{url}"}}]
price = [{{model = "m", input = 10000, cache_read = 10000, output = 100000}}]"""  # $0.60 for each call.
TUNE = """n=$SUPERVISOR_ATTEMPT; echo "{\\"step\\": $n, \\"loss\\": $n}" > log.jsonl
case $n in 1) echo 9 > size;; 2) echo 3 > size;; *) echo "No idea is left." > $SUPERVISOR_GIVE_UP; exit 7;; esac"""


@pytest.fixture(scope="module")
def night(request, tmp_path_factory):
    need_programs("curl")
    project = Project(tmp_path_factory.mktemp("night"))
    request.addfinalizer(project.close)
    project.write("size", "5\n")
    project.write("eval.sh", 'echo "size: $(cat size)"')
    night = DashboardClient(project)
    with MockModel() as model:
        flags = (*project.policy(POLICY.format(url=model.url)), "--copy", "--contract")
        night.review = project.run(f"{ASK}; {ASK}; touch a; echo 'error: no luck'; exit 1", *flags, "true").id
        gives_up = ["sh", "-c", f'{ASK}; touch b; echo "$0" > $SUPERVISOR_GIVE_UP', HOSTILE]
        night.gave_up = project.run(gives_up, *flags, "false")
    flags = ("--contract", "sh eval.sh", "--improve", "size:min", "--attempts", "4", "--metric", "log.jsonl:loss")
    night.improved = project.run(TUNE, *flags).id
    copy_run(night.gave_up, ["old"], days_ago=3)
    return night


def open_run(browser, night, run):
    browser.open(f"{night.address}runs/{run}?token={night.token}", width=360)
    assert browser.js("return document.documentElement.scrollWidth") <= 360


def test_cost_is_that_of_the_cost_command_and_the_reason_for_giving_up_comes_first(night, browser):
    run = night.gave_up.id
    browser.open(night.url)
    assert call(night.project, "cost", "--json").json["cost"]["usd"] == 1.8
    assert browser.text("#cost") == (
        "Model calls of 2 runs in the last 24 hours: $1.80 input $0.12, cache reads $0.18, output $1.50"
    )
    assert browser.texts("#look .cost, #earlier .cost") == ["$0.60", "$1.20", "$0.60"]
    assert browser.text(f"#run-{run} .reason").startswith(f"The agent gave up: “{HOSTILE}” The check “false” failed")
    open_run(browser, night, run)
    assert browser.texts("[href='#evidence'].tile > *") == ["Cost", "$0.60", "1 model call"]
    assert f"supervisor apply {run} --force" in browser.texts("#decide code")
    assert (browser.js("return document.images.length"), browser.console_errors()) == (0, [])


def test_review_in_a_copy_is_listed_with_its_command_until_it_is_accepted_and_applied(night, browser):
    def commands(section):
        browser.open(night.url, width=360)
        assert browser.js("return document.documentElement.scrollWidth") <= 360
        return browser.texts(f"#{section} #run-{run} .next code")

    run = night.review
    assert commands("look") == [f"supervisor diff {run}", f"supervisor accept {run}"]
    assert browser.text(f"#run-{run} .reason").startswith("The agent failed with exit status 1. The checks pass, but")
    assert browser.text(f"#run-{run} .error") == "error: no luck"
    assert b"supervisor_open_reviews 1.0\n" in night.get("/metrics").body

    user = call(night.project, "accept", run, "--note", HOSTILE, "--json").json["user"]
    assert commands("apply") == [f"supervisor diff {run}", f"supervisor apply {run}"]
    assert browser.text("#apply .what b") == f"Accepted by {user}"
    assert b"supervisor_open_reviews 0.0\n" in night.get("/metrics").body
    open_run(browser, night, run)
    assert browser.text("h1") == "review (accepted)" and browser.text("#accepted").endswith(HOSTILE)
    assert browser.texts("#decide code") == [f"supervisor {verb} {run}" for verb in ("diff", "apply", "discard")]

    assert (applied := night.project.cli("apply", run)).code == 0, applied
    browser.until(lambda: not browser.texts("#decide"))
    assert browser.text("#copy-ended").startswith("Its private copy was applied")
    assert "To undo that: supervisor restore undo-" in browser.text("#copy-ended")
    assert commands("fine") == [] and browser.texts(f"#fine #run-{run} .what b") == [f"Accepted by {user}"]


def test_improve_run_shows_every_attempt_and_the_curves_of_the_best(night, browser):
    open_run(browser, night, night.improved)
    assert browser.text("#why") == (
        "size went from 5 to 3 in attempt 2; kept 1 of 3 attempts. The agent gave up: “No idea is left.”"
    )
    assert [row.partition(" at ")[0] for row in browser.texts("#attempts li")] == [
        "1 rolled back 9, not better (log.jsonl, size) exit 0",
        "2 kept 3 (log.jsonl, size) best exit 0",
        "3 rolled back the agent gave up (log.jsonl) exit 7",
    ]
    size, loss = night.json(f"runs/{night.improved}/report")["metrics"]
    assert (size["axis"], size["curves"][0]["points"]) == ("attempt", [[0, 5], [1, 9], [2, 3]])
    assert loss["curves"][-1]["points"] == [[2, 2]]
    assert "| 2 | `exit 0` | kept: `3 (" in call(night.project, "report", night.improved, "--format", "markdown").out
