"""Reading a git commit, and comparing its files with the tree that a run's checks judged."""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from hashlib import sha256
from typing import IO, NamedTuple

from .. import limits
from ..gitignore import IgnoreRules, gitignore_rules
from ..tree.index import parent_folders
from ..tree.tree import Tree, Version

# Prints the commit's id, its list of files, and their contents as committed: no filter runs.
# Then prints this folder's path in the repository, and the .gitignore files above it, outermost first.
DUMP_SCRIPT = r"""
exec 2>/dev/null
command -v git >/dev/null || exit 10
git rev-parse --git-dir >/dev/null || exit 11
commit=$(git rev-parse -q --verify --end-of-options "$REV^{commit}") || exit 12
echo "$commit"
git ls-tree -r -z "$commit" || exit
printf '\0'
git ls-tree -r "$commit" | sed -n 's/^[0-7]* blob \([0-9a-f]*\).*/\1/p' | git cat-file --batch || exit
git rev-parse --show-prefix && printf '\0\0'
up=$(git rev-parse --show-cdup)
while [ -n "$up" ]; do echo "$commit:$up.gitignore"; up=${up#../}; done | git cat-file --batch
"""
DUMP_TIMEOUT_SECONDS = 1800
DUMP_ERRORS = {
    10: "git is not installed",
    11: "git finds no repository that it can read at {folder}. Name one with -C",
    12: 'the repository at {folder} has no commit "{rev}". Check the name, or fetch it first',
}
GITIGNORE = b".gitignore"
KIND_BY_MODE = {b"100755": "exec", b"120000": "link"}
_LFS_POINTER = re.compile(rb"version https://git-lfs\.github\.com/spec/v1\noid sha256:([0-9a-f]{64})\nsize [0-9]+\n")


class Commit(NamedTuple):
    """A commit's files at and below one folder."""

    id: str
    tree: Tree
    pointers: dict[bytes, str]  # Files kept by Git LFS, with the digest of their real content.
    submodules: list[bytes]
    prefix: bytes  # The folder's path in the repository, with a trailing slash unless it is the root.
    gitignores: dict[bytes, bytes]  # Their contents, by their paths in the repository.
    dump: IO[bytes]
    offsets: dict[bytes, int]  # Of each file's content in `dump`.

    def chunks(self, path: bytes, size: int) -> Iterator[bytes]:
        """Yield a file's content in pieces of this size."""
        start = self.offsets[path]
        end = start + self.tree.files[path].size
        return (os.pread(self.dump.fileno(), min(size, end - offset), offset) for offset in range(start, end, size))


@dataclass
class CommitComparison:
    """How a commit differs from the judged tree. `verify --json` prints these fields by name."""

    commit: str
    files: int
    differing: list[bytes] = field(default_factory=list)
    absent: list[bytes] = field(default_factory=list)  # In the commit, but not in the run.
    unrecorded: list[bytes] = field(default_factory=list)  # In paths that the run ignored or could not read.
    uncommitted: list[bytes] = field(default_factory=list)  # The agent wrote them, and git does not ignore them.
    beside: list[bytes] = field(default_factory=list)  # The run's other files that are not in the commit.
    submodules: list[bytes] = field(default_factory=list)

    @property
    def matching(self) -> int:
        return self.files - len(self.differing) - len(self.absent) - len(self.unrecorded)


def parse_dump(dump: IO[bytes]) -> Commit:
    """Parse the output of `DUMP_SCRIPT`. Raises ValueError or IndexError if it is incomplete."""
    commit = Commit(dump.readline().strip().decode(), Tree(), {}, [], b"", {}, dump, {})
    for line in list(_read_listing(dump)):
        metadata, _, path = line.partition(b"\t")
        mode, type, _ = metadata.split()
        if type != b"blob":
            commit.submodules.append(path)
            continue
        remaining = size = int(dump.readline().split()[2])
        digest, block, commit.offsets[path] = sha256(), b"", dump.tell()
        while remaining:
            if not (block := dump.read(min(remaining, limits.MIB))):
                raise ValueError
            digest.update(block)
            remaining -= len(block)
        dump.read(1)
        commit.tree.set(path, Version(digest.hexdigest(), size, KIND_BY_MODE.get(mode, "file"), 0, False))
        if size == len(block) and (pointer := _LFS_POINTER.fullmatch(block)):
            commit.pointers[path] = pointer[1].decode()
        if size == len(block) and os.path.basename(path) == GITIGNORE and KIND_BY_MODE.get(mode) != "link":
            commit.gitignores[path] = block

    prefix = b"".join(_read_listing(dump)).removesuffix(b"\n")
    gitignores = {prefix + path: content for path, content in commit.gitignores.items()}
    folders = prefix.split(b"/")[:-1]
    for depth in range(len(folders)):
        if (header := dump.readline().split())[-1] != b"missing":
            gitignores[b"/".join([*folders[:depth], GITIGNORE])] = dump.read(int(header[2]) + 1)
    return commit._replace(prefix=prefix, gitignores=gitignores)


def _read_listing(dump: IO[bytes]) -> Iterator[bytes]:
    """Yield NUL-terminated lines up to an empty one, and leave the file positioned after that."""
    offset, rest = dump.tell(), b""
    while block := dump.read(limits.MIB):
        *lines, rest = (rest + block).split(b"\0")
        for line in lines:
            offset += len(line) + 1
            if not line:
                dump.seek(offset)
                return
            yield line
    raise ValueError


def compare_commit(commit: Commit, judged: Tree, ignore_rules: IgnoreRules, unreadable: set[bytes]) -> CommitComparison:
    comparison = CommitComparison(commit.id, len(commit.tree.files), submodules=commit.submodules)
    unread = {path for top in unreadable for path in (top, *commit.tree.below(top))}
    for path, version in sorted(commit.tree.files.items()):
        recorded = judged.files.get(path)
        if path in unread or (recorded is None and ignore_rules.ignores_file(path)):
            comparison.unrecorded.append(path)
        elif recorded is None:
            comparison.absent.append(path)
        elif recorded.kind != version.kind or recorded.sha256 not in (version.sha256, commit.pointers.get(path)):
            comparison.differing.append(path)
    comparison.beside = sorted(judged.files.keys() - commit.tree.files.keys())
    return comparison


def find_uncommitted(
    commit: Commit, judged: Tree, written: Iterable[bytes], read: Callable[[str], bytes]
) -> list[bytes]:
    """Return the `written` files of the judged tree that the commit lacks and no .gitignore covers.

    Only .gitignore files count, so that every clone gives the same answer. `read` gives a content by its digest.
    """
    submodules = set(commit.submodules)
    missing = [
        path
        for path in sorted(written)
        if path in judged.files and path not in commit.tree.files and submodules.isdisjoint(parent_folders(path))
    ]
    gitignores = dict(commit.gitignores)
    folders = {folder for path in missing for folder in (b"", *parent_folders(path))}
    # Tools such as coverage leave a .gitignore that ignores itself, and so is never committed.
    for path in (os.path.join(folder, GITIGNORE) for folder in folders):
        version = judged.files.get(path)
        if version and version.kind != "link" and version.size <= limits.MIB and path not in commit.tree.files:
            gitignores[commit.prefix + path] = read(version.sha256)
    ignored = gitignore_rules(gitignores)
    return [path for path in missing if not ignored.match(commit.prefix + path)]
