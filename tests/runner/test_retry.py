"""`retry` repeats a request, and no secret stays on disk for it."""

import random
from unittest import mock

from supervisor.policy.secrets import SecretMask
from supervisor.runner.retry import _SecretRemover, _SecretRestorer
from support.inprocess import call

TOKEN, TYPED, IN_FILE, GIVEN = "Zq8x1Lw0made0upPp3", "Hh2k9made7upTT41zz", "Bb7made3upYy90qq", "open-sesame"


def test_retry_has_the_same_command_policy_and_variables_and_asks_for_secrets(project):
    project.configure(f'sandbox.env = ["FILE_TOKEN={IN_FILE}"]')
    project.write("p.toml", '[[contract.check]]\nrun = "test -e checkpoint"')
    script = 'echo "$RATE ${LATER-none} $SEED $(umask) $MY_TOKEN $A_KEY $FILE_TOKEN $*" > seen; '
    script += "if [ -e seen.1 ]; then touch checkpoint; fi; touch seen.1"
    flags = ["--name", "tune", "--policy", "p.toml", "--env", "MY_TOKEN", "--env", "SEED=3", "--env", f"A_KEY={GIVEN}"]
    argv = ["sh", "-c", script, "sh", TOKEN, "--password", TYPED]
    first = project.run(argv, *flags, env={"RATE": "0.1", "MODEL": "bert-base-uncased", "MY_TOKEN": TOKEN}, umask=0o027)
    assert first.outcome == "failed", first
    project.write("p.toml", '[[contract.check]]\nrun = "false"')

    refused = call(project, "retry", "tune")
    assert refused.code == 125 and 'MY_TOKEN, RETRY_SECRET_1 (which came after "--password"), A_KEY' in refused.err
    env = {"RATE": "9", "LATER": "1", "MY_TOKEN": TOKEN[::-1], "RETRY_SECRET_1": TYPED, "A_KEY": GIVEN}
    assert "a different value in MODEL" in call(project, "retry", "tune", env=env | {"MODEL": "gpt2"}).err
    env["MODEL"] = "bert-base-uncased"
    second = project.cli("retry", "tune", env=env, cwd=project.outside)
    assert second.outcome == "passed" and "policy files have changed" in second.err, second
    seen = f"0.1 none 3 0027 {TOKEN[::-1]} {GIVEN} {IN_FILE} {TOKEN[::-1]} --password {TYPED}\n"
    assert (project.root / "seen").read_text() == seen
    assert (second.one("run.start")["name"], second.one("run.start")["retry_of"]) == ("tune", first.id)
    stored = b"".join(path.read_bytes() for path in project.state.glob("requests/*"))
    assert b"checkpoint" in stored and b"bert" not in stored
    assert not [secret for secret in (TOKEN, TOKEN[::-1], TYPED, IN_FILE, GIVEN) if secret.encode() in stored]

    saved = project.state / "requests" / second.id
    saved.write_bytes(saved.read_bytes().replace(b"touch", b"tOuch"))
    assert "are damaged" in call(project, "retry", "tune", env=env).err
    saved.unlink()
    assert "were not saved" in call(project, "retry", "tune", env=env).err


def test_any_text_comes_back_whole_and_is_stored_without_its_secrets():
    variables = {"MY_TOKEN": TOKEN, "DATABASE_URL": f"postgres://me:{TYPED}@db/x", "WORD": "plain"}
    pieces = [*variables.values(), TYPED, " --password ", IN_FILE, "\0", "=", " ", "caf\udce9", "$parts"]
    for seed in range(200):
        original = "".join(random.Random(seed).choices(pieces, k=seed % 9))
        remover = _SecretRemover(SecretMask([("MY_TOKEN", TOKEN), ("DATABASE_URL", TYPED)], shapes=True), variables)
        stored = remover.from_text(original)
        assert TOKEN not in repr(stored) and TYPED not in repr(stored)
        with mock.patch("os.environ", {name: value for value, name in remover._names.items()}):
            assert _SecretRestorer().restore(stored) == original
