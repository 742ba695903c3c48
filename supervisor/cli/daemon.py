"""The commands `daemon` and `dashboard`."""

import os
import sys
from contextlib import closing, suppress
from pathlib import Path
from typing import Annotated

import typer

from .. import console, text
from ..console import notice
from ..errors import SupervisorError, UsageError
from ..fs import read_file, write_file
from ..install import python_command
from ..state_dir import StateDir
from .common import JsonOption, command_settings, write, write_json

HEALTH_CHECK_SECONDS = 20
SYSTEMD_UNIT = """\
# Written by `supervisor daemon --install`.
[Unit]
Description=supervisor: the queue of guarded runs

[Service]
ExecStart={command}
{environment}
# Each run is a process of its own. Stopping or restarting the daemon must leave them alone.
KillMode=process
OOMPolicy=continue
Restart=on-failure
RestartSec=5

[Install]
WantedBy=default.target
"""
INSTALLED = """\
Wrote {path}. To start the daemon now and at each login:

  systemctl --user daemon-reload
  systemctl --user enable --now supervisor

By default, systemd stops the daemon and its runs when you log out, and does not start it at boot. To change that:

  loginctl enable-linger

On some hosts this needs root: sudo loginctl enable-linger {user}
"""


def daemon(
    max_runs: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, max=10_000, help="How many jobs may run at once.", show_default=False),
    ] = None,
    install: Annotated[bool, typer.Option("--install", help="Write a systemd user unit, and exit.")] = False,
    stop: Annotated[
        bool, typer.Option("--stop", help="Stop the daemon. Running jobs continue, and queued jobs stay queued.")
    ] = False,
) -> None:
    """Run the daemon, which starts queued jobs in order.

    It stays in the foreground, and logs JSON lines to standard error. `run --detach` starts one by itself if there is
    none. Ending it stops no run and loses no job.

    \b
    Example:
      supervisor daemon --max-runs 2
    """
    from ..settings import load_settings

    if install and stop:
        raise UsageError("--install and --stop cannot be combined", hint="Give one at a time.")
    if stop and max_runs:
        raise UsageError(
            "--max-runs cannot be combined with --stop",
            hint="Stop the daemon first, then start it with: supervisor daemon --max-runs N",
        )
    # Not `command_settings`, which seals dead runs. That may take long, so the daemon leaves it to its reaper.
    settings = load_settings()
    home = StateDir(settings.home)
    if install:
        _install_unit(home, max_runs)
    elif stop:
        from ..daemon.client import stop_daemon

        pid = stop_daemon(home)
        notice(f"the daemon (pid {pid}) has ended. Running jobs continue." if pid else "no daemon is running")
    else:
        from ..daemon.server import serve

        console.configure_log(settings.log or "info")
        serve(settings, max_runs or settings.max_runs or max(4, len(os.sched_getaffinity(0))))


def _install_unit(home: StateDir, max_runs: int | None) -> None:
    """Write a systemd user unit that starts the daemon with the current settings."""
    from ..daemon.client import daemon_info
    from ..procfs import user_name
    from ..settings import Settings

    names = [f"SUPERVISOR_{name.upper()}" for name in Settings.model_fields]
    env = {name: os.environ[name] for name in names if os.environ.get(name)} | {"SUPERVISOR_HOME": str(home.path)}
    env |= {"SUPERVISOR_MAX_RUNS": str(max_runs)} if max_runs else {}
    is_script = os.path.basename(sys.argv[0]) == "supervisor" and os.access(sys.argv[0], os.X_OK)
    program, *args = [os.path.abspath(sys.argv[0])] if is_script else python_command("supervisor")
    unit = SYSTEMD_UNIT.format(
        command=" ".join([_quote(program), *(_quote(word).replace("$", "$$") for word in (*args, "daemon"))]),
        environment="\n".join(f"Environment={_quote(f'{name}={value}')}" for name, value in sorted(env.items())),
    )
    path = Path(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"), "systemd/user/supervisor.service")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_file(path, os.fsencode(unit))
    except OSError as error:
        raise UsageError(
            f"cannot write {path}: {error.strerror}", hint="Set XDG_CONFIG_HOME to a folder of yours."
        ) from None
    write(INSTALLED.format(path=text.printable(str(path)), user=user_name(os.geteuid())))
    if daemon_info(home) is not None:
        write("\nA daemon is running now. Stop it first (running jobs continue): supervisor daemon --stop\n")


def _quote(word: str) -> str:
    """Quote a word for a unit file, as systemd.syntax(7) describes."""
    plain = (chr(byte) if 32 <= byte < 127 and byte not in b'"\\' else f"\\x{byte:02x}" for byte in os.fsencode(word))
    return '"' + "".join(plain).replace("%", "%%") + '"'


def dashboard(
    check: Annotated[
        bool,
        typer.Option("--check", help="Only check that the dashboard answers. Starts no daemon, and prints no token."),
    ] = False,
    json: JsonOption = False,
) -> None:
    """Print the address of the web dashboard, with its access token.

    It shows the queue, recent runs and who holds which GPU. The daemon serves it, and is started if needed.

    \b
    Example:
      supervisor dashboard
    """
    from ..daemon.client import create_queue_folder, daemon_info, poll_daemon
    from ..web.server import token_file

    if "SUPERVISOR_RUN" in os.environ:
        raise UsageError("the dashboard cannot be opened from inside a run.")
    home = StateDir(command_settings().home)
    if check and daemon_info(home) is None:
        raise UsageError("no daemon is running", hint="Start one with: supervisor daemon")
    create_queue_folder(home)
    info = next(info for info in poll_daemon(home, consequence="there is no dashboard") if "dashboard" in info)
    if (address := info["dashboard"]) is None:
        raise UsageError(
            f"the daemon has no dashboard: {info['why']}",
            hint="Fix that, then run: supervisor daemon --stop; supervisor dashboard",
        )
    if "token" not in info:
        raise UsageError(
            "the running daemon is an older version of supervisor",
            hint="Restart it: supervisor daemon --stop; supervisor dashboard",
        )
    token, port = info["token"], int(address.rpartition(":")[2].rstrip("/"))
    _check_health(port, token)
    with suppress(OSError):
        if read_file(path := token_file(home), 4096).strip() != token.encode():
            notice(
                f"the token in {path} does not work: the dashboard has moved to port {port}, and programs that read "
                "the file still use the old port",
                hint="Change the port in those programs, remove the file, and restart the daemon with "
                f"SUPERVISOR_DASHBOARD_PORT={port}",
            )
    if check:
        return write_json({"address": address, "pid": info["pid"]}) if json else notice(f"{address} answers")
    if json:
        return write_json({"url": f"{address}?token={token}", "address": address, "token": token, "pid": info["pid"]})
    write(f"{address}?token={token}\n")
    if "SSH_CONNECTION" in os.environ:
        notice(
            f"to open it from your own machine, first run this there: ssh -NL {port}:127.0.0.1:{port} {os.uname()[1]}"
        )
    return None


def _check_health(port: int, token: str) -> None:
    from http.client import HTTPConnection, HTTPException

    try:
        with closing(HTTPConnection("127.0.0.1", port, timeout=HEALTH_CHECK_SECONDS)) as connection:
            connection.request("GET", "/api/v1/health", headers={"Authorization": f"Bearer {token}"})
            status = connection.getresponse().status
    except (OSError, HTTPException) as error:
        raise SupervisorError(
            f"the dashboard does not answer: {error}", hint="Restart it: supervisor daemon --stop; supervisor dashboard"
        ) from None
    if status != 200:
        raise UsageError(
            f"the dashboard answers with HTTP status {status}",
            hint="Restart it: supervisor daemon --stop; supervisor dashboard",
        )
