"""Give supervisor input past each limit, with little memory and time. Exits 1 unless each gets a clear error.

python benchmarks/refusals.py [CASE]...
"""

import os
import shutil
import subprocess
import sys
import time
import zipfile
from collections.abc import Callable
from pathlib import Path

from bench import SUPERVISOR, Workspace, machine, scratch_workspaces

from supervisor import limits

MEMORY_BYTES, SECONDS = 512 << 20, 30
HUGE = 4 << 30
DEEP = 100_000
SENDER = """
import http.client, os
connection = http.client.HTTPConnection(os.environ["ANTHROPIC_BASE_URL"].split("/")[2])
connection.request("POST", "/v1/messages", headers={%s})
print("status", connection.getresponse().status)
"""

Case = Callable[
    [Workspace], tuple[list[object], str]
]  # Supervisor's arguments, and the text that its error must contain.
CASES: dict[str, Case] = {}


def case(function: Case) -> Case:
    CASES[function.__name__] = function
    return function


def huge(path: Path, start: bytes = b"") -> Path:
    path.write_bytes(start)
    os.truncate(path, HUGE)
    return path


def written(path: Path, content: str) -> Path:
    path.write_text(content)
    return path


def create_run(place: Workspace) -> Path:
    place.time(SUPERVISOR, "run", "--", "true")
    (run,) = (place.base / "state/runs").iterdir()
    return Path(shutil.copytree(run, place.base / "copy"))


@case
def policy_size(place: Workspace) -> tuple[list[object], str]:
    return ["run", "--policy", huge(place.base / "policy.toml"), "--", "true"], "larger than"


@case
def policy_nesting(place: Workspace) -> tuple[list[object], str]:
    return ["run", "--policy", written(place.base / "policy.toml", "a = " + "[" * DEEP), "--", "true"], "nested"


@case
def journal_line(place: Workspace) -> tuple[list[object], str]:
    huge((run := create_run(place)) / "journal.jsonl")
    return ["verify", run], "is longer than"


@case
def journal_nesting(place: Workspace) -> tuple[list[object], str]:
    written((run := create_run(place)) / "journal.jsonl", '{"data":' + "[" * DEEP + "]" * DEEP + "}\n")
    return ["verify", run], "is not an entry"


@case
def journal_values(place: Workspace) -> tuple[list[object], str]:
    written((run := create_run(place)) / "journal.jsonl", '{"data":[' + "{}," * 20_000_000 + "0]}\n")
    return ["verify", run], "is not an entry"


@case
def verdict_size(place: Workspace) -> tuple[list[object], str]:
    huge((run := create_run(place)) / "verdict.dsse.json")
    return ["verify", run], "larger than"


@case
def receipt_size(place: Workspace) -> tuple[list[object], str]:
    return ["verify", huge(place.base / "receipt.json", b'{"format":"supervisor-receipt/1",')], "receipt"


@case
def export_unpacked(place: Workspace) -> tuple[list[object], str]:
    with zipfile.ZipFile(path := place.base / "run.zip", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("export.json", '{"format": 1}')
        with archive.open("journal.jsonl", "w") as member:
            for _ in range(1000):
                member.write(bytes(1 << 20))
    return ["verify", path], "unpack"


def _reporting(place: Workspace, report: Path) -> list[object]:
    policy = f'[[contract.check]]\nrun = "ln -f {report.name} report.xml; touch report.xml"\njunit = "report.xml"'
    policy = f'record.ignore = ["*.xml"]\n{policy}'
    return ["run", "--policy", written(place.base / "policy.toml", policy), "--", "true"]


@case
def junit_size(place: Workspace) -> tuple[list[object], str]:
    return _reporting(place, huge(place.work / "made.xml", b"<testsuite>")), "64"


@case
def junit_nesting(place: Workspace) -> tuple[list[object], str]:
    return _reporting(place, written(place.work / "made.xml", "<testsuite>" * DEEP)), "nested"


@case
def transcript_record(place: Workspace) -> tuple[list[object], str]:
    first = b'{"type":"user","uuid":"1","message":{"role":"user","content":"Go."}}\n{"type":"user","message":"'
    return ["audit", huge(place.base / "log.jsonl", first)], "has a line of more than"


@case
def source_size(place: Workspace) -> tuple[list[object], str]:
    return ["callsites", huge(place.work / "model.py")], "larger than"


def _calling(place: Workspace, headers: str) -> list[object]:
    policy = 'record.models = true\n[[model]]\napi = "anthropic"\nurl = "http://127.0.0.1:9"'
    return ["run", "--policy", written(place.base / "p.toml", policy), "--", sys.executable, "-c", SENDER % headers]


@case
def model_body(place: Workspace) -> tuple[list[object], str]:
    return _calling(place, f'"Content-Length": "{HUGE}"'), "status 413"


@case
def model_headers(place: Workspace) -> tuple[list[object], str]:
    return _calling(place, '"Long": "x" * 70_000'), "status 431"


@case
def folder_depth(place: Workspace) -> tuple[list[object], str]:
    (place.work / ("d/" * 2 * limits.MAX_FOLDER_DEPTH)).mkdir(parents=True)
    return ["run", "--", "true"], "read 0 of 1"


@case
def files_in_tree(place: Workspace) -> tuple[list[object], str]:
    for number in range(limits.MAX_FILES_IN_TREE // 10_000 + 1):
        (folder := place.work / f"images/{number}").mkdir(parents=True)
        (folder / "first").touch()
        for name in range(10_000):
            os.link(f"{folder}/first", f"{folder}/{name}")
    return ["run", "--", "true"], "has more than"


def refused(name: str, place: Workspace) -> bool:
    arguments, words = CASES[name](place)
    capped = ["prlimit", f"--data={MEMORY_BYTES}", "timeout", str(SECONDS), SUPERVISOR, *map(str, arguments)]
    began = time.monotonic()
    done = subprocess.run(capped, cwd=place.work, env=place.env, capture_output=True, text=True, check=False)
    seconds, text = time.monotonic() - began, done.stdout + done.stderr
    good = words in text and not any(sign in text for sign in ("Traceback", "a fault in supervisor"))
    print(f"{name:20}{seconds:6.1f} s  {'as stated' if good else text}", flush=True)
    return good


def main() -> None:
    print(f"{machine()}; at most {MEMORY_BYTES >> 20} MiB and {SECONDS} s\n")
    with scratch_workspaces() as fresh:
        sys.exit(not all([refused(name, next(fresh)) for name in sys.argv[1:] or CASES]))  # noqa: C419


if __name__ == "__main__":
    main()
