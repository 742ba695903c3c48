"""Stretches of kept output, as plain lines."""

import contextlib
from pathlib import Path

from .. import maxima, text
from ..recording.output import read_kept

STRETCH_BYTES = 64 * maxima.KIB


class Output:
    def __init__(self, path: Path) -> None:
        self._parts: list[tuple[int, bytes]] = []
        self.size = 0
        with contextlib.suppress(OSError):
            for dropped, data in read_kept(path):
                self._parts.append((self.size + dropped, data))
                self.size += dropped + len(data)

    def last_lines(self, most: int, start: int = 0, end: int | None = None) -> list[str]:
        """The first says so, if some are left out."""
        end = self.size if end is None else end
        first = max(start, end - min(STRETCH_BYTES, most * maxima.PAGE_LINE_CHARACTERS))
        data = b"".join(part[max(first - at, 0) : max(end - at, 0)] for at, part in self._parts)
        lines = [line for line in text.as_lines(data).split("\n") if line.strip()]
        kept = [text.shorten(line.expandtabs(), maxima.PAGE_LINE_CHARACTERS) for line in lines[-most:]]
        if len(data) < end - start or len(lines) > most:
            return [f"... {text.size(end - start)} of output{', which ends:' if kept else ', not kept'}", *kept]
        return kept
