"""Notice changes that no traced call reports, such as edits from outside."""

import contextlib
import os
import stat
import threading
import time
from collections import deque
from collections.abc import Generator, Iterable

from ..threads import start_thread, try_start_thread
from ..tree.index import TreeIndex

# The minimum seconds between scans, and the pause as a multiple of a scan's duration.
FAST_SCAN_PACE = (0.25, 10)
SLOW_SCAN_PACE = (30.0, 200)
MAX_WATCH_FAILURES = 3


class FileWatcher:
    """Finds changes that the tracer does not report, with inotify and periodic scans, and lists them in `hints`.

    Hints only make the journal prompt. The final scan makes it complete.
    """

    def __init__(self, index: TreeIndex, delay: float) -> None:
        """Start watching after `delay` seconds, so that a short run does not pay for the set-up."""
        self.hints: deque[bytes] = deque()
        self.error_message: str | None = None
        self._index = index
        self._root = os.fsencode(index.disk.host_root) + b"/"
        self._folders = set(index.folders)
        self._batches: Generator[Iterable[tuple[object, str]], None, None] | None = None
        self._failures = 0
        self._stop = threading.Event()
        self._thread = start_thread("watcher", lambda: self._watch_until_stopped(delay))

    def stop(self) -> None:
        self._stop.set()
        self._thread.join()

    def _watch_until_stopped(self, delay: float) -> None:
        self._stop.wait(delay)
        while not self._stop.is_set():
            began = time.thread_time()
            self._start_watching()
            outdated = self._scan()
            cost, scanned = time.thread_time() - began, time.monotonic()
            while not self._stop.is_set():
                min_seconds, factor = FAST_SCAN_PACE if outdated or self._batches is None else SLOW_SCAN_PACE
                if time.monotonic() - scanned > max(min_seconds, factor * cost):
                    break
                outdated |= self._poll_events()
        self._stop_watching()

    def _start_watching(self) -> None:
        """Watch the known folders for events, replacing the earlier watches, unless that has failed too often."""
        self._stop_watching()
        # watchfiles starts a thread, and cannot while the job is at its process limit. Scans fill in until then.
        if self._failures >= MAX_WATCH_FAILURES or not (trial := try_start_thread("trial", lambda: None)):
            return
        trial.join()
        try:
            from watchfiles import watch

            # Not recursive: that would follow links out of the workspace, and enter ignored folders.
            folders = [(self._root + folder).decode() for folder in self._folders if self._is_own_folder(folder)]
            batches = watch(
                *folders,
                recursive=False,
                watch_filter=None,
                # Each `next` returns at once, with the events so far.
                debounce=1,
                step=1,
                rust_timeout=1,
                yield_on_timeout=True,
                # Set, so that the user's WATCHFILES_* variables have no effect.
                debug=False,
                force_polling=False,
                ignore_permission_denied=False,
            )
            next(batches)  # This creates the watches. The scan that follows finds whatever it reports.
            self._batches = batches
        except (FileNotFoundError, PermissionError):
            pass  # A folder was just removed or made unreadable. The scan that follows gives a new list.
        except Exception as error:
            self._record_failure_and_unwatch(error)
        except BaseException as error:  # A panic in its Rust code, if the limit was reached just now.
            self._record_failure_and_unwatch(RuntimeError(error))

    def _is_own_folder(self, folder: bytes) -> bool:
        """Whether the host has this folder. A copy lacks those that it shows from the original."""
        return os.path.isdir(self._root + folder)

    def _stop_watching(self) -> None:
        if self._batches is not None:
            self._batches.close()
            self._batches = None

    def _record_failure_and_unwatch(self, error: Exception) -> None:
        self._failures += 1
        self.error_message = self.error_message or f"the file watcher failed ({type(error).__name__}: {error})"
        self._stop_watching()

    def _poll_events(self) -> bool:
        """Wait a moment, and turn new events into hints. Return whether the set of folders may have changed."""
        if self._stop.wait(0.1) or self._batches is None:
            return False
        try:
            events = next(self._batches)
        except Exception as error:
            self._record_failure_and_unwatch(error)
            return True
        outdated = False
        for name in {name for _, name in events}:
            if self._stop.is_set():
                break
            path = name.encode().removeprefix(self._root)
            with contextlib.suppress(OSError):
                status = None if path.startswith(b"/") else self._index.disk.status(path)
                if status and stat.S_ISDIR(status.st_mode):
                    outdated |= not self._index.ignore_rules.ignores_folder(path)
                elif path in self._folders:
                    outdated = True
                elif not self._index.ignore_rules.ignores_file(path):
                    self._hint_if_changed(path, status)
        return outdated

    def _hint_if_changed(self, path: bytes, status: os.stat_result | None) -> None:
        if not self._index.looks_unchanged(path, status):
            self.hints.append(path)

    def _scan(self) -> bool:
        """Walk the workspace, and add a hint for each change. Return whether any folder is not yet watched."""
        folders, unseen = {b""}, set(self._index.tree.files)
        for path, status in self._index.disk.walk(self._index.ignore_rules):
            if self._stop.is_set():
                return False
            if isinstance(status, OSError):
                folders.discard(path)
            elif stat.S_ISDIR(status.st_mode):
                folders.add(path)
            else:
                unseen.discard(path)
                self._hint_if_changed(path, status)
        self.hints.extend(unseen)
        folders, self._folders = self._folders, folders
        return not self._folders <= folders
