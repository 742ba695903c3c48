"""A tree of file versions, whose digest is kept up to date as paths change, and its manifest in the store."""

from bisect import bisect_left
from collections.abc import Iterator, Mapping
from hashlib import sha256
from typing import NamedTuple

from msgspec import Struct

from ..journal.entries import FileChange, FileState
from ..journal.values import canonical, to_name
from ..store.writer import StoreWriter, split_into_chunks

MANIFEST_FORMAT = 1
ROWS_PER_BATCH = 1000  # A manifest's rows take three times the memory of their JSON.


class Version(NamedTuple):
    """One state of one path."""

    sha256: str
    size: int
    kind: str  # file, exec or link
    mode: int
    stored: bool

    @classmethod
    def from_state(cls, state: FileState | None) -> "Version | None":
        """Convert from the record that a `file.change` entry holds."""
        return None if state is None else cls(state.sha256, state.size, state.kind, state.mode, state.stored)


def file_change(path: bytes, before: Version | None, after: Version | None, command: int | None) -> FileChange:
    """Build the journal entry for a change to one path."""
    old, new = (FileState(*version) if version else None for version in (before, after))
    return FileChange(to_name(path), old, new, command)


def same(one: Version | None, other: Version | None) -> bool:
    """Whether two versions are equal, apart from whether their content was stored."""
    return one is other or (one is not None and other is not None and one[:4] == other[:4])


def same_content(one: Version | None, other: Version | None) -> bool:
    return one is not None and other is not None and one.sha256 == other.sha256


class _Folder(Struct):
    names: list[bytes] = []  # Sorted.
    stale: set[bytes] = set()  # Names whose lines are out of date, or not there yet.
    digest: str = ""
    lines: list[bytes] | None = None  # Kept only from its second digest on, since most folders never change.


class Tree:
    def __init__(self) -> None:
        self.files: dict[bytes, Version] = {}
        self._folders = {b"": _Folder()}
        self._digest: str | None = None
        self.edits = 0

    def set(self, path: bytes, version: Version | None) -> None:
        """Set a path's version, or remove the path with None, and mark its folders' hashes as stale."""
        if version is None:
            self.files.pop(path, None)
        else:
            self.files[path] = version
        self._mark_stale(path)

    def add_all(self, files: Mapping[bytes, Version]) -> None:
        """Do the same as `set` for many files. It is quickest if those of one folder follow each other."""
        self.files.update(files)
        last, stale = None, set[bytes]()
        for path in files:
            folder, _, name = path.rpartition(b"/")
            if folder != last:
                self._mark_stale(path)
                last, stale = folder, self._folders[folder].stale
            stale.add(name)

    def _mark_stale(self, path: bytes) -> None:
        self._digest = None
        self.edits += 1
        while path:
            path, _, name = path.rpartition(b"/")
            folder = self._folders.get(path) or self._folders.setdefault(path, _Folder())
            if name in folder.stale:
                return
            folder.stale.add(name)

    def may_be_folder(self, path: bytes) -> bool:
        return path in self._folders

    def below(self, path: bytes) -> Iterator[bytes]:
        """List the files at any depth in a folder."""
        folder = self._folders.get(path)
        for name in {*folder.names, *folder.stale} if folder else ():
            child = path + b"/" + name if path else name
            if child in self.files:
                yield child
            yield from self.below(child)

    def digest(self) -> str:
        if self._digest is None:
            self._digest = self._rehash_folder(b"")
        return self._digest

    def _rehash_folder(self, path: bytes) -> str:
        folder, prefix = self._folders[path], path + b"/" if path else b""
        if folder.digest and not folder.stale:
            return folder.digest
        names, lines = folder.names, folder.lines
        if lines is None:
            listed = sorted(folder.stale.union(names))
            found = {name: line for name in listed if (line := self._listing_line(prefix + name, name))}
            folder.names, lines = list(found), list(found.values())
            folder.lines = lines if folder.digest else None
        else:
            for name in sorted(folder.stale):
                line, at = self._listing_line(prefix + name, name), bisect_left(names, name)
                end = at + (at < len(names) and names[at] == name)
                names[at:end], lines[at:end] = ([name], [line]) if line else ([], [])
        folder.stale.clear()
        folder.digest = sha256(b"".join(lines)).hexdigest()
        return folder.digest

    def _listing_line(self, path: bytes, name: bytes) -> bytes | None:
        if path in self._folders:
            digest = self._rehash_folder(path)
            if self._folders[path].names:
                return b"dir %s %s\0" % (digest.encode(), name)
            del self._folders[path]
        version = self.files.get(path)
        return None if version is None else f"{version.kind} {version.sha256} ".encode() + name + b"\0"


def store_manifest(files: Mapping[bytes, Version], store: StoreWriter) -> str:
    """Store the manifest of a tree's files as canonical JSON, and return its digest."""

    def chunks() -> Iterator[bytes]:
        paths, pending = sorted(files), b'{"files":['
        for start in range(0, len(paths), ROWS_PER_BATCH):
            rows = canonical([(to_name(path), *files[path]) for path in paths[start : start + ROWS_PER_BATCH]])
            pending += b"," * bool(start) + rows[1:-1]
            if start + ROWS_PER_BATCH < len(paths):
                *whole, pending = split_into_chunks(pending)
                yield from whole
        yield from split_into_chunks(pending + b'],"format":%d}' % MANIFEST_FORMAT)

    return store.put_chunks(chunks(), always=True)[0]
