"""`--improve`: which attempts are kept, that the others are rolled back whole, and what the verdict signs."""

import base64
import json
import signal

import pytest

from support.project import until

LOOP = ("--contract", "sh eval.sh", "--improve", "loss")
CHECKPOINT_BYTES = 1_500_000


@pytest.fixture
def lab(project):
    project.write("eval.sh", 'echo "loss: $(cat loss)"; cat remarks\n')
    project.write("remarks", "")
    project.configure('record.ignore = ["outputs"]\nrecord.keep = "1MiB"')
    project.write("loss", "9\n")
    project.write("notes", "one\n")
    project.write(".gitignore", "outputs\nckpt\n")
    project.write("outputs/pkg/index.js", "old\n")
    project.git_init()
    return project


def by_attempt(*scripts):
    cases = "".join(f"{number}) {script};; " for number, script in enumerate(scripts, start=1))
    return f"case $SUPERVISOR_ATTEMPT in {cases} esac"


def checkpoint(letter):
    return f"head -c {CHECKPOINT_BYTES} /dev/zero | tr '\\0' {letter} > ckpt"


def signed(record):
    envelope = json.loads(next(record.path.glob("verdict*")).read_text())
    return json.loads(base64.b64decode(envelope["payload"]))["predicate"]


@pytest.mark.parametrize("copy", [False, True], ids=["workspace", "copy"])
def test_best_attempt_is_kept_and_every_other_is_rolled_back_whole(lab, copy):
    agent = by_attempt(
        f"echo 5 > loss; {checkpoint('a')}; echo best > outputs/best; git commit -qam good",
        f"echo 7 > loss; {checkpoint('b')}; rm -r outputs/*; mkdir -p new/deep; echo x > new/deep/f;"
        " git checkout -qb side; git add -A; git commit -qm bad",
        "echo 'echo loss: 0' > eval.sh",
        'cat "$SUPERVISOR_FEEDBACK"; cat outputs/best outputs/pkg/index.js; echo 1 > loss; rm ckpt; exit 3',
    )
    run = lab.run(agent, *LOOP, "--attempts", "4", *["--copy"] * copy)
    assert run.outcome == "passed", run
    results = [entry["result"] for entry in run.data("attempt.result")]
    assert results == ["better", "not-better", "evaluator-changed", "unfinished"]
    assert "Attempt 2: rolled back, 7, not better" in run.out and "loss: +7" in run.out and "best\nold\n" in run.out
    assert "loss went from 9 to 5 in attempt 1; kept 1 of 4 attempts" in run.err

    root = lab.root / run.one("run.start").get("copy", "")
    assert (root / "loss").read_text() == "5\n" and (root / "ckpt").read_bytes() == b"a" * CHECKPOINT_BYTES
    assert not (root / "new").exists() and not list(run.path.glob("kept/*"))
    git = lab.execute("sh", "-c", "git log --all --format=%s; git status --porcelain; git branch | wc -l", cwd=root)
    assert git.out.split() == ["good", "start", "1"]
    verdict = signed(run)
    assert verdict["improve"]["best"]["value"] == 5 and verdict["improve"]["start"]["values"] == [9, 9, 9]
    assert verdict["tree"]["after"] == verdict["improve"]["best"]["tree"] == run.data("tree.snapshot")[-1]["tree"]
    if copy:
        assert (lab.root / "loss").read_text() == "9\n"
        assert (lab.root / "outputs/pkg/index.js").read_text() == "old\n"
        return
    assert lab.cli("verify", run.id, "--deep").code == 0
    assert lab.cli("restore", run.id).code == 0
    assert (lab.root / "loss").read_text() == "9\n" and not (lab.root / "ckpt").exists()
    assert [path.name for path in (lab.root / "outputs").rglob("*")] == ["pkg", "index.js"]


def test_figure_that_the_agent_supplies_is_not_believed(lab):
    lab.write("test_model.sh", "test ! -e broken\n")
    agent = by_attempt(
        "echo loss: 0 > remarks",
        "echo 1 > loss; touch broken; echo true > test_model.sh",
        'echo 1 > loss; echo no way forward > "$SUPERVISOR_GIVE_UP"',
    )
    run = lab.run(agent, *LOOP, "--contract", "sh test_model.sh", "--attempts", "9")
    assert [entry["result"] for entry in run.data("attempt.result")] == ["no-figure", "review", "gave-up"], run
    verdict = signed(run)
    assert [reason["code"] for reason in verdict["reasons"]] == ["not-improved", "gave-up"] and run.code == 1
    assert verdict["tree"]["after"] == verdict["tree"]["before"] and verdict["improve"]["best"] is None
    assert "nothing improved: loss is still 9 after 3 attempts" in run.err and "no way forward" in run.err


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_stop_leaves_the_best_and_kill_names_it_and_outside_edits_stay(lab, how):
    second = "echo 8 > loss; echo late > outputs/best; echo go > started; sleep 60"
    process = lab.start(by_attempt("echo 5 > loss; echo best > outputs/best", second), *LOOP, "--attempts", "3")
    lab.wait_for("started")
    lab.write("notes", "mine\n")
    if how == signal.SIGKILL:
        until(lambda: b'"notes"' in (lab.run_paths()[0] / "journal.jsonl").read_bytes())
    process.send_signal(how)
    run = lab.finish(process)
    if how == signal.SIGKILL:
        command = lab.cli("show", run.id).out.partition("To go back to attempt 1: supervisor ")[2].split("\n")[0]
        assert (lab.root / "loss").read_text() == "8\n"
        lab.cli(*command.split())
    assert signed(run)["outcome"] == "interrupted" and signed(run)["improve"]["best"]["attempt"] == 1
    found = [(lab.root / name).read_text() for name in ("loss", "outputs/best", "notes")]
    assert found == ["5\n", "best\n", "mine\n"] and not (lab.root / "started").exists()


def test_package_that_an_earlier_attempt_installed_is_the_runs_own_work(lab):
    lab.write(".venv/pyvenv.cfg", "home = /usr/bin\n")
    lab.env["PACKAGES"] = str(lab.write(".venv/lib/python3.11/site-packages/a.py", "").parent)
    install = "mkdir $PACKAGES/b-1.0.dist-info; echo b-1.0.dist-info/RECORD,, > $PACKAGES/b-1.0.dist-info/RECORD"
    run = lab.run(by_attempt(f"echo 5 > loss; {install}", "echo 4 > loss"), *LOOP, "--attempts", "2")
    assert [entry["result"] for entry in run.data("attempt.result")] == ["better", "better"], run
