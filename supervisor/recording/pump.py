"""Carrying one stream of output out of a sandbox."""

import errno
import os
import select
import threading
from collections.abc import Callable

READ_BYTES = 256 * 1024
MOST_READS_AT_THE_END = 256


class Pump:
    """A thread, so that a slow reader holds up the command that writes, and never the recorder.

    It owns `source`. `keep` sees every byte; `sink`, if any, gets each after `convert`.
    """

    def __init__(
        self,
        source: int,
        keep: Callable[[object, bytes], None],
        sink: int | None = None,
        convert: Callable[[bytes], bytes] = bytes,
    ) -> None:
        self.sink_hung_up = False
        self._source: int | None = source
        self._keep = keep
        self._sink = sink
        self._convert = convert
        self._lock = threading.Lock()
        self._backlog = b""
        self._woken, self._wake = os.pipe()
        os.set_blocking(source, False)
        self._thread = threading.Thread(target=self._run, args=(source,), name="output", daemon=True)
        self._thread.start()

    def _run(self, source: int) -> None:
        poller = select.poll()
        poller.register(source, select.POLLIN)
        poller.register(self._woken, select.POLLIN)
        while self._source is not None:
            poller.poll()
            with self._lock:
                data = self._read()
            self._write(data)
        os.close(source)
        os.read(self._woken, 1)
        os.close(self._woken)
        self._write(self._backlog)

    def _read(self) -> bytes:
        if self._source is None:
            return b""
        try:
            data = os.read(self._source, READ_BYTES)
        except BlockingIOError:
            return b""
        except OSError:
            data = b""  # This is how a terminal says that its other side is closed.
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

    def finish(self) -> None:
        """Once every writer has gone: keep what is left now, however long the sink takes to accept it."""
        with self._lock:
            # Bounded, as the descriptor may have been passed to a process outside.
            for _ in range(MOST_READS_AT_THE_END):
                if not (data := self._read()):
                    break
                self._backlog += data
            self._source = None
        os.close(self._wake)

    def delivered(self, within: float) -> bool:
        self._thread.join(within)
        return not self._thread.is_alive()
