"""A read that is sure to succeed is reported at the start of its call, with no second stop."""

import pytest

from support.project import python

OPENS = """import contextlib, os
for name in "first", "second", "closed", "link", "missing", "third":
    with contextlib.suppress(OSError):
        os.open(name, os.O_RDONLY | os.O_NOFOLLOW)
"""


@pytest.mark.nonroot
def test_refused_opens_among_allowed_ones_are_not_recorded_as_reads(project):
    for name in ("first", "second", "third", "target"):
        project.write(name, name)
    project.write("closed", "x", 0o200)
    (project.root / "link").symlink_to("target")
    done = project.run(python(OPENS), *project.policy("record.reads = true"))
    assert [read["path"] for read in done.data("file.read")] == ["first", "second", "third"]
