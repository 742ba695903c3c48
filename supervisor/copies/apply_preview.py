"""Make a planned apply in a fresh copy of the workspace, so that the merged tree can be checked before it is real."""

import contextlib
import os
import stat

from .. import limits, text
from ..backends.copy_view import CopyView
from ..errors import UsageError
from ..fs import remove_tree
from ..replay.checkout import write_with_folders
from ..replay.transaction import Move, Transaction
from ..tree.git_folder import GitFolder
from ..tree.workspace import OUTER_GIT, UnlockingDisk, real_parents
from .apply_plan import in_git
from .private import PrivateCopy


def write_preview(changes: Transaction, copy: PrivateCopy, view: CopyView) -> None:
    """Make the moves in an attached copy in which no sandbox is running."""
    git = OUTER_GIT if view.git_folder else b".git"
    with contextlib.closing(UnlockingDisk(copy.root, view.git_folder)) as own:
        gone: set[bytes] = set()  # Paths that are no longer folders.
        for move in sorted(changes.moves, key=lambda move: (move.path, move.desired is not None)):
            if in_git(move.path):
                move = move._replace(path=git + move.path.removeprefix(OUTER_GIT).removeprefix(b".git"))
                if not view.shown.keys().isdisjoint(real_parents(move.path)) and not view.has_overlays:
                    continue
            if gone.isdisjoint(real_parents(move.path)):
                _write(move, changes, own, view)
                (gone.discard if move.is_folder else gone.add)(move.path)
        for git_move in changes.git_moves:
            GitFolder(own, git).write(git_move.name, git_move.desired, b".supervisor-preview")
    view.on_change()


def _write(move: Move, changes: Transaction, own: UnlockingDisk, view: CopyView) -> None:
    path, content = move.path, move.desired
    top = next((folder for folder in real_parents(path) if folder in view.shown), None)
    if top and not view.has_overlays:
        raise UsageError(
            f"the merged files cannot be checked: {text.printable(top)} is too large "
            "to copy, and this host cannot mount overlays",
            hint="To apply without a check, add --force",
        )
    for folder in reversed(real_parents(path)):
        with contextlib.suppress(FileExistsError):
            own.call(os.mkdir, folder)
    status = own.status(path)
    if not (move.is_folder and (path in view.shown or (status and stat.S_ISDIR(status.st_mode)))):
        for shown in [shown for shown in view.shown if path in (shown, *real_parents(shown))] if status else ():
            del view.shown[shown]
        if status and stat.S_ISDIR(status.st_mode):
            remove_tree(own.host_path(path))
        elif status:
            own.call(os.unlink, path)
        if move.is_folder:
            own.call(os.mkdir, path)
    if content is None:
        if top:
            own.call(os.mknod, path, stat.S_IFCHR)  # An overlay's mark for a deleted path.
    elif move.is_folder:
        if view.is_mounted or path not in view.shown:
            own.call(os.chmod, path, content.mode | stat.S_IRWXU)
    elif view.is_mounted and not (top or in_git(path) or move.mode_only) and content.file and _is_large(move):
        view.show(path, (content.file,))
    else:
        write_with_folders(own, path, content, changes.store)


def _is_large(move: Move) -> bool:
    return move.desired is not None and move.desired.size > limits.MAX_COPIED_FILE_BYTES
