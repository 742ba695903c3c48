import random

import pytest

from supervisor.errors import UsageError
from supervisor.policy.load import resolve_policy

CLEAN = '[limits]\ntimeout = "8h"\n[record]\nrecorder = "sample"\n[[contract.check]]\nrun = """a\nB"""\n'


@pytest.fixture
def load(project, monkeypatch):
    monkeypatch.setenv("HOME", str(project.home))
    return lambda *named, **flags: resolve_policy(project.root, "agent", named, flags)


def test_later_layers_win_and_lists_add_up(project, load):
    for number, path in enumerate([project.home / ".config/supervisor/policy.toml", "supervisor.toml", "one", "two"]):
        project.write(path, f'limits.timeout = {number + 1}\nrecord.ignore = ["i{number}"]\nhold.holder = "h{number}"')
    policy = load("one", "two", hold={"holder": "flag"}).policy
    assert (policy.limits.timeout, policy.hold.holder) == (4, "flag")
    assert policy.record.ignore == ("i0", "i1", "i2", "i3")
    assert policy.contract.protect == ("/supervisor.toml", "/one", "/two")


def test_workspace_file_cannot_widen_the_sandbox_unless_passed_with_policy(project):
    project.write(
        "supervisor.toml",
        f'[sandbox]\nwrite = ["{project.outside}"]\nenv = ["MY_TOKEN"]\nwaive = ["landlock"]\n'
        '[[contract.check]]\nrun = "test -z $PASSWORD"\nenv = ["PASSWORD"]',
    )
    script, env = f"echo $MY_TOKEN; touch {project.outside}/f || true", {"MY_TOKEN": "mine", "PASSWORD": "x"}
    plain = project.run(script, env=env)
    assert (plain.out, plain.outcome, (project.outside / "f").exists()) == ("\n", "passed", False)
    assert "ignoring sandbox.write, sandbox.env, sandbox.waive, contract.check.env" in plain.err
    trusted = project.run(script, "--policy", "supervisor.toml", env=env)
    assert (trusted.out, trusted.outcome, (project.outside / "f").exists()) == ("mine\n", "failed", True)
    assert len(trusted.data("check.result")) == 1


@pytest.mark.parametrize(
    "data",
    [
        b"\xef\xbb\xbf" + CLEAN.encode(),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("\n", "\r").encode(),
        CLEAN.encode("utf-16"),
        CLEAN.replace(" = ", "\N{NO-BREAK SPACE}= ").encode(),
        ("\n\n" + CLEAN.replace("[record]", "\n  \n[record]  ")).encode(),
        CLEAN.replace("limits", "Limits")
        .replace("timeout", "TIMEOUT")
        .replace("8h", "8 H")
        .replace("sam", "Sam")
        .encode(),
    ],
)
def test_encoding_line_ends_spacing_and_case_do_not_change_a_policy(project, load, data):
    project.write("supervisor.toml", CLEAN)
    clean = load().policy
    project.write("supervisor.toml", data)
    assert load().policy == clean
    assert (clean.limits.timeout, clean.contract.check[0].run) == (8 * 3600, "a\nB")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("[contarct]", 'supervisor.toml: unknown key "contarct"; did you mean "contract"?'),
        ('[[contract.check]]\nrnu = "x"', 'did you mean "run"?'),
        ('protect = ["x"]', "it belongs under [contract]"),
        ('[[contract.check]]\nname = "x"', "contract.check.run is missing"),
        ('limits.timeout = "8 hourz"', "is not a duration"),
        ("limits.timeout = 0", "no time to run"),
        ("limits.timeout = -1", "is not a duration"),
        ('record.keep = "lots"', "is not a size"),
        ('record.recorder = "strace"', 'Choose "trace" or "sample"'),
        ("contract.protect = 3", "must be a list"),
        ('contract.protect = ["../x"]', "is outside the workspace"),
        ('contract.protect = [".git/hooks"]', "is in .git, where files are not recorded"),
        ('contract.scope = ["#x"]', "is not a pattern"),
        ('sandbox.env = ["A B"]', "is not a variable's name"),
        ("limits.timeout = 8h", "not valid TOML"),
        ("World = 'a'\nworld = 'b'", "given twice"),
        ('[[contract.check]]\nname = "a"\nrun = "x"\n[[contract.check]]\nname = "a"\nrun = "y"', "two checks"),
        (b"\n# caf\xe9", "line 2 is not UTF-8"),
        pytest.param("#" * 2_000_000, "larger than", id="huge"),
        pytest.param("a = " + "[" * 9000, "nested too deeply", id="deep"),
    ],
)
def test_error_names_the_mistake_and_its_fix(project, load, content, message):
    project.write("supervisor.toml", content)
    with pytest.raises(UsageError) as raised:
        load()
    assert message in str(raised.value)


def test_policy_with_accents_works_in_an_ascii_locale(project):
    project.write("supervisor.toml", '[[contract.check]]\nname = "café"\nrun = "test -e café"')
    env = {"LANG": "C", "LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    assert project.run(["touch", "café"], env=env).outcome == "passed"


def test_mangled_policy_is_read_or_refused_and_never_crashes(project, load):
    rng, refused = random.Random(1), 0
    for _ in range(400):
        data = bytearray(CLEAN.encode())
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(data))
            data[at : at + rng.randrange(4)] = rng.choice([b"[", b"]", b'"', b"=", b".", b"\n", b"1", b"\xff", b"{}"])
        project.write("supervisor.toml", bytes(data))
        try:
            load()
        except UsageError:
            refused += 1
    assert 0 < refused < 400
