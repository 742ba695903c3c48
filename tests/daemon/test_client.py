"""What a job is given, and what is refused before it is queued."""

import os
import re
import stat

import pytest

from supervisor import run
from supervisor.daemon.client import SUBMIT_HEADER
from supervisor.daemon.queue import JobQueue
from supervisor.limits import MAX_JOB_BYTES
from support.docker_engine import IMAGE
from support.project import is_alive, until
from support.queueing import gate


def test_detach_starts_a_daemon_and_prints_only_the_id(daemon, project):
    done = project.run("echo out; echo err >&2; exit 7", "--detach", env={"A_TOKEN": "not-for-the-daemon"})
    assert done.err.count("\n") == 1 and "not passed to the sandbox: A_TOKEN." in done.err
    assert done.code == 0 and re.fullmatch(r"\d{8}-\d{6}-[0-9a-f]{4}\n", done.out), done
    waited = daemon.call("wait", "last", "--json")
    assert (waited.code, waited.json["run"], waited.json["outcome"]) == (7, done.out.strip(), "unchecked")
    assert daemon.call("logs").out == "out\nerr\n"
    assert daemon.call("verify").code == 0
    assert "unchecked (7)" in daemon.call("ps").out

    pid = daemon.info["pid"]
    with open(f"/proc/{pid}/environ", "rb") as environ:
        assert b"not-for-the-daemon" not in environ.read()
    second = project.cli("daemon")
    assert second.code == 125 and f"(pid {pid}) is already running" in second.err
    assert daemon.call("daemon", "--stop").code == 0
    until(lambda: not is_alive(pid))


def test_job_whose_id_cannot_be_printed_is_not_reported_as_failed(daemon, project):
    daemon.start()
    with open("/dev/full", "wb") as full:
        done = project.run("true", "--detach", stdout=full)
    (queued,) = daemon.rows()
    assert done.code == 0 and f"run {queued} is queued" in done.err, done


def test_limit_given_with_stop_is_refused(daemon):
    done = daemon.call("daemon", "--stop", "--max-runs", "2")
    assert done.code == 125 and "cannot be combined with --stop" in done.err


def test_job_gets_its_submitters_environment_and_never_the_daemons(daemon, project):
    daemon.start("--max-runs", "1", env={"ONLY_D": "1", "PYTHONHASHSEED": "5"}, umask=0o002)
    first = daemon.submit(gate("a"))
    folder, venv = project.root / "other", project.outside / "venv"
    project.write(folder / "supervisor.toml", '[[contract.check]]\nrun = "true"')
    project.write(venv / "bin/python", "#!/bin/sh\n", 0o755)
    script = "command -v python; pwd; umask; echo ${ONLY_D-none} ${PYTHONHASHSEED-none} ${UNNAMED_KEY-none}"
    script += "; cat; echo ${#MY_KEY}"
    env = {"PATH": f"{venv}/bin:{project.env['PATH']}", "UNNAMED_KEY": "left-out", "MY_KEY": "kept-a-while"}
    before = os.umask(0o027)
    try:
        job = daemon.submit(script, "--env", "MY_KEY", "--env", "ONLY_D", cwd=folder, env=env)
    finally:
        os.umask(before)
    project.write(folder / "supervisor.toml", '[[contract.check]]\nrun = "false"')
    assert b"kept-a-while" in daemon.database.read_bytes() and b"left-out" not in daemon.stored_bytes()
    for path in (daemon.database, daemon.home.queue, daemon.info["socket"]):
        assert not stat.S_IMODE(os.stat(path).st_mode) & 0o077

    project.wait_for("order")
    daemon.kill()
    daemon.open_gates("a")
    assert daemon.wait(first) == 0
    assert "no daemon is running" in daemon.call("ps").err
    daemon.start(env={"ONLY_D": "1", "PYTHONHASHSEED": "5"})
    assert (daemon.wait(job), daemon.record(job).outcome) == (0, "passed")
    assert daemon.call("logs", job).out.split("\n") == [
        f"{venv}/bin/python",
        str(folder),
        "0027",
        "none none none",
        "12",
        "",
    ]
    assert b"kept-a-while" not in daemon.stored_bytes()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--", "no-such-program"], "no-such-program"),
        (["--timeout", "soon", "--", "true"], "not a duration"),
        (["--policy", "strcit", "--", "true"], 'did you mean "strict"'),
        (["--after", "2001", "--", "true"], "--after: there is no run"),
        (["--hold", "/dev/absent", "--", "true"], "plugged in"),
        (["--policy", "../container.toml", "--", "true"], 'sandbox protection "container"'),
        (["--", "true", "x" * MAX_JOB_BYTES], "the limit for a job is 16 MiB"),
    ],
    ids=["program", "flag", "policy", "after", "device", "guard", "size"],
)
def test_mistake_fails_at_submission(daemon, project, arguments, message):
    project.write("../container.toml", 'sandbox.require = ["container"]')
    done = daemon.call("run", "--detach", *arguments)
    assert (done.code, done.out) == (125, "") and message in done.err, done
    assert not daemon.rows() and not daemon.info


def test_bad_requests_are_refused_and_the_daemon_goes_on(daemon):
    daemon.start("--max-runs", "1")
    first, second = daemon.submit(gate("a")), daemon.submit("echo honest")
    encoded = JobQueue(daemon.home).read_job(second)
    requests = {
        b"": "cut short",
        b"GET / HTTP/1.1\r\n\r\n": "starts with the line",
        b"\xff\xfe\n": "starts with the line",
        b"[" * 900 + b"\n": "starts with the line",
        b'{"format": 2}\n': "daemon is older",
        SUBMIT_HEADER + b"{}\n": "file is damaged",
        SUBMIT_HEADER + encoded[:-5]: "cut short",
        SUBMIT_HEADER + b"x" * (MAX_JOB_BYTES + 1): "larger than 16 MiB",
        SUBMIT_HEADER + encoded.replace(b"honest", b"forged") + b"\n": "has no such job",
        SUBMIT_HEADER + encoded.replace(second.encode(), b"1-1") + b"\n": "has no such job",
    }
    for request, message in requests.items():
        assert message in daemon.send(request)["error"], request[:50]
    assert daemon.send(b'{"format": 2}\n')["hint"] == "End it with: supervisor daemon --stop"
    assert daemon.send(SUBMIT_HEADER + encoded + b"\n") == {"run": second}
    daemon.open_gates("a")
    assert daemon.wait(second) == 0 and daemon.call("logs", second).out == "honest\n"
    # As a client would that never got its answer.
    assert daemon.send(SUBMIT_HEADER + encoded + b"\n") == {"run": second}
    assert list(daemon.rows()) == [first, second] and JobQueue(daemon.home).read_job(second) is None
    daemon.process.terminate()
    assert daemon.process.wait() == 0 and daemon.events("daemon.ended") and not list(daemon.home.queue.glob("*.sock"))


@pytest.mark.root
def test_job_runs_in_its_submitters_docker_engine(daemon, project, engine):
    daemon.start()
    job = daemon.submit("touch made", "--image", IMAGE, env={"DOCKER_HOST": engine.address})
    assert daemon.wait(job) == 0 and (project.root / "made").exists()
    assert "container" in daemon.record(job).one("sandbox.start")["guards"]


def test_python_queues_and_waits(daemon, project, monkeypatch):
    daemon.start()
    for name, value in project.env.items():
        monkeypatch.setenv(name, value)
    first = run(["touch", "made"], workspace=project.root, detach=True)
    assert (first.outcome, first.passed) == ("queued", False)
    second = run(["true"], workspace=project.root, contract="test -e made", after=first)
    assert second.passed and first.wait().outcome == "unchecked"
