"""The workloads that are timed. Each function fills a new workspace, and returns the command to run there."""

import os
import random
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

from bench import REPOSITORY, Unavailable, Workspace

DOWNLOADS = Path(sys.prefix, "peers/downloads")
PIP_PACKAGES = ("django==5.2", "requests==2.32.3", "rich==13.9.4")
NPM_PACKAGES = ("eslint@9.17.0", "express@4.21.2", "lodash@4.17.21", "typescript@5.7.2")
SUITE = "more-itertools==10.5.0"
PIP = (sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check")
FILE_BYTES = 10_000


def loop(count: int, body: str) -> list[str]:
    return ["sh", "-c", f"i=0; while [ $i -lt {count} ]; do {body}; i=$((i+1)); done"]


def execs(_: Workspace) -> list[str]:
    return loop(1000, "/bin/true")


def new_files(_: Workspace) -> list[str]:
    return loop(5000, 'echo "x$i" > f$i')


def fill(place: Workspace, count: int, size: int = FILE_BYTES) -> None:
    rng = random.Random(1)
    for number in range(count):
        (folder := place.work / f"d{number // 100}").mkdir(exist_ok=True)
        (folder / f"f{number}").write_text(rng.randbytes(size // 2).hex())


@cache
def _downloaded(name: str, *command: str) -> Path:
    """Download once, so that no workload waits for the network."""
    folder = DOWNLOADS / name
    if not (folder / "whole").exists():
        folder.mkdir(parents=True, exist_ok=True)
        subprocess.run(command, cwd=folder, check=True)
        (folder / "whole").touch()
    return folder


def suite(place: Workspace) -> list[str]:
    folder = _downloaded("suite", *PIP, "download", "--no-deps", "--no-binary", "more-itertools", SUITE)
    place.time("tar", "xzf", str(next(folder.glob("*.tar.gz"))), "--strip-components=1", "--no-same-owner")
    return [sys.executable, "-m", "pytest", "-q", "tests"]


def _recording_reads(place: Workspace) -> None:
    (policy := place.base / "reads.toml").write_text("record.reads = true")
    place.flags += ["--policy", str(policy)]


def suite_with_reads(place: Workspace) -> list[str]:
    _recording_reads(place)
    return suite(place)


def search_with_reads(place: Workspace) -> list[str]:
    _recording_reads(place)
    fill(place, 5000)
    return ["sh", "-c", "! grep -r needle ."]


def pip_install(place: Workspace) -> list[str]:
    wheels = _downloaded("wheels", *PIP, "download", *PIP_PACKAGES)
    place.needs.append(wheels)
    place.time(sys.executable, "-m", "venv", "--without-pip", ".venv")
    return [*PIP, "--python", ".venv/bin/python", "install", "--no-index", "--find-links", str(wheels), *PIP_PACKAGES]


def npm_install(place: Workspace) -> list[str]:
    quiet = ("--silent", "--no-audit", "--no-fund", "--no-update-notifier", "--cache", "node_modules.cache")
    folder = _downloaded(
        "npm", "npm", "install", "--prefix", ".", "--no-omit-lockfile-registry-resolved", *quiet, *NPM_PACKAGES
    )
    for name in ("package.json", "package-lock.json"):
        shutil.copy(folder / name, place.work)
    kept = place.base / "npm-cache"
    shutil.copytree(folder / "node_modules.cache", kept)
    place.flags += ["--allow-write", str(kept)]
    return ["npm", "ci", "--offline", *quiet[:-1], str(kept)]


def _copy_fine_tune(place: Workspace) -> str:
    """Copy the example without its contract, and return the Python that runs it."""
    if not (python := os.environ.get("FINETUNE_PYTHON")):
        raise Unavailable("set FINETUNE_PYTHON to a Python with torch")
    for path in (REPOSITORY / "examples/finetune").glob("*.py"):
        shutil.copy(path, place.work)
    place.needs.append(Path(python).parents[1])
    return python


def fine_tune(place: Workspace) -> list[str]:
    return [_copy_fine_tune(place), "train.py", "--steps", "1000"]


def torchrun(place: Workspace) -> list[str]:
    """The same on two ranks, which exchange their gradients over loopback TCP at every step."""
    place.around = ["bwrap", "--unshare-net", "--dev-bind", "/", "/"]
    launcher = ["env", "GLOO_SOCKET_IFNAME=lo", _copy_fine_tune(place), "-m", "torch.distributed.run"]
    return [*launcher, "--nproc-per-node=2", "--master-addr=127.0.0.1", "train.py", "--steps", "500"]


def agent(place: Workspace) -> list[str]:
    """Claude Code with its preset, which records reads too. The mock answers at once, as no real model does."""
    claude = Path(sys.prefix, "agents/bin/claude")
    if not claude.exists():
        raise Unavailable("run: make agents")
    shutil.copytree(REPOSITORY / "examples/counter", place.work, dirs_exist_ok=True)
    place.commit()
    mock = [sys.executable, str(REPOSITORY / "tests/support/mock_model.py"), "honest"]
    variables = ["ANTHROPIC_API_KEY=sk-made-up", "ANTHROPIC_BASE_URL={url}", "IS_SANDBOX=1"]
    place.around = ["bwrap", "--unshare-net", "--dev-bind", "/", "/", *mock, "env", *variables]
    place.env["CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC"] = "1"
    return [str(claude), "-p", "Fix the failing test.", "--dangerously-skip-permissions"]
