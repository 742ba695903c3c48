"""Three things that every part of a confinement asks about paths."""

import os
from collections.abc import Iterable
from pathlib import Path


def real(path: str | Path) -> Path:
    return Path(os.path.realpath(path))


def within(path: Path, folders: Iterable[Path]) -> bool:
    """As `is_relative_to`, which is too slow for the thousands of times that a launch asks."""
    return f"{path}/".startswith(tuple(str(folder).rstrip("/") + "/" for folder in folders))


def entries(folder: Path) -> list[os.DirEntry[str]]:
    try:
        return list(os.scandir(folder))
    except OSError:
        return []
