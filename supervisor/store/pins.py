"""What a writer relies on that no journal names yet. `prune` keeps all of it, and so is safe beside live runs."""

import contextlib
import fcntl
import os
from collections.abc import Callable, Iterator
from pathlib import Path

from ..durable import write_all
from ..errors import UsageError

_open: dict[Path, "Pins"] = {}


class Pins:
    """A file of digests, named after the writer's pack and locked for as long as the writer lives."""

    def __init__(self, store: Path, pack: str) -> None:
        self._store = store
        self._path = store / "pins" / pack
        self._path.parent.mkdir(exist_ok=True)
        self._gate = _open_gate(store)
        while True:
            self._fd = os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o600)
            with contextlib.suppress(OSError):  # Where locks do not work, nothing is ever collected.
                fcntl.flock(self._fd, fcntl.LOCK_EX)
            if os.fstat(self._fd).st_nlink:  # Or else it was taken for a dead writer's before we had locked it.
                break
            os.close(self._fd)
        self._failed = False
        _open[store] = self

    @staticmethod
    def of(store: Path) -> "Pins | None":
        """Those of this process's writer."""
        return _open.get(store)

    def add(self, digests: bytes, still_there: Callable[[], bool]) -> bool:
        """Whether these objects are there and will stay. It never waits: during a prune, the answer is no."""
        try:
            fcntl.flock(self._gate, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            return not isinstance(error, BlockingIOError) and still_there()
        try:
            if self._failed or not still_there():
                return False
            write_all(self._fd, digests)
            # On NFS, taking a lock sends what was written to the server.
            fcntl.flock(self._fd, fcntl.LOCK_EX)
        except OSError:
            self._failed = True  # What follows half a digest could not be read.
        finally:
            fcntl.flock(self._gate, fcntl.LOCK_UN)
        return not self._failed

    def close(self) -> None:
        if _open.get(self._store) is self:
            del _open[self._store]
        self._path.unlink(missing_ok=True)
        os.close(self._fd)
        os.close(self._gate)


def _open_gate(store: Path) -> int:
    return os.open(store / "lock", os.O_RDWR | os.O_CREAT, 0o600)


@contextlib.contextmanager
def frozen(store: Path) -> Iterator[None]:
    """While this lasts, nobody comes to rely on another object."""
    gate = _open_gate(store)
    try:
        try:
            fcntl.flock(gate, fcntl.LOCK_EX)
        except OSError as error:
            raise UsageError(f"cannot lock {store} ({error.strerror}), so pruning could harm a live run.") from None
        yield
    finally:
        os.close(gate)


def in_use(store: Path) -> tuple[set[str], set[bytes]]:
    """The packs that are being written, and the objects that their writers rely on. Dead writers' files go."""
    packs, digests = set(), set[bytes]()
    for path in (store / "pins").glob("*"):
        with contextlib.suppress(FileNotFoundError), open(path, "r+b") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                path.unlink()
            except BlockingIOError:
                packs.add(path.name)
                digests.update(iter(lambda: file.read(32), b""))
    return packs, digests
