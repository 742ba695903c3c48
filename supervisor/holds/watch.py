"""Watching the GPUs of a hold: recording their hours, marking them idle, and finding use beyond a share."""

import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from .. import text
from ..console import notice
from ..errors import UsageError
from ..journal.values import format_timestamp
from . import nvml
from .ledger import UsageWriter, ledger_folder
from .lockfile import HolderLabel, ResourceLock, owned_processes
from .nvml import DriverError, Gpu
from .shares import ShareLock, read_shares

SAMPLE_SECONDS, SHARE_SAMPLE_SECONDS = 1.0, 0.25
IDLE_AFTER_SECONDS = 60.0
CRITICAL_FREE_SHARE = 0.03


class Excess(NamedTuple):
    """A holder's use of more GPU memory than its share."""

    why: str
    urgent: bool  # The card is nearly full and has other holders, so there is no time for a grace period.
    pids: list[int]


class GpuWatch:
    """Samples a hold's GPUs in a thread until it is closed. An inherited GPU has no lock here, and is not recorded."""

    def __init__(
        self,
        folder: Path,
        gpus: Sequence[Gpu],
        locks: Mapping[str, ResourceLock | ShareLock],
        label: HolderLabel,
        share: int,
    ) -> None:
        self.share = share
        self.on_excess: Callable[[Excess], None] | None = None  # Called in the thread, for as long as it lasts.
        self._folder, self._gpus, self._locks, self._label = folder, gpus, locks, label
        self._locked = [gpu for gpu in gpus if gpu.uuid in locks]
        self._written = dict.fromkeys(self._locked, label)
        self._writer = UsageWriter(folder)
        self._sampled_at = time.monotonic()
        self._busy_at = dict.fromkeys(self._locked, (self._sampled_at, time.time_ns()))
        self._idle: list[Gpu] = []
        self._warned: set[str] = set()
        self._stop, self._writing = threading.Event(), threading.Lock()
        self._thread = threading.Thread(target=self._watch, name="holds", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Record the last moments. The thread is not waited for, since a failing driver can block it."""
        with self._writing:
            self._stop.set()
            self._record()
            self._writer.close()

    def follow(self, sandbox_pid: int) -> None:
        """Count the processes below this one as the holder's. Those in a container are not its descendants."""
        if sandbox_pid and sandbox_pid != self._label.sandbox_pid:
            self._label = replace(self._label, sandbox_pid=sandbox_pid)

    def find_excess(self) -> Excess | None:
        """Return the first GPU on which the holder's processes together use more than its share."""
        for gpu in self._gpus if self.share else ():
            try:
                own = self._own_processes(gpu)
                if None in own.values():
                    raise DriverError("the driver does not say how much each process uses")
                if (used := sum(memory or 0 for memory in own.values())) <= self.share:
                    continue
                shares = read_shares(self._folder, gpu.uuid)
            except (DriverError, OSError) as error:
                self._warn_once(f"--gpu-memory cannot be enforced on {gpu} at present: {error}")
                continue
            # A Python program may hold several shares of one card.
            ours = [share.memory for share in shares if share.label.pid == self._label.pid]
            if used > sum(ours):
                full = (nvml.usage(gpu).memory_used or 0) > (1 - CRITICAL_FREE_SHARE) * (gpu.memory or 0)
                why = f"it used {text.size(used)} of {gpu}, and its share (--gpu-memory) is {text.size(self.share)}"
                return Excess(why, full and len(shares) > len(ours), list(own))
        return None

    def _own_processes(self, gpu: Gpu) -> dict[int, int | None]:
        shares = read_shares(self._folder, gpu.uuid) if self.share else ()
        return owned_processes(self._label, [share.label for share in shares], nvml.compute_processes(gpu))

    def _watch(self) -> None:
        while not self._stop.wait(SHARE_SAMPLE_SECONDS if self.share else SAMPLE_SECONDS):
            if self.on_excess and (excess := self.find_excess()):
                self.on_excess(excess)
            idle = list(filter(self._is_idle, self._locked))
            with self._writing:
                if not self._stop.is_set():
                    self._idle = idle
                    self._record()
                    self._update_labels()

    def _is_idle(self, gpu: Gpu) -> bool:
        """Return whether the holder does no work on a GPU now. If the driver cannot tell, it does."""
        load = nvml.usage(gpu).load
        if load == 0 or (load is not None and not self.share):
            return load == 0
        # The load may be a neighbour's, and a MIG slice reports none.
        with suppress(DriverError, OSError):
            return not self._own_processes(gpu)
        return False

    def _record(self) -> None:
        before, self._sampled_at = self._sampled_at, time.monotonic()
        if not self._locked:
            return
        held, idle = (sum(gpu.part_of_card(self.share) for gpu in gpus) for gpus in (self._locked, self._idle))
        try:
            self._writer.add(self._sampled_at - before, held, idle)
        except (OSError, UsageError):
            folder = text.path(ledger_folder(self._folder))
            self._warn_once(
                f"cannot write in {folder}, so `supervisor usage` will not count this hold. Ask its owner to run: "
                f"chmod 1777 {folder}"
            )

    def _update_labels(self) -> None:
        for gpu in self._locked:
            if gpu not in self._idle:
                self._busy_at[gpu] = self._sampled_at, time.time_ns()
            monotonic, wall = self._busy_at[gpu]
            is_idle = self._sampled_at - monotonic >= IDLE_AFTER_SECONDS
            label = replace(self._label, idle_since=format_timestamp(wall) if is_idle else None)
            if label != self._written[gpu]:
                self._locks[gpu.uuid].set_label(label)
                self._written[gpu] = label

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            notice(message)
