"""The command `restore`, and how it and `apply` report the changes that they make to a workspace."""

import os
import shlex
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from .. import text
from ..errors import UsageError
from . import common
from .common import (
    DryRunOption,
    JsonOption,
    RunArgument,
    Texts,
    write_journal_json,
    write_lines,
    write_paths,
    write_rows,
)

if TYPE_CHECKING:
    from ..replay.transaction import Transaction


def restore(
    run: RunArgument = "last",
    paths: Annotated[Texts, typer.Argument(metavar="[PATH]...", help="Only these files or folders.")] = None,
    at: Annotated[
        str, typer.Option(metavar="SEQ", help='The step to go back to: a number, "start" or "end".')
    ] = "start",
    force: Annotated[
        bool, typer.Option("--force", help="Overwrite conflicting edits too. They are saved first.")
    ] = False,
    dry_run: DryRunOption = False,
    directory: Annotated[str | None, typer.Option("-C", metavar="DIR", help="The workspace, if it has moved.")] = None,
    json: JsonOption = False,
) -> int:
    """Undo a run's changes to files, folders and git. The current state is saved first, so you can undo this too.

    Edits by others are kept. Exits 1 if a path was not restored, because it has a conflict or no saved copy.

    \b
    Examples:
      supervisor restore last --dry-run
      supervisor restore last --at 57 src/
    """
    from ..replay.history import RecordingSettings, parse_step
    from ..replay.restore import RestorePlan, open_workspace, to_workspace_path
    from ..runs.copy_state import CopyState, mark_undone
    from ..runs.lookup import state_of
    from ..verdict.verify import is_own_run

    with common.open_run_and_store(run) as (home, folder, facts, store):
        if state_of(folder, facts) in ("running", "waiting") and not dry_run:
            raise UsageError(
                f"run {facts.run} is still going",
                hint=f"Stop it first: supervisor stop {facts.run}. Or write its files to a new folder with replay "
                "--to.",
            )
        if facts.start.data.copy and not facts.base:
            state = CopyState.read(folder)
            if ending := state.describe_end(home):
                raise UsageError(f"run {facts.run} worked in a private copy, which was {ending}")
            if undos := [done.undo for done in reversed(state.applies) if done.undo and not done.redo(home)]:
                raise UsageError(
                    f"run {facts.run} worked in a private copy, and a part of its work was applied",
                    hint="To undo that: " + ", then ".join(f"supervisor restore {undo}" for undo in undos),
                )
            raise UsageError(
                f"run {facts.run} worked in a private copy, so it has not changed the workspace",
                hint=f"To drop its work: supervisor discard {facts.run}",
            )
        if facts.base:
            raise UsageError(
                f"{facts.run} was made by supervisor check: no agent ran, so it has nothing to undo",
                hint="Use git to go back.",
            )
        is_trusted = is_own_run(folder, home)
        if directory is None and not is_trusted:
            raise UsageError(
                "this run was not signed here with your key, so the workspace path in it is not trusted",
                hint="Name the folder to restore with -C.",
            )
        named = RecordingSettings(facts).workspace if directory is None else os.path.expanduser(directory)
        workspace, seq = Path(os.path.realpath(named)) if directory else Path(named), parse_step(at, facts, "--at")
        if home.path.is_relative_to(workspace) or workspace.is_relative_to(home.path):
            raise UsageError(
                f"{workspace} overlaps supervisor's own state folder", hint="Name a project's folder with -C."
            )
        try:
            disk = open_workspace(workspace, facts, is_trusted=is_trusted)
        except OSError as error:
            raise UsageError(f"cannot restore {workspace}: {error.strerror}", hint="If it has moved, use -C.") from None
        with closing(disk):
            selected = [to_workspace_path(path, workspace) for path in paths or ()]
            plan = RestorePlan(folder, facts, store, disk, seq, selected, force=force, is_trusted=is_trusted)
            if not dry_run:
                plan.apply(home)
            if plan.changes.undo and folder.path.parent == home.undos:
                mark_undone(folder, plan.changes.undo)

    report = ChangeReport(plan.changes, plan.conflicts)
    if json:
        found = {"run": facts.run, "seq": seq, "workspace": workspace, "dry_run": dry_run, "outside": plan.outside}
        write_journal_json(found | report.as_json("restored"))
        return 1 if report.left else 0
    counted = f"{report.done:,} of {text.count(report.done + report.left, 'change' if report.git else 'path')}"
    goal = "the start" if at.strip().lower() == "start" else f"step {seq}"
    done = f"{'would restore' if dry_run else 'restored'} {counted} to {goal} of {facts.run} in {workspace}"
    nothing = f"nothing to restore: no change that the run made after {goal} is left in "
    write_lines(done if report.done or report.left else nothing + text.join_first(paths or [str(workspace)]))
    report.write_rows()
    write_paths("left", dict.fromkeys(plan.outside, "changed by someone else"))
    if plan.conflicts:
        write_rows([("next", "--force overwrites the conflicts too, after saving them")])
    report.write_undo()
    return 1 if report.left else 0


class ChangeReport:
    """The changes of a transaction that are shown to the user. Caches and parent folders are left out."""

    def __init__(self, changes: "Transaction", conflicts: Mapping[bytes, str], *, git_details: bool = True) -> None:
        from ..outcome.changes import describe_git_move
        from ..tree.git_folder import INDEX, STASH_REF, split_git_path
        from ..tree.workspace import is_cache, real_parents

        def is_plain(path: bytes) -> bool:
            return not (is_cache(path) or split_git_path(path))

        parents = {folder for move in changes.moves for folder in real_parents(move.path)}
        listed = [move for move in changes.moves if is_plain(move.path)]
        recorded = {move.path for move in listed if move.recorded}
        self.paths = {
            move.path: move.action
            # Recorded files come first, so that a `.venv` does not push them out of a list that is cut short.
            for move in sorted(listed, key=lambda move: (move.path not in recorded, move.path, move.recorded))
            if move.recorded
            or move.path not in parents
            or (move.is_folder and move.was_folder)
            or move.path.endswith(b".git")
        }
        untold = (STASH_REF,) if git_details else (STASH_REF, INDEX)
        self.git = [describe_git_move(*move) for move in changes.git_moves if move.name not in untold]
        files = sum(bool(split_git_path(m.path) and m.desired and not m.is_folder) for m in changes.moves)
        if files and git_details:
            self.git.append(f"{text.count(files, 'file')} written in .git")
        self.conflicts = conflicts
        self.skipped = {path: why for path, why in changes.failed.items() if not is_cache(path)}
        self.done, self.left = len(self.paths) + len(self.git), len(conflicts) + len(self.skipped)
        self.undo = changes.undo.path.name if changes.undo and self.done else None

    def as_json(self, key: str) -> dict[str, object]:
        return {
            key: [{"path": path, "action": action} for path, action in self.paths.items()],
            "git": self.git,
            "conflicts": common.reasons_json(self.conflicts),
            "skipped": common.reasons_json(self.skipped),
            "undo": self.undo,
        }

    def write_rows(self) -> None:
        for action in ("rewrite", "create", "remove"):
            write_paths(action, {path: "" for path, done in self.paths.items() if done == action})
        write_paths("git", dict.fromkeys(map(os.fsencode, self.git), ""))
        write_paths("conflict", self.conflicts)
        write_paths("skipped", self.skipped)

    def write_undo(self) -> None:
        if self.undo:
            write_rows([("undo", shlex.join(["supervisor", "restore", self.undo]))])
