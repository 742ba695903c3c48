"""The commands' side of the daemon: find, start and stop it, and submit jobs to it.

Each state folder has one daemon per host. It keeps a file locked, which holds its pid, socket and settings as JSON.
"""

import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from .. import limits
from ..console import notice
from ..errors import SupervisorError, UsageError
from ..fs import memory_file, sync_folder
from ..holds.detached import DETACHED_VARIABLE, starting_variables
from ..install import python_command
from ..journal.values import Json
from ..locking import is_locked
from ..procfs import is_peer_our_user
from ..runner.process_limits import ProcessLimits
from ..runs.lookup import read_if_queued
from ..state_dir import StateDir

if TYPE_CHECKING:
    from ..runner.request import Request

LOCK_FILE, DAEMON_LOG, JOBS_LOG = "daemon.lock", "daemon.log", "jobs.log"
INFO_BYTES = 4096
SUBMIT_HEADER = b'{"format": 1, "request": "submit"}\n'
TIMEOUT_SECONDS, POLL_SECONDS = 60, 0.02
MAX_START_FAILURES = 3


def submit(request: "Request") -> str:
    """Queue a job, starting the daemon if there is none. Return the run's id once the job is on disk."""
    from ..runner.job import create_job, register_job
    from ..runner.request import missing_gpu_notices, preflight

    home = request.home
    preflight(request)
    create_queue_folder(home)
    for line in (*request.notices, *missing_gpu_notices(request)):
        notice(line)
    _replace_restricted_daemon(home)
    frozen = create_job(request.submission, request.project, request.resolved, home)
    with register_job(frozen, request.submission, home) as job:
        info, reply = _send(home, SUBMIT_HEADER + job.encode() + b"\n")
        if "error" in reply:
            kind = UsageError if reply["exit_code"] == UsageError.exit_code else SupervisorError
            raise kind(reply["error"], hint=reply.get("hint"))
    if request.settings.max_runs not in (None, info.get("max_runs")):
        notice(
            f"SUPERVISOR_MAX_RUNS is ignored: the daemon was started with a limit of {info.get('max_runs')} at once",
            hint="To apply it, run supervisor daemon --stop. The next job starts a new daemon.",
        )
    if request.submission.priority and not info.get("priorities"):
        notice(
            "the running daemon is an older version of supervisor, and ignores --priority",
            hint="Stop it with: supervisor daemon --stop",
        )
    with contextlib.suppress(OSError):
        if lacking := ProcessLimits.of(info["pid"]).cannot_give(ProcessLimits.of()):
            notice(
                f"the job gets the daemon's {' and '.join(lacking)} instead of this shell's, since only root can "
                "raise that",
                hint="To restart the daemon from this shell: supervisor daemon --stop; supervisor dashboard",
            )
    warn_if_queue_damaged(home)
    warn_if_jobs_cannot_start(home, [job.run])
    return job.run


def _replace_restricted_daemon(home: StateDir) -> None:
    """Replace a daemon that cannot give jobs this process's limits, if an earlier command started it in passing.

    The new one has the same settings, and only if it is restricted in no other way, so that no queued job loses.
    """
    with contextlib.suppress(OSError, KeyError):
        pid, ours = (daemon_info(home) or {})["pid"], ProcessLimits.of()
        theirs = ProcessLimits.of(pid)
        is_better = theirs.cannot_give(ours, hard=True) and not ours.cannot_give(theirs, hard=True)
        if is_better and os.path.samefile(f"/proc/{pid}/fd/2", home.queue / DAEMON_LOG):
            environ = starting_variables(pid)
            stop_daemon(home)
            next(poll_daemon(home, "the job is not queued", environ))


def _send(home: StateDir, request: bytes) -> tuple[Json, Json]:
    """Send a request until the daemon replies. Return the daemon's info and its reply."""
    for info in poll_daemon(home, consequence="the job is not queued"):
        with contextlib.suppress(OSError, ValueError), socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(TIMEOUT_SECONDS)
            connect(connection, info)
            connection.sendall(request)
            with connection.makefile("rb") as file:
                reply = json.loads(file.readline())
            break
    return info, reply


def connect(connection: socket.socket, info: Json) -> None:
    """Connect to the daemon's socket. Raise PermissionError if another user is listening on it."""
    with short_socket_path(Path(info.get("socket", "/nonexistent/socket"))) as path:
        connection.connect(path)
    if not is_peer_our_user(connection):
        raise PermissionError(0, "another user is listening there")


@contextlib.contextmanager
def short_socket_path(path: Path) -> Iterator[str]:
    """Yield an alias for `path` that fits in the 108 bytes which a socket's address may have."""
    fd = os.open(path.parent, os.O_PATH | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{fd}/{path.name}"
    finally:
        os.close(fd)


def create_queue_folder(home: StateDir) -> None:
    home.create()
    try:
        for folder in (home.queue.parent, home.queue):
            if not folder.is_dir():
                folder.mkdir(mode=0o700, exist_ok=True)
                sync_folder(folder.parent)
    except OSError as error:
        raise home.unusable_error(error) from None


def daemon_info(home: StateDir) -> Json | None:
    """Return the running daemon's info, or None if there is no daemon. It is empty for a moment while one starts."""
    with contextlib.suppress(OSError), open(home.queue / LOCK_FILE, "rb") as file:
        if is_locked(file.fileno()):
            return read_info(file.fileno())
    return None


def read_info(lock_fd: int) -> Json:
    """Return the JSON that the daemon wrote into its lock file, or an empty dictionary if it is invalid."""
    with contextlib.suppress(ValueError, TypeError):
        return dict(json.loads(os.pread(lock_fd, INFO_BYTES, 0)))
    return {}


def poll_daemon(home: StateDir, consequence: str, environ: Mapping[str, str] | None = None) -> Iterator[Json]:
    """Yield the daemon's info repeatedly, starting a daemon if there is none. On a timeout, raise an error."""
    deadline, failures = time.monotonic() + TIMEOUT_SECONDS, 0
    started: subprocess.Popen[bytes] | None = None
    while time.monotonic() < deadline:
        if info := daemon_info(home):
            yield info
        elif info is None and (started is None or started.poll() is not None):
            failures += started is not None and started.returncode > 0
            if failures == MAX_START_FAILURES:
                raise UsageError(f"the daemon does not start: {_last_logged_error(home)}")
            started = _start_daemon(home, environ or os.environ)
        time.sleep(POLL_SECONDS)
    raise SupervisorError(f"the daemon does not answer, so {consequence}", hint=f"See {home.queue / DAEMON_LOG}")


def _start_daemon(home: StateDir, environ: Mapping[str, str]) -> subprocess.Popen[bytes]:
    """Start a daemon in the background. It lives long, so it gets none of this process's secrets."""
    from ..policy.secrets import find_secret
    from ..runner.job import HOST_VARIABLES

    ours = {name: value for name, value in environ.items() if HOST_VARIABLES.fullmatch(name)}
    env = {key: value for key, value in ours.items() if key.startswith("SUPERVISOR_") or not find_secret(key, value)}
    try:
        with open_log(home.queue / DAEMON_LOG) as log:
            return spawn("supervisor", ["daemon"], env | {"SUPERVISOR_HOME": str(home.path)}, stdout=log, stderr=log)
    except OSError as error:
        raise home.unusable_error(error) from None


def spawn(
    module: str, args: list[str], env: dict[str, str], stdin: bytes = b"", **options: Any
) -> subprocess.Popen[bytes]:
    """Start one of our modules as a detached process, with no terminal, folder, pipe or hold of ours.

    `stdin` is complete before it starts, so that our death cannot leave it with half of its input.
    """
    options = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, "start_new_session": True} | options
    env = env | {DETACHED_VARIABLE: "1"}
    with memory_file(stdin) as file:
        return subprocess.Popen([*python_command(module), *args], stdin=file, env=env, cwd="/", **options)


def open_log(path: Path) -> BinaryIO:
    return open(os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600), "ab")


def _last_logged_error(home: StateDir) -> str:
    with contextlib.suppress(OSError, IndexError):
        line = (home.queue / DAEMON_LOG).read_text(errors="replace").splitlines()[-1]
        if line.startswith("supervisor: "):
            return line.removeprefix("supervisor: ")
    return "see why by running it yourself: supervisor daemon"


def stop_daemon(home: StateDir) -> int:
    """Stop the daemon and wait until it has exited. Return its pid, or 0 if there was none."""
    deadline, pid = time.monotonic() + TIMEOUT_SECONDS, 0
    while (info := daemon_info(home)) is not None and pid in (0, info.get("pid")):
        if not pid and (pid := int(info.get("pid", 0))):
            terminate(pid)
        if time.monotonic() > deadline:
            raise SupervisorError(
                f"the daemon (pid {pid}) does not exit",
                hint=f"Kill it, which stops no run and loses no job: kill -9 {pid}",
            )
        time.sleep(POLL_SECONDS)
    return pid


def terminate(pid: int) -> None:
    """Send SIGTERM, and SIGCONT in case the process was suspended with Ctrl-Z."""
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, signal.SIGTERM)
        os.kill(pid, signal.SIGCONT)


def warn_if_queue_damaged(home: StateDir) -> None:
    for path in sorted(home.queue.glob("damaged-*.sqlite")):
        notice(
            f"the queue was damaged, and was moved to {path}. Jobs that were lost have the outcome not-started",
            hint="That file may contain their secrets, so remove it when you no longer need it.",
        )


def warn_if_jobs_cannot_start(home: StateDir, runs: Iterable[str]) -> None:
    """Warn if one of `runs` is queued here and cannot start, for lack of a daemon or of disk space."""
    if not any((note := read_if_queued(home.run(run))) and note.is_for_this_daemon for run in runs):
        return
    if daemon_info(home) is None:
        notice("no daemon is running, so queued jobs will not start", hint="Start it with: supervisor daemon")
    elif is_disk_nearly_full(home):
        notice(
            f"the disk of {home.path} is nearly full, so queued jobs will not start",
            hint="Free some space, for example with: supervisor prune --older-than 30d",
        )


def is_disk_nearly_full(home: StateDir) -> bool:
    """Return whether jobs must stay queued. Otherwise each would fail as it starts, until none is left."""
    disk = shutil.disk_usage(home.path)
    return disk.free < min(limits.MIN_FREE_BYTES_FOR_JOB, disk.total // 20)
