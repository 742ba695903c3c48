"""What a sandbox's container is like, and how to ask Docker and Podman for it.

Podman gets a request in its own API. Its imitation of Docker's drops GPUs in older versions, reads a comma in a path
as the start of a mount option, and leaves parts of a read-only root writable.
"""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from .. import limits
from .bubblewrap import Mount
from .docker import Engine

IMEX_CHANNELS = "nvidia-caps-imex-channels"
PODMAN_CREATE = "/v4.0.0/libpod/containers/create"
# The engines' filters may refuse the tracer's pidfd_getfd without it. The command drops it.
CAPABILITIES = ["SYS_PTRACE"]


@dataclass(frozen=True)
class ContainerConfig:
    """A container with a read-only root and only the given devices, whose files belong to the calling user.

    It is removed when it ends, even if supervisor is killed. SELinux labels are off for it, or else the user's
    files would have to be relabelled.
    """

    engine: Engine
    image: str
    argv: Sequence[str]
    env: Mapping[str, str]
    labels: Mapping[str, str]
    mounts: Sequence[Mount]
    own_network: bool
    gpus: Sequence[str]  # UUIDs.

    def create(self) -> str:
        """Create the container, and return its id."""
        from docker.errors import APIError

        api = self.engine.api
        if not self.engine.is_podman:
            return str(api.create_container_from_config(self.for_docker())["Id"])
        reply = api.post(api.base_url + PODMAN_CREATE, json=self.for_podman(), timeout=api.timeout)
        if not reply.ok:
            raise APIError(reply.reason, reply, reply.json().get("message"))
        return str(reply.json()["Id"])

    def for_docker(self) -> dict[str, Any]:
        gpus = {"Driver": "nvidia", "DeviceIDs": list(self.gpus), "Capabilities": [["gpu"]]}
        return {
            "Image": self.image,
            "Entrypoint": self.argv,
            "Cmd": [],
            "Env": [f"{name}={value}" for name, value in self.env.items()],
            "User": self._user,
            "WorkingDir": "/",
            "Labels": self.labels,
            "Healthcheck": {"Test": ["NONE"]},
            "HostConfig": {
                "Mounts": [_docker_mount(mount) for mount in self.mounts if mount.kind != "device"],
                "AutoRemove": True,
                "ReadonlyRootfs": True,
                "Init": False,
                "CapDrop": ["ALL"],
                "CapAdd": CAPABILITIES,
                "SecurityOpt": ["no-new-privileges", "label=disable"],
                "UsernsMode": "host",  # Under userns-remap, the user's id would be someone else's.
                "GroupAdd": self._groups,
                "NetworkMode": "none" if self.own_network else "host",
                "PidsLimit": limits.MAX_CONTAINER_PROCESSES if self.engine.limits_processes else None,
                "ShmSize": _shared_memory_bytes(),
                "Devices": [
                    {"PathOnHost": node, "PathInContainer": node, "CgroupPermissions": "rw"} for node in self._nodes
                ],
                "DeviceRequests": [gpus] if self.gpus else [],
            },
        }

    def for_podman(self) -> dict[str, Any]:
        pids = {"pids": {"limit": limits.MAX_CONTAINER_PROCESSES}}
        return {
            "image": self.image,
            "entrypoint": self.argv,
            "env": self.env,
            "user": self._user,
            "work_dir": "/",
            "labels": self.labels,
            "healthconfig": {"Test": ["NONE"]},
            "mounts": [_oci_mount(mount) for mount in self.mounts if mount.kind != "device"],
            "remove": True,
            "read_only_filesystem": True,
            "read_write_tmpfs": False,
            "systemd": "false",
            "cap_drop": ["ALL"],
            "cap_add": CAPABILITIES,
            "no_new_privileges": True,
            "selinux_opts": ["disable"],
            "userns": {"nsmode": "host"},
            "groups": self._groups,
            # A user's groups have no ids in a rootless container, but crun can leave them in force.
            "annotations": {"run.oci.keep_original_groups": "1"} if self.engine.is_rootless else {},
            "netns": {"nsmode": "none" if self.own_network else "host"},
            "pidns": {"nsmode": "private"},
            "ipcns": {"nsmode": "private"},
            "resource_limits": pids if self.engine.limits_processes else None,
            "shm_size": _shared_memory_bytes(),
            "devices": [{"path": name} for name in (*self._nodes, *(f"nvidia.com/gpu={uuid}" for uuid in self.gpus))],
        }

    @property
    def _user(self) -> str:
        """With a rootless engine, root in the container is the calling user."""
        return "0:0" if self.engine.is_rootless else f"{os.geteuid()}:{os.getegid()}"

    @property
    def _groups(self) -> list[str]:
        return [] if self.engine.is_rootless else [str(group) for group in os.getgroups()]

    @property
    def _nodes(self) -> list[str]:
        """NVIDIA's toolkit adds the GPUs' nodes, with the driver's libraries, but not the channels that NCCL needs."""
        paths = [mount.path for mount in self.mounts if mount.kind == "device"]
        return [
            str(path) for path in paths if path.name == IMEX_CHANNELS or not path.name.startswith(("nvidia", "dxg"))
        ]


def _shared_memory_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2


def _docker_mount(mount: Mount) -> dict[str, Any]:
    if mount.kind == "empty":
        return {"Type": "tmpfs", "Target": str(mount.path), "TmpfsOptions": {"Mode": 0o111, "SizeBytes": 4096}}
    source = str(mount.source or mount.path)
    return {"Type": "bind", "Source": source, "Target": str(mount.path), "ReadOnly": mount.kind != "write"}


def _oci_mount(mount: Mount) -> dict[str, Any]:
    if mount.kind == "empty":
        # By default, Podman fills a tmpfs with the files that it covers.
        kind, source, options = "tmpfs", "tmpfs", ["notmpcopyup", "mode=111", "size=4096"]
    else:
        kind, source, options = (
            "bind",
            str(mount.source or mount.path),
            ["rbind", "rw" if mount.kind == "write" else "ro"],
        )
    return {"type": kind, "source": source, "destination": str(mount.path), "options": options}
