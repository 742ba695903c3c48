"""Find out who wrote a run's artifacts and metrics files: its own processes, someone else, or both.

Someone else's write shows in one of four ways. The file changes while the run does not have it open. It is closed, or
replaced by a rename, more often than the run did that. A process still has it open when the run's have ended. Or a
neighbour announces it. All paths here are real paths on the host.
"""

import contextlib
import os
import stat
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from .. import limits
from ..fs import scan_folder
from ..gitignore import Patterns
from ..tree.disk import stat_signature
from ..tree.index import parent_folders
from .neighbours import Neighbours
from .open_files import OpenFiles

if TYPE_CHECKING:
    from .close_counter import CloseCounter

CLOCK_TICK_SECONDS = 0.01  # A file's times come from a coarser clock.
SOMEONE_ELSE = "someone else"
COPY_HINT = "To give each run its own files, add --copy"


@dataclass(slots=True)
class _Output:
    """What the agent has done to one file in its present turn."""

    since: float  # When the turn began, or when the agent last replaced all of the content.
    opens: int = 0
    arrivals: int = 0  # Renames onto it.
    is_countable: bool = True  # False if the run may have opened it under another name.


class Writers:
    def __init__(self, workspace: Path, *, is_private: bool, has_outputs: bool) -> None:
        self.neighbours: Neighbours | None = None
        self.is_blind = False  # Whether a process may have written without a report, since `forget_recent`.
        self._root, self._is_private, self._has_outputs = os.fsencode(workspace) + b"/", is_private, has_outputs
        self._own: set[bytes] = set()  # By the agent, in any attempt.
        self._recent: set[bytes] = set()  # By the agent or a check, since `forget_recent`.
        self._others: dict[bytes, str] = {}  # Who else has a part in each file's content.
        self._patterns: Patterns | None = None  # Set during the agent's turn, as are the following.
        self._signatures: Mapping[bytes, bytes] = {}
        self._outputs: dict[bytes, _Output] = {}
        self._renamed: set[bytes] = set()
        self._rewritten: set[bytes] = set()
        self._counter: CloseCounter | None = None
        self._began, self._tracer = 0.0, 0

    def begin_turn(self, patterns: Patterns, signatures: Mapping[bytes, bytes], tracer: int) -> None:
        """Start to follow the files that match. `signatures` are of those that exist outside the tree."""
        self._patterns, self._signatures, self._tracer, self._began = patterns, signatures, tracer, time.time()
        self._outputs, self._renamed, self._rewritten = {}, set(), set()

    def note(self, action: bytes, paths: Sequence[bytes], *, opens: bool = True) -> None:
        """Note a call by one of the run's processes. Without `opens`, a later note will count the open."""
        if not self._has_outputs or action in (b"chmod", b"mkdir"):
            return
        paths = [path and os.path.join(self._root, path) for path in paths]
        path = paths[-1]
        if action == b"expect":
            self._follow(path)
            return
        self._recent.update(paths)
        if self._patterns is None:
            return
        if action == b"rename":
            self._renamed.update(paths)
        is_rewritten = action in (b"replace", b"remove", b"rename")
        if is_rewritten:
            self._others.pop(path, None)
            self._rewritten.add(path)
        if output := self._follow(path):
            if action in (b"open", b"truncate") and self._was_written_before(path, output):
                self._others[path] = SOMEONE_ELSE
            if is_rewritten:
                self._forgive(path, output)
            if len(paths) == 2:
                output.arrivals += 1
                # In the workspace, the tree shows who changes a closed file.
                output.is_countable &= not path.startswith(self._root) and self._is_closed(paths[0])
            elif action != b"remove":
                output.opens += opens
        self._own.add(path)

    def _follow(self, path: bytes) -> _Output | None:
        """Return the state of an artifact or a metrics file that the agent is writing, or None for another path."""
        if (output := self._outputs.get(path)) is None:
            is_full = len(self._outputs) >= limits.MAX_FOLLOWED_OUTPUTS
            is_private = self._is_private and path.startswith(self._root)
            if is_full or is_private or not (path and self._patterns and self._patterns.match(path[1:])):
                return None
            output = self._outputs[path] = _Output(self._began)
        with contextlib.suppress(OSError):
            output.is_countable &= os.lstat(path).st_nlink == 1
        if self._counter is None:
            from .close_counter import CloseCounter

            self._counter = CloseCounter()
        self._counter.watch(path)
        if self.neighbours:
            self.neighbours.announce(os.fsdecode(path))
        return output

    def _was_written_before(self, path: bytes, output: _Output) -> bool:
        """Whether a file outside the workspace has changed in this turn, though the agent has not yet opened it."""
        is_first = not (output.opens or output.arrivals or path.startswith(self._root) or self._was_moved(path))
        with contextlib.suppress(OSError):
            if is_first and output.is_countable and not self.is_blind and (status := os.lstat(path)).st_size:
                return stat_signature(status) != self._signatures.get(path)
        return False

    def _forgive(self, path: bytes, output: _Output) -> None:
        """Forget what others have written to a file, since none of it will remain."""
        output.since = time.time()
        if counter := self._counter:
            counter.update()
            counter.closes[path] = min(counter.closes[path], output.opens)
            counter.arrivals[path] = min(counter.arrivals[path], output.arrivals)

    def has_rewritten(self, path: Path, status: os.stat_result) -> bool:
        """Whether the agent has written all of a file anew in this turn, even if with the content that it had."""
        return os.fsencode(path) in self._rewritten and status.st_mtime >= self._began - CLOCK_TICK_SECONDS

    def _is_closed(self, path: bytes) -> bool:
        with contextlib.suppress(OSError):
            inode, open_files = os.lstat(path).st_ino, OpenFiles(self._tracer)
            return open_files.scan(mappings=True) and inode not in open_files.inodes
        return False

    def _was_moved(self, path: bytes) -> bool:
        return not self._renamed.isdisjoint(parent_folders(path))

    def note_outside_change(self, path: bytes, *, exists: bool) -> None:
        """Note that someone else has changed the content of a file in the workspace."""
        if not exists:
            self._others.pop(self._root + path, None)
        elif self._has_outputs:
            self._others[self._root + path] = SOMEONE_ELSE

    def poll(self) -> None:
        if self._counter:
            self._counter.update()

    def end_turn(self) -> list[bytes]:
        """Conclude, once the agent's processes have ended. Return the workspace's files with writes that are mixed."""
        self._patterns, found = None, dict[bytes, str]()
        if counter := self._counter:
            counter.update()
            counter.close()
            self._counter = None
            for path, output in self._outputs.items():
                was_replaced = counter.arrivals[path] > output.arrivals
                is_sure = output.is_countable and not self.is_blind and not self._was_moved(path)
                if is_sure and (was_replaced or counter.closes[path] > output.opens):
                    found[path] = SOMEONE_ELSE
            found |= dict.fromkeys(_open_for_writing(list(self._outputs)), SOMEONE_ELSE)
        for write in self.neighbours.writes() if self.neighbours and self._outputs else ():
            path = os.fsencode(write.path)
            if path in self._outputs and write.time > self._outputs[path].since:
                found[path] = f"run {write.run}"
        unseen = [path for path in found if path not in self._others and path.startswith(self._root)]
        self._others |= found
        return [path[len(self._root) :] for path in unseen]

    def wrote_recently(self, path: Path) -> bool:
        """Whether the run's processes wrote a file, or moved a folder above it, since `forget_recent`."""
        name = os.fsencode(path)
        return self.is_blind or not self._recent.isdisjoint((name, *parent_folders(name)))

    def forget_recent(self) -> None:
        self._recent, self.is_blind = set(), False

    def other_writer(self, path: Path) -> str | None:
        """Name who else has a part in a file's content, if anyone is known to."""
        return self._others.get(os.fsencode(path))

    def is_shared(self, path: Path) -> bool:
        """Whether both the agent and someone else wrote to a file."""
        name = os.fsencode(path)
        return name in self._others and name in self._own


def _open_for_writing(paths: list[bytes]) -> set[bytes]:
    """Select the files that another process has open for writing alone. A database's viewer opens it to read too."""
    wanted, found = {}, set()
    for path in paths:
        with contextlib.suppress(OSError):
            status = os.lstat(path)
            wanted[status.st_dev, status.st_ino] = path
    for process in scan_folder(Path("/proc")):
        is_other = process.name.isdigit() and int(process.name) != os.getpid()
        for entry in scan_folder(Path(process, "fd")) if is_other else ():
            with contextlib.suppress(OSError):
                # The link's own mode shows its access.
                if os.lstat(entry).st_mode & (stat.S_IRUSR | stat.S_IWUSR) == stat.S_IWUSR:
                    status = entry.stat()
                    found.add(wanted.get((status.st_dev, status.st_ino), b""))
    return found - {b""}
