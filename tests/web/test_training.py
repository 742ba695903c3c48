"""Curves, groups and artifacts on the pages, and what an open page keeps while its run goes on."""

import hashlib
import re
import subprocess

import psutil

from supervisor.web.plots import draw_curves
from support.dashboard import DashboardClient
from support.inprocess import call
from support.many_runs import copy_run
from support.project import is_alive, until

# Each line of input is the next loss.
TRAIN = """i=0; while read loss; do
    i=$((i + 1)); echo "{\\"step\\": $i, \\"loss\\": $loss}" >> log.jsonl; echo $loss > note$((9 - i))
    seq -f "line %g of step $i" 300
done; echo weights > model.pt"""
FLAGS = ("--metric", "log.jsonl:loss<=0.5", "--artifact", "model.pt", "--group", "sweep", "--name", "real")


def points(browser):
    return [
        len(path.get_attribute("d").split("L"))
        for path in browser.driver.find_elements("css selector", ".metric .curve")
    ]


def test_open_page_follows_a_job_and_keeps_what_the_reader_did(project, browser):
    def train(*losses):
        job.stdin.write("".join(f"{loss}\n" for loss in losses).encode())
        job.stdin.flush()

    job = project.start(["sh", "-c", TRAIN, "--lr=0.1"], *FLAGS, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL)
    train(2, 1)
    dashboard = DashboardClient(project)
    (record,) = until(project.records)
    browser.open(f"{dashboard.address}runs/{record.id}?token={dashboard.token}")
    browser.until(lambda: points(browser) == [2] and "line 300 of step 2" in browser.text("#output pre"))
    assert browser.texts("h1, .metric .value, .metric text") == ["running", "1", "at most 0.5"]
    browser.until(lambda: "note7" in browser.texts(".path"))
    browser.js("""document.querySelector('#output pre').scrollTop = 1000;
        document.querySelectorAll('#changes details').forEach(it => it.open = it.textContent.includes('note7'))""")
    browser.find("#search").send_keys("note4")
    train(0.8, 0.6, 0.25)
    job.stdin.close()
    browser.until(lambda: browser.text("h1") == "passed" and "line 300 of step 5" in browser.text("#output pre"))
    assert points(browser) == [5]
    assert "note7" in (opened := browser.texts("#changes [open] .path")) and not {"note8", "log.jsonl"} & {*opened}
    assert browser.js("return document.querySelector('#output pre').scrollTop") == 1000
    assert browser.text("#output pre").startswith("line 1 of step 1 ")
    assert browser.text(".digest") == hashlib.sha256(b"weights\n").hexdigest()
    browser.until(lambda: browser.text("#signature").startswith("authentic"))
    assert browser.texts("#rows .added .said") == ["note4"]
    browser.find("#search").send_keys("\b" * 5)
    assert len([row for row in browser.texts("#rows :is(.added, .changed)") if "log.jsonl" in row]) == 1

    def with_values(rate, losses):
        def change(entries):
            entries[0]["data"]["argv"] = [*entries[0]["data"]["argv"][:-1], f"--lr={rate}"]
            samples = [entry["data"] for entry in entries if entry["type"] == "metric.sample"]
            for sample in samples:
                sample["points"] = list(enumerate(losses)) if sample is samples[0] else []
            next(entry["data"] for entry in entries if entry["type"] == "metric.result")["value"] = losses[-1]

        return change

    job.wait()
    (best,) = copy_run(record, ["best"], change=with_values(0.2, ["3", "nan", "0.125"]))
    (altered,) = copy_run(record, ["altered"], change=with_values(0.3, ["0.01"]))
    (project.state / "runs" / altered / "output.log").write_text("edited")
    browser.click("#metrics h2 a")
    assert browser.text(".why") == f"Best: best ({best}), with the lowest loss, 0.125."
    assert (points(browser), len(browser.texts(".metric .bound"))) == ([5, 2], 1)
    assert "best: loss became NaN or infinite at step 1." in browser.text(".metric")
    table = [re.split(" {2,}", line.strip()) for line in call(project, "compare", record.id, best).out.splitlines()[:3]]
    assert browser.texts("th, td") == [*table[0], *table[1][:2], "passed best", *table[1][3:], *table[2]]
    assert browser.text("#left-out b") == "Altered"
    assert dashboard.get("/compare?group=nothing").status == 404
    assert browser.console_errors() == []

    workers = psutil.Process(dashboard.daemon.pid).children()
    dashboard.daemon.terminate()
    assert dashboard.daemon.wait() == 0 and b"Traceback" not in dashboard.daemon.stderr.read()
    assert workers and not any(is_alive(worker.pid) for worker in workers)
    browser.until(browser.find("#offline").is_displayed)
    assert re.fullmatch(
        r"Not updated since .*\d.* its daemon has stopped.* run: supervisor dashboardCopy", browser.text("#offline")
    )


def test_any_numbers_stay_inside_the_plot():
    for values in ([0.0], [1.0, 1.0], [-1e299, 1e299], [5e-324, 1e299], [0.001, 5000.0], [-3.0, 0.0]):
        curve = {"points": list(enumerate(values)), "diverged": 7.0, "label": ""}
        plot = draw_curves([curve], [("at most", values[0])])
        assert all(0 <= x <= 1 and 0 <= y <= 1 for x, y, _ in plot["readings"]), values
    assert draw_curves([{"points": [], "diverged": 1.0}], []) is None
