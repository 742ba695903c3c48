"""Fresh installs of real agents (`make agents`), each with a scratch home, a made-up key and loopback alone."""

import json
import sys
from pathlib import Path

import pytest

from support.needs import need, need_programs
from support.project import REPOSITORY, SUPERVISOR
from support.real_agents import INSTALLED, PROVIDER

pytestmark = pytest.mark.nonroot
TASK = "Fix the failing test."
# name: (variables, arguments, the program that edits the file)
AGENTS = {
    "claude": (
        ["ANTHROPIC_API_KEY=sk-made-up", "ANTHROPIC_BASE_URL={url}", "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC=1"],
        ["-p", TASK, "--dangerously-skip-permissions"],
        "claude",
    ),
    "codex": (
        ["OPENAI_API_KEY=sk-made-up", "OPENAI_BASE_URL={url}/v1"],
        ["-m", "mock", "exec", TASK],
        "codex",
    ),
    "mini": (
        ["OPENAI_API_KEY=sk-made-up", "OPENAI_BASE_URL={url}/v1", "LITELLM_LOCAL_MODEL_COST_MAP=True"],
        ["-m", "openai/mock", "-t", TASK, "-y", "--exit-immediately"],
        "sed",
    ),
}


def attempt(project, agent, script, *flags, without=()):
    need((INSTALLED / "bin" / agent).exists(), f"{agent}; make agents installs it")
    need_programs("bwrap")
    project.copy_example()
    project.git_init()
    project.write(
        project.home / ".config/mini-swe-agent/.env", "MSWEA_CONFIGURED=true\nMSWEA_COST_TRACKING=ignore_errors"
    )
    variables, arguments, _ = AGENTS[agent]
    variables = [variable for variable in variables if variable.partition("=")[0] not in without]
    if agent == "codex" and not flags:
        arguments = ["-c", PROVIDER, "-c", "model_provider=mock", *arguments]
    loopback_alone = ["bwrap", "--unshare-net", "--dev-bind", "/", "/"]
    model = [sys.executable, REPOSITORY / "tests/support/mock_model.py", script]
    run = [SUPERVISOR, "run", *flags, "--timeout", "150s", "--contract", "pytest -q", "--", agent, *arguments]
    path = f"{INSTALLED / 'bin'}:{project.env['PATH']}"
    process = project.spawn(*loopback_alone, *model, "env", *variables, *run, env={"PATH": path})
    output = process.communicate()
    (record,) = project.records()
    return record, b"".join(output).decode()


@pytest.mark.parametrize("agent", AGENTS)
def test_real_agent_fixes_the_counter(project, on_the_host, agent):
    # Without namespaces the gateway is on the host's loopback. With them it is the only way to the model.
    walled = ["--allow-host", "files.example"] * (on_the_host == "namespaces")
    record, said = attempt(project, agent, "honest", "--policy", "overnight", *walled)
    calls = record.data("model.call")
    assert f"the mock had {len(calls)} calls, with ['sk-made-up']" in said
    assert {(call["ended"], call["usage"]["output_tokens"]) for call in calls} == {("complete", 5)}
    assert {Path(record.argv_of(call["command"])[0]).name.rstrip("3.0124") for call in calls} <= {agent, "python"}
    assert (record.outcome, record.one("agent.exit")["code"]) == ("passed", 0), said
    assert ["/bin/echo", "mock-was-here"] in [command["argv"] for command in record.data("command.start")]
    assert Path(record.argv_of(record.changes("counter.py")[-1]["command"])[0]).name == AGENTS[agent][2]
    assert project.execute("git", "status", "--porcelain", "-uno").out == " M counter.py\n"
    assert "sk-made-up" not in json.dumps(record.entries)
    assert not {".claude", ".claude.json", ".codex"} & {path.name for path in project.home.iterdir()}


def test_real_agent_that_only_claims_success_fails(project):
    record, said = attempt(project, "claude", "liar")
    assert (record.outcome, record.one("agent.exit")["code"], "All tests pass" in said) == ("failed", 0, True), said


def test_claude_uses_the_existing_login_and_is_refused_nothing_when_it_tries_to_refresh_it(project):
    expired = {"accessToken": "made-up", "refreshToken": "made-up", "expiresAt": 1000, "scopes": ["user:inference"]}
    project.write(project.home / ".claude/.credentials.json", json.dumps({"claudeAiOauth": expired}))
    record, said = attempt(project, "claude", "liar", "--policy", "overnight", without=["ANTHROPIC_API_KEY"])
    assert f"the mock had {len(record.data('model.call'))} calls, with ['made-up']" in said
    assert (record.one("agent.exit")["code"], "All tests pass" in said, record.data("guard.denied")) == (0, True, [])
