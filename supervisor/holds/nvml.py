"""Access to NVIDIA GPUs: queries to the driver through NVML, and the device nodes and variables that CUDA needs."""

import contextlib
import ctypes
import glob
import os
import shutil
import subprocess
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

LIBRARY = "libnvidia-ml.so.1"
SHARED_NODES = ("nvidiactl", "nvidia-uvm", "nvidia-uvm-tools", "nvidia-caps-imex-channels", "dxg")
MIG_MINORS = Path("/proc/driver/nvidia-caps/mig-minors")
MPS_SERVER = "nvidia-cuda-mps-server"
MODPROBE_SECONDS = 30


class DriverError(Exception):
    """The NVIDIA driver could not answer."""


class NoDriver(DriverError):
    """No NVIDIA driver is installed."""


class Refused(DriverError):
    """The driver does not answer this question for this user or this GPU, so waiting cannot help."""


@dataclass(frozen=True)
class MigSlice:
    """A part of a card that MIG has divided."""

    index: int  # As in nvidia-smi -L.
    card: str  # The card's UUID.
    gpu_instance: int
    compute_instance: int
    part: float = 1  # Its part of the memory of all the card's slices.


@dataclass(frozen=True)
class Gpu:
    """A card, or a MIG slice of one."""

    index: int  # As in nvidia-smi.
    uuid: str = ""
    name: str = ""
    minor: int | None = None
    error: str | None = None  # The driver's error, if it could not identify this GPU.
    memory: int | None = None
    exclusive: bool = False  # Its compute mode admits only one process.
    mig: MigSlice | None = None

    @property
    def number(self) -> str:
        """What --gpu calls it: 0 for a card, and 0:1 for a slice."""
        return f"{self.index}:{self.mig.index}" if self.mig else str(self.index)

    def part_of_card(self, share: int) -> float:
        """Return how much of a card a hold on this GPU is, with a share of so many bytes, or with 0 for all of it."""
        return (self.mig.part if self.mig else 1) * (share / self.memory if share and self.memory else 1)

    def __str__(self) -> str:
        return f"GPU {self.number}"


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
    except (nvml.NVMLError_NoPermission, nvml.NVMLError_NotSupported) as error:
        raise Refused(f"the NVIDIA driver refused ({error})") from None
    except nvml.NVMLError as error:
        raise DriverError(f"the NVIDIA driver failed ({error})") from None


def _query_or_none(query: Callable[[], Any]) -> Any:
    with contextlib.suppress(DriverError), _driver():
        return query()
    return None


def list_gpus() -> list[Gpu]:
    """Return the machine's GPUs. A card that MIG has divided is replaced by its slices."""
    with _driver() as nvml:
        return [gpu for index in range(nvml.nvmlDeviceGetCount()) for gpu in _query_card(index)]


def _query_card(index: int) -> list[Gpu]:
    try:
        with _driver() as nvml:
            handle = nvml.nvmlDeviceGetHandleByIndex(index)
            card = Gpu(
                index,
                nvml.nvmlDeviceGetUUID(handle),
                nvml.nvmlDeviceGetName(handle),
                _query_or_none(lambda: nvml.nvmlDeviceGetMinorNumber(handle)),
                memory=_query_or_none(lambda: nvml.nvmlDeviceGetMemoryInfo(handle).total),
                exclusive=bool(_query_or_none(lambda: nvml.nvmlDeviceGetComputeMode(handle))),
            )
            if not _query_or_none(lambda: nvml.nvmlDeviceGetMigMode(handle)[0]):
                return [card]
            return _query_slices(nvml, handle, card) or [Gpu(index, error="MIG is on, but it has no slices")]
    except DriverError as error:
        return [Gpu(index, error=str(error))]


def _query_slices(nvml: Any, card_handle: Any, card: Gpu) -> list[Gpu]:
    found = []
    for index in range(nvml.nvmlDeviceGetMaxMigDeviceCount(card_handle)):
        with contextlib.suppress(nvml.NVMLError_NotFound, nvml.NVMLError_NoPermission):
            handle = nvml.nvmlDeviceGetMigDeviceHandleByIndex(card_handle, index)
            instances = nvml.nvmlDeviceGetGpuInstanceId(handle), nvml.nvmlDeviceGetComputeInstanceId(handle)
            uuid, name = nvml.nvmlDeviceGetUUID(handle), nvml.nvmlDeviceGetName(handle)
            found.append(
                (uuid, name, nvml.nvmlDeviceGetMemoryInfo(handle).total, MigSlice(index, card.uuid, *instances))
            )
    total = sum(memory for _, _, memory, _ in found) or 1
    return [
        replace(card, uuid=uuid, name=name, memory=memory, mig=replace(mig, part=memory / total))
        for uuid, name, memory, mig in found
    ]


def _handle(nvml: Any, gpu: Gpu) -> Any:
    # With MIG, only a slice's own handle can be queried without privileges.
    card = nvml.nvmlDeviceGetHandleByIndex(gpu.index)
    return nvml.nvmlDeviceGetMigDeviceHandleByIndex(card, gpu.mig.index) if gpu.mig else card


def _processes(gpu: Gpu, kind: str) -> dict[int, int | None]:
    with _driver() as nvml:
        query = f"nvmlDeviceGet{kind}RunningProcesses"
        try:
            processes = getattr(nvml, query)(_handle(nvml, gpu))
        except nvml.NVMLError_FunctionNotFound:
            processes = getattr(nvml, f"{query}_v2")(_handle(nvml, gpu))  # Drivers before 510.
        return {process.pid: process.usedGpuMemory for process in processes}


def compute_processes(gpu: Gpu) -> dict[int, int | None]:
    """Return the GPU memory in bytes, by pid, of each process that computes on this GPU, directly or through MPS."""
    return (_query_or_none(lambda: _processes(gpu, "MPSCompute")) or {}) | _processes(gpu, "Compute")


def graphics_processes(gpu: Gpu) -> dict[int, int | None]:
    """Return the same for the processes that draw with this GPU, as far as the driver tells."""
    return _query_or_none(lambda: _processes(gpu, "Graphics")) or {}


def usage(gpu: Gpu) -> GpuLoadAndMemory:
    """Return a GPU's load and memory use, with None for what the driver does not report."""
    nvml = _load_nvml()
    load = _query_or_none(lambda: nvml.nvmlDeviceGetUtilizationRates(_handle(nvml, gpu)))
    memory = _query_or_none(lambda: nvml.nvmlDeviceGetMemoryInfo(_handle(nvml, gpu)))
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
    names = [*SHARED_NODES, *(_slice_nodes(gpus) or ["nvidia-caps"]), *(f"nvidia{gpu.minor}" for gpu in gpus)]
    return [Path("/dev", name) for name in dict.fromkeys(names) if os.path.exists(f"/dev/{name}")]


def _slice_nodes(gpus: list[Gpu]) -> list[str]:
    """Return the nodes in /dev that give access to just these MIG slices, or none if the driver does not list them."""
    capabilities = [
        f"gpu{gpu.minor}/gi{gpu.mig.gpu_instance}/{below}access"
        for gpu in gpus
        if gpu.mig
        for below in ("", f"ci{gpu.mig.compute_instance}/")
    ]
    with contextlib.suppress(OSError, ValueError, KeyError):
        minors = dict(map(str.split, MIG_MINORS.read_text().splitlines())) if capabilities else {}
        return [f"nvidia-caps/nvidia-cap{minors[capability]}" for capability in capabilities]
    return []


def cuda_variables(ids: Sequence[int | str]) -> dict[str, str]:
    """Return the variables that select GPUs by nvidia-smi's numbers, or by UUIDs, on which some programs crash."""
    return {"CUDA_VISIBLE_DEVICES": ",".join(map(str, ids)), "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}


def gpu_count() -> int:
    """Count the machine's GPUs, by their device nodes if possible, since starting the driver can take seconds."""
    if nodes := glob.glob("/dev/nvidia[0-9]*"):
        return len(nodes)
    try:
        return len(list_gpus())
    except DriverError:
        return 0
