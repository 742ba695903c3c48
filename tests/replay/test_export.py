"""Exports: what they hold, and that an untrusted one can do no harm."""

import json
import os
import random
import shutil
import subprocess
import tracemalloc
import zipfile

import pytest

from supervisor import limits
from supervisor.journal.values import loads
from support import forging, independent
from support.inprocess import call, step_of
from support.project import Project

SECRET = b"TOKEN=only-in-the-env-file"


@pytest.fixture(scope="module")
def signer(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("exporter"))
    for name in (".env", "deploy/.ENV.production", "server.key"):
        project.write(name, SECRET + name.encode())
    project.write(".env.example", "TOKEN=")
    project.write("a", "good\n")
    project.done = project.run(
        "cp .env copy; echo said; sed -i s/good/bad/ a; chmod 4755 a", "--contract", "grep good a"
    )
    project.pem = project.write(project.outside / "key.pem", call(project, "key").out)
    project.export = project.outside / "run.zip"
    project.exported = call(project, "export", "-o", project.export, "--json").json
    return project


@pytest.fixture
def unpacked(signer, tmp_path):
    with zipfile.ZipFile(signer.export) as archive:
        archive.extractall(tmp_path / "unpacked")
    return tmp_path / "unpacked"


def test_every_reading_command_opens_it_elsewhere(signer, project, unpacked):
    for number, record in enumerate((signer.export, unpacked)):
        assert call(project, "verify", record, "--key", signer.pem, "--deep").code == 0
        assert call(project, "show", record).out.startswith("FAILED")
        assert call(project, "logs", record).out == "said\n"
        assert "$ sed -i" in call(project, "replay", record).out
        assert "+bad" in call(project, "diff", record).out
        built = call(project, "replay", record, "--to", project.outside / str(number))
        assert (built.code, "restored 2 of 6" in built.out, "left out of the export" in built.out) == (0, True, True)
        assert (project.outside / str(number) / "a").stat().st_mode & 0o7777 == 0o755
    assert call(project, "bisect", signer.export, "--json").json["command"] == step_of(signer.done, "sed")
    assert call(project, "replay", signer.export, "--at", step_of(signer.done, "sed"), "--rerun").code == 0
    assert call(project, "receipt", signer.export, "-o", "r.json").code == 0
    assert call(project, "export", signer.export, "-o", "again.zip").code == 0
    assert call(project, "verify", "again.zip", "--key", signer.pem, "--deep").code == 0
    assert not list((unpacked / "store").glob("index*"))


def test_secret_files_and_their_copies_are_left_out_unless_included(signer, tmp_path):
    def contains_secret(path):
        with zipfile.ZipFile(path) as archive:
            return any(SECRET in archive.read(name) for name in archive.namelist())

    assert signer.exported["left_out"] == [".env", "copy", "deploy/.ENV.production", "server.key"]
    assert not contains_secret(signer.export)
    done = call(
        signer, "export", "-o", tmp_path / "all", "--include", "*.key", "--exclude", "/a", "--no-output", "--json"
    )
    assert call(signer, "logs", tmp_path / "all").out == ""
    assert contains_secret(tmp_path / "all") and "a" in done.json["left_out"]


def test_restore_does_not_trust_the_workspace_path_in_a_foreign_record(signer, project):
    project.write("a", "bad\n", 0o4755)
    refused = call(project, "restore", signer.export)
    assert (refused.code, "-C" in refused.err, (signer.root / "a").read_text()) == (125, True, "bad\n")
    planted = shutil.copytree(signer.done.path, project.state / "runs" / signer.done.id)
    assert call(project, "restore", planted.name).code == 125
    assert call(project, "restore", signer.export, "-C", ".").code == 0
    assert (project.root / "a").read_text() == "good\n"


def append_changes(folder, changes):
    """Forge changes after the last tree digest, where no digest can expose them."""

    def change(entries):
        for path, version in changes:
            data = {"path": path, "before": None, "after": version, "command": 4}
            entries.append(entries[-1] | {"type": "file.change", "data": data})

    forging.rewrite(folder, change)


@pytest.mark.parametrize(
    "path", ["fine", "../x", "ABSOLUTE", "d/../../x", ".git/hooks/x", "d//x", "", "x\0", "d/" * 300 + "x"]
)
def test_no_path_leads_out_of_the_target(signer, project, unpacked, path):
    path = path.replace("ABSOLUTE", str(project.outside / "x"))
    append_changes(unpacked, [(path, signer.done.changes("a")[0]["after"])])
    for arguments in (
        ["replay", unpacked, "--to", project.outside / "t"],
        ["restore", unpacked, "-C", ".", "--at", "end"],
    ):
        done = call(project, *arguments)
        assert ("invalid path" in done.err) == (path != "fine"), done
    assert (project.outside / "t/fine").exists() == (project.root / "fine").exists() == (path == "fine")
    assert not list(project.base.rglob("x"))


def test_no_link_leads_out_of_the_target(project):
    done = project.run(f"ln -s {project.outside} l; echo x > f")
    append_changes(done.path, [("l/x", done.changes("f")[-1]["after"])])
    built = call(project, "replay", "--to", project.base / "t")
    assert (built.code, "restored 2 of 3" in built.out, os.listdir(project.outside)) == (1, True, [])


def test_changes_that_do_not_lead_to_the_recorded_digest_are_refused(project, unpacked):
    def drop_a_change(entries):
        entries.remove(next(entry for entry in entries if entry["type"] == "file.change"))

    forging.rewrite(unpacked, drop_a_change)
    done = call(project, "replay", unpacked, "--to", project.outside / "t")
    assert (done.code, "do not match the digest" in done.err, os.listdir(project.outside)) == (1, True, [])


def repack(signer, path, more, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(signer.export) as old, zipfile.ZipFile(path, "w", method) as new:
        for name, data in ({name: old.read(name) for name in old.namelist()} | more).items():
            new.writestr(name, data)
    return path


def test_only_known_members_are_unpacked(signer, project):
    names = ["../x", str(project.outside / "x"), "store/../../x", "store/packs/../../../x"]
    hostile = repack(signer, project.root / "e.zip", dict.fromkeys(names, b"x"))
    done = project.cli("verify", hostile, "--key", signer.pem, "--deep", env={"TMPDIR": str(project.outside)})
    assert (done.code, list(project.base.rglob("x")), os.listdir(project.outside)) == (0, [], [])


def test_compression_bombs_are_refused_in_little_memory(signer, project):
    bombs = {
        "far more than its size": repack(signer, project.root / "1", {"journal.jsonl": bytes(80 << 20)}),
        "a zip feature that exports do not use": repack(signer, project.root / "2", {}, zipfile.ZIP_BZIP2),
        "too long": repack(signer, project.root / "3", {f"{n}" * 9000: b"" for n in range(100)}),
        "is not an entry": repack(signer, project.root / "4", {"journal.jsonl": b"[" + b"[]," * 3_000_000 + b"0]\n"}),
    }
    for said, bomb in bombs.items():
        call(project, "show", signer.export)
        tracemalloc.start()
        done = call(project, "show", bomb)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert (done.code in (1, 125), said in done.err, peak < 40 << 20) == (True, True, True), (peak, done)


def test_short_journal_cannot_expand_to_an_unlimited_tree(signer, project, unpacked, monkeypatch):
    append_changes(unpacked, [(f"{n}/" + "d/" * 200 + "f", signer.done.changes("a")[0]["after"]) for n in range(3)])
    assert "restored 5 of 9" in call(project, "replay", unpacked, "--to", project.outside / "t").out
    monkeypatch.setattr(limits, "MAX_FOREIGN_TREE_BYTES", 100_000)
    assert "too many paths" in call(project, "replay", unpacked, "--to", project.outside / "u").err


def test_values_are_counted_outside_strings_only():
    assert loads(json.dumps(['\\",[{' * 50, "\\"]).encode(), 10) == ['\\",[{' * 50, "\\"]
    with pytest.raises(ValueError, match="more than 10 values"):
        loads(json.dumps(["\\", *[0] * 11, '"']).encode(), 10)


def test_content_cannot_outgrow_its_recorded_size(signer, project, unpacked):
    append_changes(unpacked, [("small", signer.done.changes("a")[0]["after"] | {"size": 1})])
    assert "larger than it may be" in call(project, "replay", unpacked, "--to", project.outside / "t").out
    append_changes(unpacked, [("huge", signer.done.changes("a")[0]["after"] | {"size": 1 << 52})])
    assert "no room" in call(project, "replay", unpacked, "--to", project.outside / "u").err


def test_damaged_export_is_refused_in_a_line_or_is_still_the_same(signer, project):
    whole, rng, refused = signer.export.read_bytes(), random.Random(1), 0
    for _ in range(120):
        at = rng.randrange(len(whole))
        damaged = rng.choice([whole[:at], whole[:at] + bytes([whole[at] ^ 1 << rng.randrange(8)]) + whole[at + 1 :]])
        done = call(project, "verify", project.write("e.zip", damaged), "--key", signer.pem, "--deep", "--json")
        assert done.code in (1, 3, 125) or done.json["journal"]["head"] == signer.done.entries[-1]["hash"], done
        refused += done.code != 0
    assert refused > 80


@pytest.mark.parametrize("part", ["export", "journal"])
def test_newer_format_exits_3(signer, project, unpacked, part):
    forging.rewrite(unpacked, lambda entries: entries[0]["data"].update(format=3))
    newer = {
        "export": {"export.json": b'{"format":2}'},
        "journal": {"journal.jsonl": (unpacked / "journal.jsonl").read_bytes()},
    }
    export = repack(signer, project.root / "e.zip", newer[part])
    for command in ("show", "diff", "logs", "replay", "restore", "bisect"):
        done = call(project, command, export)
        assert (done.code, "Upgrade" in done.err) == (3, True), done


def test_no_value_in_a_journal_reaches_the_terminal_or_crashes_us(signer, project, unpacked):
    rng, evil = random.Random(3), "\x1b]0;x\x07\x9b2J\u202e"
    original = independent.read_journal(unpacked / "journal.jsonl")
    places = [(entry["seq"], key) for entry in original for key in entry["data"]]
    for number, (seq, key) in enumerate(places):
        entries = json.loads(json.dumps(original))
        was = entries[seq]["data"][key]
        odd = (
            [evil]
            if isinstance(was, list)
            else evil
            if isinstance(was, str)
            else rng.choice([evil, -1, 2**53 - 1, {}, None])
        )
        entries[seq]["data"][key] = odd
        (unpacked / "journal.jsonl").write_bytes(independent.chained(entries))
        others = [["diff"], ["replay", "--to", project.outside / str(number)], ["restore", "-n", "-C", "."]]
        for command in (["show"], ["replay", "--all"], rng.choice(others)):
            done = call(project, *command, unpacked)
            assert not set(evil) - set("]0;x2J") & set(done.out + done.err), (seq, key, done)


def test_ignored_files_stay_behind_unless_changed_tracked_or_included(project):
    for name in (
        "token.json",
        "local/a",
        "sub/b.cfg",
        "excluded",
        "changed.json",
        "tracked.json",
        "wanted.json",
        "src",
    ):
        project.write(name, name)
    project.write("local/copy", "src")
    project.write(".gitignore", "*.json\nlocal/\n")
    project.write("sub/.gitignore", "*.cfg\n")
    subprocess.run(
        "git init -q && git add -f tracked.json && echo excluded >> .git/info/exclude",
        shell=True,
        cwd=project.root,
        check=True,
    )
    project.run("cat token.json; echo more >> changed.json")
    done = call(project, "export", "-o", project.outside / "run.zip", "--include", "wanted.json", "--json").json
    assert done["left_out"] == done["ignored"] == ["excluded", "local/a", "sub/b.cfg", "token.json"]
    assert call(project, "verify", project.outside / "run.zip", "--deep").code == 0
