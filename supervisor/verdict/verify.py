"""Verifying a record: first that it is authentic, and then that it meets the caller's requirements."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from hashlib import sha256
from pathlib import Path
from typing import Any

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from .. import limits, text
from ..errors import Altered, CannotDecide, RequirementNotMet, VerificationError
from ..fs import read_file
from ..journal.chain import FORMAT, RawEntry
from ..journal.entries import OutputDigest
from ..journal.reader import JournalReader
from ..journal.values import Json, from_name, loads, parse_timestamp
from ..outcome.facts import MALFORMED, EarlierAttempt, Facts, gather_facts
from ..outcome.rules import judge
from ..state_dir import RunFolder, StateDir
from ..store.reader import StoreCheck
from . import sign
from .acceptance import Acceptance, read_acceptance_file, verify_acceptance
from .commit import CommitComparison
from .receipt import Receipt, check_entries
from .timestamp import Stamp, read_stamp_file, verify_stamp

NO_KEY, NO_KEY_HINT = "this machine has no key to verify with", "Pass the signer's public key with --key."
_POLICY_FILE = re.compile(r"/(?:[^*?\[\\]|\\.)+\.toml")  # A `protect` pattern that names one TOML file exactly.


@dataclass(frozen=True)
class Verified:
    """An authentic record. `predicate` is what was signed."""

    run: str
    outcome: str
    exit_code: int | None  # Of the run. None for a receipt.
    path: Path
    keyid: str
    predicate: dict[str, Any]
    form: str = "journal"  # Or receipt, verify-proof or bundle, from which the outcome cannot be derived again.
    checked: int = 0  # How many entries were checked.
    ended: str | None = None
    stamp: Stamp | None = None
    contract: Json | None = None
    revealed: tuple[RawEntry, ...] = ()
    torn: bool = False  # Its supervisor died in the middle of a write.
    acceptance: Acceptance | None = None  # Only of a review.

    @property
    def passed(self) -> bool:
        """Whether it passed, or is a review that was accepted."""
        return self.outcome == "passed" or self.acceptance is not None

    @property
    def anchored_after(self) -> float | None:
        """Seconds from the run's end to its time stamp. A stamp may give whole seconds only."""
        if self.stamp is None or self.ended is None:
            return None
        delay = self.stamp.time.timestamp() - parse_timestamp(self.ended)
        return 0.0 if -1 < delay < 0 else round(delay, 3)


def trusted_key(given: Path | bytes | None, home: StateDir) -> Ed25519PublicKey | None:
    """Return the key that the caller gave, or else the local one. A key that came with a record is never used."""
    if given is not None:
        return sign.read_public_key(given)
    return sign.load_signing_key(home).public_key() if home.key.exists() else None


def verify_run(
    folder: RunFolder,
    trusted: Ed25519PublicKey | None,
    roots: Path | None = None,
    *,
    read: tuple[JournalReader, Facts] | None = None,
) -> Verified:
    """Verify a run's folder, or raise. `read` is the journal as the caller has already read it, to verify just that."""
    # 1. There is a verdict.
    if not folder.verdict.exists():
        raise CannotDecide(_explain_unsealed(folder))

    # 2. The trusted key signed it.
    if trusted is None:
        raise CannotDecide(NO_KEY, hint=NO_KEY_HINT)
    try:
        verdict = sign.read_verdict(folder)
    except OSError as error:
        raise CannotDecide(f"cannot read {folder.verdict}: {error.strerror}") from None
    signed = _parse_statement(sign.verify_envelope(verdict, trusted))

    # 3. The journal is whole, chained, and the one that was signed.
    try:
        journal, facts = read or (reader := JournalReader(folder.journal), gather_facts(reader))
    except (CannotDecide, FileNotFoundError):
        raise Altered("the journal was altered: it is missing, or not the one that was signed") from None
    except OSError as error:
        raise CannotDecide(f"cannot read {folder.journal}: {error.strerror}") from None
    try:
        if journal.torn_bytes or journal.digest.hexdigest() != signed["subject"][0]["digest"]["sha256"]:
            counts = (
                f"it has {journal.entries:,} entries, and {signed['predicate']['journal']['entries']:,} were signed"
            )
            raise Altered(f"the journal was altered: it is not the one that was signed ({counts})")

        # 4. What was signed follows from that journal.
        judgement = judge(facts)
        derived = sign.verdict_statement(facts, judgement, journal)
        differing = [key for key, value in derived["predicate"].items() if signed["predicate"][key] != value]
        if facts.end is None or facts.end is not facts.last or facts.end.data.outcome != judgement.outcome:
            differing.append("run.end")
        if signed["subject"] != derived["subject"]:
            differing.append("subject")
        if differing:
            raise Altered(f"the verdict does not match its journal; it differs in {text.join_first(differing)}")

        # 5. The output files in the folder match their digests in the journal.
        check_output(folder, facts)
        parse_timestamp(facts.last.time)
    except MALFORMED:
        raise Altered(
            "the verdict does not match its journal, in which required fields are missing or invalid"
        ) from None

    # 6. Any time stamp was made for this signature, and any acceptance for this verdict.
    stamp, keyid = read_stamp_file(folder), sign.key_id(trusted)
    return Verified(
        facts.run,
        judgement.outcome,
        judgement.exit_code,
        folder.path,
        keyid,
        signed["predicate"],
        checked=journal.entries,
        torn=any(gap.data.what == "torn-tail" for gap in facts.gaps),
        ended=facts.last.time,
        stamp=None if stamp is None else verify_stamp(stamp, sign.signature(verdict, keyid), roots),
        contract=facts.contract.raw if facts.contract else None,
        acceptance=_verify_saved_acceptance(folder, verdict, trusted),
    )


def verify_receipt(receipt: Receipt, trusted: Ed25519PublicKey | None, roots: Path | None = None) -> Verified:
    """Verify a receipt or a bundle, or raise. Without the journal, the outcome cannot be derived again."""
    # 1. There is a verdict.
    if receipt.verdict is None:
        steps = text.count(len(list(receipt.entries or ())), "step")
        raise CannotDecide(
            f"the chain is intact over its {steps}, but this verify-proof receipt has no signature, "
            "so anyone could have written it."
        )

    # 2. The trusted key signed it.
    if trusted is None:
        raise CannotDecide(NO_KEY, hint=NO_KEY_HINT)
    predicate = _parse_statement(sign.verify_envelope(receipt.verdict, trusted))["predicate"]

    # 3. The entries are chained, and lead to the head that was signed.
    last, revealed = None, []
    for last, is_revealed in check_entries(receipt.entries) if receipt.entries is not None else ():
        if is_revealed:
            revealed.append(last)
    try:
        if receipt.entries is not None:
            if last is None or {"head": last.hash, "entries": last.seq + 1} != predicate["journal"]:
                raise Altered("the receipt was altered: its chain is not the one that was signed")
            parse_timestamp(last.time)
        contract = next((entry.data for entry in revealed if entry.fingerprint == predicate["contract"]), None)
        run, outcome, _ = str(predicate["run"]), str(predicate["outcome"]), int(predicate["journal"]["entries"])
    except MALFORMED:
        raise Altered("the verdict is signed, but required fields are missing or invalid") from None

    # 4. Any time stamp was made for this signature, and any acceptance for this verdict.
    keyid = sign.key_id(trusted)
    stamp = verify_stamp(receipt.stamp, sign.signature(receipt.verdict, keyid), roots) if receipt.stamp else None
    return Verified(
        run,
        outcome,
        None,
        receipt.path,
        keyid,
        predicate,
        form=receipt.kind,
        checked=last.seq + 1 if last else 0,
        ended=last.time if last else None,
        stamp=stamp,
        contract=contract,
        revealed=tuple(revealed),
        acceptance=verify_acceptance(receipt.acceptance, receipt.verdict, trusted),
    )


def unverified_predicate(verdict: bytes) -> Json:
    predicate: Json = _parse_statement(sign.parse_envelope(verdict)[0])["predicate"]
    return predicate


def is_own_run(folder: RunFolder | None, home: StateDir) -> bool:
    """Return whether this user's supervisor wrote the journal, so that its paths and its policy can be trusted."""
    if folder is None or folder.path.parent != home.runs:
        return folder is not None and folder.path.parent == home.undos
    if folder.path.name in home.local_unsealed_ids():
        return True
    try:
        verify_run(folder, trusted_key(None, home))
    except VerificationError:
        return False
    return True


def _explain_unsealed(folder: RunFolder) -> str:
    journal = JournalReader(folder.journal)
    try:
        gather_facts(journal)
    except OSError as error:
        return f"cannot read {folder.journal}: {error.strerror}"
    torn = (
        f", followed by an incomplete entry of {text.count(journal.torn_bytes, 'byte')}" if journal.torn_bytes else ""
    )
    return (
        "the run has no verdict yet: it is still going, or its supervisor process died. Its journal has an unbroken "
        f"chain of {journal.entries:,} entries{torn}. On the run's own host, use: supervisor wait {folder.path.name}"
    )


def _parse_statement(payload: bytes) -> Json:
    try:
        signed: Json = loads(payload)
        known = (signed["_type"], signed["predicateType"]) == (sign.STATEMENT_TYPE, sign.PREDICATE_TYPE)
        if known and signed["predicate"]["format"] <= FORMAT:
            return signed
    except MALFORMED:
        pass
    raise CannotDecide("the verdict is in a newer or unknown format", hint="Upgrade supervisor.")


def _verify_saved_acceptance(folder: RunFolder, verdict: bytes, trusted: Ed25519PublicKey) -> Acceptance | None:
    try:
        return verify_acceptance(read_acceptance_file(folder), verdict, trusted)
    except Altered as error:
        if folder.source:
            raise
        raise Altered(f"{error}", hint=f"To verify the run without it, remove {folder.acceptance}") from None


def check_output(folder: RunFolder, facts: Facts, log: str = "") -> None:
    """Raise unless a run's output files, or only the parts of one `log`, match their digests in the journal."""
    parts = (part for output in _output_digests(facts) if output for part in output.parts if part.name.startswith(log))
    for name, digest in dict.fromkeys((part.name, part.sha256) for part in parts):
        try:
            content = read_file(folder.path / Path(name).name, limits.MAX_OUTPUT_PART_BYTES)
        except (FileNotFoundError, PermissionError):
            continue  # A record may be shared without its output.
        except OSError:
            content = b""
        if sha256(content).hexdigest() != digest:
            raise Altered(f"the kept output was altered: {name} does not match the journal")


def _output_digests(facts: Facts) -> Iterator[OutputDigest | None]:
    """Yield the digests of every attempt's output: the agent's, the checks' and the feedback for the next attempt."""
    attempts: list[EarlierAttempt | Facts] = [*facts.earlier, facts]
    for attempt in attempts:
        yield attempt.agent.data.output if attempt.agent else None
        for check in attempt.checks:
            yield from (check.data.output, check.data.reruns or None)
    yield from (attempt.next.data.output for attempt in facts.earlier)
    yield from facts.improvement.outputs if facts.improvement else ()


@dataclass
class Verification:
    """An authentic record, and how it meets the caller's requirements. Each `require_*` method checks one."""

    verified: Verified
    unmet: list[str] = field(default_factory=list)
    undecided: list[str] = field(default_factory=list)  # Requirements that this form of record cannot answer.
    contract_matches: bool | None = None
    comparison: CommitComparison | None = None
    depth: StoreCheck | None = None

    def raise_unless_met(self) -> None:
        for problems, error in ((self.unmet, RequirementNotMet), (self.undecided, CannotDecide)):
            if problems:
                raise error(f"the record is authentic, but {'; and '.join(problems)}")

    def require_outcome(self, required: str) -> None:
        verified = self.verified
        if required == verified.outcome or (required == "passed" and verified.passed):
            return
        if (required, verified.outcome) != ("passed", "review"):
            self.unmet.append(f"its outcome is {verified.outcome}, not {required}")
        elif verified.form == "bundle":
            self.undecided.append(
                "its outcome is review, and a Sigstore bundle cannot show that it was accepted. Ask for a receipt"
            )
        else:
            fix = f"The signer can accept it with: supervisor accept {verified.run}"
            self.unmet.append(f"its outcome is review, and nobody has accepted it. {fix}")

    def require_stamp(self, max_delay: float | None) -> None:
        delay = self.verified.anchored_after
        if self.verified.stamp is None:
            self.unmet.append("it has no time stamp")
        elif max_delay is not None and delay is None:
            self.undecided.append("a Sigstore bundle does not say when the run ended. Ask for a receipt")
        elif max_delay is not None and delay is not None and abs(delay) > max_delay:
            when = f"{text.duration(abs(delay))} {'after' if delay > 0 else 'before'} the run's end"
            self.unmet.append(f"its time stamp was made {when}, not within {text.duration(max_delay)}")

    def require_contract(self, required: Json, path: Path) -> None:
        """Check that the run declared the contract `required`, which is from the policy file `path`."""
        declared = self.verified.contract
        if declared is None and self.verified.predicate["contract"] is not None:
            fix = "Ask for one made with --reveal contract.declare"
            self.undecided.append(f"this {self.verified.form} does not reveal its contract. {fix}")
            return
        differing = _differing_keys(required, declared, path) if declared else ["everything"]
        self.contract_matches = not differing
        if differing:
            self.unmet.append(f"its contract differs from {path} in {', '.join(differing)}")

    def require_commit(self, comparison: CommitComparison, uncommitted: list[bytes], folder: Path) -> None:
        """Check that a commit has only files that were judged, and that the agent left none `uncommitted`."""
        self.comparison, commit = comparison, f"commit {comparison.commit[:12]}"
        comparison.uncommitted, comparison.beside = uncommitted, sorted(set(comparison.beside) - set(uncommitted))
        if count := len(uncommitted):
            self.unmet.append(
                f"{commit} lacks {text.count(count, 'file')} that the agent wrote and no .gitignore covers: "
                f"{list_paths(uncommitted)}. Add {'it' if count == 1 else 'them'} with git add, and commit again"
            )
        if wrong := comparison.differing + comparison.absent:
            self.unmet.append(f"{commit} differs from what the run checked, in: {list_paths(wrong)}")
        elif not comparison.files:
            self.unmet.append(f"{commit} has no files in {folder}")
        elif unrecorded := comparison.unrecorded:
            self.undecided.append(f"the run did not record these files of the commit: {list_paths(unrecorded)}")


def list_paths(paths: list[bytes]) -> str:
    return text.join_first([text.shorten(text.printable(path), 80) for path in paths])


def _differing_keys(required: Json, declared: Json, path: Path) -> list[str]:
    """Return the keys in which two contracts differ.

    A run also protects the policy files in its workspace, and lists them last. That only makes it stricter, so it is
    not a difference.
    """

    def added_by_run(line: object) -> bool:
        return isinstance(line, str) and (bool(_POLICY_FILE.fullmatch(line)) or line.endswith(f"/{path.name}"))

    def other_lines(lines: list[object]) -> list[str]:
        return [line for line in dict.fromkeys(map(str, lines)) if not _POLICY_FILE.fullmatch(line)]

    def unmasked(check: Json, wanted: Json) -> Json:
        if check.get("run_sha256") != sha256(from_name(wanted["run"])).hexdigest():
            return check
        return {key: value for key, value in check.items() if key != "run_sha256"} | {"run": wanted["run"]}

    if len(declared["checks"]) == len(required["checks"]):
        declared = declared | {"checks": list(map(unmasked, declared["checks"], required["checks"]))}
    listed = required["protect"]
    protect = [line for line in declared["protect"] if line in listed or not added_by_run(line) or line[0] == "!"]
    if set(map(str, protect)) == set(map(str, listed)) and other_lines(protect) == other_lines(listed):
        declared = declared | {"protect": listed}
    return [key for key in sorted({*required, *declared}) if required.get(key) != declared.get(key)]
