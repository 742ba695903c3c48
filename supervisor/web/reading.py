"""One pass over a journal that gathers all that a page needs. A later pass goes on where the last one ended."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import jinja2

from ..errors import Altered, CannotDecide, UsageError
from ..home import RunFolder
from ..journal.chain import Entry
from ..journal.reader import Reader
from ..journal.values import name_text
from ..log import log
from ..outcome.facts import MALFORMED, Facts
from ..replay.timeline import Timeline


@dataclass
class Gathered:
    """What `Facts` leaves out, because no outcome depends on it."""

    samples: list[Entry] = field(default_factory=list)
    attempts: list[Entry] = field(default_factory=list)  # Each `agent.exit`, and the final checks after it.
    hosts: Counter[tuple[str, bool]] = field(default_factory=Counter)
    calls: list[Entry] = field(default_factory=list)

    def add(self, entry: Entry) -> None:
        data = entry.data
        match entry.type:
            case "usage.sample":
                self.samples.append(entry)
            case "agent.exit" | "check.result" if data.get("phase", "final") == "final":
                self.attempts.append(entry)
            case "network.request":
                self.hosts[f"{name_text(data['host'])}:{data['port']}", bool(data["allowed"])] += 1
            case "model.call":
                self.calls.append(entry)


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
        self.gathered = Gathered()
        self.timeline = Timeline()
        self._reader = Reader(folder.journal)
        self._facts: Facts | None = None

    def read(self, *, in_full: bool) -> Facts:
        for entry in self._reader:
            self._facts = self._facts or Facts(start=entry, last=entry)
            self._facts.add(entry)
            if in_full:
                self.gathered.add(entry)
                self.timeline.add(entry)
        if self._facts is None:
            raise CannotDecide("the journal has no whole entry yet")
        return self._facts
