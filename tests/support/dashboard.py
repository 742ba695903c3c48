"""A real daemon with its dashboard, and an HTTP client for it."""

import contextlib
import http.client
import json
from urllib.parse import urlsplit

from .inprocess import call
from .project import SUPERVISOR


class DashboardClient:
    def __init__(self, project, port="0"):
        self.project = project
        self.daemon = project.spawn(SUPERVISOR, "daemon", env={"SUPERVISOR_DASHBOARD_PORT": port})
        while b'"dashboard.' not in (line := self.daemon.stderr.readline()):
            assert line, "the daemon has ended"
        self.log_line, self.command = line.decode(), call(project, "dashboard", "--json")
        if self.command.code == 0:
            self.url, self.address, self.token = (self.command.json[key] for key in ("url", "address", "token"))
            self.port = urlsplit(self.url).port

    def get(self, path, method="GET", body=None, **headers):
        """Send a request with the token, unless `Authorization` is given."""
        headers = {"Authorization": f"Bearer {self.token}"} | {k.replace("_", "-"): v for k, v in headers.items()}
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)) as connection:
            connection.request(method, path, body, {name: value for name, value in headers.items() if value})
            reply = connection.getresponse()
            reply.body = reply.read()
        return reply

    def json(self, path):
        reply = self.get(f"/api/v1/{path}")
        assert reply.status == 200, reply.body
        return json.loads(reply.body)
