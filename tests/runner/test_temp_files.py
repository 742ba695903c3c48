"""What the agent leaves in /tmp and $TMPDIR is kept with its run."""

import os
import shutil
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest

from supervisor import limits
from supervisor.backends import scratch
from supervisor.backends.scratch import Scratch
from supervisor.runner.temp_files import keep_temp_files, prepare_attempt
from supervisor.state_dir import RunFolder

MIB = 1 << 20


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "runs/id").mkdir(parents=True)
    return RunFolder(tmp_path / "runs/id")


@pytest.fixture
def other_disk():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as path:
        yield Path(path)


def leave(root, folder, files):
    """Leave files of these sizes in a sandbox's /tmp, and return that folder."""
    temp = Scratch(root)
    temp.retain(prepare_attempt(folder, 1))
    temp.close()
    for name, size in files.items():
        (path := temp.path / "tmp" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(bytes(size))
    return temp.path / "tmp"


def kept_files(folder):
    return {str(path.relative_to(folder.tmp)) for path in folder.tmp.rglob("*") if path.is_file()}


def test_results_are_kept_and_scratch_is_not(tmp_path, folder):
    results = dict.fromkeys(["accuracy.txt", "tmp_results", "temperature", "tmpa1b2c3d4/metrics.json", "pip-notes"], 4)
    results |= {"tmpz1b2c3d4/data": 2 * MIB, "out/_SUCCESS": 0, "out/part": 1}
    junk = dict.fromkeys(["x", "scratch.txt", "tmp.Ab3dEf6hIj", "tmpk2j_3h4g.json", "a.lock", "claude-1f2e-cwd"], 4)
    junk |= {"pytest-of-me/pytest-0/model.pt": 2 * MIB, "ccAb12Cd.o": 2 * MIB, "mount/point": 0}
    leave(tmp_path / "root", folder, results | junk)
    kept = keep_temp_files(folder, lambda: False)
    assert kept_files(folder) == set(results)
    assert (kept.files, kept.largest[0].path, kept.left_in) == (len(results), "tmpz1b2c3d4/data", None)
    assert os.listdir(folder.path) == ["tmp"]
    assert [path.name for path in (tmp_path / "root").rglob("*")] == ["kept"]


def test_much_scratch_is_kept(tmp_path, folder, monkeypatch):
    monkeypatch.setattr(limits, "MAX_SCRATCH_BYTES", 10)
    leave(tmp_path / "root", folder, {"a": 6, "b": 6})
    assert keep_temp_files(folder, lambda: False).files == 2


def test_copy_to_another_disk_follows_no_link_and_reads_what_was_locked(tmp_path, folder, other_disk):
    (tmp_path / "private").mkdir(mode=0o500)
    left = leave(other_disk, folder, {"out/model.pt": 9, "out/locked/file": 1})
    (left / "out/link").symlink_to(tmp_path / "private")
    (left / "x").symlink_to(tmp_path / "private")
    (left.parent / "t").symlink_to(tmp_path)
    os.mkfifo(left / "out/fifo")
    for path in ("out/locked/file", "out/locked", "out", ""):
        (left / path).chmod(0)
    assert keep_temp_files(folder, lambda: False).size == 10
    assert not folder.tmp.is_symlink() and (folder.tmp / "out/link").is_symlink()
    assert (folder.tmp / "out/locked/file").read_bytes() == b"\0"
    assert (tmp_path / "private").stat().st_mode & 0o777 == 0o500


@pytest.mark.parametrize("why", ["free", "stopped"])
def test_files_that_cannot_be_copied_stay_on_their_disk(folder, other_disk, monkeypatch, why):
    monkeypatch.setattr(scratch, "ABANDONED_SECONDS", -1)
    monkeypatch.setattr(limits, "MAX_HURRIED_COPY_SECONDS", -1)
    if why == "free":
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=MIB))
    leave(other_disk, folder, {"model.pt": MIB})
    Scratch(other_disk).close()  # Each new one removes those that were abandoned.
    kept = keep_temp_files(folder, lambda: why == "stopped")
    Scratch(other_disk).close()
    assert why in kept.why and kept.left_in == os.readlink(folder.tmp) == f"{other_disk}/kept/id/tmp"
    assert (kept_files(folder), os.listdir(folder.path)) == ({"model.pt"}, ["tmp"])


def test_every_attempts_files_are_kept_and_named(project, everywhere):
    places = '"$TMPDIR"' if everywhere == "landlock" else '/tmp "$TMPDIR"'
    script = f"for d in {places}; do echo $SUPERVISOR_ATTEMPT > $d/loss.txt; done; touch f; mktemp > $TMPDIR/x"
    done = project.run(script, *project.policy('limits.attempts = 2\ncontract.artifacts = ["missing"]'))
    names = ["loss.txt"] if everywhere == "landlock" else ["loss.txt", "loss.txt.2"]
    assert kept_files(RunFolder(done.path)) == {*names, *(f"attempt-1/{name}" for name in names)}, done
    assert (done.path / "tmp/loss.txt").read_text() == "2\n"
    assert "loss.txt" in done.err and f"{done.id}/tmp" in done.err


def test_files_of_a_killed_run_are_kept_when_it_is_sealed(project):
    process = project.start("echo 1 > $TMPDIR/loss.txt; echo up > up; exec sleep 600")
    project.wait_for("up")
    process.kill()
    process.wait()
    kept = project.cli("show", "--json").json["tmp"]
    assert kept["largest"] == [{"path": "loss.txt", "size": 2}]
    assert Path(kept["path"], "loss.txt").read_text() == "1\n"
