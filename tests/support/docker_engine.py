"""Container engines of the tests' own, each in a network namespace of its own, with one image: busybox and no libc."""

import contextlib
import io
import json
import os
import shutil
import subprocess
import tarfile
import tempfile
from pathlib import Path

import psutil

from .needs import need, need_programs
from .project import TIMEOUT, until

IMAGE = "busybox:test"
BUSYBOX = "/bin/busybox"


def busybox_layer():
    layer = io.BytesIO()
    with tarfile.open(fileobj=layer, mode="w") as tar:
        tar.add("/usr/bin", "bin", recursive=False)
        tar.add(os.path.realpath(BUSYBOX), "bin/busybox")
        for name in set(subprocess.check_output([BUSYBOX, "--list"], text=True).split()) - {"busybox"}:
            link = tarfile.TarInfo(f"bin/{name}")
            link.type, link.linkname = tarfile.SYMTYPE, "busybox"
            tar.addfile(link)
    return layer.getvalue()


def _connect_and_import(address, process, log):
    """Wait until an engine answers, give it the image, and return its client."""
    import docker

    def connect():
        assert process.poll() is None, log.read_text()
        with contextlib.suppress(docker.errors.DockerException):
            return docker.APIClient(address, version="auto")

    api = until(connect, "the engine")
    api.import_image_from_data(busybox_layer(), IMAGE, changes=["ENV FROM_IMAGE=yes"])
    return api


class Engine:
    def __enter__(self):
        search = os.environ["PATH"] + ":/usr/sbin:/sbin"
        need(shutil.which("dockerd", path=search), "dockerd")
        need(os.path.exists(BUSYBOX), "busybox-static")
        self.folder = folder = Path(tempfile.mkdtemp(prefix="engine-", dir="/tmp"))
        folder.chmod(0o755)
        (folder / "config").write_text("{}")
        self.address = f"unix://{folder}/socket"
        options = (
            f"--config-file {folder}/config -H {self.address} --pidfile {folder}/pid --data-root {folder}/data "
            f"--exec-root {folder}/exec --bridge=none --iptables=false --ip-forward=false --cgroup-parent {folder.name}"
        )
        with open(folder / "log", "wb") as log:
            command = ["unshare", "-n", "sh", "-c", f"{BUSYBOX} ip link set lo up && exec dockerd {options}"]
            self.process = subprocess.Popen(command, env={"PATH": search}, stdout=log, stderr=log)
        self.api = _connect_and_import(self.address, self.process, folder / "log")
        (folder / "socket").chmod(0o666)
        return self

    def containers(self):
        return self.api.containers(all=True)

    def __exit__(self, *_):
        self.process.terminate()
        self.process.wait()
        subprocess.run(["umount", "-l", self.folder / "exec/netns/default"], capture_output=True)
        shutil.rmtree(self.folder, ignore_errors=True)


class RootlessEngine:
    """Docker or Podman as an ordinary user, who exists only in the engine's own mount namespace. Root starts it.

    Podman has one CDI device, `gpu`, which gives a container /dev/nvidiactl.
    """

    USER = 60004
    COMMANDS = {  # noqa: RUF012
        "docker": "/usr/share/docker.io/contrib/dockerd-rootless.sh -b none --iptables=false --storage-driver=vfs",
        # crun refuses a host with both versions of cgroups.
        "podman": "podman --runtime=runc --storage-driver=vfs --cgroup-manager=cgroupfs system service --time=0",
    }

    def __init__(self, kind, gpu="GPU-0"):
        self.kind, self._gpu = kind, gpu

    def __enter__(self):
        need_programs("newuidmap", *(["podman"] if self.kind == "podman" else ["rootlesskit", "slirp4netns"]))
        self.folder = folder = Path(tempfile.mkdtemp(prefix="engine-", dir="/var/tmp"))
        self.runtime = folder / "run"
        self.runtime.mkdir(mode=0o700)
        node = {"path": "/dev/nvidiactl", "hostPath": "/dev/null"}
        mount = {"containerPath": node["path"], "hostPath": node["hostPath"], "options": ["bind"]}
        device = {"name": self._gpu, "containerEdits": {"mounts": [mount]}}
        files = {
            "passwd": f"root:x:0:0::/root:/bin/sh\nengine:x:{self.USER}:{self.USER}::{folder}:/bin/sh\n",
            "subuid": "engine:700000:65536\n",
            "cdi.json": json.dumps({"cdiVersion": "0.3.0", "kind": "nvidia.com/gpu", "devices": [device]}),
        }
        for name, content in files.items():
            (folder / name).write_text(content)
        for path in (folder, self.runtime):
            os.chown(path, self.USER, self.USER)
        script = f"""set -e; {BUSYBOX} ip link set lo up; mount --make-rshared /
            mount --bind passwd /etc/passwd; mount --bind subuid /etc/subuid; mount --bind subuid /etc/subgid
            mount -t tmpfs -o mode=755 none /run; mkdir /run/cdi; cp cdi.json /run/cdi
            exec setpriv --reuid {self.USER} --regid {self.USER} --clear-groups {self.COMMANDS[self.kind]}"""
        env = {"PATH": "/usr/bin:/usr/sbin", "HOME": str(folder), "XDG_RUNTIME_DIR": str(self.runtime)}
        with open(folder / "log", "wb") as log:
            self.process = subprocess.Popen(
                ["unshare", "-nm", "sh", "-c", script], cwd=folder, env=env, stdout=log, stderr=log
            )
        socket = self.runtime / {"docker": "docker.sock", "podman": "podman/podman.sock"}[self.kind]
        self.address = f"unix://{socket}"
        self.api = _connect_and_import(self.address, self.process, folder / "log")
        return self

    def containers(self):
        return self.api.containers(all=True)

    def __exit__(self, *_):
        started = psutil.Process(self.process.pid).children(recursive=True)
        pause = self.runtime / "libpod/tmp/pause.pid"  # Podman leaves it behind, to keep its user namespace.
        for process in [psutil.Process(int(pause.read_text()))] if pause.exists() else []:
            process.kill()
        for process in (self.process, *started):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.terminate()
        self.process.wait()
        psutil.wait_procs(started, TIMEOUT)
        shutil.rmtree(self.folder, ignore_errors=True)
