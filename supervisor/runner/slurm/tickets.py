"""What the state folder holds of a Slurm job, from its submission until its run is sealed."""

import contextlib
import json
import os
import shlex
import time
from dataclasses import asdict, dataclass

from ... import maxima, text
from ...durable import read_file, write_file
from ...home import Home
from ...outcome.facts import MALFORMED
from ..interpreter import own_python
from .commands import call

FORMAT = 1
ON = "slurm"
KEPT_LOG = "slurm.log"
LOG_TAIL_BYTES = 8 * maxima.KIB
# NFS may take a minute to show one host what another wrote.
SEALING_SECONDS = 75


@dataclass(frozen=True)
class Ticket:
    cluster: str
    kill_wait: int
    placing: list[str]  # The options without which no job is accepted, such as the account.
    format: int = FORMAT


class Files:
    def __init__(self, home: Home, run: str) -> None:
        self.home, self.run = home, run
        self.ticket = home.slurm / run
        self.job = home.slurm / f".{run}.job"  # It holds secrets, and is erased when the job starts.
        self.log = home.slurm / f".{run}.log"  # Slurm's words and ours, never the agent's.
        self.gone = home.run(run).gone_from_slurm

    def write(self, ticket: Ticket, job: bytes) -> None:
        self.home.slurm.mkdir(mode=0o700, exist_ok=True)
        write_file(self.ticket, json.dumps(asdict(ticket)).encode())
        write_file(self.job, job)

    def read(self) -> Ticket | None:
        with contextlib.suppress(OSError, RecursionError, *MALFORMED):
            fields = json.loads(read_file(self.ticket, maxima.JOB_BYTES))
            return Ticket(**{key: fields[key] for key in Ticket.__dataclass_fields__})
        return None

    def said(self) -> str:
        with contextlib.suppress(OSError), open(self.log, "rb") as log:
            log.seek(max(0, log.seek(0, os.SEEK_END) - LOG_TAIL_BYTES))
            return text.as_lines(log.read())
        return ""

    def is_stranded(self) -> bool:
        """Whether Slurm ended the job a good while ago, and its node has still not sealed the run."""
        with contextlib.suppress(OSError):
            return time.time() - self.gone.stat().st_mtime > SEALING_SECONDS
        return False

    def sbatch(self, name: str, options: list[str]) -> str:
        """Returns the job's number. The script runs the job if it is still there, and else seals what it left."""
        words = [*own_python("supervisor.runner.slurm.node"), str(self.home.path), self.run]
        # `exec`, since Slurm signals the script's own process. In a file's name, `%` starts a pattern.
        script = os.fsencode(f"#!/bin/sh\nexec {shlex.join(words)}\n")
        ours = [f"--job-name={name}", "--nodes=1", "--no-requeue", "--chdir=/", "--export=ALL", "--parsable"]
        ours += [f"--output={str(self.log).replace('%', '%%')}", "--open-mode=append"]
        return call("sbatch", [*options, *ours], script).strip().rpartition("\n")[2].partition(";")[0]

    def clear(self) -> None:
        with contextlib.suppress(OSError):
            self.log.rename(self.home.run(self.run).path / KEPT_LOG)
        for path in (self.job, self.log, self.gone, self.ticket):
            path.unlink(missing_ok=True)
