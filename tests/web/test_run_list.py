"""The front page with 1,000 runs, in Chromium."""

import os
import re
from collections import Counter

import pytest

from support import forging
from support.dashboard import DashboardClient
from support.inprocess import call
from support.many_runs import copy_run
from support.project import Project, until


@pytest.fixture(scope="module")
def dashboard(request, tmp_path_factory):
    """Of 1,000 runs, the 14 that went wrong ended first, so that a list of the latest would miss them."""
    project = Project(tmp_path_factory.mktemp("thousand"))
    request.addfinalizer(project.close)
    project.write("report.xml", "<testsuite><testcase classname='a' name='b'/></testsuite>")
    check = project.policy("[[contract.check]]\nname = 'tests'\nrun = 'cp report.xml out.xml'\njunit = 'out.xml'")
    project.run("touch kept", "--protect", "kept", *check)
    late = project.run("sleep 9", "--timeout", "0.1s", "--metric", "log.jsonl:loss", "--group", "sweep")
    passed = project.run("echo fine", "--contract", "true")
    copy_run(late, [f"late-{number}" for number in range(12)])
    copy_run(passed, [f"old-{number}" for number in range(85)], days_ago=3)
    copy_run(passed, [f"good-{number}" for number in range(900)])
    return DashboardClient(project)


def test_counts_equal_those_of_ps_and_a_limit_is_named_first(dashboard, browser):
    counts = Counter(row["outcome"] for row in call(dashboard.project, "ps", "--all", "--json").json)
    assert counts == {"passed": 986, "failed": 13, "void": 1}
    browser.open(dashboard.url, width=360)
    until(lambda: "verified" not in browser.text("#verdict"))
    assert browser.text("h1") == "14 of 915 recent runs need a look"
    assert browser.texts("#verdict p") == [
        "1,000 runs in all: 986 passed, 13 failed, 1 void.",
        "In the last 24 hours: 901 passed, 13 failed, 1 void.",
    ]
    assert browser.texts("#look b") == ["Void"] + ["Failed"] * 13
    assert browser.texts("#look .reason")[1].startswith("The job ran out of time. The metric loss failed")
    assert (len(browser.texts("#look .bar rect.void")), browser.texts("#look .good")) == (1, [])
    assert browser.texts("#fine h2, #earlier h2") == [
        "Ended well 901 in the last 24 hours",
        "Earlier 85, which ended over 24 hours ago",
    ]
    assert browser.js("return document.documentElement.scrollWidth") <= 360
    assert b'supervisor_recent_runs{outcome="passed"} 901.0' in dashboard.get("/metrics").body
    browser.click("#look a")
    assert (browser.text("h1"), browser.texts("#checks .good")) == ("void", [])


def test_every_run_can_be_reached_by_paging_search_and_filters(dashboard, browser):
    pages = (dashboard.get(f"/?show=all&limit=400&page={page}").body.decode() for page in (1, 2, 3))
    assert sorted(run for page in pages for run in re.findall('id="run-(.*?)"', page)) == sorted(
        os.listdir(dashboard.project.state / "runs")
    )
    assert dashboard.get("/?page=x").status == 400
    browser.open(f"{dashboard.url}&show=passed")
    browser.click("#page-last")
    assert (browser.text("#place"), len(browser.texts("#found li"))) == ("951 to 986 of 986", 36)
    browser.find("[name=q]").send_keys("OLD-7 fine")
    until(lambda: browser.text("#place") == "1 to 11 of 11")
    assert browser.js("return document.activeElement.value") == "OLD-7 fine"
    browser.open(dashboard.url)
    browser.click("[name=group] [value=sweep]")
    until(lambda: browser.texts(".choices a") == ["Summary", "All 13", "To look at 13", "Failed 13"])
    assert browser.console_errors() == []


def test_altered_records_are_never_listed_as_passed(dashboard, browser):
    dashboard.get("/")  # So that each has been verified, and is cached.
    runs = dashboard.project.state / "runs"
    rows = call(dashboard.project, "ps", "--all", "--json").json
    ids = {row["name"]: row["run"] for row in rows}
    edited, forged, output, emptied = (runs / ids[name] for name in ("good-1", "old-1", "good-2", "good-3"))
    journal, status = edited / "journal.jsonl", (edited / "journal.jsonl").stat()
    journal.write_bytes(journal.read_bytes().replace(b'"ended":"exit"', b'"ended":"tixe"'))
    os.utime(journal, ns=(status.st_atime_ns, status.st_mtime_ns))
    forging.rewrite(forged, lambda entries: entries[0]["data"].update(name="forged"))
    (output / "output.log").write_text("FINE\n")
    (emptied / "journal.jsonl").write_text("{}\n")
    (runs / ids["good-4"] / "verdict.dsse.json").unlink()

    browser.open(dashboard.url)
    assert browser.text("h1") == "4 records were altered"
    assert browser.texts("#verdict p")[::2] == [
        "999 runs in all: 982 passed, 13 failed, 1 void, 3 altered.",
        "Too damaged to be counted: 1 more record.",
    ]
    assert browser.texts("#look b")[:5] == ["Altered"] * 4 + ["Void"]
    assert "not verified" in browser.text(f"#look #run-{ids['good-4']}")
    for folder in (edited, forged, output, emptied):
        assert "<h1>altered</h1>" in dashboard.get(f"/runs/{folder.name}").body.decode()
    browser.click(f"#run-{edited.name} a")
    assert re.match(r"The journal was altered: step \d+ does not match", browser.text(".why"))
    assert call(dashboard.project, "report", edited.name, "--format", "markdown").out.startswith("## ALTERED")
