"""Large files are kept on the workspace's own disk, and never at the cost of the job."""

import os
import subprocess

import pytest

from support.inprocess import call

MB = 1 << 20
pytestmark = pytest.mark.root


@pytest.fixture
def small_disk(project):
    """Move the workspace to a disk of 64 MiB."""
    (disk := project.base / "disk").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64m", "tmpfs", disk], check=True)
    project.root = disk / "projects/work"
    project.root.mkdir(parents=True)
    project.configure('record.keep = "1MiB"')
    yield disk
    subprocess.run(["umount", "-l", disk], check=True)


def test_deleted_file_and_private_copy_stay_on_the_workspaces_disk(project, small_disk):
    content = os.urandom(10 * MB)
    inode = project.write("data", content).stat().st_ino
    done = project.run("rm data")
    (kept,) = (done.path / "kept").iterdir()
    assert (kept.stat().st_ino, kept.resolve().is_relative_to(small_disk / ".supervisor-0")) == (inode, True)
    assert project.run(f"cat {kept.resolve()}").code == 1
    assert call(project, "restore", done.id).code == 0 and (project.root / "data").read_bytes() == content
    assert call(project, "prune", done.id).code == 0 and not (small_disk / ".supervisor-0" / done.id).exists()
    project.run("true", "--copy")
    assert call(project, "show", "--json").json["copy"].startswith(f"{small_disk}/.supervisor-0/")


@pytest.mark.parametrize("first", ["rm model.pt;", ""])
def test_checkpoint_is_saved_although_the_old_one_cannot_be_kept(project, small_disk, first):
    project.write("model.pt", os.urandom(40 * MB))
    done = project.run(f"{first} head -c 40M /dev/zero > model.pt")
    assert done.code == 0 and "add --protect /model.pt" in done.err, done
    assert "the earlier model.pt cannot be restored" in done.err


def test_kept_file_is_given_up_when_the_job_fills_the_disk(project, small_disk):
    project.write("old.pt", os.urandom(25 * MB))
    done = project.run("rm old.pt; for i in $(seq 10); do head -c 5M /dev/zero >> new.pt || exit; sleep .15; done")
    assert done.code == 0 and "its room on the disk was needed" in done.err, done
