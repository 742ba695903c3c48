"""Counting the lines that changes add and remove, for `diff --stat`."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from .. import text
from ..store.reader import ContentMissing
from .patch import LineMatcher, Patch, split_lines

MAX_BAR_WIDTH, MAX_NAME_WIDTH = 40, 60


class FileStat(NamedTuple):
    path: bytes
    insertions: int | None  # Both are None for a binary file, and for one whose content is not there.
    deletions: int | None
    note: str


def count_lines(patch: Patch) -> Iterator[FileStat]:
    for path, (before, after, _) in sorted(patch.changes.items(), key=lambda item: item[0]):
        if before and after and before.sha256 == after.sha256:
            yield FileStat(path, 0, 0, f"mode {before.mode:o} -> {after.mode:o}")
            continue
        sizes = " -> ".join(text.size(version.size) if version else "none" for version in (before, after))
        try:
            old, new = patch.read_both(before, after)
        except ContentMissing:
            yield FileStat(path, None, None, f"lines not counted, {sizes}")
            continue
        if b"\0" in old or b"\0" in new:
            yield FileStat(path, None, None, f"binary, {sizes}")
            continue
        old_lines, new_lines = split_lines(old), split_lines(new)
        common = sum(block.size for block in LineMatcher(old_lines, new_lines).get_matching_blocks())
        yield FileStat(path, len(new_lines) - common, len(old_lines) - common, "")


def format_stat(stats: Sequence[FileStat]) -> Iterator[str]:
    """Yield a line for each file and one with the totals, laid out as git does."""
    counts = [(stat.insertions or 0, stat.deletions or 0) for stat in stats]
    names, most = [text.printable(stat.path) for stat in stats], max(map(sum, counts))
    width, scale = min(MAX_NAME_WIDTH, max(map(len, names))), min(1, MAX_BAR_WIDTH / max(most, 1))
    for name, stat, both in zip(names, stats, counts, strict=True):
        bar = "".join(sign * max(bool(count), round(count * scale)) for sign, count in zip("+-", both, strict=True))
        yield f" {name:{width}} | " + (stat.note or f"{sum(both):{len(str(most))}} {bar}".rstrip())
    added, removed = map(sum, zip(*counts, strict=True))
    totals = [f"{text.count(added, 'insertion')}(+)"] * bool(added)
    totals += [f"{text.count(removed, 'deletion')}(-)"] * bool(removed)
    yield " " + ", ".join([f"{text.count(len(stats), 'file')} changed", *totals])
