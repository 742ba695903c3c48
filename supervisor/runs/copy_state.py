"""The state of a run's private copy: kept, applied or discarded. It is stored with the record, and is not signed."""

import contextlib
import os
from collections.abc import Iterator

import msgspec

from ..fs import write_file
from ..journal.entries import RunStart
from ..journal.values import Json, Name, name_text
from ..state_dir import RunFolder, StateDir
from ..tree.tree import Version

STATE_FILE = "copy.json"  # In the folder of each run that worked in the copy.
UNDONE_FILE = "undone"  # In the folder of an undo that was used. It names the undo of that restore.


class Applied(msgspec.Struct):
    """One `apply`."""

    undo: str | None  # None if it changed nothing.
    branch: str | None = None
    recheck: str | None = None
    files: list[tuple[Name, Version | None]] = []  # The copy's versions, which are the base of a later merge.

    def redo(self, home: StateDir) -> str | None:
        """Return the undo that brings the work back, if this apply has been undone."""
        undo, is_undone = self.undo, False
        with contextlib.suppress(OSError):
            while undo:
                undo, is_undone = (home.undos / undo / UNDONE_FILE).read_text(), not is_undone
        return undo if is_undone else None


class CopyState(msgspec.Struct):
    ended: str | None = None  # applied or discarded
    applies: list[Applied] = []
    rechecks: dict[str, str] = {}  # The run that judged each merged tree, by a digest of the merge.

    @classmethod
    def read(cls, folder: RunFolder) -> "CopyState":
        with contextlib.suppress(OSError, msgspec.DecodeError):
            return msgspec.json.decode((folder.path / STATE_FILE).read_bytes(), type=cls)
        return cls()

    def save(self, folder: RunFolder) -> None:
        write_file(folder.path / STATE_FILE, msgspec.json.encode(self))

    def describe_end(self, home: StateDir) -> str | None:
        """Say what became of a copy that is gone."""
        if self.ended != "applied":
            return self.ended and self.ended + ", after a part of it was applied" * bool(self.applies)
        last = self.applies[-1]
        done = f"put on branch {last.branch}" if last.branch else "applied"
        if redo := last.redo(home):
            return f"{done}, and then undone. To bring it back: supervisor restore {redo}"
        done += f" after it was checked again in run {last.recheck}" if last.recheck else ""
        can_undo = last.undo and (home.undos / last.undo).is_dir()
        return done + (f". To undo that: supervisor restore {last.undo}" if can_undo else "")


def has_copy(start: RunStart) -> bool:
    """Whether a run's private copy still waits to be applied or discarded."""
    return bool(start.copy and not start.base) and os.path.isdir(name_text(start.copy or ""))


def rechecked_run(start: RunStart) -> str | None:
    """Return the run whose work a recheck judged, or None for any other run."""
    return name_text(start.argv[2]) if start.base and start.argv[:2] == ["supervisor", "apply"] else None


def copy_rows(start: RunStart, folder: RunFolder) -> Iterator[tuple[str, str]]:
    """Give the summary's rows about a run's copy."""
    state, home = CopyState.read(folder), StateDir(folder.path.parent.parent)
    if original := rechecked_run(start):
        yield "recheck", f"this run checked the work of run {original}, merged into a copy of the workspace"
    elif ending := state.describe_end(home):
        yield "copy", ending
    else:
        yield "copy", name_text(start.copy or "") + " (not on this machine, or gone)" * (not has_copy(start))
        if any(not done.redo(home) for done in state.applies):
            yield "", "a part of it has been applied"


def copy_json(start: RunStart, folder: RunFolder) -> Json:
    """Return the keys of `show --json` about a run's copy."""
    ended = CopyState.read(folder).ended
    if ended or not start.copy or start.base:
        return {"copy": None, "copy_state": ended}
    return {"copy": start.copy, "copy_state": "kept"}


def next_rows(start: RunStart, outcome: str) -> Iterator[tuple[str, str]]:
    """Give the last of the summary's `next` rows, for a copy that is still there."""
    if not has_copy(start):
        return
    drop = f"supervisor discard {start.run}"
    if outcome == "not-started":
        yield "next", f"supervisor retry {start.run}, or {drop}"
    else:
        then = "then " * (outcome in ("passed", "review"))
        force = " --force" * (outcome not in ("passed", "review"))
        yield "", f"{then}supervisor apply {start.run}{force}, or {drop}"


def mark_undone(undo: RunFolder, redo: RunFolder) -> None:
    write_file(undo.path / UNDONE_FILE, redo.path.name.encode())
