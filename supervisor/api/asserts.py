"""`assert_ran` and `witness`: helpers for your own test harness, to count its tests and to hash its files."""

import hashlib
import io
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from .. import text
from ..errors import UsageError
from ..fs import open_regular
from ..limits import MIB

if TYPE_CHECKING:
    from unittest import TestCase, TestSuite

GREEN, FAILED, DID_NOT_SAY = 0, 1, 2  # The exit codes for passed, failed and void.


@dataclass(frozen=True)
class Ran:
    """The result of `assert_ran`. It is true only if all tests ran and passed."""

    discovered: int
    ran: int
    unimported: tuple[str, ...]
    failures: int

    @property
    def counts_agree(self) -> bool:
        """Whether as many tests ran as were discovered."""
        return self.discovered == self.ran

    @property
    def said_what_it_holds(self) -> bool:
        """Whether the result is about the whole suite, so that it is not void."""
        return not self._void_reasons

    @property
    def _void_reasons(self) -> list[str]:
        reasons = []
        if self.unimported:
            names = text.join_first([text.printable(name) for name in self.unimported], 10)
            reasons.append(f"{text.count(len(self.unimported), 'module')} could not be imported: {names}")
        if self.ran < self.discovered:
            reasons.append(f"{self.discovered - self.ran:,} were found but gave no result")
        elif self.ran > self.discovered:
            reasons.append("more tests ran than were found")
        elif not self.discovered:
            reasons.append("there are no tests")
        return reasons

    @property
    def exit_code(self) -> int:
        """The exit code for this result: 0 passed, 1 failed, 2 void."""
        return DID_NOT_SAY if self._void_reasons else FAILED if self.failures else GREEN

    @property
    def verdict(self) -> str:
        """The result in one line, such as "PASSED: ran 35 of 35"."""
        failed = f", {self.failures:,} failed" if self.failures else ""
        word = ("PASSED", "FAILED", "VOID")[self.exit_code]
        return "; ".join([f"{word}: ran {self.ran:,} of {self.discovered:,}{failed}", *self._void_reasons])

    def __bool__(self) -> bool:
        return self.exit_code == 0

    def __str__(self) -> str:
        return self.verdict


def assert_ran(discovered: int, ran: int, *, unimported: Iterable[str] = (), failures: int = 0) -> Ran:
    """Judge whether a whole test suite ran and passed. `ran` includes skipped tests; `failures` includes errors."""
    for name, number in (("discovered", discovered), ("ran", ran), ("failures", failures)):
        _validate_count(name, number)
    return Ran(discovered, ran, (unimported,) if isinstance(unimported, str) else tuple(map(str, unimported)), failures)


def _test_cases(suite: "TestSuite | TestCase") -> "Iterator[TestCase]":
    if isinstance(suite, Iterable):
        for part in suite:
            yield from _test_cases(part)
    else:
        yield suite


def count_leaves(suite: "TestSuite") -> int:
    """Count the tests in a unittest suite, at any depth."""
    return sum(1 for _ in _test_cases(suite))


def modules_that_did_not_import(suite: "TestSuite") -> tuple[str, ...]:
    """Return the modules that unittest could not import. It puts one failing test in the place of each."""
    failed = (case.id() for case in _test_cases(suite) if type(case).__name__ == "_FailedTest")
    return tuple(sorted({id.partition("._FailedTest.")[2] for id in failed}))


def unittest_suite(start_dir: str = "tests", pattern: str = "test*.py") -> "tuple[TestSuite, int, tuple[str, ...]]":
    """Discover unittest's tests. Return the suite, its number of tests, and the modules that did not import."""
    from unittest import TestLoader

    suite = TestLoader().discover(start_dir, pattern)
    return suite, count_leaves(suite), modules_that_did_not_import(suite)


def _validate_count(name: str, number: object) -> None:
    if isinstance(number, bool) or not isinstance(number, int) or number < 0:
        raise UsageError(f"{name} is {text.shorten(repr(number), 40)}", hint="Pass a whole number, 0 or more.")


@dataclass(frozen=True)
class Witness:
    """The digest of a file or of its beginning, and how many of its bytes were hashed."""

    path: Path
    sha256: str  # Of the bytes that were read.
    size: int
    read_bytes: int

    @property
    def whole(self) -> bool:
        """Whether the digest covers the whole file."""
        return self.read_bytes == self.size

    @property
    def how(self) -> str:
        """The digest and what it covers, as a phrase for a report."""
        part = "all" if self.whole else f"the first {self.read_bytes} of"
        return f"sha256 {self.sha256[:16]} over {part} {self.size} bytes of {self.path}"

    def same_as(self, other: "Witness") -> bool:
        """Whether both files were read whole and are equal. Equal beginnings prove nothing."""
        return self.whole and other.whole and self.sha256 == other.sha256


def witness(path: str | os.PathLike[str], *, limit_bytes: int | None = None) -> Witness:
    """Hash a file, or its first `limit_bytes` bytes, and report how much of it the digest covers."""
    if limit_bytes is not None:
        _validate_count("limit_bytes", limit_bytes)
    with _open(path) as file:
        return _hash_file(file, Path(path), limit_bytes)


@contextmanager
def _open(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    try:
        with open(open_regular(Path(path)), "rb") as file:
            yield file
    except OSError as error:
        raise UsageError(
            f"cannot read {os.fspath(path)}: {error.strerror}", hint="Name a file that can be read."
        ) from None


def _hash_file(file: BinaryIO, path: Path, limit_bytes: int | None) -> Witness:
    digest, read = hashlib.sha256(), 0
    while part := file.read(MIB if limit_bytes is None else min(MIB, limit_bytes - read)):
        digest.update(part)
        read += len(part)
    return Witness(path, digest.hexdigest(), max(os.fstat(file.fileno()).st_size, read + len(file.read(1))), read)


@dataclass(frozen=True)
class Read:
    """The first lines of a file, how many it has in all, and its digest."""

    lines: tuple[str, ...]
    total: int
    witness: Witness

    @property
    def n_of_m(self) -> str:
        """How many lines were kept, such as "200 of 60000"."""
        return f"{len(self.lines)} of {self.total}"

    @property
    def whole(self) -> bool:
        """Whether `lines` has all of the file's lines."""
        return len(self.lines) == self.total


def read_lines(path: str | os.PathLike[str], limit: int | None = None) -> Read:
    """Read up to `limit` lines of a UTF-8 file, and count and hash all of it."""
    if limit is not None:
        _validate_count("limit", limit)
    with _open(path) as file:
        hashed = _hash_file(file, Path(path), None)
        file.seek(0)
        lines = io.TextIOWrapper(file, "utf-8", "replace")
        kept = tuple(line.removesuffix("\n") for line in islice(lines, limit))
        return Read(kept, len(kept) + sum(1 for _ in lines), hashed)


def counted(number: int, of: Witness, *, what: str = "rows") -> str:
    """Say in one sentence what was counted, and in which version of which file."""
    return f"counted {number} {what}; {of.how}"
