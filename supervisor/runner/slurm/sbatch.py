"""The interface to Slurm: its commands, the sbatch options for a policy, and the files that go with a batch job."""

import contextlib
import json
import math
import os
import re
import shlex
import subprocess
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import NamedTuple

from ... import text
from ...errors import UsageError
from ...fs import read_file, write_file
from ...install import python_command
from ...limits import KIB, MAX_JOB_BYTES, MIB
from ...outcome.facts import MALFORMED
from ...policy.schema import Policy
from ...policy.types import is_sbatch_option
from ...state_dir import StateDir

TIMEOUT_SECONDS = 60
# sbatch hands its environment to the controller, so it gets none of the user's secrets.
PASSED_VARIABLES = re.compile(
    r"PATH|HOME|USER|LOGNAME|LANG|TZ|LD_LIBRARY_PATH|KRB5CCNAME|SLURM_(CONF|CONF_SERVER|JWT)"
    r"|SBATCH_(ACCOUNT|PARTITION|QOS|RESERVATION|CONSTRAINT|WCKEY)"
)
NAME_PREFIX = "supervisor-"
FINAL_STATES = (
    *("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "PREEMPTED"),
    *("BOOT_FAIL", "DEADLINE", "NODE_FAIL", "OUT_OF_MEMORY", "REVOKED"),
)
DEFAULT_KILL_WAIT = 30
# Slurm is asked for more than our limits, so that ours are reached first and leave time for the checks and the seal.
EXTRA_SECONDS, MIN_EXTRA_MEMORY, EXTRA_MEMORY_SHARE = 600, 512 * MIB, 0.1
ACCOUNT_OPTIONS = ("-p", "--partition", "-A", "--account", "-q", "--qos", "--reservation", "--wckey")
LOG_TAIL_BYTES = 8 * KIB


class SlurmError(UsageError):
    """A Slurm command failed. This says nothing about the state of any job."""


class SlurmJob(NamedTuple):
    id: str
    state: str


@dataclass(frozen=True)
class SubmissionInfo:
    """What is stored about a job's submission. The field names are those of the file."""

    cluster: str
    kill_wait: int  # Seconds between Slurm's SIGTERM and its SIGKILL.
    placing: list[str]  # The options without which no job is accepted, such as the account.
    format: int = 1


def call(program: str, arguments: Sequence[str], script: bytes = b"") -> str:
    """Run a Slurm command, and return its output."""
    env = {name: value for name, value in os.environ.items() if PASSED_VARIABLES.fullmatch(name)}
    env["PATH"] = ":".join(filter(os.path.isabs, env.get("PATH", os.defpath).split(":")))
    argv = [program, *arguments]
    try:
        done = subprocess.run(argv, input=script, env=env, cwd="/", capture_output=True, timeout=TIMEOUT_SECONDS)
    except FileNotFoundError:
        raise SlurmError(
            f"there is no {program} on PATH", hint="Use the cluster's login node, or load its module."
        ) from None
    except OSError as error:
        raise SlurmError(f"cannot start {program}: {error.strerror}") from None
    except subprocess.TimeoutExpired:
        raise SlurmError(f"{program} did not answer in {TIMEOUT_SECONDS} seconds", hint="Try: scontrol ping") from None
    if done.returncode:
        lines = [line.rpartition("error: ")[2] for line in done.stderr.decode(errors="replace").splitlines()]
        raise SlurmError(f"{program} says: {text.shorten('; '.join(lines), 400) or f'exit status {done.returncode}'}")
    return done.stdout.decode(errors="replace")


def query_cluster() -> tuple[str, int]:
    """Return the cluster's name and its KillWait in seconds."""
    settings = dict(re.findall(r"(?m)^(\w+) += (\S+)", call("scontrol", ["show", "config"])))
    wait = settings.get("KillWait", "")
    return settings.get("ClusterName", ""), int(wait) if wait.isdigit() else DEFAULT_KILL_WAIT


def list_jobs() -> dict[str, SlurmJob]:
    """Return our jobs by run, found by name: Slurm reuses ids, and a submitter may die before it learns one."""
    listing = call("squeue", ["--noheader", "--all", "--states=all", f"--user={os.geteuid()}", "--format=%A %T %j"])
    rows = re.findall(rf"(?m)^(\d+) (\S+) {NAME_PREFIX}(\S+)$", listing)
    return {run: SlurmJob(job, state) for job, state, run in rows}


def options_for(policy: Policy) -> list[str]:
    """Return sbatch's options for a policy's GPUs and limits. Those in `slurm.options` replace the derived ones."""
    limits, options = policy.limits, list(_gpu_options(policy))
    if limits.timeout and not user_options(policy, "-t", "--time"):
        checks = sum(check.timeout for check in policy.contract.check)
        seconds = limits.attempts * (limits.timeout + limits.grace + checks) + EXTRA_SECONDS
        options.append(f"--time={math.ceil(seconds / 60)}")
    if isinstance(limits.memory, int) and not user_options(policy, "--mem", "--mem-per-cpu", "--mem-per-gpu"):
        memory = limits.memory + max(MIN_EXTRA_MEMORY, EXTRA_MEMORY_SHARE * limits.memory)
        options.append(f"--mem={math.ceil(memory / MIB)}M")
    return [*options, *policy.slurm.options]


def user_options(policy: Policy, *names: str) -> list[str]:
    """Return the options in `slurm.options` that have one of these names."""
    return [option for option in policy.slurm.options if is_sbatch_option(option, *names)]


def _gpu_options(policy: Policy) -> Iterator[str]:
    hold = policy.hold
    if hold.gpu:
        raise UsageError("--gpu names a GPU of this machine, but Slurm chooses the GPUs", hint="Use --gpus N.")
    gres = user_options(policy, "--gres")
    given = user_options(policy, "-G", "--gpus", "--gpus-per-node", "--gpus-per-task") + [o for o in gres if "gpu" in o]
    if given and not hold.gpus:
        raise UsageError(
            f"slurm.options has {given[0]}, but a run sees only the GPUs that it holds", hint="Add --gpus all."
        )
    if hold.gpus == "all" and not given:
        raise UsageError(
            "--gpus all does not tell Slurm how many GPUs to allocate", hint="Give a number, as in --gpus 2"
        )
    if hold.gpus and not given:
        yield f"--gpus-per-node={hold.gpus}" if gres else f"--gres=gpu:{hold.gpus}"


class SlurmJobFiles:
    """A Slurm job's files in the state folder, from its submission until its run is sealed."""

    def __init__(self, home: StateDir, run: str) -> None:
        self.home, self.run = home, run
        self.info = home.slurm / run
        self.job = home.slurm / f".{run}.job"  # It holds secrets, and is erased when the job starts.
        self.log = home.slurm / f".{run}.log"  # Messages from Slurm and from supervisor, never from the agent.
        self.ended_marker = home.run(run).slurm_ended_marker

    def write(self, info: SubmissionInfo, job: bytes) -> None:
        self.home.slurm.mkdir(mode=0o700, exist_ok=True)
        write_file(self.info, json.dumps(asdict(info)).encode())
        write_file(self.job, job)

    def read_info(self) -> SubmissionInfo | None:
        with contextlib.suppress(OSError, RecursionError, *MALFORMED):
            fields = json.loads(read_file(self.info, MAX_JOB_BYTES))
            return SubmissionInfo(**{key: fields[key] for key in SubmissionInfo.__dataclass_fields__})
        return None

    def log_tail(self) -> str:
        with contextlib.suppress(OSError), open(self.log, "rb") as log:
            log.seek(max(0, log.seek(0, os.SEEK_END) - LOG_TAIL_BYTES))
            return text.plain_output(log.read())
        return ""

    def submit_script(self, name: str, options: list[str]) -> str:
        """Submit the batch script and return the job's id. It runs the job if its file exists, or else seals it."""
        words = [*python_command("supervisor.runner.slurm.node"), str(self.home.path), self.run]
        # `exec`, since Slurm signals the script's own process. In a file's name, `%` starts a pattern.
        script = os.fsencode(f"#!/bin/sh\nexec {shlex.join(words)}\n")
        ours = [f"--job-name={name}", "--nodes=1", "--no-requeue", "--chdir=/", "--export=ALL", "--parsable"]
        ours += [f"--output={str(self.log).replace('%', '%%')}", "--open-mode=append"]
        return call("sbatch", [*options, *ours], script).strip().rpartition("\n")[2].partition(";")[0]

    def remove(self) -> None:
        """Remove the files, but keep the log in the run's folder."""
        with contextlib.suppress(OSError):
            self.log.rename(self.home.run(self.run).path / "slurm.log")
        for path in (self.job, self.log, self.ended_marker, self.info):
            path.unlink(missing_ok=True)
