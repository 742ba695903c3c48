"""Resolving a policy's `hold` settings to the resources that they mean on this machine."""

import os
import re
import stat
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import takewhile
from pathlib import Path

from .. import limits, text
from ..errors import UsageError
from ..policy.schema import HoldPolicy, Policy
from .lockfile import lock_path
from .nvml import DriverError, Gpu, list_gpus

GPU_NODE = re.compile(r"/dev/(nvidia.*|dxg)")


@dataclass(frozen=True)
class ResourceSpec:
    """What to acquire: every resource in `named`, and any `count` of those in `among`."""

    named: tuple[str, ...] = ()
    count: int = 0
    among: tuple[str, ...] = ()
    gpu_memory: int = 0  # The bytes that it needs of each GPU. With 0 it needs them whole.

    @property
    def candidates(self) -> tuple[str, ...]:
        """Every resource that the request might take: those it names, and those it may choose among."""
        return self.named + self.among

    def select_from(self, available: set[str]) -> list[str]:
        """Return the resources that this request would take from `available`, even if they are not enough."""
        any_of = [resource for resource in self.among if resource in available]
        return [resource for resource in self.named if resource in available] + any_of[: self.count]

    def is_met_by(self, resources: list[str]) -> bool:
        return len(resources) == len(self.named) + self.count

    def without(self, resources: list[str]) -> "ResourceSpec":
        """Return what is still needed once `resources` are held."""
        named, among = (tuple(r for r in part if r not in resources) for part in (self.named, self.among))
        count = self.count - (len(self.among) - len(among))
        return replace(self, named=named, count=count, among=among if count else ())


@dataclass(frozen=True)
class HoldRequest:
    """A request for resources, resolved for this machine."""

    spec: ResourceSpec = ResourceSpec()
    gpus: Mapping[str, Gpu] = field(default_factory=dict)  # All GPUs by UUID, if the request needs any.
    restriction: str | None = None  # Says that CUDA_VISIBLE_DEVICES keeps it from some GPUs, if it does.


def longest_hold(policy: Policy) -> float | None:
    """Return the sum of a run's time limits in seconds, or None if its command has no limit."""
    if (timeout := policy.limits.timeout) is None:
        return None
    checks = sum(check.timeout + policy.limits.grace for check in policy.contract.check)
    return checks + policy.limits.attempts * (timeout + policy.limits.grace + checks)


def resolve_hold_request(hold: HoldPolicy, folder: Path, environ: Mapping[str, str]) -> HoldRequest:
    """Resolve a policy's resource names and GPU choices. Raises UsageError if this machine can never grant them."""
    names = [_canonical_name(name) for name in hold.resources]
    if (count := len(set(names))) > limits.MAX_NAMED_RESOURCES:
        raise UsageError(
            f"cannot hold {count:,} resources at once; the limit is {limits.MAX_NAMED_RESOURCES}",
            hint="Use one name for a group of them.",
        )
    for name in names:
        lock_path(folder, name)
    # A name that is a GPU's UUID shares that GPU's lock, so it is treated as a request for that GPU.
    ids = [*hold.gpu, *(name for name in names if re.fullmatch(r"(GPU|MIG)-[0-9a-f-]{36}", name))]
    names = [name for name in names if name not in ids]
    if not hold.gpus and not ids:
        if hold.gpu_memory:
            raise UsageError("--gpu-memory needs a GPU to share, and none was requested", hint="Add --gpus 1.")
        return HoldRequest(ResourceSpec(tuple(dict.fromkeys(names))))

    try:
        all_gpus = list_gpus()
    except DriverError as error:
        raise UsageError(
            f"cannot hold a GPU: {error}", hint="Check nvidia-smi, or run without --gpus and --gpu."
        ) from None
    visible = _visible_gpus(all_gpus, environ)
    inventory = _describe_gpus(all_gpus, visible, environ)
    chosen = list(dict.fromkeys(_find_gpu(id, visible, inventory) for id in ids))
    share = hold.gpu_memory or 0
    others = _gpus_to_choose_among([gpu for gpu in visible if gpu not in chosen], chosen, share)
    count = len(chosen) + len(others) if hold.gpus == "all" else max(hold.gpus, len(chosen))
    others = [gpu for gpu in others if not gpu.error and (gpu.memory or 0) >= share]
    if not 0 < count <= len(chosen) + len(others) or any((gpu.memory or 0) < share for gpu in chosen):
        wanted = text.count(count, "GPU") if count else "any GPU"
        if share and visible:
            sizes = ", ".join(
                f"{gpu} has {text.size(gpu.memory) if gpu.memory else 'no known size'}" for gpu in visible
            )
            raise UsageError(f"cannot hold {text.size(share)} of {wanted}: {sizes}", hint="Ask for less.")
        hint = " MIG slices are not mixed with whole cards unless you name them with --gpu."
        raise UsageError(
            f"cannot hold {wanted}: {inventory}"
            + hint * (0 < count <= len(visible) and any(gpu.mig for gpu in visible))
        )
    extra = count - len(chosen)
    named = (*dict.fromkeys(names), *(gpu.uuid for gpu in chosen))
    spec = ResourceSpec(named, extra, tuple(gpu.uuid for gpu in others) if extra else (), share)
    restriction = None
    if extra and len(visible) < len(all_gpus):
        listed = text.printable(environ["CUDA_VISIBLE_DEVICES"])
        restriction = f"CUDA_VISIBLE_DEVICES={listed} allows only {text.join_first(list(map(str, visible)), 8)}"
    return HoldRequest(spec, {gpu.uuid: gpu for gpu in all_gpus if gpu.uuid}, restriction)


def _gpus_to_choose_among(gpus: list[Gpu], chosen: list[Gpu], share: int) -> list[Gpu]:
    """Leave out the MIG slices where there are whole cards, unless the request says how much memory is enough."""
    has_cards = any(not gpu.mig and not gpu.error for gpu in (*gpus, *chosen))
    return [gpu for gpu in gpus if not gpu.mig] if has_cards and not share else gpus


def is_device(resource: str) -> bool:
    return resource.startswith("/dev/")


def _canonical_name(name: str) -> str:
    """Resolve a device's path, so that all its aliases share one lock. Return any other name unchanged."""
    if not name.startswith("/"):
        return name
    real = os.path.realpath(name)
    if not is_device(name) and not is_device(real):
        return name
    if GPU_NODE.fullmatch(real):
        raise UsageError(f"--hold {name}: a GPU cannot be held by its device file", hint="Use --gpu INDEX or --gpus N.")
    try:
        mode = os.stat(real).st_mode
    except OSError as error:
        raise UsageError(f"--hold {name}: {error.strerror}", hint="Is the device plugged in?") from None
    if not (stat.S_ISCHR(mode) or stat.S_ISBLK(mode)):
        raise UsageError(
            f"--hold {name}: it is not a device", hint="Give the path of one device file, or a plain name."
        )
    return real


def matching_gpus(id: str, gpus: list[Gpu]) -> list[Gpu]:
    """Return the GPUs that `id` can mean: as an index, as a slice's number such as 0:1, or as the start of a UUID."""
    id = id.strip().lower()
    if re.fullmatch("[0-9]{1,4}", id):
        return [gpu for gpu in gpus if gpu.index == int(id)]
    prefixes = (id,) if id.startswith(("gpu-", "mig-")) else (f"gpu-{id}", f"mig-{id}")
    return [gpu for gpu in gpus if id and (gpu.number == id or gpu.uuid.lower().startswith(prefixes))]


def _visible_gpus(all_gpus: list[Gpu], environ: Mapping[str, str]) -> list[Gpu]:
    """Return the GPUs that CUDA_VISIBLE_DEVICES allows, in its order."""
    listed = environ.get("CUDA_VISIBLE_DEVICES")
    if listed is None:
        return all_gpus
    ids = listed.split(",")
    mixed = len({gpu.name for gpu in all_gpus if gpu.name and not gpu.mig}) > 1
    if mixed and environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID" and any(id.strip().isdigit() for id in ids):
        raise UsageError(
            "CUDA_VISIBLE_DEVICES is ambiguous: this machine has GPUs of several kinds, which CUDA and nvidia-smi "
            "number differently",
            hint="Set CUDA_DEVICE_ORDER=PCI_BUS_ID, or list UUIDs.",
        )
    # As CUDA does, stop at the first entry that is not one card or one slice. A divided card stands for its slices.
    matches = ([g for g in all_gpus if g.mig and g.mig.card == id.strip()] or matching_gpus(id, all_gpus) for id in ids)
    found = takewhile(lambda gpus: len({gpu.index for gpu in gpus}) == 1, matches)
    return list(dict.fromkeys(gpu for gpus in found for gpu in gpus))


def _find_gpu(id: str, visible: list[Gpu], inventory: str) -> Gpu:
    matches = matching_gpus(id, visible)
    if len(matches) != 1 or matches[0].error:
        raise UsageError(f'--gpu "{id}" does not match exactly one usable GPU: {inventory}')
    return matches[0]


def _describe_gpus(all_gpus: list[Gpu], visible: list[Gpu], environ: Mapping[str, str]) -> str:
    listed = "; ".join(f"{gpu.number} ({gpu.error or f'{gpu.name}, {gpu.uuid}'})" for gpu in visible)
    description = f"this machine has {text.count(len(all_gpus), 'GPU')}"
    if len(visible) < len(all_gpus):
        description += f", of which CUDA_VISIBLE_DEVICES={environ['CUDA_VISIBLE_DEVICES']} leaves {len(visible)}"
    return f"{description}: {listed}." if listed else f"{description}."
