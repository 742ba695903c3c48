"""Start a keeper as the first process of a container.

The keeper runs on the host's Python, which is mounted read-only and started through the host's dynamic loader, so the
image needs neither Python nor a libc. It receives the same descriptors that any other keeper inherits, including the
holds, so it does not depend on the engine once it has started.
"""

import contextlib
import ctypes  # noqa: F401  Loads the libraries that the keeper needs, so that _find_python_files sees them.
import os
import re
import socket
import struct
import sysconfig
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from .. import install
from ..errors import UsageError
from ..fs import is_within, real_path
from .bubblewrap import KeeperStartup, Mount
from .container_config import ContainerConfig
from .docker import DockerImage, Engine, connect
from .mounts import SandboxLayout

HOST_MOUNT = "/.supervisor"
LABEL = "supervisor.run"
ABANDONED_SECONDS = 600


@contextlib.contextmanager
def run_in_container(
    image: DockerImage,
    layout: SandboxLayout,
    gpus: Sequence[str],
    startup: KeeperStartup,
    check_cancelled: Callable[[], None],
) -> Iterator[None]:
    """Start a container that runs the keeper, and remove it when the context exits."""
    engine, socket_path = connect(), layout.temp / "host"
    python_files = [Mount("read", Path(HOST_MOUNT + str(path)), path) for path in _find_python_files(layout.code)[2]]
    config = ContainerConfig(
        engine,
        image.id,
        argv=[*container_python_command(), HOST_MOUNT + str(layout.code), str(socket_path)],
        env={**startup.env, "LD_PRELOAD": "", "LD_AUDIT": ""},
        labels={LABEL: startup.env["SUPERVISOR_RUN"]},
        mounts=[*python_files, *layout.mounts(image=True)],
        own_network=layout.confinement.own_network,
        gpus=gpus,
    )
    errors = engine.translate_errors("start the container", f". {_gpu_hint(engine)}" if gpus else "")
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as server, errors:
        server.bind(str(socket_path))
        server.listen()
        _remove_abandoned()
        container = config.create()
        try:
            engine.api.start(container)
            _send_descriptors(server, startup, container, check_cancelled, needs_gpus=bool(gpus))
        except BaseException:
            _remove(container)
            raise
        finally:
            socket_path.unlink()
    try:
        yield
    finally:
        _remove(container)


def container_python_command() -> list[str]:
    """Return the command that starts the host's Python inside a container."""
    loader, libraries, _ = _find_python_files(install.sandbox_in_use)
    search_path = ":".join(HOST_MOUNT + folder for folder in libraries)
    return [HOST_MOUNT + loader, "--library-path", search_path, HOST_MOUNT + install.PYTHON, "-IS"]


def _gpu_hint(engine: Engine) -> str:
    hint = "GPUs need NVIDIA's container toolkit"
    if engine.is_podman:
        return f"{hint} and a CDI file with their UUIDs: sudo nvidia-ctk cdi generate --output=/etc/cdi/nvidia.yaml"
    if engine.is_rootless:
        return f"{hint}, in rootless mode: sudo nvidia-ctk config --in-place --set nvidia-container-cli.no-cgroups"
    return f"{hint}."


def _lacks_gpu_nodes(pid: int) -> bool:
    """Whether a container's process is seen to have none of the driver's nodes. Its job would run on the CPU."""
    try:
        return {"nvidiactl", "dxg"}.isdisjoint(os.listdir(f"/proc/{pid}/root/dev"))
    except OSError:
        return False


def _find_python_files(code: Path) -> tuple[str, list[str], list[Path]]:
    """Return this Python's dynamic loader, the folders of its libraries, and all host paths to mount for it."""
    loaded = set(re.findall(r" (/.*\.so[.\d]*)$", Path("/proc/self/maps").read_text(errors="replace"), re.MULTILINE))
    loader = next((path for path in loaded if os.path.basename(path).startswith("ld-")), None)
    if loader is None:
        raise UsageError(
            "this Python is linked statically, so it cannot run in the container",
            hint="Install supervisor with another Python",
        )
    needed = [path for path in loaded if os.path.basename(path).startswith("lib") and "-packages/" not in path]
    libraries = sorted({os.path.dirname(path) for path in (loader, *needed)})
    stdlib = [Path(os.__file__).parent, sysconfig.get_config_var("DESTSHARED") or ""]
    paths = {real_path(path) for path in (*libraries, *filter(os.path.isdir, stdlib), install.PYTHON, code)}
    return loader, libraries, sorted(path for path in paths if not is_within(path, paths - {path}))


def _send_descriptors(
    server: socket.socket,
    startup: KeeperStartup,
    container: str,
    check_cancelled: Callable[[], None],
    *,
    needs_gpus: bool,
) -> None:
    """Wait for the container's keeper to connect, and send it the descriptors that it cannot inherit."""
    server.settimeout(0.2)
    while True:
        try:
            keeper, _ = server.accept()
            break
        except TimeoutError:
            check_cancelled()
            if not connect().api.containers(filters={"id": container}):
                raise UsageError("the container ended at once. Is the image for this kind of processor?") from None
    numbers = [0, 1, 2, startup.control, *startup.other_fds]
    with keeper:
        pid = struct.unpack("3i", keeper.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0]
        if needs_gpus and _lacks_gpu_nodes(pid):
            raise UsageError(f"{connect().name} started the container without its GPUs. {_gpu_hint(connect())}")
        socket.send_fds(keeper, [" ".join(map(str, numbers)).encode()], [*startup.stdio, *numbers[3:]])


def _remove(container: str) -> None:
    """Remove a container and wait until it is gone. The engine may already be removing it."""
    with contextlib.suppress(UsageError), connect().translate_errors("remove the container"):
        with contextlib.suppress(OSError):
            connect().api.remove_container(container, force=True, v=True)
        connect().api.wait(container, condition="removed", timeout=30)


def _remove_abandoned() -> None:
    """Remove old containers that never ran, because their supervisor was killed between creating and starting them."""
    for found in connect().api.containers(all=True, filters={"label": LABEL, "status": "created"}):
        if time.time() - found["Created"] > ABANDONED_SECONDS:
            _remove(found["Id"])
