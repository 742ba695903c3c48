"""Find a column's last value in a CSV log, whatever its delimiter, and also in a sparse one."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, compress, islice
from typing import TextIO

from .. import limits, text
from .metric_rows import (
    EMPTY,
    MAX_NAMES,
    NUMBER,
    KeyMissing,
    ValueMatch,
    duplicate_key_error,
    invalid_losses,
    key_missing_error,
    normalize,
    row_too_long_error,
)
from .results import Unusable

MAX_TITLE_ROWS = 20
MAX_ROW_PATTERNS = 1000
# Columns that still get values after training has diverged.
BOOKKEEPING_COLUMN = re.compile(
    r"^$|^unnamed|(?:^|[\W_])(?:lr|learning.rate|time|timestamp|date|seconds)(?:$|[\W_])"
    r"|^(?:train(?:er)?[\W_])?(?:global)?[\W_]?(?:epoch|step|iter|iteration|batch|index)s?$",
    re.IGNORECASE,
)
TOTAL_LABEL = re.compile(r"\s*(?:(?:grand )?totals?|sum)(?![a-z])", re.IGNORECASE)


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
