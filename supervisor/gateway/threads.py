"""The thread on which a sandbox's doors are served."""

import asyncio
import contextlib
import threading
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future
from typing import TypeVar

from ..log import log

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


async def listen(stack: contextlib.AsyncExitStack, server: Awaitable[asyncio.Server]) -> None:
    stack.callback((await server).close)
