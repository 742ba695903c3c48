"""The parts of a git repository that a commit needs, where they lie outside the workspace.

The workspace's `.git` file may be an earlier agent's work, so a folder that it names counts only if that folder
names the workspace in turn.
"""

import contextlib
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from .. import maxima
from ..durable import read_file
from .paths import entries, real, within

SHARED = ("objects", "refs", "logs", "reftable", "lfs", "rr-cache")


class Repository(NamedTuple):
    writable: tuple[Path, ...] = ()
    protected: tuple[Path, ...] = ()


def locate(workspace: Path, granted: Sequence[Path] = (), *, mounts: bool = False) -> Repository:
    dot_git = workspace / ".git"
    hooks = [path for top in (dot_git, *granted, *(g / ".git" for g in granted)) for path in _hooks(top, workspace)]
    own = _named(dot_git, rb"gitdir: (.+)", workspace)
    if own is None or within(own, [workspace]):
        return Repository(protected=tuple(hooks))

    if own.parent.name == "worktrees" and _named(own / "gitdir", rb"(.+)", own) == dot_git:
        common = own.parent.parent
        protected = [*hooks, *_hooks(common, workspace), dot_git, own / "commondir", own / "gitdir"]
        with contextlib.suppress(OSError):
            (common / "logs").mkdir(exist_ok=True)  # A bare clone has none yet, and git would make it.
        if mounts:
            # To delete a ref, git makes a lock in the common folder itself. All that is not shared stays read-only.
            names = {entry.name for entry in entries(common)}.difference(SHARED, ["packed-refs"])
            others = [common / name for name in sorted(names) if not name.endswith(".lock")]
            return Repository((common, own), (*protected, *others))
        return Repository(
            (own, *(real(common / name) for name in SHARED if (common / name).is_dir())), tuple(protected)
        )
    if _named(own / "config", rb"(?m)^\s*worktree = (.+)", own) == workspace:
        return Repository((own,), (*hooks, *_hooks(own, workspace), dot_git, own / "config"))
    return Repository(protected=tuple(hooks))


def _hooks(git_folder: Path, workspace: Path) -> list[Path]:
    if not os.path.isfile(git_folder / "HEAD"):
        return []
    configured = _named(git_folder / "config", rb"(?mi)^\s*hookspath = (.+)", workspace)
    of_modules = [path for depth in (1, 2, 3) for path in git_folder.glob("modules/" + "*/" * depth + "hooks")]
    return [real(path) for path in (git_folder / "hooks", configured, *of_modules) if path and path != workspace]


def _named(file: Path, pattern: bytes, base: Path) -> Path | None:
    with contextlib.suppress(OSError, ValueError):
        if found := re.search(pattern, read_file(file, maxima.GIT_SETTINGS_BYTES, follow=False)):
            return real(base / os.fsdecode(found[1].strip()))
    return None
