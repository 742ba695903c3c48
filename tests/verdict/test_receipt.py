"""Receipts and bundles, as verified by supervisor and by other tools."""

import base64
import json
import random
import zipfile

import agent_receipt
import pytest
import rfc8785
from cryptography.hazmat.primitives.serialization import load_pem_public_key
from securesystemslib.dsse import Envelope
from securesystemslib.exceptions import VerificationError
from securesystemslib.signer import SSlibKey

import supervisor
from supervisor import limits
from support import independent, reference_verifier
from support.inprocess import call, step_of
from support.project import REPOSITORY, Project

VECTORS = REPOSITORY.parent / "shared/data/receipts"


@pytest.fixture(scope="module")
def signer(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("receipts"))
    script = "echo private-words > private-name; mkdir d; seq 30000 > d/$(printf '\\351'); cp private-name b; ln -s b l"
    project.done = project.run(script, "--contract", "test -e private-name")
    project.pem = project.write(project.outside / "key.pem", call(project, "key").out)
    return project


def receipt_bytes(signer, *flags, command="receipt"):
    path = signer.outside / "made"
    assert call(signer, command, "-o", path, *flags).code == 0
    return path.read_bytes()


def verify(signer, project, saved, *flags):
    saved = saved if isinstance(saved, bytes) else json.dumps(saved)
    return call(project, "verify", project.write("r.json", saved), "--key", signer.pem, *flags)


def test_receipt_has_no_content_and_verifies_elsewhere_with_the_public_key_alone(signer, project):
    saved = receipt_bytes(signer)
    assert not any(word.encode() in saved for word in ("private", str(signer.root), signer.done.entries[0]["salt"]))
    done = verify(signer, project, saved, "--require", "passed")
    assert (done.code, "not recomputed" in done.out, project.state.exists()) == (0, True, False)
    assert verify(signer, project, saved, "--require", "failed").code == 4
    assert verify(signer, project, saved, "--deep").code == call(project, "verify", "r.json").code == 3
    assert call(project, "show", "r.json").out.startswith("PASSED")
    assert verify(signer, project, saved.replace(b"receipt/1", b"receipt/2")).code == 3


def test_revealed_entry_is_checked_and_exposes_no_other(signer, project):
    seq = step_of(signer.done, "cp")
    saved = receipt_bytes(signer, "--reveal", seq)
    salts = [entry["seq"] for entry in signer.done.entries if entry["salt"].encode() in saved]
    assert salts == [seq] == [entry["seq"] for entry in verify(signer, project, saved, "--json").json["revealed"]]
    # A right guess at another entry is confirmed by its own salt, and by nothing that the receipt has.
    last, hidden = signer.done.entries[-1], json.loads(saved)["entries"][-1]["fingerprint"]
    for salt in (last["salt"], signer.done.entries[seq]["salt"], ""):
        assert (independent.sha(salt.encode() + rfc8785.dumps(last["data"])) == hidden) == (salt == last["salt"])
    assert verify(signer, project, saved.replace(b'"cp"', b'"mv"')).code == 1


def test_every_altered_receipt_is_refused(signer, tmp_path):
    saved, rng = receipt_bytes(signer, "--reveal", "1,command.start"), random.Random(1)
    whole = json.loads(saved)
    entries, altered = whole["entries"], [whole | {"entries": None}, whole | {"entries": []}]
    for at, entry in enumerate(entries):
        altered += [whole | {"entries": entries[:at] + part + entries[at + 1 :]} for part in ([], [entry, entry])]
        for key in [*entry, "data"]:
            odd = rng.choice([None, "0" * 64, 99, [], {"a": 1}, "é"])
            altered.append(whole | {"entries": [*entries[:at], entry | {key: odd}, *entries[at + 1 :]]})
    for text in [*map(json.dumps, altered), *(saved[: rng.randrange(200, len(saved) - 2)].decode() for _ in range(30))]:
        (tmp_path / "r").write_text(text)
        with pytest.raises(supervisor.Altered):
            supervisor.verify(tmp_path / "r", key=signer.pem)


def test_receipt_reads_the_same_however_it_was_saved(signer, project, monkeypatch):
    saved = receipt_bytes(signer, "--reveal", "0")
    text = json.dumps(json.loads(saved), indent=2, sort_keys=True)
    for form in (text.encode("utf-16"), b"\xef\xbb\xbf\r\n" + saved.replace(b"\n", b"\r\n\r\n")):
        assert verify(signer, project, form).code == 0
    monkeypatch.setattr(limits, "MAX_FREE_FORM_RECEIPT_BYTES", 100)
    assert verify(signer, project, form).code == 0
    assert verify(signer, project, saved.replace(b'"seq":3', b'"seq":4')).code == 1


@pytest.mark.parametrize("keep", [[], ["--keep-secret"]])
def test_verify_proof_accepts_our_receipt_and_we_still_check_its_signature(signer, project, keep):
    theirs = json.loads(receipt_bytes(signer, "--format", "Verify-Proof", *keep))
    assert agent_receipt.verify_receipt(theirs)["chain_ok"] and ("secret" in theirs) == bool(keep)
    assert "private" not in json.dumps(theirs) and verify(signer, project, theirs).code == 0
    if keep:
        line = (signer.done.path / "journal.jsonl").read_bytes().splitlines(keepends=True)[1]
        assert independent.sha(bytes.fromhex(theirs["secret"]) + line) == theirs["steps"][1]["fingerprint"]

    theirs["steps"][2]["at"] = "2020-01-01T00:00:00.000000Z"
    assert not agent_receipt.verify_receipt(theirs)["chain_ok"] and verify(signer, project, theirs).code == 1
    head = theirs["chain_start"]
    for step in theirs["steps"]:
        head = independent.sha("\n".join([head, *map(str, step.values())]).encode())
    theirs["chain_head"] = head
    assert agent_receipt.verify_receipt(theirs)["chain_ok"] and verify(signer, project, theirs).code == 1


@pytest.mark.skipif(not VECTORS.is_dir(), reason="needs receipts written by verify-proof")
@pytest.mark.parametrize("name", ["with-secret.json", "without-secret.json"])
def test_receipt_of_verify_proof_is_read_and_is_intact_but_unsigned(signer, project, name):
    done = call(project, "verify", VECTORS / name)
    assert (done.code, "intact over its 5 steps" in done.err) == (3, True)
    whole = json.loads((VECTORS / name).read_bytes())
    for change in ({"secret": "00" * 32}, {"steps": whole["steps"][1:]}, {"steps": whole["steps"][:-1]}, {"steps": 1}):
        assert verify(signer, project, whole | change).code == 1


def test_securesystemslib_verifies_the_verdict_and_the_sigstore_bundle(signer, project):
    saved = receipt_bytes(signer, "--format", "sigstore", command="export")
    bundle, verdict = json.loads(saved), json.loads((signer.done.path / "verdict.dsse.json").read_bytes())
    assert bundle["mediaType"] == "application/vnd.dev.sigstore.bundle.v0.3+json"
    assert bundle["dsseEnvelope"] == verdict | {"signatures": [{"sig": verdict["signatures"][0]["sig"]}]}
    hint = bundle["verificationMaterial"]["publicKey"]["hint"]
    key = SSlibKey.from_crypto(load_pem_public_key(signer.pem.read_bytes()), keyid=hint)
    assert list(Envelope.from_dict(verdict).verify([key], 1)) == [hint]
    assert "checked 0 of" in verify(signer, project, saved).out

    bundle["dsseEnvelope"]["payload"] = base64.b64encode(b"{}").decode()
    assert verify(signer, project, bundle).code == 1
    bundle["dsseEnvelope"]["signatures"][0]["keyid"] = hint
    with pytest.raises(VerificationError):
        Envelope.from_dict(bundle["dsseEnvelope"]).verify([key], 1)


def test_verifier_written_from_the_format_page_agrees(signer, tmp_path):
    pem, saved = signer.pem.read_bytes(), receipt_bytes(signer, "--reveal", "contract.declare")
    signed = supervisor.verify(signer.done.path, key=pem).predicate
    assert reference_verifier.verify_receipt(saved, pem) == signed
    with pytest.raises(ValueError, match="not authentic"):
        reference_verifier.verify_receipt(saved.replace(b"test -e", b"true -e"), pem)

    receipt_bytes(signer, command="export")
    predicate, judged = reference_verifier.verify_export(signer.outside / "made", pem)
    on_disk = {path: version[1] for path, version in independent.scan(signer.root).items()}
    assert (predicate, {path: independent.sha(content) for path, content in judged.items()}) == (signed, on_disk)
    with zipfile.ZipFile(signer.outside / "made") as old, zipfile.ZipFile(tmp_path / "new", "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name).replace(b'"cp"', b'"mv"'))
    with pytest.raises(ValueError, match="not authentic"):
        reference_verifier.verify_export(tmp_path / "new", pem)
