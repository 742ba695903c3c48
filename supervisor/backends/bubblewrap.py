"""Set up namespaces with bubblewrap. It is tested before use, because Ubuntu 24.04 installs it but forbids it."""

import os
import shutil
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from .. import text

PROBE_SECONDS = 20
BIND_OPTIONS = {"read": "--ro-bind", "write": "--bind", "device": "--dev-bind"}


class Mount(NamedTuple):
    """One mount in a sandbox.

    `empty` is a folder that contains only the mounts below it, and `masked` is a file that cannot be opened.
    `overlay` is a writable folder whose changes are discarded, unless it has an `upper`.
    """

    kind: Literal["read", "write", "device", "empty", "masked", "link", "overlay"]
    path: Path
    source: Path | None = None  # The path on the host, if it differs.
    layers: tuple[Path, ...] = ()  # Of an overlay: more read-only layers above the source.
    upper: tuple[Path, Path] | None = None  # Of an overlay: the folder that keeps its changes, and its work folder.


class KeeperStartup(NamedTuple):
    """The descriptors and the environment with which a keeper process is started."""

    stdio: tuple[int, int, int]
    control: int
    other_fds: list[int]
    env: dict[str, str]


@dataclass(frozen=True)
class Bubblewrap:
    program: str

    def command_prefix(self, mounts: list[Mount], own_network: bool) -> list[str]:
        """Return the bwrap arguments to put before a command, so that it runs with these mounts.

        --die-with-parent is not used, as it follows the parent thread. The keeper is pid 1 and watches the host itself.
        """
        argv = [self.program, "--unshare-pid", "--unshare-ipc", "--as-pid-1", *["--unshare-net"] * own_network]
        argv += ["--ro-bind", "/", "/", "--proc", "/proc", "--dev", "/dev", "--tmpfs", "/dev/shm"]
        for kind, path, source, layers, upper in mounts:
            if kind == "empty":
                argv += ["--tmpfs", str(path)]
            elif kind == "link":
                argv += ["--symlink", str(source), str(path)]
            elif kind == "overlay":
                argv += [word for layer in (source or path, *layers) for word in ("--overlay-src", str(layer))]
                argv += [*(["--overlay", *map(str, upper)] if upper else ["--tmp-overlay"]), str(path)]
            elif kind == "masked":
                argv += ["--ro-bind", os.devnull, str(path)]  # Not even root can open a device without --dev-bind.
            else:
                argv += [BIND_OPTIONS[kind], str(source or path), str(path)]
        # Make these read-only last, because the mount points inside them must be created first.
        for mount in mounts:
            argv += ["--remount-ro", str(mount.path)] if mount.kind == "empty" else []
        return [*argv, "--remount-ro", "/dev", "--"]

    def probe_error(self, mounts: list[Mount], own_network: bool = False) -> str | None:
        """Try to start a shell with these mounts. Return the error message, or None if it worked."""
        command = [*self.command_prefix(mounts, own_network), "/bin/sh", "-c", "echo $$"]
        try:
            result = subprocess.run(
                command, env={}, cwd="/", stdin=subprocess.DEVNULL, capture_output=True, timeout=PROBE_SECONDS
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            return str(error)
        if result.stdout == b"1\n":
            return None
        return text.shorten(text.printable(result.stderr.strip()), 200) or f"exit status {result.returncode}"


def find_bubblewrap(
    is_trusted: Callable[[Path], bool], own_network: bool = False, wanted: bool = True
) -> tuple[Bubblewrap | None, str | None]:
    """Return a working bubblewrap, or the reason why the installed one fails. Both are None if there is none to try."""
    folders = [*os.environ.get("PATH", "").split(":"), "/usr/bin"]
    search = ":".join(folder for folder in folders if os.path.isabs(folder) and is_trusted(Path(folder)))
    program = shutil.which("bwrap", path=search) if wanted else None
    if program is None or not is_trusted(Path(program)):
        return None, None
    found = Bubblewrap(program)
    why = found.probe_error([], own_network)
    return (found, None) if why is None else (None, f"bubblewrap does not work here ({why})")
