"""The dashboard's HTTP server. It authenticates requests, and leaves all reading of records to worker processes."""

import asyncio
import contextlib
import errno
import hmac
import json
import logging
import os
import re
import secrets
import socket
from asyncio.subprocess import PIPE, Process
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlencode

from aiohttp import web

from .. import limits
from ..errors import UsageError
from ..fs import read_file, write_file
from ..install import VERSION, python_command
from ..journal.values import Json, from_name
from ..runs.listing_cache import sealed_stamp
from ..runs.lookup import first_entry
from ..state_dir import StateDir

ListRuns = Callable[[int | None], list[Json]]  # The rows of `ps`: all unfinished runs, and N finished ones or all.
Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]

ADDRESS = "127.0.0.1"
DEFAULT_PORT = 7463
DEFAULT_RUN_LIMIT = 100
# The parameters that each view reads from its address, and their defaults.
PARAMETERS: dict[str, dict[str, str | int]] = {
    "overview": {"q": "", "show": "", "group": "", "folder": "", "page": 1, "limit": 50},
    "group": {"group": ""},
    "output": {"log": "output.log", "page": 0, "q": "", "from": 0},
}
COOKIE_SECONDS = 90 * 24 * 3600
RUN_ID = "{run:[0-9]{8}-[0-9]{6}-[0-9a-f]{4}}"
HTML, JSON, METRICS = "text/html; charset=utf-8", "application/json", "text/plain; version=0.0.4; charset=utf-8"
HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "frame-ancestors 'none'",  # The rest of the policy is in each page.
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "Server": "supervisor",
    "X-Content-Type-Options": "nosniff",
}
IDLE_SECONDS = 90
TOKEN_PORT = re.compile(rb"port[0-9]+_")
# Any port, since a tunnel may end on another one.
LOOPBACK_HOST = re.compile(r"(localhost|127\.0\.0\.1|\[::1\])(:[0-9]{1,5})?", re.IGNORECASE)
COOKIE = "supervisor"


def token_file(home: StateDir) -> Path:
    return home.path / "dashboard.token"


def _save_token(home: StateDir, token: str) -> None:
    """Write the token to its file for scrapers, unless the file's last token was for another port.

    A scraper sends whatever the file holds to the port that it knows, where another user may now listen.
    """
    path = token_file(home)
    try:
        last = TOKEN_PORT.match(read_file(path, 4096)) if path.exists() else None
        if last is None or token.encode().startswith(last[0]):
            write_file(path, f"{token}\n".encode())
    except OSError as error:
        raise UsageError(f"cannot use {path}: {error.strerror}", hint="Remove it.") from None


class Authenticator:
    """Checks credentials. Listening on loopback is not enough: other users and every page in a browser can reach it.

    A browser sends a host's cookies to all of its ports, including another user's server. So our cookie is limited to a
    random path. That path alone grants nothing, so it is safe to show in an address bar.

    The secrets are valid only while this daemon has its port. Whoever takes the port next receives them from clients.
    """

    def __init__(self, port: int) -> None:
        self.token = f"port{port}_{secrets.token_urlsafe(32)}"
        self.url_prefix = f"/at/{secrets.token_hex(8)}/"
        self.cookie = secrets.token_hex(32)

    def revoke(self) -> None:
        self.token, self.cookie = secrets.token_hex(32), secrets.token_hex(32)

    def is_token(self, given: str) -> bool:
        return _constant_time_equal(given.strip(), self.token)

    def is_bearer(self, authorization: str) -> bool:
        scheme, _, given = authorization.partition(" ")
        return scheme.lower() == "bearer" and self.is_token(given)

    def is_session(self, path: str, cookie: str) -> bool:
        has_prefix = _constant_time_equal(path[: len(self.url_prefix)], self.url_prefix)
        return has_prefix and _constant_time_equal(cookie, self.cookie)


def _constant_time_equal(given: str, expected: str) -> bool:
    return given.isascii() and hmac.compare_digest(given, expected)


def _cross_origin_error(host: str, origins: list[str]) -> str | None:
    """Return why a request's Host or Origin is refused, if it is. This stops DNS rebinding and other sites' scripts."""
    if not LOOPBACK_HOST.fullmatch(host):
        return "the dashboard answers only as 127.0.0.1 or localhost. From elsewhere, use a tunnel: ssh -L"
    if any(origin.lower() != f"http://{host.lower()}" for origin in origins):
        return "the dashboard does not answer requests from other websites."
    return None


class WorkerReply(NamedTuple):
    status: int
    body: bytes  # For status 200 the content, gzipped on request. Otherwise an error message.


class PageWorker:
    """A child process that builds one response at a time. It starts on demand and is ended when idle.

    In a separate process, a long journal neither stalls the daemon nor stays in its memory.
    """

    def __init__(self) -> None:
        self._process: Process | None = None
        self._lock = asyncio.Lock()
        self._idle_timer: asyncio.Task[None] | None = None

    async def build(self, job: Json) -> WorkerReply:
        async with self._lock:
            if self._idle_timer:
                self._idle_timer.cancel()
            try:
                reply = await asyncio.wait_for(self._exchange(job), limits.MAX_DASHBOARD_BUILD_SECONDS)
            except (OSError, ValueError, EOFError, asyncio.TimeoutError):
                await self.close()
                return WorkerReply(503, b"the page could not be built in time or in memory. Try: supervisor report")
            except asyncio.CancelledError:
                await self.close()  # Otherwise the next request would get this one's reply.
                raise
            self._idle_timer = asyncio.create_task(self._close_when_idle())
            return reply

    async def _exchange(self, job: Json) -> WorkerReply:
        if self._process is None or self._process.returncode is not None:
            command = python_command("supervisor.web.worker_main")
            self._process = await asyncio.create_subprocess_exec(*command, stdin=PIPE, stdout=PIPE)
        stdin, stdout = self._process.stdin, self._process.stdout
        assert stdin and stdout
        stdin.write(json.dumps(job).encode() + b"\n")
        await stdin.drain()
        status, size = map(int, (await stdout.readline()).split())
        return WorkerReply(status, await stdout.readexactly(size))

    async def _close_when_idle(self) -> None:
        await asyncio.sleep(IDLE_SECONDS)
        self._idle_timer = None
        await self.close()

    async def close(self) -> None:
        if self._idle_timer:
            self._idle_timer.cancel()
        process, self._process = self._process, None
        if process:
            with contextlib.suppress(ProcessLookupError):
                process.kill()
            await process.communicate()


@contextlib.asynccontextmanager
async def serve_dashboard(home: StateDir, port: int | None, list_runs: ListRuns) -> AsyncIterator[tuple[str, str]]:
    """Run the dashboard, and yield its address and token. Without `port`, use the default, or else any free one."""
    wanted = DEFAULT_PORT if port is None else port
    access = Authenticator(wanted)
    dashboard = Dashboard(home, list_runs, access)
    silent_logger = logging.Logger(__name__, logging.CRITICAL)  # Do not log clients' malformed requests.
    line_limits = dict.fromkeys(("max_line_size", "max_field_size"), limits.MAX_DASHBOARD_LINE_BYTES)
    options: Json = {"shutdown_timeout": 0.5, "keepalive_timeout": 30, **line_limits}
    runner = web.AppRunner(dashboard.application(), access_log=None, logger=silent_logger, **options)
    await runner.setup()

    def connect() -> asyncio.Protocol:
        """Drop the oldest connections beyond the limit, so that nobody can use up the daemon's descriptors."""
        assert runner.server
        for oldest in runner.server.connections[: 1 - limits.MAX_DASHBOARD_CONNECTIONS]:
            if oldest.transport:
                oldest.transport.abort()
        return runner.server()

    try:
        with contextlib.ExitStack() as stack:
            listener = _bind(stack, (DEFAULT_PORT, 0) if port is None else (port,))
            stack.callback((await asyncio.get_running_loop().create_server(connect, sock=listener)).close)
            stack.callback(access.revoke)  # Open connections outlast the listener.
            actual = listener.getsockname()[1]
            if wanted in (0, actual):
                _save_token(home, access.token)
            yield f"http://{ADDRESS}:{actual}/", access.token
    finally:
        await runner.cleanup()
        await dashboard.close()


def _bind(stack: contextlib.ExitStack, ports: tuple[int, ...]) -> socket.socket:
    """Return a socket that listens on the first of these ports that is free."""
    for candidate in ports:
        try:
            with contextlib.ExitStack() as attempt:
                listener = attempt.enter_context(socket.create_server((ADDRESS, candidate)))
                _reserve_ipv6_port(attempt, listener.getsockname()[1])
                stack.push(attempt.pop_all())
                return listener
        except OSError as error:
            reason = os.strerror(error.errno or 0)
    raise UsageError(f"it cannot listen on port {candidate}: {reason}", hint="Change SUPERVISOR_DASHBOARD_PORT.")


def _reserve_ipv6_port(stack: contextlib.ExitStack, port: int) -> None:
    """Keep other users from this port of ::1, which a client that is given `localhost` tries first."""
    try:
        stack.enter_context(socket.socket(socket.AF_INET6)).bind(("::1", port))
    except OSError as error:
        if error.errno == errno.EADDRINUSE:  # Any other error means that this host has no IPv6.
            raise


class Dashboard:
    """The routes and their handlers."""

    def __init__(self, home: StateDir, list_runs: ListRuns, access: Authenticator) -> None:
        self._home, self._list_runs = home, list_runs
        self._access = access
        # Several workers, so that neither the list of runs nor a page of output waits for the report of a long run.
        self._list_worker, self._run_worker, self._output_worker = PageWorker(), PageWorker(), PageWorker()

    def application(self) -> web.Application:
        @web.middleware
        async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
            response = await self._check_request(request, handler)
            response.headers.update(HEADERS)
            return response

        routes = {
            "": self._list_handler("overview", HTML),
            f"runs/{RUN_ID}": self._run_handler("page", HTML),
            "compare": self._list_handler("group", HTML),
            "metrics": self._list_handler("metrics", METRICS),
            "api/v1/health": self._health,
            "api/v1/holds": self._list_handler("holds", JSON),
            "api/v1/runs": self._runs,
            f"api/v1/runs/{RUN_ID}": self._run_handler("show", JSON),
            f"api/v1/runs/{RUN_ID}/report": self._run_handler("report", JSON),
            f"api/v1/runs/{RUN_ID}/output": self._run_handler("output", JSON),
        }
        application = web.Application(middlewares=[guard])
        for prefix in ("/", self._access.url_prefix):
            application.add_routes([web.get(prefix + path, handler) for path, handler in routes.items()])
        return application

    async def close(self) -> None:
        await self._list_worker.close()
        await self._run_worker.close()
        await self._output_worker.close()

    async def _check_request(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        access, headers = self._access, request.headers
        if reason := _cross_origin_error(headers.get("Host", ""), headers.getall("Origin", [])):
            return _error_response(request, 403, reason)
        in_query = access.is_token(request.query.get("token", ""))
        in_session = access.is_session(request.path, request.cookies.get(COOKIE, ""))
        if not (in_query or in_session or access.is_bearer(headers.get("Authorization", ""))):
            reason = "this needs the daemon's current token. For the address with it, run: supervisor dashboard"
            return _error_response(request, 401, reason, {"WWW-Authenticate": "Bearer"})
        if request.method not in ("GET", "HEAD"):
            return _error_response(request, 405, "the dashboard is read-only.", {"Allow": "GET, HEAD"})
        if request.body_exists:
            return _error_response(request, 413, "a request to the dashboard must not have a body.")
        if request.match_info.http_exception:
            return _error_response(request, 404, "there is no such page. A run's page needs the run's full id.")
        if in_query and headers.get("Sec-Fetch-Mode") == "navigate":
            return self._start_session(request)
        try:
            return await handler(request)
        except UsageError as error:
            return _error_response(request, 400, str(error))

    def _start_session(self, request: web.Request) -> web.Response:
        """Redirect a browser, replacing the token in its address bar with a cookie."""
        prefix = self._access.url_prefix
        query = urlencode([(key, value) for key, value in request.query.items() if key != "token"])
        target = prefix + request.path.removeprefix(prefix).lstrip("/") + (query and f"?{query}")
        response = web.Response(status=303, headers={"Location": target})
        response.set_cookie(
            COOKIE, self._access.cookie, path=prefix, max_age=COOKIE_SECONDS, httponly=True, samesite="Lax"
        )
        return response

    async def _health(self, _: web.Request) -> web.Response:
        return web.json_response({"status": "ok", "version": VERSION})

    async def _runs(self, request: web.Request) -> web.Response:
        return web.json_response(await asyncio.to_thread(self._list_runs, _parse_limit(request)))

    def _list_handler(self, view: str, content_type: str) -> Handler:
        async def handle(request: web.Request) -> web.Response:
            job: Json = {"view": view, "query": _parse_query(request, view)}
            job["rows"] = [] if view == "holds" else await asyncio.to_thread(self._list_runs, None)
            return await _worker_response(request, self._list_worker, job, content_type)

        return handle

    def _run_handler(self, view: str, content_type: str) -> Handler:
        async def handle(request: web.Request) -> web.Response:
            run = request.match_info["run"]
            etag = await asyncio.to_thread(self._etag, run)
            if etag is None:
                return _error_response(request, 404, f"there is no run {run}.")
            if request.headers.get("If-None-Match") == etag:
                return web.Response(status=304, headers={"ETag": etag})
            job = {"view": view, "run": run, "query": _parse_query(request, view)}
            worker = self._output_worker if view == "output" else self._run_worker
            response = await _worker_response(request, worker, job, content_type)
            if response.status == 200:  # Otherwise a client could cache an error until the run changes.
                response.headers["ETag"] = etag
            return response

        return handle

    def _etag(self, run: str) -> str | None:
        """Return an ETag that changes when the run's record grows or is edited. None if there is no such run."""
        folder = self._home.run(run)
        queued = folder.pending.exists()
        sizes: list[int] = []
        with contextlib.suppress(OSError), os.scandir(folder.path) as files:
            sizes += (file.stat().st_size for file in files)
        start = first_entry(folder)
        has_copy = bool(start and start.data.copy and os.path.isdir(from_name(start.data.copy)))
        state = hash((queued, has_copy, len(sizes), sum(sizes), sealed_stamp(folder) or 0))
        return f'W/"{state:x}"' if queued or folder.path.is_dir() else None


def _parse_query(request: web.Request, view: str) -> Json:
    query: Json = {}
    for name, default in PARAMETERS.get(view, {}).items():
        given = request.query.get(name) or str(default)
        if isinstance(default, int) and not re.fullmatch("[0-9]{1,18}", given):
            raise UsageError(f"{name} must be a whole number, as in ?{name}={default}")
        query[name] = type(default)(given)
    return query


def _parse_limit(request: web.Request) -> int:
    given = request.query.get("limit", str(DEFAULT_RUN_LIMIT))
    if not re.fullmatch("[0-9]{1,9}", given) or int(given) > limits.MAX_DASHBOARD_RUNS:
        raise UsageError(f"limit must be a number from 0 to {limits.MAX_DASHBOARD_RUNS}.")
    return int(given)


async def _worker_response(request: web.Request, worker: PageWorker, job: Json, content_type: str) -> web.Response:
    use_gzip = bool(re.search(r"\bgzip\b(?!\s*;\s*q=0(?!\.0*[1-9]))", request.headers.get("Accept-Encoding", "")))
    status, body = await worker.build(job | {"gzip": use_gzip})
    if status != 200:
        return _error_response(request, status, body.decode())
    encoding = {"Content-Encoding": "gzip"} if use_gzip else {}
    return web.Response(body=body, headers={"Content-Type": content_type, **encoding})


def _error_response(request: web.Request, status: int, reason: str, headers: Json | None = None) -> web.Response:
    as_json = "/api/" in request.path
    body = json.dumps({"error": reason}) if as_json else f"supervisor: {reason}"
    return web.Response(status=status, text=f"{body}\n", content_type=JSON if as_json else None, headers=headers)
