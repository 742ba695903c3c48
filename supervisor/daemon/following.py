"""Kept output as it grows. It is read from the run's folder, so a slow reader holds up nothing."""

import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from .. import maxima
from ..recording.output import part_offsets

LOOK_SECONDS = 0.1
READ_BYTES = 256 * 1024


def follow(path: Path, has_ended: Callable[[], bool]) -> Iterator[tuple[int, bytes]]:
    """As `read_kept`, until the end. Before each pause it yields nothing, so that its caller can flush."""
    position = 0
    while True:
        ended = has_ended()
        while found := _next(path, position):
            offset, data = found
            yield offset - position, data
            position = offset + len(data)
        yield 0, b""
        if ended:
            return
        time.sleep(LOOK_SECONDS)


def _next(path: Path, position: int) -> tuple[int, bytes] | None:
    """The first bytes that are still there, from a position on."""
    while True:
        try:
            parts = part_offsets(path)
        except FileNotFoundError:
            return None
        try:
            # A part that was not filled ends where an attempt did.
            for start in (start for start in parts if position < start + maxima.OUTPUT_PART_BYTES):
                with open(os.open(f"{path}.{start}" if start else path, os.O_RDONLY | os.O_NOFOLLOW), "rb", 0) as file:
                    offset = max(position, start)
                    if data := os.pread(file.fileno(), READ_BYTES, offset - start):
                        return offset, data
            return None
        except FileNotFoundError:
            if not start:
                return None
