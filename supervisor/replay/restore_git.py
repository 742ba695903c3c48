"""Plan how to undo a run's work in git folders. A ref goes back only if nobody else has moved it."""

import os
import re
import stat
import time

from ..journal.values import Name, from_name, name_text
from ..tree.git_folder import (
    HEADS,
    INDEX,
    LIST_FILES,
    PACKED_REFS,
    STASH,
    STASH_REF,
    GitFolder,
    format_items,
    is_valid_ref,
    parse_items,
    split_git_path,
    state_name,
    top_stash,
)
from ..tree.index import parent_folders
from .checkout import Content
from .merge import Conflict, merge_list
from .transaction import GitMove, Move, Transaction
from .work import ALSO_CHANGED, RunWork

# Files that are only ever put back, since a later commit may need those that the run added.
OBJECTS = re.compile(rb"(?:objects|lfs|rr-cache)(?:/.*)?|reftable/.*\.(?:ref|log)|sharedindex\..*", re.DOTALL)
# Files that git rewrites in everyday use, so that a later change to one is no conflict.
SCRATCH = re.compile(rb"[A-Z_]+|gc\.\w+|info/refs|.*\.lock", re.DOTALL)


def _without_caches(name: bytes, value: bytes | None) -> bytes | None:
    """Drop an index's cache of trees, since the run may have made those trees and then pruned them."""
    items = parse_items(name, value) if name == INDEX else {}
    return format_items(name, items) if items and b"" not in items else value


class GitRestore:
    """Adds moves and conflicts to a plan for undoing what `work` did after the step `seq`."""

    def __init__(self, work: RunWork, seq: int, changes: Transaction, conflicts: dict[bytes, str], force: bool) -> None:
        self._work, self._seq, self._changes, self._conflicts, self._force = work, seq, changes, conflicts, force
        self._disk, self._left = changes.disk, work.left or {}
        repositories = {repository for repository, _ in work.git}
        self.new_repositories = {
            path for path in repositories if (left := self._left.get(path)) and not left.existed and left.step > seq
        }

    def plan_value(self, repository: bytes, name: bytes) -> None:
        """Plan one ref, the index or the stashes."""

        def load(value: Name | None) -> bytes | None:
            if value is None:
                return None
            return self._changes.store.read(name_text(value)) if name in LIST_FILES else from_name(value)

        later = [change for seq, change in self._work.git[repository, name] if seq > self._seq]
        if not later or (name == STASH_REF and (repository, STASH) in self._work.git):
            return
        folder = GitFolder(self._disk, repository)
        desired = current = folder.read(name)
        first = load(later[0].before)
        try:
            for change in reversed(later) if current not in (first, _without_caches(name, first)) else ():
                if name in LIST_FILES:
                    desired = merge_list(name, load(change.after), desired, load(change.before))
                elif desired == load(change.after):
                    desired = load(change.before)
                else:
                    raise Conflict
        except Conflict:
            if later[0].before == later[-1].after:
                return
            if not self._force:
                self._conflicts[repository + b"/" + name] = ALSO_CHANGED
                return
            desired = first
        if desired != current:
            desired = _without_caches(name, desired)
        if desired != current and (name in LIST_FILES or is_valid_ref(name, desired)):
            self._changes.git_moves.append(GitMove(repository, name, current, desired))
        if name == STASH and (top := top_stash(desired)) != folder.read(STASH_REF):
            self._changes.git_moves.append(GitMove(repository, STASH_REF, folder.read(STASH_REF), top))

    def keep_checked_out_branches(self) -> None:
        """Make a conflict of removing a branch that someone has checked out since. HEAD would name no commit."""
        planned = {move[:2]: move.desired for move in self._changes.git_moves}
        for move in [move for move in self._changes.git_moves if move.name.startswith(HEADS) and not move.desired]:
            checkouts = {move.repository, *self._disk.children(move.repository + b"/worktrees")} - self.new_repositories
            heads = [GitFolder(self._disk, path).read(b"HEAD") for path in checkouts if (path, b"HEAD") not in planned]
            if self._force or b"ref: " + move.name not in heads:
                continue
            # Before a repository's first commit, HEAD names a branch and none exists.
            refs = GitFolder(self._disk, move.repository).read_refs()
            if any(planned.get((move.repository, name), refs[name]) for name in refs if name.startswith(HEADS)):
                self._changes.git_moves.remove(move)
                self._conflicts[move.repository + b"/" + move.name] = (
                    "it is checked out. Switch to another branch first"
                )

    def skip_lost_commits(self) -> None:
        """Skip each ref whose commit git has pruned since. With such a ref, `git log --all` and `git gc` would fail."""
        changes, skipped = self._changes, set[tuple[bytes, bytes]]()
        coming = {move.path for move in changes.moves if move.desired and not move.is_folder}
        folders = {os.path.dirname(path) for path in coming}
        for move in changes.git_moves:
            if move.name in (INDEX, STASH_REF) or not move.desired or move.desired.startswith(b"ref: "):
                continue
            common = re.sub(rb"/worktrees/[^/]+\Z", b"", move.repository)
            if not folders.isdisjoint((common + b"/objects/pack", common + b"/objects/info")):
                continue
            names = [*parse_items(STASH, move.desired)] if move.name == STASH else [move.desired]
            names = [name for name in names if b"%s/objects/%s/%s" % (common, name[:2], name[2:]) not in coming]
            if lost := next(filter(GitFolder(self._disk, common).lacks_object, names), None):
                why = f"git no longer has the commit {lost[:7].decode()}"
                changes.failed[move.repository + b"/" + move.name] = why
                skipped |= {move[:2], (move.repository, STASH_REF if move.name == STASH else move.name)}
        logs = {repository + b"/logs/" + name for repository, name in skipped}
        changes.git_moves = [move for move in changes.git_moves if move[:2] not in skipped]
        changes.moves = [move for move in changes.moves if move.path not in logs]

    def plan_reflog(self, path: bytes, status: os.stat_result | None, old: Content | None) -> None:
        """Put back the lines that a reflog has lost. Those that it has gained stay, unless its ref is removed."""
        if old is None:
            repository, rest = split_git_path(path) or (b"", b"")
            removed = [move[:2] for move in self._changes.git_moves if move.desired is None]
            if status and (repository, rest.removeprefix(b"logs/")) in removed:
                self._changes.moves.append(Move(path, status, None))
        elif status is None:
            self._changes.moves.append(Move(path, None, old))
        elif not (old.sha256 or old.file):  # The run changed only its mode.
            if old.mode != stat.S_IMODE(status.st_mode):
                same_content = Content(old.kind, old.mode, status.st_size, None, status.st_mtime_ns)
                self._changes.moves.append(Move(path, status, same_content))
        else:
            with open(self._disk.open(path), "rb") as file:
                lines = file.readlines()
            lost = b"".join(old.stream(self._changes.store)).splitlines(keepends=True)
            if not set(lines).issuperset(lost):
                merged = Content.of_bytes(b"".join(dict.fromkeys(lost + lines)), "file", old.mode, time.time_ns())
                self._changes.moves.append(Move(path, status, merged))

    def plan_new_repository(self, repository: bytes) -> None:
        """Remove a git folder that the run made, unless someone has used it since. A part of one is of no use."""
        if not self.new_repositories.isdisjoint(parent_folders(repository)):
            return
        inside, changes = repository + b"/", self._changes
        changes.git_moves = [move for move in changes.git_moves if not (move.repository + b"/").startswith(inside)]
        moved = [self._conflicts.pop(path) for path in list(self._conflicts) if path.startswith(inside)]
        status = self._disk.status(repository)
        if status is None or not stat.S_ISDIR(status.st_mode):
            return
        contents = list(self._disk.below(repository))
        if self._force or not (moved or any(self._shows_use(*item) for item in contents)):
            changes.moves += [Move(path, found, None) for path, found in ((repository, status), *contents)]
        else:
            self._conflicts[repository] = "the run made this repository, and someone else has used it"

    def _shows_use(self, path: bytes, status: os.stat_result) -> bool:
        repository, rest = split_git_path(path) or (b"", b"")
        name = state_name(rest)
        if name in (INDEX, PACKED_REFS) or (repository, name) in self._work.git or SCRATCH.fullmatch(rest):
            return False
        is_ours = path in self._left and (rest.startswith(b"logs/") or self._work.is_as_left(path, status))
        return not (is_ours or stat.S_ISDIR(status.st_mode))
