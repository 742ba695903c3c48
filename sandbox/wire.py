"""The format of the messages between the sandbox and the host.

A message is a 4-byte little-endian length, then fields joined by NUL. The first field is the message's kind.
No path, argument or variable can contain a NUL, so nothing needs escaping. The host's requests are listed in
keeper.py, and the sandbox's events in tracer.py, trace_loop.py and syscall_events.py.
"""

import _socket
import os
from _thread import RLock

# The host reads events in batches. Wake it well before a pipe of the usual 64 KiB could fill.
WAKE_AFTER_BYTES = 32 * 1024
MAX_DEFERRED_BYTES = 2048
AF_INET, AF_INET6 = 2, 10


class AddressRules:
    """The IP addresses to refuse. A rule is `REFUSED FIRST LAST PORT`, and the first one that matches decides.

    FIRST and LAST are IPv6 addresses as numbers, with IPv4 mapped into them. Port 0 is every port.
    """

    def __init__(self, rules: list[bytes]) -> None:
        self.rules = [tuple(map(int, rule.split())) for rule in rules]

    def refuses(self, sockaddr: bytes) -> bool:
        family, port = int.from_bytes(sockaddr[:2], "little"), int.from_bytes(sockaddr[2:4], "big")
        if family not in (AF_INET, AF_INET6):
            return False
        address = int.from_bytes(b"\xff\xff" + sockaddr[4:8] if family == AF_INET else sockaddr[8:24], "big")
        matches = (
            refused for refused, first, last, only in self.rules if first <= address <= last and only in (0, port)
        )
        return bool(next(matches, False))


class LaunchPlan:
    """What to run and how to confine it, parsed from the KEY=VALUE fields of the host's `plan` message."""

    def __init__(self, fields: list[bytes]) -> None:
        values: dict[bytes, list[bytes]] = {}
        for field in fields:
            key, _, value = field.partition(b"=")
            values.setdefault(key, []).append(value)

        self.argv = values[b"argv"]
        self.program = values[b"program"][0]
        self.env = dict(entry.split(b"=", 1) for entry in values.get(b"env", []))
        self.workspace = values[b"workspace"][0]
        self.trace = values[b"trace"] == [b"1"]
        self.reads = values[b"reads"] == [b"1"]
        self.watch = values.get(b"watch", [b""])[0]  # What to report if untraced: `changes`, or `reads` as well.
        self.git_folder = values.get(b"git_folder", [b""])[0]  # A writable one outside the workspace.
        self.original = values.get(b"original", [b""])[0]  # Of a copy that has another path, and links into it.
        self.granted = values.get(b"granted", [])  # Folders outside the workspace in which writes are reported.
        self.output_parts = values.get(b"output_part", [])  # The path of each declared output contains one of these.
        self.contained = values[b"contained"] == [b"1"]  # Whether it runs in namespaces or a container.
        self.umask = int(values[b"umask"][0])
        self.landlock_abi = int(values[b"landlock_abi"][0])
        self.max_processes, self.processes_ceiling = map(int, values.get(b"processes", [0, 0]))
        self.address_rules = AddressRules(values.get(b"address", []))
        self.grants = {
            access: values.get(access.encode(), [])
            for access in ("list", "read", "write", "scratch", "device", "socket")
        }

        # For broker.py: the host's descriptor of each writable folder, and the git folder whose state may be written.
        pairs = (entry.split(b" ", 1) for entry in values.get(b"host_folder", []))
        self.host_folders = {path: int(fd) for fd, path in pairs}
        self.temp_folders = values.get(b"temp_folder", [])
        self.git_state, self.git_state_files = values.get(b"git_state", [b"", b""])
        self.brokered = ["temp-moves"] * bool(self.host_folders) + ["git-state"] * bool(self.git_state)

        self.events_fd = int(values[b"events"][0])
        self.wakeup_fd = int(values[b"bell"][0])
        self.hold_fds = [int(fd) for fd in values.get(b"hold", [])]
        self.output_fds = [int(fd) for fd in values.get(b"output", [])]
        self.terminal = int(values[b"terminal"][0]) if b"terminal" in values else None
        self.foreground = values[b"foreground"] == [b"1"]


class HostDisconnected(Exception):
    pass


def _read_exactly(fd: int, count: int) -> bytes:
    data = b""
    while len(data) < count:
        part = os.read(fd, count - len(data))
        if not part:
            raise HostDisconnected
        data += part
    return data


def receive(fd: int) -> list[bytes]:
    return _read_exactly(fd, int.from_bytes(_read_exactly(fd, 4), "little")).split(b"\0")


def send_descriptor(channel: int, data: bytes, fd: int) -> None:
    sender = _socket.socket(fileno=channel)
    sender.sendmsg([data], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, fd.to_bytes(4, "little"))])
    sender.detach()


def _encode(fields: tuple[bytes, ...]) -> bytes:
    body = b"\0".join(fields)
    return len(body).to_bytes(4, "little") + body


class EventSender:
    """Sends events to the host over a pipe, and wakes the host through a socket when an event is urgent."""

    def __init__(self, pipe: int, wakeup: int) -> None:
        self._pipe = pipe
        self._wakeup = wakeup
        self._bytes_since_wakeup = 0
        self._deferred = b""
        self.lock = RLock()  # The seccomp listener's thread sends events too.

    def send(self, *fields: bytes) -> None:
        with self.lock:
            data, self._deferred = self._deferred + _encode(fields), b""
            self._bytes_since_wakeup += len(data)
            if self._bytes_since_wakeup > WAKE_AFTER_BYTES:
                self.wake_host()
            try:
                while data:
                    data = data[os.write(self._pipe, data) :]
            except OSError as error:
                raise HostDisconnected from error

    def send_later(self, *fields: bytes) -> None:
        """Queue an event that the host does not need before the next one."""
        with self.lock:
            if len(self._deferred) > MAX_DEFERRED_BYTES:
                self.send(*fields)
            else:
                self._deferred += _encode(fields)

    def wake_host(self) -> None:
        self._bytes_since_wakeup = 0
        try:
            os.write(self._wakeup, b"!")
        except OSError as error:
            raise HostDisconnected from error

    def send_and_wait(self, *fields: bytes) -> bytes:
        """Send an event, wake the host, and return its one-byte answer."""
        with self.lock:
            self.send(*fields)
            self.wake_host()
            try:
                return _read_exactly(self._wakeup, 1)
            except OSError as error:
                raise HostDisconnected from error
