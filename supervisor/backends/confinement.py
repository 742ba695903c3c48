"""Who may touch which path. This is data: it can be printed and tested without starting anything."""

import glob
import os
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from .. import shipped
from ..errors import GuardMissing, UsageError
from ..policy.layers import Resolved
from ..settings import config_folder
from .scratch import choose_scratch_root

DEVICES = tuple(Path("/dev", name) for name in ("null", "zero", "full", "random", "urandom", "tty", "ptmx", "pts"))
GPU_NODES = ("/dev/nvidia", "/dev/dxg")
SHARED_MEMORY = Path(os.path.realpath("/dev/shm"))

Grants = dict[str, list[Path]]


@dataclass(frozen=True)
class Confinement:
    workspace: Path
    writable: tuple[Path, ...]
    hidden: tuple[Path, ...]
    scratch_root: Path
    exposed: frozenset[str]  # Properties that this layout of paths defeats on any kernel.
    notices: tuple[str, ...]
    devices: tuple[Path, ...] = ()

    def with_devices(self, nodes: list[Path], *, every_gpu: bool) -> "Confinement":
        # WSL has one node for all its GPUs.
        shared = {"devices"} if Path("/dev/dxg") in nodes and not every_gpu else set()
        return replace(self, devices=tuple(nodes), exposed=self.exposed | shared)

    def can_write(self, path: Path) -> bool:
        return _within(real(path), self.writable)

    def grants(self, temp: Path, *, read_only: bool = False) -> Grants:
        return {
            # Names stay visible everywhere: many tools list each folder above the one that they work in.
            "list": [Path("/")],
            "read": [*_around(Path("/"), [*self.hidden, Path("/dev")]), *self.writable],
            "write": [temp] if read_only else [temp, *self.writable],
            "device": [*DEVICES, *self.devices],
        }


def real(path: str | Path) -> Path:
    return Path(os.path.realpath(path))


def confine(resolved: Resolved, workspace: Path, home: Path, lock_folder: Path) -> Confinement:
    sandbox = resolved.policy.sandbox
    granted = [real(workspace / os.path.expanduser(path)) for path in sandbox.write]
    writable = (workspace, *filter(os.path.exists, granted), SHARED_MEMORY)
    notices = [
        f"{path} does not exist, so it cannot be made writable. Create it first."
        for path in granted
        if path not in writable
    ]

    for ours, what, setting in (
        (home, "state", "SUPERVISOR_HOME"),
        (lock_folder, "holds", "SUPERVISOR_LOCK_DIR"),
    ):
        for path in (*writable, *granted):
            if ours.is_relative_to(path) or path.is_relative_to(ours):
                raise UsageError(
                    f"the agent could write to {path}, and so to supervisor's {what} in {ours}. "
                    f"Work in a project's own folder (-C DIR), grant less, or move {setting}."
                )

    exposed = {"devices" for path in granted if path == Path("/dev") or str(path).startswith(GPU_NODES)}
    if code := next((path for path in _own_code() if _overlaps(path, writable)), None):
        if "code" not in sandbox.waive:
            raise GuardMissing(
                f"the agent could rewrite supervisor itself, which runs from {code}. Install supervisor outside "
                'the workspace (pipx install, uv tool install), or accept that with sandbox.waive = ["code"].'
            )
        exposed.add("code")
    if _within(real(config_folder()), writable):
        exposed.add("code")

    theirs = resolved.written_by_user("sandbox", "hide")
    hidden = []
    for entry in sandbox.hide:
        for path in _expand(entry, workspace):
            if not _within(path, writable):
                hidden.append(path)
            elif entry in theirs and "hide" not in sandbox.waive:
                raise GuardMissing(
                    f"cannot hide {path}: Landlock cannot hide a path inside a writable one. Move it out, "
                    'or accept that with sandbox.waive = ["hide"].'
                )
            elif entry in theirs or path.exists():
                exposed.add("hide")

    scratch_root = choose_scratch_root(lambda path: not _within(path, writable))
    hidden += [home, lock_folder, scratch_root]
    return Confinement(workspace, writable, tuple(hidden), scratch_root, frozenset(exposed), tuple(notices))


def _own_code() -> list[Path]:
    libraries = Path(os.__file__).parent, Path(sys.executable).parent, real(sys.executable)
    venv = [Path(sys.prefix)] if sys.prefix != sys.base_prefix else []
    return [real(path) for path in (*venv, shipped.PACKAGE, shipped.SANDBOX, shipped.POLICIES, *libraries)]


def _expand(entry: str, workspace: Path) -> Iterator[Path]:
    """The real paths behind one `hide` entry. Those still to be made count too."""
    spelt = os.path.expanduser(entry)
    matches = glob.glob(spelt, root_dir=workspace, recursive=True) if glob.has_magic(spelt) else []
    literal = [spelt] if not glob.has_magic(spelt) or os.path.lexists(workspace / spelt) else []
    for path in (real(workspace / name) for name in (*matches, *literal)):
        # Hiding freezes the list of readable names beside a path, so spare /etc where the user gains nothing.
        if path.is_relative_to("/etc") and not os.access(path, os.R_OK):
            continue
        yield path
        # A dotfile manager leaves links here, and the secrets elsewhere in the home.
        targets = (real(item.path) for item in _entries(path) if item.is_symlink())
        yield from (target for target in targets if target.is_relative_to(real(Path.home())) and target.is_file())


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    try:
        return list(os.scandir(folder))
    except OSError:
        return []


def _around(folder: Path, hidden: list[Path]) -> Iterator[Path]:
    """Landlock only grants, so hiding a path means granting everything beside it and beside its parents."""
    depth, ways = len(folder.parts), dict[str, list[Path]]()
    if folder in hidden:
        return
    for path in hidden:
        ways.setdefault(path.parts[depth], []).append(path)
    for entry in _entries(folder):
        if entry.name in ways and (entry.is_dir() or folder / entry.name in hidden):
            yield from _around(folder / entry.name, ways[entry.name])
        elif not entry.is_symlink():
            yield folder / entry.name


def _within(path: Path, folders: Iterable[Path]) -> bool:
    return any(path.is_relative_to(folder) for folder in folders)


def _overlaps(path: Path, others: tuple[Path, ...]) -> bool:
    return _within(path, others) or any(other.is_relative_to(path) for other in others)
