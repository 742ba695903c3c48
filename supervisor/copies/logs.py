"""Tell a log that is still being written from a file that someone has edited."""

import contextlib
import os
import re
import stat
from hashlib import sha256
from pathlib import Path

from ..replay.checkout import Content
from ..tree.disk import HASH_BLOCK_BYTES, SafeDisk

LOG_NAME = re.compile(rb"(?:\A|/)(?:logs?(?:/|\.txt\Z|\Z)|events\.out\.tfevents\.)|\.(?:log|out|err)\Z")


def open_for_writing(workspace: Path) -> set[bytes]:
    """Return the workspace's files that a process of this host has open for writing, as far as /proc shows them."""
    prefix, found = os.fsencode(workspace) + b"/", set()
    for pid in filter(bytes.isdigit, os.listdir(b"/proc")):
        with contextlib.suppress(OSError):
            for entry in [b"/proc/%s/fd/%s" % (pid, fd) for fd in os.listdir(b"/proc/%s/fd" % pid)]:
                with contextlib.suppress(OSError):
                    path = os.readlink(entry)
                    # The link's own mode shows its access. A private copy has other files under the same paths.
                    is_written = path.startswith(prefix) and os.lstat(entry).st_mode & stat.S_IWUSR
                    if is_written and os.path.samefile(entry, path):
                        found.add(path.removeprefix(prefix))
    return found


def has_only_grown(disk: SafeDisk, path: bytes, earlier: Content) -> bool:
    """Whether a file is longer than an earlier version, and still begins with it if that version was hashed."""
    with contextlib.suppress(OSError), open(disk.open(path), "rb", 0) as file:
        status, hasher = os.fstat(file.fileno()), sha256()
        if not stat.S_ISREG(status.st_mode) or status.st_size <= earlier.size:
            return False
        for offset in range(0, earlier.size if earlier.sha256 else 0, HASH_BLOCK_BYTES):
            hasher.update(file.read(min(HASH_BLOCK_BYTES, earlier.size - offset)))
        return earlier.sha256 in (None, hasher.hexdigest())
    return False
