"""The trace recorder: its optimisations lose nothing, `record.reads` is exact, and its digests match the disk."""

import os
import sys

import pytest

from support import independent
from support.independent import sha
from support.project import REPOSITORY, python, until
from support.recorded import run_and_check, without_empty


def test_new_file_is_followed_though_its_writer_makes_no_further_call(project):
    # The first file shows that the folder takes new ones, so the return of the second open is not awaited.
    code = """
import os, time
open("first", "w").close()
fd = os.open("log", os.O_WRONLY | os.O_CREAT)
time.sleep(0.2)
os.write(fd, b"late")
while not os.path.exists("go"):
    time.sleep(0.02)
os.write(fd, b" and later")
"""
    process = project.start(python(code))
    until(lambda: any(sha(b"late") in record.versions("log") for record in project.records()))
    project.write("go", "")
    done = project.finish(process)
    assert done.versions("log")[-1] == sha(b"late and later")
    assert {done.argv_of(change["command"])[1] for change in done.changes("log")} == {"-c"}


def test_writers_that_race_for_new_names_are_each_named(project):
    script = "for i in $(seq 300); do (set -C; echo $0 > f$i) 2>/dev/null; done; true"
    done = run_and_check(project, ["sh", "-c", f"for w in a b c; do sh -c '{script}' $w & done; wait"])
    last = {change["path"]: change["command"] for change in done.data("file.change")}
    named = {path: done.argv_of(command)[-1] for path, command in last.items()}
    assert named == {f"f{i}": (project.root / f"f{i}").read_text().strip() for i in range(1, 301)}


def test_busy_ignored_folder_is_counted_exactly_and_what_leaves_it_is_recorded(project):
    project.write("kept", "old")
    code = """
import os
os.makedirs("node_modules/a/b")
for i in range(20):
    open(f"node_modules/a/b/{i}.tmp", "w").write("x")
    os.rename(f"node_modules/a/b/{i}.tmp", f"node_modules/a/b/{i}")
    try:
        os.unlink("node_modules/a/b/missing")
    except OSError:
        pass
os.link("kept", "node_modules/a/b/alias")
open("node_modules/a/b/alias", "w").write("through the link")
os.rename("node_modules/a/b/7", "out")
os.rename("kept", "node_modules/a/b/8")
"""
    done = project.run(python(code))
    assert without_empty(done.versions("kept")) == [sha(b"through the link"), None]
    assert done.versions("out") == [sha(b"x")]
    assert all(change["command"] for change in done.data("file.change"))
    assert done.one("command.exit")["ignored_writes"] == 20 + 20 + 3


def test_write_through_one_name_is_recorded_for_another_that_was_just_renamed(project):
    project.write("a", "0")
    os.link(project.root / "a", project.root / "b0")
    code = """
import os
for i in range(1, 61):
    os.rename(f"b{i - 1}", f"b{i}")
    with open("a", "w") as file:
        file.write(str(i))
"""
    done = run_and_check(project, python(code))
    for i in range(1, 61):
        assert [version for version in without_empty(done.versions(f"b{i}")) if version] == [
            sha(b"%d" % (i - 1)),
            sha(b"%d" % i),
        ]


def reads(done):
    return [(read["path"], read["sha256"], done.argv_of(read["command"])[0]) for read in done.data("file.read")]


def test_each_version_read_is_recorded_once_with_its_first_reader(project, everywhere):
    project.write("a", "one\n")
    project.write("never", "opened")
    script = "cat a; head a; echo two > a; /bin/head a; cat a; echo six >> a; tail a; cat missing; ls"
    done = project.run(script, *project.policy("record.reads = true"))
    assert reads(done) == [
        ("a", sha(b"one\n"), "cat"),
        ("a", sha(b"two\n"), "/bin/head"),
        ("a", sha(b"two\nsix\n"), "tail"),
    ]
    assert project.run(script).data("file.read") == []


def test_a_read_is_found_however_the_file_is_reached(project):
    for name in ("by_link", "d/by_fd", "by_proc", "both_ways", "written", "emptied", "bare", "node_modules/x"):
        project.write(name, name)
    (project.outside / "link").symlink_to(project.root / "by_link")
    code = f"""
import os
open({str(project.outside / "link")!r})
os.open("by_fd", os.O_RDONLY, dir_fd=os.open("d", os.O_RDONLY))
open("/proc/self/fd/%d/by_proc" % os.open(".", os.O_PATH))
open("both_ways", "r+"), open("written", "a"), open("emptied", "w+"), os.open("bare", os.O_PATH)
open("node_modules/x")
"""
    done = project.run(python(code), *project.policy("record.reads = true"))
    assert done.code == 0, done
    assert [read[:2] for read in reads(done)] == [
        (name, sha(name.encode())) for name in ("by_link", "d/by_fd", "by_proc", "both_ways")
    ]


def test_read_names_the_right_version_even_if_it_is_overwritten_at_once(project):
    code = "for i in range(50):\n with open('f', 'w') as f: f.write(str(i))\n open('f').close()"
    done = project.run(python(code), *project.policy("record.reads = true"))
    assert [read[1] for read in reads(done)] == [sha(b"%d" % i) for i in range(50)]


@pytest.mark.nonroot
def test_refused_open_is_not_recorded_as_a_read(project):
    project.write("closed", "x", 0o200)
    project.write("open", "x")
    done = project.run("cat closed open", *project.policy("record.reads = true"))
    assert [read[0] for read in reads(done)] == ["open"]


@pytest.mark.parametrize("seed", range(2))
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
