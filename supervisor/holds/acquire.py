"""Acquiring resources for a command: all or nothing, first come first served.

A waiter holds no lock, so waiters cannot deadlock. Each one works out which free resources those ahead of it would
take, and proceeds when enough is left. A request that cannot be met yet still reserves the part that is free, so a
large request is not starved by small ones. A nested request, made under a hold, inherits what its ancestors hold.
"""

import contextlib
import json
import os
import select
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from .. import limits, text
from ..errors import HoldBusy, UsageError
from ..journal.values import format_timestamp
from ..procfs import start_ticks
from . import nvml, queue
from .detached import attached_ancestors
from .lockfile import HolderLabel, ResourceLock, create_lock_folder, lock_folder_error, lock_path
from .nvml import Gpu
from .placement import Availability
from .queue import Waiter
from .request import HoldRequest, ResourceSpec, is_device
from .shares import ShareLock
from .status import FREE, ResourceInspector, ResourceState, process_names
from .watch import GpuWatch

HELD_VARIABLE = "SUPERVISOR_HELD"
POLL_SECONDS = 0.1  # Waiters must poll, since a holder that is killed wakes nobody.
REPORT_SECONDS = 1.0
# Without these, JAX and TensorFlow take most of the card when they start, and so exceed any share.
SHARE_VARIABLES = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "TF_FORCE_GPU_ALLOW_GROWTH": "true"}

Lock = ResourceLock | ShareLock


def _inherited_resources(
    inspector: ResourceInspector, candidates: tuple[str, ...], environ: Mapping[str, str]
) -> list[str]:
    """Return the resources that an ancestor process holds.

    SUPERVISOR_HELD is trusted only inside a run, where the lock folder cannot be read to check it.
    """
    try:
        declared = [str(resource) for resource in json.loads(environ.get(HELD_VARIABLE, "[]"))]
    except (ValueError, TypeError):
        declared = []
    if declared and "SUPERVISOR_RUN" in environ:
        return declared
    ancestor_pids = set(attached_ancestors())
    states = [inspector.lock_state(resource) for resource in dict.fromkeys([*declared, *candidates])]
    return [state.resource for state in states if any(_is_held_by(label, ancestor_pids) for label in state.labels)]


def _is_held_by(label: HolderLabel | None, pids: set[int]) -> bool:
    """Return whether the process that wrote `label` is one of `pids`."""
    return label is not None and label.pid in pids and label.pid_started_at == start_ticks(label.pid)


def _check_inherited_shares(inspector: ResourceInspector, inherited: list[str], wanted: int) -> None:
    """Raise UsageError if a nested request needs more of a GPU than the share that it would inherit."""
    for state in map(inspector.lock_state, inherited):
        share = sum(share.memory for share in state.shares if share.label.owns(os.getppid()))
        if share and not 0 < wanted <= share:
            raise UsageError(
                f"this command runs under a hold on only {text.size(share)} of {state.gpu}, and cannot use more",
                hint=f"Use --gpu-memory {share // limits.MIB}MiB or less, or start it outside that hold.",
            )


def _deadlocked_waiters(waiting: list[Waiter]) -> list[Waiter]:
    """Return the nested requests that wait for what each other's parents hold. Only those hold while they wait."""
    stuck = [waiter for waiter in waiting if waiter.inherited]
    while True:
        blocked = {resource for waiter in stuck for resource in waiter.inherited}
        still_stuck = [w for w in stuck if not w.spec.is_met_by(w.spec.select_from(set(w.spec.candidates) - blocked))]
        if len(still_stuck) == len(stuck):
            return [w for w in stuck if any(not set(w.inherited).isdisjoint(o.spec.candidates) for o in stuck)]
        stuck = still_stuck


@dataclass
class HeldResources:
    """The resources that a request was granted, with their locks."""

    inspector: ResourceInspector
    label: HolderLabel
    resources: list[str] = field(default_factory=list)
    locks: dict[str, Lock] = field(default_factory=dict)  # An inherited resource has no lock here.
    ancestor_resources: list[str] = field(default_factory=list)  # What our ancestor processes hold.
    share: int = 0  # The bytes held of each GPU, or 0 if they are held whole.
    watch: GpuWatch | None = None

    @property
    def gpus(self) -> list[Gpu]:
        return [self.inspector.gpus[resource] for resource in self.resources if resource in self.inspector.gpus]

    @property
    def fds(self) -> list[int]:
        return [fd for lock in self.locks.values() for fd in lock.fds]

    @property
    def needs_uuids(self) -> bool:
        """Whether CUDA must be given UUIDs. With MIG, its numbers are not those of nvidia-smi."""
        return any(gpu.mig for gpu in self.inspector.gpus.values())

    @property
    def cuda_variables(self) -> dict[str, str]:
        """The variables that select the held GPUs, for a command that can open all the machine's."""
        ids = [gpu.uuid if self.needs_uuids else gpu.index for gpu in self.gpus]
        return nvml.cuda_variables(ids) if ids else {}

    @property
    def variables(self) -> dict[str, str]:
        """The variables that tell a command what is held. In a sandbox it cannot read the lock folder."""
        resources = list(dict.fromkeys([*self.resources, *self.ancestor_resources]))
        variables = {name: os.environ.get(name, value) for name, value in SHARE_VARIABLES.items() if self.share}
        return variables | {HELD_VARIABLE: json.dumps(resources)} if resources else {}

    def neighbours(self) -> list[ResourceState]:
        """Return a state for each other holder on the machine, and for each resource that is used without a hold."""
        found, states = [], self.inspector.all_states()
        # Without a GPU of our own, the driver is started only if it must name a neighbour's.
        if not self.inspector.gpus and any(it.locked and it.resource.startswith(("GPU-", "MIG-")) for it in states):
            with contextlib.suppress(nvml.DriverError):
                states = replace(self.inspector, gpus={it.uuid: it for it in nvml.list_gpus() if it.uuid}).all_states()
        for state in states:
            if state.resource not in self.resources:
                labels: list[HolderLabel | None] = [*state.labels] or [None] * (state.state != FREE)
            else:
                others = [share.label for share in state.shares if not share.label.owns(os.getpid())]
                labels = [*others] or [None] * bool(state.outsiders)
            found += [replace(state, label=label) for label in labels]
        return found


@dataclass(frozen=True)
class WaitOptions:
    """How long to wait for resources, and what to call while waiting."""

    timeout: float | None = None
    check_cancelled: Callable[[], None] = lambda: None  # Raises to end the wait.
    report: Callable[[str], None] = lambda _: None  # Shows the user why we are waiting.
    may_proceed: Callable[[bool], bool] = bool  # Is passed whether everything is free now, and may still say no.


@contextlib.contextmanager
def acquire_resources(
    request: HoldRequest, folder: Path, ignored_processes: str, label: HolderLabel, options: WaitOptions
) -> Iterator[HeldResources]:
    """Wait for the requested resources, and hold them during the `with` block. Raises HoldBusy on a timeout."""
    held = HeldResources(ResourceInspector(folder, request.gpus, ignored_processes), label)
    if not request.spec.candidates:
        yield held
        return
    held.ancestor_resources = _inherited_resources(held.inspector, request.spec.candidates, os.environ)
    inherited = request.spec.select_from(set(held.ancestor_resources))
    spec, held.share = request.spec.without(inherited), request.spec.gpu_memory
    _check_inherited_shares(held.inspector, inherited, held.share)
    with contextlib.ExitStack() as stack:
        if spec.candidates:
            if "SUPERVISOR_RUN" in os.environ:
                name = request.gpus.get(spec.candidates[0], spec.candidates[0])
                raise UsageError(
                    f"a command in a run can use only what the run holds, and the run does not hold {name}",
                    hint="Ask for it when you start the run.",
                )
            stack.callback(queue.wake_next, folder, set(spec.candidates))
            locks = _open_locks(held.inspector, spec, stack)
            held.locks = _Acquisition(held, held.inspector, spec, locks, options, request.restriction).wait()
            held.label = replace(label, since=format_timestamp(time.time_ns()))
            for lock in held.locks.values():
                lock.set_label(held.label)
            queue.wake_next(folder, set(spec.candidates) - set(() if held.share else held.locks))
        held.resources = [r for r in request.spec.candidates if r in inherited or r in held.locks]
        if held.gpus:
            held.watch = GpuWatch(folder, held.gpus, held.locks, held.label, held.share)
            stack.callback(held.watch.close)
        yield held


def _open_locks(inspector: ResourceInspector, spec: ResourceSpec, stack: contextlib.ExitStack) -> dict[str, Lock]:
    """Open each candidate's lock file without locking it. Fail only if the request cannot be met without one."""

    def has_room(gpu: str) -> bool:
        return inspector.state(gpu).room >= spec.gpu_memory

    create_lock_folder(folder := inspector.folder)
    locks: dict[str, Lock] = {}
    possible = set(spec.candidates)
    for resource in spec.candidates:
        try:
            if spec.gpu_memory and resource in inspector.gpus:
                locks[resource] = ShareLock(folder, resource, spec.gpu_memory, partial(has_room, resource))
            else:
                locks[resource] = ResourceLock(lock_path(folder, resource))
            stack.callback(locks[resource].close)
        except OSError as error:
            possible.remove(resource)
            if not spec.is_met_by(spec.select_from(possible)):
                raise lock_folder_error(lock_path(folder, resource), error) from None
    return locks


@dataclass
class _Acquisition:
    """One request's wait in the queue."""

    held: HeldResources
    inspector: ResourceInspector
    spec: ResourceSpec
    locks: dict[str, Lock]
    options: WaitOptions
    restriction: str | None
    ticket: queue.QueueTicket | None = None
    declined: bool = False

    def wait(self) -> dict[str, Lock]:
        """Wait until the request is met, and return the locks that were taken."""
        started, reported, next_report = time.monotonic(), None, 0.0
        timeout, folder = self.options.timeout, self.inspector.folder
        try:
            while (taken := self._try_acquire()) is None:
                if timeout is not None and time.monotonic() - started >= timeout:
                    raise HoldBusy(f"{self._describe_wait()[0]}. Gave up after {text.duration(timeout)}.")
                if self.ticket is None:
                    self.ticket = queue.QueueTicket(folder, self.held.label, self.spec, self.held.ancestor_resources)
                    continue  # The resources may have become free before our ticket existed.
                if time.monotonic() >= next_report:
                    self._check_deadlock()
                    reason, ahead, fingerprint = self._describe_wait()
                    if fingerprint != reported:
                        self.options.report(f"{reason}. Waiting; {ahead or 'nobody'} ahead of you.")
                    reported, next_report = fingerprint, time.monotonic() + REPORT_SECONDS
                self._sleep(self.ticket)
        except OSError as error:
            raise lock_folder_error(folder, error) from None
        finally:
            if self.ticket is not None:
                self.ticket.close()
        return taken

    def _sleep(self, ticket: queue.QueueTicket) -> None:
        """Send a heartbeat, then sleep until another process wakes us or it is time to poll again."""
        # While the scheduler holds us back, we send no heartbeat, so that later waiters can use the resources.
        if not self.declined:
            ticket.send_heartbeat()
        poller = select.poll()
        if ticket.wakeup_fd is not None:
            poller.register(ticket.wakeup_fd, select.POLLIN)
        for fd, _ in poller.poll(1000 * POLL_SECONDS):
            os.read(fd, 4096)
        self.options.check_cancelled()

    def _waiters_ahead(self) -> Iterator[queue.Waiter]:
        # A nested request skips the queue: the waiters may be waiting for its parent, which waits for it.
        if not self.held.ancestor_resources:
            waiters = queue.waiters(self.inspector.folder, self.ticket.name if self.ticket else None)
            yield from (waiter for waiter in waiters if waiter.responsive)

    def _try_acquire(self) -> dict[str, Lock] | None:
        """Lock what the request needs, if enough is left after the waiters ahead. Else return None."""
        available, states = Availability(), {resource: self.inspector.state(resource) for resource in self.locks}
        self._check_refusals(states)
        for state in states.values():
            available.add(state)
        ahead, allowed, known = self._waiters_ahead(), set(self.locks), set(self.locks)
        while self.spec.is_met_by(selected := available.select(self.spec, allowed)):
            if (waiter := next(ahead, None)) is not None:
                for gpu in (self.inspector.gpus.keys() & waiter.spec.candidates) - known:
                    available.add(self.inspector.state(gpu))
                    known.add(gpu)
                available.reserve(waiter.spec)
                continue
            self.declined = not self.options.may_proceed(True)
            if self.declined:
                return None
            if (lost := self._lock_all(selected)) is None:
                return {resource: self.locks[resource] for resource in sorted(selected)}
            allowed.remove(lost)
        self.declined = False
        self.options.may_proceed(False)
        return None

    def _check_refusals(self, states: dict[str, ResourceState]) -> None:
        """Raise UsageError if the request needs a GPU of which the driver will never say whether it is in use."""
        refused = [state for state in states.values() if state.refused]
        if refused and not self.spec.is_met_by(self.spec.select_from(states.keys() - {s.resource for s in refused})):
            raise UsageError(
                f"cannot see who uses {refused[0].gpu}: {refused[0].why}",
                hint="To ignore processes that have no hold, set SUPERVISOR_GPU_IGNORE='*'",
            )

    def _lock_all(self, resources: list[str]) -> str | None:
        """Lock all of these resources. Or lock none, and return one that could not be had."""
        lost = next((resource for resource in sorted(resources) if not self._lock(resource)), None)
        for resource in resources if lost is not None else ():
            self.locks[resource].release()
        return lost

    def _lock(self, resource: str) -> bool:
        if not (lock := self.locks[resource]).try_acquire():
            return False
        # Ask the driver again under the lock: the last holder's workers may still be on the GPU.
        free = ResourceState(resource, FREE, self.inspector.gpus.get(resource))
        return isinstance(lock, ShareLock) or self.inspector.with_gpu_usage(free).state == FREE

    def _describe_wait(self) -> tuple[str, int, object]:
        """Return why we must wait, how many waiters are ahead, and a value that changes only when those do."""
        share, states = self.spec.gpu_memory, map(self.inspector.state, self.spec.candidates)
        busy = [state for state in states if state.state != FREE and not 0 < share <= state.room]
        ahead = [w for w in self._waiters_ahead() if not set(w.spec.candidates).isdisjoint(self.spec.candidates)]
        if busy:
            reason = "; ".join(
                state.describe()
                + (f", which leaves {text.size(state.room)}" if share and state.shares and not state.why else "")
                for state in busy[:4]
            )
            reason += f"; and {len(busy) - 4} more" if len(busy) > 4 else ""
        elif self.declined:
            reason = "it is free, but the queue's limit on running jobs is reached"
        else:
            reason = f"it goes first to {ahead[0].label.describe(holding=False)}" if ahead else "it was just released"
        if self.restriction:
            reason += f". {self.restriction}"
        if names := [
            o.name for state in busy for o in state.outsiders if o.name and (state.shares or not state.locked)
        ]:
            reason += text.printable(f". If {names[0]} is not a job, add it to SUPERVISOR_GPU_IGNORE")
        holders = [(s.resource, s.state, [it.pid for it in s.labels], [it.pid for it in s.outsiders]) for s in busy]
        return reason, len(ahead), (holders, len(ahead))

    def _check_deadlock(self) -> None:
        """Raise HoldBusy if this is the newest of several nested requests that are deadlocked."""
        if self.held.ancestor_resources and self.ticket is not None:
            stuck = _deadlocked_waiters(list(queue.waiters(self.inspector.folder)))
            if len(stuck) > 1 and stuck[-1].name == self.ticket.name:
                raise HoldBusy(
                    f"deadlock: {self._describe_wait()[0]}, who is waiting for what you hold",
                    hint="Ask for everything in one request.",
                )


def device_nodes(held: HeldResources) -> list[Path]:
    """Return the paths in /dev that a command must be able to open to use the held resources."""
    for gpu in held.gpus:
        # A sandbox cannot reach MPS, whose server would run its work outside the sandbox.
        if gpu.exclusive and nvml.MPS_SERVER in process_names(gpu):
            raise UsageError(
                f"{gpu} allows only one process, and the MPS server is using it. A run cannot use MPS",
                hint="Use supervisor hold, or stop MPS with: echo quit | nvidia-cuda-mps-control",
            )
    return [Path(resource) for resource in held.resources if is_device(resource)] + nvml.gpu_device_nodes(held.gpus)
