"""Gives a queued job the files that it was submitted with, in a private copy if any have been edited since."""

import os
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from typing import TYPE_CHECKING

from msgspec import UNSET

from ..errors import UsageError
from ..fs import is_within
from ..journal.entries import SubmittedFiles
from ..journal.values import to_journal_value
from ..runs.lookup import first_entry
from ..store.reader import ContentMissing, Store
from .job_copy import applying_marker, first_names
from .recovery import seal_dead_runs
from .session import Run
from .wait import wait_until_ended

if TYPE_CHECKING:
    from ..replay.checkout import Content

NOT_STORED = "a file is not stored if it is larger than record.keep, is an input, or exceeds record.budget"
READ_ONLY = (
    "this host has no overlay file system, so large folders are not copied: the job sees their current files, read-only"
)


@contextmanager
def use_submitted_files(run: Run) -> Iterator[None]:
    """Have a job work on its submitted files in the block. Enter it only when the job has stopped waiting."""
    had_copy = run.request.copy is not None
    if not had_copy:
        _wait_for_applies(run)
    if manifest := run.request.submission.manifest:
        with closing(run.recorder.open_store()) as store:
            if entry := _undo_edits(run, manifest, store):
                run.journal.append(entry)
                run.journal.sync()
        run.request = run.request.with_program()
    try:
        yield
    finally:
        if run.request.copy and not had_copy:
            with suppress(OSError):
                applying_marker(run.id, run.request.home).touch()


def _wait_for_applies(run: Run) -> None:
    """Wait for jobs that have ended in a copy of this workspace. They free their holds before it has their work."""
    home, workspace = run.request.home, to_journal_value(run.request.project)
    if run.request.queued:
        seal_dead_runs(home)
    for other in (other for other in home.local_unsealed_ids() if applying_marker(other, home).exists()):
        if (start := first_entry(home.run(other))) and start.data.workspace == workspace:
            wait_until_ended(home.run(other), home, run.check_cancelled)


def _undo_edits(run: Run, manifest: str, store: Store) -> SubmittedFiles | None:
    from ..copies.edits import find_outside_edits  # Only jobs pay for these imports.
    from ..copies.submitted import SubmittedTree

    request = run.request
    try:
        tree = SubmittedTree.read(manifest, store)
    except ContentMissing:
        return SubmittedFiles([], 0, [], 0, "the store has lost the list of the submitted files")
    edits = find_outside_edits(tree, run.recorder.index, store, request.home, run.id, run.check_cancelled)
    hidden = [path for path in request.confinement.hidden if request.project in path.parents]
    edits = {path: edits[path] for path in sorted(edits) if not is_within(request.project / os.fsdecode(path), hidden)}
    if not edits:
        return None
    available = {path: content for path, content in edits.items() if _is_available(content, store)}
    read_only = _move_to_copy(run, available, store) if available else []
    put_back = available.keys() - read_only
    changed, reasons = edits.keys() - put_back, [NOT_STORED] * (available != edits) + [READ_ONLY] * bool(read_only)
    entry = SubmittedFiles(*first_names(put_back), *first_names(changed), "; ".join(reasons) or None)
    if view := run.request.confinement.copy:
        entry.copy = to_journal_value(view.root)
        entry.read_only = first_names([path for path in view.read_only if view.shown[path][0].is_dir()])[0] or UNSET
    if run.request.workspace != request.project:
        entry.worked_in = to_journal_value(run.request.workspace)
    return entry


def _is_available(content: "Content", store: Store) -> bool:
    try:
        if content.sha256:
            content.verify(store)
    except ContentMissing:
        return False
    return content.sha256 is not None


def _move_to_copy(run: Run, contents: Mapping[bytes, "Content"], store: Store) -> list[bytes]:
    """Have the run work in a new copy with these files. Return those that the copy cannot take."""
    from ..copies.private import PrivateCopy
    from ..copies.submitted import put_back

    request, recorder = run.request, run.recorder
    run.store.publish()
    recorder.index.save_cache()  # The copy shows the large files, which then need no second reading.
    copy = PrivateCopy.create(request.confinement, request.home)
    try:
        run.request = request.in_copy(copy)
        run.attach_copy()
        assert run.request.confinement.copy is not None
        read_only = put_back(contents, run.request.confinement.copy, store)
        run.recorder = run.create_recorder()
    except BaseException as error:
        run.request = request
        copy.remove(request.home)
        if isinstance(error, OSError):
            raise UsageError(
                f"files were edited while the job waited, and the submitted ones cannot be put into {copy.root}: "
                f"{error.strerror}",
                hint=f"To run it on the files as they are now: supervisor retry {run.id}",
            ) from None
        raise
    return read_only
