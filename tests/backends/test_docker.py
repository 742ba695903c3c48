import os
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest

from supervisor.backends.bubblewrap import Mount
from supervisor.backends.container_config import ContainerConfig
from supervisor.backends.docker import Engine, find_socket
from supervisor.errors import UsageError
from support.docker_engine import IMAGE, busybox_layer
from support.needs import need_programs
from support.project import REPOSITORY, SUPERVISOR, Project, until


@pytest.fixture
def docker(project, engine):
    project.env["DOCKER_HOST"] = engine.address
    return engine


@pytest.mark.root
def test_container_is_locked_down_named_in_the_journal_and_removed(project, docker):
    script = "env; grep CapEff /proc/self/status; touch /x; command -v python3; echo up > up; read _"
    process = project.start(script, "--image", IMAGE, "--env", "MINE=1", stdin=-1)
    project.wait_for("up")
    (container,) = docker.containers()
    config = docker.api.inspect_container(container)["HostConfig"]
    done = project.finish(process)
    assert (config["ReadonlyRootfs"], config["PidsLimit"], config["ShmSize"] > 1 << 30) == (True, 32768, True)
    assert container["Labels"] == {"supervisor.run": done.id}
    assert {"FROM_IMAGE=yes", "MINE=1", "CapEff:\t0000000000000000"} <= set(done.out.splitlines())
    assert "python3" not in done.out and str(project.home) not in done.out and "Read-only" in done.err
    assert done.one("sandbox.start")["image"]["id"] == docker.api.inspect_image(IMAGE)["Id"]
    assert docker.containers() == []


@pytest.mark.root
def test_folder_outside_the_home_is_shown_read_only_if_granted(project, docker):
    data = project.write(project.outside / "data", "rows")
    script = f"cat {data}; echo more >> {data}"
    assert project.run(script, "--image", IMAGE, "--allow-read", str(project.outside)).out == data.read_text() == "rows"
    assert project.run(script, "--image", IMAGE).out == ""


@pytest.mark.root
def test_killed_supervisor_leaves_no_container(project, docker):
    process = project.start("echo up > up; sleep 600", "--image", IMAGE)
    project.wait_for("up")
    process.kill()
    until(lambda: docker.containers() == [])


@pytest.mark.root
def test_container_runs_as_the_caller(docker):
    with tempfile.TemporaryDirectory(dir="/tmp") as base:
        project = Project(Path(base))
        for folder in (project.base, project.root, project.home):
            os.chown(folder, 60003, 60003)
        options = {"user": 60003, "group": 60003, "extra_groups": [], "env": {"DOCKER_HOST": docker.address}}
        done = project.run("umask 077; mkdir o; echo x > o/f", "--image", IMAGE, "--artifact", "o/f", **options)
        assert (done.outcome, (project.root / "o/f").stat().st_uid) == ("passed", 60003), done


@pytest.mark.root
def test_missing_image_is_pulled_or_reported(project, docker):
    layer, machine = project.write(project.outside / "layer", busybox_layer()), docker.api.version()["Arch"]
    in_engine_network = ["nsenter", "-t", str(docker.process.pid), "-n", sys.executable]
    registry = project.spawn(*in_engine_network, REPOSITORY / "tests/support/registry.py", layer, machine)
    host = f"127.0.0.1:{int(registry.stdout.readline())}"
    done = project.run("echo hi", "--image", f"{host}/tiny")
    assert (done.out, "pulling" in done.err) == ("hi\n", True), done
    assert done.one("sandbox.start")["image"]["digests"][0].startswith(f"{host}/tiny@sha256:")
    missing = project.run("true", "--image", f"{host}/none")
    assert (missing.code, missing.made_run, "Check its name" in missing.err) == (125, False, True)


@pytest.mark.root
def test_command_that_the_image_lacks_is_not_started(project, docker):
    done = project.run(["python3"], "--image", IMAGE)
    assert (done.code, done.outcome, docker.containers()) == (125, "not-started", [])


@pytest.mark.root
def test_engine_on_another_kernel_is_refused(project, docker):
    done = project.execute("setarch", "--uname-2.6", SUPERVISOR, "run", "--image", IMAGE, "--", "true")
    assert (done.code, done.made_run, "runs on another kernel" in done.err) == (125, False, True), done


def test_no_engine_exits_125_with_the_fix(project):
    done = project.run("true", "--image", IMAGE, env={"DOCKER_HOST": f"unix://{project.outside}/none"})
    assert (done.code, done.made_run, "systemctl start docker" in done.err) == (125, False, True)


def test_container_requests_only_the_held_gpus_and_devices():
    mounts = [Mount("device", Path(node)) for node in ("/dev/nvidia2", "/dev/ttyUSB0")]
    config = ContainerConfig(Engine(None, "1", False, False, True), "image", [], {}, {}, mounts, False, ["GPU-a"])
    host = config.for_docker()["HostConfig"]
    assert [request["DeviceIDs"] for request in host["DeviceRequests"]] == [["GPU-a"]]
    assert [device["PathOnHost"] for device in host["Devices"]] == ["/dev/ttyUSB0"]
    assert config.for_podman()["devices"] == [{"path": "/dev/ttyUSB0"}, {"path": "nvidia.com/gpu=GPU-a"}]
    assert replace(config, gpus=[]).for_docker()["HostConfig"]["DeviceRequests"] == []


def test_engine_is_the_one_that_the_docker_command_would_use(project):
    need_programs("docker")
    env, host = {"HOME": str(project.home)}, f"{project.outside}/a.sock"
    for name, address in (("near", f"unix://{host}"), ("far", "ssh://me@far.invalid")):
        assert project.execute("docker", "context", "create", name, "--docker", f"host={address}").code == 0
    assert project.execute("docker", "context", "use", "far").code == 0
    with pytest.raises(UsageError, match=r'context "far" leads to ssh://me@far.invalid.*must be on this machine'):
        find_socket(env)
    assert find_socket(env | {"DOCKER_CONTEXT": "near"}) == host
    assert find_socket({"DOCKER_CONFIG": f"{project.home}/.docker", "DOCKER_CONTEXT": "near"}) == host
    assert find_socket(env | {"DOCKER_CONTEXT": "near", "DOCKER_HOST": "unix:///b"}) == "/b"
    with pytest.raises(UsageError, match='"gone" is not in'):
        find_socket(env | {"DOCKER_CONTEXT": "gone"})
    for content in ("{", "[1]", '{"currentContext": 1}'):
        project.write(project.home / ".docker/config.json", content)
        with pytest.raises(UsageError, match=r"config\.json is damaged"):
            find_socket(env)
