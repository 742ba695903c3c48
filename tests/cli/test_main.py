"""Exit codes and messages after bad input, and after Ctrl-C."""

import os

import pytest

from support.project import until
from support.terminal import PROMPT, is_raw, open_shell

SLEEP = "sh -c 'echo up > up; exec sleep 600'"


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["run", "--contarct", "x", "--", "true"], "--contract"),
        (["run", "--timeout", "8x", "--", "true"], '--timeout: "8x" is not a duration'),
        (["run", "--timeout"], "--timeout"),
        (["run", "--contract", "", "--", "true"], "--contract: it is empty"),
        (["run", "--hold", "x" * 300, "--", "true"], "too long for a hold"),
        (["run", "--policy", "defualt", "--", "true"], 'did you mean "default"'),
        (["run", "--policy", ".", "--", "true"], "cannot read the policy"),
        (["run", "-C", "nowhere", "--", "true"], "cannot work in nowhere"),
        (["run"], "no command to run"),
        (["run", "--", "pytset"], 'did you mean "pytest"'),
        (["run", "--", "agent.sh"], 'did you mean "./agent.sh"'),
        (["run", "--", "./agnet.sh"], 'did you mean "./agent.sh"'),
        (["run", "--", "./plain.sh"], "chmod +x"),
        (["run", "--", "./crlf.sh"], "Windows line ends"),
        (["run", "--", "./lost.sh"], "/no/python"),
        (["run", "--", "echo hi"], "separate words"),
        (["run", "--", "A=1", "true"], "--env"),
        (["rnu"], "run"),
        (["show", "last"], "no run yet"),
        (["logs", "2026\x1b[2J"], "there is no run"),
    ],
)
def test_mistake_exits_125_with_the_fix_before_anything_starts(project, arguments, expected):
    project.write("agent.sh", "#!/bin/sh\n", 0o755)
    project.write("plain.sh", "#!/bin/sh\n", 0o644)
    project.write("crlf.sh", "#!/bin/sh\r\n", 0o755)
    project.write("lost.sh", "#!/no/python\n", 0o755)
    done = project.cli(*arguments)
    assert (done.code, done.out, done.made_run) == (125, "", False), done
    assert [line.split()[0] for line in done.err.splitlines()] in (["supervisor:"], ["supervisor:", "hint:"]), done
    assert expected in done.err and "\x1b" not in done.err


def test_program_that_the_kernel_refuses_is_not_started(project):
    project.write("foreign", b"\x7fELF\0\0\0", 0o755)
    done = project.run(["./foreign"], "--contract", "true")
    assert (done.code, done.outcome) == (125, "not-started")
    assert "not a program for this machine" in done.err


@pytest.mark.parametrize("kind", ["fifo", "link"])
def test_workspace_policy_must_be_a_regular_file(project, kind):
    path = project.root / "supervisor.toml"
    os.mkfifo(path) if kind == "fifo" else path.symlink_to("/etc/passwd")
    assert project.run("true").code == 125


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("LANDLOCK_ABI", "new"),
        ("LOG", "loud"),
        ("HOME", "/proc/none"),
        ("LOCK_DIR", "/proc/none"),
        ("LOCK_DIR", "../rel"),
    ],
)
def test_bad_setting_is_named(project, name, value):
    done = project.run("true", "--hold", "card", env={f"SUPERVISOR_{name}": value})
    assert done.code == 125
    assert f"SUPERVISOR_{name}" in done.err


def test_program_that_is_not_installed_is_not_taken_for_a_misspelt_one(project):
    project.write(project.outside / "gcloud", "", 0o755)
    assert "Install it" in project.run(["claude"], env={"PATH": str(project.outside)}).err


@pytest.mark.parametrize(("check", "warned"), [("pytst -q", True), ("exit 0", False), ("pytst || true", False)])
def test_check_that_cannot_start_is_named_before_the_agent_works(project, check, warned):
    before, _, _ = project.run("echo working >&2", "--contract", check).err.partition("working")
    assert ("pytst is not on PATH" in before) == warned


@pytest.mark.parametrize(
    ("command", "raw", "in_script"),
    [
        (f"supervisor run -- {SLEEP}", True, False),
        (f"supervisor run -- {SLEEP}", True, True),
        (f"supervisor run -- {SLEEP} > out", False, True),
        (f"supervisor hold --hold card -- {SLEEP}", False, True),
    ],
    ids=["typed", "script", "redirected", "hold"],
)
def test_ctrl_c_ends_a_loop_with_status_130(project, command, raw, in_script):
    loop = f"for i in 1 2; do [ $i = 2 ] && touch again && break; {command}; done"
    project.write("loop.sh", loop)
    shell = open_shell(project)
    shell.sendline("bash loop.sh" if in_script else loop)
    project.wait_for("up")
    until(lambda: not raw or is_raw(shell))
    shell.sendintr()
    shell.expect_exact(PROMPT)
    shell.sendline("echo status=$?")
    shell.expect(r"status=(\d+)")
    assert (shell.match[1], (project.root / "again").exists(), is_raw(shell)) == ("130", False, False)
    assert [record.outcome for record in project.records()] == ["interrupted"] * command.startswith("supervisor run")
    shell.close()
