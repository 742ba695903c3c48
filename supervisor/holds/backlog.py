"""The lists of queued jobs that will ask for holds. Each user's daemon keeps one in the lock folder, for all to read.

A job in such a list has no place among the waiters yet, so the list is only for showing.
"""

import contextlib
import json
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from .. import limits
from ..fs import create_atomically, write_all
from ..journal.values import Json
from ..locking import is_locked, lock
from ..procfs import user_name
from .lockfile import HolderLabel, bounded_int, create_lock_folder, open_shared

FILE_NAME = re.compile(r"[0-9a-f]{16}\.backlog")


@dataclass(frozen=True)
class QueuedRequest:
    """What a queued job will ask for, in the words of its policy."""

    label: HolderLabel
    gpus: int | None  # None means all.
    gpu: tuple[str, ...]
    resources: tuple[str, ...]
    gpu_memory: int

    @classmethod
    def from_policy(cls, label: HolderLabel, hold: Json) -> "QueuedRequest":
        """Read an untrusted `hold` table. Raises KeyError or TypeError if it is malformed."""
        gpu, resources = (
            tuple(str(name)[: limits.MAX_LABEL_TEXT_CHARACTERS] for name in hold[key][: limits.MAX_NAMED_RESOURCES])
            for key in ("gpu", "resources")
        )
        gpus = None if hold["gpus"] == "all" else bounded_int(hold["gpus"], 9999) or 0
        return cls(label, gpus, gpu, resources, bounded_int(hold.get("gpu_memory"), limits.MAX_SIZE_BYTES) or 0)

    def encode(self) -> bytes:
        hold = {"gpus": "all" if self.gpus is None else self.gpus, "gpu": self.gpu, "resources": self.resources}
        return json.dumps(vars(self.label) | hold | {"gpu_memory": self.gpu_memory}).encode() + b"\n"


class Backlog:
    """This process's list. It counts only while the process lives, since its file is locked."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._requests: Sequence[QueuedRequest] = []
        self._file = contextlib.ExitStack()

    def publish(self, requests: Sequence[QueuedRequest]) -> None:
        """Replace the list, if it has changed. An empty one has no file."""
        if requests == self._requests:
            return
        with contextlib.ExitStack() as new:
            if requests:
                create_lock_folder(self._folder)
                if not self._requests:
                    queued_requests(self._folder)  # Reading deletes the lists of our earlier daemons.
                with create_atomically(path := self._folder / f"{os.urandom(8).hex()}.backlog", 0o644) as fd:
                    lock(fd)
                    write_all(fd, b"".join(request.encode() for request in requests[: limits.MAX_BACKLOG_JOBS]))
                new.callback(os.close, fd)
                new.callback(path.unlink, missing_ok=True)
            self._file.close()
            self._file, self._requests = new.pop_all(), requests


def queued_requests(folder: Path) -> list[QueuedRequest]:
    """Return the queued jobs of every user whose daemon is running, oldest first."""
    found: dict[str | None, dict[str | None, QueuedRequest]] = {}
    with contextlib.suppress(FileNotFoundError):
        for name in filter(FILE_NAME.fullmatch, os.listdir(folder)):
            with contextlib.suppress(OSError):
                for request in _read_list(folder / name):
                    if len(own := found.setdefault(request.label.user, {})) >= limits.MAX_BACKLOG_JOBS:
                        break
                    own[request.label.run] = request
    return sorted((request for own in found.values() for request in own.values()), key=lambda r: r.label.since or "")


def _read_list(path: Path) -> Iterator[QueuedRequest]:
    with open(fd := open_shared(path, os.O_RDONLY), "rb") as file:
        if not is_locked(fd):
            path.unlink()
            return
        user = user_name(os.fstat(fd).st_uid)
        for _ in range(limits.MAX_BACKLOG_JOBS):
            if not (line := file.readline(limits.MAX_LABEL_BYTES)):
                return
            with contextlib.suppress(ValueError, TypeError, KeyError, RecursionError):
                if label := HolderLabel.parse(line):
                    label = replace(label, user=user, holder=label.holder or user)
                    yield QueuedRequest.from_policy(label, json.loads(line))
