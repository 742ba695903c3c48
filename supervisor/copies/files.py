"""Copy a workspace's files quickly, and choose what is too large to copy. No link is followed."""

import contextlib
import errno
import fcntl
import os
import shutil
import stat
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from .. import limits
from ..backends.copy_view import CODE
from ..gitignore import IGNORED_ANYWHERE, IGNORED_AT_ROOT
from ..tree.kept import FICLONE, copy_attributes, copy_file
from ..tree.workspace import WorkspaceDisk

ENVIRONMENT_MARKS = (b"pyvenv.cfg", b"conda-meta")
MAX_SHOWN_IN_FOLDER = 50  # With more, the folder is shown as a whole.
FILES_PER_WORKER = 1000
MAX_WORKERS = 8

Listing = dict[bytes, os.stat_result]


class Totals(NamedTuple):
    files: int = 0
    bytes: int = 0
    shown: int = 0
    has_code: bool = False


@dataclass
class CopyPlan:
    """What to do with each path below a folder."""

    folders: dict[bytes, tuple[os.stat_result, Listing]] = field(default_factory=dict)  # With the files to copy.
    shown_folders: list[bytes] = field(default_factory=list)
    large_files: Listing = field(default_factory=dict)
    object_folders: list[bytes] = field(default_factory=list)  # Of git. The copy borrows their objects.
    unreadable: list[bytes] = field(default_factory=list)

    def add(
        self, disk: WorkspaceDisk, folder: bytes, status: os.stat_result, left_out: Collection[bytes], in_git: bool
    ) -> Totals:
        """Plan a folder and all in it. Return what that would copy."""
        try:
            entries = disk.list_folder(folder)
        except OSError:
            self.unreadable.append(folder)
            return Totals()
        is_environment = os.path.basename(folder) in IGNORED_ANYWHERE or folder in IGNORED_AT_ROOT
        if folder and not in_git and (is_environment or any(mark in entries for mark in ENVIRONMENT_MARKS)):
            self.shown_folders.append(folder)
            return Totals(shown=1)
        marks = len(self.folders), len(self.shown_folders), len(self.large_files), len(self.object_folders)
        own: Listing = {}
        self.folders[folder] = status, own
        is_git_folder, prefix, totals = in_git and b"HEAD" in entries, folder + b"/" if folder else b"", []
        for name, found in entries.items():
            path = prefix + name
            if path in left_out or (in_git and name.endswith(b".lock")) or (is_git_folder and name == b"worktrees"):
                continue
            if not stat.S_ISDIR(found.st_mode):
                is_large = found.st_size > limits.MAX_COPIED_FILE_BYTES and not in_git
                (self.large_files if is_large else own)[path if is_large else name] = found
                totals += [Totals(shown=1)] * is_large
            elif is_git_folder and name in (b"objects", b"lfs"):
                (self.object_folders if name == b"objects" else self.shown_folders).append(path)
            else:
                totals.append(self.add(disk, path, found, left_out, in_git or name == b".git"))
        totals.append(
            Totals(len(own), sum(found.st_size for found in own.values()), 0, in_git or any(map(CODE.search, own)))
        )
        total = Totals(*map(sum, zip(*totals, strict=True)))  # type: ignore[arg-type]
        if not folder or in_git or len(self.object_folders) > marks[3] or not _is_too_large(total):
            return total
        while len(self.folders) > marks[0]:
            self.folders.popitem()
        while len(self.large_files) > marks[2]:
            self.large_files.popitem()
        self.shown_folders[marks[1] :] = [folder]
        return Totals(shown=1)


def _is_too_large(total: Totals) -> bool:
    is_data = total.files > limits.MAX_PRIVATE_DATA_FILES or total.bytes > limits.MAX_PRIVATE_DATA_BYTES
    return total.bytes > limits.MAX_PRIVATE_FOLDER_BYTES or (
        not total.has_code and (is_data or total.shown > MAX_SHOWN_IN_FOLDER)
    )


def copy_tree(source: Path, target: Path, left_out: Collection[bytes] = (), *, is_git: bool = False) -> CopyPlan:
    """Copy a folder into `target`, with modes and times. Return the plan, which lists what is left to show."""
    with contextlib.closing(WorkspaceDisk(source)) as disk:
        plan = CopyPlan()
        plan.add(disk, b"", source.stat(), left_out, is_git)
        by_size = sorted(plan.large_files, key=lambda path: -plan.large_files[path].st_size)
        for path in by_size[limits.MAX_MOUNTED_FILES :]:
            plan.folders[os.path.dirname(path)][1][os.path.basename(path)] = plan.large_files.pop(path)
        if (
            sum(status.st_size for _, own in plan.folders.values() for status in own.values())
            > shutil.disk_usage(target).free
        ):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        root = os.fsencode(target) + b"/"
        for folder in plan.folders:
            os.makedirs(root + folder, exist_ok=True)
        for path in list(plan.large_files):
            if _reflink(disk, path, root + path):
                del plan.large_files[path]
        files = [(folder, name) for folder, (_, own) in plan.folders.items() for name in own]
        plan.unreadable += _in_workers(files, lambda part: _copy_files(disk, part, plan, root))
    for folder, (status, _) in plan.folders.items():
        os.chmod(root + folder, stat.S_IMODE(status.st_mode) | stat.S_IRWXU)
    return plan


def _reflink(disk: WorkspaceDisk, path: bytes, target: bytes) -> bool:
    try:
        with open(disk.open(path), "rb", 0) as source, open(target, "xb", 0) as copy:
            fcntl.ioctl(copy, FICLONE, source.fileno())
            copy_attributes(os.fstat(source.fileno()), copy.fileno())
    except OSError:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(target)
        return False
    return True


def _copy_files(disk: WorkspaceDisk, files: list[tuple[bytes, bytes]], plan: CopyPlan, root: bytes) -> list[bytes]:
    """Copy these files, each given by its folder and name. Return those that may not be read."""
    unreadable, opened = [], None
    with contextlib.ExitStack() as stack:
        for folder, name in files:
            try:
                if folder != opened:
                    stack.close()
                    opened = None
                    stack.callback(os.close, old := disk.open(folder or b".", os.O_PATH | os.O_DIRECTORY))
                    stack.callback(os.close, new := os.open(root + folder, os.O_PATH | os.O_DIRECTORY))
                    opened = folder
                status = plan.folders[folder][1][name]
                if stat.S_ISLNK(status.st_mode):
                    os.symlink(os.readlink(name, dir_fd=old), name, dir_fd=new)
                    os.utime(name, ns=(status.st_atime_ns, status.st_mtime_ns), dir_fd=new, follow_symlinks=False)
                elif stat.S_ISREG(status.st_mode):
                    source = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=old)
                    try:
                        with open(
                            os.open(name, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW, 0o600, dir_fd=new),
                            "wb",
                            0,
                        ) as copy:
                            copy_file(source, copy.fileno())
                    finally:
                        os.close(source)
            except (FileNotFoundError, FileExistsError):
                continue
            except PermissionError:
                unreadable.append(os.path.join(folder, name))
    return unreadable


def _in_workers(
    files: list[tuple[bytes, bytes]], work: Callable[[list[tuple[bytes, bytes]]], list[bytes]]
) -> list[bytes]:
    """Share the files among forked processes, and join their results. Threads would wait for each other's lock."""
    count = max(1, min(len(os.sched_getaffinity(0)), MAX_WORKERS, len(files) // FILES_PER_WORKER))
    parts = [files[len(files) * number // count : len(files) * (number + 1) // count] for number in range(count)]
    children = []
    for part in parts[1:]:
        if (pid := os.fork()) == 0:
            try:
                os._exit(bool(work(part)))
            finally:
                os._exit(1)
        children.append((pid, part))
    try:
        unreadable = work(parts[0])
    finally:
        failed = [part for pid, part in children if os.waitpid(pid, 0)[1]]
    for part in failed:  # Once more here, where the error can be told.
        unreadable += work(part)
    return unreadable
