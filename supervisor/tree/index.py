"""The index of a workspace's file versions. It is cached between runs, so an unchanged file is hashed only once."""

import contextlib
import os
import stat
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain

from .. import limits
from ..errors import UsageError
from ..gitignore import IgnoreRules, Patterns
from ..store.pack import CHUNK_BYTES
from ..store.writer import StoreWriter
from .disk import (
    FileReplaced,
    OnProgress,
    ReadResult,
    SafeDisk,
    WalkEntry,
    is_file_or_link,
    read_small_file,
    read_version,
    stat_signature,
)
from .priority import Priorities
from .scan_cache import CachedFiles, ScanCache
from .tree import Tree, Version, same

READ_ATTEMPTS = 3
LARGE_SCAN_BYTES = limits.MIB
Change = tuple[bytes, Version | None, Version | None]  # The path, its old version and its new version.
ProgressCallback = Callable[[int, int, int, int], None]  # Files done, all files, bytes done, all bytes. May raise.
Candidate = tuple[bytes, os.stat_result]


class TreeIndex:
    """A workspace's tree, with the stat signature that shows whether each file's version is still current."""

    def __init__(self, disk: SafeDisk, ignoring: IgnoreRules, store: StoreWriter, inputs: Patterns, keep: int) -> None:
        self.disk = disk
        self.ignore_rules = ignoring
        self.tree = Tree()
        self.folders: set[bytes] = {b""}
        self.unreadable: dict[bytes, str] = {}  # The error for each path. The tree keeps its last known version.
        self.max_stored_bytes = keep
        self._store = store
        self._inputs = inputs
        self._signatures: dict[bytes, bytes] = {}
        self._unverified: set[bytes] = set()  # Paths that may have changed although their signature has not.
        self._hard_links: dict[int, set[bytes]] = {}  # The paths of each inode that has several.
        self._priorities = Priorities(disk, store.budget)
        self._excess: set[bytes] = set()  # The files of the first scan for which the budget has no room.
        self._cache = ScanCache(store, disk.origin)
        self._is_copy = disk.origin != disk.host_root
        self._in_origin: dict[bytes, tuple[bytes, bytes]] = {}  # Of a copy's files: each signature here, and there.
        self._cache_outdated = False
        # Cached as stored, but the store has yet to vouch for them: each signature and version.
        self._to_read_back: dict[bytes, tuple[bytes, Version]] = {}

    def looks_unchanged(self, path: bytes, status: os.stat_result | None) -> bool:
        """Whether the status matches the indexed signature. Unlike `is_unchanged`, this trusts an unverified path."""
        return self._signatures.get(path) == (stat_signature(status) if status else None)

    def is_unchanged(self, path: bytes, status: os.stat_result) -> bool:
        return path not in self._unverified and self.looks_unchanged(path, status)

    def invalidate(self, path: bytes) -> None:
        """Mark a path to be read again, even if its signature stays the same."""
        self._unverified.add(path)

    def hard_links(self, inode: int) -> set[bytes]:
        return self._hard_links.get(inode, set())

    def should_store(self, path: bytes, size: int) -> bool:
        return size <= self.max_stored_bytes and not self._inputs.match(path)

    def store_for(self, path: bytes, size: int) -> StoreWriter | None:
        """Return the store if this file's content should be saved, or None if it should only be hashed."""
        if not self.should_store(path, size):
            return None
        return self._store if self._priorities.fits(path, size, self._store.budget) else None

    def stat_file(self, path: bytes) -> os.stat_result | None:
        """Return the status of the file or link at a path, if any. On OSError, mark the path unreadable and raise."""
        try:
            status = self.disk.status(path)
        except OSError as error:
            self.mark_unreadable(path, error)
            raise
        return status if status and is_file_or_link(status) else None

    def update(self, path: bytes, status: os.stat_result | None, on_progress: OnProgress = None) -> list[Change]:
        """Read a path, given its recent status, and return the changes that this makes to the tree."""
        try:
            for _ in range(READ_ATTEMPTS):
                if status is None:
                    return self._remove(path)
                try:
                    store = None if self._stays_unstored(path, status) else self.store_for(path, status.st_size)
                    return self.apply_read(path, read_version(self.disk, path, status, store, on_progress))
                except FileReplaced:
                    status = self.stat_file(path)
            raise OSError(0, "it was replaced faster than it could be read")
        except OSError as error:
            self.mark_unreadable(path, error)
            return []

    def _stays_unstored(self, path: bytes, status: os.stat_result) -> bool:
        """Whether the budget had no room for this file at the start, and it has not changed since."""
        known = self.tree.files.get(path)
        if path not in self._excess or known is None:
            return path in self._excess
        return not known.stored and self.looks_unchanged(path, status)

    def mark_unreadable(self, path: bytes, error: OSError) -> None:
        self.unreadable[path] = str(error.strerror)
        self._signatures.pop(path, None)

    def apply_read(self, path: bytes, result: ReadResult) -> list[Change]:
        """Put a version that was just read into the index, and return the changes that this makes to the tree."""
        version, status, is_settled = result
        self._cache_outdated = True
        self._signatures[path] = stat_signature(status)
        self.unreadable.pop(path, None)
        self.add_hard_link(path, status)
        (self._unverified.discard if is_settled else self._unverified.add)(path)
        before = self.tree.files.get(path)
        if same(before, version):
            return []
        if not version.stored and self.should_store(path, version.size):
            # A copy that the store has already costs nothing, as of a file that was renamed.
            version = version._replace(stored=self._store.reuse(version.sha256))
            self._store.over_budget |= not version.stored
        changes = [] if before else [change for old in self._conflicting_files(path) for change in self._remove(old)]
        self.tree.set(path, version)
        return [*changes, (path, before, version)]

    def add_hard_link(self, path: bytes, status: os.stat_result) -> None:
        if status.st_nlink > 1:
            self._hard_links.setdefault(status.st_ino, set()).add(path)

    def _conflicting_files(self, path: bytes) -> list[bytes]:
        """List the indexed files above or below a new file. They must be gone: no step may have a file in a file."""
        removed = sorted(self.tree.below(path)) if self.tree.may_be_folder(path) else []
        return removed + [folder for folder in parent_folders(path) if folder in self.tree.files]

    def _remove(self, path: bytes) -> list[Change]:
        self._signatures.pop(path, None)
        self._excess.discard(path)
        self._unverified.discard(path)
        self.unreadable.pop(path, None)
        before = self.tree.files.get(path)
        if before is None:
            return []
        self._cache_outdated = True
        self.tree.set(path, None)
        return [(path, before, None)]

    def find_changed_paths(self, *, at_start: bool = False) -> tuple[list[bytes], list[Candidate]]:
        """Walk the whole workspace. Return the paths that were removed, and those that may have changed."""
        removed, changed = self._compare_with_disk(at_start)
        candidates = []
        for path in sorted(changed):
            with contextlib.suppress(OSError):
                if status := self.stat_file(path):
                    candidates.append((path, status))
                elif path in self.tree.files:
                    removed.append(path)
        return removed, candidates

    def _compare_with_disk(self, at_start: bool) -> tuple[list[bytes], dict[bytes, int]]:
        """Return the paths that were removed, and the size of each that may have changed.

        The first scan compares with the cache. No status is kept, since it takes more memory than all else of a file.
        """
        is_first = at_start and not self.tree.files
        known, vouched = self._cache.load() if is_first else (CachedFiles(self._signatures, self.tree.files), False)
        self.unreadable, self.folders = {}, {b""}
        signatures, unverified, unseen, changed = known.signatures, self._unverified, set(known.versions), {}
        walk = self.disk.walk(self.ignore_rules, at_start=at_start)
        for path, status in self._first_walk(walk, signatures) if is_first else walk:
            if isinstance(status, OSError):
                self.mark_unreadable(path, status)
                unseen.difference_update(self.tree.below(path))
            elif stat.S_ISDIR(status.st_mode):
                self.folders.add(path)
            else:
                unseen.discard(path)
                if signatures.get(path) != stat_signature(status) or path in unverified:
                    changed[path] = status.st_size
        if not is_first:
            return sorted(unseen), changed
        self._start_from_cache(known, vouched, unseen, changed)
        return [], changed

    def _first_walk(self, walk: Iterator[WalkEntry], cached: dict[bytes, bytes]) -> Iterator[WalkEntry]:
        """Count the entries and note their hard links. In a copy, change the `cached` signatures into its own."""
        count_at, too_many = len(cached) + limits.MAX_FILES_IN_TREE // 80 + 1, limits.MAX_FILES_IN_TREE + 1
        for number, (path, status) in enumerate(walk, start=1):
            if number == count_at:  # Before a list of too many files fills memory.
                self._check_file_count(self.disk.count(self.ignore_rules))
            elif number == too_many:  # That count misses what a copy shows from its original.
                self._check_file_count([(b"", number)])
            if isinstance(status, OSError):
                pass
            elif self._is_copy and is_file_or_link(status):
                self.add_hard_link(path, status)
                there = cached.pop(path, None)
                if in_origin := self.disk.origin_signature(path, status):
                    self._in_origin[path] = (here := stat_signature(status)), in_origin
                    cached |= {path: here} if there == in_origin else {}
            elif status.st_nlink > 1 and is_file_or_link(status):
                self.add_hard_link(path, status)
            yield path, status

    def _check_file_count(self, folders: Iterable[tuple[bytes, int]]) -> None:
        """Raise UsageError if the workspace has too many files, given the number of entries in each folder."""
        counts, total = Counter[bytes](), 0
        for folder, entries in folders:
            counts[folder.partition(b"/")[0] or b"."] += entries
            if (total := total + entries) > limits.MAX_FILES_IN_TREE:
                largest = os.fsdecode(max(counts, key=counts.__getitem__))
                raise UsageError(
                    f"the workspace has more than {limits.MAX_FILES_IN_TREE:,} files and folders, most of them in "
                    f"{largest}/. List what the agent will not change under record.ignore, or work in a smaller folder."
                )

    def _start_from_cache(self, cache: CachedFiles, vouched: bool, gone: set[bytes], unread: dict[bytes, int]) -> None:
        """Share out the budget, and index what the cache can answer for. Add the other files to `unread`."""
        signatures, versions = cache
        had_cache = bool(versions)
        for path in chain(gone, unread) if had_cache else ():
            signatures.pop(path, None)
            versions.pop(path, None)
        total = sum(unread.values()) + sum([version.size for version in versions.values()])
        if not self._priorities.has_room(total, self._store.budget):
            sizes = chain(unread.items(), ((path, version.size) for path, version in versions.items()))
            wanted = {path: size for path, size in sizes if self.should_store(path, size)}
            self._excess = self._priorities.find_excess(wanted, self._store.budget)
        if not vouched and (had_cache or self._excess):
            self._store.catch_up()
        keep = self.max_stored_bytes if vouched and not self._inputs else -1
        for path in [path for path, version in versions.items() if not (version.stored and version.size <= keep)]:
            version = versions[path]
            is_wanted = self.should_store(path, version.size)
            if not is_wanted or (not version.stored and path in self._excess):
                versions[path] = version._replace(stored=False)
                self._store.over_budget |= is_wanted
            elif not (version.stored and vouched):
                unread[path], signature = versions.pop(path).size, signatures.pop(path)
                if version.stored:
                    self._to_read_back[path] = signature, version
        self._signatures = signatures
        self.tree.add_all(versions)

    def scan(self, progress: ProgressCallback, *, at_start: bool = False) -> Iterator[Change]:
        """Bring the whole tree up to date with the disk, and yield each change."""
        removed, sizes = self._compare_with_disk(at_start)
        for path in removed:
            yield from self._remove(path)
        all_files, total, done, files = len(sizes), sum(sizes.values()), 0, 0

        def on_progress(count: int) -> None:
            nonlocal done
            done += count
            progress(files, all_files, done, total)

        is_large = at_start and total > LARGE_SCAN_BYTES
        if is_large:
            self._store.wait_for_prune(lambda: on_progress(0))
        paths = sorted(sizes)
        ordered = [sizes[path] for path in paths]
        sizes.clear()
        for path, size in zip(paths, ordered, strict=True):
            before = done
            if (cached := self._to_read_back.pop(path, None)) and self._store.reuse(cached[1].sha256):
                self._signatures[path], version = cached
                self.tree.set(path, version)
                self._cache_outdated = True
            else:
                yield from self._read(path, size, on_progress)
            files += 1
            on_progress(before + size - done)
        if is_large:
            # Now, so that a run which starts beside this one, or after it was killed, does not repeat the work.
            self._store.finish_pack()
            self.save_cache()

    def _read(self, path: bytes, size: int, on_progress: OnProgress) -> list[Change]:
        """Read a path that had this size a while ago, and return the changes that this makes to the tree."""
        is_plain = size <= CHUNK_BYTES and path not in self._excess
        if is_plain and (result := read_small_file(self.disk, path, self.store_for, unless=())):
            return self.apply_read(path, result)
        try:
            status = self.stat_file(path)
        except OSError:
            return []
        return self.update(path, status, on_progress)

    def reset_to(self, files: Mapping[bytes, Version]) -> None:
        """Make `files` the last known state, whatever is on the disk."""
        for path in [path for path in self.tree.files if path not in files]:
            self._remove(path)
        for path, version in files.items():
            if self.tree.files.get(path) != version:
                self._signatures.pop(path, None)
                self.tree.set(path, version)

    def save_cache(self) -> None:
        """Save the index for later runs. Call this only after the store has been synced to disk."""
        if self._cache_outdated:
            signatures = self._signatures
            if self._is_copy:
                signatures = {p: there for p, (here, there) in self._in_origin.items() if signatures.get(p) == here}
            self._cache.save(CachedFiles(signatures, self.tree.files), self._unverified)
            self._cache_outdated = False


def parent_folders(path: bytes) -> Iterator[bytes]:
    """Yield the folders that contain a path, nearest first, without the root."""
    while path := path.rpartition(b"/")[0]:
        yield path
