"""Artifacts and metrics files behind links and outside the workspace."""

import base64
import json
from hashlib import sha256

import pytest

from support.needs import need

METRIC = "[[contract.metric]]\nfile = '{}'\nkey = 'acc'\nmin = 0\n"


def signed(done):
    envelope = json.loads((done.path / "verdict.dsse.json").read_text())
    subjects = json.loads(base64.b64decode(envelope["payload"]))["subject"][1:]
    return {subject["name"]: subject["digest"]["sha256"] for subject in subjects}


def test_artifacts_are_signed_under_the_names_that_were_declared(project):
    scratch = project.outside
    (project.root / "out").symlink_to(scratch)
    (project.home / "runs").mkdir()
    script = f"""echo w | tee out/a.pt out/b.pt out/c.bin {project.home}/runs/d.pt
        mkdir -p ck8/shards; echo w > ck8/shards/e.pt; ln -s ck8 best; ln -s . ck8/loop"""
    patterns = ["out/a.pt", f"{scratch}/b.pt", "../outside/*.bin", "~/runs/**/d.pt", "best/"]
    flags = [f"--artifact={pattern}" for pattern in patterns]
    done = project.run(script, "--allow-write", scratch, "--allow-write", project.home / "runs", *flags)
    names = ["out/a.pt", f"{scratch}/b.pt", "../outside/c.bin", "~/runs/d.pt", "best/shards/e.pt"]
    assert (done.code, signed(done)) == (0, dict.fromkeys(names, sha256(b"w\n").hexdigest())), done
    assert project.cli("verify", "last", "--require", "passed", "--deep").code == 0


@pytest.mark.parametrize(
    ("script", "check", "reasons"),
    [
        ("echo new > out/w", "cat out/w; touch out/w", []),
        ("cp out/w out/tmp; mv out/tmp out/w", "true", []),
        ("touch out/w; chmod 600 out/w", "true", ["artifact-stale"]),
        ("ln -sf other out/w", "true", ["artifact-stale"]),
        ("rm out/w; mkfifo out/w", "true", ["artifact-missing"]),
        ("echo new > out/w", "echo newer > out/w", ["artifact-changed-by-check"]),
        ("echo new > out/w", "rm out", ["artifact-changed-by-check"]),
    ],
)
def test_artifact_in_a_granted_folder_must_be_written_by_the_agent(project, script, check, reasons):
    for name in ("w", "other"):
        project.write(project.outside / name, name)
    (project.root / "out").symlink_to(project.outside)
    done = project.run(script, "--allow-write", project.outside, "--artifact", "out/w", "--contract", check)
    assert project.reasons(done) == reasons, done


def test_file_written_by_a_check_is_not_credited_to_the_next_attempt(project):
    path = project.outside / "w"
    flags = ("--allow-write", project.outside, "--artifact", path, "--attempts", "2")
    done = project.run("true", *flags, "--contract", f"echo check > {path}")
    assert project.reasons(done) == ["artifact-stale"]


def test_link_never_leads_the_host_to_a_file_that_the_agent_may_not_write(project):
    need(project.execute("sh", "-c", "bwrap --unshare-pid --ro-bind / / true").code == 0, "a bubblewrap that works")
    secret = '{"acc": 0.731942, "private-name": 1}'
    for path in (project.outside / "m.json", project.base / "work-sibling/m.json", project.root / "hidden/m.json"):
        project.write(path, secret)
    script = f"""ln -s {project.outside}/m.json file.json; ln -s {project.outside} folder; ln -s ../work-sibling near
        ln -s hidden shown; mkdir all; ln -s ../folder all/a; ln -s ../file.json all/m.json; ln -s loop loop"""
    names = ["file.json", "folder/m.json", "near/m.json", "shown/m.json", "all/*/m.json", "all/**/m.json", "loop/m"]
    policy = "sandbox.hide = ['hidden']\nrecord.ignore = ['hidden/']\n"
    policy += f"contract.artifacts = {[*names, 'all/']}\n" + "".join(map(METRIC.format, names))
    done = project.run(script, *project.policy(policy))
    assert [data["code"] for data in done.data("metric.result")] == ["metric-missing"] * len(names)
    assert (done.code, done.snapshot("after")["artifacts"], "was not followed" in done.err) == (1, [], True), done
    shown = done.err + (done.path / "journal.jsonl").read_text()
    assert not any(part in shown for part in ("731942", "private-name", sha256(secret.encode()).hexdigest()))


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        ("contract.artifacts = ['{outside}/w']", "add --allow-write {outside}."),
        ("contract.artifacts = ['link/*.pt']", "add --allow-write {outside}\n"),
        ("contract.artifacts = ['../missing/w']", "create "),
        ("contract.artifacts = ['!w']", "cannot exclude files"),
        ("contract.artifacts = ['a/../w']", "in the middle"),
        ("contract.artifacts = ['data/*.pt']\ncontract.protect = ['data/']", "is protected"),
        ("contract.artifacts = ['w.pt']\ncontract.scope = ['src/']", "--scope w.pt"),
        (METRIC.format("~/m.json"), "--allow-write"),
        (METRIC.format("data"), "is a folder"),
    ],
)
def test_unsatisfiable_artifact_or_metric_is_refused_before_the_start(project, policy, message):
    project.write("data/x", "")
    (project.root / "link").symlink_to(project.outside)
    done = project.run("true", *project.policy(policy.format(outside=project.outside)))
    assert (done.code, done.made_run, message.format(outside=project.outside) in done.err) == (125, False, True), done
