"""`supervisor.Hold` and `supervisor.GpuHold`, the holds of Python programs."""

import os
import signal
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TypeVar
from urllib.parse import unquote

from .. import text
from ..console import notice
from ..errors import HoldBusy, UsageError
from ..holds import path_lock
from ..holds.acquire import HeldResources, WaitOptions, acquire_resources
from ..holds.lockfile import HolderLabel, choose_lock_folder, is_lock_name
from ..holds.placement import Availability
from ..holds.request import resolve_hold_request
from ..holds.status import FREE, ResourceInspector, ResourceState
from ..holds.watch import Excess
from ..policy import schema
from ..settings import load_settings

RETRY_SECONDS = 0.01
GRACE_SECONDS = 10
AnyHold = TypeVar("AnyHold", bound="Hold")


class Hold:
    """A named, exclusive hold on a file's path. In a `with` block it waits for `timeout` seconds, or for ever.

    A path in the machine's lock folder is the resource of that name, with its queue. Any other exists only while held.
    """

    def __init__(
        self, path: str | os.PathLike[str], holder: str | None = None, purpose: str = "", timeout: float | None = None
    ) -> None:
        given = Path(os.path.expanduser(path))
        self.path = Path(os.path.realpath(given.parent), given.name)
        self.holder, self.purpose, self.timeout = holder, purpose, timeout
        self._settings = load_settings()
        self._folder = choose_lock_folder(self._settings.lock_dir)
        resource = unquote(self.path.stem, errors="surrogateescape")
        shared = self.path.parent == self._folder and is_lock_name(resource, self.path.name)
        policy = schema.HoldPolicy(resources=(resource,)) if shared else None
        self._request = resolve_hold_request(policy, self._folder, {}) if policy else None
        self._acquired: tuple[int, ExitStack] | None = None
        self._held: HeldResources | None = None

    def take(self: AnyHold, timeout: float | None = None) -> AnyHold:
        """Acquire the hold, or raise `HoldBusy`, naming the holder, if it is not free in time. 0 means try once."""
        if self._acquired is not None and self._acquired[0] == os.getpid():
            raise UsageError(f"this Hold already holds {self.path}", hint="Call let_go() first.")
        timeout = self.timeout if timeout is None else timeout
        label, stack = HolderLabel.for_this_process(self.holder, self.purpose, None), ExitStack()
        if self._request is not None:
            ignored, wait = self._settings.gpu_ignore, WaitOptions(timeout)
            self._held = stack.enter_context(acquire_resources(self._request, self._folder, ignored, label, wait))
        else:
            stack.callback(path_lock.release, self.path, self._lock_path(timeout))
        self._acquired = os.getpid(), stack
        return self

    def _lock_path(self, timeout: float | None) -> int:
        """Lock a path outside the machine's lock folder, retrying until the timeout. Return the file descriptor."""
        started = time.monotonic()
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            while (
                fd := path_lock.try_acquire(self.path, HolderLabel.for_this_process(self.holder, self.purpose, None))
            ) is None:
                if timeout is not None and time.monotonic() - started >= timeout:
                    raise HoldBusy(f"{self._read_state().describe()}. Gave up after {text.duration(timeout)}.")
                time.sleep(RETRY_SECONDS)
        except OSError as error:
            raise UsageError(
                f"cannot hold {self.path}: {error.strerror}", hint="Choose a path that you can write."
            ) from None
        return fd

    def let_go(self) -> None:
        """Release the hold, if this process has it. A forked child cannot release its parent's hold."""
        if self._acquired is not None and self._acquired[0] == os.getpid():
            (_, stack), self._acquired, self._held = self._acquired, None, None
            stack.close()

    def _read_state(self) -> ResourceState:
        if self._request is None:
            return path_lock.read_state(self.path)
        inspector = ResourceInspector(self._folder, self._request.gpus, self._settings.gpu_ignore)
        spec, available = self._request.spec, Availability()
        states = [inspector.state(resource) for resource in (self._held.resources if self._held else spec.candidates)]
        for state in states:
            available.add(state)
        if self._held is None and spec.is_met_by(available.select(spec, spec.candidates)):
            return ResourceState(states[0].resource, FREE)
        return next((state for state in states if state.state != FREE), states[0])

    @property
    def state(self) -> str:
        """One of "free", "held" and "cannot-decide"."""
        return self._read_state().state

    def is_free(self) -> bool:
        return self.state == FREE

    def whose(self) -> HolderLabel | None:
        """Return the holder's label, or None if the hold is free. If the holder is unknown, every field is None."""
        state = self._read_state()
        return None if state.state == FREE else state.label or HolderLabel()

    def __enter__(self: AnyHold) -> AnyHold:
        return self.take()

    def __exit__(self, *_: object) -> None:
        self.let_go()


class GpuHold(Hold):
    """A hold on GPUs, or on a share of each. `gpus`, `gpu` and `gpu_memory` mean what the flags of `hold` do.

    Its `path` is the machine's lock folder.
    """

    def __init__(
        self,
        gpus: int | str = 1,
        *,
        gpu: int | str | Sequence[int | str] | None = None,
        gpu_memory: int | str | None = None,
        holder: str | None = None,
        purpose: str = "",
        timeout: float | None = None,
    ) -> None:
        from ..policy.load import flag_layer

        super().__init__(choose_lock_folder(load_settings().lock_dir), holder, purpose, timeout)
        options = {"gpus": gpus, "gpu": gpu, "gpu_memory": gpu_memory}
        policy = schema.Policy.model_validate(flag_layer(options, Path())).hold
        if not (policy.gpus or policy.gpu):
            raise UsageError("there is nothing to hold", hint="Ask for at least one GPU, as in GpuHold(gpus=1).")
        self._request = resolve_hold_request(policy, self._folder, os.environ)
        self._kill_at: float | None = None

    @property
    def env(self) -> dict[str, str]:
        """The variables that make CUDA use the held GPUs. Set them before CUDA starts. Empty while nothing is held."""
        return self._held.cuda_variables | self._held.variables if self._held else {}

    def take(self, timeout: float | None = None) -> "GpuHold":
        super().take(timeout)
        if self._held and self._held.watch:
            self._kill_at, self._held.watch.on_excess = None, self._stop_for
        return self

    def _stop_for(self, excess: Excess) -> None:
        """End the processes that exceed the share, which may include this one: SIGTERM, and later SIGKILL."""
        if self._kill_at is None:
            notice(f"ending this program's work on the GPU: {excess.why}.")
            self._kill_at, number = time.monotonic() + GRACE_SECONDS, signal.SIGTERM
        elif excess.urgent or time.monotonic() >= self._kill_at:
            self._kill_at, number = None, signal.SIGKILL
        else:
            return
        for pid in sorted(excess.pids, key=lambda pid: pid == os.getpid()):
            with suppress(OSError):
                os.kill(pid, number)
