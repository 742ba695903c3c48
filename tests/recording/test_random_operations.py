import sys

import pytest

from support import independent
from support.project import REPOSITORY


@pytest.mark.parametrize("seed", range(4))
def test_each_recorded_digest_equals_an_independent_scan(project, on_the_host, seed):
    seed += 4 * (on_the_host == "namespaces")
    done = project.run([sys.executable, REPOSITORY / "tests/support/random_agent.py", str(seed), "150"])
    assert done.code == 0, done
    files, scans = {}, 0
    for entry in done.entries:
        data = entry["data"]
        if entry["type"] == "file.change":
            independent.apply(files, data)
            assert data["command"] is not None, entry
        elif "tree" in data:
            assert data["tree"] == independent.digest(files), entry
        if entry["type"] == "command.start" and data["argv"][0] == "true":
            assert (data["tree"], data["pending"]) == (data["argv"][1], 0), entry
            scans += 1
    assert scans == 150
    assert files == independent.scan(project.root)
