"""The index of a workspace's file versions. It is cached between runs, so an unchanged file is hashed only once."""

import os
import stat
from collections import Counter
from collections.abc import Callable, Iterator, Mapping

from .. import limits
from ..errors import UsageError
from ..gitignore import IgnoreRules, Patterns
from ..store.writer import StoreWriter
from .disk import FileReplaced, OnProgress, ReadResult, SafeDisk, is_file_or_link, read_version, stat_signature
from .priority import Priorities
from .scan_cache import ScanCache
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
        self._to_read_back: dict[bytes, Version] = {}  # Cached as stored, but the store has yet to vouch for them.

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
        self._set_signature(path, status, stat_signature(status))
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

    def _set_signature(self, path: bytes, status: os.stat_result, current: bytes) -> None:
        self._signatures[path] = current
        self.unreadable.pop(path, None)
        self.add_hard_link(path, status)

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
        first_scan = at_start and not self.tree.files
        self.unreadable, self.folders = {}, {b""}
        file_count = 0
        unseen, candidates, known = set(self.tree.files), [], self._signatures
        for path, status in self.disk.walk(self.ignore_rules, at_start=at_start):
            if isinstance(status, OSError):
                self.mark_unreadable(path, status)
                unseen.difference_update(self.tree.below(path))
            elif stat.S_ISDIR(status.st_mode):
                self.folders.add(path)
            else:
                unseen.discard(path)
                if first_scan and (file_count := file_count + 1) == limits.MAX_FILES_IN_TREE // 10:
                    self._check_file_count()
                if path not in known or known[path] != stat_signature(status) or path in self._unverified:
                    candidates.append((path, status))
        if first_scan:
            candidates = self._plan_first_scan(candidates)
        return sorted(unseen), sorted(candidates, key=lambda entry: entry[0])

    def _check_file_count(self) -> None:
        """Raise UsageError if the workspace has too many files. Count them before a list of them fills memory."""
        counts = Counter[bytes]()
        for number, (path, _) in enumerate(self.disk.walk(self.ignore_rules, at_start=True), start=1):
            counts[path.partition(b"/")[0] if b"/" in path else b"."] += 1
            if number > limits.MAX_FILES_IN_TREE:
                largest = os.fsdecode(max(counts, key=counts.__getitem__))
                raise UsageError(
                    f"the workspace has more than {limits.MAX_FILES_IN_TREE:,} files and folders, most of them in "
                    f"{largest}/. List what the agent will not change under record.ignore, or work in a smaller folder."
                )

    def _plan_first_scan(self, files: list[Candidate]) -> list[Candidate]:
        """Share out the budget, and index what the cache can answer for. Return the files that are left to read."""
        sizes = {path: status.st_size for path, status in files if self.should_store(path, status.st_size)}
        self._excess = self._priorities.find_excess(sizes, self._store.budget)
        (cache, vouched), unread = self._cache.load(), []
        if not vouched and (cache or self._excess):
            self._store.catch_up()
        for path, status in files:
            (cached, version), signature = cache.get(path, (b"", None)), stat_signature(status)
            in_origin = self.disk.origin_signature(path, status) if self._is_copy else signature
            if self._is_copy and in_origin:
                self._in_origin[path] = signature, in_origin
            if version is None or cached != in_origin:
                unread.append((path, status))
            elif path not in sizes or (not version.stored and path in self._excess):
                self._use_cached(path, status, signature, version._replace(stored=False))
                self._store.over_budget |= path in sizes
            elif version.stored and vouched:
                self._use_cached(path, status, signature, version)
            else:
                unread.append((path, status))
                if version.stored:
                    self._to_read_back[path] = version
        return unread

    def _use_cached(self, path: bytes, status: os.stat_result, signature: bytes, version: Version) -> None:
        self._set_signature(path, status, signature)
        self.tree.set(path, version)

    def scan(self, progress: ProgressCallback, *, at_start: bool = False) -> Iterator[Change]:
        """Bring the whole tree up to date with the disk, and yield each change."""
        removed, candidates = self.find_changed_paths(at_start=at_start)
        for path in removed:
            yield from self._remove(path)
        total, done, files = sum(status.st_size for _, status in candidates), 0, 0

        def on_progress(count: int) -> None:
            nonlocal done
            done += count
            progress(files, len(candidates), done, total)

        is_large = at_start and total > LARGE_SCAN_BYTES
        if is_large:
            self._store.wait_for_prune(lambda: on_progress(0))
        for path, status in candidates:
            before = done
            if (cached := self._to_read_back.pop(path, None)) and self._store.reuse(cached.sha256):
                self._use_cached(path, status, stat_signature(status), cached)
                self._cache_outdated = True
            else:
                yield from self.update(path, status, on_progress)
            files += 1
            on_progress(before + status.st_size - done)
        if is_large:
            # Now, so that a run which starts beside this one, or after it was killed, does not repeat the work.
            self._store.finish_pack()
            self.save_cache()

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
            verified = self._signatures.keys() - self._unverified
            signatures = {path: self._signatures[path] for path in verified}
            if self._is_copy:
                signatures = {p: there for p, (here, there) in self._in_origin.items() if signatures.get(p) == here}
            self._cache.save({path: (signature, self.tree.files[path]) for path, signature in signatures.items()})
            self._cache_outdated = False


def parent_folders(path: bytes) -> Iterator[bytes]:
    """Yield the folders that contain a path, nearest first, without the root."""
    while path := path.rpartition(b"/")[0]:
        yield path
