"""Measure the report of a run with 100,000 entries: its speed in Chromium, and the daemon's cost of serving it.

With --many, measure instead the dashboard with 1,000 runs and a log of 100 MB.

python benchmarks/pages.py [--entries N] [--many]
"""

import argparse
import json
import signal
import statistics
import subprocess
import sys
import threading
import time
import urllib.request
from pathlib import Path

import psutil
from bench import SUPERVISOR, Workspace, machine, scratch_workspaces

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.browser import Browser, chromium
from support.many_runs import copy_run
from support.project import RunRecord

TARGET_MS = 200  # From an input to the next frame.
# Each turn is six entries: two commands' starts and ends, and a file that is emptied and written.
AGENT = 'i=0; while [ $i -lt {turns} ]; do /bin/echo "step $i"; /bin/echo $i > f$((i % 2000)); i=$((i + 1)); done'
TYPE_SEARCH = "const box = document.getElementById('search'); box.value = '{}'; box.dispatchEvent(new Event('input'))"
ACTIONS = {
    "show all steps": "document.querySelector('[data-show=all]').click()",
    "turn to the last steps": "document.querySelector('[data-turn=last]').click()",
    "show only changes": "document.querySelector('[data-show=changes]').click()",
    "search every step": TYPE_SEARCH.format("77"),
    "follow a link to a step": "location.hash = '#step-' + Math.floor(5000 * Math.random())",
    "scroll to the top": "scrollTo(0, 0)",
}
TIMED_SCRIPT = """const done = arguments[0], start = performance.now(); {action};
    setTimeout(() => requestAnimationFrame(() => setTimeout(() => done(performance.now() - start))))"""


def measure_browser(browser: Browser, page: Path) -> None:
    def busy_ms() -> float:
        """Return the CPU time of the page's thread, which depends little on the machine's load."""
        metrics = browser.driver.execute_cdp_cmd("Performance.getMetrics", {})["metrics"]
        return next(1000 * metric["value"] for metric in metrics if metric["name"] == "TaskDuration")

    def timed(action: str) -> tuple[float, float]:
        before = busy_ms()
        return browser.driver.execute_async_script(TIMED_SCRIPT.format(action=action)), busy_ms() - before

    browser.driver.execute_cdp_cmd("Performance.enable", {"timeDomain": "threadTicks"})
    browser.open(page)
    loaded = browser.js("return performance.getEntriesByType('navigation')[0].loadEventEnd")
    print(f"{'open the page':<28}{loaded:8.0f} ms; {busy_ms():.0f} ms of CPU")
    rounds = [{name: timed(action) for name, action in ACTIONS.items()} for _ in range(9)]
    for name in ACTIONS:
        waited, busy = (
            statistics.median(values) for values in zip(*(timings[name] for timings in rounds), strict=True)
        )
        met = "met" if waited <= TARGET_MS else "missed"
        print(f"{name:<28}{waited:8.0f} ms; {busy:.0f} ms of CPU; target {TARGET_MS} ms, {met}")


def measure_server(place: Workspace, run: str, idle_seconds: int) -> None:
    def get(path: str) -> float:
        start = time.perf_counter()
        headers = {"Authorization": f"Bearer {about['token']}", "Accept-Encoding": "gzip"}
        with direct.open(urllib.request.Request(about["address"] + path, headers=headers)) as reply:
            reply.read()
        return time.perf_counter() - start

    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    env = place.env | {"SUPERVISOR_DASHBOARD_PORT": "0"}
    about = json.loads(subprocess.check_output([SUPERVISOR, "dashboard", "--json"], env=env))
    daemon, waits, built = psutil.Process(about["pid"]), [], []
    try:
        page = threading.Thread(target=lambda: built.append(get(f"runs/{run}")))
        page.start()
        while page.is_alive():
            waits.append(get("api/v1/health"))
            time.sleep(0.02)
        print(
            f"{'serve the page':<28}{built[0]:8.1f} s; the daemon answered within {1000 * max(waits):.0f} ms meanwhile"
        )
        before = sum(daemon.cpu_times()[:2])
        time.sleep(idle_seconds)
        share = (sum(daemon.cpu_times()[:2]) - before) / idle_seconds
        memory = sum(process.memory_info().rss for process in (daemon, *daemon.children()))
        print(f"{'the daemon, then idle':<28}{100 * share:8.2f} % of a core; {memory / 1e6:.0f} MB with its children")
    finally:
        daemon.terminate()


def measure_many(place: Workspace) -> None:
    """Print the time of each request, and the CPU time that it cost the daemon and its workers."""

    def cpu_seconds() -> float:
        return sum(sum(process.cpu_times()[:2]) for process in (daemon, *daemon.children()))

    place.time(SUPERVISOR, "run", "--contract", "true", "--", "true")
    (first,) = place.base.glob("state/runs/*")
    copy_run(RunRecord(first), [f"run-{number}" for number in range(998)])
    place.time(SUPERVISOR, "run", "--", "sh", "-c", "seq -f 'step %.0f loss 0.5' 4900000")
    large = next(place.base.glob("state/runs/*/output.log.*")).parent.name
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    env = place.env | {"SUPERVISOR_DASHBOARD_PORT": "0"}
    about = json.loads(subprocess.check_output([SUPERVISOR, "dashboard", "--json"], env=env))
    daemon = psutil.Process(about["pid"])
    requests = {
        "the first page, at first": "?",
        "the first page again": "?",
        "a search of the runs": "?q=run-77",
        "the page of the large log": f"runs/{large}?",
        "a search of the whole log": f"api/v1/runs/{large}/output?q=4899999",
        "a page of the log": f"api/v1/runs/{large}/output?page=800",
    }
    try:
        for name, path in requests.items():
            start, before = time.perf_counter(), cpu_seconds()
            direct.open(f"{about['address']}{path}&token={about['token']}").read()
            print(f"{name:<28}{time.perf_counter() - start:8.2f} s; {cpu_seconds() - before:.2f} s of CPU")
    finally:
        daemon.terminate()


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the daemon is ended too.
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--entries", type=int, default=100_000)
    parser.add_argument("--idle", type=int, default=100, metavar="SECONDS", help="a worker exits after 90")
    parser.add_argument("--many", action="store_true")
    options = parser.parse_args()
    print(machine())
    with scratch_workspaces() as fresh:
        place = next(fresh)
        if options.many:
            measure_many(place)
            return
        place.time(SUPERVISOR, "run", "--", "sh", "-c", AGENT.format(turns=options.entries // 6 + 400))
        (journal,) = place.base.glob("state/runs/*/journal.jsonl")
        page = place.base / "run.html"
        cost = place.time(SUPERVISOR, "report", "-o", str(page))
        entries = journal.read_bytes().count(b"\n")
        result = f"{cost.seconds:8.1f} s, {cost.peak_mb:.0f} MB; the page has {page.stat().st_size / 1e6:.1f} MB"
        print(f"{f'report of {entries:,} entries':<28}{result}")
        with chromium() as browser:
            measure_browser(browser, page)
        measure_server(place, journal.parent.name, options.idle)


if __name__ == "__main__":
    main()
