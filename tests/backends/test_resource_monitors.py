"""What the monitors count as memory and as work. They run in the test's process, and sample real processes."""

import os
import signal
import socket
import subprocess
import sys
from types import SimpleNamespace

import pytest

from supervisor.backends import resource_limits
from supervisor.holds import nvml
from supervisor.policy.schema import LimitsPolicy
from supervisor.procfs import ProcessStats, descendants

EXEC_SERVER = """import ctypes, mmap, os, socket, time
os.fork() and os.wait()
orders = socket.socket(fileno=0)
while order := orders.recv(1000):
    exec(order)
    orders.send(b".")  # Unlike write, send does not count as I/O.
"""


class ProcessTree:
    def __init__(self, connection, root):
        self._connection, self.root_pid = connection, root

    def run_and_sample(self, code):
        """Run Python code in the tree's child process, and return the tree's statistics."""
        self._connection.send(code.encode())
        assert self._connection.recv(1)
        return ProcessStats(self.root_pid)


@pytest.fixture
def tree(tmp_path):
    parent_end, child_end = socket.socketpair()
    argv = [sys.executable, "-ISc", EXEC_SERVER]
    with parent_end, subprocess.Popen(argv, stdin=child_end, cwd=tmp_path, start_new_session=True) as root:
        child_end.close()
        yield ProcessTree(parent_end, root.pid)
        os.killpg(root.pid, signal.SIGKILL)


def exceeds_memory(stats, memory, gpus=()):
    (monitor,) = resource_limits.default_monitors(LimitsPolicy(memory=memory), gpus)
    return monitor(stats) is not None


def test_surge_of_processes_triggers_an_early_sample(tree, monkeypatch):
    monkeypatch.setattr(resource_limits, "MIN_INTERVAL_SECONDS", 600)
    monkeypatch.setattr(resource_limits, "SURGE_TASKS", 5)
    reached = []
    sandbox = SimpleNamespace(
        started=True, tracer=tree.root_pid, reach_limit=lambda limit, *_, **__: reached.append(limit)
    )
    with resource_limits.enforce_limits(
        sandbox, resource_limits.default_monitors(LimitsPolicy(processes=3), ()), detect_surges=True
    ):
        # Repeat, because other processes on the machine may exit meanwhile and hide the surge.
        while not reached:
            assert len(tree.run_and_sample("for _ in range(10): os.fork() or time.sleep(600)\ntime.sleep(0.05)")) < 500
    assert reached[0] == "processes"


def test_gpu_memory_counts_only_where_it_is_the_hosts(tree, monkeypatch):
    stats = tree.run_and_sample("pass")
    (job,) = descendants(tree.root_pid)
    allocations = {job: 3 << 30, os.getpid(): 50 << 30}
    monkeypatch.setattr(nvml, "compute_processes", lambda _: allocations)
    spark, discrete = [nvml.Gpu(0, name="NVIDIA GB10")], [nvml.Gpu(0, name="NVIDIA H100")]
    assert exceeds_memory(stats, "2GiB", spark)
    assert not exceeds_memory(stats, "4GiB", spark)
    assert not exceeds_memory(stats, "2GiB", discrete)

    allocations[job] = None  # The driver gives no figure, and the machine loses 3 GiB.
    available = iter([10 << 30])
    monkeypatch.setattr(resource_limits, "machine_memory", lambda: (next(available, 7 << 30), 16 << 30))
    assert exceeds_memory(stats, "2GiB", spark)


def test_shared_pages_count_once(tree):
    stats = tree.run_and_sample("block = b'x' * (30 << 20)\nfor _ in range(5): os.fork() or time.sleep(600)")
    assert (len(stats), exceeds_memory(stats, "25MiB"), exceeds_memory(stats, "55MiB")) == (6, True, False)


def test_mapped_file_does_not_count_as_memory(tree, tmp_path):
    with open(tmp_path / "data", "wb") as data:
        data.truncate(40 << 20)
    stats = tree.run_and_sample("f = open('data'); m = mmap.mmap(f.fileno(), 0, prot=1); m.find(b'y')")
    assert (stats.memory_upper_bound() > 40 << 20, exceeds_memory(stats, "20MiB")) == (True, False)


def test_process_cannot_hide_its_memory(tree):
    assert exceeds_memory(tree.run_and_sample("ctypes.CDLL(None).prctl(4, 0); block = b'x' * (40 << 20)"), "35MiB")


@pytest.mark.parametrize(
    ("act", "output", "is_work"),
    [
        ("time.sleep(0.01)", 0, False),
        ("os.eventfd_write(os.eventfd(0), 1)", 0, False),
        ("pass", 1, True),
        ("open('log', 'wb', 0).write(b'.')", 0, True),
        ("end = time.process_time() + 0.1\nwhile time.process_time() < end: pass", 0, True),
    ],
    ids=["sleep", "an event loop that wakes itself", "output", "a write", "computing"],
)
def test_idle_monitor_tells_work_from_waiting(tree, act, output, is_work):
    printed = 0
    monitor = resource_limits.IdleMonitor(1e-9, lambda: printed, ())
    monitor(tree.run_and_sample("pass"))
    printed += output
    assert (monitor(tree.run_and_sample(act)) is None) == is_work
