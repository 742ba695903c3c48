"""Tell the host what a command writes in the folders that were granted to it, where an artifact or a metric may lie.

    granted ACTION PATH...   absolute real paths, each empty if it lies elsewhere
    granted expect PATH      a file in the workspace that may be an artifact or a metrics file is about to be made

The call waits, so that the host can watch the file from its first write.
"""

import os

from .paths import FolderEntry, WorkspacePaths, is_within, resolve_existing
from .wire import EventSender, LaunchPlan

MAX_EXPECTED = 2000  # As many as the host follows.


class GrantedWrites:
    def __init__(self, plan: LaunchPlan, events: EventSender) -> None:
        self._folders, self._workspace, self._events = plan.granted, WorkspacePaths(plan), events
        self._output_parts, self._expected = plan.output_parts, 0

    def report_write(self, action: bytes, proc_path: bytes) -> None:
        """Report a call that opens or truncates the file to which a path leads."""
        if self._folders and action != b"chmod":
            real = resolve_existing(proc_path)
            real = os.path.realpath(real) if os.path.islink(real) else real  # The open creates the link's target.
            self.report(action if os.access(real, os.F_OK) else b"create", [real])

    def report_create(self, path: bytes) -> None:
        """Report a new file in the workspace, if its name may match a declared output."""
        if path and self._expected < MAX_EXPECTED and any(part in path for part in self._output_parts):
            self._expected += 1
            self._events.send_and_wait(b"granted", b"expect", path)

    def report_entries(self, action: bytes, entries: list[FolderEntry | None]) -> None:
        """Report a call that links, removes or renames."""
        if self._folders and action in (b"link", b"remove", b"rename"):
            self.report(action, [os.path.join(*entry[:2]) if entry else b"" for entry in entries])

    def report(self, action: bytes, real: list[bytes]) -> None:
        if not self._folders:
            return
        paths = [
            path if is_within(path, self._folders) and not self._workspace.relative(path) else b"" for path in real
        ]
        if any(paths):
            self._events.send_and_wait(b"granted", action, *paths)
