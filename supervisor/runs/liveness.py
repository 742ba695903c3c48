"""Tells live runs from dead ones. Each unsealed run has a mark file, so this never means reading every run."""

import contextlib
import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from msgspec import structs

from ..errors import UsageError
from ..fs import is_still_at, sync_folder
from ..journal.entries import RunStart
from ..journal.values import to_journal_value
from ..locking import lock_if_supported, try_lock_once
from ..procfs import boot_id, process_stat, start_ticks, user_name
from ..state_dir import RunFolder, StateDir, new_run_id
from . import pending

SLURM_SEALING_SECONDS = 75  # How long a node gets to seal a run after Slurm has ended its job.


class AlreadyStarted(UsageError):
    """Another process has already opened this job's run."""


class LivenessMark:
    """A file that is locked while its run is alive. It names the process too, for file systems without locks."""

    def __init__(self, home: StateDir, run: str | None = None) -> None:
        """Create the mark and then the run's folder, so that a kill cannot leave a folder that recovery would miss.

        `run` is a job's id. Only one process on any host gets it, and the others get `AlreadyStarted`.
        """
        if not home.liveness_marks.is_dir():
            home.liveness_marks.mkdir(parents=True, exist_ok=True)
            sync_folder(home.liveness_marks.parent)
            sync_folder(home.path)
        self._fd, temporary = tempfile.mkstemp(prefix=".", dir=home.liveness_marks)
        try:
            lock_if_supported(self._fd)
            os.write(self._fd, f"{os.getpid()} {start_ticks(os.getpid())} {boot_id()}".encode())
            while not self._claim(home, temporary, run):
                if run is not None:
                    raise AlreadyStarted(f"run {run} has started already. A job runs only once.")
        except BaseException:
            os.close(self._fd)
            raise
        finally:
            os.unlink(temporary)
        sync_folder(home.liveness_marks)
        sync_folder(home.runs)

    def _claim(self, home: StateDir, temporary: str, job: str | None) -> bool:
        run = job or new_run_id()
        self._path, self.folder = home.liveness_marks / run, home.run(run)
        if job is None and self.folder.pending.exists():
            return False
        with contextlib.suppress(FileExistsError):
            os.link(temporary, self._path)
            try:
                self.folder.path.mkdir()
            except OSError:
                self._path.unlink()
                raise
            return True
        return False

    def close(self, *, sealed: bool) -> None:
        if sealed:
            pending.remove(self.folder)
            self._path.unlink(missing_ok=True)
        os.close(self._fd)


def with_this_process(start: RunStart) -> RunStart:
    """Return a copy of the entry that names this process as the run's supervisor."""
    return structs.replace(
        start,
        host=to_journal_value(os.uname().nodename),
        boot_id=boot_id(),
        pid=os.getpid(),
        pid_started_at=start_ticks(os.getpid()),
        user=to_journal_value(user_name(os.geteuid())),
    )


def has_ended(folder: RunFolder, home: StateDir) -> bool:
    """Return whether a run is sealed, or nothing is left that could ever seal it."""
    if folder.verdict.exists():
        return True
    # A job gets its mark before it loses its pending file, and may go back into the queue. Hence this order.
    alive = folder.pending.exists() or folder.path.name in home.all_unsealed_ids() or folder.pending.exists()
    with contextlib.suppress(OSError):
        return not alive or time.time() - folder.slurm_ended_marker.stat().st_mtime > SLURM_SEALING_SECONDS
    return False


def has_dead_runs(home: StateDir) -> bool:
    return any(claim_dead_runs(home, home.local_unsealed_ids()))


def claim_dead_runs(home: StateDir, runs: list[str]) -> Iterator[tuple[str, Path]]:
    """Yield each of `runs` whose supervisor has died, and its mark, which stays locked until the next is taken."""
    for run in runs:
        path = home.liveness_marks / run
        try:
            fd = os.open(path, os.O_RDWR)
        except OSError:
            continue
        try:
            if _lock_if_dead(fd) and is_still_at(fd, path):
                yield run, path
        finally:
            os.close(fd)


def _lock_if_dead(fd: int) -> bool:
    try:
        if not try_lock_once(fd):
            return False
    except OSError:
        pid, _, rest = os.read(fd, 256).decode("ascii", "replace").partition(" ")
        status = process_stat(int(pid)) if pid.isdigit() else None
        return status is None or status[0] == "Z" or rest != f"{status[19]} {boot_id()}"
    return True
