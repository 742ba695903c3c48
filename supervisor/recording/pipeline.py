"""Find the files that supervisor's own output reaches through a pipeline, as in `supervisor run ... | tee out.txt`."""

import contextlib
import os
import stat
from collections.abc import Iterator
from pathlib import Path

from ..fs import scan_folder


def files_downstream() -> Iterator[str]:
    """Yield the files that are open for writing in the processes that read our output, directly or not."""
    readers: dict[str, list[str]] = {}
    for process in scan_folder(Path("/proc")):
        with contextlib.suppress(OSError):
            if process.name.isdigit() and (source := os.readlink(f"{process.path}/fd/0")).startswith("pipe:"):
                readers.setdefault(source, []).append(process.path)
    pending = ["/proc/self/fd/1", "/proc/self/fd/2"]
    while pending:
        with contextlib.suppress(OSError):
            target = os.readlink(entry := pending.pop())
            if os.lstat(entry).st_mode & stat.S_IWUSR:  # The link's own mode shows its access.
                pending += (fd.path for reader in readers.pop(target, ()) for fd in scan_folder(Path(reader, "fd")))
                yield from [target] * target.startswith("/")
