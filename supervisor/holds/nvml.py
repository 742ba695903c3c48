"""What NVIDIA's driver says, as plain values."""

import contextlib
import ctypes
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

LIBRARY = "libnvidia-ml.so.1"


class DriverError(Exception):
    pass


class NoDriver(DriverError):
    pass


@dataclass(frozen=True)
class Gpu:
    index: int  # As nvidia-smi counts.
    uuid: str = ""
    name: str = ""
    minor: int | None = None
    trouble: str | None = None  # Why not even its UUID is known.

    def __str__(self) -> str:
        return f"GPU {self.index}"


@dataclass(frozen=True)
class Usage:
    load: int | None
    memory_used: int | None
    memory_total: int | None


@cache
def _binding() -> Any:
    try:
        ctypes.CDLL(LIBRARY)  # Most machines have none, and need not pay for the import.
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
    nvml = _binding()
    try:
        yield nvml
    except nvml.NVMLError as error:
        raise DriverError(f"the NVIDIA driver failed ({error})") from None


def _optional(ask: Callable[[], Any]) -> Any:
    with contextlib.suppress(DriverError), _driver():
        return ask()
    return None


def list_gpus() -> list[Gpu]:
    with _driver() as nvml:
        return [_describe(index) for index in range(nvml.nvmlDeviceGetCount())]


def _describe(index: int) -> Gpu:
    try:
        with _driver() as nvml:
            handle = nvml.nvmlDeviceGetHandleByIndex(index)
            minor = _optional(lambda: nvml.nvmlDeviceGetMinorNumber(handle))
            return Gpu(index, nvml.nvmlDeviceGetUUID(handle), nvml.nvmlDeviceGetName(handle), minor)
    except DriverError as error:
        return Gpu(index, trouble=str(error))


def computing_on(gpu: Gpu) -> dict[int, int | None]:
    """The memory of each process that has a compute context, by pid."""
    with _driver() as nvml:
        handle = nvml.nvmlDeviceGetHandleByIndex(gpu.index)
        try:
            found = nvml.nvmlDeviceGetComputeRunningProcesses(handle)
        except nvml.NVMLError_FunctionNotFound:
            found = nvml.nvmlDeviceGetComputeRunningProcesses_v2(handle)  # Drivers before 510.
        return {process.pid: process.usedGpuMemory for process in found}


def usage(gpu: Gpu) -> Usage:
    """None for whatever the driver will not say."""
    nvml = _binding()
    load = _optional(lambda: nvml.nvmlDeviceGetUtilizationRates(nvml.nvmlDeviceGetHandleByIndex(gpu.index)))
    memory = _optional(lambda: nvml.nvmlDeviceGetMemoryInfo(nvml.nvmlDeviceGetHandleByIndex(gpu.index)))
    return Usage(load and load.gpu, memory and memory.used, memory and memory.total)
