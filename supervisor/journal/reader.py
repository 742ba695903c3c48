"""Reads a journal, and checks every entry against the hash chain before it is returned."""

from collections.abc import Iterator
from hashlib import sha256
from itertools import starmap
from pathlib import Path

from .. import limits
from ..errors import Altered, CannotDecide
from ..fs import open_regular
from . import chain
from .chain import RawEntry
from .entries import AnyEntry, decode_entry
from .values import canonical, loads

SECTOR_BYTES = 512


class JournalReader:
    """Iterates over a journal. Each iteration resumes where the last one ended, so a live run can be followed."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.head = chain.GENESIS
        self.salt = ""  # Of the last entry.
        self.entries = 0
        self.whole_bytes = 0
        self.torn_bytes = 0  # A last line with no newline: a write that was cut short, or is going on.
        self.digest = sha256()  # Of the whole entries.

    def __iter__(self) -> Iterator[AnyEntry]:
        """Yield typed entries. Raises `Altered` if the chain is broken, and `MalformedEntry` for bad data."""
        return starmap(decode_entry, self.raw_entries())

    def raw_entries(self) -> Iterator[RawEntry]:
        """Yield the entries without decoding their data. Raises `Altered` if the chain is broken."""
        with open(open_regular(self._path), "rb") as file:
            file.seek(self.whole_bytes)
            self.torn_bytes = 0
            while line := file.readline(limits.MAX_JOURNAL_LINE_BYTES):
                if line[-1] != 10:
                    if len(line) == limits.MAX_JOURNAL_LINE_BYTES:
                        raise self._altered_error(f"is longer than {limits.MAX_JOURNAL_LINE_BYTES:,} bytes")
                    self.torn_bytes = len(line)
                    return
                entry = self._check(line)
                self.head, self.entries = entry.hash, self.entries + 1
                self.whole_bytes += len(line)
                self.digest.update(line)
                yield entry

    def next_line_has_unwritten_block(self) -> bool:
        """Return whether the line after the last whole entry contains a disk block that was never written."""
        with open(open_regular(self._path), "rb") as file:
            file.seek(self.whole_bytes)
            line = file.readline(limits.MAX_JOURNAL_LINE_BYTES)
        return b"\0" in line and (self.whole_bytes + line.rindex(b"\0") + 1) % SECTOR_BYTES == 0

    def _check(self, line: bytes) -> RawEntry:
        """Parse a line, and check that it is exactly what the writer would have written at this step."""
        try:
            fields = loads(line)
            data, salt, time, type = fields["data"], fields["salt"], fields["time"], fields["type"]
            if self.entries == 0:
                _check_format(type, data)
            encoded = canonical(data)
            if not (isinstance(data, dict) and chain.SALT.fullmatch(salt) and time.isascii() and type.isascii()):
                raise ValueError
        except (ValueError, TypeError, KeyError, AttributeError):
            raise self._altered_error("is not an entry") from None
        fingerprint, hash, expected = chain.hash_and_format_line(encoded, salt, self.head, self.entries, time, type)
        if line != expected:
            hash = chain.entry_hash(fingerprint, self.head, self.entries, time, type)
            if line.endswith(b"\r\n"):
                raise self._altered_error("ends in CRLF; copy the journal again as a binary file")
            if line != chain.format_line(encoded, hash, salt, self.entries, time, type):
                raise self._altered_error("does not match its hash or its place in the chain")
        self.salt = salt
        return RawEntry(self.entries, time, type, data, fingerprint, hash)

    def _altered_error(self, how: str) -> Altered:
        return Altered(f"the journal was altered: step {self.entries} {how}")


def _check_format(type: str, data: dict[str, object]) -> None:
    """Check that the first entry is a `run.start` in a format that this version can read."""
    version = data["format"] if type == "run.start" else None
    if not isinstance(version, int) or version < 1:
        raise ValueError
    if version > chain.FORMAT:
        raise CannotDecide(
            f"the journal has format {version}, which this version cannot read", hint="Upgrade supervisor."
        )
