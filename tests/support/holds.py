"""Fake GPUs behind the real NVML binding, and helpers that take and release holds."""

import ctypes
import shlex
from pathlib import Path

from .needs import compile_c, with_private_mounts
from .project import SUPERVISOR, until

SOURCE = Path(__file__).with_name("fake_driver.c").read_text()


def uuid(index):
    return f"GPU-{0xA0 + index:02x}000000-0000-0000-0000-000000000000"


class FakeGpus:
    library = b""  # Compiled once.

    def __init__(self, project, count):
        self.project, self.count, self.folder = project, count, project.outside
        if not FakeGpus.library:
            FakeGpus.library = Path(compile_c(project, "fake.so", SOURCE, "-shared", "-fPIC", "-w")).read_bytes()
        for name in ("libnvidia-ml.so.1", "libcuda.so.1"):
            project.write(self.folder / name, FakeGpus.library, 0o755)
        project.env |= {"LD_LIBRARY_PATH": str(self.folder), "FAKE_GPUS": str(self.folder)}
        self.set("count", count)

    def set(self, name, value):
        self.project.write(self.folder / ".new", f"{value}\n").replace(self.folder / name)

    def load_here(self, monkeypatch):
        """Make this process use the fake driver and the project's lock folder, which saves starting supervisor."""
        import pynvml

        from supervisor.holds import nvml

        monkeypatch.setattr(pynvml, "nvmlLib", ctypes.CDLL(str(self.folder / "libnvidia-ml.so.1")))
        monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
        monkeypatch.setattr(nvml, "_load_nvml", lambda: pynvml)
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        for name in ("FAKE_GPUS", "SUPERVISOR_LOCK_DIR"):
            monkeypatch.setenv(name, self.project.env[name])
        return self

    def with_nodes(self, script):
        """Run a script where /dev has the driver's nodes. They are plain files, which the guards treat alike."""
        nodes = " ".join(["nvidiactl", "nvidia-uvm", *(f"nvidia{minor}" for minor in range(self.count))])
        return with_own_dev(self.project, f"(cd /dev; touch {nodes})\n{script}")


def with_own_dev(project, script):
    dev = project.base / "dev"
    set_up = f"""set -e; mkdir -p {dev}; mount -t tmpfs -o mode=755 none {dev}; cd {dev}; mkdir shm pts
        for node in null zero full random urandom tty; do touch $node; mount --bind /dev/$node $node; done
        mount --rbind /dev/pts pts; mount --rbind {dev} /dev; cd {project.root}; set +e
        """
    return with_private_mounts(project, set_up + script)


def start_hold(project, name, *flags, **options):
    """Start a `hold` that appends its name to `order` once granted, and runs until the file NAME.go exists."""
    script = (
        f'echo {name} >> order; echo "on $CUDA_VISIBLE_DEVICES" > {name}; until [ -e {name}.go ]; do sleep .02; done'
    )
    return project.spawn(SUPERVISOR, "hold", "--holder", name, *flags, "--", "sh", "-c", script, **options)


def start_holder(project, name, *flags, **options):
    process = start_hold(project, name, *flags, **options)
    project.wait_for(name)
    return process


def start_waiter(project, name, *flags, **options):
    process = start_hold(project, name, *flags, **options)
    process.message = process.stderr.readline().decode()
    assert "Waiting" in process.message, process.message
    return process


def release_holds(project, *names):
    for name in names:
        project.write(f"{name}.go", "")


def wait_for_grants(project, count):
    """Wait until `count` holds have been granted, and return their holders' names in order."""
    until(lambda: len(project.wait_for("order").split()) >= count)
    return project.wait_for("order").split()


def try_hold(project, *flags, **options):
    """Try once to take a hold. If it is granted, the command prints its GPUs."""
    return project.cli("hold", "--hold-timeout", "0", *flags, "--", "sh", "-c", "echo $CUDA_VISIBLE_DEVICES", **options)


def hold_line(*words):
    return shlex.join([SUPERVISOR, "hold", *words])
