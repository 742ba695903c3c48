"""Read scalars from TensorBoard's event files, as PyTorch, tensorboardX and TensorFlow write them.

A file is a series of records: a length, its checksum, an `Event` in protobuf, and its checksum. TensorBoard's own
reader needs protobuf, gRPC and NumPy, and only a few fields matter here.
"""

import math
import struct
from collections.abc import Iterator
from functools import lru_cache
from typing import BinaryIO, NamedTuple

from .. import limits
from .results import Unusable

HEADER = struct.Struct("<QI")
CHECKSUM_BYTES = 4
# The numbers of the fields in event.proto, summary.proto and tensor.proto.
EVENT_STEP, EVENT_SUMMARY = 2, 5
SUMMARY_VALUE = 1
VALUE_TAG, VALUE_SIMPLE, VALUE_TENSOR = 1, 2, 8
TENSOR_TYPE, TENSOR_CONTENT = 1, 4
# Protobuf's wire types.
VARINT, LENGTH_DELIMITED = 0, 2
FIXED_SIZES = {1: 8, 5: 4}
# For each type of tensor: its format in `struct`, and the field that holds its values if TENSOR_CONTENT does not.
FLOAT, DOUBLE, BFLOAT16, HALF = 1, 2, 14, 19
TENSOR_TYPES = {
    FLOAT: ("<f", 5),
    DOUBLE: ("<d", 6),
    3: ("<i", 7),
    9: ("<q", 10),
    BFLOAT16: ("<f", 13),
    HALF: ("<e", 13),
}


class CutOff(Unusable):
    """The file ends within a record."""


class Record(NamedTuple):
    start: int
    end: int
    data: bytes  # Empty if the record is too large to hold.
    checksum: int

    def verify(self) -> None:
        """Raise `Unusable` unless the data matches its checksum. This is too slow to do for every record."""
        if masked_crc32c(self.data) != self.checksum:
            raise _damaged_error(self.start)

    def scalars(self) -> tuple[int, dict[str, float | None]]:
        """Return the event's step, and its values by tag. A histogram, an image or a text is None."""
        try:
            event = dict(_fields(self.data))
            summary = _fields(event.get(EVENT_SUMMARY, b""))
            values = (dict(_fields(data)) for number, data in summary if number == SUMMARY_VALUE)
            found = {value.get(VALUE_TAG, b"").decode("utf-8", "replace"): _scalar(value) for value in values}
            return _integer(event.get(EVENT_STEP, b"\0")), found
        except (IndexError, KeyError, ValueError, struct.error):
            raise _damaged_error(self.start) from None


def is_event_file(head: bytes) -> bool:
    """Whether a file that starts with these bytes is an event file."""
    return _parse_length(head[: HEADER.size]) is not None


def read_records(file: BinaryIO, start: int, size: int) -> Iterator[Record]:
    """Yield the records between two offsets. Raise `CutOff` after the last whole one, if more bytes follow."""
    file.seek(start)
    while start < size:
        header = file.read(HEADER.size)
        if (length := _parse_length(header)) is None and len(header) == HEADER.size:
            raise _damaged_error(start)
        if length is None or (end := start + HEADER.size + length + CHECKSUM_BYTES) > size:
            raise CutOff("its last event is cut off. Call close() on the writer before the job ends")
        data = file.read(length + CHECKSUM_BYTES) if length <= limits.MAX_METRIC_ROW_BYTES else b""
        yield Record(start, end, data[:-CHECKSUM_BYTES], int.from_bytes(data[-CHECKSUM_BYTES:], "little"))
        start = end if data else file.seek(end)


def _damaged_error(offset: int) -> Unusable:
    return Unusable(f"the event at byte {offset:,} is damaged")


@lru_cache(maxsize=1024)
def _parse_length(header: bytes) -> int | None:
    if len(header) < HEADER.size:
        return None
    length, checksum = HEADER.unpack(header)
    return length if masked_crc32c(header[:8]) == checksum else None


@lru_cache(maxsize=256)
def _crc_of_byte(crc: int) -> int:
    for _ in range(8):
        crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
    return crc


def masked_crc32c(data: bytes) -> int:
    """Return the checksum of the TFRecord format."""
    crc = 0xFFFFFFFF
    for byte in data:
        crc = _crc_of_byte((crc ^ byte) & 0xFF) ^ crc >> 8
    crc ^= 0xFFFFFFFF
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def _varint(data: bytes, at: int) -> tuple[int, int]:
    """Return the unsigned number at an offset, and the offset after it."""
    if (number := data[at]) < 0x80:
        return number, at + 1
    number = 0
    for count, byte in enumerate(data[at : at + 10]):
        number |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return number, at + count + 1
    raise ValueError("a varint is cut off")


def _integer(data: bytes) -> int:
    """Decode a signed 64-bit number."""
    return (_varint(data, 0)[0] + 2**63) % 2**64 - 2**63


def _fields(message: bytes) -> Iterator[tuple[int, bytes]]:
    """Yield the number and the undecoded value of each field in a protobuf message."""
    end = 0
    while end < len(message):
        key, start = _varint(message, end)
        if key & 7 == LENGTH_DELIMITED:
            length, start = _varint(message, start)
            end = start + length
        else:
            end = _varint(message, start)[1] if key & 7 == VARINT else start + FIXED_SIZES[key & 7]
        if end > len(message):
            raise ValueError("a field is cut off")
        yield key >> 3, message[start:end]


def _scalar(value: dict[int, bytes]) -> float | None:
    """Return the number in a `Summary.Value`, or None if it holds anything but one number."""
    if VALUE_SIMPLE in value:
        return _shortest_float32(value[VALUE_SIMPLE])
    tensor = dict(_fields(value.get(VALUE_TENSOR, b"")))
    if (kind := _integer(tensor.get(TENSOR_TYPE, b"\0"))) not in TENSOR_TYPES:
        return None
    layout, field = TENSOR_TYPES[kind]
    data = tensor.get(TENSOR_CONTENT) or tensor.get(field)
    if not data:
        return None
    if not tensor.get(TENSOR_CONTENT) and kind not in (FLOAT, DOUBLE):
        if _varint(data, 0)[1] < len(data):
            return None
        data = _integer(data).to_bytes(8, "little", signed=True)[: 2 if kind == BFLOAT16 else struct.calcsize(layout)]
    if kind == BFLOAT16:
        data = b"\0\0" + data  # It is the upper half of a float32.
    if len(data) != struct.calcsize(layout):
        return None
    return _shortest_float32(data) if layout == "<f" else float(struct.unpack(layout, data)[0])


def _shortest_float32(data: bytes) -> float:
    """Decode a float32 to the decimal that was logged. Otherwise 0.1 would be 0.10000000149, and above its bound."""
    number: float = struct.unpack("<f", data)[0]
    for digits in (6, 7, 8, 9) if math.isfinite(number) and abs(number) < 3.4e38 else ():
        if struct.pack("<f", short := float(f"{number:.{digits}g}")) == data:
            return short
    return number
