"""Start a keeper as the first process of a Docker container.

The keeper runs on the host's Python, which is mounted read-only and started through the host's dynamic loader, so the
image needs neither Python nor a libc. It receives the same descriptors that any other keeper inherits, including the
holds, so it does not depend on the Docker engine once it has started.
"""

import contextlib
import ctypes  # noqa: F401  Loads the libraries that the keeper needs, so that _find_python_files sees them.
import os
import re
import socket
import struct
import sysconfig
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from .. import install, limits
from ..errors import UsageError
from ..fs import is_within, real_path
from .bubblewrap import KeeperStartup, Mount
from .docker import DockerImage, docker_client, translate_docker_errors
from .mounts import SandboxLayout

HOST_MOUNT = "/.supervisor"
LABEL = "supervisor.run"
ABANDONED_SECONDS = 600
IMEX_CHANNELS = "nvidia-caps-imex-channels"


@contextlib.contextmanager
def run_in_container(
    image: DockerImage,
    layout: SandboxLayout,
    gpus: Sequence[str],
    startup: KeeperStartup,
    check_cancelled: Callable[[], None],
) -> Iterator[None]:
    """Start a container that runs the keeper, and remove it when the context exits."""
    api, socket_path = docker_client(), layout.temp / "host"
    mounts, own_network = layout.mounts(image=True), layout.confinement.own_network
    host_paths = _find_python_files(layout.code)[2]
    volumes = [_docker_mount_spec(Mount("read", Path(HOST_MOUNT + str(path)), path)) for path in host_paths]
    volumes += [_docker_mount_spec(mount) for mount in mounts if mount.kind != "device"]

    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as server, translate_docker_errors("start the container"):
        server.bind(str(socket_path))
        server.listen()
        _remove_abandoned()
        rootless = any("rootless" in option for option in api.info().get("SecurityOptions") or ())
        config = {
            "Image": image.id,
            "Entrypoint": [*container_python_command(), HOST_MOUNT + str(layout.code), str(socket_path)],
            "Cmd": [],
            "Env": [f"{name}={value}" for name, value in (startup.env | {"LD_PRELOAD": "", "LD_AUDIT": ""}).items()],
            # With a rootless engine, root in the container is the calling user.
            "User": "0:0" if rootless else f"{os.geteuid()}:{os.getegid()}",
            "WorkingDir": "/",
            "Labels": {LABEL: startup.env["SUPERVISOR_RUN"]},
            "Healthcheck": {"Test": ["NONE"]},
            "HostConfig": _host_config(volumes, mounts, own_network, gpus, rootless, api.version() if gpus else {}),
        }
        container = api.create_container_from_config(config)["Id"]
        try:
            api.start(container)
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


def _host_config(
    volumes: list[dict[str, Any]],
    mounts: list[Mount],
    own_network: bool,
    gpus: Sequence[str],
    rootless: bool,
    version: Mapping[str, Any] = {},
) -> dict[str, Any]:
    """Return the container's Docker `HostConfig`: a read-only root, no capabilities, and only the given devices."""
    # NVIDIA's runtime adds the GPUs' nodes, with the driver's libraries, but not the channels that NCCL needs.
    devices = [mount.path for mount in mounts if mount.kind == "device"]
    nodes = [str(path) for path in devices if path.name == IMEX_CHANNELS or not path.name.startswith(("nvidia", "dxg"))]
    return {
        "Mounts": volumes,
        "AutoRemove": True,  # Even if supervisor is killed. No result is read from the engine.
        "ReadonlyRootfs": True,
        "Init": False,
        "CapDrop": ["ALL"],
        "CapAdd": ["SYS_PTRACE"],  # Docker's filter refuses the tracer's pidfd_getfd without it. The command drops it.
        "SecurityOpt": ["no-new-privileges"],
        "GroupAdd": [] if rootless else [str(group) for group in os.getgroups()],
        "NetworkMode": "none" if own_network else "host",
        "PidsLimit": limits.MAX_CONTAINER_PROCESSES,
        "ShmSize": os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2,
        "Devices": [{"PathOnHost": node, "PathInContainer": node, "CgroupPermissions": "rw"} for node in nodes],
        "DeviceRequests": [gpu_request(gpus, version)] if gpus else [],
    }


def gpu_request(gpus: Sequence[str], version: Mapping[str, Any]) -> dict[str, Any]:
    """Return the device request for these UUIDs that this engine obeys. Podman drops all but those for CDI."""
    if any("podman" in component["Name"].lower() for component in version.get("Components") or ()):
        return {"Driver": "cdi", "DeviceIDs": [f"nvidia.com/gpu={uuid}" for uuid in gpus]}
    return {"Driver": "nvidia", "DeviceIDs": list(gpus), "Capabilities": [["gpu"]]}


def require_gpu_nodes(pid: int) -> None:
    """Raise UsageError if a container's process has none of the driver's nodes. Its job would run on the CPU."""
    try:
        nodes = os.listdir(f"/proc/{pid}/root/dev")
    except OSError:
        return
    if "nvidiactl" not in nodes and "dxg" not in nodes:
        raise UsageError(
            "the container engine started the container without its GPUs. Install NVIDIA's container toolkit. With "
            "Podman, upgrade it and run: sudo nvidia-ctk cdi generate --output=/etc/cdi/nvidia.yaml"
        )


def _docker_mount_spec(mount: Mount) -> dict[str, Any]:
    if mount.kind == "empty":
        return {"Type": "tmpfs", "Target": str(mount.path), "TmpfsOptions": {"Mode": 0o111, "SizeBytes": 4096}}
    source = str(mount.source or mount.path)
    return {"Type": "bind", "Source": source, "Target": str(mount.path), "ReadOnly": mount.kind != "write"}


def _find_python_files(code: Path) -> tuple[str, list[str], list[Path]]:
    """Return this Python's dynamic loader, the folders of its libraries, and all host paths to mount for it."""
    loaded = set(re.findall(r" (/.*\.so[.\d]*)$", Path("/proc/self/maps").read_text(errors="replace"), re.MULTILINE))
    loader = next((path for path in loaded if os.path.basename(path).startswith("ld-")), None)
    if loader is None:
        raise UsageError("this Python is linked statically, and cannot be lent to a container. Use another.")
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
            if not docker_client().containers(filters={"id": container}):
                raise UsageError("the container ended at once. Is the image for this kind of processor?") from None
    numbers = [0, 1, 2, startup.control, *startup.other_fds]
    with keeper:
        if needs_gpus:
            require_gpu_nodes(struct.unpack("3i", keeper.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0])
        socket.send_fds(keeper, [" ".join(map(str, numbers)).encode()], [*startup.stdio, *numbers[3:]])


def _remove(container: str) -> None:
    """Remove a container and wait until it is gone. The engine may already be removing it."""
    with contextlib.suppress(UsageError), translate_docker_errors("remove the container"):
        with contextlib.suppress(OSError):
            docker_client().remove_container(container, force=True, v=True)
        docker_client().wait(container, condition="removed", timeout=30)


def _remove_abandoned() -> None:
    """Remove old containers that never ran, because their supervisor was killed between creating and starting them."""
    for found in docker_client().containers(all=True, filters={"label": LABEL, "status": "created"}):
        if time.time() - found["Created"] > ABANDONED_SECONDS:
            _remove(found["Id"])
