"""One pass over a journal that gathers all that a page needs. A later pass goes on where the last one ended."""

from collections.abc import Iterator
from contextlib import contextmanager

import jinja2

from ..errors import Altered, CannotDecide, UsageError
from ..home import RunFolder
from ..journal.chain import Entry
from ..journal.reader import Reader
from ..log import log
from ..outcome.facts import MALFORMED, Facts
from ..replay.finding import still_queued
from ..replay.timeline import Timeline


@contextmanager
def explaining(folder: RunFolder) -> Iterator[None]:
    """Whatever is wrong with a record, which may be a stranger's, becomes one sentence."""
    name = (folder.source or folder.path).name
    try:
        yield
    except OSError as error:
        raise UsageError(f"cannot read run {name}: {error.strerror}") from None
    except Altered as error:
        raise UsageError(f"cannot read run {name}: {error}") from None
    except (*MALFORMED, ArithmeticError, jinja2.UndefinedError) as error:
        log("error", "journal.malformed", exc_info=error)
        raise UsageError(f"run {name} lacks what a run records. Check it with: supervisor verify") from None


class Reading:
    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self.samples: list[Entry] = []
        self.timeline = Timeline()
        self.reader = Reader(folder.journal)
        self._facts: Facts | None = None

    def read(self, *, in_full: bool) -> Facts:
        if note := still_queued(self.folder):
            return note.facts
        for entry in self.reader:
            self._facts = self._facts or Facts(start=entry, last=entry)
            self._facts.add(entry)
            if in_full:
                self.timeline.add(entry)
                if entry.type == "usage.sample":
                    self.samples.append(entry)
        if self._facts is None:
            raise CannotDecide("the journal has no whole entry yet")
        return self._facts
