"""A request made by a command that is already under a hold."""

import json
import os
from collections.abc import Mapping

from .label import Label, ancestors, start_ticks
from .queue import Waiter
from .states import UNDECIDED, Machine

VARIABLE = "SUPERVISOR_HELD"


def announcement(resources: list[str]) -> dict[str, str]:
    """For a sandbox, in which the lock folder cannot be read."""
    return {VARIABLE: json.dumps(resources)} if resources else {}


def inheritable(machine: Machine, candidates: tuple[str, ...], environ: Mapping[str, str]) -> list[str]:
    """What a process above us holds. The variable alone counts only where it cannot be checked."""
    try:
        announced = [str(resource) for resource in json.loads(environ.get(VARIABLE, "[]"))]
    except (ValueError, TypeError):
        announced = []
    if announced and "SUPERVISOR_RUN" in environ:
        return announced
    above = set(ancestors(os.getpid()))
    states = [machine.lock_state(resource) for resource in dict.fromkeys([*announced, *candidates])]
    return [state.resource for state in states if state.state != UNDECIDED and _is_among(state.label, above)]


def _is_among(label: Label | None, pids: set[int]) -> bool:
    return label is not None and label.pid in pids and label.pid_started_at == start_ticks(label.pid)


def deadlocked(waiting: list[Waiter]) -> list[Waiter]:
    """Nested requests that each wait for what another's parent holds. No other kind holds while it waits."""
    stuck = [waiter for waiter in waiting if waiter.inherited]
    while True:
        kept = {resource for waiter in stuck for resource in waiter.inherited}
        still = [w for w in stuck if not w.need.is_met_by(w.need.claim(set(w.need.candidates) - kept))]
        if len(still) == len(stuck):
            return [w for w in stuck if any(not set(w.inherited).isdisjoint(o.need.candidates) for o in stuck)]
        stuck = still
