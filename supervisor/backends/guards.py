"""From what the sandbox reports of a live process to the names `guards` and `unguarded`."""

from dataclasses import dataclass

from ..errors import GuardMissing
from ..policy.schema import Sandbox

GUARDS = ("landlock", "seccomp", "namespaces", "container")
# The Landlock ABI, and the kernel, from which each property holds.
SINCE_ABI = {
    "writes": (1, "5.13"),
    "hide": (1, "5.13"),
    "devices": (1, "5.13"),
    "code": (1, "5.13"),
    "truncate": (3, "6.2"),
    "signals": (6, "6.12"),
    "sockets": (9, "7.1"),
}
BEYOND_LANDLOCK = ("metadata", "protect")


@dataclass(frozen=True)
class InForce:
    guards: list[str]
    unguarded: list[str]
    landlock_abi: int


def in_force(abi: int, seccomp: bool, exposed: frozenset[str]) -> InForce:
    guards = [name for name, present in (("landlock", abi > 0), ("seccomp", seccomp)) if present]
    too_old = [name for name, (since, _) in SINCE_ABI.items() if abi < since]
    return InForce(guards, sorted({*too_old, *BEYOND_LANDLOCK, *exposed}), abi)


def demand(found: InForce, policy: Sandbox, written_by_user: list[str]) -> None:
    for name in (*policy.require, *written_by_user):
        missing = name not in found.guards if name in GUARDS else name in found.unguarded
        if missing and name not in policy.waive:
            raise GuardMissing(
                f'this run needs "{name}", and cannot have it here: {_why(name, found.landlock_abi)}. '
                f'To run without it, put sandbox.waive = ["{name}"] in a file passed with --policy.'
            )


def _why(name: str, abi: int) -> str:
    since, kernel = SINCE_ABI.get("writes" if name == "landlock" else name, (0, ""))
    if abi < since:
        has = f"ABI {abi} is in use" if abi else 'Landlock is off (it must be among the "lsm=" boot options)'
        return f"it takes Landlock ABI {since} (Linux {kernel}), and {has}"
    if name == "seccomp":
        return "the kernel refused the filter"
    return "the paths granted for writing defeat it" if since else "the workspace sandbox does not give it"
