"""How the next command seals a run whose supervisor died."""

import errno
import fcntl
import os
import shutil
import subprocess
import sys

import pytest

from supervisor.journal.values import parse_timestamp
from supervisor.state_dir import StateDir
from support import forging, independent
from support.inprocess import call
from support.needs import need, with_private_mounts
from support.project import REPOSITORY, SUPERVISOR, Project, RunRecord, until


@pytest.fixture(scope="module")
def passed(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("passed"))
    project.done = project.run("echo 1 > a; cp a b", "--contract", "true")
    return project


def as_if_killed(passed, project, journal):
    """Set up the state that a kill would leave with only this much of the journal on disk."""
    shutil.rmtree(project.state, ignore_errors=True)
    shutil.copytree(passed.state, project.state)
    record = RunRecord(project.state / "runs" / passed.done.id)
    (record.path / "verdict.dsse.json").unlink()
    (record.path / "journal.jsonl").write_bytes(journal)
    (StateDir(project.state).liveness_marks / record.id).touch()
    return record


def journal_of(record):
    return (record.path / "journal.jsonl").read_bytes()


def test_time_of_a_killed_run_ends_at_its_last_heartbeat_however_late_it_is_sealed(passed, project):
    entries = passed.done.entries[: passed.done.one("sandbox.start")["seq"] + 1]
    journal = independent.chained([entry | {"time": "2020-01-01T22:00:00.000000Z"} for entry in entries])
    record = as_if_killed(passed, project, journal)
    os.utime(record.path / "journal.jsonl", (0, parse_timestamp("2020-01-01T22:10:00.000000Z")))
    assert call(project, "ps", "--all", "--json").json[0]["seconds"] == 600
    assert call(project, "show", record.id).out.split()[:3] == ["INTERRUPTED", record.id, "10m"]
    assert call(project, "verify", record.id).code == 0


def test_next_command_seals_a_killed_run_and_records_the_workspace_as_found(project):
    project.write("old", "old")
    agent = project.start("echo up > up; read go", "--contract", "true", stdin=subprocess.PIPE)
    project.wait_for("up")
    (record,) = project.records()
    until(lambda: record.changes("up"))
    assert project.cli("key").err == "" and not (record.path / "verdict.dsse.json").exists()
    agent.kill()
    agent.wait()
    before = journal_of(record)
    for name, died in (("last-act", True), ("mine", False)):
        changed = project.write(name, name).stat().st_ctime
        if died:
            os.utime(record.path / "journal.jsonl", (changed, changed - 0.45))
            until(lambda changed=changed: project.write("mine", "").stat().st_ctime > changed + 0.1)

    commands = [project.spawn(SUPERVISOR, "key") for _ in range(2)]
    assert sum(b"has a verdict: interrupted" in command.communicate()[1] for command in commands) == 1
    assert journal_of(record).startswith(before) and record.one("run.stop")["why"] == "died"
    assert record.snapshot("found-later")["tree"] == independent.digest(independent.scan(project.root))
    assert call(project, "verify", "--deep", "--require", "interrupted").code == 0
    assert "found after the crash" in call(project, "replay").out and not StateDir(project.state).local_unsealed_ids()

    assert [item["path"] for item in call(project, "restore", "--json").json["conflicts"]] == ["mine"]
    assert sorted(os.listdir(project.root)) == ["mine", "old"]


def test_journal_cut_anywhere_keeps_its_whole_entries_and_never_passes(passed, project):
    journal = journal_of(passed.done)
    ends = [at + 1 for at, byte in enumerate(journal) if byte == 10]
    started = ends[passed.done.one("sandbox.start")["seq"]]
    for cut in [*ends, *(end - 7 for end in ends[1:])]:
        record = as_if_killed(passed, project, journal[:cut])
        whole = journal[: journal.rfind(b"\n", 0, cut) + 1]
        done = call(project, "verify", "--deep", "--json")
        assert done.json["outcome"] == ("interrupted" if len(whole) >= started else "not-started"), done
        assert journal_of(record).startswith(whole) and done.json["torn"] == (cut not in ends)
        torn = [gap["sha256"] for gap in record.data("record.gap") if gap["what"] == "torn-tail"]
        assert torn == ([] if cut in ends else [independent.sha((record.path / "journal.torn").read_bytes())])
    as_if_killed(passed, project, journal[:9])
    assert call(project, "key").code == 0
    assert project.run_paths() == []


def test_altered_journal_is_never_sealed(passed, project):
    record = as_if_killed(passed, project, journal_of(passed.done).replace(b'"cp"', b'"ls"')[:-7])
    done = call(project, "verify")
    assert (done.code, "no verdict can be written" in done.err, (record.path / "verdict.dsse.json").exists()) == (
        1,
        True,
        False,
    )


@pytest.mark.parametrize("rebooted", [True, False])
def test_unwritten_block_is_a_torn_write_only_after_a_reboot(passed, project, rebooted):
    record = as_if_killed(passed, project, journal_of(passed.done))
    if rebooted:
        forging.rewrite(record.path, lambda entries: entries[0]["data"].update(boot_id="an earlier one"))
    journal = journal_of(record)
    at = (len(journal) - 1500) // 512 * 512
    (record.path / "journal.jsonl").write_bytes(journal[:at] + bytes(512) + journal[at + 512 :])
    assert call(project, "verify", "--require", "interrupted").code == (0 if rebooted else 1)
    assert ("the machine went down" in call(project, "show").out) == rebooted


def test_another_hosts_run_is_left_alone(passed, project):
    record = as_if_killed(passed, project, journal_of(passed.done)[:-7])
    marks = StateDir(project.state).liveness_marks
    marks.rename(marks.with_name("elsewhere"))
    assert call(project, "verify").code == 3 and call(project, "replay").code == 0
    assert call(project, "prune", "--keep", "0", "--json").json["unsealed"] == [record.id]
    marks.with_name("elsewhere").rename(marks)
    assert call(project, "verify").code == 0


def test_without_locks_the_pid_shows_whether_a_run_is_alive(project, monkeypatch):
    def no_locks(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    agent = project.start("echo up > up; read go", stdin=subprocess.PIPE)
    project.wait_for("up")
    monkeypatch.setattr(fcntl, "flock", no_locks)
    assert call(project, "verify").code == 3
    assert call(project, "prune", "--keep", "0").code == 125
    agent.kill()
    agent.wait()
    assert call(project, "verify", "--require", "interrupted").code == 0


def test_run_whose_workspace_has_gone_is_sealed_with_a_gap(passed, project):
    record = as_if_killed(passed, project, journal_of(passed.done)[:-7])
    forging.rewrite(record.path, lambda entries: entries[0]["data"].update(workspace=str(project.base / "gone")))
    assert call(project, "verify", "--require", "interrupted").code == 0
    assert [gap["what"] for gap in record.data("record.gap")] == ["found-later"]


def test_killed_run_is_sealed_on_a_disk_that_has_filled_since(project):
    project.state.mkdir()
    script = """mount -t tmpfs -o size=1m,mode=700 none "$SUPERVISOR_HOME" || exit
        supervisor run -- sh -c 'echo up > up; sleep 600' & until [ -s up ]; do sleep .05; done; kill -9 $!; wait
        head -c 2M /dev/urandom | tee new > "$SUPERVISOR_HOME/filler"
        supervisor verify last --deep --require interrupted > /dev/null; echo verify $?"""
    done = with_private_mounts(project, script)
    assert done.out == "verify 0\n", done


def test_benchmark_runs(project):
    need(project.execute("unshare", "-Urm", "true").code == 0, "user namespaces")
    done = project.execute(sys.executable, REPOSITORY / "benchmarks/crashes.py", "2", "1")
    assert (done.code, done.out.count("verified")) == (0, 2), done
