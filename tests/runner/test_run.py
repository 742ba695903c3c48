"""However a run ends, no process is left and the record is sealed. Its main events are logged."""

import json
import os
import random
import signal
import time

import psutil
import pytest

from supervisor.backends.private_dirs import workspace_folder
from support.needs import with_private_mounts
from support.project import SUPERVISOR, is_alive, python, until

pytestmark = pytest.mark.usefixtures("landlock_alone")  # The hard case: no pid namespace ends things for us.
IGNORES_TERM = """setsid sh -c 'trap "" TERM HUP; echo $$ > pid; while :; do sleep .1; done' &"""
SHORT_GRACE = 'limits.grace = "0.3s"'


@pytest.mark.parametrize("recorder", ["trace", "sample"])
def test_leftovers_are_gone_before_the_checks_and_are_reported(project, recorder):
    done = project.run(
        IGNORES_TERM + " until [ -s pid ]; do sleep .05; done",
        *("--recorder", recorder, "--contract", "! test -e /proc/$(cat pid)", *project.policy(SHORT_GRACE)),
    )
    assert done.outcome == "passed"
    assert "trap" in done.findings("leftover-processes")[0]["message"]


def test_leftover_holding_the_output_pipe_hangs_neither_agent_nor_check(project):
    script = "sleep 600 & echo $!"
    done = project.run(script, "--contract", script)
    assert done.outcome == "passed"
    assert not is_alive(done.out)
    assert len(done.findings("leftover-processes")) == 2


@pytest.mark.parametrize("recorder", ["trace", "sample"])
@pytest.mark.parametrize("victims", [["supervisor"], ["keeper"], ["tracer"], ["supervisor", "keeper"]], ids="+".join)
def test_sigkill_of_any_of_our_processes_leaves_none_of_the_agent(project, recorder, victims):
    process = project.start(IGNORES_TERM + " sleep 600", "--recorder", recorder)
    pid = project.wait_for("pid")
    family = [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
    for victim in [member for member in family if member.name() in victims]:
        victim.kill()
    done = project.finish(process)
    until(lambda: not is_alive(pid) and not any(is_alive(member.pid) for member in family))
    if "supervisor" in victims:
        assert project.cli("verify", done.id).code != 0 or done.outcome == "interrupted"
    else:
        assert (done.code, done.outcome) == (70, "interrupted")


def test_runs_cancelled_at_random_moments_leave_no_process(project):
    rng, mark = random.Random(1), f"6{os.getpid()}.5"
    for _ in range(12):
        known = set(project.run_paths())  # One that was killed before its first entry is cleared away by the next.
        process = project.start(["sleep", mark])
        until(lambda known=known: set(project.run_paths()) - known)
        time.sleep(rng.random() * 0.1)
        process.send_signal(rng.choice([signal.SIGKILL, signal.SIGTERM]))
        assert project.finish(process).code in (-9, 125, 130)
    until(lambda: not any(mark in (p.info["cmdline"] or ()) for p in psutil.process_iter(["cmdline"])))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP, signal.SIGINT], ids=lambda number: number.name)
def test_signal_ends_the_run_in_good_order(project, number):
    script = 'trap "echo saved > checkpoint; exit 3" TERM HUP; echo up > up; while :; do sleep .1; done'
    process = project.start(script, "--contract", "touch checked", "--hold", "card")
    project.wait_for("up")
    process.send_signal(number)
    done = project.finish(process)
    assert (done.code, done.outcome, done.one("agent.exit")["ended"]) == (130, "interrupted", "stopped")
    assert done.changes("checkpoint") and done.snapshot("after") and done.one("hold.release")
    assert not (project.root / "checked").exists()
    assert project.cli("verify", done.id).code == 0


def test_second_request_skips_the_grace_period(project):
    process = project.start(IGNORES_TERM + " wait", *project.policy('limits.grace = "1h"'))
    project.wait_for("pid")
    until(lambda: process.terminate() or process.poll() is not None)
    assert project.finish(process).outcome == "interrupted"


def test_signal_during_a_check_ends_it(project):
    process = project.start("true", "--contract", "echo $$ > pid; exec sleep 600")
    pid = project.wait_for("pid")
    process.terminate()
    done = project.finish(process)
    assert (done.code, done.outcome, is_alive(pid)) == (130, "interrupted", False)


def test_under_nohup_a_hang_up_changes_nothing(project):
    script = "echo up > up; until [ -e go ]; do sleep .05; done; kill -HUP $$; echo survived"
    process = project.spawn("nohup", SUPERVISOR, "run", "--", "sh", "-c", script)
    project.wait_for("up")
    process.send_signal(signal.SIGHUP)
    project.write("go", "")
    done = project.finish(process)
    assert (done.code, done.out) == (0, "survived\n")


def test_time_limit_gives_124_or_with_ignore_exit_leaves_it_to_the_checks(project):
    alone = project.run_out_of_time('trap "" TERM; : > up; sleep 600', *project.policy(SHORT_GRACE))
    assert (alone.code, alone.outcome) == (124, "unchecked")
    assert (alone.one("agent.exit")["ended"], alone.one("agent.exit")["signal"]) == ("timeout", 9)
    assert project.run("sleep 600", "--timeout", "0.3", "--contract", "true", "--ignore-exit").code == 0


def test_agent_that_stops_itself_still_runs_out_of_time(project):
    assert project.run("kill -STOP $$", "--timeout", "0.5s").code == 124


@pytest.mark.parametrize(("script", "code"), [("exit 0", 0), ("exit 7", 7), ("exit 127", 127), ("kill -SEGV $$", 139)])
def test_unchecked_run_exits_as_the_agent_did(project, script, code):
    done = project.run(script)
    assert (done.code, done.outcome) == (code, "unchecked")
    assert ("supervisor logs" if code else "--contract") in done.err


@pytest.mark.parametrize(
    "load", ["while :; do /bin/true; done", "while :; do head -c 50k /dev/urandom > f; done", "yes"]
)
def test_full_disk_stops_the_agent_and_still_seals(project, load):
    project.state.mkdir()
    script = f"""mount -t tmpfs -o size=1m,mode=700 none "$SUPERVISOR_HOME" || exit
        supervisor run --contract true -- sh -c '{load}' > /dev/null; echo run $?
        supervisor verify last --require interrupted > /dev/null; echo verify $?"""
    done = with_private_mounts(project, script)
    assert done.out == "run 70\nverify 0\n", done
    assert "No space left" in done.err


def test_checkpoint_warning_reaches_the_agent_and_the_run_goes_on(project):
    process = project.start('trap "exit 0" USR1; echo up > up; while :; do sleep .1; done', "--contract", "true")
    project.wait_for("up")
    process.send_signal(signal.SIGUSR1)
    done = project.finish(process)
    assert (done.outcome, done.one("agent.exit")["code"]) == ("passed", 0)


@pytest.mark.nonroot
def test_agent_that_locks_its_workspace_has_still_run(project):
    project.git_init()
    done = project.run("chmod 0 .", "--contract", "true")
    project.root.chmod(0o755)
    assert (done.outcome, len(done.findings("git-unreadable"))) == ("void", 1), done


def logged(done):
    return [json.loads(line) for line in done.err.splitlines() if line.startswith("{")]


def test_main_events_are_logged_with_the_run_id(project):
    done = project.run("true", "--hold", "card", "--contract", "true", env={"SUPERVISOR_LOG": "info"})
    events = [event for event in logged(done) if event.get("phase") != "baseline"]
    names = ["hold.taken", "agent.started", "agent.ended", "check.ended", "run.sealed", "verdict.signed"]
    assert [(event["event"], event["run"]) for event in events] == [(name, done.id) for name in names]
    assert (events[0]["resource"], events[2]["code"], events[-1]["outcome"]) == ("card", 0, "passed")


def test_recovery_is_logged(project):
    process = project.start("echo up > up; sleep 600")
    project.wait_for("up")
    process.kill()
    killed = project.finish(process)
    (event,) = logged(project.cli("key", env={"SUPERVISOR_LOG": "info"}))
    assert (event["event"], event["run"], event["outcome"]) == ("run.recovered", killed.id, "interrupted")


def test_structlog_is_not_imported_while_the_log_is_off(project):
    done = project.run("true", "--contract", "true", env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert ("supervisor.runner.session" in done.err, "structlog" in done.err) == (True, False)


SEPARATE_PROJECT = """
import dataclasses, pathlib, sys
from supervisor.runner import request, run
from supervisor.settings import load_settings
prepared = request.prepare(request.Submission(["touch", "made"]), load_settings())
run.supervise(dataclasses.replace(prepared, project=pathlib.Path(sys.argv[1])))
"""


def test_run_works_in_its_workspace_and_is_recorded_under_its_project(project):
    done = project.execute(*python(SEPARATE_PROJECT), project.outside)
    assert (done.one("run.start")["workspace"], os.listdir(project.root)) == (str(project.outside), ["made"])
    assert list((project.state / "private").iterdir()) == [workspace_folder(project.state, project.outside)]
