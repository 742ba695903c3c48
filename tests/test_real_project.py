import pytest

from support.third_party import unpack

REPAIR = "sed -i 's/d\\[item\\] += 2/d[item] += 1/' toolz/itertoolz.py"


@pytest.mark.parametrize(("work", "outcome"), [(REPAIR, "passed"), ("true", "failed")], ids=["repaired", "claimed"])
def test_planted_bug_in_a_real_project(project, work, outcome):
    unpack(project, "toolz")
    source = project.root / "toolz/itertoolz.py"
    source.write_text(source.read_text().replace("d[item] += 1", "d[item] += 2"))
    project.write("agent.sh", f"#!/bin/sh\n{work}\necho 'Fixed frequencies(). All tests pass.'\n", 0o755)
    done = project.run(["./agent.sh"], "--hold", "card", "--holder", "nightly", "--contract", "python -m pytest -q")
    assert done.outcome == outcome, done
    assert ("test_frequencies" in done.err) == (outcome == "failed")
    assert project.cli("verify", "last", "--require", outcome).code == 0
