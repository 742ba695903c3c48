"""A Docker engine of the tests' own, in a network namespace of its own, with one image: busybox and no libc."""

import io
import os
import shutil
import subprocess
import tarfile
import tempfile
from pathlib import Path

from .needs import need
from .project import until

IMAGE = "busybox:test"
BUSYBOX = "/bin/busybox"


def busybox_layer():
    layer = io.BytesIO()
    with tarfile.open(fileobj=layer, mode="w") as tar:
        tar.add(os.path.realpath(BUSYBOX), "bin/busybox")
        for name in set(subprocess.check_output([BUSYBOX, "--list"], text=True).split()) - {"busybox"}:
            link = tarfile.TarInfo(f"bin/{name}")
            link.type, link.linkname = tarfile.SYMTYPE, "busybox"
            tar.addfile(link)
    return layer.getvalue()


class Engine:
    def __enter__(self):
        import docker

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

        def connect():
            assert self.process.poll() is None, (folder / "log").read_text()
            try:
                return docker.APIClient(self.address, version="auto")
            except docker.errors.DockerException:
                return None

        self.api = until(connect, "dockerd")
        (folder / "socket").chmod(0o666)
        self.api.import_image_from_data(busybox_layer(), *IMAGE.split(":"), changes=["ENV FROM_IMAGE=yes"])
        return self

    def containers(self):
        return self.api.containers(all=True)

    def __exit__(self, *_):
        self.process.terminate()
        self.process.wait()
        subprocess.run(["umount", "-l", self.folder / "exec/netns/default"], capture_output=True)
        shutil.rmtree(self.folder, ignore_errors=True)
