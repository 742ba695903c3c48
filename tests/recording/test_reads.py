"""`record.reads`: which version of which file was opened, and by whom."""

import pytest

from support.independent import sha
from support.project import python


def reads(done):
    return [(read["path"], read["sha256"], done.argv_of(read["command"])[0]) for read in done.data("file.read")]


def test_each_version_that_is_read_is_named_once_with_its_first_reader(project, everywhere):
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


def test_a_version_that_is_gone_at_once_is_the_one_named(project):
    code = "for i in range(50):\n with open('f', 'w') as f: f.write(str(i))\n open('f').close()"
    done = project.run(python(code), *project.policy("record.reads = true"))
    assert [read[1] for read in reads(done)] == [sha(b"%d" % i) for i in range(50)]


@pytest.mark.nonroot
def test_a_refused_open_is_no_read(project):
    project.write("closed", "x", 0o200)
    project.write("open", "x")
    done = project.run("cat closed open", *project.policy("record.reads = true"))
    assert [read[0] for read in reads(done)] == ["open"]
