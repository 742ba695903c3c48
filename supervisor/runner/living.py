"""A mark for each unsealed run of this host, so that finding the dead ones never means reading every run."""

import contextlib
import fcntl
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from ..durable import sync_folder
from ..holds.label import boot_id, process_stat, start_ticks
from ..home import Home, RunFolder, new_id


class Mark:
    """Locked while its run lives. It names the process too, for file systems without locks."""

    def __init__(self, home: Home) -> None:
        """Makes the run's folder too, and only afterwards: no kill can leave a folder that nobody will look at."""
        if not home.living.is_dir():
            home.living.mkdir(parents=True, exist_ok=True)
            sync_folder(home.living.parent)
            sync_folder(home.path)
        self._fd, draft = tempfile.mkstemp(prefix=".", dir=home.living)
        try:
            with contextlib.suppress(OSError):
                fcntl.flock(self._fd, fcntl.LOCK_EX)
            os.write(self._fd, f"{os.getpid()} {start_ticks(os.getpid())} {boot_id()}".encode())
            while not self._claim(home, draft):
                pass
        finally:
            os.unlink(draft)
        sync_folder(home.living)
        sync_folder(home.runs)

    def _claim(self, home: Home, draft: str) -> bool:
        run = new_id()
        self._path, self.folder = home.living / run, RunFolder(home.runs / run)
        with contextlib.suppress(FileExistsError):
            os.link(draft, self._path)
            try:
                self.folder.path.mkdir()
            except OSError:
                self._path.unlink()
                raise
            return True
        return False

    def close(self, *, sealed: bool) -> None:
        if sealed:
            self._path.unlink(missing_ok=True)
        os.close(self._fd)


def seal_dead_runs(home: Home) -> None:
    for run, mark in _dead_runs(home):
        from .recovery import recover  # Slow to import, and seldom needed.

        if recover(RunFolder(home.runs / run), home):
            mark.unlink(missing_ok=True)


def _dead_runs(home: Home) -> Iterator[tuple[str, Path]]:
    """Each is ours alone until the next is asked for."""
    for run in home.unsealed_here():
        path = home.living / run
        try:
            fd = os.open(path, os.O_RDWR)
        except OSError:
            continue
        try:
            if _take(fd):
                yield run, path
        finally:
            os.close(fd)


def _take(fd: int) -> bool:
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        pid, _, rest = os.read(fd, 256).decode("ascii", "replace").partition(" ")
        status = process_stat(int(pid)) if pid.isdigit() else None
        return status is None or status[0] == "Z" or rest != f"{status[19]} {boot_id()}"
    return os.fstat(fd).st_nlink > 0
