"""Tests that boot a guest. Their files are named vm_*.py, so that only `make vm-test` collects them."""

import pytest

from vm import images
from vm.machine import Machine


@pytest.fixture(scope="session", params=images.DEBIAN_ARCH)
def booted(request, tmp_path_factory):
    machine = Machine(request.param, images.project_disk(request.param), tmp_path_factory.mktemp(request.param))
    machine.boot()
    yield machine
    machine.cut_power()
    for disk in machine.folder.glob("*.img"):
        disk.unlink()


@pytest.fixture
def guest(booted):
    """The running guest, which its tests share. Each starts with empty homes, and with user namespaces allowed."""
    booted.sh("sysctl kernel.unprivileged_userns_clone=1; find /home/* /srv/ana -mindepth 1 -delete", user="root")
    return booted


@pytest.fixture
def no_namespaces(guest):
    guest.sh("sysctl kernel.unprivileged_userns_clone=0", user="root")
    assert guest.execute("unshare --user true").code != 0


def pytest_runtest_logreport(report):
    """Show a failure at once, since the other tests may take an hour."""
    if report.failed:
        print(f"\n{report.longreprtext}", flush=True)
