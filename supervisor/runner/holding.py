"""A run's holds: taking them, putting them on record, and handing them to its sandboxes."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from .. import text
from ..backends import private
from ..backends.workspace import Backend
from ..console import notice
from ..holds import handing
from ..holds.label import Label
from ..holds.states import FREE
from ..holds.taking import Held, Patience, take
from ..journal.values import plain
from . import network
from .cuda import ask_cuda
from .protection import watching_hooks
from .record import Run
from .sharing import sharing_the_workspace


@contextmanager
def take_holds(run: Run) -> Iterator[Backend]:
    """Yields the back end, since nothing may be launched without the holds."""
    request, policy = run.request, run.request.policy.hold
    # Other users read the label, so by default it gives away no more than the program's name.
    purpose = request.environment.mask.within(policy.purpose or os.path.basename(request.argv[0]))
    label = Label.ours(policy.holder, purpose, run.id)
    patience = Patience(policy.timeout, run.heed, notice, request.turn.ask)
    with take(request.wanted, request.lock_folder, request.settings.gpu_ignore, label, patience) as held:
        run.leave_queue()
        _note(run, "hold.acquire", held)
        try:
            with sharing_the_workspace(run), watching_hooks(request.policy, run.recorder):
                yield network.for_checks(run, _backend(run, held))
        finally:
            run.recorder.dismiss_git()
            _note(run, "hold.release", held)


def _note(run: Run, type: str, held: Held) -> None:
    if not held.resources:
        return
    neighbours = [
        # On a resource of ours, only outsiders are news.
        (replace(state, label=None) if state.resource in held.resources else state).as_neighbour()
        for state in held.machine.survey()
        if (state.outsiders if state.resource in held.resources else state.state != FREE)
    ]
    for resource in held.resources:
        gpu = held.machine.gpus.get(resource)
        data = {
            "resource": resource,
            "holder": held.label.holder,
            "purpose": held.label.purpose,
            "gpu": gpu and {"index": gpu.index, "name": gpu.name},
            "inherited": resource not in held.locks,
            "neighbours": neighbours,
        }
        run.journal.append(type, plain(data))


def _backend(run: Run, held: Held) -> Backend:
    request = run.request
    everything = len(held.gpus) == len(held.machine.gpus)
    confinement = request.confinement.with_devices(handing.device_nodes(held), every_gpu=everything)
    backend = Backend(request.resolved, confinement, request.settings.landlock_abi, run.id, held.fds, tuple(held.gpus))
    variables = held.announcement
    if held.gpus and request.policy.sandbox.image:
        in_order = sorted(held.gpus, key=lambda gpu: gpu.index)
        variables |= handing.cuda_variables([in_order.index(gpu) for gpu in held.gpus])
    elif held.gpus:
        said = [] if everything else ask_cuda(backend, request.environment, run.heed)
        variables |= handing.cuda_variables(
            handing.indices_inside(held.gpus, [s for s in said if s.startswith("GPU-")])
        )
    elif count := handing.gpu_count():
        variables |= handing.cuda_variables([])
        are = "GPU is" if count == 1 else f"{text.count(count, 'GPU')} are"
        notice(f"this machine's {are} hidden from the run. To hold one, add --gpus 1")
    folders = private.prepare(request.policy.sandbox, request.home.path, request.workspace, "checks", os.environ)
    return replace(backend, variables=variables, private=folders)
