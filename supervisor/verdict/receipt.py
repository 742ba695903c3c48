"""Receipts: a verdict and its journal's hash chain, with the content of only those entries that were chosen.

There are three formats: ours, a Sigstore bundle, and that of verify-proof. A verify-proof chain has no signature, so
when we write one we embed the verdict and our own chain.
"""

import base64
import json
import os
import re
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import Any, BinaryIO

from .. import limits, text
from ..errors import Altered, CannotDecide, UsageError
from ..fs import open_regular, read_file
from ..journal import chain
from ..journal.chain import RawEntry
from ..journal.reader import JournalReader
from ..journal.values import MAX_JSON_VALUES, Json, canonical, loads
from ..outcome.facts import MALFORMED
from ..state_dir import RunFolder
from . import sign
from .acceptance import parse_acceptance, read_acceptance_file
from .timestamp import read_stamp_file

FORMAT = "supervisor-receipt/1"
BUNDLE_TYPE = "application/vnd.dev.sigstore.bundle.v0.3+json"
VERIFY_PROOF_FORMAT = "proofledger-agent-run-receipt/1"
STEP_TYPES = ("prompt", "tool_call", "tool_result", "output", "note")
STEP_TYPE_OF = {"run.start": "prompt", "command.start": "tool_call", "command.exit": "tool_result", "run.end": "output"}
_DIGEST = re.compile(r"[0-9a-f]{64}")


@dataclass(frozen=True)
class Receipt:
    """A receipt as read from a file. Nothing in it has been verified."""

    path: Path
    kind: str  # receipt, verify-proof or bundle
    verdict: bytes | None  # None in a verify-proof receipt that did not come from us.
    stamp: bytes | None
    entries: Iterable[Json] | None  # None in a bundle.
    acceptance: bytes | None = None


def write_receipt(folder: RunFolder, file: BinaryIO, reveal: Container[int]) -> None:
    """Write a receipt in our format, one entry to a line. `reveal` holds the steps whose content is included."""
    head = {"format": FORMAT} | sealed_parts(folder)
    file.write(canonical(head)[:-1] + b',"entries":[')
    for entry in (reader := JournalReader(folder.journal)).raw_entries():
        revealed = entry.seq in reveal
        content = {"data": entry.data, "salt": reader.salt} if revealed else {"fingerprint": entry.fingerprint}
        line = canonical({"hash": entry.hash, "seq": entry.seq, "time": entry.time, "type": entry.type} | content)
        file.write((b",\n" if entry.seq else b"\n") + line)
    file.write(b"\n]}\n")


def sealed_parts(folder: RunFolder) -> Json:
    """Return a run's verdict, time stamp and acceptance, as a receipt holds them."""
    stamp = read_stamp_file(folder)
    verdict = sign.read_verdict(folder)
    sign.parse_envelope(verdict)
    parts = {"verdict": sign.as_json(verdict), "stamp": stamp and base64.b64encode(stamp).decode()}
    if (acceptance := read_acceptance_file(folder)) is not None:
        parse_acceptance(acceptance, verdict)
        parts["acceptance"] = sign.as_json(acceptance)
    return parts


def encode_sigstore_bundle(folder: RunFolder) -> bytes:
    """Return the verdict as a Sigstore bundle, which has no place for an acceptance."""
    parts = sealed_parts(folder)
    # cosign ignores a signature whose keyid it did not compute itself, so the id goes into the hint.
    material: Json = {"publicKey": {"hint": parts["verdict"]["signatures"][0].pop("keyid")}}
    if parts["stamp"]:
        material["timestampVerificationData"] = {"rfc3161Timestamps": [{"signedTimestamp": parts["stamp"]}]}
    document = {"mediaType": BUNDLE_TYPE, "verificationMaterial": material, "dsseEnvelope": parts["verdict"]}
    return canonical(document) + b"\n"


def read_receipt(path: Path) -> Receipt:
    try:
        document = _load_json(path)
        format = str(document.get("format") or document["mediaType"])
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except MALFORMED:
        raise _unreadable_error(path) from None
    try:
        if format == FORMAT:
            return _make_receipt(path, "receipt", document, document["entries"])
        if format == VERIFY_PROOF_FORMAT:
            _check_step_chain(document)
            if isinstance(agent := document.get("agent"), dict) and (embedded := agent.get("supervisor")):
                return _make_receipt(path, "verify-proof", embedded, _entries_from_steps(document))
            return Receipt(path, "verify-proof", None, None, document["steps"])
        if format == BUNDLE_TYPE:
            document["dsseEnvelope"]["signatures"][0]["keyid"] = document["verificationMaterial"]["publicKey"]["hint"]
            stamps = document["verificationMaterial"].get("timestampVerificationData", {}).get("rfc3161Timestamps")
            parts = {"verdict": document["dsseEnvelope"], "stamp": stamps[0]["signedTimestamp"] if stamps else None}
            return _make_receipt(path, "bundle", parts, None)
    except MALFORMED:
        raise Altered(f"the receipt was altered: required fields of {path} are missing or invalid") from None
    raise CannotDecide(
        f'{path} has the format "{text.shorten(format, 60)}", which is newer or unknown', hint="Upgrade supervisor."
    )


def _make_receipt(path: Path, kind: str, parts: Json, entries: Iterable[Json] | None) -> Receipt:
    if entries is None and kind != "bundle":
        raise ValueError
    stamp = base64.b64decode(parts["stamp"], validate=True) if parts.get("stamp") else None
    acceptance = None if parts.get("acceptance") is None else canonical(parts["acceptance"])
    return Receipt(path, kind, canonical(parts["verdict"]), stamp, entries, acceptance)


def _unreadable_error(path: Path) -> Exception:
    with open(open_regular(path), "rb") as file:
        start = file.read(4096).replace(b"\0", b"")
    if any(marker in start for marker in (b"-receipt/", b'"dsseEnvelope"', b'"payloadType"', b'"verdict"')):
        return Altered(f"{path} is not a complete receipt: it was cut short or altered", hint="Copy it again.")
    return UsageError(f"{path} is not a receipt or an export", hint="Give one of those, a run's id, or a run's folder.")


def _load_json(path: Path) -> Any:
    """Parse a receipt. A large one must be laid out as `write_receipt` does it, and its entries are read lazily."""
    if path.stat().st_size <= limits.MAX_FREE_FORM_RECEIPT_BYTES:
        return loads(text.decode(read_file(path, limits.MAX_FREE_FORM_RECEIPT_BYTES)).encode(), 2 * MAX_JSON_VALUES)
    lines = _read_lines(path)
    return loads(next(lines) + b"]}") | {"entries": (loads(line.removesuffix(b",")) for line in lines if line != b"]}")}


def _read_lines(path: Path) -> Iterator[bytes]:
    with open(open_regular(path), "rb") as file:
        while line := file.readline(limits.MAX_JOURNAL_LINE_BYTES):
            if line := line.removeprefix(b"\xef\xbb\xbf").strip():
                yield line


def check_entries(entries: Iterable[Json]) -> Iterator[tuple[RawEntry, bool]]:
    """Check a receipt's entries against their hash chain. Yield each entry, and whether it is revealed."""
    prev, revealed_bytes, seq = chain.GENESIS, 0, 0
    try:
        for item in entries:
            data, is_revealed = item.get("data", {}), "data" in item or "salt" in item
            time, type = item["time"], item["type"]
            if is_revealed:
                encoded = canonical(item["data"])
                revealed_bytes += len(encoded)
                fingerprint = chain.fingerprint(item["salt"], encoded)
                if not (chain.SALT.fullmatch(item["salt"]) and isinstance(data, dict)):
                    raise ValueError
            else:
                fingerprint = item["fingerprint"]
            if revealed_bytes > limits.MAX_REVEALED_BYTES:
                limit = text.size(limits.MAX_REVEALED_BYTES)
                raise CannotDecide(f"the receipt reveals more than {limit}", hint="Use an export.")
            prev = chain.entry_hash(fingerprint, prev, seq, time, type)
            stated = item["seq"], item.get("hash", prev), item.get("fingerprint", fingerprint)
            if stated != (seq, prev, fingerprint) or not (time.isascii() and type.isascii()):
                raise ValueError
            yield RawEntry(seq, time, type, data, fingerprint, prev), is_revealed
            seq += 1
    except MALFORMED:
        raise Altered(
            f"the receipt was altered: step {seq} does not match its hash or its place in the chain"
        ) from None


def _step_hash(prev: str, step: Json) -> str:
    fields = prev, str(step["index"]), step["type"], step["at"], step["fingerprint"], step.get("label") or ""
    return sha256("\n".join(fields).encode()).hexdigest()


def encode_verify_proof(folder: RunFolder, run: str, sealed: Json, *, keep_secret: bool) -> bytes:
    """Return a receipt in verify-proof's format.

    A step's content is its line of the journal, whose salt keeps it from being guessed even with the secret.
    """
    secret = os.urandom(32)
    head = start = sha256(secret).hexdigest()
    steps: list[Json] = []
    for entry in (reader := JournalReader(folder.journal)).raw_entries():
        line = chain.format_line(canonical(entry.data), entry.hash, reader.salt, entry.seq, entry.time, entry.type)
        step = {
            "index": entry.seq,
            "type": STEP_TYPE_OF.get(entry.type, "note"),
            "at": entry.time,
            "fingerprint": sha256(secret + line).hexdigest(),
            "label": f"{entry.type} {entry.fingerprint}",
        }
        steps.append(step)
        head = _step_hash(head, step)
    receipt = {
        "format": VERIFY_PROOF_FORMAT,
        "run_id": run,
        "started_at": steps[0]["at"][:19] + "Z",
        "finished_at": steps[-1]["at"][:19] + "Z",
        "agent": {"name": "supervisor", "supervisor": sealed},
        **({"secret": secret.hex()} if keep_secret else {}),
        "chain_start": start,
        "steps": steps,
        "chain_head": head,
        "proof": None,
    }
    return json.dumps(receipt, indent=2).encode() + b"\n"


def _check_step_chain(receipt: Json) -> None:
    head, secret = receipt["chain_start"], receipt.get("secret")
    if not _DIGEST.fullmatch(head) or not isinstance(receipt["steps"], list):
        raise ValueError
    if secret is not None and sha256(bytes.fromhex(secret)).hexdigest() != head:
        raise Altered("the receipt was altered: its secret is not the one that starts its chain")
    for index, step in enumerate(receipt["steps"]):
        in_place = type(step["index"]) is int and step["index"] == index
        if not in_place or step["type"] not in STEP_TYPES or not _DIGEST.fullmatch(step["fingerprint"]):
            raise Altered(f"the receipt was altered: step {index} is out of order or invalid")
        head = _step_hash(head, step)
    if head != receipt["chain_head"]:
        raise Altered("the receipt was altered: its steps do not lead to its chain_head")


def _entries_from_steps(receipt: Json) -> Iterator[Json]:
    """Yield our own entries from the labels of a verify-proof receipt's steps."""
    for step in receipt["steps"]:
        type, _, fingerprint = step["label"].rpartition(" ")
        if step["type"] != STEP_TYPE_OF.get(type, "note"):
            raise ValueError
        yield {"seq": step["index"], "time": step["at"], "type": type, "fingerprint": fingerprint}
