"""Turn a Confinement into the Landlock grants and the mounts of one sandbox."""

import contextlib
import glob
import os
import re
import shlex
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from .. import install, limits
from ..fs import is_within, read_file, real_path, scan_folder
from .access import SHARED_MEMORY, Confinement, supervisor_code_paths
from .bubblewrap import Bubblewrap, Mount
from .git_paths import STATE_FILES

DEVICES = [Path("/dev", name) for name in ("null", "zero", "full", "random", "urandom", "tty", "ptmx", "pts")]
# These sockets only look up names. Without them, a user from LDAP has no user name.
NAME_SERVICES = [real_path(path) for path in ("/var/run/nscd", "/var/lib/sss/pipes/nss", "/run/systemd/userdb")]
VISIBLE_IN_RUN = ("/etc/resolv.conf", "/run/current-system", "/run/opengl-driver", "/run/nvidia/driver")
SSH_CONFIG = Path("/etc/ssh/ssh_config")
TMP, RUN = real_path("/tmp"), real_path("/run")


@dataclass(frozen=True)
class SandboxLayout:
    """The file system as one sandbox sees it."""

    confinement: Confinement
    scratch: Path
    read_only: bool
    mentioned: list[str]  # The command's arguments and variable values, which may contain paths.
    code: Path  # sandbox/, or the run's copy of it.
    host_folders: dict[Path, int] = field(default_factory=dict)  # Descriptors, by the folders' paths inside.

    @property
    def code_inside(self) -> Path:
        """Return the path of the `sandbox` package inside the sandbox.

        A run's copy of it is in the host's temp folder. At that path, the agent could write to the folders above it.
        """
        return RUN / ".supervisor/sandbox" if self.confinement.container and self.code != install.SANDBOX else self.code

    @cached_property
    def copy_mounts(self) -> list[Mount]:
        return list(self.confinement.copy.mounts()) if self.confinement.copy else []

    @property
    def temp(self) -> Path:
        return self.scratch / "t"

    def create(self) -> None:
        """Create the temp folders, and the file that is mounted over hidden files."""
        for folder in (self.temp, self.scratch / "tmp"):
            folder.mkdir()
        (self.scratch / "mask").touch(mode=0)

    @contextlib.contextmanager
    def open_host_folders(self) -> Iterator[None]:
        """Open the folders that become separate writable mounts, so that sandbox/broker.py can rename between them."""
        sources = {TMP: self.scratch / "tmp"} | {path: path for path in self.writable if not _is_device(path)}
        sources |= {m.path: m.source or m.path for m in self.copy_mounts if m.kind == "write"}
        needed = isinstance(self.confinement.container, Bubblewrap) and not self.read_only
        with contextlib.ExitStack() as stack:
            for path, source in sources.items() if needed else ():
                with contextlib.suppress(OSError):
                    self.host_folders[path] = os.open(source, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW)
                    stack.callback(os.close, self.host_folders[path])
            yield

    def broker_plan(self) -> dict[str, list[object]]:
        """Return the fields of the launch plan that sandbox/broker.py uses."""
        git_folder = None if self.read_only else self.confinement.git_state_folder
        return {
            "host_folder": [f"{fd} {path}" for path, fd in self.host_folders.items()],
            "temp_folder": [TMP, self.temp],
            "git_state": [git_folder, STATE_FILES] if git_folder else [],
        }

    @property
    def writable(self) -> list[Path]:
        # Skip a path that has become a symlink since it was resolved, as it may lead anywhere.
        paths = () if self.read_only else self.confinement.writable
        return [self.temp, *(path for path in paths if real_path(path) == path and path.exists())]

    @cached_property
    def readable(self) -> list[Path]:
        """Return the paths that stay readable inside hidden folders. This includes our code, which starts inside."""
        confinement = self.confinement
        supervisor_code = [
            path
            for path in (*supervisor_code_paths(), real_path(sys.base_prefix))
            if is_within(path, confinement.hidden)
        ]
        read_only_grants = confinement.writable if self.read_only else ()
        return [
            path for path in (*confinement.readable, *supervisor_code, *read_only_grants) if real_path(path) == path
        ]

    def grants(self, *, image: bool) -> dict[str, list[Path]]:
        """Return the paths for each kind of access in sandbox/landlock.py."""
        confinement = self.confinement
        hidden = [*confinement.hidden, Path("/dev")]
        private = [TMP] if confinement.container else []
        read = [found for top in (Path("/"), *self.readable) for found in _paths_excluding(top, hidden)]
        read += [mount.path for mount in self.copy_mounts if mount.kind == "read" and mount.source]
        return {
            # Names stay visible everywhere: many tools list each folder above the one that they work in.
            "list": [Path("/")],
            "read": [Path("/")] if image else read,
            "write": self.writable,
            "scratch": [SHARED_MEMORY, *private],
            "device": [Path("/dev")] if confinement.container else [*DEVICES, *confinement.devices],
            "socket": NAME_SERVICES,
        }

    def mounts(self, *, image: bool) -> list[Mount]:
        """Return the mounts with outer paths first, so that the most specific mount for a path wins."""
        confinement, writable = self.confinement, self.writable
        plan = {TMP: Mount("write", TMP, self.scratch / "tmp")}
        shown = [*confinement.readable, *(confinement.writable if self.read_only else ())]
        if not image:
            plan[RUN] = Mount("empty", RUN)
            kept = [path for path in (*map(real_path, VISIBLE_IN_RUN), *NAME_SERVICES) if is_within(path, [RUN])]
            shown = [*self.readable, *kept, *self._mentioned_in_tmp()]
        plan |= {path: Mount("read", path) for path in shown if os.path.exists(path)}
        if not image and self.code_inside != self.code:
            plan[self.code_inside] = Mount("read", self.code_inside, self.code)
        plan |= {path: Mount("device" if _is_device(path) else "write", path) for path in writable}
        plan |= {path: Mount("device", path) for path in confinement.devices}
        plan |= {mount.path: mount for mount in self.copy_mounts}

        def is_visible(path: Path) -> bool:
            """Return whether the host's path exists and shows inside. A mount on a missing path would leave a file."""
            if not os.path.exists(path):
                return False
            parent = next((plan[folder] for folder in path.parents if folder in plan), None)
            from_host = parent.kind != "empty" and parent.source is None if parent else not image
            return from_host and real_path(path) == path

        for path in sorted(set(confinement.hidden) - plan.keys()):
            if is_visible(path):
                plan[path] = Mount("empty", path) if path.is_dir() else Mount("masked", path, self.scratch / "mask")
                # Mount the parents too. A mount point cannot be renamed, so the next sandbox can still hide the path.
                movable = [] if self.copy_mounts else writable
                pinned = [folder for folder in path.parents if folder not in plan and is_within(folder, movable)]
                plan |= {folder: Mount("write", folder) for folder in pinned}
        for path in sorted(confinement.protected[: limits.MAX_PROTECTED_MOUNTS]):
            if not is_within(path, writable) or (path in plan and plan[path].kind not in ("write", "overlay")):
                continue
            if is_visible(path):
                plan[path] = Mount("read", path)
            elif (source := confinement.to_host(path)) != path and real_path(source) == source and source.exists():
                plan[path] = Mount("read", path, source)
        # A protected folder of a copy is mounted from the copy, and what is shown in it stays, read-only.
        for mount in self.copy_mounts:
            if mount.upper and is_within(mount.path, confinement.protected):
                plan[mount.path] = Mount("read", mount.path, mount.source)
        # In a user namespace root's files seem to belong to nobody, and ssh refuses such settings. It accepts ours.
        for number, (path, content) in enumerate(() if image or self.read_only else _ssh_settings().items()):
            if path not in plan and is_visible(path):
                (copy := self.scratch / f"ssh-{number}").write_bytes(content)
                copy.chmod(0o444)
                plan[path] = Mount("read", path, copy)
        for link, target in () if image else confinement.links:
            parent = next((plan[folder] for folder in link.parents if folder in plan), None)
            if parent and parent.kind == "empty":
                plan[link] = Mount("link", link, target)
        return [plan[path] for path in sorted(plan)]

    def _mentioned_in_tmp(self) -> Iterator[Path]:
        """Yield the entries of the host's /tmp that the command uses, so they can be mounted in its private /tmp."""
        confinement = self.confinement
        words = [part for word in self.mentioned for part in word.replace("=", ":").split(":") if part.startswith("/")]
        words += map(
            str,
            (*supervisor_code_paths(), sys.executable, sys.base_prefix, *confinement.writable, *confinement.readable),
        )
        for path in {to_path(word) for word in set(words) for to_path in (Path, real_path) if len(word) < 4096}:
            if path != TMP and is_within(path, [TMP]):
                top = TMP / path.parts[len(TMP.parts)]
                if not is_within(top, confinement.hidden) and top.name != "..":
                    yield top


def _ssh_settings(top: Path = SSH_CONFIG) -> dict[Path, bytes]:
    """Return the contents of ssh's system-wide settings, and of the files that they include, by their real paths."""
    found, pending = {}, [top]
    for path in map(real_path, pending):
        with contextlib.suppress(OSError, ValueError):
            if path not in found:
                found[path] = read_file(path, limits.MAX_AGENT_SETTINGS_BYTES)
                for line in re.findall(r"(?im)^\s*include[\s=]+(.*)", os.fsdecode(found[path])):
                    for pattern in shlex.split(line, comments=True):
                        pending += (top.parent / name for name in glob.glob(pattern, root_dir=top.parent))
    return found


def _is_device(path: Path) -> bool:
    return is_within(path, [Path("/dev")]) and not is_within(path, [SHARED_MEMORY])


def _paths_excluding(path: Path, hidden: Iterable[Path]) -> Iterator[Path]:
    """Yield paths that together cover all of `path` except `hidden`. Landlock can only grant, never deny."""
    parts, depth, by_child = path.parts, len(path.parts), dict[str, list[Path]]()
    for hidden_path in hidden:
        if (theirs := hidden_path.parts)[:depth] == parts and len(theirs) > depth:
            by_child.setdefault(theirs[depth], []).append(hidden_path)
    if not by_child or not os.path.isdir(path):
        yield path
        return
    for entry in scan_folder(path):
        child = path / entry.name
        if not entry.is_symlink() and child not in by_child.get(entry.name, ()):
            yield from (_paths_excluding(child, by_child[entry.name]) if entry.name in by_child else [child])
