"""The dashboard, as a task of the daemon. If it cannot start, the queue goes on without it."""

import asyncio
from functools import partial
from importlib import import_module

from ..errors import SupervisorError
from ..home import Home
from ..settings import Settings
from .listing import rows
from .logfile import tell
from .presence import Presence

WHY_CHARACTERS = 500


async def show_dashboard(settings: Settings, presence: Presence) -> None:
    """Until it is cancelled."""
    if not settings.dashboard:
        presence.add({"dashboard": None, "why": "SUPERVISOR_DASHBOARD turns it off."})
        return
    await asyncio.to_thread(import_module, "supervisor.web.server")  # Slow, and the first job should not wait for it.
    from ..web.server import serving

    home = Home(settings.home)
    try:
        async with serving(home, settings.dashboard_port, partial(rows, home)) as address:
            presence.add({"dashboard": address})
            # Without the token: others may be able to read a log.
            tell("info", "dashboard.started", address=address, token="supervisor dashboard prints it")
            await asyncio.Event().wait()
    except SupervisorError as error:
        presence.add({"dashboard": None, "why": str(error)[:WHY_CHARACTERS]})
        tell("error", "dashboard.failed", why=str(error))
