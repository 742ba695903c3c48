"""A process's `ulimit` values, niceness and cores, which a queued job takes from its submitter."""

import contextlib
import os
import resource
from dataclasses import dataclass

_RLIMITS = {name.removeprefix("RLIMIT_"): kind for name, kind in vars(resource).items() if name.startswith("RLIMIT_")}
_RLIMITS.pop("OFILE", None)  # Another name for NOFILE.


@dataclass(frozen=True)
class ProcessLimits:
    rlimits: dict[str, tuple[int, int]]  # Soft and hard, by names such as NOFILE.
    nice: int
    cpus: list[int]

    @classmethod
    def of(cls, pid: int = 0) -> "ProcessLimits":
        """Read the limits of a process, by default this one. Raises OSError if it has gone."""
        rlimits = {name: resource.prlimit(pid, kind) for name, kind in _RLIMITS.items()}
        return cls(rlimits, os.getpriority(os.PRIO_PROCESS, pid), sorted(os.sched_getaffinity(pid)))

    def cannot_give(self, wanted: "ProcessLimits", *, hard: bool = False) -> list[str]:
        """Name what a child of this process could not be given: only root may raise a hard limit or a priority."""
        names = [
            f"{name} limit"
            for name, values in wanted.rlimits.items()
            if name in self.rlimits and _size(values[hard]) > _size(self.rlimits[name][1])
        ]
        return names + ["niceness"] * (wanted.nice < self.nice)

    def apply(self) -> None:
        """Give this process these limits, or the nearest that it may have."""
        for name, kind in _RLIMITS.items():
            if values := self.rlimits.get(name):
                try:
                    resource.setrlimit(kind, (values[0], values[1]))
                except (ValueError, OSError):
                    soft, hard = (min(value, resource.getrlimit(kind)[1], key=_size) for value in values)
                    resource.setrlimit(kind, (soft, hard))
        with contextlib.suppress(OSError):
            os.setpriority(os.PRIO_PROCESS, 0, self.nice)
        with contextlib.suppress(OSError):
            os.sched_setaffinity(0, self.cpus)


def _size(limit: int) -> float:
    return float("inf") if limit < 0 else limit  # RLIM_INFINITY is negative.
