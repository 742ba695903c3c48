"""Hints of changes that no call announces. They make the journal prompt; the closing scan makes it right."""

import contextlib
import os
import stat
import threading
import time
from collections import deque
from typing import TYPE_CHECKING

from ..tree.ledger import Ledger

if TYPE_CHECKING:
    from watchfiles._rust_notify import RustNotify

# The least time between scans, and how many times a scan's own duration to rest after it.
WHEN_NEEDED = (0.25, 10)
WHEN_WATCHING = (30.0, 200)
FAILURES_BEFORE_GIVING_UP = 3


class Watcher:
    def __init__(self, ledger: Ledger, delay: float) -> None:
        """Until `delay` has passed nothing is watched: a short run should not pay for setting it up."""
        self.hints: deque[bytes] = deque()
        self.trouble: str | None = None
        self._ledger = ledger
        self._root = os.fsencode(ledger.disk.root) + b"/"
        self._folders = set(ledger.folders)
        self._notify: RustNotify | None = None
        self._failures = 0
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, args=(delay,), name="watcher", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stop.set()
        self._thread.join()

    def _run(self, delay: float) -> None:
        self._stop.wait(delay)
        while not self._stop.is_set():
            began = time.thread_time()
            self._arm()
            outdated = self._scan()
            cost, scanned = time.thread_time() - began, time.monotonic()
            while not self._stop.is_set():
                least, rest = WHEN_NEEDED if outdated or self._notify is None else WHEN_WATCHING
                if time.monotonic() - scanned > max(least, rest * cost):
                    break
                outdated |= self._listen()
        self._disarm()

    def _arm(self) -> None:
        self._disarm()
        if self._failures >= FAILURES_BEFORE_GIVING_UP:
            return
        try:
            from watchfiles._rust_notify import RustNotify

            # Each folder by itself: a recursive watch follows links out, and enters ignored folders.
            folders = [(self._root + folder).decode() for folder in self._folders]
            self._notify = RustNotify(folders, False, False, 0, False, False)
        except (FileNotFoundError, PermissionError):
            pass  # A folder has just gone or been closed. The scan that follows gives a new list.
        except Exception as error:
            self._fail(error)

    def _disarm(self) -> None:
        if self._notify is not None:
            self._notify.close()
            self._notify = None

    def _fail(self, error: Exception) -> None:
        self._failures += 1
        self.trouble = self.trouble or f"the file watcher failed ({type(error).__name__}: {error})"
        self._disarm()

    def _listen(self) -> bool:
        """Pass on what happens in the next moment. Returns whether the set of folders may have changed."""
        if self._stop.wait(0.1) or self._notify is None:
            return False
        try:
            events = self._notify.watch(1, 1, 1, None)
        except Exception as error:
            self._fail(error)
            return True
        outdated = False
        for name in () if isinstance(events, str) else {name for _, name in events}:
            if self._stop.is_set():
                break
            path = name.encode().removeprefix(self._root)
            with contextlib.suppress(OSError):
                status = None if path.startswith(b"/") else self._ledger.disk.status(path)
                if status and stat.S_ISDIR(status.st_mode):
                    outdated |= not self._ledger.ignoring.folder(path)
                elif path in self._folders:
                    outdated = True
                elif not self._ledger.ignoring.file(path):
                    self._compare(path, status)
        return outdated

    def _compare(self, path: bytes, status: os.stat_result | None) -> None:
        if not self._ledger.looks_unchanged(path, status):
            self.hints.append(path)

    def _scan(self) -> bool:
        """Returns whether there are folders that are not yet watched."""
        folders, unseen = {b""}, set(self._ledger.tree.files)
        for path, status in self._ledger.disk.walk(self._ledger.ignoring):
            if self._stop.is_set():
                return False
            if isinstance(status, OSError):
                folders.discard(path)
            elif stat.S_ISDIR(status.st_mode):
                folders.add(path)
            else:
                unseen.discard(path)
                self._compare(path, status)
        self.hints.extend(unseen)
        folders, self._folders = self._folders, folders
        return not self._folders <= folders
