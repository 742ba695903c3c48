"""What a command needs in order to use what is held for it: device nodes, and variables."""

import contextlib
import glob
import os
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from . import nvml
from .nvml import Gpu
from .taking import Held
from .wanted import is_device

SHARED_NODES = ("nvidiactl", "nvidia-uvm", "nvidia-uvm-tools", "nvidia-caps", "dxg")
MODPROBE_SECONDS = 30


def device_nodes(held: Held) -> list[Path]:
    nodes = [Path(resource) for resource in held.resources if is_device(resource)]
    if held.gpus:
        _make_uvm_node()
        names = [*SHARED_NODES, *(f"nvidia{gpu.minor}" for gpu in held.gpus)]
        nodes += [Path("/dev", name) for name in names if os.path.exists(f"/dev/{name}")]
    return nodes


def _make_uvm_node() -> None:
    """CUDA makes it on first use with a setuid helper, which cannot work in a sandbox."""
    helper = shutil.which("nvidia-modprobe", path="/usr/bin:/usr/sbin:/usr/local/bin")
    if helper and not os.path.exists("/dev/nvidia-uvm"):
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            subprocess.run([helper, "-u", "-c=0"], capture_output=True, timeout=MODPROBE_SECONDS, check=False)


def cuda_variables(indices: Sequence[int]) -> dict[str, str]:
    """Numbers, since some programs crash on UUIDs, and the order under which they are nvidia-smi's."""
    return {"CUDA_VISIBLE_DEVICES": ",".join(map(str, indices)), "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}


def gpu_count() -> int:
    """Starting the driver can take seconds, so its nodes are counted where it has them."""
    if nodes := glob.glob("/dev/nvidia[0-9]*"):
        return len(nodes)
    try:
        return len(nvml.list_gpus())
    except nvml.DriverError:
        return 0


def indices_inside(gpus: list[Gpu], seen_inside: list[str]) -> list[int]:
    """Where the driver leaves out the GPUs that it cannot open, it counts the rest from 0."""
    if all(gpu.uuid in seen_inside for gpu in gpus):
        return [seen_inside.index(gpu.uuid) for gpu in gpus]
    return [gpu.index for gpu in gpus]
