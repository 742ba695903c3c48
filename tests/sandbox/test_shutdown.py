"""A job that is stopped can save its work, whatever started it."""

import os
import signal

import psutil

from supervisor.journal.values import parse_timestamp
from support.project import REPOSITORY, growing_limits, is_alive, python, until

TRAIN = "python3 -S trainer.py"
# Each runs a trainer of its own name.
LAUNCHES = {
    "plain": f"exec {TRAIN} plain",
    "line": f"{TRAIN} line; touch went-on",
    "script": "./train.sh; touch went-on",
    "tee": f"{TRAIN} tee 2>&1 | grep --line-buffered . | tee tee.log; touch went-on",
    "loop": f"{TRAIN} loop | while read line; do echo $line > loop.log; done",
    "fed": f"yes | {TRAIN} fed",
    "forwarded": f"trap 'kill $!; wait' TERM; {TRAIN} forwarded & wait",
    "timeout": f"timeout 600 {TRAIN} timeout; touch went-on",
    "daemon": f"setsid {TRAIN} daemon &",
    "accelerate": f"{TRAIN} launch {TRAIN} accelerate",
    "conda": f"{TRAIN} capture sh -c '{TRAIN} conda; touch went-on' > conda.log",
    "captured": f"{TRAIN} capture {TRAIN} captured",
    "rank": f"{TRAIN} ranks rank; touch went-on",
}
SCRIPT = f"""#!/bin/bash
exec > >(tee script.log)
trap 'echo cleaned up' EXIT
{TRAIN} script
touch went-on
"""


def write_trainer(project):
    project.write("trainer.py", (REPOSITORY / "tests/support/trainer.py").read_text())


def names(project, suffix):
    return {path.stem for path in project.root.glob(f"*.{suffix}")}


def test_stopped_jobs_save_and_no_script_goes_on(project, landlock_alone):
    write_trainer(project)
    project.write("train.sh", SCRIPT, 0o755)
    for name, line in LAUNCHES.items():
        project.write(f"{name}.sh", line)
    script = "".join(f"setsid sh {name}.sh & " for name in LAUNCHES) + "wait; touch went-on"
    process = project.start(script, *project.policy('limits.grace = "1h"'))
    until(lambda: names(project, "up") == set(LAUNCHES))
    process.terminate()
    done = project.finish(process)
    assert names(project, "saved") == set(LAUNCHES), done
    assert names(project, "worker") >= set(LAUNCHES) - {"rank"}
    assert (done.outcome, (project.root / "went-on").exists()) == ("interrupted", False)
    logs = {name: (project.root / f"{name}.log").read_text() for name in ("tee", "loop", "conda", "script")}
    assert logs == {name: f"{name} is saving\n" + "cleaned up\n" * (name == "script") for name in logs}


def test_job_saves_nothing_if_all_its_processes_are_signalled_at_once(project):
    write_trainer(project)
    process = project.spawn(*TRAIN.split(), "job", start_new_session=True)
    until(lambda: names(project, "up"))
    (worker,) = psutil.Process(process.pid).children()
    process.send_signal(signal.SIGSTOP)  # Saving takes longer than the worker's exit.
    os.killpg(process.pid, signal.SIGTERM)
    until(lambda: not is_alive(worker.pid))
    process.send_signal(signal.SIGCONT)
    assert (process.wait(), names(project, "saved")) == (0, set())


def test_job_saves_when_a_scheduler_signals_every_process(project, namespaces):
    write_trainer(project)
    process = project.start(f"{TRAIN} job; touch went-on")
    until(lambda: names(project, "up"))
    members = psutil.Process(process.pid).children(recursive=True)
    members[-2].suspend()  # The trainer. The signal is then still pending when the keeper sends its own.
    until(lambda: members[-2].status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP))
    for member in (*members, process):
        member.terminate()
    done = project.finish(process)
    assert (done.outcome, names(project, "saved"), names(project, "worker")) == ("interrupted", {"job"}, {"job"})


def test_at_a_limit_the_rest_is_signalled_when_the_grace_period_ends(project, namespaces):
    # Neither is a shell by name. Both note when they get the signal, and the parent never exits.
    child = 'trap ": > signalled.note; exit" TERM; while :; do sleep 600 & wait; done'
    project.write("parent.sh", f"trap ': > first.note' TERM; ./job -c '{child}' & while :; do wait; done")
    script = 'cp "$(readlink -f /bin/sh)" job; exec ./job parent.sh'
    notes = [project.root / f"{name}.note" for name in ("first", "signalled")]
    for seconds in growing_limits(0.5):
        for path in notes:
            path.unlink(missing_ok=True)
        done = project.run(script, "--timeout", str(seconds), *project.policy(f"limits.grace = {seconds}"))
        if all(path.exists() for path in notes):
            break
    assert (done.one("agent.exit")["ended"], done.one("agent.exit")["signal"]) == ("timeout", 9)
    # Measured from before the job's start, so that a delay can only make it longer.
    started = parse_timestamp(done.entries[done.one("sandbox.start")["seq"]]["time"])
    assert notes[1].stat().st_mtime - started > 2 * seconds - 0.02


def test_pipeline_is_read_to_its_end_at_a_limit(project, with_mounts):
    done = project.run_out_of_time("sleep 600 | { : > up; cat; echo drained; }; echo went on")
    assert done.out == "drained\n", done


LATE_KEEPER = """
import signal, subprocess, time
from sandbox import shutdown
shutdown.DRAIN_SECONDS = 0.05
writer = subprocess.Popen(["sleep", "600"], stdout=subprocess.PIPE)
reader = subprocess.Popen(["sleep", "600"], stdin=writer.stdout)
ending = shutdown.Shutdown(signal.SIGTERM, 0)
ending.end_within(600)
ending.advance()
writer.wait()
time.sleep(2 * shutdown.DRAIN_SECONDS)
ending.advance()
reader.kill()
print(writer.returncode, reader.wait())
"""


def test_readers_time_to_drain_begins_when_its_writer_is_found_gone(project):
    assert project.execute(*python(LATE_KEEPER), cwd=REPOSITORY).out == "-15 -9\n"


def test_processes_that_read_each_other_do_not_wait_for_the_grace_period(project):
    script = "mkfifo a b; cat <> a 1<> b & cat <> b 1<> a & wait"
    process = project.start(script, *project.policy('limits.grace = "1h"'))
    until(lambda: [child.name() for child in psutil.Process(process.pid).children(recursive=True)].count("cat") == 2)
    process.terminate()
    assert project.finish(process).outcome == "interrupted"
