import json
import random
import socket

import pytest

from supervisor.policy.environment import AGENT_DEFAULTS, SandboxEnvironment
from supervisor.policy.load import resolve_policy
from supervisor.policy.secrets import SecretMask, find_secret
from supervisor.runner.job import Job, create_job
from supervisor.runner.submission import Submission
from supervisor.state_dir import StateDir

TOKEN = "made-up-0123456789abcdef"


@pytest.mark.parametrize(
    ("name", "value", "secret"),
    [
        ("HF_TOKEN", "abcdef", "abcdef"),
        ("db_password", "abcdef", "abcdef"),
        ("DATABASE_URL", "postgres://me:hunter2@db/x", "hunter2"),
        ("MINE", "a1" * 15, "a1" * 15),
        ("TOKENIZERS_PARALLELISM", "false", None),
        ("GIT_AUTHOR_NAME", "Someone", None),
        ("DATA_DIR", "/data/imagenet-2012-train-set", None),
    ],
)
def test_secret_is_recognised_by_its_name_or_value(name, value, secret):
    assert find_secret(name, value, named=True) == secret


def test_masking_a_stream_equals_masking_the_whole_however_it_is_cut():
    rng, mask = random.Random(1), SecretMask([("A", "abcabc"), ("B", "abcabcxx"), ("C", "xxabca")])
    for _ in range(2000):
        whole = "".join(rng.choices(["abc", "x", "xx", "a", " "], k=12)).encode()
        output, tail, at = b"", b"", 0
        while at < len(whole):
            step = rng.randint(1, 7)
            safe, tail = mask.split(tail + whole[at : at + step])
            output, at = output + safe, at + step
        assert output + mask(tail) == mask(whole)
        assert b"abcabc" not in mask(whole)


@pytest.fixture
def resolve(project, monkeypatch):
    monkeypatch.setenv("HOME", str(project.home))
    return lambda *named, **flags: resolve_policy(project.root, "agent", named, flags)


def test_variables_pass_to_agent_and_check_and_those_held_back_are_named(project, monkeypatch):
    monkeypatch.chdir(project.outside)
    with socket.socket(socket.AF_UNIX) as service:
        service.bind("s")
    held = {"HF_TOKEN": TOKEN, "SSH_AUTH_SOCK": "/none", "MINE": f"{project.outside}/s", "COPY": f"-H {TOKEN}"}
    quiet = {"TMUX": "/none,1,0", "XDG_RUNTIME_DIR": "/none", "GIT_ASKPASS": "/none", "NODE_TEST_CONTEXT": "child"}
    passed = {"LEARNING_RATE": "0.5", "TEMP": "0.7", "BASH_FUNC_greet%%": "() { echo hello; }", "ODD": "a\n\udcff"}
    script = 'echo "$LEARNING_RATE $TEMP $PYTEST_ADDOPTS ${#ODD} $(greet)' + "".join(
        f"${name}" for name in held | quiet
    )
    check = 'test "$LEARNING_RATE$HF_TOKEN$PYTEST_ADDOPTS" = 0.5'
    env = held | quiet | passed | {"PYTEST_ADDOPTS": "--lf"}
    done = project.run(["bash", "-c", script + '"'], "--contract", check, env=env)
    assert (done.out, done.outcome) == ("0.5 0.7 --lf 3 hello\n", "passed")
    names = "COPY, HF_TOKEN, MINE, SSH_AUTH_SOCK; not to the checks: PYTEST_ADDOPTS"
    assert f"variables not passed to the sandbox: {names}. To pass one, add --env COPY\n" in done.err
    assert TOKEN not in done.err


def test_variable_that_the_policy_has_for_another_purpose_is_not_inherited(resolve):
    resolved = resolve(
        sandbox={"env": ("RANDOM_LOOKING",)},
        contract={"check": ({"run": "a", "env": ("SEED",)}, {"run": "b"})},
        notify={"urls": ("$TOPIC",), "command": "tell ${PHONE}"},
    )
    host = {"RANDOM_LOOKING": "a1" * 15, "SEED": "7", "TOPIC": "ntfy://mine", "PHONE": "123"}
    environment = SandboxEnvironment(resolved, host)
    assert [*environment.for_agent()] == [*AGENT_DEFAULTS, "RANDOM_LOOKING"]
    assert [[*environment.for_check(check)] for check in resolved.policy.contract.check] == [["SEED"], []]
    assert [*environment.notices()] == [
        "variables not passed to the sandbox: PHONE, TOPIC. To pass one, add --env PHONE"
    ]


def test_check_that_misses_the_projects_environment_is_named_before_the_run_and_beside_its_failure(project):
    project.write("test_a.py", "import only_in_the_environment\n")
    project.write(".venv/bin/pytest", "#!/bin/sh\n", 0o755)
    done = project.run("true", "--contract", "PYTHONPATH=. pytest -q")
    assert done.outcome == "failed" and "the checks will not use .venv/bin/pytest" in done.err
    assert "hint      the check did not use .venv/bin/pytest" in done.err
    for check, path in (("pytest", ".venv/bin:/bin"), (".venv/bin/pytest", project.env["PATH"])):
        resolved = resolve_policy(project.root, "agent", (), {"contract": {"check": ({"run": check},)}})
        assert [*SandboxEnvironment(resolved, {"PATH": path}, project.root).notices()] == []


@pytest.mark.parametrize(
    ("key", "value", "passes"),
    [
        ("user.name", "Someone", True),
        ("http.extraHeader", "Authorization: x", False),
        ("url.https://me:hunter2@a.example/.insteadOf", "https://a.example/", False),
    ],
)
def test_gits_numbered_settings_pass_together_or_not_at_all(resolve, key, value, passes):
    host = {"GIT_CONFIG_COUNT": "1", "GIT_CONFIG_KEY_0": key, "GIT_CONFIG_VALUE_0": value}
    assert SandboxEnvironment(resolve(), host).for_agent() == AGENT_DEFAULTS | (host if passes else {})


def test_image_gets_a_jobs_settings_but_not_the_hosts_paths(project, resolve):
    passed = {"LEARNING_RATE": "0.5", "OMP_NUM_THREADS": "4", "DATA": f"{project.root}", "URL": "http://a.example/etc"}
    quiet = {"PATH": "/bin", "LD_LIBRARY_PATH": "/none", "VIRTUAL_ENV": f"{project.root}/.venv", "CC": "gcc-13"}
    host = passed | quiet | {"TOOLS": f"a:{project.outside}"}
    environment = SandboxEnvironment(resolve(sandbox={"image": "any"}), host, project.root)
    assert environment.for_agent() == AGENT_DEFAULTS | passed
    assert [*environment.notices()] == ["variables not passed to the sandbox: TOOLS. To pass one, add --env TOOLS"]


def test_strict_passes_only_listed_variables(resolve):
    environment = SandboxEnvironment(resolve("strict"), {"PATH": "/bin", "LEARNING_RATE": "0.5"})
    assert environment.for_agent() == AGENT_DEFAULTS | {"PATH": "/bin"}
    assert "LEARNING_RATE" in next(environment.notices())


def test_job_keeps_the_variables_that_pass_and_one_of_the_last_release_keeps_its_list(project, resolve, monkeypatch):
    monkeypatch.setenv("LEARNING_RATE", "0.5")
    monkeypatch.setenv("MY_TOKEN", TOKEN)
    job = create_job(Submission(["true"]), project.root, resolve(), StateDir(project.state))
    assert TOKEN.encode() not in job.encode()
    assert SandboxEnvironment(job.resolved, job.environment).for_agent()["LEARNING_RATE"] == "0.5"
    stored = json.loads(job.encode())
    del stored["policy"]["sandbox"]["pass_env"], stored["layers"][0]["values"]["sandbox"]["pass_env"]
    old = Job.decode(json.dumps(stored).encode())
    assert "LEARNING_RATE" not in SandboxEnvironment(old.resolved, old.environment).for_agent()


def test_inherited_model_address_is_no_way_out_of_a_closed_network(resolve):
    for mode, count in (("open", 1), ("none", 0)):
        resolved = resolve("overnight", network={"mode": mode})
        assert len(SandboxEnvironment(resolved, {"OPENAI_BASE_URL": "http://a.example/v1"}).upstreams) == count


def test_variable_that_may_be_a_secret_is_held_back_although_it_is_too_plain_to_mask(resolve):
    held = {"STRIPE_KEY": "madeupvalue", "NPM_AUTH": "dXNlcjpw", "DATABASE_URL": "postgres://app:postgres@db/app"}
    held |= {"SSHPASS": "pw", "BW_SESSION": "abc", "https_proxy": "me:pw1@host:3128", "DB": "jdbc:oracle:thin:me/pw@db"}
    passed = {"SORT_KEY": "name", "MAX_TOKENS": "512", "USE_AUTH": "false", "TRAIN_TOKENS": "1e9", "REV": "a1" * 20}
    assert SandboxEnvironment(resolve(), held | passed).for_agent() == AGENT_DEFAULTS | passed
