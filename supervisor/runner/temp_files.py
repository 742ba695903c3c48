"""Keep what the agent left in /tmp and $TMPDIR with its run, except for tools' caches and small scratch files.

Each attempt's temp folders outlast its sandbox, retained by a link in the run's folder. When the holds are free, their
files are gathered on the same disk, and then moved to the run's `tmp`. Until then `tmp` is a link to them, so a kill
at any point loses nothing, and crash recovery continues from there.
"""

import contextlib
import errno
import heapq
import os
import re
import shutil
import stat
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from .. import limits, text
from ..backends.scratch import KEPT, is_retained
from ..console import ProgressBar, notice
from ..fs import open_regular, remove_tree, scan_folder, sync_disk, sync_folder
from ..journal.entries import TempFile, TempKept, masked
from ..journal.values import to_journal_value
from ..state_dir import RunFolder

if TYPE_CHECKING:
    from .session import Run

# Ours, in $TMPDIR.
OWN_FILES = FEEDBACK_FILE, INSTRUCTIONS_FILE, GIVE_UP_FILE = "feedback.txt", "supervisor.txt", "supervisor-give-up.txt"
LINK_PREFIX = ".temp-"
COPY_BYTES = 8 * limits.MIB
SPARE_BYTES = limits.GIB  # A copy leaves this much room on the state folder's disk, or as much as it takes if less.

# What tools make for themselves and can make again. It is dropped at any size.
TOOL_FILES = r"""(?x)
    pytest-of-.+ | go-(build|link-)\d+ | __pycache__ | pymp-\w{8} | uv-\w+\.lock
  | pip-(build-env|build-tracker|ephem-wheel-cache|install|metadata|modern-metadata|req-build|unpack|wheel)-\w{8}
  | cc\w{6}\.(o|s|c|i|ii|ld|le|res|ltrans\d*\.\w+|cdtor\.\w) | tmpxft_[0-9a-f]{8}_.+ | rustc[0-9A-Za-z]{6}
  | node-compile-cache | v8-compile-cache(-.+)? | jest_[0-9a-z]{1,6} | tsx-\d+ | npm-\d+-\w{8} | yarn--\d+-[\d.]+
  | hsperfdata_.+ | torchinductor_.+ | __autograph_generated_file.+ | ompi\..+\.\d+ | \.(X11|ICE)-unix
"""
# Names that nobody chose, or that say that the file does not matter. These are dropped if they are small.
SCRATCH_NAMES = r"""(?xi)
    tmp\w{8}(\.\w+)? | tmp\.\w{10} | \.tmp\w{6} | tmp-\d+-\w+ | sh-thd\.\w+ | claude-(\d+|\w+-cwd) | torchelastic_\w+
  | (tmp|temp|scratch|junk|test|probe|foo|bar|\w)\d*(\.\w+)? | scratch[-_.].+ | .+\.(tmp|temp|lock|pid|swp)
"""
# Unless the name, or one inside the folder, suggests a result.
RESULT_NAMES = r"""(?xi)
    result | metric | report | score | model | weights | checkpoint | ckpt
  | \.(pt|pth|safetensors|npy|npz|pkl|parquet|csv|png|pdf|patch|diff)$
"""


def prepare_attempt(folder: RunFolder, number: int) -> Path:
    """Free the room that the last attempt's scratch takes, and return the link that retains this attempt's folders."""
    if scratch := _retained(folder).get(number - 1):
        _remove_scratch(scratch)
    return folder.path / f"{LINK_PREFIX}{number}"


def record_temp_files(run: "Run") -> None:
    """Keep a run's temp files, and journal them if there are any."""
    if kept := keep_temp_files(run.folder, lambda: run.signals.stop is not None):
        run.journal.append(masked(kept, run.request.environment.mask.mask_nested))


def keep_temp_files(folder: RunFolder, in_a_hurry: Callable[[], bool]) -> TempKept | None:
    """Move the files that are worth keeping to the run's `tmp`, and describe them. No sandbox may still be running."""
    try:
        _gather(folder)
    except OSError as error:
        places = ", ".join(map(str, _retained(folder).values()))
        notice(f"cannot keep the agent's temp files with the run ({error.strerror}). They are still in {places}")
    draft, why = folder.path / ".tmp", None
    try:
        if folder.tmp.is_symlink() and folder.tmp.exists():
            _move(folder.tmp.readlink(), draft, folder.tmp, in_a_hurry)
        elif draft.exists() and not folder.tmp.exists():
            _replace_link(folder.tmp, draft)
    except OSError as error:
        why = error.strerror
    if not folder.tmp.exists():
        return None
    top = folder.tmp.resolve()
    files = [(status.st_size, path) for path, status in _walk(top) if stat.S_ISREG(status.st_mode)]
    largest = heapq.nlargest(limits.MAX_NAMED_TEMP_FILES, files)
    return TempKept(
        files=len(files),
        size=min(sum(size for size, _ in files), limits.MAX_SIZE_BYTES),
        largest=[
            TempFile(to_journal_value(path.relative_to(top)), min(size, limits.MAX_SIZE_BYTES))
            for size, path in largest
        ],
        left_in=to_journal_value(top) if folder.tmp.is_symlink() else None,
        why=why,
    )


def _retained(folder: RunFolder) -> dict[int, Path]:
    """Return the temp folders of a run that still exist on this host, by attempt."""
    links = (entry for entry in scan_folder(folder.path) if entry.name.startswith(LINK_PREFIX))
    found = {int(link.name.removeprefix(LINK_PREFIX)): Path(os.readlink(link)) for link in links}
    return {number: path for number, path in found.items() if is_retained(path)}


def _gather(folder: RunFolder) -> None:
    """Rename the files of all attempts into one folder on their disk. Earlier attempts get a subfolder each."""
    attempts = _retained(folder)
    for number, scratch in sorted(attempts.items()):
        gathered = scratch.parent / KEPT / folder.path.name / "tmp"
        target = gathered if number == max(attempts) else gathered / f"attempt-{number}"
        for path in _remove_scratch(scratch):
            target.mkdir(parents=True, exist_ok=True)
            if not folder.tmp.is_symlink():
                folder.tmp.symlink_to(gathered)
            name, copies = path.name, 1
            while os.path.lexists(target / name):  # /tmp and $TMPDIR may both have it.
                name = f"{path.name[:60]}.{(copies := copies + 1)}"
            path.rename(target / name)
        remove_tree(scratch)
        (folder.path / f"{LINK_PREFIX}{number}").unlink()


def _remove_scratch(scratch: Path) -> list[Path]:
    """Remove what is not worth keeping from a sandbox's temp folders, and return the entries that are left."""
    kept, unwanted, small = [], [], {}
    for top in (scratch / "tmp", scratch / "t"):
        for path in _list(top):
            if (top.name == "t" and path.name in OWN_FILES) or re.fullmatch(TOOL_FILES, path.name):
                unwanted.append(path)
            elif path.is_symlink():
                kept.append(path)  # Such as `latest`, for a checkpoint beside it.
            elif not (size := _size(path)):
                unwanted.append(path)  # This includes the sandbox's mount points.
            elif size <= limits.MAX_SCRATCH_ENTRY_BYTES and _looks_like_scratch(path):
                small[path] = size
            else:
                kept.append(path)
    (kept if sum(small.values()) > limits.MAX_SCRATCH_BYTES else unwanted).extend(small)
    for path in unwanted:
        with contextlib.suppress(OSError):
            (remove_tree if stat.S_ISDIR(path.lstat().st_mode) else os.unlink)(path)
    return [] if all(path.is_symlink() for path in kept) else kept


def _looks_like_scratch(top: Path) -> bool:
    names = (path.name for path, _ in _walk(top))
    return bool(re.fullmatch(SCRATCH_NAMES, top.name)) and not any(re.search(RESULT_NAMES, name) for name in names)


def _list(folder: Path) -> list[Path]:
    """List a folder, first giving us back the access that the agent may have taken away. Raises OSError."""
    try:
        mode = folder.lstat().st_mode
    except FileNotFoundError:
        return []
    if not stat.S_ISDIR(mode):
        return []
    if mode & 0o700 != 0o700:
        folder.chmod(mode | 0o700)
    return sorted(folder.iterdir())


def _walk(top: Path, on_error: Callable[[OSError], None] = lambda _: None) -> Iterator[tuple[Path, os.stat_result]]:
    """Yield a path and all below it, parents first. Links are not followed."""
    pending = [top]
    while pending:
        try:
            status = (path := pending.pop()).lstat()
            yield path, status
            pending += _list(path) if stat.S_ISDIR(status.st_mode) else ()
        except OSError as error:
            on_error(error)


def _size(top: Path) -> int:
    """Return the bytes in the files at and below a path. What cannot be measured counts as large."""
    errors: list[OSError] = []
    size = 0
    for path, status in _walk(top, errors.append):
        if stat.S_ISREG(status.st_mode):
            size += status.st_size
            # A file with a second name may be the user's own, and stays as it is.
            if not status.st_mode & stat.S_IRUSR and status.st_nlink == 1:
                with contextlib.suppress(OSError):
                    path.chmod(status.st_mode | stat.S_IRUSR)
    # A container's engine makes mount points that we may not change, and they are empty.
    return size + limits.MAX_SCRATCH_BYTES * any(error.errno == errno.ENAMETOOLONG for error in errors)


def _move(source: Path, draft: Path, link: Path, in_a_hurry: Callable[[], bool]) -> None:
    """Replace a link with the folder that it leads to. On OSError, both are left as they were."""
    remove_tree(draft)
    try:
        source.rename(draft)
    except OSError:
        try:
            _copy_tree(source, draft, in_a_hurry)
        except OSError:
            remove_tree(draft)
            raise
    _replace_link(link, draft)
    remove_tree(source.parent)


def _replace_link(link: Path, folder: Path) -> None:
    link.unlink(missing_ok=True)
    folder.rename(link)
    sync_folder(link.parent)


def _copy_tree(source: Path, target: Path, in_a_hurry: Callable[[], bool]) -> None:
    """Copy the folders, files and links of a tree durably, or raise OSError. Sockets and FIFOs are left out."""
    errors: list[OSError] = []
    entries = list(_walk(source, errors.append))
    if errors:
        raise errors[0]
    total, free = sum(status.st_size for _, status in entries), shutil.disk_usage(target.parent).free
    if total + min(total, SPARE_BYTES) > free:
        raise OSError(errno.ENOSPC, f"its disk has only {text.size(free)} free")
    done, deadline = 0, float("inf")
    with contextlib.closing(ProgressBar("keeping the temp files")) as progress:
        for number, (path, status) in enumerate(entries):
            for count in _copy_entry(path, status, target / path.relative_to(source)):
                progress.update(number, len(entries), done := done + count, total)
                if in_a_hurry():
                    deadline = min(deadline, time.monotonic() + limits.MAX_HURRIED_COPY_SECONDS)
                if time.monotonic() > deadline:
                    raise OSError(errno.ETIME, "the run was stopped, and copying took too long")
    sync_disk(target)


def _copy_entry(source: Path, status: os.stat_result, target: Path) -> Iterator[int]:
    """Copy one folder, link or file, and yield the size of each block."""
    if stat.S_ISDIR(status.st_mode):
        target.mkdir()
    elif stat.S_ISLNK(status.st_mode):
        target.symlink_to(os.readlink(source))
    elif stat.S_ISREG(status.st_mode):
        with open(open_regular(source, follow=False), "rb") as reader, open(target, "xb") as writer:
            while block := reader.read(COPY_BYTES):
                writer.write(block)
                if len(block) == COPY_BYTES:
                    os.fdatasync(writer.fileno())  # As we go, so that a stop never waits for gigabytes.
                yield len(block)
        target.chmod(status.st_mode & 0o777)
        os.utime(target, ns=(status.st_atime_ns, status.st_mtime_ns))
