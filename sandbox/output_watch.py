"""Tells, at an exec or an exit, whether output was printed since the last one, and which commands printed it.

Writes are not traced, as that would slow every program down. The host's descriptors tell whether there is new
output, and the kernel's count of the bytes that each process has written tells who may have printed it.
"""

import contextlib
import os
import select
from collections.abc import Collection

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Protocol
else:
    Protocol = object  # Importing typing would take a quarter of a sandbox's start.

MAX_PROCESSES = 128  # With more, asking each one would take too long, and the writers stay unknown.


class Process(Protocol):
    pid: int
    command: bytes


class OutputWatch:
    """`fds` are readable while there is output that the host has not yet placed in its journal."""

    def __init__(self, main: int, fds: list[int]) -> None:
        self._poller = select.poll()
        for fd in fds:
            self._poller.register(fd, select.POLLIN)
        self._streams = {_identify(main, fd) for fd in (1, 2)} - {None}
        self._counters: dict[int, int] = {}  # Opened at the exec, since a zombie's file cannot be opened.
        self._written: dict[int, int] = {}

    def on_exec(self, pid: int) -> None:
        self._close_counter(pid)
        if len(self._counters) < MAX_PROCESSES and self._can_print(pid):
            with contextlib.suppress(OSError):
                self._counters[pid] = os.open(b"/proc/%d/io" % pid, os.O_RDONLY)

    def on_exit(self, pid: int) -> None:
        self._close_counter(pid)
        self._written.pop(pid, None)

    def _close_counter(self, pid: int) -> None:
        if pid in self._counters:
            os.close(self._counters.pop(pid))

    def find_writers(self, tasks: Collection[Process]) -> bytes:
        """Return b"" if nothing was printed. Otherwise the commands that may have printed, or b"?" if none is known."""
        if not self._poller.poll(0):
            return b""
        processes = {task.pid: task.command for task in tasks}
        if len(processes) > MAX_PROCESSES:
            return b"?"
        return b" ".join({command for pid, command in processes.items() if self._has_written(pid)} - {b""}) or b"?"

    def _has_written(self, pid: int) -> bool:
        """Return whether a process that can print has written anything since this was last asked."""
        try:
            if pid in self._counters:
                counters = os.pread(self._counters[pid], 256, 0)
            elif self._can_print(pid):
                with open(b"/proc/%d/io" % pid, "rb", 0) as file:
                    counters = file.read(256)
            else:
                return False
            written = int(counters.split()[3])
        except (OSError, IndexError, ValueError):
            return False
        before, self._written[pid] = self._written.get(pid, 0), written
        return written > before

    def _can_print(self, pid: int) -> bool:
        return any(_identify(pid, fd) in self._streams for fd in (1, 2))


def _identify(pid: int, fd: int) -> bytes | None:
    """Name what a process's descriptor leads to. Unlike stat, this never waits for a slow file system."""
    try:
        return os.readlink(b"/proc/%d/fd/%d" % (pid, fd))
    except OSError:
        return None
