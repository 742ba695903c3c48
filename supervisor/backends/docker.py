"""Find the container engine, which is Docker or Podman, and find or pull images."""

import contextlib
import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import Any

from .. import limits, text
from ..console import ProgressBar, notice
from ..errors import UsageError
from ..fs import read_file
from ..procfs import user_name

TIMEOUT_SECONDS = 120
DOCKER_SOCKET = "/var/run/docker.sock"
LOCAL_ONLY = (
    "A run shares its files and locks with its container, so the engine must be on this machine. "
    "Run supervisor where the engine is, or set DOCKER_HOST to the unix:// socket of a local one."
)
NO_CGROUP = "has no cgroup to cap a container's processes (a rootless engine needs cgroup v2 and systemd)"


@dataclass(frozen=True)
class DockerImage:
    name: str
    id: str  # All containers of a run use this id, even if the name is later given to another image.
    digests: tuple[str, ...]
    env: tuple[str, ...]


@dataclass(frozen=True)
class Engine:
    """A running Docker or Podman on this machine. `api` is a client for Docker's API, which both serve."""

    api: Any
    version: str
    is_podman: bool
    is_rootless: bool
    limits_processes: bool  # Whether it can give a container a cgroup that limits them.

    @property
    def name(self) -> str:
        return "Podman" if self.is_podman else "Docker"

    def describe(self) -> str:
        rootless = "rootless " * self.is_rootless
        return f"{rootless}{self.name} {self.version}" + ("" if self.limits_processes else f", which {NO_CGROUP}")

    def translate_errors(self, action: str, hint: str = "") -> AbstractContextManager[None]:
        """Turn an error in the block into the UsageError "Docker could not ACTION", followed by `hint`."""
        return _translate_errors(f"{self.name} could not {action}", hint)


@contextlib.contextmanager
def _translate_errors(what: str, hint: str) -> Iterator[None]:
    from docker.errors import DockerException

    try:
        yield
    except (DockerException, OSError) as error:
        why = text.shorten(str(getattr(error, "explanation", None) or error), 300)
        raise UsageError(f"{what}: {why}{hint}") from None


@cache
def connect() -> Engine:
    """Return the engine that the user has chosen, or else the one that is there. Raises UsageError with the fix."""
    import docker

    socket = find_socket(os.environ)
    if os.path.exists(socket) and not os.access(socket, os.W_OK):
        raise UsageError(
            f"you may not use the Docker engine at {socket}", hint="Have root run: usermod -aG docker YOUR_NAME"
        )
    try:
        api = docker.APIClient(f"unix://{socket}", version="auto", timeout=TIMEOUT_SECONDS)
        info, version = api.info(), api.version()
    except (docker.errors.DockerException, OSError):
        raise UsageError(
            f"no Docker engine answers at {socket}",
            hint="Start Docker (systemctl start docker) or Podman (systemctl --user start podman.socket), "
            "set DOCKER_HOST, or leave out --image",
        ) from None
    # Docker writes 6.13-amd64 as 6.13.0-amd64.
    if len({re.sub(r"^(\d+\.\d+)\.0", r"\1", name) for name in (info["KernelVersion"], os.uname().release)}) > 1:
        raise UsageError(
            f"the engine at {socket} runs on another kernel, such as Docker Desktop's virtual machine. {LOCAL_ONLY}"
        )
    is_rootless = bool(info.get("Rootless")) or "name=rootless" in (info.get("SecurityOptions") or ())
    if is_rootless and (owner := os.stat(socket).st_uid) != os.geteuid():
        raise UsageError(
            f"the rootless engine at {socket} belongs to {user_name(owner)}, and so would the files that the agent "
            "writes. Use an engine of your own."
        )
    is_podman = any("podman" in component["Name"].lower() for component in version.get("Components") or ())
    has_cgroups = not is_rootless or (info.get("CgroupDriver"), info.get("CgroupVersion")) == ("systemd", "2")
    return Engine(api, version["Version"], is_podman, is_rootless, has_cgroups and bool(info.get("PidsLimit")))


def find_socket(environ: Mapping[str, str]) -> str:
    """Return the socket that the `docker` command would use. If that is the default and unusable, try the others."""
    if chosen := _chosen_address(environ):
        source, address = chosen
        if not address.startswith("unix://"):
            raise UsageError(f"{source} leads to {text.printable(address)}, which is no local socket. {LOCAL_ONLY}")
        return address.removeprefix("unix://")
    runtime = environ.get("XDG_RUNTIME_DIR") or f"/run/user/{os.geteuid()}"
    usual = (DOCKER_SOCKET, f"{runtime}/docker.sock", f"{runtime}/podman/podman.sock", "/run/podman/podman.sock")
    return next((path for path in usual if os.access(path, os.W_OK)), DOCKER_SOCKET)


def _chosen_address(environ: Mapping[str, str]) -> tuple[str, str] | None:
    """Return what names the user's engine, and its address. The library's own reader hides damaged files."""
    if address := environ.get("DOCKER_HOST"):
        return "DOCKER_HOST", address
    folder = Path(environ.get("DOCKER_CONFIG") or Path(environ.get("HOME") or Path.home(), ".docker"))
    name = environ.get("DOCKER_CONTEXT") or _read_setting(folder / "config.json", "currentContext")
    if name and name != "default":
        source = f'the Docker context "{text.printable(name)}"'
        meta = folder / "contexts/meta" / sha256(os.fsencode(name)).hexdigest() / "meta.json"
        if address := _read_setting(meta, "Endpoints", "docker", "Host"):
            return source, address
        raise UsageError(f"{source} is not in {folder}", hint="Choose one that `docker context ls` shows")
    return None


def _read_setting(path: Path, *keys: str) -> str:
    """Return a string from one of Docker's JSON files, or "" if the file or a key is missing."""
    try:
        value = json.loads(read_file(path, limits.MAX_AGENT_SETTINGS_BYTES).strip() or b"{}")
        for key in keys:
            value = (value or {}).get(key)
        return os.fsdecode(os.fsencode(value or ""))
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return ""
    except (OSError, ValueError, TypeError, AttributeError, RecursionError):
        raise UsageError(
            f"Docker's file {path} is damaged", hint="Fix it, or set DOCKER_HOST to the engine's socket"
        ) from None


def find_image(name: str | None) -> DockerImage:
    """Return the image with this name, pulling it if the engine does not have it."""
    if name is None:
        raise UsageError('sandbox.backend is "docker", but no image is named', hint="Add --image IMAGE")
    engine = connect()
    api = engine.api
    from docker.errors import NotFound

    if not engine.limits_processes:
        notice(f"{engine.name} {NO_CGROUP}. limits.processes and limits.memory still apply.")
    with engine.translate_errors(f"get the image {name}", ". Check its name, and docker login for a private one."):
        try:
            found = api.inspect_image(name)
        except NotFound:
            _pull_with_progress(name)
            found = api.inspect_image(name)
    env = (found.get("Config") or {}).get("Env") or ()
    return DockerImage(name, found["Id"], tuple(found.get("RepoDigests") or ()), tuple(env))


def _pull_with_progress(name: str) -> None:
    notice(f"pulling {name}")
    layers: dict[str, tuple[int, int]] = {}
    with contextlib.closing(ProgressBar(f"pulling {text.printable(name)}", "layer")) as progress:
        for step in connect().api.pull(name, stream=True, decode=True):
            if "error" in step:
                raise OSError(step["error"])
            detail = step.get("progressDetail") or {}
            if step.get("status") == "Downloading" and detail.get("total"):
                layers[step["id"]] = detail.get("current", 0), detail["total"]
            elif step.get("status") == "Download complete" and step["id"] in layers:
                layers[step["id"]] = (layers[step["id"]][1],) * 2
            if layers:
                done, total = map(sum, zip(*layers.values(), strict=True))
                progress.update(sum(part == whole for part, whole in layers.values()), len(layers), done, total)
