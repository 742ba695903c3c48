"""The lines that explain a crashed job."""

from supervisor.outcome.ending import error_lines

TRACEBACK = """\
[rank1]: Traceback (most recent call last):
[rank1]:   File "train.py", line 9, in <module>
[rank1]:     loss.backward()
[rank1]:     ^^^^^^^^^^^^^^^
[rank1]: torch.OutOfMemoryError: CUDA out of memory.
"""
TORCHRUN = """\
E1229 torch/distributed/elastic/multiprocessing/api.py:869] failed (exitcode: 1) local_rank: 1
Traceback (most recent call last):
  File "torchrun", line 8, in <module>
    sys.exit(main())
torch.distributed.elastic.multiprocessing.errors.ChildFailedError:
============================================================
train.py FAILED
Root Cause (first observed failure):
  rank      : 1 (local_rank: 1)
  error_file: <N/A>
  traceback : To enable traceback see: https://pytorch.org/docs/stable/elastic/errors.html
============================================================
"""
STEPS = "".join(f"step {step}\n" for step in range(20))


def test_the_jobs_own_error_is_found_above_the_launchers():
    lines = error_lines(STEPS + TRACEBACK + TORCHRUN, exited_by_itself=True)
    assert lines[:3] == [TRACEBACK.split("\n")[at] for at in (1, 2, 4)] and len(lines) <= 8


def test_killed_job_is_not_blamed_on_an_error_that_it_survived():
    assert error_lines(TRACEBACK + STEPS, exited_by_itself=False) == STEPS.splitlines()[-8:]
