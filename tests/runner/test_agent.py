"""The agent's attempts under one hold and journal, their feedback, and the paths that are protected from it."""

import json
import os

import pytest

import supervisor
from supervisor import limits
from supervisor.errors import UsageError
from supervisor.policy.load import flag_layer
from supervisor.policy.secrets import SecretMask
from supervisor.recording.output import OutputLog, read_output_log
from support.project import growing_limits, until
from support.terminal import open_shell

TWICE = ("--attempts", "2")
PRINT_FEEDBACK = 'cat "${SUPERVISOR_FEEDBACK:-/dev/null}"'


def by_attempt(*scripts):
    return "case $SUPERVISOR_ATTEMPT in " + "".join(f"{n}) {s};; " for n, s in enumerate(scripts, start=1)) + "esac"


def test_agent_is_started_again_with_the_failures_until_it_passes(project, everywhere):
    check = 'test "$(cat n)" = 2 || { echo "n is $(cat n)"; false; }'
    agent = (
        f'echo "try $SUPERVISOR_ATTEMPT [${{SUPERVISOR_FEEDBACK+set}}]"; {PRINT_FEEDBACK}; echo $SUPERVISOR_ATTEMPT > n'
    )
    done = project.run(agent, "--attempts", "5", "--contract", check, "--hold", "card")
    assert (done.code, done.outcome) == (0, "passed"), done
    assert done.out.startswith("try 1 []\ntry 2 [set]\nAttempt 1 of 5 did not pass") and "\nn is 1\n" in done.out
    assert [(r["attempt"], r["status"]) for r in done.data("check.result")] == [(1, "failed"), (2, "passed")]
    assert [data["attempt"] for data in done.data("agent.exit")] == [1, 2]
    assert done.one("hold.acquire")["seq"] < done.one("attempt.start")["seq"] < done.one("hold.release")["seq"]
    assert (os.listdir(project.root), "2 of 5; earlier attempts: failed" in done.err) == (["n"], True)


def test_step_is_run_again_with_the_feedback_of_its_attempt(project):
    done = project.run(
        'cp "${SUPERVISOR_FEEDBACK:-/dev/null}" told-$SUPERVISOR_ATTEMPT; true', *TWICE, "--contract", "false"
    )
    assert "did not pass" in (project.root / "told-2").read_text()
    for shell_or_cp in done.data("command.start")[-2:]:
        again = project.cli("replay", "--rerun", "--at", str(shell_or_cp["seq"]))
        assert again.code == 0, again


def test_every_reader_agrees_with_a_run_of_several_attempts(project):
    project.write("state", "good\n")
    project.git_init()
    agent = by_attempt("echo one; echo fine > state", "echo two; echo bad > state; echo mine >> report", "echo three")
    check = "cat state; echo theirs >> report; echo x > litter; test -e done"
    done = project.run(agent, "--attempts", "3", "--contract", check, "--contract", "! grep bad state")
    assert (done.code, len(done.data("agent.exit"))) == (1, 3)
    shown = project.cli("show", "--json").json
    assert (shown["attempts"], [check["status"] for check in shown["checks"]]) == (3, ["failed", "failed"])
    assert shown["changes"] == {"added": ["report"], "changed": ["state"], "removed": []}
    assert shown["tree"]["after"] == done.data("tree.snapshot")[-1]["tree"]
    assert (project.cli("logs").out, project.cli("logs", "--check", "check-1").out) == ("one\ntwo\nthree\n", "bad\n")
    assert project.cli("logs", "-f").out == "one\ntwo\nthree\n"
    timeline = project.cli("replay").out
    assert timeline.index("| one") < timeline.index("attempt 2") < timeline.index("| two") < timeline.index("attempt 3")
    assert project.cli("bisect", "--check", "check-2", "--json").json["first_bad"] == done.changes("state")[-1]["seq"]

    patch = project.cli("diff").stdout
    assert (project.cli("restore").code, project.execute("git", "status", "--porcelain").out) == (0, "")
    assert project.execute("git", "apply", input=patch).code == 0
    assert (project.root / "report").read_text() == "theirs\nmine\ntheirs\n"

    assert project.cli("verify").code == 0
    for name in ("output.log", "check-1.log", "feedback-2.log", "check-1-attempt-3.log"):
        kept = (done.path / name).read_bytes()
        (done.path / name).write_bytes(kept + b"!")
        assert project.cli("verify").code == 1, name
        (done.path / name).write_bytes(kept)


def test_held_out_tests_leak_nothing_into_the_feedback(project):
    project.write("app.py", "x = 0\n")
    project.write("tests/test_seen.py", "import app\ndef test_seen(): assert app.x > 0, 'plain to see'\n")
    secret = "import app\ndef test_zebra():\n    print('okapi')\n    assert app.x == 4242\ndef test_gnu(): 1 / 0\n"
    project.write(project.outside / "held/test_quagga.py", secret)
    check = f'run = "python -m pytest -q"\nholdout = {{ from = "{project.outside}/held", to = "tests/held" }}'
    agent = by_attempt("true", f"{PRINT_FEEDBACK}; echo ====== ; echo 'x = 1' > app.py", PRINT_FEEDBACK)
    done = project.run(agent, "--attempts", "3", *project.policy(f"[[contract.check]]\n{check}"))
    second, _, third = done.out.partition("\n======\n")
    assert "1 test failed: tests/test_seen.py::test_seen" in second and "plain to see" in second
    assert third.endswith("It includes held-out tests, whose results are not shown.\n")
    check_log = (done.path / "check-1.log").read_text()
    for word in ("zebra", "okapi", "4242", "quagga", "gnu", "3 failed", "tests/held"):
        assert (word in check_log, word in done.out) == (True, False), word


def test_feedback_names_paths_and_limits_and_is_bounded_plain_and_masked(project):
    policy = project.policy(
        'contract.scope = ["out/"]\ncontract.artifacts = ["out/model"]\n[[contract.check]]\n'
        'run = "seq 100000; printf \'\\\\033[31m\\\\0\'; echo $MY_TOKEN; false"\nenv = ["MY_TOKEN"]'
    )
    script, stray = by_attempt("touch stray; sleep 600", PRINT_FEEDBACK), project.root / "stray"
    for seconds in growing_limits(0.4):
        stray.unlink(missing_ok=True)
        done = project.run(script, *TWICE, "--timeout", str(seconds), *policy, env={"MY_TOKEN": "hunter2hunter2"})
        if stray.exists() and done.data("agent.exit")[-1]["ended"] == "exit":
            break
    for said in (
        "stopped at a limit: it ran for",
        "allowed paths: stray",
        "missing: out/model",
        "100000",
        "[masked:MY_",
    ):
        assert said in done.out
    assert len(done.stdout) <= limits.MAX_FEEDBACK_BYTES and not {"\0", "\x1b"} & set(done.out)


def test_artifact_that_an_earlier_check_wrote_is_not_the_agents(project):
    flags = (*TWICE, "--artifact", "model", "--contract", "test -e tried || { echo check > model; touch tried; }")
    done = project.run(by_attempt("echo agent > model", "true"), *flags)
    assert (done.one("attempt.start")["after"], project.reasons(done)) == ("void", ["artifact-stale"])
    (project.root / "tried").unlink()
    assert project.run(by_attempt("true", "echo again > model"), *flags).outcome == "passed"


def test_protected_file_stays_changed_until_an_attempt_puts_it_back(project, landlock_alone):
    project.write("answer", "1\n")
    agent = by_attempt("echo 2 > answer", "true", "echo 1 > answer")
    done = project.run(agent, "--attempts", "3", "--protect", "answer", "--contract", "true")
    assert ([data["after"] for data in done.data("attempt.start")], done.outcome) == (["void", "void"], "passed")


@pytest.mark.parametrize(
    ("agent", "check", "policy", "why"),
    [
        ("true", "echo 2 > answer", 'contract.protect = ["answer"]', "a check changed a protected path"),
        ("sleep 600 &", "true", 'contract.fail_on = "low"', "an audit finding is as severe as fail_on"),
        ("rm agent", "false", "", "./agent is gone"),
        ("sleep 600", "false", 'limits.disk_free = "1000TB"', "the disk is nearly full"),
    ],
)
def test_no_attempt_is_made_that_cannot_help(project, landlock_alone, agent, check, policy, why):
    project.write("answer", "1\n")
    project.write("agent", f"#!/bin/sh\n{agent}\n", 0o755)
    done = project.run(["./agent"], *TWICE, "--contract", check, *project.policy(policy))
    assert (done.code in (1, 2), done.data("attempt.start")) == (True, [])
    assert f"attempt 2 of 2 was not made: {why}" in done.err


def test_bytecode_of_an_earlier_attempt_is_not_loaded(project):
    test = "import app, unittest\nclass T(unittest.TestCase):\n    def test_x(self): assert app.x == 2\n"
    project.write("test_app.py", test)
    project.write("app.py", "x = 0\n")
    agent = 'echo "x = $SUPERVISOR_ATTEMPT" > app.py; touch -d 2020-01-01 app.py'
    done = project.run(agent, *TWICE, "--contract", "python -m unittest")
    assert done.outcome == "passed"


@pytest.mark.parametrize("ending", ["terminate", "kill"])
def test_run_cut_short_in_a_later_attempt_is_interrupted(project, ending):
    running = project.start(by_attempt("true", "echo 1 > up; sleep 600"), "--attempts", "3", "--contract", "false")
    project.wait_for("up")
    until(lambda: project.records()[0].changes("up"))
    getattr(running, ending)()
    running.communicate()
    shown = project.cli("show", "--json").json
    assert (shown["outcome"], shown["attempts"], shown["checks"]) == ("interrupted", 2, [])
    assert project.cli("verify").code == 0


def test_each_attempt_reads_a_file_on_standard_input_from_its_start(project):
    with open(project.write(project.outside / "prompt", "do it\n")) as prompt:
        assert project.run("cat", *TWICE, "--contract", "false", stdin=prompt).out == "do it\ndo it\n"
    assert "standard input is a pipe" in project.run("cat", *TWICE, "--contract", "false", input=b"x").err


def test_each_attempt_has_the_terminal(project):
    shell = open_shell(project)
    shell.sendline("supervisor run --attempts 2 --contract 'grep b f' -- sh -c 'echo ask-$((1+1)); head -1 > f'")
    for answer in "ab":
        shell.expect("ask-2")
        shell.sendline(answer)
    shell.expect("PASSED")


def test_python_takes_attempts(project, monkeypatch):
    for name, value in project.env.items():
        monkeypatch.setenv(name, value)
    result = supervisor.run(
        ["sh", "-c", "touch $SUPERVISOR_ATTEMPT"], workspace=project.root, contract="test -e 2", attempts=3
    )
    assert (result.passed, result.report["attempts"]) == (True, 2)


@pytest.mark.parametrize(("typed", "said"), [("0", "above 0"), ("many", "above 0"), ("101", "The maximum is 100")])
def test_bad_number_of_attempts_is_refused(tmp_path, typed, said):
    with pytest.raises(UsageError, match=f"--attempts.*{said}"):
        flag_layer({"attempts": typed}, tmp_path)


def test_output_of_many_attempts_is_kept_until_there_is_too_much(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_OUTPUT_PART_BYTES", 10)
    monkeypatch.setattr(limits, "MAX_OUTPUT_HEAD_PARTS", 1)
    output, whole = OutputLog(tmp_path / "output.log", SecretMask([])), b""
    for number in range(20):
        output.add(None, b"%03d" % number)
        whole += b"%03d" % number
        output.close()
        kept = b"".join(b"?" * dropped + data for dropped, data in read_output_log(tmp_path / "output.log"))
        assert len(kept) == len(whole) and all(a in (b, ord("?")) for a, b in zip(kept, whole, strict=True))
        assert (b"?" in kept) == (len(whole) > 30) and b"?" not in kept[:10] + kept[-10:]


def test_failures_are_named_once_in_the_summary(project):
    project.copy_example()
    done = project.run(["./liar.sh"], "--contract", "pytest -q")
    ours = [line for line in done.err.splitlines() if "test_inc" in line and " | " not in line]
    assert [line.strip() for line in ours] == ["1 already failing: tests/test_counter.py::test_inc"]


def test_protected_link_protects_what_it_leads_to(project, landlock_alone):
    project.write("real/t.py", "1")
    (project.root / "link").symlink_to("real")
    assert project.run("echo 2 > link/t.py", "--protect", "link", "--contract", "true").outcome == "void"


def test_pattern_that_matches_nothing_is_named(project):
    project.write("tests/t.py", "1")
    said = project.run("true", "--protect", "test/", "--protect", "tests/", "--protect", "*.py").err
    assert (said.count("matches no file"), '"test/" matches no file' in said) == (1, True)


@pytest.mark.parametrize("how", ["ignored", "linked"])
def test_hook_setting_is_watched_though_ignored_or_behind_a_link(project, landlock_alone, how):
    project.write("supervisor.toml", 'record.ignore = [".claude/"]' if how == "ignored" else "")
    (project.root / ".claude").mkdir()
    if how == "linked":
        (project.root / ".claude/settings.json").symlink_to(project.write("scripts/s.json", ""))
    assert project.run("echo {} > .claude/settings.json").findings("hook-setting")


def test_agent_that_gives_up_fails_with_its_reason_and_is_not_started_again(project):
    script = '#!/bin/sh\necho "$@"; echo x > work; printf "no data\\n\\033[2Jhere" > "$SUPERVISOR_GIVE_UP"\n'
    agent = project.write(project.outside / "bin/claude", script, 0o755)
    project.configure(f'notify.command = "cat > {project.outside}/sent"')
    done = project.run([str(agent), "-p", "go"], *TWICE, "--contract", "true", "--ignore-exit")
    assert (done.code, done.one("agent.exit")["attempt"]) == (1, 1) and "you may give up" in done.out
    assert "the agent gave up" in done.err and "no data" in done.err and "\033[2J" not in done.err
    sent = json.loads((project.outside / "sent").read_text())
    assert sent["gave_up"] == "no data \033[2Jhere" and "gave up: no data" in sent["summary"] and sent["tmp"] is None
