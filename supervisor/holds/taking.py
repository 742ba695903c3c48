"""Taking several resources, all or nothing."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from urllib.parse import unquote

from .. import text
from ..console import notice
from ..errors import HoldBusy
from ..journal.values import Json, plain
from ..journal.writer import Journal
from ..policy.schema import Hold
from .folder import create_folder, lock_path, unusable
from .label import Label
from .lock import Lock

RETRY_SECONDS = 0.02


@contextmanager
def take_holds(
    wanted: Hold, folder: Path, purpose: str, run: str, journal: Journal, heed: Callable[[], None]
) -> Iterator[list[int]]:
    """Yields the locks' descriptors, for the sandbox's first process to share."""
    with ExitStack() as stack:
        locks: dict[str, Lock] = {}
        for resource in sorted(set(wanted.resources)):
            create_folder(folder)
            try:
                locks[resource] = Lock(lock_path(folder, resource))
            except OSError as error:
                raise unusable(lock_path(folder, resource), error) from None
            stack.callback(locks[resource].close)
        _wait(locks, wanted.timeout, heed)

        label = Label.ours(wanted.holder, purpose, run)

        def note(type: str) -> None:
            neighbours = _neighbours(folder, set(locks)) if locks else []
            for resource in locks:
                data = {"resource": resource, "holder": label.holder, "purpose": purpose}
                journal.append(type, plain(data | {"neighbours": neighbours}))

        for lock in locks.values():
            lock.write(label)
        note("hold.acquire")
        stack.callback(note, "hold.release")
        yield [lock.fd for lock in locks.values()]


def _wait(locks: dict[str, Lock], timeout: float | None, heed: Callable[[], None]) -> None:
    began, told = time.monotonic(), None
    while busy := next((resource for resource, lock in locks.items() if not lock.try_take()), None):
        for lock in locks.values():
            lock.release()
        label = locks[busy].label()
        said = f"{busy} is held by {label.describe() if label else 'a process that left no label'}"
        if timeout is not None and time.monotonic() - began >= timeout:
            raise HoldBusy(f"{said}. Gave up after {text.duration(timeout)}; --hold-timeout sets how long.")
        if told != (busy, label):
            told = (busy, label)
            notice(f"{said}. Waiting.")
        heed()
        time.sleep(RETRY_SECONDS)


def _neighbours(folder: Path, ours: set[str]) -> list[Json]:
    found = []
    for path in sorted(folder.glob("*.lock")):
        if (resource := unquote(path.stem)) not in ours:
            try:
                lock = Lock(path)
            except OSError:
                continue
            if (label := lock.label()) and not lock.try_take():
                found.append({"resource": resource, "holder": label.holder, "purpose": label.purpose})
            lock.close()
    return found
