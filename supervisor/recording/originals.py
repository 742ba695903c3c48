"""Keep what a run is about to destroy, and give it up again if the job needs the room."""

import os
import shlex
import shutil
import time
from collections.abc import Callable, Iterable
from pathlib import Path

from .. import limits, text
from ..console import notice
from ..journal.entries import FileKeep
from ..journal.writer import Journal
from ..same_disk import storage_beside
from ..tree.disk import stat_signature
from ..tree.index import TreeIndex
from ..tree.kept import MAX_STORED_BYTES, SPARE_BYTES, KeptFiles
from ..tree.workspace import WorkspaceDisk

ROOM_SECONDS = 0.05
SLOW_COPY_BYTES = limits.GIB


class Originals:
    def __init__(
        self,
        disk: WorkspaceDisk,
        index: TreeIndex,
        kept: KeptFiles,
        journal: Journal,
        record_gap: Callable[[str, str, bytes], None],
    ) -> None:
        self._disk, self._index, self._kept, self._journal, self._record_gap = disk, index, kept, journal, record_gap
        self._free_when_kept = 0
        self._next_look = 0.0
        self._older: frozenset[str] = frozenset()

    def keep(self, entry: FileKeep, path: bytes, status: os.stat_result, *, in_place: bool) -> None:
        """Keep a file's content and journal `entry`. A failure is a gap in the record, and never stops the job."""
        version = self._index.tree.files.get(path)
        if version and self._index.looks_unchanged(path, status):
            entry.sha256 = version.sha256
        if in_place and status.st_size >= SLOW_COPY_BYTES:
            notice(f"keeping a copy of {os.fsdecode(path)} ({text.size(status.st_size)}) before the run changes it")
        try:
            is_large, reserve = status.st_size > MAX_STORED_BYTES, self._kept.reserve
            if is_large and not in_place and self._kept.free_bytes() < reserve + min(status.st_size, SPARE_BYTES):
                raise OSError(0, "the disk was nearly full")
            self._kept.add(entry, path, status, in_place=in_place)
        except OSError as error:
            self._record_loss(path, str(error.strerror))
        self._journal.append(entry)
        if entry.file:
            self._free_when_kept = self._kept.free_bytes()

    def _record_loss(self, path: bytes, why: str) -> None:
        self._record_gap("kept", f"the earlier {text.printable(path)} cannot be restored: {why}", path)

    def make_room(self) -> None:
        """Give up kept files, the largest first, while something fills their disk. A checkpoint comes first."""
        if not self._kept.files or time.monotonic() < self._next_look:
            return
        self._next_look = time.monotonic() + ROOM_SECONDS
        needed = self._kept.reserve + min(SPARE_BYTES, (self._free_when_kept - self._kept.reserve) // 2)
        if self._kept.free_bytes() >= needed:
            return
        by_size = sorted(self._kept.files.items(), key=lambda item: (item[0] not in self._older, -item[1][1].st_size))
        for name, (path, _) in by_size:
            if self._kept.free_bytes() < needed and (self._kept.path / name).lstat().st_nlink == 1:
                self._kept.remove(name)
                self._record_loss(path, "its room on the disk was needed")

    def drop_unneeded(self) -> None:
        """Remove the kept files whose originals are still as they were."""
        for name, (path, status) in list(self._kept.files.items()):
            if (now := self._disk.status_or_none(path)) and stat_signature(now) == stat_signature(status):
                self._kept.remove(name)

    def start_over(self) -> None:
        """Mark the files kept so far as the first to give up. A rollback needs only those that are kept from now on."""
        self._older = frozenset(self._kept.files)

    def drop_newer(self) -> None:
        """Remove the files that were kept since `start_over`."""
        for name in self._kept.files.keys() - self._older:
            self._kept.remove(name)

    def warn_of_unkeepable(self, paths: Iterable[bytes], state: Path, *, watched: bool) -> None:
        """Of these writable, unstored files, name those that could not be kept."""
        files, workspace = self._index.tree.files, self._disk.root
        unstored = sorted(paths, key=lambda path: -files[path].size)
        if not unstored:
            return
        storage = storage_beside(workspace, state)
        free = shutil.disk_usage(workspace if storage else state).free - self._kept.reserve
        why = "if the run overwrites {}, that cannot be undone: the disk has no room for a copy"
        if not watched:
            why = "if the run overwrites or removes {}, that cannot be undone: this host hides its system calls"
        elif storage is None and sum(files[path].size for path in unstored) > free:
            why = "if the run overwrites or removes {}, that may be for good: the state folder has no room for it all"
        else:
            unstored = [path for path in unstored if files[path].size + min(files[path].size, SPARE_BYTES) > free]
        tops = list(dict.fromkeys(os.fsdecode(b"".join(path.partition(b"/")[:2])) for path in unstored))
        if tops:
            flags = " ".join(f"--protect {shlex.quote('/' + top)}" for top in tops[:3])
            them = "it" if len(tops) == 1 else "them"
            notice(f"{why.format(text.join_first(tops))}. To make {them} read-only, add {flags}")
