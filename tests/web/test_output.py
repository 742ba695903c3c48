"""Reading and searching all of a run's output."""

import random

from supervisor import limits, text
from supervisor.policy.secrets import SecretMask
from supervisor.web import output
from supervisor.web.output import PagedLog
from support.dashboard import DashboardClient
from support.inprocess import call
from support.many_runs import copy_run
from support.project import until

VIEWER = "[id='log-output.log']"


def in_view(browser, selector):
    script = """const mark = document.querySelector(arguments[0]), box = mark?.closest('pre');
        const top = mark?.offsetTop - box?.scrollTop;
        return 0 <= top && top < box.clientHeight && mark.textContent"""
    return browser.js(script, selector)


def test_pages_hold_every_line_once_and_search_finds_each(tmp_path, monkeypatch):
    monkeypatch.setattr(output, "PAGE_BYTES", 64)
    monkeypatch.setattr(output, "MAX_OVERHANG_BYTES", 64)
    monkeypatch.setattr(limits, "MAX_PAGE_MATCHES", 3)
    words = [b"needle", b"NEE\x1b[1mDLE", "größe".encode(), b"\xff\0", b"made-up-secret", b"x" * 9, b"\t", b""]
    mask = SecretMask([("KEY", "made-up-secret")], shapes=False)
    for seed in range(40):
        rng = random.Random(seed)
        lines = [
            b" ".join(rng.choices(words, k=rng.randrange(4))) + rng.choice([b"\n", b"\r\n", b".\r"]) for _ in range(60)
        ]
        (tmp_path / "output.log").write_bytes(data := b"".join(lines) + b"end")
        log = PagedLog(tmp_path / "output.log", mask)
        pages = [page for page in map(log.page, log.numbers) if page["to"] > page["from"]]
        assert "\n".join(page["text"] for page in pages) == text.plain_output(mask(data))
        found = [log.search("Needle")]
        while found[-1]["more"] is not None:
            found.append(log.search("Needle", found[-1]["more"]))
        wanted = [line for line in data.splitlines() if b"needle" in line or b"DLE" in line]
        assert [data[m["offset"] :].splitlines()[0] for part in found for m in part["matches"]] == wanted
        assert log.search("made-up")["matches"] == []


def test_line_longer_than_a_page_is_cut_between_characters(tmp_path):
    (tmp_path / "output.log").write_text(line := "a" + "€" * 100_000)
    log = PagedLog(tmp_path / "output.log", SecretMask([], shapes=False))
    assert "".join(log.page(number)["text"] for number in log.numbers) == line


def test_hundred_megabytes_can_be_read_and_searched(project, browser):
    line = "step 1 loss 0.5 " + "." * 83
    half = f"yes '{line}' | head -n 500000"
    with open("/dev/null", "w") as null:
        done = project.run(f"echo first; {half}; echo the Need''le; {half}; echo last", stdout=null)
    assert done.one("agent.exit")["output"]["size"] > 100_000_000
    dashboard = DashboardClient(project)
    assert len(dashboard.get(f"/runs/{done.id}").body) < 400_000
    browser.open(f"{dashboard.address}runs/{done.id}?token={dashboard.token}")
    assert browser.text(f"{VIEWER} pre").endswith("last")
    browser.find(f"{VIEWER} input").send_keys("needle")
    assert until(lambda: in_view(browser, f"{VIEWER} mark")) == "the Needle"
    until(lambda: browser.texts(f"{VIEWER} .status, .found-count") == ["50% of 95.4 MiB", "1 matching line."])
    browser.click("[data-go=start]")
    until(lambda: in_view(browser, f"{VIEWER} mark") == "first")

    def scroll_on():
        script = """const box = document.querySelector('.log pre'); box.scrollTop = box.scrollHeight;
            return [...box.children].map(span => span.page.number)"""
        return (numbers := browser.js(script))[-1] > 9 and numbers

    numbers = until(scroll_on)
    assert numbers == list(range(numbers[-1] - 7, numbers[-1] + 1))
    assert browser.console_errors() == []
    for query, status in [
        ("log=../../key.pem", 404),
        ("log=journal.jsonl", 404),
        ("page=-1", 400),
        ("page=99999999", 200),
    ]:
        assert dashboard.get(f"/api/v1/runs/{done.id}/output?{query}").status == status


def test_report_file_opens_at_the_first_failure_and_its_search_covers_all_output(project, browser, monkeypatch):
    check = "seq 30000; echo 'FAIL: test_first (t.T)'; echo 'AssertionError: the first'; seq 90000; false"
    done = project.run("seq 200000", "--contract", check)
    monkeypatch.setattr(output, "MAX_UNCOMPRESSED_BYTES", 1_000_000)  # The check's logs fit, and the job's does not.
    page = project.outside / "run.html"
    assert call(project, "report", "-o", page).code == 0
    browser.open(page)
    assert until(lambda: in_view(browser, "#checks mark")) == "FAIL: test_first (t.T)"
    assert "AssertionError: the first" in browser.text("#checks pre")
    browser.click("#rows button.note")
    until(lambda: in_view(browser, f"{VIEWER} mark") == "1")
    browser.find("#search").send_keys("123456")
    until(lambda: browser.texts("#rows .said") == ["123456"])
    assert browser.text("#also-found") == "The run's output: 1 matching line"
    browser.click("#rows button.note")
    until(lambda: in_view(browser, f"{VIEWER} mark") == "123456")
    browser.find(f"{VIEWER} input").send_keys("777")
    until(lambda: browser.text(f"{VIEWER} .found-count") == "The first 200 matching lines.Find more")
    browser.click(f"{VIEWER} .found-count button")
    until(lambda: len(browser.texts(f"{VIEWER} .matches button")) == 400)
    assert browser.console_errors() == []

    # What a page cannot hold, it names.
    monkeypatch.setattr(limits, "MAX_PAGE_OUTPUT_BYTES", 6 * output.PAGE_BYTES)
    assert call(project, "report", copy_run(done, ["copy"])[0], "-o", page).code == 0
    browser.open(page)
    until(lambda: "in the middle cannot be read or searched here" in browser.text(f"{VIEWER} .status"))
