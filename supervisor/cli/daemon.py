import os
import sys
from typing import Annotated

import typer

from .. import log, text
from ..console import notice
from ..errors import UsageError
from ..home import Home
from .shared import write

INSTALLED = """\
Wrote {path}. To start the daemon now and at each login:

  systemctl --user daemon-reload
  systemctl --user enable --now supervisor

systemd ends your services, and their runs, when you log out, and starts none at boot, unless you linger:

  loginctl enable-linger

On some hosts only root may grant that: sudo loginctl enable-linger {user}
"""


def daemon(
    max_runs: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, max=10_000, help="How many jobs may run at once.", show_default=False),
    ] = None,
    install: Annotated[bool, typer.Option("--install", help="Write a systemd user unit, and stop.")] = False,
    stop: Annotated[bool, typer.Option("--stop", help="End the daemon. Runs go on, and queued jobs stay.")] = False,
) -> None:
    """Start queued jobs as their turn comes.

    It stays in the foreground, and logs JSON lines to standard error. `run --detach` starts one by itself if there is
    none. Ending it stops no run and loses no job.

    \b
    Example:
      supervisor daemon --max-runs 2
    """
    from ..settings import load_settings

    if install and stop:
        raise UsageError("--install and --stop are two things to do. Give one at a time.")
    if stop and max_runs:
        raise UsageError("--max-runs is for a daemon that starts. Use --stop alone, then start one with the new limit.")
    # Not through `shared.settings`: sealing dead runs may take long, and the daemon has that done on the side.
    chosen = load_settings()
    home = Home(chosen.home)
    if install:
        _install(home, max_runs)
    elif stop:
        from ..daemon.client import end_daemon

        pid = end_daemon(home)
        notice(f"the daemon (pid {pid}) has ended. Its runs go on." if pid else "no daemon is running")
    else:
        from ..daemon.serving import serve

        log.configure(chosen.log or "info")
        serve(chosen, max_runs or chosen.max_runs or max(4, len(os.sched_getaffinity(0))))


def _install(home: Home, max_runs: int | None) -> None:
    from ..daemon import presence, unit
    from ..holds.label import user_name
    from ..settings import Settings

    names = [f"SUPERVISOR_{name.upper()}" for name in Settings.model_fields]
    given = {name: os.environ[name] for name in names if os.environ.get(name)} | {"SUPERVISOR_HOME": str(home.path)}
    path = unit.install(sys.argv[0], given | ({"SUPERVISOR_MAX_RUNS": str(max_runs)} if max_runs else {}))
    write(INSTALLED.format(path=text.printable(str(path)), user=user_name(os.geteuid())))
    if presence.running(home) is not None:
        write("\nA daemon is running now. End it first, which stops no run: supervisor daemon --stop\n")
