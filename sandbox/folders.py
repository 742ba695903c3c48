"""What we have learned of folders, so that a call in one can go on without a second stop or the host's word.

folder PATH    the host answers 1 if it records nothing in or below this one
"""

from .paths import Paths
from .wire import Events

MOST_FOLDERS = 50_000


class Folders:
    """All by their real paths. Forgetting one only costs time."""

    def __init__(self, paths: Paths, events: Events) -> None:
        self._paths = paths
        self._events = events
        # Something was made in each, so no guard will refuse the next. True if the host records nothing there.
        self.writable: dict[bytes, bool] = {}

    def note_writable(self, folder: bytes) -> None:
        if folder not in self.writable:
            path = self._paths.inside(folder + b"/x")
            self._note(folder, not path or self._events.ask(b"folder", path[:-2]) == b"1")

    def note_new(self, parent: bytes, name: bytes) -> None:
        """A folder that is being made in a writable one."""
        if self.writable[parent]:
            self._note(parent + b"/" + name, True)

    def _note(self, folder: bytes, unrecorded: bool) -> None:
        if len(self.writable) >= MOST_FOLDERS:
            self.writable.clear()
        self.writable[folder] = unrecorded
