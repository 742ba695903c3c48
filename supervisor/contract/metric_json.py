"""Find a dotted key's last value in JSON or JSON Lines. A large document is read piece by piece."""

import json
import re
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from typing import Any, BinaryIO, TextIO

from .. import limits, text
from .metric_rows import (
    BLOCK_BYTES,
    MAX_NAMES,
    ValueMatch,
    duplicate_key_error,
    invalid_losses,
    key_missing_error,
    normalize,
    row_too_long_error,
)
from .results import Unusable

INDEX = re.compile(r"-?\d{1,9}", re.ASCII)
NON_SPACE = re.compile(r"[^\s\ufeff]")
# Lists that are searched even if the key does not name them. Any other list may hold classes or samples.
LOG_LISTS = ("log_history", "history")


class _Duplicate:
    """Replaces the value of a name that a JSON object has twice, with different values."""


@dataclass
class LargeObject:
    """A JSON object that is too large for the buffer. Its members can be iterated once."""

    contents: Iterator[tuple[str, Any]]


@dataclass
class LargeList:
    """A JSON list that is too large for the buffer. Its items can be iterated once."""

    contents: Iterator[Any]


def _build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Build a JSON object from its members, and mark the names that have conflicting values."""
    found = dict(pairs)
    if len(found) < len(pairs):
        found.update({name: _Duplicate for name, value in pairs if found[name] is not value and found[name] != value})
    return found


# `float` takes any number of digits, where `int` refuses thousands.
JSON_DECODER = json.JSONDecoder(object_pairs_hook=_build_object, parse_int=float, strict=False)


def is_json_object(line: bytes) -> bool:
    try:
        return isinstance(JSON_DECODER.decode(line.decode("utf-8-sig", "replace")), dict)
    except json.JSONDecodeError:
        return False


def lines_backwards(file: BinaryIO, end: int) -> Iterator[tuple[int, bytes]]:
    """Yield the offset and content of each line before `end`, the last line first."""
    start, partial = end, b""
    while start:
        length = min(start, BLOCK_BYTES)
        start = file.seek(start - length)
        partial, *lines = (file.read(length) + partial).split(b"\n")
        for line in reversed(lines):
            end -= len(line) + 1
            yield end + 1, line
        if len(partial) > limits.MAX_METRIC_ROW_BYTES:
            raise row_too_long_error()
    yield 0, partial


class JsonReader:
    """Decodes JSON values from a stream. A container that does not fit in the buffer is decoded piece by piece."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._buffer = ""
        self._offset = 0
        self._line = 1  # The line number at the start of the buffer.
        self._ended = False

    def documents(self) -> Iterator[Any]:
        while self._peek():
            yield (value := self._read_value())
            _skip(value)

    def _fill(self, ahead: int) -> None:
        """Read more text if fewer than `ahead` characters are left in the buffer."""
        if not self._ended and len(self._buffer) - self._offset < ahead:
            more = self._stream.read(ahead)
            self._line += self._buffer.count("\n", 0, self._offset)
            self._buffer, self._offset, self._ended = self._buffer[self._offset :] + more, 0, len(more) < ahead

    def _peek(self) -> str:
        """Skip white space and return the next character, or nothing at the end."""
        while not (found := NON_SPACE.search(self._buffer, self._offset)):
            self._offset = len(self._buffer)
            if self._ended:
                return ""
            self._fill(BLOCK_BYTES)
        self._offset = found.start()
        return found[0]

    def _consume_one_of(self, *characters: str) -> str:
        if (found := self._peek()) not in characters:
            raise self._syntax_error(self._offset, f"Expecting {' or '.join(characters)}")
        self._offset += 1
        return found

    def _syntax_error(self, offset: int, why: str) -> Unusable:
        line = self._line + self._buffer.count("\n", 0, offset)
        return Unusable(f"line {line:,} is cut off, or is not JSON ({why})")

    def _read_value(self) -> Any:
        """Parse the next JSON value. A list or an object that is too large is returned as a lazy stream."""
        first = self._peek()
        for ahead in (BLOCK_BYTES, limits.MAX_METRIC_ROW_BYTES):
            self._fill(ahead)
            try:
                value, self._offset = JSON_DECODER.raw_decode(self._buffer, self._offset)
                return value
            except json.JSONDecodeError as error:
                if self._ended or first not in '{["':
                    raise self._syntax_error(error.pos, error.msg) from None
            if first != '"':
                self._offset += 1
                return LargeObject(self._read_contents("}")) if first == "{" else LargeList(self._read_contents("]"))
        raise row_too_long_error()

    def _read_contents(self, closing: str) -> Iterator[Any]:
        """Yield the items of a large list, or the (name, value) pairs of a large object, up to the closing bracket."""
        if self._peek() == closing:
            self._offset += 1
            return
        while True:
            if closing == "]":
                yield (value := self._read_value())
            elif self._peek() == '"':
                name = self._read_value()
                self._consume_one_of(":")
                yield name, (value := self._read_value())
            else:
                raise self._syntax_error(self._offset, "Expecting a name in double quotes")
            _skip(value)
            if self._consume_one_of(",", closing) == closing:
                return


def _skip(value: Any) -> None:
    """Consume the rest of a large container, so that the stream is positioned after it."""
    if isinstance(value, LargeObject | LargeList):
        deque(value.contents, maxlen=0)


class JsonSearch:
    """Finds a dotted key's last value in JSON. A dot leads into an object or a list, unless it is part of a name."""

    def __init__(self, key: str) -> None:
        self._key = key
        self._names: dict[str, None] = {}  # The other names seen, for a hint if the key is missing.

    def find(self, value: Any, key: str | None) -> Any:
        """Return what a key leads to in a JSON value, or None."""
        return match.value if (match := self._find(value, key)) else None

    def find_in_documents(self, documents: Iterable[Any]) -> ValueMatch:
        return self._require_match(self._find_last_in_rows(documents, self._key))

    def find_in_lines(self, backwards: Iterable[tuple[int, bytes]]) -> ValueMatch:
        """Find the key's last value in JSON Lines, given with the last line first."""
        later = ValueMatch(None)
        for offset, data in backwards:
            if not (line := data.decode("utf-8-sig", "replace").strip()):
                continue
            try:
                row = JSON_DECODER.decode(line)
            except json.JSONDecodeError as error:
                shown = text.shorten(line, 40)
                raise Unusable(f"the line `{shown}` is cut off, or is not JSON ({error.msg})") from None
            if match := self._find_in_row(row, offset, self._key):
                match.rows_after += later.rows_after
                match.later_losses |= later.later_losses
                return self._require_match(match)
            later.rows_after += 1
            if len(later.later_losses) < MAX_NAMES:
                later.later_losses = invalid_losses(row) | later.later_losses
        return self._require_match(None)

    def _require_match(self, match: ValueMatch | None) -> ValueMatch:
        """Return the match, or raise if the key is missing or is given twice."""
        if match is None:
            raise key_missing_error(self._key.rpartition("-1.")[2], list(self._names))
        if match.value is _Duplicate:
            raise duplicate_key_error(self._key)
        return match

    def _find(self, value: Any, key: str | None) -> ValueMatch | None:
        """Look up the rest of a key in a value. If `key` is None, the value itself is the match."""
        if key is None or value is _Duplicate:
            return ValueMatch(value)
        if isinstance(value, dict | LargeObject):
            return self._find_in_object(value, key)
        if isinstance(value, list | LargeList):
            return self._find_in_list(value if isinstance(value, list) else value.contents, key)
        return None

    def _find_in_object(self, container: dict[str, Any] | LargeObject, key: str) -> ValueMatch | None:
        best, best_rank = None, (-1, False)
        for name, value in container.items() if isinstance(container, dict) else container.contents:
            member = _match_member(name, key)
            if member is None or not (match := self._find(value, member[1])):
                if best is None and len(self._names) < MAX_NAMES:
                    self._names[name] = None
            elif member[0] == best_rank:
                best = ValueMatch(_Duplicate)
            elif member[0] > best_rank:
                best, best_rank = match, member[0]
        if best and best.parent is None:
            best.parent = container
        return best

    def _find_in_list(self, items: Iterable[Any], key: str) -> ValueMatch | None:
        """Look up a key in a list: by position if the key starts with an index, or else in the last row that has it."""
        first, dot, rest = key.partition(".")
        if not INDEX.fullmatch(first):
            return self._find_last_in_rows(items, key)
        index, below = int(first), rest if dot else None
        if index == -1:
            return self._find_last_in_rows(items, below)
        found = (self._find_in_row(item, row_index, below) for row_index, item in enumerate(items))
        if index >= 0:
            return next(islice(found, index, None), None)
        tail = deque(found, maxlen=-index)
        return tail[0] if len(tail) == -index else None

    def _find_last_in_rows(self, rows: Iterable[Any], key: str | None) -> ValueMatch | None:
        last = None
        for row_index, row in enumerate(rows):
            if match := self._find_in_row(row, row_index, key):
                last = match
            elif last:
                last.rows_after += 1
                for name, is_invalid in invalid_losses(row).items():
                    if name in last.later_losses or len(last.later_losses) < MAX_NAMES:
                        last.later_losses[name] = is_invalid
        return last

    def _find_in_row(self, row: Any, row_position: int, key: str | None) -> ValueMatch | None:
        """Look up a key in one row, and record the row and its position in the match."""
        if match := self._find(row, key):
            if not match.position:
                match.row = row
            match.position = (row_position, *match.position)
        return match


@lru_cache(maxsize=4096)
def _match_member(name: str, key: str) -> tuple[tuple[int, bool], str | None] | None:
    """If a key starts with a member's name, return a rank and the key's rest. Longer and exact names rank higher."""
    parts, length = key.split("."), name.count(".") + 1
    start = ".".join(parts[:length])
    if normalize(name) == normalize(start):
        return (length, name == start), ".".join(parts[length:]) if parts[length:] else None
    return ((0, name == LOG_LISTS[0]), key) if name in LOG_LISTS else None
