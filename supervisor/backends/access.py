"""Decide which paths a sandbox may read and write. The result is data that can be tested without a sandbox."""

import glob
import os
import shlex
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from .. import install
from ..errors import GuardMissing, UsageError
from ..fs import is_within, real_path, scan_folder
from ..policy.load import ResolvedPolicy
from ..same_disk import storage_beside
from ..settings import config_folder
from ..tree.layered import LayeredDisk
from ..tree.workspace import WorkspaceDisk
from .bubblewrap import Bubblewrap, Mount, find_bubblewrap
from .copy_view import CopyView
from .docker import DockerImage, find_image
from .git_paths import find_git_paths, worktree_links
from .home.plan import HomePlan, UserHome, plan_home, show_typed_paths
from .scratch import choose_scratch_root

GPU_NODES = ("/dev/nvidia", "/dev/dxg")
ETC = Path("/etc")
SHARED_MEMORY = real_path("/dev/shm")


@dataclass(frozen=True)
class Confinement:
    """The paths, devices and isolation that the policy gives to a run's sandboxes."""

    workspace: Path
    writable: tuple[Path, ...]  # The workspace first.
    hidden: tuple[Path, ...]
    denied: tuple[Path, ...]  # Those of `hidden` that are hidden by name, and not just for being in a home.
    home: HomePlan
    scratch_root: Path
    exposed: frozenset[str]  # Properties that no kernel can enforce with these paths.
    notices: tuple[str, ...]
    readable: tuple[Path, ...] = ()  # Readable even inside a hidden folder, or outside an image.
    links: tuple[tuple[Path, Path], ...] = ()  # (symlink, target) for readable paths named through a symlink.
    protected: tuple[Path, ...] = ()  # Read-only inside a writable folder. This needs mounts.
    git_state_folder: Path | None = None  # A read-only git folder in which the tracer writes the index and HEAD.
    outer_git: Path | None = None  # The git folder of a worktree or a subfolder, which lies outside the workspace.
    copy: CopyView | None = None  # If set, the sandboxes see this copy at `workspace`.
    stands_for: Path | None = None  # Only from `on_host`: the folder of which `workspace` is a copy.
    devices: tuple[Path, ...] = ()
    own_network: bool = False
    container: Bubblewrap | DockerImage | None = None
    bubblewrap: Bubblewrap | None = None  # For supervisor's own git commands, which never run in an image.

    def with_devices(self, nodes: list[Path], *, every_gpu: bool) -> "Confinement":
        """Return a copy that may use these device nodes."""
        # WSL has one node for all its GPUs.
        shared = {"devices"} if Path("/dev/dxg") in nodes and not every_gpu else set()
        return replace(self, devices=tuple(nodes), exposed=self.exposed | shared)

    @property
    def own_folder(self) -> Path:
        """The host's folder in which the run's changes last: the workspace, or its private copy."""
        view = self.copy
        while view and not view.work and view.base:
            view = view.base
        return self.workspace if view is None else view.root if view.work else view.original or view.root

    def open_disk(self) -> WorkspaceDisk:
        """Open the workspace for the host to read, as the sandboxes see it."""
        return self.copy.open_disk(self.outer_git) if self.copy else WorkspaceDisk(self.workspace, self.outer_git)

    def open_folder(self, folder: Path) -> WorkspaceDisk:
        """Open any folder for the host to read, as the sandboxes see it."""
        if self.copy is None or not self.copy.is_mounted or self.workspace not in folder.parents:
            return WorkspaceDisk(folder)
        path = os.fsencode(folder.relative_to(self.workspace))
        shown = {
            top[len(path) + 1 :]: layers
            for top, layers in self.copy.shown.items()
            if (top + b"/").startswith(path + b"/")
        }
        outer = next((top for top in self.copy.shown if path.startswith(top + b"/")), None)
        if outer is not None:
            with closing(self.open_disk()) as disk:
                if not os.path.isdir(self.to_host(folder)):
                    return WorkspaceDisk(disk.host_path(path))
                shown = {b"": disk.layers(path)[:1]} if disk.is_shown(path) else {}
        return LayeredDisk(folder, None, self.to_host(folder), None, shown)

    def to_host(self, path: Path) -> Path:
        """Return the host's path for one in a sandbox. They differ only in a copy that is mounted."""
        return self.copy.to_host(path) if self.copy else path

    def on_host(self) -> "Confinement":
        """Return this with the host's paths, for code that looks at a copy's files from outside."""
        if self.copy is None:
            return self
        return replace(
            self,
            workspace=self.copy.root,
            writable=tuple(map(self.to_host, self.writable)),
            hidden=tuple(map(self.to_host, self.hidden)),
            readable=(*self.readable, *(mount.source for mount in self.copy.outer_mounts if mount.source)),
            outer_git=self.copy.git_folder,
            copy=None,
            stands_for=self.copy.original,
        )

    def can_overlay(self, folders: Sequence[Path], upper_in: Path | None = None) -> bool:
        """Try whether a sandbox can have overlays on these folders. With `upper_in`, ones that keep changes there."""
        if self.bubblewrap is None or self.container is not self.bubblewrap or not folders:
            return False
        upper = (upper_in / "upper", upper_in / "work") if upper_in else None
        for folder in upper or ():
            folder.mkdir(parents=True, exist_ok=True)
        return not self.bubblewrap.probe_error([Mount("overlay", folder, upper=upper) for folder in folders])

    def can_write(self, path: Path) -> bool:
        return is_within(real_path(path), [*self.writable, SHARED_MEMORY])


def plan_confinement(
    resolved: ResolvedPolicy, workspace: Path, state: Path, lock_folder: Path, argv: Sequence[str] = ()
) -> Confinement:
    """Turn the policy into a Confinement for a command. Raise if the agent could reach supervisor's own files."""
    policy, sandbox = resolved.policy, resolved.policy.sandbox
    granted = [real_path(workspace / os.path.expanduser(path)) for path in sandbox.write]
    own_network = policy.network.mode != "open"
    agent_writable = (workspace, *granted, SHARED_MEMORY)
    bubblewrap, bubblewrap_error = find_bubblewrap(
        lambda path: not is_within(real_path(path), agent_writable), own_network, sandbox.namespaces
    )
    git = find_git_paths(workspace, granted, mounts=bool(bubblewrap or sandbox.image))
    writable = (workspace, *filter(os.path.exists, granted), *git.writable)
    notices = [
        f"{path} does not exist, so the agent cannot write there. Create it first: mkdir -p {shlex.quote(str(path))}"
        for path in granted
        if path not in writable
    ]
    reachable = (*writable, *granted, SHARED_MEMORY)
    _require_apart(reachable, state, "state", "SUPERVISOR_HOME")
    _require_apart(reachable, lock_folder, "lock", "SUPERVISOR_LOCK_DIR")
    exposed = {"devices" for path in granted if path == Path("/dev") or str(path).startswith(GPU_NODES)}
    exposed |= _check_code_exposure(reachable, sandbox.waive)

    container = find_image(sandbox.image) if sandbox.image or sandbox.backend == "docker" else bubblewrap
    if bubblewrap_error and container is None:
        notices.append(
            f"{bubblewrap_error}, so the sandbox is weaker: it has no namespaces. For the fix, run: supervisor doctor"
        )

    scratch_root = choose_scratch_root(lambda path: not is_within(path, reachable))
    user_home, by_user = UserHome(os.environ, ()), resolved.written_by_user("sandbox", "hide")
    listed = {path: entry for entry in sandbox.hide for path in _expand_hide_entry(entry, workspace, user_home)}
    ours = (
        state,
        lock_folder,
        scratch_root,
        *filter(os.path.isdir, {storage_beside(workspace, state) or state} - {state}),
    )
    private = [path for path, entry in listed.items() if entry in by_user]
    home = plan_home(
        os.environ,
        (*writable, SHARED_MEMORY),
        [*listed, *ours],
        private,
        image=bool(sandbox.image),
        mounts=bool(container),
    )

    read = [workspace / os.path.expanduser(path) for path in sandbox.read]
    _require_apart(
        [path for path in map(real_path, read) if path not in state.parents], state, "state", "SUPERVISOR_HOME"
    )
    notices += [
        f"{path} does not exist, so the agent cannot read it"
        for entry, path in zip(sandbox.read, read, strict=True)
        if entry in resolved.written_by_user("sandbox", "read") and not os.path.exists(path)
    ]
    for path in (*read, *(workspace / os.path.expanduser(path) for path in sandbox.write), *writable):
        home.link(path, granted=True)
    for path in git.readable:
        home.link(path)
    for entry in resolved.written_by_user("sandbox", "env"):  # A variable that the user passes may name a key file.
        name, has_value, value = entry.partition("=")
        value = value if has_value else os.environ.get(name, "")
        if os.path.isabs(value) and (has_value or os.path.isfile(value)):
            home.link(Path(value), granted=os.path.isfile(value))
    show_typed_paths(home, argv, workspace, os.environ.get("PATH", ""))

    hidden = []
    for path in (*listed, *home.hidden):
        if path in home.readable or (path in writable and path not in listed):
            continue
        if not is_within(path, reachable) or (container and path not in writable):
            hidden.append(path)
        elif path in private and "hide" not in sandbox.waive:
            raise GuardMissing(
                f"cannot hide {path} from the agent: it is inside a writable folder, and the sandbox has no namespaces",
                hint="Move it out of that folder, or run supervisor doctor to get namespaces. To leave it "
                'readable, put sandbox.waive = ["hide"] in a --policy file',
            )
        elif path in private or (path.exists() and path not in writable):
            exposed.add("hide")

    hooks = [real_path(workspace / path) for path in sandbox.hooks]
    # An image has none of the host's paths, so each granted one is mounted, unless it would cover the whole image.
    mounted = [path for path in map(real_path, read) if sandbox.image and path.name and not is_within(path, writable)]
    linked = [link for link in worktree_links(workspace) if not is_within(link, writable)]
    return Confinement(
        workspace,
        writable,
        (*hidden, *ours),
        (*(path for path in hidden if path in listed), *ours),
        home,
        scratch_root,
        frozenset(exposed),
        tuple(notices),
        readable=(*home.readable, *(path for path in mounted if not is_within(path, [*listed, *ours])), *linked),
        links=tuple(home.symlinks.items()),
        protected=(*git.protected, *(path for path in hooks if not is_within(path, [workspace]))),
        git_state_folder=git.state_folder,
        outer_git=git.common,
        own_network=own_network,
        container=container,
        bubblewrap=bubblewrap,
    )


def _require_apart(paths: Iterable[Path], folder: Path, what: str, setting: str) -> None:
    """Raise UsageError if any of `paths` contains supervisor's `folder` or lies inside it."""
    for path in paths:
        if folder.is_relative_to(path) or path.is_relative_to(folder):
            raise UsageError(
                f"the agent would have access to {path}, which overlaps supervisor's {what} folder, {folder}",
                hint=f"Run in the project's own folder (-C DIR), allow fewer paths, or set {setting} to another folder",
            )


def _check_code_exposure(reachable: tuple[Path, ...], waived: tuple[str, ...]) -> set[str]:
    """Return {"code"} if the agent can write to supervisor's code or configuration. For code, raise unless waived."""
    own = supervisor_code_paths()
    code = next(
        (path for path in own if is_within(path, reachable) or any(is_within(p, [path]) for p in reachable)), None
    )
    if code and "code" not in waived:
        raise GuardMissing(
            f"the agent could rewrite supervisor itself, which runs from {code}",
            hint="Install supervisor outside the workspace, with pipx install or uv tool install. To "
            'accept the risk, put sandbox.waive = ["code"] in a --policy file',
        )
    return {"code"} if code or is_within(real_path(config_folder()), reachable) else set()


@cache
def supervisor_code_paths() -> Sequence[Path]:
    """Return the real paths that supervisor runs from: its packages, its Python and its virtual environment."""
    libraries = Path(os.__file__).parent, Path(sys.executable).parent, real_path(sys.executable)
    venv = [Path(sys.prefix)] if sys.prefix != sys.base_prefix else []
    return [real_path(path) for path in (*venv, install.PACKAGE, install.SANDBOX, install.POLICIES, *libraries)]


def _expand_hide_entry(entry: str, workspace: Path, user_home: UserHome) -> Iterator[Path]:
    """Yield the real paths that one `sandbox.hide` entry covers, including paths that do not exist yet."""
    pattern = os.path.expanduser(entry)
    matches = glob.glob(pattern, root_dir=workspace, recursive=True) if glob.has_magic(pattern) else []
    literal = [pattern] if not glob.has_magic(pattern) or os.path.lexists(workspace / pattern) else []
    moved = [str(user_home.locate(entry[2:]))] if entry.startswith("~/") and literal else []
    home = user_home.real
    for path in (real_path(os.path.join(workspace, name)) for name in dict.fromkeys((*matches, *literal, *moved))):
        # Hiding a path makes files created beside it later unreadable, so skip what is unreadable in /etc anyway.
        if not path.name or (is_within(path, [ETC]) and not os.access(path, os.R_OK)):
            continue
        yield path
        # A dotfile manager puts symlinks here and keeps the secrets elsewhere in the home folder. Hide those too.
        targets = (real_path(item.path) for item in scan_folder(path) if item.is_symlink() and path != home)
        yield from (target for target in targets if target.is_relative_to(home) and os.path.isfile(target))
