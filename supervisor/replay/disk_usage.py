"""What runs keep on disk outside the store, and the notice that all of it has grown large."""

import contextlib
import os
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

from .. import limits, text
from ..fs import real_path, remove_tree, scan_folder
from ..state_dir import RunFolder, StateDir

# The folders of a run that hold contents, and go when it is pruned. Each may be a symlink to ID/NAME on another disk.
CONTENT_FOLDERS = ("kept", "tmp")
ESTIMATE_SECONDS = 0.01


def content_folders(folder: RunFolder) -> Iterator[Path]:
    """Yield the real paths of a run's content folders. A link that leads anywhere else is not the run's to delete."""
    for name in CONTENT_FOLDERS:
        if os.path.isdir(path := f"{folder.path}/{name}"):
            real = real_path(path)
            if not os.path.islink(path) or real.parts[-2:] == (folder.path.name, name):
                yield real


def content_sizes(folder: RunFolder) -> Iterator[int]:
    """Yield the size of each file in a run's content folders. No link inside them is followed."""
    folders = list(content_folders(folder))
    while folders:
        for entry in scan_folder(folders.pop()):
            with contextlib.suppress(OSError):
                if entry.is_dir(follow_symlinks=False):
                    folders.append(Path(entry.path))
                else:
                    yield entry.stat(follow_symlinks=False).st_size


def remove_content_folders(folder: RunFolder) -> list[Path]:
    """Remove a run's content folders, and return those that are still there."""
    left = []
    for path in list(content_folders(folder)):
        remove_tree(path)
        if path.exists():
            left.append(path)
        elif path.parent != real_path(folder.path):
            with contextlib.suppress(OSError):
                path.parent.rmdir()
    for link in (folder.path / name for name in CONTENT_FOLDERS):
        if link.is_symlink() and real_path(link) not in left:
            link.unlink()
    return left


def estimate_bytes(home: StateDir) -> int:
    """Add up the packs and the newest runs' content folders, for as long as nobody would notice."""
    total, deadline = 0, time.monotonic() + ESTIMATE_SECONDS
    for entry in scan_folder(home.store / "packs"):
        with contextlib.suppress(OSError):
            total += entry.stat().st_size
    for run in home.run_ids():
        for size in content_sizes(home.run(run)):
            total += size
            if time.monotonic() > deadline:
                break
        if time.monotonic() > deadline:
            break
    return total


def describe_if_large(folder: RunFolder) -> str | None:
    """Say what this run's state folder holds and how to free it, if that is much, or more than the disk has left."""
    home = StateDir(folder.path.parent.parent)
    size = estimate_bytes(home) if folder.path.parent == home.runs and not folder.source else 0
    if size < limits.GIB or size < min(limits.MAX_UNMENTIONED_STORE_BYTES, free := shutil.disk_usage(home.path).free):
        return None
    command = f"supervisor prune --max-size {max(size // 2 // limits.GIB, 1)}GiB"
    return f"stored runs use {text.size(size)} of disk, and {text.size(free)} is free. To delete the oldest: {command}"
