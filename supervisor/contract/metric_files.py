"""Read a key's last value from a JSON, JSON Lines, CSV or event file, in memory that does not grow with the file."""

import io
import json
import re
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from hashlib import sha256
from itertools import islice
from typing import Any, BinaryIO

from .. import limits, text
from ..recording.artifacts import OutputFile
from . import event_files
from .metric_csv import CsvSearch
from .metric_json import JsonReader, JsonSearch, LargeList, LargeObject, is_json_object, lines_backwards
from .metric_rows import (
    BLOCK_BYTES,
    EMPTY,
    MAX_NAMES,
    NUMBER,
    KeyMissing,
    ValueMatch,
    invalid_losses,
    key_missing_error,
    normalize,
)
from .results import Unusable

MAX_VERIFIED_EVENTS = 1000
MAX_LATER_EVENTS = 10_000  # The last ones after a value are searched for a loss that diverged.
DECIMAL_COMMA = re.compile(r"[-+]?\d+,\d+(?:e[-+]?\d+)?", re.IGNORECASE | re.ASCII)
MAY_BE_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
WITH_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}(?:,\d{3})+(?:\.\d+)?")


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
