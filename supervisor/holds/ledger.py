"""The record of how long each user has held GPUs, which `supervisor usage` totals.

Each user has one file for each month. A hold adds a line to it for every hour, and overwrites that line as time passes,
so a holder that is killed has already written what it used. A file counts for the user who owns it, and nothing in it
is trusted.
"""

import contextlib
import errno
import os
import re
import stat
import time
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from .. import limits
from ..fs import create_atomically, real_path
from ..journal.values import Json, format_timestamp
from ..procfs import user_name
from .lockfile import FALLBACK_FOLDER, PREFERRED_FOLDER, create_lock_folder, lock_folder_error, open_shared

DEFAULT_FOLDER = Path("/var/tmp/supervisor-usage")
FILE_NAME = re.compile(r"[0-9]{4}-[0-9]{2}\.[0-9a-f]{8}\.usage")
# In milliseconds: the start since the epoch, the length, the GPU time, and the part of it that was idle.
LINE = re.compile(rb"([0-9]{13}) ([0-9]{13}) ([0-9]{13}) ([0-9]{13})")
LINE_SECONDS = HOUR = 3600
MAX_GPUS = 256


def ledger_folder(lock_folder: Path) -> Path:
    """Return the folder of the usage files. The usual lock folder is emptied at each boot, so they are not in it."""
    is_default = lock_folder in (real_path(PREFERRED_FOLDER), real_path(FALLBACK_FOLDER))
    return DEFAULT_FOLDER if is_default else lock_folder / "usage"


class UsageWriter:
    """Records one hold's GPU time. Its methods raise OSError or UsageError if the folder cannot be used."""

    def __init__(self, lock_folder: Path) -> None:
        self._folder = ledger_folder(lock_folder)
        self._fd: int | None = None
        self._offset = 0
        self._start = self._seconds = self._held = self._idle = 0.0

    def add(self, seconds: float, gpus: float, idle_gpus: float) -> None:
        """Record that this many GPUs were held for the last `seconds`, and how many of them were idle."""
        if self._seconds >= LINE_SECONDS:
            self.close()
        if self._fd is None:
            self._start, self._seconds, self._held, self._idle = time.time() - seconds, 0, 0, 0
            self._fd, self._offset = self._append_line()
        self._seconds += seconds
        self._held += seconds * gpus
        self._idle += seconds * idle_gpus
        os.pwrite(self._fd, self._line(), self._offset)

    def close(self) -> None:
        if self._fd is not None:
            os.close(self._fd)
            self._fd = None

    def _line(self) -> bytes:
        values = (self._start, self._seconds, self._held, self._idle)
        return b"\n%013d %013d %013d %013d" % tuple(round(1000 * value) for value in values)

    def _append_line(self) -> tuple[int, int]:
        """Append a line to our file of this month. Return a descriptor that can overwrite it, and its offset."""
        path, line = self._own_file(), self._line()
        with open(open_shared(path, os.O_WRONLY | os.O_APPEND), "wb", 0) as file:
            written = file.write(line)
            if written != len(line):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return open_shared(path, os.O_WRONLY), file.tell() - len(line)

    def _own_file(self) -> Path:
        create_lock_folder(self._folder)
        month, own = time.strftime("%Y-%m", time.gmtime()), _list_files(self._folder)[os.geteuid()]
        for path in own:
            os.utime(path, follow_symlinks=False)  # systemd deletes what lies untouched in /var/tmp for 30 days.
        if current := [path for path in own if path.name.startswith(month)]:
            return current[0]
        with create_atomically(path := self._folder / f"{month}.{os.urandom(4).hex()}.usage", 0o644) as fd:
            pass
        os.close(fd)
        return path


def _list_files(folder: Path) -> defaultdict[int, list[Path]]:
    """Return the usage files by owner, newest first. One that someone else could have written is left out."""
    if folder.is_symlink():
        raise OSError(errno.ELOOP, "it is a symbolic link")
    files, seen = defaultdict(list), set()
    for name in sorted(filter(FILE_NAME.fullmatch, os.listdir(folder)), reverse=True):
        with contextlib.suppress(OSError):
            status = (folder / name).lstat()
            if stat.S_ISREG(status.st_mode) and not status.st_mode & 0o022 and status.st_ino not in seen:
                seen.add(status.st_ino)
                files[status.st_uid].append(folder / name)
    return files


@dataclass
class _Total:
    """One user's GPU time in seconds, and how many of the user's lines and files could not be counted."""

    held: float = 0
    idle: float = 0
    skipped: int = 0
    first: float = float("inf")

    def add_line(self, line: bytes, since: float, now: float) -> None:
        """Add the part of a line that is after `since`."""
        if not (match := LINE.fullmatch(line)):
            self.skipped += 1
            return
        start, seconds, held, idle = (int(value) / 1000 for value in match.groups())
        end = start + seconds
        if (
            end > now + HOUR
            or seconds > limits.MAX_DURATION_SECONDS
            or not idle <= held <= MAX_GPUS * (seconds + 0.001)
        ):
            self.skipped += 1
        elif seconds and end > since:
            part = min(1, (end - since) / seconds)
            self.held, self.idle = self.held + part * held, self.idle + part * idle
            self.first = min(self.first, start)


def _total(paths: list[Path], since: float) -> _Total:
    total, now = _Total(), time.time()
    budget, lines_left = limits.MAX_USAGE_BYTES, limits.MAX_USAGE_LINES
    for path in paths:
        try:
            with open(open_shared(path, os.O_RDONLY), "rb") as file:
                content = file.read(min(budget, size := os.fstat(file.fileno()).st_size))
        except OSError:
            total.skipped += 1
            continue
        lines = content.split(b"\n", lines_left)
        total.skipped += size > len(content) or len(lines) > lines_left
        for line in filter(None, lines[:lines_left]):
            total.add_line(line, since, now)
        budget, lines_left = budget - len(content), max(0, lines_left - len(lines))
    return total


def usage_by_user(lock_folder: Path, since: float | None) -> Json:
    """Return each user's GPU hours, most first, as `supervisor usage --json` prints them."""
    folder = ledger_folder(lock_folder)
    try:
        files = _list_files(folder)
    except FileNotFoundError:
        files = defaultdict(list)
    except OSError as error:
        raise lock_folder_error(folder, error) from None
    totals = {user_name(uid): _total(paths, since or 0) for uid, paths in files.items()}
    start = since if since is not None else min((t.first for t in totals.values() if t.held), default=None)
    return {
        "folder": str(folder),
        "since": None if start is None else format_timestamp(int(start * 1e9)),
        "users": [
            {
                "user": user,
                "gpu_hours": round(total.held / HOUR, 7),
                "idle_hours": round(total.idle / HOUR, 7),
                "skipped": total.skipped,
            }
            for user, total in sorted(totals.items(), key=lambda item: (-item[1].held, item[0]))
            if total.held or total.skipped
        ],
    }
