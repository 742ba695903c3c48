"""Where the daemon and its jobs say what nobody is there to hear. Failing to say it stops nothing."""

import contextlib
import os
import select
import shutil
import time
from collections.abc import Callable
from pathlib import Path

from .. import maxima
from ..journal.values import timestamp
from ..log import log

DAEMON_LOG = "daemon.log"
JOBS_LOG = "jobs.log"


def tell(level: str, event: str, **facts: object) -> None:
    """A line is dropped if whoever reads standard error has stopped reading."""
    with contextlib.suppress(OSError):
        if select.select([], [2], [], 0)[1]:
            log(level, event, **facts)


def open_log(path: Path) -> int:
    return os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)


def appending(path: Path, run: str) -> Callable[[bytes], None]:
    def append(line: bytes) -> None:
        with open(open_log(path), "ab") as file:
            file.write(f"{timestamp(time.time_ns())} {run} ".encode() + line)

    return append


def trim(path: Path) -> None:
    """In place, since others have it open."""
    with contextlib.suppress(OSError):
        if path.stat().st_size > maxima.DAEMON_LOG_BYTES:
            with contextlib.suppress(OSError):
                shutil.copy(path, f"{path}.1")
            os.truncate(path, 0)
