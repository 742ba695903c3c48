"""The parts of a git repository that a commit needs, where they lie outside the workspace.

The workspace's `.git` file may be an earlier agent's work, so a folder that it names counts only if that folder
names the workspace in turn.
"""

import contextlib
import os
import re
from pathlib import Path
from typing import NamedTuple

from ..durable import read_file
from .paths import real, within

SHARED_BY_WORKTREES = ("objects", "refs", "logs", "reftable", "lfs", "rr-cache")
LONGEST_FILE = 1 << 20


class Repository(NamedTuple):
    writable: tuple[Path, ...] = ()
    protected: tuple[Path, ...] = ()


def locate(workspace: Path) -> Repository:
    dot_git = workspace / ".git"
    own = _named(dot_git, rb"gitdir: (.+)", workspace)
    if own is None or within(own, [workspace]):
        return Repository(protected=(real(dot_git / "hooks"),))

    if own.parent.name == "worktrees" and _named(own / "gitdir", rb"(.+)", own) == dot_git:
        common = own.parent.parent
        with contextlib.suppress(OSError):
            (common / "logs").mkdir(exist_ok=True)  # A bare clone has none yet, and git would make it.
        shared = [common / name for name in SHARED_BY_WORKTREES if (common / name).is_dir()]
        return Repository((own, *map(real, shared)), (dot_git, own / "commondir", own / "gitdir"))
    if _named(own / "config", rb"(?m)^\s*worktree = (.+)", own) == workspace:
        return Repository((own,), (dot_git, real(own / "hooks"), own / "config"))
    return Repository()


def _named(file: Path, pattern: bytes, base: Path) -> Path | None:
    with contextlib.suppress(OSError, ValueError):
        if found := re.search(pattern, read_file(file, LONGEST_FILE, follow=False)):
            return real(base / os.fsdecode(found[1].strip()))
    return None
