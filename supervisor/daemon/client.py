"""Handing a job to the daemon, which is started if need be."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import time
from collections.abc import Iterator

from ..console import notice
from ..errors import SupervisorError, UsageError
from ..home import Home
from ..journal.values import Json
from ..policy.secrets import secret_in
from ..replay import pending
from ..runner.interpreter import own_python
from ..runner.job import OUR_OWN, freeze, submitting
from ..runner.rehearsal import rehearse
from ..runner.request import Request
from . import presence
from .logfile import DAEMON_LOG, open_log
from .warning import tell_if_unattended, tell_of_damage

HEADING = b'{"format": 1, "request": "submit"}\n'
PATIENCE_SECONDS = 60
MOST_STARTS = 3


def submit(request: Request) -> str:
    """Returns the run's id, once the job is durable."""
    home = request.home
    rehearse(request)
    presence.create_folder(home)
    for line in request.notices:
        notice(line)
    frozen = freeze(request.argv, request.workspace, request.resolved, home, on=pending.DAEMON, after=request.after)
    with submitting(frozen, home) as (job, _):
        about, answer = _ask(home, HEADING + job.encode() + b"\n")
        if "error" in answer:
            raise (UsageError if answer["exit_code"] == UsageError.exit_code else SupervisorError)(answer["error"])
    if request.settings.max_runs not in (None, about.get("max_runs")):
        notice(
            f"the daemon runs {about.get('max_runs')} at once, as it was told when it started. For SUPERVISOR_MAX_RUNS "
            "to apply, end it with supervisor daemon --stop; the next job starts another."
        )
    tell_of_damage(home)
    tell_if_unattended(home, [job.run])
    return job.run


def _ask(home: Home, request: bytes) -> tuple[Json, Json]:
    for about in sightings(home):
        with contextlib.suppress(OSError, ValueError), socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(PATIENCE_SECONDS)
            presence.connect(connection, about)
            connection.sendall(request)
            with connection.makefile("rb") as answer:
                return about, json.loads(answer.readline())
    raise no_answer(home, "the job is not queued")


def no_answer(home: Home, so: str) -> SupervisorError:
    return SupervisorError(f"the daemon does not answer, so {so}. See {home.queue / DAEMON_LOG}")


def sightings(home: Home) -> Iterator[Json]:
    """What the daemon says of itself, again and again until our patience ends. It is started if there is none."""
    deadline, failures = time.monotonic() + PATIENCE_SECONDS, 0
    started: subprocess.Popen[bytes] | None = None
    while time.monotonic() < deadline:
        if about := presence.running(home):
            yield about
        elif about is None and (started is None or started.poll() is not None):
            failures += started is not None and started.returncode > 0
            if failures == MOST_STARTS:
                raise UsageError(f"the daemon does not start: {_last_words(home)}")
            started = _start_daemon(home)
        time.sleep(0.02)


def _start_daemon(home: Home) -> subprocess.Popen[bytes]:
    """It lives long, so it keeps none of our secrets, descriptors or folders."""
    ours = {name: value for name, value in os.environ.items() if OUR_OWN.fullmatch(name)}
    kept = {name: value for name, value in ours.items() if name.startswith("SUPERVISOR_") or not secret_in(name, value)}
    try:
        with open(open_log(home.queue / DAEMON_LOG), "ab") as log:
            return subprocess.Popen(
                [*own_python("supervisor"), "daemon"],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=kept | {"SUPERVISOR_HOME": str(home.path)},
                cwd="/",
                start_new_session=True,
            )
    except OSError as error:
        raise home.unusable(error) from None


def _last_words(home: Home) -> str:
    with contextlib.suppress(OSError, IndexError):
        said = (home.queue / DAEMON_LOG).read_text(errors="replace").splitlines()[-1]
        if said.startswith("supervisor: "):
            return said.removeprefix("supervisor: ")
    return "see why by running it yourself: supervisor daemon"


def end_daemon(home: Home) -> int:
    """Returns its pid once it has gone, or 0 if there was none."""
    deadline, pid = time.monotonic() + PATIENCE_SECONDS, 0
    while (about := presence.running(home)) is not None and pid in (0, about.get("pid")):
        if not pid and (pid := int(about.get("pid", 0))):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGTERM)
                os.kill(pid, signal.SIGCONT)
        if time.monotonic() > deadline:
            raise SupervisorError(f"the daemon (pid {pid}) does not end. Killing it stops no run and loses no job.")
        time.sleep(0.02)
    return pid
