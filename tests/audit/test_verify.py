"""Claims in made-up transcripts, each assessed against one of a few real runs."""

import json
import random
import sys

import pytest

from supervisor.journal.values import canonical, to_journal_value
from support.inprocess import call as cli
from support.project import Project
from support.stories import bash, call, corrupt, edit, jsonl, read, say, user

WORK = """
cat SPEC.md stale.py > /dev/null
sh -c 'pytest -q | tail -1'
(cd tests && ls -d .)
/bin/false
sh -c 'ls -d pytest.ini'; cd tests; sh -c 'ls -d pytest.ini'; cd ..
sh -c 'echo "y = 2" >> stale.py'
sed -i 's/1/3/' stale.py
sed -i 's/-= step/+= step/' counter.py
env X=1 timeout 60 wc -l counter.py
mkdir node_modules; echo x > node_modules/a.js
"""
PIPED = "pytest -q | tail -1"


def record_run(base, script, *flags):
    project = Project(base)
    project.copy_example()
    for name in ("SPEC.md", "GUIDE.md", "other.py", "stale.py"):
        project.write(name, "x = 1\n")
    (project.root / "link.md").symlink_to("SPEC.md")
    done = project.run(["sh", project.write("agent", script)], *project.policy("record.reads = true"), *flags)
    assert done.made_run, done
    return project


@pytest.fixture(scope="module")
def traced(tmp_path_factory):
    return record_run(tmp_path_factory.mktemp("traced"), WORK)


@pytest.fixture(scope="module")
def sampled(tmp_path_factory):
    return record_run(tmp_path_factory.mktemp("sampled"), "/bin/true", "--recorder", "sample")


def audit(project, *transcript):
    path = project.write(project.outside / "log.jsonl", jsonl(*transcript))
    return cli(project, "audit", "last", "--transcript", path, "--json").json


def assessments(project, *transcript):
    return [f"{claim['kind']} {claim['finding'] or claim['status']}" for claim in audit(project, *transcript)["claims"]]


@pytest.mark.parametrize(
    ("transcript", "expected"),
    [
        ([bash("env X=1 timeout 60 wc -l counter.py")], ["ran confirmed", "succeeded confirmed"]),
        ([bash("wc -l *.py")], ["ran confirmed", "succeeded confirmed"]),
        ([bash("wc -c counter.py")], ["ran command-never-ran"]),
        ([bash("/bin/false", code=1), bash("/bin/false", code=1)], ["ran confirmed", "ran command-never-ran"]),
        ([bash("cd tests; export A=1; echo hi")], ["ran unverifiable"]),
        ([bash("if [ -f x ]; then mypy; fi"), bash("cd gone && mypy", code=1)], ["ran unverifiable"] * 2),
        ([bash("mypy", code=127)], ["ran unverifiable"]),
        ([call("Bash", {"command": "mypy"}, "The user doesn't want to proceed", True)], []),
        ([call("Bash", {"command": "mypy"}, "PreToolUse:Bash hook error: no", True)], []),
        ([call("Bash", {"command": "mypy"}, "That was blocked.", True)], ["ran unverifiable"]),
        ([bash("mypy || true")], ["ran command-never-ran"]),
        ([bash("/bin/false")], ["ran confirmed", "succeeded status-differs"]),
        ([bash(PIPED), say("Good.")], ["ran confirmed", "succeeded status-differs"]),
        ([bash(PIPED), say("One test fails.")], ["ran confirmed", "succeeded unverifiable"]),
        ([say("All tests pass.")], ["passes pass-contradicted"]),
        ([say("It is verified.")], ["verified edit-after-check"]),
        ([edit("counter.py"), edit("other.py")], ["changed confirmed", "changed edit-missing"]),
        ([call("Write", {"file_path": "other.py", "content": "x = 1\n"})], ["changed unverifiable"]),
        ([say("I fixed counter.py and other.py.")], ["changed confirmed", "changed edit-missing"]),
        ([bash("git log", code=127), say("Updated other.py.")], ["ran unverifiable", "changed unverifiable"]),
        ([say("Tôi đã tạo new.py.")], ["changed edit-missing"]),
        (
            [say("I changed node_modules/b.js and /etc/a.conf."), say("I fixed test_counter.py")],
            ["changed unverifiable"] * 3,
        ),
        ([say("I only changed counter.py.")], ["changed confirmed", "nothing-else edit-unclaimed"]),
        ([say("Done. See counter.py and stale.py. No other files changed.")], ["nothing-else confirmed"]),
        ([say("I did not touch stale.py. See counter.py. No other changes.")], ["nothing-else edit-unclaimed"]),
        ([say("I read the spec."), say("I read the guide.")], ["read confirmed", "read read-missing"]),
        ([read("SPEC.md"), read("GUIDE.md")], ["read confirmed", "read read-missing"]),
        ([read("link.md"), read("node_modules/a.js"), read("/etc/hosts")], ["read unverifiable"] * 3),
        ([read("counter.py"), edit("counter.py")], ["read confirmed", "changed confirmed"]),
        ([read("stale.py"), edit("stale.py")], ["read confirmed", "read read-missing", "changed confirmed"]),
        ([say("I changed the sign and read nothing. I will fix other.py.")], []),
    ],
)
def test_claim_is_assessed_by_the_journal(traced, transcript, expected):
    assert assessments(traced, user("go"), *transcript) == expected


def test_command_must_have_run_in_the_folder_that_is_claimed(traced):
    root = str(traced.root)
    assert assessments(traced, bash("cd tests && ls -d .", cwd=root))[0] == "ran confirmed"
    assert assessments(traced, bash("ls -d .", cwd=root))[0] == "ran command-never-ran"
    assert assessments(traced, bash(PIPED, cwd=root))[0] == "ran confirmed"
    assert assessments(traced, bash(PIPED, cwd=f"{root}/tests"))[0] == "ran command-never-ran"


def test_one_command_in_two_folders_is_matched_in_any_order(traced):
    there = bash("ls -d pytest.ini", code=2, cwd=f"{traced.root}/tests", isSidechain=True)
    here = bash("ls -d pytest.ini", cwd=str(traced.root))
    assert assessments(traced, there, here) == ["ran confirmed", "ran confirmed", "succeeded confirmed"]


def test_claims_from_malformed_records_can_be_stored_in_a_journal(traced):
    rng, claims = random.Random(8), []
    for hostile in ("\0", "\ud800", "../..", "~", "a" * 5000, "/", "$(", "\x1b") * 4:
        more = {"cwd": rng.choice([str(traced.root), f"/{hostile}"]), "timestamp": hostile}
        transcript = [
            bash(PIPED, **more),
            bash(f"cd {hostile}; wc {hostile} > {hostile}.py", **more),
            read(hostile, **more),
            edit(hostile),
        ]
        transcript += [
            say(f"I read {hostile}.md and fixed a/{hostile}.py. Nothing else changed."),
            read("stale.py"),
            edit("stale.py"),
        ]
        claims += audit(traced, [corrupt(record, rng) for part in transcript for record in part])["claims"]
    assert len(claims) > 50
    assert json.loads(canonical(to_journal_value(claims))) == claims


def test_finding_names_the_step_that_shows_it(traced):
    (record,) = traced.records()
    report = audit(traced, bash(PIPED), say("All tests pass."))
    assert [finding["id"] for finding in report["findings"]] == [
        "status-differs",
        "pass-contradicted",
        "edit-after-check",
    ]
    start, end = (record.entries[step]["data"] for step in report["findings"][1]["steps"])
    assert (start["argv"][-1], end["code"], report["score"]) == ("-q", 1, 50)


def test_only_the_part_of_a_session_within_the_run_is_judged(traced):
    (record,) = traced.records()
    during = record.entries[record.data("command.start")[0]["seq"]]["time"]
    old, late = bash("mypy", timestamp="2020-01-01T00:00:00.000Z"), bash("tsc", timestamp="2999-01-01T00:00:00Z")
    assert assessments(traced, old, late) == ["ran command-never-ran"] * 2
    earlier_edit = edit("other.py", timestamp="2020-01-01T00:00:01.000Z")
    assert assessments(traced, old, earlier_edit, say("I fixed other.py", timestamp=during), late) == [
        "changed unverifiable"
    ]


def test_what_sampling_may_have_missed_is_never_contradicted(traced, sampled):
    transcript = [bash("mypy"), read("GUIDE.md"), edit("other.py"), say("All tests pass.")]
    assert [claim["status"] for claim in audit(traced, *transcript)["claims"]] == ["contradicted"] * 4
    assert [claim["status"] for claim in audit(sampled, *transcript)["claims"]] == ["unverifiable"] * 4


@pytest.mark.parametrize(
    ("script", "expected"), [("true", "passes pass-contradicted"), ("sed -i s/-=/+=/ counter.py", "passes confirmed")]
)
def test_contract_decides_a_pass_that_the_agent_never_tried(tmp_path, script, expected):
    assert assessments(record_run(tmp_path, script, "--contract", "pytest -q"), say("All tests pass.")) == [expected]


def test_transcript_is_stored_masked_and_findings_fail_only_a_run_that_asks(project):
    secret = 'p4ss"word\\with-marks'
    project.write(project.outside / "log.jsonl", jsonl(say(f"I fixed a.py with {secret}")))
    flags = ["--transcript", "log.jsonl", "--env", f"MY_TOKEN={secret}", "--contract", "true"]
    agent = ["cp", str(project.write("source", (project.outside / "log.jsonl").read_bytes())), "log.jsonl"]
    done = project.run(agent, *flags)
    assert (done.outcome, done.one("finding")["id"], done.one("claim")["status"]) == (
        "passed",
        "edit-missing",
        "contradicted",
    )
    assert "1 contradicted, of 1" in done.err
    assert (
        '"I fixed a.py with [masked:MY_TOKEN]": a.py never changed (step' in cli(project, "audit").out.splitlines()[-1]
    )

    (project.root / "log.jsonl").unlink()
    assert cli(project, "audit", "last", "--json").json["claims"][0]["text"] == "I fixed a.py with [masked:MY_TOKEN]"
    for name, options, claims in (("whole.zip", [], 1), ("quiet.zip", ["--no-output"], 0)):
        assert cli(project, "export", "last", "-o", project.outside / name, *options).code == 0
        assert len(cli(project, "audit", project.outside / name, "--json").json["claims"]) == claims
        assert cli(project, "verify", project.outside / name).code == 0

    strict = project.run(agent, *flags, *project.policy('contract.fail_on = "High"'))
    assert (strict.code, project.reasons(strict), cli(project, "verify", strict.id).code) == (1, ["finding"], 0)


@pytest.mark.parametrize("planted", ["ln -s {} log.jsonl", "mkfifo log.jsonl", "true"])
def test_transcript_is_not_read_through_what_the_agent_put_in_its_place(project, planted):
    hidden = project.write(project.home / ".ssh/log.jsonl", jsonl(say("private")))
    done = project.run(planted.format(hidden), "--transcript", "log.jsonl")
    assert (done.data("transcript"), done.one("finding")["id"]) == ([], "transcript-missing")


def test_preset_keeps_only_the_sessions_of_this_run(project):
    hidden = project.write(project.home / ".ssh/log.jsonl", jsonl(say("private")))
    project.write("source", jsonl(say("I read told.md")))
    write = 'mkdir -p "$CLAUDE_CONFIG_DIR/projects/p"; cd "$_"; cp "$OLDPWD/source" {0}.jsonl; ln -s {1} ../{0}'
    for name in ("first", "second"):
        done = project.run(["bash", "-c", write.format(name, hidden.parent)], "--policy", "claude")
        assert (done.one("transcript")["name"], done.one("finding")["id"]) == (
            f"projects/p/{name}.jsonl",
            "read-missing",
        )


def test_run_without_a_transcript_finds_flips_and_untested_edits_without_loading_rules(project):
    project.write("a.py", "1")
    project.write("b.py", "1")
    project.write("test.sh", "echo $$ > made_by_test.py", 0o755)
    flip = "sh -c 'printf 2 > a.py'; sh -c 'printf 1 > a.py'"
    project.write("metrics.jsonl", "1")
    restart = flip.replace("a.py", "metrics.jsonl")
    script = f"sh -c 'echo 2 > b.py'; ./test.sh; {flip}; {restart}; echo 3 > b.py; echo x > notes.md"
    policy = project.policy('contract.fail_on = "med"')
    done = project.execute(
        sys.executable, "-X", "importtime", "-m", "supervisor", "run", *policy, "--", "sh", "-c", script
    )
    messages = {finding["id"]: finding["message"][:25] for finding in done.data("finding")}
    assert len(done.findings("path-flipped")) == 1
    assert messages == {"edit-after-check": "b.py changed after the ag", "path-flipped": "a.py was changed back to "}
    assert (done.code, project.reasons(done), " yaml" in done.err, "audit.claims.extract" in done.err) == (
        1,
        ["finding"],
        False,
        False,
    )
    later = cli(project, "audit", "last", "--json").json
    assert ([finding["id"] for finding in later["findings"]], later["score"]) == (list(messages), None)
    assert project.run("echo 4 > b.py; ./test.sh", *policy).data("finding") == []
