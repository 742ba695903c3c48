"""The ways out of a run's sandboxes. The gateway is imported only where one is needed."""

from dataclasses import replace

from ..backends.workspace import Backend
from ..journal.values import Json
from .record import Run


def for_checks(run: Run, backend: Backend) -> Backend:
    """They have the allow-list, but no model gateway: their calls are not the agent's."""
    if run.request.policy.network.mode != "allow-list":
        return backend
    from ..gateway.way_out import WayOut

    return replace(backend, way_out=WayOut(run.request.policy, run.recorder.traffic.note_by_check))


def for_agent(run: Run, backend: Backend) -> Backend:
    policy, upstreams, traffic = run.request.policy, run.request.environment.upstreams, run.recorder.traffic
    if policy.network.mode != "allow-list" and not upstreams:
        return backend
    from ..gateway.spending import Spending
    from ..gateway.way_out import Models, WayOut

    run.spending = run.spending or Spending(policy.limits, run.reach_limit)
    models = Models(upstreams, run.spending, traffic.calls.begin)
    return replace(backend, way_out=WayOut(policy, traffic.note, models, traffic.direct.doors))


def served(run: Run) -> list[Json] | None:
    """For `sandbox.start`. None where model calls are not looked for at all."""
    if not run.request.policy.record.models:
        return None
    environment = run.request.environment
    return [
        {"api": one.api, "url": environment.mask.within(one.url), "variable": one.variables[0], "key": bool(one.keys)}
        for one in environment.upstreams
    ]
