"""Work out which guards are in force on a started sandbox, and compare them with those that the policy requires."""

import os
from dataclasses import dataclass

from .. import limits
from ..errors import GuardMissing
from ..policy import schema
from .access import Confinement
from .docker import DockerImage

GUARDS = ("landlock", "seccomp", "namespaces", "container")
# The first Landlock ABI, and the first Linux version, that enforces each property.
SINCE_ABI = {
    "writes": (1, "5.13"),
    "hide": (1, "5.13"),
    "devices": (1, "5.13"),
    "code": (1, "5.13"),
    "truncate": (3, "6.2"),
    "signals": (6, "6.12"),
    "sockets": (9, "7.1"),
}
ONLY_BY_MOUNTS = ("metadata", "protect")


@dataclass(frozen=True)
class ActiveGuards:
    """The guards in force on a sandbox, and the properties that none of them enforces."""

    guards: list[str]
    unguarded: list[str]
    landlock_abi: int


def detect_guards(pid: int, abi: int, seccomp: bool, closed_gaps: list[str], confinement: Confinement) -> ActiveGuards:
    """Work out the guards of a confined process from its namespaces and from what its tracer reported.

    `pid` is its pid on the host. `closed_gaps` are the properties that the seccomp listener enforces.
    """
    contained = _has_own_namespace(pid, "pid") and _has_own_namespace(pid, "mnt")
    # Rootless Docker's open network is a namespace too, but one with a route out.
    own_network = confinement.own_network and _has_own_namespace(pid, "net")
    image = isinstance(confinement.container, DockerImage)
    present = (abi > 0, seccomp, contained and not image, contained and image)

    unguarded = {*ONLY_BY_MOUNTS, *(name for name, (min_abi, _) in SINCE_ABI.items() if abi < min_abi)}
    if contained:
        # A read-only mount does not stop a connection. From an image, only the host's abstract sockets are reachable.
        unguarded &= set() if image and (own_network or abi >= 6) else {"sockets"}
    if len(confinement.protected) > limits.MAX_PROTECTED_MOUNTS:
        unguarded.add("protect")
    if confinement.own_network and not own_network:
        unguarded.add("network")
    if not own_network:
        unguarded.add("cloud")
    guards = [name for name, is_present in zip(GUARDS, present, strict=True) if is_present]
    return ActiveGuards(guards, sorted(unguarded.difference(closed_gaps) | confinement.exposed), abi)


def _has_own_namespace(pid: int, namespace: str) -> bool:
    try:
        return os.readlink(f"/proc/{pid}/ns/{namespace}") != os.readlink(f"/proc/self/ns/{namespace}")
    except OSError:
        return False


def require_guards(active: ActiveGuards, policy: schema.SandboxPolicy, implied: list[str]) -> None:
    """Raise GuardMissing if a required or `implied` guard or property is not in force and not waived."""
    available = set(active.guards)
    if available & {"namespaces", "container"}:
        available |= {"landlock", "namespaces"}  # Either confines the files.
    for name in (*policy.require, *implied):
        missing = name not in available if name in GUARDS else name in active.unguarded
        if missing and name not in policy.waive:
            raise GuardMissing(
                f'this run requires the sandbox protection "{name}", which is not available '
                f"here: {why_missing(name, active.landlock_abi)}",
                hint="For the fix, run: supervisor doctor. To run without it, put "
                f'sandbox.waive = ["{name}"] in a --policy file',
            )


def why_missing(name: str, abi: int) -> str:
    """Explain to the user why a guard or property is not in force."""
    min_abi, kernel = SINCE_ABI.get("writes" if name == "landlock" else name, (0, ""))
    if abi < min_abi:
        current = f"ABI {abi} is in use" if abi else 'Landlock is off (it must be among the "lsm=" boot options)'
        listener = ", or a seccomp listener, which needs ptrace" if min_abi > 1 else ""
        return f"it needs Landlock ABI {min_abi} (Linux {kernel}){listener}; {current}"
    if name == "seccomp":
        return "the kernel refused the seccomp filter"
    if name == "cloud":
        return (
            'it needs --allow-host or network.mode = "none", or else permission to '
            "use ptrace, outside any other seccomp sandbox"
        )
    if name == "container":
        return "it needs --image"
    return (
        "the workspace or an --allow-write path includes what it protects"
        if min_abi
        else "it needs bubblewrap or --image"
    )
