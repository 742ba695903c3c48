"""Delete the private folders of workspaces that are gone, or that have not been used for a while."""

import contextlib
import os
import time
from collections.abc import Collection
from pathlib import Path

from ..fs import is_still_at, remove_tree
from ..locking import try_lock_once
from .private_dirs import LABEL_FILE, workspace_folder

TRASH_PREFIX = ".going-"


def remove_unused(home: Path, seconds: float | None, keep: Collection[Path], *, dry_run: bool) -> tuple[list[str], int]:
    """Delete the private folders of workspaces that are gone, or were last used more than `seconds` ago.

    Workspaces in `keep` are skipped. Returns the workspaces whose folders were deleted, and the number of bytes freed.
    """
    dropped, freed, kept = [], 0, {workspace_folder(home, workspace) for workspace in keep}
    for folder in sorted({*(home / "private").glob("*")} - kept):
        trash = folder
        if not folder.name.startswith(TRASH_PREFIX):  # If it does, an interrupted prune left it.
            try:
                with open(folder / LABEL_FILE, "r+b") as label:
                    if not try_lock_once(label.fileno()):
                        continue
                    host, workspace, *_ = [*os.fsdecode(label.read()).split("\0"), ""]
                    stale = seconds is not None and time.time() - os.fstat(label.fileno()).st_mtime > seconds
                    # A damaged label names a workspace that is not this folder's.
                    gone = workspace_folder(home, Path(workspace)) == folder and _is_deleted(host, workspace)
                    if not (stale or gone) or not is_still_at(label.fileno(), folder / LABEL_FILE):
                        continue
                    if not dry_run:
                        # Rename it first, so that a run that starts now neither waits nor finds it half deleted.
                        trash = folder.rename(folder.with_name(f"{TRASH_PREFIX}{os.urandom(8).hex()}"))
            except OSError:
                continue
            dropped.append(workspace or folder.name)
        freed += _tree_size(trash)
        if not dry_run:
            remove_tree(trash)
    return dropped, freed


def _is_deleted(host: str, workspace: str) -> bool:
    """Return whether a workspace is certainly deleted. One on another host, or one we cannot stat, may still exist."""
    try:
        os.stat(workspace)
    except OSError as error:
        return host == os.uname().nodename and isinstance(error, FileNotFoundError | NotADirectoryError)
    return False


def _tree_size(top: Path) -> int:
    total = 0
    with contextlib.suppress(RecursionError):
        for folder, _, names in os.walk(top):
            for name in names:
                with contextlib.suppress(OSError):
                    total += os.lstat(os.path.join(folder, name)).st_size
    return total
