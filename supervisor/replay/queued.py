"""What queued jobs will need when they start: their submitted files, and the records of who has changed them."""

import contextlib
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from ..fs import scan_folder
from ..journal.entries import RunStart
from ..journal.values import from_name, loads, name_text, parse_timestamp
from ..outcome.facts import MALFORMED
from ..runs.lookup import first_entry
from ..runs.pending import PendingJob
from ..state_dir import RunFolder, StateDir
from ..store.reader import ContentMissing, Store

CLOCK_SLACK_SECONDS = 120  # Between this host and the server of a shared state folder.
_DIGEST = re.compile(rb'"([0-9a-f]{64})"')


def _manifest(job: PendingJob) -> str:
    return (job.start.queued and job.start.queued.manifest) or ""


def submitted_objects(jobs: Sequence[PendingJob], store: Store) -> set[bytes]:
    """Return the digests of the jobs' manifests, and of the files in them."""
    digests = set()
    for manifest in filter(None, set(map(_manifest, jobs))):
        with contextlib.suppress(ContentMissing):
            digests |= {manifest.encode(), *_DIGEST.findall(store.read(manifest))}
    return {bytes.fromhex(digest.decode()) for digest in digests}


def consulted_records(jobs: Sequence[PendingJob], home: StateDir) -> set[RunFolder]:
    """Return the runs and undos without whose journals a job would take their changes for edits from outside."""
    oldest: dict[str, str] = {}
    for job in sorted(filter(_manifest, jobs), key=lambda job: job.since):
        oldest.setdefault(name_text(job.start.workspace), job.since)
    return {
        folder
        for workspace, since in oldest.items()
        for folder, _, written in records_since(since, Path(workspace), home)
        if written >= parse_timestamp(since)
    }


def runs_in_copies(home: StateDir) -> set[RunFolder]:
    """Return the runs whose work is still in a private copy. `run.start` does not name one that a job got later."""
    runs = set()
    for copy in scan_folder(home.copies):
        with contextlib.suppress(OSError, *MALFORMED):
            runs.update(loads(Path(copy.path, "copy.json").read_bytes())["runs"])
    return set(map(home.run, runs))


def records_since(since: str, workspace: Path, home: StateDir) -> Iterator[tuple[RunFolder, RunStart, float]]:
    """Yield each run and undo that may have changed a workspace after a time, and when its journal was last written."""
    earliest = parse_timestamp(since) - CLOCK_SLACK_SECONDS
    for item in (*scan_folder(home.runs), *scan_folder(home.undos)):
        folder = RunFolder(Path(item.path))
        with contextlib.suppress(OSError):
            if (written := folder.journal.stat().st_mtime) >= earliest and (start := first_entry(folder)):
                theirs = Path(os.fsdecode(from_name(start.data.workspace)))
                if theirs.is_relative_to(workspace) or workspace.is_relative_to(theirs):
                    yield folder, start.data, written
