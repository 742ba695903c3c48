"""Verifying a run's signature and journal."""

import base64
import json
import random
import shutil

import pytest
import rfc8785
from cryptography.hazmat.primitives.serialization import load_pem_private_key

import supervisor
from support import independent
from support.needs import need_programs
from support.project import Project


@pytest.fixture(scope="module")
def signer(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("signer"))
    project.done = project.run(
        "echo private-words | tee private-name > w; ls", "--artifact", "w", "--contract", "false"
    )
    project.pem = project.cli("key").out
    return project


@pytest.fixture
def copy(signer, tmp_path):
    return shutil.copytree(signer.done.path, tmp_path / "copy")


def signed_bytes(payload):
    return b"DSSEv1 28 application/vnd.in-toto+json %d %s" % (len(payload), payload)


def statement_of(folder):
    return json.loads(base64.b64decode(json.loads((folder / "verdict.dsse.json").read_bytes())["payload"]))


def sign_again(signer, folder, statement):
    key = load_pem_private_key((signer.state / "key.pem").read_bytes(), None)
    envelope, payload = json.loads((folder / "verdict.dsse.json").read_bytes()), rfc8785.dumps(statement)
    envelope["payload"] = base64.b64encode(payload).decode()
    envelope["signatures"][0]["sig"] = base64.b64encode(key.sign(signed_bytes(payload))).decode()
    (folder / "verdict.dsse.json").write_text(json.dumps(envelope))


def test_statement_has_the_fixed_form_and_nothing_that_the_agent_wrote(signer):
    done, statement = signer.done, statement_of(signer.done.path)
    contract, last = done.entries[1], done.entries[-1]
    assert statement == {
        "_type": "https://in-toto.io/Statement/v1",
        "predicateType": "urn:supervisor:verdict:v1",
        "subject": [
            {
                "name": "journal.jsonl",
                "digest": {"sha256": independent.sha((done.path / "journal.jsonl").read_bytes())},
            },
            {"name": "w", "digest": {"sha256": independent.sha(b"private-words\n")}},
        ],
        "predicate": {
            "format": 2,
            "run": done.id,
            "outcome": "failed",
            "reasons": [{"code": "check-failed", "seq": done.one("check.result")["seq"]}],
            "contract": independent.sha(contract["salt"].encode() + rfc8785.dumps(contract["data"])),
            "checks": [{"name": "check-1", "status": "failed", "tests": None}],
            **{key: done.one("sandbox.start")[key] for key in ("backend", "guards", "unguarded")},
            "recorder": "trace",
            "world": "undeclared",
            "holds": [],
            "tree": {"before": independent.sha(b""), "after": independent.digest(independent.scan(signer.root))},
            "journal": {"head": last["hash"], "entries": len(done.entries)},
        },
    }
    assert len({entry["salt"] for entry in done.entries}) == len(done.entries)


def test_openssl_verifies_the_signature(signer, project):
    need_programs("openssl")
    envelope = json.loads((signer.done.path / "verdict.dsse.json").read_bytes())
    project.write("pem", signer.pem)
    project.write("body", signed_bytes(base64.b64decode(envelope["payload"])))
    project.write("sig", base64.b64decode(envelope["signatures"][0]["sig"]))
    assert (
        project.execute("sh", "-c", "openssl pkeyutl -verify -rawin -pubin -inkey pem -in body -sigfile sig").code == 0
    )


def test_state_and_key_are_private(signer):
    assert (signer.state.stat().st_mode & 0o777, (signer.state / "key.pem").stat().st_mode & 0o777) == (0o700, 0o600)


def test_exit_code_gives_the_result_of_verification(signer, project, copy):
    assert signer.cli("verify", "last").code == 0
    assert signer.cli("verify", "last", "--require", "FAILED").code == 0
    assert signer.cli("verify", "last", "--require", "passed").code == 4
    assert signer.cli("verify", "last", "--require", "pased").code == 125
    (copy / "key.pem").write_text(signer.pem)
    assert project.cli("verify", copy).code == 3
    project.cli("key")
    assert project.cli("verify", copy, "--json").json["status"] == "undecided"
    pasted = "\ufeff\r\n" + "".join(f"  {line}\r\n" for line in signer.pem.splitlines())
    assert project.cli("verify", copy, "--key", project.write("k", pasted), "--json").json["status"] == "authentic"
    assert project.cli("verify", copy, "--key", signer.state / "key.pem").code == 125


def alterations(journal, rng):
    lines = journal.splitlines(keepends=True)
    for _ in range(300):
        at = rng.randrange(len(journal))
        yield journal[:at] + bytes([journal[at] ^ (1 << rng.randrange(8))]) + journal[at + 1 :]
        yield journal[:at] + journal[at + 1 :]
        yield journal[:at] + rng.choice([b" ", b"\n", b"0", b"\0"]) + journal[at:]
        yield journal[:at]
    for at in range(len(lines)):
        yield b"".join(lines[:at])
        yield b"".join(lines[:at] + lines[at + 1 :])
        yield b"".join(lines[: at + 1] + lines[at:])
        entries = [json.loads(line) for line in lines]
        yield independent.chained(entries[:at] + entries[at + 1 :])
        entries[at]["data"] = rng.choice([{}, entries[at]["data"] | {"status": "passed", "format": 2}])
        yield independent.chained(entries)
    yield journal + b"x"
    yield b"".join([lines[1], lines[0], *lines[2:]])


def test_every_altered_journal_is_refused(signer, copy):
    journal = (copy / "journal.jsonl").read_bytes()
    assert supervisor.verify(copy, key=signer.pem).outcome == "failed"
    for altered in alterations(journal, random.Random(1)):
        (copy / "journal.jsonl").write_bytes(altered)
        with pytest.raises(supervisor.Altered):
            supervisor.verify(copy, key=signer.pem)


def test_no_altered_verdict_changes_what_is_verified(signer, copy):
    verdict, rng, refused = (copy / "verdict.dsse.json").read_bytes(), random.Random(2), 0
    for _ in range(400):
        at = rng.randrange(len(verdict))
        flipped = bytes([verdict[at] ^ (1 << rng.randrange(8))])
        (copy / "verdict.dsse.json").write_bytes(verdict[:at] + flipped + verdict[at + 1 :])
        try:
            # Base64 has spare bits in its last character.
            assert supervisor.verify(copy, key=signer.pem).predicate == statement_of(signer.done.path)["predicate"]
        except supervisor.Altered:
            refused += 1
    assert refused > 395


def test_signed_outcome_that_does_not_follow_from_the_journal_is_refused(signer, copy):
    statement = statement_of(copy)
    sign_again(signer, copy, statement)
    assert signer.cli("verify", copy).code == 0
    statement["predicate"] |= {"outcome": "passed", "reasons": []}
    sign_again(signer, copy, statement)
    assert signer.cli("verify", copy).code == 1


def test_newer_format_cannot_be_decided(signer, copy):
    statement = statement_of(copy)
    statement["predicate"]["format"] = 3
    sign_again(signer, copy, statement)
    done = signer.cli("verify", copy)
    assert (done.code, "Upgrade" in done.err) == (3, True)


def test_altered_output_is_refused_and_absent_output_is_not(signer, copy):
    (copy / "output.log").write_text("All tests pass\n")
    assert signer.cli("verify", copy).code == 1
    (copy / "output.log").unlink()
    assert signer.cli("verify", copy).code == 0


def test_torn_tail_of_an_unsealed_journal_is_not_reported_as_altered(signer, copy):
    (copy / "verdict.dsse.json").unlink()
    journal = (copy / "journal.jsonl").read_bytes()
    (copy / "journal.jsonl").write_bytes(journal[:-10])
    torn = signer.cli("verify", copy)
    assert (torn.code, "incomplete entry" in torn.err) == (3, True)
    (copy / "journal.jsonl").write_bytes(journal.replace(b"false", b"true ", 1))
    assert signer.cli("verify", copy).code == 1


def test_damaged_key_is_never_replaced(project):
    project.cli("key")
    project.write(project.state / "key.pem", "damaged")
    done = project.run("true")
    assert (done.code, done.made_run, (project.state / "key.pem").read_text()) == (125, False, "damaged")
