"""`run --copies N`, `--copy` through the queue, and comparing the runs with `diff`."""

import json
import shutil
import signal
from pathlib import Path

import pytest

from support.inprocess import call
from support.project import python, until
from support.queueing import DaemonDriver


def test_each_run_gets_its_number_the_input_and_a_copy_and_diff_compares_them(project):
    project.write("f", "a\nb\n")
    project.git_init()
    script = "read word; echo $word $SUPERVISOR_COPY/$SUPERVISOR_COPIES | tee -a f; printf '\\0' > bin$SUPERVISOR_COPY"
    done = project.run(
        script, "--copies", "2", "--name", "fix", "--contract", "test $SUPERVISOR_COPY = 1", input=b"hi\n"
    )
    assert (done.code, sorted(done.out.splitlines())) == (1, ["[1] hi 1/2", "[2] hi 2/2"]), done
    assert "1 passed, 1 failed, of 2 runs\nhint: To rank them: supervisor compare --group fix" in done.err
    assert (project.root / "f").read_text() == "a\nb\n"

    assert call(project, "diff", "fix-1", "--stat").out.splitlines() == [
        " bin1 | binary, none -> 1 B",
        " f    | 1 +",
        " 2 files changed, 1 insertion(+)",
    ]
    report = call(project, "diff", "fix-1", "fix-2", "--stat", "--json").json
    assert (report["added"], report["removed"]) == (["bin2"], ["bin1"])
    assert report["stat"][2] == {"path": "f", "insertions": 1, "deletions": 1}
    assert "the same files" in call(project, "diff", "fix-1", "fix-2", "--from", "start", "--at", "start").err
    first, second = (Path(call(project, "show", name, "--json").json["copy"]) for name in ("fix-1", "fix-2"))
    assert project.execute("git", "apply", input=call(project, "diff", "fix-1", "fix-2").stdout, cwd=first).code == 0
    assert (first / "f").read_text() == "a\nb\nhi 2/2\n"
    shutil.rmtree(first.parent.parent)
    assert project.execute("git", "log", "--format=%s", cwd=second).out == "start\n"


def test_signal_stops_every_run_of_a_group(project):
    process = project.start("echo up; sleep 600", "--copies", "2")
    assert {process.stdout.readline(), process.stdout.readline()} == {b"[1] up\n", b"[2] up\n"}
    process.send_signal(signal.SIGTERM)
    assert project.finish(process).code == 130
    assert [record.outcome for record in project.records()] == ["interrupted"] * 2


def test_queued_group_from_python_starts_from_one_state_and_a_retry_goes_on_in_its_copy(project):
    project.env["SUPERVISOR_DASHBOARD"] = "false"
    project.write("f", "submitted\n")
    code = """
import json, pathlib, supervisor
jobs = supervisor.run(["sh", "-c", "echo $SUPERVISOR_COPY >> f"], copies=2, detach=True, group="sweep")
pathlib.Path("f").write_text("edited")
print(json.dumps([job.wait().report["copy"] for job in jobs]))
"""
    daemon = DaemonDriver(project)
    try:
        copies = json.loads(project.execute(*python(code)).out)
        assert daemon.wait(daemon.call("retry", "sweep-2").out.strip()) == 0
        until(lambda: len(daemon.rows("--group", "sweep")) == 3)
    finally:
        daemon.close()
    assert [Path(copy, "f").read_text() for copy in copies] == ["submitted\n1\n", "submitted\n2\n2\n"]
    assert (project.root / "f").read_text() == "edited"


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        (["--copies", "0", "--", "true"], "from 1 to 64"),
        (["--copies", "2", "--live", "--", "true"], "Leave out one"),
        (["--copies", "2", "--", "no-such-program"], "there is no command"),
        (["--copies", "2", "--detach", "--", "./missing"], "there is no file"),
    ],
)
def test_mistake_is_told_once_and_leaves_no_copy(project, arguments, says):
    done = call(project, "run", *arguments)
    assert (done.code, done.err.count(says), list(project.state.glob("copies/*"))) == (125, 1, [])
