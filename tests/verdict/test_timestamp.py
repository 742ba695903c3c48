"""Anchoring a verdict with a time stamp."""

import base64
import hashlib
import json
import random
import shutil
import socket

import pytest

from supervisor import limits
from support import forging
from support.authority import Authority
from support.inprocess import call
from support.project import Project


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    authority = Authority(tmp_path_factory.mktemp("authority"))
    yield authority
    authority.close()


@pytest.fixture(scope="module")
def signer(tmp_path_factory, authority):
    project = Project(tmp_path_factory.mktemp("anchored"))
    project.done = project.run("touch a", "--contract", "true", *project.policy(f'anchor.url = "{authority.url}"'))
    return project


@pytest.fixture
def copy(signer, tmp_path):
    return shutil.copytree(signer.done.path, tmp_path / "copy")


def signature(folder):
    return base64.b64decode(json.loads((folder / "verdict.dsse.json").read_bytes())["signatures"][0]["sig"])


def test_policy_anchors_the_run_with_a_hash_alone_and_openssl_agrees(signer, authority, project):
    query = authority.requests[0]
    assert hashlib.sha256(signature(signer.done.path)).digest() in query and len(query) < 80
    data, stamp = project.write("signature", signature(signer.done.path)), signer.done.path / "verdict.tsr"
    assert project.execute("openssl", "ts", "-verify", "-data", data, "-in", stamp, "-CAfile", authority.root).code == 0

    done = call(signer, "verify", "--tsa-root", authority.root, "--anchored-within", "5m")
    assert (done.code, "after the run's end" in done.out, "not checked" in done.out) == (0, True, False)
    assert "not checked" in call(signer, "verify").out and call(signer, "show", "--json").json["anchor"]
    assert call(signer, "verify", "--tsa-root", authority.other_root).code == 3
    assert call(signer, "verify", "--tsa-root", data).code == 125
    pasted = "\ufeff" + "".join(f"  {line}\r\n" for line in authority.root.read_text().splitlines())
    assert call(signer, "verify", "--tsa-root", project.write("root", pasted)).code == 0


@pytest.mark.parametrize(
    "how", [["receipt"], ["receipt", "--format", "verify-proof"], ["export"], ["export", "--format", "sigstore"]]
)
def test_receipts_and_exports_include_the_stamp(signer, authority, tmp_path, how):
    call(signer, *how, "-o", tmp_path / "f")
    assert call(signer, "verify", tmp_path / "f", "--tsa-root", authority.root, "--json").json["anchor"]["checked"]


def test_history_signed_again_has_no_stamp_or_a_late_one(signer, authority, copy):
    def backdate(entries):
        for entry in entries:
            entry["time"] = "2020" + entry["time"][4:].replace("02-29", "02-28")

    def verify():
        return call(signer, "verify", copy, "--tsa-root", authority.root, "--anchored-within", "1h")

    assert verify().code == 0
    forging.rewrite(copy, backdate, signer.state / "key.pem")
    assert (verify().code, "another verdict" in verify().err) == (1, True)
    (copy / "verdict.tsr").unlink()
    assert (call(signer, "verify", copy).code, verify().code, "no time stamp" in verify().err) == (0, 4, True)
    assert call(signer, "anchor", copy).code == 125  # The address in a journal from elsewhere is not used.
    assert call(signer, "anchor", copy, "--url", authority.url, "--json").json["new"]
    assert (verify().code, "not within" in verify().err) == (4, True)
    assert not call(signer, "anchor", copy, "--url", authority.url, "--json").json["new"]


def test_no_altered_stamp_gives_another_time(signer, authority, copy):
    whole, rng, refused = (copy / "verdict.tsr").read_bytes(), random.Random(1), 0
    time = call(signer, "verify", copy, "--json").json["anchor"]["time"]
    year = whole.index(time[:4].encode()) + 3
    for at in [year, *rng.sample(range(len(whole)), 60)]:
        (copy / "verdict.tsr").write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
        done = call(signer, "verify", copy, "--tsa-root", authority.root, "--json")
        assert done.code in (1, 3) or (at != year and done.json["anchor"]["time"] == time), done
        refused += done.code != 0
    assert refused > 50


def test_verdict_stays_valid_when_the_authority_is_down(project, authority):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        policy = project.policy(f'anchor.url = "http://127.0.0.1:{closed.getsockname()[1]}/"')
        done = project.run("true", "--contract", "true", *policy)
    assert (done.code, "no time stamp" in done.err) == (0, True)
    for command in ("show", "verify"):
        said = call(project, command)
        assert (said.code, "stamped" in said.out) == (0, False)
    copy = shutil.copytree(done.path, project.base / "copy")
    assert call(project, "anchor", "--url", authority.url).code == 0
    project.configure(f'anchor.url = "{authority.url}"')
    assert call(project, "anchor", copy).code == 0
    assert [call(project, "verify", run, "--tsa-root", authority.root).code for run in ("last", copy)] == [0, 0]


def test_bad_answer_or_none_leaves_no_stamp(signer, authority, copy, monkeypatch):
    replayed = (copy / "verdict.tsr").read_bytes()
    (copy / "verdict.tsr").unlink()
    refusal = bytes.fromhex("30053003020102")
    answers = [(200, b"<html>"), (200, replayed), (200, refusal), (200, b""), (500, b""), (302, b"")]
    for number, answer in enumerate(answers):
        authority.answers[f"/{number}"] = answer
        assert call(signer, "anchor", copy, "--url", f"{authority.url}{number}").code == 70
    monkeypatch.setattr(limits, "MAX_STAMP_SECONDS", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        assert call(signer, "anchor", copy, "--url", f"http://127.0.0.1:{silent.getsockname()[1]}/").code == 70
    assert not (copy / "verdict.tsr").exists()


def test_workspaces_own_file_names_no_authority_and_a_bad_address_starts_nothing(project, authority):
    project.write("supervisor.toml", f'anchor.url = "{authority.url}"')
    assert not (project.run("true").path / "verdict.tsr").exists()
    assert (project.run("true", "--policy", "supervisor.toml").path / "verdict.tsr").exists()
    done = project.run("true", *project.policy('anchor.url = "tsa.example.org"'))
    assert (done.code, done.made_run) == (125, False)
