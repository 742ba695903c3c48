"""The thread on which a sandbox's doors are served."""

import asyncio
import contextlib
import resource
import socket
import threading
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future
from typing import TypeVar

from .. import maxima
from ..log import log

DESCRIPTORS_PER_CONNECTION = 16  # It takes two. The rest are for the other doors, and for the recorder.
T = TypeVar("T")
Opening = Callable[[contextlib.AsyncExitStack], Awaitable[None]]


def in_thread(work: Callable[[], T]) -> Awaitable[T]:
    """Unlike an executor's, this thread is not waited for at exit: a lookup can hang for minutes."""
    result = Future[T]()

    def run() -> None:
        if result.set_running_or_notify_cancel():
            try:
                result.set_result(work())
            except Exception as error:
                result.set_exception(error)

    threading.Thread(target=run, name="lookup", daemon=True).start()
    return asyncio.wrap_future(result)


def most_connections() -> int:
    """For the proxy, and for each model. The agent must not be able to take the recorder's last descriptor."""
    return min(maxima.CONNECTIONS, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // DESCRIPTORS_PER_CONNECTION)


@contextlib.contextmanager
def more_descriptors() -> Iterator[None]:
    """Only for a while, so that no later sandbox inherits the higher limit."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(
        resource.RLIMIT_NOFILE, (max(soft, min(hard, DESCRIPTORS_PER_CONNECTION * maxima.CONNECTIONS)), hard)
    )
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


@contextlib.contextmanager
def served(opening: Opening) -> Iterator[None]:
    """On leaving, each request that was under way has been cut off, and noted."""
    loop, stack = asyncio.new_event_loop(), contextlib.AsyncExitStack()
    loop.set_exception_handler(lambda _, facts: log("error", "gateway.failed", exc_info=facts.get("exception")))
    thread = threading.Thread(target=loop.run_forever, name="gateway", daemon=True)
    thread.start()

    async def start() -> None:
        await opening(stack)

    async def stop() -> None:
        await stack.aclose()
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    try:
        asyncio.run_coroutine_threadsafe(start(), loop).result()
        yield
    finally:
        asyncio.run_coroutine_threadsafe(stop(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


async def listen(stack: contextlib.AsyncExitStack, server: Awaitable[asyncio.Server], door: socket.socket) -> None:
    stack.callback((await server).close)
    door.listen(maxima.CONNECTIONS)  # asyncio has cut the queue to 100, and a burst past that would wait a second.
