"""Turns a submission with `--copies N` into N submissions of one group, each with a copy of the same files."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import replace

from ..console import notice
from ..copies.clone import clone
from ..copies.private import PrivateCopy
from ..errors import UsageError
from ..journal.values import name_text
from ..runs import pending
from ..settings import Settings
from ..state_dir import StateDir
from .request import create_copy, find_predecessors, read_policy
from .submission import Submission


@contextlib.contextmanager
def group_members(submission: Submission, settings: Settings) -> Iterator[list[Submission]]:
    """Yield the submissions. Afterwards, the copies for which no run was started or queued are removed."""
    home, (project, resolved) = StateDir(settings.home), read_policy(submission)
    for line in resolved.notices:
        notice(line)
    group = submission.group or submission.name or f"copies-{os.urandom(2).hex()}"
    # "last" and the policy's files must mean the same for every run.
    shared = replace(find_predecessors(submission, home), layers=resolved.layers, group=group, copy=True)
    numbered = [_number(shared, number) for number in range(1, (submission.copies or 0) + 1)]
    copies = [create_copy(project, resolved, settings)]
    try:
        for _ in numbered[1:]:
            copies.append(clone(copies[0], home))
        yield [replace(member, copy_root=str(copy.root)) for member, copy in zip(numbered, copies, strict=True)]
    finally:
        queued = {name_text(job.start.copy or "") for job in pending.read_all(home)}
        for copy in copies:
            with contextlib.suppress(UsageError):
                if str(copy.root) not in queued and not PrivateCopy.open(copy.root).record.runs:
                    copy.remove(home)


def _number(submission: Submission, number: int) -> Submission:
    member = replace(submission, copy_number=number, name=f"{submission.name or submission.group}-{number}")
    try:
        member.validate()
    except UsageError:
        if submission.name:
            raise
        return replace(member, name=None)  # Not every name of a group suits a run.
    return member
