"""`--image` on rootless Docker and rootless Podman, which an ordinary user runs."""

import os
import socket
import sys
import tempfile
from pathlib import Path

import pytest

from supervisor.gateway.clients import PeerLookup
from support.docker_engine import IMAGE, RootlessEngine
from support.holds import FakeGpus, uuid
from support.project import REPOSITORY, SUPERVISOR, Project, until

pytestmark = pytest.mark.root
USER = RootlessEngine.USER
AS_USER = {"user": USER, "group": USER, "extra_groups": []}
AGENT = """umask 077; mkdir out; echo x > out/f; env; grep -E 'Cap(Eff|Prm|Amb)' /proc/self/status
for act in 'touch /x' 'touch /run/x' 'touch tests,rw/new' 'cat keys/id' 'cat .env'; do $act && echo allowed $act; done
ls /sys/class/net"""
WITH_MODEL = [sys.executable, REPOSITORY / "tests/support/mock_model.py", "liar", "env", "ANTHROPIC_BASE_URL={url}"]
CALL_MODEL = """wget -qO- --post-data '{"model": "m", "messages": []}' $ANTHROPIC_BASE_URL/v1/messages"""


@pytest.fixture
def project():
    with tempfile.TemporaryDirectory(dir="/tmp") as base:
        yield Project(Path(base))


@pytest.mark.parametrize("kind", ["docker", "podman"])
def test_users_engine_is_found_and_its_container_is_guarded_and_writes_as_the_user(project, kind):
    for path in ("tests,rw/t", "keys/id", ".env"):
        project.write(path, "secret")
    flags = ["--image", IMAGE, "--contract", "test -s out/f", "--protect", "tests,rw/"]
    flags += project.policy('sandbox.hide = ["keys", ".env"]\nnetwork.mode = "none"')
    models = project.policy('sandbox.env = ["ANTHROPIC_BASE_URL"]\nrecord.models = true\n[[model]]\napi = "anthropic"')
    FakeGpus(project, 2)
    for path in (project.base, *project.base.rglob("*")):
        os.chown(path, USER, USER)

    with RootlessEngine(kind, uuid(0)) as engine:
        project.env["XDG_RUNTIME_DIR"] = str(engine.runtime)
        done = project.run(AGENT, *flags, **AS_USER)
        assert done.code == 0 and (project.root / "out/f").stat().st_uid == USER, done
        assert "allowed" not in done.out and "FROM_IMAGE=yes" in done.out and done.out.endswith("\nlo\n"), done
        assert done.out.count("\t0000000000000000") == 3 and done.changes("out/f")
        assert "has no cgroup to cap" in done.err
        start = done.one("sandbox.start")
        assert (start["guards"], start["unguarded"]) == (["landlock", "seccomp", "container"], [])

        # On an open network, the gateway serves only our user, who has another id in the container.
        call = ["run", "--image", IMAGE, *models, "--", "sh", "-c", CALL_MODEL]
        called = project.execute(*WITH_MODEL, SUPERVISOR, *call, **AS_USER)
        assert (called.code, len(called.data("model.call"))) == (0, 1), called

        held = project.run("test -e /dev/nvidiactl", "--image", IMAGE, "--gpu", "0", **AS_USER)
        assert held.code == (0 if kind == "podman" else 125), held
        missing = project.run("true", "--image", IMAGE, "--gpu", "1", **AS_USER)
        assert (missing.code, "nvidia-ctk" in missing.err) == (125, True), missing
        until(lambda: engine.containers() == [])

        as_root = {"DOCKER_HOST": engine.address, "SUPERVISOR_HOME": str(project.outside / "state")}
        assert "Use an engine of your own" in project.run("true", "--image", IMAGE, env=as_root).err


def test_gateway_tells_our_user_from_another_by_the_owner_of_its_own_end():
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.create_connection(server.getsockname()) as client,
        server.accept()[0] as accepted,
        socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, 4) as diag,
    ):
        peers, ends = PeerLookup(diag, own_network=False), (server.getsockname(), client.getsockname())
        os.fchown(client.fileno(), USER, USER)
        assert peers.identify(*ends).is_untrusted
        os.fchown(accepted.fileno(), USER, USER)
        assert not peers.identify(*ends).is_untrusted
