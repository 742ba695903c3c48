"""These need a real GPU: `make test ARGS="-m gpu"`. FINETUNE_PYTHON must have torch."""

import os
import sys
from pathlib import Path

import pytest

from supervisor import install
from supervisor.holds import nvml
from support.project import python, until

pytestmark = pytest.mark.gpu
LIST_GPUS = f"sh -c '{sys.executable} {install.SANDBOX}/gpus.py; exit $?'; exit $?"

# Allocates the MiB in its first argument, 2 GiB more when the file NAME.more appears, and ends at NAME.go.
ALLOCATE = """
import ctypes, os, sys, time
cuda, context, pointer, name = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_uint64(), sys.argv[2]
def allocate(mib):
    assert cuda.cuMemAlloc_v2(ctypes.byref(pointer), ctypes.c_size_t(int(mib) << 20)) == 0
assert not (cuda.cuInit(0) or cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) or cuda.cuCtxSetCurrent(context))
allocate(sys.argv[1])
with open(name, "w") as file:
    file.write("up")
while not os.path.exists(name + ".go"):
    if os.path.exists(name + ".more"):
        os.remove(name + ".more")
        allocate(2048)
    time.sleep(0.1)
"""
ALL_REDUCE = """
import os, torch, torch.distributed as dist
torch.cuda.set_device(rank := int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
dist.all_reduce(total := torch.tensor([rank + 1.0], device="cuda"))
os.write(1, f"GPU-{torch.cuda.get_device_properties(rank).uuid} {total.item():g}\\n".encode())
dist.destroy_process_group()
"""


@pytest.fixture(params=["true", "false"], ids=["namespaces", "landlock"])
def flags(project, request):
    try:
        project.gpus = nvml.list_gpus()
    except nvml.DriverError as error:
        pytest.skip(str(error))
    project.env |= {name: os.environ[name] for name in ("LD_LIBRARY_PATH", "HF_HOME") if name in os.environ}
    return project.policy(f"sandbox.namespaces = {request.param}")


def test_cuinit_works_from_a_grandchild_and_sees_the_held_gpu(project, flags):
    last = project.gpus[-1]
    done = project.run(LIST_GPUS, "--gpu", str(last.index), *flags)
    assert (done.code, done.out.split()) == (0, [last.uuid]), done


def test_unheld_gpu_is_refused(project, flags):
    script = f"unset CUDA_VISIBLE_DEVICES; {LIST_GPUS}"
    assert project.gpus[0].uuid in project.execute("sh", "-c", script).out
    assert project.run(script, *flags).code != 0
    for other in project.gpus[1:2]:
        assert project.run(f"true < /dev/nvidia{other.minor}", "--gpu", "0", *flags).code != 0


def test_shares_use_one_card_and_only_the_one_that_exceeds_is_stopped(project, flags):
    share = ("--gpu", project.gpus[0].uuid, "--gpu-memory", "2GiB", *flags)
    modest, greedy = (project.start([*python(ALLOCATE), "256", name], *share) for name in ("modest", "greedy"))
    project.wait_for("modest"), project.wait_for("greedy")
    until(lambda: all(share["memory_used"] for share in project.cli("holds", "--json").json["resources"][0]["shares"]))
    assert project.cli("hold", "--gpu", project.gpus[0].uuid, "--hold-timeout", "0", "true").code == 75
    project.write("greedy.more", "")
    assert project.finish(greedy).one("agent.exit")["ended"] == "gpu-memory"
    assert modest.poll() is None
    project.write("modest.go", "")
    assert project.finish(modest).code == 0


@pytest.fixture
def path(project):
    if "FINETUNE_PYTHON" not in os.environ:
        pytest.skip("FINETUNE_PYTHON is not set")
    return f"{Path(os.environ['FINETUNE_PYTHON']).parent}:{project.env['PATH']}"


@pytest.mark.timeout(900)
def test_nccl_works_on_a_subset_of_the_cards(project, flags, path):
    """NCCL asks NVML about every card that it counts, and gives up if one cannot be opened."""
    if len(cards := [gpu for gpu in project.gpus if not gpu.mig]) < 2:
        pytest.skip("it needs two cards, and three to send between two of them")
    held = cards[1:3]
    project.write("reduce.py", ALL_REDUCE)
    command = ["python", "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={len(held)}", "reduce.py"]
    done = project.run(command, "--gpu", ",".join(gpu.uuid for gpu in held), *flags, env={"PATH": path})
    total = sum(range(len(held) + 1))
    assert {f"{gpu.uuid} {total}" for gpu in held} <= set(done.out.splitlines()), done


@pytest.mark.timeout(900)
def test_fine_tune(project, flags, path):
    project.copy_example("finetune")
    process = project.start(["python", "train.py"], "--gpus", "1", *flags, env={"PATH": path})
    process.wait()
    done = project.finish(process)
    assert (done.outcome, "on cuda" in done.out) == ("passed", True), done
