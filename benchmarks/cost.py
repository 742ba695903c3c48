"""Compare supervisor's cost of a run with the figure that the agent itself reports.

    python benchmarks/cost.py [CASE...]

Each case is a real agent (`make agents`) against the mock model, which reports token counts of a realistic size. It
runs with an empty environment, a scratch home, a made-up key and a network of loopback alone. It runs twice: through
the gateway, and with default settings, where the cost comes from the transcript. Run this as a user other than root.
SOURCES=gateway or SOURCES=transcript runs only one of the two. VERBOSE=1 prints the output and keeps the scratch home.
"""

import itertools
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from support import mock_model
from support.real_agents import INSTALLED, PROVIDER

SUPERVISOR = str(Path(sys.executable).with_name("supervisor"))
NUMBERS = itertools.count()
ANTHROPIC = {
    "input_tokens": 1200,
    "cache_read_input_tokens": 60_000,
    "cache_creation_input_tokens": 9000,
    "cache_creation": {"ephemeral_5m_input_tokens": 4000, "ephemeral_1h_input_tokens": 5000},
    "output_tokens": 800,
}
RESPONSES = {
    "input_tokens": 70_000,
    "input_tokens_details": {"cached_tokens": 60_000},
    "output_tokens": 800,
    "output_tokens_details": {"reasoning_tokens": 300},
    "total_tokens": 70_800,
}
CHAT = {
    "prompt_tokens": 70_000,
    "prompt_tokens_details": {"cached_tokens": 60_000},
    "completion_tokens": 800,
    "completion_tokens_details": {"reasoning_tokens": 300},
    "total_tokens": 70_800,
}
CLAUDE = ["claude", "-p", "Fix it.", "--dangerously-skip-permissions", "--output-format", "json"]
MINI = ["mini", "-t", "Fix it.", "-y", "--exit-immediately", "-l", "0", "-m"]
CASES = {
    "claude": (CLAUDE, ANTHROPIC),
    "claude-sonnet": ([*CLAUDE, "--model", "claude-sonnet-4-6"], ANTHROPIC),
    "claude-search": (CLAUDE, ANTHROPIC | {"server_tool_use": {"web_search_requests": 2}}),
    "claude-long": ([*CLAUDE, "--model", "claude-sonnet-4-5[1m]"], ANTHROPIC | {"cache_read_input_tokens": 300_000}),
    "claude-fast": (CLAUDE, ANTHROPIC | {"speed": "fast"}),
    "claude-login": (CLAUDE, ANTHROPIC),
    "claude-resume": ([*CLAUDE, "--continue"], ANTHROPIC),
    "claude-fork": ([*CLAUDE, "--continue", "--fork-session"], ANTHROPIC),
    "claude-compact": (["claude", "-p", "/compact", *CLAUDE[3:], "--continue"], ANTHROPIC),
    "codex": (["codex", "-m", "gpt-5.2", "exec", "--skip-git-repo-check", "--json", "Fix it."], RESPONSES),
    "mini": ([*MINI, "openai/gpt-5.2"], CHAT),
    "mini-long": ([*MINI, "openai/gpt-5.5"], CHAT | {"prompt_tokens": 300_000, "total_tokens": 300_800}),
}


def with_usage(api, usage):
    """Wrap one of the mock's APIs, so that it reports this usage and the model that was asked for."""

    def replace(value, model, number):
        if isinstance(value, list | tuple):
            return [replace(item, model, number) for item in value]
        if not isinstance(value, dict):
            return value
        changed = {key: replace(item, model, number) for key, item in value.items()}
        changed |= {"id": f"{value['id']}_{number}"} if "id" in value else {}
        return changed | {key: new for key, new in (("usage", usage), ("model", model)) if key in value}

    return lambda request, honest: replace(api(request, honest), request["model"], next(NUMBERS))


def measure(case, gateway):
    """Run one case, and return supervisor's `cost` and the agent's own total."""
    command, usage = CASES[case]
    mock_model.APIS = {name: with_usage(api, usage) for name, api in mock_model.APIS.items()}
    home, url = Path(os.environ["HOME"]), mock_model.MockModel(honest=True).url
    Path("counter.py").write_text(mock_model.OLD + "\n")
    Path(home, "policy.toml").write_text(f"record.models = {str(gateway).lower()}")
    os.environ.update(ANTHROPIC_BASE_URL=url, OPENAI_BASE_URL=f"{url}/v1")
    os.environ.update(ANTHROPIC_API_KEY="sk-made-up", OPENAI_API_KEY="sk-made-up", MSWEA_CONFIGURED="true")
    os.environ.update(CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC="1", LITELLM_LOCAL_MODEL_COST_MAP="True")
    os.environ.update(MSWEA_COST_TRACKING="ignore_errors")
    if command[0] == "codex" and not gateway:
        command = ["codex", "-c", PROVIDER.replace("{url}", url), "-c", "model_provider=mock", *command[1:]]
    run = [SUPERVISOR, "run", "--policy", home / "policy.toml", "--timeout", "150s", "--", *command]
    if case == "claude-login":
        os.environ["CLAUDE_CODE_OAUTH_TOKEN"] = os.environ.pop("ANTHROPIC_API_KEY")
    if "--continue" in command:
        subprocess.run([*run[: -len(command)], *CLAUDE], stdin=subprocess.DEVNULL, capture_output=True)
    done = subprocess.run(run, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    written = done.stdout + "".join(path.read_text() for path in home.rglob("*.traj.json"))
    own = re.findall(r'"(?:total_cost_usd|instance_cost)": ?([\d.]+)', written)
    if os.environ["VERBOSE"]:
        print(done.stdout[-2500:], done.stderr[-2500:], file=sys.stderr)
    return json.loads(subprocess.check_output([SUPERVISOR, "show", "--json"])).get("cost"), own[-1] if own else None


def main():
    if sys.argv[1:2] == ["--inside"]:
        cost, own = measure(sys.argv[2], sys.argv[3] == "gateway")
        label = " (list price)" * cost["subscription"]
        figures = f"ours {cost['usd']}{label}; the agent's, for this run {cost['reported_usd']}, for its session {own}"
        print(f"{sys.argv[2]:15}{sys.argv[3]:11} {figures}")
        return
    for case in sys.argv[1:] or CASES:
        for source in os.environ.get("SOURCES", "gateway transcript").split():
            home = Path(tempfile.mkdtemp(prefix="cost-"))
            (home / "project").mkdir()
            env = {"HOME": str(home), "PATH": f"{INSTALLED / 'bin'}:{os.environ['PATH']}"}
            env["VERBOSE"] = os.environ.get("VERBOSE", "")
            inside = [sys.executable, os.path.abspath(__file__), "--inside", case, source]
            subprocess.run(["bwrap", "--unshare-net", "--dev-bind", "/", "/", *inside], env=env, cwd=home / "project")
            if env["VERBOSE"]:
                print(f"kept in {home}")
            else:
                shutil.rmtree(home, ignore_errors=True)


if __name__ == "__main__":
    main()
