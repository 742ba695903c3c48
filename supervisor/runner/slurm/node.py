"""The entry point on a Slurm node: run the job, or else seal the run that Slurm killed there.

Submitted batch scripts name this module and its arguments, so neither may change.
"""

import contextlib
import os
import re
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

from msgspec import structs

from ... import console
from ...fs import write_all
from ...limits import MIB
from ...state_dir import StateDir
from ..job_main import read_job, run_job, run_reporting_errors
from ..recovery import seal_dead_runs
from ..request import SchedulerHooks
from . import sbatch
from .sbatch import SlurmJobFiles

# These come from the node. The submitter's values describe the login node, or the allocation that it submitted from.
NODE_VARIABLES = re.compile(r"SLURMD?_.*|CUDA_VISIBLE_DEVICES|CUDA_DEVICE_ORDER|TMPDIR|XDG_RUNTIME_DIR|DBUS_.*")
# From Slurm 25.05, a plain `scancel` reads "DUE to SIGNAL Terminated". Only "DUE TO" gives a reason of Slurm's own.
CANCELLED_LINE = re.compile(r"\*\*\* JOB \d+ ON \S+ CANCELLED AT \S+(?: DUE (?:to [^*]+|TO ([^*]+)))? \*\*\*")
GRACE_SHARE = 2 / 3  # Of the time until Slurm's KILL. The rest is for the closing scan and the seal.


class SlurmAllocation(SchedulerHooks):
    """Tells a run whether Slurm is ending it. Slurm writes the reason to the job's log, and then sends SIGTERM."""

    def __init__(self, files: SlurmJobFiles, job: str) -> None:
        self._files, self._job = files, job
        info = files.read_info()
        self._kill_wait = info.kill_wait if info else sbatch.DEFAULT_KILL_WAIT

    def max_grace_seconds(self) -> float | None:
        return GRACE_SHARE * self._kill_wait if CANCELLED_LINE.search(self._files.log_tail()) else None

    def stop_reason(self) -> tuple[str, str] | None:
        """Return ("preempted" or "stopped", a message) if Slurm is ending the job, or else None."""
        if match := CANCELLED_LINE.search(self._files.log_tail()):
            if match[1]:
                return "preempted", f"Slurm ended job {self._job}: {match[1].lower()}"
            return "stopped", f"Slurm job {self._job} was cancelled"
        # A partition's GraceTime is announced by the signal alone.
        with contextlib.suppress(sbatch.SlurmError):
            if re.search(r"\bPreemptTime=\d", sbatch.call("scontrol", ["show", "job", self._job])):
                return "preempted", f"Slurm ended job {self._job}: preemption"
        return None


def _run_or_seal(files: SlurmJobFiles) -> int:
    """Run the submitted job on this node and return its exit code. If its file is gone, only seal its run."""
    if not files.job.exists():
        seal_dead_runs(files.home, only=files.run)
        return 0
    job = read_job(str(files.job))
    files.job.unlink()
    node_env = {name: value for name, value in os.environ.items() if NODE_VARIABLES.fullmatch(name)}
    if "CUDA_VISIBLE_DEVICES" in node_env:
        node_env["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"  # Slurm numbers GPUs in this order.
    job = replace(job, environment={k: v for k, v in job.environment.items() if not NODE_VARIABLES.fullmatch(k)})
    limits = job.policy.get("limits", {})
    if isinstance(share := limits.get("memory"), str) and (granted := _allocated_memory()):
        limits["memory"] = max(MIB, int(granted * float(share.rstrip("%")) / 100))
    job_id = node_env.get("SLURM_JOB_ID", "")
    queued = structs.replace(job.queued, job=job_id, node=node_env.get("SLURMD_NODENAME", ""))
    return run_job(job, SlurmAllocation(files, job_id), over=node_env, queued=queued)


def _allocated_memory() -> int:
    def read_number(name: str) -> int:
        return int(value) if (value := os.environ.get(f"SLURM_{name}", "")).isdigit() else 0

    return MIB * (read_number("MEM_PER_NODE") or read_number("MEM_PER_CPU") * read_number("CPUS_ON_NODE"))


def main(home: StateDir, run: str) -> int:
    # Only our own messages go to Slurm's log. There, the agent's output would be neither masked nor limited in size.
    console.redirect_messages(partial(write_all, os.dup(2)))
    with open(os.devnull, "wb") as null:
        os.dup2(null.fileno(), 1)
        os.dup2(null.fileno(), 2)
    files = SlurmJobFiles(home, run)
    code = run_reporting_errors(lambda: _run_or_seal(files))
    if home.run(run).verdict.exists():
        files.remove()
    return code


if __name__ == "__main__":
    sys.exit(main(StateDir(Path(sys.argv[1])), sys.argv[2]))
