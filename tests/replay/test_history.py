"""replay --to, and diff between steps."""

import random
import shutil
import sys

import pytest

from support import independent
from support.inprocess import call, step_of
from support.project import REPOSITORY


@pytest.mark.parametrize("seed", range(3))
def test_every_step_of_a_random_run_replays_to_the_recorded_digest(project, seed):
    project.write("a.b/old", "there before", 0o750)
    files = independent.scan(project.root)
    done = project.run([sys.executable, REPOSITORY / "tests/support/random_agent.py", str(100 + seed), "14"])
    entries, digests = done.entries, 0
    for entry in entries:
        data, target = entry["data"], project.base / "trees" / str(entry["seq"])
        if entry["type"] == "file.change":
            independent.apply(files, data)
        built = call(project, "replay", "--at", entry["seq"], "--to", target, "--json")
        assert (built.code, built.json["restored"], built.json["files"]) == (0, len(files), len(files)), built
        assert independent.scan(target) == files, entry
        if "tree" in data:
            assert independent.digest(independent.scan(target)) == data["tree"] == built.json["tree"]
            digests += 1
    assert digests > 28 and files == independent.scan(project.root)

    rng = random.Random(seed)
    for number in range(6):
        one, other = (project.base / "trees" / str(seq) for seq in rng.sample(range(len(entries)), 2))
        patched = shutil.copytree(one, project.base / f"patched-{number}", symlinks=True)
        if patch := call(project, "diff", "--from", one.name, "--at", other.name).stdout:
            applied = project.execute("git", "apply", "--whitespace=nowarn", input=patch, cwd=patched)
            assert applied.code == 0, applied
        assert independent.digest(independent.scan(patched)) == independent.digest(independent.scan(other))


def test_hashed_only_files_are_listed_and_lost_contents_are_an_error(project):
    done = project.run("echo small > a; head -c 3000 /dev/zero > big", *project.policy("record.keep = 1000"))
    built = call(project, "replay", "--to", project.outside / "1")
    assert (built.code, "restored 1 of 2" in built.out, "big (its content was not stored)" in built.out) == (
        0,
        True,
        True,
    ), built
    assert call(project, "replay", "--at", step_of(done, "sh"), "--to", project.outside / "1").code == 125

    (pack,) = (project.state / "store/packs").iterdir()
    pack.write_bytes(pack.read_bytes().replace(b"small", b"SMALL"))
    built = call(project, "replay", "--to", project.outside / "2")
    assert (built.code, "restored 0 of 2" in built.out, list((project.outside / "2").iterdir())) == (1, True, [])
    assert call(project, "verify").code == 0
    deep = call(project, "verify", "--deep")
    assert (deep.code, "no intact copy of a" in deep.err) == (1, True), deep
