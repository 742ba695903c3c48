"""A run that shares a folder answers only for its own work."""

import json
import shutil
import sys

import pytest

from supervisor.contract.commands import Expansion
from supervisor.contract.outside import relevant_paths
from supervisor.recording.neighbours import Neighbours, Presence
from supervisor.tree.tree import Version
from support import own_writes
from support.inprocess import call
from support.project import until

GOOD = '{"loss": 0.5}\n'
RECORDERS = pytest.mark.parametrize("recorder", ["trace", "sample"])


def pause(project, name):
    """Return a shell line that waits until `resume` has been called."""
    return f"touch {project.outside}/{name}; until [ -e {project.outside}/{name}.go ]; do sleep .02; done"


def reach(project, name):
    until((project.outside / name).exists, name)


def resume(project, name):
    (project.outside / f"{name}.go").touch()


def metrics(paths):
    return [word for path in paths for word in ("--metric", f"{path}:loss<1")]


@RECORDERS
def test_output_counts_only_if_nobody_else_wrote_to_it(project, recorder):
    shared = ["while-open", "between", "before", "after", "still-open", "swapped"]
    expected = dict.fromkeys(shared, "metric-shared") | {"theirs": "metric-stale", "alone": None, "rewritten": None}
    tops = [project.root, project.outside]
    row, first, second = f"echo '{GOOD.strip()}'", [], []
    for fd, top in zip((3, 5), tops, strict=True):
        first += [f"cd {top}; exec {fd}>>while-open.jsonl {fd + 1}>>still-open.jsonl; {row} >&{fd}; {row} >&{fd + 1}"]
        first += [f"{row} >> {name}.jsonl" for name in ("between", "after", "swapped", "alone", "rewritten")]
        second += [f"cd {top}; {row} >> between.jsonl; {row} >> before.jsonl; {row} > rewritten.jsonl"]
    script = "; ".join([*first, pause(project, "up"), *second])
    flags = metrics(f"{top}/{name}.jsonl" for top in tops for name in expected)
    flags += ["--artifact", "while-open.jsonl", "--artifact", "alone.jsonl", "--recorder", recorder]
    process = project.start(script, "--allow-write", project.outside, *flags)
    reach(project, "up")
    held = [open(top / "still-open.jsonl", "a", buffering=1) for top in tops]  # noqa: SIM115
    for top, still_open in zip(tops, held, strict=True):
        still_open.write(GOOD)
        project.write(top / "new", GOOD * 3).rename(top / "swapped.jsonl")
        for name in ("while-open", "between", "before", "after", "theirs", "rewritten"):
            with open(top / f"{name}.jsonl", "a") as file:
                file.write(GOOD)
    resume(project, "up")
    done = project.finish(process)
    for file in held:
        file.close()
    codes = [result["code"] for result in done.data("metric.result")]
    assert list(zip([*expected] * 2, codes, strict=True)) == [*expected.items()] * 2
    assert "someone else also wrote to while-open.jsonl. To give each run its own files, add --copy" in done.err
    assert [item["path"] for item in done.snapshot("after")["artifacts"] if item["written"]] == ["alone.jsonl"]
    assert call(project, "restore", done.id, "while-open.jsonl").code and (project.root / "while-open.jsonl").exists()


@RECORDERS
def test_own_writes_are_never_taken_for_someone_elses(project, recorder):
    program = shutil.copy(own_writes.__file__, project.outside)
    tops = [project.root / "out", project.outside / "out"]
    for path in (top / case / "m.jsonl" for top in tops for case in ("mapped", "replaced")):
        project.write(path, own_writes.ROW)  # As an earlier run with the same seed left it.
    flags = metrics(f"{top}/{case.__name__}/m.jsonl" for top in tops for case in own_writes.CASES)
    flags += ["--contract", f"{sys.executable} {program} checked"] * (recorder == "trace")
    done = project.run(
        [sys.executable, program, *tops], "--allow-write", project.outside, "--recorder", recorder, *flags
    )
    assert [change["path"] for change in done.data("file.change") if change.get("outside") or change.get("mixed")] == []
    assert done.outcome == "passed", done


def test_edits_by_others_are_not_the_runs_work_and_ask_for_a_review(project):
    lines = [f"line{number} = 0\n" for number in range(9)]
    project.write("both.py", "".join(lines))
    for name in ("test_old.py", "gone.txt", "stashed.py", "own.py", "supervisor.toml"):
        project.write(name, "\n")
    project.git_init()
    script = f"sed -i 1s/0$/1/ both.py; echo 1 > own.py; {pause(project, 'up')}; sed -i 9s/0$/1/ both.py"
    check = f"{pause(project, 'checking')}; cat data/*"
    flags = ["--scope", "both.py", "--scope", "own.py", "--contract", check, "--allow-write", project.outside]
    process = project.start(script, *flags)
    reach(project, "up")
    project.write("both.py", (project.root / "both.py").read_text().replace("line4 = 0", "line4 = 2"))
    for name in ("test_old.py", "new.py", "data/opened.txt", "notes.txt", "supervisor.toml", ".vscode/tasks.json"):
        project.write(name, "# theirs\n")
    project.write(".git/hooks/pre-commit", "#!/bin/sh\nlint\n", 0o755)
    (project.root / "gone.txt").unlink()
    resume(project, "up")
    reach(project, "checking")
    project.write("stashed.py", "\n")
    project.write("own.py", "2\n")
    resume(project, "checking")
    done = project.finish(process)
    (problem,) = done.one("check.result")["problems"]
    relevant = ["both.py", "data/opened.txt", "gone.txt", "new.py", "own.py", "stashed.py", "test_old.py"]
    assert (done.outcome, problem["culprits"], done.data("finding")) == ("review", relevant, []), done
    assert done.changes("own.py")[-1]["outside"]
    call(project, "export", "-o", export := project.outside / "run.zip")
    for run in (done.id, export):
        patch = call(project, "diff", run).out.splitlines()
        added = [line for line in patch if line.startswith("+") and not line.startswith("+++")]
        assert added == ["+line0 = 1", "+line8 = 1", "+1"]


@pytest.mark.parametrize(
    ("path", "is_new", "opened", "counts"),
    [
        ("notes.md", False, [], True),
        ("notes.md", True, [], False),
        ("notes.md", True, None, True),
        ("notes.md", True, [b"notes.md"], True),
        ("named.txt", True, [], True),
        ("conftest.py", True, [], True),
        ("tool", True, [], True),
        (".app.py.swp", True, None, False),
        ("train.log", False, None, False),
        ("train.log", False, [b"train.log"], True),
    ],
)
def test_which_outside_changes_count(path, is_new, opened, counts):
    files = {path.encode(): Version("", 0, "exec" if path == "tool" else "file", 0, True)}
    found = relevant_paths({path.encode(): is_new}, files, Expansion(text="test -e named.txt"), opened)
    assert any(found) == counts


def test_neighbours_are_found_by_their_folders_and_leave_word_of_their_writes(tmp_path):
    folders = {"outer": ["/p"], "inner": ["/p/a", "/out"], "granted": ["/q", "/out/x"], "apart": ["/pp"]}
    runs = {run: Neighbours(tmp_path, Presence(run, None, paths)) for run, paths in folders.items()}
    assert [[other.run for other in each.in_workspace()] for each in runs.values()] == [["inner"], ["outer"], [], []]
    runs["granted"].announce("/out/x/m")
    assert [write.run for write in runs["inner"].writes()] == ["granted"]
    runs.pop("granted").close()
    assert [[write.path for write in runs[run].writes()] for run in ("inner", "apart")] == [["/out/x/m"], []]
    for each in runs.values():
        each.close()
    assert not list(tmp_path.iterdir())


def test_second_agent_is_told_to_use_a_copy_and_has_its_own_home_and_transcript(project):
    line = json.dumps({"type": "user", "message": {"role": "user", "content": "go"}})
    folder = '"$CLAUDE_CONFIG_DIR/projects/p"'
    script = f"#!/bin/sh\nmkdir -p {folder}; ls {folder}; echo '{line}' > {folder}/$1.jsonl; echo $HOME\neval \"$2\"\n"
    agent = project.write(project.outside / "claude", script, 0o755)
    flags = ["--allow-write", project.outside, "--contract", "test -e one"]
    first = project.start([agent, "one", f"touch one; {pause(project, 'up')}"], *flags)
    reach(project, "up")
    second = project.run([agent, "two", "touch stray.txt"])
    resume(project, "up")
    first = project.finish(first)
    assert f"claude (run {first.id}) is already working" in second.err and "--copy" not in first.err
    assert [done.one("transcript")["name"] for done in (first, second)] == [
        f"projects/p/{n}.jsonl" for n in ("one", "two")
    ]
    assert (first.out != second.out, "one.jsonl" in second.out, first.outcome) == (True, False, "passed")
    assert project.run([agent, "three"]).out == f"one.jsonl\ntwo.jsonl\n{first.out}"  # It can resume either.


@pytest.mark.parametrize("during", ["job", "check"])
def test_replaced_workspace_gives_no_verdict_on_the_other_tree(project, during):
    wait = {"job": "true", "check": "true", during: pause(project, "up")}
    check = f"{wait['check']}; grep -q good {project.root}/app"
    process = project.start(f"echo bad > app; {wait['job']}", "--allow-write", project.outside, "--contract", check)
    reach(project, "up")
    project.root.rename(project.base / "old")
    project.write("app", "good")
    resume(project, "up")
    done = project.finish(process)
    assert (done.outcome, "was replaced by another folder" in done.err) == ("interrupted", True), done
    assert f"is now {project.base}/old" in done.err and done.changes("app")
