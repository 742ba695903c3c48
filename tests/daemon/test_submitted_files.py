"""A queued job runs what was submitted."""

import os
import signal
from pathlib import Path

import pytest

from support.project import SUPERVISOR


@pytest.fixture
def release(project):
    """Hold `card`, and return the function that lets it go."""
    script = f"echo 1 > {project.outside}/held; read _"
    holder = project.spawn(SUPERVISOR, "hold", "--hold", "card", "--", "sh", "-c", script, stdin=-1)
    project.wait_for(project.outside / "held")
    return holder.stdin.close


def read(project, *paths):
    return [(project.root / path).read_text() for path in paths]


def test_jobs_get_the_submitted_files_with_what_earlier_jobs_wrote(project, daemon, release):
    lines = "1\n2\n3\n4\n5\n"
    files = {"train.py": "old\n", "gone/a": "a\n", "mode": "", "shared": lines, "total": "0\n", "now-a-folder": "f\n"}
    for path, content in (files | {"loop.log": "1\n", "still-open": "1", "large": "x" * 2000}).items():
        project.write(path, content)
    script = "cat train.py gone/a now-a-folder new > seen; sed -i s/1/job/ shared; echo 1 >> total; test ! -x mode"
    project.write("job.sh", f"#!/bin/sh\n{script}\n", 0o755)
    log = os.open(project.write("progress", ""), os.O_WRONLY | os.O_APPEND)
    flags = ("--hold", "card", *project.policy('record.keep = "1KiB"'))
    first = daemon.call("run", "--detach", *flags, "--", "./job.sh").out.strip()
    second = daemon.submit("cat seen shared total train.py > later", *flags, "--after", first)
    live = daemon.submit("cat train.py > live", *flags, "--after", second, "--live")

    assert project.execute("sh", "-c", "rm -r job.sh gone now-a-folder; chmod +x mode; echo 2 >> loop.log").code == 0
    edits = {"train.py": "new\n", "new": "added\n", "shared": lines.replace("5", "user"), "now-a-folder/x": ""}
    for path, content in (edits | {"large": "y" * 2000}).items():
        project.write(path, content)
    os.write(log, b"queued\n"), os.close(log)
    with open(project.root / "still-open", "w"):
        release()
        assert daemon.wait(live) == 0, [daemon.call("show", run).out for run in (first, second)]
    assert read(project, "later", "live") == ["old\na\nf\nadded\njob\n2\n3\n4\n5\n0\n1\nold\n", "new\n"]
    assert read(project, "shared", "train.py") == ["job\n2\n3\n4\nuser\n", "new\n"]
    assert not (project.root / "job.sh").exists() and not os.listdir(project.state / "copies")
    entry = daemon.record(second).one("job.files")
    assert entry["put_back"] == ["gone/a", "job.sh", "mode", "now-a-folder", "shared", "train.py"]
    assert entry["changed"] == ["large"] and not daemon.record(live).data("job.files")
    shown = daemon.call("show", second).out
    for words in ("a copy with the submitted versions", "large changed while the job waited", "to your folder: later"):
        assert words in shown
    assert daemon.call("verify", second).code == 0 and daemon.call("show", second, "--json").json["copy"] is None


def test_only_new_files_are_applied_after_a_conflict_or_a_crash(project, daemon, release):
    project.write("config", "old\n"), project.write("notes", "old\n")
    conflict = daemon.submit("echo job | tee config notes model.pt", "--hold", "card")
    script = f"cat model.pt config > resumed; echo 2 > notes; echo 1 > {project.outside}/up; sleep 600"
    killed = daemon.submit(script, "--hold", "card", "--hold-timeout", "1m", "--allow-write", project.outside)
    project.write("config", "user\n")
    daemon.wait_for_states([conflict, killed], "waiting", "waiting")
    release()
    project.wait_for(project.outside / "up")
    daemon.kill_run(killed, signal.SIGKILL)
    done = daemon.call("wait", killed)
    assert done.code == 70 and "because the job did not succeed" in done.err, done
    assert read(project, "config", "notes", "resumed") == ["user\n", "old\n", "job\nold\n"]
    assert "conflict with changes in your folder: config" in daemon.call("show", conflict).out
    assert Path(daemon.call("show", conflict, "--json").json["copy"], "config").read_text() == "job\n"
    assert daemon.call("prune", "--keep", "0", "--records").code == daemon.call("verify", killed, "--deep").code == 0


def test_job_that_succeeds_says_what_stays_in_its_copy(project, daemon, release):
    project.write("notes", "old\n"), project.git_init()
    job = daemon.submit("echo 1 > result; git init -q dep; git -C dep commit -qm a --allow-empty", "--hold", "card")
    project.write("notes", "new\n")
    release()
    assert daemon.wait(job) == 0 and read(project, "result") == ["1\n"]
    assert "because supervisor does not apply dep/.git" in " ".join(daemon.call("show", job).out.split())


def test_checkpoint_that_a_stopped_job_overwrote_reaches_the_folder(project, daemon, release):
    project.write("checkpoint", "10\n"), project.write("notes", "old\n")
    script = f"echo 500 > checkpoint; echo 1 > {project.outside}/up; sleep 600"
    job = daemon.submit(script, "--hold", "card", "--allow-write", project.outside)
    project.write("notes", "new\n")
    release()
    project.wait_for(project.outside / "up")
    assert daemon.call("stop", job).out.split() == [job, "interrupted"]
    assert daemon.record(job).one("job.files")["put_back"] == ["notes"]
    assert read(project, "checkpoint", "notes") == ["500\n", "new\n"]


def test_what_a_run_wrote_causes_no_copy_and_a_policy_edit_voids_only_the_agents_run(project, daemon):
    policy = '[[contract.check]]\nrun = "%s"\n'
    project.write("supervisor.toml", policy % "true"), project.write("own.toml", ""), project.write("total", "0\n")
    waits = f"echo 1 > up; until [ -e {project.outside}/go ]; do sleep .05; done; echo 1 >> total"
    running = daemon.submit(waits, "--policy", "own.toml", "--allow-read", project.outside)
    project.wait_for("up")
    project.write("supervisor.toml", policy % "false"), project.write("own.toml", "# next\n")
    (project.root / "supervisor.toml").unlink()
    agents = daemon.submit("echo 2 >> total; echo > supervisor.toml", "--after", running, "--contract", "true")
    project.write(project.outside / "go", "")
    assert (daemon.wait(running), daemon.wait(agents)) == (0, 2), daemon.call("show", running)
    assert not daemon.record(agents).data("job.files")
    assert read(project, "total") == ["0\n1\n2\n"]
