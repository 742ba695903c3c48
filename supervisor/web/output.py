"""A run's logs as numbered pages of printable lines, to read and search whatever their size."""

import base64
import gzip
import os
import re
from collections.abc import Iterator
from itertools import accumulate
from pathlib import Path

import orjson

from .. import limits, text
from ..journal.values import Json
from ..policy.secrets import SecretMask
from ..recording.output import KeptOutput
from ..runs.archive import OUTPUT_FILE_NAME
from ..state_dir import RunFolder

PAGE_BYTES = 64 * limits.KIB
MAX_OVERHANG_BYTES = 16 * limits.KIB  # How far a page goes on to reach the end of a line.
MAX_UNCOMPRESSED_BYTES = 4 * limits.MIB
MAX_FAILURE_SEARCH_PAGES = 64
PLAIN_BYTES = bytes(range(32, 127)) + b"\t\n"
# The best first: after a line, a progress bar's line or a word, and else before a character.
BREAKS = [re.compile(pattern) for pattern in (rb"\n", rb"\r(?!\Z)", rb" ", rb"(?=[^\x80-\xbf])")]
# Where test runners begin to explain their first failure.
FAILURE = re.compile(
    r"^(?:=+ (?:FAILURES|ERRORS) =+$|(?:FAIL|ERROR): \w|\s*--- FAIL|---- .* stdout ----|\s*● |\s*not ok \d"
    r"|.*Failed Tests \d|\s+\d+ failing$|✖ failing tests|Traceback \(most recent)",
    re.MULTILINE,
)


def list_logs(folder: RunFolder) -> list[str]:
    """Return the names of a run's logs, without their later parts. Attempt 10 follows attempt 9."""
    names = os.listdir(folder.path) if folder.path.is_dir() else []
    stems = {name.partition(".")[0] for name in names if OUTPUT_FILE_NAME.fullmatch(name)}
    return [f"{stem}.log" for stem in sorted(stems, key=lambda stem: re.sub("[0-9]+", lambda n: n[0].zfill(9), stem))]


def _is_plain(data: bytes) -> bool:
    return not data.translate(None, PLAIN_BYTES)


def _printable(data: bytes) -> str:
    return data.decode() if _is_plain(data) else text.plain_output(data)


class PagedLog:
    """One log. Page N has the lines that begin in its Nth `PAGE_BYTES`, so a page stays put while the log grows."""

    def __init__(self, path: Path, mask: SecretMask) -> None:
        self.name = path.name
        self._mask = mask  # It may know a secret that the run learned only after it was printed.
        self._kept = KeptOutput(path)
        self.size, self._ranges = self._kept.size, self._kept.ranges

    @property
    def numbers(self) -> list[int]:
        """The numbers of the pages that are stored."""
        spans = (range(start // PAGE_BYTES, (end - 1) // PAGE_BYTES + 1) for start, end in self._ranges)
        return sorted({number for span in spans for number in span})

    def describe(self) -> Json:
        return {"name": self.name, "size": self.size, "kept": self._ranges}

    def page(self, number: int) -> Json:
        """Return a page's `text` and offsets, and its lines' `sizes` in the log if they differ from the text's."""
        start, data = self._read_page(number)
        lines = data.splitlines(keepends=True)
        plain = _printable(b"\n".join(self._mask.mask_lines(b"\n".join(data.splitlines()))))
        is_exact = _is_plain(data) and plain.encode() == data.removesuffix(b"\n")
        sizes = None if is_exact else [len(line) for line in lines]
        return {"number": number, "from": start, "to": start + len(data), "text": plain, "sizes": sizes}

    def _read_page(self, number: int) -> tuple[int, bytes]:
        low, high = number * PAGE_BYTES, (number + 1) * PAGE_BYTES
        for first, last in self._ranges:
            if first < high and low < last:
                start = first if low <= first else self._next_break(low, last)
                return start, self._kept.read(start, self._next_break(high, last))
        return low, b""

    def _next_break(self, offset: int, end: int) -> int:
        """Return where the page that is open at `offset` ends."""
        if offset >= end:
            return end
        data = self._kept.read(offset - 1, min(offset + MAX_OVERHANG_BYTES, end))
        patterns = BREAKS if len(data) > MAX_OVERHANG_BYTES else BREAKS[:1]
        found = next(filter(None, (pattern.search(data) for pattern in patterns)), None)
        return offset - 1 + (found.end() if found else len(data))

    def search(self, query: str, start: int = 0) -> Json:
        """Return the first lines from offset `start` on that contain the query in any case, and where `more` begin."""
        query, matches = query.lower(), list[Json]()
        for number in self.numbers:
            # Masking is slow, so it is left to the pages that have a match.
            if number < start // PAGE_BYTES - 1 or query not in _printable(self._read_page(number)[1]).lower():
                continue
            for offset, line in _lines(self.page(number)):
                if offset >= start and (at := line.lower().find(query)) >= 0:
                    if len(matches) == limits.MAX_PAGE_MATCHES:
                        return {"matches": matches, "more": offset}
                    matches.append({"page": number, "offset": offset, "text": _excerpt(line, at)})
        return {"matches": matches, "more": None}

    def find_failure(self) -> tuple[int, int] | None:
        """Return the page and the offset at which a test runner's account of its first failure begins."""
        for number in self.numbers[:MAX_FAILURE_SEARCH_PAGES]:
            if FAILURE.search(_printable(self._read_page(number)[1])):
                return next(((number, at) for at, line in _lines(self.page(number)) if FAILURE.match(line)), None)
        return None

    def last_lines(self, limit: int, start: int = 0, end: int | None = None) -> tuple[list[str], bool]:
        """Return up to `limit` lines from the end of a byte range, and whether they are all that it has."""
        end = self.size if end is None else end
        data = self._kept.read(max(start, end - min(PAGE_BYTES, limit * limits.MAX_PAGE_LINE_CHARACTERS)), end)
        lines = [line.expandtabs() for line in _printable(self._mask(data)).split("\n") if line.strip()]
        kept = [text.shorten(line, limits.MAX_PAGE_LINE_CHARACTERS) for line in lines[-limit:]]
        return kept, len(data) == end - start and kept == lines

    def excerpt(self, limit: int, start: int = 0, end: int | None = None) -> list[str]:
        """Return the last lines of a byte range. If something is left out, an extra first line says so."""
        lines, is_whole = self.last_lines(limit, start, end)
        size = text.size((self.size if end is None else end) - start)
        return lines if is_whole else [f"... {size} of output{', which ends:' if lines else ', not kept'}", *lines]


def _lines(page: Json) -> Iterator[tuple[int, str]]:
    lines = page["text"].split("\n")
    return zip(
        accumulate(page["sizes"] or (len(line) + 1 for line in lines), initial=page["from"]), lines, strict=False
    )


def _excerpt(line: str, at: int) -> str:
    """Shorten a line around a match. static/output.js does the same."""
    start = max(at - 100, 0) if len(line) > 300 else 0
    return "..." * (start > 0) + line[start : start + 300] + "..." * (len(line) > start + 300)


def embed_logs(logs: list[PagedLog]) -> dict[str, dict[int, Json | str]]:
    """Return the pages of each log for a report that has no server. Large logs are compressed, page by page.

    If they do not all fit, the small logs are whole, and the others keep their start and their end.
    """
    embedded: dict[str, dict[int, Json | str]] = {}
    room, plain_room = limits.MAX_PAGE_OUTPUT_BYTES // PAGE_BYTES, MAX_UNCOMPRESSED_BYTES
    for position, log in enumerate(sorted(logs, key=lambda log: log.size)):
        numbers, share = log.numbers, room // (len(logs) - position)
        if len(numbers) > share:
            numbers = numbers[: share // 2] + numbers[len(numbers) - (share + 1) // 2 :]
        room, plain_room = room - len(numbers), plain_room - log.size
        embedded[log.name] = {n: log.page(n) if plain_room >= 0 else _compress(log.page(n)) for n in numbers}
    return embedded


def _compress(page: Json) -> str:
    return base64.b64encode(gzip.compress(orjson.dumps(page), 3, mtime=0)).decode()
