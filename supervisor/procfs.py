"""Facts about this machine's processes: their identity, and the resources that they use."""

import os
import pwd
import re
import socket
import struct
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from .limits import KIB

if TYPE_CHECKING:
    import psutil

T = TypeVar("T")
TCP_LISTEN = "0A"


def process_stat(pid: int) -> list[str] | None:
    """Return the fields of /proc/PID/stat after the name, or None if they cannot be read.

    Index 0 is the state, 1 the parent's pid, and 19 the start time.
    """
    try:
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].decode().split() or None
    except OSError:
        return None


def start_ticks(pid: int) -> str | None:
    """Return when a process started, in ticks since boot. Unlike psutil's time, it does not move with the clock."""
    status = process_stat(pid)
    return status[19] if status else None


def ancestors(pid: int) -> Iterator[int]:
    """Yield the pid of a process's parent, then of its grandparent, and so on."""
    while (status := process_stat(pid)) and (pid := int(status[1])):
        yield pid


def descendants(root: int) -> list[int]:
    """Return the pids of all processes below `root`, parents first.

    psutil's `children()` misses all that is below a process which exits during the scan, and fails if /proc is
    mounted with hidepid=1. Either would let processes escape their limits.
    """
    children: dict[int, list[int]] = {}
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        if status := process_stat(pid):
            children.setdefault(int(status[1]), []).append(pid)
    found = children.pop(root, [])
    for pid in found:
        found += children.pop(pid, [])
    return found


def process_link(pid: int, name: str) -> bytes:
    """Return the target of a process's `cwd` or `exe` link, or nothing if it cannot be read. psutil would guess."""
    with suppress(OSError):
        return os.readlink(os.fsencode(f"/proc/{pid}/{name}"))
    return b""


def listening_ports(pid: int | str) -> set[int]:
    """Return the TCP ports that are listened on in a process's network namespace. `pid` may be "self"."""
    ports = set()
    for name in ("tcp", "tcp6"):
        with suppress(OSError), open(f"/proc/{pid}/net/{name}") as table:
            ports |= {int(fields[1][-4:], 16) for fields in map(str.split, table) if fields[3] == TCP_LISTEN}
    return ports


def boot_id() -> str | None:
    """Return the kernel's random id for this boot, or None if it cannot be read."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return None


def user_name(uid: int) -> str:
    """Return a user's login name, or the uid as text if there is none."""
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)


class ProcessInfo(NamedTuple):
    pid: int
    parent: int
    argv: list[str]


class IoTotals(NamedTuple):
    """Totals of input and output."""

    written: int  # Bytes, to any descriptor.
    writes: int  # System calls.
    read_from_disk: int
    written_to_disk: int = 0


class ProcessStats:
    """The resource use of the processes that are below a sandbox's tracer at one moment.

    No process can leave that tree, since the tracer adopts orphans. Each figure is read when it is asked for.
    """

    def __init__(self, tracer: int) -> None:
        self._tracer = tracer
        self._pids = descendants(tracer) if tracer else []  # 0 means unknown, and is the parent of init.

    def __len__(self) -> int:
        return len(self._pids)

    def __contains__(self, pid: int) -> bool:
        return pid in self._pids

    def processes(self) -> list[ProcessInfo]:
        """List the live processes, parents first. A fork of the tracer is left out until it executes the command."""
        tracer_argv = _query([self._tracer], lambda process: process.cmdline())
        found = _query(self._pids, lambda process: ProcessInfo(process.pid, process.ppid(), process.cmdline()))
        return [process for process in found if process.argv and process.argv not in tracer_argv]

    @cached_property
    def cpu_seconds(self) -> float:
        """The CPU time used so far, including that of processes which have exited, but not the tracer's own."""
        tracer = _query([self._tracer], lambda process: process.cpu_times())
        below = _query(self._pids, lambda process: process.cpu_times())
        return sum(t.user + t.system for t in below) + sum(t.children_user + t.children_system for t in tracer + below)

    def memory_upper_bound(self) -> int:
        """Return an upper bound for `memory`. This is quick, whereas `memory` walks every page table."""
        return _resident_bytes(self._pids) + self._private_shm_bytes()

    def memory(self) -> int:
        """Return the bytes of memory in use, counting shared pages once.

        Mapped files do not count: the kernel can drop them when it needs the room. psutil cannot leave them out.
        """
        private = shared = 0
        for pid in self._pids:
            try:
                sizes = _read_sizes(f"/proc/{pid}/smaps_rollup")
            except PermissionError:  # A process must not be able to hide its memory by making itself unreadable.
                private += _resident_bytes([pid])
            except OSError:
                continue
            else:
                private += sizes.get(b"Pss_Anon", sizes.get(b"Pss", 0))
                shared += sizes.get(b"Pss_Shmem", 0)
        return private + max(shared, self._private_shm_bytes())

    def memory_with_mapped_files(self) -> int:
        """Return the proportional set size in bytes: all resident pages, counting shared ones once."""
        return sum(_query(self._pids, lambda process: process.memory_full_info().pss))

    def _private_shm_bytes(self) -> int:
        """Return the size of the files in the sandbox's own /dev/shm. They take memory even if nothing maps them."""
        for pid in self._pids:
            with suppress(OSError):
                path = f"/proc/{pid}/root/dev/shm"
                if os.stat(path).st_dev == os.stat("/dev/shm").st_dev or os.path.islink(path):
                    return 0
                usage = os.statvfs(path)
                return (usage.f_blocks - usage.f_bfree) * usage.f_frsize
        return 0

    def io(self) -> IoTotals:
        """Return the total input and output. A process's figures include those of the children that it has reaped."""
        counters = _query(self._pids, lambda process: process.io_counters())
        fields = ("write_chars", "write_count", "read_bytes", "write_bytes")
        return IoTotals(*(sum(getattr(counter, field) for counter in counters) for field in fields))


def _query(pids: list[int], read: "Callable[[psutil.Process], T]") -> list[T]:
    """Call `read` on each process, skipping those that have exited or may not be inspected."""
    import psutil

    results = []
    for pid in pids:
        # psutil raises the last three if the kernel keeps no I/O counters, or only some.
        with suppress(psutil.Error, OSError, AttributeError, RuntimeError, ValueError):
            results.append(read(psutil.Process(pid)))
    return results


def _resident_bytes(pids: list[int]) -> int:
    return sum(_query(pids, lambda process: process.memory_info().rss))


def machine_memory() -> tuple[int, int]:
    """Return the machine's available and total memory in bytes. It is needed at start-up, so it avoids psutil."""
    sizes = _read_sizes("/proc/meminfo")
    return sizes[b"MemAvailable"], sizes[b"MemTotal"]


def machine_tasks() -> int:
    """Return the number of processes and threads on the machine. This is far cheaper than a scan of /proc."""
    with open("/proc/loadavg", "rb", 0) as file:
        return int(file.read().split()[3].partition(b"/")[2])


def _read_sizes(path: str) -> dict[bytes, int]:
    """Read the `Name: 123 kB` lines of a file in /proc, and return the sizes in bytes."""
    with open(path, "rb", 0) as file:
        return {name: KIB * int(value) for name, value in re.findall(rb"(?m)^(\w+): +(\d+) kB", file.read())}


def is_peer_our_user(connection: socket.socket) -> bool:
    """Return whether the process at the other end of a Unix socket runs as our user."""
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    return bool(struct.unpack("iII", credentials)[1] == os.geteuid())
