"""Runs of one user that share a workspace, as in a sweep. Each may have recorded the others' changes."""

import contextlib
import fcntl
import os
from collections.abc import Iterator
from hashlib import sha256
from pathlib import Path

from ..holds.lock import is_locked, publishing
from .record import Run


@contextlib.contextmanager
def sharing_the_workspace(run: Run) -> Iterator[None]:
    """Each run keeps a locked file, to which those that come later add their ids."""
    folder = run.request.home.path / "sharing"
    prefix = sha256(os.fsencode(run.request.workspace)).hexdigest()[:16]
    ours = folder / f"{prefix}.{run.id}"
    folder.mkdir(exist_ok=True)
    with publishing(ours, 0o600) as fd, contextlib.suppress(OSError):
        fcntl.flock(fd, fcntl.LOCK_EX)
    try:
        earlier = [path.suffix[1:] for path in folder.glob(f"{prefix}.*") if path != ours and _greet(path, run.id)]
        try:
            yield
        finally:
            if others := sorted({*earlier, *ours.read_text().split()}):
                run.journal.append("run.neighbours", {"runs": others})
    finally:
        ours.unlink(missing_ok=True)
        os.close(fd)


def _greet(path: Path, id: str) -> bool:
    """Whether that run is alive."""
    with contextlib.suppress(OSError), open(os.open(path, os.O_RDWR | os.O_APPEND), "wb", 0) as theirs:
        if is_locked(theirs.fileno()):
            theirs.write(f"{id}\n".encode())
            return True
        path.unlink()
    return False
