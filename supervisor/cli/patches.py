"""Printing a patch: exact into a pipe, and as harmless text on a terminal."""

import os
from typing import TYPE_CHECKING

from .. import text
from ..console import notice
from .shared import paint

if TYPE_CHECKING:
    from ..outcome.facts import Changes
    from ..store.reader import Store

COLOURS = {b"diff": "bold", b"--- ": "bold", b"+++ ": "bold", b"@@": "cyan", b"+": "green", b"-": "red"}


def write_patch(changes: "Changes", store: "Store", *, to_read: bool = False, why_missing: str | None = None) -> None:
    from ..replay.patch import Patch

    to_read = to_read or os.isatty(1)
    with open(1, "wb", closefd=False) as out:
        patch = Patch(changes, store, binary=not to_read)
        for line in patch:
            out.write(_for_screen(line) if to_read else line)
    for path, why in patch.left_out.items():
        why = why_missing if why_missing and why.startswith("the store has no") else why
        notice(f"not in the patch: {text.printable(path)} ({why})")
    if patch.left_out:
        notice(f"showed {len(changes) - len(patch.left_out):,} of {text.count(len(changes), 'changed path')}")


def _for_screen(line: bytes) -> bytes:
    colour = next((colour for start, colour in COLOURS.items() if line.startswith(start)), None)
    return paint("\t".join(map(text.printable, line[:-1].split(b"\t"))), colour, 1).encode() + b"\n"
