"""The daemon's work: accept jobs, start their workers, and recover from crashes.

A job runs at most once, because only one process can create its run's folder, and none tries without its pending note.
It runs at least once, because its row and its note stay until that process has its holds.
"""

import contextlib
import json
import os
import select
import shutil
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from hashlib import sha256
from typing import Literal

from .. import console, limits, text
from ..errors import SupervisorError, UsageError
from ..outcome.facts import MALFORMED
from ..runner.job import HOST_VARIABLES, Job, build_pending
from ..runner.recovery import seal_dead_runs
from ..runs import pending
from ..runs.liveness import has_dead_runs, has_ended
from ..runs.lookup import read_end
from ..state_dir import StateDir
from . import queue
from .client import DAEMON_LOG, JOBS_LOG, is_disk_nearly_full, spawn
from .queue import READY, RUNNING, STARTING, WAITING, JobQueue, QueueDamaged, QueuedJob, SlotFiles, WorkerState

CHILD_MODULE = "supervisor.daemon.starting"
MAX_KILLS = 5
MAX_START_FAILURES = 16  # These take ten minutes, during which an installer may be replacing our files.
MAX_RETRY_SECONDS = 60
MAX_BLOCKED_SECONDS = 10
MIN_SLURM_POLL_SECONDS, MAX_SLURM_POLL_SECONDS = 2.0, 60.0  # Slurm's controller is shared, so polling backs off.

RunProgress = Literal["unfinished", "succeeded", "failed"]


@dataclass
class Selection:
    start: dict[str, WorkerState] = field(default_factory=dict)  # Each job with its worker's first state.
    displace: set[str] = field(default_factory=set)  # Waiting workers that must go back into the queue.


def select_jobs(
    queued: Sequence[QueuedJob], workers: dict[str, WorkerState], limit: int, progress: Callable[[str], RunProgress]
) -> Selection:
    """Choose the jobs to start now, from a queue that is ordered by priority. This uses no disk and no clock.

    1. Jobs start in the queue's order, as far as the other rules allow.
    2. A job that follows other runs stays queued until they have all ended, or one has failed.
    3. At most `limit` run at once. A job that waits for its holds does not count, and goes first once they are free.
    4. Of the jobs that ask for the same holds, only one at a time gets a worker to wait for them. But a hold timeout
       must start to count, so if one of them has that, they all get workers, one after another.
    5. No job stands in the machine's line ahead of a competing job of higher priority. If it is there already, it
       goes back into the queue, and joins the line again behind that job.
    """
    chosen, states = Selection(), workers.values()
    free = limit - queue.count_used_slots(workers) - sum(state.phase == READY for state in states)
    # A starting job that asks for holds may yet have to wait for them.
    waiting = sum(phase != RUNNING and (phase != STARTING or bool(key)) for phase, key in states)
    priorities = {job.run: job.priority for job in queued}
    timed_keys = {job.holds_key for job in queued if job.has_hold_timeout and job.run not in workers}
    in_line = {run: state for run, state in workers.items() if state.phase != RUNNING and state.holds_key}

    for run, after, key, _, priority in queued:
        if run in workers:
            continue
        earlier = {"unfinished" if other in priorities else progress(other) for other in after}
        may_wait = waiting < limits.MAX_WAITING_JOBS
        if "failed" in earlier and may_wait:
            waiting += 1
            chosen.start[run] = WorkerState(WAITING, "")  # It needs no slot to record that it cannot start.
        if earlier - {"succeeded"}:
            continue
        words = set(key.split())
        rivals = {other: state for other, state in in_line.items() if words.intersection(state.holds_key.split())}
        lower = {other for other in rivals if priorities.get(other, 0) < priority}
        is_behind = any(
            (phase == STARTING or key not in timed_keys)
            if other_key == key
            else phase == STARTING and priorities.get(other, 0) > priority
            for other, (phase, other_key) in rivals.items()
            if other not in lower
        )
        if is_behind:
            continue
        chosen.displace |= lower
        if free > 0 and (not key or may_wait):
            free -= 1
            waiting += bool(key)
            chosen.start[run] = WorkerState(STARTING, key)
            in_line |= {run: chosen.start[run]} if key else {}
    return chosen


def holds_key(job: Job) -> str:
    """Return a digest of a job's request for holds, then a word for each kind of thing that it asks for."""
    hold = job.resolved.policy.hold
    asked = hold.model_dump(exclude={"holder", "purpose", "timeout"})
    if not any(asked.values()):
        return ""
    variables = [job.environment.get(name) for name in ("CUDA_VISIBLE_DEVICES", "SUPERVISOR_LOCK_DIR")]
    request = asked | {"gpu": sorted(hold.gpu), "resources": sorted(hold.resources), "variables": variables}
    kinds = {"GPU" if name.startswith("GPU-") else name for name in hold.resources}
    kinds |= {"GPU"} if any(value for name, value in asked.items() if name != "resources") else set()
    return " ".join(sha256(json.dumps(part).encode()).hexdigest()[:16] for part in (request, *sorted(kinds)))


def log_event(level: str, event: str, **fields: object) -> None:
    """Log to standard error. The line is dropped if it would block or fail, so logging never stops the daemon."""
    with contextlib.suppress(OSError):
        if select.select([], [2], [], 0)[1]:
            console.log(level, event, **fields)


@dataclass
class _RetryState:
    failures: int = 0
    not_before: float = 0.0
    blocked_since: float | None = None  # When the folder of an earlier try was first found in the way.


class Scheduler:
    def __init__(self, home: StateDir, limit: int) -> None:
        self._home, self._queue, self._slots = home, JobQueue(home), SlotFiles(home)
        self._workers: dict[str, subprocess.Popen[bytes]] = {}
        self._reapers: dict[str, subprocess.Popen[bytes]] = {}  # One for Slurm, and one for all else.
        self._retries: dict[str, _RetryState] = {}
        self._displaced: set[str] = set()  # Their workers end on our request, which is no failure.
        self._lost: dict[str, str] = {}  # The reason why each job was dropped, until it is sealed.
        self._next_slurm_poll, self._slurm_interval = 0.0, MIN_SLURM_POLL_SECONDS
        self._slots.set_limit(limit)
        with self._repair_on_damage():
            self._queue.create()

    def submit(self, encoded: bytes) -> str:
        """Queue a job, and return its run's id. This is idempotent, so a client that got no reply can ask again."""
        job = Job.decode(encoded)
        folder = self._home.run(job.run)
        if (note := pending.read(folder)) is None and folder.path.is_dir():
            return job.run
        if note is None or not note.is_for_this_daemon or note.digest != sha256(encoded).hexdigest():
            raise UsageError("the state folder has no such job", hint="Submit it with: supervisor run --detach")
        with self._repair_on_damage():
            return self._enqueue(job, encoded)
        return self._enqueue(job, encoded)

    def _enqueue(self, job: Job, encoded: bytes) -> str:
        if len(self._home.pending_ids()) > (limit := limits.MAX_QUEUED_JOBS):
            raise UsageError(
                f"the queue is full: {limit:,} jobs are queued",
                hint="Wait for some to end, or remove some with: supervisor stop RUN",
            )
        submission, has_timeout = job.submission, job.resolved.policy.hold.timeout is not None
        row = QueuedJob(job.run, tuple(submission.after), holds_key(job), has_timeout, submission.priority)
        self._queue.add(row, encoded)
        log_event("info", "job.queued", run=job.run)
        return job.run

    def dispatch(self) -> tuple[bool, bool]:
        """Start every job that can start. Return whether any job is queued, and whether any is just starting."""
        self._collect_exited_workers()
        with self._repair_on_damage(), self._slots.lock_limit() as limit:
            if limit is None:
                return True, True
            workers, queued, now = self._slots.workers(), self._queue.list_jobs(), time.monotonic()
            due = [job for job in queued if job.run not in self._retries or self._retries[job.run].not_before <= now]
            if due and is_disk_nearly_full(self._home):
                raise SupervisorError(f"the disk of {self._home.path} is nearly full, so no job is started")
            selected, lost_before = select_jobs(due, workers, limit, cache(self._progress)), len(self._lost)
            for run in selected.displace - self._displaced:
                self._slots.displaced_marker(run).touch()
                self._displaced.add(run)
            for run, state in selected.start.items():
                self._start_worker(run, state)
            if len(self._lost) > lost_before:
                self._start_reaper_if_needed()
            self._poll_slurm(queued)
            any_starting = any(worker.phase == STARTING for worker in workers.values())
            self._displaced &= {*workers, *self._workers}
            return bool(queued), bool(selected.start) or any_starting
        return True, True

    def _progress(self, run: str) -> RunProgress:
        """Estimate whether a run's followers may start, to save a slot. Their workers make the real decision."""
        if not has_ended(folder := self._home.run(run), self._home):
            return "unfinished"
        end = read_end(folder)
        may_follow = end and (end.data.outcome in ("passed", "unchecked") or folder.acceptance.exists())
        return "succeeded" if may_follow else "failed"

    def _start_worker(self, run: str, state: WorkerState) -> None:
        """Start a queued job's worker process. Drop the job if it is finished or damaged, or wait if it is blocked."""
        folder = self._home.run(run)
        if not folder.pending.exists() or folder.verdict.exists():
            self._queue.delete(run)
            return
        seal_dead_runs(self._home, only=run)  # If an earlier worker died while it waited, this removes its folder.
        retry, now = self._retries.setdefault(run, _RetryState()), time.monotonic()
        retry.blocked_since = (retry.blocked_since or now) if folder.path.exists() else None
        if retry.blocked_since:
            # Another process is removing the folder, or stopping the job. Only if that lasts may later jobs go first.
            if now - retry.blocked_since > MAX_BLOCKED_SECONDS:
                retry.not_before = now + 1
            return
        note, encoded = pending.read(folder), self._queue.read_job(run) or b""
        if note is None:
            self._replace_damaged_note(run, encoded)
        if note is None or note.digest != sha256(encoded).hexdigest():
            self._drop_job(run, "its entry in the queue, or its pending file, is damaged")
            return
        fd = self._slots.create(run, state)
        self._displaced.discard(run)
        try:
            env = Job.decode(encoded).environment
            self._workers[run] = spawn(CHILD_MODULE, [str(fd), run], env, encoded, pass_fds=[fd])
            log_event("info", "job.started", run=run, pid=self._workers[run].pid)
        except (OSError, UsageError, ValueError) as error:
            self._retry_later(run, f"its process could not be started ({error})", MAX_START_FAILURES)
        finally:
            os.close(fd)

    def _replace_damaged_note(self, run: str, encoded: bytes) -> None:
        """Write a note without a digest. It lets the job's loss be recorded, but never lets the job run."""
        try:
            pending.overwrite(replace(build_pending(Job.decode(encoded)), digest=""), self._home)
        except (UsageError, *MALFORMED):
            pending.remove(self._home.run(run))

    def _collect_exited_workers(self) -> None:
        for run, worker in list(self._workers.items()):
            if (status := worker.poll()) is None:
                continue
            del self._workers[run]
            log_event("info", "job.ended", run=run, status=status)
            if run not in self._displaced and self._home.run(run).pending.exists():
                how = f"was ended by {text.signal_name(-status)}" if status < 0 else f"exited {status}"
                # Our own exit codes mean that it could write no record, as on a full disk. That may be temporary.
                max_failures = None if status in (70, 125) else MAX_KILLS if status < 0 else MAX_START_FAILURES
                self._retry_later(run, f"its process {how}", max_failures)
            if status < 0:
                self._start_reaper_if_needed()

    def _retry_later(self, run: str, reason: str, max_failures: int | None) -> None:
        """Delay a job with exponential backoff, or drop it if it has failed too often."""
        retry = self._retries.setdefault(run, _RetryState())
        delay = min(2**retry.failures, MAX_RETRY_SECONDS)
        retry.failures, retry.not_before = retry.failures + 1, time.monotonic() + delay
        log_event("warning", "job.set_back", run=run, why=reason, seconds=delay)
        if max_failures and retry.failures >= max_failures:
            self._drop_job(run, f"it was tried {retry.failures} times, and {reason} before the agent could start")

    def _drop_job(self, run: str, reason: str) -> None:
        """Take a job out of the queue. The reaper then seals it as lost, from its note."""
        if run not in self._lost:
            log_event("error", "job.lost", run=run, why=reason)
            self._lost[run] = reason
        self._queue.delete(run)

    def reconcile(self) -> None:
        """Make the rows, the notes and the processes agree again, whatever was killed or damaged. Rotate the logs."""
        for log in (self._home.queue / DAEMON_LOG, self._home.queue / JOBS_LOG):
            with contextlib.suppress(OSError):
                if log.stat().st_size > limits.MAX_DAEMON_LOG_BYTES:
                    with contextlib.suppress(OSError):
                        shutil.copy(log, f"{log}.1")
                    os.truncate(log, 0)  # In place, since other processes have it open.
        self._slots.remove_stale()
        with self._repair_on_damage():
            rows, notes = {job.run for job in self._queue.list_jobs()}, set(self._home.pending_ids())
            self._retries = {run: retry for run, retry in self._retries.items() if run in notes}
            for run in rows - notes:
                self._queue.delete(run)
            for run in notes - rows:
                folder = self._home.run(run)
                note = None if folder.path.exists() or pending.is_being_submitted(folder) else pending.read(folder)
                if note and note.is_for_this_daemon:
                    self._drop_job(run, "it is not in the queue: the queue was damaged, or the job never reached it")
            self._lost = {run: reason for run, reason in self._lost.items() if run in notes}
        self._start_reaper_if_needed()

    def _is_reaper_running(self, kind: str) -> bool:
        return kind in self._reapers and self._reapers[kind].poll() is None

    def _start_reaper_if_needed(self) -> None:
        if not self._is_reaper_running("local") and (self._lost or has_dead_runs(self._home)):
            env = {**os.environ, "SUPERVISOR_HOME": str(self._home.path)}
            self._reapers["local"] = spawn(CHILD_MODULE, ["reap"], env, json.dumps(self._lost).encode())

    def _poll_slurm(self, queued: Sequence[QueuedJob]) -> None:
        """Have a reaper ask about the Slurm jobs that queued jobs follow. Slurm drops a job without telling us."""
        if self._is_reaper_running("slurm"):
            return
        slurm_runs = set(self._home.slurm_run_ids())
        if not (followers := [job for job in queued if slurm_runs.intersection(job.after)]):
            self._next_slurm_poll, self._slurm_interval = 0.0, MIN_SLURM_POLL_SECONDS
        elif time.monotonic() >= self._next_slurm_poll:
            self._next_slurm_poll = time.monotonic() + self._slurm_interval
            self._slurm_interval = min(2 * self._slurm_interval, MAX_SLURM_POLL_SECONDS)
            # Use the submitter's variables, since the daemon's may not lead to Slurm's commands.
            job_env = Job.decode(self._queue.read_job(followers[-1].run) or b"").environment
            env = {name: value for name, value in job_env.items() if HOST_VARIABLES.fullmatch(name)}
            followed = slurm_runs.intersection(run for job in followers for run in job.after)
            self._reapers["slurm"] = spawn(CHILD_MODULE, ["reap", *followed], env, b"{}")

    @contextlib.contextmanager
    def _repair_on_damage(self) -> Iterator[None]:
        """If the block finds the queue damaged, end the block, and move the intact jobs to a new queue."""
        try:
            yield
        except QueueDamaged as error:
            copy = self._queue.move_aside()
            log_event("error", "queue.damaged", why=str(error), kept_as=str(copy) if copy.exists() else None)
            self._queue.create()
            for note in pending.read_all(self._home):
                with contextlib.suppress(SupervisorError):
                    if (encoded := self._queue.read_job(note.run, copy)) and sha256(encoded).hexdigest() == note.digest:
                        self._enqueue(Job.decode(encoded), encoded)
