"""Fuzz targets for records that may come from anyone: journals, receipts and exports."""

import base64
import contextlib
import io
import json
import os
import random
import shutil
import zipfile
import zlib
from collections.abc import Iterator
from functools import cached_property
from hashlib import sha256
from pathlib import Path
from typing import Any

from cryptography.hazmat.primitives.serialization import load_pem_private_key
from target import ByteMutator, JsonTarget, Target, mutate_json, mutate_lines, run_command, scratch_folder

from supervisor.errors import Altered, CannotDecide
from supervisor.journal import chain
from supervisor.journal.reader import JournalReader
from supervisor.journal.values import canonical
from supervisor.state_dir import JOURNAL, VERDICT
from supervisor.verdict import sign

READERS = [
    *(["verify", "--deep"], ["verify", "--json"], ["show"], ["show", "--json"], ["diff"], ["diff", "--at", "12"]),
    *(["replay"], ["replay", "--all"], ["replay", "--json"], ["logs"], ["logs", "--check", "tests"], ["lanes"]),
    *(["report", "-o", "-"], ["report", "--format", "markdown"], ["replay", "--at", "end", "--to", "TREE"]),
    *(["audit"], ["audit", "--json"], ["receipt", "-o", "TREE"], ["export", "-o", "TREE"]),
]


def run_readers(record: Path, data: bytes, scratch: Path) -> None:
    """Run four of the commands that read a record, chosen by the input's hash. Running all would be too slow."""
    (scratch / "built").mkdir()
    for name, *flags in random.Random(zlib.crc32(data)).sample(READERS, 4):
        with scratch_folder(scratch / "built") as built:
            run_command(name, record, *(built / "tree" if flag == "TREE" else flag for flag in flags))
            beside = [name for name in os.listdir(built) if name != "tree" and not name.startswith("supervisor-")]
            assert not beside, f"{name} wrote {beside} beside its target"


class JournalTarget(Target):
    """The entries that are read as valid are always a prefix of the original journal."""

    def seeds(self) -> Iterator[bytes]:
        yield self._original
        yield self._original[: self._original.index(b"\n") + 1]

    @cached_property
    def _original(self) -> bytes:
        return (self.sample.run / JOURNAL).read_bytes()

    def mutate(self, data: bytes, rng: random.Random, mutate_bytes: ByteMutator) -> bytes:
        return mutate_bytes(data) if rng.random() < 0.7 else mutate_lines(data, rng, mutate_bytes)

    def check(self, data: bytes) -> None:
        path = self.sample.scratch / JOURNAL
        path.write_bytes(data)
        reader = JournalReader(path)
        with contextlib.suppress(Altered, CannotDecide):
            for _ in reader.raw_entries():
                pass
        reader.next_line_has_unwritten_block()
        # A corpus saved by an earlier fuzzing run starts with other entries.
        if reader.entries and data[:1000] == self._original[:1000]:
            assert self._original.startswith(data[: reader.whole_bytes])


class ForgeryTarget(JsonTarget):
    """No command crashes on a run whose entries and statement were changed, then chained and signed again."""

    def seeds(self) -> Iterator[bytes]:
        entries = [[entry.type, entry.time, entry.raw] for entry in JournalReader(self.sample.run / JOURNAL)]
        # Otherwise most mutations would hit the long lists of variables and hidden paths.
        entries[0][2]["policy"]["sandbox"] |= {"env": [], "hide": [], "hooks": [], "caches": []}
        statement = json.loads(sign.parse_envelope((self.sample.run / VERDICT).read_bytes())[0])
        yield json.dumps({"entries": entries, "statement": statement}).encode()

    def check(self, data: bytes) -> None:
        try:
            journal, verdict = self._forge(json.loads(data))
        except (ValueError, TypeError, LookupError, RecursionError):
            return
        with self.scratch() as scratch:
            folder = Path(shutil.copytree(self.sample.run, scratch / "run"))
            (folder / JOURNAL).write_bytes(journal)
            (folder / VERDICT).write_bytes(verdict)
            run_readers(folder, data, scratch)

    def _forge(self, given: Any) -> tuple[bytes, bytes]:
        head, salt, lines = chain.GENESIS, "0" * 32, []
        for seq, (type, time, data) in enumerate(given["entries"]):
            head = chain.entry_hash(chain.fingerprint(salt, canonical(data)), head, seq, time, type)
            lines.append(chain.format_line(canonical(data), head, salt, seq, time, type))
            if type == "contract.declare":
                given["statement"]["predicate"]["contract"] = chain.fingerprint(salt, canonical(data))
        given["statement"]["subject"][0]["digest"]["sha256"] = sha256(b"".join(lines)).hexdigest()
        given["statement"]["predicate"]["journal"] = {"head": head, "entries": len(lines)}
        key: Any = load_pem_private_key((self.sample.state / "key.pem").read_bytes(), None)
        return b"".join(lines), sign.sign_envelope(canonical(given["statement"]), key)


class _SignedTarget(Target):
    @cached_property
    def _predicate(self) -> Any:
        verdict = json.loads((self.sample.run / VERDICT).read_bytes())
        return json.loads(base64.b64decode(verdict["payload"]))["predicate"]

    def verifies(self, path: Path) -> bool:
        """Return whether `verify` accepts a file. If it does, assert that it reports what was really signed."""
        code, output = run_command("verify", path, "--json")
        assert code or self._predicate.items() <= json.loads(output).items()
        return not code


class ReceiptTarget(_SignedTarget, JsonTarget):
    def seeds(self) -> Iterator[bytes]:
        return (path.read_bytes() for path in self.sample.receipts)

    def check(self, data: bytes) -> None:
        with self.scratch() as scratch:
            (path := scratch / "receipt.json").write_bytes(data)
            if self.verifies(path):
                run_command("verify", path)
            run_command("show", path)


class ExportTarget(_SignedTarget):
    def seeds(self) -> Iterator[bytes]:
        yield self.sample.export.read_bytes()

    def mutate(self, data: bytes, rng: random.Random, mutate_bytes: ByteMutator) -> bytes:
        """Often mutate one member and repack, since the zip checksum rejects almost any change to the raw bytes."""
        with contextlib.suppress(Exception), zipfile.ZipFile(io.BytesIO(data)) as archive:
            members = {name: archive.open(name).read(1 << 20) for name in archive.namelist()}
            if rng.random() < 0.6:
                name = rng.choice(list(members))
                content = members[name]
                members[name] = (
                    mutate_json(content, rng, mutate_bytes) if name.endswith(".json") else mutate_bytes(content)
                )
                with zipfile.ZipFile(packed := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as changed:
                    for name, content in members.items():
                        changed.writestr(name, content)
                return packed.getvalue()
        # A zip file's directory is at its end.
        cut = rng.choice([0, max(len(data) - 400, 0)])
        return data[:cut] + mutate_bytes(data[cut:])

    def check(self, data: bytes) -> None:
        with self.scratch() as scratch:
            (path := scratch / "run.zip").write_bytes(data)
            self.verifies(path)
            run_readers(path, data, scratch)
