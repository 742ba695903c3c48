"""Requests and model calls, as entries. They are noted on the gateway's thread, and written on the recorder's."""

import time
from collections import OrderedDict, deque
from collections.abc import Callable
from typing import TYPE_CHECKING

from .. import maxima
from ..gateway.notes import Note, Request
from ..journal.values import plain
from ..journal.writer import Journal
from ..policy.secrets import Mask
from ..store.writer import StoreWriter
from .calls import Calls
from .direct import Direct

if TYPE_CHECKING:
    from ..backends.sandbox import Sandbox

REMEMBERED_SOCKETS = 65536


class Traffic:
    def __init__(self, journal: Journal, store: StoreWriter, mask: Mask, gap: Callable[[str, str], None]) -> None:
        self._journal = journal
        self._mask = mask
        self._gap = gap
        self._noted: deque[tuple[int, Note]] = deque()
        self._commands: OrderedDict[int | None, int | None] = OrderedDict()  # By the inode of the socket.
        self._tried: set[tuple[int | None, str, int]] = set()
        self._requests = self._heard_up_to = self._last_batch = 0
        self.calls = Calls(journal, store, mask, gap)
        self.direct = Direct()

    def note(self, note: Note) -> None:
        """From any thread, while an agent is observed."""
        self._noted.append((time.time_ns(), note))

    def note_by_check(self, note: Note) -> None:
        """From any thread, since nobody follows a check's commands."""
        if isinstance(note, Request):
            self._write_request(note._replace(by_check=True), None, None)

    def connected(self, sandbox: "Sandbox", command: int | None, socket_inode: bytes, in_hex: bytes) -> None:
        """As sandbox/connections.py tells it."""
        if inode := int(socket_inode):
            self._commands[inode] = command
            if len(self._commands) > REMEMBERED_SOCKETS:
                self._commands.popitem(last=False)
        request = self.direct.request(sandbox, inode, bytes.fromhex(in_hex.decode()))
        if request and (command, request.host, request.port) not in self._tried:
            if self._requests <= maxima.NETWORK_REQUESTS:
                self._tried.add((command, request.host, request.port))
            self._write_request(request, command, None)

    def after_batch(self, sandbox: "Sandbox") -> None:
        """A batch of the tracer's events holds all that happened before the end of the batch before it."""
        self._heard_up_to = self._last_batch
        self.write(sandbox)
        self._last_batch = time.time_ns()

    def write(self, sandbox: "Sandbox", until: int | None = None, *, patiently: bool = True) -> None:
        """What was noted up to that time, so that a call stands before the command that its reply asked for."""
        while self._noted and (until is None or self._noted[0][0] <= until):
            when, note = self._noted[0]
            if patiently and note.inode not in self._commands and when > self._heard_up_to:
                return  # The tracer's word of its socket may still be in the pipe.
            self._noted.popleft()
            command = self._commands.get(note.inode)
            if isinstance(note, Request):
                self._write_request(note, command, when)
            else:
                self.calls.write(note, command, sandbox.world, when)

    def _write_request(self, request: Request, command: int | None, when: int | None) -> None:
        self._requests += 1
        if self._requests <= maxima.NETWORK_REQUESTS:
            data = {key: value for key, value in request._asdict().items() if key != "inode" and value is not None}
            self._journal.append("network.request", plain(self._mask.within(data)) | {"command": command}, when)
        elif self._requests == maxima.NETWORK_REQUESTS + 1:
            self._gap("network", f"only the first {maxima.NETWORK_REQUESTS:,} network requests were journalled")
