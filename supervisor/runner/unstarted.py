"""The record of a job that will never start: it was stopped, lost, or can no longer work."""

import contextlib

from ..errors import RecordingFailed
from ..home import Home
from ..journal.values import plain
from ..journal.writer import Journal
from ..replay.pending import Pending
from ..verdict.keys import own_key
from ..verdict.sealing import seal
from . import wishes
from .living import Mark, Taken
from .opening import this_process


def seal_unstarted(note: Pending, home: Home, why: str, message: str) -> bool:
    """From any host. False if its run was opened first, which then has to be stopped like any other."""
    key = own_key(home)
    try:
        mark = Mark(home, note.run)
    except Taken:
        return False
    except OSError as error:
        raise home.unusable(error) from None
    try:
        with contextlib.closing(Journal(mark.folder.journal, lambda: None)) as journal:
            journal.append("run.start", note.start | this_process())
            journal.append("contract.declare", note.contract)
            journal.append("run.stop", plain({"why": why, "message": message}))
            seal(mark.folder, journal, key)
    except OSError as error:
        raise RecordingFailed(f"cannot seal run {note.run}: {error.strerror}") from None
    finally:
        mark.close(sealed=mark.folder.verdict.exists())
    wishes.grant(wishes.take(note.run, home), mark.folder)
    return True
