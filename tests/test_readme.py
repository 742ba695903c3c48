"""The README's usage lines run, and the references name everything that there is."""

import re

from supervisor.policy.parsing import all_keys
from supervisor.settings import Settings
from support.project import REPOSITORY

DOCS = {path.name: path.read_text() for path in (REPOSITORY / "docs").glob("*.md")}


def test_usage_lines_run(project):
    usage = (REPOSITORY / "README.md").read_text().partition("## Use")[2]
    lines = re.search(r"```sh\n(.*?)```", usage, re.DOTALL)[1]
    (project.root / "examples").symlink_to(REPOSITORY / "examples")
    done = project.bare("sh", "-ec", lines, env={"TMPDIR": str(project.outside)})
    assert (done.code, done.outcome) == (0, "passed"), done
    assert "+        self.value += step" in done.out


def test_every_key_and_setting_is_documented():
    pages = "".join(DOCS.values())
    keys = all_keys()
    for key in keys:
        if not any(other.startswith(f"{key}.") for other in keys):
            assert f"`{key}`" in pages, key
    for name in Settings.model_fields:
        assert f"`SUPERVISOR_{name.upper()}`" in pages, name


def test_every_page_is_listed():
    readme = (REPOSITORY / "README.md").read_text()
    assert set(re.findall(r"\(docs/([\w-]+\.md)\)", readme)) == set(DOCS)


def test_every_test_that_the_docs_name_exists():
    tests = "".join(path.read_text() for path in (REPOSITORY / "tests").rglob("test_*.py"))
    for name in re.findall(r"`(test_\w+)`", DOCS["security.md"]):
        assert f"def {name}(" in tests, name
