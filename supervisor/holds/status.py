"""The state of the machine's resources: free, held or undecided. An undecided resource is never treated as free."""

import contextlib
import os
import time
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path
from urllib.parse import unquote

from .. import text
from ..journal.values import Json, format_timestamp
from ..limits import GIB
from ..locking import is_locked
from ..procfs import user_name
from . import nvml, queue
from .backlog import QueuedRequest, queued_requests
from .lockfile import HolderLabel, is_lock_name, lock_folder_error, lock_path, open_shared, owned_processes, read_label
from .nvml import DriverError, Gpu
from .request import ResourceSpec, matching_gpus
from .shares import Share, read_shares

FREE, HELD, UNDECIDED = "free", "held", "cannot-decide"
MAX_DESKTOP_BYTES = GIB  # A process that draws and uses more than this is taken for a job, such as a simulator.


@dataclass(frozen=True)
class OutsideProcess:
    """A process that computes on a GPU without holding it."""

    pid: int
    name: str | None
    user: str | None
    memory: int | None

    def __str__(self) -> str:
        details = [f"pid {self.pid}", self.user and f"user {self.user}", self.memory and text.size(self.memory)]
        return text.printable(f"{self.name or 'a process'} ({', '.join(str(detail) for detail in details if detail)})")


@dataclass(frozen=True)
class ResourceState:
    """Whether one resource is free, and who is using it."""

    resource: str
    state: str
    gpu: Gpu | None = None
    locked: bool = False
    label: HolderLabel | None = None
    outsiders: tuple[OutsideProcess, ...] = ()
    idle: bool = False  # Held, but the holder has no process on the GPU, or has put no load on it for a while.
    why: str | None = None
    refused: bool = False  # Undecided, and waiting will not change that.
    shares: tuple[Share, ...] = ()  # If there are any, `label` is the oldest one's.
    room: int = 0  # The bytes that a new share could have.

    @property
    def labels(self) -> list[HolderLabel]:
        """The labels of all its holders."""
        return [share.label for share in self.shares] or ([self.label] if self.label else [])

    def describe(self) -> str:
        name = text.printable(str(self.gpu or self.resource))
        if self.shares:
            holders = text.join_first(
                [f"{share.label.describe()} with {text.size(share.memory)}" for share in self.shares]
            )
            return f"{name} is shared by {holders}" + (f", and {self.why}" if self.why else "")
        if self.locked:
            return f"{name} is held by {self.label.describe() if self.label else 'an unknown process'}"
        if self.outsiders:
            return f"{name} is in use, without a hold, by {text.join_first([str(o) for o in self.outsiders])}"
        return f"cannot tell whether {name} is free: {self.why}" if self.why else f"{name} is free"

    def as_neighbour(self) -> Json:
        """Return this state as an item of `neighbours` in a journal entry."""
        label = self.label or HolderLabel()
        return {
            "resource": self.resource,
            "gpu": self.gpu and self.gpu.index,
            "state": self.state,
            **{key: getattr(label, key) for key in ("holder", "purpose", "user", "run")},
            "outsiders": [vars(outsider) for outsider in self.outsiders],
        }


@dataclass(frozen=True)
class ResourceInspector:
    """Reads the state of resources from the lock folder and the GPU driver."""

    folder: Path
    gpus: Mapping[str, Gpu]
    ignored_processes: str  # Comma-separated globs for the names of processes that do not make a GPU busy.

    def state(self, resource: str, *, query_locked_gpu: bool = False) -> ResourceState:
        """Return a resource's state according to its lock and, for a GPU, the driver."""
        current = self.lock_state(resource)
        return self.with_gpu_usage(current) if query_locked_gpu or current.state == FREE or current.shares else current

    def lock_state(self, resource: str) -> ResourceState:
        """Return a resource's state according to its lock alone."""
        gpu = self.gpus.get(resource)
        free = ResourceState(resource, FREE, gpu)
        try:
            with open(fd := open_shared(lock_path(self.folder, resource), os.O_RDONLY), "rb", 0):
                if not is_locked(fd):
                    return free
                shares = read_shares(self.folder, resource) if gpu else ()
                label = shares[0].label if shares else HolderLabel.parse(read_label(fd))
                return replace(free, state=HELD, locked=True, label=label, shares=shares)
        except FileNotFoundError:
            return free
        except OSError as error:
            return replace(free, state=UNDECIDED, why=f"its lock file cannot be read ({error.strerror})")

    def with_gpu_usage(self, current: ResourceState) -> ResourceState:
        """Add to a GPU's state what the driver reports: processes without a hold, an idle holder, or unknown use."""
        if (gpu := current.gpu) is None:
            return current
        ignored = [name.strip() for name in self.ignored_processes.split(",")]
        try:
            computing = nvml.compute_processes(gpu)
        except DriverError as error:
            if "*" not in ignored:
                if current.state != FREE:
                    return current
                return replace(current, state=UNDECIDED, why=str(error), refused=isinstance(error, nvml.Refused))
            computing = {}
        owned = [owned_processes(label, current.labels, computing) for label in current.labels]
        others = [_describe_process(pid, used) for pid, used in computing.items() if not any(pid in o for o in owned)]
        shares = tuple(
            replace(share, memory_used=sum(filter(None, own.values())) if own else None)
            for share, own in zip(current.shares, owned, strict=False)
        )
        idle = current.locked and not any(
            own and not label.idle_since for label, own in zip(current.labels, owned, strict=True)
        )
        current = replace(current, outsiders=_jobs_among(others, gpu, ignored), idle=idle, shares=shares)
        if shares:
            return _with_room(current, gpu, others)
        if current.state != FREE:
            return current
        if current.outsiders:
            return replace(current, state=HELD)
        if not computing and "*" not in ignored:
            # The driver lists no processes under WSL, and in a container it omits those outside.
            usage = nvml.usage(gpu)
            if usage.memory_used and usage.memory_total and 2 * usage.memory_used > usage.memory_total:
                why = (
                    f"{text.size(usage.memory_used)} of its memory is in use, but the driver does not say by which "
                    "process"
                )
                return replace(current, state=UNDECIDED, why=why)
        return replace(current, room=gpu.memory or 0)

    def all_states(self) -> list[ResourceState]:
        """Return the state of every GPU, and of every resource that was ever held on this machine."""
        try:
            names = sorted(name for name in os.listdir(self.folder) if name.endswith(".lock"))
        except FileNotFoundError:
            names = []
        except OSError as error:
            raise lock_folder_error(self.folder, error) from None
        resources = {unquote(name[:-5], errors="surrogateescape"): name for name in names}
        valid = [r for r, name in resources.items() if is_lock_name(r, name)]
        return [self.state(resource, query_locked_gpu=True) for resource in dict.fromkeys([*self.gpus, *valid])]


def _jobs_among(processes: list[OutsideProcess], gpu: Gpu, ignored: list[str]) -> tuple[OutsideProcess, ...]:
    """Return the processes that make a GPU busy.

    Idle desktop programs have compute contexts too, but they also draw, and are small. MPS's server outlasts its
    clients, which the driver lists by themselves.
    """
    drawing = nvml.graphics_processes(gpu) if processes else {}
    return tuple(
        process
        for process in processes
        if not (process.pid in drawing and (process.memory or 0) < MAX_DESKTOP_BYTES)
        and not any(fnmatchcase(process.name or "", name) for name in (nvml.MPS_SERVER, *ignored) if name)
    )


def _with_room(shared: ResourceState, gpu: Gpu, others: list[OutsideProcess]) -> ResourceState:
    """Add to a shared GPU's state the room that is left, or why no share can be added."""
    # A process that we cannot see, as from a container, may well be a holder's.
    if strangers := [str(outsider) for outsider in shared.outsiders if outsider.user]:
        return replace(shared, why=f"no new job can share it while {text.join_first(strangers)} uses it without a hold")
    if gpu.exclusive:
        return replace(shared, why="no new job can share it, since its compute mode allows only one process")
    if all(share.label.stopped for share in shared.shares):
        return replace(shared, why="no new job can share it until its suspended holder is resumed")
    promised = sum(max(share.memory, share.memory_used or 0) for share in shared.shares)
    promised += sum(process.memory or 0 for process in others if process.user)
    return replace(shared, room=max(0, (gpu.memory or 0) - max(promised, nvml.usage(gpu).memory_used or 0)))


def process_names(gpu: Gpu) -> set[str | None]:
    """Return the names of the programs that compute on a GPU, as far as the driver tells."""
    with contextlib.suppress(DriverError):
        return {_describe_process(pid, None).name for pid in nvml.compute_processes(gpu)}
    return set()


def _describe_process(pid: int, memory: int | None) -> OutsideProcess:
    name = user = None
    with contextlib.suppress(OSError):
        user = user_name(os.stat(f"/proc/{pid}").st_uid)
        program = Path(f"/proc/{pid}/cmdline").read_bytes().partition(b"\0")[0]
        program = program.partition(b" -")[0]  # Browsers put their whole command line in its first word.
        name = text.shorten(os.path.basename(os.fsdecode(program)), 60) or None
    return OutsideProcess(pid, name, user, memory)


def overview(folder: Path, ignored_processes: str) -> Json:
    """Return all resources and waiters, as `supervisor holds --json` prints them."""
    gpus, driver_error = [], None
    try:
        gpus = nvml.list_gpus()
        driver = "ok"
    except nvml.DriverError as error:
        driver, driver_error = "absent" if isinstance(error, nvml.NoDriver) else "failing", str(error)
    states = ResourceInspector(folder, {gpu.uuid: gpu for gpu in gpus if gpu.uuid}, ignored_processes).all_states()
    states += [ResourceState("", UNDECIDED, gpu, why=gpu.error) for gpu in gpus if gpu.error]
    if driver == "failing":
        for position, state in enumerate(states):
            if state.state == FREE and state.resource.startswith("GPU-"):
                states[position] = replace(state, state=UNDECIDED, why=driver_error)
    states.sort(key=lambda state: state.gpu.index if state.gpu else len(gpus))
    waiting = list(queue.waiters(folder))
    # A job that has a process is in its daemon's list until it has its holds.
    started = {label.run for label in (*(w.label for w in waiting), *(it for state in states for it in state.labels))}
    queued = [request for request in queued_requests(folder) if request.label.run not in started]
    return {
        "folder": str(folder),
        "driver": {"state": driver, "why": driver_error},
        "resources": [_resource_json(state, waiting) for state in states],
        "queue": [
            *(_waiter_json(w.label, w.spec, "waiting", suspended=not w.responsive) for w in waiting),
            *(_waiter_json(request.label, _queued_spec(request, gpus), "queued") for request in queued),
        ],
    }


def _queued_spec(request: QueuedRequest, gpus: list[Gpu]) -> ResourceSpec:
    """Return what a queued job will ask for, as far as that is known before it starts."""
    named = [found[0].uuid if len(found := matching_gpus(id, gpus)) == 1 else f"GPU {id}" for id in request.gpu]
    count = max(0, (len(gpus) if request.gpus is None else request.gpus) - len(named))
    among = tuple(gpu.uuid for gpu in gpus if count and gpu.uuid and gpu.uuid not in named)
    return ResourceSpec((*request.resources, *named), count, among, request.gpu_memory)


def _whole_seconds(seconds: float | None) -> int | None:
    return None if seconds is None else max(0, round(seconds))


def _label_json(label: HolderLabel) -> Json:
    return asdict(label) | {"seconds": _whole_seconds(label.age_seconds)}


def _waiter_json(label: HolderLabel, spec: ResourceSpec, state: str, *, suspended: bool = False) -> Json:
    return _label_json(label) | asdict(spec) | {"state": state, "suspended": suspended}


def _holders_json(labels: list[HolderLabel]) -> Json:
    """Describe the first of a resource's holders, with the time at which the last of them ends."""
    known_left = [left for label in labels if (left := label.seconds_left) is not None]
    known_idle = [idle for label in labels if (idle := label.idle_seconds) is not None]
    left = max(known_left) if labels and len(known_left) == len(labels) else None
    return {
        **_label_json(labels[0] if labels else HolderLabel()),
        "stopped": bool(labels) and all(label.stopped for label in labels),
        "ends": None if left is None else format_timestamp(time.time_ns() + int(left * 1e9)),
        "seconds_left": _whole_seconds(left),
        "idle_seconds": _whole_seconds(min(known_idle) if labels and len(known_idle) == len(labels) else None),
    }


def _share_json(share: Share) -> Json:
    idle = share.memory_used is None or share.label.idle_since is not None
    return _holders_json([share.label]) | {"idle": idle, "gpu_memory": share.memory, "memory_used": share.memory_used}


def _resource_json(state: ResourceState, waiting: list[queue.Waiter]) -> Json:
    gpu = state.gpu
    return {
        "resource": state.resource or None,
        "state": state.state,
        "why": state.why,
        **_holders_json(state.labels),
        "idle": state.idle,
        "gpu": gpu
        and {"index": gpu.index, "slice": gpu.mig and gpu.mig.index, "name": gpu.name, **asdict(nvml.usage(gpu))},
        "shares": [_share_json(share) for share in state.shares],
        "room": state.room if gpu else None,
        "outsiders": [asdict(outsider) for outsider in state.outsiders],
        "waiting": sum(state.resource in waiter.spec.candidates for waiter in waiting),
    }
