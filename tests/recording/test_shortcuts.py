"""Where the tracer saves a stop or does not wait for the host, the record is the same."""

import os

from support.independent import sha
from support.project import python, until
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
