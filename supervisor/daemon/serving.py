"""The daemon's main loop."""

import asyncio
import contextlib
import os
import signal
import time
from collections.abc import Callable

from .. import maxima
from ..errors import SupervisorError
from ..home import Home
from ..settings import Settings
from ..shipped import VERSION
from .answering import Answerer
from .dispatching import Dispatcher
from .logfile import tell
from .presence import Presence
from .showing import show_dashboard

SOON_SECONDS = 0.1
LOOK_SECONDS = 0.5  # A run that we did not start wakes nobody when it ends.
TIDY_SECONDS = 5.0
SHARE_OF_A_CORE = 0.003  # That looking may take, however long the queue.


def serve(settings: Settings, limit: int) -> None:
    """Until SIGTERM."""
    home = Home(settings.home)
    os.chdir("/")
    try:
        with contextlib.closing(Presence(home, {"version": VERSION, "max_runs": limit})) as presence:
            asyncio.run(_serve(settings, limit, presence))
    except OSError as error:
        raise home.unusable(error) from None


async def _serve(settings: Settings, limit: int, presence: Presence) -> None:
    woken, ending = asyncio.Event(), asyncio.Event()

    def end() -> None:
        ending.set()
        woken.set()

    def submit(job: bytes) -> str:
        woken.set()
        return dispatcher.submit(job)

    async def listen() -> None:
        server = await asyncio.start_unix_server(answerer, sock=presence.listen(), limit=maxima.JOB_BYTES)
        stack.callback(server.close)

    loop = asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGCHLD, woken.set)
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        if number == signal.SIGTERM or signal.getsignal(number) != signal.SIG_IGN:
            loop.add_signal_handler(number, end)

    home = Home(settings.home)
    dispatcher, answerer = Dispatcher(home, limit), Answerer(submit)
    async with contextlib.AsyncExitStack() as stack:
        await listen()
        tell("info", "daemon.started", pid=os.getpid(), home=str(home.path), max_runs=limit, version=VERSION)
        dashboard = asyncio.create_task(show_dashboard(settings, presence))
        stack.push_async_callback(asyncio.wait, [dashboard])
        stack.callback(dashboard.cancel)
        work = _Work(dispatcher)
        while not ending.is_set() and presence.is_wanted:
            woken.clear()
            if not presence.is_reachable:
                await listen()
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(woken.wait(), work.do())
    tell("info", "daemon.ended")


class _Work:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._next_tidying = 0.0
        self._troubles: dict[str, str] = {}

    def do(self) -> float:
        """Returns how long to sleep, unless woken."""
        if time.monotonic() >= self._next_tidying:
            self._next_tidying = time.monotonic() + TIDY_SECONDS
            self._try(self._dispatcher.tidy)
        began = time.thread_time()
        queued, changing = self._try(self._dispatcher.dispatch) or (True, False)
        if changing:
            return SOON_SECONDS
        return (
            min(max(LOOK_SECONDS, (time.thread_time() - began) / SHARE_OF_A_CORE), TIDY_SECONDS)
            if queued
            else TIDY_SECONDS
        )

    def _try(self, step: Callable[[], tuple[bool, bool] | None]) -> tuple[bool, bool] | None:
        """No trouble with one job, or with the disk, ends the daemon. Each is told once."""
        try:
            result = step()
        except Exception as error:
            if self._troubles.get(step.__name__) != str(error):
                fault = None if isinstance(error, OSError | SupervisorError) else error
                tell("error", f"{step.__name__}.failed", why=str(error), exc_info=fault)
            self._troubles[step.__name__] = str(error)
            return None
        self._troubles.pop(step.__name__, None)
        return result
