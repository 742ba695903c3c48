import json
import random

import pytest

from supervisor.errors import UsageError
from supervisor.policy.agent_settings import SettingsFile, find_files
from supervisor.policy.environment import SandboxEnvironment
from supervisor.policy.load import resolve_policy
from supervisor.policy.models import APIS, gateway_notices

KEY = "sk-made-up-0123456789"


@pytest.fixture
def load_policy(project, monkeypatch):
    monkeypatch.setenv("HOME", str(project.home))
    monkeypatch.delenv("XDG_CONFIG_HOME", raising=False)

    def load_policy(repository="", trusted="", program="agent", named=()):
        project.write("supervisor.toml", repository)
        return resolve_policy(project.root, program, [*named, project.policy(trusted)[1]], {})

    return load_policy


def test_workspace_file_may_restrict_the_network_but_not_open_it(project, load_policy):
    wide = 'network.allow = ["a.example"]\nrecord.models = false\n[[model]]\napi = "openai"\nkey = "HF_TOKEN"'
    project.configure("record.models = true")
    resolved = load_policy(wide)
    assert (resolved.policy.network.allow, resolved.policy.model, resolved.policy.record.models) == ((), (), True)
    assert "ignoring model, network.allow, record.models" in resolved.notices[0]
    assert load_policy(trusted=wide).policy.network.mode == "allow-list"

    narrow = 'network.mode = "Allow_List"\nrecord.models = true'
    for trusted, mode, models in (("", "allow-list", True), ('network.mode = "none"', "none", False)):
        project.configure(trusted)
        policy = load_policy(narrow).policy
        assert (policy.network.mode, policy.record.models) == (mode, models)


def test_a_key_goes_only_where_the_agent_would_have_sent_it(load_policy):
    host_env = {
        "ANTHROPIC_API_KEY": KEY,
        "ANTHROPIC_BASE_URL": "https://relay.example/a/",
        "OPENAI_API_KEY": "other-key",
    }
    (keyless,) = SandboxEnvironment(load_policy(named=["overnight"]), host_env).upstreams
    assert keyless.keys == {}
    (upstream,) = SandboxEnvironment(load_policy(named=["overnight"], program="claude"), host_env).upstreams
    assert (upstream.url, upstream.base_path, [*upstream.keys.values()]) == ("https://relay.example/a", "/a", [KEY])
    assert KEY not in repr(upstream)


def test_preset_does_not_override_the_users_model(project, load_policy):
    project.configure('[[model]]\napi = "anthropic"\nurl = "https://relay.example/v1"')
    (upstream,) = SandboxEnvironment(load_policy(named=["overnight", "claude"]), {}).upstreams
    assert (upstream.url, upstream.stand_ins) == ("https://relay.example", {})


def test_a_named_key_is_read_on_the_host_and_kept_from_checks_and_records(load_policy):
    model = '[[model]]\napi = "OpenAI"\nurl = "http://127.0.0.1:8000/"\nkey = "WORK"\n'
    second = '[[model]]\napi = "openai"\nurl = "https://b.example/v2"\nvariable = "B_URL"\n'
    environment = SandboxEnvironment(
        load_policy(trusted=f'record.models = true\nsandbox.env = "WORK"\n{model}{second}'), {"WORK": KEY}
    )
    first, other = environment.upstreams
    assert (first.base_path, {*first.stand_ins}, other.variables, other.keys) == (
        "/v1",
        {"WORK", "OPENAI_API_KEY"},
        ("B_URL",),
        {},
    )
    assert (environment.without_secrets(), environment.mask(KEY.encode())) == ({}, b"[masked:WORK]")


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("limits.tokens = 5", "Add record.models = true"),
        ('record.models = true\n[[model]]\napi = "openai"\nkey = "UNSET"', "but it is not set. Set it: export UNSET="),
        (f'[[model]]\napi = "openai"\nkey = "{KEY}"', "the name of the variable"),
        (f'[[model]]\napi = "openai"\nurl = "https://me:{KEY}@a.example"', "cannot include a password"),
        ('[[model]]\napi = "openai"\nurl = "a.example"', "not a web address"),
        ('[[model]]\napi = "cohere"', 'Choose "anthropic", "openai" or "gemini"'),
    ],
)
def test_a_model_that_cannot_be_served_is_refused_without_repeating_a_key(load_policy, lines, message):
    with pytest.raises(UsageError, match=message) as refused:
        SandboxEnvironment(load_policy(trusted=lines), {}).upstreams  # noqa: B018
    assert KEY not in str(refused.value)


URL = "https://relay.example/v1"


@pytest.mark.parametrize(
    ("agent", "path", "content"),
    [
        (
            "claude",
            ".claude/settings.json",
            '{"env": {"ANTHROPIC_AUTH_TOKEN": "KEY", "ANTHROPIC_BASE_URL": "<URL>"}, "a": "kept"}',
        ),
        ("mini", ".config/mini-swe-agent/.env", "A=kept\nexport OPENAI_API_KEY='KEY' # mine\nOPENAI_API_BASE=<URL>"),
        ("gemini", ".gemini/.env", 'GEMINI_API_KEY="KEY"\r\nGOOGLE_GEMINI_BASE_URL=<URL>\r\nA=kept'),
        ("aider", ".aider.conf.yml", "api-key: [openai=KEY, groq=kept]\nset-env: OPENAI_API_BASE=<URL>"),
        ("aider", ".aider.conf.yml", "openai-api-key: KEY\nopenai-api-base: <URL>\nmodel: kept"),
        (
            "opencode",
            ".config/opencode/opencode.jsonc",
            '{"a": "kept", // mine\n"provider": {"google": {"options": {"apiKey": "KEY", "baseURL": "<URL>",}}}}',
        ),
    ],
)
def test_gateway_takes_over_the_key_and_address_in_an_agents_settings(project, load_policy, agent, path, content):
    file = project.write(
        project.home / path,
        content.replace("<URL>", URL).replace("_KEY", "_K").replace("KEY", KEY).replace("_K", "_KEY"),
    )
    resolved = load_policy(named=["overnight"], program=agent)
    upstreams = SandboxEnvironment(resolved, {}).upstreams
    assert [(each.url, [*each.keys.values()]) for each in upstreams if each.keys] == [(URL, [KEY])]
    (spec,) = (spec for spec in resolved.policy.sandbox.private if file in dict(find_files(spec, {})).values())
    copy = SettingsFile(file.name, file.read_bytes())
    copy.remove(spec, [name for api in APIS.values() for name in (*api.url_variables, *api.key_variables)])
    assert [word in copy.dump().decode() for word in (KEY, URL, "kept")] == [False, False, True]


def test_no_address_is_taken_from_a_file_that_an_agent_can_write(project, load_policy):
    for path in (project.home / ".claude/.credentials.json", ".claude/settings.json"):
        project.write(path, json.dumps({"env": {"ANTHROPIC_BASE_URL": URL}}))
    resolved = load_policy(named=["overnight"], program="claude")
    (upstream,) = SandboxEnvironment(resolved, {"ANTHROPIC_API_KEY": KEY}).upstreams
    (notice,) = gateway_notices(resolved, [upstream], project.root)
    assert (upstream.url, notice[:45]) == ("https://api.anthropic.com", ".claude/settings.json sets ANTHROPIC_BASE_URL")


def test_key_that_came_with_a_subscription_login_is_not_used(project, load_policy):
    project.write(project.home / ".codex/auth.json", json.dumps({"OPENAI_API_KEY": KEY, "tokens": {"id": "made-up"}}))
    assert SandboxEnvironment(load_policy(named=["overnight"], program="codex"), {}).upstreams == []


def test_any_settings_file_can_be_read_and_is_copied_exactly_unless_changed(load_policy):
    (spec,), chance = load_policy(program="aider").policy.sandbox.private, random.Random(1)
    pieces = [
        *b'{ } [ ] " : , = - // /* */ # env set-env api-key OPENAI_API_KEY 1 &a *a ! \xff 2001-13-45'.split(),
        b"\n",
        b" ",
    ]
    for _ in range(1000):
        content = b"".join(chance.choices(pieces, k=chance.randrange(12)))
        file = SettingsFile(chance.choice([".env", "a.json", "a.yml", "a.toml", "a.md"]), content)
        assert file.dump() == content
        file.remove(spec, ["OPENAI_API_KEY"])
        file.dump()
