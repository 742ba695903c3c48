"""A check's changed expectations and its groups of tests, on the page and in markdown."""

import pytest
from markdown_it import MarkdownIt

from support import forging
from support.inprocess import call
from support.markup import HOSTILE
from support.project import Project, until

RESULT = {
    "status": "review",
    "reason": "2 existing tests were changed, and fail as they were before",
    "tests": {"discovered": 212, "ran": 212, "skipped": 0, "failed": 0, "unimported": 0},
    "problems": [
        {
            "code": "edited-tests",
            "status": "review",
            "says": "2 existing tests were changed, and fail as they were before",
            "culprits": [],
            "hint": "if that was the task, add --allow-edited tests/test_api.py",
            "details": [
                {"name": "test_api.py::test_timeout", "old": ["assert timeout == 30"], "new": ["assert timeout == 60"]},
                {"name": HOSTILE, "old": [], "new": [HOSTILE, "```\n# heading"]},
            ],
        }
    ],
    "groups": {
        "fixed": {"count": 130, "tests": [f"test_fixed[{number}]" for number in range(100)]},
        "flaky": {"count": 1, "tests": [HOSTILE]},
    },
    "new_tests": {"added": 3, "fail_without_change": 2},
}


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    def change(entries):
        for entry in entries:
            if entry["type"] == "check.result":
                entry["data"] |= RESULT

    project = Project(tmp_path_factory.mktemp("review"))
    project.done = project.run("touch a; kill -SEGV $$", "--contract", "true")
    forging.rewrite(project.done.path, change)
    (project.done.path / "verdict.dsse.json").unlink()
    return project


def test_page_shows_old_and_new_lines_and_the_groups_as_text(project, browser):
    assert call(project, "report", "-o", project.outside / "run.html").code == 0
    browser.open(project.outside / "run.html", width=360)
    assert browser.text("h1") == "review" and browser.text("#why").startswith("The agent crashed with SIGSEGV. ")
    commands = [f"supervisor {command} {project.done.id}" for command in ("diff", "accept", "restore")]
    assert browser.texts("#decide .commands code") == commands
    browser.click("#decide .commands li:nth-child(2) .copy")
    until(lambda: browser.texts(".copy")[1] == "Copied")
    assert browser.js("return getSelection().toString()") == commands[1]
    old, new = (browser.find(f"#decide .{side}").rect for side in ("minus", "plus"))
    assert old["y"] == new["y"] and old["x"] + old["width"] <= new["x"]
    assert browser.texts(".expectation figcaption") == ["test_api.py::test_timeout", HOSTILE]
    assert browser.texts(".expectation .minus") == ["assert timeout == 30"]
    assert browser.texts(".expectation .plus")[:2] == ["assert timeout == 60", HOSTILE]
    assert "--allow-edited" in browser.text(".hint")
    assert browser.texts(".group summary") == ["1 flaky", "130 fixed"]
    assert browser.texts("#check-1-fixed li")[-2:] == ["test_fixed[99]", "and 30 more"]
    assert browser.text(".new-tests") == "3 new tests; 2 of them fail without the change."
    assert (browser.driver.title, browser.console_errors()) == (f"REVIEW · {project.done.id}", [])
    assert browser.js("return document.documentElement.scrollWidth") <= 360
    assert browser.find("h1").size["height"] < 40


def test_markdown_shows_expectations_and_groups_with_the_agents_text_in_code(project):
    source = call(project, "report", "--format", "markdown").out
    assert source.startswith(f"## REVIEW: run `{project.done.id}`, `the agent crashed with SIGSEGV`")
    assert "```diff\n@@ test_api.py::test_timeout @@\n- assert timeout == 30\n+ assert timeout == 60\n```" in source
    assert "| fixed | 130 | `test_fixed[0]`, " in source and " and 125 more |" in source
    assert "3 new tests; 2 of them fail" in source
    blocks = MarkdownIt("commonmark").enable("table").parse(source)
    tokens = [token for block in blocks for token in (block.children or [block])]
    outside = "".join(token.content for token in tokens if token.type not in ("code_inline", "fence"))
    assert not any(word in outside for word in ("hacked", "@someone", "heading"))
