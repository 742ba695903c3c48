"""Slurm's own commands."""

import os
import re
import subprocess
from collections.abc import Sequence
from typing import NamedTuple

from ... import text
from ...errors import UsageError

ANSWER_SECONDS = 60
# sbatch hands its environment to the controller, so it gets none of the user's secrets.
PASSED = re.compile(
    r"PATH|HOME|USER|LOGNAME|LANG|TZ|LD_LIBRARY_PATH|KRB5CCNAME|SLURM_(CONF|CONF_SERVER|JWT)"
    r"|SBATCH_(ACCOUNT|PARTITION|QOS|RESERVATION|CONSTRAINT|WCKEY)"
)
PREFIX = "supervisor-"
ENDED = (
    *("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "PREEMPTED"),
    *("BOOT_FAIL", "DEADLINE", "NODE_FAIL", "OUT_OF_MEMORY", "REVOKED"),
)
USUAL_KILL_WAIT = 30


class NoAnswer(UsageError):
    """Nothing follows from it about any job."""


class Listed(NamedTuple):
    job: str
    state: str


class Cluster(NamedTuple):
    name: str
    kill_wait: int  # Seconds between its TERM and its KILL.


def call(program: str, arguments: Sequence[str], script: bytes = b"") -> str:
    env = {name: value for name, value in os.environ.items() if PASSED.fullmatch(name)}
    env["PATH"] = ":".join(filter(os.path.isabs, env.get("PATH", os.defpath).split(":")))
    try:
        done = subprocess.run(
            [program, *arguments],
            input=script,
            env=env,
            cwd="/",
            capture_output=True,
            timeout=ANSWER_SECONDS,
            check=False,
        )
    except FileNotFoundError:
        raise NoAnswer(f"there is no {program} on PATH. Use the cluster's login node, or load its module.") from None
    except OSError as error:
        raise NoAnswer(f"cannot start {program}: {error.strerror}") from None
    except subprocess.TimeoutExpired:
        raise NoAnswer(f"{program} did not answer in {ANSWER_SECONDS} seconds. Try: scontrol ping") from None
    if done.returncode:
        lines = [line.rpartition("error: ")[2] for line in done.stderr.decode(errors="replace").splitlines()]
        raise NoAnswer(f"{program} says: {text.shorten('; '.join(lines), 400) or f'exit status {done.returncode}'}")
    return done.stdout.decode(errors="replace")


def cluster() -> Cluster:
    settings = dict(re.findall(r"(?m)^(\w+) += (\S+)", call("scontrol", ["show", "config"])))
    wait = settings.get("KillWait", "")
    return Cluster(settings.get("ClusterName", ""), int(wait) if wait.isdigit() else USUAL_KILL_WAIT)


def our_jobs() -> dict[str, Listed]:
    """By run. A job is known by its name: numbers are used again, and a submitter may die before it learns one."""
    listing = call("squeue", ["--noheader", "--all", "--states=all", f"--user={os.geteuid()}", "--format=%A %T %j"])
    return {run: Listed(job, state) for job, state, run in re.findall(rf"(?m)^(\d+) (\S+) {PREFIX}(\S+)$", listing)}
