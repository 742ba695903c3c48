import contextlib
import os
import signal

import pytest

from support.docker_engine import IMAGE, Engine
from support.fork_server import ForkServer
from support.needs import need
from support.project import Project
from support.queueing import DaemonDriver

SET_UPS = {"landlock": "sandbox.namespaces = false", "namespaces": "", "docker": f'sandbox.image = "{IMAGE}"'}
# For these it matters how supervisor's process starts, or what /proc shows of it. The others use the fork server.
NOT_FORKED = (
    *("test_guards.py", "test_everywhere.py", "test_old_hosts.py", "test_main.py", "test_install.py"),
    *("test_readme.py", "test_real_project.py"),
)


@pytest.fixture(scope="session")
def fork_server():
    with contextlib.closing(ForkServer()) as server:
        yield server


@pytest.fixture
def project(request, tmp_path):
    is_forked = request.path.name not in NOT_FORKED
    project = Project(tmp_path, request.getfixturevalue("fork_server") if is_forked else None)
    yield project
    project.close()


@pytest.fixture
def daemon(project):
    project.env["SUPERVISOR_DASHBOARD"] = "false"
    daemon = DaemonDriver(project)
    yield daemon
    daemon.close()


@pytest.fixture(scope="session")
def engine():
    with Engine() as engine:
        yield engine


def set_up(request, project, name):
    if name == "namespaces":
        need(project.execute("sh", "-c", "bwrap --unshare-pid --ro-bind / / true").code == 0, "a bubblewrap that works")
    if name == "docker":
        project.env["DOCKER_HOST"] = request.getfixturevalue("engine").address
    project.configure(SET_UPS[name])
    return name


@pytest.fixture
def landlock_alone(request, project):
    return set_up(request, project, "landlock")


@pytest.fixture
def namespaces(request, project):
    return set_up(request, project, "namespaces")


@pytest.fixture(params=["landlock", "namespaces"])
def on_the_host(request, project):
    return set_up(request, project, request.param)


@pytest.fixture(params=["namespaces", pytest.param("docker", marks=pytest.mark.root)])
def with_mounts(request, project):
    return set_up(request, project, request.param)


@pytest.fixture(params=["landlock", "namespaces", pytest.param("docker", marks=pytest.mark.root)])
def everywhere(request, project):
    return set_up(request, project, request.param)


# Root keeps some capabilities, may read anything, and gets /proc set up differently.
FOR_ROOT_TOO = ("test_guards.py", "test_everywhere.py", "test_commands.py")


def pytest_configure():
    # Background jobs and nohup start with these ignored, and every command of the tests would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGQUIT, signal.SIG_DFL)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)


def pytest_itemcollected(item):
    if item.path.name in FOR_ROOT_TOO:
        item.add_marker("root_too")


def pytest_runtest_setup(item):
    if item.get_closest_marker("root") and os.geteuid() != 0:
        pytest.skip("needs root")
    if item.get_closest_marker("nonroot") and os.geteuid() == 0:
        pytest.skip("needs a user other than root")
