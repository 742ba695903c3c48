"""Showing the machine's other users which of our queued jobs will ask for holds."""

import os
from pathlib import Path

from ..holds.backlog import Backlog, QueuedRequest
from ..holds.lockfile import HolderLabel
from ..journal.values import name_text
from ..runs import pending
from ..state_dir import StateDir


class BacklogPublisher:
    """Keeps the list in the lock folder equal to the jobs that have not started. Each job's note is read once."""

    def __init__(self, home: StateDir, lock_folder: Path) -> None:
        self._home, self._backlog = home, Backlog(lock_folder)
        self._requests: dict[str, QueuedRequest | None] = {}

    def update(self) -> None:
        known = self._requests
        self._requests = {run: known[run] if run in known else self._read(run) for run in self._home.pending_ids()}
        self._backlog.publish(sorted(filter(None, self._requests.values()), key=lambda it: it.label.since or ""))

    def _read(self, run: str) -> QueuedRequest | None:
        note = pending.read(self._home.run(run))
        if note is None or not note.is_for_this_daemon:
            return None
        hold = note.start.policy["hold"]
        if not (hold["gpus"] or hold["gpu"] or hold["resources"]):
            return None
        # As in a holder's label, others see no more of the command than the program's name.
        purpose = name_text(hold["purpose"] or os.path.basename(name_text(note.start.argv[0])))
        holder = hold["holder"] and name_text(hold["holder"])
        return QueuedRequest.from_policy(HolderLabel(holder, purpose, since=note.since, run=run), hold)
