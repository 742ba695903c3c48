"""The receipts of verify-proof. Their chain has no signature, so ours carry the verdict and our own chain along."""

import json
import os
import re
from collections.abc import Iterator
from hashlib import sha256

from ..errors import Altered
from ..home import RunFolder
from ..journal import chain
from ..journal.reader import Reader
from ..journal.values import Json, canonical

FORMAT = "proofledger-agent-run-receipt/1"
STEP_TYPES = ("prompt", "tool_call", "tool_result", "output", "note")
OUR_TYPES = {"run.start": "prompt", "command.start": "tool_call", "command.exit": "tool_result", "run.end": "output"}
_HEX = re.compile(r"[0-9a-f]{64}")


def _link(prev: str, step: Json) -> str:
    fields = prev, str(step["index"]), step["type"], step["at"], step["fingerprint"], step.get("label") or ""
    return sha256("\n".join(fields).encode()).hexdigest()


def encode(folder: RunFolder, run: str, sealed: Json, *, keep_secret: bool) -> bytes:
    """A step's content is its line of the journal, whose salt keeps it from being guessed even with the secret."""
    secret = os.urandom(32)
    head = start = sha256(secret).hexdigest()
    steps: list[Json] = []
    for entry in (reader := Reader(folder.journal)):
        line = chain.line(canonical(entry.data), entry.hash, reader.salt, entry.seq, entry.time, entry.type)
        step = {
            "index": entry.seq,
            "type": OUR_TYPES.get(entry.type, "note"),
            "at": entry.time,
            "fingerprint": sha256(secret + line).hexdigest(),
            "label": f"{entry.type} {entry.fingerprint}",
        }
        steps.append(step)
        head = _link(head, step)
    receipt = {
        "format": FORMAT,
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


def check_chain(receipt: Json) -> None:
    head, secret = receipt["chain_start"], receipt.get("secret")
    if not _HEX.fullmatch(head) or not isinstance(receipt["steps"], list):
        raise ValueError
    if secret is not None and sha256(bytes.fromhex(secret)).hexdigest() != head:
        raise Altered("the receipt was altered: its secret is not the one that starts its chain")
    for index, step in enumerate(receipt["steps"]):
        in_place = type(step["index"]) is int and step["index"] == index
        if not in_place or step["type"] not in STEP_TYPES or not _HEX.fullmatch(step["fingerprint"]):
            raise Altered(f"the receipt was altered: step {index} is out of place or is no step")
        head = _link(head, step)
    if head != receipt["chain_head"]:
        raise Altered("the receipt was altered: its steps do not lead to its chain_head")


def our_parts(receipt: Json) -> Json | None:
    agent = receipt.get("agent")
    return agent.get("supervisor") if isinstance(agent, dict) else None


def our_entries(receipt: Json) -> Iterator[Json]:
    for step in receipt["steps"]:
        type, _, fingerprint = step["label"].rpartition(" ")
        if step["type"] != OUR_TYPES.get(type, "note"):
            raise ValueError
        yield {"seq": step["index"], "time": step["at"], "type": type, "fingerprint": fingerprint}
