"""Held-out tests: validate their folder, hide it from every sandbox, and put it into a copy of the workspace."""

import os
import shlex
import shutil
from collections.abc import Callable
from pathlib import Path

from .. import limits
from ..backends.access import Confinement
from ..backends.launcher import Backend
from ..errors import GuardMissing, UsageError
from ..fs import real_path
from ..policy.schema import HoldoutSpec
from ..recording.output import run_shell
from ..tree.index import parent_folders
from .results import Unusable


def source_of(holdout: HoldoutSpec, confinement: Confinement) -> Path:
    """Return the real path of the held-out tests' folder. Raises UsageError if it is empty or cannot be hidden."""
    source = real_path(confinement.workspace / os.path.expanduser(holdout.source))
    key = f'contract.check.holdout.from: "{holdout.source}"'
    if not source.is_dir():
        raise UsageError(
            f"{key} is not a folder ({source})",
            hint="Give the folder with the held-out tests, relative to the workspace",
        )
    if confinement.can_write(source) or any(path.is_relative_to(source) for path in confinement.writable):
        raise UsageError(
            f"{key} cannot be hidden from the agent, because it overlaps the workspace or a writable path",
            hint="Move the held-out tests to a folder of their own, outside the workspace",
        )
    if _first_readable_file(source) is None:
        raise UsageError(f"{key} has no file that can be read", hint="Put the held-out tests there")
    return source


def _first_readable_file(source: Path) -> Path | None:
    return next((path for path in source.rglob("*") if path.is_file() and os.access(path, os.R_OK)), None)


def paths_to_hide(source: Path) -> list[Path]:
    """Return the paths to hide: the folder, and the targets of its links."""
    return [source, *(real_path(path) for path in source.rglob("*") if path.is_symlink())]


def verify_hidden(source: Path, backend: Backend, check_cancelled: Callable[[], None]) -> None:
    """Raise GuardMissing if a sandbox can read the held-out tests."""
    script = f": < {shlex.quote(str(_first_readable_file(source)))}"
    sandbox = run_shell(backend, script, {}, limits.MAX_GIT_SECONDS, lambda *_: None, check_cancelled, read_only=True)
    if sandbox.status == 0:
        raise GuardMissing(
            f"this host cannot hide the held-out tests in {source}", hint="To see why, run: supervisor doctor"
        )


def overlaps_holdout(holdout: HoldoutSpec | None, path: bytes) -> bool:
    """Whether a path of the workspace would replace, join or redirect the held-out tests."""
    if holdout is None:
        return False
    to = os.fsencode(holdout.to)
    return path == to or path.startswith(to + b"/") or path in parent_folders(to)


def copy_holdout(holdout: HoldoutSpec, source: Path, copy: Path) -> None:
    """Copy the held-out tests into a copy of the workspace."""
    try:
        shutil.copytree(source, copy / holdout.to, ignore=shutil.ignore_patterns("__pycache__", ".git"))
    except OSError as error:
        raise Unusable(f"the held-out tests could not be copied: {error}") from None
