"""What the agent changed, file by file, with as much of each patch as a page has room for."""

import re
from collections.abc import Iterator
from itertools import dropwhile

from .. import maxima, text
from ..journal.values import Json
from ..outcome.facts import Changes, NetChange
from ..patterns import Patterns
from ..replay.exporting import EMPTY, SECRET_FILES
from ..replay.patch import Patch
from ..store.reader import Store

HUNK = re.compile(rb"@@ -(\d+)\S* \+(\d+)")


def diffs(changes: Changes, store: Store, why_missing: str | None) -> list[Json]:
    secret = Patterns(SECRET_FILES)
    # A page is passed on as an export is, so the same contents stay behind, under whatever name.
    withheld = {
        version.sha256
        for path, change in changes.items()
        if secret.match(path.lower())
        for version in (change.before, change.after)
        if version and version.sha256 != EMPTY
    }
    files, lines_left, bytes_left = [], maxima.PAGE_PATCH_LINES, maxima.PAGE_PATCH_READ_BYTES
    for path in sorted(changes)[: maxima.PAGE_FILES]:
        before, after, seq = change = changes[path]
        versions = [version for version in (before, after) if version]
        file: Json = {
            "path": text.printable(path),
            "change": "added" if before is None else "removed" if after is None else "changed",
            "seq": seq,
            "size": versions[-1].size,
            "plus": None,
            "minus": None,
            "lines": [],
            "note": None,
        }
        if any(version.sha256 in withheld for version in versions):
            file["note"] = "left out, since it looks secret"
        elif lines_left <= 0 or bytes_left <= 0:
            file["note"] = "the page is full; supervisor diff shows it"
        else:
            file |= _patch(path, change, store, min(lines_left, maxima.PAGE_PATCH_LINES_OF_A_FILE), why_missing)
            lines_left -= len(file["lines"])
            bytes_left -= sum(version.size for version in versions) if file["lines"] else 0
        files.append(file)
    return files


def _patch(path: bytes, change: NetChange, store: Store, most: int, why_missing: str | None) -> Json:
    patch = Patch({path: change}, store, binary=False)
    whole = list(patch)
    if why := patch.left_out.get(path):
        return {"note": why_missing if why_missing and why.startswith("the store has no") else why}
    lines = list(_numbered(whole))
    if not lines:
        binary = any(line.startswith(b"Binary files ") for line in whole)
        return {"note": "binary" if binary else "its mode changed" if change.before and change.after else "empty"}
    return {
        "plus": sum(sign == "+" for sign, *_ in lines),
        "minus": sum(sign == "-" for sign, *_ in lines),
        "lines": [(sign, old, new, _line(said)) for sign, old, new, said in lines[:most]],
        "note": f"{most:,} of {len(lines):,} lines; supervisor diff shows all" if len(lines) > most else None,
    }


def _numbered(patch: list[bytes]) -> Iterator[tuple[str, int | None, int | None, bytes]]:
    """Each line of each hunk, with its sign and its numbers in the old file and the new."""
    old = new = 0
    in_hunk = False
    for line in dropwhile(lambda line: not line.startswith(b"@@"), patch):
        sign = chr(line[0])
        # A file that became a link has a second header.
        in_hunk = sign == "@" or (in_hunk and sign != "d")
        if found := HUNK.match(line):
            old, new = int(found[1]), int(found[2])
        if in_hunk and sign in "@\\":
            yield "@", None, None, line[:-1]
        elif in_hunk:
            yield sign, None if sign == "+" else old, None if sign == "-" else new, line[1:-1]
            old, new = old + (sign != "+"), new + (sign != "-")


def _line(said: bytes) -> str:
    parts = said[: 4 * maxima.PAGE_LINE_CHARACTERS + 4].split(b"\t")
    return text.shorten("\t".join(map(text.printable, parts)), maxima.PAGE_LINE_CHARACTERS)
