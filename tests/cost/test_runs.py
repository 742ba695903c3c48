import json
import sys
import time

import pytest

from supervisor.errors import UsageError
from supervisor.policy.load import flag_layer, resolve_policy
from supervisor.policy.models import gateway_notices, resolve_upstreams
from supervisor.runs.costs import costs_since, read_costs
from supervisor.runs.lookup import first_entry
from supervisor.state_dir import StateDir
from support.mock_model import MockModel
from support.project import REPOSITORY

# The mock's replies have 4 tokens of input, 6 of cache reads and 5 of output. So each costs $1.20.
PRICE = '[[price]]\nmodel = "m"\ninput = 100_000\ncache_read = 50_000\noutput = 100_000\n'
REQUEST = json.dumps({"model": "m", "max_tokens": 9, "messages": []})
USAGE = {"input_tokens": 4, "cache_read_input_tokens": 6, "output_tokens": 5}


def log_line(id):
    return json.dumps({"type": "assistant", "message": {"id": id, "model": "m", "content": [], "usage": USAGE}})


def test_cost_is_recorded_limited_and_totalled(project):
    project.configure(PRICE)
    project.write("supervisor.toml", 'limits.cost = 50\n[[price]]\nmodel = "m"\ninput = 0\noutput = 0')
    project.write("talker.py", (REPOSITORY / "tests/support/talker.py").read_text())
    notify = project.policy(f'notify.command = "cat > {project.outside}/told"')
    with MockModel() as model:
        flags = ["--max-cost", "$2", "--env", f"ANTHROPIC_BASE_URL={model.url}", *notify]
        limited = project.run([sys.executable, "talker.py", *[REQUEST] * 5], *flags)
    assert (len(model.calls), limited.one("agent.exit")["ended"]) == (2, "cost")
    assert "s   $2.40   " in limited.err and "input $0.80, cache reads $0.60, output $1.00" in limited.err
    assert "ignoring limits.cost, price" in limited.err or "ignoring price, limits.cost" in limited.err
    assert "$2.40" in json.loads((project.outside / "told").read_text())["summary"]

    (project.root / "supervisor.toml").unlink()
    script = f"echo '{log_line('a')}' | sed s/'\"a\"'/\\\"$SUPERVISOR_ATTEMPT\\\"/ >> log.jsonl"
    logged = project.run(script, "--transcript", "log.jsonl", "--attempts", "2", "--artifact", "missing")
    assert "$2.40 (by the agent's own count)" in logged.err

    project.configure(PRICE.replace("100_000", "1"))
    assert project.cli("show", limited.id, "--json").json["cost"]["parts"]["cache_read"] == {"count": 12, "usd": 0.6}
    assert project.cli("ps").out.count("$2.40") == 2
    assert ["total", "$4.80", "$1.60", "$1.20", "$2.00"] in map(str.split, project.cli("cost").out.splitlines())
    home = StateDir(project.state)
    assert costs_since(home, time.time()).runs == []

    # A run that goes on, or that crashed, has its calls but no `attempt.cost`.
    folder = home.run(limited.id)
    lines = folder.journal.read_bytes().splitlines(keepends=True)
    folder.journal.chmod(0o600)
    folder.journal.write_bytes(b"".join(lines[: limited.one("attempt.cost")["seq"]]))
    assert read_costs(folder, first_entry(folder).data).as_json()["usd"] == 2.4


@pytest.mark.parametrize(("agent", "env"), [("codex", {}), ("mini", {}), ("claude", {"CLAUDE_CODE_USE_BEDROCK": "1"})])
def test_agent_that_would_escape_the_limit_is_refused(tmp_path, monkeypatch, agent, env):
    monkeypatch.setenv("HOME", str(tmp_path))

    def start(env):
        resolved = resolve_policy(tmp_path, agent, [], flag_layer({"max_cost": 5}, tmp_path))
        return list(
            gateway_notices(resolved, resolve_upstreams(resolved.policy, env, {"HOME": str(tmp_path)}), tmp_path)
        )

    with pytest.raises(UsageError, match="cannot be enforced"):
        start(env)
    assert start({"OPENAI_API_KEY": "sk-made-up"}) == []
