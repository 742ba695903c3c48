import os
from typing import Annotated

import typer

from ..console import notice
from ..errors import SupervisorError, UsageError
from ..home import Home
from .shared import JsonOption, settings, write, write_json

CHECK_SECONDS = 20


def dashboard(
    check: Annotated[
        bool, typer.Option("--check", help="Only ask whether it answers. Starts no daemon, and prints no token.")
    ] = False,
    json: JsonOption = False,
) -> None:
    """Print the address of the live pages, with their token.

    The daemon serves them, and is started if need be. They show the queue, last night's runs and who holds which GPU.

    \b
    Example:
      supervisor dashboard
    """
    from ..daemon import presence
    from ..daemon.client import no_answer, sightings
    from ..web.access import own_token

    if "SUPERVISOR_RUN" in os.environ:
        raise UsageError("the dashboard cannot be opened from inside a run.")
    home = Home(settings().home)
    if check and presence.running(home) is None:
        raise UsageError("no daemon is running. Start one with: supervisor daemon")
    presence.create_folder(home)
    about = next((about for about in sightings(home) if "dashboard" in about), None)
    if about is None:
        raise no_answer(home, "there is no dashboard")
    if (address := about["dashboard"]) is None:
        raise UsageError(f"the daemon has no dashboard: {about['why']} Mend that, then: supervisor daemon --stop")
    token, port = own_token(home), int(address.rpartition(":")[2].rstrip("/"))
    _ask(port, token)
    if check:
        return write_json({"address": address, "pid": about["pid"]}) if json else notice(f"{address} answers")
    if json:
        return write_json({"url": f"{address}?token={token}", "address": address, "token": token, "pid": about["pid"]})
    write(f"{address}?token={token}\n")
    if "SSH_CONNECTION" in os.environ:
        notice(f"to open it on your own machine, first run there: ssh -NL {port}:127.0.0.1:{port} {os.uname()[1]}")
    return None


def _ask(port: int, token: str) -> None:
    from contextlib import closing
    from http.client import HTTPConnection, HTTPException

    try:
        with closing(HTTPConnection("127.0.0.1", port, timeout=CHECK_SECONDS)) as connection:
            connection.request("GET", "/api/v1/health", headers={"Authorization": f"Bearer {token}"})
            status = connection.getresponse().status
    except (OSError, HTTPException) as error:
        raise SupervisorError(f"the dashboard does not answer: {error}. End it: supervisor daemon --stop") from None
    if status != 200:
        raise UsageError("the token has changed since the daemon started. End it with: supervisor daemon --stop")
