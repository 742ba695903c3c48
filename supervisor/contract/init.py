"""Detect how a project is tested or trained, and write the supervisor.toml that `supervisor init` proposes."""

import json
import os
import re
import shlex
import shutil
import stat
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from ..fs import scan_folder
from ..gitignore import IgnoreRules
from ..tree.disk import SafeDisk
from . import results
from .commands import parse_package_json
from .training import TrainingJob, find_training_job

MAX_PATHS = 50_000
MAX_TEST_FILES = 200
LOCK_FILES = {"pnpm": "pnpm-lock.yaml", "yarn": "yarn.lock"}
COUNTED = "Each test is counted."
TOML_HEADER = """\
# What "done" means in this project. `supervisor run -- AGENT` reads this file, and the agent may not change it.

[contract]
# protect = ["tests/"]              # may not be created, changed or removed
# scope = ["src/", "tests/"]        # nothing else may change
# artifacts = ["out/model.pt"]      # the agent must write these
"""
TOML_CHECK_OPTIONS = """\
# timeout = "20m"
# must_fail_before = true           # the check has to fail on the starting tree
# allow_edited = ["tests/"]         # where the task is to change tests
# allow_removed = []                # or to remove some
# allow_already_failing = true      # tests that failed at the start need not be fixed
# min_tests = 10
"""
TOML_FOOTER = """
# [[contract.metric]]               # a figure that the agent's job must write
# file = "out/metrics.json"
# key = "eval.accuracy"
# min = 0.9
"""
# Commented out: a sweep gives each job a folder of its own, and an agent that edits the project trains nothing.
TOML_TRAINING = """\
# What "done" means for a training job of this project, which uses {library}. `supervisor run` reads this file.
# Each job of a sweep can name its own metric instead, with --metric FILE:KEY. `supervisor compare` ranks them.

[contract]
# artifacts = ["out/*.safetensors"] # the job must write these
# protect = ["data/"]               # may not be created, changed or removed

# {remark}
# [[contract.metric]]
# file = {file}
# key = {key}
# max = 2.0                         # min and max are optional; NaN always fails

[limits]
# timeout = "8h"
"""


class Proposal(NamedTuple):
    """A proposed check. `ignore` is a pattern for the files that the check writes."""

    name: str
    run: str
    remark: str
    ignore: str | None = None


def propose_checks(root: Path, *, trains: bool = False) -> list[Proposal]:
    """Return a check for each kind of project found in `root`: Python, npm, cargo or Go."""
    with closing(SafeDisk(root)) as disk:
        checks = list(_propose_python(disk, needs_tests=trains))
        if _any_exists(disk, "package.json"):
            checks.append(_propose_npm(disk))
        if _any_exists(disk, "Cargo.toml"):
            is_workspace = "[workspace]" in results.read_text(disk, b"Cargo.toml")
            checks.append(Proposal("cargo", "cargo test" + " --workspace" * is_workspace, COUNTED, "/target/"))
        if _any_exists(disk, "go.mod"):
            checks.append(Proposal("go", "go test ./...", COUNTED))
    return checks


def propose_training_job(root: Path) -> TrainingJob | None:
    """Return the job that trains a model, if the project in `root` has one."""
    with closing(SafeDisk(root)) as disk:
        return find_training_job(disk, _list_files(disk), _find_python(disk)[0].split())


def as_toml(proposals: list[Proposal], job: TrainingJob | None = None) -> str:
    """Return the text of a commented supervisor.toml with the proposed checks."""
    parts = [TOML_HEADER]
    if job:
        quoted = {"file": json.dumps(job.file), "key": json.dumps(job.key)}
        parts = [TOML_TRAINING.format(library=job.library, remark=job.remark, **quoted)]
    for check in proposals:
        parts.append(f'\n# {check.remark}\n[[contract.check]]\nname = "{check.name}"\nrun = {json.dumps(check.run)}\n')
        parts.append(TOML_CHECK_OPTIONS)
    if not proposals and not job:
        parts.append('\n# [[contract.check]]\n# name = "tests"\n# run = "make test"\n')
    parts.append("" if job else TOML_FOOTER)
    if ignored := [check.ignore for check in proposals if check.ignore]:
        parts.append(f"\n[record]\nignore = {json.dumps(list(dict.fromkeys(ignored)))}  # what the checks write\n")
    return "".join(parts)


def _any_exists(disk: SafeDisk, *names: str) -> bool:
    return any(os.path.lexists(disk.root / name) for name in names)


def _list_files(disk: SafeDisk) -> list[bytes]:
    # A data set may have more files than are looked at, so the root's own are listed first.
    top = [os.fsencode(entry.name) for entry in scan_folder(disk.root) if entry.is_file(follow_symlinks=False)]
    walk = islice(disk.walk(IgnoreRules(["/target/", "/build/"], ()), at_start=True), MAX_PATHS)
    files = (path for path, status in walk if isinstance(status, os.stat_result) and stat.S_ISREG(status.st_mode))
    return sorted({*top, *files})


def _find_python(disk: SafeDisk) -> tuple[str, bool]:
    """Return the command of the project's own Python, and whether it has pytest."""
    if environment := next((name for name in (".venv", "venv") if _any_exists(disk, f"{name}/bin/python")), None):
        return f"{environment}/bin/python", _any_exists(disk, f"{environment}/bin/pytest")
    if _any_exists(disk, "uv.lock") and shutil.which("uv"):
        return "uv run python", 'name = "pytest"' in results.read_text(disk, b"uv.lock")
    return "python3", shutil.which("pytest") is not None


def _propose_python(disk: SafeDisk, *, needs_tests: bool) -> Iterator[Proposal]:
    """Propose pytest or unittest for a Python project. With `needs_tests`, only if it has some already."""
    paths = _list_files(disk)
    tests = [path for path in paths if re.search(rb"(?:^|/)(?:test[^/]*|[^/]*_test)\.py\Z", path)]
    if not tests and not _any_exists(disk, "pyproject.toml", "setup.py", "setup.cfg", "pytest.ini"):
        return
    python, has_pytest = _find_python(disk)
    is_in_src = any(re.fullmatch(rb"src/[^/]+(?:/__init__)?\.py", path) for path in paths)
    prefix = "PYTHONPATH=src " if is_in_src else ""

    sources = [results.read_text(disk, path) for path in tests[:MAX_TEST_FILES]]
    # In a training project, test.py usually scores the model.
    if needs_tests and not any(re.search(r"^\s*(?:async )?def test_\w", source, re.MULTILINE) for source in sources):
        return
    needs_pytest = _any_exists(disk, "pytest.ini", "conftest.py", "tests/conftest.py") or any(
        re.search(r"^(?:async )?def test|^\s*(?:import|from) pytest", source, re.MULTILINE) for source in sources
    )
    if not needs_pytest and any("unittest" in source for source in sources):
        folder = os.path.commonpath([os.path.dirname(path) for path in tests])
        in_packages = all(os.path.dirname(path) + b"/__init__.py" in paths for path in tests if b"/" in path)
        if in_packages or re.fullmatch(rb"[\w/.-]+", folder) or not has_pytest:
            where = "" if in_packages or not folder else f" -s {shlex.quote(os.fsdecode(folder))}"
            yield Proposal("unittest", f"{prefix}{python} -m unittest discover{where}", COUNTED)
            return
    # `python -m pytest` can import from the project's root, but the pytest on PATH may belong to another Python.
    same_python = Path(shutil.which("pytest") or "/").parent == Path(shutil.which("python3") or "/").parent
    if python == "python3" and has_pytest and not same_python:
        run = f"PYTHONPATH={'src:.' if is_in_src else '.'} pytest -q"
    else:
        run = f"{prefix}{python} -m pytest -q"
    yield Proposal("pytest", run, COUNTED + ("" if has_pytest else " Install pytest first."))


def _propose_npm(disk: SafeDisk) -> Proposal:
    scripts = parse_package_json(results.read_text(disk, b"package.json").encode()).get("scripts")
    script = str(scripts.get("test", "")) if isinstance(scripts, dict) else ""
    manager = next((name for name, lock in LOCK_FILES.items() if _any_exists(disk, lock) and shutil.which(name)), "npm")
    run = f"{manager} test" if script.strip() and "no test specified" not in script else "node --test"
    return Proposal("npm", run, "Each test of jest, vitest, mocha or node:test is counted.")
