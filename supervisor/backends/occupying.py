"""Whose private folders these are, whether they are in use, and dropping those that nobody needs.

Beside them, out of the sandbox's reach, lies a label with the host and the workspace. Its time is that of the last
use, and whoever uses the folders has a shared lock on it.
"""

import contextlib
import fcntl
import os
import time
from collections.abc import Collection
from hashlib import sha256
from pathlib import Path

from .scratch import remove_tree

LABEL = "workspace"
GOING = ".going-"


def folder_of(home: Path, workspace: Path) -> Path:
    return home / "private" / sha256(os.fsencode(workspace)).hexdigest()[:16]


def occupy(home: Path, workspace: Path) -> int:
    """The folders stay until this descriptor is closed."""
    label = folder_of(home, workspace) / LABEL
    while True:
        label.parent.mkdir(parents=True, exist_ok=True)
        try:
            fd = os.open(label, os.O_RDWR | os.O_CREAT, 0o600)
        except FileNotFoundError:
            continue
        with contextlib.suppress(OSError):
            fcntl.flock(fd, fcntl.LOCK_SH)
        if _is_still(fd, label):
            with contextlib.suppress(OSError):  # On a full disk, the folders go by their age alone.
                os.ftruncate(fd, os.write(fd, os.fsencode(f"{os.uname().nodename}\0{workspace}\0")))
            return fd
        os.close(fd)


def _is_still(fd: int, label: Path) -> bool:
    """False if a prune took the folder while we waited for the lock."""
    try:
        return os.path.samestat(os.fstat(fd), label.stat())
    except FileNotFoundError:
        return False


def drop_unused(
    home: Path, seconds: float | None, awaited: Collection[Path], *, dry_run: bool
) -> tuple[list[str], int]:
    """Of workspaces that are gone, or were last used over `seconds` ago. Returns those, and the bytes freed."""
    dropped, freed, kept = [], 0, {folder_of(home, workspace) for workspace in awaited}
    for folder in sorted({*(home / "private").glob("*")} - kept):
        going = folder
        if not folder.name.startswith(GOING):  # Or else an earlier prune was cut short.
            try:
                with open(folder / LABEL, "r+b") as label:
                    fcntl.flock(label, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    host, workspace, *_ = [*os.fsdecode(label.read()).split("\0"), ""]
                    stale = seconds is not None and time.time() - os.fstat(label.fileno()).st_mtime > seconds
                    if not (stale or _is_gone(host, workspace)) or not _is_still(label.fileno(), folder / LABEL):
                        continue
                    if not dry_run:
                        # Out of the way first, so that a run which starts now neither waits nor finds half of it.
                        going = folder.rename(folder.with_name(f"{GOING}{os.urandom(8).hex()}"))
            except OSError:
                continue
            dropped.append(workspace or folder.name)
        freed += _bytes_below(going)
        if not dry_run:
            remove_tree(going)
    return dropped, freed


def _is_gone(host: str, workspace: str) -> bool:
    """Another host's disks cannot be seen from here, and a folder that we cannot look at may be there."""
    try:
        os.stat(workspace)
    except OSError as error:
        return host == os.uname().nodename and isinstance(error, FileNotFoundError | NotADirectoryError)
    return False


def _bytes_below(top: Path) -> int:
    total = 0
    with contextlib.suppress(RecursionError):
        for folder, _, names in os.walk(top):
            for name in names:
                with contextlib.suppress(OSError):
                    total += os.lstat(os.path.join(folder, name)).st_size
    return total
