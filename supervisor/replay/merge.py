"""Three-way merges: of a file's lines, of a file with its mode, and of a git index or list of stashes."""

from dataclasses import replace
from typing import NamedTuple, TypeVar

from .. import limits
from ..store.reader import Store
from ..tree.git_folder import format_items, item_value, parse_items
from .checkout import Content
from .patch import LineMatcher, split_lines

T = TypeVar("T")


class Conflict(Exception):
    """Both sides changed the same thing, in different ways."""


class Edit(NamedTuple):
    """The base's lines from `start` up to `end` are replaced."""

    start: int
    end: int
    lines: tuple[bytes, ...]


def merge_values(base: T, ours: T, theirs: T) -> T:
    if base != ours != theirs != base:
        raise Conflict
    return theirs if ours == base else ours


def merge_text(base: bytes, ours: bytes, theirs: bytes) -> bytes:
    """Merge two edits of a text. As in git, different edits that overlap or touch are a conflict."""
    if b"\0" in base or b"\0" in ours or b"\0" in theirs:
        raise Conflict
    lines, merged, done = split_lines(base), list[bytes](), -1
    for edit in sorted({*_edits(lines, split_lines(ours)), *_edits(lines, split_lines(theirs))}):
        if edit.start <= done:
            raise Conflict
        merged += (*lines[max(done, 0) : edit.start], *edit.lines)
        done = edit.end
    return b"".join((*merged, *lines[max(done, 0) :]))


def _edits(old: list[bytes], new: list[bytes]) -> list[Edit]:
    opcodes = LineMatcher(old, new).get_opcodes()
    return [Edit(start, end, tuple(new[first:last])) for tag, start, end, first, last in opcodes if tag != "equal"]


def _identity(content: Content | None) -> tuple[object, ...] | None:
    return (content.sha256, content.kind == "link", content.mode) if content else None


def merge_files(base: Content | None, ours: Content | None, theirs: Content | None, store: Store) -> Content | None:
    """Merge two changes of one path. Raises Conflict, or ContentMissing."""
    if _identity(ours) == _identity(theirs) or _identity(base) == _identity(theirs):
        return ours
    if _identity(base) == _identity(ours):
        return theirs
    if not (base and ours and theirs) or "link" in (base.kind, ours.kind, theirs.kind):
        raise Conflict
    mode = merge_values(base.mode, ours.mode, theirs.mode)
    kind = "exec" if mode & 0o100 else "file"
    if len({base.sha256, ours.sha256, theirs.sha256}) < 3:
        return replace(theirs if ours.sha256 == base.sha256 else ours, kind=kind, mode=mode)
    if max(base.size, ours.size, theirs.size) > limits.MAX_PATCHED_FILE_BYTES:
        raise Conflict
    return Content.of_bytes(merge_text(*(b"".join(side.stream(store)) for side in (base, ours, theirs))), kind, mode)


def merge_list(name: bytes, base: bytes | None, ours: bytes | None, theirs: bytes | None) -> bytes | None:
    """Merge two changes of a git index or of the stashes. Where both changed a path's entries, ours stay."""
    sides = [parse_items(name, content) for content in (base, ours, theirs)]
    old, our, their = ({key: item_value(name, item) for key, item in items.items()} for items in sides)
    if our == old or their in (old, our):
        return theirs if our == old != their else ours
    if any(b"" in items for items in sides):
        raise Conflict
    changed = {key.partition(b"\0")[0] for key in {*old, *our} if old.get(key) != our.get(key)}
    merged = {key: item for key, item in sides[2].items() if key.partition(b"\0")[0] not in changed}
    return format_items(name, merged | {key: it for key, it in sides[1].items() if key.partition(b"\0")[0] in changed})
