"""Accepting a review: a second signed statement, whose subject is the verdict."""

from dataclasses import asdict, dataclass
from hashlib import sha256

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from .. import limits
from ..errors import Altered, CannotDecide, VerificationError
from ..journal.values import Json, canonical, loads, name_text, parse_timestamp, to_journal_value
from ..outcome.facts import MALFORMED
from ..state_dir import VERDICT, RunFolder
from . import sign

PREDICATE_TYPE = "urn:supervisor:acceptance:v1"


@dataclass(frozen=True)
class Acceptance:
    """Who accepted a review, on which host and when. `time` is in UTC, as in a journal."""

    run: str
    user: str
    host: str
    time: str
    note: str | None

    def __str__(self) -> str:
        when = self.time[:19].replace("T", " ")
        return f"by {self.user} on {self.host} at {when} UTC" + (f": {self.note}" if self.note else "")


def to_json(acceptance: Acceptance | None) -> Json | None:
    return to_journal_value(asdict(acceptance)) if acceptance else None


def _statement(verdict: bytes, acceptance: Acceptance | None = None) -> Json:
    # The digest is of the verdict's payload, which stays the same when a receipt reformats the envelope.
    digest = sha256(sign.parse_envelope(verdict)[0]).hexdigest()
    return sign.make_statement([(VERDICT, digest)], PREDICATE_TYPE, to_json(acceptance))


def sign_acceptance(acceptance: Acceptance, verdict: bytes, key: Ed25519PrivateKey) -> bytes:
    return sign.sign_envelope(canonical(_statement(verdict, acceptance)), key)


def verify_acceptance(envelope: bytes | None, verdict: bytes, trusted: Ed25519PublicKey) -> Acceptance | None:
    """Return the acceptance, if there is one. The key that signed the verdict must have signed it for that verdict."""
    if envelope is None:
        return None
    try:
        sign.verify_envelope(envelope, trusted, "acceptance")
    except CannotDecide:
        raise Altered("the acceptance was not signed by the key that signed the verdict") from None
    return parse_acceptance(envelope, verdict)


def parse_acceptance(envelope: bytes, verdict: bytes) -> Acceptance:
    """Read an acceptance and check that it is for this verdict. No signature is verified."""
    try:
        statement = loads(sign.parse_envelope(envelope, "acceptance")[0])
        if statement["subject"] != _statement(verdict)["subject"]:
            raise Altered("the acceptance was made for another verdict")
        if (statement["_type"], statement["predicateType"]) != (sign.STATEMENT_TYPE, PREDICATE_TYPE):
            raise CannotDecide("the acceptance is in a newer or unknown format", hint="Upgrade supervisor.")
        fields, verdict_fields = statement["predicate"], loads(sign.parse_envelope(verdict)[0])["predicate"]
        if (verdict_fields["run"], verdict_fields["outcome"]) != (fields["run"], "review"):
            raise Altered("the acceptance is not for a review of this run")
        parse_timestamp(fields["time"])
        note = None if fields["note"] is None else name_text(fields["note"])
        return Acceptance(fields["run"], name_text(fields["user"]), name_text(fields["host"]), fields["time"], note)
    except MALFORMED:
        raise Altered("the acceptance was altered: required fields are missing or invalid") from None


def read_acceptance_file(folder: RunFolder) -> bytes | None:
    return sign.read_attachment(folder.acceptance, limits.MAX_ACCEPTANCE_BYTES)


def load_acceptance(folder: RunFolder) -> Acceptance | None:
    """Return a run's acceptance for display, unverified. One that is damaged or misplaced counts as none."""
    try:
        envelope = read_acceptance_file(folder)
        return None if envelope is None else parse_acceptance(envelope, sign.read_verdict(folder))
    except (OSError, VerificationError):
        return None
