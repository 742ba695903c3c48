"""The few entries that say where a run stands, without reading or checking its whole journal."""

import contextlib
import mmap
import os

from .. import maxima
from ..durable import open_regular
from ..home import RunFolder
from ..journal.chain import Entry
from ..journal.parsing import loads
from ..outcome.facts import MALFORMED

# `type` is the last key of a line.
OPENING = tuple(b',"type":"%s"}\n' % type for type in b"run.start hold.acquire tree.snapshot sandbox.start".split())
END_BYTES = 4096


def beginning(folder: RunFolder) -> list[Entry]:
    """`run.start`, each `hold.acquire`, the first `tree.snapshot` and `sandbox.start`, as far as it has come."""
    found: list[Entry] = []
    with contextlib.suppress(OSError, *MALFORMED), open(open_regular(folder.journal), "rb") as file:
        while not (found and found[-1].type == "sandbox.start") and (line := file.readline(maxima.JOURNAL_LINE_BYTES)):
            if line.endswith(OPENING):
                found.append(_entry(line))
    return found


def ending(folder: RunFolder) -> Entry | None:
    with contextlib.suppress(OSError, *MALFORMED), open(open_regular(folder.journal), "rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - END_BYTES))
        if (line := file.read(END_BYTES).splitlines(keepends=True)[-1]).endswith(b',"type":"run.end"}\n'):
            return _entry(line)
    return None


def agent_exit(folder: RunFolder) -> Entry | None:
    """The last attempt's. Only for a sealed journal, which nobody cuts short under us."""
    with (
        contextlib.suppress(OSError, *MALFORMED),
        open(open_regular(folder.journal), "rb") as file,
        mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as journal,
    ):
        if (at := journal.rfind(b',"type":"agent.exit"}\n')) >= 0:
            journal.seek(journal.rfind(b"\n", 0, at) + 1)
            return _entry(journal.readline())
    return None


def _entry(line: bytes) -> Entry:
    fields = loads(line)
    return Entry(int(fields["seq"]), str(fields["time"]), str(fields["type"]), dict(fields["data"]), "", "")
