"""The socket's protocol: a line of JSON, then the job on a line of its own. The answer is one line of JSON."""

import asyncio
import contextlib
import json
import socket
from collections.abc import Callable

from .. import maxima, text
from ..errors import SupervisorError, UsageError
from ..journal.values import Json
from .logfile import tell
from .presence import is_our_user

FORMAT = 1


class Answerer:
    def __init__(self, submit: Callable[[bytes], str]) -> None:
        self._submit = submit
        self._open = 0

    async def __call__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._open += 1
        try:
            peer = writer.get_extra_info("socket").getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
            # A client that is hung up on asks again.
            if is_our_user(peer) and self._open <= maxima.DAEMON_CLIENTS:
                writer.write(json.dumps(await self._answer(reader)).encode() + b"\n")
        except (OSError, asyncio.CancelledError):
            pass  # It has gone, or we are going.
        finally:
            self._open -= 1
            with contextlib.suppress(OSError):
                writer.close()

    async def _answer(self, reader: asyncio.StreamReader) -> Json:
        try:
            return {"run": self._submit(await asyncio.wait_for(_read(reader), maxima.DAEMON_REQUEST_SECONDS))}
        except asyncio.TimeoutError:
            refusal: SupervisorError = UsageError(f"the request took over {maxima.DAEMON_REQUEST_SECONDS} seconds")
        except SupervisorError as error:
            refusal = error
        except Exception as error:
            tell("error", "request.failed", exc_info=error)
            refusal = SupervisorError(f"the daemon could not queue the job: {text.shorten(str(error), 200)}")
        tell("warning", "request.refused", why=str(refusal))
        return {"error": str(refusal), "exit_code": refusal.exit_code}


async def _read(reader: asyncio.StreamReader) -> bytes:
    try:
        _check_heading(await reader.readuntil(b"\n"))
        return (await reader.readuntil(b"\n"))[:-1]
    except asyncio.LimitOverrunError:
        raise UsageError(f"the request is larger than {text.size(maxima.JOB_BYTES)}") from None
    except asyncio.IncompleteReadError:
        raise UsageError("the request was cut short") from None


def _check_heading(line: bytes) -> None:
    try:
        heading = json.loads(line) if len(line) < maxima.KIB else {}
        if heading["format"] > FORMAT:
            raise UsageError("the daemon is older than this command. End it with: supervisor daemon --stop")
        if heading["request"] != "submit":
            raise ValueError
    except (ValueError, TypeError, KeyError, RecursionError):
        raise UsageError(f'a request starts with the line {{"format": {FORMAT}, "request": "submit"}}') from None
