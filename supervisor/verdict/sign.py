"""Signing a verdict: the Ed25519 keys, the DSSE envelope, and the in-toto statement that it holds."""

import base64
import codecs
import re
from collections import Counter
from hashlib import sha256
from pathlib import Path

from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.serialization import Encoding, PrivateFormat, PublicFormat

from .. import limits, text
from ..errors import Altered, CannotDecide, RecordingFailed, UsageError, VerificationError
from ..fs import read_file, write_file
from ..journal.entries import Entry, RunEnd, TreeSnapshot
from ..journal.reader import JournalReader
from ..journal.values import Json, canonical, from_name, loads
from ..journal.writer import RESERVE, Journal
from ..outcome.facts import Facts, gather_facts
from ..outcome.rules import Judgement, judge
from ..state_dir import JOURNAL, RunFolder, StateDir

PAYLOAD_TYPE = "application/vnd.in-toto+json"
STATEMENT_TYPE = "https://in-toto.io/Statement/v1"
PREDICATE_TYPE = "urn:supervisor:verdict:v1"


def load_signing_key(home: StateDir) -> Ed25519PrivateKey:
    """Return the user's signing key. It is made on first use and never replaced, since verdicts depend on it."""
    try:
        if not home.key.exists():
            home.create()
            new_key = Ed25519PrivateKey.generate()
            pem = new_key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, serialization.NoEncryption())
            write_file(home.key, pem + f"keyid {key_id(new_key.public_key())}\n".encode(), replace=False)
        key = serialization.load_pem_private_key(pem := read_file(home.key, limits.MAX_KEY_BYTES), password=None)
    except OSError as error:
        raise home.unusable_error(error) from None
    except (ValueError, TypeError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, Ed25519PrivateKey):
        raise UsageError(
            f"{home.key} is not an Ed25519 private key",
            hint="Restore it from a backup. Or move it away, and a new key will be made; earlier runs then verify "
            "only with the old public key.",
        )
    # Any 32 bytes are a valid key, so only the id below it shows that one was damaged.
    if (named := re.search(rb"keyid (\w{64})\n", pem)) and named[1].decode() != key_id(key.public_key()):
        raise UsageError(
            f"{home.key} is damaged: the key does not match the id on its last line", hint="Restore it from a backup."
        )
    return key


def read_public_key(source: Path | bytes) -> Ed25519PublicKey:
    name = "the key" if isinstance(source, bytes) else str(source)
    try:
        data = source if isinstance(source, bytes) else read_file(source, limits.MAX_KEY_BYTES, pipe=True)
        # If it was pasted from an email or a chat, it may be indented or rewrapped.
        body = re.search(r"BEGIN PUBLIC KEY-*([^-]*)-*END PUBLIC KEY", text.decode(data))
        pem = f"-----BEGIN PUBLIC KEY-----\n{''.join(body[1].split()) if body else ''}\n-----END PUBLIC KEY-----"
        key = serialization.load_pem_public_key(pem.encode())
    except OSError as error:
        raise UsageError(f"cannot read the key {name}: {error.strerror}") from None
    except (ValueError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, Ed25519PublicKey):
        raise UsageError(
            f"{name} is not an Ed25519 public key in PEM", hint="The signer prints it with: supervisor key"
        )
    return key


def to_pem(key: Ed25519PublicKey) -> str:
    return key.public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo).decode()


def key_id(key: Ed25519PublicKey) -> str:
    return sha256(key.public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo)).hexdigest()


def _signed_bytes(payload: bytes) -> bytes:
    """Return what a signature covers: DSSE's pre-authentication encoding of the payload."""
    return b"DSSEv1 %d %s %d %s" % (len(PAYLOAD_TYPE), PAYLOAD_TYPE.encode(), len(payload), payload)


def sign_envelope(payload: bytes, key: Ed25519PrivateKey) -> bytes:
    """Sign a payload, and return the bytes of its DSSE envelope."""
    signature = key.sign(_signed_bytes(payload))
    envelope = {
        "payloadType": PAYLOAD_TYPE,
        "payload": base64.b64encode(payload).decode(),
        "signatures": [{"keyid": key_id(key.public_key()), "sig": base64.b64encode(signature).decode()}],
    }
    return canonical(envelope) + b"\n"


def as_json(data: bytes) -> Json:
    """Parse an envelope's file, which an editor may have saved with a BOM."""
    envelope: Json = loads(data.removeprefix(codecs.BOM_UTF8))
    return envelope


def parse_envelope(data: bytes, noun: str = "verdict") -> tuple[bytes, list[tuple[str, bytes]]]:
    """Return an envelope's payload, and each signature with the id of its key. Nothing is verified."""
    try:
        envelope = as_json(data)
        payload = base64.b64decode(envelope["payload"], validate=True)
        signatures = [
            (str(item["keyid"]), base64.b64decode(item["sig"], validate=True))
            for item in envelope["signatures"][: limits.MAX_SIGNATURES]
        ]
        if envelope["payloadType"] != PAYLOAD_TYPE or not signatures:
            raise ValueError
    except (ValueError, TypeError, KeyError):
        raise Altered(f"the {noun} was altered: it is not a DSSE envelope around a statement") from None
    return payload, signatures


def signature(data: bytes, keyid: str | None = None) -> bytes:
    """Return the signature that a time stamp covers: the one by this key, or else the first."""
    return next(signed for signer, signed in parse_envelope(data)[1] if keyid in (None, signer))


def verify_envelope(data: bytes, trusted: Ed25519PublicKey, noun: str = "verdict") -> bytes:
    """Return an envelope's payload if the trusted key signed it. `noun` names the envelope in errors."""
    payload, signatures = parse_envelope(data, noun)
    trusted_id = key_id(trusted)
    for keyid, signature in signatures:
        try:
            trusted.verify(signature, _signed_bytes(payload))
        except InvalidSignature:
            if keyid == trusted_id:
                raise Altered(f"the {noun} was altered: its signature does not match") from None
        else:
            if keyid != trusted_id:
                raise Altered(f"the {noun} was altered: it names a key other than the one that signed it")
            return payload
    raise CannotDecide(
        f"the {noun} names key {signatures[0][0][:16]}, but the trusted key is {trusted_id[:16]}",
        hint="Ask the signer for their public key (supervisor key prints it), and pass it with --key.",
    )


def make_statement(digests: list[tuple[str, str]], predicate_type: str, body: Json | None) -> Json:
    """Return an in-toto statement about files, which are given by name and SHA-256."""
    subject = [{"name": name, "digest": {"sha256": digest}} for name, digest in digests]
    return {"_type": STATEMENT_TYPE, "subject": subject, "predicateType": predicate_type, "predicate": body}


def verdict_statement(facts: Facts, judgement: Judgement, journal: JournalReader) -> Json:
    """Return the statement that a verdict signs. It depends on the journal alone, so a verifier can derive it again."""
    written = (item for item in facts.artifacts if item.written)
    artifacts = [(from_name(item.path).decode("utf-8", "backslashreplace"), item.sha256) for item in written]
    digests = [(JOURNAL, journal.digest.hexdigest()), *artifacts]
    return make_statement(digests, PREDICATE_TYPE, predicate(facts, judgement))


def predicate(facts: Facts, judgement: Judgement | None) -> Json:
    """Return what a verdict says about a run. A run that has not ended has no judgement, and a null outcome."""
    sandbox = facts.sandbox.data if facts.sandbox else None
    return {
        "format": facts.start.data.format,
        "run": facts.run,
        **({"base": facts.base} if facts.base else {}),
        "outcome": judgement.outcome if judgement else None,
        "reasons": _list_reasons(judgement) if judgement else [],
        "contract": facts.contract.fingerprint if facts.contract else None,
        # From the raw data: `tests` must match what was signed even if a newer version added a count.
        "checks": [{key: check.raw[key] for key in ("name", "status", "tests")} for check in facts.checks],
        "backend": sandbox.backend if sandbox else None,
        "guards": sandbox.guards if sandbox else [],
        "unguarded": sandbox.unguarded if sandbox else [],
        "recorder": sandbox.recorder if sandbox else None,
        "world": sandbox.world if sandbox else None,
        "holds": [hold.data.resource for hold in facts.holds],
        "tree": {"before": _tree_digest(facts.before), "after": _tree_digest(facts.after)},
        **({"improve": facts.improvement.to_statement(facts)} if facts.improvement else {}),
        "journal": {"head": facts.last.hash, "entries": facts.last.seq + 1},
    }


def _tree_digest(snapshot: Entry[TreeSnapshot] | None) -> str | None:
    return snapshot.data.tree if snapshot else None


def _list_reasons(judgement: Judgement) -> list[Json]:
    listed, counts = [], Counter[str]()
    for code, seq in dict.fromkeys(reason[:2] for reason in judgement.reasons):
        counts[code] += 1
        if counts[code] <= limits.MAX_REASONS_PER_CODE:
            listed.append({"code": code, "seq": seq})
    return listed


def seal_run(folder: RunFolder, journal: Journal, key: Ed25519PrivateKey) -> Facts:
    """End a journal and sign its verdict. The outcome comes from the file, read back as a verifier would read it."""
    try:
        journal.sync()
        reader = JournalReader(folder.journal)
        facts = gather_facts(reader)
        journal.append(RunEnd(outcome=judge(facts).outcome))
        journal.sync()
        for entry in reader:
            facts.add(entry)
        if reader.head != journal.head or reader.torn_bytes:
            raise VerificationError("the journal on disk is not the one that was written")
        write_verdict(folder, facts, reader, key)
    except (OSError, VerificationError) as error:
        raise RecordingFailed(f"cannot sign the verdict of run {folder.path.name}: {error}") from None
    return facts


def write_verdict(folder: RunFolder, facts: Facts, journal: JournalReader, key: Ed25519PrivateKey) -> None:
    """Write the verdict of a run whose journal has ended."""
    (folder.path / RESERVE).unlink(missing_ok=True)
    write_file(folder.verdict, sign_envelope(canonical(verdict_statement(facts, judge(facts), journal)), key))


def read_verdict(folder: RunFolder) -> bytes:
    return read_file(folder.verdict, limits.MAX_VERDICT_BYTES)


def read_attachment(path: Path, max_bytes: int) -> bytes | None:
    """Read a run's time stamp or acceptance, or return None if it has none."""
    try:
        return read_file(path, max_bytes)
    except FileNotFoundError:
        return None
    except OSError as error:
        raise CannotDecide(f"cannot read {path}: {error.strerror}") from None
