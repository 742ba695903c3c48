"""Find a private folder on a workspace's own mount, where a hard link or a rename from the workspace works."""

import os
import stat
from pathlib import Path


def storage_beside(workspace: Path, state: Path) -> Path | None:
    """Return the state folder if it shares the workspace's mount, or else a folder of ours there, which may not exist.

    That folder lies as high above the workspace as the user may write. Returns None if the user may write nowhere.
    """
    mount = _mount_id(workspace)
    if _mount_id(next(filter(os.path.exists, (state, *state.parents)))) == mount:
        return state
    for parent in reversed(workspace.parents):
        folder = parent / f".supervisor-{os.geteuid()}"
        if _mount_id(parent) == mount and (
            _is_private(folder) if os.path.lexists(folder) else os.access(parent, os.W_OK)
        ):
            return folder
    return None


def create_beside(workspace: Path, state: Path, link: Path) -> None:
    """Create the folder `link`, which is in a run's folder. If it can be, it is a symlink to the workspace's disk."""
    storage = storage_beside(workspace, state)
    if storage is None or storage == state:
        link.mkdir(mode=0o700)
        return
    storage.mkdir(mode=0o700, exist_ok=True)
    if not _is_private(storage):
        raise PermissionError(0, f"{storage} is not a private folder of yours")
    (target := storage / link.parent.name / link.name).mkdir(parents=True, exist_ok=True)
    link.symlink_to(target)


def _is_private(folder: Path) -> bool:
    status = folder.lstat()
    return stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid() and not status.st_mode & 0o077


def _mount_id(path: Path) -> str | None:
    """Identify a path's mount. The device is not enough: the kernel refuses a link between two mounts of one disk."""
    try:
        fd = os.open(path, os.O_PATH)
    except OSError:
        return None
    try:
        return Path(f"/proc/self/fdinfo/{fd}").read_text().partition("mnt_id:")[2].partition("\n")[0]
    finally:
        os.close(fd)
