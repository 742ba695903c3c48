"""Find the files that a contract names as artifacts or metrics, and track which of them the agent wrote.

Unlike the rest of the recorder, this follows links and leaves the workspace. It reads a file only if the file's real
path lies where the agent may write, and opens that path without following any link.
"""

import os
import re
import shlex
import stat
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from ..backends.access import Confinement
from ..errors import UsageError
from ..fs import is_within, real_path, scan_folder
from ..gitignore import CACHE_FOLDERS, IGNORED_ANYWHERE, Patterns, exact_pattern
from ..policy.schema import Policy
from ..tree.disk import CLOCK_REALTIME_COARSE, FileReplaced, SafeDisk, read_version, stat_signature
from ..tree.index import TreeIndex
from ..tree.tree import Version, same_content
from .writers import Writers

REFUSED_LINK = "a link was not followed, because it points to a path that is hidden or that the agent may not write to"
EVENT_FILE_MARK = "tfevents"  # TensorBoard reads the files that have this in their name.
_WILDCARD = re.compile(r"[*?\[\\]")
_NOT_SEARCHED = frozenset(map(os.fsdecode, {b".git", *CACHE_FOLDERS, *IGNORED_ANYWHERE}))
# A pattern such as /lib/x means the project's own folder: nobody writes results to the system's.
_SYSTEM_FOLDERS = ("bin", "sbin", "lib", "lib64", "etc", "usr")


class OutputFile(NamedTuple):
    """An artifact or a metrics file."""

    name: str  # As the pattern spells it.
    path: Path  # With all links resolved.
    status: os.stat_result
    linked: bool  # Whether a link led to it.


class OutputMatches(NamedTuple):
    files: list[OutputFile]
    refused: list[str]  # Links that lead out of the writable folders, or into a hidden one.


class _UnindexedFile(NamedTuple):
    status: os.stat_result
    version: Version
    written: bool


def resolve(path: str | Path, confinement: Confinement) -> Path:
    """Return a real path on the host. A link in a private copy may name the workspace's path, and mean the copy."""
    real = real_path(path)
    if confinement.stands_for and is_within(real, [confinement.stands_for]):
        return real_path(confinement.workspace / real.relative_to(confinement.stands_for))
    return real


def may_read(path: Path, confinement: Confinement) -> bool:
    """Whether a real path lies in the workspace or a granted folder, and is not hidden from the agent."""
    hidden, writable = (set(map(str, paths)) for paths in (confinement.hidden, confinement.writable))
    # The nearest listed path decides: a workspace may lie in a hidden folder, and hold a hidden file.
    name = str(path)
    while name not in hidden and name not in writable and name != "/":
        name = os.path.dirname(name)
    return name in writable and name not in hidden


def split_pattern(pattern: str) -> tuple[str, list[str]]:
    """Split a pattern into the path before its first wildcard, and the remaining components."""
    parts = pattern.rstrip("/").split("/")
    literal = next((at for at, part in enumerate(parts) if _WILDCARD.search(part)), len(parts))
    return "/".join(parts[:literal]) or ("/" if pattern.startswith("/") else ""), parts[literal:]


def literal_part(pattern: str) -> str:
    """Return some text that the path of every match in the workspace contains: the last that has no wildcard."""
    parts = [part for part in re.split(r"\[.*?]|[*?/\\]", pattern) if part.strip(".")]
    return parts[-1] if parts else ""


def search_start(pattern: str, confinement: Confinement) -> tuple[str, Path]:
    """Return the name and the absolute path at which the search for a pattern starts.

    A leading slash means the workspace's root, unless the path as it stands lies in a writable folder.
    """
    name = split_pattern(pattern)[0]
    if name.startswith("/") and not is_within(resolve(name, confinement), confinement.writable):
        name = name.lstrip("/")
    return name, confinement.workspace / (os.path.expanduser(name) if pattern.startswith("~/") else name)


def validate(policy: Policy, confinement: Confinement) -> None:
    """Raise `UsageError` for an artifact or a metric that no run could satisfy."""
    for pattern in policy.contract.artifacts:
        if pattern.startswith("!"):
            raise UsageError(
                f'the artifact "{pattern}" starts with !, but artifacts cannot exclude files',
                hint="Name only the files that the agent must write",
            )
        _require_writable("artifact", pattern, policy, confinement)
    for metric in policy.contract.metric:
        _require_writable("metrics file", metric.file, policy, confinement)
        folder = search_start(metric.file, confinement)[1]
        has_files = not split_pattern(metric.file)[1] and any(entry.is_file() for entry in scan_folder(folder))
        if has_files and not any(folder.rglob(f"*{EVENT_FILE_MARK}*")):
            raise UsageError(
                f'the metrics file "{metric.file}" is a folder with no TensorBoard logs',
                hint="Name the file in it that has the metric",
            )


def _require_writable(noun: str, pattern: str, policy: Policy, confinement: Confinement) -> None:
    """Raise `UsageError` if the agent could never write a file that matches a pattern."""
    subject = f'the {noun} "{pattern}"'
    workspace, (prefix, wildcards) = confinement.workspace, split_pattern(pattern)
    name, start = search_start(pattern, confinement)
    path = real_path(start)
    if (copy := confinement.copy) and copy.original and is_within(path, copy.redirected_from):
        path = workspace / path.relative_to(copy.original)  # It is shown through a link.
    is_folder = bool(wildcards) or pattern.endswith("/") or os.path.isdir(path)

    def hint(target: Path) -> str:
        folder = target if is_folder else target.parent
        create = "" if os.path.isdir(folder) else f"create {folder} and "
        return f"To allow that, {create}add --allow-write {shlex.quote(str(folder))}"

    top = name.partition("/")[0]
    looks_absolute = name and name != prefix and top not in _SYSTEM_FOLDERS and os.path.isdir(f"/{top}")
    if looks_absolute and not os.path.lexists(workspace / top):
        raise UsageError(
            f"{subject} is outside the workspace, where the agent cannot write",
            hint=f'{hint(real_path(prefix))}. For a path in the workspace, write "{pattern.lstrip("/")}"',
        )
    if not is_within(path, confinement.writable):
        raise UsageError(f"{subject} leads to {path}, where the agent cannot write", hint=hint(path))
    if not may_read(path, confinement):
        raise UsageError(f"{subject} leads to {path}, which is hidden from the agent", hint="Choose another path")
    if path == workspace or not is_within(path, [workspace]):
        return
    for shown, (source, *_) in copy.shown.items() if copy and not copy.has_overlays else ():
        # A shown file is copied when it is written, and a build cache starts empty.
        is_read_only = source.is_dir() and not (source / "CACHEDIR.TAG").exists()
        if is_read_only and is_within(path, [workspace / os.fsdecode(shown)]):
            raise UsageError(
                f"{subject} is in the folder {os.fsdecode(shown)}, which is too large to copy. "
                "It would be read-only, since this host cannot mount overlays",
                hint="Have the job write to a new folder, or leave out --copy",
            )
    relative = os.fsencode(path.relative_to(workspace))
    if Patterns([*policy.record.inputs, *policy.contract.protect]).match(relative, folder=is_folder):
        raise UsageError(
            f"{subject} is protected, so the agent may not write it",
            hint="Choose another path, or stop protecting this one",
        )
    scope = Patterns(policy.contract.scope)
    may_be_folder = is_folder or not path.suffix
    if scope and path == start and not (scope.match(relative) or (may_be_folder and scope.may_match_within(relative))):
        raise UsageError(
            f"{subject} is outside the scope, so the agent may not write it", hint=f"Add --scope {shlex.quote(pattern)}"
        )


@dataclass
class OutputTracker:
    """Finds artifacts and metrics files, and tracks their versions and whether the agent wrote them."""

    _confinement: Confinement
    _index: TreeIndex
    _written: set[bytes]  # The paths in the index that the agent wrote.
    _artifacts: Sequence[str]
    _metrics: Sequence[str]
    _check_cancelled: Callable[[], None]
    writers: Writers
    _unindexed: dict[Path, _UnindexedFile] = field(default_factory=dict)  # Files that the index does not record.
    _scanned_at: int = 0

    def begin_turn(self, tracer: int) -> None:
        """Start to follow who writes to the files, as the agent is about to start."""
        lines = []
        for pattern in (*self._artifacts, *self._metrics):
            start = resolve(search_start(pattern, self._confinement)[1], self._confinement)
            lines.append("/".join([exact_pattern(str(start)[1:]), *split_pattern(pattern)[1]]))
        signatures = {os.fsencode(path): stat_signature(file.status) for path, file in self._unindexed.items()}
        self.writers.begin_turn(Patterns(lines), signatures, tracer)

    def scan(self, *, by_agent: bool) -> OutputMatches:
        """Credit each change since the last scan to the agent, or to someone else. Return the artifacts."""
        now = time.clock_gettime_ns(CLOCK_REALTIME_COARSE)
        matches = [self.find(pattern, folders=True) for pattern in self._artifacts]
        artifacts = [output for found in matches for output in found.files]
        metrics = [output for pattern in self._metrics for output in self.find_metric_files(pattern).files]
        known = {}
        for output in (*artifacts, *metrics):
            if path := self._indexed_path(output):
                if by_agent and self.writers.has_rewritten(output.path, output.status):
                    self._written.add(path)  # Sampling sees only a change of content.
            elif output.path not in known and (found := self._read(output, by_agent)):
                known[output.path] = found
        self._unindexed, self._scanned_at = known, now
        return OutputMatches(artifacts, [name for found in matches for name in found.refused])

    def _read(self, output: OutputFile, by_agent: bool) -> _UnindexedFile | None:
        """Hash a file outside the index, unless it is unchanged. Return None if it cannot be read."""
        before, status = self._unindexed.get(output.path), output.status
        if before and stat_signature(before.status) == stat_signature(status):
            return before
        try:
            with closing(SafeDisk(Path("/"))) as disk:
                path = os.fsencode(output.path)[1:]
                version = read_version(disk, path, status, None, lambda _: self._check_cancelled()).version
        except (OSError, FileReplaced):
            return None
        by_agent = by_agent and self.writers.wrote_recently(output.path)
        if before is None:
            # A new link may lead to an old file.
            is_old = output.linked and status.st_ctime_ns < self._scanned_at
            return _UnindexedFile(status, version, by_agent and not is_old)
        changed = version.sha256 != before.version.sha256 or status.st_ino != before.status.st_ino
        changed = changed or (by_agent and self.writers.has_rewritten(output.path, status))
        return _UnindexedFile(status, version, by_agent if changed else before.written)

    def _indexed_path(self, output: OutputFile) -> bytes | None:
        if not is_within(output.path, [self._confinement.workspace]):
            return None
        path = os.fsencode(output.path.relative_to(self._confinement.workspace))
        return path if path in self._index.tree.files else None

    def version(self, output: OutputFile) -> Version | None:
        """Return the file's version at the last scan, or None if it could not be read."""
        if path := self._indexed_path(output):
            return None if path in self._index.unreadable else self._index.tree.files[path]
        return self._unindexed[output.path].version if output.path in self._unindexed else None

    def is_written(self, output: OutputFile) -> bool:
        """Whether the file's content at the last scan is the agent's work, and nobody else's."""
        if self.writers.other_writer(output.path):
            return False
        if path := self._indexed_path(output):
            return path in self._written
        return output.path in self._unindexed and self._unindexed[output.path].written

    def has_changed_since_scan(self, output: OutputFile) -> bool:
        """Whether a file's content now differs from the one that the last scan credited to someone."""
        try:
            output = output._replace(status=os.lstat(output.path))
        except OSError:
            return True
        if (path := self._indexed_path(output)) and self._index.looks_unchanged(path, output.status):
            return False
        now = self._read(output, False)
        return not same_content(now and now.version, self.version(output))

    def open(self, output: OutputFile) -> int:
        """Open a file for reading. Raises OSError if it, or a folder above it, was replaced since it was found."""
        with closing(SafeDisk(Path("/"))) as disk:
            fd = disk.open(os.fsencode(output.path)[1:])
        if not os.path.samestat(os.fstat(fd), output.status):
            os.close(fd)
            raise OSError(0, "it was replaced while it was read")
        return fd

    def find_metric_files(self, pattern: str) -> OutputMatches:
        """Find the files that match. A matching folder stands for the TensorBoard event files below it."""
        files, events = self.find(pattern), self.find(f"{pattern}/**/*{EVENT_FILE_MARK}*")
        return OutputMatches(files.files + events.files, files.refused + events.refused)

    def find(self, pattern: str, *, folders: bool = False) -> OutputMatches:
        """Find the regular files that match. With `folders`, a matching folder stands for all the files in it."""
        name, start = search_start(pattern, self._confinement)
        path, hidden = resolve(start, self._confinement), frozenset(self._confinement.hidden)
        files: dict[str, OutputFile] = {}
        refused: list[str] = []
        # Each entry: a name, its real path, whether a link led there, and the components that are left to match.
        pending = deque([(name, path, str(path) != os.path.normpath(start), tuple(split_pattern(pattern)[1]))])
        searched: set[tuple[Path, tuple[str, ...]]] = set()  # Links can form loops.
        while pending:
            self._check_cancelled()
            name, path, linked, parts = pending.popleft()
            # Below a readable folder, only a link or a hidden path can be unreadable.
            if (linked or not searched or path in hidden) and not may_read(path, self._confinement):
                if linked and not is_within(path, filter(None, [self._confinement.stands_for])):
                    refused.append(name)
                continue
            try:
                status = os.lstat(path)
            except OSError:
                continue
            if stat.S_ISREG(status.st_mode) and not parts:
                files[name] = OutputFile(name, path, status, linked)
            elif stat.S_ISDIR(status.st_mode) and (parts or folders) and (path, parts) not in searched:
                searched.add((path, parts))
                for child, is_link, rest in _matching_children(path, parts or ("*",)):
                    below = resolve(path / child, self._confinement) if is_link else path / child
                    pending.append((os.path.join(name, child), below, linked or is_link, rest))
        return OutputMatches([files[name] for name in sorted(files)], refused)


def _matching_children(folder: Path, parts: tuple[str, ...]) -> Iterator[tuple[str, bool, tuple[str, ...]]]:
    """Yield the entries that match the first component: each name, whether it is a link, and what is left to match."""
    first, rest = parts[0], parts[1:]
    if not _WILDCARD.search(first):
        yield first, os.path.islink(folder / first), rest
        return
    if first == "**":
        while rest[:1] == ("**",):
            rest = rest[1:]
        yield from _matching_children(folder, rest or ("*",))
    for entry in scan_folder(folder):
        if entry.name in _NOT_SEARCHED or os.path.lexists(os.path.join(entry, "pyvenv.cfg")):
            continue
        if first == "**":
            # As in a shell, `**` does not follow links.
            if entry.is_dir(follow_symlinks=False):
                yield entry.name, False, parts
        elif entry.name == first or _compile_component(first).match(os.fsencode(entry.name)):
            yield entry.name, entry.is_symlink(), rest


@lru_cache(maxsize=256)
def _compile_component(part: str) -> Patterns:
    return Patterns([f"/{part}"])
