"""Hashing files above `keep` in the background, so that a checkpoint never stalls the agent."""

import os
import time
from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING

from .. import maxima
from ..tree.disk import Disk, signature
from ..tree.reading import Reading, Replaced, read

if TYPE_CHECKING:
    from concurrent.futures import Future, ThreadPoolExecutor

LOOK_AGAIN_BYTES = 32 * maxima.MIB


class Hasher:
    def __init__(self, disk: Disk) -> None:
        self._disk = disk
        self._jobs: dict[bytes, tuple[bytes, Future[Reading]]] = {}
        self._closed = False

    @cached_property
    def _pool(self) -> "ThreadPoolExecutor":
        from concurrent.futures import ThreadPoolExecutor

        return ThreadPoolExecutor(1, "hasher")

    def result(self, path: bytes, status: os.stat_result) -> Reading | None:
        """The reading of the file as it now is, once there is one. Asking starts the work."""
        wanted = signature(status)
        started_for, job = self._jobs.get(path, (None, None))
        if job is None or started_for != wanted:
            self._jobs[path] = wanted, self._pool.submit(self._read, path, status, wanted)
            return None
        if not job.done():
            return None
        del self._jobs[path]
        try:
            return job.result()
        except Replaced:
            return None

    def _read(self, path: bytes, status: os.stat_result, wanted: bytes) -> Reading:
        unchecked = 0

        def advance(count: int) -> None:
            nonlocal unchecked
            unchecked += count
            if unchecked >= LOOK_AGAIN_BYTES:
                unchecked, now = 0, self._disk.status(path)
                if self._closed or now is None or signature(now) != wanted:
                    raise Replaced

        return read(self._disk, path, status, None, advance)

    def finish(self, heed: Callable[[], None]) -> None:
        """Wait for what has been started."""
        while not all(job.done() for _, job in self._jobs.values()):
            heed()
            time.sleep(0.01)

    def close(self) -> None:
        self._closed = True
        if "_pool" in vars(self):
            self._pool.shutdown(cancel_futures=True)
