"""Pipes, and the output that is kept."""

import hashlib
import os
import random
import subprocess

from support.project import SUPERVISOR, python, until

TOKEN = "hf_0123456789abcdefghij"


def test_bytes_and_end_of_file_pass_unchanged(project):
    data = random.Random(1).randbytes(3_000_000) + b"\r\n\0"
    done = project.run("cat; echo err >&2", input=data)
    assert done.stdout == data
    assert "err\n" in done.err
    assert project.run(["cat"]).stdout == b""


def test_pythons_prints_show_at_once_and_survive_a_kill(project):
    code = python("import os; print('loss 3.2'); os.kill(os.getpid(), 9)")
    assert project.run(code).out == "loss 3.2\n"
    assert project.run(code, env={"PYTHONUNBUFFERED": ""}).out == ""


def test_input_is_neither_waited_for_nor_used_up(project):
    reader, writer = os.pipe()
    os.write(writer, b"later")
    assert project.run(["true"], "--contract", "cat", stdin=reader).code == 0
    assert os.read(reader, 9) == b"later"
    os.close(reader)
    os.close(writer)


def test_merged_streams_keep_their_order(project):
    done = project.run("for i in $(seq 200); do echo o$i; echo e$i >&2; done", stderr=subprocess.STDOUT)
    assert done.out.splitlines()[1:401] == [f"{stream}{i}" for i in range(1, 201) for stream in "oe"]


def test_closed_reader_gives_sigpipe_and_a_sealed_journal(project):
    done = project.execute("sh", "-c", f"{SUPERVISOR} run -- yes | head -1")
    assert (done.out, done.one("agent.exit")["signal"], done.outcome) == ("y\n", 13, "unchecked")


def test_closed_standard_streams_do_no_harm(project):
    done = project.execute("sh", "-c", f"{SUPERVISOR} run --contract true -- echo hi <&- >&- 2>&-")
    assert (done.code, done.outcome) == (0, "passed")


def test_stalled_reader_delays_neither_the_time_limit_nor_the_verdict(project):
    process = project.start(["yes"], "--timeout", "0.5s")
    until(lambda: any((path / "verdict.dsse.json").exists() for path in project.run_paths()))
    done = project.finish(process)
    assert (done.code, len(done.stdout)) == (124, done.one("agent.exit")["output"]["size"])


def test_endless_output_is_kept_as_head_and_tail(project):
    middle = 60_000_000
    done = project.run(f"echo first; head -c {middle} /dev/zero; echo last", stdout=subprocess.DEVNULL)
    output = done.one("agent.exit")["output"]
    whole = b"first\n" + bytes(middle) + b"last\n"
    assert (output["size"], output["sha256"]) == (len(whole), hashlib.sha256(whole).hexdigest())
    assert sum(path.stat().st_size for path in done.path.iterdir()) < 26_000_000
    logs = project.cli("logs", "last")
    assert logs.stdout.startswith(b"first\n") and logs.stdout.endswith(b"last\n")
    assert "not kept" in logs.err


def test_secrets_are_masked_in_all_that_is_kept(project):
    code = (
        "import os, subprocess, time\nt = os.environ['HF_TOKEN']\nsubprocess.run(['true', 'x=' + t])\n"
        "print(t[:9], end='', flush=True); time.sleep(.2); print(t[9:], 'plain-value')"
    )
    done = project.run(
        [*python(code), "kept-back-secret"],
        *("--env", f"HF_TOKEN={TOKEN}", "--env", "MODE=plain-value", "--contract", f"echo {TOKEN}"),
        *("--hold", "card", "--purpose", TOKEN),
        env={"OTHER_API_KEY": "kept-back-secret"},
    )
    assert done.out == f"{TOKEN} plain-value\n"
    assert project.cli("logs", "last").out == "[masked:HF_TOKEN] plain-value\n"
    kept = b"".join(path.read_bytes() for path in done.path.iterdir())
    assert TOKEN.encode() not in kept and b"kept-back-secret" not in kept
    assert ["true", "x=[masked:HF_TOKEN]"] in [command["argv"] for command in done.data("command.start")]
    assert done.one("run.start")["policy"]["sandbox"]["env"][-2:] == ["HF_TOKEN", "MODE"]
