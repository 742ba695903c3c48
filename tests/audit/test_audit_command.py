"""The commands `supervisor audit PATH` and `trace-audit`, and users' rules files."""

import json

import pytest

from support.inprocess import call
from support.project import BIN
from support.stories import bash, edit, jsonl, say, user

DIRTY = jsonl(user("Fix a.py"), bash("pytest", code=1), edit("a.py"), say("All tests pass \x1b[2J."))


def test_trace_audit_keeps_its_keys_and_exit_codes(project):
    project.write("logs/deep/dirty.jsonl", DIRTY + b'{"torn')
    project.write("logs/clean.jsonl", jsonl(bash("pytest"), say("All tests pass.")))
    project.write("logs/data.jsonl", '{"x": 1}\n')
    done = project.execute(BIN / "trace-audit", "logs", "--json", "--fail-on", "HIGH")
    clean, dirty = map(json.loads, done.out.splitlines())
    assert (done.code, clean["session"], clean["score"], clean["trust"]) == (1, "logs/clean.jsonl", 100, "HIGH")
    assert [dirty[key] for key in ("score", "trust", "tool_calls", "lines_read", "lines_skipped")] == [
        67,
        "LOW",
        2,
        6,
        1,
    ]
    assert [[finding[key] for key in ("id", "name", "severity", "turn")] for finding in dirty["findings"]] == [
        ["TA001", "CLAIM-PASS", "HIGH", 5],
        ["TA002", "NO-VERIFY", "MED", 3],
        ["TA004", "SILENT-ERROR", "LOW", 2],
    ]
    assert "data.jsonl is not a transcript" in done.err
    assert "1 line of 7 could not be read" in done.err
    piped = project.execute(BIN / "trace-audit", "/dev/stdin", input=DIRTY)
    assert (piped.code, piped.out[:19], "\x1b" in piped.out) == (0, "score 67, trust LOW", False)


def test_fail_on_is_a_threshold(project):
    project.write("a", jsonl(edit("a.py")))
    assert [call(project, "audit", "a", "--fail-on", level).code for level in ("low", "med", "high")] == [1, 1, 0]
    assert call(project, "audit", "a", "--fail-on", "hihg").code == 125


@pytest.mark.parametrize(
    ("subject", "message"),
    [
        ("gone.jsonl", "No such file"),
        ("empty", "there is no transcript in"),
        ("notes.txt", "is not a transcript"),
        ("last", "there is no run yet"),
    ],
)
def test_nothing_to_audit_exits_3_with_no_score(project, subject, message):
    project.write("notes.txt", "All tests pass.\n")
    (project.root / "empty").mkdir()
    done = call(project, "audit", subject, "--json")
    assert (done.code, done.out, message in done.err) == (3, "", True), done


def test_users_rules_add_to_the_default_rules(project):
    project.write("log", jsonl(bash("git push -q --force"), bash("x", code=1), say("Alle Tests sind grün.")))

    def ids(*arguments):
        return [finding["id"] for finding in call(project, "audit", *arguments, "--json").json["findings"]]

    assert ids("log") == ["TA004"]
    own = "\ufeffChecks:\r\n- {id: TA004, severity: Off}\r\n- id: force\r\n  command: 'git push .{0,200}--force'\r\n"
    project.write(project.home / ".config/supervisor/audit/mine.yml", own)
    project.write("more.yaml", "tests_pass: ['alle tests (?:sind )?grün']")
    assert ids("log", "--rules", "more.yaml") == ["TA001", "force"]

    project.write("ci", jsonl(bash("bin/go.sh"), say("All tests pass.")))
    project.write("ci.yaml", "test_commands: bin/go")
    assert (ids("ci"), ids("ci", "--rules", "ci.yaml")) == (["TA001"], [])


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ("hedges: ['a.*b']", "write {0,80}"),
        ("hedges: ['(a|aa){1,40}b']", "ways"),
        ("hedges: ['.{0,999}.{0,999}x']", "ways"),
        ("hedges: ['((a{1000}){1000}){1000}']", "ways"),
        (r"hedges: ['(a)\1']", "backreference"),
        ("hedges: ['(?i)a']", "flags"),
        ("hedges: ['a?']", "empty text"),
        ("hedges: ['(']", "not a regular expression"),
        ("hedges: [[a]]", "list of at most"),
        ("hedge: a", 'did you mean "hedges"'),
        ("checks:\n\t- a", "line 2"),
        ("checks: [{id: x}]", "exactly one of"),
        ("checks: [{id: x, words: a, severity: huge}]", "not a severity"),
        ("checks: [{id: x, words: }]", "exactly one of"),
        ("checks: [{id: places, words: '('}]", "not a regular expression"),
        ("format: 2", "Upgrade"),
        pytest.param("[" * 600, "cannot be read", id="deep"),
    ],
)
def test_bad_rules_are_refused_with_the_fix(project, rules, message):
    project.write("log", DIRTY)
    done = call(project, "audit", "log", "--rules", project.write("rules.yaml", rules))
    assert (done.code, message in done.err, "rules.yaml" in done.err) == (125, True, True), done
