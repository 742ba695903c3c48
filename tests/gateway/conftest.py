import contextlib
import socket
from urllib.parse import urlsplit

import pytest

from supervisor.backends.launcher import SandboxCommand
from supervisor.gateway.budget import ModelBudget
from supervisor.gateway.server import Egress, ModelGatewayConfig
from supervisor.policy.models import resolve_upstreams
from supervisor.policy.schema import Policy
from support.mock_model import MockModel


class LocalListeners:
    """Opens listening sockets in this process's network. In a real run they are opened inside the sandbox."""

    def __init__(self, own_network):
        self.own_network = own_network

    def listen(self, address, port=0):
        return socket.create_server((address, 0), family=socket.AF_INET6 if ":" in address else socket.AF_INET)

    def diag(self):
        return socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, 4)


class RunningEgress:
    def __init__(self):
        self.events, self.limits_reached, self.env = [], [], {}

    def connect(self, variable):
        parts = urlsplit(self.env[variable])
        return socket.create_connection((parts.hostname, parts.port), timeout=30)

    def exchange(self, variable, sent):
        """Send bytes, and return all that is received until the other side closes the connection."""
        with self.connect(variable) as connection, connection.makefile("rb") as reply:
            connection.sendall(sent)
            return reply.read()


@pytest.fixture
def model():
    with MockModel() as model:
        yield model


@pytest.fixture
def serve(monkeypatch):
    """Return a function that starts the proxy and the model gateway in this process, with a given policy."""
    for name in ("http_proxy", "https_proxy", "all_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)

    def serve(values, env=None, *, own_network=True):
        policy, served = Policy.model_validate(values), RunningEgress()
        budget = ModelBudget(policy, lambda limit, _: served.limits_reached.append(limit))
        models = ModelGatewayConfig(resolve_upstreams(policy, {}, env or {}), budget, lambda _: None)
        egress = Egress(policy, served.events.append, models)
        command = SandboxCommand(["agent"], "agent", {}, (0, 1, 2))
        served.env = stack.enter_context(egress.serving(command, LocalListeners(own_network))).env
        return served

    with contextlib.ExitStack() as stack:
        yield serve
