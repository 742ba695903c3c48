"""Read a key's last value from a JSON, JSON Lines, CSV or event file, in memory that does not grow with the file."""

import csv
import io
import json
import math
import re
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from hashlib import sha256
from itertools import chain, compress, islice
from typing import Any, BinaryIO, TextIO

from .. import limits, text
from ..recording.artifacts import OutputFile
from . import event_files
from .results import Unusable

BLOCK_BYTES = limits.MIB
MAX_NAMES = 1000
MAX_TITLE_ROWS = 20
MAX_ROW_PATTERNS = 1000
MAX_VERIFIED_EVENTS = 1000
MAX_LATER_EVENTS = 10_000  # The last ones after a value are searched for a loss that diverged.

NUMBER = re.compile(r"[-+]?(?:(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|nan|inf|infinity)", re.IGNORECASE | re.ASCII)
NOT_FINITE = re.compile(r"\s*[-+]?(?:nan|inf|infinity)\s*", re.IGNORECASE)
EMPTY = frozenset(
    spelling(word)
    for word in ("", "null", "none", "na", "<na>", "n/a", "#n/a", "-")
    for spelling in (str.lower, str.upper, str.title)
)

LOSS = re.compile(r"loss(?!_?scale)|perplexity|(?<![a-z])(?:nll|ppl)(?![a-z])", re.IGNORECASE)
# Columns that still get values after training has diverged.
BOOKKEEPING_COLUMN = re.compile(
    r"^$|^unnamed|(?:^|[\W_])(?:lr|learning.rate|time|timestamp|date|seconds)(?:$|[\W_])"
    r"|^(?:train(?:er)?[\W_])?(?:global)?[\W_]?(?:epoch|step|iter|iteration|batch|index)s?$",
    re.IGNORECASE,
)
TOTAL_LABEL = re.compile(r"\s*(?:(?:grand )?totals?|sum)(?![a-z])", re.IGNORECASE)
INDEX = re.compile(r"-?\d{1,9}", re.ASCII)
NON_SPACE = re.compile(r"[^\s\ufeff]")
# Lists that are searched even if the key does not name them. Any other list may hold classes or samples.
LOG_LISTS = ("log_history", "history")
DECIMAL_COMMA = re.compile(r"[-+]?\d+,\d+(?:e[-+]?\d+)?", re.IGNORECASE | re.ASCII)
MAY_BE_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
WITH_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}(?:,\d{3})+(?:\.\d+)?")


class KeyMissing(Exception):
    """The file is well formed, and no row has the key."""


@dataclass(frozen=True)
class LastValue:
    """A key's last value, and what is needed to recognise its row in a later version of the log."""

    number: float | None  # None if the value is empty.
    diverged: str | None  # The evidence, if training diverged at this row or after it.
    is_table: bool
    row_id: bytes | None  # A digest of the row's position and content. None for a row too large to hold.
    rows_after: int
    size: int
    trimmed_size: int  # Without the white space at the end.

    def is_inherited_from(self, earlier: "LastValue") -> bool:
        """Whether this value is left over from the earlier log, to which only other rows or white space were added.

        If the same row is followed by as many rows as before, the job was repeated with a fixed seed, not resumed.
        """
        only_padded = self.trimmed_size == earlier.trimmed_size and self.size != earlier.size
        same_row = self.row_id is not None and self.row_id == earlier.row_id
        return same_row and (self.rows_after != earlier.rows_after or only_padded)


def oldest_first(files: Iterable[OutputFile]) -> list[OutputFile]:
    """Order files by their last change. Within one tick of the clock, checkpoint-900 comes before checkpoint-1000."""

    def age(output: OutputFile) -> tuple[int, list[str]]:
        return output.status.st_mtime_ns, [part.zfill(30) for part in re.split(r"(\d+)", output.name)]

    return sorted(files, key=age)


def detect_format(head: bytes, name: str) -> str:
    """Tell from a file's name and first bytes whether it is "events", "csv", "jsonl" or "json"."""
    if event_files.is_event_file(head):
        return "events"
    if not (start := head.decode("utf-8-sig", "replace").lstrip()):
        raise KeyMissing("the file is empty")
    if "\0" in start:
        raise Unusable("it is not UTF-8 text or a TensorBoard event file. Write JSON, JSON Lines or CSV, in UTF-8")
    extension = name.lower().rpartition(".")[2]
    if extension in ("jsonl", "ndjson"):
        return "json" if start[0] == "[" else "jsonl"
    if extension in ("csv", "tsv") or (extension != "json" and start[0] not in "{["):
        return "csv"
    first, newline, _ = head.partition(b"\n")
    return "jsonl" if newline and is_json_object(first) else "json"


def read_last_value(file: BinaryIO, name: str, key: str) -> LastValue:
    """Read the last value of `key` from a seekable file. Raise `KeyMissing` or `Unusable` if there is none."""
    size = file.seek(0, io.SEEK_END)
    tail_start = file.seek(max(0, size - BLOCK_BYTES))
    trimmed_size = tail_start + len(file.read(size - tail_start).rstrip())
    file.seek(0)
    head = file.read(max(BLOCK_BYTES, event_files.HEADER.size))
    file.seek(0)
    stream = io.TextIOWrapper(file, encoding="utf-8-sig", errors="replace")
    try:
        if (kind := detect_format(head, name)) == "events":
            match = _last_event(file, size, key)
        elif kind == "csv":
            match = CsvSearch(stream, key).last_match()
        elif is_json_object(head.partition(b"\n")[0]):
            match = JsonSearch(key).find_in_lines(lines_backwards(file, trimmed_size))
        else:
            match = JsonSearch(key).find_in_documents(JsonReader(stream).documents())
        number = parse_number(match.value, decimal_comma=match.decimal_comma)
        is_table = kind == "csv"
        return LastValue(number, _divergence(match), is_table, _row_id(match), match.rows_after, size, trimmed_size)
    except RecursionError:
        raise Unusable("it is nested too deeply") from None
    finally:
        stream.detach()


@dataclass(slots=True)
class ValueMatch:
    """Where a key's last value was found, and what the rows after it show."""

    value: Any
    parent: Any = None  # The object that holds the value.
    row: Any = None
    position: tuple[int, ...] = ()  # The row's index in each list that leads to it.
    rows_after: int = 0
    later_losses: dict[str, bool] = field(default_factory=dict)  # Whether the last value of each is invalid.
    unexpected_empty_line: int | None = None  # A later CSV line on which the value is unexpectedly empty.
    decimal_comma: bool = False


def row_too_long_error() -> Unusable:
    return Unusable(f"it has a row of more than {text.size(limits.MAX_METRIC_ROW_BYTES)}. Log large values elsewhere")


def key_missing_error(key: str, names: list[str]) -> KeyMissing:
    """Build the error for a key that is not in the file, with a hint from the names that are."""
    hint = text.did_you_mean(key, names, 0.75) or (f"; it has {text.join_first(names, 8)}" if names else "")
    return KeyMissing(f'there is no "{key}"{text.shorten(hint, 200)}')


def duplicate_key_error(key: str) -> Unusable:
    return Unusable(f'"{key}" is given twice in one row. Keep one')


def normalize(name: str) -> str:
    """Return a name in lower case, with single spaces between its words."""
    return " ".join(name.casefold().split())


def invalid_losses(row: Any, prefix: str = "") -> dict[str, bool]:
    """Map the name of each loss in a row to whether it is invalid: NaN, infinite or null."""
    found: dict[str, bool] = {}
    for name, value in row.items() if isinstance(row, dict) else ():
        if isinstance(value, dict):
            found |= invalid_losses(value, f"{prefix}{name}.")
        elif value != "" and _is_loss_name(prefix + name):
            last = value[-1] if isinstance(value, list) and value else value
            # Hugging Face's Trainer filters NaN out of the loss, which then reads 0 beside a gradient of NaN.
            filtered = last in (0, "0.0") and _is_not_finite(row.get("grad_norm"))
            found[prefix + name] = last is None or filtered or _is_not_finite(last)
    return found


@lru_cache(maxsize=4096)
def _is_loss_name(name: str) -> bool:
    return bool(LOSS.search(name))


def _is_not_finite(value: Any) -> bool:
    if isinstance(value, float):
        return not math.isfinite(value)
    return isinstance(value, str) and bool(NOT_FINITE.fullmatch(value))


def may_contain(key: str) -> Callable[[bytes], object]:
    """Return a quick test that every event with this tag passes, so that the others need not be parsed."""
    word = max(re.findall(r"[!-~]+", key), key=len, default="")
    return re.compile(re.escape(word.encode()), re.IGNORECASE).search


def find_tag(tags: dict[str, Any], key: str) -> str | None:
    """Return the tag that a key names, whatever its case and spacing."""
    return key if key in tags else next((tag for tag in tags if normalize(tag) == normalize(key)), None)


def _last_event(file: BinaryIO, size: int, key: str) -> ValueMatch:
    """Find a tag's last value in a TensorBoard event file, and the state of the losses from its step on."""
    may_match, last, position = may_contain(key), None, 0
    recent: deque[event_files.Record] = deque(maxlen=MAX_LATER_EVENTS)
    for position, record in enumerate(event_files.read_records(file, 0, size)):
        if 0 < len(record.data) <= limits.KIB:  # Not an image or a histogram.
            recent.append(record)
        if may_match(record.data) and (tag := find_tag(record.scalars()[1], key)) is not None:
            last = position, record, tag
    # Damage to a later tag would hide a later value.
    for record in islice(reversed(recent), MAX_VERIFIED_EVENTS):
        record.verify()
    events = [(record.start, *record.scalars()) for record in recent]
    if last is None:
        names = {tag: None for _, _, values in events for tag, value in values.items() if value is not None}
        raise key_missing_error(key, list(names)[:MAX_NAMES])
    found_at, record, tag = last
    record.verify()
    step, values = record.scalars()
    if values[tag] is None:
        raise Unusable(f'"{tag}" is not a scalar. Name a tag that add_scalar() or tf.summary.scalar() wrote')
    # Each scalar is an event of its own. Those of one step are read as one row, as the Trainer logged them.
    rows: dict[int, dict[str, Any]] = {}
    for start, other_step, others in events:
        for name, value in others.items() if start >= record.start or other_step == step else ():
            if value is not None:
                rows.setdefault(other_step, {})["grad_norm" if name.endswith("/grad_norm") else name] = value
    losses = {name: is_invalid for row in rows.values() for name, is_invalid in invalid_losses(row).items()}
    row = record.data.hex()  # It has the time, so no other run writes the same.
    return ValueMatch(values[tag], None, row, (found_at,), position - found_at, losses)


class CsvSearch:
    """Finds a CSV column's last value, and whether an empty cell after it means NaN or only "not logged here".

    A sparse log fills different columns in different rows. A row's pattern is the set of its filled cells. A later
    row is normal for such a log if it fills a column that the value's row leaves empty. It is also normal if it has a
    measurement, and its pattern occurred at least as often between every two values.
    """

    def __init__(self, stream: TextIO, key: str) -> None:
        self._key = key
        self._row_size = 0
        csv.field_size_limit(limits.MAX_METRIC_ROW_BYTES)
        lines = self._lines(stream)
        top = list(islice(lines, MAX_TITLE_ROWS))
        self._title_lines, self._delimiter = self._find_header(top)
        self._reader = csv.reader(
            chain(top[self._title_lines :], lines), delimiter=self._delimiter, skipinitialspace=True, strict=True
        )

    def _lines(self, stream: TextIO) -> Iterator[str]:
        """Yield the stream's lines. Raise `Unusable` if the current row, which may span lines, is too long."""
        while line := stream.readline(limits.MAX_METRIC_ROW_BYTES + 1):
            self._row_size += len(line)
            if self._row_size > limits.MAX_METRIC_ROW_BYTES:
                raise row_too_long_error()
            yield line

    def _find_header(self, top: list[str]) -> tuple[int, str]:
        """Return the index of the first line that names the key, and the delimiter. A title may come before it."""
        widest: list[str] = []
        for index, line in enumerate(top):
            splits = {mark: next(csv.reader([line], delimiter=mark, skipinitialspace=True), []) for mark in ",;\t|"}
            for delimiter, cells in splits.items():
                if normalize(self._key) in map(normalize, cells):
                    # With one column, a comma can only be part of a number.
                    return index, delimiter if len(cells) > 1 else ";"
            widest = max(widest, *splits.values(), key=len)
        raise key_missing_error(self._key, [name.strip() for name in widest[:MAX_NAMES] if name.strip()])

    @property
    def _line(self) -> int:
        return self._title_lines + self._reader.line_num

    def last_match(self) -> ValueMatch:
        """Return the last value in the key's column. Raise `Unusable` if the file is not valid CSV."""
        try:
            return self._scan()
        except csv.Error as error:
            raise Unusable(f"line {self._line:,} is cut off, or is not CSV ({error})") from None

    @property
    def decimal_comma(self) -> bool:
        return self._delimiter != ","

    def parse_rows(self, lines: Iterable[str]) -> Iterator[tuple[str, dict[str, str]]]:
        """Yield the key's cell and the whole row, for each of these lines that fits the file's header."""
        header, columns = self._parse_header(next(self._reader))
        for row in csv.reader(lines, delimiter=self._delimiter, skipinitialspace=True) if columns else ():
            if header[columns[0]] in row and not any(map(NUMBER.fullmatch, row)):
                header, columns = self._parse_header(row)
            elif len(row) >= len(header) and not row[0].startswith("#") and not TOTAL_LABEL.match(row[0]):
                yield row[columns[0]], dict(zip(header, row, strict=False))

    def _parse_header(self, row: list[str]) -> tuple[list[str], list[int]]:
        """Return the column names in a header row, and the indexes of those that match the key."""
        header = [name.strip() for name in row]
        while not header[-1]:
            header.pop()
        exact = [index for index, name in enumerate(header) if name == self._key]
        return header, exact or [index for index, name in enumerate(header) if normalize(name) == normalize(self._key)]

    def _scan(self) -> ValueMatch:
        """Read all rows, and return the last one that has a value in the key's column."""
        header, columns = self._parse_header(first := next(self._reader))
        if not columns:  # The key was only the first line of a quoted name.
            raise key_missing_error(self._key, [normalize(name) for name in header[:MAX_NAMES]])
        title, width = first[columns[0]], len(header)
        last: tuple[int, list[str], list[str], list[int]] | None = None
        malformed: Unusable | None = None
        gap, usual = _RowsAfterValue(), Counter[bytes]()
        values = position = 0
        for row in self._reader:
            self._row_size = 0
            # Without a column such as `step`, a row of empty cells may be one of NaNs, as pandas writes them.
            is_blank = not row or not (row[0].strip() or "".join(row).strip())
            if is_blank and (not row or len(row) == 1 < width or any(map(BOOKKEEPING_COLUMN.search, header))):
                continue
            position += 1
            # A job that appends may write its header again.
            if title in row and not any(map(NUMBER.fullmatch, row)):
                header, columns = self._parse_header(row)
                width = len(header)
            elif row[0].startswith("#") or (last and not row[0].isdigit() and _is_total_row(row, last[1])):
                continue
            elif len(row) != width and (len(row) < width or "".join(row[width:]).strip()):
                cells = text.count(len(row), "cell")
                malformed = Unusable(f"line {self._line:,} has {cells} and the header has {width}")
            elif row[columns[0]].strip() in EMPTY:
                gap.add(row, header, self._line)
            else:
                # The rows before the first value define the usual patterns only until there is a second value.
                if usual or gap.patterns:
                    usual = usual & gap.patterns if values > 1 else gap.patterns
                    gap = _RowsAfterValue()
                last, malformed, values = (position, row, header, columns), None, values + 1
        if malformed:
            raise malformed
        if last is None:
            if gap.patterns:
                return ValueMatch(None)
            raise KeyMissing("the file has a header and no row")
        value_position, row, header, columns = last
        if len({row[column].strip() for column in columns}) > 1:
            raise duplicate_key_error(self._key)
        cells_by_name = {name: cell for name, cell in zip(header, row, strict=False) if cell.strip() not in EMPTY}
        return ValueMatch(
            row[columns[0]],
            parent=cells_by_name,
            row=cells_by_name,
            position=(value_position,),
            rows_after=position - value_position,
            later_losses=gap.losses(),
            unexpected_empty_line=gap.unexpected_empty_line(set(cells_by_name), usual),
            decimal_comma=self.decimal_comma,
        )


class _RowsAfterValue:
    """Summarises the CSV rows since the key's last value, by their patterns of filled cells."""

    def __init__(self) -> None:
        self.patterns = Counter[bytes]()
        self._last_by_pattern: dict[bytes, tuple[int, list[str], list[str]]] = {}

    def add(self, row: list[str], header: list[str], line: int) -> None:
        """Count a row by which of its cells are filled, and keep it as the last row of that pattern."""
        pattern = bytes([cell.strip() not in EMPTY for cell in row[: len(header)]])
        if len(self.patterns) == MAX_ROW_PATTERNS and pattern not in self.patterns:
            oldest = next(iter(self._last_by_pattern))
            del self.patterns[oldest], self._last_by_pattern[oldest]
        self.patterns[pattern] += 1
        self._last_by_pattern.pop(pattern, None)
        self._last_by_pattern[pattern] = line, row, header

    def losses(self) -> dict[str, bool]:
        """Map each loss in these rows to whether its last value is invalid."""
        found: dict[str, bool] = {}
        for pattern, (_, row, header) in self._last_by_pattern.items():
            found |= invalid_losses(dict(compress(zip(header, row, strict=False), pattern)))
        return found

    def unexpected_empty_line(self, filled_with_value: set[str], usual: Counter[bytes]) -> int | None:
        """Return the line of the last row that should have had a value, or None if a sparse log explains them all."""
        for pattern, (line, _, header) in reversed(self._last_by_pattern.items()):
            filled = set(compress(header, pattern))
            has_measurement = not all(map(BOOKKEEPING_COLUMN.search, filled))
            if filled <= filled_with_value and not (has_measurement and self.patterns[pattern] <= usual[pattern]):
                return line
        return None


def _is_total_row(row: list[str], above: list[str]) -> bool:
    """Whether a row is labelled as a total in a column that numbers the other rows."""
    return bool(TOTAL_LABEL.match(row[0]) and NUMBER.fullmatch(above[0].strip()))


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


def _row_id(match: ValueMatch) -> bytes | None:
    if isinstance(match.row, LargeObject | LargeList):
        return None
    return sha256(json.dumps([match.position, match.row], sort_keys=True, default=str).encode()).digest()


def parse_number(value: Any, *, decimal_comma: bool) -> float | None:
    """Convert a logged value to a number, or to None if it is empty. Raise `Unusable` for anything else."""
    if isinstance(value, list | LargeList):
        raise Unusable('the value is a list. For its last item, add ".-1" to the key')
    if isinstance(value, dict | LargeObject):
        raise Unusable("the value is an object. Add one of its fields to the key, as in KEY.FIELD")
    written = str(value).strip().replace("\u2212", "-")
    if written in EMPTY:
        return None
    if MAY_BE_THOUSANDS.fullmatch(written):
        raise Unusable(
            f'"{written}" is ambiguous: the comma may separate decimals or thousands. Write '
            "decimals with a point, and thousands with no separator"
        )
    if WITH_THOUSANDS.fullmatch(written):
        written = written.replace(",", "")
    elif decimal_comma and DECIMAL_COMMA.fullmatch(written):
        written = written.replace(",", ".")
    if not NUMBER.fullmatch(written):
        raise Unusable(f'"{text.shorten(written, 40)}" is not a number. Write it like 0.93, with no unit')
    return float(written)


def _divergence(match: ValueMatch) -> str | None:
    """Describe the evidence that training diverged at or after the matched row. Return None if there is none."""
    if match.unexpected_empty_line:
        return f"its cell is empty on line {match.unexpected_empty_line:,}, which is how pandas writes NaN"
    # In the value's own row, null only means that this kind of row has no such loss.
    siblings = match.parent.items() if isinstance(match.parent, dict) else ()
    losses = invalid_losses({name: value for name, value in siblings if not isinstance(value, dict | None)})
    invalid = [name for name, is_invalid in (losses | match.later_losses).items() if is_invalid]
    return f"{text.shorten(invalid[0], 80)} ended as NaN or infinity" if invalid else None
