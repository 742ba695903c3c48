"""These need a real GPU: `make test ARGS="-m gpu"`. FINETUNE_PYTHON must have torch."""

import os
import sys
from pathlib import Path

import pytest

from supervisor import install
from supervisor.holds import nvml

pytestmark = pytest.mark.gpu
LIST_GPUS = f"sh -c '{sys.executable} {install.SANDBOX}/gpus.py; exit $?'; exit $?"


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


@pytest.mark.timeout(900)
def test_fine_tune(project, flags):
    if "FINETUNE_PYTHON" not in os.environ:
        pytest.skip("FINETUNE_PYTHON is not set")
    project.copy_example("finetune")
    path = f"{Path(os.environ['FINETUNE_PYTHON']).parent}:{project.env['PATH']}"
    process = project.start(["python", "train.py"], "--gpus", "1", *flags, env={"PATH": path})
    process.wait()
    done = project.finish(process)
    assert (done.outcome, "on cuda" in done.out) == ("passed", True), done
