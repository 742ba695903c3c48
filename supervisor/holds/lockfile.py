"""Lock files in the folder that all users of a machine share.

Only the kernel's lock decides who holds a resource, and its file is never deleted. The file contains a label that
says who holds it and why. Any user may have written that, so it is not trusted.
"""

import contextlib
import errno
import json
import math
import os
import stat
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from urllib.parse import quote

from .. import limits, text
from ..errors import UsageError
from ..fs import create_atomically, real_path
from ..journal.values import format_timestamp, parse_timestamp
from ..locking import try_lock, unlock
from ..procfs import ancestors, boot_id, process_stat, start_ticks, user_name

PREFERRED_FOLDER = Path("/run/lock/supervisor")
FALLBACK_FOLDER = Path("/var/tmp/supervisor-holds")
NAME_MAX = 255
OPTIONAL_KEYS = ("max_seconds", "idle_since", "sandbox_pid")
MAX_PID = (1 << 31) - 1
MAX_HOLD_SECONDS = 1 << 31


def choose_lock_folder(setting: Path | None) -> Path:
    """Return the lock folder. Every user must get the same one, so root's right to create a folder does not count."""
    if setting is not None:
        return setting
    with contextlib.suppress(OSError):
        if PREFERRED_FOLDER.exists() or PREFERRED_FOLDER.parent.stat().st_mode & 0o003 == 0o003:
            return real_path(PREFERRED_FOLDER)
    return real_path(FALLBACK_FOLDER)


def create_lock_folder(folder: Path) -> None:
    """Create the lock folder with mode 1777, unless it exists."""
    if folder.is_dir():
        return
    # Create it under a temporary name, so that nobody sees it before it has the right mode.
    temporary = folder.with_name(f".{folder.name}.{os.urandom(4).hex()}")
    try:
        temporary.mkdir(parents=True)
        temporary.chmod(0o1777)
        temporary.rename(folder)
    except OSError as error:
        with contextlib.suppress(OSError):
            temporary.rmdir()
        if not folder.is_dir():
            raise lock_folder_error(folder, error) from None


def lock_folder_error(path: Path, error: OSError) -> UsageError:
    return UsageError(
        f"cannot use {path} for holds: {error.strerror}",
        hint="The lock folder needs mode 1777 and its files mode 666. Ask its owner to fix that, or have all users "
        "set SUPERVISOR_LOCK_DIR to another folder.",
    )


def _lock_name(resource: str) -> str:
    return quote(os.fsencode(resource), safe="") + ".lock"


def is_lock_name(resource: str, name: str) -> bool:
    """Return whether `name` is the name of this resource's lock file."""
    return bool(resource) and _lock_name(resource) == name


def lock_path(folder: Path, resource: str) -> Path:
    name = _lock_name(resource)
    if len(name) > NAME_MAX:
        raise UsageError(f'the name "{resource[:30]}..." is too long for a hold', hint="Choose a shorter one.")
    return folder / name


def bounded_int(value: object, maximum: int) -> int | None:
    """Return an untrusted value if it is a whole number from 1 to `maximum`, else None."""
    return value if type(value) is int and 0 < value <= maximum else None


def _seconds_since(timestamp: str | None) -> float | None:
    with contextlib.suppress(ValueError, OverflowError):
        return time.time() - parse_timestamp(timestamp or "")
    return None


@dataclass(frozen=True)
class HolderLabel:
    """Who holds a resource or waits for it, and why."""

    holder: str | None = None
    purpose: str | None = None
    pid: int | None = None
    pid_started_at: str | None = None
    since: str | None = None
    boot_id: str | None = None
    user: str | None = None
    run: str | None = None
    max_seconds: int | None = None  # How long the hold can last, if it has a limit.
    idle_since: str | None = None
    sandbox_pid: int | None = None  # The processes below this one are the holder's too.

    @classmethod
    def for_this_process(
        cls, holder: str | None, purpose: str, run: str | None, max_seconds: float | None = None
    ) -> "HolderLabel":
        pid, user = os.getpid(), user_name(os.geteuid())
        now, limit = format_timestamp(time.time_ns()), math.ceil(max_seconds) if max_seconds else None
        return cls(holder or user, purpose, pid, start_ticks(pid), now, boot_id(), user, run, limit)

    @classmethod
    def parse(cls, content: bytes) -> "HolderLabel | None":
        """Parse an untrusted label. Return None if it is not a JSON object."""
        try:
            data = json.loads(text.decode(content))
            values = {field.name: data.get(field.name) for field in fields(cls)}
        except (ValueError, AttributeError, RecursionError):
            return None
        maxima = {"pid": MAX_PID, "sandbox_pid": MAX_PID, "max_seconds": MAX_HOLD_SECONDS}
        for key, value in values.items():
            if key in maxima:
                values[key] = bounded_int(value, maxima[key])
            elif value is not None:
                values[key] = str(value)[: limits.MAX_LABEL_TEXT_CHARACTERS]
        return cls(**values)

    def __getitem__(self, key: str) -> object:
        return vars(self)[key]

    def encode(self) -> bytes:
        values = {key: value for key, value in vars(self).items() if value is not None or key not in OPTIONAL_KEYS}
        return json.dumps(values).encode() + b"\n"

    @property
    def age_seconds(self) -> float | None:
        return _seconds_since(self.since)

    @property
    def idle_seconds(self) -> float | None:
        return _seconds_since(self.idle_since)

    @property
    def seconds_left(self) -> float | None:
        """How long until a holder's time limits have run out, or None if it has none."""
        age = self.age_seconds
        return None if age is None or self.max_seconds is None else max(0, self.max_seconds - max(0, age))

    def owns(self, pid: int) -> bool:
        """Return whether a process is the holder, or one that it started."""
        return not {self.pid, self.sandbox_pid}.isdisjoint((pid, *ancestors(pid)))

    @property
    def stopped(self) -> bool:
        """Whether the holder's process is suspended, for example by Ctrl-Z."""
        status = process_stat(self.pid) if self.pid else None
        return status is not None and status[19] == self.pid_started_at and status[0] in ("T", "t")

    def describe(self, *, holding: bool = True) -> str:
        facts = [
            self.user and f"user {self.user}",
            self.pid and f"pid {self.pid}",
            (age := self.age_seconds) is not None and text.duration(age),
            holding and (left := self.seconds_left) and f"ends within {text.duration(left)}",
            (idle := self.idle_seconds) and f"idle for {text.duration(idle)}",
            self.stopped and "stopped",
        ]
        details = ", ".join(str(fact) for fact in facts if fact)
        description = f"{self.holder or 'someone'}" + (f" ({details})" if details else "")
        return text.printable(description + (f': "{self.purpose}"' if self.purpose else ""))


def owned_processes(
    label: HolderLabel, all_labels: Sequence[HolderLabel], processes: Mapping[int, int | None]
) -> dict[int, int | None]:
    """Return the processes of one of a GPU's holders. A process below several holders belongs to the nearest."""
    below = [other for other in all_labels if other.pid and other.pid != label.pid and label.owns(other.pid)]
    return {pid: memory for pid, memory in processes.items() if label.owns(pid) and not any(o.owns(pid) for o in below)}


def open_shared(path: Path, flags: int, kind: int = stat.S_IFREG) -> int:
    """Open a file that any user may have created, without blocking. Refuse a symlink, or a type other than `kind`."""
    # Without O_CREAT: in a sticky folder the kernel refuses it on another user's file.
    fd = os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY)
    if stat.S_IFMT(os.fstat(fd).st_mode) != kind:
        os.close(fd)
        raise OSError(errno.EINVAL, "it is not a regular file")
    return fd


def read_label(fd: int) -> bytes:
    return os.pread(fd, limits.MAX_LABEL_BYTES, 0)


def write_label(fd: int, label: HolderLabel) -> None:
    data = label.encode()
    # Truncate last: ext4 flushes a file that was emptied and written again when it is closed.
    # The spaces cover the end of a longer label, so that a reader finds valid JSON meanwhile.
    os.pwrite(fd, data.ljust(min(os.fstat(fd).st_size, limits.MAX_LABEL_BYTES)), 0)
    os.ftruncate(fd, len(data))


class ResourceLock:
    """A resource's open lock file, which is created if needed. It is not locked at first."""

    def __init__(self, path: Path) -> None:
        self.held = False
        try:
            self.fd = _open_lock_file(path)
        except FileNotFoundError:
            with contextlib.suppress(FileExistsError):
                with create_atomically(path, 0o666) as fd:
                    pass
                os.close(fd)
            self.fd = _open_lock_file(path)

    @property
    def fds(self) -> list[int]:
        return [self.fd]

    def try_acquire(self) -> bool:
        self.held = try_lock(self.fd)
        return self.held

    def set_label(self, label: HolderLabel) -> None:
        with contextlib.suppress(OSError):  # With a read-only file or a full disk, the lock still works.
            write_label(self.fd, label)

    def release(self) -> None:
        if self.held:
            self.held = False
            with contextlib.suppress(OSError):
                os.ftruncate(self.fd, 0)
            unlock(self.fd)

    def close(self) -> None:
        self.release()
        os.close(self.fd)


def _open_lock_file(path: Path) -> int:
    try:
        return open_shared(path, os.O_RDWR)
    except PermissionError:
        return open_shared(path, os.O_RDONLY)  # flock(1) creates files that other users cannot write.
