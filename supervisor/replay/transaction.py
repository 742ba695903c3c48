"""Change a workspace so that the change can be undone, for `restore` and `apply`.

1. What will be replaced is saved, with a journal that describes the change as if a run had made it.
2. A locked file in the state folder says that the change is in progress.
3. Each path is changed and synced, and the locked file is removed. If it is found unlocked, `recovery.py` cleans up.
"""

import contextlib
import errno
import os
import shutil
import stat
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from .. import locking
from ..errors import RecordingFailed
from ..fs import create_atomically, sync_disk, sync_folder
from ..journal.chain import FORMAT
from ..journal.entries import EntryData, FileKeep, IgnoredChanges, RunStart, TreeSnapshot
from ..journal.values import Json, to_journal_value
from ..journal.writer import Journal
from ..state_dir import RunFolder, StateDir
from ..store.reader import ContentMissing, Store
from ..store.writer import StoreWriter
from ..tree.git_folder import GitFolder, git_change
from ..tree.kept import KeptFiles, LeftPath, describe, encode_left_paths
from ..tree.tree import Tree, Version, file_change, store_manifest
from ..tree.workspace import Stamp, UnlockingDisk, real_parents
from .checkout import Content

ALL_OR_NOTHING = b"all or nothing\n"  # In the locked file: an unfinished change is rolled back.
CHANGED_MEANWHILE = "it changed while it was being replaced"
FIRST_CHANGE_STEP = 2


class Move(NamedTuple):
    """The change to one path. `status` is what is there now, or None if that is nothing or has a move of its own."""

    path: bytes
    status: os.stat_result | None
    desired: Content | None
    recorded: bool = False  # Whether runs record this file in their trees.
    current: Version | None = None  # Given for a recorded file.

    @property
    def action(self) -> str:
        return "remove" if self.desired is None else "create" if self.status is None else "rewrite"

    @property
    def was_folder(self) -> bool:
        return self.status is not None and stat.S_ISDIR(self.status.st_mode)

    @property
    def is_folder(self) -> bool:
        return self.desired is not None and self.desired.kind == "folder"

    @property
    def mode_only(self) -> bool:
        """Whether the content is already right, so that at most the mode must change."""
        old, new, status = self.current, self.desired, self.status
        if new is None or status is None or new.kind == "link" or not stat.S_ISREG(status.st_mode):
            return False
        if old:
            return old.sha256 == new.sha256
        return not (new.sha256 or new.file) and (status.st_size, status.st_mtime_ns) == (new.size, new.mtime)


class GitMove(NamedTuple):
    """The change to a ref, or to the index or the stashes, whose values are their files' contents."""

    repository: bytes
    name: bytes
    current: bytes | None
    desired: bytes | None


def temporary_name(undo: RunFolder) -> bytes:
    return b".supervisor-" + os.fsencode(undo.path.name)


@dataclass
class Transaction:
    disk: UnlockingDisk
    store: Store
    moves: list[Move] = field(default_factory=list)
    git_moves: list[GitMove] = field(default_factory=list)
    failed: dict[bytes, str] = field(default_factory=dict)  # The paths that cannot be changed, each with the reason.
    undo: RunFolder | None = None

    def prepare(self, explain: Callable[[ContentMissing, Content], str] = lambda error, _: str(error)) -> None:
        """Drop the moves that would fail, having verified every content, and add those that make missing folders."""
        for move in self.moves:
            try:
                if move.desired and not (move.is_folder or move.mode_only):
                    move.desired.verify(self.store)
            except ContentMissing as error:
                self.failed[move.path] = explain(error, move.desired or Content("", 0))
        self._drop_failed()
        going = {move.path for move in self.moves if move.status and (move.desired is None or move.is_folder)}
        coming = {move.path for move in self.moves if move.is_folder}
        obstacles: dict[bytes, bytes | None] = {}
        for move in [move for move in self.moves if move.desired]:
            if obstacle := self._find_obstacle(move, going, obstacles):
                self.failed[move.path] = f"{os.fsdecode(obstacle)} is in the way"
                continue
            for folder in real_parents(move.path):
                if folder not in coming and not self._is_folder(folder):
                    self.moves.append(Move(folder, None, Content("folder", 0o777 & ~_umask())))
                coming.add(folder)
        # A folder stays if something is to be in it.
        self.moves = [move for move in self.moves if not (move.was_folder and not move.desired and move.path in coming)]
        self._drop_failed()
        removed = {move.path for move in self.moves if move.desired is None}
        for move in sorted(self.moves, key=lambda move: move.path, reverse=True):
            if move.was_folder and not move.desired and not removed.issuperset(self.disk.children(move.path)):
                removed.remove(move.path)
        self.moves = [move for move in self.moves if move.desired or move.path in removed]

    def _drop_failed(self) -> None:
        self.moves = [move for move in self.moves if move.path not in self.failed]

    def _is_folder(self, path: bytes) -> bool:
        status = self.disk.status_or_none(path)
        return status is not None and stat.S_ISDIR(status.st_mode)

    def _find_obstacle(self, move: Move, going: set[bytes], known: dict[bytes, bytes | None]) -> bytes | None:
        for folder in real_parents(move.path):
            if folder not in known:
                is_blocked = folder not in going and self.disk.status_or_none(folder) and not self._is_folder(folder)
                known[folder] = folder if is_blocked else None
            if known[folder]:
                return folder
        if not self._is_folder(move.path):
            return move.path if not move.status and move.path not in going and self.disk.status(move.path) else None
        below = () if move.is_folder else self.disk.below(move.path)
        return next((path for path, status in below if not stat.S_ISDIR(status.st_mode) and path not in going), None)

    def commit(self, home: StateDir, argv: Sequence[str], record: Json, *, atomic: bool = False) -> None:
        """Save an undo, and make the moves. Those that fail go into `failed`.

        With `atomic`, the first failure ends it, and `recovery.finish_transactions` must be called to roll it back.
        """
        if not (self.moves or self.git_moves):
            return
        self.undo = undo = self._save_undo(home, argv, record)
        home.transactions.mkdir(exist_ok=True)
        with create_atomically(mark := home.transactions / undo.path.name, 0o600) as fd:
            locking.lock_if_supported(fd)
            os.write(fd, ALL_OR_NOTHING * atomic)
            os.fsync(fd)
        try:
            sync_folder(home.transactions)
            steps = list(self._steps(temporary_name(undo), atomic))
            steps.append((b".", partial(sync_disk, self.disk.root)))
            for path, step in steps:
                try:
                    if path not in self.failed:
                        step()
                except (OSError, ContentMissing) as error:
                    self.failed[path] = str(getattr(error, "strerror", error))
                    if atomic:
                        return
            mark.unlink()
            sync_folder(home.transactions)
        finally:
            os.close(fd)
        self._drop_failed()
        self.git_moves = [move for move in self.git_moves if move.repository + b"/" + move.name not in self.failed]

    def commit_without_undo(self, temporary: bytes) -> None:
        """Make the moves for a run that journals them itself. Those that fail go into `failed`."""
        for path, step in self._steps(temporary, False):
            try:
                if path not in self.failed:
                    step()
            except (OSError, ContentMissing) as error:
                self.failed[path] = str(getattr(error, "strerror", error))
        self.git_moves = [move for move in self.git_moves if move.repository + b"/" + move.name not in self.failed]

    def _steps(self, temporary: bytes, atomic: bool) -> Iterator[tuple[bytes, Callable[[], object]]]:
        """Yield each step with its path. Refs come after the objects that they name."""
        moves = sorted(self.moves, key=lambda move: move.path)
        files = [move for move in moves if move.desired and not move.is_folder]
        for move in moves:
            if move.status and not move.was_folder and (move.desired is None or move.is_folder):
                yield move.path, partial(self._remove_file, move)
        for move in moves:
            if move.desired and move.is_folder and not move.was_folder:
                yield move.path, partial(self.disk.call, os.mkdir, move.path, move.desired.mode & 0o777)
            if move.desired and move.is_folder:  # A setgid bit must be there before the files are.
                yield move.path, partial(self._set_folder_mode, move.path, move.desired)
        for move in files:
            yield move.path, partial(self._write_file, move, temporary, atomic or move.status is not None)
        for git_move in sorted(self.git_moves, key=lambda move: move.desired is not None):
            yield git_move.repository + b"/" + git_move.name, partial(self._write_git, git_move, temporary)
        replaced = {folder for move in files for folder in (move.path, *real_parents(move.path))}
        for move in reversed(moves):
            if move.was_folder and not move.desired and move.path not in replaced:
                yield move.path, partial(self._remove_folder, move.path)

    def _require_unchanged(self, move: Move) -> None:
        now = self.disk.status(move.path)
        if now and move.status and move.mode_only and now.st_nlink > 1 and now.st_ino == move.status.st_ino:
            return  # Its mode may have been set through another name.
        if Stamp.of(now) != Stamp.of(move.status) or (now and move.status and now.st_ino != move.status.st_ino):
            raise OSError(0, CHANGED_MEANWHILE)

    def _remove_file(self, move: Move) -> None:
        self._require_unchanged(move)
        self.disk.call(os.unlink, move.path)

    def _remove_folder(self, path: bytes) -> None:
        try:
            self.disk.call(os.rmdir, path)
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.ENOENT, errno.ENOTDIR):
                raise

    def _set_folder_mode(self, path: bytes, content: Content) -> None:
        if self._is_folder(path):
            self.disk.call(os.chmod, path, content.permitted_mode(self.store))

    def _write_file(self, move: Move, temporary: bytes, durable: bool) -> None:
        content = move.desired
        assert content is not None
        if self._is_folder(move.path) and (move.status is None or move.was_folder):
            for folder in reversed([move.path, *(path for path, _ in self.disk.below(move.path))]):
                self.disk.call(os.rmdir, folder)
        else:
            self._require_unchanged(move)
        if move.mode_only:
            self.disk.call(os.chmod, move.path, content.permitted_mode(self.store))
        else:
            write = partial(content.write, self.store, temporary=temporary, durable=durable)
            self.disk.call(lambda name, dir_fd: write(name, dir_fd), move.path)

    def _write_git(self, move: GitMove, temporary: bytes) -> None:
        folder = GitFolder(self.disk, move.repository)
        if folder.read(move.name) != move.current:
            raise OSError(0, CHANGED_MEANWHILE)
        try:
            folder.write(move.name, move.desired, temporary)
        except FileExistsError:
            raise OSError(0, "git is using it, or has left its .lock file behind") from None

    def _save_undo(self, home: StateDir, argv: Sequence[str], record: Json) -> RunFolder:
        """Save what the moves will replace. Return the undo's folder once all of it is durable."""
        home.create()
        undo = home.create_undo_folder()
        try:
            with (
                contextlib.closing(StoreWriter(home.store, 0)) as store,
                contextlib.closing(Journal(undo.journal, store.sync)) as journal,
            ):
                workspace, host = to_journal_value(self.disk.root), os.uname().nodename
                journal.append(RunStart(FORMAT, undo.path.name, [*argv], workspace, host, {"record": record}))
                for entry in self._undo_entries(store, KeptFiles(self.disk, store, undo)):
                    journal.append(entry)
                store.publish()
                journal.sync()
                journal.release_reserve()
            if undo.kept.exists():
                sync_folder(undo.kept)
        except (OSError, RecordingFailed) as error:
            shutil.rmtree(undo.kept.resolve(), ignore_errors=True)
            shutil.rmtree(undo.path, ignore_errors=True)
            raise RecordingFailed(
                f"nothing was changed, because the current files could not be backed up: {error}"
            ) from None
        return undo

    def _undo_entries(self, store: StoreWriter, kept: KeptFiles) -> list[EntryData]:
        """Describe the moves as a run's journal would, and keep what they replace."""
        saved, entries, left = Tree(), list[EntryData](), {}
        for move in sorted(self.moves, key=lambda move: move.desired is not None):
            entry = self._keep(move, kept)
            if entry and not (move.recorded and (entry.stored or move.mode_only)):
                entries.append(entry)
            content = move.desired
            if move.recorded:
                if move.current and entry:
                    saved.set(move.path, move.current._replace(stored=entry.stored))
                if content and content.data is not None:
                    store.put(content.data, always=True)
                after = content.version(stored=not (content.file or move.mode_only)) if content else None
                entries.append(file_change(move.path, saved.files.get(move.path), after, None))
            else:
                stamp = content.stamp if content else None
                left[move.path] = LeftPath(FIRST_CHANGE_STEP, move.status is not None, stamp, False)
        entries += filter(None, (git_change(*move, store) for move in self.git_moves))
        count, manifest = len(saved.files), store_manifest(saved.files, store)
        snapshot = TreeSnapshot("before", saved.digest(), count, count, [], manifest, None)
        if self.disk.git_folder:
            snapshot.git_folder = to_journal_value(self.disk.git_folder)
        return [snapshot, *entries, IgnoredChanges(store.put(encode_left_paths(left), always=True)[0], [])]

    def _keep(self, move: Move, kept: KeptFiles) -> FileKeep | None:
        if move.status is None:
            return None
        entry = describe(move.path, move.status, recorded=move.recorded)
        if not (move.was_folder or move.mode_only):
            entry.sha256 = move.current and move.current.sha256
            kept.add(entry, move.path, move.status, in_place=False)
            if move.current and entry.sha256 != move.current.sha256:
                raise OSError(f"{os.fsdecode(move.path)} is being changed")
        return entry


def _umask() -> int:
    os.umask(umask := os.umask(0o077))
    return umask
