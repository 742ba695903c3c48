"""The commands `show`, `diff` and `logs`, and the ways to name a run."""

import json
import shutil

from support import independent
from support.project import SUPERVISOR, until
from support.terminal import open_terminal


def test_run_is_named_by_id_prefix_last_or_path(project):
    here, there = project.run("true"), project.run("true", "-C", project.outside)
    (project.root / "sub").mkdir()

    def found(name, **options):
        return project.cli("show", name, "--json", **options).json["run"]

    assert found(here.id) == found(here.id[:-1].upper()) == found(here.path / "journal.jsonl") == here.id
    assert found("last") == found("last", cwd=project.root / "sub") == here.id
    assert found("last", cwd=project.home) == there.id
    assert "several runs" in project.cli("show", here.id[:4]).err


def test_state_follows_the_run(project):
    def states():
        return sorted(project.cli("show", record.id, "--json").json["state"] for record in project.records())

    first = project.start("echo up > up; exec sleep 600", "--hold", "card")
    project.wait_for("up")
    second = project.start("true", "--hold", "card")
    until(lambda: states() == ["running", "waiting"])
    assert project.cli("verify", project.records()[0].id).code == 3
    first.terminate()
    project.finish(first), project.finish(second)
    assert states() == ["done", "done"]


def test_show_json_is_the_predicate_and_a_few_more_keys(project):
    project.write("old", "1")
    project.write("gone", "1")
    done = project.run("touch new; echo 2 > old; rm gone", "--world", "scratch")
    shown, verified = project.cli("show", "--json").json, project.cli("verify", "--json").json
    assert shown.pop("declared_world") == "scratch"
    assert (shown.pop("network"), shown.pop("models")["calls"]) == ({"reached": {}, "refused": {}}, None)
    assert shown.pop("attempts") == 1
    assert shown.pop("claims") == []
    assert not any(
        shown.pop(key) for key in ("git", "ignored", "copy", "edited", "metrics", "tmp", "improve", "gave_up")
    )
    assert (shown.pop("cost"), shown.pop("copy_state")) == (None, None)
    extra = {key: shown.pop(key) for key in ("state", "path", "changes", "findings")}
    assert shown.pop("pinned") is False
    assert shown == {key: verified.get(key, "missing") for key in shown}
    assert shown["world"] == "scratch"
    changes = {"added": ["new"], "changed": ["old"], "removed": ["gone"]}
    assert extra == {"state": "done", "path": str(done.path), "changes": changes, "findings": []}


def test_agents_text_stays_text_on_a_terminal(project):
    evil = r"printf '\033]0;title\007\033[2J\302\233x\n'"
    project.run(f'{evil} | tee "$({evil})"', "--contract", f"{evil}; false")
    for command in (["show"], ["show", "--json"], ["diff"], ["logs"], ["logs", "--check", "check-1"]):
        screen = open_terminal(project, "env", "NO_COLOR=1", SUPERVISOR, *command).read()
        assert "x" in screen
        assert not {"\x1b", "\x07", "\x9b"} & set(screen), command
    assert b"\x1b[2J" in project.cli("logs").stdout


def test_unknown_entries_are_skipped_and_malformed_ones_exit_125(project):
    done = project.run("touch a", "--contract", "true")
    copy, entries = shutil.copytree(done.path, project.base / "copy"), done.entries
    entries.insert(3, entries[2] | {"type": "from.the.future"})
    (copy / "journal.jsonl").write_bytes(independent.chained(entries))
    assert project.cli("show", copy).out.startswith("PASSED")
    for at in (0, 1, -2):
        broken = json.loads(json.dumps(entries))
        broken[at]["data"] = {"format": 1}
        (copy / "journal.jsonl").write_bytes(independent.chained(broken))
        assert project.cli("show", copy).code == 125


def test_our_log_is_json_on_standard_error(project):
    done = project.run("echo hi", env={"SUPERVISOR_LOG": "INFO"})
    events = [json.loads(line) for line in done.err.splitlines() if line.startswith("{")]
    assert (done.out, [event["event"] for event in events]) == (
        "hi\n",
        ["agent.started", "agent.ended", "run.sealed", "verdict.signed"],
    )


def test_summary_explains_a_void_run_and_leaves_out_features_that_are_not_in_use(project):
    done = project.run("true", "--contract", "no-such-program")
    rows = dict(line.split(None, 1) for line in project.cli("show").out.splitlines()[1:])
    assert done.outcome == "void" and next(iter(rows.items())) == (
        "result",
        "the result cannot be trusted, so the run does not pass",
    )
    assert not {"world", "stamped"} & rows.keys()
    assert project.cli("ps", "--all", "--json").json[0]["result"] == "0 of 1 check passed"
