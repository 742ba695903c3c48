"""Saving what a restore will replace, as a small journal of its moves. Restoring that journal is the undo."""

import contextlib
import os
import shutil
from collections.abc import Sequence
from typing import NamedTuple

from ..errors import RecordingFailed
from ..home import Home
from ..journal.chain import FORMAT
from ..journal.values import plain, to_name
from ..journal.writer import Journal
from ..outcome.facts import Facts
from ..store.writer import StoreWriter
from ..tree import manifest
from ..tree.digest import Tree
from ..tree.disk import Disk
from ..tree.reading import Replaced, read
from ..tree.version import Version, same


class Move(NamedTuple):
    path: bytes
    present: Version | None
    wanted: Version | None
    status: os.stat_result | None

    @property
    def action(self) -> str:
        return "remove" if self.wanted is None else "create" if self.present is None else "rewrite"

    @property
    def mode_only(self) -> bool:
        return bool(self.present and self.wanted and self.present[:2] == self.wanted[:2]) and all(
            version and version.kind != "link" for version in (self.present, self.wanted)
        )


def save(moves: Sequence[Move], disk: Disk, facts: Facts, home: Home) -> str:
    """Returns the undo's name, once all of it is durable."""
    home.create()
    undo = home.new_undo()
    try:
        with (
            contextlib.closing(StoreWriter(home.store, 1 << 62)) as store,
            contextlib.closing(Journal(undo.journal, store.sync)) as journal,
        ):
            _write(undo.path.name, moves, disk, facts, store, journal)
            store.publish()
            journal.sync()
            journal.give_back_reserve()
    except (OSError, Replaced, RecordingFailed) as error:
        shutil.rmtree(undo.path, ignore_errors=True)
        raise RecordingFailed(f"nothing was restored, since the present could not be saved: {error}") from None
    return undo.path.name


def _write(name: str, moves: Sequence[Move], disk: Disk, facts: Facts, store: StoreWriter, journal: Journal) -> None:
    saved = Tree()
    for move in moves:
        if move.status:
            version = read(disk, move.path, move.status, None if move.mode_only else store).version
            if not same(version, move.present):
                raise OSError(f"{os.fsdecode(move.path)} is being changed")
            saved.set(move.path, version)
    start = {
        "format": FORMAT,
        "run": name,
        "argv": ["supervisor", "restore", facts.run],
        "workspace": disk.root,
        "host": os.uname().nodename,
        "policy": {"record": facts.start.data["policy"]["record"]},
    }
    journal.append("run.start", plain(start))
    count, listed = len(saved.files), store.put(manifest.encode(saved.files))[0]
    snapshot = {"phase": "before", "tree": saved.digest(), "manifest": listed, "read": count, "found": count}
    journal.append("tree.snapshot", snapshot | {"unreadable": [], "git": None})
    for move in sorted(moves, key=lambda move: move.wanted is not None):
        before, after = saved.files.get(move.path), move.wanted
        change = {"before": before and before.to_json(), "after": after and after.to_json(), "command": None}
        journal.append("file.change", change | {"path": to_name(move.path)})
