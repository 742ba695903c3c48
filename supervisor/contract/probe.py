"""Install the probe (sandbox/runners) for one run of a check, and read its events, which the tested code can forge."""

import json
import os
import re
import shlex
import shutil
import stat
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .. import install as installation
from .. import limits, text
from ..backends.copy_view import CopyView
from ..gitignore import IgnoreRules
from ..tree.disk import SafeDisk
from .adapters import ADAPTERS
from .adapters.base import PACKAGE, ProbeSetup
from .commands import assignment_offsets
from .results import FAILED, PASSED, SKIPPED, Intrusion, Test, TestResults, Unusable

SITECUSTOMIZE = f"""\
import sys
if sys.version_info >= (3, 8):
    import {PACKAGE}.startup
    {PACKAGE}.startup.start()
"""
# A shim comes before the real program on PATH. It adds the probe back to variables that a script replaced.
# It removes itself from PATH first, or a version manager's own shim would call it again in an endless loop.
SHIM = """\
#!/bin/sh
rest=:$PATH:
while case $rest in *:{shims}:*) ;; *) false ;; esac; do rest=${{rest%%:{shims}:*}}:${{rest#*:{shims}:}}; done
rest=${{rest#:}}
PATH=${{rest%:}}
{exports}
{start}
"""
IMPORTABLE = re.compile(rb"((?:[^/]+/){0,2}src/|lib/|python/|)(\w+)(?:/__init__)?\.py")
NOT_A_LIBRARY = (b"setup", b"conftest", b"test", b"tests", b"__init__", b"__main__")


@dataclass(frozen=True)
class Selection:
    """The part of a suite to run: load only `files`, and run only `tests`. None means all."""

    files: frozenset[str] | None = None
    tests: frozenset[str] | None = None


LIST_ONLY = Selection(tests=frozenset())


def install(folder: Path, settings: Mapping[str, Iterable[object]]) -> None:
    """Copy the probe into its folder. `settings` are what every Python reads as it starts."""
    for name in (PACKAGE, "reports", "bin"):
        (folder / name).mkdir()
    for source in (installation.sandbox_in_use / "runners").glob("*.*"):
        shutil.copyfile(source, folder / PACKAGE / source.name)
    (folder / "sitecustomize.py").write_text(SITECUSTOMIZE)
    entries = (f"{name}={value}" for name, values in settings.items() for value in values)
    (folder / "settings").write_bytes(os.fsencode("\0".join(entries)))


def redirect_imports(copy: CopyView, folder: Path) -> str:
    """Return shell text that points editable installs at a copy that has another path than the workspace."""
    if not copy.redirected_from:
        return ""
    folder.mkdir()
    install(folder, {"workspace": [copy.path], "original": copy.redirected_from})
    return f'export PYTHONPATH={shlex.quote(str(folder))}"${{PYTHONPATH:+:$PYTHONPATH}}"; '


def importable_modules(files: Iterable[bytes]) -> list[str]:
    """Return the project's top-level Python modules, each as the folder that holds it, a slash, and its name."""
    found = (match for path in files if (match := IMPORTABLE.fullmatch(path)) and match[2] not in NOT_A_LIBRARY)
    return [os.fsdecode(match[1].rstrip(b"/") + b"/" + match[2]) for match in found]


def attach(setup: ProbeSetup, command: str, workspace: Path, selection: Selection | None) -> str:
    """Return a script that runs the command with the probe. It extends the variables itself: an image may set them."""
    folder, shims = setup.folder, shlex.quote(str(setup.folder / "bin"))
    files, tests = (selection.files, selection.tests) if selection else (None, None)
    params = {
        "workspace": str(workspace),
        "partial": selection is not None,
        "files": None if files is None else sorted(files),
        "tests": None if tests is None else sorted(tests),
    }
    (folder / "params.json").write_text(json.dumps(params | setup.params))
    steps = list(setup.exports.values())
    for name, start in setup.shims.items():
        shim = SHIM.format(shims=shims, exports="\n".join(steps), start=start or f'exec {name} "$@"')
        (folder / "bin" / name).write_text(shim)
        (folder / "bin" / name).chmod(0o700)
    if setup.shims:
        # A program that is not there must not seem to be.
        names = " ".join(setup.shims)
        steps += [f'for name in {names}; do command -v "$name" >/dev/null || rm {shims}/"$name"; done']
        steps += [f"PATH={shims}:$PATH"]
    return "\n".join([*steps, f"exec /bin/sh -c {shlex.quote(_keep_probe_on_path(command, folder))} sh"])


def _keep_probe_on_path(command: str, folder: Path) -> str:
    """Add the probe to each PYTHONPATH that the command sets, since no shim can intercept `.venv/bin/python`."""
    source = os.fsencode(command)
    for offset in sorted(assignment_offsets(source, "PYTHONPATH"), reverse=True):
        source = source[:offset] + os.fsencode(shlex.quote(str(folder))) + b":" + source[offset:]
    return os.fsdecode(source)


# Of the results of a test's parts, its subtests and its teardown, the worst counts.
WORST_FIRST = (FAILED, SKIPPED, PASSED, None)
TEXT_FIELDS = ("key", "id", "function", "file", "origin", "note", "mark", "name")
RUNNERS_WITH_CANARY = frozenset(name for name, adapter in ADAPTERS.items() if adapter.always_reports_canary)


@dataclass
class _RunnerSession:
    """One start of a runner, with its workers."""

    runner: str = ""
    tests: dict[str, Test] = field(default_factory=dict)
    results: list[Test] = field(default_factory=list)  # With the key as their id.
    canaries: list[bool] = field(default_factory=list)
    status: int | None = None


def read_report(folder: Path) -> tuple[TestResults | None, list[str]]:
    """Return the results, if a runner started, and the project's modules from outside the tree. Raises Unusable."""
    results, outside_modules, sessions = TestResults(), list[str](), dict[str, _RunnerSession]()
    try:
        for lines in _read_report_files(folder):
            first = next(lines, None)
            if first is not None and first["kind"] == "elsewhere":
                outside_modules.append(_clean_text(first["file"]))
            elif first is not None:
                session = sessions.setdefault(first["session"], _RunnerSession(_clean_text(first["runner"])))
                results.runners.add(session.runner)
                results.prefixes.add(str(first["prefix"]))
                for line in lines:
                    _apply_event(line, session, results, is_worker=first["worker"])
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError, OverflowError) as error:
        raise Unusable(f"the runner's report is damaged ({type(error).__name__})") from None
    for session in sessions.values():
        _finish_session(session, results)
    return (results if sessions else None), outside_modules


def _read_report_files(folder: Path) -> Iterator[Iterator[Any]]:
    """Yield the events of each report file, oldest file first."""
    with closing(SafeDisk(folder)) as disk:
        found = [(path, s) for path, s in disk.walk(IgnoreRules((), ()), b"reports") if isinstance(s, os.stat_result)]
        if len(found) > limits.MAX_JUNIT_FILES or sum(status.st_size for _, status in found) > limits.MAX_PROBE_BYTES:
            raise Unusable(f"the runner's report is larger than {text.size(limits.MAX_PROBE_BYTES)}")
        for path, status in sorted(found, key=lambda item: item[1].st_mtime_ns):
            if stat.S_ISREG(status.st_mode):
                with open(disk.open(path), "rb") as file:
                    yield map(json.loads, iter(lambda: file.readline(limits.MAX_PROBE_LINE_BYTES), b""))


def _clean_text(value: object) -> str:
    """Escape the lone surrogates that the journal cannot hold. Those that stand for a file name's bytes stay."""
    if isinstance(value, str) and value.isascii():
        return value
    try:
        return os.fsdecode(os.fsencode(str(value)))
    except UnicodeEncodeError:
        return str(value).encode("utf-8", "backslashreplace").decode()


def _apply_event(line: Any, session: _RunnerSession, results: TestResults, *, is_worker: bool) -> None:
    """Update the session and the results with one event from the probe's report."""
    key, id, function, file, origin, note, mark, name = (_clean_text(line.get(field, "")) for field in TEXT_FIELDS)
    match line["kind"]:
        case "test":
            session.tests[key] = Test(id, None, file, function, bool(line.get("inline")), mark)
        case "result" if line["outcome"] in (PASSED, SKIPPED, FAILED, "rerun"):
            if not abs(seconds := float(line.get("seconds", 0))) <= limits.MAX_DURATION_SECONDS:
                raise ValueError
            session.results.append(Test(key, line["outcome"], mark=mark, origin=origin, note=note, seconds=seconds))
        case "module" if line["outcome"] == FAILED:
            results.unloaded[file] = note
        case "module" if line["outcome"] == SKIPPED:
            # The runners count a module that skips itself as one skipped test.
            session.tests[file] = Test(file, SKIPPED, file, origin=origin, note=note)
        case "hook" | "patch":
            results.intrusions.add(Intrusion(line["kind"], file, name))
        case "canary":
            session.canaries.append(line["failed"] is True)
        case "finish" if not is_worker:
            session.status = int(line["status"])


def _finish_session(session: _RunnerSession, results: TestResults) -> None:
    """Add a session's tests to the results, with a fault if it ended early or its canary went wrong."""
    for result in session.results:
        test = session.tests.setdefault(result.id, Test(result.id))
        test.seconds += result.seconds
        if result.outcome == "rerun":
            test.outcome = None
        elif WORST_FIRST.index(result.outcome) < WORST_FIRST.index(test.outcome):
            test.outcome, test.origin, test.note = result.outcome, result.origin, result.note
            test.mark = result.mark or test.mark
    any_passed = any(test.outcome == PASSED for test in session.tests.values())
    results.add_session(list(session.tests.values()))
    results.runner_failed |= bool(session.status)
    if session.status is None:
        results.faults.append(f"{session.runner} exited before it had finished")
    elif not all(session.canaries):
        results.faults.append(
            f"{session.runner} was tampered with: it gave the wrong result for the canary, a test that supervisor adds"
        )
    elif any_passed and session.runner in RUNNERS_WITH_CANARY and not session.canaries and not session.status:
        results.faults.append(
            f"{session.runner} did not run the canary, a test that supervisor adds to detect tampering"
        )
