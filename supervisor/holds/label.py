"""A lock file's content: who holds it and why. Anyone may have written it, so it is only ever shown."""

import contextlib
import json
import os
import pwd
import time
from collections.abc import Iterator
from dataclasses import dataclass, fields
from pathlib import Path

from .. import maxima, text
from ..journal.values import seconds_of, timestamp


@dataclass(frozen=True)
class Label:
    holder: str | None = None
    purpose: str | None = None
    pid: int | None = None
    pid_started_at: str | None = None
    since: str | None = None
    boot_id: str | None = None
    user: str | None = None
    run: str | None = None

    @classmethod
    def ours(cls, holder: str | None, purpose: str, run: str | None) -> "Label":
        pid, user = os.getpid(), user_name(os.geteuid())
        now = timestamp(time.time_ns())
        return cls(holder or user, purpose, pid, start_ticks(pid), now, boot_id(), user, run)

    @classmethod
    def parse(cls, saved: bytes) -> "Label | None":
        try:
            data = json.loads(text.decode(saved))
            values = {field.name: data.get(field.name) for field in fields(cls)}
        except (ValueError, AttributeError, RecursionError):
            return None
        pid = values.pop("pid")
        texts = {key: str(value)[: maxima.LABEL_TEXT_CHARACTERS] for key, value in values.items() if value is not None}
        return cls(pid=pid if type(pid) is int and 0 < pid < 1 << 31 else None, **texts)

    def __getitem__(self, key: str) -> object:
        return vars(self)[key]

    def encode(self) -> bytes:
        return json.dumps(vars(self)).encode() + b"\n"

    @property
    def age(self) -> float | None:
        with contextlib.suppress(ValueError, OverflowError):
            return time.time() - seconds_of(self.since or "")
        return None

    @property
    def stopped(self) -> bool:
        status = process_stat(self.pid) if self.pid else None
        return status is not None and status[19] == self.pid_started_at and status[0] in ("T", "t")

    def describe(self) -> str:
        facts = [
            self.user and f"user {self.user}",
            self.pid and f"pid {self.pid}",
            (age := self.age) is not None and text.duration(age),
            self.stopped and "stopped",
        ]
        about = ", ".join(str(fact) for fact in facts if fact)
        said = f"{self.holder or 'someone'}" + (f" ({about})" if about else "")
        return text.printable(said + (f': "{self.purpose}"' if self.purpose else ""))


def process_stat(pid: int) -> list[str] | None:
    """The fields of /proc/PID/stat from the state on."""
    try:
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].decode().split() or None
    except OSError:
        return None


def start_ticks(pid: int) -> str | None:
    """Unlike psutil's create_time(), these do not move with the clock."""
    status = process_stat(pid)
    return status[19] if status else None


def ancestors(pid: int) -> Iterator[int]:
    while (status := process_stat(pid)) and (pid := int(status[1])):
        yield pid


def boot_id() -> str | None:
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return None


def user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)
