"""Keep what others changed in the workspace apart from the run's own work, also within one file."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

from ..store.reader import ContentMissing, Store
from ..store.writer import StoreWriter
from ..tree.index import Change
from ..tree.tree import Version, same

Stretch = tuple[Version | None, Version | None]  # A file before and after consecutive changes by others.


@dataclass
class _History:
    first: Version | None  # Before the first change by anyone.
    stretches: list[Stretch] = field(default_factory=list)
    before_own: int = 0  # How many of them came before the run's latest change.
    is_interleaved: bool = False  # Whether one lies between two of the run's changes.
    has_own: bool = False
    is_mixed: bool = False


class OutsideEdits:
    def __init__(self, store: StoreWriter, open_store: Callable[[], Store]) -> None:
        self._store, self._open_store = store, open_store
        self._histories: dict[bytes, _History] = {}
        self._first: dict[bytes, Version | None] = {}  # Of the paths that only the run has changed.

    def add(self, change: Change, *, outside: bool, mixed: bool) -> None:
        path, before, after = change
        history = self._histories.get(path)
        if history is None and not (outside or mixed):
            self._first.setdefault(path, before)
            return
        if history is None:
            history = self._histories[path] = _History(self._first.get(path, before), has_own=path in self._first)
        is_pending = len(history.stretches) > history.before_own
        if outside:
            history.stretches.append((history.stretches.pop()[0] if is_pending else before, after))
        else:
            history.is_interleaved |= history.has_own and is_pending
            history.before_own, history.has_own = len(history.stretches), True
            history.is_mixed |= mixed

    def changed(self) -> dict[bytes, bool]:
        """Map each path that others have changed, and not changed back, to whether they added it."""
        found = {}
        for path, history in self._histories.items():
            if history.is_mixed or not all(same(*stretch) for stretch in history.stretches):
                found[path] = history.first is None and not history.has_own
        return found

    def applied_to(self, start: Mapping[bytes, Version]) -> dict[bytes, Version]:
        """Return a starting tree with the others' changes, which differs from the present by the run's work alone."""
        files = dict(start)
        for path, history in self._histories.items():
            stretches = history.stretches
            version = self._merge(files.get(path), stretches) if history.has_own else stretches[-1][1]
            files.pop(path, None)
            files |= {path: version} if version else {}
        return files

    def bases(self) -> Iterator[tuple[bytes, Version]]:
        """For each file that others edited between two of the run's edits, yield it as it would be without those."""
        for path, history in self._histories.items():
            if history.is_interleaved and (base := self._merge(history.first, history.stretches[: history.before_own])):
                yield path, base

    def _merge(self, version: Version | None, stretches: list[Stretch]) -> Version | None:
        """Apply the others' changes to a version. One that overlaps with the run's own cannot be parted from that."""
        from ..replay.checkout import Content
        from ..replay.merge import Conflict, merge_files

        for before, after in stretches:
            if same(version, before):
                version = after
            elif version and before and after:
                with contextlib.suppress(Conflict, ContentMissing), contextlib.closing(self._open_store()) as store:
                    base, ours, theirs = map(Content.of_version, (before, version, after))
                    merged = merge_files(base, ours, theirs, store)
                    if merged and merged.data is not None:
                        version = merged.version(stored=self._store.put(merged.data)[1])
                    elif merged:
                        version = merged.version(stored=version.stored and after.stored)
        return version
