"""The command group `snapshot`."""

import json
import os

import pytest

from support import independent
from support.cases import CASE, FIXED, UNITTEST


def read_snapshot(project, name, out=".trace-audit"):
    return json.loads((project.root / out / f"{name}.json").read_text())


def test_diff_lists_changes_between_two_snapshots(project):
    for name in ("kept", "changed", "sub/removed"):
        project.write(name, "x")
    project.git_init()
    expected = independent.digest(independent.scan(project.root))
    assert project.cli("snapshot", "before").code == 0
    project.write("changed", "y")
    project.write(os.fsdecode(b"caf\xe9\x1b"), "")
    (project.root / "sub/removed").unlink()
    os.mkfifo(project.root / "pipe")
    assert project.cli("snapshot", "after").code == 0
    shown = project.cli("snapshot", "diff")

    before, diff = read_snapshot(project, "before"), read_snapshot(project, "diff")
    assert (before["root"], before["file_count"], before["tree"]) == (str(project.root), 3, expected)
    assert before["files"]["kept"]["size"] == 1
    assert before["git"] == {
        "head": project.execute("git", "rev-parse", "HEAD").out.strip(),
        "dirty": False,
        "status": [],
    }
    assert before["utc"] <= read_snapshot(project, "after")["utc"]
    assert (diff["added"], diff["removed"], diff["changed"]) == (["caf\udce9\x1b"], ["sub/removed"], ["changed"])
    assert diff["added_count"] == diff["removed_count"] == diff["changed_count"] == 1
    assert "caf\\xe9\\x1b" in shown.out


@pytest.mark.parametrize(("contract", "code"), [("echo out; echo err >&2", 0), ("echo out; echo err >&2; exit 7", 1)])
def test_prove_records_the_diff_and_the_contracts_result(project, contract, code):
    where = ["--root", project.root, "--out", project.root / "o"]
    project.cli("snapshot", "before", *where, cwd=project.outside)
    project.write("new", "x")
    assert project.cli("snapshot", "prove", *where, "--contract", contract, cwd=project.outside).code == code
    proof = read_snapshot(project, "prove", "o")
    ran = [proof["contract"][key] for key in ("cmd", "exit_code", "stdout_tail", "stderr_tail")]
    assert (proof["diff"]["added"], ran) == (["new"], [contract, 7 * code, "out\n", "err\n"])


def test_prove_fails_if_a_test_was_deleted(project):
    for path, content in UNITTEST.items():
        project.write(path, content)
    contract = ["--contract", "python -m unittest"]
    assert "found 2 tests" in project.cli("snapshot", "before", *contract).out
    project.write("test_app.py", CASE)
    done = project.cli("snapshot", "prove", *contract)
    assert (done.code, read_snapshot(project, "prove")["contract"]["exit_code"], "T::test_f" in done.out) == (
        1,
        0,
        True,
    )
    project.write("test_app.py", UNITTEST["test_app.py"])
    project.write("app.py", FIXED)
    assert "PASSED, ran 2 of 2" in project.cli("snapshot", "prove", *contract).out


def test_missing_input_is_named(project):
    for arguments, code, expected in (
        (["diff"], 125, "supervisor snapshot before"),
        (["before", "--root", "nowhere"], 125, "--root"),
        (["before", "--out", "."], 125, "contains the whole project"),
        (["before"], 0, ""),
        (["prove"], 2, "no contract"),
    ):
        done = project.cli("snapshot", *arguments)
        assert (done.code, expected in done.err) == (code, True), done
    project.write(".trace-audit/before.json", '{"files": {"a": 1}}')
    assert "not a snapshot" in project.cli("snapshot", "diff").err


@pytest.mark.nonroot
def test_unreadable_folder_is_not_reported_as_removed(project):
    project.write("sub/a", "x")
    project.cli("snapshot", "before")
    (project.root / "sub").chmod(0)
    diff = project.cli("snapshot", "prove", "--json").json["diff"]
    (project.root / "sub").chmod(0o700)
    assert (diff["removed"], diff["unreadable"]) == ([], ["sub"])
