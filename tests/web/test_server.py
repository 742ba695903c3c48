"""The dashboard, mostly of a real daemon, over HTTP and in Chromium."""

import asyncio
import contextlib
import gzip
import http.client
import http.server
import json
import re
import shutil
import signal
import socket
import threading
from urllib.parse import urlsplit

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from supervisor import limits
from supervisor.state_dir import StateDir
from supervisor.web import server
from supervisor.web.server import token_file
from support.dashboard import DashboardClient
from support.holds import FakeGpus, uuid
from support.inprocess import call
from support.markup import HOSTILE, TAG
from support.project import SUPERVISOR, Project, until

LONG_PURPOSE = "the ablation for the second table of the paper, with three seeds, which must be done by Friday"


@pytest.fixture(scope="module")
def dashboard(request, tmp_path_factory):
    """One run has passed and one failed; one holds the first of two GPUs, and one is queued after it."""
    project = Project(tmp_path_factory.mktemp("dashboard"))
    request.addfinalizer(project.close)
    FakeGpus(project, 2).set("0.used", 3)
    dashboard = DashboardClient(project)
    dashboard.passed = project.run("true", "--contract", "true").id
    dashboard.failed = project.run(["true", HOSTILE], "--contract", "exit 4").id
    flags = ("--detach", "--env", "FAKE_GPUS", "--gpu", "0", "--holder", HOSTILE, "--purpose", TAG)
    dashboard.running = project.run("echo up > up; sleep 600", *flags).out.strip()
    dashboard.queued = project.run(["echo", HOSTILE], "--detach", "--after", dashboard.running).out.strip()
    project.wait_for("up")
    waiters = [project.spawn(SUPERVISOR, "hold", "--gpu", "0", "--purpose", LONG_PURPOSE, "--", "true")]
    waiters[0].stderr.readline()
    waiters.append(project.spawn(SUPERVISOR, "hold", "--gpu", "0", "--purpose", "second", "--", "true"))
    waiters[1].stderr.readline()
    yield dashboard
    assert call(project, "stop", "--all").code == 0


def test_server_listens_only_on_loopback_and_keeps_its_token_private(dashboard):
    listening = [
        connection.laddr
        for connection in psutil.Process(dashboard.daemon.pid).net_connections()
        if connection.status == "LISTEN"
    ]
    assert listening == [("127.0.0.1", dashboard.port)]
    assert (dashboard.project.state / "dashboard.token").stat().st_mode & 0o777 == 0o600
    assert dashboard.token not in dashboard.log_line + call(dashboard.project, "dashboard", "--check").err


def test_every_route_needs_the_token(dashboard):
    run = dashboard.passed
    pages = ["/", f"/runs/{run}", "/metrics", "/api/v1/health", "/api/v1/holds", "/api/v1/runs"]
    for path in [*pages, f"/api/v1/runs/{run}", f"/api/v1/runs/{run}/report"]:
        assert (
            dashboard.get(path).status
            == dashboard.get(f"{path}?token={dashboard.token}", Authorization="").status
            == 200
        )
        for wrong in ("", "Bearer", f"Bearer {dashboard.token[:-1]}", f"Basic {dashboard.token}", "Bearer caf\xe9"):
            refused = dashboard.get(f"{path}?token=%ff", Authorization=wrong)
            assert refused.status == 401 and b"supervisor dashboard" in refused.body


def test_another_host_or_origin_is_refused_even_with_the_token(dashboard):
    for host in ("localhost:9000", "LOCALHOST", "[::1]:80"):
        assert dashboard.get("/api/v1/runs", Host=host, Origin=f"http://{host}").status == 200
    for host in ("example.org", f"example.org:{dashboard.port}", "localhost.example.org", "127.0.0.1@example.org"):
        assert dashboard.get("/api/v1/runs", Host=host).status == 403
    for origin in ("http://example.org", "null", f"http://127.0.0.1:{dashboard.port + 1}"):
        assert dashboard.get("/api/v1/runs", Origin=origin).status == 403


def test_writing_malformed_and_oversized_requests_are_refused(dashboard):
    for method in ("POST", "PUT", "DELETE", "OPTIONS"):
        assert dashboard.get(f"/api/v1/runs/{dashboard.passed}", method).status == 405
    assert dashboard.get("/", body=b"x" * 100).status == 413
    assert dashboard.get("/" + "x" * 9000).status == dashboard.get("/", Cookie="x" * 9000).status == 400
    for path in ("/runs/../key.pem", "/runs/..%2Fkey.pem", "/runs/last", "/api/v1/runs/20200101-000000-0000"):
        assert dashboard.get(path).status == 404
    assert "from 0 to 500" in json.loads(dashboard.get("/api/v1/runs?limit=-1").body)["error"]
    with socket.create_connection(("127.0.0.1", dashboard.port)) as raw:
        raw.sendall(b"\x00\xff not http\r\n\r\n")
        assert b" 400 " in raw.recv(100)
    assert dashboard.json("health")["status"] == "ok"


def test_idle_connections_neither_use_up_descriptors_nor_block_other_clients(dashboard):
    with contextlib.ExitStack() as stack:
        for _ in range(3 * limits.MAX_DASHBOARD_CONNECTIONS):
            stack.enter_context(socket.create_connection(("127.0.0.1", dashboard.port)))
        assert dashboard.json("health")["status"] == "ok"
        until(
            lambda: (
                dashboard.json("health")
                and psutil.Process(dashboard.daemon.pid).num_fds() < limits.MAX_DASHBOARD_CONNECTIONS + 40
            )
        )


def test_api_returns_the_same_json_as_the_commands(dashboard):
    def cli(*arguments):
        return call(dashboard.project, *arguments, "--json").json

    def without_seconds(rows):
        return [row | {"seconds": None} for row in rows]

    assert [row["state"] for row in dashboard.json("runs")] == ["done", "done", "running", "queued"]
    assert without_seconds(dashboard.json("runs?limit=1")) == without_seconds(cli("ps", "-n", "1"))
    for run in (dashboard.failed, dashboard.queued):
        assert dashboard.json(f"runs/{run}") == cli("show", run)
        assert dashboard.json(f"runs/{run}/report") == cli("report", run)
    holds = dashboard.project.cli("holds", "--json").json
    assert without_seconds(dashboard.json("holds")["resources"]) == without_seconds(holds["resources"])
    gzipped = dashboard.get(f"/runs/{dashboard.failed}", Accept_Encoding="gzip")
    assert gzip.decompress(gzipped.body) == dashboard.get(f"/runs/{dashboard.failed}").body
    assert dashboard.get(f"/runs/{dashboard.failed}", If_None_Match=gzipped.headers["ETag"]).status == 304


def test_prometheus_reads_the_metrics(dashboard):
    families = text_string_to_metric_families(dashboard.get("/metrics").body.decode())
    samples = [sample for family in families for sample in family.samples]
    labels = ("gpu", "resource", "state", "outcome", "holder", "user", "version")
    found = {(s.name, *(s.labels[key] for key in sorted(s.labels, key=labels.index))): s.value for s in samples}
    assert found["supervisor_runs", "running"] == found["supervisor_runs", "queued"] == 1
    assert [found["supervisor_recent_runs", outcome] for outcome in ("passed", "failed", "void")] == [1, 1, 0]
    assert found["supervisor_gpu_memory_used_bytes", "0", uuid(0)] == 3 << 30
    assert found["supervisor_hold", uuid(1), "free"] == 1
    assert [key[1:4] for key in found if "held" in key] == [(uuid(0), "held", HOSTILE)]


def test_front_page_shows_recent_runs_the_queue_and_the_gpus_as_text(dashboard, browser):
    browser.open(dashboard.url, width=360)
    until(lambda: "exit status 4" in browser.text("#look"), "the failed run's reason")
    assert browser.text("h1") == "1 of 2 runs needs a look"
    assert browser.text(".why") == "4 runs in all: 1 passed, 1 failed, 1 running, 1 queued."
    assert f"It waits for run {dashboard.running}." in browser.text("#queue")
    first, second = browser.texts(".holds li")
    assert first.startswith(f"GPU 0 held Fake H100 {HOSTILE}") and TAG in browser.text(".purpose")
    assert second.startswith("GPU 1 free Fake H100")
    browser.until(lambda: len(browser.texts("#waiters li")) == 2)
    assert all(" wants GPU 0 " in waiter for waiter in browser.texts("#waiters li"))
    assert browser.texts("#waiters .purpose") == [LONG_PURPOSE, "second"]
    assert browser.js("return [...document.querySelectorAll('.purpose')].every(p => p.scrollWidth <= p.clientWidth)")
    assert browser.js("return [document.images.length, document.scripts.length]") == [0, 1]
    assert browser.js("return document.documentElement.scrollWidth") <= 360
    browser.click("#queue a")
    assert browser.text("h1") == "queued"
    browser.click(".brand")
    browser.click("#look a")
    assert browser.driver.title == f"FAILED · {dashboard.failed}"
    assert browser.console_errors() == []


def test_browser_leaks_no_secret_to_its_address_bar_or_to_another_port(dashboard, browser):
    class Neighbour(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            cookies[self.path] = self.headers["Cookie"]
            self.send_error(404)

    cookies = {}
    browser.open(dashboard.url)
    prefix = urlsplit(browser.driver.current_url).path
    assert dashboard.token not in browser.driver.current_url + browser.driver.page_source
    assert dashboard.get(prefix, Authorization="").status == 401
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Neighbour) as neighbour:
        threading.Thread(target=neighbour.serve_forever, args=[0.02], daemon=True).start()
        for path in ("/", "/at/", prefix):
            browser.open(f"http://127.0.0.1:{neighbour.server_port}{path}")
        neighbour.shutdown()
    assert cookies["/"] is cookies["/at/"] is None
    # The cookie is valid, so only its path protected it.
    assert dashboard.get(prefix, Authorization="", Cookie=cookies[prefix]).status == 200
    assert dashboard.get("/", Authorization="", Cookie=cookies[prefix]).status == 401


def test_killed_worker_is_replaced(dashboard):
    dashboard.json("holds")
    workers = [
        child for child in psutil.Process(dashboard.daemon.pid).children() if "web.worker_main" in child.cmdline()[-1]
    ]
    assert workers
    for worker in workers:
        worker.kill()
    until(lambda: not any(map(psutil.Process.is_running, workers)))
    until(lambda: dashboard.get("/api/v1/holds").status == 200)


def test_queue_works_when_the_dashboards_port_is_taken(project):
    assert "no daemon is running" in call(project, "dashboard", "--check").err
    with socket.create_server(("127.0.0.1", 0)) as taken:
        command = DashboardClient(project, str(taken.getsockname()[1])).command
    assert command.code == 125 and re.search("already in use.*SUPERVISOR_DASHBOARD_PORT", command.err)
    assert project.cli("wait", project.run("true", "--detach").out.strip()).code == 0


def test_queued_run_shows_no_figures(dashboard):
    pages = [dashboard.get(f"/runs/{run}").body.decode() for run in (dashboard.queued, dashboard.running)]
    assert [('id="figures"' in page, 'id="changes"' in page) for page in pages] == [(False, False), (True, True)]
    markdown = [
        call(dashboard.project, "report", run, "--format", "markdown").out
        for run in (dashboard.queued, dashboard.running)
    ]
    assert "has not started." in markdown[0] and " so far, with " in markdown[1]


def test_error_response_has_no_etag(dashboard):
    folder = dashboard.project.state / "runs/20200101-000000-0000"
    dashboard.project.write(folder / "journal.jsonl", "broken\n")
    try:
        reply = dashboard.get(f"/api/v1/runs/{folder.name}/report")
    finally:
        shutil.rmtree(folder)
    assert (reply.status, reply.getheader("ETag")) == (422, None)


def test_secrets_that_clients_keep_are_useless_against_the_next_daemon(project):
    first = DashboardClient(project)
    session = first.get(f"/?token={first.token}", Sec_Fetch_Mode="navigate")
    page, cookie = session.getheader("Location") + "api/v1/health", session.getheader("Set-Cookie").partition(";")[0]
    attempts = [
        (page, {"Authorization": "", "Cookie": cookie}),
        (f"/api/v1/health?token={first.token}", {"Authorization": ""}),
        ("/api/v1/health", {"Authorization": f"Bearer {token_file(StateDir(project.state)).read_text().strip()}"}),
    ]
    assert [first.get(path, **headers).status for path, headers in attempts] == [200] * 3
    first.daemon.kill()
    first.daemon.wait()
    second = DashboardClient(project)
    assert [second.get(path, **headers).status for path, headers in attempts] == [401] * 3
    assert token_file(StateDir(project.state)).read_text() == f"{second.token}\n"


def test_token_file_is_valid_only_while_the_daemon_has_the_port_that_scrapers_know(tmp_path, monkeypatch):
    async def start(port=None):
        """Return the dashboard's port, and whether the file holds its token."""
        async with server.serve_dashboard(home, port, lambda _: []) as (address, token):
            return urlsplit(address).port, token_file(home).read_text().strip() == token

    home = StateDir(tmp_path)
    token_file(home).write_text("aB3-" * 8)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        monkeypatch.setattr(server, "DEFAULT_PORT", default := taken.getsockname()[1])
        other, is_saved = asyncio.run(start())
        assert other != default and not is_saved
    assert asyncio.run(start()) == asyncio.run(start()) == (default, True)
    assert asyncio.run(start(other)) == (other, False)
    token_file(home).unlink()
    assert asyncio.run(start(other)) == (other, True)


def test_nobody_else_can_answer_as_localhost_on_the_dashboards_port(dashboard):
    with pytest.raises(OSError):
        socket.create_server(("::1", dashboard.port), family=socket.AF_INET6)


def test_worker_is_ended_when_idle_or_too_slow(project, monkeypatch):
    async def ask():
        worker = server.PageWorker()
        job = {"view": "holds", "gzip": False}
        assert (await worker.build(job)).status == 200
        (stuck := worker._process).send_signal(signal.SIGSTOP)
        with monkeypatch.context() as patch:
            patch.setattr(limits, "MAX_DASHBOARD_BUILD_SECONDS", 0.02)
            assert ((await worker.build(job)).status, stuck.returncode) == (503, -signal.SIGKILL)
        assert (await worker.build(job)).status == 200
        await asyncio.wait_for(worker._process.wait(), 60)

    for name, value in project.env.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(server, "IDLE_SECONDS", 0)
    asyncio.run(ask())
