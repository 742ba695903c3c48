"""Access to NVIDIA GPUs: queries to the driver through NVML, and the device nodes and variables that CUDA needs."""

import contextlib
import ctypes
import glob
import os
import shutil
import subprocess
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

LIBRARY = "libnvidia-ml.so.1"
SHARED_NODES = ("nvidiactl", "nvidia-uvm", "nvidia-uvm-tools", "nvidia-caps", "dxg")
MODPROBE_SECONDS = 30


class DriverError(Exception):
    """The NVIDIA driver could not answer."""


class NoDriver(DriverError):
    """No NVIDIA driver is installed."""


@dataclass(frozen=True)
class Gpu:
    index: int  # As in nvidia-smi.
    uuid: str = ""
    name: str = ""
    minor: int | None = None
    error: str | None = None  # The driver's error, if it could not identify this GPU.

    def __str__(self) -> str:
        return f"GPU {self.index}"


@dataclass(frozen=True)
class GpuLoadAndMemory:
    """A GPU's load in percent, and its memory in bytes."""

    load: int | None
    memory_used: int | None
    memory_total: int | None


@cache
def _load_nvml() -> Any:
    try:
        ctypes.CDLL(LIBRARY)  # Most machines have no driver, and can skip the slow import below.
    except OSError:
        raise NoDriver(f"there is no NVIDIA driver here ({LIBRARY} was not found)") from None
    import pynvml

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        raise DriverError(f"the NVIDIA driver does not answer ({error})") from None
    return pynvml


@contextlib.contextmanager
def _driver() -> Iterator[Any]:
    """Yield the NVML module, and turn its errors into DriverError."""
    nvml = _load_nvml()
    try:
        yield nvml
    except nvml.NVMLError as error:
        raise DriverError(f"the NVIDIA driver failed ({error})") from None


def _query_or_none(query: Callable[[], Any]) -> Any:
    with contextlib.suppress(DriverError), _driver():
        return query()
    return None


def list_gpus() -> list[Gpu]:
    with _driver() as nvml:
        return [_query_gpu(index) for index in range(nvml.nvmlDeviceGetCount())]


def _query_gpu(index: int) -> Gpu:
    try:
        with _driver() as nvml:
            handle = nvml.nvmlDeviceGetHandleByIndex(index)
            minor = _query_or_none(lambda: nvml.nvmlDeviceGetMinorNumber(handle))
            return Gpu(index, nvml.nvmlDeviceGetUUID(handle), nvml.nvmlDeviceGetName(handle), minor)
    except DriverError as error:
        return Gpu(index, error=str(error))


def compute_processes(gpu: Gpu) -> dict[int, int | None]:
    """Return the GPU memory in bytes, by pid, of each process that has a compute context on this GPU."""
    with _driver() as nvml:
        handle = nvml.nvmlDeviceGetHandleByIndex(gpu.index)
        try:
            processes = nvml.nvmlDeviceGetComputeRunningProcesses(handle)
        except nvml.NVMLError_FunctionNotFound:
            processes = nvml.nvmlDeviceGetComputeRunningProcesses_v2(handle)  # Drivers before 510.
        return {process.pid: process.usedGpuMemory for process in processes}


def usage(gpu: Gpu) -> GpuLoadAndMemory:
    """Return a GPU's load and memory use, with None for what the driver does not report."""
    nvml = _load_nvml()
    load = _query_or_none(lambda: nvml.nvmlDeviceGetUtilizationRates(nvml.nvmlDeviceGetHandleByIndex(gpu.index)))
    memory = _query_or_none(lambda: nvml.nvmlDeviceGetMemoryInfo(nvml.nvmlDeviceGetHandleByIndex(gpu.index)))
    return GpuLoadAndMemory(load and load.gpu, memory and memory.used, memory and memory.total)


def shares_host_memory(gpu: Gpu) -> bool:
    """Return whether a GPU allocates from the host's memory, as a DGX Spark's does. No process's pages show that."""
    if any(word in ("GB10", "Thor", "Orin") for word in gpu.name.split()):
        return True
    with contextlib.suppress(DriverError), _driver() as nvml:
        try:
            return not nvml.nvmlDeviceGetMemoryInfo(nvml.nvmlDeviceGetHandleByIndex(gpu.index)).total
        except nvml.NVMLError_NotSupported:
            return True
    return False


def gpu_device_nodes(gpus: list[Gpu]) -> list[Path]:
    """Return the paths in /dev that CUDA opens to use these GPUs."""
    if not gpus:
        return []
    # CUDA would create /dev/nvidia-uvm with this setuid helper, which cannot work in a sandbox.
    helper = shutil.which("nvidia-modprobe", path="/usr/bin:/usr/sbin:/usr/local/bin")
    if helper and not os.path.exists("/dev/nvidia-uvm"):
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            subprocess.run([helper, "-u", "-c=0"], capture_output=True, timeout=MODPROBE_SECONDS, check=False)
    names = [*SHARED_NODES, *(f"nvidia{gpu.minor}" for gpu in gpus)]
    return [Path("/dev", name) for name in names if os.path.exists(f"/dev/{name}")]


def cuda_variables(indices: Sequence[int]) -> dict[str, str]:
    """Return the variables that select these GPUs by nvidia-smi's numbers. Some programs crash on UUIDs."""
    return {"CUDA_VISIBLE_DEVICES": ",".join(map(str, indices)), "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}


def gpu_count() -> int:
    """Count the machine's GPUs, by their device nodes if possible, since starting the driver can take seconds."""
    if nodes := glob.glob("/dev/nvidia[0-9]*"):
        return len(nodes)
    try:
        return len(list_gpus())
    except DriverError:
        return 0
