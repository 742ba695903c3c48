"""Fuzz targets for the state folder's smaller files, and git's index. The seeds are the fixtures of format 2."""

import contextlib
import json
import os
import shutil
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any
from unittest import mock

from cryptography.hazmat.primitives.serialization import load_pem_private_key
from target import TESTS, JsonTarget, Target, run_command

from supervisor.daemon.queue import JobQueue
from supervisor.errors import UsageError
from supervisor.journal import chain
from supervisor.journal.reader import JournalReader
from supervisor.journal.values import canonical
from supervisor.replay.merge import Conflict, merge_list
from supervisor.replay.transaction import ALL_OR_NOTHING
from supervisor.runner.job import Job
from supervisor.state_dir import RunFolder, StateDir
from supervisor.store.writer import StoreWriter
from supervisor.tree.git_folder import INDEX, STASH, format_items, parse_items, skip_worktree
from supervisor.verdict import sign

SAVED = StateDir(TESTS / "format-2/state")
APPLIED, REVIEW, _ = sorted(SAVED.run_ids())
(UNDO,) = os.listdir(SAVED.undos)
NOT_THE_SEEDS_SHAPE = (ValueError, TypeError, LookupError, AttributeError, RecursionError)


class _StateTarget(JsonTarget):
    @contextlib.contextmanager
    def state(self) -> Iterator[StateDir]:
        """Make a copy of the fixtures the state folder."""
        with self.scratch() as scratch, mock.patch.dict(os.environ, SUPERVISOR_HOME=str(scratch / "state")):
            shutil.copytree(SAVED.path, scratch / "state")
            yield StateDir(scratch / "state")


class AcceptanceTarget(_StateTarget):
    """No command crashes on a signed acceptance, and only one for this verdict makes the review pass."""

    def seeds(self) -> Iterator[bytes]:
        yield sign.parse_envelope(SAVED.run(REVIEW).acceptance.read_bytes())[0]

    def check(self, data: bytes) -> None:
        key: Any = load_pem_private_key(SAVED.key.read_bytes(), None)
        with self.state() as home:
            home.run(REVIEW).acceptance.write_bytes(sign.sign_envelope(data, key))
            if run_command("verify", REVIEW, "--require", "passed")[0] == 0:
                assert json.loads(data)["subject"] == json.loads(next(self.seeds()))["subject"]
            assert run_command("show", REVIEW)[0] == run_command("ps", "--json")[0] == 0


class JobsTarget(_StateTarget):
    """A damaged job is refused, and a damaged note or record of an apply does not break `ps` or `show`."""

    def seeds(self) -> Iterator[bytes]:
        note = json.loads((SAVED.path.parent / "queue/note.json").read_bytes())
        job = JobQueue(SAVED).read_job(note["run"], SAVED.path.parent / "queue/queue.sqlite") or b""
        yield from (json.dumps(note).encode(), job, (SAVED.run(APPLIED).path / "copy.json").read_bytes())

    def check(self, data: bytes) -> None:
        with contextlib.suppress(UsageError):
            Job.decode(data)
        with self.state() as home:
            home.pending.mkdir()
            (folder := home.run(json.loads(next(self.seeds()))["run"])).pending.write_bytes(data)
            (home.run(APPLIED).path / "copy.json").write_bytes(data)
            assert run_command("ps")[0] == run_command("show", APPLIED)[0] == 0
            run_command("show", folder.path.name)


class UndoTarget(_StateTarget):
    """With any journal of an apply and list of left paths, a restore or a rollback writes only in the workspace."""

    def seeds(self) -> Iterator[bytes]:
        entries = [
            [entry.type, entry.time, entry.raw] for entry in JournalReader(RunFolder(SAVED.undos / UNDO).journal)
        ]
        left = [["cache", 2, False, [0o40755, 0, 0], False], ["cache/data", 2, True, None, False]]
        for was_killed in (False, True):
            yield json.dumps({"entries": entries, "left": left, "killed": was_killed}).encode()

    @cached_property
    def _applied_tree(self) -> Path:
        if not (tree := self.sample.base / "applied").exists():
            with self.state():
                assert run_command("replay", APPLIED, "--to", tree)[0] == 0
        return tree

    def check(self, data: bytes) -> None:
        tree = self._applied_tree
        with self.state() as home:
            work = shutil.copytree(tree, home.path.with_name("work"), symlinks=True)
            try:
                given = json.loads(data)
                RunFolder(home.undos / UNDO).journal.write_bytes(self._forge(given, home, work))
            except NOT_THE_SEEDS_SHAPE:
                return
            if given.get("killed"):
                home.transactions.mkdir()
                (home.transactions / UNDO).write_bytes(ALL_OR_NOTHING)
                assert run_command("ps")[0] == 0 and not home.transaction_ids()
            else:
                run_command("restore", UNDO)
            assert sorted(os.listdir(work.parent)) == ["state", "work"]

    def _forge(self, given: Any, home: StateDir, work: Path) -> bytes:
        with contextlib.closing(StoreWriter(home.store, 0)) as store:
            left = store.put(json.dumps(given["left"]).encode(), always=True)[0]
            store.publish()
        head, salt, lines = chain.GENESIS, "0" * 32, []
        for seq, (type, time, data) in enumerate(given["entries"]):
            # An undo is trusted to name its workspace, so no input may choose that.
            data |= {"workspace": str(work)} if "workspace" in data else {}
            data |= {"object": left} if type == "ignored.changes" else {}
            data.pop("git_folder", None)
            head = chain.entry_hash(chain.fingerprint(salt, canonical(data)), head, seq, time, type)
            lines.append(chain.format_line(canonical(data), head, salt, seq, time, type))
        return b"".join(lines)


class GitTarget(Target):
    """An index or a list of stashes that was split and joined has the same items, and can be merged."""

    def seeds(self) -> Iterator[bytes]:
        entries = {path + b"\x000": bytes(60) + len(path).to_bytes(2, "big") for path in (b"a", b"d/b")}
        yield format_items(INDEX, entries) or b""
        yield b"%s %s Ada <a@b> 1700000000 +0000\tWIP on main\n" % (b"0" * 40, b"1" * 40)

    def check(self, data: bytes) -> None:
        for name, seed in zip((INDEX, STASH), self.seeds(), strict=True):
            items = parse_items(name, data)
            assert parse_items(name, format_items(name, items)) == items
            with contextlib.suppress(Conflict):
                merge_list(name, None, seed, data)
        skip_worktree(parse_items(INDEX, data), {b"d"})
