"""Capture a sandboxed command's output, and store its head and tail with secrets masked."""

import errno
import os
import re
import select
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from hashlib import sha256
from pathlib import Path
from typing import TYPE_CHECKING

from .. import limits
from ..errors import RecordingFailed
from ..fs import open_regular, read_file, write_all
from ..journal.entries import OutputDigest, OutputPart

if TYPE_CHECKING:  # The commands that only read a run's output need no sandbox.
    from ..backends.launcher import Backend
    from ..backends.sandbox import Sandbox
    from ..policy.secrets import SecretMask

AGENT_OUTPUT = "output.log"
TAIL_PARTS = 2
MAX_NUL_SHARE = 0.001  # In text. Random bytes have four times as many.
READ_BYTES = 256 * limits.KIB
MAX_FINAL_READS = 256
MAX_BACKLOG_BYTES = limits.MIB  # Beyond it, a slow reader of the output blocks the command again.

OnOutput = Callable[[object, bytes], None]  # Called with an object that identifies the stream, and its next bytes.


def check_output_name(number: int, attempt: int = 1) -> str:
    return f"check-{number}.log" if attempt == 1 else f"check-{number}-attempt-{attempt}.log"


def reruns_output_name(number: int, attempt: int = 1) -> str:
    return check_output_name(number, attempt).replace("check", "reruns")


def feedback_name(attempt: int) -> str:
    return f"feedback-{attempt}.log"


class OutputLog:
    """A log in parts: `NAME`, then `NAME.OFFSET`. The parts between the head and the tail are deleted.

    Output that is added after `close` starts a new part, so the digests that were returned stay valid.
    """

    def __init__(self, path: Path, mask: "SecretMask") -> None:
        self.size = self._synced = 0
        self.path = path
        self._mask = mask
        self._digest = sha256()
        self._lock = threading.Lock()
        self._held_back: dict[object, bytes] = {}
        self._parts: dict[int, Path] = {}
        self._nuls: Counter[int] = Counter()  # By the number of the whole part.
        self._fd: int | None = None
        self._failure: RecordingFailed | None = None
        self._forwarders: Sequence[OutputForwarder] = ()

    def watch(self, forwarders: "Sequence[OutputForwarder]") -> list[int]:
        """Return descriptors of which one is readable whenever these streams have output since the last `catch_up`."""
        self._forwarders = forwarders
        return [fd for forwarder in forwarders for fd in forwarder.watch()]

    def catch_up(self) -> int:
        """Read all that the watched streams have been given, and return the offset at which later output will begin."""
        for forwarder in self._forwarders:
            forwarder.catch_up()
        with self._lock:
            # With several streams, another one's output may be written before what is held back.
            return self.size + (sum(map(len, self._held_back.values())) if len(self._forwarders) == 1 else 0)

    def add(self, stream: object, data: bytes) -> None:
        """Append one stream's next bytes, holding back an ending that may be the start of a secret. Thread-safe."""
        with self._lock:
            safe, self._held_back[stream] = self._mask.split(self._held_back.get(stream, b"") + data)
            self._write(safe)

    def _write(self, data: bytes) -> None:
        try:
            while data and self._failure is None:
                room = -self.size % limits.MAX_OUTPUT_PART_BYTES
                if self._fd is None or not room:
                    self._fd, room = self._next_part(), room or limits.MAX_OUTPUT_PART_BYTES
                part, data = data[:room], data[room:]
                write_all(self._fd, part)
                self._digest.update(part)
                self._nuls[self.size // limits.MAX_OUTPUT_PART_BYTES] += part.count(0)
                self.size += len(part)
        except OSError as error:
            self._failure = RecordingFailed(f"cannot write the output to {self.path}: {error.strerror}")

    def _next_part(self) -> int:
        if self._fd is not None:
            os.close(self._fd)
            self._fd = None
        tail = (self.size // limits.MAX_OUTPUT_PART_BYTES - TAIL_PARTS + 1) * limits.MAX_OUTPUT_PART_BYTES
        for offset in [offset for offset in self._parts if offset < tail and not self._is_in_head(offset)]:
            self._parts.pop(offset).unlink()
        path = self.path.with_name(f"{self.path.name}.{self.size}") if self.size else self.path
        fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        self._parts[self.size] = path
        return fd

    def _is_in_head(self, offset: int) -> bool:
        """Whether a part is kept for good. Of binary data, which nobody reads, only the first part is."""
        number = offset // limits.MAX_OUTPUT_PART_BYTES
        is_text = self._nuls[number] <= MAX_NUL_SHARE * limits.MAX_OUTPUT_PART_BYTES
        return number == 0 or (is_text and number < limits.MAX_OUTPUT_HEAD_PARTS)

    def raise_if_failed(self) -> None:
        if self._failure is not None:
            raise self._failure

    def sync(self) -> None:
        """Sync the parts that have grown, so that a power cut does not take the last half minute. Raises OSError."""
        with self._lock:
            first = self._synced - self._synced % limits.MAX_OUTPUT_PART_BYTES
            grown = [path for offset, path in self._parts.items() if offset >= first and self.size > self._synced]
            self._synced = self.size
        for path in grown:
            with suppress(FileNotFoundError), open(path, "rb") as file:
                os.fdatasync(file.fileno())

    def close(self) -> OutputDigest:
        """Write what was held back, sync all parts, and return their digests for the journal."""
        with self._lock:
            while self._held_back:
                self._write(self._mask(self._held_back.popitem()[1]))
            if self._fd is not None:
                os.close(self._fd)
                self._fd = None
        self.raise_if_failed()
        parts = []
        for offset, path in self._parts.items():
            with open(path, "rb") as file:
                os.fdatasync(file.fileno())
                parts.append(OutputPart(name=path.name, offset=offset, sha256=sha256(file.read()).hexdigest()))
        return OutputDigest(sha256=self._digest.hexdigest(), size=self.size, parts=parts)


def part_offsets(path: Path) -> list[int]:
    """List the offsets at which the stored parts of a log begin."""
    later = re.compile(re.escape(path.name) + r"\.([0-9]{1,18})")
    offsets = sorted(int(match[1]) for name in os.listdir(path.parent) if (match := later.fullmatch(name)))
    return [0, *offsets]


class KeptOutput:
    """Reads any byte range of a stored log, as it was when this object was made. What cannot be read is left out."""

    def __init__(self, path: Path) -> None:
        self._parts: list[tuple[int, int, Path]] = []  # The start, the end and the file.
        with suppress(OSError):
            for offset in part_offsets(path):
                with suppress(OSError):
                    part = Path(f"{path}.{offset}") if offset else path
                    if offset >= self.size:
                        size = min(part.lstat().st_size, limits.MAX_OUTPUT_PART_BYTES)
                        self._parts.append((offset, offset + size, part))

    @property
    def size(self) -> int:
        """The size of the whole stream, with its dropped parts."""
        return self._parts[-1][1] if self._parts else 0

    @property
    def ranges(self) -> list[tuple[int, int]]:
        """The start and end of each stretch that is stored without a gap."""
        ranges: list[tuple[int, int]] = []
        for start, end, _ in self._parts:
            if end > start:
                ranges.append((ranges.pop()[0] if ranges and ranges[-1][1] == start else start, end))
        return ranges

    def read(self, start: int, end: int) -> bytes:
        """Return the stored bytes between two offsets."""
        found = []
        for first, last, path in self._parts:
            if (length := min(end, last) - max(start, first)) > 0:
                with suppress(OSError), open(open_regular(path, follow=False), "rb", 0) as file:
                    found.append(os.pread(file.fileno(), length, max(start - first, 0)))
        return b"".join(found)


def read_output_tail(path: Path, max_bytes: int) -> bytes:
    """Return the end of an output log, or as much of it as can be read."""
    output = KeptOutput(path)
    return output.read(output.size - max_bytes, output.size)


def read_output_log(path: Path) -> Iterator[tuple[int, bytes]]:
    """Yield each stored part of a log: the number of bytes dropped before it, and its content."""
    end = 0
    for offset in part_offsets(path):
        try:
            data = read_file(Path(f"{path}.{offset}") if offset else path, limits.MAX_OUTPUT_PART_BYTES, follow=False)
        except FileNotFoundError:
            continue
        yield offset - end, data
        end = offset + len(data)


class OutputForwarder:
    """Copies one output stream in a thread, so that a slow reader blocks the command and never the recorder.

    It closes `source`. `keep` gets every byte. `sink`, if given, gets them after `convert`.
    """

    def __init__(
        self, source: int, keep: OnOutput, sink: int | None = None, convert: Callable[[bytes], bytes] = bytes
    ) -> None:
        self.sink_hung_up = False
        self._source: int | None = source
        self._keep = keep
        self._sink = sink
        self._convert = convert
        self._lock = threading.Lock()
        self._backlog = b""  # Read by another thread, and not yet passed to the sink.
        self._watchers = ExitStack()
        self._read_flag: int | None = None  # An eventfd that is set before each read, and cleared by `catch_up`.
        self._wake_read, self._wake_write = os.pipe()
        os.set_blocking(source, False)
        os.set_blocking(self._wake_read, False)
        self._thread = threading.Thread(target=self._run, args=(source,), name="output", daemon=True)
        self._thread.start()

    def _run(self, source: int) -> None:
        poller = select.poll()
        poller.register(source, select.POLLIN)
        poller.register(self._wake_read, select.POLLIN)
        while self._source is not None or self._backlog:
            poller.poll()
            with self._lock:
                if self._backlog:
                    with suppress(BlockingIOError):
                        os.read(self._wake_read, 1)
                data, self._backlog = self._backlog or self._read(), b""
            self._write(data)
        os.close(source)
        os.close(self._wake_read)

    def _read(self) -> bytes:
        if self._source is None:
            return b""
        if self._read_flag is not None:
            os.eventfd_write(self._read_flag, 1)
        try:
            data = os.read(self._source, READ_BYTES)
        except BlockingIOError:
            return b""
        except OSError:
            data = b""  # A terminal raises EIO when its other side is closed.
        if data:
            self._keep(self, data)
        else:
            self._source = None
        return data

    def _write(self, data: bytes) -> None:
        view = memoryview(self._convert(data))
        while view and self._sink is not None:
            try:
                view = view[os.write(self._sink, view) :]
            except BlockingIOError:
                select.select([], [self._sink], [])
            except OSError as error:
                self._sink = None
                self.sink_hung_up = error.errno == errno.EIO
                if isinstance(error, ConnectionError):
                    with self._lock:
                        self._source = None  # Closing it gives the writer its SIGPIPE, as if we were not here.

    def watch(self) -> list[int]:
        """Return descriptors to poll in this order: one for output that is unread, and one for output that was read."""
        with self._lock:
            if self._source is None:
                return []
            if os.isatty(self._source):
                # Only polling a terminal directly waits for the bytes that the kernel has yet to hand over.
                self._watchers.callback(os.close, unread := os.dup(self._source))
            else:
                # A copy of a pipe's end would keep it open, and the writer would never get its SIGPIPE.
                poller = self._watchers.enter_context(select.epoll())
                poller.register(self._source, select.EPOLLIN)
                unread = poller.fileno()
            self._read_flag = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
            self._watchers.callback(os.close, self._read_flag)
            return [unread, self._read_flag]

    def catch_up(self) -> None:
        """Pass the waiting output to `keep` now, without waiting for the sink."""
        with self._lock:
            was_empty = not self._backlog
            while len(self._backlog) < MAX_BACKLOG_BYTES and (data := self._read()):
                self._backlog += data
            if was_empty and self._backlog:
                os.write(self._wake_write, b"!")
            if self._read_flag is not None:
                with suppress(BlockingIOError):
                    os.eventfd_read(self._read_flag)

    def finish(self) -> None:
        """Pass the remaining output to `keep` now, without waiting for the sink. Call it once all writers are gone."""
        with self._lock:
            # Bounded, as the descriptor may have been passed to a process outside.
            for _ in range(MAX_FINAL_READS):
                if not (data := self._read()):
                    break
                self._backlog += data
            self._source = self._read_flag = None
        self._watchers.close()
        os.close(self._wake_write)

    def wait_until_delivered(self, within: float) -> bool:
        """Wait up to `within` seconds for the sink to accept all output, and return whether it has."""
        self._thread.join(within)
        return not self._thread.is_alive()


def run_shell(
    backend: "Backend",
    script: str,
    env: Mapping[str, str],
    timeout: float,
    keep: OnOutput,
    check_cancelled: Callable[[], None],
    *,
    read_only: bool = False,
    keep_errors: OnOutput | None = None,
) -> "Sandbox":
    """Run a shell script in an untraced sandbox with no input, as for a check or git. Return the finished sandbox."""
    from ..backends.launcher import SandboxCommand

    with ExitStack() as stack:

        def pipe_to(sink: OnOutput) -> int:
            source, end = os.pipe()
            stack.callback(OutputForwarder(source, sink).finish)
            stack.callback(os.close, end)
            return end

        output = pipe_to(keep)
        errors = pipe_to(keep_errors) if keep_errors else output
        null = stack.enter_context(open(os.devnull, "rb")).fileno()
        command = SandboxCommand(
            ["sh", "-c", script],
            "/bin/sh",
            env,
            (null, output, errors),
            # So that Python loads no bytecode that the agent left.
            temp_variables={"PYTHONPYCACHEPREFIX": "pycache"},
            read_only=read_only,
        )
        sandbox = stack.enter_context(backend.launch(command, check_cancelled))
        if changes := None if read_only else backend.changes:
            changes.on_start(sandbox)
        sandbox.start(timeout)
        sandbox.wait(check_cancelled, changes)
    return sandbox
