"""The objects in the store that a run's journal refers to."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from .. import maxima
from ..home import Home, RunFolder
from ..journal.values import from_name
from ..store.reader import Damaged, Missing, Store
from ..tree.version import Version
from . import archive
from .history import History, why_missing

OWN_OBJECTS = {"transcript": ("object",), "tree.snapshot": ("manifest",), "model.call": ("request", "response")}


class Reference(NamedTuple):
    digest: str
    path: bytes | None  # None for an object of our own, such as a manifest.
    size: int | None


def open_store(folder: RunFolder, home: Home) -> Store:
    """An export, packed or unpacked, has its contents with it."""
    archive.unpack_contents(folder)
    if (folder.path / archive.INDEX).exists():
        return Store(folder.path / "store", foreign=True)
    return Store(home.store)


def references(folder: RunFolder, store: Store) -> Iterator[Reference]:
    first = True
    for entry, tree in History(folder, store).steps():
        for key in OWN_OBJECTS.get(entry.type, ()):
            if entry.data[key]:
                yield Reference(entry.data[key], None, None)
        versions = list(tree.files.items()) if first else []
        if entry.type == "file.change" and (after := Version.from_json(entry.data["after"])):
            versions = [(from_name(entry.data["path"]), after)]
        yield from (Reference(version.sha256, path, version.size) for path, version in versions if version.stored)
        first = False


def why_absent(folder: RunFolder, error: Missing, digest: str, withheld: frozenset[str]) -> str:
    return "left out of the export" if digest in withheld else why_missing(folder, error)


@dataclass
class Depth:
    """What came of reading every object of a run."""

    read: int = 0
    objects: int = 0
    withheld: int = 0
    pruned: bool = False
    lost: list[bytes] = field(default_factory=list)


def read_everything(folder: RunFolder, store: Store) -> Depth:
    depth, seen, withheld = Depth(pruned=folder.pruned.exists()), set(), archive.withheld(folder)
    if depth.pruned:
        return depth
    try:
        for digest, path, size in references(folder, store):
            if digest in seen:
                continue
            seen.add(digest)
            depth.objects += 1
            try:
                for _ in store.stream(digest, 8 * maxima.FOREIGN_MANIFEST_BYTES if size is None else size):
                    pass
                depth.read += 1
            except Missing as error:
                if digest in withheld and not isinstance(error, Damaged):
                    depth.withheld += 1
                else:
                    depth.lost.append(path or b"a list of files")
    except Missing:
        depth.objects += 1
        depth.lost.append(b"the first list of files")
    return depth
