"""Resolve a traced process's paths and descriptors to paths relative to the workspace."""

import errno
import os
import stat

from .wire import LaunchPlan

AT_FDCWD = -100 & 0xFFFFFFFF
# The tracee's own call will fail in the same way, so there is nothing to observe.
NOT_FOUND_ERRORS = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP)
# If the tracer opened these paths as they are, it would get its own descriptors and not the tracee's.
SELF_PATHS = {
    b"/proc/self/": b"",
    b"/proc/thread-self/": b"",
    b"/dev/fd/": b"fd/",
    b"/dev/stdin": b"fd/0",
    b"/dev/stdout": b"fd/1",
    b"/dev/stderr": b"fd/2",
}
SELF_PREFIXES = tuple(SELF_PATHS)
OUTER_GIT = b".git/@common/"  # The name under which a git folder outside the workspace counts as part of it.

FolderEntry = tuple[bytes, bytes, bool]  # The real parent folder, a name, and whether that name exists.


def tracee_path(tid: int, dirfd: int, path: bytes) -> bytes:
    """Return a path through /proc that resolves for the tracer as `path` resolves for the tracee."""
    if path[:1] != b"/":
        dirfd &= 0xFFFFFFFF
        base = b"/proc/%d/cwd" % tid if dirfd == AT_FDCWD else b"/proc/%d/fd/%d" % (tid, dirfd)
        return base + b"/" + path if path else base
    if path.startswith(SELF_PREFIXES):
        prefix = next(prefix for prefix in SELF_PATHS if path.startswith(prefix))
        return b"/proc/%d/%s%s" % (tid, SELF_PATHS[prefix], path[len(prefix) :])
    return b"/proc/%d/root%s" % (tid, path)


def is_within(path: bytes, folders: list[bytes]) -> bool:
    return (path + b"/").startswith(tuple([folder + b"/" for folder in folders]))


def may_be_ref(path: bytes) -> bool:
    """Return whether a relative path is in a git folder, and is neither an object nor a lock file."""
    return b"/.git/" in b"/" + path and b"/objects/" not in path and not path.endswith(b".lock")


def resolve_existing(proc_path: bytes) -> bytes:
    """Resolve the part of a path that exists to its real path, and append the missing part."""
    missing = b""
    while (fd := open_path(proc_path)) is None:
        proc_path, _, name = proc_path.rpartition(b"/")
        missing = b"/" + name + missing
    try:
        return os.path.normpath(os.readlink(b"/proc/self/fd/%d" % fd).rstrip(b"/") + missing)
    finally:
        os.close(fd)


class WorkspacePaths:
    """Converts to workspace-relative paths. A method returns b"" for a path outside, and raises OSError if unsure."""

    def __init__(self, plan: LaunchPlan) -> None:
        self._root = plan.workspace.rstrip(b"/") + b"/"
        self._git, self._original = (folder and folder + b"/" for folder in (plan.git_folder, plan.original))

    def relative(self, real: bytes) -> bytes:
        if real.startswith(self._root):
            path = real[len(self._root) :]
            return b"" if self._git and path.startswith(OUTER_GIT) else path
        if self._original and real.startswith(self._original):
            return real[len(self._original) :]
        return OUTER_GIT + real[len(self._git) :] if self._git and real.startswith(self._git) else b""

    def from_descriptor(self, tid: int, fd: int) -> bytes:
        try:
            return self.relative(os.readlink(b"/proc/%d/fd/%d" % (tid, fd)))
        except FileNotFoundError:
            return b""

    def from_proc_path(self, proc_path: bytes, *, folders: bool = False) -> bytes | None:
        """Return the relative path of the file at `proc_path`, following symlinks, or None if it does not exist.

        A file outside that has several hard links is returned as `/INODE`, since another link may be inside.
        """
        fd = open_path(proc_path)
        if fd is None:
            return None
        try:
            status = os.fstat(fd)
            if not (stat.S_ISREG(status.st_mode) or (folders and stat.S_ISDIR(status.st_mode))):
                return b""
            path = self.relative(os.readlink(b"/proc/self/fd/%d" % fd))
        finally:
            os.close(fd)
        if not path and status.st_nlink > 1 and stat.S_ISREG(status.st_mode):
            return b"/%d" % status.st_ino
        return path

    def from_entry(self, entry: FolderEntry | None) -> bytes:
        """Return the relative path of a folder entry, whether or not it exists."""
        return b"" if entry is None or entry[1] in (b".", b"..") else self.relative(entry[0] + b"/" + entry[1])


def lookup_entry(proc_path: bytes) -> FolderEntry | None:
    """Return a path's real parent folder, its last name and whether it exists, or None if the folder is missing."""
    folder, _, name = proc_path.rstrip(b"/").rpartition(b"/")
    if folder.endswith(b"/cwd") and folder.count(b"/") == 3:
        return os.readlink(folder), name, os.access(proc_path, os.F_OK, follow_symlinks=False)
    fd = open_path(folder)
    if fd is None:
        return None
    try:
        return os.readlink(b"/proc/self/fd/%d" % fd), name, os.access(name, os.F_OK, dir_fd=fd, follow_symlinks=False)
    finally:
        os.close(fd)


def open_path(path: bytes, flags: int = 0) -> int | None:
    """Open a path with O_PATH, or return None if the tracee's own lookup of it would fail too."""
    try:
        return os.open(path, os.O_PATH | flags)
    except OSError as error:
        if error.errno in NOT_FOUND_ERRORS:
            return None
        # EACCES means that the tracee cannot enter the folder either, or that we cannot inspect the tracee.
        # In the second case, readlink raises.
        if error.errno == errno.EACCES and os.readlink(b"/".join([*path.split(b"/", 3)[:3], b"root"])):
            return None
        raise
