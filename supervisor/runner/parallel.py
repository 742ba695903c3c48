"""Lets several runs in the foreground share the user's streams and signals."""

import contextlib
import os
import select
import signal
import stat
import subprocess
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import IO

from .. import limits
from ..fs import write_all
from .terminal import STOP_SIGNALS, USER_SIGNALS

READ_BYTES = 64 * limits.KIB
MAX_LINE_BYTES = 64 * limits.KIB  # A longer line is printed in parts.

Process = subprocess.Popen[bytes]


@contextlib.contextmanager
def own_input() -> Iterator[int]:
    """Yield a standard input for one of the processes: a file with its own position, a pipe for `relay`, or nothing."""
    mode = os.fstat(0).st_mode
    with contextlib.ExitStack() as stack:
        source = subprocess.DEVNULL if stat.S_ISCHR(mode) else subprocess.PIPE
        if stat.S_ISREG(mode):
            with contextlib.suppress(OSError):
                file = stack.enter_context(open("/proc/self/fd/0", "rb", 0))
                file.seek(os.lseek(0, 0, os.SEEK_CUR))
                source = file.fileno()
        yield source


@contextlib.contextmanager
def forward_signals(processes: Sequence[Process]) -> Iterator[list[int]]:
    """Pass the signals that a run acts on to the processes, to which the block may add. Yield those received."""
    received: list[int] = []

    def forward(number: int, _: object) -> None:
        received.append(number)
        for process in processes:
            process.send_signal(number)

    numbers = [number for number in (*STOP_SIGNALS, *USER_SIGNALS) if signal.getsignal(number) != signal.SIG_IGN]
    earlier = {number: signal.signal(number, forward) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)


@dataclass
class _Output:
    """One process's output stream, which is printed in whole lines that start with its number."""

    source: IO[bytes]
    sink: int
    prefix: bytes
    rest: bytes = b""

    def copy(self) -> None:
        data = os.read(self.source.fileno(), READ_BYTES)
        lines = (self.rest + data).splitlines(keepends=True)  # A progress bar's carriage return ends a line too.
        is_unfinished = data and not lines[-1].endswith(b"\n") and len(lines[-1]) < MAX_LINE_BYTES
        self.rest = lines.pop() if is_unfinished else b""
        if lines and not lines[-1].endswith((b"\n", b"\r") if data else b"\n"):
            lines[-1] += b"\n"
        try:
            write_all(self.sink, b"".join(self.prefix + line for line in lines))
        except OSError:
            data = b""  # The run then finds that its reader has gone, as it would on its own.
        if not data:
            self.source.close()


def relay(processes: Sequence[Process]) -> None:
    """Print the processes' output until it ends. Give all of our standard input to each that has a pipe for it."""
    outputs = [
        _Output(source, sink, b"[%d] " % number)
        for number, process in enumerate(processes, start=1)
        for sink, source in ((1, process.stdout), (2, process.stderr))
        if source
    ]
    unsent = {process.stdin: bytearray() for process in processes if process.stdin}
    for pipe in unsent:
        os.set_blocking(pipe.fileno(), False)
    has_input = True
    while outputs := [output for output in outputs if not output.source.closed]:
        poll, lags = select.poll(), [len(data) for data in unsent.values()]
        for output in outputs:
            poll.register(output.source, select.POLLIN)
        for pipe in (pipe for pipe, data in unsent.items() if data):
            poll.register(pipe, select.POLLOUT)
        if has_input and lags and not min(lags) and max(lags) < limits.MAX_COPIES_INPUT_LAG_BYTES:
            poll.register(0, select.POLLIN)
        ready = {fd for fd, _ in poll.poll()}
        for output in (output for output in outputs if output.source.fileno() in ready):
            output.copy()
        if 0 in ready:
            has_input = bool(block := _read_input())
            for data in unsent.values():
                data += block
        for pipe, data in list(unsent.items()):
            if not _send(pipe, data) or not (data or has_input):
                del unsent[pipe]
                pipe.close()


def _read_input() -> bytes:
    with contextlib.suppress(OSError):
        return os.read(0, READ_BYTES)
    return b""


def _send(pipe: IO[bytes], data: bytearray) -> bool:
    """Move as much as fits from `data` into a pipe. Return False if its reader has gone."""
    try:
        if data:
            del data[: os.write(pipe.fileno(), data[:READ_BYTES])]
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return True
