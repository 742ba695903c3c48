"""Private temp folders, one for each sandbox. They share a parent, so that one rule hides them from each other."""

import contextlib
import os
import stat
import time
from collections.abc import Callable
from pathlib import Path

from .. import locking
from ..errors import UsageError
from ..fs import remove_tree

MAX_TMPDIR_BYTES = 50  # A socket's whole path must fit in 108 bytes.
ABANDONED_SECONDS = 60
OWNER = "owner"  # In a retained folder, a link back to the link that retains it.
KEPT = "kept"  # Holds ID/tmp for each run whose temp files are not, or not yet, in the state folder.


def choose_scratch_root(is_outside: Callable[[Path], bool]) -> Path:
    """Create and return the user's parent folder for temp folders, at a short path that `is_outside` accepts."""
    for parent in filter(None, (os.environ.get("TMPDIR"), "/tmp", "/var/tmp")):
        root = Path(os.path.realpath(parent), f"supervisor-{os.geteuid()}")
        if len(os.fsencode(root.parent)) <= MAX_TMPDIR_BYTES and is_outside(root) and _make_private(root):
            return root
    raise UsageError(
        "there is no usable place for the agent's temp folder",
        hint="Set TMPDIR to a short path that you can write to, outside the workspace and any --allow-write path",
    )


def _make_private(root: Path) -> bool:
    """Create a folder if needed, and return whether it is ours and closed to other users."""
    with contextlib.suppress(OSError):
        root.mkdir(mode=0o700, exist_ok=True)
        status = root.lstat()
        return stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid() and not status.st_mode & 0o077
    return False


class Scratch:
    """A private temp folder. It is locked while in use, so that a later run can remove what a killed run left."""

    def __init__(self, root: Path) -> None:
        if not _make_private(root):
            raise UsageError(
                f"{root} belongs to another user, or other users can open it",
                hint="Remove it, or set TMPDIR to another folder",
            )
        _remove_abandoned(root)
        self.path = root / os.urandom(4).hex()
        self.path.mkdir(mode=0o700)
        self._fd = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY)
        locking.lock_if_supported(self._fd, shared=True)

    def retain(self, link: Path) -> None:
        """Create a link to the folder. While that exists, neither `close` nor a later run removes the folder."""
        (self.path / OWNER).symlink_to(link.absolute())
        link.symlink_to(self.path)

    def close(self) -> None:
        if not is_retained(self.path):
            remove_tree(self.path)
        os.close(self._fd)


def is_retained(path: Path) -> bool:
    """Return whether a temp folder still has the link that `Scratch.retain` made."""
    try:
        return os.readlink(os.readlink(path / OWNER)) == str(path)
    except OSError:
        return False


def _remove_abandoned(root: Path) -> None:
    for path in root.iterdir():
        with contextlib.suppress(OSError):
            is_old = time.time() - path.lstat().st_ctime > ABANDONED_SECONDS
            if is_old and path.name != KEPT and not is_retained(path):
                fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
                try:
                    if locking.try_lock_once(fd):
                        remove_tree(path)
                finally:
                    os.close(fd)
