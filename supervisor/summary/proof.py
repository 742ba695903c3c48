"""The rows that say what is left of a run to prove it with."""

from collections.abc import Iterator

from ..errors import VerificationError
from ..home import RunFolder
from ..verdict.anchoring import stamp_of
from .rows import Row


def rows(folder: RunFolder) -> Iterator[Row]:
    if folder.pruned.exists():
        yield "pruned", "its contents and output are gone; the journal and the verdict are not"
    if folder.verdict.exists():
        try:
            stamp = stamp_of(folder)
            yield "anchor", f"{stamp.shown}; verify --tsa-root checks it" if stamp else "not anchored"
        except VerificationError as error:
            yield "anchor", f"not anchored: {error}"
