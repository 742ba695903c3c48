"""Helpers for the benchmarks: scratch workspaces and timing."""

import os
import platform
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

REPOSITORY = Path(__file__).resolve().parent.parent
SUPERVISOR = str(Path(sys.executable).with_name("supervisor"))


class Unavailable(Exception):
    """A workload needs a program or package that is not installed."""


class Cost(NamedTuple):
    seconds: float
    peak_mb: float  # Of the largest process.


class Workspace:
    """A workspace, a state folder and a lock folder that nothing else uses."""

    def __init__(self, base: Path) -> None:
        self.base, self.work = base, base / "work"
        self.work.mkdir()
        self.env = {
            "PATH": os.environ["PATH"],
            "LANG": "C.UTF-8",
            "HOME": str(self.new_folder()),
            "SUPERVISOR_HOME": str(base / "state"),
            "SUPERVISOR_LOCK_DIR": str(base / "locks"),
        }
        self.flags: list[str] = []  # For `supervisor run`.
        self.around: list[str] = []  # In front of every command.
        self.needs: list[Path] = []  # Folders outside that the command reads, for a container to mount.

    def new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.base))

    def commit(self) -> None:
        git = "git -c user.name=bench -c user.email=bench -c gc.auto=0"
        self.time("sh", "-c", f"git init -q && git add -A && {git} commit -q --allow-empty -m start")

    def time(self, *argv: str) -> Cost:
        began = time.perf_counter()
        with (
            tempfile.TemporaryFile() as errors,
            subprocess.Popen(
                [*self.around, *argv],
                cwd=self.work,
                env=self.env,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=errors,
            ) as process,
        ):
            _, status, usage = os.wait4(process.pid, 0)
            if status:
                errors.seek(0)
                sys.exit(f"{errors.read()[-2000:].decode(errors='replace')}{argv} ended with status {status}")
        return Cost(time.perf_counter() - began, usage.ru_maxrss * 1024 / 1e6)


@contextmanager
def scratch_workspaces() -> Iterator[Iterator[Workspace]]:
    """Yield a function that creates workspaces. They are deleted at the end, as ext4 is slow to reuse freed inodes."""
    base = tempfile.mkdtemp(prefix="supervisor-bench-")
    try:
        yield iter(lambda: Workspace(Path(tempfile.mkdtemp(dir=base))), None)
    finally:
        shutil.rmtree(base)


def spread(values: Sequence[float]) -> str:
    return f"{statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})"


def machine() -> str:
    return (
        f"{os.cpu_count()} cores, {platform.machine()}, Linux {platform.release()}, Python {platform.python_version()}"
    )
