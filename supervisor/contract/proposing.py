"""Looking at a project, and proposing the supervisor.toml that checks it."""

import json
import os
import re
import shutil
import stat
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from ..tree.disk import Disk
from ..tree.ignoring import Ignoring
from . import files

MOST_PATHS = 50_000
MOST_TEST_FILES = 200
REPORT = "test-report.xml"
NODE_REPORTERS = (
    "--test-reporter=spec --test-reporter-destination=stdout "
    f"--test-reporter=junit --test-reporter-destination={REPORT}"
)
HEAD = """\
# What "done" means in this project. `supervisor run -- AGENT` reads this file, and the agent may not change it.

[contract]
# protect = ["tests/"]              # may not be created, changed or removed
# scope = ["src/", "tests/"]        # nothing else may change
# artifacts = ["out/model.pt"]      # the agent must write these
"""
OPTIONS = """\
# timeout = "20m"
# must_fail_before = true           # the check has to fail on the starting tree
"""
COUNTED_OPTIONS = """\
# allow_edited = ["tests/"]         # where the task is to change tests
# allow_removed = []                # or to remove some
# min_tests = 10
"""
TAIL = """
# [[contract.metric]]               # a figure that the agent's job must write
# file = "out/metrics.json"
# key = "eval.accuracy"
# min = 0.9
"""


class Proposal(NamedTuple):
    name: str
    run: str
    remark: str
    junit: str | None = None
    ignore: str | None = None
    counted: bool = True


def propose(root: Path) -> list[Proposal]:
    with closing(Disk(root)) as disk:
        return [proposal for kind in (_python, _npm, _cargo, _go) for proposal in kind(disk)]


def as_toml(proposals: list[Proposal]) -> str:
    parts = [HEAD]
    for found in proposals:
        parts.append(f'\n# {found.remark}\n[[contract.check]]\nname = "{found.name}"\nrun = {json.dumps(found.run)}\n')
        parts += [f'junit = "{found.junit}"\n' if found.junit else "", OPTIONS, COUNTED_OPTIONS * found.counted]
    if not proposals:
        parts.append('\n# [[contract.check]]\n# name = "tests"\n# run = "make test"\n')
    parts.append(TAIL)
    if ignored := [found.ignore for found in proposals if found.ignore]:
        parts.append(f"\n[record]\nignore = {json.dumps(list(dict.fromkeys(ignored)))}  # what the checks write\n")
    return "".join(parts)


def _has(disk: Disk, *names: str) -> bool:
    return any(os.path.lexists(disk.root / name) for name in names)


def _python(disk: Disk) -> Iterator[Proposal]:
    walk = islice(disk.walk(Ignoring(["/target/", "/build/"], ()), at_start=True), MOST_PATHS)
    paths = sorted(path for path, s in walk if isinstance(s, os.stat_result) and stat.S_ISREG(s.st_mode))
    tests = [path for path in paths if re.search(rb"(?:^|/)(?:test[^/]*|[^/]*_test)\.py\Z", path)]
    if not tests and not _has(disk, "pyproject.toml", "setup.py", "setup.cfg", "pytest.ini"):
        return
    python, has_pytest = "python3", shutil.which("pytest") is not None
    if environment := next((name for name in (".venv", "venv") if _has(disk, f"{name}/bin/python")), None):
        python, has_pytest = f"{environment}/bin/python", _has(disk, f"{environment}/bin/pytest")
    elif _has(disk, "uv.lock") and shutil.which("uv"):
        python, has_pytest = "uv run python", 'name = "pytest"' in files.source(disk, b"uv.lock")
    is_in_src = any(re.fullmatch(rb"src/[^/]+(?:/__init__)?\.py", path) for path in paths)
    prefix = "PYTHONPATH=src " if is_in_src else ""

    sources = [files.source(disk, path) for path in tests[:MOST_TEST_FILES]]
    needs_pytest = _has(disk, "pytest.ini", "conftest.py", "tests/conftest.py") or any(
        re.search(r"^(?:async )?def test|^\s*(?:import|from) pytest", source, re.MULTILINE) for source in sources
    )
    if not needs_pytest and any("unittest" in source for source in sources):
        folder = os.path.commonpath([os.path.dirname(path) for path in tests])
        in_packages = all(os.path.dirname(path) + b"/__init__.py" in paths for path in tests if b"/" in path)
        if in_packages or re.fullmatch(rb"[\w/.-]+", folder) or not has_pytest:
            where = "" if in_packages or not folder else f" -s {os.fsdecode(folder)}"
            yield Proposal("unittest", f"{prefix}{python} -m unittest discover{where}", "Each test is counted.")
            return
    # As a module it can import from the project's root. The program on PATH may belong to another Python.
    beside = Path(shutil.which("pytest") or "/").parent == Path(shutil.which("python3") or "/").parent
    if python == "python3" and has_pytest and not beside:
        run = f"PYTHONPATH={'src:.' if is_in_src else '.'} pytest -q"
    else:
        run = f"{prefix}{python} -m pytest -q"
    yield Proposal("pytest", run, "Each test is counted." + ("" if has_pytest else " Install pytest first."))


def _npm(disk: Disk) -> Iterator[Proposal]:
    if not _has(disk, "package.json"):
        return
    try:
        package: Any = json.loads(files.source(disk, b"package.json"))
        script = str(package.get("scripts", {}).get("test", "")).strip()
        uses = {*package.get("devDependencies", ()), *package.get("dependencies", ())}
    except (ValueError, AttributeError, TypeError, RecursionError):
        script, uses = "", set()
    simple = not re.search(r"[;&|]", script)
    run = None
    if not script or "no test specified" in script:
        run = f"node --test {NODE_REPORTERS}"
    elif simple and re.match(r"node\b.* --test(?: |$)", script) and "--test-reporter" not in script:
        run = re.sub(r" --test(?= |$)", f" --test {NODE_REPORTERS}", script, count=1)
    elif simple and re.search(r"\bvitest\b", script):
        run = f"npm test -- --run --reporter=default --reporter=junit --outputFile.junit={REPORT}"
    elif simple and re.search(r"\bjest\b", script) and "jest-junit" in uses:
        run = f"JEST_JUNIT_OUTPUT_FILE={REPORT} npm test -- --reporters=default --reporters=jest-junit"
    elif simple and re.search(r"\bmocha\b", script):
        run = f"npm test -- --reporter xunit --reporter-option output={REPORT}"
    if run:
        yield Proposal("npm", run, "Tests are counted from the report.", f"/{REPORT}", f"/{REPORT}")
    else:
        remark = 'Judged by its exit status. To count tests, have it write JUnit XML and add junit = "FILE".'
        yield Proposal("npm", "npm test", remark, counted=False)


def _cargo(disk: Disk) -> Iterator[Proposal]:
    if not _has(disk, "Cargo.toml"):
        return
    report = re.search(
        r'^\[profile\.([\w-]+)\.junit\][^\[]*?^path *= *"([\w.-]+)"', files.source(disk, b".config/nextest.toml"), re.M
    )
    if report and shutil.which("cargo-nextest"):
        run, junit = (
            f"cargo nextest run --no-fail-fast --profile {report[1]}",
            f"target/nextest/{report[1]}/{report[2]}",
        )
        yield Proposal("cargo", run, "Tests are counted from the report.", junit, "/target/")
    else:
        remark = "Judged by its exit status. To count tests, use cargo-nextest's JUnit report."
        yield Proposal("cargo", "cargo test", remark, ignore="/target/", counted=False)


def _go(disk: Disk) -> Iterator[Proposal]:
    if not _has(disk, "go.mod"):
        return
    cache = "GOCACHE=$TMPDIR/go"  # A check's own, so that no result in it is the agent's.
    if shutil.which("gotestsum"):
        run = f"{cache} gotestsum --junitfile {REPORT} ./..."
        yield Proposal("go", run, "Tests are counted from the report.", f"/{REPORT}", f"/{REPORT}")
    else:
        remark = "Judged by its exit status. To count tests, use gotestsum's --junitfile."
        yield Proposal("go", f"{cache} go test ./...", remark, counted=False)
