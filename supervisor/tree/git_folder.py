"""Read and write a git folder's refs, index and stashes as data. An agent may have written them, so git is not run.

The formats are those of gitrepository-layout(5) and gitformat-index(5).
"""

import contextlib
import hashlib
import os
import re
import stat
import struct
import time
from collections.abc import Iterator

from .. import limits
from ..fs import write_all
from ..journal.entries import GitChange
from ..journal.values import to_name
from ..store.writer import StoreWriter
from .disk import stat_signature
from .workspace import WorkspaceDisk, real_parents

INDEX, STASH, STASH_REF, PACKED_REFS = b"index", b"stash", b"refs/stash", b"packed-refs"
LIST_FILES = {INDEX: b"index", STASH: b"logs/refs/stash"}  # Each holds a list of items, which can be merged.
HEADS = b"refs/heads/"
MAX_REF_BYTES = 1024
MAX_LIST_BYTES = 256 * limits.MIB

_GIT_PATH = re.compile(
    rb"((?:.*?/)??\.git(?:/@common)?(?:/worktrees/[^/]+|/modules/.+?(?=/(?:HEAD|index|packed-refs|config)(?:\.\w+)?\Z"
    rb"|/(?:refs|logs|objects|reftable|lfs|worktrees)(?:/|\Z)))*)/(.+)",
    re.DOTALL,
)
_REF_VALUE = re.compile(rb"[0-9a-f]{40}|[0-9a-f]{64}|ref: refs/[^\0-\x20]+")
_PACKED_REF = re.compile(rb"^([0-9a-f]{40,64}) (refs/[^\0-\x20]+)\n(?:\^.*\n)?", re.MULTILINE)
_STASH_LINE = re.compile(rb"^[0-9a-f]+ (([0-9a-f]+) [^\t\n]*> (\d+) .*)$", re.MULTILINE)
_EXTENDED_FLAG = _SKIP_WORKTREE_FLAG = 0x4000  # In the first and in the second word of flags.

Items = dict[bytes, bytes]  # Index entries by path and stage, or stashes by commit.


def split_git_path(path: bytes) -> tuple[bytes, bytes] | None:
    """Split a path into its git folder and the rest, or return None if it is in none."""
    found = _GIT_PATH.fullmatch(path) if b".git/" in path else None
    return found and (found[1], found[2])


def state_name(rest: bytes) -> bytes | None:
    """Return the name of the ref or list that a file in a git folder holds. PACKED_REFS may hold any ref."""
    if rest in (b"HEAD", PACKED_REFS) or (rest.startswith(b"refs/") and not rest.endswith(b".lock")):
        return rest
    return next((name for name, file in LIST_FILES.items() if file == rest), None)


def is_valid_ref(name: bytes, value: bytes | None) -> bool:
    is_safe = state_name(name) == name and {b"", b".", b".."}.isdisjoint(name.split(b"/")) and b"\0" not in name
    return is_safe and name != PACKED_REFS and (value is None or bool(_REF_VALUE.fullmatch(value)))


class GitFolder:
    def __init__(self, disk: WorkspaceDisk, path: bytes) -> None:
        self._disk, self.path = disk, path
        self._packed: tuple[bytes | None, dict[bytes, bytes]] = None, {}

    def read(self, name: bytes) -> bytes | None:
        """Return what a ref holds, or the content of a list's file. None means that there is none, or no valid one."""
        if name in LIST_FILES:
            return self._read_file(LIST_FILES[name], MAX_LIST_BYTES)
        loose = self._read_file(name, MAX_REF_BYTES)
        if loose is None:
            return self._packed_refs().get(name)
        return loose.strip() if _REF_VALUE.fullmatch(loose.strip()) else None

    def read_refs(self) -> dict[bytes, bytes | None]:
        loose = (
            path[len(self.path) + 1 :]
            for path, status in self._disk.below(self.path + b"/refs")
            if not stat.S_ISDIR(status.st_mode)
        )
        return self._packed_refs() | {name: self.read(name) for name in loose if state_name(name)}

    def _read_file(self, rest: bytes, max_bytes: int) -> bytes | None:
        with contextlib.suppress(OSError), open(self._disk.open(self.path + b"/" + rest), "rb") as file:
            status = os.fstat(file.fileno())
            return file.read(status.st_size) if stat.S_ISREG(status.st_mode) and status.st_size <= max_bytes else None
        return None

    def _packed_refs(self) -> dict[bytes, bytes]:
        status = self._disk.status_or_none(self.path + b"/" + PACKED_REFS)
        if (signature := status and stat_signature(status)) != self._packed[0]:
            lines = _PACKED_REF.findall(self._read_file(PACKED_REFS, MAX_LIST_BYTES) or b"")
            self._packed = signature, {name: value for value, name in lines}
        return self._packed[1]

    def lacks_object(self, name: bytes) -> bool:
        """Whether it is certain that no loose object and no pack has this name, which is in hex."""
        objects = self.path + b"/objects"
        elsewhere = (b"%s/%s/%s" % (objects, name[:2], name[2:]), objects + b"/info/alternates")
        if any(map(self._disk.status_or_none, elsewhere)):
            return False
        try:
            wanted = bytes.fromhex(name.decode())
            for file in self._disk.list_folder(objects + b"/pack"):
                if file.endswith(b".idx") and self._pack_may_have(objects + b"/pack/" + file, wanted):
                    return False
        except (OSError, ValueError, struct.error):
            return False
        return True

    def _pack_may_have(self, index: bytes, wanted: bytes) -> bool:
        """Look for an object in a pack's index, as gitformat-pack(5) describes it."""
        with open(self._disk.open(index), "rb") as file:
            if file.read(8) != b"\xfftOc\0\0\0\2":
                return True
            start, end = (0, *struct.unpack(">256I", file.read(1024)))[wanted[0] : wanted[0] + 2]
            file.seek(start * len(wanted), os.SEEK_CUR)
            return wanted in file.read(min(abs(end - start) * len(wanted), MAX_LIST_BYTES))

    def write(self, name: bytes, value: bytes | None, mark: bytes) -> None:
        """Set or delete a ref or a list, as git would. Lock files are hard links of a file named `mark`."""
        if name in LIST_FILES:
            self._replace(LIST_FILES[name], value, mark)
            return
        old = self.read(name)
        if value is None and name in self._packed_refs():
            packed = self._read_file(PACKED_REFS, MAX_LIST_BYTES) or b""
            self._replace(PACKED_REFS, _PACKED_REF.sub(lambda ref: b"" if ref[2] == name else ref[0], packed), mark)
        self._replace(name, value and value + b"\n", mark)
        if value and old and name != STASH_REF and not (value + old).count(b"ref: "):
            self._append_reflog(name, b"%s %s supervisor <> %d +0000\tsupervisor\n" % (old, value, time.time()))

    def _append_reflog(self, name: bytes, line: bytes) -> None:
        for log in (name, *[b"HEAD"] * (self.read(b"HEAD") == b"ref: " + name)):
            path = self.path + b"/logs/" + log
            with contextlib.suppress(OSError), open(self._disk.open(path, os.O_WRONLY | os.O_APPEND), "ab") as file:
                if os.fstat(file.fileno()).st_nlink == 1:
                    file.write(line)

    def _replace(self, rest: bytes, content: bytes | None, mark: bytes) -> None:
        path = self.path + b"/" + rest
        if content is None and not self._disk.status(path):
            return
        for folder in reversed(real_parents(path)):
            with contextlib.suppress(FileExistsError):
                self._disk.call(os.mkdir, folder)

        def replace(name: bytes, dir_fd: int) -> None:
            fd = os.open(mark, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666, dir_fd=dir_fd)
            try:
                write_all(fd, content or b"")
                os.fsync(fd)
                os.link(mark, name + b".lock", src_dir_fd=dir_fd, dst_dir_fd=dir_fd)
                try:
                    if content is None:
                        os.unlink(name, dir_fd=dir_fd)
                    else:
                        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                            os.rmdir(name, dir_fd=dir_fd)  # Left by a ref such as NAME/x.
                        os.rename(name + b".lock", name, src_dir_fd=dir_fd, dst_dir_fd=dir_fd)
                finally:
                    remove_own_lock(name, mark, dir_fd)
            finally:
                os.close(fd)
                os.unlink(mark, dir_fd=dir_fd)

        self._disk.call(replace, path)


def remove_own_lock(name: bytes, mark: bytes, dir_fd: int) -> None:
    """Remove the lock of the file `name` if it is a hard link of `mark`, and so not git's."""
    with contextlib.suppress(FileNotFoundError):
        if os.path.samestat(os.lstat(mark, dir_fd=dir_fd), os.lstat(name + b".lock", dir_fd=dir_fd)):
            os.unlink(name + b".lock", dir_fd=dir_fd)


def parse_items(name: bytes, content: bytes | None) -> Items:
    """Split a list into its items. An index that cannot be split, such as a sparse one, is one item."""
    if not content:
        return {}
    if name == STASH:
        return {commit: line for line, commit, _ in _STASH_LINE.findall(content)}
    for hash_bytes in (20, 32):
        with contextlib.suppress(ValueError, IndexError, struct.error):
            return dict(_index_entries(content, hash_bytes))
    return {b"": content}


def skip_worktree(items: Items, paths: set[bytes]) -> Items:
    """Mark the index entries at or below these paths, so that git does not look at their files."""

    def marked(fixed: bytes) -> bytes:
        at = 60 if len(fixed) <= 64 else 72
        flags, more = struct.unpack(">HH", fixed[at:].ljust(4, b"\0"))
        return fixed[:at] + struct.pack(">HH", flags | _EXTENDED_FLAG, more | _SKIP_WORKTREE_FLAG)

    def is_skipped(path: bytes) -> bool:
        return not paths.isdisjoint((path, *real_parents(path)))

    return {key: marked(fixed) if key and is_skipped(key[:-2]) else fixed for key, fixed in items.items()}


def top_stash(stashes: bytes | None) -> bytes | None:
    """Return the commit that refs/stash must name, given the list of stashes."""
    return next(reversed(parse_items(STASH, stashes)), None)


def item_value(name: bytes, item: bytes | None) -> bytes | None:
    """Return what matters of an item. Git refreshes the times and the size in an index entry whenever it likes."""
    return item[24:28] + item[40:] if item and name == INDEX else item


def _index_entries(content: bytes, hash_bytes: int) -> Iterator[tuple[bytes, bytes]]:
    magic, version, count = struct.unpack_from(">4sII", content)
    if magic != b"DIRC" or version not in (2, 3, 4):
        raise ValueError
    offset, path = 12, b""
    for _ in range(count):
        flags = int.from_bytes(content[offset + 40 + hash_bytes : offset + 42 + hash_bytes], "big")
        at = offset + 42 + hash_bytes + 2 * bool(flags & _EXTENDED_FLAG)
        fixed, common = content[offset:at], b""
        if version == 4:  # A path starts with how many bytes to drop from the one before.
            dropped = content[at] & 0x7F
            while content[at] & 0x80:
                at += 1
                dropped = (dropped + 1) << 7 | content[at] & 0x7F
            at, common = at + 1, path[: len(path) - dropped]
        end = content.index(b"\0", at)
        path = common + content[at:end]
        if not path or min(len(path), 0xFFF) != flags & 0xFFF:
            raise ValueError
        yield b"%s\0%d" % (path, flags >> 12 & 3), fixed
        offset = end + 1 if version == 4 else offset + (end - offset + 8) // 8 * 8
    while offset < len(content) - hash_bytes:
        extension, length = struct.unpack_from(">4sI", content, offset)
        if not extension[:1].isupper():  # Its entries mean nothing without it.
            raise ValueError
        offset += 8 + length
    if offset != len(content) - hash_bytes:
        raise ValueError


def format_items(name: bytes, items: Items) -> bytes | None:
    """Build a list's file from its items."""
    if not items or b"" in items:
        return items.get(b"")
    if name == STASH:
        lines = sorted(items.values(), key=lambda line: int(_STASH_LINE.findall(b"0 " + line)[0][2]))
        commits = [line.partition(b" ")[0] for line in lines]
        olds = [b"0" * len(commits[0]), *commits]
        return b"".join(b"%s %s\n" % pair for pair in zip(olds, lines, strict=False))
    entries = [fixed + key[:-2] for key, fixed in sorted(items.items())]
    version = 3 if any(len(fixed) in (64, 76) for fixed in items.values()) else 2
    body = struct.pack(">4sII", b"DIRC", version, len(entries)) + b"".join(e + bytes(8 - len(e) % 8) for e in entries)
    is_sha256 = len(next(iter(items.values()))) > 64
    return body + hashlib.new("sha256" if is_sha256 else "sha1", body, usedforsecurity=False).digest()


def git_change(
    repository: bytes, name: bytes, before: bytes | None, after: bytes | None, store: StoreWriter
) -> GitChange | None:
    """Build the entry for a change, and store a list's contents. Return None for a list with the same items."""
    change = GitChange(to_name(repository), to_name(name), None, None)
    if name not in LIST_FILES:
        change.before, change.after = (to_name(value) if value else None for value in (before, after))
        return change
    old, new = ({key: item_value(name, item) for key, item in parse_items(name, c).items()} for c in (before, after))
    if old == new:
        return None
    change.before, change.after = (store.put(value, always=True)[0] if value else None for value in (before, after))
    if name == STASH:
        change.added, change.removed = len(new.keys() - old.keys()), len(old.keys() - new.keys())
    return change
