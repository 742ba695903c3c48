"""The service runs a job on a real engine. `make image` does the same with an image built from the Dockerfile."""

import contextlib
import io
import re
import sys
import tarfile

import pytest

from support.compose_service import Service
from support.needs import need_programs
from support.project import BIN, REPOSITORY


def image_with_host_programs(engine):
    """Build an empty image with the Dockerfile's settings, into which this machine's programs are mounted."""
    layer = io.BytesIO()
    with tarfile.open(fileobj=layer, mode="w") as tar:
        for name in ("state", "tmp", "bin", "lib", "lib64"):
            member = tarfile.TarInfo(name)
            member.type = tarfile.DIRTYPE if name in ("state", "tmp") else tarfile.SYMTYPE
            member.mode, member.linkname = 0o1777, f"usr/{name}"
            tar.addfile(member)
    settings = re.findall(r"^(?:ENV|WORKDIR|CMD) .*", (REPOSITORY / "Dockerfile").read_text(), re.MULTILINE)
    engine.api.import_image_from_data(layer.getvalue(), "supervisor", changes=[*settings, f"ENV PATH={BIN}:/usr/bin"])
    return [f"{path}:{path}:ro" for path in {"/usr", sys.prefix, sys.base_prefix, str(REPOSITORY)}]


@pytest.mark.root
def test_service_runs_jobs_with_no_privileges_shares_holds_and_seals_them_when_stopped(engine, project):
    need_programs("docker-compose", "nsenter")
    project.copy_example()
    with contextlib.closing(Service(engine, project, {"volumes": image_with_host_programs(engine)})) as service:
        service.run_a_job("grep -q '+= step' counter.py")
        service.stop_and_start()
        assert "driver: nvidia" in service.compose("--profile", "gpu", "config").stdout
