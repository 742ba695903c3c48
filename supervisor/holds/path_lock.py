"""A hold on a path outside the lock folder. The file exists only while it is held.

Other libraries keep such a file with no kernel lock, so here a label alone counts as a hold if its process is alive.
"""

import contextlib
import os
from pathlib import Path

from ..fs import create_atomically
from ..locking import is_locked, lock, try_lock, unlock
from ..procfs import process_stat
from .lockfile import HolderLabel, open_shared, read_label, write_label
from .status import FREE, HELD, UNDECIDED, ResourceState


def read_state(path: Path) -> ResourceState:
    """Return whether the hold at `path` is free, held or undecided, without taking it."""
    try:
        fd = open_shared(path, os.O_RDONLY)
    except FileNotFoundError:
        return ResourceState(str(path), FREE)
    except OSError as error:
        return ResourceState(str(path), UNDECIDED, why=f"it cannot be read ({error.strerror})")
    with open(fd, "rb", 0):
        if is_locked(fd):
            return ResourceState(str(path), HELD, locked=True, label=HolderLabel.parse(read_label(fd)))
        return _state_from_label(path, read_label(fd))


def _state_from_label(path: Path, content: bytes) -> ResourceState:
    """Return the state of a file that nobody has locked, judged by the label in it."""
    name, label = str(path), HolderLabel.parse(content)
    if not content.strip() or (label and label.boot_id):  # Our labels have a boot id, and need a lock to count.
        return ResourceState(name, FREE)
    if label is None or label.pid is None:
        return ResourceState(
            name, UNDECIDED, why="the file's content does not name a holder. Remove it if nobody needs it"
        )
    try:
        os.kill(label.pid, 0)
    except ProcessLookupError:
        return ResourceState(name, FREE)
    except PermissionError:
        pass
    status = process_stat(label.pid)
    if status is None or not (label.pid_started_at or "").isdigit():
        why = f"process {label.pid} is running, but may not be the one that wrote the file"
        return ResourceState(name, UNDECIDED, label=label, why=why)
    alive = status[19] == label.pid_started_at and status[0] != "Z"
    return ResourceState(name, HELD, locked=True, label=label) if alive else ResourceState(name, FREE)


def try_acquire(path: Path, label: HolderLabel) -> int | None:
    """Take the hold at `path` and return the locked descriptor, or return None if it is not free."""
    while True:
        try:
            fd = open_shared(path, os.O_RDWR)
        except FileNotFoundError:
            with contextlib.suppress(FileExistsError):
                with create_atomically(path, 0o666) as fd:
                    lock(fd)
                    write_label(fd, label)
                return fd
            continue
        except OSError:
            if read_state(path).state != FREE:
                return None
            raise
        with contextlib.ExitStack() as stack:
            stack.callback(os.close, fd)
            if not try_lock(fd):
                return None
            # The last holder unlinks the file, perhaps after we had opened it.
            if not _is_same_file(path, fd):
                continue
            if _state_from_label(path, read_label(fd)).state != FREE:
                return None
            write_label(fd, label)
            stack.pop_all()
            return fd


def release(path: Path, fd: int) -> None:
    """Release the hold at `path`, delete its file and close `fd`."""
    with contextlib.suppress(OSError):
        os.ftruncate(fd, 0)  # In a sticky folder, another user's file cannot be unlinked.
        if _is_same_file(path, fd):
            path.unlink()
    unlock(fd)
    os.close(fd)


def _is_same_file(path: Path, fd: int) -> bool:
    try:
        return os.path.samestat(os.fstat(fd), path.lstat())
    except FileNotFoundError:
        return False
