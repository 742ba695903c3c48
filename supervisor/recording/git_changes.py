"""Journal what the run does to refs, indexes and stashes, by reading each around the calls that write it."""

from ..journal.writer import Journal
from ..store.writer import StoreWriter
from ..tree.git_folder import LIST_FILES, PACKED_REFS, GitFolder, git_change, state_name
from ..tree.workspace import WorkspaceDisk

Values = dict[bytes, bytes | None]
MovedRefs = dict[tuple[bytes, bytes], tuple[bytes | None, bytes | None]]  # By git folder and ref: first and last.


class GitChanges:
    def __init__(self, disk: WorkspaceDisk, journal: Journal, store: StoreWriter) -> None:
        self.moved: MovedRefs = {}
        self._disk, self._journal, self._store = disk, journal, store
        self._folders: dict[bytes, GitFolder] = {}
        self._pending: dict[bytes, dict[bytes, Values]] = {}  # By git folder and name, the values before the call.

    def before_change(self, repository: bytes, rest: bytes) -> None:
        pending = self._pending.setdefault(repository, {})
        if (name := state_name(rest)) and name not in pending:
            pending[name] = self._read(repository, name)

    def after_change(self, repository: bytes, rest: bytes) -> None:
        pending, file = self._pending.get(repository, {}), state_name(rest)
        if file is None or file not in pending:
            return
        before, after = pending.pop(file), self._read(repository, file)
        for name in sorted({*before, *after}):
            if before.get(name) != after.get(name):
                self._record(repository, name, before.get(name), after.get(name))
                for other in (name, *[PACKED_REFS] * name.startswith(b"refs/")):
                    if other in pending:
                        pending[other][name] = after.get(name)

    def _read(self, repository: bytes, name: bytes) -> Values:
        folder = self._folders.setdefault(repository, GitFolder(self._disk, repository))
        return folder.read_refs() if name == PACKED_REFS else {name: folder.read(name)}

    def _record(self, repository: bytes, name: bytes, before: bytes | None, after: bytes | None) -> None:
        if name not in LIST_FILES:
            self.moved[repository, name] = self.moved.get((repository, name), (before,))[0], after
        if change := git_change(repository, name, before, after, self._store):
            self._journal.append(change)
