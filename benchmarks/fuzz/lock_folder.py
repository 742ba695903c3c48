"""Fuzz targets for the lock folder, whose files any user of the machine may write."""

import contextlib
import json
import os
import time
from collections.abc import Iterator
from dataclasses import asdict
from unittest import mock

from target import JsonTarget, Target, run_command

from supervisor.holds.ledger import ledger_folder
from supervisor.holds.lockfile import HolderLabel
from supervisor.holds.shares import read_shares
from supervisor.locking import lock

GPU = "GPU-a0000000-0000-0000-0000-000000000000"
FILES = {
    "label": "card.lock",
    "card": f"{GPU}.lock",
    "share": f"{GPU}.1024.{'0' * 16}.share",
    "ticket": f"{'0' * 20}-{'0' * 8}.wait",
    "backlog": f"{'0' * 16}.backlog",
}


class HoldsTarget(JsonTarget):
    """Whatever the labels, shares, tickets and backlogs say, `holds` works and shows a locked resource as held."""

    def seeds(self) -> Iterator[bytes]:
        label = asdict(HolderLabel.for_this_process("ada", "training", "a-run", 60))
        label |= {"idle_since": label["since"], "sandbox_pid": 1}
        ticket = {"named": ["card"], "count": 1, "among": [GPU], "gpu_memory": 1024, "inherited": ["port"]}
        backlog = {"run": "another", "gpus": "all", "gpu": ["0"], "resources": ["card"], "gpu_memory": 1024}
        files = dict.fromkeys(FILES, label) | {"ticket": label | ticket, "backlog": label | backlog}
        yield json.dumps(files).encode()

    def check(self, data: bytes) -> None:
        try:
            contents = {kind: json.dumps(json.loads(data)[kind]).encode() for kind in FILES}
        except (ValueError, TypeError, LookupError, RecursionError):
            contents = dict.fromkeys(FILES, data)
        contents["ticket"] = b"%020d\n" % time.monotonic_ns() + contents["ticket"]
        with self.scratch() as folder, contextlib.ExitStack() as stack:
            stack.enter_context(mock.patch.dict(os.environ, SUPERVISOR_LOCK_DIR=str(folder)))
            for kind, name in FILES.items():
                (file := stack.enter_context(open(folder / name, "wb", 0))).write(contents[kind])
                lock(file.fileno())
            assert run_command("holds")[0] == 0
            rows = json.loads(run_command("holds", "--json")[1])["resources"]
            assert [row["state"] for row in rows if row["resource"] == "card"] == ["held"]
            (share,) = read_shares(folder, GPU)
            assert share.memory == 1024 and share.label.describe().isprintable()


class LedgerTarget(Target):
    """`usage` works on any file, and never shows negative hours, or more idle ones than were held."""

    def seeds(self) -> Iterator[bytes]:
        yield b"\n%013d %013d %013d %013d" % (1000 * (time.time() - 3600), 60_000, 120_000, 1000) * 2

    def check(self, data: bytes) -> None:
        with self.scratch() as folder, mock.patch.dict(os.environ, SUPERVISOR_LOCK_DIR=str(folder)):
            ledger_folder(folder).mkdir()
            (path := ledger_folder(folder) / "2026-01.00000000.usage").write_bytes(data)
            path.chmod(0o644)
            assert run_command("usage")[0] == 0
            for user in json.loads(run_command("usage", "--json")[1])["users"]:
                assert 0 <= user["idle_hours"] <= user["gpu_hours"]
