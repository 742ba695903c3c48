"""Takes a run's holds, records who else uses the machine or the workspace, and passes the holds to its sandboxes."""

import os
import re
import shlex
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from itertools import pairwise

from msgspec import UNSET

from .. import install, text
from ..backends import private_dirs
from ..backends.git_paths import SIGNING_KEYS
from ..backends.launcher import Backend
from ..console import notice
from ..errors import UsageError
from ..holds import acquire, nvml
from ..holds.acquire import HeldResources, WaitOptions, acquire_resources
from ..holds.lockfile import HolderLabel
from ..holds.request import longest_hold
from ..journal.entries import HeldGpu, HoldAcquire, HoldEvent, HoldRelease, Neighbour, RunNeighbours, load
from ..policy.environment import SandboxEnvironment
from ..policy.load import WORKSPACE_FILE
from ..recording.coding_agents import detect_coding_agent
from ..recording.neighbours import Neighbours, Presence, live_runs
from ..recording.output import run_shell
from ..runs import pending
from .request import Request
from .session import Run

CUDA_PROBE_SECONDS = 120
SHARING_FOLDER = "sharing"  # In the state folder.


@contextmanager
def take_holds(run: Run) -> Iterator[HeldResources]:
    """Wait for the run's resources, and hold them until the block ends. Both moments are recorded."""
    request, policy = run.request, run.request.policy.hold
    # Other users read the label, so by default it shows no more than the program's name.
    purpose = request.environment.mask.mask_nested(policy.purpose or os.path.basename(request.argv[0]))
    label = HolderLabel.for_this_process(policy.holder, purpose, run.id, longest_hold(request.policy))
    wait = WaitOptions(policy.timeout, run.check_cancelled, notice, request.scheduler.may_take_holds)
    ignored = request.settings.gpu_ignore
    with acquire_resources(request.hold_request, request.lock_folder, ignored, label, wait) as held:
        if request.queued:
            pending.remove(run.folder)  # From here on, a job that crashes is sealed, and never started again.
        request.scheduler.on_holds_taken()
        _record_holds(run, HoldAcquire, held)
        try:
            yield held
        finally:
            _record_holds(run, HoldRelease, held)


def _record_holds(run: Run, event: type[HoldEvent], held: HeldResources) -> None:
    if not held.resources:
        return
    neighbours = [load(state.as_neighbour(), Neighbour) for state in held.neighbours()]
    for resource in held.resources:
        gpu = held.inspector.gpus.get(resource)
        data = event(
            resource=resource,
            holder=held.label.holder,
            purpose=held.label.purpose,
            gpu=HeldGpu(gpu.index, gpu.name, gpu.mig.index if gpu.mig else UNSET, held.share or UNSET) if gpu else None,
            inherited=resource not in held.locks,
            neighbours=neighbours,
        )
        if gpu and data.gpu and (part := gpu.part_of_card(held.share)) != 1:
            data.gpu.part = repr(round(part, 6))
        run.journal.append(data)


@contextmanager
def track_neighbours(run: Run) -> Iterator[None]:
    """Keep in touch with the user's other runs that can write to its folders, and record those in the workspace."""
    with closing(Neighbours(run.request.home.path / SHARING_FOLDER, _presence(run.request, run.id))) as neighbours:
        run.recorder.writers.neighbours = neighbours
        _warn_agent(run.request, neighbours.in_workspace())
        try:
            yield
        finally:
            if others := neighbours.in_workspace():
                run.journal.append(RunNeighbours(runs=[other.run for other in others], kept_apart=True))


def warn_of_neighbours(request: Request) -> None:
    """Tell the user, as a job is submitted, if it is a coding agent and another run is at work in its folder."""
    own = _presence(request, "")
    _warn_agent(request, [*filter(own.shares_workspace, live_runs(request.home.path / SHARING_FOLDER))])


def _presence(request: Request, run_id: str) -> Presence:
    folders = (request.confinement.own_folder, *request.confinement.on_host().writable[1:])
    return Presence(run_id, _coding_agent(request.argv), [*map(str, folders)])


def _coding_agent(argv: Sequence[str]) -> str | None:
    """Return the name of the coding agent that a command starts, also from a shell's -c."""
    lines = [line for option, line in pairwise(argv) if option in ("-c", "-lc", "-ec")]
    commands = [argv, *(command.split() for line in lines for command in re.split(r"[;&|\n]", line))]
    return next(filter(None, map(detect_coding_agent, commands)), None)


def _warn_agent(request: Request, others: list[Presence]) -> None:
    if request.copy or not others or not _coding_agent(request.argv):
        return
    names = [f"{other.agent} (run {other.run})" if other.agent else f"run {other.run}" for other in others]
    notice(
        f"{text.join_first(names)} {'is' if len(names) == 1 else 'are'} already working in this folder. A run cannot "
        "pass if another run changes the files that it checks",
        hint="To work in a private copy, add --copy",
    )


def create_backend(run: Run, held: HeldResources) -> Backend:
    """Create the back end that launches the run's sandboxes with its holds. It is set up for the checks."""
    request, policy = run.request, run.request.policy
    every_gpu = len(held.gpus) == len(held.inspector.gpus)
    confinement = request.confinement.with_devices(acquire.device_nodes(held), every_gpu=every_gpu)
    backend = Backend(request.resolved, confinement, request.settings.landlock_abi, run.id, held.fds, tuple(held.gpus))
    variables = held.variables
    if held.needs_uuids:
        variables |= held.cuda_variables
    elif held.gpus and policy.sandbox.image:
        in_order = sorted(held.gpus, key=lambda gpu: gpu.index)
        variables |= nvml.cuda_variables([in_order.index(gpu) for gpu in held.gpus])
    elif held.gpus:
        lines = query_cuda_order(backend, request.environment, run.check_cancelled)
        variables |= nvml.cuda_variables(_cuda_indices(held.gpus, lines))
    elif count := nvml.gpu_count():
        variables |= nvml.cuda_variables([])
        are = "GPU is" if count == 1 else f"{text.count(count, 'GPU')} are"
        notice(f"this machine's {are} hidden from the run", hint="To use one, add --gpus 1")
    if run.recorder.hooks.user_signs:
        # The key and its agent are out of reach. This variable overrides every configuration file.
        given = request.environment.for_agent().get("GIT_CONFIG_PARAMETERS", "")
        unsigned = " ".join(f"'{key}=false'" for key in SIGNING_KEYS)
        variables = variables | {"GIT_CONFIG_PARAMETERS": f"{given} {unsigned}".strip()}
    # A check from the repository's own file grants nothing.
    layers = (layer.values for layer in request.resolved.layers if layer.source != WORKSPACE_FILE)
    typed = [check["run"] for values in layers for check in values.get("contract", {}).get("check", ())]
    state, is_exclusive = request.home.path, bool(policy.sandbox.private or request.copy or _coding_agent(request.argv))
    slot = run.slot = private_dirs.Slot(policy.sandbox, state, request.project, is_exclusive=is_exclusive)
    folders = private_dirs.prepare(policy.sandbox, confinement, state, request.project, "checks", typed, slot=slot)
    run.typed_paths = folders.home.plan.typed if folders.home else ()
    backend = replace(backend, variables=variables, private=folders, changes=run.recorder.touches, gpu_watch=held.watch)
    if policy.network.mode != "allow-list":
        return backend
    from ..gateway.server import Egress

    # The checks get the allow-list but no model gateway, since their calls are not the agent's.
    return replace(backend, egress=Egress(policy, run.recorder.traffic.record_check_event))


def _cuda_indices(gpus: list[nvml.Gpu], probe_lines: list[str]) -> list[int]:
    """Return CUDA's numbers for the GPUs in a sandbox. Some drivers omit those they cannot open, and renumber the rest.

    Raises UsageError if CUDA lacks one, since most jobs would then train on the CPU without a word.
    """
    uuids = [line for line in probe_lines if line.startswith("GPU-")]
    if missing := [str(gpu.index) for gpu in gpus if gpu.uuid not in uuids]:
        errors = [line for line in probe_lines if line.strip() and line not in uuids]
        why = errors[-1] if errors else "CUDA does not list it" if uuids else "CUDA crashed, or did not answer"
        raise UsageError(
            f"GPU {', '.join(missing)} cannot be used in the sandbox: {text.shorten(why, 200)}",
            hint="To find the cause, run: supervisor doctor",
        )
    return [uuids.index(gpu.uuid) for gpu in gpus]


def query_cuda_order(
    backend: Backend, environment: SandboxEnvironment, check_cancelled: Callable[[], None]
) -> list[str]:
    """Return the GPUs' UUIDs in the order in which CUDA counts them in a sandbox, or the lines of an error."""
    output = bytearray()
    command = shlex.join([install.PYTHON, "-IS", "-c", (install.sandbox_in_use / "gpus.py").read_text()])
    env = environment.without_secrets() | {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    env.pop("CUDA_VISIBLE_DEVICES", None)
    run_shell(
        backend, command, env, CUDA_PROBE_SECONDS, lambda _, data: output.extend(data), check_cancelled, read_only=True
    )
    return output.decode(errors="replace").splitlines()
