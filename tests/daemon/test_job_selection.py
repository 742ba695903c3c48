"""The rules by which the scheduler selects the jobs to start."""

import random

from supervisor.daemon.queue import READY, RUNNING, STARTING, WAITING, QueuedJob, WorkerState, count_used_slots
from supervisor.daemon.scheduler import select_jobs
from supervisor.limits import MAX_WAITING_JOBS


def selected(queued, workers, limit=2, **predecessors):
    return list(select_jobs(queued, workers, limit, predecessors.get).start)


def test_jobs_start_in_order_up_to_the_limit():
    assert selected([QueuedJob("a"), QueuedJob("b"), QueuedJob("c")], {}) == ["a", "b"]
    assert selected([QueuedJob("b"), QueuedJob("c")], {"a": WorkerState(RUNNING, "")}) == ["b"]


def test_one_job_at_a_time_waits_for_the_same_holds_and_blocks_no_other():
    queued = [
        QueuedJob("a", holds_key="gpu"),
        QueuedJob("b", holds_key="gpu"),
        QueuedJob("c"),
        QueuedJob("d", holds_key="port"),
    ]
    assert selected(queued, {"a": WorkerState(WAITING, "gpu")}) == ["c", "d"]
    assert selected(queued[1:], {"a": WorkerState(RUNNING, "gpu")}) == ["b"]


def test_hold_timeout_gives_every_waiter_a_worker_in_order():
    queued = [
        QueuedJob("a", holds_key="gpu"),
        QueuedJob("b", holds_key="gpu"),
        QueuedJob("c", holds_key="gpu", has_hold_timeout=True),
    ]
    assert selected(queued, {"a": WorkerState(WAITING, "gpu")}) == ["b"]
    assert selected(queued, {"a": WorkerState(WAITING, "gpu"), "b": WorkerState(WAITING, "gpu")}) == ["c"]


def test_slot_is_reserved_for_a_job_whose_holds_are_free():
    assert selected([QueuedJob("b"), QueuedJob("c")], {"a": WorkerState(READY, "gpu")}) == ["b"]


def test_follower_stays_queued_until_its_predecessor_ends_and_needs_no_slot_to_fail():
    queued = [
        QueuedJob("b", after=("x",)),
        QueuedJob("c", after=("y",)),
        QueuedJob("d", after=("z",)),
        QueuedJob("e", after=("d",)),
    ]
    assert selected(queued, {}, x="unfinished", y="succeeded", z="failed") == ["c", "d"]
    assert selected(queued, {"a": WorkerState(RUNNING, "")}, 1, x="unfinished", y="succeeded", z="failed") == ["d"]


def test_follower_of_several_waits_for_all_and_fails_with_any():
    queued = [QueuedJob("a", after=("x", "y")), QueuedJob("b", after=("x", "z")), QueuedJob("c", after=("y", "y2"))]
    assert selected(queued, {}, x="unfinished", y="succeeded", y2="succeeded", z="failed") == ["b", "c"]


def test_higher_priority_displaces_only_waiting_rivals_and_joins_the_line_first():
    queued = [
        QueuedJob("urgent", holds_key="two gpu", priority=5),
        QueuedJob("one", holds_key="one gpu"),
        QueuedJob("port", holds_key="other port"),
    ]
    workers = {job.run: WorkerState(WAITING, job.holds_key) for job in queued[1:]}
    chosen = select_jobs(queued, workers | {"busy": WorkerState(RUNNING, "one gpu")}, 4, None)
    assert (list(chosen.start), chosen.displace) == (["urgent"], {"one"})
    assert selected(queued[:2], {"urgent": WorkerState(STARTING, "two gpu")}) == []
    assert selected(queued[:2], {"urgent": WorkerState(WAITING, "two gpu")}) == ["one"]


def test_any_queue_drains_within_its_limits():
    for seed in range(30):
        rng = random.Random(seed)
        limit, keys = rng.randint(1, 50), ["", *map(str, range(rng.choice([2, 80])))]
        queued = [
            QueuedJob(
                str(n),
                tuple(str(rng.randrange(n)) for _ in range(2) if n and rng.random() < 0.1),
                rng.choice(keys),
                n % 9 == 0,
                rng.choice([0, 0, seed % 3]),
            )
            for n in range(100)
        ]
        queued.sort(key=lambda job: -job.priority)
        workers, ended, started = {}, set(), []
        while queued or workers:
            chosen = select_jobs(queued, workers, limit, lambda run, e=ended: "succeeded" if run in e else "unfinished")
            for run in chosen.displace:
                del workers[run]
                started.remove(run)
            workers |= chosen.start
            started += chosen.start
            if chosen.displace and not workers:
                continue
            assert workers and count_used_slots(workers) <= limit
            assert sum(job.phase in (WAITING, READY) for job in workers.values()) <= MAX_WAITING_JOBS
            phase, key = workers[run := rng.choice(list(workers))]
            if phase == RUNNING:
                del workers[run]
                ended.add(run)
            elif phase == STARTING and key and rng.random() < 0.8:
                workers[run] = WorkerState(WAITING, key)
            elif phase != STARTING and count_used_slots(workers) == limit:
                workers[run] = WorkerState(READY, key)
            else:
                workers[run] = WorkerState(RUNNING, key)
                queued = [job for job in queued if job.run != run]
        assert sorted(started) == sorted(map(str, range(100)))
