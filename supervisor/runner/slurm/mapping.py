"""From a policy's GPUs and limits to what sbatch is asked for."""

import math
from collections.abc import Iterator

from ...errors import UsageError
from ...maxima import MIB
from ...policy.schema import Policy
from ...policy.slurm import is_one_of

# Slurm is asked for more than the limits, so that ours are met first, and leave time for the checks and the seal.
SPARE_SECONDS = 600
SPARE_MEMORY, SPARE_SHARE = 512 * MIB, 0.1
PLACING = ("-p", "--partition", "-A", "--account", "-q", "--qos", "--reservation", "--wckey")


def options_for(policy: Policy) -> list[str]:
    """What the user gives in `slurm.options` replaces what would be derived."""
    return [*_gpus(policy), *_time(policy), *_memory(policy), *policy.slurm.options]


def placing(policy: Policy) -> list[str]:
    return [option for option in policy.slurm.options if is_one_of(option, *PLACING)]


def _given(policy: Policy, *names: str) -> list[str]:
    return [option for option in policy.slurm.options if is_one_of(option, *names)]


def _gpus(policy: Policy) -> Iterator[str]:
    hold = policy.hold
    if hold.gpu:
        raise UsageError("--gpu names a card of this machine, and Slurm chooses the cards. Use --gpus N.")
    gres = _given(policy, "--gres")
    theirs = [*_given(policy, "-G", "--gpus", "--gpus-per-node", "--gpus-per-task"), *(o for o in gres if "gpu" in o)]
    if theirs and not hold.gpus:
        raise UsageError(f"slurm.options has {theirs[0]}, but a run sees only the GPUs that it holds. Add --gpus all.")
    if hold.gpus == "all" and not theirs:
        raise UsageError("--gpus all does not say how many to ask Slurm for. Give a number.")
    if hold.gpus and not theirs:
        yield f"--gpus-per-node={hold.gpus}" if gres else f"--gres=gpu:{hold.gpus}"


def _time(policy: Policy) -> Iterator[str]:
    limits = policy.limits
    if limits.timeout and not _given(policy, "-t", "--time"):
        checks = sum(check.timeout for check in policy.contract.check)
        seconds = limits.attempts * (limits.timeout + limits.grace + checks) + SPARE_SECONDS
        yield f"--time={math.ceil(seconds / 60)}"


def _memory(policy: Policy) -> Iterator[str]:
    limit = policy.limits.memory
    if isinstance(limit, int) and not _given(policy, "--mem", "--mem-per-cpu", "--mem-per-gpu"):
        yield f"--mem={math.ceil((limit + max(SPARE_MEMORY, SPARE_SHARE * limit)) / MIB)}M"
