"""Answers are built in another process. A long journal then neither stalls the daemon nor stays in its memory."""

import asyncio
import contextlib
import json
from asyncio.subprocess import PIPE, Process
from typing import NamedTuple

from .. import maxima
from ..journal.values import Json
from ..runner.interpreter import own_python

IDLE_SECONDS = 90


class Built(NamedTuple):
    status: int
    body: bytes  # With 200, under gzip if that was asked for. Else a sentence.


class Builder:
    """One answer at a time. Its process starts when it is needed, and goes when it has been idle for a while."""

    def __init__(self) -> None:
        self._process: Process | None = None
        self._turn = asyncio.Lock()
        self._resting: asyncio.Task[None] | None = None

    async def build(self, order: Json) -> Built:
        async with self._turn:
            if self._resting:
                self._resting.cancel()
            try:
                built = await asyncio.wait_for(self._ask(order), maxima.DASHBOARD_BUILD_SECONDS)
            except (OSError, ValueError, EOFError, asyncio.TimeoutError):
                await self.close()
                return Built(503, b"the page could not be built in time or in memory. Try: supervisor report")
            except asyncio.CancelledError:
                await self.close()  # Or its answer would go to the next who asks.
                raise
            self._resting = asyncio.create_task(self._rest())
            return built

    async def _ask(self, order: Json) -> Built:
        if self._process is None or self._process.returncode is not None:
            command = own_python("supervisor.web.building")
            self._process = await asyncio.create_subprocess_exec(*command, stdin=PIPE, stdout=PIPE)
        orders, answers = self._process.stdin, self._process.stdout
        assert orders and answers
        orders.write(json.dumps(order).encode() + b"\n")
        await orders.drain()
        status, size = map(int, (await answers.readline()).split())
        return Built(status, await answers.readexactly(size))

    async def _rest(self) -> None:
        await asyncio.sleep(IDLE_SECONDS)
        self._resting = None
        await self.close()

    async def close(self) -> None:
        if self._resting:
            self._resting.cancel()
        process, self._process = self._process, None
        if process:
            with contextlib.suppress(ProcessLookupError):
                process.kill()
            await process.communicate()
