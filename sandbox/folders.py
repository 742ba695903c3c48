"""What we have learned of folders, so that a call in one can go on without a second stop or the host's word."""

from .paths import Paths

MOST_FOLDERS = 50_000


class Folders:
    """All by their real paths. Forgetting one only costs time."""

    def __init__(self, paths: Paths) -> None:
        self._paths = paths
        self.writable: set[bytes] = set()  # Something was made here, so no guard will refuse the next.
        self._ignored: set[bytes] = set()  # The host records nothing in or below these.

    def note_writable(self, folder: bytes) -> None:
        _add(self.writable, folder)

    def note_ignored(self, folder: bytes) -> None:
        _add(self._ignored, folder)

    def note_new(self, parent: bytes, name: bytes) -> None:
        """A folder that is being made in a writable one."""
        self.note_writable(parent + b"/" + name)
        if parent in self._ignored:
            self.note_ignored(parent + b"/" + name)

    def is_ignored(self, folder: bytes) -> bool:
        return folder in self._ignored

    def is_of_no_interest(self, folder: bytes) -> bool:
        return folder in self.writable and (folder in self._ignored or not self._paths.inside(folder + b"/x"))


def _add(folders: set[bytes], folder: bytes) -> None:
    if len(folders) >= MOST_FOLDERS:
        folders.clear()
    folders.add(folder)
