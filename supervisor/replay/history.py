"""Reading a run back from its journal and the store: the tree at each step, and the objects that it refers to."""

import contextlib
import os
import re
from collections.abc import Iterator
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

from .. import limits, text
from ..errors import Altered, CannotDecide, UsageError
from ..gitignore import IgnoreRules, Patterns, exact_pattern
from ..journal import entries
from ..journal.entries import AnyEntry, FileChange, TreeSnapshot, has_type
from ..journal.reader import JournalReader
from ..journal.values import Json, Name, from_name, loads, name_text
from ..outcome.facts import Changes, Facts, NetChange, merge_change
from ..outcome.rules import artifact_patterns, protected_patterns
from ..runs import archive
from ..state_dir import RunFolder, StateDir
from ..store.reader import ContentDamaged, ContentMissing, Store, StoreCheck
from ..tree.index import parent_folders
from ..tree.tree import MANIFEST_FORMAT, Tree, Version

BYTES_PER_PATH = 500  # An estimate of the memory that a tree needs for each path.
ENTRIES_WITH_TREE_DIGEST = (entries.CommandStart, entries.CommandExit, TreeSnapshot)
_DIGEST = re.compile(r"[0-9a-f]{64}")


def parse_step(given: str, facts: Facts, flag: str) -> int:
    """Return the step that the user named with a number, `start` or `end`."""
    word = given.strip().lower()
    named = {"start": facts.before.seq if facts.before else 0, "end": facts.last.seq}
    if word in named:
        return named[word]
    if re.fullmatch(r"[0-9]{1,18}", word) and int(word) <= facts.last.seq:
        return int(word)
    raise UsageError(
        f'{flag}: "{text.shorten(given, 40)}" is not a step of this run',
        hint=f"Give start, end or a number from 0 to {facts.last.seq}. To list "
        f"the steps: supervisor replay {facts.run}",
    )


def validate_path(name: Name) -> bytes:
    """Return a recorded path. Raise if it leaves the workspace, or enters `.git`, where it could install a hook."""
    path = from_name(name)
    parts = path.split(b"/")
    if b"\0" in path or len(parts) > limits.MAX_FOLDER_DEPTH + 1 or not {b"", b".", b"..", b".git"}.isdisjoint(parts):
        shown = text.shorten(text.printable(path[:200]), 100)
        raise Altered(f'the record was altered: it has the invalid path "{shown}"')
    return path


def validate_version(version: Version | None) -> Version | None:
    """Return a recorded file version. Raise if no run could have recorded it."""
    if version and not (
        _DIGEST.fullmatch(version.sha256)
        and type(version.size) is type(version.mode) is int
        and version.size >= 0
        and 0 <= version.mode <= 0o7777
        and version.kind in ("link", "exec" if version.mode & 0o100 else "file")
    ):
        raise Altered("the record was altered: it has an invalid hash, size or mode for a file")
    return version


class History:
    """A run's trees, rebuilt from its first snapshot and its changes, and checked against the journal's digests."""

    def __init__(self, folder: RunFolder, store: Store) -> None:
        self._folder = folder
        self._store = store

    def steps(self) -> Iterator[tuple[AnyEntry, Tree]]:
        """Yield each entry from the first snapshot on, with the tree after it. The tree is changed in place."""
        tree = None
        self._memory_bytes = 0
        for entry in JournalReader(self._folder.journal):
            if tree is None:
                if not isinstance(entry.data, TreeSnapshot):
                    continue
                tree = self._load_snapshot(entry.data)
            elif isinstance(entry.data, FileChange):
                self._validate_and_set(tree, validate_path(entry.data.path), Version.from_state(entry.data.after))
            if isinstance(entry.data, ENTRIES_WITH_TREE_DIGEST) and entry.data.tree != tree.digest():
                raise Altered(f"the record was altered: its file changes do not match the digest at step {entry.seq}")
            yield entry, tree
        if tree is None:
            raise UsageError("this run ended before it recorded any files", hint="To see why, run: supervisor show RUN")

    def tree_at(self, seq: int | None) -> Tree:
        """Return the tree after a step, or the last for None. Steps before the first snapshot have the first tree."""
        undo: list[tuple[bytes, Version | None]] = []
        # Read on to the next tree digest, which verifies the changes before it. Then undo those after `seq`.
        for entry, tree in self.steps():  # noqa: B007
            if seq is not None and entry.seq >= seq and isinstance(entry.data, ENTRIES_WITH_TREE_DIGEST):
                break
            if seq is not None and entry.seq > seq and isinstance(entry.data, FileChange):
                undo.append((from_name(entry.data.path), Version.from_state(entry.data.before)))
        for path, version in reversed(undo):
            self._validate_and_set(tree, path, version)
        return tree

    def _load_snapshot(self, snapshot: TreeSnapshot) -> Tree:
        max_bytes = limits.MAX_FOREIGN_MANIFEST_BYTES if self._store.foreign else limits.MAX_SIZE_BYTES
        try:
            data = self._store.read(snapshot.manifest, max_bytes)
        except ContentMissing as error:
            raise ContentMissing(f"cannot rebuild this run's files: {explain_missing(self._folder, error)}") from None
        document = loads(data, max_bytes // 16)
        if document["format"] > MANIFEST_FORMAT:
            raise CannotDecide(
                "a newer version of supervisor wrote this run's list of files", hint="Upgrade supervisor"
            )
        tree = Tree()
        for name, *fields in document["files"]:
            self._validate_and_set(tree, validate_path(name), Version(*fields[:5]))
        return tree

    def _validate_and_set(self, tree: Tree, path: bytes, version: Version | None) -> None:
        if self._store.foreign:
            new = [folder for folder in parent_folders(path) if not tree.may_be_folder(folder)]
            self._memory_bytes += sum(BYTES_PER_PATH + len(name) for name in new + [path] * (path not in tree.files))
            if self._memory_bytes > limits.MAX_FOREIGN_TREE_BYTES:
                raise UsageError("this run has too many paths. The limit for an exported run is about a million")
        tree.set(path, validate_version(version))


def explain_absent(folder: RunFolder, error: ContentMissing, digest: str, withheld: frozenset[str]) -> str:
    """Say why a file's content is not available: it was left out of the export, pruned or lost."""
    return "left out of the export" if digest in withheld else explain_missing(folder, error)


def explain_missing(folder: RunFolder, error: ContentMissing) -> str:
    """Say why stored content cannot be read: it was pruned, or else the error's own message."""
    return "its contents were pruned" if folder.pruned.exists() else str(error)


def changes_between(folder: RunFolder, start: int, end: int) -> Changes:
    """Return the net changes from the tree of one step to that of another, which may be earlier."""
    changes: Changes = {}
    for entry in JournalReader(folder.journal):
        if entry.seq > max(start, end):
            break
        if entry.seq > min(start, end) and has_type(entry, FileChange):
            merge_change(changes, entry)
    if start <= end:
        return changes
    return {path: NetChange(after, before, seq) for path, (before, after, seq) in changes.items()}


class RecordingSettings:
    """The settings with which a run recorded its workspace."""

    def __init__(self, facts: Facts) -> None:
        self._facts = facts
        self._record: Json = facts.start.data.policy["record"]
        self.workspace = Path(name_text(facts.start.data.workspace))
        self.keep = int(self._record["keep"])
        self.budget = int(self._record["budget"])
        self.inputs = Patterns(map(name_text, self._record["inputs"]))
        environments = facts.before.data.environments if facts.before else None
        self.environments = [from_name(name) for name in environments or ()]

    def make_ignore_rules(self) -> IgnoreRules:
        """Return the ignore rules that the run used."""
        declared = self._facts.declared
        artifacts = artifact_patterns([name_text(line) for line in declared.artifacts])
        always_recorded = [*protected_patterns(declared).lines, *artifacts.lines]
        always_recorded += [exact_pattern(name_text(metric.file)) for metric in declared.metrics]
        rules = IgnoreRules(map(name_text, self._record["ignore"]), always_recorded)
        for folder in self.environments:
            rules.add_virtualenv(folder)
        return rules


class ObjectReference(NamedTuple):
    digest: str
    path: bytes | None  # None for an object that is not a workspace file, such as a manifest.
    size: int | None


def open_store(folder: RunFolder, home: StateDir) -> Store:
    """Open the store with a run's contents. An export, packed or unpacked, has its own."""
    archive.unpack_contents(folder)
    if (folder.path / archive.INDEX).exists():
        return Store(folder.path / "store", foreign=True)
    return Store(home.store)


def entry_objects(data: entries.EntryData) -> list[str]:
    """Return the digests of the stored objects that an entry names, other than the contents of workspace files."""
    match data:
        case entries.StoredTranscript(object=digest) | TreeSnapshot(manifest=digest):
            return [digest] if digest else []
        case entries.ModelExchange():
            return [digest for digest in (data.request, data.response) if digest]
    return []


def list_objects(folder: RunFolder, store: Store) -> Iterator[ObjectReference]:
    """Yield every stored object that a run refers to. An object may come more than once."""
    first = True
    for entry, tree in History(folder, store).steps():
        yield from (ObjectReference(digest, None, None) for digest in entry_objects(entry.data))
        versions = list(tree.files.items()) if first else []
        if isinstance(entry.data, FileChange) and (after := Version.from_state(entry.data.after)):
            versions = [(from_name(entry.data.path), after)]
        elif isinstance(entry.data, entries.FileBase) and (base := Version.from_state(entry.data.state)):
            versions = [(from_name(entry.data.path), base)]
        yield from (ObjectReference(version.sha256, path, version.size) for path, version in versions if version.stored)
        first = False


def check_objects(folder: RunFolder, store: Store) -> StoreCheck:
    """Read and hash every stored object of a run."""
    check, seen, withheld = StoreCheck(pruned=folder.pruned.exists()), set(), archive.withheld_digests(folder)
    if check.pruned:
        return check
    try:
        for digest, path, size in list_objects(folder, store):
            if digest in seen:
                continue
            seen.add(digest)
            check.objects += 1
            try:
                store.check(digest, 8 * limits.MAX_FOREIGN_MANIFEST_BYTES if size is None else size)
                check.read += 1
            except ContentMissing as error:
                if digest in withheld and not isinstance(error, ContentDamaged):
                    check.withheld += 1
                else:
                    check.lost.append(path or b"a list of files")
    except ContentMissing:
        check.objects += 1
        check.lost.append(b"the first list of files")
    for path, is_whole in () if store.foreign else _check_kept(folder, store):
        check.objects += 1
        check.read += is_whole
        check.lost += [] if is_whole else [path]
    return check


def _check_kept(folder: RunFolder, store: Store) -> Iterator[tuple[bytes, bool]]:
    """Yield what a run has kept beyond its trees, each with whether it is whole. An export has none of it."""
    for entry in JournalReader(folder.journal):
        match data := entry.data:
            case entries.FileKeep(file=str(name)) if (folder.kept / name).is_file():  # Or it was not needed.
                yield from_name(data.path), _is_kept_file_whole(folder.kept / name, data)
                continue
            case entries.FileKeep(stored=True):
                path, digests = from_name(data.path), [data.sha256]
            case entries.GitChange(name="index" | "stash"):
                path, digests = from_name(data.repository), [name_text(it) for it in (data.before, data.after) if it]
            case entries.IgnoredChanges():
                path, digests = b"the list of ignored files", [data.object]
            case _:
                continue
        for digest in filter(None, digests):
            try:
                store.check(digest, limits.MAX_SIZE_BYTES)
                yield path, True
            except ContentMissing:
                yield path, False


def _is_kept_file_whole(path: Path, entry: entries.FileKeep) -> bool:
    hasher = sha256()
    with contextlib.suppress(PermissionError), open(path, "rb") as file:
        while entry.sha256 and (block := file.read(limits.MIB)):
            hasher.update(block)
        return os.fstat(file.fileno()).st_size == entry.size and entry.sha256 in (None, hasher.hexdigest())
    return True  # Its mode forbids reading, as the original's did.
