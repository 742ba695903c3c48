"""Monitor a sandbox's use of resources, and end it when it exceeds a limit.

Usage is sampled from outside, several times a second. The kernel's limits (cgroups, rlimits) need root or count the
wrong thing, and they kill at once, which leaves no time to save a checkpoint. When the command is traced,
sandbox/trace_loop.py also counts its processes at each fork.
"""

import shutil
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from .. import text
from ..holds import nvml
from ..holds.watch import GpuWatch
from ..limits import MIB
from ..policy.schema import LimitsPolicy
from ..procfs import IoTotals, ProcessStats, machine_memory, machine_tasks
from ..threads import start_thread
from .sandbox import Sandbox, process_limit_reached

MIN_INTERVAL_SECONDS, MAX_INTERVAL_SECONDS = 0.2, 2.0
MAX_CPU_SHARE = 0.02  # The share of one core that monitoring may use.
SURGE_POLL_SECONDS, SURGE_TASKS = 0.02, 50

# Less than this is a timer or a polling loop, not work.
BUSY_SHARE, BUSY_SECONDS, BUSY_WINDOW_SECONDS = 0.05, 0.05, 5.0
WAKE_UP_BYTES = 8  # What an event loop writes to its own eventfd.

# Beyond these the machine itself is in danger, so the grace period is skipped.
CRITICAL_MEMORY_SHARE = 0.03
CRITICAL_DISK_BYTES = 32 * MIB
EXTRA_PROCESSES, EXTRA_SHARE = 100, 0.25


class LimitBreach(NamedTuple):
    limit: str
    why: str
    urgent: bool = False


LimitMonitor = Callable[[ProcessStats], LimitBreach | None]


def default_monitors(limits: LimitsPolicy, gpus: Sequence[nvml.Gpu]) -> list[LimitMonitor]:
    """Return the process and memory monitors. They apply to checks too, because checks run the agent's code."""
    monitors = [_process_monitor(limits.processes)] if limits.processes else []
    return [*monitors, _memory_monitor(limits.memory, gpus)] if limits.memory else monitors


def process_ceiling(processes: int) -> int:
    """Return the process count above which there is no grace period. The margin is for saving a checkpoint."""
    return processes + max(EXTRA_PROCESSES, int(EXTRA_SHARE * processes))


def _process_monitor(maximum: int) -> LimitMonitor:
    def monitor(stats: ProcessStats) -> LimitBreach | None:
        if len(stats) <= maximum:
            return None
        return LimitBreach(*process_limit_reached(len(stats), maximum), len(stats) > process_ceiling(maximum))

    return monitor


def _memory_monitor(limit: int | str, gpus: Sequence[nvml.Gpu]) -> LimitMonitor:
    """Return a monitor that reports memory use above `limit`: bytes, or a percentage of the machine's."""
    maximum = limit if isinstance(limit, int) else int(machine_memory()[1] * float(limit.rstrip("%")) / 100)
    unified = [gpu for gpu in gpus if nvml.shares_host_memory(gpu)]
    available_at_start = machine_memory()[0] if unified else 0

    def monitor(stats: ProcessStats) -> LimitBreach | None:
        on_gpus = _gpu_memory(unified, stats)
        if on_gpus is None:  # The driver does not say, so count all else that the machine has lost.
            on_gpus = max(0, available_at_start - machine_memory()[0] - stats.memory())
        room = maximum - on_gpus
        # Measure twice: a shared page is counted more than once if processes start or exit during a sample.
        if stats.memory_upper_bound() <= room or stats.memory() <= room or (used := stats.memory()) <= room:
            return None
        available, total = machine_memory()
        share = f" ({text.size(on_gpus)} of it through the GPU)" if on_gpus else ""
        why = f"it used {text.size(used + on_gpus)} of memory{share}, and limits.memory is {text.size(maximum)}"
        return LimitBreach("memory", why, available < CRITICAL_MEMORY_SHARE * total)

    return monitor


def _gpu_memory(gpus: Sequence[nvml.Gpu], stats: ProcessStats) -> int | None:
    """Return the bytes that the processes have allocated on these GPUs, or None if the driver does not say."""
    try:
        sizes = [size for gpu in gpus for pid, size in nvml.compute_processes(gpu).items() if pid in stats]
    except nvml.DriverError:
        return None
    return None if None in sizes else sum(filter(None, sizes))


def gpu_share_monitor(watch: GpuWatch, sandbox: Sandbox) -> LimitMonitor:
    """Return a monitor that reports use of more GPU memory than the run's share, if it has one."""

    def monitor(_: ProcessStats) -> LimitBreach | None:
        watch.follow(sandbox.tracer)
        excess = watch.find_excess()
        return LimitBreach("gpu-memory", excess.why, excess.urgent) if excess else None

    return monitor


def disk_monitor(min_free: int, required: Sequence[Path], others: Sequence[Path]) -> LimitMonitor:
    """Return a monitor of free disk space. It skips any of `others` that starts too low, such as a small tmpfs."""
    watched = [*required, *(path for path in others if (_free_bytes(path) or 0) >= min_free)]

    def monitor(_: ProcessStats) -> LimitBreach | None:
        for path in watched:
            if (free := _free_bytes(path)) is not None and free < min_free:
                why = f"the disk of {path} had {text.size(free)} free, and limits.disk_free is {text.size(min_free)}"
                return LimitBreach("disk", why, free < min(CRITICAL_DISK_BYTES, min_free // 8))
        return None

    return monitor


def _free_bytes(path: Path) -> int | None:
    with suppress(OSError):
        usage = shutil.disk_usage(path)
        return usage.free if usage.total else None  # Some network file systems give no figures.
    return None


class IdleMonitor:
    """Monitors `limits.idle`. The value of `progress()` must change whenever there is output or a changed file."""

    def __init__(self, seconds: float, progress: Callable[[], object], gpus: Sequence[nvml.Gpu]) -> None:
        self._seconds, self._progress, self._gpus = seconds, progress, gpus
        self._last_progress, self._io = progress(), IoTotals(0, 0, 0)
        self._last_sample = self._window_start = self._cpu = self._idle_seconds = 0.0

    def __call__(self, stats: ProcessStats) -> LimitBreach | None:
        now = time.monotonic()
        # Capped, so that time during which supervisor was suspended with the agent does not count as idle.
        elapsed, self._last_sample = min(now - (self._last_sample or now), 2 * MAX_INTERVAL_SECONDS), now
        signs = [self._has_progressed(), self._has_done_io(stats.io()), self._has_used_cpu(stats, now)]
        busy = any(signs) or any(nvml.usage(gpu).load for gpu in self._gpus)
        self._idle_seconds = 0.0 if busy else self._idle_seconds + elapsed
        if self._idle_seconds < self._seconds:
            return None
        return LimitBreach(
            "idle", f"it was idle for {text.duration(self._seconds)}, with no output, writes, CPU or GPU work"
        )

    def _has_progressed(self) -> bool:
        before, self._last_progress = self._last_progress, self._progress()
        return before != self._last_progress

    def _has_done_io(self, now: IoTotals) -> bool:
        before, self._io = self._io, now
        only_wake_ups = now.written - before.written == WAKE_UP_BYTES * (now.writes - before.writes)
        return not only_wake_ups or now.read_from_disk != before.read_from_disk

    def _has_used_cpu(self, stats: ProcessStats, now: float) -> bool:
        window = min(self._seconds, BUSY_WINDOW_SECONDS)
        busy = stats.cpu_seconds - self._cpu >= max(BUSY_SECONDS, BUSY_SHARE * window)
        if busy or now - self._window_start >= window or stats.cpu_seconds < self._cpu:
            self._cpu, self._window_start = stats.cpu_seconds, now
        return busy


@contextmanager
def enforce_limits(sandbox: Sandbox, monitors: Sequence[LimitMonitor], *, detect_surges: bool) -> Iterator[None]:
    """Run the monitors during the block, and end the sandbox when one reports a breach.

    They run in a thread, since the GPU driver, a network disk and a large memory map can all be slow to read.
    """
    if not monitors:
        yield
        return
    stop = threading.Event()

    def wait_for_next_sample(seconds: float, tasks: int) -> bool:
        """Sleep, and return False if told to stop. With `detect_surges`, wake early if the machine's tasks surge."""
        end = time.monotonic() + seconds
        while not stop.wait(SURGE_POLL_SECONDS if detect_surges else seconds):
            if not detect_surges or time.monotonic() >= end or machine_tasks() > tasks + SURGE_TASKS:
                return True
        return False

    def watch() -> None:
        pause, tasks = MIN_INTERVAL_SECONDS, machine_tasks()
        while wait_for_next_sample(pause, tasks):
            if not sandbox.started:
                continue
            began, tasks = time.thread_time(), machine_tasks()
            stats = ProcessStats(sandbox.tracer)
            for monitor in monitors:
                if breach := monitor(stats):
                    sandbox.reach_limit(breach.limit, breach.why, at_once=breach.urgent)
            pause = min(max(MIN_INTERVAL_SECONDS, (time.thread_time() - began) / MAX_CPU_SHARE), MAX_INTERVAL_SECONDS)

    thread = start_thread("limits", watch)
    try:
        yield
    finally:
        stop.set()
        thread.join(MAX_INTERVAL_SECONDS)
