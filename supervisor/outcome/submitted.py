"""What edits made after a run's submission mean for its facts and its summary."""

from collections.abc import Iterator

from msgspec import UNSET, structs

from .. import text
from ..gitignore import Patterns
from ..journal.entries import Entry, JobApply, RunStart, SubmittedFiles
from ..journal.values import Name, from_name, name_text

POLICY_FILE = "supervisor.toml"
MAX_NAMES = 4


def is_policy_file(start: RunStart, path: Name) -> bool:
    """Whether this is the workspace's supervisor.toml, or a file that the run was given with --policy."""
    return path == POLICY_FILE or Patterns(map(name_text, start.policy_files or ())).match(from_name(path))


def with_job_copy(start: Entry[RunStart], data: SubmittedFiles | JobApply) -> Entry[RunStart]:
    """Return a job's start with the copy that holds its work now. `run.start` is written before it has one."""
    if isinstance(data, JobApply):
        changed = structs.replace(start.data, copy=UNSET if data.whole else start.data.copy)
    else:
        changed = structs.replace(start.data, copy=data.copy, worked_in=data.worked_in)
    return structs.replace(start, data=changed)


def submitted_rows(
    files: SubmittedFiles | None, apply: JobApply | None, run: str, *, has_failed: bool
) -> Iterator[tuple[str, str]]:
    if files and files.put_back:
        names, versions = _join(files.put_back, files.put_back_count), "version" + "s" * (files.put_back_count > 1)
        yield "edited", f"{names} changed while the job waited, so it ran on a copy with the submitted {versions}"
    if files and files.changed:
        names, versions = _join(files.changed, files.changed_count), "version" + "s" * (files.changed_count > 1)
        yield "edited", f"{names} changed while the job waited, and it did NOT get the submitted {versions}:"
        yield "", name_text(files.why or "")
    elif files and not files.put_back:
        yield (
            "edited",
            (
                "edits made while the job waited could not be detected, so it used the files as "
                f"they were when it started: {name_text(files.why or '')}"
            ),
        )
    if files and files.read_only and has_failed:
        names = _join(files.read_only, len(files.read_only))
        yield "", f"these were read-only in the job's copy, because this host cannot mount overlays: {names}"
        yield "", f"if the job must write there, run it on the files as they are now: supervisor retry {run}"
    if apply is None:
        return
    applied = _join(apply.applied, apply.applied_count)
    if apply.whole:
        yield (
            "applied",
            f"all its changes were copied to your folder: {applied}"
            if applied
            else "nothing: the job changed no files",
        )
        return
    yield "applied", f"only these files were copied to your folder: {applied}" if applied else "nothing"
    conflicts = f": {_join(apply.conflicts, apply.conflicts_count)}" if apply.conflicts else ""
    yield "left", f"its other changes were left in the copy, because {name_text(apply.why or '')}{conflicts}"


def _join(paths: list[Name], count: int) -> str:
    names = [text.shorten(name_text(path), 60) for path in paths[:MAX_NAMES]]
    return ", ".join(names) + f" and {count - len(names):,} more" * (count > len(names))
