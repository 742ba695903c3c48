"""`supervisor restore`."""

import os
import shutil
import subprocess
import sys

import pytest

from support import independent
from support.inprocess import call, step_of
from support.project import REPOSITORY, until


def paths(done, key):
    return [item["path"] for item in done.json[key]]


@pytest.mark.parametrize("seed", range(3))
def test_random_work_is_restored_and_the_restore_can_be_undone(project, seed):
    for name in ("a/a/b", "b", "c d/a"):
        project.write(name, name, 0o640)
    start = independent.scan(project.root)
    done = project.run([sys.executable, REPOSITORY / "tests/support/random_agent.py", str(200 + seed), "30"])
    end = independent.scan(project.root)
    assert call(project, "restore", "--dry-run").code == 0 and independent.scan(project.root) == end != start

    restored = call(project, "restore", "--json")
    assert (restored.code, independent.scan(project.root)) == (0, start), restored
    assert call(project, "restore", restored.json["undo"]).code == 0
    assert independent.scan(project.root) == end
    for entry in done.data("command.start")[::6]:
        moved = call(project, "restore", "--at", entry["seq"])
        assert (moved.code, independent.digest(independent.scan(project.root))) == (0, entry["tree"]), moved


def test_only_the_runs_changes_are_touched_and_later_edits_are_conflicts(project):
    for name in ("data/x", "a", "b", "other", ".gitignore"):
        project.write(name, "data/\n")
    project.run(
        "echo agent > a; echo agent > b; mkdir new; touch new/f data/y", *project.policy('record.ignore = "data/"')
    )
    project.write("notes", "mine")
    project.write("a", "by hand")
    spared = {name: (project.root / name).stat() for name in ("data/x", "notes", "other", ".gitignore", "a")}

    done = call(project, "restore", "--json")
    assert (done.code, paths(done, "restored"), paths(done, "conflicts")) == (1, ["b", "new/f", "data/y"], ["a"])
    assert all((project.root / name).stat().st_ctime_ns == was.st_ctime_ns for name, was in spared.items())
    assert not (project.root / "new").exists()

    forced = call(project, "restore", "--force")
    assert (forced.code, (project.root / "a").read_text()) == (0, "data/\n")
    assert call(project, *forced.out.split()[-2:]).code == 0
    assert (project.root / "a").read_text() == "by hand"


def test_named_paths_alone_go_back_to_a_step(project):
    done = project.run("mkdir d; echo 1 | tee d/f g; /bin/true; echo 2 | tee d/f g")
    assert call(project, "restore", "last", "f", "--at", step_of(done, "/bin/true"), cwd=project.root / "d").code == 0
    assert [(project.root / name).read_text() for name in ("d/f", "g")] == ["1\n", "2\n"]
    again = call(project, "restore", "last", "d", "--at", step_of(done, "/bin/true")).out
    assert again.startswith("nothing to restore") and again.endswith(" is left in d\n")


def test_projects_own_files_are_listed_before_those_of_its_environment(project):
    for name in (".venv/a", "z.py"):
        project.write(name, "1")
    project.run("rm .venv/a z.py")
    assert [row["path"] for row in call(project, "restore", "--json").json["restored"]] == ["z.py", ".venv/a"]


def test_files_above_the_size_that_is_stored_are_restored_too(project):
    project.write("was-big", "x" * 2000)
    project.write("grows", "small")
    project.write("mode", "y" * 2000, 0o600)
    start = independent.scan(project.root)
    project.run("seq 900 | tee big grows; echo small > was-big; chmod 700 mode", *project.policy("record.keep = 1000"))
    end = independent.scan(project.root)
    done = call(project, "restore", "--json")
    assert (done.code, independent.scan(project.root)) == (0, start)
    assert (call(project, "restore", done.json["undo"]).code, independent.scan(project.root)) == (0, end)


def test_no_link_is_followed_and_nothing_in_the_way_is_removed(project):
    for name in ("d/f", "becomes-folder", "becomes-fifo"):
        project.write(name, "old")
    project.run("rm -r d becomes-*; mkdir becomes-folder; touch becomes-folder/agents; mkfifo becomes-fifo")
    (project.root / "d").symlink_to(project.outside)
    project.write("becomes-folder/mine", "mine")
    done = call(project, "restore", "--json")
    assert (done.code, paths(done, "skipped")) == (1, ["becomes-fifo", "becomes-folder", "d/f"])
    assert not os.listdir(project.outside) and (project.root / "becomes-folder/mine").exists()


def test_live_run_is_refused_and_an_edit_from_outside_it_is_left(project):
    agent = project.start("echo up > up; read go", stdin=subprocess.PIPE)
    project.wait_for("up")
    project.write("mine", "written while it ran")
    until(lambda: project.records()[0].data("command.start"))
    assert "still going" in call(project, "restore").err
    project.finish(agent)
    done = call(project, "restore", "--json", "--force")
    assert (done.code, paths(done, "restored"), done.json["outside"]) == (0, ["up"], ["mine"])


def test_nothing_is_changed_if_the_current_files_cannot_be_saved(project):
    project.run("echo 1 > a")
    project.write("a", "mine")
    shutil.rmtree(project.state / "store/pins")
    (project.state / "store/pins").touch()
    done = call(project, "restore", "--force")
    assert (done.code, (project.root / "a").read_text(), "nothing was changed" in done.err) == (70, "mine", True)
