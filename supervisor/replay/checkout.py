"""Write recorded files to disk. No link is ever followed, and a file appears whole or not at all."""

import contextlib
import errno
import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, field
from hashlib import sha256
from pathlib import Path

from .. import limits, text
from ..errors import UsageError
from ..fs import open_regular, write_all
from ..runs import archive
from ..state_dir import RunFolder
from ..store.reader import ContentDamaged, ContentMissing, Store
from ..tree.disk import HASH_BLOCK_BYTES, SafeDisk
from ..tree.index import parent_folders
from ..tree.kept import clone_file, stamp_of
from ..tree.tree import Tree, Version
from ..tree.workspace import Stamp
from .history import explain_absent

ONLY_HASHED = "its content was not stored"


@dataclass(frozen=True)
class Content:
    """What to put at a path. The bytes are in `data`, in `file`, or else in the store."""

    kind: str  # file, exec, link or folder
    mode: int
    size: int = 0
    sha256: str | None = None  # None for a folder, and for a kept file that is known by its size and time.
    mtime: int | None = None  # None: the time of writing.
    data: bytes | None = None
    file: Path | None = None
    may_link: bool = False  # Whether `file` is about to be deleted, so that it need not be copied.

    @classmethod
    def of_version(cls, version: Version) -> "Content":
        return cls(version.kind, version.mode, version.size, version.sha256)

    @classmethod
    def of_bytes(cls, data: bytes, kind: str, mode: int, mtime: int | None = None) -> "Content":
        return cls(kind, mode, len(data), sha256(data).hexdigest(), mtime, data)

    def version(self, *, stored: bool = False) -> Version:
        return Version(self.sha256 or "", self.size, self.kind, self.mode, stored)

    @property
    def stamp(self) -> Stamp:
        return stamp_of(self.kind, self.mode, self.size, self.mtime or 0)

    def stream(self, store: Store) -> Iterator[bytes]:
        """Yield the bytes. Raises ContentMissing, at the latest after the last part, unless they are the right ones."""
        if self.data is not None:
            yield self.data
        elif self.file is None:
            yield from store.stream(self.sha256 or "", self.size)
        else:
            hasher = sha256()
            with open(self._open_file(), "rb", 0) as file:
                while block := file.read(HASH_BLOCK_BYTES):
                    hasher.update(block)
                    yield block
            if self.sha256 not in (None, hasher.hexdigest()):
                raise ContentDamaged("its saved copy is damaged")

    def verify(self, store: Store) -> None:
        if self.file and self.sha256 is None:
            os.close(self._open_file())
            return
        for _ in self.stream(store):
            pass

    def _open_file(self) -> int:
        try:
            status = os.fstat(fd := open_regular(self.file or Path(), follow=False))
        except OSError:
            raise ContentMissing("its saved copy is gone") from None
        if status.st_size != self.size or (self.sha256 is None and status.st_mtime_ns != self.mtime):
            os.close(fd)
            raise ContentDamaged("its saved copy is damaged")
        return fd

    def write(self, store: Store, name: bytes, folder: int, temporary: bytes, *, durable: bool = False) -> None:
        """Put this at a name in an open folder. Call `verify` first if the bytes are in `file`."""
        try:
            if self.kind == "link":
                target = b"".join(self.stream(store)) if self.size <= limits.MAX_LINK_TARGET_BYTES else b"\0"
                if b"\0" in target:
                    raise OSError(errno.EINVAL, "the link's target is not a valid path")
                os.symlink(target, temporary, dir_fd=folder)
            else:
                self._write_file(store, folder, temporary, durable)
            if self.mtime is not None:
                os.utime(temporary, ns=(self.mtime, self.mtime), dir_fd=folder, follow_symlinks=False)
            os.rename(temporary, name, src_dir_fd=folder, dst_dir_fd=folder)
        finally:
            with contextlib.suppress(OSError):
                os.unlink(temporary, dir_fd=folder)

    def _write_file(self, store: Store, folder: int, temporary: bytes, durable: bool) -> None:
        is_tight = self.file and (room := os.fstatvfs(folder)).f_bavail * room.f_frsize < 2 * self.size
        if self.file and (self.may_link or is_tight):
            with contextlib.suppress(OSError):
                os.link(self.file, temporary, dst_dir_fd=folder, follow_symlinks=False)
                os.chmod(temporary, self.permitted_mode(store), dir_fd=folder)
                return
        try:  # Without a name, it leaves nothing behind if we are killed.
            fd, is_named = os.open(".", os.O_WRONLY | os.O_TMPFILE, 0o600, dir_fd=folder), False
        except OSError:
            fd, is_named = os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder), True
        with open(fd, "wb", 0):
            if self.file:
                with open(self._open_file(), "rb", 0) as source:
                    clone_file(source.fileno(), fd)
            else:
                for part in self.stream(store):
                    write_all(fd, part)
            os.fchmod(fd, self.permitted_mode(store))
            if durable:
                os.fsync(fd)
            if not is_named:
                os.link(f"/proc/self/fd/{fd}", temporary, dst_dir_fd=folder, follow_symlinks=True)

    def permitted_mode(self, store: Store) -> int:
        """Return the mode, without setuid and setgid if the record is from someone else."""
        return self.mode & 0o1777 if store.foreign else self.mode


@dataclass
class CheckoutResult:
    files: int
    absent: dict[bytes, str] = field(default_factory=dict)  # The files not written, each with the reason.
    faults: int = 0  # How many of those were not left out on purpose.

    @property
    def restored(self) -> int:
        """The number of files that were written."""
        return self.files - len(self.absent)


def make_empty_folder(path: Path) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
        if os.listdir(path):
            raise OSError(errno.ENOTEMPTY, "it is not empty")
    except OSError as error:
        why = "it is a file" if isinstance(error, FileExistsError) else error.strerror
        raise UsageError(f"cannot write the files to {path}: {why}", hint="Name a new or empty folder") from None


def check_out_tree(tree: Tree, folder: RunFolder, store: Store, target: Path) -> CheckoutResult:
    """Write a tree into the empty folder `target`."""
    size = sum(version.size for version in tree.files.values() if version.stored)
    if size > shutil.disk_usage(target).free:
        raise UsageError(
            f"the files need {text.size(size)}, and {target} has no room for that",
            hint="Choose a folder on another disk",
        )
    result, withheld = CheckoutResult(len(tree.files)), archive.withheld_digests(folder)
    with contextlib.closing(SafeDisk(target)) as disk:
        for path, version in sorted(tree.files.items()):
            try:
                if version.stored:
                    write_with_folders(disk, path, Content.of_version(version), store)
                else:
                    result.absent[path] = ONLY_HASHED
            except ContentMissing as error:
                result.absent[path] = explain_absent(folder, error, version.sha256, withheld)
                result.faults += version.sha256 not in withheld
            except OSError as error:
                result.absent[path] = str(error.strerror)
                result.faults += 1
    return result


def write_with_folders(disk: SafeDisk, path: bytes, content: Content, store: Store) -> None:
    if not disk.status(os.path.dirname(path) or b"."):
        for folder in reversed([*parent_folders(path)]):
            with contextlib.suppress(FileExistsError):
                disk.call(os.mkdir, folder)
    disk.call(lambda name, dir_fd: content.write(store, name, dir_fd, b".supervisor-checkout"), path)
