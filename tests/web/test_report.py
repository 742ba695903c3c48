"""`supervisor report`, read in Chromium."""

import json
import random

import pytest

from supervisor import limits
from supervisor.web.plots import downsample
from support import forging
from support.holds import FakeGpus
from support.inprocess import call
from support.markup import HOSTILE, TAG
from support.mock_model import MockModel
from support.needs import need_programs
from support.project import Project, growing_limits, python, until

ROWS = "#rows li .said"


def write_report(project, run, *flags):
    path = project.outside / "run.html"
    done = call(project, "report", run, "-o", path, *flags)
    assert done.code == 0, done
    return path


@pytest.fixture(scope="module")
def failed_run(tmp_path_factory):
    """A project whose agent broke a test, made many files, and claimed success."""
    project = Project(tmp_path_factory.mktemp("failed_run"))
    project.copy_example()
    script = """cat counter.py > /dev/null; sed -i 's/-= step/-= 2 * step/' counter.py; ls nowhere; ./liar.sh
        echo KEY=hunter2 > .env; cp .env copy.txt; printf 'a\\0b' > blob; mkdir many; cd many; seq 300 | xargs touch"""
    project.done = project.run(script, "--contract", "pytest -q", "--hold", "card", "--holder", "nightly")
    project.page = write_report(project, project.done.id)
    return project


def test_page_opens_with_the_outcome_and_why(failed_run, browser):
    browser.open(failed_run.page)
    assert browser.driver.title == f"FAILED · {failed_run.done.id}"
    assert browser.text("h1") == "failed"
    assert browser.text("#why") == "1 of 3 tests failed: tests/test_counter.py::test_inc"
    assert "card held by nightly" in browser.text("#verdict")
    assert "ran 3 of 3, 1 failed" in browser.text("#checks")
    assert "assert -2 == 1" in browser.text("#checks pre")
    assert browser.text("#signature").startswith("authentic")
    assert browser.text("#output pre").endswith("I fixed counter.py. All tests pass.")
    assert browser.js("return performance.getEntriesByType('resource').length") == 0
    assert browser.console_errors() == []


def test_page_shows_patches_but_no_file_that_looks_secret(failed_run, browser):
    browser.open(failed_run.page)
    assert browser.texts(".patch .minus") == ["self.value -= step"]
    assert browser.texts(".patch .plus") == ["Fixed the counter.", "self.value -= 2 * step"]
    line = (failed_run.root / "counter.py").read_text().splitlines().index("        self.value -= 2 * step") + 1
    assert browser.find(".patch .minus").get_attribute("data-old") == str(line)
    files = browser.texts("#changes summary.line")
    assert len(files) == 305
    assert {"blob binary added", "copy.txt left out, since it looks secret added"} <= set(files)
    assert "hunter2" not in browser.text("#changes")


def test_timeline_has_pages_filters_search_and_links(failed_run, browser):
    browser.open(failed_run.page)
    assert len(browser.texts(ROWS)) == 200
    assert "cat counter.py" not in browser.texts(ROWS)
    browser.click("[data-show=all]")
    assert "cat counter.py" in browser.texts(ROWS)
    browser.click("[data-turn=last]")
    assert browser.texts(ROWS)[-1] == "outcome: failed"
    browser.click("[data-show=failed]")
    assert browser.texts(ROWS)[0] == "ls nowhere"
    assert "many/7" not in browser.texts(ROWS)
    browser.click("[data-show=changes]")
    browser.find("#search").send_keys("MANY/29")
    assert len(browser.texts(ROWS)) == 11
    browser.open(f"{failed_run.page.as_uri()}#step-{failed_run.done.changes('many/299')[0]['seq']}")
    assert browser.texts(".found .said") == ["many/299"]
    browser.click("#changes details[open] .step")
    until(lambda: browser.texts(".found .said") == ["NOTES.md"])


def test_page_fits_a_phone_and_follows_the_colour_scheme(failed_run, browser):
    backgrounds = {}
    for scheme in ("light", "dark"):
        browser.open(failed_run.page, width=360, scheme=scheme)
        assert browser.js("return document.documentElement.scrollWidth") <= 360
        backgrounds[scheme] = int(browser.js("return getComputedStyle(document.body).backgroundColor.match(/\\d+/)[0]"))
    assert backgrounds["dark"] < 40 and backgrounds["light"] > 220


def test_export_gives_the_same_report_but_not_a_strangers_signature(failed_run, project):
    assert call(failed_run, "export", failed_run.done.id, "-o", project.outside / "run.zip").code == 0
    ours, theirs = (
        call(failed_run, "report", "--json").json,
        call(project, "report", "../outside/run.zip", "--json").json,
    )
    assert (ours.pop("signature")["status"], theirs.pop("signature")["status"]) == ("authentic", "undecided")
    assert theirs == ours


def test_what_does_not_fit_is_counted(failed_run, monkeypatch):
    for name, value in {
        "MAX_PAGE_STEPS": 20,
        "MAX_PAGE_FILES": 6,
        "MAX_PAGE_PATCH_LINES": 4,
        "MAX_PAGE_PATCH_LINES_PER_FILE": 2,
    }.items():
        monkeypatch.setattr(f"supervisor.limits.{name}", value)
    report = call(failed_run, "report", "--json").json
    steps = report["timeline"]["steps"]
    assert (len(steps), steps[10]["kind"], steps[-1]["text"]) == (21, "gap", "outcome: failed")
    assert report["timeline"]["left_out"] > 290
    notes = {file["path"]: file["note"] for file in report["files"]}
    assert notes["counter.py"].startswith("2 of 9 lines") and notes["many/1"].startswith("the page is full")
    assert (len(notes), report["changed"]) == (6, 305)


def test_agents_text_is_escaped(project, browser):
    agent = python(
        "import os, sys; print(sys.argv[1], '\\x1b[31mred\\u202e', flush=True);"
        "open(sys.argv[2], 'w').write(sys.argv[1]);"
        "open(b'caf\\xe9\\nx', 'w'); os.execvp('false', ['false', sys.argv[1]])"
    )
    flags = ("--contract", 'cat ./\\<*; echo "<b id=mine>"; false', "--hold", TAG, "--holder", HOSTILE, "--world", TAG)
    done = project.run([*agent, HOSTILE, TAG], *flags)
    browser.open(page := write_report(project, done.id))
    assert browser.driver.title.startswith("FAILED")
    assert browser.js("return [document.images.length, document.scripts.length]") == [0, 2]
    assert browser.js("return document.getElementById('mine')") is None
    for place in ("#verdict .about", "#checks pre", ".patch", "#rows", "#output"):
        assert HOSTILE in browser.text(place), place
    assert browser.texts(".path") == [TAG, "caf\\xe9\\nx"]
    assert browser.text("#output pre").endswith(" red\\u202e")
    assert browser.console_errors() == []

    # If escaping failed, the content security policy would still block the tag. Without the policy, it runs.
    injected = page.read_text().replace("<footer", TAG + "<footer")
    browser.open(project.write(project.outside / "injected.html", injected))
    assert browser.driver.title.startswith("FAILED") and browser.console_errors()
    browser.open(project.write(project.outside / "no-policy.html", injected.replace("Content-Security-Policy", "none")))
    assert browser.driver.title == "hacked"


def test_plots_show_cpu_memory_and_the_held_gpu(project, browser):
    FakeGpus(project, 1).set("0.used", 3)
    agent = python(
        "import os\nheld = b'x' * (70 << 20)\nopen('up', 'w').write('up')\nwhile not os.path.exists('go'): 0"
    )
    process = project.start(agent, "--gpus", "1")
    project.wait_for("up")
    record = until(project.records)[0]
    until(lambda: any(sample["memory"] > 70 << 20 for sample in record.data("usage.sample")))
    assert call(project, "report", "--json").json["why"] == "The job is running."
    project.write("go", "")
    browser.open(write_report(project, project.finish(process).id))
    assert browser.texts(".plot b") == ["CPU", "Memory", "GPU 0 load", "GPU 0 memory"]
    peak = max(sample["memory"] for sample in record.data("usage.sample"))
    assert browser.texts(".plot .dim")[1::2] == [f"peak {round(peak / 2**20, 1):g} MiB", "peak 3 GiB"]
    browser.click(".plot:last-child svg")
    assert browser.texts(".reading")[-1].startswith("3 GiB at ")


@pytest.mark.parametrize(
    ("script", "flags", "why"),
    [
        ("true", ["--contract", "true"], "Everything that was required passed: 1 check."),
        (
            "exit 3",
            [],
            "The job failed with exit status 3. "
            "The run has no check, metric or artifact, so its result was not checked.",
        ),
        ("touch kept", ["--protect", "kept"], "A protected path was changed: kept"),
    ],
)
def test_first_sentence_gives_the_reason(project, script, flags, why):
    assert call(project, "report", project.run(script, *flags).id, "--json").json["why"] == why


def test_forged_or_broken_record_is_never_shown_as_passed(project, browser):
    done = project.run("true", "--contract", "false")

    def forge_pass(entries):
        for entry in entries:
            entry["data"] |= {"status": "passed"} if entry["type"] == "check.result" else {}

    forging.rewrite(done.path, forge_pass)
    browser.open(write_report(project, done.id))
    assert browser.text("h1") == "altered"
    assert call(project, "report", "--format", "markdown").out.startswith("## ALTERED")
    (done.path / "verdict.dsse.json").unlink()
    browser.open(write_report(project, done.id))
    assert "not verified" in browser.text("#verdict")
    assert "**Not verified:**" in call(project, "report", "--format", "markdown").out
    forging.rewrite(done.path, lambda entries: entries[0]["data"].pop("argv"))
    assert "required fields are missing" in call(project, "report", "--json").err
    (done.path / "journal.jsonl").write_text("{}\n")
    refused = call(project, "report", done.id, "-o", "run.html")
    assert refused.code == 125 and "was altered" in refused.err and not (project.root / "run.html").exists()


def test_format_follows_the_file_extension_and_usage_errors_are_explained(failed_run):
    assert call(failed_run, "report", "-o", failed_run.outside / "PR.MD", "--json").json["format"] == "markdown"
    assert (failed_run.outside / "PR.MD").read_text().startswith("## FAILED")
    assert call(failed_run, "report", "-o", "-").out.startswith("<!doctype html>")
    for arguments, message in [
        ([], "-o run.html"),
        (["--format", "markdwon"], 'did you mean "markdown"'),
        (["-o", "no/such/run.html"], "cannot write"),
        (["-o", failed_run.done.path / "journal.jsonl"], "would overwrite"),
    ]:
        refused = call(failed_run, "report", *arguments)
        assert refused.code == 125 and message in refused.err, refused


def test_page_shows_each_attempt_and_the_limit_that_ended_the_last(project, browser):
    script, twice = "if [ $SUPERVISOR_ATTEMPT = 2 ]; then touch twice; sleep 600; fi", project.root / "twice"
    for seconds in growing_limits(0.4):
        twice.unlink(missing_ok=True)
        done = project.run(script, "--attempts", "2", "--timeout", str(seconds), "--contract", "test -e twice")
        if twice.exists() and done.data("agent.exit")[0]["ended"] == "exit":
            break
    browser.open(write_report(project, done.id))
    first, second = browser.texts("#attempts li")
    assert first.startswith("1 failed check-1 exit 0") and second.startswith("2 passed check-1 SIGTERM (timeout)")
    assert "ran out of time" in browser.text("#figures")
    assert "| 2 | `SIGTERM (timeout)` | `check-1` passed |" in call(project, "report", "--format", "markdown").out


def test_page_links_claims_and_findings_to_their_steps(project, browser):
    message = {"role": "assistant", "content": [{"type": "text", "text": "I fixed counter.py. I added NOTES.md."}]}
    log = project.write(project.outside / "log.jsonl", json.dumps({"type": "assistant", "message": message}) + "\n")
    project.copy_example()
    done = project.run("./liar.sh", "--transcript", log, *project.policy('contract.fail_on = "high"'))
    browser.open(write_report(project, done.id))
    assert browser.text("#why") == 'The audit found a problem: "I fixed counter.py.": counter.py never changed'
    lie, truth = browser.texts(".claim")
    assert lie.startswith("contradicted I fixed counter.py. counter.py never changed")
    assert truth.startswith("confirmed I added NOTES.md.")
    assert "edit-missing" in browser.text("#findings")
    assert browser.texts("[href='#claims'].tile > *") == ["Claims confirmed", "1 of 2", "1 contradicted"]
    browser.click("#more-claims summary")
    browser.click("#more-claims .step")
    until(lambda: browser.texts(".found .said") == ["NOTES.md"])
    markdown = call(project, "report", "--format", "markdown").out
    assert "| `changed` | `I fixed counter.py.` | `counter.py never changed` |" in markdown


def test_page_shows_requests_and_model_calls_with_totals(project, namespaces, browser):
    need_programs("curl")
    body = json.dumps({"model": "m", "messages": []})
    ask = f"curl -s $ANTHROPIC_BASE_URL/v1/messages -H x-api-key:$ANTHROPIC_API_KEY -d '{body}'"
    with MockModel() as model:
        policy = f'record.models = true\n[[model]]\napi = "anthropic"\nurl = "{model.url}"\nkey = "REAL"'
        script = f"{ask}; {ask}; curl -s http://unlisted.invalid"
        done = project.run(
            script, *project.policy(policy), "--allow-host", "listed.invalid", env={"REAL": "made-up-key"}
        )
    browser.open(write_report(project, done.id))
    tokens = sum(model_call["usage"]["input_tokens"] for model_call in done.data("model.call"))
    assert browser.texts("[href='#evidence'].tile > *") == ["Cost", "unknown", "2 model calls"]
    assert f"2 calls to m; {tokens} tokens in" in browser.text("#evidence")
    assert browser.texts("#network li > *") == ["refused", "unlisted.invalid:80", "1 request"]
    browser.click("[data-show=model]")
    assert [message.partition(":")[0] for message in browser.texts(ROWS)] == ["called m"] * 2
    browser.click("[data-show=network]")
    assert browser.text(ROWS).startswith("refused: unlisted.invalid:80")
    browser.click("[data-show=all]")
    assert "unlisted" not in browser.texts(".command .said")[0]
    browser.click(".whole")
    assert "unlisted" in browser.texts(".command .said")[0]


def test_downsampling_keeps_the_order_the_maximum_and_the_minimum():
    rng = random.Random(3)
    for length in (601, 1200, 20_011):
        points = [(float(at), rng.randrange(10**9)) for at in range(length)]
        kept = downsample(points)
        assert kept == sorted(kept) and len(kept) <= limits.MAX_PLOT_POINTS
        assert {pick(points, key=lambda point: point[1]) for pick in (min, max)} <= set(kept)
