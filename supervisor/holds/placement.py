"""Which resources a request may take, once the waiters ahead of it have had theirs. This uses no disk and no clock.

1. A request for a whole resource takes a free one.
2. A share takes the GPU with the least room that is still enough, which keeps other cards free.
3. A waiter reserves what it would take, even if that is not all that it needs.
4. While a waiter lacks a GPU, no later share is added to any card that could serve it. So those cards empty.
"""

from collections.abc import Iterable

from .request import ResourceSpec
from .status import FREE, ResourceState


class Availability:
    """The free resources, and the bytes that each GPU has left for shares."""

    def __init__(self) -> None:
        self._free: set[str] = set()
        self._room: dict[str, int] = {}

    def add(self, state: ResourceState) -> None:
        if state.state == FREE:
            self._free.add(state.resource)
        if state.gpu:
            self._room[state.resource] = state.room

    def select(self, spec: ResourceSpec, allowed: Iterable[str]) -> list[str]:
        """Return what a request would take of the `allowed` resources, even if that is not enough."""
        if not (share := spec.gpu_memory):
            return spec.select_from(self._free.intersection(allowed))
        usable = {r for r in allowed if (self._room[r] >= share if r in self._room else r in self._free)}
        cards = sorted((r for r in spec.among if r in usable), key=lambda r: (r in self._free, self._room.get(r, 0)))
        return [resource for resource in spec.named if resource in usable] + cards[: spec.count]

    def reserve(self, spec: ResourceSpec) -> None:
        """Set aside what a waiter would take, and close to shares the cards that it still waits for."""
        taken = self.select(spec, spec.candidates)
        self._free.difference_update(taken)
        for gpu in self._room.keys() & taken:
            self._room[gpu] = self._room[gpu] - spec.gpu_memory if spec.gpu_memory else 0
        lacks_count = len(set(taken).intersection(spec.among)) < spec.count
        for gpu in self._room.keys() & set(spec.candidates if lacks_count else spec.named).difference(taken):
            self._room[gpu] = 0
