"""Putting recorded versions onto a disk. No link is followed, so nothing lands outside the folder."""

import contextlib
import errno
import os
import shutil
from dataclasses import dataclass, field
from pathlib import Path

from .. import maxima, text
from ..durable import write_all
from ..errors import UsageError
from ..home import RunFolder
from ..store.reader import Missing, Store
from ..tree.digest import Tree
from ..tree.version import Version
from . import archive
from .contents import why_absent

ONLY_HASHED = "only hashed"
_FOLDER = os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW


@dataclass
class Built:
    files: int
    absent: dict[bytes, str] = field(default_factory=dict)  # And why.
    faults: int = 0  # Those of them that should have been there.

    @property
    def restored(self) -> int:
        return self.files - len(self.absent)


def make_empty_folder(path: Path) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
        if os.listdir(path):
            raise OSError(errno.ENOTEMPTY, "it is not empty")
    except OSError as error:
        why = "it is a file" if isinstance(error, FileExistsError) else error.strerror
        raise UsageError(f"cannot build the tree in {path}: {why}. Name a new or empty folder.") from None


def build(tree: Tree, folder: RunFolder, store: Store, target: Path) -> Built:
    """`target` is an empty folder."""
    size = sum(version.size for version in tree.files.values() if version.stored)
    if size > shutil.disk_usage(target).free:
        raise UsageError(f"the tree takes {text.size(size)}, and {target} has no room for that. Choose another disk.")
    built, withheld = Built(len(tree.files)), archive.withheld(folder)
    root = os.open(target, os.O_PATH | os.O_DIRECTORY)
    try:
        for path, version in sorted(tree.files.items()):
            try:
                if version.stored:
                    put(root, path, version, store)
                else:
                    built.absent[path] = ONLY_HASHED
            except Missing as error:
                built.absent[path] = why_absent(folder, error, version.sha256, withheld)
                built.faults += version.sha256 not in withheld
            except OSError as error:
                built.absent[path] = str(error.strerror)
                built.faults += 1
    finally:
        os.close(root)
    return built


def put(root: int, path: bytes, version: Version, store: Store, *, durable: bool = False) -> None:
    """The version appears whole, with the content that its digest names, or the path stays as it was."""
    *folders, name = path.split(b"/")
    folder, draft = _enter(root, folders), b".supervisor-" + os.urandom(6).hex().encode()
    try:
        if version.kind == "link":
            target = store.read(version.sha256, maxima.LINK_BYTES)
            if b"\0" in target:
                raise OSError(errno.EINVAL, "no link can have that target")
            os.symlink(target, draft, dir_fd=folder)
        else:
            _write(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder), version, store, durable)
        os.rename(draft, name, src_dir_fd=folder, dst_dir_fd=folder)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(draft, dir_fd=folder)
        raise
    finally:
        os.close(folder)


def permitted_mode(version: Version, store: Store) -> int:
    """A stranger does not get to make a program that runs as us."""
    return version.mode & 0o1777 if store.foreign else version.mode


def _write(fd: int, version: Version, store: Store, durable: bool) -> None:
    try:
        for part in store.stream(version.sha256, version.size):
            write_all(fd, part)
        os.fchmod(fd, permitted_mode(version, store))
        if durable:
            os.fsync(fd)
    finally:
        os.close(fd)


def _enter(root: int, folders: list[bytes]) -> int:
    fd = os.dup(root)
    for name in folders:
        try:
            try:
                below = os.open(name, _FOLDER, dir_fd=fd)
            except FileNotFoundError:
                os.mkdir(name, dir_fd=fd)
                below = os.open(name, _FOLDER, dir_fd=fd)
        finally:
            os.close(fd)
        fd = below
    return fd
