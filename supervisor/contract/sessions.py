"""Reading what the probe wrote. The code under test could have written it too, so nothing in it is taken on trust."""

import json
import os
import stat
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .. import maxima, text
from ..tree.disk import Disk
from ..tree.ignoring import Ignoring
from .tally import FAILED, PASSED, SKIPPED, Meddling, Tally, Test, Unusable

# Of the results of a test's parts, its subtests and its teardown, the worst counts.
WORST_FIRST = (FAILED, SKIPPED, PASSED, None)


@dataclass
class _Session:
    """One start of a runner, with its workers."""

    runner: str = ""
    tests: dict[str, Test] = field(default_factory=dict)
    results: list[tuple[str, str, str, str]] = field(default_factory=list)
    canaries: list[bool] = field(default_factory=list)
    finished: bool = False


def read(folder: Path, *, collect: bool) -> Tally | None:
    """None if no runner started."""
    tally, sessions = Tally(), dict[str, _Session]()
    try:
        for lines in _reports(folder):
            _take(lines, sessions, tally)
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise Unusable(f"the runner's report is damaged ({type(error).__name__})") from None
    for session in sessions.values():
        _conclude(session, tally, collect)
    tally.unimported = sorted(set(tally.unimported))
    return tally if sessions else None


def _reports(folder: Path) -> Iterator[Iterator[Any]]:
    with closing(Disk(folder)) as disk:
        found = [(path, s) for path, s in disk.walk(Ignoring((), ()), b"reports") if isinstance(s, os.stat_result)]
        if len(found) > maxima.JUNIT_FILES or sum(status.st_size for _, status in found) > maxima.PROBE_BYTES:
            raise Unusable(f"the runner's report is larger than {text.size(maxima.PROBE_BYTES)}")
        for path, status in sorted(found, key=lambda item: item[1].st_mtime_ns):
            if stat.S_ISREG(status.st_mode):
                with open(disk.open(path), "rb") as file:
                    yield map(json.loads, iter(lambda: file.readline(maxima.PROBE_LINE_BYTES), b""))


def _text(value: object) -> str:
    """With no lone surrogate but those that stand for a name's bytes: the journal could not hold it."""
    try:
        return os.fsdecode(os.fsencode(str(value)))
    except UnicodeEncodeError:
        return str(value).encode("utf-8", "backslashreplace").decode()


def _take(lines: Iterator[Any], sessions: dict[str, _Session], tally: Tally) -> None:
    if (start := next(lines, None)) is None:
        return
    session = sessions.setdefault(start["session"], _Session(_text(start["runner"])))
    tally.runners.add(session.runner)
    tally.prefixes.add(str(start["prefix"]))
    for line in lines:
        said = {key: _text(line[key]) if key in line else "" for key in ("key", "id", "file", "origin", "note")}
        match line["kind"]:
            case "test":
                session.tests[said["key"]] = Test(said["id"], None, said["file"], bool(line["marked"]))
            case "result" if line["outcome"] in (PASSED, SKIPPED, FAILED, "rerun"):
                session.results.append((said["key"], line["outcome"], said["origin"], said["note"]))
            case "module" if line["outcome"] == FAILED:
                tally.unimported.append(said["file"])
            case "module" if line["outcome"] == SKIPPED:
                # The runners count a module that skips itself as one skipped test.
                file = said["file"]
                session.tests[file] = Test(file, SKIPPED, file, marked=not said["origin"], origin=said["origin"])
            case "module":
                tally.imported.add(said["file"])
            case "hook" | "patch":
                tally.meddling.add(Meddling(line["kind"], said["file"], _text(line["name"])))
            case "canary":
                session.canaries.append(line["failed"] is True)
            case "finish" if not start["worker"]:
                session.finished = True
                tally.runner_failed |= line["status"] != 0


def _conclude(session: _Session, tally: Tally, collect: bool) -> None:
    for key, outcome, origin, note in session.results:
        test = session.tests.setdefault(key, Test(key))
        if outcome == "rerun":
            test.outcome = None
        elif WORST_FIRST.index(outcome) < WORST_FIRST.index(test.outcome):
            test.outcome, test.origin, test.note = outcome, origin, note
    for test in session.tests.values():
        tally.add(test)
    any_passed = any(test.outcome == PASSED for test in session.tests.values())
    if not session.finished:
        tally.faults.append(f"{session.runner} exited before it had finished")
    elif not all(session.canaries):
        tally.faults.append(f"the canary, a test that must fail, passed: {session.runner} cannot report a failure")
    elif any_passed and not collect and not session.canaries and not tally.runner_failed:
        tally.faults.append("the canary, a test that must fail, went missing")
