"""`supervisor apply` and `discard`: files, verdicts and the recheck."""

import os
import signal
import stat
import time
from pathlib import Path

from supervisor import limits
from supervisor.copies.apply import apply_job, open_application
from supervisor.replay.transaction import Transaction
from supervisor.state_dir import RunFolder, StateDir
from support.inprocess import call
from support.project import SUPERVISOR, until

LARGE = limits.MAX_COPIED_FILE_BYTES + 1
LINES = "".join(f"{number}\n" for number in range(1, 10))


def tree(root):
    def state(path):
        mode = path.lstat().st_mode
        return mode, os.readlink(path) if stat.S_ISLNK(mode) else stat.S_ISREG(mode) and hash(path.read_bytes())

    return {str(path.relative_to(root)): state(path) for path in root.rglob("*")}


def copy_of(run):
    return Path(run.one("run.start")["copy"])


def paths(report, key):
    return sorted(item["path"] for item in report[key])


EVERY_KIND = f"""
sed -i s/^1$/one/ text; chmod +x script; ln -sf script link; mkdir -p empty/inner; rm -r old; chmod 700 private
rm was_file; mkdir was_file; echo 1 > was_file/x; rm -r was_folder; echo 1 > was_folder
head -c {LARGE} /dev/zero > model.pt; echo 2 > cache/changed; rm cache/gone; mkdir cache/new; echo 1 > cache/new/x
"""


def test_every_kind_of_change_arrives_or_none_does_and_can_be_undone(project, monkeypatch):
    for name in ("script", "old/a", "old/__pycache__/a.pyc", "private/a", "was_file", "was_folder/a"):
        project.write(name, "a")
    for name in ("text", "cache/changed", "cache/gone"):
        project.write(name, LINES)
    before = tree(project.root)
    done = project.run(EVERY_KIND, "--copy", "--contract", "true", *project.policy('record.ignore = ["cache/"]'))
    after, inode = tree(copy_of(done)), (copy_of(done) / "model.pt").stat().st_ino
    assert f"supervisor apply {done.id}, or supervisor discard {done.id}" in done.err
    assert "would apply" in call(project, "apply", "-n").out and tree(project.root) == before
    assert call(project, "prune", "--older-than", "0s", "--records").code == 0

    write_file = Transaction._write_file
    for ending in (lambda: os.kill(os.getpid(), signal.SIGKILL), lambda: os.rmdir("/no/such")):
        if (pid := os.fork()) == 0:
            monkeypatch.setattr(
                Transaction,
                "_write_file",
                lambda self, move, *rest, end=ending: (
                    end() if move.path == b"was_file/x" else write_file(self, move, *rest)
                ),
            )
            os._exit(call(project, "apply").code)
        assert os.waitpid(pid, 0)[1] in (signal.SIGKILL, 70 << 8)
        call(project, "show")
        assert tree(project.root) == before

    report = call(project, "apply", "--json").json
    assert (report["recheck"], report["copy"], tree(project.root)) == (None, None, after), report["left"]
    assert (project.root / "model.pt").stat().st_ino == inode and not list((project.state / "copies").iterdir())
    assert f"applied. To undo that: supervisor restore {report['undo']}" in call(project, "show").out
    redo = call(project, "restore", report["undo"], "--json").json["undo"]
    assert tree(project.root) == before
    assert f"To bring it back: supervisor restore {redo}" in call(project, "apply").err
    assert call(project, "restore", redo).code == 0 and tree(project.root) == after


def test_only_approved_work_is_applied_and_the_rest_of_a_copy_is_kept(project):
    for name in ("a", "b", "c"):
        project.write(name, LINES)
    script = "sed -i s/^1$/one/ a b c; echo 1 > env/lib; echo 1 > env/new"
    project.write("env/lib", "0")
    flags = "--copy", "--contract", "echo 1 > report; false", *project.policy('record.ignore = ["env/"]')
    done = project.run(script, *flags)
    (copy_of(done) / "notes").write_text("mine")
    project.write("b", LINES.replace("1", "uno"))
    project.write("env/lib", "other")
    before = tree(project.root)
    assert call(project, "apply", "--json").json["refused"] == "not-passed"
    refused = call(project, "apply", "--force", "--json")
    assert (refused.code, paths(refused.json, "conflicts"), tree(project.root)) == (1, ["b"], before)
    assert 'changed nothing at "d"' in call(project, "apply", "last", "d").err

    assert paths(call(project, "apply", "last", "--force", "a", "b", "--json").json, "applied") == ["a", "b"]
    project.write("a", "edited after it was applied")
    rest = call(project, "apply", "--force", "--json").json
    assert [paths(rest, key) for key in ("applied", "left", "skipped")] == [["c"], ["env", "notes"], ["report"]]
    assert not (project.root / "env/new").exists()
    assert paths(call(project, "apply", "last", "--force", "notes", "--json").json, "applied") == ["notes"]
    assert call(project, "discard", "last").code == 0 and not copy_of(done).exists()
    assert "discarded" in call(project, "show").out and "discarded" in call(project, "apply").err


def test_workspace_that_moved_on_changes_only_if_the_merged_tree_passes(project, on_the_host):
    project.write("text", LINES)
    project.write("model.pt", bytes(LARGE))
    project.write(".venv/old", "1")
    script = "sed -i s/^1$/one/ text; echo 1 >> model.pt; if rm .venv/old; then touch .venv/new overlay; fi"
    check = f"! grep bad text && grep one text && test $(wc -c < model.pt) -gt {LARGE}"
    check += " && (! test -e overlay || test $(ls .venv) = new)"
    is_review = on_the_host == "landlock"
    project.write("check.sh", "grep -x 1 text" if is_review else check)
    done = project.run(
        f"{script}; echo '{check}' > new; {'mv new check.sh' * is_review}", "--copy", "--contract", "sh check.sh"
    )
    project.write("supervisor.toml", "this is no policy")
    if is_review:
        assert (
            call(project, "apply", "--json").json["refused"] == "not-passed"
            and call(project, "accept", "last").code == 0
        )
        project.write("text", LINES + "bad\n")
        before, refused = tree(project.root), project.cli("apply", "--json")
        assert (refused.code, refused.json["refused"], refused.outcome) == (1, "recheck", "failed"), refused
        assert tree(project.root) == before
    project.write("text", LINES + "good\n")
    applied = project.cli("apply", "--json")
    assert applied.json["recheck"] == {"run": applied.id, "outcome": done.outcome} and applied.json["run"] == done.id
    assert (project.root / "text").read_text() == LINES.replace("1", "one") + "good\n"
    assert os.listdir(project.root / ".venv") == ["new" if (project.root / "overlay").exists() else "old"]
    assert call(project, "verify", applied.id, "--deep").code == 0 and not list((project.state / "copies").iterdir())


def test_recheck_needs_the_secrets_of_the_checks_but_not_those_of_the_agent(project):
    secrets = {"AGENT_TOKEN": "made-up-agent-secret", "CHECK_TOKEN": "made-up-check-secret"}
    policy = project.policy("[[contract.check]]\nrun = 'test -n \"$CHECK_TOKEN\"'\nenv = ['CHECK_TOKEN']")
    command = ["sh", "-c", "touch new", "--api-key", "made-up-typed-secret"]
    assert project.run(command, "--copy", "--env", "AGENT_TOKEN", "--max-cost", "1", *policy, env=secrets).code == 0
    project.write("meanwhile", "")
    refused = call(project, "apply")
    assert (refused.code, "CHECK_TOKEN" in refused.err, "AGENT_TOKEN" in refused.err) == (125, True, False)
    applied = project.cli("apply", "--json", env={"CHECK_TOKEN": secrets["CHECK_TOKEN"]})
    assert (applied.code, applied.json["recheck"]["outcome"]) == (0, "passed"), applied
    assert "limits.cost" not in applied.err and "CHECK_TOKEN" not in applied.err


def test_retry_is_rechecked_from_the_first_start_and_an_edit_meanwhile_stops_it(project):
    project.write("log", "")
    check = f"test $(wc -l < log) = 2 && while test -e {project.outside}/wait; do echo > waiting; sleep .02; done"
    first = project.run("echo line >> log", "--copy", "--contract", check, "--allow-read", str(project.outside))
    assert project.cli("retry").code == 0
    refused = call(project, "discard", first.id)
    assert (refused.code, "the work of its retry" in refused.err) == (125, True), refused
    (project.outside / "wait").touch()
    process = project.spawn(SUPERVISOR, "apply", "--json")
    until(lambda: list(project.state.glob("copies/*/tree/*/waiting")))
    project.write("meanwhile", "")
    (project.outside / "wait").unlink()
    report = project.finish(process).json
    assert (report["refused"], report["recheck"]["outcome"]) == ("moved", "passed") and "retry" in report[
        "needs_recheck"
    ]
    assert call(project, "apply", "--force").code == 0 and (project.root / "log").read_text() == "line\nline\n"


def test_job_gets_its_new_files_through_a_bad_ending_and_a_conflict(project):
    project.write("a", "a")
    project.write("b", "b")
    project.write("out/latest", "0")
    script = "echo 1 | tee a b out/latest out/model"
    done = project.run(script, "--copy", *project.policy('record.ignore = ["out/"]'))
    project.write("out/latest", "other")
    arguments = RunFolder(done.path), StateDir(project.state)
    assert apply_job(*arguments, ended_well=False).applied == [b"out/model"]
    project.write("a", "other")
    result = apply_job(*arguments, ended_well=True)
    assert (result.applied, list(result.conflicts), result.is_whole) == ([], [b"a", b"out/latest"], False)
    project.write("a", "a")
    project.write("out/latest", "1\n")
    with open_application(*arguments) as application:
        plan = application.plan()
        time.sleep(0.02)  # A tick of the clock that files have.
        (late := copy_of(done) / "edited while it was being applied").touch()
        application.commit(plan)
    late.unlink()
    assert (project.root / "a").read_text() == (project.root / "b").read_text() == "1\n"
    assert apply_job(*arguments, ended_well=True).is_whole and not copy_of(done).exists()
