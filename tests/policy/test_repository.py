"""A repository's supervisor.toml can only tighten what the user's own policy says."""

import random

import pytest

from supervisor.gitignore import IgnoreRules, Patterns
from supervisor.policy.load import resolve_policy
from supervisor.policy.schema import find_marker, nested_table, walk_keys
from supervisor.policy.types import RepoMaySet

CHECK = '[[contract.check]]\nrun = "sh grade.sh"\n'
# For each key that could loosen: what the user says, a value that would loosen it, and one that tightens it.
CASES = {
    "world": ('world = "a"', '"b"', None),
    "sandbox.namespaces": ("", "false", None),
    "sandbox.hide": (CHECK, '["tests/hard.py", "./grade.sh", "*.sh", "src/bad.py", "/usr/bin/git"]', '[".env"]'),
    "network.mode": ('network.allow = ["a.example"]', '"open"', '"none"'),
    "hold.resources": ("", '["/dev/ttyUSB0"]', '["database"]'),
    "hold.holder": ('hold.holder = "a"', '"b"', None),
    "hold.purpose": ('hold.purpose = "a"', '"b"', None),
    "hold.timeout": ("hold.timeout = 5", "6", "0"),
    "limits.timeout": ('limits.timeout = "1h"', '"900h"', '"5m"'),
    "limits.idle": ("limits.idle = 5", "6", "4"),
    "limits.memory": ('limits.memory = "100MiB"', '"99%"', '"50MiB"'),
    "limits.disk_free": ('limits.disk_free = "1GB"', "0", '"2GB"'),
    "limits.processes": ("limits.processes = 5", "6", "4"),
    "limits.attempts": ('limits.timeout = "1h"', "9", None),
    "limits.tokens": ("limits.tokens = 5", "6", "4"),
    "limits.cost": ("limits.cost = 5", "6", "4"),
    "limits.model_calls": ("limits.model_calls = 5", "6", "4"),
    "limits.grace": ('limits.timeout = "1h"', '"900h"', "1"),
    "record.ignore": (CHECK, '["tests/", "conftest.py", "*.sh"]', '["/target/", "*.log"]'),
    "record.inputs": ('record.inputs = ["data/"]', '["!data/"]', '["more/"]'),
    "record.keep": (CHECK, "0", '"1GB"'),
    "record.budget": ('record.budget = "1GB"', '"9GB"', None),
    "record.reads": ("record.reads = true", "false", None),
    "record.models": ('network.mode = "none"', "true", None),
    "record.recorder": ('contract.fail_on = "low"', '"sample"', None),
    "contract.protect": ('contract.protect = ["tests/"]', '["!tests/"]', '["docs/"]'),
    "contract.allow_edited": (CHECK, "true", None),
    "contract.allow_removed": (CHECK, "true", None),
    "contract.allow_already_failing": ("contract.allow_already_failing = false\n" + CHECK, "true", None),
    "contract.ignore_exit": (CHECK, "true", None),
    "contract.fail_on": ('contract.fail_on = "med"', '"high"', '"low"'),
    "contract.check.timeout": (CHECK, '"900h"', '"5m"'),
    "contract.check.junit": (CHECK, '"made-up.xml"', None),
    "contract.check.baseline": (CHECK, '"none"', '"run"'),
    "contract.check.allow_edited": (CHECK, "true", None),
    "contract.check.allow_removed": (CHECK, "true", None),
    "contract.check.allow_already_failing": (CHECK, "true", None),
    "lane": ('lane = [{name = "a", role = "user"}]', '[{name = "a", pattern = "."}]', None),
    "callsites.calls": ('callsites.calls = ["llm.ask"]', '["!llm.ask"]', '["llm.tell"]'),
    "callsites.senders": ('callsites.senders = ["post"]', '["!post"]', '["put"]'),
    **{
        f"callsites.{name}": ('callsites.calls = ["llm.ask"]', '["*"]', None)
        for name in ("transparent", "wrappers", "ids", "prompts", "ignore")
    },
}
# No value of these takes anything away, or a test of their own below shows how they are kept from it.
ONLY_ADD = """sandbox.hooks sandbox.require contract.scope contract.artifacts contract.check.name contract.check.run
    contract.check.min_tests contract.check.must_fail_before contract.check.rulings contract.metric.file
    contract.metric.key contract.metric.min contract.metric.max callsites.routes"""


@pytest.fixture
def load(project, monkeypatch):
    monkeypatch.setenv("HOME", str(project.home))
    monkeypatch.delenv("XDG_CONFIG_HOME", raising=False)

    def load(user, repository, *, as_flag=False):
        project.write(project.home / ".config/supervisor/policy.toml", "" if as_flag else user)
        project.write("supervisor.toml", repository)
        named = [str(project.write(project.outside / "mine.toml", user))] if as_flag else []
        return resolve_policy(project.root, "agent", named, {})

    return load


def setting(key, value):
    return f"{CHECK}{key.rpartition('.')[2]} = {value}" if key.startswith("contract.check.") else f"{key} = {value}"


def test_every_key_that_a_repository_may_set_has_a_case():
    keys = {key for key, field in walk_keys() if find_marker(field, RepoMaySet) and not nested_table(field)}
    assert {"lane" if key.startswith("lane.") else key for key in keys} == {*CASES, *ONLY_ADD.split()}


def test_loosening_value_changes_nothing_and_is_named(load):
    for key, (user, loose, _) in CASES.items():
        for as_flag in (False, True):
            resolved = load(user, setting(key, loose), as_flag=as_flag)
            assert resolved.policy == load(user, "", as_flag=as_flag).policy, key
            assert key in resolved.notices[0], key


def test_tightening_value_applies(load):
    for key, (user, _, tight) in CASES.items():
        if tight:
            resolved = load(user, setting(key, tight))
            assert (resolved.policy != load(user, "").policy, resolved.notices) == (True, []), key


def test_repository_that_alone_declares_a_key_may_choose_any_value(load):
    never = {"sandbox.namespaces", "hold.resources"}
    for key, (_, loose, _) in CASES.items():
        assert key in never or load("", setting(key, loose)).notices == [], key


def test_allowance_for_all_checks_still_holds_for_the_repositorys_own(load):
    contract = load(CHECK, 'contract.allow_edited = ["t/"]\n[[contract.check]]\nrun = "own"').policy.contract
    allowed = [(check.run, contract.with_shared_keys(check).allow_edited) for check in contract.check]
    assert allowed == [("sh grade.sh", ()), ("own", ("t/",))]


def test_checks_whose_settings_cannot_be_joined_both_run(load):
    assert len(load(CHECK + 'baseline = "none"', CHECK + "must_fail_before = true").policy.contract.check) == 2


def test_no_patterns_of_a_repository_hide_or_free_what_the_user_guards(load):
    rng = random.Random(1)
    lines = ["a", "a/", "/a", "/a/", "b/", "a/b", "a/*", "a/**", "*/b/", "**/x.py", "*.py", "a/b/x.py", "/b/*.py", "*"]
    paths = [f"{folder}{name}".encode() for folder in ("", "a/", "b/", "a/b/", "b/a/") for name in ("x.py", "y", "b")]

    def policy_text(*keys):
        some = ([rng.choice(["", "", "!"]) + rng.choice(lines) for _ in range(rng.randint(0, 2))] for _ in keys)
        return "\n".join(f"{key} = {value}" for key, value in zip(keys, some, strict=True))

    def guarded(policy):
        protect = [*policy.record.inputs, *policy.contract.protect]
        scopes = [Patterns(scope) for scope in (policy.contract.scope, policy.contract.second_scope) if scope]
        rules = IgnoreRules(policy.record.ignore, protect)
        seen = [path for path in paths if not rules.ignores_file(path)]
        return {path for path in seen if Patterns(protect).match(path) or not all(s.match(path) for s in scopes)}

    keys = ["contract.protect", "contract.scope", "record.inputs", "record.ignore"]
    for _ in range(150):
        user, repository = policy_text(*rng.sample(keys, 2)), policy_text(*keys)
        assert guarded(load(user, "").policy) <= guarded(load(user, repository).policy), (user, repository)


def test_change_must_be_in_both_scopes_and_cannot_be_ignored(project):
    project.write("supervisor.toml", 'contract.scope = ["*.py", "deploy.sh"]\nrecord.ignore = ["deploy.sh"]')
    done = project.run("mkdir src; touch src/ok.py src/not.txt not.py deploy.sh", "--scope", "src/")
    (row,) = (line for line in done.err.splitlines() if "changed outside" in line)
    assert done.outcome == "failed" and "ok.py" not in row
    assert all(name in row for name in ("src/not.txt", " not.py", "deploy.sh"))
    assert "ignoring record.ignore, the part of contract.scope that is wider than yours" in done.err


@pytest.mark.parametrize(
    ("repository", "script", "outcome"),
    [
        ('contract.artifacts = ["grade.sh"]', "echo test -e grade.sh > grade.sh", "review"),
        ('[[contract.check]]\nrun = "touch done"', "true", "failed"),
    ],
)
def test_repository_cannot_change_how_the_users_check_judges(project, repository, script, outcome):
    project.write("supervisor.toml", repository)
    for flags, expected in (([], outcome), (["--policy", "supervisor.toml"], "passed")):
        project.write("grade.sh", "test -e done\n")
        assert project.run(script, *flags, "--contract", "sh grade.sh").outcome == expected
