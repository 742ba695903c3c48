"""The files of a queued job as they were submitted: storing them, and putting them back into a private copy."""

import contextlib
import os
import stat
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

import msgspec

from ..backends.copy_view import CopyView
from ..console import ProgressBar
from ..fs import remove_tree
from ..gitignore import IgnoreRules, Patterns, exact_pattern
from ..journal.values import Name, format_timestamp, from_name, to_name
from ..outcome.rules import artifact_patterns
from ..policy.schema import Policy
from ..policy.secrets import SecretMask
from ..replay.checkout import Content
from ..replay.secrets import SecretNotingWriter
from ..state_dir import StateDir
from ..store.reader import Store
from ..tree.index import TreeIndex, parent_folders
from ..tree.workspace import WorkspaceDisk
from .logs import open_for_writing


class SubmittedFile(msgspec.Struct, array_like=True):
    path: Name
    kind: str
    mode: int
    size: int
    sha256: str | None  # None for a file that is too large to store, unless an earlier run has hashed it.
    mtime: int | None = None  # Only of such a file.


class SubmittedTree(msgspec.Struct):
    """The manifest, in the store, of a workspace's recorded files at a job's submission."""

    time: str  # Just before they were read.
    files: list[SubmittedFile]

    @classmethod
    def read(cls, manifest: str, store: Store) -> "SubmittedTree":
        return msgspec.json.decode(store.read(manifest), type=cls)

    def contents(self) -> dict[bytes, Content]:
        return {from_name(it.path): Content(it.kind, it.mode, it.size, it.sha256, it.mtime) for it in self.files}


@contextlib.contextmanager
def store_submitted_tree(project: Path, policy: Policy, mask: SecretMask, home: StateDir) -> Iterator[str]:
    """Store a workspace's files, and yield their manifest. `prune` leaves them alone until the block ends.

    Only files that changed since the last scan are read, and of those only the ones that can be stored.
    """
    contract, record = policy.contract, policy.record
    included = [*record.inputs, *contract.protect, *artifact_patterns(list(contract.artifacts)).lines]
    included += (exact_pattern(metric.file) for metric in contract.metric)
    home.create()
    with (
        contextlib.closing(SecretNotingWriter(home.store, record.budget, mask)) as store,
        contextlib.closing(WorkspaceDisk(project)) as disk,
    ):
        index = TreeIndex(disk, IgnoreRules(record.ignore, included), store, Patterns(record.inputs), record.keep)
        tree = SubmittedTree(format_timestamp(time.time_ns()), list(_read_files(index)))
        logs = open_for_writing(project)
        tree.files = [file for file in tree.files if from_name(file.path) not in logs]
        manifest, _ = store.put(msgspec.json.encode(tree), always=True)
        store.publish()
        index.save_cache()
        yield manifest


def _read_files(index: TreeIndex) -> Iterator[SubmittedFile]:
    to_store = []
    for path, status in index.find_changed_paths(at_start=True)[1]:
        if stat.S_ISLNK(status.st_mode) or index.should_store(path, status.st_size):
            to_store.append((path, status))
        else:
            kind = "exec" if status.st_mode & stat.S_IXUSR else "file"
            yield SubmittedFile(to_name(path), kind, status.st_mode & 0o7777, status.st_size, None, status.st_mtime_ns)
    done, total = 0, sum(status.st_size for _, status in to_store)
    with contextlib.closing(ProgressBar("saving the files for the queued job")) as progress:
        for number, (path, status) in enumerate(to_store, start=1):
            index.update(path, status)
            progress.update(number, len(to_store), done := done + status.st_size, total)
    for path, version in index.tree.files.items():
        yield SubmittedFile(to_name(path), version.kind, version.mode, version.size, version.sha256)


def put_back(contents: Mapping[bytes, Content], view: CopyView, store: Store) -> list[bytes]:
    """Write these files into a copy that no sandbox uses yet. Return those that lie in a read-only folder of it."""
    read_only = []
    with contextlib.closing(WorkspaceDisk(view.root)) as disk:
        for path, content in contents.items():
            if not set(view.read_only).isdisjoint(parent_folders(path)):
                read_only.append(path)
                continue
            for shown in [top for top in view.shown if path == top or path in parent_folders(top)]:
                del view.shown[shown]
            _write(disk, path, content, store)
    view.on_change()
    return read_only


def _write(disk: WorkspaceDisk, path: bytes, content: Content, store: Store) -> None:
    """Write a file, in place of whatever has taken its name or the name of a folder above it."""
    for folder in reversed([*parent_folders(path)]):
        status = disk.status(folder)
        if status and not stat.S_ISDIR(status.st_mode):
            disk.call(os.unlink, folder)
        if not (status and stat.S_ISDIR(status.st_mode)):
            disk.call(os.mkdir, folder)
    if (status := disk.status(path)) and stat.S_ISDIR(status.st_mode):
        remove_tree(disk.host_path(path))
    disk.call(lambda name, dir_fd: content.write(store, name, dir_fd, b".supervisor-submitted"), path)
    # Python would take the edited file's bytecode for this one's, if both have one size and are of one second.
    folder, name = os.path.split(path)
    for cached in disk.children(os.path.join(folder, b"__pycache__")) if name.endswith(b".py") else ():
        if os.path.basename(cached).startswith(name[:-2]) and cached.endswith(b".pyc"):
            disk.call(os.unlink, cached)
