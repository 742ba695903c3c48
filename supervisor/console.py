"""What supervisor itself writes to standard error: messages, progress bars, and the log that SUPERVISOR_LOG enables."""

import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

from . import text
from .fs import write_all

PROGRESS_DELAY_SECONDS = 0.5

_write: Callable[[bytes], None] = partial(write_all, 2)


def redirect_messages(write: Callable[[bytes], None]) -> None:
    """Send messages to `write` from now on, in a process whose standard error nobody reads."""
    global _write
    _write = write


@contextlib.contextmanager
def without_repeats() -> Iterator[None]:
    """Write each message only once during the block."""
    write = _write
    redirect_messages(cache(write))
    try:
        yield
    finally:
        redirect_messages(write)


def write_stderr(lines: str) -> None:
    """Write text and a newline to standard error. Errors are ignored, since they must never end a run."""
    with contextlib.suppress(OSError):
        _write(lines.encode("utf-8", "backslashreplace") + b"\n")


def notice(message: str, *, hint: str | None = None) -> None:
    """Write a one-line message, prefixed with "supervisor:", to standard error. A hint follows on its own line."""
    write_stderr(f"supervisor: {text.printable(message)}" + (f"\nhint: {text.printable(hint)}" if hint else ""))


class ProgressBar:
    """Shows progress once the work has proved slow: as a bar on a terminal, and as one line elsewhere."""

    def __init__(self, title: str, noun: str = "file") -> None:
        self._noun = noun
        self._title = title
        self._next_update = time.monotonic() + PROGRESS_DELAY_SECONDS
        self._bar: Any = None
        self._task = 0

    def update(self, files: int, total_files: int, done_bytes: int, total_bytes: int) -> None:
        """Redraw the bar if that is due. Without a terminal, print the totals once instead."""
        if time.monotonic() < self._next_update:
            return
        if not os.isatty(2):
            self._next_update = float("inf")
            notice(f"{self._title}: {text.count(total_files, self._noun)}, {text.size(total_bytes)}")
            return
        self._next_update = time.monotonic() + 0.1
        with contextlib.suppress(OSError, ImportError):  # An upgrade may be replacing rich.
            if self._bar is None:
                self._start()
            counted = f"{files:,} of {text.count(total_files, self._noun)}"
            self._bar.update(self._task, completed=done_bytes, total=total_bytes, files=counted, refresh=True)

    def _start(self) -> None:
        from rich import progress
        from rich.console import Console

        self._bar = progress.Progress(
            f"supervisor: {self._title}",
            progress.BarColumn(bar_width=None),
            "{task.fields[files]}",
            progress.DownloadColumn(binary_units=True),
            console=Console(stderr=True),
            transient=True,
            auto_refresh=False,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._task = self._bar.add_task("", files="")
        self._bar.start()

    def close(self) -> None:
        if self._bar is not None:
            with contextlib.suppress(OSError):
                self._bar.stop()


_logger: Any = None


def configure_log(level: str | None) -> None:
    """Turn on the structured debugging log at `level`, or turn it off with None."""
    global _logger
    if level is None:
        _logger = None
        return
    import logging

    import structlog  # Importing it takes longer than a short run.

    _logger = structlog.wrap_logger(
        structlog.PrintLogger(sys.stderr),
        wrapper_class=structlog.make_filtering_bound_logger(getattr(logging, level.upper())),
        processors=[
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="iso"),
            structlog.processors.format_exc_info,
            structlog.processors.JSONRenderer(),
        ],
    )


def log(level: str, event: str, **fields: object) -> None:
    """Write an event to the debugging log, if that is on."""
    if _logger is not None:
        getattr(_logger, level)(event, **fields)
