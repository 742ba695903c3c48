"""Verifying a run. Each step raises; only a record that passes them all is returned."""

from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import Any

import orjson
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from .. import maxima, text
from ..durable import read_file
from ..errors import Altered, CannotDecide, RequirementNotMet, UsageError
from ..home import Home, RunFolder
from ..journal.chain import FORMAT
from ..journal.reader import Reader
from ..journal.values import Json
from ..outcome.facts import MALFORMED, Facts, gather
from ..outcome.rules import OUTCOMES, judge
from . import envelope, keys
from .statement import PREDICATE_TYPE, STATEMENT_TYPE, statement


@dataclass(frozen=True)
class Verified:
    """An authentic record. `predicate` is what was signed."""

    run: str
    outcome: str
    exit_code: int
    path: Path
    keyid: str
    predicate: dict[str, Any]

    @property
    def passed(self) -> bool:
        return self.outcome == "passed"


def trusted_key(given: Path | bytes | None, home: Home) -> Ed25519PublicKey | None:
    """The key that the caller gave, else the local one; never one that came with a record."""
    if given is not None:
        return keys.read_public_key(given)
    return keys.own_key(home).public_key() if home.key.exists() else None


def verify(folder: RunFolder, trusted: Ed25519PublicKey | None) -> Verified:
    # 1. There is a verdict.
    if not folder.verdict.exists():
        raise CannotDecide(_why_unsealed(folder))

    # 2. The trusted key signed it.
    if trusted is None:
        raise CannotDecide("there is no key here to trust. Pass the signer's public key with --key.")
    try:
        saved = read_file(folder.verdict, maxima.VERDICT_BYTES)
    except OSError as error:
        raise CannotDecide(f"cannot read {folder.verdict}: {error.strerror}") from None
    signed = _statement(envelope.unseal(saved, trusted))

    # 3. The journal is whole, chained, and the one that was signed.
    journal = Reader(folder.journal)
    try:
        facts = gather(journal)
    except (CannotDecide, FileNotFoundError):
        raise Altered("the journal was altered: it is missing, or not the one that was signed") from None
    except OSError as error:
        raise CannotDecide(f"cannot read {folder.journal}: {error.strerror}") from None
    try:
        if journal.torn_bytes or journal.digest.hexdigest() != signed["subject"][0]["digest"]["sha256"]:
            counts = f"it has {journal.entries:,} entries, of {signed['predicate']['journal']['entries']:,} signed"
            raise Altered(f"the journal was altered: it is not the one that was signed ({counts})")

        # 4. What was signed follows from that journal.
        judgement = judge(facts)
        derived = statement(facts, judgement, journal)
        differing = [key for key, value in derived["predicate"].items() if signed["predicate"][key] != value]
        if facts.end is not facts.last or facts.last.data["outcome"] != judgement.outcome:
            differing.append("run.end")
        if signed["subject"] != derived["subject"]:
            differing.append("subject")
        if differing:
            raise Altered(f"the verdict does not follow from its journal; it differs in {text.some(differing)}")

        # 5. Output that lies beside it is what was kept.
        _check_output(folder, facts)
    except MALFORMED:
        raise Altered("the verdict does not follow from its journal, which lacks what a run records") from None
    return Verified(
        facts.run,
        judgement.outcome,
        judgement.exit_code,
        folder.path,
        keys.key_id(trusted),
        signed["predicate"],
    )


def parse_requirement(outcome: str) -> str:
    wanted = outcome.strip().lower()
    if wanted not in OUTCOMES:
        hint = text.did_you_mean(wanted, OUTCOMES) or f". Choose from {', '.join(OUTCOMES)}."
        raise UsageError(f'--require: "{outcome}" is not an outcome{hint}')
    return wanted


def require(verified: Verified, outcome: str) -> None:
    if verified.outcome != outcome:
        raise RequirementNotMet(f"the record is authentic, but its outcome is {verified.outcome}, not {outcome}")


def _why_unsealed(folder: RunFolder) -> str:
    journal = Reader(folder.journal)
    try:
        gather(journal)
    except OSError as error:
        return f"cannot read {folder.journal}: {error.strerror}"
    torn = f", then a torn tail of {text.count(journal.torn_bytes, 'byte')}" if journal.torn_bytes else ""
    return (
        "the run is not sealed: it is still going, or its supervisor died. "
        f"Its journal has an unbroken chain of {journal.entries:,} entries{torn}."
    )


def _statement(payload: bytes) -> Json:
    try:
        signed: Json = orjson.loads(payload)
        known = (signed["_type"], signed["predicateType"]) == (STATEMENT_TYPE, PREDICATE_TYPE)
        if known and signed["predicate"]["format"] <= FORMAT:
            return signed
    except MALFORMED:
        pass
    raise CannotDecide("the verdict is signed, but in a newer or unknown format. Upgrade supervisor.")


def _check_output(folder: RunFolder, facts: Facts) -> None:
    for entry in filter(None, [facts.agent, *facts.checks]):
        for part in entry.data["output"]["parts"] if entry.data["output"] else ():
            try:
                kept = read_file(folder.path / Path(part["name"]).name, maxima.OUTPUT_PART_BYTES)
            except (FileNotFoundError, PermissionError):
                continue  # A record may be handed on without its output.
            except OSError:
                kept = b""
            if sha256(kept).hexdigest() != part["sha256"]:
                raise Altered(f"the kept output was altered: {part['name']} does not match the journal")
