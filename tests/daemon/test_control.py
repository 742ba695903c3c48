"""`ps`, `show`, `logs -f`, `wait` and `stop`, for queued, detached and foreground runs."""

import signal

from supervisor import limits
from supervisor.cli.show import write_output
from supervisor.daemon.control import follow_output
from supervisor.policy.secrets import SecretMask
from supervisor.recording.output import OutputLog
from support.project import SUPERVISOR, is_running, unique_sleep, until
from support.queueing import gate


def test_queued_job_can_be_shown_followed_and_stopped(daemon, project):
    daemon.start("--max-runs", "1")
    first = daemon.submit(gate("a"), "--world", "real")
    followed = daemon.submit(f"echo one; {gate('b')}; printf two", "--contract", "echo checked")
    unwanted = daemon.submit("echo \x1b[2J >> order", "--world", "scratch", "--env", "A_KEY=never-used")
    assert daemon.order == ["a"]

    for name in ("last", unwanted[:-1]):
        shown = daemon.call("show", name, "--json").json
        assert (shown["run"], shown["state"], shown["outcome"]) == (unwanted, "queued", None)
    assert (shown["declared_world"], shown["world"]) == ("scratch", None)
    assert shown.keys() == daemon.call("show", first, "--json").json.keys()
    assert "scratch in the policy\n" in daemon.call("show").out
    assert "; world real" in daemon.call("show", first).out
    table = daemon.call("ps").out
    assert [line.split()[4:6] for line in table.splitlines()] == [
        ["WORLD", "LIVE"],
        ["real", "real"],
        ["-", "-"],
        ["scratch", "-"],
    ]
    assert "\x1b" not in table + daemon.call("show").out
    for command in ("diff", "replay", "verify"):
        done = daemon.call(command)
        assert done.code in (3, 125) and "is queued" in done.err, done
    assert (daemon.call("logs").code, daemon.call("logs").out) == (0, "")

    assert daemon.call("stop", "last").out == f"{unwanted}  not-started\n"
    assert b"never-used" not in daemon.stored_bytes()
    assert "never started" in daemon.call("logs", unwanted, "-f").err
    assert (daemon.wait(unwanted), daemon.call("verify", unwanted).code) == (125, 0)

    follower = project.spawn(SUPERVISOR, "logs", followed, "-f")
    assert b"is queued" in follower.stderr.readline()
    daemon.open_gates("a")
    assert follower.stdout.readline() == b"one\n"
    daemon.open_gates("b")
    assert (follower.stdout.read(), follower.wait()) == (b"two", 0)
    assert daemon.call("logs", followed, "-f", "--check", "check-1").out == "checked\n"
    assert daemon.order == ["a", "b"] and daemon.rows()[followed]["world"] == "undeclared"
    assert list(daemon.rows("-n", "1")) == [unwanted] and len(daemon.rows("--all")) == 3


def test_stop_ends_detached_waiting_and_suspended_runs(daemon, project):
    # As under nohup: what the daemon ignores, its jobs must not.
    daemon.start(preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_IGN))
    sleep = unique_sleep()
    running = daemon.submit(
        f"grep SigIgn /proc/self/status; trap '' TERM; echo a >> order; {sleep}",
        "--hold",
        "card",
        *project.policy("limits.grace = '1h'"),
    )
    waiting = daemon.submit("echo no >> order", "--hold", "card")
    foreground = project.start(gate("b"))
    until(lambda: sorted(daemon.order) == ["a", "b"])
    daemon.wait_for_states([waiting], "waiting")
    assert not int(until(lambda: daemon.call("logs", running).out).split()[1], 16) & 1
    daemon.kill()

    foreground.send_signal(signal.SIGSTOP)
    assert daemon.call("stop", "last", "--json").json[0]["outcome"] == "interrupted"
    assert foreground.wait() == daemon.wait("last") == 130
    assert daemon.call("stop", running, waiting, "--now").out.split()[1::2] == ["interrupted", "not-started"]
    assert not is_running(sleep) and "no" not in daemon.order
    again = daemon.call("stop", running)
    assert again.code == 0 and "had ended already" in again.err


def test_runs_that_are_stopped_together_share_their_grace_period(daemon, project):
    daemon.start()
    # Each ends only once the other has been told to.
    script = "trap 'touch {0}.told; until [ -e {1}.told ]; do sleep .05; done; touch {0}.saved; exit' TERM; "
    runs = [daemon.submit(script.format(*names) + gate(names[0])) for names in ("ab", "ba")]
    until(lambda: len(daemon.order) == 2)
    assert daemon.call("stop", *runs, runs[0]).out.split()[::2] == runs
    assert len(list(project.root.glob("*.saved"))) == 2


def test_wait_seals_a_run_whose_supervisor_dies(daemon, project):
    process = project.start(gate("a"))
    project.wait_for("order")
    waiting = project.spawn(SUPERVISOR, "logs", "-f"), project.spawn(SUPERVISOR, "wait")
    process.kill()
    assert [one.wait(60) for one in waiting] == [0, 70]


def test_slow_follower_learns_how_many_bytes_it_missed(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_OUTPUT_PART_BYTES", 4)
    monkeypatch.setattr(limits, "MAX_OUTPUT_HEAD_PARTS", 1)
    output = OutputLog(tmp_path / "output.log", SecretMask([]))
    output.add(1, b"abcdef")
    parts = follow_output(tmp_path / "output.log", iter([False, True]).__next__)
    assert [next(parts) for _ in range(3)] == [(0, b"abcd"), (0, b"ef"), (0, b"")]
    output.add(1, b"ghijklmnopq")
    assert list(parts) == [(6, b"mnop"), (0, b"q"), (0, b"")]
    output.close()


def test_character_split_between_two_reads_is_printed_whole(capfd):
    write_output([(0, b"a\ncaf\xc3"), (0, b"\xa9 \x1b["), (0, b"31mred"), (0, b"")], as_text=True)
    assert capfd.readouterr().out == "a\ncafé red"
