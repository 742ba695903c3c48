"""What the agent's own ending does to the outcome."""

import shlex

import pytest

from supervisor.recording.coding_agents import detect_coding_agent
from support import forging
from support.inprocess import call
from support.project import SUPERVISOR
from support.stories import jsonl, say, user

CHECK = ("--contract", "true")


def outcome(project, done):
    shown = call(project, "show", done.id, "--json").json
    return done.code, shown["outcome"], [reason["code"] for reason in shown["reasons"]]


def first_line(done):
    return next(line for line in done.err.splitlines() if line.startswith(done.outcome.upper()))


def install_claude(project, script):
    project.write(project.outside / "claude", f"#!/bin/sh\n{script}\n", 0o755)
    project.env["PATH"] += f":{project.outside}"


@pytest.mark.parametrize(
    ("script", "is_late", "ending"),
    [
        ("touch a; exit 1", False, "the job failed with exit status 1"),
        ("touch a; kill -SEGV $$", False, "the job crashed with SIGSEGV"),
        ("touch a; kill -KILL $$", False, "the job was killed by SIGKILL"),
        ("trap 'exit 0' TERM; sleep 600 & : > up; wait", True, "the job ran out of time"),
    ],
)
def test_agent_that_changed_something_and_did_not_finish_needs_a_review(project, script, is_late, ending):
    done = (project.run_out_of_time if is_late else project.run)(script, *CHECK)
    assert outcome(project, done) == (3, "review", ["agent-unfinished"]), done
    assert first_line(done).endswith(ending)
    assert done.err.endswith(f"supervisor diff {done.id}, then supervisor accept {done.id}\n")
    assert ("--ignore-exit" in done.err) == is_late


def test_logs_and_the_files_of_checks_and_of_supervisor_are_no_change(project):
    script = "echo x >> .aider.chat.history.md; echo x >> agent.log; echo x >> said.jsonl; echo 401; exit 1"
    words = [SUPERVISOR, "run", "--contract", "date +%N > by-check", "--transcript", "said.jsonl", "--attempts", "2"]
    done = project.execute("sh", "-c", f"{shlex.join([*words, '--', 'sh', '-c', script])} 2> errors | tee copy")
    assert (done.outcome, project.reasons(done)) == ("failed", ["agent-failed-no-changes"])
    assert {"errors", "copy", "by-check"} <= {change["path"] for change in done.data("file.change")}
    assert "it changed nothing" in (done.path / "feedback-2.log").read_text()


def test_check_does_not_hide_a_crashed_training(project):
    done = project.run("echo half > model.pt; exit 1", "--artifact", "model.pt", *CHECK)
    assert outcome(project, done) == (1, "failed", ["agent-failed"])


def test_failed_check_comes_before_a_review_and_nothing_declared_stays_unchecked(project):
    done = project.run("touch a; exit 1", "--contract", "false")
    assert outcome(project, done) == (1, "failed", ["check-failed", "agent-unfinished"])
    assert outcome(project, project.run("touch b; exit 7")) == (7, "unchecked", [])


def test_ignore_exit_is_part_of_the_contract_only_when_set(project):
    plain = project.write(project.outside / "plain.toml", '[contract]\nartifacts = ["model.pt"]\n')
    ignoring = project.write(project.outside / "ignoring.toml", plain.read_text() + "ignore_exit = true\n")
    done = project.run("echo 1 > model.pt; exit 1", "--policy", plain, "--ignore-exit")
    assert outcome(project, done) == (0, "passed", [])
    assert [call(project, "verify", "--contract", file).code for file in (ignoring, plain)] == [0, 4]
    assert project.run("echo 2 > model.pt; exit 1", "--policy", ignoring).code == 0
    assert "ignore_exit" not in project.run("true", "--policy", plain).one("contract.declare")


@pytest.mark.parametrize(
    ("command", "flags"),
    [
        (["env", "A=1", "claude", "-p", "fix it"], ("--recorder", "sample")),
        ("claude -p 'fix it' > answer.json", ("--ignore-exit",)),
    ],
)
def test_coding_agent_that_changed_nothing_needs_a_review(project, command, flags):
    install_claude(project, "echo All done.")
    done = project.run(command, *CHECK, *flags)
    assert outcome(project, done) == (3, "review", ["agent-no-changes"]), done
    assert (done.one("agent.exit")["coding_agent"], "claude changed nothing" in done.err) == ("claude", True)


def test_coding_agent_that_changed_something_passes_and_so_does_another_program_that_did_not(project):
    install_claude(project, "echo a summary")
    assert project.run("claude -p summarise > summary.md", "--artifact", "summary.md").code == 0
    assert project.run("claude --version", *CHECK).code == 0
    assert project.run("claude -p fix; touch fixed", *CHECK).code == 0


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("npx -y @anthropic-ai/claude-code@latest -p x", "claude"),
        ("node /usr/lib/node_modules/@google/gemini-cli/dist/index.js", "gemini"),
        ("env -i A=b timeout -k 5 8h /opt/bin/codex exec x", "codex"),
        ("uvx --python python3.12 --from aider-chat==0.86 aider", "aider"),
        ("uv tool run mini-swe-agent -y", "mini"),
        ("python3 -u -m minisweagent.run.mini", "mini"),
        ("pnpm dlx opencode-ai run x", "opencode"),
        ("uv run --with aider-chat pytest", None),
        ("python mini.py", None),
        ("grep claude notes", None),
        ("env", None),
    ],
)
def test_coding_agent_is_recognised_through_launchers(line, name):
    assert detect_coding_agent(line.split()) == name


def test_review_is_not_tried_again(project):
    done = project.run("touch a; exit 1", *CHECK, "--attempts", "3")
    assert (done.code, done.data("attempt.start")) == (3, [])


@pytest.mark.parametrize(
    ("format", "script", "status", "expected"),
    [
        (2, "true", "review", ("review", ["check-review"])),
        (1, "true", "review", ("failed", ["check-review"])),
        (1, "exit 1", "passed", ("passed", [])),
    ],
)
def test_journals_format_selects_the_rules(project, format, script, status, expected):
    def change(entries):
        entries[0]["data"]["format"] = format
        for entry in entries:
            if entry["type"] == "check.result":
                entry["data"]["status"] = status

    forging.rewrite((done := project.run(script, *CHECK)).path, change)
    assert outcome(project, done)[1:] == expected


def test_check_that_needs_a_review_is_no_failure_in_the_audit_or_the_timeline(project):
    def change(entries):
        for entry in entries:
            if entry["type"] == "check.result":
                entry["data"] |= {"status": "review", "tests": {"discovered": 1, "ran": 1, "skipped": 0, "failed": 0}}

    forging.rewrite(project.run("touch a", *CHECK).path, change)
    log = project.write(project.outside / "log.jsonl", jsonl(user("go"), say("All tests pass.")))
    (claim,) = call(project, "audit", "last", "--transcript", log, "--json").json["claims"]
    assert claim["status"] == "confirmed"
    assert "check-1: review" in call(project, "replay").out
    assert "check-1" not in call(project, "replay", "--failures").out
