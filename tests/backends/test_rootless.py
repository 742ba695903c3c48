"""`--image` on rootless Docker and rootless Podman, which an ordinary user runs."""

import os
import tempfile
from pathlib import Path

import pytest

from support.docker_engine import IMAGE, RootlessEngine
from support.holds import FakeGpus, uuid
from support.project import Project, until

pytestmark = pytest.mark.root
USER = RootlessEngine.USER
AS_USER = {"user": USER, "group": USER, "extra_groups": []}
AGENT = """umask 077; mkdir out; echo x > out/f; env; grep -E 'Cap(Eff|Prm|Amb)' /proc/self/status
for act in 'touch /x' 'touch /run/x' 'touch tests,rw/new' 'cat keys/id' 'cat .env'; do $act && echo allowed $act; done
ls /sys/class/net"""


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

        held = project.run("test -e /dev/nvidiactl", "--image", IMAGE, "--gpu", "0", **AS_USER)
        assert held.code == (0 if kind == "podman" else 125), held
        missing = project.run("true", "--image", IMAGE, "--gpu", "1", **AS_USER)
        assert (missing.code, "nvidia-ctk" in missing.err) == (125, True), missing
        until(lambda: engine.containers() == [])

        as_root = {"DOCKER_HOST": engine.address, "SUPERVISOR_HOME": str(project.outside / "state")}
        assert "Use an engine of your own" in project.run("true", "--image", IMAGE, env=as_root).err
