"""Formatting a run's changes as a patch that `git apply` accepts."""

import base64
import difflib
import zlib
from collections.abc import Iterator, Mapping
from hashlib import sha1

from .. import limits
from ..outcome.facts import Changes
from ..store.reader import ContentDamaged, ContentMissing, Store
from ..tree.tree import Version

MODES = {"file": b"100644", "exec": b"100755", "link": b"120000"}
CONTEXT_LINES = 3
# Past this many pairs of equal lines, matching them up could take minutes. The middle is then replaced whole.
MAX_LINE_PAIRS = 2_000_000
_ESCAPES = {9: b"\\t", 10: b"\\n", 13: b"\\r", 34: b'\\"', 92: b"\\\\"}


class _Unpatchable(ContentMissing):
    """A patch cannot have this content, though nothing is wrong with the store."""


class Patch:
    """The lines of a patch. After iterating, `left_out` has each path that is not in it, with the reason."""

    def __init__(
        self,
        changes: Changes,
        store: Store,
        *,
        binary: bool,
        old_store: Store | None = None,
        why_missing: str | None = None,
    ) -> None:
        """`old_store` has the earlier versions, if they are another run's. `why_missing` is such as "pruned"."""
        self.changes = changes
        self._store, self._old_store = store, old_store or store
        self._binary, self._why_missing = binary, why_missing
        self.lacks_content = False  # Whether the store has lost something that it should have.
        self.left_out: dict[bytes, str] = {}

    def __iter__(self) -> Iterator[bytes]:
        for path, (before, after, _) in sorted(self.changes.items(), key=lambda item: item[0]):
            if before and after and before.sha256 == after.sha256 and "link" not in (before.kind, after.kind):
                if before.kind == after.kind:
                    self.left_out[path] = f"mode {before.mode:o} became {after.mode:o}"
                else:
                    yield from _header(path, before, after)
                continue
            try:
                old, new = self.read_both(before, after)
            except ContentMissing as error:
                is_absent = not isinstance(error, _Unpatchable | ContentDamaged)
                self.left_out[path] = (is_absent and self._why_missing) or str(error)
                self.lacks_content |= not isinstance(error, _Unpatchable)
                continue
            if before and after and (before.kind == "link") != (after.kind == "link"):
                yield from self._diff_file(path, before, None, old, b"")
                before, old = None, b""
            yield from self._diff_file(path, before, after, old, new)

    def read_both(self, before: Version | None, after: Version | None) -> tuple[bytes, bytes]:
        """Return a file's old and new content. Raises ContentMissing."""
        return self._read(before, self._old_store), self._read(after, self._store)

    @staticmethod
    def _read(version: Version | None, store: Store) -> bytes:
        if version is None:
            return b""
        if not version.stored:
            raise _Unpatchable("its content was not stored")
        if version.size > limits.MAX_PATCHED_FILE_BYTES:
            raise _Unpatchable("too large for a patch")
        return store.read(version.sha256, version.size)

    def _diff_file(
        self, path: bytes, before: Version | None, after: Version | None, old: bytes, new: bytes
    ) -> Iterator[bytes]:
        yield from _header(path, before, after)
        mode = b" " + MODES[after.kind] if before and after and before.kind == after.kind else b""
        names = _quote(b"a/" + path) if before else b"/dev/null", _quote(b"b/" + path) if after else b"/dev/null"
        is_binary = b"\0" in old or b"\0" in new
        width = 40 if is_binary and self._binary else 7
        yield b"index %s..%s%s\n" % (_blob_id(before, old)[:width], _blob_id(after, new)[:width], mode)
        if is_binary:
            yield from _binary_hunk(new) if self._binary else [b"Binary files %s and %s differ\n" % names]
        elif old != new:
            for sign, name in zip((b"---", b"+++"), names, strict=True):
                yield b"%s %s%s\n" % (sign, name, b"\t" if b" " in name else b"")
            yield from _hunks(split_lines(old), split_lines(new))


def _header(path: bytes, before: Version | None, after: Version | None) -> Iterator[bytes]:
    yield b"diff --git %s %s\n" % (_quote(b"a/" + path), _quote(b"b/" + path))
    if before and after:
        if before.kind != after.kind:
            yield from (b"old mode %s\n" % MODES[before.kind], b"new mode %s\n" % MODES[after.kind])
    elif version := before or after:
        yield b"%s file mode %s\n" % (b"deleted" if before else b"new", MODES[version.kind])


def _quote(name: bytes) -> bytes:
    quoted = b"".join(_ESCAPES.get(byte, b"%c" % byte if 32 <= byte < 127 else b"\\%03o" % byte) for byte in name)
    return name if quoted == name else b'"%s"' % quoted


def _blob_id(version: Version | None, content: bytes) -> bytes:
    if version is None:
        return b"0" * 40
    return sha1(b"blob %d\0%s" % (len(content), content), usedforsecurity=False).hexdigest().encode()


def _binary_hunk(content: bytes) -> Iterator[bytes]:
    yield from (b"GIT binary patch\n", b"literal %d\n" % len(content))
    packed = zlib.compress(content)
    for index in range(0, len(packed), 52):
        part = packed[index : index + 52]
        length = len(part) + (ord("A") - 1 if len(part) <= 26 else ord("a") - 27)
        yield b"%c%s\n" % (length, base64.b85encode(part, pad=True))
    yield b"\n"


def split_lines(content: bytes) -> list[bytes]:
    *whole, rest = content.split(b"\n")
    return [line + b"\n" for line in whole] + ([rest] if rest else [])


class LineMatcher(difflib.SequenceMatcher):  # type: ignore[type-arg]
    """A matcher that skips the common start and end of two files, for speed."""

    def __init__(self, old: list[bytes], new: list[bytes]) -> None:
        super().__init__()
        shorter = min(len(old), len(new))
        start = next((index for index in range(shorter) if old[index] != new[index]), shorter)
        end = next((index for index in range(shorter - start) if old[-1 - index] != new[-1 - index]), shorter - start)
        old_middle, new_middle = old[start : len(old) - end], new[start : len(new) - end]
        matcher = difflib.SequenceMatcher(None, old_middle, new_middle)
        positions: Mapping[bytes, list[int]] = vars(matcher)["b2j"]
        pairs = sum(len(positions.get(line, ())) for line in old_middle)
        matches = matcher.get_matching_blocks()[:-1] if pairs <= MAX_LINE_PAIRS else []
        self._blocks = [
            difflib.Match(0, 0, start),
            *(difflib.Match(a + start, b + start, size) for a, b, size in matches),
            difflib.Match(len(old) - end, len(new) - end, end),
        ]

    def get_matching_blocks(self) -> list[difflib.Match]:
        return self._blocks


def _hunks(old: list[bytes], new: list[bytes]) -> Iterator[bytes]:
    for group in LineMatcher(old, new).get_grouped_opcodes(CONTEXT_LINES):
        yield b"@@ -%s +%s @@\n" % (_format_range(group[0][1], group[-1][2]), _format_range(group[0][3], group[-1][4]))
        for tag, old_start, old_end, new_start, new_end in group:
            yield from _prefix_lines(b" " if tag == "equal" else b"-", old[old_start:old_end])
            if tag != "equal":
                yield from _prefix_lines(b"+", new[new_start:new_end])


def _format_range(start: int, end: int) -> bytes:
    return b"%d" % end if end - start == 1 else b"%d,%d" % (start + (end > start), end - start)


def _prefix_lines(prefix: bytes, lines: list[bytes]) -> Iterator[bytes]:
    for line in lines:
        yield prefix + line.removesuffix(b"\n") + b"\n"
        if not line.endswith(b"\n"):
            yield b"\\ No newline at end of file\n"
