"""Install the tools that supervisor is compared with, and build the command prefix for each."""

import io
import json
import os
import shlex
import shutil
import subprocess
import sys
import tarfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from bench import REPOSITORY, SUPERVISOR, Workspace

FOLDER = Path(sys.prefix, "peers")
FROM_PYPI = ("nono-py~=0.16", "in-toto~=3.1", "reprozip~=1.3")
FROM_NPM = "@anthropic-ai/sandbox-runtime"
FROM_DEBIAN = {"strace": "strace", "git": "git", "bwrap": "bubblewrap", "socat": "socat", "rg": "ripgrep"}
NONO = """
import os, sys, nono_py as nono
snapshots = nono.SnapshotManager(sys.argv[1], [os.getcwd()])
snapshots.create_baseline()
allowed = nono.CapabilitySet()
allowed.allow_path("/", nono.AccessMode.READ)
for path in (os.getcwd(), "/dev", "/tmp"):
    allowed.allow_path(path, nono.AccessMode.READ_WRITE)
done = nono.sandboxed_exec(allowed, sys.argv[2:], cwd=os.getcwd(), env=[("PATH", os.environ["PATH"])])
snapshots.create_incremental()
sys.exit(done.exit_code)
"""

Wrap = Callable[[Workspace, list[str]], list[str]]


def install() -> None:
    if missing := [package for program, package in FROM_DEBIAN.items() if not shutil.which(program)]:
        sys.exit(f"install these first: apt-get install {' '.join(missing)}")
    if not (FOLDER / "key.pem").exists():
        for command in (
            [sys.executable, "-m", "venv", FOLDER],
            [FOLDER / "bin/pip", "install", "--quiet", "--disable-pip-version-check", *FROM_PYPI],
            ["npm", "install", "--silent", "--prefix", FOLDER, FROM_NPM],
            ["openssl", "genpkey", "-algorithm", "ed25519", "-out", FOLDER / "key.pem"],
        ):
            subprocess.run(command, check=True)


def bare(_: Workspace, argv: list[str]) -> list[str]:
    return argv


def supervisor(place: Workspace, argv: list[str]) -> list[str]:
    return [SUPERVISOR, "run", *place.flags, "--", *argv]


def with_listener(place: Workspace, argv: list[str]) -> list[str]:
    return ["env", "SUPERVISOR_LANDLOCK_ABI=4", *supervisor(place, argv)]


@contextmanager
def in_docker() -> Iterator[Wrap]:
    """Start an engine with an image of links into /usr. The host's is mounted, so the programs are those run bare."""
    sys.path.insert(0, str(REPOSITORY / "tests"))
    from support.docker_engine import Engine

    layer = io.BytesIO()
    with tarfile.open(fileobj=layer, mode="w") as tar:
        for path in filter(os.path.islink, ("/bin", "/lib", "/lib64", "/sbin")):
            tar.add(path)
    with Engine() as engine:
        engine.api.import_image_from_data(layer.getvalue(), "host-programs")

        def wrap(place: Workspace, argv: list[str]) -> list[str]:
            shown = sorted({"/usr", sys.prefix, sys.base_prefix, *map(str, place.needs)})
            flags = ["--image", "host-programs", *(f"--allow-read={path}" for path in shown), *place.flags]
            return ["env", f"DOCKER_HOST={engine.address}", SUPERVISOR, "run", *flags, "--", *argv]

        yield wrap


def sandbox_runtime(place: Workspace, argv: list[str]) -> list[str]:
    files = {"denyRead": [], "allowWrite": [".", "/tmp"], "denyWrite": []}
    settings = place.base / "srt.json"
    settings.write_text(json.dumps({"network": {"allowedDomains": [], "deniedDomains": []}, "filesystem": files}))
    return [str(FOLDER / "node_modules/.bin/srt"), "--settings", str(settings), "-c", shlex.join(argv)]


def nono(place: Workspace, argv: list[str]) -> list[str]:
    return [str(FOLDER / "bin/python"), "-c", NONO, str(place.new_folder()), *argv]


def in_toto(place: Workspace, argv: list[str]) -> list[str]:
    flags = ["-n", "step", "--signing-key", FOLDER / "key.pem", "-d", place.new_folder(), "--run-timeout", "3600"]
    return [*map(str, (FOLDER / "bin/in-toto-run", *flags)), "-m", ".", "-p", ".", "--", *argv]


def reprozip(place: Workspace, argv: list[str]) -> list[str]:
    flags = ["--dont-identify-packages", "--dont-find-inputs-outputs", "--overwrite", "-d", str(place.new_folder())]
    return ["env", "REPROZIP_USAGE_STATS=off", str(FOLDER / "bin/reprozip"), "trace", *flags, *argv]


def strace(place: Workspace, argv: list[str]) -> list[str]:
    return ["strace", "-f", "--seccomp-bpf", "-y", "-e", "trace=%process,%file", "-o", str(place.base / "log"), *argv]


PEERS: dict[str, Wrap] = {
    "sandbox-runtime": sandbox_runtime,
    "nono-py": nono,
    "in-toto": in_toto,
    "reprozip": reprozip,
    "strace": strace,
}
