"""Which version of a file a command opened for reading."""

from .. import maxima
from ..journal.values import to_name
from .recorder import Recorder
from .suspects import Suspects


class Reads:
    def __init__(self, recorder: Recorder, suspects: Suspects) -> None:
        self._journal = recorder.journal
        self._ledger = recorder.ledger
        self._suspects = suspects
        self._last: dict[bytes, str | None] = {}

    def opened(self, command: int | None, path: bytes) -> None:
        if self._ledger.ignoring.file(path):
            return
        sha256 = self._present_digest(path)
        if self._last.get(path, "") != sha256:
            self._last[path] = sha256
            self._journal.append("file.read", {"path": to_name(path), "sha256": sha256, "command": command})

    def _present_digest(self, path: bytes) -> str | None:
        """None for a large file that has changed since it was last hashed: a reader is no reason to hash it."""
        ledger = self._ledger
        try:
            status = ledger.look(path)
        except OSError:
            return None
        if status is not None and status.st_size <= maxima.EVERY_VERSION_BYTES:
            self._suspects.read_before_loss(path, status)
        elif status is not None and not ledger.looks_unchanged(path, status):
            return None
        version = ledger.tree.files.get(path)
        return version.sha256 if version and path not in ledger.unreadable else None
