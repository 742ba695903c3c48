"""Requests and model calls, as entries. They are noted on the gateway's thread, and written on the recorder's."""

import socket
import time
from collections import OrderedDict, deque
from collections.abc import Callable
from typing import TYPE_CHECKING

from .. import maxima
from ..gateway.notes import Call, Note, Request
from ..journal.values import Json, plain
from ..journal.writer import Journal
from ..policy.hosts import as_address
from ..policy.secrets import Mask
from ..replay import replies
from ..store.writer import StoreWriter

if TYPE_CHECKING:
    from ..backends.sandbox import Sandbox
    from ..replay.bodies import Body, Recent

REMEMBERED_SOCKETS = 65536


class Traffic:
    def __init__(self, journal: Journal, store: StoreWriter, mask: Mask, gap: Callable[[str, str], None]) -> None:
        self._journal = journal
        self._store = store
        self._mask = mask
        self._gap = gap
        self._noted: deque[tuple[int, Note]] = deque()
        self._commands: OrderedDict[int | None, int | None] = OrderedDict()  # By the inode of the socket.
        self._direct: set[tuple[int | None, str, int]] = set()
        self._requests = self._heard_up_to = self._last_batch = 0
        self._recent: Recent | None = None
        self.doors: set[tuple[str, int]] = set()

    def note(self, note: Note) -> None:
        """From any thread, while an agent is observed."""
        self._noted.append((time.time_ns(), note))

    def note_unobserved(self, note: Note) -> None:
        """From any thread, for a sandbox whose commands nobody follows."""
        if isinstance(note, Request):
            self._write_request(note._replace(by_check=True), None, None)

    def connected(self, sandbox: "Sandbox", command: int | None, socket_inode: bytes, in_hex: bytes) -> None:
        """As sandbox/connections.py tells it."""
        inode, sockaddr = int(socket_inode), bytes.fromhex(in_hex.decode())
        self._commands[inode] = command
        if len(self._commands) > REMEMBERED_SOCKETS:
            self._commands.popitem(last=False)
        family, port = int.from_bytes(sockaddr[:2], "little"), int.from_bytes(sockaddr[2:4], "big")
        packed = sockaddr[4:8].ljust(4) if family == socket.AF_INET else sockaddr[8:24].ljust(16)
        address = as_address(socket.inet_ntop(family, packed))
        walled = sandbox.confinement.own_network and "network" not in sandbox.in_force.unguarded
        if address is None or (walled and (address.is_loopback or address.is_unspecified)):
            return
        host = str(address)
        if (host, port) not in self.doors and (command, host, port) not in self._direct:
            if self._requests <= maxima.NETWORK_REQUESTS:
                self._direct.add((command, host, port))
            why = "cannot be reached directly: the sandbox has a network of its own" if walled else None
            self._write_request(Request(host, port, "direct", inode, allowed=not walled, why=why), command, None)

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
                data = self._call_data(note) | {"command": command, "world": plain(sandbox.world)}
                self._journal.append("model.call", data, when)

    def _write_request(self, request: Request, command: int | None, when: int | None) -> None:
        self._requests += 1
        if self._requests <= maxima.NETWORK_REQUESTS:
            data = {key: value for key, value in request._asdict().items() if key != "inode" and value is not None}
            self._journal.append("network.request", plain(self._mask.within(data)) | {"command": command}, when)
        elif self._requests == maxima.NETWORK_REQUESTS + 1:
            self._gap("network", f"only the first {maxima.NETWORK_REQUESTS:,} network requests were journalled")

    def _call_data(self, call: Call) -> Json:
        asked, answered = replies.parse(call.request) or {}, call.reply.whole or {}
        request, response = self._keep(call)
        ended, error = call.ending()
        if call.overlong:
            self._gap("models", "a model's reply was too long to store whole")
        return {
            "model": self._label(asked.get("model") or answered.get("model")),
            "api": replies.api_of(call.path),
            "id": self._label(answered.get("id")),
            "upstream": call.upstream,
            "path": self._label(call.path),
            "request": request,
            "response": response,
            "bytes": len(call.request),
            "status": call.status,
            "ended": ended,
            "error": self._label(error),
            "usage": call.usage,
            "ms": round(1000 * call.seconds),
        }

    def _label(self, value: object) -> str | None:
        if not isinstance(value, str):
            return None
        return self._mask(value.encode(errors="replace")).decode(errors="replace")[: maxima.LABEL_TEXT_CHARACTERS]

    def _keep(self, call: Call) -> tuple[str | None, str | None]:
        from ..replay.bodies import Recent

        self._recent = self._recent or Recent()
        asked = self._mask(call.request)
        if request := self._put(asked, self._recent.base_for(asked)):
            self._recent.add(request)
        answered = self._mask(call.reply_to_store)
        response = self._put(answered, request) if answered else None
        return request and request.digest, response and response.digest

    def _put(self, data: bytes, base: "Body | None") -> "Body | None":
        from ..replay import bodies

        data = data[: maxima.MODEL_BODY_BYTES]  # Masking can lengthen it.
        digest, stored = self._store.put(bodies.encode(data, base))
        if not stored:
            self._gap("models", "record.budget is spent, so some model calls were journalled without their text")
        return bodies.after(base, digest, data) if stored else None
