"""The whole machine at a glance, as `supervisor holds --json` gives it."""

from dataclasses import asdict, replace
from pathlib import Path

from ..journal.values import Json
from . import nvml, queue
from .label import Label
from .states import FREE, UNDECIDED, Machine, State


def overview(folder: Path, ignored: str) -> Json:
    gpus, trouble = [], None
    try:
        gpus = nvml.list_gpus()
        driver = "ok"
    except nvml.DriverError as error:
        driver, trouble = "absent" if isinstance(error, nvml.NoDriver) else "failing", str(error)
    states = Machine(folder, {gpu.uuid: gpu for gpu in gpus if gpu.uuid}, ignored).survey()
    states += [State("", UNDECIDED, gpu, why=gpu.trouble) for gpu in gpus if gpu.trouble]
    if driver == "failing":
        was_gpu = [state.state == FREE and state.resource.startswith("GPU-") for state in states]
        states = [
            replace(s, state=UNDECIDED, why=trouble) if was else s for s, was in zip(states, was_gpu, strict=True)
        ]
    states.sort(key=lambda state: state.gpu.index if state.gpu else len(gpus))
    waiting = list(queue.waiters(folder))
    return {
        "folder": str(folder),
        "driver": {"state": driver, "why": trouble},
        "resources": [_resource(state, waiting) for state in states],
        "queue": [_label(w.label) | asdict(w.need) | {"suspended": not w.awake} for w in waiting],
    }


def _label(label: Label) -> Json:
    age = label.age
    return asdict(label) | {"seconds": None if age is None else max(0, round(age))}


def _resource(state: State, waiting: list[queue.Waiter]) -> Json:
    gpu = state.gpu
    return {
        "resource": state.resource or None,
        "state": state.state,
        "why": state.why,
        **_label(state.label or Label()),
        "stopped": bool(state.label and state.label.stopped),
        "idle": state.idle,
        "gpu": gpu and {"index": gpu.index, "name": gpu.name, **asdict(nvml.usage(gpu))},
        "outsiders": [asdict(outsider) for outsider in state.outsiders],
        "waiting": sum(state.resource in waiter.need.candidates for waiter in waiting),
    }
