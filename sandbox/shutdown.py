"""Ends the command's processes in an order that lets a job save its work.

A job needs its workers, and the readers of its output, until it has saved. So the signal goes first to each topmost
process that is not a shell, and to that process's children only once it has exited. The same rule then applies to them.

- A shell is suspended, so that it cannot go on to its next line. It gets the signal when its children have exited.
- A launcher that would harm the job on getting the signal is passed over like a shell.
- The later commands of a pipeline are left to read to the end.
- After the grace period, whatever has had the signal is killed. The rest gets the signal, and is killed soon after.
"""

import contextlib
import os
import signal
import time
from functools import cached_property
from stat import S_ISFIFO

from .broadcast import mark_due
from .processes import descendant_stats, signal_descendants

SHELLS = frozenset(b"sh ash dash bash rbash zsh ksh ksh93 mksh yash fish csh tcsh".split())
# These pass the signal to a whole process group, or to a shell, or follow it with a kill of their own.
WRAPPERS = frozenset(b"timeout dumb-init make just uv uvx pixi mamba micromamba".split())
# Torchrun sets this for its ranks. It would signal their data loaders too, and kill them all after 30 seconds.
RANK_VARIABLE = b"\0TORCHELASTIC_RUN_ID="
POLL_SECONDS = 0.01
POLL_SHARE = 0.05  # Of a core.
DRAIN_SECONDS = 0.5  # For a process to pass on the last output of one that has exited.
LAST_SECONDS = 1.0  # For those that get the signal only when the grace period is over.
KILL_RETRY_SECONDS = 0.05


class Process:
    """A live process as /proc shows it. What cannot be read counts as empty."""

    def __init__(self, pid: int, stat: list[bytes]) -> None:
        self.pid, self.parent = pid, int(stat[1])
        self.key = (pid, stat[19])  # With its start time, since pids are reused.
        self.children: list[Process] = []
        self._ignored, self._caught = int(stat[30]), int(stat[31])

    def ignores(self, number: int) -> bool:
        return bool(self._ignored >> (number - 1) & 1)

    def catches(self, number: int) -> bool:
        return bool(self._caught >> (number - 1) & 1)

    def send(self, *numbers: int) -> None:
        with contextlib.suppress(OSError):
            for number in numbers:
                os.kill(self.pid, number)

    def _read(self, name: str) -> bytes:
        with contextlib.suppress(OSError), open(f"/proc/{self.pid}/{name}", "rb") as file:
            return file.read()
        return b""

    def _link(self, name: str) -> bytes:
        with contextlib.suppress(OSError):
            return os.readlink(f"/proc/{self.pid}/{name}".encode())
        return b""

    @cached_property
    def is_shell(self) -> bool:
        """Whether it is a shell or a wrapper. A script has its own name in /proc/PID/comm, so that is of no use."""
        paths = (self._link("exe"), self._read("cmdline").partition(b"\0")[0])
        return any(os.path.basename(path).lstrip(b"-") in SHELLS | WRAPPERS for path in paths)

    @cached_property
    def is_rank(self) -> bool:
        return RANK_VARIABLE in b"\0" + self._read("environ")

    def pipes(self, *fds: int | str) -> set[tuple[int, int]]:
        """Return the device and inode of each of these descriptors that is a pipe."""
        found = set()
        for fd in fds:
            with contextlib.suppress(OSError):
                if S_ISFIFO((status := os.stat(f"/proc/{self.pid}/fd/{fd}")).st_mode):
                    found.add((status.st_dev, status.st_ino))
        return found

    @cached_property
    def outputs(self) -> set[tuple[int, int]]:
        return self.pipes(1, 2)

    def captures_output(self) -> bool:
        """Whether it has given a child a pipe of its own to write to, as `conda run` does."""
        theirs = {pipe for child in self.children for pipe in child.outputs} - self.outputs
        with contextlib.suppress(OSError):
            return bool(theirs and theirs & self.pipes(*os.listdir(f"/proc/{self.pid}/fd")))
        return False


class Shutdown:
    """One shutdown of all processes below this one, apart from the tracer. Call `advance` until they have gone."""

    def __init__(self, number: int, tracer: int) -> None:
        self._number, self._tracer = number, tracer
        self._deadline = float("inf")
        self._last_seconds = LAST_SECONDS
        self._is_grace_over = False
        self._signalled: set[tuple[int, bytes]] = set()
        self._draining_until: dict[tuple[int, bytes], float] = {}

    def end_within(self, seconds: float) -> None:
        """Set the grace period, or shorten it."""
        self._deadline = min(self._deadline, time.monotonic() + seconds)
        self._last_seconds = min(self._last_seconds, seconds)

    def advance(self) -> float:
        """Send the signals that are due, and return the seconds until the next call."""
        now, cpu_before = time.monotonic(), time.process_time()
        if now >= self._deadline + self._last_seconds:
            signal_descendants(signal.SIGKILL, skip_pid=self._tracer)
            return KILL_RETRY_SECONDS
        processes = self._list_processes()
        if now >= self._deadline:
            if not self._is_grace_over:
                self._end_grace_period(list(processes.values()))
            return max(0.0, self._deadline + self._last_seconds - time.monotonic())
        for process in self._select_due(processes, now):
            self._signal(process)
        return min(self._deadline - now, max(POLL_SECONDS, (time.process_time() - cpu_before) / POLL_SHARE))

    def _list_processes(self) -> dict[int, Process]:
        """Return the live processes, parents first. A zombie is live while it has other threads."""
        processes: dict[int, Process] = {}
        for pid, stat in descendant_stats().items():
            if pid != self._tracer and (stat[0] not in b"ZX" or int(stat[17]) > 1):
                processes[pid] = process = Process(pid, stat)
                if parent := processes.get(process.parent):
                    parent.children.append(process)
        return processes

    def _signal(self, process: Process) -> None:
        self._signalled.add(process.key)
        mark_due(process.pid)
        process.send(self._number, signal.SIGCONT)

    def _end_grace_period(self, processes: list[Process]) -> None:
        self._is_grace_over = True
        for process in processes:
            if process.key in self._signalled or process.ignores(self._number):
                process.send(signal.SIGKILL)
            else:
                self._signal(process)

    def _select_due(self, processes: dict[int, Process], now: float) -> list[Process]:
        """Walk down from the top, suspend the shells on the way, and return the processes whose turn it is."""
        is_busy = any(process.key in self._signalled for process in processes.values())
        due, pending = [], [process for process in processes.values() if process.parent not in processes]
        for process in pending:
            if process.key in self._signalled:
                continue
            # Renewed only while something is ending, or processes that write to each other would wait for ever.
            if (is_busy or process.key not in self._draining_until) and self._is_reader(process, processes):
                self._draining_until[process.key] = float("inf")
            elif process.children and self._must_keep_running(process):
                self._draining_until[process.key] = float("inf")
                pending += process.children
            elif process.key in self._draining_until:
                # Counted from now: the previous call may be long ago, and the writer may have exited only just now.
                self._draining_until[process.key] = min(self._draining_until[process.key], now + DRAIN_SECONDS)
            if now < self._draining_until.get(process.key, 0):
                continue
            # After `exec > >(tee log)`, that child ends only once the shell has.
            awaited = [child for child in process.children if not child.pipes(0) & process.outputs]
            if awaited and (process.is_shell or self._would_break_pipe(process)):
                process.send(signal.SIGSTOP)
                pending += awaited
            else:
                due.append(process)
        return due

    def _is_reader(self, process: Process, processes: dict[int, Process]) -> bool:
        """Whether its input is another process's output. One that handles the signal may itself be the job."""
        if not (stdin := process.pipes(0)) or (process.catches(self._number) and not process.is_shell):
            return False
        return any(stdin & other.outputs for other in processes.values() if other is not process)

    def _would_break_pipe(self, process: Process) -> bool:
        """Whether the signal would kill it at once, and so make its child's next print fail."""
        return not process.catches(self._number) and process.captures_output()

    def _must_keep_running(self, process: Process) -> bool:
        """Whether it is a launcher that serves the job to its end: with a store for the ranks, or by relaying output.

        A relay is left running only above a shell. It would take the job's own exit for success, and go on.
        """
        if process.is_shell:
            return False
        if any(child.is_rank for child in process.children) and not process.is_rank:
            return True
        return all(child.is_shell for child in process.children) and self._would_break_pipe(process)
