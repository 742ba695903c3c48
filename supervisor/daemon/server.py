"""The daemon process: its lock, its socket, its dashboard and its main loop.

A request on the socket is a header line of JSON, then the job on a line of its own. The reply is one line of JSON.
"""

import asyncio
import contextlib
import json
import os
import signal
import socket
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from importlib import import_module
from pathlib import Path

from .. import limits, text
from ..errors import SupervisorError, UsageError
from ..holds.lockfile import choose_lock_folder
from ..install import VERSION
from ..journal.values import Json
from ..locking import try_lock
from ..procfs import is_peer_our_user
from ..runs.listing_cache import SealedRunCache
from ..settings import Settings
from ..state_dir import StateDir
from . import shutdown
from .backlog import BacklogPublisher
from .client import INFO_BYTES, LOCK_FILE, create_queue_folder, read_info, short_socket_path
from .control import describe_run, list_runs
from .scheduler import Scheduler, log_event

FORMAT = 1
SOCKET, TEMP_PREFIX = "daemon.sock", "supervisor-daemon-"
LOCAL_FILE_SYSTEMS = {"ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "bcachefs", "tmpfs", "overlay"}
MAX_REASON_CHARACTERS = 500
FAST_POLL_SECONDS, POLL_SECONDS = 0.1, 0.5  # The daemon must poll, since only its own children wake it when they end.
RECONCILE_SECONDS = 5.0
MAX_CPU_SHARE = 0.003  # Of one core, for polling, however long the queue is.


def serve(settings: Settings, limit: int) -> None:
    """Run the daemon until SIGTERM, or until its state folder is removed."""
    home = StateDir(settings.home)
    os.chdir("/")
    try:
        with contextlib.closing(DaemonLock(home, {"version": VERSION, "max_runs": limit, "priorities": True})) as lock:
            asyncio.run(Daemon(settings, limit, lock).run())
            if shutdown.runs_would_be_killed() and lock.is_in_place():
                shutdown.end_runs(home)
    except OSError as error:
        raise home.unusable_error(error) from None


class DaemonLock:
    """The lock that makes this process the only daemon. Its file tells clients where the socket is."""

    def __init__(self, home: StateDir, info: Json) -> None:
        create_queue_folder(home)
        self._home, self._info = home, info
        self._fd = os.open(home.queue / LOCK_FILE, os.O_RDWR | os.O_CREAT, 0o600)
        if not try_lock(self._fd):
            pid = read_info(self._fd).get("pid")
            os.close(self._fd)
            raise UsageError(
                f"a daemon{f' (pid {pid})' if pid else ''} is already running for {home.path}. "
                "To replace it, which stops no run, first use: supervisor daemon --stop"
            )
        self.socket_path = Path(str(read_info(self._fd).get("socket", home.queue / SOCKET)))  # The last daemon's.
        self.publish(pid=os.getpid())

    def publish(self, **info: object) -> None:
        """Add to the info in the lock file. It overwrites the old bytes, so it needs no room on a full disk."""
        self._info |= info
        os.pwrite(self._fd, json.dumps(self._info).encode().ljust(INFO_BYTES - 1) + b"\n", 0)

    def listen(self) -> socket.socket:
        """Create and publish a new socket, in place of any earlier one."""
        self._remove_socket()
        self.socket_path = _socket_folder(self._home) / SOCKET
        self.socket_path.unlink(missing_ok=True)
        listener = socket.socket(socket.AF_UNIX)
        with short_socket_path(self.socket_path) as path:
            listener.bind(path)
        self.socket_path.chmod(0o600)
        listener.listen(socket.SOMAXCONN)
        self.publish(socket=str(self.socket_path))
        return listener

    def is_in_place(self) -> bool:
        """Return whether the locked file is still the one in the state folder."""
        with contextlib.suppress(FileNotFoundError):
            return os.path.samestat(os.fstat(self._fd), os.stat(self._home.queue / LOCK_FILE))
        return False

    def _remove_socket(self) -> None:
        with contextlib.suppress(OSError):
            if self.socket_path.name == SOCKET:
                self.socket_path.unlink()
            if self.socket_path.parent.name.startswith(TEMP_PREFIX):
                self.socket_path.parent.rmdir()

    def close(self) -> None:
        if self.is_in_place() or self.socket_path.parent != self._home.queue:
            self._remove_socket()
        os.close(self._fd)


def _socket_folder(home: StateDir) -> Path:
    """Return the queue's folder, or a new temp folder if that is not local. A socket must not be on NFS."""
    import psutil

    mounts = [mount for mount in psutil.disk_partitions(all=True) if home.queue.is_relative_to(mount.mountpoint)]
    if mounts and max(reversed(mounts), key=lambda mount: len(mount.mountpoint)).fstype in LOCAL_FILE_SYSTEMS:
        return home.queue
    return Path(tempfile.mkdtemp(prefix=TEMP_PREFIX, dir="/tmp" if os.access("/tmp", os.W_OK) else None))


class Daemon:
    def __init__(self, settings: Settings, limit: int, lock: DaemonLock) -> None:
        self._settings, self._home, self._limit, self._lock = settings, StateDir(settings.home), limit, lock
        self._wakeup, self._is_stopping = asyncio.Event(), False
        self._clients, self._next_reconcile = 0, 0.0
        self._last_errors: dict[str, str] = {}
        self._backlog = BacklogPublisher(self._home, choose_lock_folder(settings.lock_dir))

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGCHLD, self._wakeup.set)
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            if number == signal.SIGTERM or signal.getsignal(number) != signal.SIG_IGN:
                loop.add_signal_handler(number, self._stop)
        self._scheduler = Scheduler(self._home, self._limit)
        listen = partial(asyncio.start_unix_server, self._handle_client, limit=limits.MAX_JOB_BYTES)
        async with contextlib.AsyncExitStack() as stack:
            stack.callback((await listen(sock=self._lock.listen())).close)
            home = str(self._home.path)
            log_event("info", "daemon.started", pid=os.getpid(), home=home, max_runs=self._limit, version=VERSION)
            dashboard = asyncio.create_task(self._serve_dashboard())
            stack.push_async_callback(asyncio.wait, [dashboard])
            stack.callback(dashboard.cancel)
            while not self._is_stopping and self._lock.is_in_place():
                self._wakeup.clear()
                if not self._lock.socket_path.exists():  # The system removes old files from /tmp.
                    stack.callback((await listen(sock=self._lock.listen())).close)
                with contextlib.suppress(asyncio.TimeoutError):
                    await asyncio.wait_for(self._wakeup.wait(), self._schedule())
        log_event("info", "daemon.ended")

    def _stop(self) -> None:
        self._is_stopping = True
        self._wakeup.set()

    def _schedule(self) -> float:
        """Run one round of scheduling, and return how many seconds to sleep before the next."""
        if time.monotonic() >= self._next_reconcile:
            self._next_reconcile = time.monotonic() + RECONCILE_SECONDS
            with self._log_failure("tidy.failed"):
                self._scheduler.reconcile()
        started, any_queued, any_starting = time.thread_time(), True, False
        with self._log_failure("dispatch.failed"):
            any_queued, any_starting = self._scheduler.dispatch()
        with self._log_failure("backlog.failed"):
            self._backlog.update()
        interval = min(max(POLL_SECONDS, (time.thread_time() - started) / MAX_CPU_SHARE), RECONCILE_SECONDS)
        return FAST_POLL_SECONDS if any_starting else interval if any_queued else RECONCILE_SECONDS

    @contextlib.contextmanager
    def _log_failure(self, event: str) -> Iterator[None]:
        """Catch any error, so that no job or disk can end the daemon. Log it, unless it repeats the last one."""
        last_error = self._last_errors.pop(event, None)
        try:
            yield
        except Exception as error:
            self._last_errors[event] = str(error)
            if last_error != str(error):
                unexpected = None if isinstance(error, OSError | SupervisorError) else error
                log_event("error", event, why=str(error), exc_info=unexpected)

    async def _handle_client(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Answer one request. A client beyond the limit is disconnected, and will try again."""
        self._clients += 1
        with contextlib.suppress(OSError, asyncio.CancelledError), contextlib.closing(writer):
            try:
                if is_peer_our_user(writer.get_extra_info("socket")) and self._clients <= limits.MAX_DAEMON_CLIENTS:
                    writer.write(json.dumps(await self._reply(reader)).encode() + b"\n")
            finally:
                self._clients -= 1

    async def _reply(self, reader: asyncio.StreamReader) -> Json:
        try:
            job = await asyncio.wait_for(_read_request(reader), limits.MAX_DAEMON_REQUEST_SECONDS)
            self._wakeup.set()
            return {"run": self._scheduler.submit(job)}
        except asyncio.TimeoutError:
            refusal: SupervisorError = UsageError(f"the request took over {limits.MAX_DAEMON_REQUEST_SECONDS} seconds")
        except SupervisorError as error:
            refusal = error
        except Exception as error:
            log_event("error", "request.failed", exc_info=error)
            refusal = SupervisorError(f"the daemon could not queue the job: {text.shorten(str(error), 200)}")
        log_event("warning", "request.refused", why=str(refusal))
        return {"error": refusal.message, "hint": refusal.hint, "exit_code": refusal.exit_code}

    async def _serve_dashboard(self) -> None:
        """Serve the dashboard until this task is cancelled. If it cannot start, the queue goes on without it."""
        if not self._settings.dashboard:
            self._lock.publish(dashboard=None, why="SUPERVISOR_DASHBOARD turns it off.")
            return
        await asyncio.to_thread(import_module, "supervisor.web.server")  # It is slow, and must not delay the first job.
        from ..web.server import serve_dashboard

        home, port = self._home, self._settings.dashboard_port
        cached_list = partial(list_runs, home, describe=SealedRunCache(describe_run))
        try:
            async with serve_dashboard(home, port, cached_list) as (address, token):
                self._lock.publish(dashboard=address, token=token)
                # Without the token: others may be able to read a log.
                log_event("info", "dashboard.started", address=address, token="supervisor dashboard prints it")
                await asyncio.Event().wait()
        except SupervisorError as error:
            self._lock.publish(dashboard=None, why=str(error)[:MAX_REASON_CHARACTERS])
            log_event("error", "dashboard.failed", why=str(error))


async def _read_request(reader: asyncio.StreamReader) -> bytes:
    """Check a request's header, and return its encoded job."""
    try:
        line = await reader.readuntil(b"\n")
        header = json.loads(line) if len(line) < limits.KIB else {}
        if header["format"] > FORMAT:
            raise UsageError("the daemon is older than this command", hint="End it with: supervisor daemon --stop")
        if header["request"] != "submit":
            raise ValueError
        return (await reader.readuntil(b"\n"))[:-1]
    except asyncio.LimitOverrunError:
        raise UsageError(f"the request is larger than {text.size(limits.MAX_JOB_BYTES)}") from None
    except asyncio.IncompleteReadError:
        raise UsageError("the request was cut short") from None
    except (ValueError, TypeError, KeyError, RecursionError):
        raise UsageError(f'a request starts with the line {{"format": {FORMAT}, "request": "submit"}}') from None
