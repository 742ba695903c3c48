"""Record the agent's use of CPU, memory, disk and GPUs as `usage.sample` entries."""

import contextlib
import shutil
import threading
import time
from collections.abc import Sequence
from pathlib import Path

from .. import limits
from ..backends.sandbox import Sandbox
from ..holds import nvml
from ..journal.entries import CpuUsage, DiskUsage, GpuUsage, UsageSample
from ..journal.writer import Journal
from ..procfs import ProcessStats
from ..threads import start_thread

MIN_INTERVAL_SECONDS, MAX_INTERVAL_SECONDS = 1.0, 120.0
INTERVAL_SHARE_OF_AGE = 0.1


def sample_interval(age: float) -> float:
    """Return the seconds until the next sample. They grow with the run's age, so a run of days has few samples."""
    return min(max(MIN_INTERVAL_SECONDS, INTERVAL_SHARE_OF_AGE * age), MAX_INTERVAL_SECONDS)


class UsageSampler:
    """Takes samples in a thread, since the GPU driver and a large memory map can both be slow to read.

    Create it before the agent starts, which may then use up the limit on threads.
    """

    def __init__(self, journal: Journal, sandbox: Sandbox, workspace: Path, gpus: Sequence[nvml.Gpu]) -> None:
        self._journal = journal
        self._sandbox = sandbox
        self._workspace = workspace
        self._gpus = gpus
        self._started_at = self._sampled_at = time.monotonic()
        self._cpu = 0.0
        self._stop = threading.Event()
        self._thread = start_thread("usage", self._sample_until_stopped)

    def close(self) -> None:
        self._stop.set()
        self._thread.join()

    def _sample_until_stopped(self) -> None:
        while not self._stop.wait(sample_interval(time.monotonic() - self._started_at)):
            with contextlib.suppress(OSError):
                if sample := self._sample():
                    self._journal.append(sample)

    def _sample(self) -> UsageSample | None:
        stats = ProcessStats(self._sandbox.tracer)
        if not (processes := stats.processes()):
            return None
        cpu, io, now = max(stats.cpu_seconds, self._cpu), stats.io(), time.monotonic()
        free = min(shutil.disk_usage(self._workspace).free, limits.MAX_SIZE_BYTES)
        percent = round(100 * (cpu - self._cpu) / (now - self._sampled_at))
        self._cpu, self._sampled_at = cpu, now
        return UsageSample(
            cpu=CpuUsage(milliseconds=round(1000 * cpu), percent=percent),
            memory=stats.memory_with_mapped_files(),
            processes=len(processes),
            disk=DiskUsage(free=free, read=io.read_from_disk, written=io.written_to_disk),
            gpus=[GpuUsage(uuid=gpu.uuid, **vars(nvml.usage(gpu))) for gpu in self._gpus],
        )
