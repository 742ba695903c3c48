"""Notice that a workspace was moved, removed or replaced.

The recorder reads the folder through a descriptor, and each sandbox finds it by its path. If the two part, the checks
would run on one tree and the verdict would name another.
"""

import os
from pathlib import Path

from .. import text
from ..backends.access import Confinement
from ..errors import WorkspaceMoved
from ..tree.workspace import WorkspaceDisk


def _identity(path: Path) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_dev, status.st_ino


class WorkspacePlace:
    def __init__(self, confinement: Confinement, disk: WorkspaceDisk) -> None:
        original = confinement.copy.original if confinement.copy else None  # A copy shows parts of it.
        self._folders = {path: _identity(path) for path in (disk.host_root, original) if path}
        self._disk = disk
        self._was_away: Path | None = None

    def _moved(self) -> Path | None:
        return next((path for path, identity in self._folders.items() if _identity(path) != identity), None)

    def has_moved(self) -> bool:
        return self._moved() is not None

    def observe(self, *, is_mounted: bool) -> None:
        """Look while a sandbox runs. One that has the folder mounted is not affected if it is moved and put back."""
        if not is_mounted:
            self._was_away = self._was_away or self._moved()

    def require_unmoved(self) -> None:
        """Raise WorkspaceMoved unless the workspace is where it was."""
        if path := self._moved():
            what = "replaced by another folder" if os.path.lexists(path) else "moved or removed"
        elif path := self._was_away:
            what = "moved away and back"
        else:
            return
        message = f"the workspace {text.path(path)} was {what} during the run, so the run cannot be judged."
        if self._disk.host_root == path and (now := self._present_path()) and now != path:
            message += f" The folder that it worked in is now {text.path(now)}"
        raise WorkspaceMoved(message)

    def _present_path(self) -> Path | None:
        try:
            fd = self._disk.open(b".", os.O_PATH)
        except OSError:
            return None
        path = Path(os.readlink(f"/proc/self/fd/{fd}"))
        os.close(fd)
        return path if path.is_dir() else None
