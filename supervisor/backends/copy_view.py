"""How a sandbox sees a copy of the workspace: for `run --copy`, old tests, held-out tests, reruns and bisect.

With namespaces or a container, the copy is mounted at the workspace's own path. Without, it has another path, the
original cannot be read, and paths into the original are redirected. Environments and large data are *shown* from the
original and not copied: under an overlay where there is one, and otherwise read-only.
"""

import contextlib
import os
import re
import stat
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from ..fs import is_within
from ..tree.kept import copy_file
from ..tree.layered import CopyTime, LayeredDisk, Layers, is_whiteout
from ..tree.workspace import WorkspaceDisk
from .bubblewrap import Mount
from .git_paths import find_git_paths

if TYPE_CHECKING:
    from .access import Confinement

CODE = re.compile(rb"\.(?:py|[cm]?[jt]sx?|go|rs|sh|c|cc|cpp|h|java|rb)\Z")  # A folder with such a file is not data.
# The caches that JavaScript tools write inside node_modules.
PACKAGE_CACHES = frozenset((".cache", ".vite", ".vite-temp", ".vitest", ".tmp"))
ORIGINAL_PACKAGES = b".original/node_modules"


@dataclass
class CopyView:
    original: Path | None  # None for a tree whose workspace is not on this machine.
    root: Path  # On the host.
    is_mounted: bool
    has_overlays: bool = False
    shown: dict[bytes, Layers] = field(default_factory=dict)
    work: Path | None = None  # For overlays whose changes stay, in the copy. Without it they are discarded.
    outer_mounts: list[Mount] = field(default_factory=list)  # Outside the workspace, for git.
    git_folder: Path | None = None  # The copy's own, if it lies outside `root`.
    base: "CopyView | None" = None  # Set if the original is itself a copy.
    python_path: Path | None = None  # A folder whose sitecustomize redirects editable installs.
    made: CopyTime | None = None
    on_change: Callable[[], None] = lambda: None  # Called when a path has stopped being shown.

    @property
    def path(self) -> Path:
        """The copy's path as a sandbox sees it."""
        return self.original if self.original and self.is_mounted else self.root

    @property
    def redirected_from(self) -> list[Path]:
        """The paths that stand for the copy's, and that a sandbox cannot read."""
        return (
            []
            if self.is_mounted or not self.original
            else [self.original, *(self.base.redirected_from if self.base else ())]
        )

    @property
    def read_only(self) -> list[bytes]:
        return [] if self.has_overlays else list(self.shown)

    def redirect(self, text: str, original: Path | None = None) -> str:
        """Return a command or a variable's value with the copy's path in place of the workspace's."""
        for path in [original] if original else self.redirected_from:
            if path != self.path and len(path.parts) > 1:
                whole_path = r"(?:(?<![\w./~])|(?<=-[A-Za-z]))" + re.escape(str(path)) + r"(?![\w.+-])"
                text = re.sub(whole_path, lambda _: str(self.root), text)
        return text

    def environment(self, variables: Mapping[str, str]) -> dict[str, str]:
        redirected = {name: self.redirect(value) for name, value in variables.items()}
        if b".venv" in self.shown and not (self.has_overlays and self.work):
            redirected["UV_NO_SYNC"] = "1"  # uv would install the copy into an environment that cannot keep it.
        if self.python_path:
            redirected["PYTHONPATH"] = ":".join(filter(None, (str(self.python_path), redirected.get("PYTHONPATH"))))
        return redirected

    def show(self, path: bytes, layers: Layers) -> None:
        """Make a path of the original appear in the copy. If nothing is there yet, create a mount point or a link."""
        self.shown[path], target = layers, self.root / os.fsdecode(path)
        if os.path.lexists(target):
            return
        if not self.is_mounted:
            target.symlink_to(layers[0])
        elif layers[0].is_dir():
            target.mkdir()
            target.chmod(layers[0].stat().st_mode & 0o7777 | 0o700)
        else:
            target.touch()

    def show_packages(self, path: bytes, source: Path) -> None:
        """Make a writable `node_modules` of links. Links to the workspace's own packages then point into the copy."""
        target = self.root / os.fsdecode(path)
        original = target / os.fsdecode(ORIGINAL_PACKAGES)
        original.parent.mkdir(parents=True)
        self.show(path + b"/" + ORIGINAL_PACKAGES, (source,))
        pending = [Path(name) for name in set(os.listdir(source)) - PACKAGE_CACHES - {".original"}]
        while pending:
            name = pending.pop()
            if (source / name).is_symlink():
                (target / name).symlink_to(self.redirect(os.readlink(source / name)))
            elif str(name).startswith("@") and len(name.parts) == 1 and (source / name).is_dir():
                (target / name).mkdir()
                pending += [name / package for package in os.listdir(source / name)]
            else:
                (target / name).symlink_to(os.path.relpath(original / name, (target / name).parent))

    def open_disk(self, outer_git: Path | None) -> WorkspaceDisk:
        return LayeredDisk(self.path, outer_git, self.root, outer_git and self.git_folder, self.shown, self.made)

    def stop_showing(self, path: bytes, *, keep_content: bool) -> None:
        """Put a file or an empty folder of the copy's own in a shown one's place, as a sandbox is about to change it.

        The kernel then takes the mount away in every sandbox. Raises OSError.
        """
        source, temporary = self.shown[path][0], b".supervisor-" + os.urandom(6).hex().encode()
        with contextlib.closing(WorkspaceDisk(self.root)) as own, contextlib.closing(self.open_disk(None)) as disk:
            if not source.is_dir():
                try:
                    with (
                        open(disk.open(path), "rb", 0) as old,
                        open(own.call(os.open, temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL), "wb", 0) as new,
                    ):
                        copy_file(old.fileno(), new.fileno()) if keep_content else None
                        os.fchmod(new.fileno(), stat.S_IMODE(os.fstat(old.fileno()).st_mode) & 0o777)
                    own.call(
                        lambda name, dir_fd: os.rename(self.root / os.fsdecode(temporary), name, dst_dir_fd=dir_fd),
                        path,
                    )
                finally:
                    (self.root / os.fsdecode(temporary)).unlink(missing_ok=True)
            elif self.is_mounted:
                if keep_content or disk.children(path):
                    return
                for child, status in own.list_folder(path).items():
                    own.call(os.unlink if is_whiteout(status) else os.rmdir, path + b"/" + child)
                own.call(os.rmdir, path)
                own.call(os.mkdir, path)
        del self.shown[path]
        self.on_change()

    def mounts(self) -> Iterator[Mount]:
        if not self.is_mounted:
            return
        yield Mount("write", self.path, self.root)
        yield from self.outer_mounts
        for path, layers in self.shown.items():
            inside, own = self.path / os.fsdecode(path), self.root / os.fsdecode(path)
            source = None if layers[0] == inside else layers[0]
            if not os.path.lexists(layers[0]) or (self.work and os.path.realpath(own) != str(own)):
                continue  # The original has lost it, or the run has put a link on the way.
            if not (self.has_overlays and layers[0].is_dir()):
                yield from [Mount("read", inside, source)] * (not self.work or own.exists())
            elif self.work is None:
                yield Mount("overlay", inside, source, layers[1:])
            elif own.is_dir():
                (work := self.work / str(own.stat().st_ino)).mkdir(parents=True, exist_ok=True)
                yield Mount("overlay", inside, source, upper=(own, work))

    def to_host(self, path: Path) -> Path:
        """Return where the copy keeps what a sandbox has at this path."""
        for mount in self.outer_mounts if self.is_mounted else ():
            if mount.source and is_within(path, [mount.path]):
                return mount.source / path.relative_to(mount.path)
        return self.root / path.relative_to(self.path) if is_within(path, [self.path]) else path

    def confine(self, base: "Confinement") -> "Confinement":
        """Return a confinement that works in the copy, and has no way to write to the original or its repository."""
        original, writable, readable, hidden = self.original, base.writable[1:], base.readable, base.hidden
        own_git = [self.git_folder] if self.git_folder else []
        if original is not None:
            git = [*find_git_paths(original, mounts=self.is_mounted).writable, *filter(None, [base.outer_git])]
            writable = tuple(path for path in writable if not is_within(path, [original, *git]))
            readable = (*(path for path in readable if not is_within(path, [original])), *git)
        if self.is_mounted:
            own_git = [mount.path for mount in self.outer_mounts if mount.kind == "write"]
        elif original is not None:
            writable = tuple(path for path in writable if not is_within(original, [path]))
            inherited = [layers for view in filter(None, (self, self.base)) for layers in view.shown.values()]
            sources = [*(layers[0] for layers in inherited), *(m.source for m in self.outer_mounts if m.source)]
            readable, hidden = (*readable, *sources, *filter(None, [self.python_path])), (*hidden, original)
        return replace(
            base,
            workspace=self.path,
            writable=(self.path, *own_git, *writable),
            readable=readable,
            hidden=hidden,
            protected=(),
            git_state_folder=None,
            outer_git=next(iter(own_git), None) if self.work else None,
            copy=self,
        )
